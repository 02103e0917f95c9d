//! GLM-4.1V to GLM-4.6V: an image keeps its aspect ratio and about its size, and is one item with as many tokens as that
//! takes. The encoder has RMS norms, a gated MLP, a 2D rope and learnt position embeddings. A convolution merges each
//! square of patches into a token.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, EncoderMask, FeedForward, GatedMlp, Heads, Norm, PatchEmbedding,
    PatchPosition, Tower, axial_rope_table, bicubic_taps, block_order, inverse_frequencies,
};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;

use super::image_processing::{BICUBIC, PixelTransform, check_aspect_ratio};
use super::keys::VISION_CONFIG;
use super::mmproj::MmprojMapping;
use super::native_resolution::{MAX_PIXELS, Patching, PositionTable, heads_for_axial_rope};
use super::tiling::{Grid, Size};
use super::vit::rope_theta;
use super::{Configured, VisionArchitecture};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::NameTable;
use crate::settings::KeySet;

pub(crate) const GLM4V: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    keys: &[&KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Glm4v", "Glm46V"], keys: &PROCESSOR_KEYS },
    mmproj: Some(MmprojMapping {
        // GGUF stores the decoders as those of the models that read only text.
        other_decoders: &["glm4", "glm4_moe"],
        ..MmprojMapping::new("glm4v", &[GGUF_TENSORS])
    }),
    ..VisionArchitecture::new("glm4v", "glm4v_text", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

pub(crate) const GLM4V_MOE: VisionArchitecture =
    VisionArchitecture { name: "glm4v_moe", decoder: "glm4v_moe_text", ..GLM4V };

const IMAGE_TOKEN: &str = "<|image|>";
const MERGER_EPSILON: f32 = 1e-5;
/// The published limits on the pixels of both frames together. An `mmproj` file does not state them.
const DEFAULT_MIN_PIXELS: usize = 112 * 112;
const DEFAULT_MAX_PIXELS: usize = 28 * 28 * 12_288;

const KEYS: KeySet = KeySet {
    read:
        "depth hidden_size num_heads hidden_act image_size patch_size temporal_patch_size spatial_merge_size
        rms_norm_eps rope_theta",
    harmless: "intermediate_size out_hidden_size attention_bias",
    fixed: r#"in_channels=3 rope_parameters.rope_type="axial"|"default""#,
    ..VISION_CONFIG
};

const PROCESSOR_KEYS: KeySet =
    KeySet { read: "size patch_size temporal_patch_size merge_size", ..KeySet::NONE };

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "visual.patch_embed.proj"),
    ("v.norm_embd", "visual.post_conv_layernorm"),
    ("v.position_embd", "visual.embeddings.position_embedding"),
    ("v.blk.#.ln1", "visual.blocks.#.norm1"),
    ("v.blk.#.attn_qkv", "visual.blocks.#.attn.qkv"),
    ("v.blk.#.attn_out", "visual.blocks.#.attn.proj"),
    ("v.blk.#.ln2", "visual.blocks.#.norm2"),
    ("v.blk.#.ffn_gate", "visual.blocks.#.mlp.gate_proj"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.up_proj"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.down_proj"),
    ("v.post_ln", "visual.post_layernorm"),
    ("mm.patch_merger", "visual.downsample"),
    ("mm.model.fc", "visual.merger.proj"),
    ("mm.post_norm", "visual.merger.post_projection_norm"),
    ("mm.gate", "visual.merger.gate_proj"),
    ("mm.up", "visual.merger.up_proj"),
    ("mm.down", "visual.merger.down_proj"),
];

#[derive(Deserialize)]
struct VisionConfig {
    depth: Dimension,
    hidden_size: Dimension,
    num_heads: Dimension,
    hidden_act: String,
    /// The side of the image that the position embeddings were learnt for.
    image_size: Dimension,
    patch_size: Dimension,
    temporal_patch_size: Dimension,
    spatial_merge_size: Dimension,
    rms_norm_eps: Option<f32>,
    /// The name that an `mmproj` file's epsilon has.
    layer_norm_eps: Option<f32>,
}

