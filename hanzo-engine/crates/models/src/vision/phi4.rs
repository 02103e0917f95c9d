//! Phi 4 Multimodal's images: Phi 3 Vision's layout of tokens, over SigLIP, with the padding masked and left out. The
//! checkpoint has a LoRA for each modality.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::{LoraPair, LoraWeights};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, NormalizedImage, Tower, block_order};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::{Value, json};

use super::image_processing::{BILINEAR, PixelTransform, WHITE, require_square};
use super::keys::VISION_CONFIG;
use super::phi3::{MERGE_SIZE, hd_num_tokens, hd_token_order};
use super::siglip::Siglip;
use super::tiling::{Grid, Size, max_crops};
use super::vit::{self, VitConfig};
use super::{BuiltinAdapters, Configured, VisionArchitecture};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;

/// The model as transformers saves it.
pub(crate) const CONVERTED: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Phi4"],
        keys: &KeySet { read: "size patch_size dynamic_hd", ..KeySet::NONE },
    },
    builtin_adapters: Some(ADAPTERS),
    ..VisionArchitecture::new("phi4_multimodal", "phi3", inline_format(CONVERTED_IMAGE_TOKEN), |config| {
        configure(config, CONVERTED_IMAGE_TOKEN)
    })
};

/// The model as Microsoft publishes it.
pub(crate) const ORIGINAL: VisionArchitecture = VisionArchitecture {
    name: "phi4mm",
    placeholders: inline_format(ORIGINAL_IMAGE_TOKEN),
    adapt_tensors: |tensors| replace_in_names(tensors, ORIGINAL_NAMES),
    configure: |config| configure(config, ORIGINAL_IMAGE_TOKEN),
    ..CONVERTED
};

const CONVERTED_IMAGE_TOKEN: &str = "<|image|>";
const ORIGINAL_IMAGE_TOKEN: &str = "<|endoftext10|>";

const fn inline_format(image_token: &'static str) -> PlaceholderFormat {
    PlaceholderFormat { inline_suffix: Some(""), ..PlaceholderFormat::new(image_token) }
}

const KEYS: KeySet = KeySet {
    read: "audio_config audio_processor speech_lora vision_lora",
    harmless: "img_processor",
    fixed: r#"embd_layer.image_embd_layer.hd_transform_order="sub_glb" embd_layer.image_embd_layer.use_hd_transform=true
        embd_layer.image_embd_layer.image_token_compression_cls="avg_pool_2d" full_attn_mod=1 interpolate_factor=1"#,
    ..KeySet::NONE
};
const VISION_KEYS: KeySet = KeySet { read: "feature_layer", harmless: "crop_size", ..VISION_CONFIG };

/// Microsoft's tensor names, each with transformers'.
const ORIGINAL_NAMES: &NameTable = &[
    (".base_layer.", "."),
    (".net.0.linear.", ".gate_up_proj."),
    (".net.2.", ".down_proj."),
    (".linear_q.", ".q_proj."),
    (".linear_k.", ".k_proj."),
    (".linear_v.", ".v_proj."),
    (".linear_out.", ".o_proj."),
    (".img_projection.0.", ".img_projection_up."),
    (".img_projection.2.", ".img_projection_down."),
    (".glb_GN", ".global_img_feature_extensor"),
    (".sub_GN", ".sub_img_feature_extensor"),
    (".audio_projection.speech.0.", ".up_proj_for_speech."),
    (".audio_projection.speech.2.", ".down_proj_for_speech."),
    (".audio_projection.vision.0.", ".up_proj_for_vision_speech."),
    (".audio_projection.vision.2.", ".down_proj_for_vision_speech."),
];

const ADAPTERS: BuiltinAdapters =
    BuiltinAdapters { for_images: "vision", for_audio: "speech", find: find_loras };

fn find_loras(config: &Value, tensors: &Tensors) -> Vec<(&'static str, LoraWeights)> {
    let names = [ADAPTERS.for_images, ADAPTERS.for_audio];
    names.into_iter().filter_map(|name| Some((name, find_lora(name, config, tensors)?))).collect()
}

