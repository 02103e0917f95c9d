//! Muse Glimmer's vision transformer, and its projector.
//!
//! Most layers attend within square windows as large as the position table, so the patches go through the encoder window
//! by window. They are then put in the order of their tokens, merged, and projected by an MLP of three layers.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, EncoderMask, FeedForward, Heads, Mlp, Norm, PatchEmbedding,
    PatchPosition, Tower, axial_rope_table, block_order, inverse_frequencies,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::decoder::LayerTypes;
use crate::settings::KeySet;
use crate::vision::image_processing::PixelTransform;
use crate::vision::keys::VISION_CONFIG;
use crate::vision::native_resolution::{Patching, PositionTable, Taps, heads_for_axial_rope};
use crate::vision::tiling::Grid;
use crate::vision::vit::rope_theta;

/// The epsilon of the norms inside the layers, whatever the config's is.
const LAYER_EPSILON: f32 = 1e-5;
/// By default one layer in this many has full attention, and so has the last.
const FULL_ATTENTION_PERIOD: usize = 4;

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act layer_norm_eps patch_size
        patch_temporal merge_size pos_emb_height pos_emb_width rope_theta",
    harmless: "max_position_embeddings",
    fixed: r#"rope_parameters.rope_type="axial"|"default""#,
    layer_types: "window_attention",
    ..VISION_CONFIG
};

pub(super) const PROJECTOR_KEYS: KeySet = KeySet {
    read: "projector_hidden_act",
    harmless: "out_hidden_size projector_hidden_size",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct VisionConfig {
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    hidden_act: String,
    layer_norm_eps: f32,
    #[serde(default)]
    layer_types: LayerTypes,
    patch_size: Dimension,
    patch_temporal: Dimension,
    merge_size: Dimension,
    pos_emb_height: Dimension,
    pos_emb_width: Dimension,
}

/// The class's defaults, except for the sizes that an `mmproj` file gives under other names.
fn defaults(vision_config: &Value) -> Value {
    let table_side = vision_config["num_position_embeddings"].as_u64().map_or(32, u64::isqrt);
    json!({
        "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 50, "num_attention_heads": 16,
        "hidden_act": "gelu", "layer_norm_eps": 1e-5, "patch_size": 14, "patch_temporal": 2,
        "merge_size": vision_config["spatial_merge_size"].as_u64().unwrap_or(2),
        "pos_emb_height": table_side, "pos_emb_width": table_side,
    })
}

pub(super) struct TowerConfig {
    pub patching: Patching,
    vision: VisionConfig,
    heads: Heads,
    activation: Activation,
    projector_activation: Activation,
    rope_theta: f32,
}

impl TowerConfig {
    pub fn new(config: &Value, processor: &Value) -> Result<Self> {
        let vision_config = &config["vision_config"];
        let vision: VisionConfig = parse(&with_defaults(vision_config, defaults(vision_config)))?;
        if vision.pos_emb_height.0 != vision.pos_emb_width.0 {
            return Err(Error::Unsupported("its `pos_emb_height` and `pos_emb_width` must be equal".into()));
        }
        Ok(Self {
            patching: Patching::new(vision.patch_size, vision.merge_size, vision.patch_temporal, processor)?,
            heads: heads_for_axial_rope(vision.hidden_size.0, vision.num_attention_heads.0)?,
            activation: activation(&vision.hidden_act)?,
            projector_activation: activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?,
            rope_theta: rope_theta(vision_config),
            vision,
        })
    }

    fn has_full_attention(&self, layer: usize) -> bool {
        let number = layer + 1;
        let by_default =
            number.is_multiple_of(FULL_ATTENTION_PERIOD) || number == self.vision.num_hidden_layers.0;
        self.vision.layer_types.is(layer, "full_attention").unwrap_or(by_default)
    }

    fn load_patch_embedding(&self, weights: &Weights, transform: &PixelTransform) -> Result<PatchEmbedding> {
        // llama.cpp's converter has summed the frames, and made a convolution's kernel of the result.
        let is_summed = weights.shape_of("weight")?.len() == 4;
        let frames = if is_summed { 1 } else { self.patching.frames };
        let hidden_size = self.vision.hidden_size.0;
        PatchEmbedding::load(weights, hidden_size, self.patching.patch_size, frames, transform.normalization)
    }

    fn load_layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let hidden_size = self.vision.hidden_size.0;
        let attention = weights.at("attn");
        let mlp_sizes = [hidden_size, self.vision.intermediate_size.0, hidden_size];
        Ok(EncoderLayer {
            attention_norm: Norm::layer(&weights.at("norm1"), hidden_size, LAYER_EPSILON)?,
            qkv: attention
                .linears(hidden_size, ["q_proj", "k_proj", "v_proj"].map(|name| (name, hidden_size)))?,
            output: attention.linear("proj", hidden_size, hidden_size)?,
            attention_scale: None,
            feed_forward_norm: Norm::layer(&weights.at("norm2"), hidden_size, LAYER_EPSILON)?,
            feed_forward: Box::new(Mlp::load(weights, ["mlp.fc1", "mlp.fc2"], mlp_sizes, self.activation)?),
        })
    }

    /// The projector's output is normalized by the decoder, as the embeddings of text are.
    fn load_projector(&self, weights: &Weights, text_hidden_size: usize) -> Result<Mlp> {
        let merged_size = self.vision.hidden_size.0 * self.patching.merge_size.pow(2);
        let inner_size = weights.rows_of("fc1.weight")?;
        Ok(Mlp::default()
            .then(weights.linear("fc1", merged_size, inner_size)?, Some(self.projector_activation))
            .then(weights.linear("fc2", inner_size, inner_size)?, Some(self.projector_activation))
            .then(weights.linear("fc3", inner_size, text_hidden_size)?, None))
    }
}

