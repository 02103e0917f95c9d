//! Renames the transformer's tensors from Black Forest Labs' names, which GGUF files keep, to diffusers'.

use hanzo_engine_formats::Tensors;

use crate::names::{NameTable, replace_in_names};

/// The replacements are made in order. Projections that the original fuses stay fused, under their own names.
const NAMES: &NameTable = &[
    ("model.diffusion_model.", ""),
    ("double_blocks.", "transformer_blocks."),
    ("single_blocks.", "single_transformer_blocks."),
    ("img_in.", "x_embedder."),
    ("txt_in.", "context_embedder."),
    ("time_in.", "time_text_embed.timestep_embedder."),
    ("vector_in.", "time_text_embed.text_embedder."),
    ("guidance_in.", "time_text_embed.guidance_embedder."),
    (".in_layer.", ".linear_1."),
    (".out_layer.", ".linear_2."),
    (".img_mod.lin.", ".norm1.linear."),
    (".txt_mod.lin.", ".norm1_context.linear."),
    (".img_attn.norm.query_norm.scale", ".attn.norm_q.weight"),
    (".img_attn.norm.key_norm.scale", ".attn.norm_k.weight"),
    (".txt_attn.norm.query_norm.scale", ".attn.norm_added_q.weight"),
    (".txt_attn.norm.key_norm.scale", ".attn.norm_added_k.weight"),
    (".img_attn.proj.", ".attn.to_out.0."),
    (".txt_attn.proj.", ".attn.to_add_out."),
    (".img_mlp.0.", ".ff.net.0.proj."),
    (".img_mlp.2.", ".ff.net.2."),
    (".txt_mlp.0.", ".ff_context.net.0.proj."),
    (".txt_mlp.2.", ".ff_context.net.2."),
    (".modulation.lin.", ".norm.linear."),
    (".norm.query_norm.scale", ".attn.norm_q.weight"),
    (".norm.key_norm.scale", ".attn.norm_k.weight"),
    (".linear2.", ".proj_out."),
    ("final_layer.linear.", "proj_out."),
    // diffusers swaps this layer's halves, so it keeps a name of its own.
    ("final_layer.adaLN_modulation.1.", "shift_and_scale."),
];

pub(super) fn rename_original_tensors(tensors: Tensors) -> Tensors {
    replace_in_names(tensors, NAMES)
}
