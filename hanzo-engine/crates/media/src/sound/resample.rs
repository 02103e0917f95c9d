//! Changes the rate of a stream of samples, with rubato's windowed sinc filter.
//!
//! rubato takes chunks of a fixed size and delays its output. This takes any number of samples at a time, and trims the
//! output so that it starts at time zero and has the input's duration.

use std::ops::RangeInclusive;

use hanzo_engine_core::{Error, Result};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType, WindowFunction,
};

const SUPPORTED_RATES: RangeInclusive<usize> = 1000..=768_000;
const CHUNK_SAMPLES: usize = 1024;
/// The length of the filter, in samples of the lower rate.
const FILTER_TAPS: usize = 96;

/// Resamples a whole recording.
pub fn resample(samples: &[f32], input_rate: usize, output_rate: usize) -> Result<Vec<f32>> {
    let mut resampler = Resampler::new(input_rate, output_rate)?;
    let mut output = Vec::new();
    resampler.push(samples, &mut output)?;
    resampler.flush(&mut output)?;
    Ok(output)
}

pub(super) struct Resampler {
    input_rate: usize,
    output_rate: usize,
    /// `None` if the rates are the same.
    filter: Option<Async<f32>>,
    /// Input that does not yet fill a chunk.
    pending: Vec<f32>,
    /// The number of samples that have been pushed.
    input_len: usize,
    /// The number of samples that the filter has made, including those of its delay.
    filtered_len: usize,
}

impl Resampler {
    pub fn new(input_rate: usize, output_rate: usize) -> Result<Self> {
        check_rate(input_rate)?;
        check_rate(output_rate)?;
        let filter =
            if input_rate == output_rate { None } else { Some(sinc_filter(input_rate, output_rate)?) };
        Ok(Self { input_rate, output_rate, filter, pending: Vec::new(), input_len: 0, filtered_len: 0 })
    }

    pub fn input_rate(&self) -> usize {
        self.input_rate
    }

    /// Takes `samples`, and appends whatever is ready to `output`.
    pub fn push(&mut self, samples: &[f32], output: &mut Vec<f32>) -> Result<()> {
        self.input_len += samples.len();
        self.run_filter(samples, output)
    }

    /// Ends the stream: feeds silence to the filter until all that it holds has been appended to `output`.
    pub fn flush(&mut self, output: &mut Vec<f32>) -> Result<()> {
        let Some(filter) = &self.filter else { return Ok(()) };
        let end = delay(filter) + self.expected_output_len();
        while self.filtered_len < end {
            self.run_filter(&[0.0; CHUNK_SAMPLES], output)?;
        }
        Ok(())
    }

    /// The number of output samples that last as long as the input so far.
    fn expected_output_len(&self) -> usize {
        (self.input_len * self.output_rate).div_ceil(self.input_rate)
    }

    fn run_filter(&mut self, samples: &[f32], output: &mut Vec<f32>) -> Result<()> {
        let expected_len = self.expected_output_len();
        let Some(filter) = &mut self.filter else {
            output.extend_from_slice(samples);
            return Ok(());
        };
        // Of all that the filter makes, only the samples from `start` to `end` belong to the recording.
        let start = delay(filter);
        let end = start + expected_len;
        self.pending.extend_from_slice(samples);
        for chunk in self.pending.chunks_exact(CHUNK_SAMPLES) {
            let input = InterleavedSlice::new(chunk, 1, CHUNK_SAMPLES).map_err(resample_error)?;
            let filtered = filter.process(&input, None).map_err(resample_error)?.take_data();
            let before_end = filtered.iter().take(end.saturating_sub(self.filtered_len));
            output.extend(before_end.skip(start.saturating_sub(self.filtered_len)));
            self.filtered_len += filtered.len();
        }
        self.pending.drain(..self.pending.len() / CHUNK_SAMPLES * CHUNK_SAMPLES);
        Ok(())
    }
}

fn check_rate(rate: usize) -> Result<()> {
    if SUPPORTED_RATES.contains(&rate) {
        return Ok(());
    }
    let (lowest, highest) = SUPPORTED_RATES.into_inner();
    Err(Error::argument(
        "audio",
        format!("its rate is {rate} Hz, and must be between {lowest} and {highest}"),
    ))
}

fn sinc_filter(input_rate: usize, output_rate: usize) -> Result<Async<f32>> {
    let taps = FILTER_TAPS * input_rate.div_ceil(output_rate);
    let mut parameters = SincInterpolationParameters::new(taps, WindowFunction::BlackmanHarris);
    parameters.interpolation = SincInterpolationType::Linear;
    parameters.oversampling_factor = 256;
    let ratio = output_rate as f64 / input_rate as f64;
    Async::new_sinc(ratio, 1.0, &parameters, CHUNK_SAMPLES, 1, FixedAsync::Input).map_err(resample_error)
}

/// The number of samples that the filter makes before that of time zero. It is one fewer than rubato states.
fn delay(filter: &Async<f32>) -> usize {
    filter.output_delay() - 1
}

fn resample_error(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resample: {error}"))
}
