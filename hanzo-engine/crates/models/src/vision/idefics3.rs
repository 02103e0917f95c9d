//! Idefics 3 and SmolVLM: an image is cut into squares, which are followed by a small copy of the whole.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_layers::weights::Linear;
use hanzo_engine_layers::{CancelCheck, Tower};
use serde::Deserialize;
use serde_json::json;

use super::clip::VitShape;
use super::pixels::{MAX_SIDE, PixelTransform};
use super::siglip::Siglip;
use super::{
    Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture, projector, siglip,
};
use crate::config::{Dimension, parse, with_defaults};

const PLACEHOLDER: &str = "<image>";
const FENCE: &str = "<fake_token_around_image>";

pub(crate) const IDEFICS3: VisionArchitecture = VisionArchitecture {
    mmproj: Some(projector::MmprojMapping::new(
        "idefics3",
        &[&[("mm.model.fc", "connector.modality_projection.proj")], &siglip::GGUF_TENSORS],
    )),
    ..VisionArchitecture::new("idefics3", "llama", PlaceholderFormat::new(PLACEHOLDER), configure)
};

pub(crate) const SMOLVLM: VisionArchitecture = VisionArchitecture { name: "smolvlm", ..IDEFICS3 };

#[derive(Deserialize)]
struct Processor {
    do_resize: bool,
    do_image_splitting: bool,
    size: LongestEdge,
}

#[derive(Deserialize)]
struct LongestEdge {
    longest_edge: Dimension,
}

#[derive(Deserialize)]
struct Config {
    scale_factor: Option<Dimension>,
}

struct Splitter {
    pixels: PixelTransform,
    processor: Processor,
    max_edge: usize,
    /// Of a tile, in pixels and in tokens.
    side: usize,
    tokens_across: usize,
}

struct Idefics3 {
    encoder: Siglip,
    projection: Linear,
}

fn configure(settings: &MultimodalConfig) -> Result<Configured> {
    let vision = VitShape::new(
        &settings.config,
        json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}),
    )?;
    let (block, side) =
        (parse::<Config>(&settings.config)?.scale_factor.map_or(2, |size| size.0), vision.image);
    let defaults = json!({"do_resize": true, "do_image_splitting": true, "size": {"longest_edge": 4 * side}});
    let pixels = PixelTransform::new(&settings.processor, 1)?;
    let splitter = Splitter {
        pixels,
        processor: parse(&with_defaults(&settings.processor, defaults))?,
        max_edge: settings.max_edge.unwrap_or(MAX_SIDE).min(MAX_SIDE),
        side,
        tokens_across: vision.side_over(block)?,
    };
    Ok(Configured {
        processor: Box::new(move |picture| splitter.cut(picture)),
        load_tower: Box::new(move |root, width| {
            let connector = root.prefix_containing("modality_projection.proj.weight", "model.connector");
            Ok(Box::new(Idefics3 {
                encoder: Siglip::load(root, vision, &pixels)?,
                projection: connector.linear(
                    "modality_projection.proj",
                    vision.encoder.hidden_size * block * block,
                    width,
                )?,
            }))
        }),
    })
}

impl Splitter {
    fn cut(&self, mut picture: RgbImage) -> Result<ProcessedInput> {
        let (side, own_edge) = (self.side, picture.width.max(picture.height));
        let edge = if self.processor.do_resize { self.processor.size.longest_edge.0 } else { own_edge }
            .min(self.max_edge);
        if self.processor.do_resize || edge < own_edge {
            picture = self.scale(picture, edge, 2)?;
        }
        let (mut text, mut tiles) = (String::new(), Vec::new());
        let tile = |picture| MultimodalItem::new(picture, self.tokens_across, self.tokens_across);
        let placeholders = PLACEHOLDER.repeat(self.tokens_across * self.tokens_across);
        if self.processor.do_image_splitting && edge > side {
            picture = self.scale(picture, edge.next_multiple_of(side), side)?;
            tiles.extend(picture.crops([side; 2]).map(tile));
            for row in 0..picture.height / side {
                for column in 0..picture.width / side {
                    text += &format!("{FENCE}<row_{}_col_{}>{placeholders}", row + 1, column + 1);
                }
                text += "\n";
            }
            text += "\n";
        }
        tiles.push(tile(self.pixels.resize(picture, side, side)?));
        Ok(ProcessedInput {
            replacement: format!("{text}{FENCE}<global-img>{placeholders}{FENCE}"),
            items: tiles,
        })
    }

    /// Makes the longer side `edge`, and the other a multiple of `step`. The arithmetic rounds as transformers' does.
    fn scale(&self, picture: RgbImage, edge: usize, step: usize) -> Result<RgbImage> {
        let ratio = picture.width as f64 / picture.height as f64;
        let shorter = |len: f64| (len as usize).next_multiple_of(step).max(if step == 2 { 1 } else { step });
        let (width, height) = match picture.width >= picture.height {
            true => (edge, shorter(edge as f64 / ratio)),
            false => (shorter(edge as f64 * ratio), edge),
        };
        self.pixels.resize(picture, width, height)
    }
}

impl Tower for Idefics3 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        Ok(vec![self.projection.forward(self.encoder.forward(tile, backend, still_wanted)?.flatten(1, 2))])
    }
}
