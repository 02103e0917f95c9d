//! FLUX's diffusion transformer, which predicts the velocity that takes noisy latents towards an image.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, contiguous_block_table};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, FeedForward, Heads, Mlp, axial_rope_table, block_order, inverse_frequencies,
};
use hanzo_engine_types::AttentionSpan;
use serde::Deserialize;
use serde_json::{Value, json};

use super::blocks::{DoubleStreamBlock, SingleStreamBlock, StepContext};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::check_strictly;
use crate::settings::KeySet;

/// The size of the sinusoidal embedding of a timestep or a guidance scale.
const TIMESTEP_EMBEDDING_SIZE: usize = 256;
/// The base of those sinusoids, and of RoPE.
const THETA: f32 = 10_000.0;

const KEYS: KeySet = KeySet {
    read:
        "in_channels num_layers num_single_layers attention_head_dim num_attention_heads joint_attention_dim
        pooled_projection_dim axes_dims_rope",
    // The tensors repeat these.
    harmless: "guidance_embeds out_channels",
    fixed: "patch_size=1",
    ..KeySet::NONE
};

#[derive(Clone, Deserialize)]
pub(super) struct TransformerConfig {
    pub in_channels: Dimension,
    num_layers: Dimension,
    num_single_layers: Dimension,
    attention_head_dim: Dimension,
    num_attention_heads: Dimension,
    pub joint_attention_dim: Dimension,
    pub pooled_projection_dim: Dimension,
    /// How a head is divided among RoPE's axes: one that is always 0, the row and the column.
    axes_dims_rope: [Dimension; 3],
}

impl TransformerConfig {
    pub fn new(stated: &Value) -> Result<Self> {
        check_strictly("transformer", stated, &[&KEYS])?;
        let config: Self = parse(&with_defaults(stated, json!({"axes_dims_rope": [16, 56, 56]})))?;
        let rotated_pairs: usize = config.axes_dims_rope.iter().map(|dim| dim.0 / 2).sum();
        if 2 * rotated_pairs != config.heads()?.head_dim {
            return Err(Error::InvalidModel("its `axes_dims_rope` do not add up to its head size".into()));
        }
        Ok(config)
    }

    fn heads(&self) -> Result<Heads> {
        Heads::new(self.num_attention_heads.0, self.num_attention_heads.0, self.attention_head_dim.0)
    }

    pub fn hidden_size(&self) -> usize {
        self.num_attention_heads.0 * self.attention_head_dim.0
    }
}

/// What stays the same through an image's denoising steps.
pub(super) struct Conditioning {
    /// T5's embedding of each token.
    pub prompt: Tensor<2>,
    /// CLIP's embedding of the whole prompt.
    pub pooled_prompt: Tensor<2>,
    pub guidance_scale: f32,
    /// The rows of the image's tokens.
    pub rows: usize,
    pub columns: usize,
}

pub(super) struct Transformer {
    config: TransformerConfig,
    text_embedder: Linear,
    image_embedder: Linear,
    timestep_embedder: Mlp,
    guidance_embedder: Option<Mlp>,
    pooled_prompt_embedder: Mlp,
    double_blocks: Vec<DoubleStreamBlock>,
    single_blocks: Vec<SingleStreamBlock>,
    final_modulation: Linear,
    /// The original checkpoint has the final shift before the scale, and diffusers has it after.
    is_shift_first: bool,
    output: Linear,
    cache_type: CacheType,
}

impl Transformer {
    pub fn load(root: &Weights, config: &TransformerConfig) -> Result<Self> {
        let hidden_size = config.hidden_size();
        let head_dim = config.heads()?.head_dim;
        let embedders = root.at("time_text_embed");
        let embedder = |name, input_size| {
            Mlp::load(
                &embedders.at(name),
                ["linear_1", "linear_2"],
                [input_size, hidden_size, hidden_size],
                Activation::Silu,
            )
        };
        let has_guidance = embedders.at("guidance_embedder").exists();
        let double_blocks = (0..config.num_layers.0).map(|index| {
            DoubleStreamBlock::load(&root.at("transformer_blocks").at(index), hidden_size, head_dim)
        });
        let single_blocks = (0..config.num_single_layers.0).map(|index| {
            SingleStreamBlock::load(&root.at("single_transformer_blocks").at(index), hidden_size, head_dim)
        });
        let is_shift_first = root.at("shift_and_scale").exists();
        let final_modulation_name = if is_shift_first { "shift_and_scale" } else { "norm_out.linear" };
        Ok(Self {
            config: config.clone(),
            text_embedder: root.linear("context_embedder", config.joint_attention_dim.0, hidden_size)?,
            image_embedder: root.linear("x_embedder", config.in_channels.0, hidden_size)?,
            timestep_embedder: embedder("timestep_embedder", TIMESTEP_EMBEDDING_SIZE)?,
            guidance_embedder: has_guidance
                .then(|| embedder("guidance_embedder", TIMESTEP_EMBEDDING_SIZE))
                .transpose()?,
            pooled_prompt_embedder: embedder("text_embedder", config.pooled_projection_dim.0)?,
            double_blocks: double_blocks.collect::<Result<_>>()?,
            single_blocks: single_blocks.collect::<Result<_>>()?,
            final_modulation: root.linear(final_modulation_name, hidden_size, 2 * hidden_size)?,
            is_shift_first,
            output: root.linear("proj_out", hidden_size, config.in_channels.0)?,
            cache_type: root.scratch_cache_type(),
        })
    }

