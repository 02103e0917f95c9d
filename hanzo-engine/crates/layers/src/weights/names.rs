//! What a tensor's name says about it.
//!
//! A *tower* is a vision or audio encoder, together with its projector into the decoder.

use hanzo_engine_formats::Tensors;

/// Whether the tensor `name` belongs to a tower.
pub fn is_in_tower(name: &str) -> bool {
    const TOWERS: [&str; 10] = [
        "audio_tower",
        "connector",
        "embed_tokens_extend",
        "multi_modal_projector",
        "resampler",
        "vision_embed_tokens",
        "vision_model",
        "vision_tower",
        "visual",
        "vpm",
    ];
    name.split('.').any(|part| TOWERS.contains(&part))
}

/// Whether a model with `layer_count` decoder layers needs the tensor `name`.
///
/// A checkpoint may also have layers for multi-token prediction, or towers that are not being loaded.
pub fn is_used(name: &str, layer_count: usize, has_towers: bool) -> bool {
    !name.starts_with("mtp.")
        && decoder_layer(name).is_none_or(|layer| layer < layer_count)
        && (has_towers || !is_in_tower(name))
}

/// The number of decoder layers that a checkpoint's tensors span.
pub(super) fn decoder_layer_count(tensors: &Tensors) -> usize {
    let last_layer = tensors.keys().filter_map(|name| decoder_layer(name)).max();
    last_layer.map_or(0, |last| last + 1)
}

/// The index of the decoder layer that a tensor is in. `None` for the embeddings, the head and the towers.
pub(super) fn decoder_layer(name: &str) -> Option<usize> {
    layer_index(name).filter(|_| !is_in_tower(name))
}

/// The first number in a name, which is the index of a layer in the decoder or in a tower.
pub(super) fn layer_index(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse::<u32>().ok()).map(|layer| layer as usize)
}

/// Strips the wrapper modules that exporters put before a name, so that two files' tensors can be matched.
pub(super) fn unwrapped_name(mut name: &str) -> &str {
    const WRAPPERS: &[&str] = &[
        "model.",
        "language_model.",
        "text_model.",
        "bert.",
        "roberta.",
        "distilbert.",
        "mpnet.",
        "nomic_bert.",
        "gte.",
        "new.",
    ];
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    name
}

/// [`unwrapped_name`], with one spelling for the root of the vision encoder, which each exporter names differently.
pub(super) fn canonical_name(name: &str) -> String {
    const ROOTS: [&str; 4] = ["vision_tower.vision_model.", "vision_tower.", "vision_model.", "visual."];
    let name = unwrapped_name(name);
    match ROOTS.iter().find_map(|root| name.strip_prefix(root)) {
        Some(inner) => format!("vision_tower.{inner}"),
        None => name.into(),
    }
}
