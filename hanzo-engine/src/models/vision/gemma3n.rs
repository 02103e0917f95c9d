//! Gemma 3n's sight: an image is squeezed into one square, for a convolutional encoder.

use burn::tensor::Tensor;

use super::mobilenet::MobileNet;
use super::pixels::{MAX_SIDE, Pixels, refuse_max_edge};
use super::{Architecture, Configured, Cut, Markup, Settings};
use crate::backend::Backend;
use crate::models::gemma3n::Embedder;
use crate::nn::{Colours, Grid, Levels, StillWanted, Tower};
use crate::picture::Tile;
use crate::{Error, Result};

const PLACEHOLDER: &str = "<image_soft_token>";

pub(super) const ARCHITECTURE: Architecture = Architecture {
    is_optional: true,
    // A pointwise filter is a matrix, and so can be quantized.
    adapt: |mut tensors| {
        let filters = tensors.values_mut().filter(|tensor| matches!(tensor.shape[..], [_, _, 1, 1]));
        filters.for_each(|tensor| tensor.shape.truncate(2));
        tensors
    },
    ..Architecture::new("gemma3n", "gemma3n_text", Markup::of(PLACEHOLDER), configure)
};

struct Gemma3n {
    levels: Levels,
    encoder: MobileNet,
    embedder: Embedder,
}

fn configure(Settings { config, processor, max_edge, .. }: &Settings) -> Result<Configured> {
    refuse_max_edge(*max_edge)?;
    let (pixels, side) =
        (Pixels::new(processor, 3)?, processor["size"]["height"].as_u64().unwrap_or(768) as usize);
    let across = config["vision_soft_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize;
    if !(1..=side).contains(&across) || side > MAX_SIDE {
        return Err(Error::InvalidModel(format!(
            "its images cannot be {side} pixels and {across} tokens wide"
        )));
    }
    let vision = config["vision_config"].clone();
    Ok(Configured {
        cut: Box::new(move |picture| {
            Ok(Cut {
                text: format!(
                    "\n\n<start_of_image>{}<end_of_image>\n\n",
                    PLACEHOLDER.repeat(across * across)
                ),
                tiles: vec![Tile::new(pixels.resize(picture, side, side)?, across, across)],
            })
        }),
        assemble: Box::new(move |root, width| {
            let embedder = Embedder::load(root, "embed_vision", &vision, width)?;
            let encoder = MobileNet::load(
                &root.holding("conv_stem.conv.weight", "model.vision_tower.timm_model"),
                embedder.inputs,
            )?;
            Ok(Box::new(Gemma3n { levels: pixels.levels, encoder, embedder }))
        }),
    })
}

impl Tower for Gemma3n {
    fn encode(
        &self,
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let Colours { width, values } = Colours::new(&tile.picture, &self.levels);
        let pixels = Grid { values: backend.upload(values.into_flattened(), 3), width };
        let x = self.encoder.forward(&pixels, tile.rows, backend, still_wanted)?;
        Ok(vec![self.embedder.features(x * (self.embedder.inputs as f32).sqrt(), backend)])
    }
}
