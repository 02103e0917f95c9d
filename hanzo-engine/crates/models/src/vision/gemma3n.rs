//! Gemma 3n's sight: an image is squeezed into one square, for a convolutional encoder.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, FeatureMap, NormalizationTable, NormalizedImage, Tower};

use super::mobilenet::MobileNet;
use super::pixels::{MAX_SIDE, PixelTransform, refuse_max_edge};
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture};
use crate::text::gemma3n::MultimodalEmbedder;

const PLACEHOLDER: &str = "<image_soft_token>";

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    // A pointwise filter is a matrix, and so can be quantized.
    adapt_tensors: |mut tensors| {
        let filters = tensors.values_mut().filter(|tensor| matches!(tensor.shape[..], [_, _, 1, 1]));
        filters.for_each(|tensor| tensor.shape.truncate(2));
        tensors
    },
    ..VisionArchitecture::new("gemma3n", "gemma3n_text", PlaceholderFormat::new(PLACEHOLDER), configure)
};

struct Gemma3n {
    levels: NormalizationTable,
    encoder: MobileNet,
    embedder: MultimodalEmbedder,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    refuse_max_edge(*max_edge)?;
    let (pixels, side) =
        (PixelTransform::new(processor, 3)?, processor["size"]["height"].as_u64().unwrap_or(768) as usize);
    let across = config["vision_soft_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize;
    if !(1..=side).contains(&across) || side > MAX_SIDE {
        return Err(Error::InvalidModel(format!(
            "its images cannot be {side} pixels and {across} tokens wide"
        )));
    }
    let vision = config["vision_config"].clone();
    Ok(Configured {
        processor: Box::new(move |picture| {
            Ok(ProcessedInput {
                replacement: format!(
                    "\n\n<start_of_image>{}<end_of_image>\n\n",
                    PLACEHOLDER.repeat(across * across)
                ),
                items: vec![MultimodalItem::new(pixels.resize(picture, side, side)?, across, across)],
            })
        }),
        load_tower: Box::new(move |root, width| {
            let embedder = MultimodalEmbedder::load(root, "embed_vision", &vision, width)?;
            let encoder = MobileNet::load(
                &root.prefix_containing("conv_stem.conv.weight", "model.vision_tower.timm_model"),
                embedder.input_size,
            )?;
            Ok(Box::new(Gemma3n { levels: pixels.levels, encoder, embedder }))
        }),
    })
}

impl Tower for Gemma3n {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let NormalizedImage { width, values } = NormalizedImage::new(&tile.image, &self.levels);
        let pixels = FeatureMap { values: backend.upload(values.into_flattened(), 3), width };
        let x = self.encoder.forward(&pixels, tile.rows, backend, still_wanted)?;
        Ok(vec![self.embedder.embed_features(x * (self.embedder.input_size as f32).sqrt(), backend)])
    }
}
