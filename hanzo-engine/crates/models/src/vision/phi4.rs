//! Phi 4 Multimodal: Phi 3 Vision's layout, over SigLIP and without the padding. It has a LoRA for each sense.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::{LoraPair, LoraWeights};
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, NormalizedImage, Tower, block_order};
use serde_json::{Value, json};

use super::canvas::{grids, most_crops, scale_to_fit};
use super::clip::VitShape;
use super::phi3::in_order;
use super::pixels::PixelTransform;
use super::siglip::Siglip;
use super::{
    BuiltinAdapters, Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture,
};
use crate::names::{NameTable, replace_in_names};

/// The names of the adapters for chats with images, and for those with only sound.
const ADAPTERS: BuiltinAdapters =
    BuiltinAdapters { for_images: "vision", for_audio: "speech", find: builtin_loras };
const BLOCK: usize = 2;

/// As transformers has it.
pub(crate) const CONVERTED: VisionArchitecture = VisionArchitecture {
    builtin_adapters: Some(ADAPTERS),
    ..VisionArchitecture::new("phi4_multimodal", "phi3", CONVERTED_MARKUP, |settings| {
        configure(settings, &CONVERTED_MARKUP)
    })
};

/// As Microsoft publishes it.
pub(crate) const ORIGINAL: VisionArchitecture = VisionArchitecture {
    adapt_tensors: |tensors| replace_in_names(tensors, ORIGINAL_NAMES),
    builtin_adapters: Some(ADAPTERS),
    ..VisionArchitecture::new("phi4mm", "phi3", ORIGINAL_MARKUP, |settings| {
        configure(settings, &ORIGINAL_MARKUP)
    })
};

const CONVERTED_MARKUP: PlaceholderFormat =
    PlaceholderFormat { inline_suffix: Some(""), ..PlaceholderFormat::new("<|image|>") };
const ORIGINAL_MARKUP: PlaceholderFormat =
    PlaceholderFormat { inline_suffix: Some(""), ..PlaceholderFormat::new("<|endoftext10|>") };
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

struct Phi4 {
    encoder: Siglip,
    shape: VitShape,
    /// What ends each line, and what comes before the small copy.
    separators: [Tensor<2>; 2],
    projection: Mlp,
}

/// The LoRAs that are among a checkpoint's own tensors, by name.
fn builtin_loras(config: &Value, tensors: &Tensors) -> Vec<(&'static str, LoraWeights)> {
    let lora = |name: &'static str| {
        let (stated, suffix) = (&config[format!("{name}_lora")], format!("lora_A.{name}.weight"));
        let scale = (stated["lora_alpha"].as_f64()? / stated["r"].as_f64()?) as f32;
        let pairs = tensors.iter().filter_map(|(path, down)| {
            let layer = path.strip_suffix(&suffix)?;
            let up = tensors.get(&format!("{layer}lora_B.{name}.weight"))?.clone();
            Some((format!("{layer}weight"), LoraPair { down: down.clone(), up, scale }))
        });
        Some((name, LoraWeights { pairs: pairs.collect(), ..LoraWeights::default() }))
            .filter(|(_, lora)| !lora.pairs.is_empty())
    };
    [ADAPTERS.for_images, ADAPTERS.for_audio].into_iter().filter_map(lora).collect()
}

