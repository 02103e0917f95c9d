//! Holds a GPU's kernels to the plain form of each operation, on ragged sizes and strided inputs.

mod state;

use burn::tensor::Tensor;
use hanzo_engine_core::{Result, parse_choice};
use hanzo_engine_cpu::{Activation, DType, MatrixSource};

use crate::{Backend, BatchOutput, GroupedSource, KernelCheck, Kernels, LinearSource, OpenGpu};

const TYPES_VARIABLE: &str = "HANZO_ENGINE_CHECK_TYPES";
const EXACT: f32 = 1e-4;
/// With inputs that are rounded to F16, and to BF16.
const ROUNDED: [f32; 2] = [4e-3, 2e-2];

/// A GPU keeps the product of NVFP4's two scales as one F16.
fn bound_of(dtype: DType) -> f32 {
    if dtype == DType::NVFP4S { ROUNDED[0] } else { EXACT }
}

struct Checker<'a> {
    ours: &'a dyn Backend,
    plain: &'a dyn Backend,
    has_matrix_units: bool,
    checks: Vec<KernelCheck>,
}

/// Each type has kernels of its own, which take seconds to compile.
fn chosen_types() -> Result<Vec<DType>> {
    let names = std::env::var(TYPES_VARIABLE).unwrap_or_default();
    if names.trim().is_empty() {
        return Ok(DType::ALL.into());
    }
    let all = DType::ALL.map(|dtype| dtype.to_string());
    let choices = Vec::from_iter(all.iter().map(String::as_str).zip(DType::ALL));
    names.split(',').map(|name| parse_choice(TYPES_VARIABLE, name, &choices)).collect()
}

pub fn check_kernels(gpu: &OpenGpu) -> Result<Vec<KernelCheck>> {
    let (types, plain) = (chosen_types()?, Kernels::Plain.new_backend(1)?);
    let mut checker = Checker {
        ours: &*gpu.backend,
        plain: &*plain,
        has_matrix_units: gpu.has_tensor_cores,
        checks: Vec::new(),
    };
    crate::gpu::with_stream(|| {
        checker.rows()?;
        checker.best()?;
        types.into_iter().try_for_each(|dtype| checker.products(dtype))?;
        checker.attention()?;
        checker.latents()?;
        checker.recurrences()
    })?;
    Ok(checker.checks)
}

fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| uniform() + uniform()).collect()
}

/// A view into a wider tensor.
fn strided(backend: &dyn Backend, seed: usize, rows: usize, width: usize) -> Tensor<2> {
    backend.upload(noise(seed, rows * (width + 3)), width + 3).narrow(1, 0, width)
}

fn vector(backend: &dyn Backend, seed: usize, len: usize) -> Tensor<1> {
    backend.upload(noise(seed, len), len).reshape([len])
}

