//! A fast kernel is used only once it has agreed with the portable one on this very device.
//!
//! Drivers have bugs, and few of them can be tested beforehand. So the first time that a fast kernel is wanted,
//! it runs on a small made-up problem beside the portable kernel. The verdict is cached on disk, as are the
//! results of tuning, in a folder for the device, its driver and this build of the engine.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cubecl::client::Client;
use hanzo_engine_cpu::DType;

use crate::attention::AttentionVariant;
use crate::driver::DriverInfo;
use crate::matrix::{MatmulKernel, Tuning};
use crate::{Error, Gpu, KernelChoice};

/// The largest error that rounding to 16 bits explains, relative to the root mean square of a row.
const TOLERANCE: f32 = 1e-2;
const PASSED: &str = "passed";

/// One compiled kernel that is not portable.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum FastKernel {
    Matmul(DType, MatmulKernel),
    Attention(AttentionVariant),
}

/// The verdict on one fast kernel.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// Describes the kernel.
    pub kernel: String,
    /// Why the kernel is not used, if it is not.
    pub failure: Option<String>,
}

/// What is known about one device's kernels.
pub(crate) struct SelfChecks {
    choice: KernelChoice,
    /// `None` if the user has no cache folder.
    folder: Option<PathBuf>,
    verdicts: Mutex<HashMap<FastKernel, Verdict>>,
    pub tuning: Tuning,
}

impl SelfChecks {
    /// With [`KernelChoice::Auto`], all the models on devices of one kind share the result.
    pub fn of(client: &Client, driver: &DriverInfo, choice: KernelChoice) -> Arc<Self> {
        static SHARED: Mutex<Vec<(u64, Arc<SelfChecks>)>> = Mutex::new(Vec::new());

        let identity = &client.properties().identity;
        let mut hasher = DefaultHasher::new();
        (&identity.name, &identity.fingerprint, client.name(), &driver.version).hash(&mut hasher);
        (env!("CARGO_PKG_VERSION"), buildid::build_id()).hash(&mut hasher);
        let key = hasher.finish();
        let folder = dirs::cache_dir().map(|cache| cache.join(format!("hanzo-engine/gpu/{key:016x}")));
        let new = Arc::new(Self { choice, folder, verdicts: Mutex::default(), tuning: Tuning::default() });
        if choice != KernelChoice::Auto {
            return new;
        }
        let mut shared = lock(&SHARED);
        if let Some((_, known)) = shared.iter().find(|(known, _)| *known == key) {
            return Arc::clone(known);
        }
        shared.push((key, Arc::clone(&new)));
        new
    }

    pub fn is_unchecked(&self) -> bool {
        self.choice == KernelChoice::Unchecked
    }
}

impl Gpu {
    /// The verdicts on the fast kernels that have been wanted so far, in order of name.
    pub fn verdicts(&self) -> Vec<Verdict> {
        let mut verdicts = Vec::from_iter(lock(&self.self_checks.verdicts).values().cloned());
        verdicts.sort_by(|a, b| a.kernel.cmp(&b.kernel));
        verdicts
    }

    /// Returns what `measure` gave on this device in an earlier process, or else calls it and caches the
    /// result. `name` becomes the name of a file. An error is not cached.
    pub fn cached<E>(&self, name: &str, measure: impl FnOnce() -> Result<String, E>) -> Result<String, E> {
        let Some(folder) = &self.self_checks.folder else { return measure() };
        let file = folder.join(name);
        // A file that another process is still writing has no line ending yet.
        if self.self_checks.choice != KernelChoice::Recheck
            && let Ok(text) = std::fs::read_to_string(&file)
            && let Some(result) = text.strip_suffix('\n')
        {
            return Ok(result.into());
        }
        let result = measure()?;
        // Where the folder cannot be written, each process measures for itself.
        let _ = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(file, format!("{result}\n")));
        Ok(result)
    }

    /// Whether `kernel` may be used. If that is not known yet, `error_of` runs it beside the portable kernel.
    pub(crate) fn passes_self_check(
        &self,
        kernel: FastKernel,
        error_of: impl FnOnce() -> Result<f32, Error>,
    ) -> bool {
        let mut verdicts = lock(&self.self_checks.verdicts);
        if let Some(verdict) = verdicts.get(&kernel) {
            return verdict.failure.is_none();
        }
        let name = match kernel {
            FastKernel::Matmul(dtype, kernel) => format!("matmul of {dtype} on {kernel}"),
            FastKernel::Attention(variant) => variant.to_string(),
        };
        let mut failure = None;
        if !self.self_checks.is_unchecked() {
            // Running out of memory says nothing about the kernel, so it will be checked again.
            let Ok(outcome) = self.cached(&name, || outcome_of(error_of())) else { return false };
            failure = (outcome != PASSED).then_some(outcome);
        }
        if let Some(failure) = &failure {
            let device = self.name();
            (self.warn)(&format!("on {device}, a slower kernel replaces the {name}: {failure}"));
        }
        let passes = failure.is_none();
        verdicts.insert(kernel, Verdict { kernel: name, failure });
        passes
    }
}

/// [`PASSED`], or the reason for a failure on one line. It is an error only if memory ran out.
fn outcome_of(error: Result<f32, Error>) -> Result<String, Error> {
    match error {
        Ok(error) if error <= TOLERANCE => Ok(PASSED.into()),
        Ok(error) => Ok(format!("its results were wrong, with a relative error of {error:.1e}")),
        Err(error) if error.out_of_memory_line().is_some() => Err(error),
        Err(Error(message)) => {
            Ok(format!("it could not run: {:.300}", Vec::from_iter(message.split_whitespace()).join(" ")))
        }
    }
}

/// The largest difference between two results, relative to the root mean square of its row of `expected`. It
/// is NaN if either result has a NaN.
pub(crate) fn relative_error(actual: &[f32], expected: &[f32], row_len: usize) -> f32 {
    let mut errors = Vec::new();
    for (actual, expected) in actual.chunks(row_len).zip(expected.chunks(row_len)) {
        let rms = (expected.iter().map(|value| value * value).sum::<f32>() / row_len as f32).sqrt();
        errors
            .extend(actual.iter().zip(expected).map(|(actual, expected)| ((actual - expected) / rms).abs()));
    }
    errors.into_iter().max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

/// Repeatable pseudo-random values between -2 and 2, which every kernel's rounding leaves as they are: they
/// are whole 64ths, and every fourth has the largest magnitude.
pub fn exact_noise(seed: usize, len: usize) -> Vec<f32> {
    let mut state = seed as u64;
    let mut level = |index: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let level = (state >> 33) as i32 % 255 - 127;
        if !index.is_multiple_of(4) {
            level
        } else if level < 0 {
            -127
        } else {
            127
        }
    };
    (0..len).map(|index| level(index) as f32 / 64.0).collect()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
