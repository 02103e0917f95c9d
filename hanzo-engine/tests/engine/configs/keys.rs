//! A key that could change the result is read, is harmless, or is an error that names it.

use hanzo_engine::Error;
use hanzo_engine_cpu::DType;
use hanzo_engine_models::config::flatten;
use hanzo_engine_models::{TextArchitecture, settings};
use serde_json::{Value, json};

use crate::support::{Tiny, builder, expected, far_logits};

#[track_caller]
fn assert_refused(path: &std::path::Path, key: &str) {
    let error =
        hanzo_engine::ModelBuilder::new(path.display()).with_force_cpu().build_blocking().unwrap_err();
    assert!(
        matches!(&error, Error::Unsupported(message) if message.contains(&format!("`{key}`"))),
        "{key}: {error}"
    );
    assert!(!builder(path).inspect_blocking().unwrap().supported, "{key}");
}

#[test]
fn every_key_that_transformers_saves_is_known() {
    let mut refusals = Vec::new();
    for (name, config) in expected("configs").as_object().unwrap() {
        // With code of its own, a model gets no benefit of the doubt.
        let mut config = config.clone();
        config["auto_map"] = json!({"AutoModel": "modeling.Model"});
        let architecture = TextArchitecture::for_config(&flatten(&config)).unwrap();
        refusals.extend(
            settings::check_config(&config, architecture).err().map(|error| format!("{name}: {error}")),
        );
    }
    assert!(refusals.is_empty(), "{refusals:#?}");
}

#[test]
fn a_config_key_that_could_change_the_result_is_refused_by_name() {
    for (name, key, value, named) in [
        ("llama", "clip_qkv", json!(8), "clip_qkv"),
        // These names have no word for a part of a transformer, or have one that sounds like bookkeeping.
        ("llama", "dim_model_base", json!(256), "dim_model_base"),
        ("llama", "use_parallel_adapter", json!(true), "use_parallel_adapter"),
        ("llama", "compress_ratios", json!([4, 128]), "compress_ratios"),
        ("llama", "conv_L_cache", json!(3), "conv_L_cache"),
        ("llama", "merge_type", json!("pool"), "merge_type"),
        ("llama", "attention_multiplier", json!(0.5), "attention_multiplier"),
        ("llama", "rope_interleaved", json!(true), "rope_interleaved"),
        ("llama", "layer_types", json!(["full_attention", "sliding_attention"]), "layer_types"),
        ("llama", "rope_scaling", json!({"type": "dynamic", "alpha": 1000}), "rope_scaling.alpha"),
        ("llama", "text_config", json!({"final_logit_softcapping": 30}), "final_logit_softcapping"),
        ("qwen3_next", "output_gate_type", json!("sigmoid"), "output_gate_type"),
        ("deepseek_v3", "is_causal", json!(false), "is_causal"),
        ("deepseek_v3", "topk_method", json!("lottery"), "topk_method"),
        ("granite", "position_embedding_type", json!("alibi"), "position_embedding_type"),
        (
            "gemma3_text",
            "rope_parameters",
            json!({"full_attention": {"twist": 2}}),
            "rope_parameters.full_attention.twist",
        ),
    ] {
        assert_refused(Tiny::named(name).with(key, value).folder().path(), named);
    }
    let mut vision_model = Tiny::of("vision", "gemma3");
    vision_model.config["vision_config"]["qk_norm"] = json!(true);
    assert_refused(vision_model.folder().path(), "vision_config.qk_norm");
}

