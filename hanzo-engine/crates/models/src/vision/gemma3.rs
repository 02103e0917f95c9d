//! Gemma 3: an image is resized to one square, and SigLIP's patches are average-pooled to a fixed number of tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::batch::MAX_BIDIRECTIONAL_TOKENS;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Norm, Tower, transposed};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::image_processing::{BILINEAR, PixelTransform, refuse_max_edge, require_square};
use super::mmproj::MmprojMapping;
use super::siglip::{self, Siglip};
use super::tiling::Size;
use super::vit::{self, VitConfig};
use super::{Configured, ImageAttention, VisionArchitecture};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    image_attention: ImageAttention::Bidirectional,
    keys: &[&vit::KEYS, &KeySet { read: "mm_tokens_per_image", ..KeySet::NONE }],
    processor_keys: ProcessorKeys { class_prefixes: &["Gemma3", "Siglip"], keys: &PROCESSOR_KEYS },
    mmproj: Some(MmprojMapping::new("gemma3", &[&GGUF_TENSORS, &siglip::GGUF_TENSORS])),
    ..VisionArchitecture::new("gemma3", "gemma3_text", PLACEHOLDERS, configure)
};

pub(super) const IMAGE_TOKEN: &str = "<image_soft_token>";
const PLACEHOLDERS: PlaceholderFormat =
    PlaceholderFormat { marker: "<start_of_image>", ..PlaceholderFormat::new(IMAGE_TOKEN) };

const PROCESSOR_KEYS: KeySet = KeySet {
    read: "size",
    harmless: "pan_and_scan_max_num_crops pan_and_scan_min_crop_size pan_and_scan_min_ratio_to_activate",
    fixed: "do_pan_and_scan=false",
    ..KeySet::NONE
};

const GGUF_TENSORS: [(&str, &str); 2] = [
    ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    ("mm.input_projection", "multi_modal_projector.mm_input_projection"),
];

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let vit = VitConfig::new(config, json!({}))?;
    let transform = PixelTransform::new(processor, BILINEAR)?;
    refuse_max_edge(*max_edge)?;
    require_square(processor, "size", vit.image_size)?;

    // An `mmproj` file states the pooling's size instead of the number of tokens.
    let tokens_per_side = match config["scale_factor"].as_u64() {
        Some(pool_size) => vit.merged_side(pool_size as usize)?,
        None => config["mm_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize,
    };
    if tokens_per_side.saturating_mul(tokens_per_side) > MAX_BIDIRECTIONAL_TOKENS {
        return Err(Error::Unsupported(format!(
            "an image can have at most {MAX_BIDIRECTIONAL_TOKENS} tokens"
        )));
    }
    // Fails unless the tokens divide the patches evenly.
    vit.merged_side(tokens_per_side)?;
    // Gemma adds 1 to its norms' weights. In an `mmproj` file, the converter has added it.
    let norm_offset = config["norm_offset"].as_f64().unwrap_or(1.0) as f32;

    let processor = Gemma3Processor { transform, image_size: vit.image_size, tokens_per_side };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Gemma3Tower::load(root, vit, &transform, norm_offset, text_hidden_size)
    }))
}

/// Gemma 3n uses this processor too.
pub(super) struct Gemma3Processor {
    pub transform: PixelTransform,
    pub image_size: usize,
    pub tokens_per_side: usize,
}

impl ImageProcessor for Gemma3Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let square = self.transform.resize(image, Size::square(self.image_size))?;
        let item = MultimodalItem::new(square, self.tokens_per_side, self.tokens_per_side);
        let placeholders = IMAGE_TOKEN.repeat(item.num_tokens());
        Ok(ProcessedInput {
            replacement: format!("\n\n<start_of_image>{placeholders}<end_of_image>\n\n"),
            items: vec![item],
        })
    }
}

struct Gemma3Tower {
    encoder: Siglip,
    norm: Norm,
    projector: Linear,
}

impl Gemma3Tower {
    fn load(
        root: &Weights,
        vit: VitConfig,
        transform: &PixelTransform,
        norm_offset: f32,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let weights = root.prefix_containing("mm_soft_emb_norm.weight", "multi_modal_projector");
        let hidden_size = vit.hidden_size();
        // The first name comes from an `mmproj` file. Under either, the matrix is stored input-major.
        let matrix_name = if weights.has("mm_input_projection.weight") {
            "mm_input_projection.weight"
        } else {
            "mm_input_projection_weight"
        };
        let matrix = weights.values(matrix_name, &[hidden_size, text_hidden_size])?;
        Ok(Self {
            encoder: Siglip::load(root, vit, transform)?,
            norm: Norm::rms(&weights.at("mm_soft_emb_norm"), hidden_size, vit.encoder.epsilon)?
                .offset_by(norm_offset),
            projector: weights.linear_from_values(&transposed(&matrix, text_hidden_size), hidden_size)?,
        })
    }
}

impl Tower for Gemma3Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let patches = self.encoder.forward_square(item, backend, check_cancelled)?;
        let pooled = patches.mean_dim(1).flatten(1, 2);
        Ok(vec![self.projector.forward(self.norm.forward(pooled, backend))])
    }
}
