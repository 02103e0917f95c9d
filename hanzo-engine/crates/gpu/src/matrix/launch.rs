//! Launches the kernel that suits a product.

use cubecl::server::Handle;
use hanzo_engine_cpu::{Activation, DType};

use super::format::CHUNK;
use super::portable::{self, MANY_TOKENS, TEAMS};
use super::rounding::{OCTET_VECTORS, round_inputs};
use super::tiling::{Inputs, OCTET, Tiling};
use super::unpack::ShapeLaunch;
use super::{Matrices, Merged, Piece, warpgroups, warps};
use crate::device::{arg, cubes, units, words};
use crate::ptx::LANES;
use crate::{Gpu, bounds};

const UNITS: usize = 128;

/// What to do to a product's inputs first: an activation, and then perhaps a factor for each.
pub type InputActivation<'a> = Option<(Activation, Option<&'a Handle>)>;

impl Gpu {
    /// `x` times the transpose of each matrix, plus its bias. Each comes with its number of rows.
    pub fn matmul(&self, x: &Handle, before: InputActivation, matrices: &Matrices) -> Vec<(Handle, usize)> {
        let outputs = matrices.0.iter().flat_map(|merged| {
            let Merged { format, columns, .. } = *merged;
            let (tokens, tiles) = (words(x) / columns, merged.pieces[0].tiles.len());
            let units = self.matrix_units.filter(|_| format.dtype != DType::F32 && columns.is_multiple_of(4));
            let tiling = units.map(|units| Tiling::choose(units, format, tokens, tiles, columns));
            self.multiply_merged(x, before, merged, tiling)
        });
        outputs.collect()
    }

    fn multiply_merged(
        &self,
        x: &Handle,
        before: InputActivation,
        merged: &Merged,
        mut tiling: Option<Tiling>,
    ) -> Vec<(Handle, usize)> {
        let tokens = bounds::rows("inputs", words(x), merged.columns);
        let factors = before.and_then(|(_, factors)| factors);
        bounds::factors(words(x), factors.map(words));
        if tiling.is_some() {
            for buffer in std::iter::once(x).chain(factors) {
                bounds::vector_aligned(buffer.offset_start.unwrap_or(0));
            }
        }
        let x = match (&mut tiling, before) {
            (None | Some(Tiling { inputs: Inputs::Raw, .. }), None) => x.clone(),
            (None, Some((activation, factors))) => self.activate(activation, x, factors),
            (Some(tiling), _) => {
                if tiling.inputs == Inputs::Raw {
                    tiling.inputs = Inputs::Rounded;
                }
                self.round_inputs(x, before, merged, *tiling)
            }
        };
        let (starts, len) = Self::aligned_offsets(merged.rows.iter().map(|rows| rows * tokens));
        let out = self.empty(len);
        for piece in &merged.pieces {
            let [codes, extras, biases, x, out] =
                [&piece.codes, &piece.extras, &merged.biases, &x, &out].map(arg);
            let shape = merged.shape(piece, tokens, &starts);
            macro_rules! launch {
                ($kernel:path, $cube_tiles:expr, $cube_tokens:expr, $warps:expr $(, $option:expr)?) => {{
                    let count = cubes(piece.tiles.len().div_ceil($cube_tiles) * tokens.div_ceil($cube_tokens));
                    let (client, units) = (&self.client, units($warps * LANES));
                    // SAFETY: `x` is `tokens` whole rows of the matrices' columns, or what `round_inputs`
                    // made of those for this tiling, padded to its batches and chunks. Unrounded rows are
                    // read as vectors only if they are aligned and whole chunks. `load_merged` sized the
                    // piece's buffers for its tiles, in whole blocks, and the biases for every tile. `out`
                    // has `tokens` rows for each matrix, from its place in `starts`. `shape` holds these
                    // sizes, and the kernels clamp or skip each tile, chunk, row and token that is beyond
                    // them.
                    unsafe { $kernel(client, count, units, codes, extras, biases, x, out, shape, merged.format $(, $option)?) }
                }};
            }
            match (tiling, tokens) {
                (Some(own @ Tiling { inputs: Inputs::Grouped, octets, warps, .. }), _) => {
                    launch!(warpgroups::product::launch_unchecked, warps, octets * OCTET, warps, own)
                }
                (Some(own @ Tiling { octets, warps, .. }), _) => {
                    launch!(warps::product::launch_unchecked, own.cube_tiles(), octets * OCTET, warps, own)
                }
                (None, 1) => launch!(portable::few_tokens::launch_unchecked, 1, 1, TEAMS, 1),
                (None, ..=16) => launch!(portable::few_tokens::launch_unchecked, 1, 4, TEAMS, 4),
                (None, _) => launch!(portable::many_tokens::launch_unchecked, TEAMS, MANY_TOKENS, TEAMS),
            }
        }
        let outputs = merged.rows.iter().zip(starts);
        outputs.map(|(&rows, start)| (Self::slice(&out, start, rows * tokens), rows)).collect()
    }

    fn round_inputs(&self, x: &Handle, before: InputActivation, merged: &Merged, tiling: Tiling) -> Handle {
        let (columns, is_bf16) = (merged.columns, merged.format.dtype == DType::BF16);
        let (tokens, chunks) =
            (words(x) / columns, columns.div_ceil(CHUNK).next_multiple_of(tiling.chunks_at_once()));
        let count = tokens.div_ceil(OCTET).next_multiple_of(tiling.octets) * chunks * OCTET_VECTORS;
        let (out, (activation, factors)) = (self.empty(4 * count), before.unzip());
        // SAFETY: `multiply_merged`, the only caller, showed that `x` and any factors are `tokens` rows of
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

    /// These rows of the first matrix, and their length. `uploaded` is the same numbers on the GPU.
    pub fn gather_rows(&self, rows: &[u32], uploaded: &Handle, matrices: &Matrices) -> (Handle, usize) {
        let (merged, tokens) = (&matrices.0[0], rows.len());
        bounds::gather(rows, words(uploaded), merged.rows[0]);
        let (out, threads) =
            (self.empty(tokens * merged.columns), tokens * merged.columns.div_ceil(CHUNK) * 4);
        for piece in &merged.pieces {
            let ([codes, extras, rows, out], shape) =
                ([&piece.codes, &piece.extras, uploaded, &out].map(arg), merged.shape(piece, tokens, &[]));
            // SAFETY: `bounds::gather` showed that `uploaded` has `tokens` numbers, and `out` has a row for
            // each. Whatever those numbers are, the kernel skips any that is not in this piece's tiles, for
            // which `load_merged` sized its buffers, and any token or column beyond `shape`.
            unsafe {
                portable::gather::launch_unchecked(
                    &self.client,
                    cubes(threads.div_ceil(UNITS)),
                    units(UNITS),
                    codes,
                    extras,
                    rows,
                    out,
                    shape,
                    merged.format,
                )
            };
        }
        (out, merged.columns)
    }
}

impl Merged {
    pub(super) fn shape(&self, piece: &Piece, tokens: usize, starts: &[usize]) -> ShapeLaunch {
        let at = |values: &[usize], index: usize| values.get(index).copied().unwrap_or(0);
        let ([first, second, third], chunks) =
            ([0, 1, 2].map(|index| at(&self.rows, index)), self.columns.div_ceil(CHUNK));
        ShapeLaunch::new(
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
