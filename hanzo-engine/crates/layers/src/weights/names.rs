//! What a tensor's name says of it.

/// Whether it is in an encoder of images or sounds, or in its projection into a decoder.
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

/// Checkpoints may have further layers that predict later tokens, or a tower that is not wanted.
pub fn is_used(name: &str, layers: usize, has_towers: bool) -> bool {
    !name.starts_with("mtp.")
        && text_layer(name).is_none_or(|layer| layer < layers)
        && (has_towers || !is_in_tower(name))
}

/// The number of the layer that a tensor is in, unless it is in a tower.
pub(super) fn text_layer(name: &str) -> Option<usize> {
    layer_of(name).filter(|_| !is_in_tower(name))
}

pub(super) fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse::<u32>().ok()).map(|layer| layer as usize)
}

/// The name without what exporters put before it, by which one file's tensors are found in another.
pub(super) fn bare(name: &str) -> &str {
    let inner = ["model.", "language_model.", "text_model.", "bert.", "roberta."]
        .iter()
        .find_map(|wrapper| name.strip_prefix(wrapper));
    inner.map_or(name, bare)
}

/// The bare name, with one spelling for the root of an image encoder, which each exporter names in its own way.
pub(super) fn canonical(name: &str) -> String {
    const ROOTS: [&str; 4] = ["vision_tower.vision_model.", "vision_tower.", "vision_model.", "visual."];
    let name = bare(name);
    match ROOTS.iter().find_map(|root| name.strip_prefix(root)) {
        Some(inner) => format!("vision_tower.{inner}"),
        None => name.into(),
    }
}
