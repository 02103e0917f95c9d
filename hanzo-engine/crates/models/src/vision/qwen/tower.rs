//! Qwen's vision transformer, which takes an image of any shape, and the patch mergers that project its outputs.
//!
//! Patches go through the encoder token by token, each token's square of patches together. With window attention the
//! tokens are also grouped by window, and are put back in raster order afterwards.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, EncoderMask, FeedForward, GatedMlp, Heads, Mlp, Norm, PatchEmbedding,
    PatchPosition, Tower, axial_rope_table, block_order, head_dim, inverse_frequencies,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::settings::KeySet;
use crate::vision::image_processing::PixelTransform;
use crate::vision::keys::VISION_CONFIG;
use crate::vision::tiling::Grid;
use crate::vision::vit::check_layer_indexes;

const EPSILON: f32 = 1e-6;
const ROPE_THETA: f32 = 10_000.0;
/// The most pixels along a token's side, so that a damaged config cannot ask for a huge image.
const MAX_TOKEN_SIZE: usize = 256;

pub(super) const KEYS: KeySet = KeySet {
    read: "depth embed_dim hidden_size intermediate_size mlp_ratio num_heads hidden_act patch_size temporal_patch_size
        spatial_merge_size window_size fullatt_block_indexes num_position_embeddings deepstack_visual_indexes",
    // `tokens_per_second` is for video.
    harmless: "out_hidden_size spatial_patch_size image_size tokens_per_second",
    fixed: "in_channels=3 in_chans=3 apply_vit_abs_pos_embed=true rope_parameters.rope_theta=10000",
    ..VISION_CONFIG
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    Qwen2,
    /// Adds window attention, RMS norms and a gated MLP.
    Qwen2_5,
    /// Adds to Qwen 2 learnt position embeddings and DeepStack, in which some layers' outputs are added to the hidden
    /// states of the decoder's first layers.
    Qwen3,
    /// Qwen 3, with no DeepStack by default.
    Qwen3_5,
}

impl Generation {
    pub fn is_qwen3(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3_5)
    }

    fn config_defaults(self) -> Value {
        let common = json!({
            "depth": 32, "hidden_size": 1280, "mlp_ratio": 4, "num_heads": 16, "hidden_act": "quick_gelu",
            "patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2, "window_size": 112,
            "fullatt_block_indexes": [7, 15, 23, 31], "num_position_embeddings": 2304, "deepstack_visual_indexes": [],
        });
        let mut changes = match self {
            Self::Qwen2 => json!({"embed_dim": 1280}),
            Self::Qwen2_5 => json!({"hidden_act": "silu", "intermediate_size": 3420}),
            Self::Qwen3 | Self::Qwen3_5 => json!({
                "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh",
                "patch_size": 16,
            }),
        };
        if self == Self::Qwen3 {
            changes["deepstack_visual_indexes"] = json!([8, 16, 24]);
        }
        with_defaults(&changes, common)
    }
}

#[derive(Deserialize)]
struct VisionConfig {
    depth: Dimension,
    /// The hidden size in Qwen 2-VL, whose `hidden_size` is the decoder's.
    embed_dim: Option<Dimension>,
    hidden_size: Dimension,
    intermediate_size: Option<Dimension>,
    mlp_ratio: f32,
    num_heads: Dimension,
    hidden_act: String,
    patch_size: Dimension,
    temporal_patch_size: Dimension,
    spatial_merge_size: Dimension,
    window_size: Dimension,
    fullatt_block_indexes: Vec<usize>,
    num_position_embeddings: Dimension,
    deepstack_visual_indexes: Vec<usize>,
}

pub(super) struct TowerConfig {
    generation: Generation,
    vision: VisionConfig,
    activation: Activation,
}

