//! Gemma 4's images. An image keeps its aspect ratio, and is scaled to a budget of tokens (`processor.rs`).
//!
//! `gemma4` encodes it with a vision transformer (`tower.rs`). `gemma4_unified` has no encoder, and only projects each
//! token's pixels (`unified.rs`). The audio encoders use the parts in `projections.rs` too.

mod patches;
mod processor;
pub(crate) mod projections;
mod tower;
mod unified;

use hanzo_engine_text::PlaceholderFormat;

use super::mmproj::MmprojMapping;
use super::{ImageAttention, VisionArchitecture};
use crate::multimodal::keys::ProcessorKeys;
use crate::settings::KeySet;

pub(crate) const GEMMA4: VisionArchitecture = VisionArchitecture {
    // The decoder's config says which of its layers, if any, act on this.
    image_attention: ImageAttention::Bidirectional,
    is_optional: true,
    keys: &[&KEYS, &tower::KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Gemma4"], keys: &processor::KEYS },
    mmproj: Some(MmprojMapping::new("gemma4v", &[tower::GGUF_TENSORS])),
    ..VisionArchitecture::new("gemma4", "gemma4_text", PLACEHOLDERS, tower::configure)
};

pub(crate) const UNIFIED: VisionArchitecture = VisionArchitecture {
    name: "gemma4_unified",
    decoder: "gemma4_unified_text",
    keys: &[&KEYS, &unified::KEYS],
    mmproj: Some(MmprojMapping {
        other_decoders: &["gemma4_text"],
        ..MmprojMapping::new("gemma4uv", &[unified::GGUF_TENSORS])
    }),
    configure: unified::configure,
    ..GEMMA4
};

const IMAGE_TOKEN: &str = "<|image|>";
const PLACEHOLDERS: PlaceholderFormat = PlaceholderFormat::new(IMAGE_TOKEN);

/// The processor's `max_soft_tokens` sets the budget. A build without audio leaves `audio_config` unread.
const KEYS: KeySet = KeySet { harmless: "vision_soft_tokens_per_image audio_config", ..KeySet::NONE };
