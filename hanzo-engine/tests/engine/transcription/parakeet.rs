//! Parakeet against transformers.

use std::any::Any;
use std::cell::Cell;

use hanzo_engine::{
    BlockingModel, Error, IsqType, ModelDType, ModelKind, Result, Segment, TranscriptionRequest, Word,
};
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_models::audio::parakeet::{Parakeet, Step};
use hanzo_engine_models::pipeline::Pipeline;
use serde_json::{Value, json};

use super::{audio, builder};
use crate::audio_input::sound_of;
use crate::support::{Tiny, assert_fails, items, largest_difference, on, targets, typed};

/// A token, its logit, its first frame, and the frame after its last.
type ExpectedStep = (u32, f32, usize, usize);
/// A word's start, its end and its text.
type ExpectedWord = (f64, f64, String);

fn tiny_models() -> [Tiny; 3] {
    ["ctc", "rnnt", "tdt"].map(|head| Tiny::of("speech", &format!("parakeet_{head}")))
}

fn tiny_tdt() -> Tiny {
    Tiny::of("speech", "parakeet_tdt")
}

fn load(tiny: &Tiny) -> BlockingModel {
    builder(&tiny.folder()).with_dtype(ModelDType::F32).build_blocking().unwrap()
}

/// Decodes a case's recording, with a request that is cancelled after `checks` checks. Returns the checks left, too.
fn decode_until(model: &BlockingModel, case: &Value, checks: usize) -> (Result<Vec<Step>>, usize) {
    let samples = sound_of(&case["audio"]);
    let worker = model.pipeline(ModelKind::Transcription, "transcribe").unwrap();
    let job = worker.run(move |pipeline, backend, _| {
        let Pipeline::Transcription(transcriber) = pipeline else { unreachable!() };
        let parakeet: &Parakeet = (&**transcriber as &dyn Any).downcast_ref().unwrap();
        let left = Cell::new(checks);
        let check_cancelled = || {
            left.set(left.get().checked_sub(1).ok_or_else(|| Error::Internal("cancelled".into()))?);
            Ok(())
        };
        Ok((parakeet.decode(&samples, backend, &check_cancelled), left.get()))
    });
    pollster::block_on(job).unwrap()
}

fn decode(model: &BlockingModel, case: &Value) -> Vec<Step> {
    decode_until(model, case, usize::MAX).0.unwrap()
}

#[track_caller]
fn assert_words(ours: &[Word], theirs: &[ExpectedWord]) {
    assert!(ours.iter().map(|word| &word.text).eq(theirs.iter().map(|word| &word.2)), "{ours:?}");
    for (word, (start, end, _)) in ours.iter().zip(theirs) {
        let error = (word.start - start).abs().max((word.end - end).abs());
        assert!(error < 1e-4, "{word:?} should be from {start} to {end}");
    }
}

#[test]
fn each_step_matches_transformers_on_every_target() {
    for tiny in tiny_models() {
        let folder = tiny.folder();
        for target in targets() {
            let model = on(target, builder(&folder)).with_dtype(ModelDType::F32).build_blocking().unwrap();
            for case in items(&tiny.expected["cases"]) {
                let ours = decode(&model, case);
                let theirs: Vec<ExpectedStep> = typed(&case["steps"]);
                assert_eq!(
                    Vec::from_iter(ours.iter().map(|step| (step.token, step.frames.clone()))),
                    Vec::from_iter(theirs.iter().map(|&(token, _, start, end)| (token, start..end))),
                    "{} on {target:?}",
                    tiny.name
                );
                let logits = Vec::from_iter(theirs.iter().map(|step| step.1));
                let error = largest_difference(ours.iter().map(|step| &step.logit), &logits);
                assert!(error < 1e-3, "{} on {target:?} is off by {error}", tiny.name);
            }
        }
    }
}

