//! What DeepSeek V4 alone has: its published formats, its two forms of config, and caches of compressed entries.

use hanzo_engine::{ModelDType, Speculation, TextModelBuilder};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::gguf::Gguf;
use serde_json::{Value, json};

use super::architectures::{FULL_PRECISION, assert_matches};
use super::speculation::{always_speculating, outputs};
use super::support::{Adapted, Recording, Tiny, assert_fails, builder, logits, reference_tokens};

fn tiny() -> Tiny {
    Tiny::named("deepseek_v4")
}

/// The logits after a prompt that has two entries of the heavily compressed layer.
fn late_logits(builder: TextModelBuilder) -> Vec<f32> {
    logits(&builder.build_blocking().unwrap(), &reference_tokens(260))
}

#[test]
fn fp8_checkpoints_with_fp4_or_nvfp4_experts_match_transformers() {
    for (name, expert_type) in [("deepseek_v4-fp4", DType::MXFP4), ("deepseek_v4-nvfp4", DType::NVFP4S)] {
        let tiny = Tiny::of("formats", name);
        let folder = tiny.folder();
        assert_matches(&tiny, builder(&folder).with_dtype(ModelDType::F32), FULL_PRECISION);

        // Unless floats are asked for, the experts keep their codes. No choice depends on rounding at the first token.
        let model = builder(&folder).build_blocking().unwrap();
        assert!(model.info().parameters.contains_key(&expert_type.to_string()), "{name}");
        let error = tiny.rows[0].relative_error(&logits(&model, &reference_tokens(1)));
        assert!(error < 0.06, "{name} is off by {error}");
    }
}

#[test]
fn an_adapter_matches_peft_whether_it_is_applied_or_merged() {
    let Adapted { tiny, base, source, .. } = &Adapted::named("deepseek_v4");
    let plain = builder(base).with_dtype(ModelDType::F32);
    assert_matches(tiny, plain.clone().with_lora(source), FULL_PRECISION);
    assert_matches(tiny, plain.with_merged_lora(source), FULL_PRECISION);
}

#[test]
fn a_config_as_transformers_saves_it_is_the_same_model() {
    let published = tiny();
    let mut compress_rope = published.config["rope_scaling"].clone();
    compress_rope["rope_theta"] = published.config["compress_rope_theta"].clone();
    compress_rope["attention_factor"] = json!(1.0);
    let main_rope = json!({"rope_type": "default", "rope_theta": published.config["rope_theta"]});
    let mut saved = published
        .clone()
        .with(
            "layer_types",
            ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        )
        .with("mlp_layer_types", ["hash_moe", "moe", "moe"])
        .with("partial_rotary_factor", 0.25)
        .with("rope_parameters", json!({"main": main_rope, "compress": compress_rope}));
    for key in
        ["compress_ratios", "num_hash_layers", "qk_rope_head_dim", "rope_scaling", "compress_rope_theta"]
    {
        saved = saved.with(key, Value::Null);
    }
    assert!(late_logits(builder(&saved.folder())) == late_logits(builder(&published.folder())));

    saved.config["rope_parameters"]["compress"]["twist"] = json!(2);
    assert_fails(builder(&saved.folder()).build_blocking(), "`rope_parameters.compress.twist`");
}

#[test]
fn a_checkpoint_that_cannot_work_is_refused() {
    for (key, value, words) in [
        ("compress_ratios", json!([0, 4]), "fewer entries"),
        ("compress_ratios", json!([0, 4, 64]), "ratio of 64"),
        ("compress_ratios", json!([0, 4, 0]), "layers.2.attn.compressor"),
        ("compress_rate_hca", json!(64), "compressor.ape"),
        ("layer_types", json!(vec!["full_attention"; 3]), "full_attention"),
        ("num_hash_layers", json!(0), "tid2eid"),
        ("num_key_value_heads", json!(2), "num_key_value_heads"),
        ("o_groups", json!(3), "o_groups"),
        ("index_head_dim", json!(8), "indexer"),
        ("swiglu_limit", json!(0), "swiglu_limit"),
        ("hc_mult", json!(32), "hc_attn_fn"),
        ("hc_mult", json!(1 << 24), "`hc_mult` of over 32"),
    ] {
        assert_fails(builder(&tiny().with(key, value).folder()).build_blocking(), words);
    }

    let folder = tempfile::tempdir().unwrap();
    let mut file = tiny().gguf(DType::F16).unwrap();
    let other_limit = file.clone().with("deepseek4.swiglu_clamp_shexp", [2.0; 3]);
    assert_fails(builder(&other_limit.save(&folder, "a.gguf")).build_blocking(), "swiglu_clamp_shexp");
    let table = file.tensors.iter_mut().find(|tensor| tensor.name.contains("tid2eid")).unwrap();
    table.bytes[0] = 4;
    assert_fails(builder(&file.save(&folder, "b.gguf")).build_blocking(), "names the expert 4");
}

#[test]
fn a_written_gguf_file_has_its_table_of_experts_as_integers() {
    let folder = tempfile::tempdir().unwrap();
    let source = tiny().gguf(DType::F32).unwrap().save(&folder, "source.gguf");
    let written = folder.path().join("written.gguf");
    builder(&source).with_dtype(ModelDType::F16).quantize_blocking(&written).unwrap();
    assert_eq!(
        Gguf::open(&written).unwrap().tensors["blk.0.ffn_gate_tid2eid.weight"].dtype,
        Err("I32".into())
    );
}

#[test]
fn rejected_draft_tokens_leave_no_trace_in_the_compressed_entries() {
    let folder = tiny().folder();
    let plain = builder(&folder).with_speculation(Speculation::Off).build_blocking().unwrap();
    let model = always_speculating(builder(&folder).with_draft_model(folder.path().display()));
    assert!(outputs(&model, 6) == outputs(&plain, 6));
    let stats = model.stats();
    assert!(stats.accepted_guesses < stats.guessed_tokens, "{stats:?}");
    assert!(2 * stats.accepted_guesses >= stats.generated_tokens, "{stats:?}");
}

#[test]
fn a_prompt_that_is_restored_from_disk_inside_a_group_gives_the_same_bits() {
    let folder = tiny().folder();
    let cache = tempfile::tempdir().unwrap();
    let run = || {
        let model = builder(&folder).with_prefix_cache_dir(cache.path()).build_blocking().unwrap();
        let recording = Recording::default();
        // Decoding completes the third group of 128 tokens, most of which the first run computed.
        let response = model.send_completion_request(recording.request(&reference_tokens(388), 378)).unwrap();
        (recording.rows(), response.usage.cached_tokens)
    };
    let (cold, none) = run();
    let (warm, restored) = run();
    assert_eq!((none, restored), (0, 352));
    assert!(warm == cold);
}

#[test]
fn beyond_its_windows_the_cache_holds_only_compressed_entries() {
    let folder = tiny().folder();
    let allocated = |tokens: usize| {
        let model =
            builder(&folder).with_prefill_chunk(32).with_prefix_cache_n(None).build_blocking().unwrap();
        logits(&model, &reference_tokens(tokens));
        model.stats().cache_allocated_bytes
    };
    // In F16, a block has four entries of the sparse layer and of its indexer, and room for one of the last layer.
    let block_bytes = 2 * (4 * (128 + 64) + 128);
    assert_eq!(allocated(640) - allocated(320), 20 * block_bytes);
}
