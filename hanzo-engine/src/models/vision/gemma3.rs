//! Gemma 3: an image is squeezed into one square, whose patches are averaged in blocks.

use burn::tensor::Tensor;
use serde_json::json;

use super::clip::Shape;
use super::pixels::{Pixels, refuse_max_edge};
use super::siglip::{self, Siglip};
use super::{Architecture, Configured, Cut, Gaze, Markup, Settings, projector};
use crate::backend::Backend;
use crate::nn::{Norm, StillWanted, Tower, transposed};
use crate::picture::Tile;
use crate::step::MAX_TOKENS_TOGETHER;
use crate::weights::Linear;
use crate::{Error, Result};

const MARKER: &str = "<start_of_image>";
const PLACEHOLDER: &str = "<image_soft_token>";
const GGUF_TENSORS: [(&str, &str); 2] = [
    ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    ("mm.input_projection", "multi_modal_projector.mm_input_projection"),
];

pub(super) const ARCHITECTURE: Architecture = Architecture {
    gaze: Gaze::WholeTiles,
    projector: Some(projector::Mapping::new("gemma3", &[&GGUF_TENSORS, &siglip::GGUF_TENSORS])),
    ..Architecture::new(
        "gemma3",
        "gemma3_text",
        Markup { marker: MARKER, ..Markup::of(PLACEHOLDER) },
        configure,
    )
};

struct Gemma3 {
    encoder: Siglip,
    norm: Norm,
    projection: Linear,
}

fn configure(Settings { config, processor, max_edge, .. }: &Settings) -> Result<Configured> {
    let (vision, pixels) = (Shape::new(config, json!({}))?, Pixels::new(processor, 2)?);
    let side = vision.image;
    refuse_max_edge(*max_edge)?;
    if processor["do_pan_and_scan"] == true {
        return Err(Error::Unsupported("Gemma 3 is not supported with `do_pan_and_scan`".into()));
    }
    let across = match config["scale_factor"].as_u64() {
        Some(block) => vision.side_over(block as usize)?,
        None => config["mm_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize,
    };
    if across.saturating_mul(across) > MAX_TOKENS_TOGETHER {
        return Err(Error::Unsupported(format!("an image can have at most {MAX_TOKENS_TOGETHER} tokens")));
    }
    vision.side_over(across)?;
    let offset = config["norm_offset"].as_f64().unwrap_or(1.0) as f32;
    Ok(Configured {
        cut: Box::new(move |picture| {
            Ok(Cut {
                text: format!("\n\n{MARKER}{}<end_of_image>\n\n", PLACEHOLDER.repeat(across * across)),
                tiles: vec![Tile::new(pixels.resize(picture, side, side)?, across, across)],
            })
        }),
        assemble: Box::new(move |root, width| {
            let (projector, inputs) =
                (root.holding("mm_soft_emb_norm.weight", "multi_modal_projector"), vision.encoder.width);
            let name = if projector.has("mm_input_projection.weight") {
                "mm_input_projection.weight"
            } else {
                "mm_input_projection_weight"
            };
            let stored = projector.values(name, &[inputs, width])?;
            Ok(Box::new(Gemma3 {
                encoder: Siglip::load(root, vision, &pixels)?,
                norm: Norm::rms(&projector.at("mm_soft_emb_norm"), inputs, vision.encoder.epsilon)?
                    .offset_by(offset),
                projection: projector.linear_of(&transposed(&stored, width), inputs)?,
            }))
        }),
    })
}

impl Tower for Gemma3 {
    fn encode(
        &self,
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let means = self.encoder.forward(tile, backend, still_wanted)?.mean_dim(1).flatten(1, 2);
        Ok(vec![self.projection.forward(self.norm.forward(means, backend))])
    }
}
