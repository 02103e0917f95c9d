//! Embedders, rerankers and classifiers against sentence-transformers and transformers.

mod encoders;
mod rerankers;

use std::path::Path;

use hanzo_engine::{
    BlockingModel, ClassificationRequest, EmbeddingModelBuilder, EmbeddingRequest, IsqType, ModelBuilder,
    ModelDType, ModelKind, RerankRequest, VisionModelBuilder,
};
use hanzo_engine_cpu::DType;
use serde_json::json;

use super::support::{Tiny, assert_fails, builder, expected, items, largest_difference, on, targets, typed};

/// The expected values hold one element in this many of each embedding.
const EXPECTED_VALUE_STRIDE: usize = 4;

fn cpu_builder(path: &(impl AsRef<Path> + ?Sized)) -> EmbeddingModelBuilder {
    EmbeddingModelBuilder::new(path.as_ref().display()).with_threads(1).with_force_cpu()
}

fn load(name: &str) -> BlockingModel {
    cpu_builder(&Tiny::of("readers", name).folder()).build_blocking().unwrap()
}

fn request(texts: impl IntoIterator<Item = impl ToString>) -> EmbeddingRequest {
    EmbeddingRequest::builder().add_prompts(texts)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The largest error over a checkpoint's expected embeddings and scores. A GGUF file has no named prompts, so it is
/// given them as text.
fn largest_error(tiny: &Tiny, model: &BlockingModel) -> f32 {
    let embeddings = tiny.expected["embeddings"].as_array().into_iter().flatten().map(|case| {
        let text = case["text"].as_str().unwrap();
        let has_prompts = model.info().format != "gguf";
        let request = match case["prompt"].as_str() {
            Some(name) if has_prompts => request([text]).with_prompt_name(name),
            Some(name) => request([format!("{}: {text}", if name == "query" { "find" } else { "text" })]),
            None => request([text]),
        };
        let ours = model.generate_embeddings(request.with_truncate_sequence(true)).unwrap().remove(0);
        largest_difference(ours.iter().step_by(EXPECTED_VALUE_STRIDE), &typed::<Vec<f32>>(&case["values"]))
    });
    let scores = tiny.expected["scores"].as_array().into_iter().flatten().map(|case| {
        let request = match &typed::<Vec<String>>(&case["texts"])[..] {
            [first, second] => ClassificationRequest::new().add_pair(first, second),
            texts => ClassificationRequest::new().add_text(&texts[0]),
        };
        let ours = model
            .send_classification_request(request.with_truncate_sequence(true))
            .unwrap()
            .results
            .remove(0);
        assert!(ours.is_sorted_by(|a, b| a.score >= b.score));
        let labels = tiny.config["id2label"].as_object().unwrap().values();
        let in_order = labels.map(|label| &ours.iter().find(|result| *label == result.label).unwrap().score);
        largest_difference(in_order, &typed::<Vec<f32>>(&case["values"]))
    });
    embeddings.chain(scores).max_by(f32::total_cmp).unwrap()
}

#[test]
fn outputs_match_the_reference_on_every_backend_whole_or_quantized() {
    for tiny in Tiny::all_of("readers") {
        let folder = tiny.folder();
        for target in targets() {
            let error = |builder| largest_error(&tiny, &on(target, builder).build_blocking().unwrap());
            let whole = error(cpu_builder(&folder).with_dtype(ModelDType::F32));
            let eight = error(cpu_builder(&folder).with_isq(IsqType::Q8_0));
            // Vectors that are not normalized have larger values.
            let bound = if tiny.name == "bert-modes" { 0.2 } else { 0.04 };
            assert!(
                whole < 1e-4 && whole < eight && eight < bound,
                "{} on {target:?}: {whole} and {eight}",
                tiny.name
            );
        }
    }
}

#[test]
fn gguf_files_match_the_reference() {
    let folder = tempfile::tempdir().unwrap();
    for tiny in Tiny::all_of("readers") {
        let Some(file) = tiny.gguf(DType::F16) else { continue };
        let limit = if tiny.expected["scores"].is_null() { 72 } else { 80 };
        let model = cpu_builder(&file.save(&folder, "tiny.gguf"))
            .with_dtype(ModelDType::F32)
            .with_context_length(limit);
        let error = largest_error(&tiny, &model.build_blocking().unwrap());
        assert!(error < 1e-4, "{} is off by {error}", tiny.name);
    }
}

#[test]
fn a_decoder_with_bidirectional_attention_matches_transformers() {
    let names =
        ["qwen2-bidirectional", "qwen2-bidirectional-window", "qwen3-bidirectional", "qwen35-bidirectional"];
    for name in names {
        let tiny = Tiny::of("converted", name);
        let folder = tiny.folder();
        let elsewhere = tempfile::tempdir().unwrap();
        let file = tiny.gguf(DType::F32).map(|file| file.save(&elsewhere, "tiny.gguf"));
        for path in file.as_deref().into_iter().chain([folder.path()]) {
            for target in targets() {
                // No step may end inside a text, however small its budget.
                let builder = on(target, cpu_builder(path)).with_dtype(ModelDType::F32).with_prefill_chunk(7);
                let error = largest_error(&tiny, &builder.build_blocking().unwrap());
                assert!(error < 1e-4, "{name} is off by {error} on {target:?}, from {}", path.display());
            }
        }
    }
}

#[test]
fn a_reranker_whose_pooler_the_converter_dropped_scores_without_it() {
    let tiny = Tiny::of("converted", "bert-no-pooler");
    let folder = tempfile::tempdir().unwrap();
    let mut file = tiny.gguf(DType::F16).unwrap();
    assert!(file.tensors.iter().all(|tensor| tensor.name != "cls.weight"));
    let builder =
        cpu_builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32).with_context_length(80);
    let error = largest_error(&tiny, &builder.build_blocking().unwrap());
    assert!(error < 1e-4, "off by {error}");

    file.tensors.retain(|tensor| !tensor.name.starts_with("cls."));
    let headless = file.with("bert.pooling_type", 4).save(&folder, "headless.gguf");
    assert_fails(cpu_builder(&headless).build_blocking(), "`pooling_type`");
}

