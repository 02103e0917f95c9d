//! Cooperative matrices: the tensor cores of Vulkan, Metal and CUDA, behind one interface.
//!
//! A plane multiplies two *fragments* of F16 and adds the result to a fragment of F32 sums. Which lane holds
//! which element is the driver's secret, so fragments are only loaded from memory and stored to it.

use cubecl::client::Client;
use cubecl::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

pub(crate) type Halves = Vector<f16, Const<4>>;

/// The planes of a cube that multiply.
pub(crate) const PLANES: usize = 4;
/// The alignment of shared memory that fragments are loaded from, in bytes. CUDA needs the most.
pub(crate) const ALIGNMENT: usize = 32;

/// A device's instruction, which multiplies `m × k` by `k × n`. Each size is 8 or 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CooperativeMatrices {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The units in a cube: enough for [`PLANES`] of the device's widest planes. A driver that compiles a
    /// kernel for narrower planes gives it more of them, and those only help to move data.
    pub units: usize,
}

impl CooperativeMatrices {
    /// The largest instruction that the kernels can use, if the device has one.
    pub fn of(client: &Client) -> Option<Self> {
        let hardware = &client.properties().hardware;
        let units = PLANES * hardware.plane_size_max as usize;
        let [half, single] = [FloatKind::F16, FloatKind::F32].map(ElemType::Float);
        let is_usable = |config: &&MmaConfig| {
            [config.a_type, config.b_type, config.cd_type] == [half, half, single]
                && [config.m, config.n, config.k].iter().all(|size| matches!(size, 8 | 16))
        };
        let configs = client.features().matmul.cmma.iter().filter(is_usable);
        let best = configs.max_by_key(|config| config.m * config.n * config.k)?;
        let [m, n, k] = [best.m, best.n, best.k].map(|size| size as usize);
        (units <= hardware.max_units_per_cube as usize).then_some(Self { m, n, k, units })
    }
}

impl std::fmt::Display for CooperativeMatrices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cooperative matrices of {}x{}x{}", self.m, self.n, self.k)
    }
}

/// The index of this unit's plane in its cube.
///
/// CubeCL's `PLANE_POS` and `PLANE_DIM` make invalid SPIR-V. This takes a plane to be consecutive units, and the self-check
/// rejects a kernel on a device where it is not.
#[cube]
pub(crate) fn plane_index() -> usize {
    let first = plane_broadcast(UNIT_POS, 0u32);
    (first / (plane_max(UNIT_POS) + 1 - first)) as usize
}

/// Loads an `m × k` fragment. It starts at vector `at`, and its rows are `stride` vectors apart.
#[cube]
pub(crate) fn load_a(
    source: &[Halves],
    at: usize,
    #[comptime] stride: usize,
    #[comptime] shape: CooperativeMatrices,
) -> Matrix<f16> {
    load(source, at, stride, MatrixIdent::A, MatrixLayout::RowMajor, shape)
}

/// Loads a `k × n` fragment. It starts at vector `at`, and its rows, or with `ColMajor` its columns, are
/// `stride` vectors apart.
#[cube]
pub(crate) fn load_b(
    source: &[Halves],
    at: usize,
    #[comptime] stride: usize,
    #[comptime] layout: MatrixLayout,
    #[comptime] shape: CooperativeMatrices,
) -> Matrix<f16> {
    load(source, at, stride, MatrixIdent::B, layout, shape)
}

#[cube]
fn load(
    source: &[Halves],
    at: usize,
    #[comptime] stride: usize,
    #[comptime] operand: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] shape: CooperativeMatrices,
) -> Matrix<f16> {
    let mut fragment = Matrix::<f16>::from_value(operand, shape.m, shape.n, shape.k, layout, f16::new(0.0));
    cmma::load(&mut fragment, &source[at..at + 1], comptime![4 * stride as u32]);
    fragment
}

/// An `m × n` fragment of sums, all zero.
#[cube]
pub(crate) fn zero_sums(#[comptime] shape: CooperativeMatrices) -> Matrix<f32> {
    let layout = MatrixLayout::Undefined;
    Matrix::<f32>::from_value(MatrixIdent::Accumulator, shape.m, shape.n, shape.k, layout, 0.0)
}

/// Stores a fragment of sums from `at` on, with its rows `stride` floats apart.
#[cube]
pub(crate) fn store_sums(target: &mut [f32], at: usize, #[comptime] stride: usize, sums: &Matrix<f32>) {
    cmma::store(&mut target[at..at + 1], sums, comptime![stride as u32], MatrixLayout::RowMajor);
}
