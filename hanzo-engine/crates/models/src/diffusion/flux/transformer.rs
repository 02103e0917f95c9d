//! FLUX's transformer, which says which way a noisy image should move.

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

use super::blocks::{Double, Scene, Single};
use crate::config::{Dimension, parse, with_defaults};

/// The width of the waves that stand for a time or a guidance.
const WAVES: usize = 256;
const THETA: f32 = 10_000.0;

#[derive(Clone, Deserialize)]
pub(super) struct Config {
    pub in_channels: Dimension,
    num_layers: Dimension,
    num_single_layers: Dimension,
    attention_head_dim: Dimension,
    num_attention_heads: Dimension,
    pub joint_attention_dim: Dimension,
    pub pooled_projection_dim: Dimension,
    axes_dims_rope: [Dimension; 3],
}

pub(super) struct Transformer {
    config: Config,
    /// Of the text's rows, and of the image's.
    embeddings: [Linear; 2],
    time: Mlp,
    guidance: Option<Mlp>,
    summary: Mlp,
    doubles: Vec<Double>,
    singles: Vec<Single>,
    /// With whether its shift comes first.
    modulation: (Linear, bool),
    output: Linear,
    cache_type: CacheType,
}

/// What stays the same through an image's steps.
pub(super) struct Subject {
    pub tokens: Tensor<2>,
    pub summary: Tensor<2>,
    pub guidance: f32,
    /// The image's rows and columns of tokens.
    pub grid: [usize; 2],
}

impl Config {
    pub fn new(config: &Value) -> Result<Self> {
        let own: Self = parse(&with_defaults(config, json!({"axes_dims_rope": [16, 56, 56]})))?;
        match own.axes_dims_rope.iter().map(|dim| dim.0 / 2 * 2).sum::<usize>() == own.heads()?.head_dim {
            true => Ok(own),
            false => Err(Error::InvalidModel("its `axes_dims_rope` do not add up to its head size".into())),
        }
    }

    fn heads(&self) -> Result<Heads> {
        Heads::new(self.num_attention_heads.0, self.num_attention_heads.0, self.attention_head_dim.0)
    }

    pub fn width(&self) -> usize {
        self.num_attention_heads.0 * self.attention_head_dim.0
    }

    pub fn load(&self, root: &Weights) -> Result<Transformer> {
        let (width, heads, conditions) = (self.width(), self.heads()?, root.at("time_text_embed"));
        let embedder = |name, inputs| {
            Mlp::load(
                &conditions.at(name),
                ["linear_1", "linear_2"],
                [inputs, width, width],
                Activation::Silu,
            )
        };
        let doubles =
            (0..self.num_layers.0).map(|index| Double::load(&root.at("transformer_blocks").at(index), heads));
        let singles = (0..self.num_single_layers.0)
            .map(|index| Single::load(&root.at("single_transformer_blocks").at(index), heads));
        let shifts_first = root.at("shift_and_scale").exists();
        Ok(Transformer {
            config: self.clone(),
            embeddings: [
                root.linear("context_embedder", self.joint_attention_dim.0, width)?,
                root.linear("x_embedder", self.in_channels.0, width)?,
            ],
            time: embedder("timestep_embedder", WAVES)?,
            guidance: conditions
                .at("guidance_embedder")
                .exists()
                .then(|| embedder("guidance_embedder", WAVES))
                .transpose()?,
            summary: embedder("text_embedder", self.pooled_projection_dim.0)?,
            doubles: doubles.collect::<Result<_>>()?,
            singles: singles.collect::<Result<_>>()?,
            modulation: (
                root.linear(
                    if shifts_first { "shift_and_scale" } else { "norm_out.linear" },
                    width,
                    2 * width,
                )?,
                shifts_first,
            ),
            output: root.linear("proj_out", width, self.in_channels.0)?,
            cache_type: root.scratch_cache_type(),
        })
    }
}

impl Transformer {
    /// `noise` is how much of `latents` is noise, from 0 to 1.
    pub fn velocity(
        &self,
        latents: Tensor<2>,
        noise: f32,
        subject: &Subject,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let (heads, [text_len, _], [image_len, _]) =
            (self.config.heads()?, subject.tokens.dims(), latents.dims());
        let waves = |value: f32| {
            let angles =
                inverse_frequencies(THETA, WAVES / 2).into_iter().map(|frequency| 1000.0 * value * frequency);
            backend.upload(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect(), WAVES)
        };
        let mut conditioning = self.time.forward(waves(noise), backend)?
            + self.summary.forward(subject.summary.clone(), backend)?;
        if let Some(embedder) = &self.guidance {
            conditioning = conditioning + embedder.forward(waves(subject.guidance), backend)?;
        }
        let places = vec![[0; 2]; text_len]
            .into_iter()
            .chain(block_order(subject.grid, 1))
            .map(|[row, column]| [0, row, column]);
        let by_axis = self.config.axes_dims_rope.map(|dim| inverse_frequencies(THETA, dim.0 / 2));
        let (pages, mut cache) = (
            contiguous_block_table(text_len + image_len),
            backend.new_kv_cache(self.cache_type, heads.kv_heads, heads.head_dim),
        );
        cache.grow(pages.len(), pages.len())?;
        let mut scene = Scene {
            backend,
            conditioning: backend.activate(Activation::Silu, conditioning, None),
            angles: axial_rope_table(places, by_axis.each_ref().map(Vec::as_slice), backend),
            cache: &mut *cache,
            span: AttentionSpan {
                start: 0,
                len: text_len + image_len,
                lookahead: usize::MAX,
                block_table: &pages,
            },
            head_dim: heads.head_dim,
        };

        let mut both =
            [self.embeddings[0].forward(subject.tokens.clone()), self.embeddings[1].forward(latents)];
        for block in &self.doubles {
            still_wanted()?;
            both = block.forward(both, &mut scene)?;
        }
        let mut x = Tensor::cat(both.into(), 0);
        for block in &self.singles {
            still_wanted()?;
            x = block.forward(x, &mut scene);
        }
        let [first, second] = scene.modulations(&self.modulation.0);
        let (shift, scale) = if self.modulation.1 { (first, second) } else { (second, first) };
        Ok(self.output.forward(scene.normalize(x.narrow(0, text_len, image_len), shift, scale)))
    }
}
