//! The decoder of the Descript audio codec, which turns Dia's codes into samples.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, Padding};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};

const TAPS: usize = 7;
const DILATIONS: [usize; 3] = [1, 3, 9];
/// The frames that are decoded at once, besides those on either side that they depend on.
const CHUNK: usize = 128;
const MAX_HOP: usize = 1 << 14;

#[derive(Deserialize)]
pub struct DacConfig {
    downsampling_ratios: Vec<Dimension>,
    decoder_hidden_size: Dimension,
    pub(super) n_codebooks: Dimension,
    pub(super) codebook_size: Dimension,
    codebook_dim: Dimension,
    pub(super) sampling_rate: Dimension,
}

pub struct Dac {
    pub(super) config: DacConfig,
    codebooks: Vec<(Tensor<2>, Linear)>,
    first: Convolution,
    blocks: Vec<Block>,
    last: Unit,
}

struct Block {
    /// Makes `stride` rows from each two neighbours.
    widening: Unit,
    stride: usize,
    residuals: Vec<[Unit; 2]>,
}

/// The snake activation, `x + sin²(αx) / α`, and then a convolution.
struct Unit {
    alpha: Tensor<2>,
    inverse: Tensor<2>,
    convolution: Convolution,
}

impl DacConfig {
    pub fn new(config: &Value) -> Result<Self> {
        if config["model_type"] != "dac" {
            return Err(Error::argument("dac_model_id", "it must be a DAC model, as transformers saves it"));
        }
        let defaults = json!({
            "downsampling_ratios": [2, 4, 8, 8], "decoder_hidden_size": 1536, "n_codebooks": 9, "codebook_size": 1024,
            "codebook_dim": 8, "sampling_rate": 16_000,
        });
        let own: Self = parse(&with_defaults(config, defaults))?;
        match own.downsampling_ratios.iter().all(|ratio| ratio.0.is_multiple_of(2))
            && own.hop_length() <= MAX_HOP
        {
            true => Ok(own),
            false => Err(Error::Unsupported(format!(
                "a DAC's strides must be even, and make at most {MAX_HOP} samples a frame"
            ))),
        }
    }

    /// The samples of a frame.
    pub(super) fn hop_length(&self) -> usize {
        self.downsampling_ratios.iter().fold(1, |product, ratio| product.saturating_mul(ratio.0))
    }

    pub fn load(self, root: &Weights) -> Result<Dac> {
        let (model, inputs, dim) = (
            root.at("decoder"),
            root.rows_of("quantizer.quantizers.0.out_proj.weight")?,
            self.codebook_dim.0,
        );
        let codebook = |index| {
            let weights = root.at("quantizer.quantizers").at(index);
            let projection = weights
                .at("out_proj")
                .linear_from_values(&weights.values("out_proj.weight", &[inputs, dim])?, dim)?;
            Ok((weights.dense_matrix("codebook.weight", self.codebook_size.0, dim)?, projection))
        };
        let width = |blocks: usize| (self.decoder_hidden_size.0 >> blocks).max(1);
        let strides = self.downsampling_ratios.iter().rev().enumerate();
        let blocks = strides.map(|(index, stride)| {
            Block::load(&model.at("block").at(index), [width(index), width(index + 1)], stride.0)
        });
        let narrowest = width(self.downsampling_ratios.len());
        Ok(Dac {
            codebooks: (0..self.n_codebooks.0).map(codebook).collect::<Result<_>>()?,
            first: Convolution::load(&model.at("conv1"), [inputs, width(0)], [TAPS, 1])?,
            blocks: blocks.collect::<Result<_>>()?,
            last: Unit::new(
                &model.at("snake1"),
                narrowest,
                Convolution::load(&model.at("conv2"), [narrowest, 1], [TAPS, 1])?,
            )?,
            config: self,
        })
    }
}