#[test]
fn a_vector_has_the_same_bits_however_it_is_batched() {
    let texts: Vec<_> = (0..200).map(|index| "the harbour ".repeat(index % 5) + &index.to_string()).collect();
    for tiny in Tiny::all_of("readers").filter(|tiny| tiny.expected["scores"].is_null()) {
        let folder = tiny.folder();
        let plain = cpu_builder(&folder).with_prefix_cache_n(None).build_blocking().unwrap();
        let alone: Vec<_> = texts.iter().map(|text| plain.generate_embedding(text).unwrap()).collect();
        for (chunk, threads) in [(7, 3), (500, 2)] {
            let model = cpu_builder(&folder)
                .with_prefill_chunk(chunk)
                .with_threads(threads)
                .build_blocking()
                .unwrap();
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        assert!(model.generate_embeddings(request(&texts)).unwrap() == alone, "{}", tiny.name)
                    });
                }
            });
            assert_eq!((model.stats().running, model.stats().cache_used_bytes), (0, 0));
        }
    }
}

#[test]
fn dimensions_keep_the_start_of_a_vector_at_a_length_of_one() {
    for (name, len, is_normalized) in [("bert-mean", 96, true), ("bert-modes", 96, false)] {
        let model = load(name);
        let one = request(["quiet harbour"]);
        let embed = |request| model.generate_embeddings(request).unwrap().remove(0);
        let whole = embed(one.clone());
        let short = embed(one.clone().with_dimensions(24));
        assert_eq!((whole.len(), short.len(), model.embedding_dimensions()), (len, 24, Some(len)));
        assert_eq!((dot(&whole, &whole) - 1.0).abs() < 1e-5, is_normalized);
        assert!((dot(&short, &short) - 1.0).abs() < 1e-5);
        assert!((dot(&short, &whole) - dot(&whole[..24], &whole).sqrt()).abs() < 1e-5);
        let other = embed(one.clone().with_normalize(!is_normalized));
        assert_eq!((dot(&other, &other) - 1.0).abs() < 1e-5, !is_normalized);
        for dimensions in [0, len + 1] {
            assert_fails(
                model.generate_embeddings(one.clone().with_dimensions(dimensions)),
                "between 1 and 96",
            );
        }
    }
}

#[test]
fn one_token_too_many_is_refused_or_cut_before_the_closing_token() {
    let model = load("bert-mean");
    let words = |count| "quiet ".repeat(count);
    let full = model.send_embedding_request(request([words(70)])).unwrap();
    assert_eq!((full.usage.prompt_tokens, full.usage.truncated_inputs), (72, 0));
    assert_fails(
        model.generate_embeddings(request([words(1), words(71)])),
        "input 1 has 73 tokens, and the model reads at most 72",
    );
    assert_fails(model.generate_embedding(words(5_000_000)), "input 0 has over");

    let ids = model.tokenize(&words(71), true).unwrap();
    assert_fails(model.generate_embeddings(EmbeddingRequest::builder().add_tokens(&*ids)), "73 tokens");
    let cut = request([words(71), words(5_000_000)]).add_tokens(ids).with_truncate_sequence(true);
    let cut = model.send_embedding_request(cut).unwrap();
    assert_eq!((cut.usage.prompt_tokens, cut.usage.truncated_inputs), (3 * 72, 3));
    assert!(cut.embeddings.iter().all(|vector| *vector == full.embeddings[0]));
}

