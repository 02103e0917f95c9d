//! LFM and Nemotron-H: their configs as publishers spell them, the variants that are refused, and their adapters.

use hanzo_engine::ModelDType;
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};

use super::architectures::{FULL_PRECISION, assert_matches};
use super::support::{Adapted, Tiny, assert_fails, builder, far_logits};

fn changed(name: &str, changes: &Value) -> Tiny {
    let changes = changes.as_object().unwrap().iter();
    changes.fold(Tiny::named(name), |tiny, (key, value)| tiny.with(key, value.clone()))
}

#[test]
fn other_spellings_describe_the_same_model() {
    for (name, changes) in [
        (
            "lfm2",
            json!({
                "layer_types": null, "full_attn_idxs": [1], "intermediate_size": 64, "tie_word_embeddings": false,
                "tie_embedding": true, "block_dim": 96, "block_norm_eps": 0.02, "block_use_swiglu": true,
                "block_use_xavier_init": true, "conv_dim": 96, "num_heads": 3, "use_pos_enc": true,
            }),
        ),
        ("lfm2", json!({"block_ff_dim": null, "intermediate_size": 240, "block_ffn_dim_multiplier": null})),
        ("lfm2", json!({"block_ff_dim": 160, "block_auto_adjust_ff_dim": false})),
        (
            "lfm3",
            json!({
                "rope_parameters": {
                    "full_attention": {"rope_type": "default", "rope_theta": 750_000, "partial_rotary_factor": 0.5},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 5000},
                },
                "use_sandwich_norm": true, "conv_bias": false,
                "auto_map": {"AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"},
            }),
        ),
        (
            "nemotron_h",
            json!({
                "hybrid_override_pattern": null, "layers_block_type": ["mamba", "attention", "moe"],
                "num_hidden_layers": null, "time_step_limit": [0.0, 1e308], "head_dim": null, "attention_head_dim": 32,
                "n_groups": null, "mamba_n_groups": 2, "rms_norm_eps": 1e-5, "mtp_layers_block_type": ["attention", "moe"],
                "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
            }),
        ),
    ] {
        let expected = far_logits(builder(&Tiny::named(name).folder()));
        assert!(far_logits(builder(&changed(name, &changes).folder())) == expected, "{changes}");
    }
}

#[test]
fn a_variant_that_would_run_wrongly_is_refused() {
    for (name, changes, words) in [
        ("lfm2", json!({"architectures": ["Lfm2BidirectionalModel"]}), "`Lfm2BidirectionalModel`"),
        ("lfm2", json!({"use_pos_enc": false}), "`use_pos_enc`"),
        ("lfm2", json!({"sliding_window": 30}), "`sliding_window`"),
        ("lfm2", json!({"conv_L_cache": 1}), "taps, not 1"),
        ("lfm2", json!({"block_multiple_of": 0}), "block_multiple_of"),
        ("lfm3", json!({"use_sandwich_norm": false}), "post_ffn_norm"),
        ("lfm3", json!({"use_attention_gate": false}), "does not use"),
        ("nemotron_h", json!({"mlp_hidden_act": "silu"}), "`mlp_hidden_act`"),
        ("nemotron_h", json!({"time_step_limit": [0.0, 5.0]}), "`time_step_limit`"),
        ("nemotron_h", json!({"hybrid_override_pattern": "M*"}), "lists 2 layers"),
        ("nemotron_h", json!({"n_groups": 3}), "3 key heads"),
    ] {
        assert_fails(builder(&changed(name, &changes).folder()).build_blocking(), words);
    }
}

#[test]
fn a_peft_adapter_fits_either_format_of_model() {
    for Adapted { tiny, base, source, .. } in &["lfm3-lora", "nemotron_h-lora"].map(Adapted::named) {
        let gguf = tiny.gguf(DType::F32).unwrap().save(base, "tiny.gguf");
        for model in [base.path(), &gguf] {
            let in_f32 = builder(model).with_dtype(ModelDType::F32);
            assert_matches(tiny, in_f32.clone().with_lora(source), FULL_PRECISION);
            assert_matches(tiny, in_f32.with_merged_lora(source), FULL_PRECISION);
        }
    }
}
