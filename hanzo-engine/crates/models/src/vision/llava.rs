//! LLaVA and LLaVA-NeXT, which put an MLP over CLIP's patches. LLaVA sees a centre crop of an image. LLaVA-NeXT sees a
//! thumbnail, and then the whole image in crops ("anyres").

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::{Value, json};

use super::clip::Clip;
use super::image_processing::{
    BICUBIC, BLACK, MAX_SIDE, PixelTransform, check_aspect_ratio, refuse_max_edge, require_square,
};
use super::tiling::{CropLayout, Size};
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::config::{activation, parse};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const LLAVA: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["CLIP", "LlavaImage"], keys: &PROCESSOR_KEYS },
    ..VisionArchitecture::new("llava", "llama", PlaceholderFormat::new(IMAGE_TOKEN), configure_llava)
};

pub(crate) const LLAVA_NEXT: VisionArchitecture = VisionArchitecture {
    name: "llava_next",
    processor_keys: ProcessorKeys { class_prefixes: &["LlavaNext"], keys: &PROCESSOR_KEYS },
    configure: configure_llava_next,
    ..LLAVA
};

const IMAGE_TOKEN: &str = "<image>";

const KEYS: KeySet = KeySet {
    read: "image_grid_pinpoints projector_hidden_act vision_feature_layer vision_feature_select_strategy",
    harmless: "image_seq_length multimodal_projector_bias",
    fixed: "use_image_newline_parameter=true",
    ..KeySet::NONE
};

const PROCESSOR_KEYS: KeySet =
    KeySet { read: "size crop_size do_center_crop do_pad image_grid_pinpoints", ..KeySet::NONE };

/// What the two architectures share.
#[derive(Clone, Copy)]
struct LlavaConfig {
    vit: VitConfig,
    transform: PixelTransform,
    projector_activation: Activation,
}

impl LlavaConfig {
    fn new(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Self> {
        let is_unset_or = |value: &Value, expected: &str| value.is_null() || value == expected;
        if !is_unset_or(&config["vision_config"]["model_type"], "clip_vision_model")
            || !is_unset_or(&config["vision_feature_select_strategy"], "default")
        {
            return Err(Error::Unsupported(
                "LLaVA is supported only with CLIP's patches as its image features".into(),
            ));
        }
        let vit = VitConfig::with_clip_defaults(config, json!({}))?
            .with_feature_layer(&config["vision_feature_layer"], -2)?;
        require_square(processor, "crop_size", vit.image_size)?;
        Ok(Self {
            vit,
            transform: PixelTransform::with_clip_defaults(processor, BICUBIC)?,
            projector_activation: activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?,
        })
    }
}

fn configure_llava(multimodal: &MultimodalConfig) -> Result<Configured> {
    let config = LlavaConfig::new(multimodal)?;
    refuse_max_edge(multimodal.max_edge)?;
    let processor = &multimodal.processor;
    let crop_size = config.vit.image_size;
    // Older files give the shortest edge as `size` itself.
    let size_key = if processor["size"].is_object() { "size.shortest_edge" } else { "size" };
    let stated_edge = processor["size"]["shortest_edge"].as_u64().or(processor["size"].as_u64());
    let shortest_edge = stated_edge.map_or(crop_size, |edge| (edge as usize).clamp(crop_size, 2 * crop_size));
    let supported = json!({size_key: shortest_edge, "size.height": null, "do_center_crop": true});
    require_values(IMAGE_PROCESSOR, processor, supported)?;

    let processor = LlavaProcessor { config, shortest_edge, pads_to_square: processor["do_pad"] == true };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        LlavaTower::load(root, &config, text_hidden_size)
    }))
}

fn configure_llava_next(multimodal: &MultimodalConfig) -> Result<Configured> {
    let config = LlavaConfig::new(multimodal)?;
    let crop_size = config.vit.image_size;
    // Each is a height and a width.
    let pinpoints: Vec<[usize; 2]> = match &multimodal.config["image_grid_pinpoints"] {
        Value::Null => {
            [[1, 2], [2, 1], [2, 2], [3, 1], [1, 3]].map(|grid| grid.map(|crops| crops * crop_size)).into()
        }
        stated => parse(stated)?,
    };
    let is_valid = |side: &usize| (1..=MAX_SIDE).contains(side) && side.is_multiple_of(crop_size);
    if pinpoints.is_empty() || !pinpoints.as_flattened().iter().all(is_valid) {
        return Err(Error::InvalidModel(format!(
            "its `image_grid_pinpoints` must be multiples of {crop_size}, up to {MAX_SIDE}"
        )));
    }
    let supported = json!({"size.shortest_edge": crop_size, "image_grid_pinpoints": pinpoints});
    require_values(IMAGE_PROCESSOR, &multimodal.processor, supported)?;

    let canvases = pinpoints.into_iter().map(|[height, width]| Size { width, height }).collect();
    let processor = LlavaNextProcessor { config, canvases, max_edge: multimodal.max_edge };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        LlavaNextTower::load(root, &config, text_hidden_size)
    }))
}

struct LlavaProcessor {
    config: LlavaConfig,
    shortest_edge: usize,
    pads_to_square: bool,
}

