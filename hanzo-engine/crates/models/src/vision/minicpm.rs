//! MiniCPM-o 2.6: a thumbnail of an image is followed by its slices. A resampler reduces each one's SigLIP patches to a
//! few tokens. The model's audio and speech parts are not run.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::{Linear, RowSlice, Weights};
use hanzo_engine_layers::{CancelCheck, Norm, Tower, block_order, head_dim, inverse_frequencies, transposed};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::{Value, json};

use super::image_processing::{BICUBIC, MAX_SIDE, PixelTransform, check_aspect_ratio};
use super::siglip::Siglip;
use super::tiling::{Grid, Size, max_crops};
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["MiniCPM"], keys: &PROCESSOR_KEYS },
    adapt_tensors,
    ..VisionArchitecture::new("minicpmo", "qwen2", PLACEHOLDERS, configure)
};

const IMAGE_TOKEN: &str = "<unk>";
const IMAGE_ID_START: &str = "<image_id>";
const PLACEHOLDERS: PlaceholderFormat = PlaceholderFormat {
    marker: "(<image>./</image>)",
    placeholder: IMAGE_TOKEN,
    inline_suffix: Some("\n"),
    postprocess: number_images,
};

const RESAMPLER_HEAD_DIM: usize = 128;
const RESAMPLER_EPSILON: f32 = 1e-6;

const KEYS: KeySet = KeySet {
    read: "drop_vision_last_layer query_num",
    // These are for audio and speech, or for batching, or are repeated in the processor's config, which decides.
    harmless:
        "audio_config audio_chunk_length audio_pool_step chunk_input stream_input listen_speak_type tts_config
        batch_vision_input vision_batch_size image_size patch_size slice_config use_image_id",
    fixed: "slice_mode=true",
    ..KeySet::NONE
};

const PROCESSOR_KEYS: KeySet = KeySet {
    read: "norm_mean norm_std scale_resolution max_slice_nums use_image_id patch_size image_feature_size",
    fixed: r#"slice_mode=true im_start="<image>" im_end="</image>" slice_start="<slice>" slice_end="</slice>" unk="<unk>"
        im_id_start="<image_id>" im_id_end="</image_id>""#,
    ..KeySet::NONE
};

fn adapt_tensors(mut tensors: Tensors) -> Tensors {
    const NAMES: &NameTable =
        &[("llm.", ""), ("in_proj_", "in_proj."), ("resampler.proj", "resampler.projection")];
    tensors.retain(|name, _| ["llm.", "vpm.", "resampler."].iter().any(|part| name.starts_with(part)));
    replace_in_names(tensors, NAMES)
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let mut vit = VitConfig::new(config, json!({}))?;
    if config["drop_vision_last_layer"] == true {
        vit.encoder.layers -= 1;
    }
    let bounded =
        |stated: &Value, default: u64| stated.as_u64().unwrap_or(default).clamp(1, MAX_SIDE as u64) as usize;
    let num_queries = bounded(&config["query_num"], 64);
    require_values(
        IMAGE_PROCESSOR,
        processor,
        json!({"patch_size": vit.patch_size, "image_feature_size": num_queries}),
    )?;

    let statistics = json!({"image_mean": processor["norm_mean"], "image_std": processor["norm_std"]});
    let transform = PixelTransform::new(&statistics, BICUBIC)?;
    let processor = MiniCpmProcessor {
        transform,
        max_edge: *max_edge,
        scale_resolution: bounded(&processor["scale_resolution"], 448),
        patch_size: vit.patch_size,
        max_slices: max_crops(&processor["max_slice_nums"], 9)?,
        use_image_id: processor["use_image_id"] != false,
        num_queries,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Ok(MiniCpmTower {
            encoder: Siglip::load(root, vit, &transform)?,
            resampler: Resampler::load(
                &root.at("resampler"),
                num_queries,
                vit.hidden_size(),
                text_hidden_size,
            )?,
        })
    }))
}

struct MiniCpmProcessor {
    transform: PixelTransform,
    max_edge: Option<usize>,
    /// The thumbnail and each slice have about the area of a square with this side.
    scale_resolution: usize,
    patch_size: usize,
    max_slices: usize,
    use_image_id: bool,
    num_queries: usize,
}

impl ImageProcessor for MiniCpmProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        check_aspect_ratio(&image)?;
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let size = Size::of(&image);
        let placeholders = IMAGE_TOKEN.repeat(self.num_queries);

        let mut replacement = String::new();
        if self.use_image_id {
            // `number_images` fills this in.
            replacement += &format!("{IMAGE_ID_START}</image_id>");
        }
        replacement += &format!("<image>{placeholders}</image>");
        let mut images = vec![self.transform.resize(image.clone(), self.best_size(size))?];

        if let Some(grid) = self.slice_grid(size) {
            let slice = self.best_size(Size {
                width: rounded_quotient(size.width as f64, grid.columns),
                height: rounded_quotient(size.height as f64, grid.rows),
            });
            let whole = Size { width: grid.columns * slice.width, height: grid.rows * slice.height };
            images.extend(self.transform.resize(image, whole)?.crops(slice.into()));
            let row = format!("<slice>{placeholders}</slice>").repeat(grid.columns);
            replacement += &vec![row; grid.rows].join("\n");
        }
        let items = images.into_iter().map(|image| MultimodalItem::new(image, 1, self.num_queries)).collect();
        Ok(ProcessedInput { replacement, items })
    }
}

