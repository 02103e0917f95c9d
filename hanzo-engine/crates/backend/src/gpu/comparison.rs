//! Decides whether an integrated GPU is worth using, by timing it against the CPU.
//!
//! Both read the same memory, so decoding may be no faster on the GPU, and a small one is slower at prompts too.

use std::time::{Duration, Instant};

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, MatrixSource};

use super::{GpuBackend, with_stream};
use crate::{Backend, Kernels, LinearSource, Matrices};

const DTYPE: DType = DType::Q4K;
const SIDE: usize = 4096;
/// The matrices of one pass. Together they are 75 MB, more than most processors' caches hold.
const LAYERS: usize = 8;
const PROMPT_TOKENS: usize = 64;
/// A typical request reads this many tokens of prompt for each token that it generates.
const PROMPT_TOKENS_PER_OUTPUT: u32 = 4;
/// The GPU must take less than this share of the CPU's time, as the CPU's results are the more reproducible.
const MAX_TIME_RATIO: f32 = 0.9;
const FASTER: &str = "faster";

/// Whether the GPU beats `threads` threads of the CPU. The answer is cached for the device and its driver.
pub(super) fn beats_the_cpu(gpu: &GpuBackend, threads: usize) -> Result<bool> {
    let kernels = Kernels::from_env()?;
    let measure = || {
        let cpu_time = time_per_output(&*kernels.new_backend(threads)?, Duration::MAX)?;
        let limit = cpu_time.mul_f32(MAX_TIME_RATIO);
        let gpu_time = with_stream(|| time_per_output(gpu, limit))?;
        Result::Ok(if gpu_time < limit { FASTER } else { "slower" }.to_owned())
    };
    Ok(gpu.gpu().cached(&format!("against {threads} threads of {}", kernels.name()), measure)? == FASTER)
}

/// The time for one generated token and its share of the prompt. It stops early once that is beyond `limit`.
fn time_per_output(backend: &dyn Backend, limit: Duration) -> Result<Duration> {
    let row = Vec::from_iter((0..SIDE).map(|column| (column as f32).sin() / SIDE as f32));
    let weights = DTYPE.test_weights(&row).repeat(SIDE);
    let layer = [LinearSource { matrix: MatrixSource::new(DTYPE, SIDE, &weights), dtype: DTYPE, bias: None }];
    let layers = (0..LAYERS).map(|_| backend.load_matrices(&layer)).collect::<Result<Vec<_>>>()?;
    let decode = time_pass(backend, &layers, &row, 1)?;
    if decode > limit {
        return Ok(decode);
    }
    let prefill = time_pass(backend, &layers, &row, PROMPT_TOKENS)?;
    Ok(decode + prefill * PROMPT_TOKENS_PER_OUTPUT / PROMPT_TOKENS as u32)
}

/// The shortest of a few passes. The first may include compiling kernels, or repacking weights.
fn time_pass(
    backend: &dyn Backend,
    layers: &[Box<dyn Matrices>],
    row: &[f32],
    tokens: usize,
) -> Result<Duration> {
    let x = backend.upload(row.repeat(tokens), SIDE);
    let mut shortest = Duration::MAX;
    for _ in 0..3 {
        let started = Instant::now();
        let mut output = x.clone();
        for layer in layers {
            output = layer.matmul(x.clone()).remove(0);
        }
        backend.download(output)?;
        shortest = shortest.min(started.elapsed());
    }
    Ok(shortest)
}
