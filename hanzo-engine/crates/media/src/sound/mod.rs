//! Streams a recording as mono samples at 16 kHz, and computes mel spectrograms.
//!
//! A recording is decoded only as far as it is read, so transcribing a long one holds only a window of it in memory.

mod decode;
mod opus;
mod resample;
mod spectrogram;

use decode::{Chunk, Decoder};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{AudioInput, Error, Result, cancel};
use resample::Resampler;
pub use resample::resample;
pub use spectrogram::{MelScale, MelSpectrogram};

/// The sample rate that all the audio encoders take, in hertz.
pub const SAMPLE_RATE: usize = 16_000;
const SAMPLES_PER_MINUTE: usize = 60 * SAMPLE_RATE;
const MAX_CHAT_MINUTES: usize = 30;
/// Samples are clamped to this, since a damaged file of floats can hold anything.
const MAX_AMPLITUDE: f32 = 8.0;

/// A window that moves forward over a recording.
pub struct AudioReader {
    /// `None` once the recording has ended.
    decoder: Option<Decoder>,
    resampler: Resampler,
    /// The samples that have been decoded and not yet skipped.
    buffer: Vec<f32>,
    /// The number of samples that have been skipped.
    position: usize,
    max_minutes: usize,
}

impl AudioReader {
    /// Reading beyond `max_minutes` will fail.
    pub fn open(audio: &AudioInput, max_minutes: usize) -> Result<Self> {
        let decoder = catch_panic(decode_error, || Decoder::open(audio))?;
        let resampler = Resampler::new(SAMPLE_RATE, SAMPLE_RATE)?;
        Ok(Self { decoder: Some(decoder), resampler, buffer: Vec::new(), position: 0, max_minutes })
    }

    /// The next `len` samples, or all that are left.
    pub fn peek(&mut self, len: usize) -> Result<&[f32]> {
        while self.buffer.len() < len
            && let Some(decoder) = &mut self.decoder
        {
            cancel::check()?;
            match catch_panic(decode_error, || decoder.next_chunk())? {
                Some(chunk) => self.append(chunk)?,
                None => {
                    self.decoder = None;
                    self.resampler.flush(&mut self.buffer)?;
                }
            }
        }
        if self.position + self.buffer.len() > self.max_minutes * SAMPLES_PER_MINUTE {
            let reason = format!("it is over the limit of {} minutes; split it", self.max_minutes);
            return Err(Error::argument("audio", reason));
        }
        Ok(&self.buffer[..len.min(self.buffer.len())])
    }

    /// Moves past `len` samples, which must have been peeked at.
    pub fn skip(&mut self, len: usize) {
        self.buffer.drain(..len);
        self.position += len;
    }

    /// The number of samples that have been skipped.
    pub fn position(&self) -> usize {
        self.position
    }

    fn append(&mut self, mut chunk: Chunk) -> Result<()> {
        // The rate can change within a file, as it does between chained Ogg streams.
        if chunk.sample_rate != self.resampler.input_rate() {
            self.resampler.flush(&mut self.buffer)?;
            self.resampler = Resampler::new(chunk.sample_rate, SAMPLE_RATE)?;
        }
        for sample in &mut chunk.samples {
            *sample = if sample.is_nan() { 0.0 } else { sample.clamp(-MAX_AMPLITUDE, MAX_AMPLITUDE) };
        }
        self.resampler.push(&chunk.samples, &mut self.buffer)
    }
}

/// Decodes all of a recording that is part of a chat, at [`SAMPLE_RATE`].
pub fn decode_audio(audio: &AudioInput) -> Result<Vec<f32>> {
    let mut reader = AudioReader::open(audio, MAX_CHAT_MINUTES)?;
    // One sample more than the limit is asked for, so that a longer recording fails.
    if reader.peek(MAX_CHAT_MINUTES * SAMPLES_PER_MINUTE + 1)?.is_empty() {
        return Err(Error::argument("audio", "it has no samples"));
    }
    Ok(reader.buffer)
}

fn decode_error(reason: impl std::fmt::Display) -> Error {
    Error::argument("audio", format!("it is damaged or cut short: {reason}"))
}
