//! Whisper's word splitting, alignment and temperature fallback, without a model.

use hanzo_engine_models::audio::whisper::alignment::{Alignment, split_words};
use hanzo_engine_models::audio::whisper::fallback::{Attempt, decode_with_fallback};

#[test]
fn words_keep_their_punctuation_and_whole_characters() {
    let spaced = [" ¿", "Qu", "é", "?", " 3", ".", "5", " "].map(str::as_bytes);
    assert_eq!(split_words(&spaced, "es"), [("¿Qué?".into(), 0..4), ("3.5".into(), 4..7)]);

    let (first_half, second_half) = "猫".as_bytes().split_at(2);
    let unspaced = ["我的".as_bytes(), "「".as_bytes(), first_half, second_half, "」。".as_bytes()];
    assert_eq!(split_words(&unspaced, "zh"), [("我的".into(), 0..1), ("「猫」。".into(), 1..5)]);
}

#[test]
fn a_path_exists_with_one_token_or_one_frame() {
    for (tokens, frames) in [(1, 1), (1, 9), (5, 1)] {
        let mut alignment = Alignment::new(tokens, frames, 7);
        alignment.add_head(&vec![0.5; tokens * 9]);
        assert_eq!(alignment.first_frames(), vec![0; tokens]);
    }
}

/// Returns the text that is chosen among these attempts, and the temperatures that were tried, in tenths.
fn choose(first: f64, no_speech: f32, attempts: &[(&str, f32)]) -> (Option<String>, Vec<f64>) {
    let mut tried = Vec::new();
    let chosen = decode_with_fallback(first, no_speech, |retry| {
        tried.push((retry.temperature * 10.0).round());
        let (text, mean_logprob) = attempts[(retry.index as usize).min(attempts.len() - 1)];
        Ok(Attempt {
            tokens: Vec::new(),
            text: text.into(),
            temperature: 0.0,
            mean_logprob,
            is_finished: text.ends_with('.'),
        })
    });
    (chosen.unwrap().map(|attempt| attempt.text), tried)
}

#[test]
fn a_window_is_decoded_again_only_while_it_fails() {
    let (good, looping) = ("The bus is late.", "no, ".repeat(60));
    let kept = |text: &str| Some(text.to_owned());
    assert_eq!(choose(0.0, 0.1, &[(good, -0.3)]), (kept(good), vec![0.0]));
    assert_eq!(choose(0.0, 0.9, &[(good, -0.3)]), (kept(good), vec![0.0]));
    assert_eq!(choose(0.0, 0.9, &[("you", -1.3)]), (None, vec![0.0]));
    assert_eq!(
        choose(0.0, 0.1, &[(&looping, -0.2), ("Bus slate", -1.2), (good, -0.8)]),
        (kept(good), vec![0.0, 2.0, 4.0])
    );
    assert_eq!(
        choose(0.0, 0.1, &[(&looping, -0.2), ("Bus slate", -1.2), ("Buzz", -2.0)]),
        (kept("Bus slate"), vec![0.0, 2.0, 4.0, 6.0, 8.0, 10.0])
    );
    assert_eq!(choose(0.7, 0.1, &[(&looping, -0.2)]), (kept(&looping), vec![7.0, 9.0]));
    assert_eq!(choose(1.5, 0.1, &[("Buzz", -2.0)]), (kept("Buzz"), vec![15.0]));
}

#[test]
fn a_repetition_that_two_draws_agree_on_is_kept() {
    let said = "Mind the gap. ".repeat(8) + "Thanks.";
    let attempts = [(said.as_str(), -0.2), (&said.replacen('.', ",", 1), -0.3), ("Mind the cap.", -0.9)];
    assert_eq!(choose(0.0, 0.1, &attempts), (Some(said.clone()), vec![0.0, 2.0]));
}