struct TowerConfig {
    num_layers: usize,
    heads: Heads,
    patching: Patching,
    position_table_side: usize,
    activation: Activation,
    epsilon: f32,
    rope_theta: f32,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let defaults = json!({
        "depth": 24, "hidden_size": 1536, "num_heads": 12, "hidden_act": "silu", "image_size": 336, "patch_size": 14,
        "temporal_patch_size": 2, "spatial_merge_size": 2,
    });
    let vision: VisionConfig = parse(&with_defaults(&config["vision_config"], defaults))?;
    let patching =
        Patching::new(vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size, processor)?;
    let tower = TowerConfig {
        num_layers: vision.depth.0,
        heads: heads_for_axial_rope(vision.hidden_size.0, vision.num_heads.0)?,
        patching,
        position_table_side: (vision.image_size.0 / patching.patch_size).max(1),
        activation: activation(&vision.hidden_act)?,
        epsilon: vision.rms_norm_eps.or(vision.layer_norm_eps).unwrap_or(1e-5),
        rope_theta: rope_theta(&config["vision_config"]),
    };

    // The processor's `size` counts the pixels of every frame, and an `mmproj` file's limits those of one.
    let pixel_limit = |size_key: &str, mmproj_key: &str, default: usize| {
        let of_all_frames = processor["size"][size_key].as_f64().unwrap_or(default as f64);
        let of_one_frame = processor[mmproj_key].as_f64().unwrap_or(of_all_frames / patching.frames as f64);
        of_one_frame.clamp(1.0, MAX_PIXELS as f64)
    };
    let transform = PixelTransform::with_clip_defaults(processor, BICUBIC)?;
    let processor = GlmProcessor {
        transform,
        token_size: patching.token_size(),
        min_pixels: pixel_limit("shortest_edge", "min_pixels", DEFAULT_MIN_PIXELS),
        max_pixels: pixel_limit("longest_edge", "max_pixels", DEFAULT_MAX_PIXELS),
        max_edge: *max_edge,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        GlmTower::load(root, &tower, &transform, text_hidden_size)
    }))
}

struct GlmProcessor {
    transform: PixelTransform,
    token_size: usize,
    min_pixels: f64,
    max_pixels: f64,
    max_edge: Option<usize>,
}

impl ImageProcessor for GlmProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        check_aspect_ratio(&image)?;
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let grid = self.smart_resize(Size::of(&image));
        let resized = self.transform.resize(image, grid.size(self.token_size))?;
        let item = MultimodalItem::new(resized, grid.rows, grid.columns);
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![item]))
    }
}

impl GlmProcessor {
    /// The grid of tokens nearest to the image's size whose area is between `min_pixels` and `max_pixels`. An image that
    /// is narrower than a token is first enlarged to one.
    fn smart_resize(&self, size: Size) -> Grid {
        let token_size = self.token_size as f64;
        let enlargement = (token_size / size.shorter_side() as f64).max(1.0);
        let width = (size.width as f64 * enlargement).floor();
        let height = (size.height as f64 * enlargement).floor();
        let area = width * height;

        let nearest = |side: f64| (side / token_size).round_ties_even();
        let nearest_area = nearest(width) * nearest(height) * token_size * token_size;
        let tokens_along = |side: f64| {
            let tokens = if nearest_area > self.max_pixels {
                (side / (area / self.max_pixels).sqrt() / token_size).floor()
            } else if nearest_area < self.min_pixels {
                (side * (self.min_pixels / area).sqrt() / token_size).ceil()
            } else {
                nearest(side)
            };
            (tokens as usize).max(1)
        };
        Grid { rows: tokens_along(height), columns: tokens_along(width) }
    }
}

impl TowerConfig {
    fn hidden_size(&self) -> usize {
        self.heads.query_size()
    }

