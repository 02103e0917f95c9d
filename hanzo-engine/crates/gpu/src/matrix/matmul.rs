//! The entry points of matmul and the embedding lookup, which choose a kernel and launch it.

use cubecl::server::Handle;
use hanzo_engine_cpu::{Activation, DType};

use super::format::CHUNK;
use super::portable::{self, MANY_TOKENS, TEAMS};
use super::rounding::{OCTET_VECTORS, round_inputs};
use super::tiling::{InputPath, OCTET, Tiling};
use super::unpack::MatmulShapeLaunch;
use super::{FusedMatrices, Matrices, Piece, tensor_core_mma, tensor_core_wgmma};
use crate::launch::{arg, cubes, units, words};
use crate::ptx::LANES;
use crate::{Gpu, bounds};

const UNITS: usize = 128;

/// An activation to apply to a matmul's input first, and optionally a factor for each input. This fuses the
/// gate of an MLP into its down projection.
pub type InputActivation<'a> = Option<(Activation, Option<&'a Handle>)>;

impl Gpu {
    /// Computes `x Wᵀ + bias` for each matrix `W`. `x` is `[tokens, columns]`. Each result is
    /// `[tokens, rows]`, and comes with its number of rows.
    pub fn matmul(
        &self,
        x: &Handle,
        input_activation: InputActivation,
        matrices: &Matrices,
    ) -> Vec<(Handle, usize)> {
        let mut outputs = Vec::new();
        for fused in &matrices.0 {
            let tiling = self.tensor_core_tiling(fused, words(x) / fused.columns);
            outputs.extend(self.fused_matmul(x, input_activation, fused, tiling));
        }
        outputs
    }

    /// The tiling for these matrices, or `None` if they need the portable kernels.
    fn tensor_core_tiling(&self, fused: &FusedMatrices, tokens: usize) -> Option<Tiling> {
        let tensor_cores = self.tensor_cores?;
        if fused.format.dtype == DType::F32 || !fused.columns.is_multiple_of(4) {
            return None;
        }
        Some(Tiling::choose(tensor_cores, fused.format, tokens, fused.pieces[0].tiles.len(), fused.columns))
    }

    fn fused_matmul(
        &self,
        x: &Handle,
        input_activation: InputActivation,
        fused: &FusedMatrices,
        mut tiling: Option<Tiling>,
    ) -> Vec<(Handle, usize)> {
        let tokens = bounds::rows("inputs", words(x), fused.columns);
        let factors = input_activation.and_then(|(_, factors)| factors);
        bounds::factors(words(x), factors.map(words));
        if tiling.is_some() {
            for buffer in std::iter::once(x).chain(factors) {
                bounds::vector_aligned(buffer.offset_start.unwrap_or(0));
            }
        }
        let x = match (&mut tiling, input_activation) {
            (None | Some(Tiling { inputs: InputPath::Raw, .. }), None) => x.clone(),
            (None, Some((activation, factors))) => self.activate(activation, x, factors),
            (Some(tiling), _) => {
                // The kernel that rounds the inputs is also the one that applies the activation.
                if tiling.inputs == InputPath::Raw {
                    tiling.inputs = InputPath::Rounded;
                }
                self.round_inputs(x, input_activation, fused, *tiling)
            }
        };
        let (starts, len) = Self::aligned_offsets(fused.rows.iter().map(|rows| rows * tokens));
        let out = self.empty(len);
        for piece in &fused.pieces {
            let [codes, extras, biases, x, out] =
                [&piece.codes, &piece.extras, &fused.biases, &x, &out].map(arg);
            let shape = fused.shape(piece, tokens, &starts);
            // Takes the kernel, the tiles and the tokens that a cube computes, its warps, and any last
            // argument.
            macro_rules! launch {
                ($kernel:path, $cube_tiles:expr, $cube_tokens:expr, $warps:expr $(, $option:expr)?) => {{
                    let count = cubes(piece.tiles.len().div_ceil($cube_tiles) * tokens.div_ceil($cube_tokens));
                    let client = &self.client;
                    let units = units($warps * LANES);
                    // SAFETY: `x` is `tokens` whole rows of the matrices' columns, or what `round_inputs`
                    // made of those for this tiling, padded to its batches and chunks. Unrounded rows are
                    // read as vectors only if they are aligned and whole chunks. `load_fused` sized the
                    // piece's buffers for its tiles, in whole blocks, and the biases for every tile. `out`
                    // has `tokens` rows for each matrix, from its offset in `starts`. `shape` holds these
                    // sizes, and the kernels clamp or skip each tile, chunk, row and token that is beyond
                    // them.
                    unsafe { $kernel(client, count, units, codes, extras, biases, x, out, shape, fused.format $(, $option)?) }
                }};
            }
            match (tiling, tokens) {
                (Some(tiling @ Tiling { inputs: InputPath::Warpgroup, octets, warps, .. }), _) => {
                    launch!(tensor_core_wgmma::matmul::launch_unchecked, warps, octets * OCTET, warps, tiling)
                }
                (Some(tiling @ Tiling { octets, warps, .. }), _) => {
                    launch!(
                        tensor_core_mma::matmul::launch_unchecked,
                        tiling.cube_tiles(),
                        octets * OCTET,
                        warps,
                        tiling
                    )
                }
                (None, 1) => launch!(portable::few_tokens::launch_unchecked, 1, 1, TEAMS, 1),
                (None, ..=16) => launch!(portable::few_tokens::launch_unchecked, 1, 4, TEAMS, 4),
                (None, _) => launch!(portable::many_tokens::launch_unchecked, TEAMS, MANY_TOKENS, TEAMS),
            }
        }
        let outputs = fused.rows.iter().zip(starts);
        outputs.map(|(&rows, start)| (Self::slice(&out, start, rows * tokens), rows)).collect()
    }

