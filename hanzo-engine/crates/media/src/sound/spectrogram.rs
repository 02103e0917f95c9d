//! Mel spectrograms: a windowed FFT of each frame, summed through a bank of triangular filters.
//!
//! Each model's own processor cuts the frames, and takes the logarithm of the result.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::SAMPLE_RATE;

/// How the filters are spaced and shaped. Each is a triangle that reaches to its neighbours' peaks.
#[derive(Clone, Copy, PartialEq)]
pub enum MelScale {
    /// Linear below 1 kHz and logarithmic above, with filters of equal area.
    Slaney,
    /// Proportional to `ln(1 + hertz / 700)`, with filters of equal height.
    Htk,
    /// HTK's scale, with sides that are straight in mels and not in hertz.
    Kaldi,
}

impl MelScale {
    /// `ln(6.4) / 27`: the width of a mel above 1 kHz, in the logarithm of the frequency.
    const SLANEY_LOG_STEP: f64 = 0.068_751_777_420_949_12;

    /// HTK's constant factor is left out, since it cancels.
    fn hertz_to_mels(self, hertz: f64) -> f64 {
        match self {
            Self::Slaney if hertz < 1000.0 => 0.015 * hertz,
            Self::Slaney => 15.0 + (hertz / 1000.0).ln() / Self::SLANEY_LOG_STEP,
            Self::Htk | Self::Kaldi => (hertz / 700.0).ln_1p(),
        }
    }

    fn mels_to_hertz(self, mels: f64) -> f64 {
        match self {
            Self::Slaney if mels < 15.0 => mels / 0.015,
            Self::Slaney => 1000.0 * ((mels - 15.0) * Self::SLANEY_LOG_STEP).exp(),
            Self::Htk | Self::Kaldi => 700.0 * mels.exp_m1(),
        }
    }

    /// A frequency's position on the axis along which the filters' sides are straight.
    fn position(self, hertz: f64) -> f64 {
        if self == Self::Kaldi { self.hertz_to_mels(hertz) } else { hertz }
    }
}

/// One triangular filter, without the FFT bins in which it is zero.
struct MelFilter {
    first_bin: usize,
    weights: Vec<f32>,
}

impl MelFilter {
    /// The triangle's corners and `bins` are given as [positions](MelScale::position).
    fn new(scale: MelScale, left: f64, peak: f64, right: f64, bins: &[f64]) -> Self {
        let height = if scale == MelScale::Slaney { 2.0 / (right - left) } else { 1.0 };
        let first_bin = bins.partition_point(|&bin| bin <= left);
        let mut weights = Vec::new();
        for &bin in bins[first_bin..].iter().take_while(|&&bin| bin < right) {
            let rising = (bin - left) / (peak - left);
            let falling = (right - bin) / (right - peak);
            weights.push((height * rising.min(falling)) as f32);
        }
        Self { first_bin, weights }
    }

    fn apply(&self, spectrum: &[f32]) -> f32 {
        self.weights.iter().zip(&spectrum[self.first_bin..]).map(|(weight, value)| weight * value).sum()
    }
}

pub struct MelSpectrogram {
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    filters: Vec<MelFilter>,
    /// Whether the filters sum squared magnitudes, and not magnitudes.
    is_power: bool,
}

impl MelSpectrogram {
    /// A power spectrogram. Frames are as long as `window`, and are padded with zeros to `fft_len`.
    /// The `num_mels` filters span the frequencies from the first of `hertz_range` to the second.
    pub fn new(
        window: Vec<f32>,
        fft_len: usize,
        scale: MelScale,
        num_mels: usize,
        hertz_range: [f64; 2],
    ) -> Self {
        let [low, high] = hertz_range.map(|hertz| scale.hertz_to_mels(hertz));
        // The filters' corners are evenly spaced in mels.
        let corner = |index: usize| {
            let mels = low + (high - low) * index as f64 / (num_mels + 1) as f64;
            scale.position(scale.mels_to_hertz(mels))
        };
        let bins: Vec<_> = (0..=fft_len / 2)
            .map(|bin| scale.position((bin * SAMPLE_RATE) as f64 / fft_len as f64))
            .collect();
        let filters = (0..num_mels)
            .map(|mel| MelFilter::new(scale, corner(mel), corner(mel + 1), corner(mel + 2), &bins))
            .collect();
        Self { fft: RealFftPlanner::new().plan_fft_forward(fft_len), window, filters, is_power: true }
    }

    /// Makes it a spectrogram of magnitudes, and not of their squares.
    pub fn with_magnitudes(self) -> Self {
        Self { is_power: false, ..self }
    }

    /// The periodic Hann window.
    pub fn hann_window(len: usize) -> Vec<f32> {
        (0..len).map(|index| (0.5 - 0.5 * (TAU * index as f64 / len as f64).cos()) as f32).collect()
    }

    /// The symmetric Hamming window.
    pub fn hamming_window(len: usize) -> Vec<f32> {
        (0..len).map(|index| (0.54 - 0.46 * (TAU * index as f64 / (len - 1) as f64).cos()) as f32).collect()
    }

    /// Returns `[num_frames, num_mels]`, row after row. `sample_at` is given a frame's index and an index within it.
    pub fn compute(&self, num_frames: usize, sample_at: impl Fn(usize, usize) -> f32) -> Vec<f32> {
        let mut input = self.fft.make_input_vec();
        let mut bins = self.fft.make_output_vec();
        let mut scratch = self.fft.make_scratch_vec();
        let mut spectrum = vec![0.0; bins.len()];
        let mut mels = Vec::with_capacity(num_frames * self.filters.len());
        for frame in 0..num_frames {
            input.clear();
            input.extend(
                self.window.iter().enumerate().map(|(index, weight)| weight * sample_at(frame, index)),
            );
            // Silent frames need no FFT, and a short recording that has been padded is mostly those.
            if input.iter().all(|&value| value == 0.0) {
                mels.resize(mels.len() + self.filters.len(), 0.0);
                continue;
            }
            input.resize(self.fft.len(), 0.0);
            self.fft
                .process_with_scratch(&mut input, &mut bins, &mut scratch)
                .expect("the FFT made these buffers");
            for (value, bin) in spectrum.iter_mut().zip(&bins) {
                *value = if self.is_power { bin.norm_sqr() } else { bin.norm_sqr().sqrt() };
            }
            mels.extend(self.filters.iter().map(|filter| filter.apply(&spectrum)));
        }
        mels
    }
}
