//! The settings of BERT's descendants. Their outputs are checked with those of the other pooling models.

use hanzo_engine::ModelDType;
use hanzo_engine_cpu::DType;
use hanzo_engine_models::config::flatten;
use hanzo_engine_models::{TextArchitecture, settings};
use serde_json::{Value, json};

use super::{cpu_builder, largest_error};
use crate::support::{Tiny, assert_fails, expected};

fn error_of(tiny: &Tiny) -> f32 {
    largest_error(tiny, &cpu_builder(&tiny.folder()).with_dtype(ModelDType::F32).build_blocking().unwrap())
}

#[test]
fn the_configs_that_transformers_saves_are_accepted() {
    for (name, config) in expected("encoder_configs").as_object().unwrap() {
        // With code of its own, a model gets no benefit of the doubt.
        let mut config = config.clone();
        config["auto_map"] = json!({"AutoModel": "modeling.Model"});
        let architecture = TextArchitecture::for_config(&config).unwrap();
        assert_eq!(architecture.name, name);
        settings::check_config(&config, architecture).unwrap();
        drop((architecture.configure)(&flatten(&config)).unwrap());
    }
}

#[test]
fn a_variant_that_is_not_supported_is_refused_by_name() {
    for (name, key, value, words) in [
        ("nomic-mean", "moe_every_n_layers", json!(2), "`moe_every_n_layers`"),
        ("nomic-mean", "prenorm", json!(true), "`prenorm`"),
        ("nomic-mean", "rotary_emb_fraction", json!(0.5), "`rotary_emb_fraction`"),
        ("nomic-mean", "rotary_emb_scale_base", json!(512), "`rotary_emb_scale_base`"),
        ("nomic-mean", "head_dim", json!(32), "`head_dim`"),
        ("nomic-mean", "n_head", json!(32), "heads of 3"),
        ("gte-new-reranker", "logn_attention_scale", json!(true), "`logn_attention_scale`"),
        ("gte-new-reranker", "rope_scaling", json!({"type": "ntk"}), "`factor`"),
        ("gte-new-reranker", "rope_scaling", json!({"type": "ntk", "factor": 2, "mixed_b": 1}), "mixed_b"),
        ("gte-cls", "rope_parameters", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("modernbert-reranker", "classifier_pooling", json!("max"), "`classifier_pooling`"),
        ("modernbert-reranker", "global_attn_every_n_layers", json!(0), "global_attn_every_n_layers"),
        ("mpnet-mean", "relative_attention_num_buckets", json!(64), "`relative_attention_num_buckets`"),
        ("mpnet-mean", "max_position_embeddings", json!(2), "no positions"),
        ("distilbert-labels", "n_heads", json!(5), "5 heads"),
    ] {
        assert_fails(
            cpu_builder(&Tiny::of("readers", name).with(key, value).folder()).build_blocking(),
            words,
        );
    }
}

#[test]
fn each_setting_of_positions_shows_in_the_output() {
    for (name, key, value) in [
        ("nomic-mean", "rotary_emb_base", json!(1000)),
        ("gte-cls", "rope_parameters", Value::Null),
        ("gte-new-reranker", "rope_scaling", json!({"type": "default", "rope_theta": 1600})),
        ("modernbert-cls", "local_attention", json!(14)),
        ("modernbert-cls", "local_rope_theta", Value::Null),
        ("modernbert-cls", "global_attn_every_n_layers", json!(3)),
        ("modernbert-reranker", "classifier_pooling", json!("cls")),
    ] {
        let error = error_of(&Tiny::of("readers", name).with(key, value));
        assert!(error > 1e-4, "{name} is within {error} with another `{key}`");
    }
}

#[test]
fn a_modernbert_file_may_list_its_local_layers() {
    let tiny = Tiny::of("readers", "modernbert-cls");
    let file = tiny
        .gguf(DType::F16)
        .unwrap()
        .with("modern-bert.attention.sliding_window_pattern", [false, true, false]);
    let folder = tempfile::tempdir().unwrap();
    let builder =
        cpu_builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32).with_context_length(72);
    assert!(largest_error(&tiny, &builder.build_blocking().unwrap()) < 1e-4);
}

#[test]
fn a_vocab_txt_serves_as_the_tokenizer() {
    for name in ["distilbert-labels", "bert-reranker"] {
        let tiny = Tiny::of("readers", name);
        let mut tokens = Vec::from_iter(tiny.files["tokenizer.json"]["model"]["vocab"].as_object().unwrap());
        tokens.sort_by_key(|(_, id)| id.as_u64());
        let lines = Vec::from_iter(tokens.iter().map(|(token, _)| token.as_str())).join("\n");
        let folder = tiny.folder();
        std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
        let load = |vocab: &str, config: Value| {
            std::fs::write(folder.path().join("vocab.txt"), vocab).unwrap();
            std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
            cpu_builder(&folder).with_dtype(ModelDType::F32).with_context_length(80).build_blocking()
        };
        assert!(largest_error(&tiny, &load(&lines, json!({})).unwrap()) < 1e-4, "{name}");
        let cased = load(&lines, json!({"do_lower_case": false})).unwrap();
        assert_eq!(cased.tokenize("Quiet quiet", true).unwrap(), [2, 1, 4, 3]);
        assert_fails(load(&lines, json!({"tokenizer_class": "BertJapaneseTokenizer"})), "tokenizer.json");
        assert_fails(load(&lines.replace("[SEP]", "[END]"), json!({})), "`[SEP]`");
    }
}

#[test]
fn embedding_gemma_2_loads_from_each_of_its_layouts() {
    let tiny = Tiny::of("readers", "embedding-gemma2");
    let mut with_towers = tiny.clone().with("vision_config", json!({"model_type": "gemma4_vision"}));
    for name in
        ["vision_tower.encoder.layers.0.mlp.up_proj.weight", "embed_vision.embedding_projection.weight"]
    {
        let mut tensor = tiny.tensors[0].clone();
        tensor.name = name.into();
        with_towers.tensors.push(tensor);
    }
    let mut text_only = tiny.clone();
    text_only.config = tiny.config["text_config"].clone();
    let text_only = text_only.with("architectures", ["EmbeddingGemma2TextModel"]);
    let global_keys = text_only.clone().with("per_layer_config", Value::Null).with("global_head_dim", 32);
    for layout in [&with_towers, &text_only, &global_keys] {
        assert!(error_of(layout) < 1e-4, "{}", layout.config);
    }

    for (overrides, words) in [
        (json!({"0": {"head_dim": 8}, "1": {"head_dim": 32}}), "`per_layer_config`"),
        (json!({"1": {"sliding_window": 4}}), "sliding_window"),
    ] {
        let varied = text_only.clone().with("per_layer_config", overrides);
        assert_fails(cpu_builder(&varied.folder()).build_blocking(), words);
    }
}
