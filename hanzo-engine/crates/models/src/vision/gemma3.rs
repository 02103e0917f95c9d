//! Gemma 3: an image is squeezed into one square, whose patches are averaged in blocks.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::batch::MAX_BIDIRECTIONAL_TOKENS;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Linear;
use hanzo_engine_layers::{CancelCheck, Norm, Tower, transposed};
use serde_json::json;

use super::clip::VitShape;
use super::pixels::{PixelTransform, refuse_max_edge};
use super::siglip::Siglip;
use super::{
    Configured, ImageAttention, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture,
    projector, siglip,
};

const MARKER: &str = "<start_of_image>";
const PLACEHOLDER: &str = "<image_soft_token>";
const GGUF_TENSORS: [(&str, &str); 2] = [
    ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    ("mm.input_projection", "multi_modal_projector.mm_input_projection"),
];

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    image_attention: ImageAttention::Bidirectional,
    mmproj: Some(projector::MmprojMapping::new("gemma3", &[&GGUF_TENSORS, &siglip::GGUF_TENSORS])),
    ..VisionArchitecture::new(
        "gemma3",
        "gemma3_text",
        PlaceholderFormat { marker: MARKER, ..PlaceholderFormat::new(PLACEHOLDER) },
        configure,
    )
};

struct Gemma3 {
    encoder: Siglip,
    norm: Norm,
    projection: Linear,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let (vision, pixels) = (VitShape::new(config, json!({}))?, PixelTransform::new(processor, 2)?);
    let side = vision.image;
    refuse_max_edge(*max_edge)?;
    if processor["do_pan_and_scan"] == true {
        return Err(Error::Unsupported("Gemma 3 is not supported with `do_pan_and_scan`".into()));
    }
    let across = match config["scale_factor"].as_u64() {
        Some(block) => vision.side_over(block as usize)?,
        None => config["mm_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize,
    };
    if across.saturating_mul(across) > MAX_BIDIRECTIONAL_TOKENS {
        return Err(Error::Unsupported(format!(
            "an image can have at most {MAX_BIDIRECTIONAL_TOKENS} tokens"
        )));
    }
    vision.side_over(across)?;
    let offset = config["norm_offset"].as_f64().unwrap_or(1.0) as f32;
    Ok(Configured {
        processor: Box::new(move |picture| {
            Ok(ProcessedInput {
                replacement: format!("\n\n{MARKER}{}<end_of_image>\n\n", PLACEHOLDER.repeat(across * across)),
                items: vec![MultimodalItem::new(pixels.resize(picture, side, side)?, across, across)],
            })
        }),
        load_tower: Box::new(move |root, width| {
            let (projector, inputs) = (
                root.prefix_containing("mm_soft_emb_norm.weight", "multi_modal_projector"),
                vision.encoder.hidden_size,
            );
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
                projection: projector.linear_from_values(&transposed(&stored, width), inputs)?,
            }))
        }),
    })
}

impl Tower for Gemma3 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let means = self.encoder.forward(tile, backend, still_wanted)?.mean_dim(1).flatten(1, 2);
        Ok(vec![self.projection.forward(self.norm.forward(means, backend))])
    }
}
