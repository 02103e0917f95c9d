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