impl TowerConfig {
    pub fn new(vision_config: &Value, generation: Generation) -> Result<Self> {
        let vision: VisionConfig = parse(&with_defaults(vision_config, generation.config_defaults()))?;
        check_layer_indexes("deepstack_visual_indexes", &vision.deepstack_visual_indexes, vision.depth.0)?;
        let config = Self { generation, activation: activation(&vision.hidden_act)?, vision };
        // The rotary embedding gives half of a head's pairs to rows and half to columns.
        let head_dim = head_dim(config.hidden_size(), config.vision.num_heads.0)?;
        if config.token_size() > MAX_TOKEN_SIZE || !head_dim.is_multiple_of(4) {
            return Err(Error::InvalidModel("its image encoder has an impossible patch or head size".into()));
        }
        Ok(config)
    }

    pub fn patch_size(&self) -> usize {
        self.vision.patch_size.0
    }

    pub fn temporal_patch_size(&self) -> usize {
        self.vision.temporal_patch_size.0
    }

    /// The side of the square of patches that becomes one token.
    pub fn merge_size(&self) -> usize {
        self.vision.spatial_merge_size.0
    }

    /// The side of the square of pixels that becomes one token.
    pub fn token_size(&self) -> usize {
        self.patch_size() * self.merge_size()
    }

    fn hidden_size(&self) -> usize {
        self.vision.embed_dim.unwrap_or(self.vision.hidden_size).0
    }

    /// The width of one token's patches, concatenated.
    fn merged_size(&self) -> usize {
        self.hidden_size() * self.merge_size().pow(2)
    }

    /// The side of an attention window in tokens, if the encoder has windows.
    fn window_side(&self) -> Option<usize> {
        (self.generation == Generation::Qwen2_5)
            .then(|| (self.vision.window_size.0 / self.token_size()).max(1))
    }

    fn load_norm(&self, weights: &Weights, size: usize) -> Result<Norm> {
        if self.generation == Generation::Qwen2_5 {
            Norm::rms(weights, size, EPSILON)
        } else {
            Norm::layer(weights, size, EPSILON)
        }
    }

    fn load_layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let hidden_size = self.hidden_size();
        let attention = weights.at("attn");
        // `mmproj` files may store the three projections apart.
        let qkv = if attention.has("q.weight") {
            attention.linears(hidden_size, ["q", "k", "v"].map(|name| (name, hidden_size)))?
        } else {
            attention.linear_slices(hidden_size, RowSlice::split("qkv", 1, [hidden_size; 3]))?
        };
        Ok(EncoderLayer {
            attention_norm: self.load_norm(&weights.at("norm1"), hidden_size)?,
            qkv,
            attention_scale: None,
            output: attention.linear("proj", hidden_size, hidden_size)?,
            feed_forward_norm: self.load_norm(&weights.at("norm2"), hidden_size)?,
            feed_forward: self.load_mlp(&weights.at("mlp"))?,
        })
    }

    fn load_mlp(&self, weights: &Weights) -> Result<Box<dyn FeedForward>> {
        let hidden_size = self.hidden_size();
        let intermediate_size = match self.vision.intermediate_size {
            Some(size) => size.0,
            None => (hidden_size as f32 * self.vision.mlp_ratio) as usize,
        };
        if self.generation == Generation::Qwen2_5 {
            return Ok(Box::new(GatedMlp::load(weights, hidden_size, intermediate_size, self.activation)?));
        }
        let names = if self.generation.is_qwen3() { ["linear_fc1", "linear_fc2"] } else { ["fc1", "fc2"] };
        Ok(Box::new(Mlp::load(
            weights,
            names,
            [hidden_size, intermediate_size, hidden_size],
            self.activation,
        )?))
    }
}

pub(super) struct QwenTower {
    config: TowerConfig,
    patch_embedding: PatchEmbedding,
    position_embedding: Option<PositionEmbedding>,
    encoder: Encoder,
    /// One for each of `deepstack_visual_indexes`, and then the last layer's.
    mergers: Vec<PatchMerger>,
}