#[test]
fn a_publishers_note_is_harmless_unless_the_model_has_code_of_its_own() {
    let plain = Tiny::named("llama");
    let bookkeeping =
        json!({"unsloth_fixed": true, "attention_dropout": 0.1, "mask_token_id": 4, "clip_qkv": null});
    let with_all = |tiny: Tiny, keys: &Value| {
        keys.as_object().unwrap().iter().fold(tiny, |tiny, (key, value)| tiny.with(key, value.clone()))
    };
    let noted = with_all(plain.clone(), &bookkeeping).with("walrus", "tusks").with("qk_layer_norms", false);
    let expected = far_logits(builder(&plain.folder()));
    assert!(far_logits(builder(&noted.folder())) == expected);

    let remote = json!({"auto_map": {"AutoModelForCausalLM": "modeling.Walrus"}});
    let renamed = json!({"model_type": "walrus", "architectures": ["LlamaForCausalLM"]});
    for own_code in [remote, renamed] {
        assert_refused(with_all(noted.clone(), &own_code).folder().path(), "walrus");
        let careful = with_all(with_all(plain.clone(), &bookkeeping), &own_code);
        assert!(far_logits(builder(&careful.folder())) == expected);
    }
}

#[test]
fn the_extra_keys_of_phi_4_mini_are_accepted_at_their_published_values() {
    let plain = Tiny::named("phi3");
    let published = plain
        .clone()
        .with("auto_map", json!({"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}))
        .with("full_attn_mod", 1)
        .with("interpolate_factor", 1);
    assert!(far_logits(builder(&published.folder())) == far_logits(builder(&plain.folder())));
    assert_refused(published.with("full_attn_mod", 2).folder().path(), "full_attn_mod");
}

#[test]
fn a_gguf_key_that_could_change_the_result_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (name, key, value) in [
        ("llama", "llama.attention.clamp_kqv", json!(8.0)),
        ("llama", "llama.walrus", json!(false)),
        ("llama", "llama.rope.scaling.attn_factor", json!(1.5)),
        ("llama", "llama.attention.head_count_kv", json!([2, 1])),
        ("llama", "llama.feed_forward_length", json!([160, 128])),
        ("qwen3_moe", "qwen3moe.expert_gating_func", json!(4)),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", json!(0.1)),
        ("deepseek_v3", "deepseek2.attention.causal", json!(false)),
    ] {
        let file = Tiny::named(name).gguf(DType::F16).unwrap().with(key, value);
        assert_refused(&file.save(&folder, "tiny.gguf"), key);
    }
}

#[test]
fn gguf_keys_that_change_nothing_are_accepted() {
    let file = Tiny::named("llama").gguf(DType::F16).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let expected = far_logits(builder(&file.save(&folder, "plain.gguf")));
    let noted = file
        .with("general.walrus", 3)
        .with("llama.attention.clamp_kqv", 0.0)
        .with("llama.attention.causal", true)
        .with("llama.rope.scaling.attn_factor", 1.0)
        .with("llama.rope.dimension_sections", [0; 4])
        .with("llama.attention.head_count", [4; 2])
        .with("llama.feed_forward_length", [160; 2]);
    assert!(far_logits(builder(&noted.save(&folder, "noted.gguf"))) == expected);
}

#[test]
fn layers_are_described_in_any_of_transformers_ways() {
    let logits = |tiny: &Tiny| far_logits(builder(&tiny.folder()));
    let sparse = Tiny::named("glm_moe_dsa");
    let unlisted = sparse.clone().with("indexer_types", Value::Null);
    for tiny in [
        unlisted.clone().with("index_topk_pattern", "FSF"),
        unlisted.clone().with("index_topk_freq", 2).with("index_skip_topk_offset", 1),
    ] {
        assert!(logits(&tiny) == logits(&sparse));
    }
    // The second layer has no indexer's tensors, so a config that gives it one must be noticed.
    for tiny in [unlisted.clone().with("index_topk_pattern", "FFS"), unlisted.with("index_topk_freq", 2)] {
        let error = builder(&tiny.folder()).build_blocking().unwrap_err();
        assert!(error.to_string().contains("layers.1.self_attn.indexer"), "{error}");
    }

    let windowed = Tiny::named("mistral-window");
    let with_kind = |kind| logits(&windowed.clone().with("layer_types", [kind; 2]));
    assert!(with_kind("sliding_attention") == logits(&windowed));
    assert!(with_kind("full_attention") == logits(&windowed.clone().with("sliding_window", Value::Null)));
    assert!(with_kind("full_attention") != logits(&windowed));
}