impl Checker<'_> {
    fn compare(
        &mut self,
        name: String,
        bound: f32,
        run: impl Fn(&dyn Backend) -> Result<Vec<Tensor<2>>>,
    ) -> Result<()> {
        let values = |backend: &dyn Backend| {
            run(backend)?.into_iter().map(|x| backend.download(x)).collect::<Result<Vec<_>>>()
        };
        let (ours, plain) = (values(self.ours)?, values(self.plain)?);
        let errors = ours.iter().zip(&plain).map(|(ours, plain)| {
            let size = (plain.iter().map(|value| value * value).sum::<f32>() / plain.len() as f32).sqrt();
            let largest =
                ours.iter().zip(plain).map(|(ours, plain)| (ours - plain).abs()).max_by(f32::total_cmp);
            largest.filter(|_| ours.len() == plain.len()).map_or(f32::INFINITY, |largest| largest / size)
        });
        self.checks.push(KernelCheck {
            name,
            error: errors.max_by(f32::total_cmp).unwrap_or(f32::INFINITY),
            bound,
        });
        Ok(())
    }

    fn rows(&mut self) -> Result<()> {
        for (rows, width) in [(1, 70), (33, 1030), (3, 5000)] {
            self.compare(format!("norms of {rows}x{width}"), EXACT, |b| {
                let (x, weight) = (strided(b, 1, rows, width), vector(b, 2, width));
                let [sum, result] =
                    b.add_rms_norm(x.clone(), strided(b, 3, rows, width), weight.clone(), 0.01);
                Ok(vec![
                    sum,
                    result,
                    b.rms_norm(x.clone(), vector(b, 4, width / 10), 0.01),
                    b.layer_norm(x, weight, vector(b, 5, width), 0.01),
                ])
            })?;
        }
        for (dim, turned, normalizes) in [(10, 10, false), (128, 128, true), (200, 50, true)] {
            self.compare(format!("rotation of heads of {dim}"), EXACT, |b| {
                let norms = normalizes.then(|| ([1, 2].map(|seed| vector(b, seed, dim)), 0.01));
                Ok(b.apply_rope(
                    [3, 1].map(|heads| strided(b, heads, 7, heads * dim)),
                    norms,
                    strided(b, 5, 7, turned),
                    dim,
                )
                .into())
            })?;
        }
        self.compare("weighted sums".into(), EXACT, |b| {
            Ok(vec![b.weighted_sum(strided(b, 1, 21, 150), noise(2, 21), 3)])
        })?;
        self.compare("rows with padding".into(), 0.0, |b| {
            Ok(vec![b.gather_padded(&strided(b, 1, 9, 70), &[8, 9, 0, 3, 3, u32::MAX, 5])])
        })?;
        for block in [1, 32, 512] {
            self.compare(format!("Hadamard transforms of {block}"), EXACT, |b| {
                Ok([false, true]
                    .map(|is_inverse| {
                        b.hadamard(strided(b, 1, 3, 1024), vector(b, 2, 1024), block, is_inverse)
                    })
                    .into())
            })?;
        }
        use Activation::*;
        for activation in [Silu, Gelu, GeluTanh, QuickGelu, Relu, Sigmoid, Tanh] {
            self.compare(format!("{activation:?}"), EXACT, |b| {
                let x = |gain: f32| strided(b, 1, 5, 301).mul_scalar(gain);
                Ok(vec![
                    b.activate(activation, x(3.0), Some(strided(b, 2, 5, 301))),
                    b.activate(activation, x(200.0), None),
                ])
            })?;
        }
        Ok(())
    }

    fn best(&mut self) -> Result<()> {
        for len in [263, 50_001] {
            self.compare(format!("the best of {len} logits"), 0.0, |b| {
                let BatchOutput { values, token_ids: tokens, row_len } =
                    b.download_top_k(strided(b, 1, 3, len))?;
                let rows = values.chunks(row_len).enumerate().flat_map(|(row, logits)| {
                    let token =
                        |at: usize| tokens.get(row * row_len + at).map_or(at, |&token| token as usize);
                    let mut best: Vec<_> =
                        logits.iter().enumerate().map(|(at, &logit)| [logit, token(at) as f32]).collect();
                    best.sort_by(|a, b| b[0].total_cmp(&a[0]));
                    best.into_iter().take(BatchOutput::TOP_K).flatten()
                });
                Ok(vec![b.upload(rows.collect(), 2)])
            })?;
        }
        Ok(())
    }

    fn products(&mut self, dtype: DType) -> Result<()> {
        let bound = if self.has_matrix_units && dtype != DType::F32 {
            ROUNDED[usize::from(dtype == DType::BF16)]
        } else {
            bound_of(dtype)
        };
        let (ragged, rows) =
            ((if dtype.is_quantized() { 3 * dtype.block_len() } else { 76 }), [150, 16, 33, 5]);
        for (columns, token_counts) in [(2304, &[1, 5, 70][..]), (ragged, &[3, 11, 30, 100, 301])] {
            let stored =
                rows.map(|rows| (dtype.test_weights(&noise(rows, rows * columns)), noise(rows + 1, rows)));
            let layers = stored.each_ref().map(|(bytes, bias)| LinearSource {
                matrix: MatrixSource::new(dtype, columns, bytes),
                dtype,
                bias: Some(bias),
            });
            self.compare(format!("products of {dtype}, {columns} wide"), bound, |b| {
                let matrices = b.load_matrices(&layers)?;
                let products = token_counts
                    .iter()
                    .flat_map(|&tokens| matrices.matmul(strided(b, tokens, tokens, columns)));
                let gated = matrices.activate_and_matmul(
                    b,
                    Activation::Silu,
                    strided(b, 1, token_counts[0], columns),
                    Some(strided(b, 2, token_counts[0], columns)),
                );
                Ok(products.chain(gated).chain([matrices.gather_rows(&[149, 0, 9, 64])]).collect())
            })?;
        }
        self.stacks(dtype, ragged)
    }

    fn stacks(&mut self, dtype: DType, columns: usize) -> Result<()> {
        let (bytes, bias) = (dtype.test_weights(&noise(1, 5 * 21 * columns)), noise(2, 5 * 21));
        let matrices = bytes.chunks(bytes.len() / 5).map(|bytes| MatrixSource::new(dtype, columns, bytes));
        let stacks = [GroupedSource { matrices: matrices.collect(), dtype, bias: Some(&bias), mapped: None }];
        self.compare(format!("chosen products of {dtype}"), bound_of(dtype), |b| {
            let (stacks, choices) = (b.load_grouped(&stacks)?, [4, 1, 1, 0, 1, 4, 1, 3, 1, 0, 4, 1]);
            Ok([1, 6]
                .into_iter()
                .flat_map(|tokens| {
                    stacks.grouped_matmul(strided(b, 3, tokens, columns), &choices[..2 * tokens])
                })
                .collect())
        })
    }
}
