//! LFM2-VL: SigLIP 2 reads a small image at about its own shape. A large one is split into square tiles, which are
//! followed by a thumbnail of the whole. Each is an item of its own, whose patches are merged by a pixel shuffle.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Norm, Tower, block_order};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::{Value, json};

use super::image_processing::{BICUBIC, BILINEAR, LANCZOS, MAX_SIDE, PixelTransform};
use super::keys::VISION_CONFIG;
use super::mmproj::MmprojMapping;
use super::siglip2::{self, Siglip2};
use super::tiling::{Grid, Size, max_crops};
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture, siglip};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::NameTable;
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Lfm2Vl"], keys: &PROCESSOR_KEYS },
    mmproj: Some(MmprojMapping {
        other_decoders: &["lfm2_moe"],
        processor_settings: GGUF_PROCESSOR_SETTINGS,
        ..MmprojMapping::new("lfm2", &[GGUF_TENSORS, &siglip::GGUF_TENSORS])
    }),
    ..VisionArchitecture::new("lfm2_vl", "lfm2", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

const IMAGE_TOKEN: &str = "<image>";
/// The projector's norm has PyTorch's default.
const PROJECTOR_NORM_EPS: f32 = 1e-5;

const KEYS: KeySet = KeySet {
    read: "downsample_factor projector_hidden_act",
    // The tensors show the projector's parts. The other keys are copies of the processor's, which transformers ignores.
    harmless: "projector_hidden_size projector_bias projector_use_layernorm do_image_splitting min_tiles max_tiles
        tile_size use_thumbnail min_image_tokens max_image_tokens max_num_patches max_pixels_tolerance encoder_patch_size",
    fixed: "vision_feature_layer=-1 use_image_special_tokens=true",
    ..KeySet::NONE
};

const VISION_KEYS: KeySet = KeySet { read: "num_patches", ..VISION_CONFIG };

const PROCESSOR_KEYS: KeySet = KeySet {
    read:
        "downsample_factor encoder_patch_size do_image_splitting min_tiles max_tiles tile_size use_thumbnail
        min_image_tokens max_image_tokens max_pixels_tolerance",
    // transformers never uses `size`, and pads a batch to `max_num_patches`.
    harmless: "size max_num_patches",
    fixed: "use_image_special_tokens=true",
    ..KeySet::NONE
};

const GGUF_TENSORS: &NameTable =
    &[("mm.input_norm", "multi_modal_projector.layer_norm"), ("mm.#", "multi_modal_projector.linear_#")];

const GGUF_PROCESSOR_SETTINGS: &NameTable = &[
    ("preproc_min_tiles", "min_tiles"),
    ("preproc_max_tiles", "max_tiles"),
    ("preproc_tile_size", "tile_size"),
    ("preproc_max_pixels_tolerance", "max_pixels_tolerance"),
    ("image_resize_algo", "resize_algorithm"),
];

#[derive(Deserialize)]
struct Config {
    /// The side of the square of patches that becomes one token.
    downsample_factor: Dimension,
    projector_hidden_act: String,
}

#[derive(Deserialize)]
struct ProcessorConfig {
    do_image_splitting: bool,
    min_tiles: Dimension,
    tile_size: Dimension,
    use_thumbnail: bool,
    /// The limits for a thumbnail, and for an image that is not split.
    min_image_tokens: Dimension,
    max_image_tokens: Dimension,
    /// An image is split if it has more than this many times the pixels of `max_image_tokens`.
    max_pixels_tolerance: f64,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let vit = siglip2::config(config)?;
    // An mmproj file has the factor as `scale_factor`.
    let factor = config["scale_factor"].as_u64().unwrap_or(2);
    let defaults = json!({"downsample_factor": factor, "projector_hidden_act": "gelu"});
    let config: Config = parse(&with_defaults(config, defaults))?;
    let merge_size = config.downsample_factor.0;
    let activation = activation(&config.projector_hidden_act)?;

    let patching = json!({"downsample_factor": merge_size, "encoder_patch_size": vit.patch_size});
    require_values(IMAGE_PROCESSOR, processor, patching)?;
    let processor = Lfm2Processor::new(processor, vit.patch_size, merge_size, *max_edge)?;
    let transform = processor.transform;
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Lfm2Tower::load(root, vit, &transform, merge_size, activation, text_hidden_size)
    }))
}

