//! How Gemma 4's audio towers are stored in an `mmproj` file.

use serde_json::{Value, json};

use crate::gguf::Keys;
use crate::multimodal::AudioMmprojMapping;
use crate::names::NameTable;

pub(super) const CONFORMER: AudioMmprojMapping = AudioMmprojMapping {
    projector_type: "gemma4a",
    decoder: "gemma4_text",
    tensors: &[CONFORMER_TENSORS, PROJECTOR_TENSORS],
    derived_tensors: &[],
    configs: conformer_configs,
};

pub(super) const UNIFIED: AudioMmprojMapping = AudioMmprojMapping {
    projector_type: "gemma4ua",
    tensors: &[PROJECTOR_TENSORS],
    configs: unified_configs,
    ..CONFORMER
};

const PROJECTOR_TENSORS: &NameTable = &[("mm.a.input_projection", "audio_tower.embedding_projection")];

const CONFORMER_TENSORS: &NameTable = &[
    ("a.conv1d.#", "audio_tower.subsample_conv_projection.layer#.conv"),
    ("a.conv1d.#.norm", "audio_tower.subsample_conv_projection.layer#.norm"),
    ("a.input_projection", "audio_tower.subsample_conv_projection.input_proj_linear"),
    ("a.blk.#.ffn_norm", "audio_tower.layers.#.feed_forward1.pre_layer_norm"),
    ("a.blk.#.ffn_up", "audio_tower.layers.#.feed_forward1.ffw_layer_1"),
    ("a.blk.#.ffn_down", "audio_tower.layers.#.feed_forward1.ffw_layer_2"),
    ("a.blk.#.ffn_post_norm", "audio_tower.layers.#.feed_forward1.post_layer_norm"),
    ("a.blk.#.attn_pre_norm", "audio_tower.layers.#.norm_pre_attn"),
    ("a.blk.#.attn_q", "audio_tower.layers.#.self_attn.q_proj"),
    ("a.blk.#.attn_k", "audio_tower.layers.#.self_attn.k_proj"),
    ("a.blk.#.attn_v", "audio_tower.layers.#.self_attn.v_proj"),
    ("a.blk.#.attn_k_rel", "audio_tower.layers.#.self_attn.relative_k_proj"),
    ("a.blk.#.per_dim_scale.weight", "audio_tower.layers.#.self_attn.softplus_per_dim_scale"),
    ("a.blk.#.attn_out", "audio_tower.layers.#.self_attn.post"),
    ("a.blk.#.attn_post_norm", "audio_tower.layers.#.norm_post_attn"),
    // GGUF's `conv_norm` is the norm before the convolution block, and transformers' is the one inside it.
    ("a.blk.#.conv_norm", "audio_tower.layers.#.lconv1d.pre_layer_norm"),
    ("a.blk.#.conv_pw1", "audio_tower.layers.#.lconv1d.linear_start"),
    ("a.blk.#.conv_dw", "audio_tower.layers.#.lconv1d.depthwise_conv1d"),
    ("a.blk.#.norm_conv", "audio_tower.layers.#.lconv1d.conv_norm"),
    ("a.blk.#.conv_pw2", "audio_tower.layers.#.lconv1d.linear_end"),
    ("a.blk.#.ffn_norm_1", "audio_tower.layers.#.feed_forward2.pre_layer_norm"),
    ("a.blk.#.ffn_up_1", "audio_tower.layers.#.feed_forward2.ffw_layer_1"),
    ("a.blk.#.ffn_down_1", "audio_tower.layers.#.feed_forward2.ffw_layer_2"),
    ("a.blk.#.ffn_post_norm_1", "audio_tower.layers.#.feed_forward2.post_layer_norm"),
    ("a.blk.#.ln2", "audio_tower.layers.#.norm_out"),
    ("a.pre_encode.out", "audio_tower.output_proj"),
];

/// The first converters wrote a wrong value under this key. llama.cpp uses transformers' default instead, as we do.
const EPSILON_KEY: &str = "attention.layer_norm_epsilon";

fn conformer_configs(keys: &Keys) -> [Value; 2] {
    let sizes = [
        ("embedding_length", "hidden_size"),
        ("block_count", "num_hidden_layers"),
        ("attention.head_count", "num_attention_heads"),
    ];
    let mut audio_config = json!({});
    keys.copy(&sizes, &mut audio_config);
    keys.accept(EPSILON_KEY);
    // The tensors' shapes say the same.
    keys.accept("feed_forward_length");
    [json!({"audio_config": audio_config}), json!({"feature_size": keys.count("num_mel_bins")})]
}

/// The projector's shape gives the only size. The converter writes the other keys for every tower.
fn unified_configs(keys: &Keys) -> [Value; 2] {
    for key in ["embedding_length", "num_mel_bins", EPSILON_KEY] {
        keys.accept(key);
    }
    let projector = keys.file.tensors.get("mm.a.input_projection.weight");
    let samples_per_token = projector.and_then(|tensor| tensor.shape.last());
    [json!({"audio_config": {"audio_embed_dim": samples_per_token}}), json!({})]
}
