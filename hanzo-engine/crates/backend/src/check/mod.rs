//! The GPU self-test: runs each kernel and the reference backend on the same inputs, and compares their outputs.
//!
//! Sizes are chosen not to divide the kernels' tiles, and inputs are strided views, so that edge handling is tested.

mod cache;
mod matmul;
mod selection;

use burn::tensor::Tensor;
use hanzo_engine_core::{Result, parse_choice};
use hanzo_engine_cpu::{Activation, DType};

use crate::{Backend, KernelCheck, Kernels, OpenGpu};

const TYPES_VARIABLE: &str = "HANZO_ENGINE_CHECK_TYPES";

/// The error bound for a kernel that computes in F32 throughout.
const F32_BOUND: f32 = 1e-4;
/// The error bound for a kernel that rounds its inputs to F16.
const F16_BOUND: f32 = 4e-3;
/// Checks every kernel of `gpu`. A kernel that is wrong gives a failed [`KernelCheck`], and not an error.
pub fn check_kernels(gpu: &OpenGpu) -> Result<Vec<KernelCheck>> {
    let dtypes = dtypes_to_check()?;
    let reference = Kernels::Reference.new_backend(1)?;
    let mut checker = Checker {
        gpu: &*gpu.backend,
        reference: &*reference,
        has_tensor_cores: gpu.has_tensor_cores,
        has_integer_dot: gpu.has_integer_dot,
        checks: Vec::new(),
    };
    crate::gpu::with_stream(|| {
        checker.check_norms()?;
        checker.check_rope()?;
        checker.check_row_operations()?;
        checker.check_activations()?;
        checker.check_top_k()?;
        checker.check_routing()?;
        for dtype in dtypes {
            checker.check_matmul(dtype)?;
            checker.check_grouped_matmul(dtype)?;
        }
        checker.check_paged_attention()?;
        checker.check_attention_without_write()?;
        checker.check_latent_attention()?;
        checker.check_sparse_selection()?;
        checker.check_compressed_attention()?;
        checker.check_recurrences()
    })?;
    Ok(checker.checks)
}

/// The weight types that `HANZO_ENGINE_CHECK_TYPES` lists, or else all. Each type's kernels take seconds to compile.
fn dtypes_to_check() -> Result<Vec<DType>> {
    let requested = std::env::var(TYPES_VARIABLE).unwrap_or_default();
    if requested.trim().is_empty() {
        return Ok(DType::ALL.into());
    }
    let names = DType::ALL.map(|dtype| dtype.to_string());
    let choices: Vec<_> = names.iter().map(String::as_str).zip(DType::ALL).collect();
    requested.split(',').map(|name| parse_choice(TYPES_VARIABLE, name, &choices)).collect()
}

struct Checker<'a> {
    gpu: &'a dyn Backend,
    reference: &'a dyn Backend,
    has_tensor_cores: bool,
    has_integer_dot: bool,
    checks: Vec<KernelCheck>,
}