#[test]
fn bad_inputs_are_named_and_quoted_control_tokens_stay_text() {
    let model = load("bert-mean");
    let ids = |ids: &[u32]| EmbeddingRequest::builder().add_tokens(ids);
    assert_fails(model.generate_embeddings(ids(&[2, 15339, 3])), "check_embedding_ctx_length");
    assert_fails(model.generate_embeddings(ids(&[])), "input 0 is empty");
    assert_fails(model.generate_embeddings(ids(&[2]).with_prompt_name("query")), "token ids");
    assert_fails(
        model.generate_embeddings(request(["a"]).with_prompt_name("topics")),
        "query, document, passage, topic",
    );
    assert!(model.generate_embeddings(EmbeddingRequest::builder()).unwrap().is_empty());

    let embed = |request| model.generate_embeddings(request).unwrap();
    assert_eq!(embed(request([""])), embed(ids(&[2, 3])));
    assert_eq!(embed(request(["quiet [SEP]"])), embed(request(["quiet [ sep ]"])));
    assert_eq!(embed(request(["quiet [SEP]"]).parse_control_tokens(true)), embed(ids(&[2, 4, 3, 3])));
}

#[test]
fn the_wrong_builder_or_request_says_which_is_right() {
    let encoder = Tiny::of("readers", "bert-mean").folder();
    let decoder = Tiny::named("qwen3").folder();
    assert_fails(
        builder(&encoder).build_blocking(),
        "an embedding model: load it with `EmbeddingModelBuilder`",
    );
    assert_fails(
        builder(&Tiny::of("readers", "qwen3-last").folder()).build_blocking(),
        "EmbeddingModelBuilder",
    );
    assert_fails(cpu_builder(&decoder).build_blocking(), "a text model: load it with `TextModelBuilder`");
    assert_fails(VisionModelBuilder::new(decoder.path().display()).build_blocking(), "TextModelBuilder");
    assert_fails(
        cpu_builder(&encoder).with_chat_template("chatml").build_blocking(),
        "embedding models have no use",
    );
    assert_fails(builder(&decoder).with_max_edge(100).build_blocking(), "text models have no use");

    let model = ModelBuilder::new(encoder.path().display()).build_blocking().unwrap();
    assert_eq!(model.kind(), ModelKind::Embedding);
    assert_fails(model.chat("Hello"), "cannot generate text; use it for embeddings");
    assert_fails(model.rerank("a", ["b"]), "cannot rerank");
    assert_fails(Tiny::model().generate_embedding("a"), "cannot embed");
    assert_fails(load("xlmr-labels").rerank("a", ["b"]), "3 labels");
}

#[test]
fn modules_that_would_be_lost_are_refused() {
    let changed = |file: &str, contents| {
        let mut tiny = Tiny::of("readers", "bert-mean");
        tiny.files[file] = contents;
        cpu_builder(&tiny.folder()).build_blocking()
    };
    let pooling = json!({"path": "1_Pooling", "type": "models.Pooling"});
    assert_fails(changed("modules.json", json!([pooling, {"type": "models.Router"}])), "`Router` module");
    assert_fails(changed("1_Pooling/config.json", json!({"pooling_mode": "median"})), "no known pooling");
    let named = changed("1_Pooling/config.json", json!({"pooling_mode": "mean"})).unwrap();
    assert_eq!(
        named.generate_embedding("quiet").unwrap(),
        load("bert-mean").generate_embedding("quiet").unwrap()
    );
}

#[test]
fn minilm_matches_sentence_transformers() {
    let expected = expected("minilm");
    let builder = cpu_builder("sentence-transformers/all-MiniLM-L6-v2");
    let cases = items(&expected["embeddings"]);
    let texts = request(cases.iter().map(|case| case["text"].as_str().unwrap())).with_truncate_sequence(true);
    for (builder, least) in
        [(builder.clone().with_dtype(ModelDType::F32), 0.99999), (builder.with_isq(IsqType::Q8_0), 0.999)]
    {
        let vectors = builder.build_blocking().unwrap().generate_embeddings(texts.clone()).unwrap();
        for (ours, case) in vectors.iter().zip(cases) {
            let cosine = dot(ours, &typed::<Vec<f32>>(&case["values"]));
            assert!((least..1.0001).contains(&cosine), "{cosine} for {}", case["text"]);
        }
    }
}

#[test]
fn the_ms_marco_reranker_matches_sentence_transformers() {
    let expected = expected("minilm");
    let builder = cpu_builder("cross-encoder/ms-marco-MiniLM-L6-v2");
    let model = builder.with_dtype(ModelDType::F32).build_blocking().unwrap();
    let theirs = typed::<Vec<f32>>(&expected["scores"]);
    let request =
        RerankRequest::new(expected["query"].as_str().unwrap(), typed::<Vec<String>>(&expected["documents"]));
    let request = request.with_truncate_sequence(true);
    let all = model.send_rerank_request(request.clone()).unwrap().results;
    assert!(all.len() == theirs.len() && all.is_sorted_by(|a, b| a.score >= b.score));
    assert!(
        all.iter().all(|result| (result.score - theirs[result.index]).abs() < 1e-4),
        "{all:?} and {theirs:?}"
    );
    assert_eq!(model.send_rerank_request(request.with_top_n(2)).unwrap().results, all[..2]);
}
