//! Gathers the keys of `config.json` that a multimodal model's encoders list, for [`crate::settings`] to check.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;

use crate::config::architecture_name;
use crate::registry::{Architecture, REGISTRY};
use crate::settings::KeySet;

/// An empty set for `vision_config`, for use with `..`.
pub(super) const VISION_CONFIG: KeySet = KeySet { section: "vision_config", ..KeySet::NONE };

/// The key sets of each multimodal `model_type`. One that takes both images and audio has two entries in the registry.
static KEY_SETS: LazyLock<BTreeMap<&str, Vec<&KeySet>>> = LazyLock::new(|| {
    let mut key_sets = BTreeMap::<_, Vec<_>>::new();
    for entry in REGISTRY {
        match entry {
            Architecture::Vision(vision) => key_sets.entry(vision.name).or_default().extend(vision.keys),
            Architecture::Audio(audio) => key_sets.entry(audio.name).or_default().extend(audio.keys),
            _ => {}
        }
    }
    key_sets
});

/// The key sets of the model's image and audio encoders. Empty for a model that takes only text.
pub(crate) fn key_sets(config: &Value) -> &'static [&'static KeySet] {
    KEY_SETS.get(architecture_name(config).unwrap_or_default()).map_or(&[], Vec::as_slice)
}
