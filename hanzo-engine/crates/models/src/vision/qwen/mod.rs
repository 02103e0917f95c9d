//! Qwen 2-VL, 2.5-VL, 3-VL, 3 Omni, 3.5 and 4: an image keeps its aspect ratio and about its size, and is one item with as
//! many tokens as that takes. This file has the registry entries and the image processor, and [`tower`] the encoder.

mod tower;

use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_text::PlaceholderFormat;
use serde_json::{Value, json};

use self::tower::{Generation, QwenTower, TowerConfig};
use super::image_processing::{BICUBIC, PixelTransform, check_aspect_ratio};
use super::mmproj::MmprojMapping;
use super::tiling::{Grid, Size};
use super::{Configured, VisionArchitecture};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;

pub(crate) const QWEN2_VL: VisionArchitecture = VisionArchitecture {
    keys: &[&tower::KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Qwen"], keys: &PROCESSOR_KEYS },
    mmproj: Some(MmprojMapping::new("qwen2vl_merger", &[GGUF_TENSORS])),
    ..VisionArchitecture::new("qwen2_vl", "qwen2", PlaceholderFormat::new(IMAGE_TOKEN), |config| {
        configure(config, Generation::Qwen2)
    })
};

pub(crate) const QWEN2_5_VL: VisionArchitecture = VisionArchitecture {
    name: "qwen2_5_vl",
    mmproj: Some(MmprojMapping::new("qwen2.5vl_merger", &[GGUF_TENSORS_2_5, GGUF_TENSORS])),
    configure: |config| configure(config, Generation::Qwen2_5),
    ..QWEN2_VL
};

pub(crate) const QWEN3_VL: VisionArchitecture = VisionArchitecture {
    name: "qwen3_vl",
    decoder: "qwen3",
    mmproj: Some(MmprojMapping::new("qwen3vl_merger", &[GGUF_TENSORS_3, GGUF_TENSORS])),
    configure: |config| configure(config, Generation::Qwen3),
    ..QWEN2_VL
};

pub(crate) const QWEN3_VL_MOE: VisionArchitecture =
    VisionArchitecture { name: "qwen3_vl_moe", decoder: "qwen3_vl_moe_text", ..QWEN3_VL };

/// Only the thinker, which writes text, is run.
pub(crate) const QWEN3_OMNI: VisionArchitecture = VisionArchitecture {
    name: "qwen3_omni_moe",
    keys: &[&tower::KEYS, &OMNI_KEYS],
    mmproj: None,
    adapt_tensors: keep_thinker,
    ..QWEN3_VL_MOE
};

pub(crate) const QWEN3_5: VisionArchitecture = VisionArchitecture {
    name: "qwen3_5",
    decoder: "qwen3_5_text",
    is_optional: true,
    configure: |config| configure(config, Generation::Qwen3_5),
    ..QWEN3_VL
};

pub(crate) const QWEN3_5_MOE: VisionArchitecture =
    VisionArchitecture { name: "qwen3_5_moe", decoder: "qwen3_5_moe_text", ..QWEN3_5 };

pub(crate) const QWEN4_EXP: VisionArchitecture = VisionArchitecture {
    name: "qwen4_exp",
    decoder: "qwen4_exp_text",
    configure: configure_without_deepstack,
    ..QWEN3_5
};

pub(crate) const QWEN4: VisionArchitecture =
    VisionArchitecture { name: "qwen4", decoder: "qwen4_text", mmproj: None, ..QWEN4_EXP };

pub(crate) const QWEN4_MOE: VisionArchitecture =
    VisionArchitecture { name: "qwen4_moe", decoder: "qwen4_moe_text", ..QWEN4 };

const IMAGE_TOKEN: &str = "<|image_pad|>";
/// The largest `min_pixels` or `max_pixels` that is followed.
const MAX_PIXELS: u64 = 1 << 26;

/// These keys are for video, and for the parts that speak.
const OMNI_KEYS: KeySet = KeySet {
    harmless: "position_id_per_seconds seconds_per_chunk talker_config code2wav_config enable_audio_output",
    ..KeySet::NONE
};

const PROCESSOR_KEYS: KeySet =
    KeySet { read: "size min_pixels max_pixels patch_size temporal_patch_size merge_size", ..KeySet::NONE };

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "visual.patch_embed.proj"),
    ("v.blk.#.ln1", "visual.blocks.#.norm1"),
    ("v.blk.#.attn_qkv", "visual.blocks.#.attn.qkv"),
    ("v.blk.#.attn_q", "visual.blocks.#.attn.q"),
    ("v.blk.#.attn_k", "visual.blocks.#.attn.k"),
    ("v.blk.#.attn_v", "visual.blocks.#.attn.v"),
    ("v.blk.#.attn_out", "visual.blocks.#.attn.proj"),
    ("v.blk.#.ln2", "visual.blocks.#.norm2"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.fc1"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.fc2"),
    ("v.post_ln", "visual.merger.ln_q"),
    ("mm.#", "visual.merger.mlp.#"),
];

