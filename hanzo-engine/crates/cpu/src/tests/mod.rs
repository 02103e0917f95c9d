//! Tests of private parts. The kernels are tested from `tests/`, since a matmul here would compile them all a
//! second time.

use std::sync::atomic::{AtomicUsize, Ordering};

use half::f16;

use crate::Isa;
use crate::simd::{Simd, dispatch};

#[test]
fn half_floats_widen_exactly() {
    for isa in Isa::available() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let actual = dispatch!(isa, |s| s.store(s.load_f16(&[half; 16]))[0]);
            assert!(actual.to_bits() == half.to_f32().to_bits() || (actual.is_nan() && half.is_nan()));
        }
    }
}

#[test]
fn the_pool_runs_each_task_once_and_outlives_a_panic() {
    let pool = crate::thread_pool::ThreadPool::new(5).unwrap();
    let failing = std::panic::AssertUnwindSafe(|| pool.run(64, &|task| assert_ne!(task, 40)));
    assert!(std::panic::catch_unwind(failing).is_err());
    for tasks in (0..3000).map(|round| round % 23) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
    }
}
