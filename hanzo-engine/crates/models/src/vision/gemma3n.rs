//! Gemma 3n's images: Gemma 3's processor, with a convolutional encoder.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeatureMap, NormalizationTable, NormalizedImage, Tower};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::Value;

use super::gemma3::{Gemma3Processor, IMAGE_TOKEN};
use super::image_processing::{BICUBIC, MAX_SIDE, PixelTransform, refuse_max_edge, require_square};
use super::keys::VISION_CONFIG;
use super::mobilenet::MobileNet;
use super::{Configured, VisionArchitecture};
use crate::multimodal::MultimodalConfig;
use crate::multimodal::keys::ProcessorKeys;
use crate::settings::KeySet;
use crate::text::gemma3n::MultimodalEmbedder;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    keys: &[&KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Siglip", "Gemma3"],
        keys: &KeySet { read: "size", ..KeySet::NONE },
    },
    adapt_tensors: flatten_pointwise_filters,
    ..VisionArchitecture::new("gemma3n", "gemma3n_text", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

const KEYS: KeySet =
    KeySet { read: "vision_soft_tokens_per_image audio_soft_tokens_per_image", ..KeySet::NONE };

const VISION_KEYS: KeySet = KeySet {
    read: "vocab_offset rms_norm_eps",
    harmless: "do_pooling hidden_size model_args label_names num_classes",
    fixed: r#"architecture="mobilenetv5_300m_enc""#,
    ..VISION_CONFIG
};

/// A 1x1 convolution is a matrix, and as one it can be quantized.
fn flatten_pointwise_filters(mut tensors: Tensors) -> Tensors {
    for tensor in tensors.values_mut() {
        if matches!(tensor.shape[..], [_, _, 1, 1]) {
            tensor.shape.truncate(2);
        }
    }
    tensors
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    refuse_max_edge(*max_edge)?;
    let transform = PixelTransform::new(processor, BICUBIC)?;
    let image_size = processor["size"]["height"].as_u64().unwrap_or(768) as usize;
    require_square(processor, "size", image_size)?;
    let tokens_per_side = config["vision_soft_tokens_per_image"].as_u64().unwrap_or(256).isqrt() as usize;
    if !(1..=image_size).contains(&tokens_per_side) || image_size > MAX_SIDE {
        return Err(Error::InvalidModel(format!(
            "its images cannot be {image_size} pixels and {tokens_per_side} tokens wide"
        )));
    }

    let vision_config = config["vision_config"].clone();
    let processor = Gemma3Processor { transform, image_size, tokens_per_side };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Gemma3nTower::load(root, &vision_config, &transform, text_hidden_size)
    }))
}

struct Gemma3nTower {
    normalization: NormalizationTable,
    encoder: MobileNet,
    embedder: MultimodalEmbedder,
}

impl Gemma3nTower {
    fn load(
        root: &Weights,
        vision_config: &Value,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let embedder = MultimodalEmbedder::load(root, "embed_vision", vision_config, text_hidden_size)?;
        let model = root.prefix_containing("conv_stem.conv.weight", "model.vision_tower.timm_model");
        let encoder = MobileNet::load(&model, embedder.input_size)?;
        Ok(Self { normalization: transform.normalization, encoder, embedder })
    }
}

impl Tower for Gemma3nTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let image = NormalizedImage::new(&item.image, &self.normalization);
        let pixels =
            FeatureMap { values: backend.upload(image.values.into_flattened(), 3), width: image.width };
        let features = self.encoder.forward(&pixels, item.rows, backend, check_cancelled)?;
        let scale = (self.embedder.input_size as f32).sqrt();
        Ok(vec![self.embedder.embed_features(features * scale, backend)])
    }
}
