//! Fill-in-the-middle: the prompts that each family was trained on, and llama.cpp's `/infill`.

use hanzo_engine::{BlockingModel, CompletionRequest, FinishReason};
use serde_json::{Value, json};

use super::support::{Tiny, assert_fails, builder, bytes, scripted};

const QWEN: [&str; 5] =
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];
const FIRST_MARKER: u32 = Tiny::PLAN + 1;

/// A model that has these tokens too. As in Qwen's vocabulary, they are not control tokens.
fn model_with(markers: &[&str]) -> BlockingModel {
    let mut tiny = Tiny::named("llama");
    tiny.config["max_position_embeddings"] = json!(128);
    let folder = tiny.folder();
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    let plan = added.last().unwrap().clone();
    // The model has room for three more tokens, so the last two markers replace tokens that are not used here.
    let ids = (FIRST_MARKER..FIRST_MARKER + 3).chain([Tiny::BOS + 1, Tiny::PLAN]);
    for (id, marker) in ids.zip(markers) {
        added.retain(|token| token["id"] != id);
        let mut token = plan.clone();
        token["id"] = json!(id);
        token["content"] = json!(marker);
        added.push(token);
    }
    added.sort_by_key(|token| token["id"].as_u64());
    std::fs::write(&path, tokenizer.to_string()).unwrap();
    builder(&folder).build_blocking().unwrap()
}

fn prompt_of(model: &BlockingModel, request: CompletionRequest) -> Vec<u32> {
    model.send_completion_request(request.set_sampler_max_len(1)).unwrap().prompt_token_ids
}

#[test]
fn the_prompt_is_the_one_that_the_family_was_trained_on() {
    let files = [("a.py", "A\n"), ("b.py", "B\n")];
    for (markers, alone, with_files) in [
        (
            &QWEN[..],
            "<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>",
            "<|repo_name|>myproject\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\nB\n<|file_sep|>filename\n",
        ),
        (
            &["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>x<｜fim▁hole｜>y<｜fim▁end｜>",
            "A\n\n\nB\n\n\n",
        ),
        (&["[PREFIX]", "[SUFFIX]"], "[SUFFIX]y[PREFIX]x", "A\n\n\nB\n\n\n"),
    ] {
        let model = model_with(markers);
        let as_text = |text: &str| prompt_of(&model, CompletionRequest::new(text));
        assert_eq!(prompt_of(&model, CompletionRequest::infill("x", "y")), as_text(alone));
        let request = CompletionRequest::infill_with_files("x", "y", files);
        assert_eq!(prompt_of(&model, request), as_text(&[with_files, alone].concat()));
    }
    assert_fails(
        Tiny::model().send_completion_request(CompletionRequest::infill("x", "y")),
        "no tokens for fill-in",
    );
}

#[test]
fn markers_in_the_code_stay_text_and_one_in_the_output_ends_it() {
    let model = model_with(&QWEN);
    let code = "<|fim_middle|><|im_end|>";
    let prompt = prompt_of(&model, CompletionRequest::infill(code, ""));
    assert!(
        prompt.ends_with(&[bytes(code), vec![FIRST_MARKER + 1, FIRST_MARKER + 2]].concat()),
        "{prompt:?}"
    );

    let script = [bytes("ab"), vec![Tiny::PLAN], bytes("next file")].concat();
    let choice = model
        .send_completion_request(scripted(CompletionRequest::infill("x", "y"), &script))
        .unwrap()
        .choices
        .remove(0);
    assert_eq!((choice.text.as_str(), choice.finish_reason), ("ab", FinishReason::Stop));
}

#[test]
fn truncation_keeps_the_markers_and_the_text_nearest_to_the_middle() {
    let model = model_with(&QWEN);
    let long = CompletionRequest::infill_with_files(
        "p".repeat(500) + "P",
        "S".to_owned() + &"s".repeat(500),
        [("a", "b")],
    );
    assert_fails(model.send_completion_request(long.clone()), "too long");
    let prompt = prompt_of(&model, long.with_truncate_sequence(true));
    let text = model.detokenize(&prompt, true).unwrap();
    assert!(text.starts_with("<|fim_prefix|>pp") && text.contains("pP<|fim_suffix|>Ss"), "{text}");
    assert!(text.ends_with("s<|fim_middle|>") && prompt.len() == 127, "{text}");
}

#[cfg(all(feature = "openai", feature = "grammar"))]
mod routes {
    use futures::StreamExt;
    use futures::executor::block_on;
    use hanzo_engine::llama_cpp::InfillRequest;
    use hanzo_engine::openai::{Event, Reply, TextRequest, parse};

    use super::*;

    fn documents(reply: Reply) -> Vec<Value> {
        let events = block_on(reply.collect::<Vec<_>>()).into_iter();
        let json =
            events.filter_map(|event| if let Event::Json(json) = event.unwrap() { Some(json) } else { None });
        json.map(|json| serde_json::from_str(&json).unwrap()).collect()
    }

    fn infill(model: &BlockingModel, says: &str, mut body: Value) -> Vec<Value> {
        body["input_prefix"] = json!("def f():\n");
        body["input_suffix"] = json!("\n");
        body["grammar"] = json!(format!("root ::= {}", json!(says)));
        let request: InfillRequest = parse(body.to_string().as_bytes()).unwrap();
        documents(block_on(request.send(model, "tiny")).unwrap())
    }

    #[test]
    fn the_request_that_llama_vim_sends_is_answered_up_to_the_end_of_its_block() {
        let model = model_with(&QWEN);
        let body = json!({
            "input_extra": [{"text": "x = 1\n", "filename": "a.py", "time": 1}], "prompt": "  ", "n_predict": 40, "stop": [],
            "n_indent": 2, "top_k": 40, "top_p": 0.9, "stream": false, "samplers": ["top_k", "top_p", "infill"],
            "cache_prompt": true, "t_max_prompt_ms": 500, "t_max_predict_ms": 3_600_000,
            "response_fields": ["content", "timings/predicted_n", "truncated"],
        });
        let response = infill(&model, "a\n\n  b\n c\n", body);
        assert_eq!(response, [json!({"content": "a\n\n  b\n", "timings/predicted_n": 9})]);

        let chunks = infill(&model, "a\n  ", json!({"stream": true}));
        assert_eq!(String::from_iter(chunks.iter().map(|chunk| chunk["content"].as_str().unwrap())), "a\n  ");
        let last = chunks.last().unwrap();
        assert_eq!(
            (&last["stop"], &last["stop_type"], &last["tokens_predicted"]),
            (&json!(true), &json!("eos"), &json!(4))
        );
        assert_eq!(infill(&model, "abc", json!({"n_predict": 2}))[0]["stop_type"], "limit");
    }

    #[test]
    fn a_suffix_makes_a_completion_fill_in_the_middle() {
        let model = model_with(&QWEN);
        let answer = |body: Value| {
            let request: TextRequest = parse(body.to_string().as_bytes()).unwrap();
            documents(block_on(request.send(&model, "tiny")).unwrap()).remove(0)["choices"].take()
        };
        let by_hand = json!({"prompt": "<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>", "max_tokens": 1, "logprobs": 3, "seed": 1});
        assert_eq!(
            answer(json!({"prompt": "x", "suffix": "y", "max_tokens": 1, "logprobs": 3, "seed": 1})),
            answer(by_hand)
        );
    }
}