    fn load_norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.hidden_size(), self.epsilon)
    }

    /// The width inside the MLP is taken from its tensors, since an `mmproj` file states only one of the two.
    fn load_mlp(&self, weights: &Weights, size: usize) -> Result<GatedMlp> {
        GatedMlp::load(weights, size, weights.rows_of("up_proj.weight")?, self.activation)
    }

    fn load_layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let hidden_size = self.hidden_size();
        let attention = weights.at("attn");
        Ok(EncoderLayer {
            attention_norm: self.load_norm(&weights.at("norm1"))?,
            qkv: attention.linear_slices(hidden_size, RowSlice::split("qkv", 1, [hidden_size; 3]))?,
            output: attention.linear("proj", hidden_size, hidden_size)?,
            attention_scale: None,
            feed_forward_norm: self.load_norm(&weights.at("norm2"))?,
            feed_forward: Box::new(self.load_mlp(&weights.at("mlp"), hidden_size)?),
        })
    }
}

struct GlmTower {
    patching: Patching,
    patch_embedding: PatchEmbedding,
    patch_norm: Norm,
    position_table: PositionTable,
    rope_frequencies: Vec<f32>,
    encoder: Encoder,
    final_norm: Norm,
    /// The convolution that makes a token of each square of patches.
    downsample: Linear,
    merger_proj: Linear,
    merger_norm: Norm,
    merger_mlp: GatedMlp,
}

impl GlmTower {
    fn load(
        root: &Weights,
        config: &TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let model = root.prefix_containing("patch_embed.proj.weight", "visual");
        let hidden_size = config.hidden_size();
        let Patching { patch_size, merge_size, frames } = config.patching;
        let layers = (0..config.num_layers).map(|index| config.load_layer(&model.at("blocks").at(index)));
        let downsample = model.at("downsample");
        let downsample_kernel =
            downsample.values("weight", &[text_hidden_size, hidden_size, merge_size, merge_size])?;
        let merger = model.at("merger");
        Ok(Self {
            patching: config.patching,
            patch_embedding: PatchEmbedding::load(
                &model.at("patch_embed.proj"),
                hidden_size,
                patch_size,
                frames,
                transform.normalization,
            )?,
            patch_norm: config.load_norm(&model.at("post_conv_layernorm"))?,
            position_table: PositionTable::load(
                &model.at("embeddings.position_embedding"),
                config.position_table_side,
                hidden_size,
            )?,
            rope_frequencies: inverse_frequencies(config.rope_theta, config.heads.head_dim / 4),
            encoder: Encoder::new(&model, config.heads, layers)?,
            final_norm: config.load_norm(&model.at("post_layernorm"))?,
            downsample: downsample
                .linear_from_values(&downsample_kernel, hidden_size * merge_size * merge_size)?,
            merger_proj: merger.linear("proj", text_hidden_size, text_hidden_size)?,
            merger_norm: Norm::layer(&merger.at("post_projection_norm"), text_hidden_size, MERGER_EPSILON)?,
            merger_mlp: config.load_mlp(&merger, text_hidden_size)?,
        })
    }
}

impl Tower for GlmTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let tokens = Grid { rows: item.rows, columns: item.columns };
        let patches = tokens.map(|count| count * self.patching.merge_size);
        let positions = block_order(tokens.into(), self.patching.merge_size);

        let image = self.patch_embedding.normalize(&item.image);
        let x = self.patch_embedding.embed(&image, &positions, backend);
        let side = self.position_table.side;
        let taps_of = |&[row, column]: &PatchPosition| {
            [bicubic_taps(row, side, patches.rows), bicubic_taps(column, side, patches.columns)]
        };
        let position_embeddings = self.position_table.interpolate(positions.iter().map(taps_of), backend);
        let x = self.patch_norm.forward(x, backend) + position_embeddings;

        let rope_table = axial_rope_table(positions, [&self.rope_frequencies; 2], backend);
        let x = self.encoder.forward(x, EncoderMask::Full, Some(&rope_table), backend, check_cancelled)?;
        let x = self.final_norm.forward(x, backend);

        let x = self.downsample.forward(self.patching.merge_by_channel(x));
        let x = self.merger_norm.forward(self.merger_proj.forward(x), backend);
        let x = backend.activate(Activation::Gelu, x, None);
        Ok(vec![self.merger_mlp.forward(x, backend)?])
    }
}