pub(super) struct GlimmerTower {
    patching: Patching,
    patch_embedding: PatchEmbedding,
    position_table: PositionTable,
    input_norm: Norm,
    rope_frequencies: Vec<f32>,
    encoder: Encoder,
    full_attention_layers: Vec<usize>,
    final_norm: Norm,
    projector: Mlp,
}

impl GlimmerTower {
    pub fn load(
        root: &Weights,
        config: &TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let model = root.prefix_containing("patch_embedder.patch_embedding.weight", "vision_tower");
        let embedder = model.at("patch_embedder");
        let projector =
            root.prefix_containing("multi_modal_projector.fc1.weight", "model").at("multi_modal_projector");
        let vision = &config.vision;
        let hidden_size = vision.hidden_size.0;
        let layer_indexes = 0..vision.num_hidden_layers.0;
        let layers = layer_indexes.clone().map(|index| config.load_layer(&model.at("layers").at(index)));
        Ok(Self {
            patching: config.patching,
            patch_embedding: config.load_patch_embedding(&embedder.at("patch_embedding"), transform)?,
            position_table: PositionTable::load(
                &embedder.at("position_embedding_table"),
                vision.pos_emb_height.0,
                hidden_size,
            )?,
            input_norm: Norm::layer(&model.at("ln_pre"), hidden_size, vision.layer_norm_eps)?,
            rope_frequencies: inverse_frequencies(config.rope_theta, config.heads.head_dim / 4),
            encoder: Encoder::new(&model, config.heads, layers)?,
            full_attention_layers: layer_indexes.filter(|&index| config.has_full_attention(index)).collect(),
            final_norm: Norm::layer(&model.at("ln_post"), hidden_size, vision.layer_norm_eps)?,
            projector: config.load_projector(&projector, text_hidden_size)?,
        })
    }

    /// The positions of the patches in each attention window.
    fn patches_by_window(&self, patches: Grid) -> Vec<Vec<PatchPosition>> {
        let side = self.position_table.side;
        let grid = patches.map(|count| count.div_ceil(side));
        let mut windows = vec![Vec::new(); grid.cells()];
        for [row, column] in block_order(patches.into(), 1) {
            windows[row / side * grid.columns + column / side].push([row, column]);
        }
        windows
    }

    /// As the model was trained, the table is stretched over the transposed grid, and that grid's points are dealt to the
    /// patches in raster order.
    fn position_embeddings(
        &self,
        patches: Grid,
        positions: &[PatchPosition],
        backend: &dyn Backend,
    ) -> Tensor<2> {
        let side = self.position_table.side;
        let stretched = patches.transposed();
        let taps_of = |&[row, column]: &PatchPosition| {
            let index = row * patches.columns + column;
            [
                bilinear_taps(index / stretched.columns, side, stretched.rows),
                bilinear_taps(index % stretched.columns, side, stretched.columns),
            ]
        };
        self.position_table.interpolate(positions.iter().map(taps_of), backend)
    }
}

impl Tower for GlimmerTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let tokens = Grid { rows: item.rows, columns: item.columns };
        let patches = tokens.map(|count| count * self.patching.merge_size);
        let windows = self.patches_by_window(patches);
        let positions = windows.concat();

        let image = self.patch_embedding.normalize(&item.image);
        let x = self.patch_embedding.embed(&image, &positions, backend);
        let x = self.input_norm.forward(x + self.position_embeddings(patches, &positions, backend), backend);

        // The rope counts from one, and has the column first.
        let rope_positions = positions.iter().map(|&[row, column]| [column + 1, row + 1]);
        let rope_table = axial_rope_table(rope_positions, [&self.rope_frequencies; 2], backend);
        let window_lens = Vec::from_iter(windows.iter().map(Vec::len));
        let mask = EncoderMask::Windows(&window_lens, &self.full_attention_layers);
        let x = self.encoder.forward(x, mask, Some(&rope_table), backend, check_cancelled)?;
        let x = self.final_norm.forward(x, backend);

        let mut encoder_rows = vec![0; patches.cells()];
        for (encoder_row, [row, column]) in positions.into_iter().enumerate() {
            encoder_rows[row * patches.columns + column] = encoder_row;
        }
        let by_token = block_order(tokens.into(), self.patching.merge_size);
        let rows = by_token.into_iter().map(|[row, column]| encoder_rows[row * patches.columns + column]);
        let merged = self.patching.merge_by_channel(backend.gather(&x, rows));
        Ok(vec![self.projector.forward(merged, backend)?])
    }
}

/// The two input indexes that one output index is interpolated from. There are zeros beyond the edges.
fn bilinear_taps(output_index: usize, input_len: usize, output_len: usize) -> Taps<2> {
    let centre = (output_index as f32 + 0.5) * input_len as f32 / output_len as f32 - 0.5;
    [centre.floor(), centre.floor() + 1.0].map(|tap| {
        let is_inside = (0.0..input_len as f32).contains(&tap);
        if is_inside { (tap as usize, 1.0 - (tap - centre).abs()) } else { (0, 0.0) }
    })
}