    /// Applies any activation, rounds the result to 16 bits, and lays it out for `tiling`.
    fn round_inputs(
        &self,
        x: &Handle,
        input_activation: InputActivation,
        fused: &FusedMatrices,
        tiling: Tiling,
    ) -> Handle {
        let columns = fused.columns;
        let is_bf16 = fused.format.dtype == DType::BF16;
        let tokens = words(x) / columns;
        let chunks = columns.div_ceil(CHUNK).next_multiple_of(tiling.chunks_at_once());
        let count = tokens.div_ceil(OCTET).next_multiple_of(tiling.octets) * chunks * OCTET_VECTORS;
        let out = self.empty(4 * count);
        let (activation, factors) = input_activation.unzip();
        // SAFETY: `fused_matmul`, the only caller, showed that `x` and any factors are `tokens` rows of
        // `columns`, aligned for vectors, and a tiling is chosen only if `columns` is a multiple of four. The
        // kernel clamps the token and the column that it reads. `out` has `count` vectors, which is whole
        // warps, and only units below `count` run, each writing among its own warp's.
        unsafe {
            round_inputs::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                arg(x),
                arg(factors.flatten().unwrap_or(x)),
                arg(&out),
                tokens,
                columns,
                count,
                tiling,
                activation,
                factors.flatten().is_some(),
                is_bf16,
            )
        };
        out
    }

    /// Dequantizes these rows of the first matrix, as for an embedding lookup, and returns them with their
    /// length. `uploaded` is a copy of `rows` on the GPU.
    pub fn gather_rows(&self, rows: &[u32], uploaded: &Handle, matrices: &Matrices) -> (Handle, usize) {
        let fused = &matrices.0[0];
        let tokens = rows.len();
        bounds::gather_rows(rows, words(uploaded), fused.rows[0]);
        let out = self.empty(tokens * fused.columns);
        let threads = tokens * fused.columns.div_ceil(CHUNK) * 4;
        for piece in &fused.pieces {
            let [codes, extras, rows, out] = [&piece.codes, &piece.extras, uploaded, &out].map(arg);
            let shape = fused.shape(piece, tokens, &[]);
            // SAFETY: `bounds::gather_rows` showed that `uploaded` has `tokens` indices, and `out` has a row
            // for each. Whatever those indices are, the kernel skips any that is not in this piece's tiles,
            // for which `load_fused` sized its buffers, and any token or column beyond `shape`.
            unsafe {
                portable::gather_rows::launch_unchecked(
                    &self.client,
                    cubes(threads.div_ceil(UNITS)),
                    units(UNITS),
                    codes,
                    extras,
                    rows,
                    out,
                    shape,
                    fused.format,
                )
            };
        }
        (out, fused.columns)
    }
}

impl FusedMatrices {
    /// The sizes of a launch on one piece. `starts` has the offset of each matrix's output.
    pub(super) fn shape(&self, piece: &Piece, tokens: usize, starts: &[usize]) -> MatmulShapeLaunch {
        let at = |values: &[usize], index: usize| values.get(index).copied().unwrap_or(0);
        let [first, second, third] = [0, 1, 2].map(|index| at(&self.rows, index));
        let chunks = self.columns.div_ceil(CHUNK);
        MatmulShapeLaunch::new(
            tokens,
            self.columns,
            chunks,
            piece.tiles.start,
            piece.tiles.len(),
            first,
            second,
            third,
            at(starts, 1),
            at(starts, 2),
        )
    }
}
