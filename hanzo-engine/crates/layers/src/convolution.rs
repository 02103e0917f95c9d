//! Convolutions, as rows that are gathered and then multiplied, so that they run on the same kernels as all else.

use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::transposed;
use crate::weights::{Linear, Weights};

/// About how many values are gathered at once.
const BAND_VALUES: usize = 4 << 20;

/// A row of channels for each place, line after line. A sequence is one place wide.
#[derive(Clone)]
pub struct FeatureMap {
    pub values: Tensor<2>,
    pub width: usize,
}

/// Sizes are given down and then across.
pub struct Convolution {
    filter: Filter,
    kernel: [usize; 2],
    stride: [usize; 2],
    dilation: usize,
    padding: Padding,
}

enum Filter {
    Dense(Linear),
    /// Each channel alone. There is a row of weights for each tap, and perhaps one of biases.
    Depthwise(Box<(Tensor<2>, Option<Tensor<2>>)>),
}

#[derive(Clone, Copy)]
pub enum Padding {
    /// Half of the kernel on each side.
    Symmetric,
    /// TensorFlow's: as little as covers the input, with the greater part after it.
    Same,
    /// For each direction, before and after.
    Explicit([[usize; 2]; 2]),
}

impl FeatureMap {
    pub fn height(&self) -> usize {
        self.values.dims()[0] / self.width
    }

    pub fn map(self, change: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Self {
        Self { values: change(self.values), ..self }
    }

    /// Each place of the result repeats the nearest.
    pub fn resize_nearest(&self, [height, width]: [usize; 2], backend: &dyn Backend) -> Self {
        let own_height = self.height();
        let nearest = |at: usize| {
            (at / width * own_height / height * self.width + at % width * self.width / width) as u32
        };
        Self {
            values: backend.gather_padded(&self.values, &Vec::from_iter((0..height * width).map(nearest))),
            width,
        }
    }

    /// A row for each line, which has all the places of one channel before those of the next.
    pub fn flatten_channel_major(self) -> Tensor<2> {
        let (height, [_, channels]) = (self.height(), self.values.dims());
        self.values.reshape([height, self.width, channels]).swap_dims(1, 2).flatten(1, 2)
    }
}

impl Convolution {
    pub fn load(weights: &Weights, [inputs, outputs]: [usize; 2], kernel: [usize; 2]) -> Result<Self> {
        let taps = kernel[0] * kernel[1];
        let stored = weights.values("weight", &[outputs, inputs, kernel[0], kernel[1]])?;
        let by_tap = Vec::from_iter(stored.chunks(inputs * taps).flat_map(|output| transposed(output, taps)));
        Ok(Self::from_linear(weights.linear_from_values(&by_tap, taps * inputs)?, kernel))
    }

    /// The inputs of `layer` are all the channels of one tap, and then those of the next.
    pub fn from_linear(layer: Linear, kernel: [usize; 2]) -> Self {
        Self::new(Filter::Dense(layer), kernel)
    }

    pub fn depthwise(weights: &Weights, channels: usize, kernel: [usize; 2]) -> Result<Self> {
        let stored = weights.values("weight", &[channels, kernel[0], kernel[1]])?;
        let taps = weights.upload(transposed(&stored, kernel[0] * kernel[1]), channels);
        let bias = weights.bias(&[channels])?.map(|bias| weights.upload(bias, channels));
        Ok(Self::new(Filter::Depthwise(Box::new((taps, bias))), kernel))
    }

    fn new(filter: Filter, kernel: [usize; 2]) -> Self {
        Self { filter, kernel, stride: [1; 2], dilation: 1, padding: Padding::Symmetric }
    }

    pub fn with_stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    pub fn with_dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    pub fn with_padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    pub fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> FeatureMap {
        let (size, [_, channels], taps) =
            ([x.height(), x.width], x.values.dims(), self.kernel[0] * self.kernel[1]);
        let [(above, height), (left, width)] = [0, 1].map(|axis| self.padding_and_len(axis, size[axis]));
        let gather = |places: Range<usize>, taps: Range<usize>| {
            let mut rows = Vec::with_capacity(places.len() * taps.len());
            for place in places {
                rows.extend(taps.clone().map(|tap| {
                    let down = place / width * self.stride[0] + tap / self.kernel[1] * self.dilation;
                    let across = place % width * self.stride[1] + tap % self.kernel[1] * self.dilation;
                    let (down, across) = (down.wrapping_sub(above), across.wrapping_sub(left));
                    if down < size[0] && across < size[1] {
                        (down * size[1] + across) as u32
                    } else {
                        u32::MAX
                    }
                }));
            }
            backend.gather_padded(&x.values, &rows)
        };
        let convolve = |places: Range<usize>| match &self.filter {
            Filter::Dense(layer) => {
                layer.forward(gather(places.clone(), 0..taps).reshape([places.len(), taps * channels]))
            }
            Filter::Depthwise(filter) => {
                let (weights, bias) = &**filter;
                let term = |tap| gather(places.clone(), tap..tap + 1) * weights.clone().narrow(0, tap, 1);
                (1..taps).map(term).chain(bias.clone()).fold(term(0), Tensor::add)
            }
        };
        let (count, band) = (height * width, BAND_VALUES.div_ceil(taps * channels));
        let bands = (0..count).step_by(band).map(|first| convolve(first..count.min(first + band)));
        FeatureMap { values: Tensor::cat(bands.collect(), 0), width }
    }

    /// The same along a sequence.
    pub fn forward_1d(&self, values: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.forward(&FeatureMap { values, width: 1 }, backend).values
    }

    /// How much padding goes before an input of this length, and the length of the output.
    fn padding_and_len(&self, axis: usize, len: usize) -> (usize, usize) {
        let (reach, stride) = ((self.kernel[axis] - 1) * self.dilation, self.stride[axis]);
        let [before, after] = match self.padding {
            Padding::Symmetric => [reach / 2; 2],
            Padding::Same => {
                let total = reach.saturating_sub((len - 1) % stride);
                [total / 2, total.div_ceil(2)]
            }
            Padding::Explicit(all) => all[axis],
        };
        (before, (before + len + after).saturating_sub(reach + 1) / stride + 1)
    }
}