impl QwenTower {
    pub fn load(
        root: &Weights,
        config: TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let model = root.prefix_containing("patch_embed.proj.weight", "visual");
        let hidden_size = config.hidden_size();
        let patch_embedding = PatchEmbedding::load(
            &model.at("patch_embed.proj"),
            hidden_size,
            config.patch_size(),
            config.temporal_patch_size(),
            transform.normalization,
        )?;
        let position_embedding =
            config.generation.is_qwen3().then(|| PositionEmbedding::load(&model, &config)).transpose()?;
        let layers = (0..config.vision.depth.0).map(|index| config.load_layer(&model.at("blocks").at(index)));
        let encoder =
            Encoder::new(&model, Heads::multi_head(hidden_size, config.vision.num_heads.0)?, layers)?;

        let mut mergers = Vec::new();
        for (index, layer) in config.vision.deepstack_visual_indexes.iter().enumerate() {
            // An `mmproj` file numbers these mergers by their layer.
            let mut weights = model.at("taps").at(layer);
            if !weights.has("norm.weight") {
                weights = model.at("deepstack_merger_list").at(index);
            }
            mergers.push(PatchMerger::load(&weights, &config, config.merged_size(), text_hidden_size)?);
        }
        mergers.push(PatchMerger::load(&model.at("merger"), &config, hidden_size, text_hidden_size)?);
        Ok(Self { config, patch_embedding, position_embedding, encoder, mergers })
    }

    /// The raster indexes of the tokens in each attention window. Without windows, all the tokens are in one.
    fn tokens_by_window(&self, tokens: Grid) -> Vec<Vec<usize>> {
        let side = self.config.window_side().unwrap_or(tokens.cells());
        let grid = tokens.map(|count| count.div_ceil(side));
        let mut windows = vec![Vec::new(); grid.cells()];
        for token in 0..tokens.cells() {
            let row = token / tokens.columns;
            let column = token % tokens.columns;
            windows[row / side * grid.columns + column / side].push(token);
        }
        windows
    }
}

impl Tower for QwenTower {
    /// Returns the image's tokens, and then the DeepStack features.
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let merge_size = self.config.merge_size();
        let patches_per_token = merge_size * merge_size;
        let tokens = Grid { rows: item.rows, columns: item.columns };
        let windows = self.tokens_by_window(tokens);
        let token_order = windows.concat();
        let raster_positions = block_order(tokens.into(), merge_size);
        let mut positions = Vec::new();
        for token in &token_order {
            positions.extend_from_slice(&raster_positions[token * patches_per_token..][..patches_per_token]);
        }

        let image = self.patch_embedding.normalize(&item.image);
        let mut x = self.patch_embedding.embed(&image, &positions, backend);
        if let Some(embedding) = &self.position_embedding {
            let interpolated = embedding.interpolate(tokens.map(|count| count * merge_size), &positions);
            x = x + backend.upload(interpolated, embedding.hidden_size);
        }
        let frequencies = inverse_frequencies(ROPE_THETA, self.encoder.heads.head_dim / 4);
        let rope_table = axial_rope_table(positions, [&frequencies; 2], backend);
        let window_lengths = Vec::from_iter(windows.iter().map(|window| window.len() * patches_per_token));
        let mask = match self.config.window_side() {
            Some(_) => EncoderMask::Windows(&window_lengths, &self.config.vision.fullatt_block_indexes),
            None => EncoderMask::Full,
        };
        let deepstack_layers = &self.config.vision.deepstack_visual_indexes;
        let hidden_states = self.encoder.forward_with_hidden_states(
            x,
            (mask, Some(&rope_table)),
            deepstack_layers,
            backend,
            check_cancelled,
        )?;

        let mut outputs = Vec::new();
        for (x, merger) in hidden_states.into_iter().zip(&self.mergers) {
            let x = restore_raster_order(x, &token_order, patches_per_token, backend);
            outputs.push(merger.forward(x, tokens.cells(), backend)?);
        }
        // The last layer's output goes first.
        outputs.rotate_right(1);
        Ok(outputs)
    }
}

