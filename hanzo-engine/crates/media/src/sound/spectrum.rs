//! How much of a frame of sound lies in each of some bands of pitch.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::SAMPLE_RATE;

/// How bands are spaced and shaped. All are triangles, each of which reaches to its neighbours' peaks.
#[derive(Clone, Copy, PartialEq)]
pub enum MelScale {
    /// Even below 1 kHz and logarithmic above, with equal areas.
    Slaney,
    Htk,
    /// HTK's, with sides that are straight in mels and not in hertz.
    Kaldi,
}

pub struct MelSpectrogram {
    transform: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// Each one's first frequency, and its weights from there.
    bands: Vec<(usize, Vec<f32>)>,
    is_power: bool,
}

impl MelScale {
    const SLANEY_STEP: f64 = 0.068_751_777_420_949_12;

    fn mels(self, hertz: f64) -> f64 {
        match self {
            Self::Slaney if hertz < 1000.0 => 0.015 * hertz,
            Self::Slaney => 15.0 + (hertz / 1000.0).ln() / Self::SLANEY_STEP,
            Self::Htk | Self::Kaldi => (hertz / 700.0).ln_1p(),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            Self::Slaney if mels < 15.0 => mels / 0.015,
            Self::Slaney => 1000.0 * ((mels - 15.0) * Self::SLANEY_STEP).exp(),
            Self::Htk | Self::Kaldi => 700.0 * mels.exp_m1(),
        }
    }
}

impl MelSpectrogram {
    /// Frames are padded to `len`, and the bands span these frequencies.
    pub fn new(window: Vec<f32>, len: usize, scale: MelScale, bands: usize, span: [f64; 2]) -> Self {
        let [low, high] = span.map(|hertz| scale.mels(hertz));
        let along = |hertz: f64| if scale == MelScale::Kaldi { scale.mels(hertz) } else { hertz };
        let band = |index: usize| {
            let [left, peak, right] = [0, 1, 2].map(|step| {
                along(scale.hertz(low + (high - low) * (index + step) as f64 / (bands + 1) as f64))
            });
            let height = if scale == MelScale::Slaney { 2.0 / (right - left) } else { 1.0 };
            let places = (0..=len / 2).map(|at| along((at * SAMPLE_RATE) as f64 / len as f64));
            let first = places.clone().take_while(|&at| at <= left).count();
            let weight =
                |at: f64| (height * ((at - left) / (peak - left)).min((right - at) / (right - peak))) as f32;
            (first, places.skip(first).take_while(|&at| at < right).map(weight).collect())
        };
        Self {
            transform: RealFftPlanner::new().plan_fft_forward(len),
            window,
            bands: (0..bands).map(band).collect(),
            is_power: true,
        }
    }

    /// Sums the sizes of the frequencies, and not their squares.
    pub fn with_magnitudes(self) -> Self {
        Self { is_power: false, ..self }
    }

    pub fn hann_window(len: usize) -> Vec<f32> {
        (0..len).map(|at| (0.5 - 0.5 * (TAU * at as f64 / len as f64).cos()) as f32).collect()
    }

    pub fn hamming_window(len: usize) -> Vec<f32> {
        (0..len).map(|at| (0.54 - 0.46 * (TAU * at as f64 / (len - 1) as f64).cos()) as f32).collect()
    }

    /// The bands of each frame in turn. `sample` is given a frame's number and a place in it.
    pub fn compute(&self, count: usize, sample: impl Fn(usize, usize) -> f32) -> Vec<f32> {
        let transform = &self.transform;
        let (mut input, mut output, mut scratch) =
            (transform.make_input_vec(), transform.make_output_vec(), transform.make_scratch_vec());
        let (mut all, mut sizes) = (Vec::with_capacity(count * self.bands.len()), Vec::new());
        for frame in 0..count {
            input.clear();
            input.extend(self.window.iter().enumerate().map(|(at, weight)| weight * sample(frame, at)));
            if input.iter().all(|&value| value == 0.0) {
                all.resize(all.len() + self.bands.len(), 0.0);
                continue;
            }
            input.resize(transform.len(), 0.0);
            transform
                .process_with_scratch(&mut input, &mut output, &mut scratch)
                .expect("the transform made these buffers");
            sizes.clear();
            sizes.extend(
                output
                    .iter()
                    .map(|value| if self.is_power { value.norm_sqr() } else { value.norm_sqr().sqrt() }),
            );
            let sum = |(first, weights): &(usize, Vec<f32>)| {
                weights.iter().zip(&sizes[*first..]).map(|(weight, size)| weight * size).sum::<f32>()
            };
            all.extend(self.bands.iter().map(sum));
        }
        all
    }
}
