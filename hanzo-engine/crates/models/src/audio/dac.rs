//! The decoder of the Descript audio codec (DAC), which turns Dia's codes into samples.
//!
//! A frame has one code from each codebook. Their embeddings are summed, and blocks of transposed convolutions and
//! residual units upsample the result. A long sound is decoded in overlapping chunks, to bound the memory.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, Padding};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::check_model_config;
use crate::settings::KeySet;

const KERNEL_SIZE: usize = 7;
/// The dilation of each residual unit of a block.
const DILATIONS: [usize; 3] = [1, 3, 9];
/// The frames that are decoded at once, besides those on either side that they depend on.
const CHUNK_FRAMES: usize = 128;
const MAX_HOP_LENGTH: usize = 1 << 14;

const KEYS: KeySet = KeySet {
    read: "downsampling_ratios decoder_hidden_size n_codebooks codebook_size codebook_dim sampling_rate",
    // The first is the encoder's, and transformers derives the others.
    harmless: "encoder_hidden_size upsampling_ratios hidden_size hop_length",
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct DacConfig {
    downsampling_ratios: Vec<Dimension>,
    decoder_hidden_size: Dimension,
    pub n_codebooks: Dimension,
    pub codebook_size: Dimension,
    codebook_dim: Dimension,
    pub sampling_rate: Dimension,
}

impl DacConfig {
    pub fn new(stated: &Value) -> Result<Self> {
        if stated["model_type"] != "dac" {
            return Err(Error::argument("dac_model_id", "it must be a DAC model, as transformers saves it"));
        }
        check_model_config("codec", stated, &[&KEYS])?;
        let defaults = json!({
            "downsampling_ratios": [2, 4, 8, 8], "decoder_hidden_size": 1536, "n_codebooks": 9, "codebook_size": 1024,
            "codebook_dim": 8, "sampling_rate": 16_000,
        });
        let config: Self = parse(&with_defaults(stated, defaults))?;
        let strides_are_even = config.downsampling_ratios.iter().all(|ratio| ratio.0.is_multiple_of(2));
        if !strides_are_even || config.hop_length() > MAX_HOP_LENGTH {
            return Err(Error::Unsupported(format!(
                "a DAC's strides must be even, and make at most {MAX_HOP_LENGTH} samples a frame"
            )));
        }
        Ok(config)
    }

    /// The samples that one frame becomes.
    pub fn hop_length(&self) -> usize {
        self.downsampling_ratios.iter().fold(1, |product, ratio| product.saturating_mul(ratio.0))
    }
}

pub(super) struct Dac {
    pub config: DacConfig,
    codebooks: Vec<Codebook>,
    conv_in: Convolution,
    blocks: Vec<DecoderBlock>,
    conv_out: SnakeConvolution,
}

impl Dac {
    pub fn load(root: &Weights, config: DacConfig) -> Result<Self> {
        let quantizers = root.at("quantizer.quantizers");
        let latent_size = quantizers.rows_of("0.out_proj.weight")?;
        let codebooks = (0..config.n_codebooks.0)
            .map(|index| Codebook::load(&quantizers.at(index), &config, latent_size));
        let codebooks = codebooks.collect::<Result<_>>()?;

        let decoder = root.at("decoder");
        let mut channels = config.decoder_hidden_size.0;
        let conv_in = Convolution::load(&decoder.at("conv1"), [latent_size, channels], [KERNEL_SIZE, 1])?;
        let mut blocks = Vec::new();
        for (index, stride) in config.downsampling_ratios.iter().rev().enumerate() {
            let out_channels = (channels / 2).max(1);
            blocks.push(DecoderBlock::load(
                &decoder.at("block").at(index),
                channels,
                out_channels,
                stride.0,
            )?);
            channels = out_channels;
        }
        let conv_out = Convolution::load(&decoder.at("conv2"), [channels, 1], [KERNEL_SIZE, 1])?;
        let conv_out = SnakeConvolution::new(&decoder.at("snake1"), channels, conv_out)?;
        Ok(Self { config, codebooks, conv_in, blocks, conv_out })
    }

    pub fn decode(
        &self,
        frames: &[Vec<u32>],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<f32>> {
        let hop_length = self.config.hop_length();
        let margin = self.receptive_radius();
        let mut samples = Vec::new();
        for start in (0..frames.len()).step_by(CHUNK_FRAMES) {
            check_cancelled()?;
            let end = frames.len().min(start + CHUNK_FRAMES);
            let context = start.saturating_sub(margin)..frames.len().min(end + margin);
            let decoded = self.decode_chunk(&frames[context.clone()], backend)?;
            samples
                .extend(&decoded[(start - context.start) * hop_length..(end - context.start) * hop_length]);
        }
        Ok(samples)
    }

    fn decode_chunk(&self, frames: &[Vec<u32>], backend: &dyn Backend) -> Result<Vec<f32>> {
        let embed = |index: usize| {
            let codebook = &self.codebooks[index];
            let codes = frames.iter().map(|frame| frame[index] as usize);
            codebook.projection.forward(backend.gather(&codebook.embeddings, codes))
        };
        let latents = (1..self.codebooks.len()).map(embed).fold(embed(0), Tensor::add);
        let mut x = self.conv_in.forward_1d(latents, backend);
        for block in &self.blocks {
            x = block.forward(x, backend);
        }
        let x = self.conv_out.forward(x, backend);
        backend.download(backend.activate(Activation::Tanh, x, None))
    }

    /// How many frames on either side a sample depends on. It is worked out from the output back to the input.
    fn receptive_radius(&self) -> usize {
        let kernel_radius = KERNEL_SIZE / 2;
        let residual_radius = kernel_radius * DILATIONS.iter().sum::<usize>();
        let mut radius = kernel_radius;
        for block in self.blocks.iter().rev() {
            radius = (radius + residual_radius).div_ceil(block.stride) + 1;
        }
        radius + kernel_radius
    }
}

struct Codebook {
    embeddings: Tensor<2>,
    projection: Linear,
}

impl Codebook {
    fn load(weights: &Weights, config: &DacConfig, latent_size: usize) -> Result<Self> {
        let dim = config.codebook_dim.0;
        let matrix = weights.values("out_proj.weight", &[latent_size, dim])?;
        Ok(Self {
            projection: weights.at("out_proj").linear_from_values(&matrix, dim)?,
            embeddings: weights.dense_matrix("codebook.weight", config.codebook_size.0, dim)?,
        })
    }
}

struct DecoderBlock {
    /// Makes `stride` output steps, side by side in one row, from each two neighbouring input steps.
    upsample: SnakeConvolution,
    stride: usize,
    residual_units: Vec<ResidualUnit>,
}

struct ResidualUnit {
    dilated: SnakeConvolution,
    pointwise: SnakeConvolution,
}

impl DecoderBlock {
    fn load(weights: &Weights, in_channels: usize, out_channels: usize, stride: usize) -> Result<Self> {
        let transposed =
            load_transposed_convolution(&weights.at("conv_t1"), in_channels, out_channels, stride)?;
        let upsample = SnakeConvolution::new(&weights.at("snake1"), in_channels, transposed)?;
        let mut residual_units = Vec::new();
        for (number, dilation) in (1..).zip(DILATIONS) {
            let unit = weights.at(format!("res_unit{number}"));
            let dilated = Convolution::load(&unit.at("conv1"), [out_channels; 2], [KERNEL_SIZE, 1])?
                .with_dilation(dilation);
            let pointwise = Convolution::load(&unit.at("conv2"), [out_channels; 2], [1, 1])?;
            residual_units.push(ResidualUnit {
                dilated: SnakeConvolution::new(&unit.at("snake1"), out_channels, dilated)?,
                pointwise: SnakeConvolution::new(&unit.at("snake2"), out_channels, pointwise)?,
            });
        }
        Ok(Self { upsample, stride, residual_units })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let stride = self.stride;
        let x = self.upsample.forward(x, backend);
        let [rows, width] = x.dims();
        // The transposed convolution's padding trims half a stride from each end.
        let mut x = x.reshape([rows * stride, width / stride]).narrow(0, stride / 2, (rows - 1) * stride);
        for unit in &self.residual_units {
            let convolved = unit.pointwise.forward(unit.dilated.forward(x.clone(), backend), backend);
            x = backend.add_residual(convolved, 1.0, x);
        }
        x
    }
}

/// Rewrites a transposed convolution whose kernel is twice its stride as a plain one over two input steps. That has
/// `out_channels` outputs for each of the `stride` phases between the two.
fn load_transposed_convolution(
    weights: &Weights,
    in_channels: usize,
    out_channels: usize,
    stride: usize,
) -> Result<Convolution> {
    let kernel_size = 2 * stride;
    let stored = weights.values("weight", &[in_channels, out_channels, kernel_size])?;
    let mut matrix = Vec::new();
    for phase in 0..stride {
        for output in 0..out_channels {
            // The earlier input step meets the kernel's second half.
            for tap in [phase + stride, phase] {
                matrix
                    .extend(stored[output * kernel_size + tap..].iter().step_by(out_channels * kernel_size));
            }
        }
    }
    let bias = weights.bias(&[out_channels])?.map(|bias| bias.repeat(stride));
    let linear = weights.linear_with_bias(&matrix, 2 * in_channels, bias.as_deref())?;
    Ok(Convolution::from_linear(linear, [2, 1]).with_padding(Padding::Explicit([[1, 1], [0; 2]])))
}

/// The snake activation, `x + sin²(αx) / α`, and then a convolution.
struct SnakeConvolution {
    alpha: Tensor<2>,
    inverse_alpha: Tensor<2>,
    convolution: Convolution,
}

impl SnakeConvolution {
    fn new(snake: &Weights, channels: usize, convolution: Convolution) -> Result<Self> {
        let alpha = snake.values("alpha", &[channels])?;
        let inverse_alpha =
            snake.upload(alpha.iter().map(|alpha| (alpha + 1e-9).recip()).collect(), channels);
        Ok(Self { alpha: snake.upload(alpha, channels), inverse_alpha, convolution })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let x = backend.snake(x, self.alpha.clone(), self.inverse_alpha.clone());
        self.convolution.forward_1d(x, backend)
    }
}
