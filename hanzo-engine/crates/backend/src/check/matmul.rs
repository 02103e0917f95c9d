//! The GPU self-test's checks of matmuls.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, DType, MatrixSource};

use super::{Checker, F16_BOUND, F32_BOUND, noise, strided};
use crate::{Backend, GroupIds, GroupedSource, LinearSource};

/// The error bound for a kernel that rounds its activations to BF16, or to bytes.
const COARSE_BOUND: f32 = 3e-2;

impl Checker<'_> {
    pub(super) fn check_matmul(&mut self, dtype: DType) -> Result<()> {
        let cases = [(2304, &[1, 5, 70][..]), (ragged_width(dtype), &[3, 11, 30, 100, 301])];
        for (columns, token_counts) in cases {
            let weights_and_biases = [150, 16, 33, 5]
                .map(|rows| (dtype.test_weights(&noise(rows, rows * columns)), noise(rows + 1, rows)));
            let layers = weights_and_biases.each_ref().map(|(bytes, bias)| LinearSource {
                matrix: MatrixSource::new(dtype, columns, bytes),
                dtype,
                bias: Some(bias),
            });
            self.compare(
                format!("matmul of {dtype}, {columns} wide"),
                self.matmul_bound(dtype),
                |backend| {
                    let matrices = backend.load_matrices(&layers)?;
                    let mut outputs = vec![matrices.gather_rows(&[149, 0, 9, 64])];
                    for &tokens in token_counts {
                        outputs.extend(matrices.matmul(exact_inputs(backend, tokens, columns)));
                    }
                    // Gemma's activations are far beyond the range of F16.
                    for tokens in [3, 30] {
                        outputs.extend(matrices.matmul(exact_inputs(backend, tokens, columns) * 1_048_576.0));
                    }
                    Ok(outputs)
                },
            )?;
            let is_rounded = dtype != DType::F32 && (self.has_tensor_cores || self.has_integer_dot);
            let bound = if is_rounded { COARSE_BOUND } else { self.matmul_bound(dtype) };
            self.compare(format!("gated matmul of {dtype}, {columns} wide"), bound, |backend| {
                let matrices = backend.load_matrices(&layers[..1])?;
                let gated = |tokens| {
                    let [gate, up] = [1, 2].map(|seed| strided(backend, seed, tokens, columns));
                    matrices.activate_and_matmul(backend, Activation::Silu, gate, Some(up))
                };
                Ok([token_counts[0], 30].into_iter().flat_map(gated).collect())
            })?;
        }
        Ok(())
    }

    pub(super) fn check_grouped_matmul(&mut self, dtype: DType) -> Result<()> {
        const GROUPS: usize = 5;
        const ROWS: usize = 21;
        // Two groups for each token. One is never chosen, and another far more often than the rest.
        const GROUP_IDS: [u32; 12] = [4, 1, 1, 0, 1, 4, 1, 3, 1, 0, 4, 1];
        let columns = ragged_width(dtype);
        let weights = dtype.test_weights(&noise(1, GROUPS * ROWS * columns));
        let bias = noise(2, GROUPS * ROWS);
        let matrices =
            weights.chunks(weights.len() / GROUPS).map(|bytes| MatrixSource::new(dtype, columns, bytes));
        let layers = [GroupedSource { matrices: matrices.collect(), dtype, bias: Some(&bias) }];
        self.compare(format!("grouped matmul of {dtype}"), self.matmul_bound(dtype), |backend| {
            let grouped = backend.load_grouped(&layers)?;
            let in_turn = backend.cycle_groups(GROUPS, 2 * GROUPS);
            let mut outputs = grouped.grouped_matmul(exact_inputs(backend, 2 * GROUPS, columns), &in_turn);
            for tokens in [1, 6, 90] {
                let ids = GroupIds::OnHost(GROUP_IDS.into_iter().cycle().take(2 * tokens).collect());
                outputs.extend(grouped.grouped_matmul(exact_inputs(backend, tokens, columns), &ids));
            }
            Ok(outputs)
        })
    }

    /// The error bound for a matmul of [`exact_inputs`].
    fn matmul_bound(&self, dtype: DType) -> f32 {
        // Tensor cores take dequantized weights as F16, and any GPU keeps the product of NVFP4's two scales as one.
        let rounds_weights = (self.has_tensor_cores && dtype.is_quantized()) || dtype == DType::NVFP4S;
        if rounds_weights { F16_BOUND } else { F32_BOUND }
    }
}

/// A row length that `dtype` allows, but that does not fill the kernels' tiles.
fn ragged_width(dtype: DType) -> usize {
    if dtype.is_quantized() { 3 * dtype.block_len() } else { 76 }
}

/// Activations that no kernel's rounding changes, so that a small fault is not hidden by it. They are whole 64ths up to
/// 127, which every fourth value reaches, and a view into a wider matrix.
fn exact_inputs(backend: &dyn Backend, tokens: usize, columns: usize) -> Tensor<2> {
    let mut values = noise(tokens, tokens * (columns + 4));
    for (index, value) in values.iter_mut().enumerate() {
        let level = if index.is_multiple_of(4) { 127_f32.copysign(*value) } else { (*value * 63.0).round() };
        *value = level / 64.0;
    }
    backend.upload(values, columns + 4).narrow(1, 0, columns)
}
