//! Tests each kernel on every instruction set: against a naive form in F64, and for batch invariance to the
//! bit.

mod attention;
mod channelwise;
mod compressed;
mod encoder_attention;
mod matmul;
mod q4_cache;
mod recurrent;
mod rowwise;

use hanzo_engine_cpu::{Cpu, Isa};

/// Every instruction set that this processor can run, with the BF16 dot product if it has one.
fn every_isa() -> Vec<Isa> {
    Isa::available().into_iter().chain(Isa::best().with_bf16_dot()).collect()
}

/// Repeatable, roughly normal values.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| uniform() + uniform() + uniform()).collect()
}

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    every_isa().into_iter().map(move |isa| Cpu::new(isa, threads).unwrap())
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[cfg(target_arch = "aarch64")]
#[test]
fn the_best_of_arms_integer_instructions_is_chosen() {
    let expected = if std::arch::is_aarch64_feature_detected!("i8mm") {
        "i8mm"
    } else if std::arch::is_aarch64_feature_detected!("dotprod") {
        "neon"
    } else {
        "portable"
    };
    assert_eq!(Isa::best().name(), expected);
}
