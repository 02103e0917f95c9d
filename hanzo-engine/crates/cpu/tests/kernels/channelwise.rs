//! Depthwise convolutions, the snake activation and residual sums.

use super::{bits, cpus, noise};

const CHANNELS: usize = 37;
const ROWS: usize = 500;

#[test]
fn a_depthwise_convolution_matches_the_naive_form() {
    const TAPS: usize = 3;
    let x = noise(1, ROWS * CHANNELS);
    let weights = noise(2, TAPS * CHANNELS);
    let bias = noise(3, CHANNELS);
    // The first and the last tap of all are padding.
    let input_rows = Vec::from_iter((0..ROWS as u32).flat_map(|row| [row.wrapping_sub(1), row, row + 1]));
    for cpu in cpus(2) {
        let output = cpu.depthwise_conv(&x, &input_rows, &weights, &bias);
        assert_eq!(output.len(), x.len());
        for (index, actual) in output.into_iter().enumerate() {
            let channel = index % CHANNELS;
            let mut expected = f64::from(bias[channel]);
            for tap in 0..TAPS {
                let input = x.get((index + tap * CHANNELS).wrapping_sub(CHANNELS)).unwrap_or(&0.0);
                expected += f64::from(*input) * f64::from(weights[tap * CHANNELS + channel]);
            }
            assert!((f64::from(actual) - expected).abs() < 5e-6);
        }
    }
}

#[test]
fn snake_matches_the_naive_form_over_many_periods() {
    let x = noise(1, ROWS * CHANNELS);
    let frequencies = Vec::from_iter(noise(2, CHANNELS).iter().map(|value| 100.0 * value));
    let amplitudes = noise(3, CHANNELS);
    for cpu in cpus(2) {
        let mut actual = x.clone();
        cpu.snake(&mut actual, &frequencies, &amplitudes);
        for (index, (actual, x)) in actual.into_iter().zip(&x).enumerate() {
            let sine = f64::from(x * frequencies[index % CHANNELS]).sin();
            let expected = f64::from(*x) + sine * sine * f64::from(amplitudes[index % CHANNELS]);
            assert!((f64::from(actual) - expected).abs() < 3e-6, "{actual} is not {expected}");
        }
    }
}

#[test]
fn a_residual_is_added_to_the_scaled_values() {
    let [x, residual] = [1, 2].map(|seed| noise(seed, ROWS * CHANNELS));
    let expected = Vec::from_iter(x.iter().zip(&residual).map(|(x, residual)| x * 0.3 + residual));
    for cpu in cpus(2) {
        let mut actual = x.clone();
        cpu.add_residual(&mut actual, 0.3, &residual);
        assert_eq!(bits(&actual), bits(&expected));
    }
}
