//! How Gemma 3n's decoder is stored in GGUF.

use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use serde_json::{Value, json};

use crate::gguf::{DECODER_TENSORS, Keys, Mapping, fused, rows_of};
use crate::names::NameTable;
use crate::text::gemma;

pub(super) const MAPPING: Mapping = Mapping {
    tensors: &[TENSORS, PER_LAYER_GGUF_TENSORS, gemma::GGUF_TENSORS, DECODER_TENSORS],
    settings,
    rearrange,
    ..Mapping::decoder(&["gemma3n"])
};

/// The tensors of the per-layer embeddings.
pub(crate) const PER_LAYER_GGUF_TENSORS: &NameTable = &[
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("blk.#.inp_gate", "model.layers.#.per_layer_input_gate"),
    ("blk.#.proj", "model.layers.#.per_layer_projection"),
    ("blk.#.post_norm", "model.layers.#.post_per_layer_input_norm"),
];

const TENSORS: &NameTable = &[
    ("altup_proj", "model.altup_projections"),
    ("altup_unembd_proj", "model.altup_unembed_projections"),
    ("blk.#.altup_correct_coef", "model.layers.#.altup.correction_coefs"),
    ("blk.#.altup_correct_scale.weight", "model.layers.#.altup.correct_output_scale"),
    ("blk.#.altup_predict_coef", "model.layers.#.altup.prediction_coefs"),
    ("blk.#.altup_router", "model.layers.#.altup.modality_router"),
    ("blk.#.altup_router_norm", "model.layers.#.altup.router_norm"),
    ("blk.#.laurel_l", "model.layers.#.laurel.linear_left"),
    ("blk.#.laurel_r", "model.layers.#.laurel.linear_right"),
    ("blk.#.laurel_post_norm", "model.layers.#.laurel.post_laurel_norm"),
];

fn settings(keys: &Keys, config: &mut Value) {
    let names = [
        ("altup.active_idx", "altup_active_idx"),
        ("altup.num_inputs", "altup_num_inputs"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("attention.sliding_window", "sliding_window"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ];
    keys.copy(&names, config);
    // Each layer's width is taken from its tensors.
    keys.accept("feed_forward_length");
    config["layer_types"] = json!(keys.layer_types());
    // The first files have this count as a float.
    config["num_kv_shared_layers"] =
        json!(keys.number("attention.shared_kv_layers").map(|count| count as usize));
    // A layer that is not sparse has minus infinity, which becomes null.
    config["activation_sparsity_cutoffs"] =
        json!(keys.read("activation_sparsity_scale", |by_layer| Some(by_layer.to_json())));
    config["vocab_size_per_layer_input"] = json!(rows_of(keys.file, "per_layer_token_embd.weight"));
}

/// Separates fused attention projections, and views each stack of AltUp projections as one tall matrix.
fn rearrange(file: &Gguf, tensors: &mut Tensors) {
    fused::split_attention(file, tensors);
    for name in ["altup_proj.weight", "altup_unembd_proj.weight"] {
        if let Some(tensor) = tensors.get_mut(name)
            && let [streams, rows, columns] = tensor.shape[..]
        {
            tensor.shape = vec![streams * rows, columns];
        }
    }
}
