//! What is particular to Gemma 4's decoder and tokenizer. Its images and sound are tested in `audio_input/gemma4.rs`.

use hanzo_engine::{ModelDType, Speculation};
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};

use crate::architectures::{FULL_PRECISION, assert_matches};
use crate::speculation::{always_speculating, outputs};
use crate::support::{GgufFile, Tiny, assert_fails, builder, expected, gguf_tensor, typed};

#[test]
fn its_gguf_vocabulary_gives_the_ids_of_llama_cpp() {
    let tokens = expected("tokens");
    let case = expected("gemma4_tokens");
    let mut vocabulary = tokens["sentencepiece"]["vocabulary"].clone();
    for (key, value) in case["changes"].as_object().unwrap() {
        vocabulary[key] = value.clone();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = GgufFile::vocabulary(&vocabulary).save(&folder, "vocabulary.gguf");
    let tokenizer = builder(&path).build_tokenizer_blocking().unwrap();
    for (text, ids) in typed::<Vec<String>>(&tokens["texts"]).iter().zip(typed::<Vec<Vec<u32>>>(&case["ids"]))
    {
        assert_eq!(tokenizer.encode(text, false).unwrap(), ids, "{text:?}");
        assert_eq!(&tokenizer.decode(&ids, true).unwrap(), text);
    }
    assert_eq!(vocabulary["add_bos_token"], false);
    assert_eq!(tokenizer.encode("", true).unwrap(), [1]);
}

#[test]
fn the_heads_of_full_attention_are_read_in_either_of_transformers_spellings() {
    let by_layer = json!({"01": {"head_dim": 64, "num_key_value_heads": 1}});
    let tiny = Tiny::named("gemma4_text")
        .with("global_head_dim", Value::Null)
        .with("num_global_key_value_heads", Value::Null)
        .with("per_layer_config", by_layer);
    assert_matches(&tiny, builder(&tiny.folder()).with_dtype(ModelDType::F32), FULL_PRECISION);
}

#[test]
fn the_kv_cache_scales_that_a_converted_nvfp4_checkpoint_has_change_nothing() {
    let tiny = Tiny::named("gemma4_text");
    let mut file = tiny.gguf(DType::F16).unwrap();
    for name in ["blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"] {
        file.tensors.push(gguf_tensor(name, vec![1], DType::F32, &[0.5]));
    }
    let folder = tempfile::tempdir().unwrap();
    assert_matches(
        &tiny,
        builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
        FULL_PRECISION,
    );
}

/// Draft tokens give a sequence several outputs, and in a batch they lie between the rows of others' prompts.
#[test]
fn the_layers_that_run_only_on_outputs_keep_their_bits_with_draft_tokens() {
    let folder = Tiny::of("hearing", "gemma4").folder();
    let plain = builder(&folder).with_speculation(Speculation::Off).build_blocking().unwrap();
    let drafting =
        always_speculating(builder(&folder).with_speculation(Speculation::Ngram).with_prefill_chunk(13));
    assert!(outputs(&drafting, 6) == outputs(&plain, 6));
    assert!(drafting.stats().accepted_guesses > 0);
}

#[test]
fn a_config_that_cannot_work_is_refused_by_name() {
    for (key, value, words) in [
        ("per_layer_config", json!({"1": {"intermediate_size": 64}}), "intermediate_size"),
        ("layer_types", json!(["full_attention", "full_attention"]), "layers.0.self_attn"),
        ("num_kv_shared_layers", json!(1), "layer 1 has no layer to share keys with"),
        ("num_kv_shared_layers", json!(9), "layer 0 has no layer to share keys with"),
        ("num_global_key_value_heads", json!(3), "3 key heads"),
        ("top_k_experts", json!(5), "choose 5 of 4 experts"),
        ("num_experts", json!(null), "num_experts"),
        ("enable_moe_block", json!(false), "experts"),
        ("hidden_size_per_layer_input", json!(32), "embed_tokens_per_layer"),
        ("rope_parameters", json!({"full_attention": {"rope_theta": 1e6}}), "no rope for its layer 0"),
        ("use_bidirectional_attention", json!("all"), "`use_bidirectional_attention`"),
    ] {
        assert_fails(builder(&Tiny::named("gemma4_text").with(key, value).folder()).build_blocking(), words);
    }
    let uneven = Tiny::named("gemma4_text")
        .with("layer_types", ["full_attention"; 2])
        .with("per_layer_config", json!({"1": {"head_dim": 64}}));
    assert_fails(builder(&uneven.folder()).build_blocking(), "layers 0 and 1 other heads");
}

#[test]
fn an_assistant_is_refused_with_the_reason() {
    let tiny = Tiny::named("gemma4_text");
    for model_type in ["gemma4_assistant", "gemma4_unified_assistant"] {
        let mut assistant = tiny.clone();
        assistant.config =
            json!({"model_type": model_type, "backbone_hidden_size": 256, "text_config": tiny.config});
        let folder = assistant.folder();
        assert_fails(builder(&folder).build_blocking(), "Gemma 4 assistant");
        assert!(!builder(&folder).inspect_blocking().unwrap().supported);
    }
    let folder = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().with("general.architecture", "gemma4-assistant");
    assert_fails(builder(&file.save(&folder, "tiny.gguf")).build_blocking(), "Gemma 4 assistant");
}