/// The LoRA of this name, if it is among the checkpoint's own tensors.
fn find_lora(name: &str, config: &Value, tensors: &Tensors) -> Option<LoraWeights> {
    let lora_config = &config[format!("{name}_lora")];
    let scale = (lora_config["lora_alpha"].as_f64()? / lora_config["r"].as_f64()?) as f32;
    let down_suffix = format!("lora_A.{name}.weight");
    let pairs = tensors.iter().filter_map(|(tensor_name, down)| {
        let layer = tensor_name.strip_suffix(&down_suffix)?;
        let up = tensors.get(&format!("{layer}lora_B.{name}.weight"))?;
        Some((format!("{layer}weight"), LoraPair { down: down.clone(), up: up.clone(), scale }))
    });
    let lora = LoraWeights { pairs: pairs.collect(), ..LoraWeights::default() };
    (!lora.pairs.is_empty()).then_some(lora)
}

fn configure(
    MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig,
    image_token: &'static str,
) -> Result<Configured> {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "image_size": 448, "patch_size": 14,
    });
    let vit = VitConfig::new(config, defaults)?
        .with_feature_layer(&config["vision_config"]["feature_layer"], -2)?;
    require_square(processor, "size", vit.image_size)?;
    require_square(processor, "patch_size", vit.patch_size)?;

    // The crops are always resized bilinearly: `resample` is only for the thumbnail.
    let mut crop_settings = processor.clone();
    crop_settings["resample"] = Value::Null;
    let transform = PixelTransform::new(&crop_settings, BILINEAR)?;
    let processor = Phi4Processor {
        transform,
        vit,
        image_token,
        max_edge: *max_edge,
        max_crops: max_crops(&processor["dynamic_hd"], 36)?,
        tokens_per_side: vit.merged_side(MERGE_SIZE)?,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Phi4Tower::load(root, vit, &transform, text_hidden_size)
    }))
}

struct Phi4Processor {
    transform: PixelTransform,
    vit: VitConfig,
    image_token: &'static str,
    max_edge: Option<usize>,
    max_crops: usize,
    tokens_per_side: usize,
}

/// The patches in the top left corner of a canvas that show the image. The others are padding.
#[derive(Clone, Copy)]
struct UnpaddedPatches(Grid);

impl UnpaddedPatches {
    fn to_encoder_args(self) -> [usize; 3] {
        [self.0.rows, self.0.columns, 0]
    }

    fn of(item: &MultimodalItem) -> Self {
        let [rows, columns, _] = item.encoder_args;
        Self(Grid { rows, columns })
    }

    fn tokens(self) -> Grid {
        self.0.map(|patches| patches.div_ceil(MERGE_SIZE))
    }
}

impl ImageProcessor for Phi4Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let original = Size::of(&image);
        let canvas_size = self.crop_grid(original).size(self.vit.image_size);
        let scale = original.scale_to_fit(canvas_size);
        let size = if original.is_wider_than(canvas_size) {
            Size { width: canvas_size.width, height: (original.height as f64 * scale) as usize }
        } else {
            Size { width: (original.width as f64 * scale) as usize, height: canvas_size.height }
        };

        let unpadded_patches = |canvas_side: usize, image_side: usize| {
            let all_patches = canvas_side / self.vit.image_size * self.vit.patches_per_side();
            let padding_patches = (canvas_side - image_side) / self.vit.patch_size;
            (all_patches - padding_patches).max(1)
        };
        let unpadded = UnpaddedPatches(Grid {
            rows: unpadded_patches(canvas_size.height, size.height),
            columns: unpadded_patches(canvas_size.width, size.width),
        });
        let num_tokens = hd_num_tokens(unpadded.tokens(), self.tokens_per_side);
        let canvas = self.transform.resize(image, size)?.padded(canvas_size.into(), [0, 0], WHITE);
        let item =
            MultimodalItem::with_crops(canvas, RgbImage::default(), unpadded.to_encoder_args(), num_tokens);
        Ok(ProcessedInput::placeholders_only(self.image_token, vec![item]))
    }
}

impl Phi4Processor {
    /// As many crops as cover the image, or if that is too many, the grid nearest to its aspect ratio.
    fn crop_grid(&self, size: Size) -> Grid {
        let crop_size = self.vit.image_size;
        let covering =
            Grid { rows: size.height.div_ceil(crop_size), columns: size.width.div_ceil(crop_size) };
        if covering.cells() <= self.max_crops {
            return covering;
        }
        let rank = |grid: &Grid| {
            let distance = (size.aspect_ratio() - grid.size(1).aspect_ratio()).abs();
            // Among grids of one aspect ratio, the largest that the image half fills wins, or else the smallest.
            let is_half_filled = 2 * size.area() > grid.size(crop_size).area();
            let tie_break =
                if is_half_filled { self.max_crops - grid.cells() } else { self.max_crops + grid.cells() };
            (distance.to_bits(), tie_break)
        };
        // Transposed, so that a tie goes to the grid with the fewest columns.
        Grid::all(self.max_crops).map(Grid::transposed).min_by_key(rank).unwrap_or(covering)
    }
}