/// The filter that an mmproj file names, or else the default of transformers' processor.
fn default_resample(processor: &Value) -> Result<u8> {
    match processor["resize_algorithm"].as_str() {
        None | Some("bilinear") => Ok(BILINEAR),
        Some("bicubic") => Ok(BICUBIC),
        Some("lanczos") => Ok(LANCZOS),
        Some(other) => Err(Error::Unsupported(format!("the resampling filter `{other}` is not supported"))),
    }
}

struct Lfm2Processor {
    transform: PixelTransform,
    config: ProcessorConfig,
    /// The grids of tiles that an image can be split into, from the fewest tiles to the most. Empty if none is split.
    tile_grids: Vec<Grid>,
    patch_size: usize,
    /// The side of the square of pixels that becomes one token.
    token_size: usize,
    max_edge: Option<usize>,
}

impl Lfm2Processor {
    fn new(processor: &Value, patch_size: usize, merge_size: usize, max_edge: Option<usize>) -> Result<Self> {
        let token_size = patch_size * merge_size;
        let token_area = token_size.saturating_mul(token_size);
        // An mmproj file states its limits in pixels, if at all.
        let tokens_in = |key: &str| processor[key].as_u64().map(|pixels| pixels as usize / token_area);
        let defaults = json!({
            "do_image_splitting": true, "min_tiles": 2, "tile_size": 512, "use_thumbnail": true,
            "min_image_tokens": tokens_in("min_pixels").unwrap_or(64),
            "max_image_tokens": tokens_in("max_pixels").unwrap_or(256), "max_pixels_tolerance": 2,
        });
        let config: ProcessorConfig = parse(&with_defaults(processor, defaults))?;
        let max_tiles = max_crops(&processor["max_tiles"], 10)?;

        let tile_size = config.tile_size.0;
        if tile_size > MAX_SIDE || !tile_size.is_multiple_of(token_size) || config.min_tiles.0 > max_tiles {
            return Err(Error::InvalidModel(format!(
                "an image cannot be split into {} to {max_tiles} tiles of {tile_size} pixels, with tokens of {token_size}",
                config.min_tiles.0
            )));
        }
        let token_limit = MAX_SIDE * MAX_SIDE / token_area;
        if !(config.min_image_tokens.0..=token_limit).contains(&config.max_image_tokens.0) {
            return Err(Error::InvalidModel(format!(
                "its `max_image_tokens` must be from its `min_image_tokens` to {token_limit}"
            )));
        }

        let mut tile_grids = Vec::new();
        if config.do_image_splitting && max_tiles > 1 {
            tile_grids.extend(Grid::all(max_tiles).filter(|grid| grid.cells() >= config.min_tiles.0));
            tile_grids.sort_by_key(|grid| grid.cells());
        }
        let transform = PixelTransform::new(processor, default_resample(processor)?)?;
        Ok(Self { transform, config, tile_grids, patch_size, token_size, max_edge })
    }

    /// The whole number of tokens that is nearest to a side of an image. It may be zero.
    fn nearest_tokens(&self, side: usize) -> usize {
        (side as f64 / self.token_size as f64).round_ties_even() as usize
    }

    /// The grid of tokens nearest to the image's size that has from `min_image_tokens` to `max_image_tokens`.
    fn token_grid(&self, size: Size) -> Grid {
        let min_tokens = self.config.min_image_tokens.0;
        let max_tokens = self.config.max_image_tokens.0;
        let token_size = self.token_size as f64;
        let pixels_of = |tokens: usize| tokens as f64 * token_size * token_size;
        let area = size.area() as f64;
        let nearest = size.map(|side| self.nearest_tokens(side).max(1));
        let tokens = if nearest.area() > max_tokens {
            let divisor = (area / pixels_of(max_tokens)).sqrt();
            size.map(|side| (side as f64 / divisor / token_size).floor() as usize)
        } else if nearest.area() < min_tokens {
            let factor = (pixels_of(min_tokens) / area).sqrt();
            size.map(|side| (side as f64 * factor / token_size).ceil() as usize)
        } else {
            nearest
        };
        // The long side of a sliver would pass the limit by itself.
        Grid { rows: tokens.height, columns: tokens.width }.map(|side| side.clamp(1, max_tokens))
    }

