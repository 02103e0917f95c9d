//! The entry points of matmul and the embedding lookup, and the launch of their kernels.

use cubecl::server::Handle;
use hanzo_engine_cpu::{Activation, DType};

use super::format::{CHUNK, TILE_ROWS};
use super::grouped_gemm::Jobs;
use super::rounding::RoundedInputs;
use super::tiling::{InputPath, Tiling};
use super::unpack::MatmulShapeLaunch;
use super::{
    FusedMatrices, MatmulKernel, Matrices, Piece, cooperative, integer_dot, portable, tensor_core_mma,
    tensor_core_wgmma,
};
use crate::launch::{arg, cubes, units, words};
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
            let tiles = fused.pieces[0].tiles.len();
            let kernel = self.choose_matmul(fused.format, words(x) / fused.columns, Some(tiles));
            let results = self.launch_matmul(kernel, x, input_activation, fused, None);
            outputs.extend(results.into_iter().zip(fused.rows.iter().copied()));
        }
        outputs
    }

    /// Returns the output of each matrix, or with `jobs` the one output of a grouped GEMM. The jobs must have
    /// been planned for `kernel`, which must not be a PTX one.
    pub(super) fn launch_matmul(
        &self,
        kernel: MatmulKernel,
        x: &Handle,
        input_activation: InputActivation,
        fused: &FusedMatrices,
        jobs: Option<&Jobs>,
    ) -> Vec<Handle> {
        let tokens = bounds::rows("inputs", words(x), fused.columns);
        bounds::factors(words(x), input_activation.and_then(|(_, factors)| factors).map(words));
        let inputs = self.inputs_for(kernel, x, input_activation, fused);
        let lens = match jobs {
            Some(jobs) => vec![jobs.routes * fused.rows[0]],
            None => fused.rows.iter().map(|rows| rows * tokens).collect(),
        };
        let (starts, len) = Self::aligned_offsets(lens.iter().copied());
        let out = self.empty(len);
        for piece in &fused.pieces {
            let (batches, tiles) = match jobs {
                Some(jobs) => (jobs.count, fused.rows[0].div_ceil(TILE_ROWS)),
                None => (tokens.div_ceil(kernel.cube_tokens()), piece.tiles.len()),
            };
            let count = cubes(batches * tiles.div_ceil(kernel.cube_tiles()));
            let units = units(kernel.cube_units());
            let [codes, extras, biases, x, scales, out] =
                [&*piece.codes, &piece.extras, &fused.biases, &inputs.values, &inputs.scales, &out].map(arg);
            let shape = fused.shape(piece, tokens, &starts, jobs);
            // A plain matmul never reads its jobs, so any buffer will do for them.
            let jobs = arg(jobs.map_or(&*fused.biases, |jobs| &jobs.table));
            // Takes the kernel, the buffers that it reads besides the weights, and any last argument.
            macro_rules! launch {
                ($kernel:path, [$($input:expr),+] $(, $option:expr)?) => {
                    // SAFETY: `inputs` is `tokens` whole rows of the matrices' columns, or what `inputs_for`
                    // made of those for this kernel, padded to its batches and chunks. `load_fused` sized the
                    // piece's buffers for its tiles, in whole blocks, and the biases for every tile. `out` has
                    // a row for each token of each matrix, from its offset in `starts`, or for each route.
                    // Jobs name only routes, the tokens share those equally, and an expert's id is clamped.
                    // `shape` holds these sizes, and the kernels clamp or skip each tile, chunk, row and token
                    // that is beyond them.
                    unsafe {
                        $kernel(&self.client, count, units, codes, extras, biases, $($input,)+ out, shape, fused.format $(, $option)?)
                    }
                };
            }
            match kernel {
                MatmulKernel::FewTokens(batch) => {
                    launch!(portable::few_tokens::launch_unchecked, [x, jobs], batch)
                }
                MatmulKernel::ManyTokens => launch!(portable::many_tokens::launch_unchecked, [x, jobs]),
                MatmulKernel::IntegerDot(batch) => {
                    launch!(integer_dot::integer_dot_matmul::launch_unchecked, [x, scales, jobs], batch)
                }
                MatmulKernel::Cooperative(tiling) => {
                    launch!(cooperative::cooperative_matmul::launch_unchecked, [x, scales, jobs], tiling)
                }
                MatmulKernel::Ptx(tiling @ Tiling { inputs: InputPath::Warpgroup, .. }) => {
                    launch!(tensor_core_wgmma::matmul::launch_unchecked, [x, scales], tiling)
                }
                MatmulKernel::Ptx(tiling) => {
                    launch!(tensor_core_mma::matmul::launch_unchecked, [x, scales], tiling)
                }
            }
        }
        starts.into_iter().zip(lens).map(|(start, len)| Self::slice(&out, start, len)).collect()
    }

    /// Applies any activation, and converts the result to what `kernel` reads.
    fn inputs_for(
        &self,
        kernel: MatmulKernel,
        x: &Handle,
        input_activation: InputActivation,
        fused: &FusedMatrices,
    ) -> RoundedInputs {
        let columns = fused.columns;
        match kernel {
            MatmulKernel::FewTokens(_) | MatmulKernel::ManyTokens => {
                let values = match input_activation {
                    Some((activation, factors)) => self.activate(activation, x, factors),
                    None => x.clone(),
                };
                // These kernels take no scales.
                RoundedInputs { scales: values.clone(), values }
            }
            MatmulKernel::IntegerDot(_) => self.quantize_inputs(x, input_activation, columns),
            MatmulKernel::Cooperative(_) => self.round_inputs(x, input_activation, columns, None, false),
            MatmulKernel::Ptx(tiling) => {
                let is_bf16 = fused.format.dtype == DType::BF16;
                self.round_inputs(x, input_activation, columns, Some(tiling), is_bf16)
            }
        }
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
            let [codes, extras, rows, out] = [&*piece.codes, &piece.extras, uploaded, &out].map(arg);
            let shape = fused.shape(piece, tokens, &[], None);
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
    fn shape(
        &self,
        piece: &Piece,
        tokens: usize,
        starts: &[usize],
        jobs: Option<&Jobs>,
    ) -> MatmulShapeLaunch {
        let at = |values: &[usize], index: usize| values.get(index).copied().unwrap_or(0);
        // All of a grouped GEMM's experts write to one output.
        let rows = if jobs.is_some() { &self.rows[..1] } else { &self.rows };
        let [first, second, third] = [0, 1, 2].map(|index| at(rows, index));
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
            jobs.map_or(0, |jobs| jobs.count),
            self.rows.len(),
            jobs.map_or(1, |jobs| jobs.routes / tokens),
            piece.gain,
        )
    }
}
