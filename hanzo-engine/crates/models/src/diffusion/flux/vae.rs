//! The decoder of FLUX's VAE (diffusers' `AutoencoderKL`), which turns latents into pixels.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{check_strictly, require_values};
use crate::settings::KeySet;

const EPSILON: f64 = 1e-6;
const MAX_UP_BLOCKS: usize = 6;

const KEYS: KeySet = KeySet {
    read: "latent_channels block_out_channels layers_per_block norm_num_groups sample_size scaling_factor shift_factor
        up_block_types",
    // The first three are the encoder's, and `FluxPipeline` ignores the others.
    harmless: "in_channels down_block_types use_quant_conv force_upcast latents_mean latents_std",
    fixed: r#"act_fn="silu"|"swish" out_channels=3 use_post_quant_conv=false mid_block_add_attention=true"#,
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct VaeConfig {
    pub latent_channels: Dimension,
    block_out_channels: Vec<Dimension>,
    layers_per_block: Dimension,
    norm_num_groups: Dimension,
    /// The side of the images that the VAE was trained on. Larger ones are decoded in tiles.
    pub sample_size: Dimension,
    pub scaling_factor: f32,
    pub shift_factor: f32,
}

impl VaeConfig {
    pub fn new(stated: &Value) -> Result<Self> {
        let defaults = json!({"norm_num_groups": 32, "shift_factor": 0, "use_post_quant_conv": true});
        let stated = with_defaults(stated, defaults);
        check_strictly("vae", &stated, &[&KEYS])?;
        let config: Self = parse(&stated)?;
        let channels = &config.block_out_channels;
        // A tile's overlap is a quarter of `sample_size`, and must be whole latents.
        let is_supported = (1..=MAX_UP_BLOCKS).contains(&channels.len())
            && channels.iter().all(|count| count.0.is_multiple_of(config.norm_num_groups.0))
            && config.sample_size.0.is_multiple_of(4 * config.scale_factor());
        if !is_supported {
            return Err(Error::Unsupported("its VAE is not of the form that FLUX's is".into()));
        }
        require_values("vae", &stated, json!({"up_block_types": vec!["UpDecoderBlock2D"; channels.len()]}))?;
        Ok(config)
    }

    /// The pixels along the side of one latent.
    pub fn scale_factor(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }
}

pub(super) struct VaeDecoder {
    conv_in: Convolution,
    blocks: Vec<Block>,
    conv_out: NormActConv,
}

enum Block {
    Resnet(Box<ResnetBlock>),
    Attention(AttentionBlock),
    /// Doubles the resolution by nearest neighbours, and convolves.
    Upsample(Convolution),
}

impl VaeDecoder {
    pub fn load(root: &Weights, config: &VaeConfig) -> Result<Self> {
        let model = root.at("decoder");
        let groups = config.norm_num_groups.0;
        let up_block_channels = Vec::from_iter(config.block_out_channels.iter().rev().map(|count| count.0));
        let resnet = |weights: Weights, in_channels, out_channels| -> Result<_> {
            Ok(Block::Resnet(Box::new(ResnetBlock::load(&weights, in_channels, out_channels, groups)?)))
        };

        let mut channels = up_block_channels[0];
        let conv_in = Convolution::load(&model.at("conv_in"), [config.latent_channels.0, channels], [3; 2])?;
        let mut blocks = vec![
            resnet(model.at("mid_block.resnets.0"), channels, channels)?,
            Block::Attention(AttentionBlock::load(&model.at("mid_block.attentions.0"), channels, groups)?),
            resnet(model.at("mid_block.resnets.1"), channels, channels)?,
        ];
        for (level, &out_channels) in up_block_channels.iter().enumerate() {
            let up_block = model.at("up_blocks").at(level);
            for index in 0..=config.layers_per_block.0 {
                blocks.push(resnet(up_block.at("resnets").at(index), channels, out_channels)?);
                channels = out_channels;
            }
            if level + 1 < up_block_channels.len() {
                blocks.push(Block::Upsample(Convolution::load(
                    &up_block.at("upsamplers.0.conv"),
                    [channels; 2],
                    [3; 2],
                )?));
            }
        }
        let conv_out = NormActConv::load(&model, ["conv_norm_out", "conv_out"], channels, 3, groups)?;
        Ok(Self { conv_in, blocks, conv_out })
    }

    /// Returns each pixel's three colours, from -1 to 1.
    pub fn decode(
        &self,
        latents: &FeatureMap,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<f32>> {
        let mut x = self.conv_in.forward(latents, backend);
        for block in &self.blocks {
            check_cancelled()?;
            x = match block {
                Block::Resnet(resnet) => resnet.forward(x, backend)?,
                Block::Attention(attention) => attention.forward(x, backend)?,
                Block::Upsample(convolution) => {
                    convolution.forward(&x.resize_nearest([2 * x.height(), 2 * x.width], backend), backend)
                }
            };
        }
        backend.download(self.conv_out.forward(x, backend)?.values)
    }
}

struct ResnetBlock {
    first: NormActConv,
    second: NormActConv,
    /// Changes the residual's channels, if the block changes them.
    shortcut: Option<Convolution>,
}

impl ResnetBlock {
    fn load(weights: &Weights, in_channels: usize, out_channels: usize, groups: usize) -> Result<Self> {
        let shortcut = (in_channels != out_channels)
            .then(|| Convolution::load(&weights.at("conv_shortcut"), [in_channels, out_channels], [1; 2]));
        Ok(Self {
            first: NormActConv::load(weights, ["norm1", "conv1"], in_channels, out_channels, groups)?,
            second: NormActConv::load(weights, ["norm2", "conv2"], out_channels, out_channels, groups)?,
            shortcut: shortcut.transpose()?,
        })
    }

    fn forward(&self, mut x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let output = self.second.forward(self.first.forward(x.clone(), backend)?, backend)?;
        if let Some(shortcut) = &self.shortcut {
            x = shortcut.forward(&x, backend);
        }
        Ok(x.map(|residual| residual + output.values))
    }
}

/// Self-attention over all the positions, with one head.
struct AttentionBlock {
    norm: GroupNorm,
    qkv: Linears<3>,
    output: Linear,
    cache_type: CacheType,
}

impl AttentionBlock {
    fn load(weights: &Weights, channels: usize, groups: usize) -> Result<Self> {
        Ok(Self {
            norm: GroupNorm::load(&weights.at("group_norm"), channels, groups)?,
            qkv: weights.linears(channels, ["to_q", "to_k", "to_v"].map(|name| (name, channels)))?,
            output: weights.linear("to_out.0", channels, channels)?,
            cache_type: weights.scratch_cache_type(),
        })
    }

    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let [_, head_dim] = x.values.dims();
        let [queries, keys, values] = self.qkv.forward_each(self.norm.forward(x.clone(), backend)?.values);
        let kv = CrossAttentionKv::new(backend, self.cache_type, head_dim, [keys, values])?;
        let attended = kv.attend(queries, AttentionParams::for_head_dim(head_dim));
        Ok(x.map(|residual| residual + self.output.forward(attended)))
    }
}

/// A group norm, a SiLU and a 3x3 convolution.
struct NormActConv {
    norm: GroupNorm,
    convolution: Convolution,
}

impl NormActConv {
    fn load(
        weights: &Weights,
        [norm_name, conv_name]: [&str; 2],
        in_channels: usize,
        out_channels: usize,
        groups: usize,
    ) -> Result<Self> {
        Ok(Self {
            norm: GroupNorm::load(&weights.at(norm_name), in_channels, groups)?,
            convolution: Convolution::load(&weights.at(conv_name), [in_channels, out_channels], [3; 2])?,
        })
    }

    fn forward(&self, x: FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let x = self.norm.forward(x, backend)?.map(|values| backend.activate(Activation::Silu, values, None));
        Ok(self.convolution.forward(&x, backend))
    }
}

struct GroupNorm {
    groups: usize,
    weight: Vec<f32>,
    bias: Vec<f32>,
}

impl GroupNorm {
    fn load(weights: &Weights, channels: usize, groups: usize) -> Result<Self> {
        Ok(Self {
            groups,
            weight: weights.values("weight", &[channels])?,
            bias: weights.values("bias", &[channels])?,
        })
    }

    fn forward(
        &self,
        FeatureMap { values: x, width }: FeatureMap,
        backend: &dyn Backend,
    ) -> Result<FeatureMap> {
        let channels = self.weight.len();
        let means = self.group_means(x.clone(), width, backend)?;
        let x = x - backend.upload(means.into_iter().map(|mean| mean as f32).collect(), channels);
        let variances = self.group_means(x.clone() * x.clone(), width, backend)?;
        let scales = variances
            .iter()
            .zip(&self.weight)
            .map(|(variance, weight)| weight / (variance + EPSILON).sqrt() as f32);
        let values =
            x * backend.upload(scales.collect(), channels) + backend.upload(self.bias.clone(), channels);
        Ok(FeatureMap { values, width })
    }

    /// For each channel, the mean over its group and all positions. The device sums each row of `width` positions, and
    /// the host adds those sums in `f64`.
    fn group_means(&self, x: Tensor<2>, width: usize, backend: &dyn Backend) -> Result<Vec<f64>> {
        let [num_positions, channels] = x.dims();
        let group_size = channels / self.groups;
        let row_sums = backend.download(backend.sum_rows(x, 1.0, width))?;
        let mut sums = vec![0.0; self.groups];
        for (index, &sum) in row_sums.iter().enumerate() {
            sums[index % channels / group_size] += f64::from(sum);
        }
        Ok((0..channels)
            .map(|channel| sums[channel / group_size] / (num_positions * group_size) as f64)
            .collect())
    }
}
