//! Transcripts and speech, and the files that hold them.

use hanzo_engine_core::response::FinishReason;

/// What was said in a recording.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Transcription {
    /// All of it. It is empty if nothing was said.
    pub text: String,
    /// The code of the language that was spoken, if it was named or detected.
    pub language: Option<String>,
    /// The length of the recording, in seconds.
    pub duration: f64,
    /// The same text in timed parts: Whisper's phrases if it timed them, and otherwise up to 30 seconds each.
    pub segments: Vec<Segment>,
    /// The same text word by word, if word timestamps were asked for.
    pub words: Vec<Word>,
}

/// A part of a [`Transcription`].
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds from the start of the recording.
    pub start: f64,
    /// In seconds from the start of the recording.
    pub end: f64,
    /// What was said.
    pub text: String,
}

/// A word of a [`Transcription`]. In a language that is written without spaces, it is a few characters.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Word {
    /// In seconds from the start of the recording.
    pub start: f64,
    /// In seconds from the start of the recording.
    pub end: f64,
    /// The word with its punctuation, and no space around it.
    pub text: String,
}

impl Word {
    #[doc(hidden)]
    pub fn new(start: f64, end: f64, text: String) -> Self {
        Self { start, end, text }
    }
}

/// A spoken text.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Speech {
    /// One channel, from -1 to 1.
    pub samples: Vec<f32>,
    /// How many of them make a second.
    pub sample_rate: u32,
    /// `Length` if it was cut short at the limit.
    pub finish_reason: FinishReason,
}

impl Transcription {
    /// As SubRip subtitles.
    pub fn to_srt(&self) -> String {
        // The format has no escapes, so a space breaks up anything that looks like a cue's times.
        let cue = |(number, part): (usize, &Segment)| {
            format!("{number}\n{}\n{}\n\n", part.times(','), part.line().replace("-->", "-- >"))
        };
        (1..).zip(&self.segments).map(cue).collect()
    }

    /// As WebVTT subtitles.
    pub fn to_vtt(&self) -> String {
        let escaped = |text: String| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let cues =
            self.segments.iter().map(|part| format!("{}\n{}\n\n", part.times('.'), escaped(part.line())));
        ["WEBVTT\n\n".to_owned()].into_iter().chain(cues).collect()
    }
}

impl Segment {
    #[doc(hidden)]
    pub fn new(start: f64, end: f64, text: String) -> Self {
        Self { start, end, text }
    }

    fn times(&self, point: char) -> String {
        let clock = |seconds: f64| {
            let all = (seconds * 1000.0).round() as u64;
            format!(
                "{:02}:{:02}:{:02}{point}{:03}",
                all / 3_600_000,
                all / 60_000 % 60,
                all / 1000 % 60,
                all % 1000
            )
        };
        format!("{} --> {}", clock(self.start), clock(self.end))
    }

    /// A blank line would end the cue.
    fn line(&self) -> String {
        self.text.split_whitespace().collect::<Vec<_>>().join(" ")
    }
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

    /// As signed 16-bit little-endian samples, with no header.
    pub fn to_pcm(&self) -> Vec<u8> {
        self.samples
            .iter()
            .flat_map(|sample| ((sample * f32::from(i16::MAX)).round() as i16).to_le_bytes())
            .collect()
    }

    /// As a WAV file of 16 bits.
    pub fn to_wav(&self) -> Vec<u8> {
        const ONE_CHANNEL_OF_PCM: u32 = 1 << 16 | 1;
        const SIXTEEN_BITS_IN_TWO_BYTES: u32 = 16 << 16 | 2;
        let (data, rate) = (self.to_pcm(), self.sample_rate);
        let [file_len, data_len] = [36, 0].map(|header| (header + data.len() as u32).to_le_bytes());
        let format = [16, ONE_CHANNEL_OF_PCM, rate, rate.saturating_mul(2), SIXTEEN_BITS_IN_TWO_BYTES]
            .map(u32::to_le_bytes);
        [b"RIFF", &file_len[..], b"WAVEfmt ", format.as_flattened(), b"data", &data_len, &data].concat()
    }
}

impl std::fmt::Debug for Speech {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Speech({} samples at {} Hz, {})", self.samples.len(), self.sample_rate, self.finish_reason)
    }
}
