//! The settings of MiniMax M2 and MiMo-V2-Flash that their tiny checkpoints do not show.

use hanzo_engine::{Cluster, IsqType, Split};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::{Checkpoint, ModelLocator};
use serde_json::{Value, json};

use super::architectures::decoded;
use super::support::{Tiny, assert_fails, builder, far_logits};

fn logits_of(tiny: &Tiny) -> Vec<f32> {
    far_logits(builder(&tiny.folder()))
}

#[test]
fn mimo_is_the_same_model_under_its_publishers_keys_and_under_those_of_transformers() {
    let published = Tiny::named("mimo_v2_flash")
        .with("rms_norm_eps", Value::Null)
        .with("rope_theta", 900)
        .with("swa_rope_theta", 70)
        .with("partial_rotary_factor", 0.5);
    let rope =
        |theta: u32| json!({"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5});
    let mut saved_by_transformers = Tiny::named("mimo_v2_flash")
        .with("rope_parameters", json!({"full_attention": rope(900), "sliding_attention": rope(70)}))
        .with("layer_types", ["full_attention", "sliding_attention"])
        .with("sliding_window", 21);
    let publishers_keys = ["hybrid_layer_pattern", "sliding_window_size", "layernorm_epsilon"];
    let settings = saved_by_transformers.config.as_object_mut().unwrap();
    settings.retain(|key, _| !key.starts_with("swa_") && !publishers_keys.contains(&key.as_str()));

    let expected = logits_of(&published);
    assert!(logits_of(&saved_by_transformers) == expected);
    assert!(logits_of(&published.with("swa_rope_theta", 80)) != expected);
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    for (name, key, value, words) in [
        ("minimax_m2", "attn_type_list", json!([0, 1]), "lightning attention"),
        ("minimax_m2", "qk_norm_type", json!("per_head"), "`qk_norm_type`"),
        ("minimax_m2", "layernorm_mlp_beta", json!(0.5), "`layernorm_mlp_beta`"),
        ("mimo_v2_flash", "v_head_dim", json!(64), "`v_head_dim`"),
        ("mimo_v2_flash", "swa_num_key_value_heads", json!(3), "3 key heads"),
        ("mimo_v2_flash", "hybrid_layer_pattern", json!([1, 0]), "layers.0.self_attn.k_proj"),
    ] {
        assert_fails(builder(&Tiny::named(name).with(key, value).folder()).build_blocking(), words);
    }
}

#[test]
fn a_mimo_gguf_file_whose_layers_of_one_type_differ_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = Tiny::named("mimo_v2_flash").gguf(DType::F16).unwrap();
    let path = file.with("mimo2.attention.sliding_window_pattern", [1, 1]).save(&folder, "tiny.gguf");
    assert_fails(builder(&path).build_blocking(), "`mimo2.attention.head_count_kv`");
}

#[test]
fn norms_over_the_heads_of_several_ranks_keep_their_bits_in_a_batch() {
    let folder = Tiny::named("minimax_m2").folder();
    let cluster = Cluster::local(2).unwrap().with_split(Split::Tensor);
    let sharded = builder(&folder).with_cluster(cluster).with_isq(IsqType::Q8_0);
    let build = |chunk| sharded.clone().with_prefill_chunk(chunk).build_blocking().unwrap();
    assert!(decoded(&build(1000), 0) == decoded(&build(13), 5));
}

/// MiMo-V2-Flash's layout, with blocks of 4 rows in place of 128: each of four ranks has 6 rows of keys and 4 of values.
#[test]
fn fp8_scales_that_span_a_ranks_keys_and_values_apply_as_in_its_fused_matrix() {
    const FP8_ONE: u8 = 0x38;
    const COLUMNS: usize = 32;
    let quantization = json!({"quant_method": "fp8", "weight_block_size": [4, COLUMNS]});
    let folder = Tiny::named("mimo_v2_flash").with("quantization_config", quantization).folder();
    let mut header = json!({});
    let mut data = Vec::new();
    let mut add = |name: String, dtype: &str, shape: [usize; 2], bytes: Vec<u8>| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    };
    for (projection, rows, scales) in [("k_proj", 24, 1..9u8), ("v_proj", 16, 11..15)] {
        add(format!("{projection}.weight"), "F8_E4M3", [rows, COLUMNS], vec![FP8_ONE; rows * COLUMNS]);
        let bytes = scales.clone().flat_map(|scale| f32::from(scale).to_le_bytes()).collect();
        add(format!("{projection}.weight_scale_inv"), "F32", [scales.len(), 1], bytes);
    }
    let header = header.to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    std::fs::write(folder.path().join("model.safetensors"), file).unwrap();

    let locator = ModelLocator { model: folder.path().display().to_string(), ..ModelLocator::default() };
    let Ok(Checkpoint::Folder(files)) = locator.open(&Default::default()) else {
        panic!("it is not a folder")
    };
    let tensors = files.fetch_tensors(true).unwrap();
    let row_scales =
        |name: &str| Vec::from_iter(tensors[name].to_f32().unwrap().chunks(COLUMNS).map(|row| row[0] as u8));
    let keys = [[1, 1, 1, 1, 2, 2], [3, 3, 3, 3, 4, 4], [5, 5, 5, 5, 6, 6], [7, 7, 7, 7, 8, 8]];
    let values = [[2, 2, 11, 11], [4, 4, 12, 12], [6, 6, 13, 13], [8, 8, 14, 14]];
    assert_eq!(row_scales("k_proj.weight"), keys.concat());
    assert_eq!(row_scales("v_proj.weight"), values.concat());
}
