//! One- and two-dimensional convolutions, dense and depthwise.
//!
//! A dense one is computed by im2col: the inputs under the kernel are gathered into a row for each output position, and
//! those rows go through a linear layer, on the same matmul kernels as all else. Pairs of sizes are `[height, width]`.

use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::weights::{Linear, Weights};

/// About how many values are gathered at once, which bounds the memory that im2col takes.
const MAX_GATHERED_VALUES: usize = 4 << 20;

/// The row index for which [`Backend::gather_padded`] gives zeros.
const PADDING_ROW: u32 = u32::MAX;

/// A channels-last image: a row of `values` for each position, in row-major order. A sequence has a width of one.
#[derive(Clone)]
pub struct FeatureMap {
    pub values: Tensor<2>,
    pub width: usize,
}

impl FeatureMap {
    pub fn height(&self) -> usize {
        self.values.dims()[0] / self.width
    }

    pub fn map(self, change: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Self {
        Self { values: change(self.values), ..self }
    }

    pub fn resize_nearest(&self, [height, width]: [usize; 2], backend: &dyn Backend) -> Self {
        let source_height = self.height();
        let mut sources = Vec::with_capacity(height * width);
        for y in 0..height {
            let source_y = y * source_height / height;
            sources.extend((0..width).map(|x| (source_y * self.width + x * self.width / width) as u32));
        }
        Self { values: backend.gather_padded(&self.values, &sources), width }
    }

    /// Reshapes to `[height, channels × width]`, where a row has all of one channel before the next channel.
    pub fn flatten_channel_major(self) -> Tensor<2> {
        let height = self.height();
        let [_, channels] = self.values.dims();
        self.values.reshape([height, self.width, channels]).swap_dims(1, 2).flatten(1, 2)
    }
}

pub struct Convolution {
    filter: Filter,
    kernel_size: [usize; 2],
    stride: [usize; 2],
    dilation: usize,
    padding: Padding,
}

enum Filter {
    Dense(Linear),
    Depthwise(Box<DepthwiseFilter>),
}

/// Convolves each channel alone.
struct DepthwiseFilter {
    /// `[tap, channel]`.
    weights: Tensor<2>,
    bias: Tensor<2>,
}

impl DepthwiseFilter {
    fn load(weights: &Weights, channels: usize, [height, width]: [usize; 2]) -> Result<Box<Self>> {
        let stored = weights.values("weight", &[channels, height, width])?;
        let bias = weights.bias(&[channels])?.unwrap_or_else(|| vec![0.0; channels]);
        Ok(Box::new(Self {
            weights: weights.upload(transposed(&stored, height * width), channels),
            bias: weights.upload(bias, channels),
        }))
    }
}

#[derive(Clone, Copy)]
pub enum Padding {
    /// Half of the kernel on each side.
    Symmetric,
    /// TensorFlow's `SAME`: as little as covers the input, with the greater part after it.
    Same,
    /// `[[top, bottom], [left, right]]`.
    Explicit([[usize; 2]; 2]),
}

/// How a convolution's output lies over its input, along one axis.
#[derive(Clone, Copy)]
struct AxisLayout {
    padding_before: usize,
    output_len: usize,
}

impl Convolution {
    /// Loads a dense convolution, with a stride of one and symmetric padding.
    pub fn load(
        weights: &Weights,
        [in_channels, out_channels]: [usize; 2],
        kernel_size: [usize; 2],
    ) -> Result<Self> {
        let taps = kernel_size[0] * kernel_size[1];
        let stored =
            weights.values("weight", &[out_channels, in_channels, kernel_size[0], kernel_size[1]])?;
        let channels_last =
            Vec::from_iter(stored.chunks(in_channels * taps).flat_map(|filter| transposed(filter, taps)));
        Ok(Self::from_linear(weights.linear_from_values(&channels_last, taps * in_channels)?, kernel_size))
    }

    /// The inputs of `layer` must be all the channels of the first tap, then those of the second, and so on.
    pub fn from_linear(layer: Linear, kernel_size: [usize; 2]) -> Self {
        Self::new(Filter::Dense(layer), kernel_size)
    }

    pub fn depthwise(weights: &Weights, channels: usize, kernel_size: [usize; 2]) -> Result<Self> {
        Ok(Self::new(Filter::Depthwise(DepthwiseFilter::load(weights, channels, kernel_size)?), kernel_size))
    }

