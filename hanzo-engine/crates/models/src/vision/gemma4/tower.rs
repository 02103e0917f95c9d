//! Gemma 4's vision transformer. Its layers are like the decoder's, with a rope over columns and rows. Squares of its
//! patches are then average-pooled to tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, KvCache, contiguous_block_table};
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Heads, Norm, PatchPosition, Tower, axial_rope_table, block_order, head_dim,
    inverse_frequencies,
};
use hanzo_engine_types::AttentionSpan;
use serde::Deserialize;
use serde_json::json;

use super::patches::{PatchCutter, PositionEmbedding};
use super::processor::Gemma4Processor;
use super::projections::{ClippedLinear, Projector};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::MultimodalConfig;
use crate::multimodal::keys::require_values;
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::vision::Configured;
use crate::vision::keys::VISION_CONFIG;

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        hidden_activation rms_norm_eps patch_size pooling_kernel_size use_clipped_linears standardize",
    // The tensors show the first, and transformers ignores the others.
    harmless: "position_embedding_size attention_bias max_position_embeddings default_output_length global_head_dim",
    // This also lets `rope_parameters` through, whose base is read.
    fixed: r#"rope_parameters.rope_type="default"|"axial""#,
    ..VISION_CONFIG
};

/// The converter reorders the patches' projection for a convolution, so here it gets another name.
pub(super) const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "vision_tower.patch_embedder.conv"),
    ("v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table"),
    ("v.blk.#.ln1", "vision_tower.encoder.layers.#.input_layernorm"),
    ("v.blk.#.attn_q", "vision_tower.encoder.layers.#.self_attn.q_proj"),
    ("v.blk.#.attn_k", "vision_tower.encoder.layers.#.self_attn.k_proj"),
    ("v.blk.#.attn_v", "vision_tower.encoder.layers.#.self_attn.v_proj"),
    ("v.blk.#.attn_q_norm", "vision_tower.encoder.layers.#.self_attn.q_norm"),
    ("v.blk.#.attn_k_norm", "vision_tower.encoder.layers.#.self_attn.k_norm"),
    ("v.blk.#.attn_out", "vision_tower.encoder.layers.#.self_attn.o_proj"),
    ("v.blk.#.attn_post_norm", "vision_tower.encoder.layers.#.post_attention_layernorm"),
    ("v.blk.#.ln2", "vision_tower.encoder.layers.#.pre_feedforward_layernorm"),
    ("v.blk.#.ffn_gate", "vision_tower.encoder.layers.#.mlp.gate_proj"),
    ("v.blk.#.ffn_up", "vision_tower.encoder.layers.#.mlp.up_proj"),
    ("v.blk.#.ffn_down", "vision_tower.encoder.layers.#.mlp.down_proj"),
    ("v.blk.#.ffn_post_norm", "vision_tower.encoder.layers.#.post_feedforward_layernorm"),
    ("v.std_bias", "vision_tower.std_bias"),
    ("v.std_scale", "vision_tower.std_scale"),
    ("mm.input_projection", "vision_tower.embedding_projection"),
];

/// The keys as the file has them. An `mmproj` file has none of the optional ones.
#[derive(Deserialize)]
struct RawConfig {
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    head_dim: Option<Dimension>,
    hidden_activation: String,
    rms_norm_eps: f32,
    rope_parameters: RopeParameters,
    use_clipped_linears: Option<bool>,
    standardize: Option<bool>,
}

#[derive(Deserialize)]
struct RopeParameters {
    rope_theta: Option<f32>,
}

struct TowerConfig {
    raw: RawConfig,
    heads: Heads,
    activation: Activation,
}

pub(super) fn configure(multimodal: &MultimodalConfig) -> Result<Configured> {
    let processor = Gemma4Processor::new(multimodal)?;
    let stated = &multimodal.config["vision_config"];
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "hidden_activation": "gelu_pytorch_tanh", "rope_parameters": {},
        // An `mmproj` file has the epsilon under this other name.
        "rms_norm_eps": stated["layer_norm_eps"].as_f64().unwrap_or(1e-6),
    });
    let raw: RawConfig = parse(&with_defaults(stated, defaults))?;
    let num_heads = raw.num_attention_heads.0;
    require_values("vision_config", stated, json!({"num_key_value_heads": num_heads}))?;
    let head_dim = match raw.head_dim {
        Some(Dimension(size)) => size,
        None => head_dim(raw.hidden_size.0, num_heads)?,
    };
    if !head_dim.is_multiple_of(4) || raw.rope_parameters.rope_theta.is_some_and(|theta| theta <= 0.0) {
        return Err(Error::InvalidModel(format!("its images' rope cannot turn heads of size {head_dim}")));
    }
    let config = TowerConfig {
        heads: Heads::new(num_heads, num_heads, head_dim)?,
        activation: activation(&raw.hidden_activation)?,
        raw,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Gemma4Tower::load(root, &config, &processor, text_hidden_size)
    }))
}