struct Phi4Tower {
    encoder: Siglip,
    /// Ends each row of tokens.
    newline: Tensor<2>,
    /// Comes before the thumbnail's tokens.
    separator: Tensor<2>,
    projector: Mlp,
}

impl Phi4Tower {
    fn load(
        root: &Weights,
        vit: VitConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let model =
            root.prefix_containing("sub_img_feature_extensor", "model.embed_tokens_extend.image_embed");
        let sizes = [vit.hidden_size(), text_hidden_size, text_hidden_size];
        Ok(Self {
            encoder: Siglip::load(root, vit, transform)?,
            newline: model.dense_matrix("sub_img_feature_extensor", 1, vit.hidden_size())?,
            separator: model.dense_matrix("global_img_feature_extensor", 1, vit.hidden_size())?,
            projector: Mlp::load(
                &model,
                ["img_projection_up", "img_projection_down"],
                sizes,
                Activation::Gelu,
            )?,
        })
    }

    /// Encodes one crop, whose patches outside `unpadded` are padding, and average-pools them into tokens.
    fn encode_crop(
        &self,
        crop: &NormalizedImage,
        unpadded: Grid,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        const PATCHES_PER_TOKEN: usize = MERGE_SIZE * MERGE_SIZE;
        let vit = self.encoder.config;
        let tokens_per_side = vit.patches_per_side() / MERGE_SIZE;
        if unpadded.cells() == 0 {
            // None of these tokens reaches the prompt.
            return Ok(
                backend.upload(vec![0.0; tokens_per_side.pow(2) * vit.hidden_size()], vit.hidden_size())
            );
        }

        // The encoder takes the padding last.
        let positions = block_order([tokens_per_side; 2], MERGE_SIZE);
        let is_padding = |[row, column]: [usize; 2]| row >= unpadded.rows || column >= unpadded.columns;
        let mut order = Vec::from_iter(0..positions.len());
        order.sort_by_key(|&patch| is_padding(positions[patch]));
        let sorted_positions = Vec::from_iter(order.iter().map(|&patch| positions[patch]));
        let x = self.encoder.forward_padded(crop, &sorted_positions, unpadded, backend, check_cancelled)?;

        let mut inverse_order = Vec::from_iter(0..positions.len());
        inverse_order.sort_by_key(|&index| order[index]);
        let x = backend.gather(&x, inverse_order.into_iter());
        Ok(backend.sum_rows(x, 1.0 / PATCHES_PER_TOKEN as f32, PATCHES_PER_TOKEN))
    }
}

impl Tower for Phi4Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let vit = self.encoder.config;
        let side = vit.patches_per_side();
        let crops_per_row = item.image.width / vit.image_size;
        let unpadded = UnpaddedPatches::of(item);
        let normalize = |image: &RgbImage| self.encoder.patch_embedding.normalize(image);

        let mut features = vec![self.newline.clone(), self.separator.clone()];
        let thumbnail = normalize(&item.image).resize_bicubic(vit.image_size);
        features.push(self.encode_crop(&thumbnail, Grid::square(side), backend, check_cancelled)?);
        for (index, crop) in item.image.crops([vit.image_size; 2]).enumerate() {
            let unpadded_in_crop = Grid {
                rows: unpadded.0.rows.saturating_sub(index / crops_per_row * side).min(side),
                columns: unpadded.0.columns.saturating_sub(index % crops_per_row * side).min(side),
            };
            features.push(self.encode_crop(&normalize(&crop), unpadded_in_crop, backend, check_cancelled)?);
        }

        let indexes = hd_token_order(unpadded.tokens(), crops_per_row, side / MERGE_SIZE);
        let tokens = backend.gather(&Tensor::cat(features, 0), indexes.into_iter());
        Ok(vec![self.projector.forward(tokens, backend)?])
    }
}
