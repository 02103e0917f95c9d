//! Phi 3 Vision and its "HD transform": an image is enlarged to fill a grid of crops. The crops' tokens are laid out as
//! one large image, which is followed by a separator and a thumbnail of the whole.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::clip::Clip;
use super::image_processing::{BILINEAR, PixelTransform, WHITE, refuse_max_edge};
use super::tiling::{CropLayout, Grid, Size, max_crops};
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Phi3V"],
        keys: &KeySet { read: "num_crops", ..KeySet::NONE },
    },
    ..VisionArchitecture::new("phi3_v", "phi3", PLACEHOLDERS, configure)
};

const IMAGE_TOKEN: &str = "<|image|>";
const PLACEHOLDERS: PlaceholderFormat =
    PlaceholderFormat { inline_suffix: Some("\n"), ..PlaceholderFormat::new(IMAGE_TOKEN) };
/// The side of the square of patches that becomes one token.
pub(super) const MERGE_SIZE: usize = 2;

const KEYS: KeySet = KeySet {
    read: "img_processor",
    fixed: r#"embd_layer.hd_transform_order="sub_glb" embd_layer.use_hd_transform=true"#,
    ..KeySet::NONE
};

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    refuse_max_edge(*max_edge)?;
    // The model's code has these sizes, and its config does not.
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 336, "patch_size": 14,
    });
    let vit = VitConfig::with_clip_defaults(config, defaults)?
        .with_feature_layer(&config["img_processor"]["layer_idx"], -2)?;
    let transform = PixelTransform::with_clip_defaults(processor, BILINEAR)?;
    let processor = Phi3Processor {
        transform,
        max_crops: max_crops(&processor["num_crops"], 16)?,
        crop_size: vit.image_size,
        tokens_per_side: vit.merged_side(MERGE_SIZE)?,
        bos_text: tokenizer.decode(&tokenizer.special_token_template().start, false)?,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Phi3Tower::load(root, vit, &transform, text_hidden_size)
    }))
}

struct Phi3Processor {
    transform: PixelTransform,
    max_crops: usize,
    crop_size: usize,
    tokens_per_side: usize,
    /// Microsoft's processor tokenizes the text after an image separately, so that it starts with BOS again.
    bos_text: String,
}

impl ImageProcessor for Phi3Processor {
    fn process(&self, mut image: RgbImage) -> Result<ProcessedInput> {
        let original = Size::of(&image);
        let ratio = original.longer_side() as f64 / original.shorter_side() as f64;
        let fits = |&crops: &usize| crops as f64 * (crops as f64 / ratio).ceil() <= self.max_crops as f64;
        let longer_side = (1..).take_while(fits).last().unwrap_or(1) * self.crop_size;
        let shorter_side = ((longer_side as f64 / ratio) as usize).max(1);

        let mut size = Size { width: longer_side, height: shorter_side };
        if original.width < original.height {
            size = Size { width: shorter_side, height: longer_side };
            // Microsoft's processor transposes a portrait image, and so resizes its height first.
            image = self.transform.resize(image, Size { width: original.width, height: size.height })?;
        }
        let canvas_size = size.map(|side| side.next_multiple_of(self.crop_size));
        let canvas = self.transform.resize(image, size)?.centred(canvas_size.into(), WHITE);

        let tokens = canvas_size.grid(self.crop_size).map(|crops| crops * self.tokens_per_side);
        let num_tokens = hd_num_tokens(tokens, self.tokens_per_side);
        Ok(ProcessedInput {
            replacement: IMAGE_TOKEN.repeat(num_tokens) + &self.bos_text,
            items: vec![MultimodalItem::with_crops(canvas, RgbImage::default(), [0; 3], num_tokens)],
        })
    }
}

struct Phi3Tower {
    encoder: Clip,
    /// Ends each row of tokens.
    newline: Tensor<2>,
    /// Comes before the thumbnail's tokens.
    separator: Tensor<2>,
    projector: Mlp,
}

impl Phi3Tower {
    fn load(
        root: &Weights,
        vit: VitConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let model = root.prefix_containing("sub_GN", "model.vision_embed_tokens");
        let merged_size = vit.hidden_size() * MERGE_SIZE * MERGE_SIZE;
        let sizes = [merged_size, text_hidden_size, text_hidden_size];
        Ok(Self {
            encoder: Clip::load(root, vit, transform)?,
            newline: model.dense_matrix("sub_GN", 1, merged_size)?,
            separator: model.dense_matrix("glb_GN", 1, merged_size)?,
            projector: Mlp::load(&model.at("img_projection"), ["0", "2"], sizes, Activation::Gelu)?,
        })
    }
}

impl Tower for Phi3Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let vit = self.encoder.config;
        let normalize = |image: &RgbImage| self.encoder.patch_embedding.normalize(image);
        let mut features = vec![self.newline.clone(), self.separator.clone()];
        let thumbnail = normalize(&item.image).resize_bicubic(vit.image_size);
        features.push(self.encoder.forward(&thumbnail, MERGE_SIZE, backend, check_cancelled)?);
        for crop in item.image.crops([vit.image_size; 2]) {
            features.push(self.encoder.forward(&normalize(&crop), MERGE_SIZE, backend, check_cancelled)?);
        }

        let crops = Size::of(&item.image).grid(vit.image_size);
        let tokens_per_side = vit.patches_per_side() / MERGE_SIZE;
        let indexes =
            hd_token_order(crops.map(|count| count * tokens_per_side), crops.columns, tokens_per_side);
        let tokens = backend.gather(&Tensor::cat(features, 0), indexes.into_iter());
        Ok(vec![self.projector.forward(tokens, backend)?])
    }
}

/// The length of [`hd_token_order`].
pub(super) fn hd_num_tokens(tokens: Grid, tokens_per_side: usize) -> usize {
    tokens.rows * (tokens.columns + 1) + 1 + tokens_per_side * (tokens_per_side + 1)
}

/// The order of an image's tokens in the prompt, of which the crops show a grid of `tokens`. It indexes a matrix that
/// holds the newline, the separator, the thumbnail's tokens and then each crop's.
pub(super) fn hd_token_order(tokens: Grid, crops_per_row: usize, tokens_per_side: usize) -> Vec<usize> {
    const NEWLINE_INDEX: usize = 0;
    const SEPARATOR_INDEX: usize = 1;
    let thumbnail = CropLayout { first_index: SEPARATOR_INDEX + 1, crops_per_row: 1, tokens_per_side };
    let crops = CropLayout {
        first_index: thumbnail.first_index + tokens_per_side.pow(2),
        crops_per_row,
        tokens_per_side,
    };
    let mut indexes = crops.raster_order(0..tokens.rows, 0..tokens.columns, NEWLINE_INDEX);
    indexes.push(SEPARATOR_INDEX);
    indexes.extend(thumbnail.raster_order(0..tokens_per_side, 0..tokens_per_side, NEWLINE_INDEX));
    indexes
}