struct Gemma4Tower {
    cutter: PatchCutter,
    pool_size: usize,
    patch_projection: Linear,
    positions: PositionEmbedding,
    heads: Heads,
    /// Those of half of a head, which turns with one axis.
    rope_frequencies: Vec<f32>,
    cache_type: CacheType,
    layers: Vec<Layer>,
    standardization: Option<Standardization>,
    projector: Projector,
}

/// `(x - bias) × scale`.
struct Standardization {
    bias: Tensor<2>,
    scale: Tensor<2>,
}

impl Gemma4Tower {
    fn load(
        root: &Weights,
        config: &TowerConfig,
        processor: &Gemma4Processor,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let TowerConfig { raw, heads, .. } = config;
        let hidden_size = raw.hidden_size.0;
        let weights = root.prefix_containing("patch_embedder.position_embedding_table", "model.vision_tower");
        let embedder = weights.at("patch_embedder");
        let patch_size = processor.patch_size;
        let cutter = PatchCutter {
            patch_size,
            // The model takes the processor's values from between 0 and 1 to between -1 and 1.
            normalization: processor
                .transform
                .normalization
                .map(|channel| channel.map(|value| 2.0 * (value - 0.5))),
            is_channel_major: embedder.has("conv.weight"),
        };
        let kernel = if cutter.is_channel_major {
            embedder.values("conv.weight", &[hidden_size, 3, patch_size, patch_size])?
        } else {
            embedder.values("input_proj.weight", &[hidden_size, cutter.patch_len()])?
        };

        let mut layers = Vec::new();
        for index in 0..raw.num_hidden_layers.0 {
            layers.push(Layer::load(&weights.at("encoder.layers").at(index), config)?);
        }
        let mut standardization = None;
        if raw.standardize.unwrap_or(weights.has("std_bias")) {
            standardization = Some(Standardization {
                bias: weights.dense_matrix("std_bias", 1, hidden_size)?,
                scale: weights.dense_matrix("std_scale", 1, hidden_size)?,
            });
        }
        Ok(Self {
            patch_projection: embedder.linear_from_values(&kernel, cutter.patch_len())?,
            cutter,
            pool_size: processor.pool_size,
            positions: PositionEmbedding::load(
                &embedder,
                hidden_size,
                processor.max_tokens * processor.pool_size,
            )?,
            heads: *heads,
            rope_frequencies: inverse_frequencies(
                raw.rope_parameters.rope_theta.unwrap_or(100.0),
                heads.head_dim / 4,
            ),
            cache_type: weights.scratch_cache_type(),
            layers,
            standardization,
            projector: Projector::load(&weights, hidden_size, text_hidden_size, raw.rms_norm_eps)?,
        })
    }

    /// A row for each half of each head of each patch. The first half turns with the column, and the second with the row.
    fn rope_table(&self, positions: &[PatchPosition], backend: &dyn Backend) -> Tensor<2> {
        let last = positions.iter().flatten().copied().max().unwrap_or(0);
        let by_coordinate =
            axial_rope_table((0..=last).map(|coordinate| [coordinate]), [&self.rope_frequencies], backend);
        let coordinates =
            positions.iter().flat_map(|&[row, column]| [column, row].repeat(self.heads.query_heads));
        backend.gather(&by_coordinate, coordinates)
    }
}

impl Tower for Gemma4Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        // In this order, the patches of each token are consecutive.
        let positions = block_order([item.rows, item.columns], self.pool_size);
        let patches = self.patch_projection.forward(self.cutter.cut(&item.image, &positions, backend));
        let mut x = patches + self.positions.embed(&positions, backend);

        let block_table = contiguous_block_table(positions.len());
        let mut cache = backend.new_kv_cache(self.cache_type, self.heads.kv_heads, self.heads.head_dim);
        cache.grow(block_table.len(), block_table.len())?;
        let mut context = AttentionContext {
            backend,
            cache,
            span: AttentionSpan {
                start: 0,
                len: positions.len(),
                lookahead: usize::MAX,
                block_table: &block_table,
            },
            rope_table: self.rope_table(&positions, backend),
            head_dim: self.heads.head_dim,
        };
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, &mut context);
        }

        let [_, hidden_size] = x.dims();
        let patches_per_token = self.pool_size * self.pool_size;
        let weight = (hidden_size as f32).sqrt() / patches_per_token as f32;
        let mut pooled = backend.sum_rows(x, weight, patches_per_token);
        if let Some(Standardization { bias, scale }) = &self.standardization {
            pooled = (pooled - bias.clone()) * scale.clone();
        }
        Ok(vec![self.projector.forward(pooled, backend)])
    }
}