impl MiniCpmProcessor {
    /// The size in whole patches that has this aspect ratio, and about the area that the model was trained on.
    fn best_size(&self, size: Size) -> Size {
        let ratio = size.aspect_ratio();
        let height = (self.scale_resolution as f64 / ratio.sqrt()).floor();
        let width = (height * ratio).floor();
        let whole_patches = |side: f64| rounded_quotient(side, self.patch_size) * self.patch_size;
        Size { width: whole_patches(width), height: whole_patches(height) }
    }

    /// About as many slices as the image's area calls for, in the grid nearest to its aspect ratio. `None` for an image
    /// that is small enough for the thumbnail alone.
    fn slice_grid(&self, size: Size) -> Option<Grid> {
        let ideal_slices = size.area().div_ceil(self.scale_resolution.pow(2)).min(self.max_slices);
        if ideal_slices <= 1 {
            return None;
        }
        let rank = |grid: &Grid| {
            let distance = size.aspect_ratio().ln() - grid.size(1).aspect_ratio().ln();
            (distance.abs().to_bits(), grid.cells())
        };
        // Transposed, so that a tie goes to the grid with the fewest columns.
        Grid::all(self.max_slices)
            .map(Grid::transposed)
            .filter(|grid| grid.cells() > 1 && grid.cells().abs_diff(ideal_slices) <= 1)
            .min_by_key(rank)
    }
}

/// `dividend / divisor`, rounded as Python's `round` does, and at least 1.
fn rounded_quotient(dividend: f64, divisor: usize) -> usize {
    ((dividend / divisor as f64).round_ties_even() as usize).max(1)
}

/// Writes each image's index after its `<image_id>`.
fn number_images(prompt: String) -> String {
    let mut pieces = prompt.split(IMAGE_ID_START);
    let mut numbered = pieces.next().unwrap_or_default().to_owned();
    for (index, piece) in pieces.enumerate() {
        numbered += &format!("{IMAGE_ID_START}{index}{piece}");
    }
    numbered
}

struct MiniCpmTower {
    encoder: Siglip,
    resampler: Resampler,
}

impl Tower for MiniCpmTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let patches = self.encoder.forward_any_shape(&item.image, backend, check_cancelled)?;
        let grid = Size::of(&item.image).grid(self.encoder.config.patch_size);
        Ok(vec![self.resampler.forward(patches, grid, backend)?])
    }
}

/// One layer of cross-attention from learnt queries to an image's patches.
struct Resampler {
    /// Widens the patches to the decoder's hidden size, unless they have it already.
    kv_proj: Option<Linear>,
    query_norm: Norm,
    kv_norm: Norm,
    post_norm: Norm,
    queries: Tensor<2>,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
    projection: Linear,
    head_dim: usize,
    cache_type: CacheType,
}

impl Resampler {
    fn load(weights: &Weights, num_queries: usize, vision_size: usize, hidden_size: usize) -> Result<Self> {
        let norm = |name| Norm::layer(&weights.at(name), hidden_size, RESAMPLER_EPSILON);
        let [q_proj, k_proj, v_proj] = RowSlice::split("attn.in_proj", 1, [hidden_size; 3])
            .map(|slice| weights.linear_slices(hidden_size, [slice]));
        let kv_proj =
            (vision_size != hidden_size).then(|| weights.linear("kv_proj", vision_size, hidden_size));
        // This matrix is stored input-major.
        let projection = transposed(&weights.values("projection", &[hidden_size; 2])?, hidden_size);
        Ok(Self {
            kv_proj: kv_proj.transpose()?,
            query_norm: norm("ln_q")?,
            kv_norm: norm("ln_kv")?,
            post_norm: norm("ln_post")?,
            queries: weights.dense_matrix("query", num_queries, hidden_size)?,
            q_proj: q_proj?,
            k_proj: k_proj?,
            v_proj: v_proj?,
            out_proj: weights.linear("attn.out_proj", hidden_size, hidden_size)?,
            projection: weights.linear_with_bias(&projection, hidden_size, None)?,
            head_dim: head_dim(hidden_size, (hidden_size / RESAMPLER_HEAD_DIM).max(1))?,
            cache_type: weights.scratch_cache_type(),
        })
    }

    fn forward(&self, mut patches: Tensor<2>, grid: Grid, backend: &dyn Backend) -> Result<Tensor<2>> {
        if let Some(kv_proj) = &self.kv_proj {
            patches = kv_proj.forward(patches);
        }
        let patches = self.kv_norm.forward(patches, backend);
        let [_, hidden_size] = patches.dims();
        let positions = backend.upload(sinusoidal_positions_2d(grid, hidden_size), hidden_size);
        let keys = self.k_proj.forward(patches.clone() + positions);
        let values = self.v_proj.forward(patches);
        let queries = self.q_proj.forward(self.query_norm.forward(self.queries.clone(), backend));

        let kv = CrossAttentionKv::new(backend, self.cache_type, self.head_dim, [keys, values])?;
        let attended = kv.attend(queries, AttentionParams::for_head_dim(self.head_dim));
        Ok(self.projection.forward(self.post_norm.forward(self.out_proj.forward(attended), backend)))
    }
}

/// For each patch in raster order: the sines and cosines of its column, and then those of its row.
fn sinusoidal_positions_2d(grid: Grid, hidden_size: usize) -> Vec<f32> {
    let frequencies = inverse_frequencies(1e4, hidden_size / 4);
    let mut table = Vec::new();
    for [row, column] in block_order(grid.into(), 1) {
        for position in [column, row] {
            for wave in [f32::sin, f32::cos] {
                table.extend(frequencies.iter().map(|frequency| wave(position as f32 * frequency)));
            }
        }
    }
    table
}
