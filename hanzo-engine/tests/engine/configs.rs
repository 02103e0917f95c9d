//! Configs as publishers write them: old and new layouts, defaults, encodings, and values that cannot work.

mod keys;

use hanzo_engine::{CompletionRequest, Error, FinishReason};
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};

use super::support::{Tiny, assert_fails, builder, far_logits, scripted};

fn logits_of(tiny: &Tiny) -> Vec<f32> {
    far_logits(builder(&tiny.folder()))
}

#[test]
fn rope_settings_are_read_in_the_old_and_new_layouts() {
    let old = Tiny::named("llama");
    let new =
        |parameters: Value| old.clone().with("rope_theta", Value::Null).with("rope_parameters", parameters);
    assert!(logits_of(&new(json!({"rope_type": "default", "rope_theta": 750_000}))) == logits_of(&old));
    assert!(logits_of(&new(json!({"rope_type": "default", "rope_theta": 10_000}))) != logits_of(&old));
    for key in ["type", "rope_type"] {
        let linear = new(json!({key: "linear", "factor": 3, "rope_theta": 750_000}));
        assert!(logits_of(&linear) == logits_of(&Tiny::named("llama-linear")));
        assert_fails(builder(&new(json!({key: "spiral"})).folder()).build_blocking(), "`spiral`");
    }
}

#[test]
fn a_stored_head_is_always_used_and_a_missing_one_is_tied_unless_forbidden() {
    let with_head = Tiny::named("llama");
    let mut headless = with_head.clone();
    headless.tensors.retain(|tensor| tensor.name != "lm_head.weight");
    let untied = logits_of(&with_head);
    let tied = logits_of(&headless.clone().with("tie_word_embeddings", true));
    assert!(untied != tied);
    for flag in [json!(true), json!(false), Value::Null] {
        for nested in [false, true] {
            let place = |tiny: &Tiny| {
                let mut tiny = tiny.clone().with("tie_word_embeddings", flag.clone());
                if nested {
                    tiny.config = json!({"model_type": "llama", "text_config": tiny.config});
                }
                tiny
            };
            assert!(logits_of(&place(&with_head)) == untied);
            if flag == false {
                assert_fails(builder(&place(&headless).folder()).build_blocking(), "lm_head.weight");
            } else {
                assert!(logits_of(&place(&headless)) == tied);
            }
        }
    }
}

#[test]
fn end_tokens_from_every_source_count() {
    let folder = Tiny::named("llama").with("eos_token_id", 3).folder();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [3, 41]}"#).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), r#"{"eos_token": {"content": "9"}}"#)
        .unwrap();
    let model = builder(&folder).build_blocking().unwrap();
    for end in [3, 41, 57] {
        let response =
            model.send_completion_request(scripted(CompletionRequest::new("a"), &[98, end, 99])).unwrap();
        assert_eq!(
            (response.choices[0].text.as_str(), response.choices[0].finish_reason),
            ("b", FinishReason::Stop)
        );
    }
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let folder = Tiny::named("llama").folder();
    let tokens = |request: CompletionRequest| {
        let request = request.set_sampler_max_len(20).set_sampler_ignore_eos(true).set_sampler_seed(1);
        builder(&folder)
            .build_blocking()
            .unwrap()
            .send_completion_request(request)
            .unwrap()
            .choices
            .remove(0)
            .token_ids
    };
    let request = CompletionRequest::new("a");
    let ours = tokens(request.clone());
    assert_eq!(
        ours,
        tokens(request.clone().set_sampler_temperature(0.7).set_sampler_topp(0.9).set_sampler_topk(50))
    );
    let hot = tokens(request.clone().set_sampler_temperature(1.5).set_sampler_topk(5));
    std::fs::write(folder.path().join("generation_config.json"), r#"{"temperature": 1.5, "top_k": 5}"#)
        .unwrap();
    assert!(tokens(request.clone()) == hot && hot != ours);
    assert_eq!(tokens(request.set_sampler_temperature(0.7).set_sampler_topk(50)), ours);
}

