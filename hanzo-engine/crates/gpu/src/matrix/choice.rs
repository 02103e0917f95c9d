//! Chooses a matmul's kernel: the fastest for its number of tokens that has passed its self-check.

use std::fmt;

use hanzo_engine_cpu::{DType, MatrixSource};

use super::cooperative::CooperativeTiling;
use super::format::{Format, TILE_ROWS};
use super::portable::{MANY_TOKENS, TEAMS};
use super::tiling::{InputPath, OCTET, Tiling};
use super::{LinearSource, integer_dot};
use crate::ptx::LANES;
use crate::self_check::{FastKernel, exact_noise, relative_error};
use crate::{Error, Gpu};

/// Up to this many tokens, a matmul is bound by reading its weights, and does not need cooperative matrices.
const MAX_DECODE_TOKENS: usize = 8;

/// A matmul kernel, with its compile-time shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MatmulKernel {
    /// The portable kernel for decoding, with the tokens that share one read of the weights.
    FewTokens(usize),
    /// The portable kernel for prefill.
    ManyTokens,
    /// The kernel on integer dot products, with the tokens that share one read of the weights.
    IntegerDot(usize),
    Cooperative(CooperativeTiling),
    Ptx(Tiling),
}

impl MatmulKernel {
    /// The tokens that one cube computes.
    pub(super) fn cube_tokens(self) -> usize {
        match self {
            Self::FewTokens(batch) | Self::IntegerDot(batch) => batch,
            Self::ManyTokens => MANY_TOKENS,
            Self::Cooperative(tiling) => tiling.tokens,
            Self::Ptx(tiling) => tiling.octets * OCTET,
        }
    }

    /// The tiles of weights that one cube computes.
    pub(super) fn cube_tiles(self) -> usize {
        match self {
            Self::FewTokens(_) | Self::IntegerDot(_) => 1,
            Self::ManyTokens => TEAMS,
            Self::Cooperative(tiling) => tiling.rows / TILE_ROWS,
            Self::Ptx(tiling) => tiling.cube_tiles(),
        }
    }

    pub(super) fn cube_units(self) -> usize {
        match self {
            Self::FewTokens(_) | Self::ManyTokens | Self::IntegerDot(_) => TEAMS * LANES,
            Self::Cooperative(tiling) => tiling.instruction.units,
            Self::Ptx(tiling) => tiling.warps * LANES,
        }
    }
}

/// No two kernels are described alike, since a verdict is cached under the description.
impl fmt::Display for MatmulKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FewTokens(_) | Self::ManyTokens => f.write_str("F32")?,
            Self::IntegerDot(_) => f.write_str("integer dot products")?,
            Self::Cooperative(tiling) => tiling.instruction.fmt(f)?,
            Self::Ptx(Tiling { inputs: InputPath::Warpgroup, .. }) => f.write_str("wgmma")?,
            Self::Ptx(_) => f.write_str("mma")?,
        }
        write!(f, ", in tiles of {}x{}", self.cube_tiles() * TILE_ROWS, self.cube_tokens())
    }
}

impl Gpu {
    /// The kernel for a matmul of `tokens` tokens. `tiles` is the size of a plain matmul's weights, and `None`
    /// for a grouped GEMM, which the PTX kernels cannot do.
    pub(super) fn choose_matmul(&self, format: Format, tokens: usize, tiles: Option<usize>) -> MatmulKernel {
        let batch = if tokens == 1 { 1 } else { 4 };
        let portable = if tokens <= 16 { MatmulKernel::FewTokens(batch) } else { MatmulKernel::ManyTokens };
        // Weights are kept in F32 only where full precision is wanted.
        if format.dtype == DType::F32 {
            return portable;
        }
        let ptx = || {
            let (tensor_cores, tiles) = self.features.ptx.zip(tiles)?;
            let few_tokens = Tiling::for_few_tokens(format, tokens).map(MatmulKernel::Ptx);
            few_tokens.or_else(|| self.tuned_ptx(tensor_cores, tokens * tiles))
        };
        let for_any_api = || {
            if tokens > MAX_DECODE_TOKENS {
                return self.tuned_cooperative(tokens);
            }
            (self.features.has_integer_dot && integer_dot::supports(format))
                .then_some(MatmulKernel::IntegerDot(batch))
        };
        let passes = |&kernel: &MatmulKernel| self.matmul_passes(format.dtype, kernel);
        ptx().filter(passes).or_else(|| for_any_api().filter(passes)).unwrap_or(portable)
    }

    pub(super) fn matmul_passes(&self, dtype: DType, kernel: MatmulKernel) -> bool {
        self.passes_self_check(FastKernel::Matmul(dtype, kernel), || self.matmul_error(dtype, kernel))
    }

    /// Runs `kernel` beside a portable one, as a plain matmul and as a grouped GEMM, on sizes that do not fill
    /// its tiles. Every other token is far beyond the range of F16.
    fn matmul_error(&self, dtype: DType, kernel: MatmulKernel) -> Result<f32, Error> {
        const EXPERTS: usize = 3;
        const ROWS: usize = 50;
        const COLUMNS: usize = 768;
        const REFERENCE: MatmulKernel = MatmulKernel::FewTokens(4);

        let weights = dtype.test_weights(&exact_noise(1, EXPERTS * ROWS * COLUMNS));
        let bias = exact_noise(2, ROWS);
        let layer = |bytes| LinearSource {
            matrix: MatrixSource::new(dtype, COLUMNS, bytes),
            dtype,
            bias: Some(&bias),
        };
        let fused =
            self.load_fused(&Vec::from_iter(weights.chunks(weights.len() / EXPERTS).map(layer)), 1)?;

        let tokens = kernel.cube_tokens() + 3;
        let mut inputs = exact_noise(3, tokens * COLUMNS);
        for value in inputs.chunks_mut(COLUMNS).step_by(2).flatten() {
            *value *= (1 << 20) as f32;
        }
        let x = self.upload(inputs);
        let expert_ids = self.upload(Vec::from_iter((0..tokens as u32).flat_map(|token| [token % 2, 2])));

        let run = |running: MatmulKernel| {
            let mut outputs = self.launch_matmul(running, &x, None, &fused, None);
            if !matches!(kernel, MatmulKernel::Ptx(_)) {
                outputs.push(self.grouped_gemm_with(running, &x, &expert_ids, &fused));
            }
            outputs.into_iter().map(|output| self.download(output)).collect::<Result<Vec<Vec<f32>>, _>>()
        };
        let expected = run(REFERENCE)?.concat();
        Ok(relative_error(&run(kernel)?.concat(), &expected, ROWS))
    }
}