#[test]
fn the_text_is_that_of_transformers_in_timed_words_and_phrases() {
    for tiny in tiny_models() {
        let model = load(&tiny);
        for case in items(&tiny.expected["cases"]) {
            let request = TranscriptionRequest::new(audio(sound_of(&case["audio"])));
            let timed = model.transcribe(request.clone().with_word_timestamps(true)).unwrap();
            assert_eq!((json!(timed.text), &timed.language), (case["text"].clone(), &None));
            assert_words(&timed.words, &typed::<Vec<ExpectedWord>>(&case["words"]));
            let plain = model.transcribe(request).unwrap();
            assert_eq!((plain.segments, plain.words), (timed.segments, Vec::new()));
        }
    }
}

#[test]
fn a_phrase_ends_with_a_sentence_or_at_a_pause() {
    let phrases = |head: &str| {
        let tiny = Tiny::of("speech", head);
        let transcription =
            load(&tiny).transcribe(audio(sound_of(&tiny.expected["cases"][0]["audio"]))).unwrap();
        let timed = |phrase: &Segment| format!("{:.2} {} {:.2}", phrase.start, phrase.text, phrase.end);
        Vec::from_iter(transcription.segments.iter().map(timed))
    };
    assert_eq!(phrases("parakeet_ctc")[..3], ["0.08 h.e. 0.40", "0.56 h f. 0.72", "0.80 fé. 1.04"]);
    assert_eq!(phrases("parakeet_tdt"), ["0.24 ,,,, 0.48", "1.68 dg.g,, d d d 3.57"]);
}

#[test]
fn a_long_recording_is_cut_at_a_pause() {
    let tiny = tiny_tdt();
    let case = &tiny.expected["long"];
    let pause = typed::<usize>(&case["pause"]);
    let mut samples = sound_of(&case["audio"]);
    samples[pause..][..SAMPLE_RATE / 10].fill(0.0);
    let ours =
        load(&tiny).transcribe(TranscriptionRequest::new(audio(samples)).with_word_timestamps(true)).unwrap();

    let [mut theirs, second]: [Vec<ExpectedWord>; 2] = typed(&case["words"]);
    assert!(!theirs.is_empty() && !second.is_empty());
    let cut = (pause + SAMPLE_RATE / 20) as f64 / SAMPLE_RATE as f64;
    theirs.extend(second.into_iter().map(|(start, end, text)| (cut + start, cut + end, text)));
    assert_words(&ours.words, &theirs);
    assert_eq!(ours.text, Vec::from_iter(theirs.into_iter().map(|word| word.2)).join(" "));
}