#[test]
fn configs_load_as_editors_and_python_save_them() {
    let tiny = Tiny::named("llama");
    let folder = tiny.folder();
    let expected = logits_of(&tiny);
    let text = serde_json::to_string_pretty(&tiny.config).unwrap();
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let with_bom = format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
    for bytes in [utf16, with_bom, text.replacen('{', r#"{"_limit": [0.0, Infinity],"#, 1).into_bytes()] {
        std::fs::write(folder.path().join("config.json"), bytes).unwrap();
        assert!(far_logits(builder(&folder)) == expected);
    }
}

#[test]
fn a_config_that_cannot_work_is_refused_by_name() {
    for (key, value, words) in [
        ("hidden_size", json!(0), "hidden_size"),
        ("hidden_size", json!("wide"), "hidden_size"),
        ("num_hidden_layers", json!(1u64 << 45), "num_hidden_layers"),
        ("num_hidden_layers", json!(3), "model.layers.2."),
        ("num_key_value_heads", json!(3), "3 key heads"),
        ("intermediate_size", json!(128), "[160, 96]"),
        ("rope_theta", json!(-1), "rope"),
        ("hidden_act", json!("mish"), "`mish`"),
        ("quantization_config", json!({"quant_method": "walrus"}), "walrus"),
    ] {
        assert_fails(builder(&Tiny::named("llama").with(key, value).folder()).build_blocking(), words);
    }
}

#[test]
fn the_settings_of_experts_and_other_mixers_are_checked() {
    for (name, key, value, words) in [
        ("qwen3_moe", "num_experts_per_tok", json!(7), "choose 7 of 6 experts"),
        ("qwen3_moe", "num_experts", json!(5), "mlp.gate.weight"),
        ("qwen3_moe", "num_experts", json!(null), "num_experts"),
        ("deepseek_v3", "n_group", json!(3), "of 3 groups"),
        ("deepseek_v3", "scoring_func", json!("dice"), "`dice`"),
        ("deepseek_v3", "qk_rope_head_dim", json!(15), "size 15"),
        ("deepseek_v32", "index_head_dim", json!(8), "indexer"),
        ("qwen3_next", "linear_num_key_heads", json!(4), "4 key heads"),
        ("qwen3_next", "linear_conv_kernel_dim", json!(1), "1 taps"),
        ("granitemoehybrid", "time_step_limit", json!([0.1, 5.0]), "time_step_limit"),
        ("phi", "partial_rotary_factor", json!(1.5), "turn 48"),
        ("phi3", "rope_scaling", json!({"type": "longrope", "long_factor": [1.0]}), "rope frequencies"),
    ] {
        assert_fails(builder(&Tiny::named(name).with(key, value).folder()).build_blocking(), words);
    }
}

#[test]
fn unknown_architectures_and_tensor_types_are_typed_errors() {
    let tiny = Tiny::named("llama");
    let folder = tempfile::tempdir().unwrap();
    let renamed = tiny.clone().with("model_type", "walrus9").folder();
    let mut file = tiny.gguf(DType::F16).unwrap();
    for path in
        [renamed.path(), &file.clone().with("general.architecture", "walrus9").save(&folder, "a.gguf")]
    {
        let error = builder(path).build_blocking().unwrap_err();
        assert!(
            matches!(&error, Error::UnsupportedArchitecture { name, .. } if name == "walrus9"),
            "{error}"
        );
        assert!(
            hanzo_engine_models::registry::supported_names()
                .iter()
                .all(|name| error.to_string().contains(name)),
            "{error}"
        );
        assert!(!builder(path).inspect_blocking().unwrap().supported);
    }
    file.tensors[2].type_id = 250;
    let error = builder(&file.save(&folder, "b.gguf")).build_blocking().unwrap_err();
    assert!(matches!(&error, Error::UnsupportedTensorType { name, .. } if name == "250"), "{error}");
}

#[test]
fn builder_options_are_checked() {
    let folder = Tiny::named("llama").folder();
    assert_fails(builder(&folder).with_threads(0).build_blocking(), "`threads`");
    assert_fails(builder(&folder).with_max_num_seqs(0).build_blocking(), "`max_num_seqs`");
    assert_fails(builder(&folder).with_context_length(1025).build_blocking(), "1024");
    assert_fails(
        builder(&folder).with_context_length(500).with_max_cache_bytes(20_000).build_blocking(),
        "not enough memory",
    );
    assert_fails(builder(&folder).with_hf_revision("v2").build_blocking(), "local path");
    assert_eq!(builder(&folder).build_blocking().unwrap().context_length(), 1024);
}