    /// Loads a depthwise convolution, and folds `output × scale + shift` into it. Each is a row of channels.
    pub fn depthwise_with_affine(
        weights: &Weights,
        kernel_size: [usize; 2],
        [scale, shift]: [Tensor<2>; 2],
    ) -> Result<Self> {
        let [_, channels] = scale.dims();
        let mut filter = DepthwiseFilter::load(weights, channels, kernel_size)?;
        filter.weights = filter.weights * scale.clone();
        filter.bias = filter.bias * scale + shift;
        Ok(Self::new(Filter::Depthwise(filter), kernel_size))
    }

    fn new(filter: Filter, kernel_size: [usize; 2]) -> Self {
        Self { filter, kernel_size, stride: [1; 2], dilation: 1, padding: Padding::Symmetric }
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
        let [_, channels] = x.values.dims();
        let layout = [self.layout(0, x.height()), self.layout(1, x.width)];
        let positions = layout[0].output_len * layout[1].output_len;
        let values = match &self.filter {
            Filter::Depthwise(filter) => {
                let input_rows = self.input_rows(x, layout, 0..positions);
                backend.depthwise_conv(&x.values, &input_rows, filter.weights.clone(), filter.bias.clone())
            }
            Filter::Dense(layer) if self.is_pointwise(layout, x) => layer.forward(x.values.clone()),
            Filter::Dense(layer) => {
                let row_len = self.taps() * channels;
                let band_len = MAX_GATHERED_VALUES.div_ceil(row_len);
                let mut bands = Vec::new();
                for start in (0..positions).step_by(band_len) {
                    let band = start..positions.min(start + band_len);
                    let gathered =
                        backend.gather_padded(&x.values, &self.input_rows(x, layout, band.clone()));
                    bands.push(layer.forward(gathered.reshape([band.len(), row_len])));
                }
                Tensor::cat(bands, 0)
            }
        };
        FeatureMap { values, width: layout[1].output_len }
    }

    /// Convolves a sequence, which has a row of channels for each time step.
    pub fn forward_1d(&self, values: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.forward(&FeatureMap { values, width: 1 }, backend).values
    }

    fn taps(&self) -> usize {
        self.kernel_size[0] * self.kernel_size[1]
    }

    fn layout(&self, axis: usize, input_len: usize) -> AxisLayout {
        // The distance from the kernel's first tap to its last.
        let extent = (self.kernel_size[axis] - 1) * self.dilation;
        let stride = self.stride[axis];
        let [before, after] = match self.padding {
            Padding::Symmetric => [extent / 2; 2],
            Padding::Same => {
                let total = extent.saturating_sub((input_len - 1) % stride);
                [total / 2, total.div_ceil(2)]
            }
            Padding::Explicit(by_axis) => by_axis[axis],
        };
        let output_len = (before + input_len + after).saturating_sub(extent + 1) / stride + 1;
        AxisLayout { padding_before: before, output_len }
    }

    /// Whether each output position reads the same position of `x`, and no other.
    fn is_pointwise(&self, [vertical, horizontal]: [AxisLayout; 2], x: &FeatureMap) -> bool {
        let keeps_shape = [vertical.output_len, horizontal.output_len] == [x.height(), x.width];
        self.taps() == 1 && self.stride == [1; 2] && keeps_shape
    }

    /// For each output position, the row of `x` that lies under each tap.
    fn input_rows(
        &self,
        x: &FeatureMap,
        [vertical, horizontal]: [AxisLayout; 2],
        positions: Range<usize>,
    ) -> Vec<u32> {
        let height = x.height();
        let mut rows = Vec::with_capacity(positions.len() * self.taps());
        for position in positions {
            let top = position / horizontal.output_len * self.stride[0];
            let left = position % horizontal.output_len * self.stride[1];
            for tap_row in 0..self.kernel_size[0] {
                // A coordinate in the leading padding wraps round, and so fails the same test as one in the trailing padding.
                let row = (top + tap_row * self.dilation).wrapping_sub(vertical.padding_before);
                rows.extend((0..self.kernel_size[1]).map(|tap_column| {
                    let column = (left + tap_column * self.dilation).wrapping_sub(horizontal.padding_before);
                    if row < height && column < x.width {
                        (row * x.width + column) as u32
                    } else {
                        PADDING_ROW
                    }
                }));
            }
        }
        rows
    }
}

/// The transpose of a row-major matrix that has `columns` columns.
pub fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
