//! Changing the rate of a stream of samples, with a windowed sinc filter.

use hanzo_engine_core::{Error, Result};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType, WindowFunction,
};

const RATES: std::ops::RangeInclusive<usize> = 1000..=768_000;
const CHUNK: usize = 1024;
/// Of the filter, counted at the lower rate.
const TAPS: usize = 96;

pub(super) struct Resampler {
    pub from: usize,
    to: usize,
    /// `None` if the rates are the same.
    filter: Option<Async<f32>>,
    waiting: Vec<f32>,
    /// How many samples have come in, and how many the filter has made.
    taken: usize,
    made: usize,
}

impl Resampler {
    pub fn new(from: usize, to: usize) -> Result<Self> {
        if let Some(rate) = [from, to].into_iter().find(|rate| !RATES.contains(rate)) {
            let reason =
                format!("its rate is {rate} Hz, and must be between {} and {}", RATES.start(), RATES.end());
            return Err(Error::argument("audio", reason));
        }
        let mut shape =
            SincInterpolationParameters::new(TAPS * from.div_ceil(to), WindowFunction::BlackmanHarris);
        (shape.interpolation, shape.oversampling_factor) = (SincInterpolationType::Linear, 256);
        let filter = (from != to)
            .then(|| Async::new_sinc(to as f64 / from as f64, 1.0, &shape, CHUNK, 1, FixedAsync::Input));
        Ok(Self {
            from,
            to,
            filter: filter.transpose().map_err(failed)?,
            waiting: Vec::new(),
            taken: 0,
            made: 0,
        })
    }

    pub fn push(&mut self, samples: &[f32], output: &mut Vec<f32>) -> Result<()> {
        self.taken += samples.len();
        self.filter(samples, output)
    }

    /// Gives out what the filter still holds.
    pub fn finish(&mut self, output: &mut Vec<f32>) -> Result<()> {
        while self.filter.as_ref().is_some_and(|filter| self.made < delay_of(filter) + self.due()) {
            self.filter(&[0.0; CHUNK], output)?;
        }
        Ok(())
    }

    fn due(&self) -> usize {
        (self.taken * self.to).div_ceil(self.from)
    }

    fn filter(&mut self, samples: &[f32], output: &mut Vec<f32>) -> Result<()> {
        let due = self.due();
        let Some(filter) = &mut self.filter else {
            output.extend_from_slice(samples);
            return Ok(());
        };
        self.waiting.extend_from_slice(samples);
        let (delay, chunks) = (delay_of(filter), self.waiting.chunks_exact(CHUNK));
        let used = chunks.len() * CHUNK;
        for chunk in chunks {
            let made = filter
                .process(&InterleavedSlice::new(chunk, 1, CHUNK).map_err(failed)?, None)
                .map_err(failed)?
                .take_data();
            output.extend(
                made.iter()
                    .take((delay + due).saturating_sub(self.made))
                    .skip(delay.saturating_sub(self.made)),
            );
            self.made += made.len();
        }
        self.waiting.drain(..used);
        Ok(())
    }
}

pub fn resample(samples: &[f32], from: usize, to: usize) -> Result<Vec<f32>> {
    let (mut resampler, mut output) = (Resampler::new(from, to)?, Vec::new());
    resampler.push(samples, &mut output)?;
    resampler.finish(&mut output).map(|()| output)
}

/// The samples that it makes before that of time zero, which are one fewer than it states.
fn delay_of(filter: &Async<f32>) -> usize {
    filter.output_delay() - 1
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resample: {error}"))
}