/// What all the layers' attention uses for one image. No keys or values outlive their layer, so one cache serves them all.
struct AttentionContext<'a> {
    backend: &'a dyn Backend,
    cache: Box<dyn KvCache>,
    span: AttentionSpan<'a>,
    rope_table: Tensor<2>,
    head_dim: usize,
}

struct Layer {
    input_norm: Norm,
    /// The projections of the queries, the keys and the values, each with the norm of its heads.
    qkv: [(ClippedLinear, Norm); 3],
    o_proj: ClippedLinear,
    post_attention_norm: Norm,
    pre_feedforward_norm: Norm,
    gate_proj: ClippedLinear,
    up_proj: ClippedLinear,
    activation: Activation,
    down_proj: ClippedLinear,
    post_feedforward_norm: Norm,
}

impl Layer {
    fn load(weights: &Weights, TowerConfig { raw, heads, activation }: &TowerConfig) -> Result<Self> {
        let hidden_size = raw.hidden_size.0;
        let intermediate_size = raw.intermediate_size.0;
        let epsilon = raw.rms_norm_eps;
        let norm = |name, size| Norm::rms(&weights.at(name), size, epsilon);
        let linear = |name, sizes| ClippedLinear::load(weights, name, sizes, raw.use_clipped_linears);
        let to_heads = [hidden_size, heads.query_size()];
        Ok(Self {
            input_norm: norm("input_layernorm", hidden_size)?,
            qkv: [
                (linear("self_attn.q_proj", to_heads)?, norm("self_attn.q_norm", heads.head_dim)?),
                (linear("self_attn.k_proj", to_heads)?, norm("self_attn.k_norm", heads.head_dim)?),
                (
                    linear("self_attn.v_proj", to_heads)?,
                    Norm::rms_constant(weights, heads.head_dim, 1.0, epsilon),
                ),
            ],
            o_proj: linear("self_attn.o_proj", [heads.query_size(), hidden_size])?,
            post_attention_norm: norm("post_attention_layernorm", hidden_size)?,
            pre_feedforward_norm: norm("pre_feedforward_layernorm", hidden_size)?,
            gate_proj: linear("mlp.gate_proj", [hidden_size, intermediate_size])?,
            up_proj: linear("mlp.up_proj", [hidden_size, intermediate_size])?,
            activation: *activation,
            down_proj: linear("mlp.down_proj", [intermediate_size, hidden_size])?,
            post_feedforward_norm: norm("post_feedforward_layernorm", hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, context: &mut AttentionContext) -> Tensor<2> {
        let backend = context.backend;
        let attended = self.attend(self.input_norm.forward(x.clone(), backend), context);
        let attended = self.post_attention_norm.forward(attended, backend);
        let (x, normalized) = self.pre_feedforward_norm.add_and_norm(x, Some(attended), backend);

        let gate = self.gate_proj.forward(normalized.clone());
        let activated = backend.activate(self.activation, gate, Some(self.up_proj.forward(normalized)));
        self.post_feedforward_norm.forward(self.down_proj.forward(activated), backend) + x
    }

    fn attend(&self, x: Tensor<2>, context: &mut AttentionContext) -> Tensor<2> {
        let backend = context.backend;
        let [queries, keys, values] = self
            .qkv
            .each_ref()
            .map(|(projection, norm)| norm.forward(projection.forward(x.clone()), backend));

        // Each half of a head is rotated as a head of its own.
        let shape = queries.dims();
        let halves_shape = context.rope_table.dims();
        let halves = [queries, keys].map(|x| x.reshape(halves_shape));
        let rotated = backend.apply_rope(halves, None, context.rope_table.clone(), context.head_dim / 2);
        let [queries, keys] = rotated.map(|x| x.reshape(shape));

        let params = AttentionParams { scale: 1.0, ..AttentionParams::for_head_dim(context.head_dim) };
        self.o_proj.forward(context.cache.write_and_attend(
            &[context.span],
            [queries, keys, values],
            params,
            None,
        ))
    }
}
