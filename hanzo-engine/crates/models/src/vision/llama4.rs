//! Llama 4: an image is laid over square crops, which are followed by a thumbnail of the whole. Each is an item of its
//! own, for a ViT with 2D rotary embeddings and a pixel shuffle.

use burn::tensor::Tensor;
use half::bf16;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, FeedForward, Mlp, Norm, PatchEmbedding, Tower,
    axial_rope_table, block_order, inverse_frequencies,
};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::image_processing::{BILINEAR, PixelTransform, require_square};
use super::keys::VISION_CONFIG;
use super::tiling::{Size, max_crops, pad_to_best_canvas};
use super::vit::{self, VitConfig, pixel_shuffle};
use super::{Configured, VisionArchitecture};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    keys: &[&vit::KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Llama4"],
        keys: &KeySet { read: "size max_patches", fixed: "resize_to_max_canvas=false", ..KeySet::NONE },
    },
    ..VisionArchitecture::new("llama4", "llama4_text", PLACEHOLDERS, configure)
};

const IMAGE_TOKEN: &str = "<|image|>";
const PATCH_TOKEN: &str = "<|patch|>";
const PLACEHOLDERS: PlaceholderFormat =
    PlaceholderFormat { marker: IMAGE_TOKEN, ..PlaceholderFormat::new(PATCH_TOKEN) };

const VISION_KEYS: KeySet = KeySet {
    read: "pixel_shuffle_ratio rope_theta rope_parameters",
    // transformers ignores `norm_eps` and `vision_feature_layer`, and the tensors repeat the others.
    harmless: "norm_eps vision_feature_layer vision_output_dim projector_input_dim projector_output_dim
        multi_modal_projector_bias",
    fixed: r#"vision_feature_select_strategy="default""#,
    ..VISION_CONFIG
};

#[derive(Clone, Copy)]
struct TowerConfig {
    vit: VitConfig,
    rope_theta: f32,
    /// The side of the square of patches that becomes one token.
    merge_size: usize,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let defaults = json!({
        "num_hidden_layers": 34, "num_attention_heads": 16, "intermediate_size": 5632, "image_size": 448,
        "patch_size": 14, "layer_norm_eps": 1e-5, "hidden_act": "gelu",
    });
    let vit = VitConfig::new(config, defaults)?;
    let vision_config = &config["vision_config"];
    let merge_size = (vision_config["pixel_shuffle_ratio"].as_f64().unwrap_or(0.5).recip() as usize).max(1);
    let tower = TowerConfig { vit, rope_theta: vit::rope_theta(vision_config), merge_size };

    require_square(processor, "size", vit.image_size)?;
    // Llama 4's processor normalizes in BF16.
    let transform = PixelTransform::with_rounding(processor, BILINEAR, |value| bf16::from_f32(value).into())?;
    let processor = Llama4Processor {
        transform,
        max_edge: *max_edge,
        crop_size: vit.image_size,
        tokens_per_side: vit.merged_side(merge_size)?,
        max_crops: max_crops(&processor["max_patches"], 16)?,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Llama4Tower::load(root, tower, &transform, text_hidden_size)
    }))
}

struct Llama4Processor {
    transform: PixelTransform,
    max_edge: Option<usize>,
    crop_size: usize,
    tokens_per_side: usize,
    max_crops: usize,
}

impl ImageProcessor for Llama4Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let canvas = pad_to_best_canvas(image.clone(), self.crop_size, self.max_crops, &self.transform)?;
        let grid = Size::of(&canvas).grid(self.crop_size);
        let placeholders = PATCH_TOKEN.repeat(self.tokens_per_side.pow(2));

        // A single crop takes the thumbnail's place in the prompt.
        let mut crops = Vec::from_iter(canvas.crops([self.crop_size; 2]));
        let mut replacement = String::from("<|image_start|>");
        if grid.cells() > 1 {
            crops.push(self.transform.resize(image, Size::square(self.crop_size))?);
            let row = vec![placeholders.as_str(); grid.columns].join("<|tile_x_separator|>")
                + "<|tile_y_separator|>";
            replacement += &row.repeat(grid.rows);
        }
        replacement += &format!("{IMAGE_TOKEN}{placeholders}<|image_end|>");

        let item = |crop| MultimodalItem::new(crop, self.tokens_per_side, self.tokens_per_side);
        Ok(ProcessedInput { replacement, items: crops.into_iter().map(item).collect() })
    }
}

struct Llama4Tower {
    config: TowerConfig,
    patch_embedding: PatchEmbedding,
    class_embedding: Tensor<2>,
    position_embedding: Tensor<2>,
    pre_norm: Norm,
    post_norm: Norm,
    encoder: Encoder,
    /// The vision adapter's MLP, followed by the multimodal projector.
    projector: Mlp,
}

impl Llama4Tower {
    fn load(
        root: &Weights,
        config: TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let vit = config.vit;
        let hidden_size = vit.hidden_size();
        let model = root.prefix_containing("positional_embedding_vlm", "vision_model");
        let adapter = model.at("vision_adapter.mlp");
        let last_layer = root.prefix_containing("linear_1.weight", "multi_modal_projector");
        let merged_size = hidden_size * config.merge_size.pow(2);
        let adapter_size = adapter.rows_of("fc2.weight")?;
        let projector = Mlp::default()
            .then(adapter.linear("fc1", merged_size, adapter_size)?, Some(Activation::Gelu))
            .then(adapter.linear("fc2", adapter_size, adapter_size)?, Some(Activation::Gelu))
            .then(last_layer.linear("linear_1", adapter_size, text_hidden_size)?, None);

        let names = EncoderNames { interleaved_rope: true, ..EncoderNames::DECODER_STYLE };
        let num_positions = vit.patches_per_side().pow(2) + 1;
        Ok(Self {
            config,
            patch_embedding: vit.load_patch_embedding(&model.at("patch_embedding.linear"), transform)?,
            class_embedding: model.dense_matrix("class_embedding", 1, hidden_size)?,
            position_embedding: model.dense_matrix("positional_embedding_vlm", num_positions, hidden_size)?,
            pre_norm: vit.load_layer_norm(&model.at("layernorm_pre"))?,
            post_norm: vit.load_layer_norm(&model.at("layernorm_post"))?,
            encoder: Encoder::load(&model.at("model.layers"), &names, vit.encoder)?,
            projector,
        })
    }
}

impl Tower for Llama4Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let side = self.config.vit.patches_per_side();
        let positions = block_order([side; 2], 1);
        let image = self.patch_embedding.normalize(&item.image);
        let patches = self.patch_embedding.embed(&image, &positions, backend);
        let x = Tensor::cat(vec![patches, self.class_embedding.clone()], 0) + self.position_embedding.clone();
        let x = self.pre_norm.forward(x, backend);

        // The class token comes last, and is not rotated.
        let rope_positions = positions.into_iter().map(|[row, column]| [column + 1, row + 1]).chain([[0, 0]]);
        let frequencies = inverse_frequencies(self.config.rope_theta, self.encoder.heads.head_dim / 4);
        let rope_table = axial_rope_table(rope_positions, [&frequencies; 2], backend);
        let x = self.encoder.forward(x, EncoderMask::Full, Some(&rope_table), backend, check_cancelled)?;
        let x = self.post_norm.forward(x, backend);

        let merged = pixel_shuffle(&x, 0, side, self.config.merge_size, backend);
        Ok(vec![self.projector.forward(merged, backend)?])
    }
}
