//! Gemma 4's image processor: it scales an image, up or down, to the largest grid of tokens that the budget allows.

use hanzo_engine_core::batch::MAX_BIDIRECTIONAL_TOKENS;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use serde::Deserialize;
use serde_json::json;

use super::IMAGE_TOKEN;
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{IMAGE_PROCESSOR, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;
use crate::vision::image_processing::{BICUBIC, MAX_SIDE, PixelTransform};
use crate::vision::tiling::{Grid, Size};

pub(super) const KEYS: KeySet = KeySet {
    read: "patch_size pooling_kernel_size max_soft_tokens",
    // transformers ignores both.
    harmless: "size image_seq_length",
    ..KeySet::NONE
};

const DEFAULT_MAX_TOKENS: usize = 280;

#[derive(Deserialize)]
struct Config {
    max_soft_tokens: Option<Dimension>,
    /// An `mmproj` file may state the budget in this way.
    max_pixels: Option<usize>,
}

#[derive(Deserialize)]
struct PatchSizes {
    patch_size: Dimension,
    pooling_kernel_size: Dimension,
}

#[derive(Clone, Copy)]
pub(super) struct Gemma4Processor {
    pub transform: PixelTransform,
    pub patch_size: usize,
    /// A token stands for a square of patches, with this many on a side.
    pub pool_size: usize,
    pub max_tokens: usize,
    max_edge: Option<usize>,
}

impl Gemma4Processor {
    pub fn new(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Self> {
        // An `mmproj` file has the pooling's size as `scale_factor`, if at all.
        let defaults =
            json!({"patch_size": 16, "pooling_kernel_size": config["scale_factor"].as_u64().unwrap_or(3)});
        let PatchSizes { patch_size: Dimension(patch_size), pooling_kernel_size: Dimension(pool_size) } =
            parse(&with_defaults(&config["vision_config"], defaults))?;
        require_values(
            IMAGE_PROCESSOR,
            processor,
            json!({"patch_size": patch_size, "pooling_kernel_size": pool_size}),
        )?;

        let processor = with_defaults(processor, json!({"do_normalize": false}));
        let Config { max_soft_tokens, max_pixels } = parse(&processor)?;
        let token_area = (patch_size * pool_size).saturating_pow(2);
        let max_tokens = max_soft_tokens
            .map(usize::from)
            .or(max_pixels.map(|pixels| pixels / token_area))
            .unwrap_or(DEFAULT_MAX_TOKENS);
        if !(1..=MAX_BIDIRECTIONAL_TOKENS).contains(&max_tokens)
            || token_area > MAX_SIDE * MAX_SIDE / max_tokens
        {
            return Err(Error::InvalidModel(format!(
                "its images cannot be {max_tokens} tokens of {token_area} pixels each"
            )));
        }
        Ok(Self {
            transform: PixelTransform::new(&processor, BICUBIC)?,
            patch_size,
            pool_size,
            max_tokens,
            max_edge: *max_edge,
        })
    }

    /// The side of a token, in pixels.
    pub fn token_side(&self) -> usize {
        self.patch_size * self.pool_size
    }

    fn token_grid(&self, size: Size) -> Grid {
        let side = self.token_side();
        let mut scale = ((self.max_tokens * side * side) as f64 / size.area() as f64).sqrt();
        let mut max_tokens_across = self.max_tokens;
        if let Some(max_edge) = self.max_edge {
            scale = scale.min(max_edge as f64 / size.longer_side() as f64);
            max_tokens_across = (max_edge / side).clamp(1, self.max_tokens);
        }
        let [rows, columns] =
            [size.height, size.width].map(|len| (scale * len as f64 / side as f64) as usize);
        if rows > 0 && columns > 0 {
            return Grid { rows, columns };
        }
        // A very thin image becomes one line of tokens.
        let line_len = (size.longer_side() / size.shorter_side()).min(max_tokens_across);
        if size.width > size.height {
            Grid { rows: 1, columns: line_len }
        } else {
            Grid { rows: line_len, columns: 1 }
        }
    }
}

impl ImageProcessor for Gemma4Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let Grid { rows, columns } = self.token_grid(Size::of(&image));
        let size = Size { width: columns, height: rows }.map(|tokens| tokens * self.token_side());
        let item = MultimodalItem::new(self.transform.resize(image, size)?, rows, columns);
        let placeholders = IMAGE_TOKEN.repeat(item.num_tokens());
        Ok(ProcessedInput { replacement: format!("<|image>{placeholders}<image|>"), items: vec![item] })
    }
}
