//! Norms, RoPE, activations, the Hadamard transform and the passes over logits.

use hanzo_engine_cpu::{Activation, Cpu};

use super::{cpus, every_isa, noise};

#[test]
fn norms_match_the_naive_forms() {
    const WIDTH: usize = 22;
    let x = noise(7, 900 * WIDTH);
    let weight = noise(8, WIDTH);
    let bias = noise(14, WIDTH);
    for cpu in cpus(2) {
        for (actual, row) in cpu.rms_norm(&x, &weight, 0.1).chunks(WIDTH).zip(x.chunks(WIDTH)) {
            let root = (row.iter().map(|&v| f64::from(v).powi(2)).sum::<f64>() / WIDTH as f64 + 0.1).sqrt();
            assert!((0..WIDTH).all(|i| close(actual[i], f64::from(row[i] * weight[i]) / root)));
        }
        for (actual, row) in cpu.layer_norm(&x, &weight, &bias, 0.1).chunks(WIDTH).zip(x.chunks(WIDTH)) {
            let mean = row.iter().map(|&v| f64::from(v)).sum::<f64>() / WIDTH as f64;
            let variance = row.iter().map(|&v| (f64::from(v) - mean).powi(2)).sum::<f64>() / WIDTH as f64;
            let root = (variance + 0.1).sqrt();
            let expected =
                |i: usize| (f64::from(row[i]) - mean) / root * f64::from(weight[i]) + f64::from(bias[i]);
            assert!((0..WIDTH).all(|i| close(actual[i], expected(i))));
        }
    }
}

#[test]
fn a_fused_residual_gives_the_sum_and_its_norm() {
    let x = noise(7, 900 * 22);
    let addend = noise(9, x.len());
    let weight = noise(8, 22);
    let expected = Vec::from_iter(x.iter().zip(&addend).map(|(x, addend)| x + addend));
    for cpu in cpus(2) {
        let mut sum = x.clone();
        assert_eq!(cpu.add_rms_norm(&mut sum, &addend, &weight, 0.1), cpu.rms_norm(&expected, &weight, 0.1));
        assert_eq!(sum, expected);
    }
}

fn close(actual: f32, expected: f64) -> bool {
    (f64::from(actual) - expected).abs() <= 2e-6 * (1.0 + expected.abs())
}

#[test]
fn gated_silu_matches_the_naive_form() {
    let gate: Vec<_> = noise(7, 17_003).iter().map(|v| v * 60.0).collect();
    let up = noise(9, gate.len());
    for cpu in cpus(2) {
        let mut actual = gate.clone();
        cpu.activate(Activation::Silu, &mut actual, Some(&up));
        for i in 0..gate.len() {
            assert!(close(actual[i], f64::from(gate[i] * up[i]) / (1.0 + f64::from(-gate[i]).exp())));
        }
    }
}

#[test]
fn rope_rotates_all_of_a_head_or_only_its_start() {
    for cpu in cpus(2) {
        let mut heads = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
        cpu.rope(&mut heads, 8, &[0.0, 1.0, 1.0, 0.0], 4);
        assert_eq!(heads, [-3.0, 2.0, 1.0, 4.0, -7.0, 6.0, 5.0, 8.0]);

        let mut heads = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
        cpu.rope(&mut heads, 6, &[0.0, 1.0], 3);
        assert_eq!(heads, [-2.0, 1.0, 3.0, -5.0, 4.0, 6.0]);
    }
}

#[test]
fn a_weighted_sum_combines_consecutive_rows() {
    let x = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
    for cpu in cpus(2) {
        assert_eq!(cpu.weighted_sum(&x, &[1.0, 10.0, 0.5, 0.0], 2), [31.0, 42.0, 2.5, 3.0]);
    }
}

#[test]
fn the_passes_over_logits_match_the_naive_forms_and_notice_bad_logits() {
    let mut logits = noise(10, 101);
    logits[3] = f32::NEG_INFINITY;
    for isa in every_isa() {
        let max = isa.checked_max(&logits);
        assert_eq!(max, logits.iter().copied().fold(f32::MIN, f32::max));
        let expected = logits.iter().map(|v| f64::from(2.0 * (v - max)).exp()).sum();
        assert!(close(isa.sum_exp(&logits, max, 2.0), expected));
        for (at, bad) in [(0, f32::NAN), (100, f32::NAN), (50, f32::INFINITY)] {
            let mut logits = logits.clone();
            logits[at] = bad;
            assert!(isa.checked_max(&logits).is_nan());
        }
    }
}

#[test]
fn the_hadamard_transform_matches_its_matrix_and_is_undone() {
    let x = noise(19, 3 * 1024);
    let signs = Vec::from_iter(noise(20, 1024).into_iter().map(f32::signum));
    for (cpu, block) in every_isa()
        .into_iter()
        .flat_map(|isa| [1, 4, 16, 512].map(|block| (Cpu::new(isa, 2).unwrap(), block)))
    {
        let mut actual = x.clone();
        cpu.hadamard(&mut actual, &signs, block, false);
        for (at, actual) in actual.iter().enumerate() {
            let term = |column: usize| {
                let source = at / block * block + column;
                let sign = (-1.0_f64).powi(((at % block) & column).count_ones() as i32);
                sign * f64::from(x[source] * signs[source % 1024])
            };
            assert!(
                (f64::from(*actual) - (0..block).map(term).sum::<f64>() / (block as f64).sqrt()).abs() < 1e-5
            );
        }
        cpu.hadamard(&mut actual, &signs, block, true);
        assert!(actual.iter().zip(&x).all(|(actual, x)| (actual - x).abs() < 1e-5));
    }
}

#[test]
fn activations_match_their_definitions() {
    let normal_integral = |x: f64| {
        let density = |step: i32| (-0.5 * (x * (f64::from(step) + 0.5) / 4000.0).powi(2)).exp();
        0.5 + (0..4000).map(density).sum::<f64>() * x / 4000.0 / std::f64::consts::TAU.sqrt()
    };
    let x: Vec<_> = noise(15, 99).iter().map(|v| v * 3.0).chain([0.0, 200.0, -200.0]).collect();
    for cpu in cpus(1) {
        for activation in [
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
            Activation::Relu,
            Activation::Sigmoid,
            Activation::Tanh,
        ] {
            let mut actual = x.clone();
            cpu.activate(activation, &mut actual, None);
            for (x, actual) in x.iter().map(|&x| f64::from(x)).zip(actual) {
                let expected = match activation {
                    Activation::Gelu => x * normal_integral(x),
                    Activation::GeluTanh => {
                        0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
                    }
                    Activation::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
                    Activation::Relu => x.max(0.0),
                    Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
                    _ => x.tanh(),
                };
                assert!(
                    (f64::from(actual) - expected).abs() < 1e-6 * (1.0 + expected.abs()),
                    "{activation:?} of {x}"
                );
            }
        }
    }
}