/// Undoes `token_order`, where each token has `patches_per_token` rows of `x`.
fn restore_raster_order(
    x: Tensor<2>,
    token_order: &[usize],
    patches_per_token: usize,
    backend: &dyn Backend,
) -> Tensor<2> {
    if token_order.is_sorted() {
        return x;
    }
    let mut inverse_order = Vec::from_iter(0..token_order.len());
    inverse_order.sort_unstable_by_key(|&index| token_order[index]);
    let rows_of = |index: usize| index * patches_per_token..(index + 1) * patches_per_token;
    backend.gather(&x, inverse_order.into_iter().flat_map(rows_of))
}

/// Learnt embeddings for a square of patches, which are stretched over an image of any shape.
struct PositionEmbedding {
    table: Vec<f32>,
    side: usize,
    hidden_size: usize,
}

impl PositionEmbedding {
    fn load(model: &Weights, config: &TowerConfig) -> Result<Self> {
        let side = config.vision.num_position_embeddings.0.isqrt();
        let hidden_size = config.hidden_size();
        Ok(Self { table: model.values("pos_embed.weight", &[side * side, hidden_size])?, side, hidden_size })
    }

    /// Interpolates bilinearly at each of `positions`, with the table's corners on those of the grid of `patches`.
    fn interpolate(&self, patches: Grid, positions: &[PatchPosition]) -> Vec<f32> {
        let mut embeddings = vec![0.0; positions.len() * self.hidden_size];
        for (embedding, &[row, column]) in embeddings.chunks_exact_mut(self.hidden_size).zip(positions) {
            for (table_row, row_weight) in self.neighbours(row, patches.rows) {
                for (table_column, column_weight) in self.neighbours(column, patches.columns) {
                    let entry = &self.table[(table_row * self.side + table_column) * self.hidden_size..];
                    for (sum, value) in embedding.iter_mut().zip(entry) {
                        *sum += value * (row_weight * column_weight);
                    }
                }
            }
        }
        embeddings
    }

    /// The one or two table indexes around a patch along one axis, each with its weight.
    fn neighbours(&self, patch: usize, num_patches: usize) -> impl Iterator<Item = (usize, f32)> {
        let scaled = patch * (self.side - 1);
        let intervals = (num_patches - 1).max(1);
        let lower = scaled / intervals;
        let fraction = (scaled % intervals) as f32 / intervals as f32;
        [(lower, 1.0 - fraction), (lower + 1, fraction)].into_iter().filter(|(_, weight)| *weight > 0.0)
    }
}

/// Concatenates each token's patches, and projects them to the decoder's hidden size.
struct PatchMerger {
    norm: Norm,
    /// The width of one patch if the norm comes before the concatenation, or of a token's patches if it comes after.
    norm_size: usize,
    mlp: Mlp,
}

impl PatchMerger {
    fn load(
        weights: &Weights,
        config: &TowerConfig,
        norm_size: usize,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let (norm_name, mlp_names) = if config.generation.is_qwen3() {
            ("norm", ["linear_fc1", "linear_fc2"])
        } else {
            ("ln_q", ["mlp.0", "mlp.2"])
        };
        let sizes = [config.merged_size(), config.merged_size(), text_hidden_size];
        Ok(Self {
            mlp: Mlp::load(weights, mlp_names, sizes, Activation::Gelu)?,
            norm: config.load_norm(&weights.at(norm_name), norm_size)?,
            norm_size,
        })
    }

    fn forward(&self, patches: Tensor<2>, num_tokens: usize, backend: &dyn Backend) -> Result<Tensor<2>> {
        let num_values: usize = patches.dims().iter().product();
        let x = self.norm.forward(patches.reshape([num_values / self.norm_size, self.norm_size]), backend);
        self.mlp.forward(x.reshape([num_tokens, num_values / num_tokens]), backend)
    }
}