impl ImageProcessor for LlavaProcessor {
    fn process(&self, mut image: RgbImage) -> Result<ProcessedInput> {
        let LlavaConfig { vit, transform, .. } = &self.config;
        check_aspect_ratio(&image)?;
        if self.pads_to_square {
            image = transform.limit_edge(image, Some(MAX_SIDE))?;
            image = image.centred([Size::of(&image).longer_side(); 2], transform.mean_colour);
        }
        let original = Size::of(&image);
        let resized = original.map(|side| side * self.shortest_edge / original.shorter_side());
        let centre = |side: usize| {
            let margin = (side - vit.image_size) / 2;
            margin..margin + vit.image_size
        };
        let crop = transform.resize(image, resized)?.crop(centre(resized.width), centre(resized.height));
        let item = MultimodalItem::new(crop, vit.patches_per_side(), vit.patches_per_side());
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![item]))
    }
}

struct LlavaNextProcessor {
    config: LlavaConfig,
    /// The sizes that an image may be padded to. There is at least one.
    canvases: Vec<Size>,
    max_edge: Option<usize>,
}

/// The columns and rows of tokens on each side of a canvas that show only padding. They are left out of the prompt.
struct Margins {
    columns: usize,
    rows: usize,
}

impl Margins {
    fn to_encoder_args(&self) -> [usize; 3] {
        [self.columns, self.rows, 0]
    }

    fn of(item: &MultimodalItem) -> Self {
        let [columns, rows, _] = item.encoder_args;
        Self { columns, rows }
    }
}

impl ImageProcessor for LlavaNextProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let LlavaConfig { vit, transform, .. } = &self.config;
        let image = transform.limit_edge(image, self.max_edge)?;
        let size = Size::of(&image);
        let canvas_size = self.best_canvas(size);

        let all_tokens = canvas_size.map(|side| side / vit.image_size * vit.patches_per_side());
        let shown_tokens = size.fit_within(all_tokens, |side| (side + 1e-7).floor());
        let margins = Margins {
            columns: (all_tokens.width - shown_tokens.width) / 2,
            rows: (all_tokens.height - shown_tokens.height) / 2,
        };
        let kept_rows = all_tokens.height - 2 * margins.rows;
        let kept_columns = all_tokens.width - 2 * margins.columns;
        // The thumbnail's tokens come first, and a newline ends each row of the canvas.
        let num_tokens = vit.patches_per_side().pow(2) + kept_rows * (kept_columns + 1);

        let resized = transform.resize(image.clone(), size.fit_within(canvas_size, f64::ceil))?;
        let canvas = resized.centred(canvas_size.into(), BLACK);
        let thumbnail = transform.resize(image, Size::square(vit.image_size))?;
        let item = MultimodalItem::with_crops(canvas, thumbnail, margins.to_encoder_args(), num_tokens);
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![item]))
    }
}

impl LlavaNextProcessor {
    /// The canvas that loses the fewest of the image's pixels, and among those the smallest.
    fn best_canvas(&self, size: Size) -> Size {
        let rank = |canvas: &Size| {
            let scale = size.scale_to_fit(*canvas);
            let kept = size.map(|side| (side as f64 * scale) as usize);
            (size.area().saturating_sub(kept.area()), canvas.area())
        };
        self.canvases.iter().copied().min_by_key(rank).unwrap_or(self.canvases[0])
    }
}

struct LlavaTower {
    encoder: Clip,
    projector: Mlp,
}

impl LlavaTower {
    fn load(root: &Weights, config: &LlavaConfig, text_hidden_size: usize) -> Result<Self> {
        let projector = root.prefix_containing("linear_1.weight", "multi_modal_projector");
        let sizes = [config.vit.hidden_size(), text_hidden_size, text_hidden_size];
        Ok(Self {
            encoder: Clip::load(root, config.vit, &config.transform)?,
            projector: Mlp::load(&projector, ["linear_1", "linear_2"], sizes, config.projector_activation)?,
        })
    }

    fn encode_crop(
        &self,
        crop: &RgbImage,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let image = self.encoder.patch_embedding.normalize(crop);
        let patches = self.encoder.forward(&image, 1, backend, check_cancelled)?;
        self.projector.forward(patches, backend)
    }
}

impl Tower for LlavaTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        Ok(vec![self.encode_crop(&item.image, backend, check_cancelled)?])
    }
}

struct LlavaNextTower {
    llava: LlavaTower,
    image_newline: Tensor<2>,
}

impl LlavaNextTower {
    fn load(root: &Weights, config: &LlavaConfig, text_hidden_size: usize) -> Result<Self> {
        let model = root.prefix_containing("image_newline", "model");
        Ok(Self {
            llava: LlavaTower::load(root, config, text_hidden_size)?,
            image_newline: model.dense_matrix("image_newline", 1, text_hidden_size)?,
        })
    }
}

impl Tower for LlavaNextTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        const NEWLINE_INDEX: usize = 0;
        let vit = self.llava.encoder.config;
        let mut embeddings = vec![self.image_newline.clone()];
        embeddings.push(self.llava.encode_crop(&item.thumbnail, backend, check_cancelled)?);
        for crop in item.image.crops([vit.image_size; 2]) {
            embeddings.push(self.llava.encode_crop(&crop, backend, check_cancelled)?);
        }

        let side = vit.patches_per_side();
        let thumbnail_indexes = 1..1 + side * side;
        let crops = Size::of(&item.image).grid(vit.image_size);
        let layout = CropLayout {
            first_index: thumbnail_indexes.end,
            crops_per_row: crops.columns,
            tokens_per_side: side,
        };
        let margins = Margins::of(item);
        let rows = margins.rows..crops.rows * side - margins.rows;
        let columns = margins.columns..crops.columns * side - margins.columns;
        let indexes = thumbnail_indexes.chain(layout.raster_order(rows, columns, NEWLINE_INDEX));
        Ok(vec![backend.gather(&Tensor::cat(embeddings, 0), indexes)])
    }
}
