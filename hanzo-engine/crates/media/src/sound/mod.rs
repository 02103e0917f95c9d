//! A recording as one channel at one rate, which is decoded only as far as it is read.

mod decode;
mod resample;
mod spectrum;

use decode::Decoder;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{AudioInput, Error, Result};
use resample::Resampler;
pub use resample::resample;
pub use spectrum::{MelScale, MelSpectrogram};

/// The samples in a second, for all the models that hear.
pub const SAMPLE_RATE: usize = 16_000;
const MAX_CHAT_MINUTES: usize = 30;
/// Samples are floats, which a damaged file can make anything.
const LOUDEST: f32 = 8.0;

pub struct AudioReader {
    /// `None` after its end.
    decoder: Option<Decoder>,
    resampler: Resampler,
    /// What has been decoded and not yet skipped.
    samples: Vec<f32>,
    skipped: usize,
    max_minutes: usize,
}

impl AudioReader {
    pub fn open(audio: &AudioInput, max_minutes: usize) -> Result<Self> {
        let decoder = catch_panic(undecodable, || Decoder::open(audio))?;
        Ok(Self {
            decoder: Some(decoder),
            resampler: Resampler::new(SAMPLE_RATE, SAMPLE_RATE)?,
            samples: Vec::new(),
            skipped: 0,
            max_minutes,
        })
    }

    /// The next `len` samples, or all that are left.
    pub fn peek(&mut self, len: usize) -> Result<&[f32]> {
        while self.samples.len() < len
            && let Some(decoder) = &mut self.decoder
        {
            hanzo_engine_core::cancel::check()?;
            let Some((mut block, rate)) = catch_panic(undecodable, || decoder.next())? else {
                self.decoder = None;
                self.resampler.finish(&mut self.samples)?;
                break;
            };
            if rate != self.resampler.from {
                std::mem::replace(&mut self.resampler, Resampler::new(rate, SAMPLE_RATE)?)
                    .finish(&mut self.samples)?;
            }
            block.iter_mut().for_each(|sample| {
                *sample = if sample.is_nan() { 0.0 } else { sample.clamp(-LOUDEST, LOUDEST) }
            });
            self.resampler.push(&block, &mut self.samples)?;
        }
        if self.skipped + self.samples.len() > self.max_minutes * 60 * SAMPLE_RATE {
            return Err(Error::argument(
                "audio",
                format!("it is over the limit of {} minutes; split it", self.max_minutes),
            ));
        }
        Ok(&self.samples[..len.min(self.samples.len())])
    }

    /// Moves past samples that have been peeked at.
    pub fn skip(&mut self, len: usize) {
        self.samples.drain(..len);
        self.skipped += len;
    }

    /// How many samples have been skipped.
    pub fn position(&self) -> usize {
        self.skipped
    }
}

/// All of a recording in a chat, at the rate that models hear.
pub fn decode_audio(audio: &AudioInput) -> Result<Vec<f32>> {
    let mut recording = AudioReader::open(audio, MAX_CHAT_MINUTES)?;
    if recording.peek(MAX_CHAT_MINUTES * 60 * SAMPLE_RATE + 1)?.is_empty() {
        return Err(Error::argument("audio", "it has no samples"));
    }
    Ok(recording.samples)
}

fn undecodable(reason: String) -> Error {
    Error::argument("audio", format!("it is damaged or cut short: {reason}"))
}
