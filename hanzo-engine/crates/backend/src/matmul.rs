//! Weight matrices: how they are described to a backend, and the matmuls that run on them once loaded.
//!
//! A *grouped* layer is several matrices of one shape, of which each input row uses only some: the experts of a
//! mixture-of-experts layer, or the per-head projections of latent attention. It runs as a grouped GEMM.

use std::borrow::Cow;
use std::ops::Range;

use burn::tensor::{Int, Tensor, TensorData};
use hanzo_engine_cpu::{Activation, DType, MatrixSource};

use crate::Backend;

/// A linear layer that is yet to be loaded.
pub struct LinearSource<'a> {
    /// The weight as it is stored, of shape `[outputs, inputs]`.
    pub matrix: MatrixSource<'a>,
    /// The type to keep the weight in. The backend converts or quantizes it if it is stored in another.
    pub dtype: DType,
    pub bias: Option<&'a [f32]>,
}

/// A grouped layer that is yet to be loaded.
pub struct GroupedSource<'a> {
    /// One weight per group, all of the same shape.
    pub matrices: Vec<MatrixSource<'a>>,
    /// The type to keep the weights in.
    pub dtype: DType,
    /// The biases of all groups, concatenated.
    pub bias: Option<&'a [f32]>,
}

impl GroupedSource<'_> {
    /// Describes each group as a linear layer of its own.
    pub(crate) fn groups(&self) -> Vec<LinearSource<'_>> {
        let rows = self.matrices[0].rows();
        let as_linear = |(group, &matrix)| {
            let bias = self.bias.map(|biases| &biases[group * rows..][..rows]);
            LinearSource { matrix, dtype: self.dtype, bias }
        };
        self.matrices.iter().enumerate().map(as_linear).collect()
    }
}

/// An order for the equal parts of a row, for [`Backend::permute_columns`].
pub struct ColumnOrder {
    pub(crate) on_host: Vec<u32>,
    pub(crate) on_device: Tensor<1, Int>,
}

impl ColumnOrder {
    pub fn new(order: &[usize], backend: &dyn Backend) -> Self {
        let indices: Vec<_> = order.iter().map(|&part| part as i32).collect();
        Self {
            on_host: order.iter().map(|&part| part as u32).collect(),
            on_device: Tensor::from_data(TensorData::from(&indices[..]), &backend.device()),
        }
    }
}

/// The groups that the rows of a grouped matmul's input use: the same number for each row, row after row.
#[derive(Clone)]
pub enum GroupIds {
    OnHost(Vec<u32>),
    /// Ids that a GPU computed, and that the host need not wait for.
    OnDevice(Box<Tensor<1, Int>>),
}

impl GroupIds {
    /// The ids on the host. This waits for a GPU that has them, and panics if that GPU has failed.
    pub fn to_host(&self) -> Cow<'_, [u32]> {
        match self {
            Self::OnHost(ids) => ids.into(),
            Self::OnDevice(ids) => ids.to_data().iter::<u32>().collect(),
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::OnHost(ids) => ids.len(),
            Self::OnDevice(ids) => ids.dims()[0],
        }
    }
}

/// Loaded linear layers that read the same input.
pub trait Matrices: Send + Sync {
    /// Returns `x × Wᵀ + bias` for each layer.
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>>;

    /// [`Backend::activate`] followed by [`matmul`](Self::matmul). A backend may fuse the two.
    fn activate_and_matmul(
        &self,
        backend: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        multiplier: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.matmul(backend.activate(activation, x, multiplier))
    }

    /// Dequantizes `rows` of the first layer's weight: an embedding lookup.
    fn gather_rows(&self, rows: &[u32]) -> Tensor<2>;

    /// Reads this range of the weights' bytes into the CPU's cache. Does nothing on other devices.
    fn prefetch(&self, _bytes: Range<usize>) {}
}

/// Loaded grouped layers that read the same input.
pub trait GroupedMatrices: Send + Sync {
    /// Multiplies each row of `x` by the groups that were chosen for it.
    ///
    /// The result has a tensor for each layer, with one row per entry of `group_ids`.
    fn grouped_matmul(&self, x: Tensor<2>, group_ids: &GroupIds) -> Vec<Tensor<2>>;
}
