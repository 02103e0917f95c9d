//! Muse Glimmer: an image keeps its aspect ratio and about its size, and is one item with as many tokens as that takes.
//! This file has the registry entry and the image processor, and [`tower`] the encoder.

mod tower;

use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;

use self::tower::{GlimmerTower, TowerConfig};
use super::image_processing::{LANCZOS, PixelTransform};
use super::mmproj::MmprojMapping;
use super::native_resolution::MAX_PIXELS;
use super::tiling::{Grid, Size};
use super::{Configured, VisionArchitecture};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::NameTable;
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    keys: &[&tower::KEYS, &tower::PROJECTOR_KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["MuseGlimmer"], keys: &PROCESSOR_KEYS },
    mmproj: Some(MmprojMapping {
        interleaves_rope: true,
        ..MmprojMapping::new("muse-glimmer", &[GGUF_TENSORS])
    }),
    ..VisionArchitecture::new(
        "muse_glimmer",
        "muse_glimmer_text",
        PlaceholderFormat::new(IMAGE_TOKEN),
        configure,
    )
};

const IMAGE_TOKEN: &str = "<|patch|>";

const PROCESSOR_KEYS: KeySet =
    KeySet { read: "max_image_tokens patch_size temporal_patch_size merge_size", ..KeySet::NONE };

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "vision_tower.patch_embedder.patch_embedding"),
    ("v.position_embd", "vision_tower.patch_embedder.position_embedding_table"),
    ("v.pre_ln", "vision_tower.ln_pre"),
    ("v.blk.#.ln1", "vision_tower.layers.#.norm1"),
    ("v.blk.#.attn_q", "vision_tower.layers.#.attn.q_proj"),
    ("v.blk.#.attn_k", "vision_tower.layers.#.attn.k_proj"),
    ("v.blk.#.attn_v", "vision_tower.layers.#.attn.v_proj"),
    ("v.blk.#.attn_out", "vision_tower.layers.#.attn.proj"),
    ("v.blk.#.ln2", "vision_tower.layers.#.norm2"),
    ("v.blk.#.ffn_up", "vision_tower.layers.#.mlp.fc1"),
    ("v.blk.#.ffn_down", "vision_tower.layers.#.mlp.fc2"),
    ("v.post_ln", "vision_tower.ln_post"),
    ("mm.0", "multi_modal_projector.fc1"),
    ("mm.1", "multi_modal_projector.fc2"),
    ("mm.2", "multi_modal_projector.fc3"),
];

#[derive(Deserialize)]
struct ProcessorConfig {
    max_image_tokens: Dimension,
    /// Only an `mmproj` file may have this limit.
    max_pixels: Option<usize>,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let tower = TowerConfig::new(config, processor)?;
    let token_size = tower.patching.token_size();
    let token_area = token_size * token_size;
    let limits: ProcessorConfig = parse(&with_defaults(processor, json!({"max_image_tokens": 4096})))?;
    let max_pixels = limits.max_pixels.unwrap_or(limits.max_image_tokens.0 * token_area);
    let max_tokens = max_pixels.clamp(token_area, MAX_PIXELS) / token_area;

    let transform = PixelTransform::new(processor, LANCZOS)?;
    let processor = GlimmerProcessor { transform, token_size, max_tokens, max_edge: *max_edge };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        GlimmerTower::load(root, &tower, &transform, text_hidden_size)
    }))
}

struct GlimmerProcessor {
    transform: PixelTransform,
    token_size: usize,
    max_tokens: usize,
    max_edge: Option<usize>,
}

impl ImageProcessor for GlimmerProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let grid = self.smart_resize(Size::of(&image));
        let resized = self.transform.resize(image, grid.size(self.token_size))?;
        Ok(ProcessedInput {
            replacement: format!("<|image_start|>{}<|image_end|>", IMAGE_TOKEN.repeat(grid.cells())),
            items: vec![MultimodalItem::new(resized, grid.rows, grid.columns)],
        })
    }
}

impl GlimmerProcessor {
    /// Scales the image down to `max_tokens` if need be, and rounds each side up or down to whole tokens, whichever keeps
    /// its aspect ratio best.
    fn smart_resize(&self, size: Size) -> Grid {
        let mut rows = size.height as f64 / self.token_size as f64;
        let mut columns = size.width as f64 / self.token_size as f64;
        if rows * columns > self.max_tokens as f64 {
            let aspect_ratio = columns / rows;
            rows = (self.max_tokens as f64 / aspect_ratio).sqrt();
            columns = rows * aspect_ratio;
        }

        let roundings = |side: f64| [side.floor() as usize, side.ceil() as usize];
        let candidates = roundings(rows).map(|rows| roundings(columns).map(|columns| Grid { rows, columns }));
        let tallness = size.height as f64 / size.width as f64;
        let distortion = |grid: &Grid| (grid.rows as f64 / grid.columns as f64 - tallness).abs();
        let best = in_python_set_order(candidates.as_flattened())
            .filter(|grid| (1..=self.max_tokens).contains(&grid.cells()))
            .min_by(|a, b| distortion(a).total_cmp(&distortion(b)));

        // No candidate fits an image that is thinner than a token and too long. transformers lets it pass the limit.
        let nearest = |side: f64| (side.round_ties_even() as usize).clamp(1, self.max_tokens);
        best.unwrap_or(Grid { rows: nearest(rows), columns: nearest(columns) })
    }
}

/// At most four grids, in the order in which CPython iterates over a set of their `(rows, columns)`.
///
/// transformers takes the first of the best grids in such a set. For a square image two are equally good, so this order
/// decides how many tokens it has.
fn in_python_set_order(grids: &[Grid]) -> impl Iterator<Item = Grid> {
    const SLOTS: u64 = 8;
    let mut table = [None; SLOTS as usize];
    for &grid in grids {
        let mut perturbation = python_tuple_hash([grid.rows, grid.columns]);
        let mut slot = perturbation % SLOTS;
        while table[slot as usize].is_some_and(|other| other != grid) {
            perturbation >>= 5;
            slot = (5 * slot + 1 + perturbation) % SLOTS;
        }
        table[slot as usize] = Some(grid);
    }
    table.into_iter().flatten()
}

/// CPython's hash of a pair of small integers, which is a round of xxHash for each.
fn python_tuple_hash(pair: [usize; 2]) -> u64 {
    const PRIME_1: u64 = 11_400_714_785_074_694_791;
    const PRIME_2: u64 = 14_029_467_366_897_019_727;
    const PRIME_5: u64 = 2_870_177_450_012_600_261;
    let mut hash = PRIME_5;
    for item in pair {
        hash = hash.wrapping_add((item as u64).wrapping_mul(PRIME_2)).rotate_left(31).wrapping_mul(PRIME_1);
    }
    hash.wrapping_add(pair.len() as u64 ^ PRIME_5 ^ 3_527_539)
}
