//! Measures the hardware limits that no kernel can beat, for the number of threads given as the argument.
//!
//! It prints JSON: the bytes read from memory in a second, and the multiply-adds in a second of int8, F32 and
//! BF16.

#![expect(clippy::needless_range_loop, reason = "kernels index several arrays by constants")]

#[expect(dead_code, reason = "only some of it is used here")]
#[path = "../src/buffer.rs"]
mod buffer;
#[expect(dead_code, reason = "only some of it is used here")]
#[path = "../src/simd/mod.rs"]
mod simd;

use std::hint::black_box;
use std::time::Instant;

use buffer::Buffer;
use simd::{Isa, LANES, Simd, Words, dispatch};

/// The size of the buffer that is read: far more than any cache holds.
const BYTES: usize = 1 << 30;
const STEPS: usize = 10_000_000;
const MAX_SUMS: usize = 12;

fn main() -> std::io::Result<()> {
    let threads = std::env::args().nth(1).and_then(|threads| threads.parse().ok()).unwrap_or(2);
    let mut memory = Buffer::with_huge_pages(BYTES)?;
    memory.as_mut_slice::<u8>().fill(1);
    let shares = Vec::from_iter(memory.as_slice::<Words>().chunks(BYTES / size_of::<Words>() / threads));
    let isa = Isa::best();
    let bytes = [1, 2, 4, 8]
        .map(|streams| best_rate(threads, |thread| dispatch!(isa, |s| read(s, shares[thread], streams))))
        .into_iter()
        .fold(0.0, f64::max);
    let integers = best_rate(threads, |_| dispatch!(isa, |s| multiply_bytes(s)));
    let floats = best_rate(threads, |_| dispatch!(isa, |s| multiply_floats(s)));
    let bf16_isa = isa.with_bf16_dot().unwrap_or(isa);
    let bf16 = best_rate(threads, |_| dispatch!(bf16_isa, |s| multiply_floats(s)));
    println!(
        r#"{{"bytes": {bytes:.0}, "integers": {integers:.0}, "floats": {floats:.0}, "bf16": {bf16:.0}}}"#
    );
    Ok(())
}

/// The best rate of five runs on `threads` threads. `work` is given the number of its thread, and returns how
/// much it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let once = |_| {
        let started = Instant::now();
        let work = &work;
        let done: usize = std::thread::scope(|scope| {
            let workers = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || work(thread))));
            workers.into_iter().map(|worker| worker.join().expect("the work does not panic")).sum()
        });
        done as f64 / started.elapsed().as_secs_f64()
    };
    (0..5).map(once).fold(0.0, f64::max)
}

/// Reads `lines` as `streams` interleaved sequential streams, and returns the number of bytes.
#[inline(always)]
fn read<S: Simd>(s: S, lines: &[Words], streams: usize) -> usize {
    let (len, mut sum) = (lines.len() / streams, s.splat_int(0));
    for line in 0..len {
        for stream in 0..streams {
            let words = &lines[stream * len + line];
            s.prefetch(words.as_ptr().cast::<u8>().wrapping_add(1024));
            sum = s.xor(sum, s.load_int(words));
        }
    }
    black_box(sum);
    size_of_val(lines)
}

/// Enough independent sums to fill the processor, and no more than its registers hold.
const fn sums<S: Simd>() -> usize {
    if S::REGISTERS >= 2 * MAX_SUMS { MAX_SUMS } else { S::REGISTERS - 2 }
}

#[inline(always)]
fn multiply_bytes<S: Simd>(s: S) -> usize {
    let (mut totals, inputs) = ([s.splat_int(0); MAX_SUMS], black_box([1; 256]));
    let weights = s.load_int(&black_box([1; LANES]));
    // Without VNNI each product needs a register of its own, but no sum waits long for the one before.
    let count = if S::HAS_INT8_DOT { sums::<S>() } else { 4 };
    for step in 0..STEPS {
        for index in 0..count {
            totals[index] = s.add_dot_bytes(totals[index], weights, s.splat_int(inputs[step % 128 + index]));
        }
    }
    black_box(totals);
    STEPS * count * 4 * LANES
}

#[inline(always)]
fn multiply_floats<S: Simd>(s: S) -> usize {
    let (mut totals, factor) = (black_box([s.splat(0.0); MAX_SUMS]), s.splat(black_box(0.5)));
    for _ in 0..STEPS {
        for index in 0..sums::<S>() {
            totals[index] = match s.has_bf16_dot() {
                // SAFETY: `add_dot_bf16` needs `s.has_bf16_dot()`, which is true in this arm.
                true => unsafe { s.add_dot_bf16(totals[index], factor, factor) },
                false => s.mul_add(factor, factor, totals[index]),
            };
        }
    }
    black_box(totals);
    STEPS * sums::<S>() * LANES * if s.has_bf16_dot() { 2 } else { 1 }
}
