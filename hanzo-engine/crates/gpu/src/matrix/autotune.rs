//! Times the cooperative matmul's tilings on the user's device, once, and caches the best.
//!
//! The best tile depends on the device's registers and shared memory far more than on the weights' type, so one
//! common type stands for all.

use std::time::{Duration, Instant};

use hanzo_engine_cpu::{DType, MatrixSource};

use super::cooperative::CooperativeTiling;
use super::{FusedMatrices, LinearSource, MatmulKernel};
use crate::cooperative::CooperativeMatrices;
use crate::self_check::exact_noise;
use crate::{Error, Gpu};

const DTYPE: DType = DType::Q4K;
const TOKENS: usize = 256;
const COLUMNS: usize = 1024;
const MIN_ROWS: usize = 128;
const MAX_ROWS: usize = 16_384;
/// The problem grows until a run takes this long, so that a slow device is not kept busy for seconds.
const LONG_ENOUGH: Duration = Duration::from_millis(10);
/// The matmuls in one run, which share one wait for the GPU.
const REPEATS: usize = 4;
/// Some drivers only emulate cooperative matrices. The portable kernel is kept if they take this much longer.
const MAX_SLOWDOWN: f32 = 1.25;

impl Gpu {
    /// The tiling for a matmul of `tokens` tokens, or `None` if cooperative matrices are missing or slow.
    pub(super) fn cooperative_tiling(&self, tokens: usize) -> Option<CooperativeTiling> {
        let instruction = self.features.cooperative?;
        let best = (*self.self_checks.tiling.get_or_init(|| self.best_tiling(instruction)))?;
        Some(if tokens > best.tokens / 2 { best } else { CooperativeTiling::smallest(instruction) })
    }

    fn best_tiling(&self, instruction: CooperativeMatrices) -> Option<CooperativeTiling> {
        let mut tilings = CooperativeTiling::candidates(instruction).to_vec();
        tilings.retain(|tiling| tiling.shared_bytes() <= self.max_shared_bytes());
        let untuned = tilings.get(1).or(tilings.first()).copied();
        if self.self_checks.is_unchecked() {
            return untuned;
        }
        let tune = || self.fastest_kernel(&tilings).map(|kernel| kernel.to_string());
        let Ok(fastest) = self.cached("fastest matmul", tune) else { return untuned };
        tilings.into_iter().find(|&tiling| MatmulKernel::Cooperative(tiling).to_string() == fastest)
    }

    fn fastest_kernel(&self, tilings: &[CooperativeTiling]) -> Result<MatmulKernel, Error> {
        let mut rows = MIN_ROWS;
        let (fused, portable_time) = loop {
            let fused = self.random_matrix(rows)?;
            let time = self.time_matmul(MatmulKernel::ManyTokens, &fused)?;
            if time >= LONG_ENOUGH || rows >= MAX_ROWS {
                break (fused, time);
            }
            rows *= 2;
        };
        let mut fastest = MatmulKernel::ManyTokens;
        // A software device is there to test the kernels, however slow they are on it.
        let mut best_time =
            if self.is_software { Duration::MAX } else { portable_time.mul_f32(MAX_SLOWDOWN) };
        for kernel in tilings.iter().copied().map(MatmulKernel::Cooperative) {
            if !self.matmul_passes(DTYPE, kernel) {
                continue;
            }
            let time = self.time_matmul(kernel, &fused)?;
            if time < best_time {
                fastest = kernel;
                best_time = time;
            }
        }
        Ok(fastest)
    }

    fn random_matrix(&self, rows: usize) -> Result<FusedMatrices, Error> {
        let weights = DTYPE.test_weights(&exact_noise(1, COLUMNS)).repeat(rows);
        let matrix = MatrixSource::new(DTYPE, COLUMNS, &weights);
        self.load_fused(&[LinearSource { matrix, dtype: DTYPE, bias: None }], 1)
    }

    /// The shortest of a few runs. The first may include compiling the kernel.
    fn time_matmul(&self, kernel: MatmulKernel, fused: &FusedMatrices) -> Result<Duration, Error> {
        let x = self.upload(exact_noise(2, TOKENS * COLUMNS));
        let mut shortest = Duration::MAX;
        for _ in 0..3 {
            let started = Instant::now();
            let mut outputs = Vec::new();
            for _ in 0..REPEATS {
                outputs = self.launch_matmul(kernel, &x, None, fused, None);
            }
            self.download::<f32>(Self::slice(&outputs[0], 0, 1))?;
            shortest = shortest.min(started.elapsed());
        }
        Ok(shortest)
    }
}
