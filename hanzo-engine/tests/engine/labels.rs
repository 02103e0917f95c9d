//! The probabilities of labels, against the logprobs of the same texts as prompts.

use hanzo_engine::{BlockingModel, CompletionRequest, TextMessageRole, TextMessages};

use super::support::{Tiny, assert_fails, bytes};
use super::tool_parser::samples::HERMES;

fn ask(text: &str) -> TextMessages {
    TextMessages::new().add_message(TextMessageRole::User, text)
}

fn logprob_after(model: &BlockingModel, prompt: &[u32], label: &str) -> f64 {
    let request = CompletionRequest::from_tokens([prompt, &bytes(label)].concat());
    let response =
        model.send_completion_request(request.return_prompt_logprobs(true).set_sampler_max_len(0)).unwrap();
    response.prompt_logprobs.unwrap()[prompt.len() - 1..]
        .iter()
        .map(|entry| f64::from(entry.chosen.logprob))
        .sum()
}

#[test]
fn each_label_has_its_own_logprob_and_an_answer_counts_for_the_longest() {
    let model = Tiny::model();
    let prompt = model.tokenize_chat(ask("hello")).unwrap();
    let [a, ab, abc, x] = ["a", "ab", "abc", "x"].map(|label| logprob_after(&model, &prompt, label).exp());
    let expected = [("a", a - ab), ("ab", ab - abc), ("abc", abc), ("x", x)];

    let scored = model.score_labels(ask("hello"), expected.map(|(label, _)| label)).unwrap().labels;
    assert!(scored.is_sorted_by(|first, second| first.probability >= second.probability));
    for (label, mass) in expected {
        let ours = scored.iter().find(|each| each.label == label).unwrap();
        assert_eq!(ours.logprob, logprob_after(&model, &prompt, label));
        assert!((ours.probability / (mass / (a + x)) - 1.0).abs() < 1e-9, "{ours:?}");
    }
}

#[test]
fn the_labels_share_the_prompt() {
    for prompt_len in [40, 400] {
        let model = Tiny::model();
        let usage = model.score_labels(ask(&"word ".repeat(prompt_len / 5)), 'a'..='h').unwrap().usage;
        let repeated = model.stats().computed_tokens as usize - usage.prompt_tokens;
        assert!(repeated <= 7 * hanzo_engine_types::KV_BLOCK_SIZE, "{repeated} of {}", usage.prompt_tokens);
    }
}

#[test]
fn reasoning_that_the_template_opens_is_closed_first() {
    let model = Tiny::with_template(&HERMES.template_ending("<think>"));
    let prompt = [model.tokenize_chat(ask("hello")).unwrap(), bytes("</think>")].concat();
    let scored = model.score_labels(ask("hello"), ["yes"]).unwrap().labels.remove(0);
    assert_eq!((scored.logprob, scored.probability), (logprob_after(&model, &prompt, "yes"), 1.0));
}

#[test]
fn bad_labels_are_refused_and_control_tokens_in_them_are_text() {
    let model = Tiny::model();
    assert_fails(model.score_labels(ask("a"), [""; 0]), "1 to 128 labels");
    assert_fails(model.score_labels(ask("a"), 0..129), "1 to 128 labels");
    assert_fails(model.score_labels(ask("a"), ["yes", ""]), "1 to 1024 bytes");
    assert_fails(model.score_labels(ask("a"), ["yes", "no", "yes"]), "`yes` is given twice");
    let nearly_full = "a".repeat(model.context_length() - 100);
    assert_fails(model.score_labels(ask(&nearly_full), ["b".repeat(200)]), "too long");
    assert_eq!(
        model.score_labels(ask("a"), ["<|im_end|>"]).unwrap().usage.completion_tokens,
        "<|im_end|>".len()
    );
}