#[test]
fn quantizing_moves_the_logits_only_a_little() {
    for tiny in tiny_models() {
        let case = &tiny.expected["cases"][0];
        let model = builder(&tiny.folder()).with_isq(IsqType::Q8_0).build_blocking().unwrap();
        let theirs: Vec<ExpectedStep> = typed(&case["steps"]);
        let error = |ours: &Step| {
            let same =
                theirs.iter().find(|theirs| (ours.token, ours.frames.start) == (theirs.0, theirs.2))?;
            Some((ours.logit - same.1).abs())
        };
        let ours = decode(&model, case);
        let errors: Vec<_> = if tiny.name == "parakeet_ctc" {
            ours.iter().filter_map(error).collect()
        } else {
            // A transducer feeds each choice back, so only the first choice on each of its first frames is compared.
            ours.chunk_by(|step, next| step.frames.start == next.frames.start)
                .take(5)
                .map_while(|steps| error(&steps[0]))
                .collect()
        };
        let largest = errors.iter().copied().fold(0.0, f32::max);
        assert!(errors.len() >= 5 && (1e-3..0.25).contains(&largest), "{}: {errors:?}", tiny.name);
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let tiny = tiny_tdt();
    let [one, three] = [1, 3].map(|threads| {
        let model = builder(&tiny.folder()).with_threads(threads).build_blocking().unwrap();
        Vec::from_iter(decode(&model, &tiny.expected["cases"][0]).iter().map(|step| step.logit.to_bits()))
    });
    assert_eq!(one, three);
}

#[test]
fn it_can_be_cancelled_before_each_layer_and_each_step() {
    let tiny = tiny_tdt();
    let model = load(&tiny);
    let case = &tiny.expected["cases"][0];
    let checks =
        typed::<usize>(&tiny.config["encoder_config"]["num_hidden_layers"]) + items(&case["steps"]).len();
    let (finished, left) = decode_until(&model, case, checks);
    assert!(finished.is_ok() && left == 0);
    for allowed in [0, checks - 1] {
        assert_fails(decode_until(&model, case, allowed).0.map(drop), "cancelled");
    }
}

#[test]
fn a_transducer_that_would_stay_on_a_frame_is_moved_on() {
    let tiny = tiny_tdt().with("durations", json!([0, 0, 0, 0, 0])).with("max_symbols_per_step", 3);
    let steps = decode(&load(&tiny), &tiny.expected["cases"][0]);
    let frames = steps.chunk_by(|step, next| step.frames.start == next.frames.start);
    assert_eq!(frames.map(<[Step]>::len).max(), Some(3));
}

#[test]
fn a_recording_of_under_two_frames_has_no_words() {
    let model = load(&tiny_tdt());
    for len in [1, 319] {
        assert_eq!(model.transcribe(audio(vec![0.5; len])).unwrap().text, "");
    }
    let shortest = json!({"audio": {"tune": "first", "samples": 320}});
    let steps = decode(&model, &shortest);
    assert!(!steps.is_empty() && steps.iter().all(|step| step.logit.is_finite()));
}

#[test]
fn an_option_that_it_cannot_honour_is_refused_even_for_silence() {
    let model = load(&tiny_tdt());
    let silence = || TranscriptionRequest::new(audio([0.0; 800]));
    for (request, option) in [
        (silence().with_language("en"), "language"),
        (silence().with_prompt("Names"), "prompt"),
        (silence().with_translation(true), "translate"),
        (silence().with_temperature(0.5), "temperature"),
    ] {
        let outcome = model.transcribe(request);
        assert!(matches!(outcome, Err(Error::InvalidArgument { name, .. }) if name == option), "{outcome:?}");
    }
}

#[test]
fn a_config_that_cannot_be_followed_is_refused() {
    for (section, key, value, words) in [
        ("", "blank_token_id", json!(15), "blank token, 15"),
        ("", "vocab_size", json!(99), "`generation_config.suppress_tokens`"),
        ("", "durations", json!([0, 1]), "`joint.head.weight` has shape"),
        ("", "max_symbols_per_step", json!(0), "max_symbols_per_step"),
        ("", "num_decoder_layers", json!(1), "_l1` (and 3 more)"),
        ("", "joint_layers", json!(2), "`joint_layers`"),
        ("/encoder_config", "att_context_size", json!([70, 13]), "`encoder_config.att_context_size`"),
        ("/encoder_config", "subsampling_factor", json!(4), "`encoder_config.subsampling_factor`"),
        ("/encoder_config", "conv_kernel_size", json!(8), "odd `conv_kernel_size`"),
        ("/encoder_config", "num_attention_heads", json!(3), "among 3 heads"),
        ("/encoder_config", "num_mel_bins", json!(80), "`feature_extractor.feature_size`"),
    ] {
        let mut tiny = tiny_tdt();
        tiny.config.pointer_mut(section).unwrap()[key] = value;
        assert_fails(builder(&tiny.folder()).build_blocking(), words);
    }
    for (section, key, value) in [
        ("/processor_config.json/feature_extractor", "preemphasis", json!(0.5)),
        ("/generation_config.json", "decoder_start_token_id", json!(1)),
        ("/generation_config.json", "do_sample", json!(true)),
    ] {
        let mut tiny = tiny_tdt();
        tiny.files.pointer_mut(section).unwrap()[key] = value;
        assert_fails(builder(&tiny.folder()).build_blocking(), &format!(".{key}`"));
    }
}
