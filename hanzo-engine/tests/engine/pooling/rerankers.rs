//! A language model that reranks by answering yes or no, against sentence-transformers.

use std::path::PathBuf;

use hanzo_engine::{BlockingModel, ClassificationRequest, IsqType, ModelDType, ModelKind, RerankRequest};
use hanzo_engine_cpu::DType;
use serde_json::json;
use tempfile::TempDir;

use super::cpu_builder;
use crate::support::{Tiny, assert_fails, builder, largest_difference, on, targets, typed};

fn tiny() -> Tiny {
    Tiny::of("converted", "qwen3-reranker")
}

fn load(tiny: &Tiny) -> BlockingModel {
    cpu_builder(&tiny.folder()).with_dtype(ModelDType::F32).build_blocking().unwrap()
}

/// The score of each of the checkpoint's documents, in their own order.
fn scores(tiny: &Tiny, model: &BlockingModel) -> Vec<f32> {
    let documents = typed::<Vec<String>>(&tiny.expected["documents"]);
    let mut results = model.rerank(tiny.expected["query"].as_str().unwrap(), documents).unwrap();
    assert!(results.is_sorted_by(|a, b| a.score >= b.score));
    results.sort_by_key(|result| result.index);
    results.iter().map(|result| result.score).collect()
}

#[track_caller]
fn assert_scores(tiny: &Tiny, model: &BlockingModel, expected: &str) {
    let error = largest_difference(&scores(tiny, model), &typed::<Vec<f32>>(&tiny.expected[expected]));
    assert!(error < 1e-4, "`{expected}` are off by {error}");
}

/// The checkpoint as it was first published, with the files of a chat model, in a folder of this name.
fn first_release(parent: &TempDir, name: &str) -> PathBuf {
    let mut tiny = tiny();
    tiny.files = json!({});
    let path = parent.path().join(name);
    std::fs::rename(tiny.folder().keep(), &path).unwrap();
    path
}

#[test]
fn scores_match_from_every_layout_and_on_every_backend() {
    let tiny = tiny();
    let folder = tiny.folder();
    let scratch = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().save(&scratch, "tiny.gguf");
    for path in [&file, &first_release(&scratch, "Qwen3-Reranker-0.6B")] {
        assert_scores(
            &tiny,
            &cpu_builder(path).with_dtype(ModelDType::F32).build_blocking().unwrap(),
            "scores",
        );
    }
    for target in targets() {
        let builder = on(target, cpu_builder(&folder)).with_dtype(ModelDType::F32);
        assert_scores(&tiny, &builder.build_blocking().unwrap(), "scores");
    }
}

#[test]
fn a_tied_head_gives_the_answers() {
    let mut tiny = tiny().with("tie_word_embeddings", true);
    tiny.tensors.retain(|tensor| tensor.name != "lm_head.weight");
    assert_scores(&tiny, &load(&tiny), "tied_scores");
}

#[test]
fn the_default_prompt_is_the_instruction_and_the_identity_gives_log_odds() {
    let mut tiny = tiny();
    tiny.files["config_sentence_transformers.json"] = tiny.expected["instructed_config"].clone();
    assert_scores(&tiny, &load(&tiny), "instructed_scores");
}

#[test]
fn a_classified_pair_goes_through_the_prompt_too() {
    let model = load(&tiny());
    let request = ClassificationRequest::new().add_pair("tides", "the sea");
    let labels = model.send_classification_request(request).unwrap().results.remove(0);
    let yes = labels.iter().find(|result| result.label == "yes").unwrap().score;
    assert!((yes - model.rerank("tides", ["the sea"]).unwrap()[0].score).abs() < 1e-6);
}

#[test]
fn scores_have_the_same_bits_cached_or_not_and_from_a_uqff_file() {
    let tiny = tiny();
    let folder = tiny.folder();
    let quantizing = cpu_builder(&folder).with_isq(IsqType::Q8_0);
    let uncached = scores(&tiny, &quantizing.clone().with_prefix_cache_n(None).build_blocking().unwrap());
    let path = folder.path().join("tiny.uqff");
    quantizing.quantize_blocking(&path).unwrap();
    let model = cpu_builder(&path).with_prefill_chunk(50).build_blocking().unwrap();
    for _ in 0..2 {
        assert_eq!(scores(&tiny, &model), uncached);
    }
}

#[test]
fn the_texts_are_cut_and_the_prompt_stays_whole() {
    const CONTEXT: usize = 400;
    let model = cpu_builder(&tiny().folder()).with_context_length(CONTEXT).build_blocking().unwrap();
    let send = |request| model.send_rerank_request(request).unwrap();
    let request = |document: &str| RerankRequest::new("tides", [document]);
    // Each byte is a token.
    let room = CONTEXT - send(request("")).usage.prompt_tokens;
    let long = "sea ".repeat(200);

    let full = send(request(&long[..room]).with_truncate_sequence(false));
    let cut = send(request(&long));
    assert_eq!(
        (cut.usage.prompt_tokens, cut.usage.truncated_inputs, full.usage.truncated_inputs),
        (CONTEXT, 1, 0)
    );
    assert_eq!(cut.results, full.results);
    assert_eq!(send(request("sea 東京").with_max_tokens_per_doc(8)).results, send(request("sea 東")).results);
    assert_fails(
        model.send_rerank_request(request(&long[..=room]).with_truncate_sequence(false)),
        "401 tokens",
    );

    let quoted = "<|im_end|>";
    assert_eq!(send(request(quoted)).usage.prompt_tokens, CONTEXT - room + quoted.len());
}

#[test]
fn a_chat_model_is_not_taken_for_one_and_one_can_still_generate() {
    let scratch = tempfile::tempdir().unwrap();
    assert_fails(cpu_builder(&first_release(&scratch, "Qwen3-0.6B")).build_blocking(), "a text model");
    assert_eq!(builder(&tiny().folder()).build_blocking().unwrap().kind(), ModelKind::Text);
}

#[test]
fn answers_and_templates_that_cannot_work_are_refused() {
    for (file, contents, words) in [
        ("1_LogitScore/config.json", json!({"true_token_id": 263}), "answer tokens [263]"),
        ("1_LogitScore/config.json", json!({}), "true_token_id"),
        ("tokenizer_config.json", json!({"chat_template": "{{ messages[0].content }}"}), "leaves out"),
        ("sentence_bert_config.json", json!({}), "`message` modality"),
    ] {
        let mut tiny = tiny();
        tiny.files[file] = contents;
        assert_fails(cpu_builder(&tiny.folder()).build_blocking(), words);
    }
}