impl Unit {
    fn new(snake: &Weights, width: usize, convolution: Convolution) -> Result<Self> {
        let alpha = snake.values("alpha", &[width])?;
        let inverse = snake.upload(alpha.iter().map(|alpha| (alpha + 1e-9).recip()).collect(), width);
        Ok(Self { alpha: snake.upload(alpha, width), inverse, convolution })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let wave = (x.clone() * self.alpha.clone()).sin();
        self.convolution.forward_1d(wave.clone() * wave * self.inverse.clone() + x, backend)
    }
}

impl Block {
    fn load(weights: &Weights, [inputs, width]: [usize; 2], stride: usize) -> Result<Self> {
        // A transposed convolution is a plain one over two rows, with an output for each place between them.
        let (layer, mut matrix) = (weights.at("conv_t1"), Vec::new());
        let stored = layer.values("weight", &[inputs, width, 2 * stride])?;
        for (place, output) in (0..stride * width).map(|row| (row / width, row % width)) {
            for tap in [place + stride, place] {
                matrix.extend(stored[output * 2 * stride + tap..].iter().step_by(width * 2 * stride));
            }
        }
        let bias = layer.bias(&[width])?.map(|bias| bias.repeat(stride));
        let widening =
            Convolution::from_linear(layer.linear_with_bias(&matrix, 2 * inputs, bias.as_deref())?, [2, 1]);
        let residual = |(number, dilation): (usize, usize)| {
            let weights = weights.at(format!("res_unit{number}"));
            let convolution = |name, taps| Convolution::load(&weights.at(name), [width; 2], [taps, 1]);
            Ok([
                Unit::new(&weights.at("snake1"), width, convolution("conv1", TAPS)?.with_dilation(dilation))?,
                Unit::new(&weights.at("snake2"), width, convolution("conv2", 1)?)?,
            ])
        };
        Ok(Self {
            widening: Unit::new(
                &weights.at("snake1"),
                inputs,
                widening.with_padding(Padding::Explicit([[1, 1], [0; 2]])),
            )?,
            stride,
            residuals: (1..).zip(DILATIONS).map(residual).collect::<Result<_>>()?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let (x, stride) = (self.widening.forward(x, backend), self.stride);
        let [rows, width] = x.dims();
        let x = x.reshape([rows * stride, width / stride]).narrow(0, stride / 2, (rows - 1) * stride);
        self.residuals
            .iter()
            .fold(x, |x, [first, second]| second.forward(first.forward(x.clone(), backend), backend) + x)
    }
}

impl Dac {
    /// Each frame has a code of each codebook.
    pub(super) fn decode(
        &self,
        frames: &[Vec<u32>],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<f32>> {
        let (hop, margin, mut samples) = (self.config.hop_length(), self.reach(), Vec::new());
        for first in (0..frames.len()).step_by(CHUNK) {
            still_wanted()?;
            let (start, end) = (first.saturating_sub(margin), frames.len().min(first + CHUNK));
            let seen = &frames[start..frames.len().min(end + margin)];
            let term = |book: usize| {
                let (table, projection) = &self.codebooks[book];
                projection.forward(backend.gather(table, seen.iter().map(|frame| frame[book] as usize)))
            };
            let x = self
                .first
                .forward_1d((1..self.codebooks.len()).map(term).fold(term(0), Tensor::add), backend);
            let x =
                self.last.forward(self.blocks.iter().fold(x, |x, block| block.forward(x, backend)), backend);
            samples.extend(
                &backend.download(backend.activate(Activation::Tanh, x, None))?
                    [(first - start) * hop..(end - start) * hop],
            );
        }
        Ok(samples)
    }

    /// How many frames on either side a sample depends on.
    fn reach(&self) -> usize {
        let of_residuals = TAPS / 2 * DILATIONS.iter().sum::<usize>();
        TAPS / 2
            + self
                .blocks
                .iter()
                .rev()
                .fold(TAPS / 2, |later, block| (later + of_residuals).div_ceil(block.stride) + 1)
    }
}