    /// Returns the velocity of each packed latent. `sigma` is how much of `latents` is noise, from 0 to 1.
    pub fn forward(
        &self,
        latents: Tensor<2>,
        sigma: f32,
        conditioning: &Conditioning,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let heads = self.config.heads()?;
        let [text_len, _] = conditioning.prompt.dims();
        let [image_len, _] = latents.dims();
        let len = text_len + image_len;
        // Nothing outlives a block, so they all use one KV cache.
        let block_table = contiguous_block_table(len);
        let mut cache = backend.new_kv_cache(self.cache_type, heads.kv_heads, heads.head_dim);
        cache.grow(block_table.len(), block_table.len())?;
        let mut context = StepContext {
            backend,
            step_embedding: self.step_embedding(sigma, conditioning, backend)?,
            rope_table: self.rope_table(text_len, conditioning, backend),
            cache: &mut *cache,
            span: AttentionSpan { start: 0, len, lookahead: usize::MAX, block_table: &block_table },
            head_dim: heads.head_dim,
        };

        let mut text = self.text_embedder.forward(conditioning.prompt.clone());
        let mut image = self.image_embedder.forward(latents);
        for block in &self.double_blocks {
            check_cancelled()?;
            (text, image) = block.forward(text, image, &mut context)?;
        }
        let mut x = Tensor::cat(vec![text, image], 0);
        for block in &self.single_blocks {
            check_cancelled()?;
            x = block.forward(x, &mut context);
        }

        let [first, second] = context.modulation(&self.final_modulation);
        let (shift, scale) = if self.is_shift_first { (first, second) } else { (second, first) };
        Ok(self.output.forward(context.adaptive_norm(x.narrow(0, text_len, image_len), &shift, &scale)))
    }

    /// The vector that modulates every block: the timestep, the pooled prompt and the guidance scale, after a SiLU.
    fn step_embedding(
        &self,
        sigma: f32,
        conditioning: &Conditioning,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        let mut embedding = self.timestep_embedder.forward(timestep_embedding(sigma, backend), backend)?
            + self.pooled_prompt_embedder.forward(conditioning.pooled_prompt.clone(), backend)?;
        if let Some(embedder) = &self.guidance_embedder {
            embedding = embedding
                + embedder.forward(timestep_embedding(conditioning.guidance_scale, backend), backend)?;
        }
        Ok(backend.activate(Activation::Silu, embedding, None))
    }

    /// Every text token is at the origin, and each image token at its row and column.
    fn rope_table(&self, text_len: usize, conditioning: &Conditioning, backend: &dyn Backend) -> Tensor<2> {
        let image_positions = block_order([conditioning.rows, conditioning.columns], 1);
        let mut positions = vec![[0; 3]; text_len];
        positions.extend(image_positions.into_iter().map(|[row, column]| [0, row, column]));
        let frequencies = self.config.axes_dims_rope.map(|dim| inverse_frequencies(THETA, dim.0 / 2));
        axial_rope_table(positions, frequencies.each_ref().map(Vec::as_slice), backend)
    }
}

/// The cosines and then the sines of 1,000 times `value`, at every frequency.
fn timestep_embedding(value: f32, backend: &dyn Backend) -> Tensor<2> {
    let frequencies = inverse_frequencies(THETA, TIMESTEP_EMBEDDING_SIZE / 2);
    let angles = frequencies.into_iter().map(|frequency| 1000.0 * value * frequency);
    backend
        .upload(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect(), TIMESTEP_EMBEDDING_SIZE)
}
