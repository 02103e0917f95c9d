//! The decoder of FLUX's autoencoder, which turns latents into pixels.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};

const EPSILON: f64 = 1e-6;
const MAX_LEVELS: usize = 6;

#[derive(Deserialize)]
pub(super) struct Config {
    pub latent_channels: Dimension,
    block_out_channels: Vec<Dimension>,
    layers_per_block: Dimension,
    norm_num_groups: Dimension,
    /// The side of the images that it was trained on. Larger ones are decoded in tiles.
    pub sample_size: Dimension,
    pub scaling_factor: f32,
    pub shift_factor: f32,
}

pub(super) struct Vae {
    first: Convolution,
    blocks: Vec<Block>,
    last: Unit,
    cache_type: CacheType,
}

enum Block {
    /// With what widens or narrows its input, if that is needed.
    Residual(Box<[Unit; 2]>, Option<Convolution>),
    Attention(GroupNorm, Linears<3>, Linear),
    Doubling(Convolution),
}

/// A norm, an activation and a convolution.
struct Unit(GroupNorm, Convolution);

struct GroupNorm {
    groups: usize,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl Config {
    pub fn new(config: &Value) -> Result<Self> {
        let own: Self = parse(&with_defaults(config, json!({"norm_num_groups": 32, "shift_factor": 0})))?;
        let widths = &own.block_out_channels;
        let is_usual = (1..=MAX_LEVELS).contains(&widths.len())
            && widths.iter().all(|width| width.0.is_multiple_of(own.norm_num_groups.0))
            && own.sample_size.0.is_multiple_of(4 * own.zoom())
            && config["use_post_quant_conv"] != true
            && config["mid_block_add_attention"] != false;
        is_usual
            .then_some(own)
            .ok_or_else(|| Error::Unsupported("its VAE is not of the form that FLUX's is".into()))
    }

    /// How many pixels a latent's side becomes.
    pub fn zoom(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    pub fn load(&self, root: &Weights) -> Result<Vae> {
        let (model, widths) =
            (root.at("decoder"), Vec::from_iter(self.block_out_channels.iter().rev().map(|width| width.0)));
        let norm = |weights: Weights, width| -> Result<_> {
            Ok(GroupNorm {
                groups: self.norm_num_groups.0,
                weight: weights.values("weight", &[width])?,
                bias: weights.values("bias", &[width])?,
            })
        };
        let unit = |weights: &Weights, [norm_name, name]: [&str; 2], widths: [usize; 2]| -> Result<_> {
            Ok(Unit(
                norm(weights.at(norm_name), widths[0])?,
                Convolution::load(&weights.at(name), widths, [3; 2])?,
            ))
        };
        let residual = |weights: Weights, widths @ [inputs, outputs]: [usize; 2]| -> Result<_> {
            let units = [
                unit(&weights, ["norm1", "conv1"], widths)?,
                unit(&weights, ["norm2", "conv2"], [outputs; 2])?,
            ];
            let shortcut =
                (inputs != outputs).then(|| Convolution::load(&weights.at("conv_shortcut"), widths, [1; 2]));
            Ok(Block::Residual(Box::new(units), shortcut.transpose()?))
        };
        let (mut width, attention) = (widths[0], model.at("mid_block.attentions.0"));
        let mut blocks = vec![
            residual(model.at("mid_block.resnets.0"), [width; 2])?,
            Block::Attention(
                norm(attention.at("group_norm"), width)?,
                attention.linears(width, ["to_q", "to_k", "to_v"].map(|name| (name, width)))?,
                attention.linear("to_out.0", width, width)?,
            ),
            residual(model.at("mid_block.resnets.1"), [width; 2])?,
        ];
        for (level, &next) in widths.iter().enumerate() {
            let weights = model.at("up_blocks").at(level);
            for index in 0..=self.layers_per_block.0 {
                blocks.push(residual(
                    weights.at("resnets").at(index),
                    [std::mem::replace(&mut width, next), next],
                )?);
            }
            if level + 1 < widths.len() {
                blocks.push(Block::Doubling(Convolution::load(
                    &weights.at("upsamplers.0.conv"),
                    [width; 2],
                    [3; 2],
                )?));
            }
        }
        Ok(Vae {
            first: Convolution::load(&model.at("conv_in"), [self.latent_channels.0, widths[0]], [3; 2])?,
            blocks,
            last: unit(&model, ["conv_norm_out", "conv_out"], [width, 3])?,
            cache_type: root.scratch_cache_type(),
        })
    }
}

impl Vae {
    /// Returns each pixel's colours, from -1 to 1.
    pub fn decode(
        &self,
        latents: &FeatureMap,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<f32>> {
        let mut x = self.first.forward(latents, backend);
        for block in &self.blocks {
            still_wanted()?;
            x = match block {
                Block::Residual(units, shortcut) => {
                    let change = units[1].forward(units[0].forward(x.clone(), backend)?, backend)?;
                    shortcut.iter().fold(x, |x, layer| layer.forward(&x, backend)).map(|x| x + change.values)
                }
                Block::Attention(norm, qkv, output) => {
                    let ([queries, keys, values], [_, dim]) =
                        (qkv.forward_each(norm.forward(x.clone(), backend)?.values), x.values.dims());
                    let seen = CrossAttentionKv::new(backend, self.cache_type, dim, [keys, values])?
                        .attend(queries, AttentionParams::for_head_dim(dim));
                    x.map(|x| x + output.forward(seen))
                }
                Block::Doubling(layer) => {
                    layer.forward(&x.resize_nearest([2 * x.height(), 2 * x.width], backend), backend)
                }
            };
        }
        backend.download(self.last.forward(x, backend)?.values)
    }
}

impl Unit {
    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        Ok(self.1.forward(
            &self.0.forward(x, backend)?.map(|x| backend.activate(Activation::Silu, x, None)),
            backend,
        ))
    }
}

impl GroupNorm {
    fn forward(
        &self,
        FeatureMap { values: x, width }: FeatureMap,
        backend: &dyn Backend,
    ) -> Result<FeatureMap> {
        let ([places, channels], size) = (x.dims(), self.weight.len() / self.groups);
        // The device sums each line, and the rest is done in more precision.
        let means = |x: Tensor<2>| -> Result<Vec<f64>> {
            let mut sums = vec![0.0; self.groups];
            let lines = backend.download(backend.weighted_sum(x, vec![1.0; places], width))?;
            lines.iter().enumerate().for_each(|(at, &sum)| sums[at % channels / size] += f64::from(sum));
            Ok((0..channels).map(|channel| sums[channel / size] / (places * size) as f64).collect())
        };
        let centres =
            backend.upload(means(x.clone())?.into_iter().map(|mean| mean as f32).collect(), channels);
        let x = x - centres;
        let variances = means(x.clone() * x.clone())?;
        let scales = variances
            .iter()
            .zip(&self.weight)
            .map(|(variance, weight)| weight / (variance + EPSILON).sqrt() as f32);
        Ok(FeatureMap {
            values: x * backend.upload(scales.collect(), channels)
                + backend.upload(self.bias.clone(), channels),
            width,
        })
    }
}