    /// The grid of tiles whose shape is nearest to the image's, or `None` if the image is not large enough to split.
    fn tile_grid(&self, size: Size) -> Option<Grid> {
        let rounded = size.map(|side| (self.nearest_tokens(side) * self.token_size).max(self.patch_size));
        let max_pixels = self.config.max_image_tokens.0 * self.token_size * self.token_size;
        if rounded.area() as f64 <= max_pixels as f64 * self.config.max_pixels_tolerance {
            return None;
        }
        let mismatch = |grid: Grid| (size.aspect_ratio() - grid.size(1).aspect_ratio()).abs();
        self.tile_grids.iter().copied().reduce(|best, grid| {
            // Of two equally near shapes, the larger is taken if the image has over half its pixels.
            let fills_half = 2 * size.area() > grid.size(self.config.tile_size.0).area();
            let is_better =
                mismatch(grid) < mismatch(best) || (mismatch(grid) == mismatch(best) && fills_half);
            if is_better { grid } else { best }
        })
    }
}

impl ImageProcessor for Lfm2Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let size = Size::of(&image);
        let mut replacement = String::from("<|image_start|>");
        let mut items = Vec::new();
        let mut add_item = |label: &str, image: RgbImage| {
            let tokens = Size::of(&image).grid(self.token_size);
            replacement += label;
            replacement += &IMAGE_TOKEN.repeat(tokens.cells());
            items.push(MultimodalItem::new(image, tokens.rows, tokens.columns));
        };

        let whole_size = self.token_grid(size).size(self.token_size);
        let tile_size = self.config.tile_size.0;
        match self.tile_grid(size) {
            None => add_item("", self.transform.resize(image, whole_size)?),
            Some(grid) if grid.cells() == 1 => {
                add_item("", self.transform.resize(image, grid.size(tile_size))?)
            }
            Some(grid) => {
                let stretched = self.transform.resize(image.clone(), grid.size(tile_size))?;
                for (index, tile) in stretched.crops([tile_size; 2]).enumerate() {
                    let row = index / grid.columns + 1;
                    let column = index % grid.columns + 1;
                    add_item(&format!("<|img_row_{row}_col_{column}|>"), tile);
                }
                if self.config.use_thumbnail {
                    add_item("<|img_thumbnail|>", self.transform.resize(image, whole_size)?);
                }
            }
        }
        replacement += "<|image_end|>";
        Ok(ProcessedInput { replacement, items })
    }
}

struct Lfm2Tower {
    encoder: Siglip2,
    merge_size: usize,
    norm: Option<Norm>,
    projector: Mlp,
}

impl Lfm2Tower {
    fn load(
        root: &Weights,
        vit: VitConfig,
        transform: &PixelTransform,
        merge_size: usize,
        activation: Activation,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let projector = root.prefix_containing("linear_1.weight", "model.multi_modal_projector");
        let merged_size = vit.hidden_size() * merge_size * merge_size;
        let mut norm = None;
        if projector.has("layer_norm.weight") {
            norm = Some(Norm::layer(&projector.at("layer_norm"), merged_size, PROJECTOR_NORM_EPS)?);
        }
        let sizes = [merged_size, projector.rows_of("linear_1.weight")?, text_hidden_size];
        Ok(Self {
            encoder: Siglip2::load(root, vit, transform)?,
            merge_size,
            norm,
            projector: Mlp::load(&projector, ["linear_1", "linear_2"], sizes, activation)?,
        })
    }
}

impl Tower for Lfm2Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let positions = block_order([item.rows, item.columns], self.merge_size);
        let patches = self.encoder.forward(&item.image, &positions, backend, check_cancelled)?;
        let [_, hidden_size] = patches.dims();
        let mut merged =
            patches.reshape([item.num_tokens(), hidden_size * self.merge_size * self.merge_size]);
        if let Some(norm) = &self.norm {
            merged = norm.forward(merged, backend);
        }
        Ok(vec![self.projector.forward(merged, backend)?])
    }
}
