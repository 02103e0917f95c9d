//! Times the tilings of a large matmul on the user's device, once, and caches the best.
//!
//! The best tile depends on the device's registers and shared memory far more than on the weights' type, so one
//! common type stands for all. No candidate splits a row among warps, so all add up an output in the same order.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use cubecl::server::Handle;
use hanzo_engine_cpu::{DType, MatrixSource};

use super::cooperative::CooperativeTiling;
use super::tiling::Tiling;
use super::{FusedMatrices, LinearSource, MatmulKernel};
use crate::device::TensorCores;
use crate::self_check::exact_noise;
use crate::{Error, Gpu};

const DTYPE: DType = DType::Q4K;
const COLUMNS: usize = 1024;
const MIN_ROWS: usize = 128;
/// A problem grows to its full size only while a run is shorter than this, so that a slow device is not kept
/// busy for seconds.
const LONG_ENOUGH: Duration = Duration::from_millis(30);
/// The matmuls in one run, which share one wait for the GPU.
const REPEATS: usize = 4;
/// Some drivers only emulate tensor cores. The portable kernel is kept if they take this much longer.
const MAX_SLOWDOWN: f32 = 1.25;
/// From this many tokens times tiles on, even the largest tiles keep a large GPU busy.
const LARGE_WORK: usize = 200_000;

/// The winner of each contest, once it has been held. It is `None` if that was the portable kernel.
#[derive(Default)]
pub(crate) struct Tuning {
    cooperative: OnceLock<Option<MatmulKernel>>,
    /// For less than [`LARGE_WORK`], and for more.
    ptx: [OnceLock<Option<MatmulKernel>>; 2],
}

/// A problem to time kernels on.
struct Contest {
    name: &'static str,
    tokens: usize,
    rows: usize,
    /// The first is used where nothing can be timed.
    candidates: Vec<MatmulKernel>,
}

impl Gpu {
    /// The cooperative kernel for `tokens` tokens, or `None` if cooperative matrices are missing or slow.
    pub(super) fn tuned_cooperative(&self, tokens: usize) -> Option<MatmulKernel> {
        let instruction = self.features.cooperative?;
        let best = (*self.self_checks.tuning.cooperative.get_or_init(|| {
            let tilings = CooperativeTiling::candidates(instruction).into_iter();
            let fitting = tilings.filter(|tiling| tiling.shared_bytes() <= self.max_shared_bytes());
            let candidates = fitting.map(MatmulKernel::Cooperative).collect();
            self.winner(&Contest {
                name: "fastest cooperative matmul",
                tokens: 256,
                rows: 16_384,
                candidates,
            })
        }))?;
        let smallest = MatmulKernel::Cooperative(CooperativeTiling::smallest(instruction));
        Some(if tokens > best.cube_tokens() / 2 { best } else { smallest })
    }

    /// The PTX kernel for a matmul of many tokens, where `work` is those times its tiles.
    pub(super) fn tuned_ptx(&self, tensor_cores: TensorCores, work: usize) -> Option<MatmulKernel> {
        let is_large = work >= LARGE_WORK;
        *self.self_checks.tuning.ptx[usize::from(is_large)].get_or_init(|| {
            let candidates =
                Tiling::candidates(tensor_cores, is_large).into_iter().map(MatmulKernel::Ptx).collect();
            let (name, rows) =
                if is_large { ("fastest large PTX matmul", 16_384) } else { ("fastest PTX matmul", 4096) };
            self.winner(&Contest { name, tokens: 512, rows, candidates })
        })
    }

    fn winner(&self, contest: &Contest) -> Option<MatmulKernel> {
        let untuned = contest.candidates.first().copied();
        if self.self_checks.is_unchecked() {
            return untuned;
        }
        let hold = || self.fastest_kernel(contest).map(|kernel| kernel.to_string());
        let Ok(fastest) = self.cached(contest.name, hold) else { return untuned };
        contest.candidates.iter().copied().find(|kernel| kernel.to_string() == fastest)
    }

    fn fastest_kernel(&self, contest: &Contest) -> Result<MatmulKernel, Error> {
        let x = self.upload(exact_noise(2, contest.tokens * COLUMNS));
        let mut rows = MIN_ROWS;
        let (fused, portable_time) = loop {
            let fused = self.random_matrix(rows)?;
            let time = self.time_matmul(MatmulKernel::ManyTokens, &x, &fused)?;
            if time >= LONG_ENOUGH || rows >= contest.rows {
                break (fused, time);
            }
            rows *= 2;
        };
        let mut fastest = MatmulKernel::ManyTokens;
        // A software device is there to test the kernels, however slow they are on it.
        let mut best_time =
            if self.is_software { Duration::MAX } else { portable_time.mul_f32(MAX_SLOWDOWN) };
        for &kernel in contest.candidates.iter().filter(|&&kernel| self.matmul_passes(DTYPE, kernel)) {
            let time = self.time_matmul(kernel, &x, &fused)?;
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
    fn time_matmul(
        &self,
        kernel: MatmulKernel,
        x: &Handle,
        fused: &FusedMatrices,
    ) -> Result<Duration, Error> {
        let mut shortest = Duration::MAX;
        for _ in 0..3 {
            let started = Instant::now();
            let mut outputs = Vec::new();
            for _ in 0..REPEATS {
                outputs = self.launch_matmul(kernel, x, None, fused, None);
            }
            self.download::<f32>(Self::slice(&outputs[0], 0, 1))?;
            shortest = shortest.min(started.elapsed());
        }
        Ok(shortest)
    }
}