fn configure(
    MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig,
    markup: &'static PlaceholderFormat,
) -> Result<Configured> {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "image_size": 448, "patch_size": 14,
    });
    let shape = VitShape::new(config, defaults)?.up_to(&config["vision_config"]["feature_layer"], -2)?;
    // Its `resample` is only for the small copy.
    let mut processor = processor.clone();
    processor["resample"] = Value::Null;
    let (pixels, most) = (PixelTransform::new(&processor, 2)?, most_crops(&processor["dynamic_hd"], 36)?);
    let (across, max_edge) = (shape.side_over(BLOCK)?, *max_edge);
    Ok(Configured {
        processor: Box::new(move |picture| {
            let picture = pixels.within(picture, max_edge)?;
            let size = grid(&picture, shape.image, most).map(|len| len * shape.image);
            let scale = scale_to_fit(&picture, size);
            let own = match scale < size[1] as f64 / picture.height as f64 {
                true => [size[0], (picture.height as f64 * scale) as usize],
                false => [(picture.width as f64 * scale) as usize, size[1]],
            };
            let [columns, rows] = [0, 1].map(|axis| {
                (size[axis] / shape.image * shape.side() - (size[axis] - own[axis]) / shape.patch).max(1)
            });
            let tokens = rows.div_ceil(BLOCK) * (columns.div_ceil(BLOCK) + 1) + 1 + across * (across + 1);
            let canvas = pixels.resize(picture, own[0], own[1])?.padded(size, [0; 2], [255; 3]);
            Ok(ProcessedInput::placeholders_only(
                markup,
                vec![MultimodalItem::with_crops(canvas, RgbImage::default(), [rows, columns, 0], tokens)],
            ))
        }),
        load_tower: Box::new(move |root, outputs| {
            let (model, width) = (
                root.prefix_containing("sub_img_feature_extensor", "model.embed_tokens_extend.image_embed"),
                shape.encoder.hidden_size,
            );
            let names = ["img_projection_up", "img_projection_down"];
            Ok(Box::new(Phi4 {
                encoder: Siglip::load(root, shape, &pixels)?,
                shape,
                separators: [
                    model.dense_matrix("sub_img_feature_extensor", 1, width)?,
                    model.dense_matrix("global_img_feature_extensor", 1, width)?,
                ],
                projection: Mlp::load(&model, names, [width, outputs, outputs], Activation::Gelu)?,
            }))
        }),
    })
}

/// The crops across and down: as many as cover the picture, or if that is too many, those nearest to its shape.
fn grid(picture: &RgbImage, side: usize, most: usize) -> [usize; 2] {
    let covering = [picture.width, picture.height].map(|len| len.div_ceil(side));
    let rank = |&[columns, rows]: &[usize; 2]| {
        let distance = (picture.width as f64 / picture.height as f64 - columns as f64 / rows as f64).abs();
        // Of those with one shape, the largest that is at least half full.
        let is_filled = 2 * picture.width * picture.height > side * side * columns * rows;
        (distance.to_bits(), if is_filled { most - columns * rows } else { most + columns * rows })
    };
    grids(most).min_by_key(rank).filter(|_| covering[0] * covering[1] > most).unwrap_or(covering)
}

impl Phi4 {
    /// The means of a crop's blocks, of which only the first rows and columns of patches in `used` are not padding.
    fn crop(
        &self,
        colours: &NormalizedImage,
        used: [usize; 2],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let (side, width, area) = (self.shape.side(), self.shape.encoder.hidden_size, BLOCK * BLOCK);
        if used.contains(&0) {
            return Ok(backend.upload(vec![0.0; side * side / area * width], width));
        }
        let places = block_order([side / BLOCK; 2], BLOCK);
        let mut order = Vec::from_iter(0..places.len());
        order.sort_by_key(|&at| places[at][0] >= used[0] || places[at][1] >= used[1]);
        let sorted = Vec::from_iter(order.iter().map(|&at| places[at]));
        let x = self.encoder.unnormalized(colours, &sorted, used, backend, still_wanted)?;
        let mut back = Vec::from_iter(0..places.len());
        back.sort_by_key(|&at| order[at]);
        Ok(backend.weighted_sum(
            backend.gather(&x, back.into_iter()),
            vec![1.0 / area as f32; places.len()],
            area,
        ))
    }
}

impl Tower for Phi4 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (Self { encoder, shape, .. }, [rows, columns, _]) = (self, tile.encoder_args);
        let (side, across) = (shape.side(), tile.image.width / shape.image);
        let crops = tile.image.crops([shape.image; 2]).enumerate().map(|(index, crop)| {
            let used =
                [rows.saturating_sub(index / across * side), columns.saturating_sub(index % across * side)];
            (encoder.patches.normalize(&crop), used.map(|len| len.min(side)))
        });
        let crops = [(encoder.patches.normalize(&tile.image).resize_bicubic(shape.image), [side; 2])]
            .into_iter()
            .chain(crops);
        let encoded = crops.map(|(colours, used)| self.crop(&colours, used, backend, still_wanted));
        let table = self.separators.iter().cloned().map(Ok).chain(encoded).collect::<Result<_>>()?;
        let rows = in_order([rows, columns].map(|len| len.div_ceil(BLOCK)), across, side / BLOCK);
        Ok(vec![self.projection.forward(backend.gather(&Tensor::cat(table, 0), rows), backend)?])
    }
}
