//! What a tensor's name says of it.

pub(super) fn is_for_images(name: &str) -> bool {
    name.split('.').any(|part| ["vision_model", "vision_tower", "visual", "connector"].contains(&part))
}

/// Checkpoints may have further layers that predict later tokens, or an image encoder that is not wanted.
pub(crate) fn is_used(name: &str, layers: usize, sees: bool) -> bool {
    !name.starts_with("mtp.")
        && text_layer(name).is_none_or(|layer| layer < layers)
        && (sees || !is_for_images(name))
}

/// The number of the layer that a tensor is in, unless it is in an image encoder.
pub(super) fn text_layer(name: &str) -> Option<usize> {
    layer_of(name).filter(|_| !is_for_images(name))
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
