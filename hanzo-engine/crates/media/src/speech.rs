//! Generated speech, and its file formats.

use hanzo_engine_core::response::FinishReason;

/// Speech that a model has generated.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Speech {
    /// Mono samples, from -1 to 1.
    pub samples: Vec<f32>,
    /// The number of samples in a second.
    pub sample_rate: u32,
    /// `Length` if it was cut short at the limit.
    pub finish_reason: FinishReason,
}

impl Speech {
    #[doc(hidden)]
    pub fn new(samples: Vec<f32>, sample_rate: u32, finish_reason: FinishReason) -> Self {
        Self { samples, sample_rate, finish_reason }
    }

    /// The same sound at another rate, from 1,000 to 768,000 Hz.
    #[cfg(feature = "audio")]
    pub fn resampled(&self, sample_rate: u32) -> hanzo_engine_core::Result<Self> {
        let samples = crate::sound::resample(&self.samples, self.sample_rate as usize, sample_rate as usize)?;
        Ok(Self { samples, sample_rate, finish_reason: self.finish_reason })
    }

    /// The speech as signed 16-bit little-endian samples, with no header.
    pub fn to_pcm(&self) -> Vec<u8> {
        self.samples
            .iter()
            .flat_map(|sample| ((sample * f32::from(i16::MAX)).round() as i16).to_le_bytes())
            .collect()
    }

    /// The speech as a 16-bit WAV file.
    pub fn to_wav(&self) -> Vec<u8> {
        const PCM_FORMAT: u16 = 1;
        const CHANNELS: u16 = 1;
        const BYTES_PER_SAMPLE: u16 = 2;
        let mut format = Vec::new();
        format.extend(PCM_FORMAT.to_le_bytes());
        format.extend(CHANNELS.to_le_bytes());
        format.extend(self.sample_rate.to_le_bytes());
        format.extend(self.sample_rate.saturating_mul(BYTES_PER_SAMPLE.into()).to_le_bytes());
        format.extend(BYTES_PER_SAMPLE.to_le_bytes());
        format.extend((8 * BYTES_PER_SAMPLE).to_le_bytes());
        let chunks =
            [&b"WAVE"[..], &riff_chunk(b"fmt ", &format), &riff_chunk(b"data", &self.to_pcm())].concat();
        riff_chunk(b"RIFF", &chunks)
    }
}

fn riff_chunk(id: &[u8; 4], contents: &[u8]) -> Vec<u8> {
    [id, &(contents.len() as u32).to_le_bytes(), contents].concat()
}

impl std::fmt::Debug for Speech {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Speech({} samples at {} Hz, {})", self.samples.len(), self.sample_rate, self.finish_reason)
    }
}
