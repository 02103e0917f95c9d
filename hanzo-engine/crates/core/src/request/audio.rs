//! A recording in a message, or to be transcribed.

use std::path::PathBuf;
use std::sync::Arc;

/// A WAV, MP3, FLAC, Ogg, WebM or M4A recording, at any rate and with any channels. It is read when its request is sent.
///
/// Its channels are averaged. Clones share their data.
#[derive(Clone, PartialEq)]
pub struct AudioInput(pub Arc<AudioSource>);

/// Where a recording's data is. With `public_only`, a URL may not lead to this machine or a private network.
#[derive(PartialEq)]
pub enum AudioSource {
    Samples { samples: Vec<f32>, sample_rate: u32 },
    Encoded(Vec<u8>),
    Path(PathBuf),
    Url { url: String, public_only: bool },
}

impl AudioInput {
    /// One channel of samples from -1 to 1, with `sample_rate` of them to the second.
    pub fn from_samples(samples: impl Into<Vec<f32>>, sample_rate: u32) -> Self {
        Self(Arc::new(AudioSource::Samples { samples: samples.into(), sample_rate }))
    }

    /// The contents of an audio file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(AudioSource::Encoded(bytes.into())))
    }

    /// An audio file, which is read a little at a time.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self(Arc::new(AudioSource::Path(path.into())))
    }

    /// See [`Image::from_url`](crate::Image::from_url).
    pub fn from_url(url: impl Into<String>) -> Self {
        Self(Arc::new(AudioSource::Url { url: url.into(), public_only: false }))
    }

    /// See [`Image::from_public_url`](crate::Image::from_public_url).
    pub fn from_public_url(url: impl Into<String>) -> Self {
        Self(Arc::new(AudioSource::Url { url: url.into(), public_only: true }))
    }
}

impl std::fmt::Debug for AudioInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &*self.0 {
            AudioSource::Samples { samples, sample_rate } => {
                write!(f, "AudioInput({} samples at {sample_rate} Hz)", samples.len())
            }
            AudioSource::Encoded(bytes) => write!(f, "AudioInput({} bytes)", bytes.len()),
            AudioSource::Path(path) => write!(f, "AudioInput({})", path.display()),
            AudioSource::Url { url, .. } => write!(f, "AudioInput({url:.80})"),
        }
    }
}
