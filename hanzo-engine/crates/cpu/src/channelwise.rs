//! Kernels that treat each channel on its own: depthwise convolutions, the snake activation and residual sums.

use std::f64::consts::PI;

use crate::Cpu;
use crate::rowwise::{VALUES_PER_TASK, padded};
use crate::simd::{Simd, dispatch};

impl Cpu {
    /// Convolves each channel of `x`, which is `[positions, channels]`, with its column of `weights`, which are
    /// `[taps, channels]`.
    ///
    /// For each output position, `input_rows` has the row of `x` under each tap. An index past the end is
    /// padding.
    pub fn depthwise_conv(&self, x: &[f32], input_rows: &[u32], weights: &[f32], bias: &[f32]) -> Vec<f32> {
        let channels = bias.len();
        let taps = weights.len() / channels;
        let positions = x.len() / channels;
        let mut output = vec![0.0; input_rows.len() / taps * channels];
        self.for_rows(&mut output, channels, |position, sums| {
            sums.copy_from_slice(bias);
            dispatch!(self.isa, |_s| for tap in 0..taps {
                let row = input_rows[position * taps + tap] as usize;
                if row < positions {
                    let terms = x[row * channels..].iter().zip(&weights[tap * channels..]);
                    for (sum, (x, weight)) in sums.iter_mut().zip(terms) {
                        *sum += x * weight;
                    }
                }
            });
        });
        output
    }

    /// Replaces each value with `x + sin²(frequency × x) × amplitude`. Each channel has its own frequency and
    /// amplitude.
    pub fn snake(&self, x: &mut [f32], frequencies: &[f32], amplitudes: &[f32]) {
        let channels = frequencies.len();
        let (frequencies, last_frequencies) = frequencies.as_chunks();
        let (amplitudes, last_amplitudes) = amplitudes.as_chunks();
        self.for_rows(x, channels, |_, row| {
            let (vectors, rest) = row.as_chunks_mut();
            dispatch!(self.isa, |s| {
                for at in 0..vectors.len() {
                    let x = s.load(&vectors[at]);
                    vectors[at] = s.store(snake(s, x, s.load(&frequencies[at]), s.load(&amplitudes[at])));
                }
                if !rest.is_empty() {
                    let frequency = s.load(&padded(last_frequencies, 0.0));
                    let amplitude = s.load(&padded(last_amplitudes, 0.0));
                    let last = s.store(snake(s, s.load(&padded(rest, 0.0)), frequency, amplitude));
                    rest.copy_from_slice(&last[..rest.len()]);
                }
            });
        });
    }

    /// Replaces `x` with `x × scale + residual`.
    pub fn add_residual(&self, x: &mut [f32], scale: f32, residual: &[f32]) {
        assert_eq!(x.len(), residual.len());
        self.pool.for_chunks(x, VALUES_PER_TASK, |index, x| {
            dispatch!(self.isa, |_s| for (x, residual) in
                x.iter_mut().zip(&residual[index * VALUES_PER_TASK..])
            {
                *x = *x * scale + residual;
            });
        });
    }
}

#[inline(always)]
fn snake<S: Simd>(s: S, x: S::Float, frequency: S::Float, amplitude: S::Float) -> S::Float {
    s.mul_add(squared_sine(s, s.mul(x, frequency)), amplitude, x)
}

/// `sin²(x)`, from a Taylor series within half a period of zero.
#[inline(always)]
fn squared_sine<S: Simd>(s: S, x: S::Float) -> S::Float {
    // π is split in two parts, the first short enough that multiplying it by the periods is exact.
    const PERIOD: [f32; 2] = [201.0 / 64.0, (PI - 201.0 / 64.0) as f32];
    let periods = s.convert(s.round(s.mul(x, s.splat(std::f32::consts::FRAC_1_PI))));
    let rest = s.mul_add(periods, s.splat(-PERIOD[1]), s.mul_add(periods, s.splat(-PERIOD[0]), x));
    let square = s.mul(rest, rest);
    let mut series = s.splat(-1.0 / 39_916_800.0);
    for coefficient in [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0] {
        series = s.mul_add(series, square, s.splat(coefficient));
    }
    // Where `x` is too large for its periods to be counted, the result at least stays in range.
    s.min(s.splat(1.0), s.mul(s.mul(series, series), square))
}