const GGUF_TENSORS_2_5: &NameTable = &[
    ("v.blk.#.ffn_gate", "visual.blocks.#.mlp.gate_proj"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.up_proj"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.down_proj"),
];

const GGUF_TENSORS_3: &NameTable = &[
    ("v.position_embd", "visual.pos_embed"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.linear_fc1"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.linear_fc2"),
    ("v.post_ln", "visual.merger.norm"),
    ("mm.0", "visual.merger.linear_fc1"),
    ("mm.2", "visual.merger.linear_fc2"),
    // These mergers are numbered by the layer whose output they take, and not from zero.
    ("v.deepstack.#.norm", "visual.taps.#.norm"),
    ("v.deepstack.#.fc1", "visual.taps.#.linear_fc1"),
    ("v.deepstack.#.fc2", "visual.taps.#.linear_fc2"),
];

/// Omni's names for the thinker's tensors, each with Qwen 3-VL's.
const OMNI_NAMES: &NameTable = &[
    ("thinker.", ""),
    (".merger_list.", ".deepstack_merger_list."),
    (".ln_q.", ".norm."),
    (".mlp.0.", ".linear_fc1."),
    (".mlp.2.", ".linear_fc2."),
];

fn keep_thinker(mut tensors: Tensors) -> Tensors {
    tensors.retain(|name, _| !name.starts_with("talker.") && !name.starts_with("code2wav."));
    replace_in_names(tensors, OMNI_NAMES)
}

/// DeepStack adds to one residual stream, and Qwen 4 has several.
fn configure_without_deepstack(multimodal: &MultimodalConfig) -> Result<Configured> {
    if !multimodal.config["vision_config"]["deepstack_visual_indexes"][0].is_null() {
        return Err(Error::Unsupported(
            "this model's decoder cannot take an image encoder with DeepStack".into(),
        ));
    }
    configure(multimodal, Generation::Qwen3_5)
}

fn configure(
    MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig,
    generation: Generation,
) -> Result<Configured> {
    let tower = TowerConfig::new(&config["vision_config"], generation)?;
    let patching = json!({
        "patch_size": tower.patch_size(), "merge_size": tower.merge_size(),
        "temporal_patch_size": tower.temporal_patch_size(),
    });
    require_values(IMAGE_PROCESSOR, processor, patching)?;

    let (transform, default_min_tokens) = if generation.is_qwen3() {
        (PixelTransform::new(processor, BICUBIC)?, 64)
    } else {
        (PixelTransform::with_clip_defaults(processor, BICUBIC)?, 4)
    };
    let token_size = tower.token_size();
    // Each limit has three spellings.
    let pixel_limit = |name: &str, edge_name: &str, default_tokens: usize| {
        let spellings = [&processor[name], &processor["size"][edge_name], &processor["size"][name]];
        match spellings.into_iter().find_map(Value::as_u64) {
            Some(pixels) => pixels.clamp(1, MAX_PIXELS) as usize,
            None => default_tokens * token_size * token_size,
        }
    };
    let processor = QwenProcessor {
        transform,
        token_size,
        min_pixels: pixel_limit("min_pixels", "shortest_edge", default_min_tokens),
        max_pixels: pixel_limit("max_pixels", "longest_edge", 16_384),
        max_edge: *max_edge,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        QwenTower::load(root, tower, &transform, text_hidden_size)
    }))
}

struct QwenProcessor {
    transform: PixelTransform,
    /// The side of the square of pixels that becomes one token.
    token_size: usize,
    min_pixels: usize,
    max_pixels: usize,
    max_edge: Option<usize>,
}

impl ImageProcessor for QwenProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        check_aspect_ratio(&image)?;
        let grid = self.smart_resize(Size::of(&image));
        let resized = self.transform.resize(image, grid.size(self.token_size))?;
        let item = MultimodalItem::new(resized, grid.rows, grid.columns);
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![item]))
    }
}

impl QwenProcessor {
    /// The grid of tokens nearest to the image's size whose area is between `min_pixels` and `max_pixels`.
    fn smart_resize(&self, size: Size) -> Grid {
        let shrink = self.max_edge.map_or(1.0, |edge| (edge as f64 / size.longer_side() as f64).min(1.0));
        let width = size.width as f64 * shrink;
        let height = size.height as f64 * shrink;
        let area = width * height;
        let token_size = self.token_size as f64;
        let min_pixels = self.min_pixels as f64;
        let max_pixels = self.max_pixels as f64;

        let nearest = |side: f64| (side / token_size).round_ties_even();
        let nearest_area = nearest(width) * nearest(height) * token_size * token_size;
        let tokens_along = |side: f64| {
            let tokens = if nearest_area > max_pixels {
                (side / (area / max_pixels).sqrt() / token_size).floor()
            } else if nearest_area < min_pixels {
                (side * (min_pixels / area).sqrt() / token_size).ceil()
            } else {
                nearest(side)
            };
            (tokens as usize).max(1)
        };
        Grid { rows: tokens_along(height), columns: tokens_along(width) }
    }
}
