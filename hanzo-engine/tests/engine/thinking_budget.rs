//! Reasoning is closed at its budget, and the answer follows.

use std::sync::{Arc, Mutex};

use hanzo_engine::{BlockingModel, Choice, CompletionRequest, RequestBuilder, TextMessageRole};

use super::support::{Tiny, assert_fails, bytes};
use super::tool_parser::samples::{HARMONY, HERMES};

/// The model says `script` and then ends, apart from any tokens that the engine writes for it.
fn saying(script: &str, budget: usize) -> RequestBuilder {
    let script = Mutex::new(bytes(script).into_iter());
    let chat =
        RequestBuilder::new().add_message(TextMessageRole::User, "hello").set_thinking_budget_tokens(budget);
    chat.add_logits_processor(Arc::new(move |logits: &mut [f32], _: &[u32]| {
        logits.fill(f32::NEG_INFINITY);
        logits[script.lock().unwrap().next().unwrap_or(Tiny::END) as usize] = 0.0;
        Ok(())
    }))
}

fn answer(model: &BlockingModel, request: RequestBuilder) -> Choice {
    model.send_chat_request(request).unwrap().choices.remove(0)
}

#[track_caller]
fn assert_parts(choice: Choice, reasoning: &str, content: &str) {
    let message = choice.message;
    assert_eq!(
        (message.reasoning_content.unwrap_or_default(), message.content.unwrap()),
        (reasoning.into(), content.into())
    );
}

#[test]
fn reasoning_ends_at_the_budget_whoever_opened_it() {
    let opened = Tiny::with_template(&HERMES.template_ending("<think>"));
    assert_parts(answer(&opened, saying("abcdef", 4)), "abcd", "ef");
    assert_parts(answer(&opened, saying("abcdef", 0)), "", "abcdef");
    assert_parts(answer(&opened, saying("ab</think>cdefgh", 4)), "ab", "cdefgh");
    // The budget falls inside a character, and then inside the closing tag.
    assert_parts(answer(&opened, saying("a海b", 2)), "a海", "b");
    assert_parts(answer(&opened, saying("abc</think>d", 5)), "abc", "d");

    let unopened = Tiny::with_template(&format!("{{# <think> #}}{}", HERMES.template()));
    assert_parts(answer(&unopened, saying("<think>abcdef", 4)), "abcd", "ef");
    assert_parts(answer(&unopened, saying("no reasoning", 4)), "", "no reasoning");
    assert_parts(answer(&Tiny::model(), saying("no tags", 0)), "", "no tags");
}

#[test]
fn a_harmony_model_that_reasons_again_is_made_to_answer() {
    let model = Tiny::with_template(&HARMONY.template());
    let analysis = "<|channel|>analysis<|message|>";
    assert_parts(
        answer(&model, saying(&format!("{analysis}abc<|channel|>final<|message|>def"), 3)),
        "abc",
        "def",
    );
    assert_parts(answer(&model, saying(&format!("{analysis}abc{analysis}def"), 3)), "abc", "def");
}

#[cfg(feature = "grammar")]
#[test]
fn a_grammar_takes_over_after_the_budget_in_every_choice() {
    let model = Tiny::with_template(&HERMES.template_ending("<think>"));
    let request = RequestBuilder::new()
        .add_message(TextMessageRole::User, "hello")
        .set_constraint(hanzo_engine::Constraint::Regex("[0-9]{3}".into()))
        .set_sampler_logits_bias((b'a'..=b'z').map(|letter| (letter.into(), 50.0)).collect())
        .set_thinking_budget_tokens(7)
        .set_sampler_n_choices(3)
        .return_logprobs(true);
    for choice in model.send_chat_request(request).unwrap().choices {
        assert_eq!(choice.message.reasoning_content.unwrap().len(), 7);
        assert!(choice.message.content.unwrap().parse::<u32>().is_ok());
        assert_eq!(choice.token_ids[7..15], bytes("</think>"));
        assert_eq!(choice.logprobs.unwrap().len(), choice.token_ids.len());
    }
}

#[test]
fn a_raw_prompt_has_no_reasoning_to_limit() {
    let request = CompletionRequest::new("a").set_thinking_budget_tokens(1);
    assert_fails(Tiny::model().send_completion_request(request), "only a chat has reasoning");
}