impl Checker<'_> {
    /// Runs `operation` on both backends, and records the largest error among its outputs.
    fn compare(
        &mut self,
        name: String,
        bound: f32,
        operation: impl Fn(&dyn Backend) -> Result<Vec<Tensor<2>>>,
    ) -> Result<()> {
        let run = |backend: &dyn Backend| -> Result<Vec<_>> {
            operation(backend)?.into_iter().map(|output| backend.download(output)).collect()
        };
        let actual = run(self.gpu)?;
        let expected = run(self.reference)?;
        let errors = actual.iter().zip(&expected).map(|(actual, expected)| relative_error(actual, expected));
        let error = errors.max_by(f32::total_cmp).unwrap_or(f32::INFINITY);
        let earlier = || self.checks.iter().flat_map(|check| &check.fast_kernels);
        let mut fast_kernels = self.gpu.fast_kernels();
        fast_kernels.retain(|kernel| earlier().all(|listed| listed.name != kernel.name));
        self.checks.push(KernelCheck { name, error, bound, fast_kernels });
        Ok(())
    }

    fn check_norms(&mut self) -> Result<()> {
        for (rows, width) in [(1, 70), (33, 1030), (3, 5000)] {
            self.compare(format!("norms of {rows}x{width}"), F32_BOUND, |backend| {
                let x = strided(backend, 1, rows, width);
                let weight = vector(backend, 2, width);
                let residual = strided(backend, 3, rows, width);
                let [sum, normalized_sum] = backend.add_rms_norm(x.clone(), residual, weight.clone(), 0.01);
                let per_head = backend.rms_norm(x.clone(), vector(backend, 4, width / 10), 0.01);
                let layer_norm = backend.layer_norm(x, weight, vector(backend, 5, width), 0.01);
                Ok(vec![sum, normalized_sum, per_head, layer_norm])
            })?;
        }
        Ok(())
    }

    fn check_rope(&mut self) -> Result<()> {
        for (head_dim, rotary_dim, has_qk_norm) in [(10, 10, false), (128, 128, true), (200, 50, true)] {
            self.compare(format!("rotation of heads of {head_dim}"), F32_BOUND, |backend| {
                let norms = has_qk_norm.then(|| ([1, 2].map(|seed| vector(backend, seed, head_dim)), 0.01));
                let queries_and_keys = [3, 1].map(|heads| strided(backend, heads, 7, heads * head_dim));
                let cos_sin = strided(backend, 5, 7, rotary_dim);
                Ok(backend.apply_rope(queries_and_keys, norms, cos_sin, head_dim).into())
            })?;
        }
        Ok(())
    }

    fn check_row_operations(&mut self) -> Result<()> {
        self.compare("weighted sums".into(), F32_BOUND, |backend| {
            Ok(vec![backend.weighted_sum(strided(backend, 1, 21, 150), strided(backend, 2, 21, 1), 3)])
        })?;
        self.compare("rows with padding".into(), 0.0, |backend| {
            Ok(vec![backend.gather_padded(&strided(backend, 1, 9, 70), &[8, 9, 0, 3, 3, u32::MAX, 5])])
        })?;
        for block in [1, 32, 512] {
            self.compare(format!("Hadamard transforms of {block}"), F32_BOUND, |backend| {
                let transform = |is_inverse| {
                    backend.hadamard(
                        strided(backend, 1, 3, 1024),
                        vector(backend, 2, 1024),
                        block,
                        is_inverse,
                    )
                };
                Ok(vec![transform(false), transform(true)])
            })?;
        }
        Ok(())
    }

    fn check_activations(&mut self) -> Result<()> {
        use Activation::*;
        for activation in [Silu, Gelu, GeluTanh, QuickGelu, Relu, Sigmoid, Tanh] {
            self.compare(format!("{activation:?}"), F32_BOUND, |backend| {
                let input = |gain: f32| strided(backend, 1, 5, 301).mul_scalar(gain);
                let gated = backend.activate(activation, input(3.0), Some(strided(backend, 2, 5, 301)));
                let saturated = backend.activate(activation, input(200.0), None);
                Ok(vec![gated, saturated])
            })?;
        }
        Ok(())
    }
}

/// The largest absolute difference, divided by the root mean square of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    if actual.len() != expected.len() {
        return f32::INFINITY;
    }
    let rms = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    let differences = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    differences.max_by(f32::total_cmp).map_or(f32::INFINITY, |largest| largest / rms)
}

/// Repeatable pseudo-random values between -2 and 2: each is the sum of two uniform draws from an LCG.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| uniform() + uniform()).collect()
}

/// A random matrix that is a view into a wider one, so that it is not contiguous.
fn strided(backend: &dyn Backend, seed: usize, rows: usize, width: usize) -> Tensor<2> {
    backend.upload(noise(seed, rows * (width + 3)), width + 3).narrow(1, 0, width)
}

fn vector(backend: &dyn Backend, seed: usize, len: usize) -> Tensor<1> {
    backend.upload(noise(seed, len), len).reshape([len])
}
