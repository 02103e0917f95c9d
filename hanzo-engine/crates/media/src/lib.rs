//! From an image or a recording, wherever it is, to the pixels or the spectrum that a model wants.
//! Web pages are fetched by the same rules.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

#[cfg(not(feature = "vision"))]
mod absent;
#[cfg(feature = "vision")]
mod decode;
#[cfg(any(all(any(feature = "audio", feature = "vision"), feature = "hub"), feature = "search"))]
pub mod fetch;
#[cfg(feature = "diffusion")]
mod generated_image;
#[cfg(any(feature = "audio", feature = "vision"))]
mod locate;
#[cfg(feature = "vision")]
mod resize;
#[cfg(feature = "audio")]
pub mod sound;
#[cfg(feature = "vision")]
mod source;
mod speech;

#[cfg(not(feature = "vision"))]
pub use absent::{resize, with_decoded_image};
#[cfg(feature = "diffusion")]
pub use generated_image::GeneratedImage;
use hanzo_engine_core::Error;
#[cfg(feature = "audio")]
pub use sound::decode_audio;
pub use speech::{Segment, Speech, Transcription, Word};
#[cfg(feature = "vision")]
pub use {resize::resize, source::with_decoded_image};

/// How much of an image is read.
#[derive(Clone, Copy, PartialEq)]
pub enum DecodeMode {
    /// Only its header, which is all that its number of tokens depends on.
    HeaderOnly,
    Pixels,
}

/// These are Pillow's, which widen as an image shrinks.
#[derive(Clone, Copy)]
pub enum ResizeFilter {
    Lanczos,
    Bilinear,
    Bicubic,
}

pub fn missing_feature_error(feature: &str, needy: &str) -> Error {
    Error::Unsupported(format!("this build lacks the `{feature}` feature, which {needy} need"))
}

/// All of a recording in a chat, at the rate that models hear.
#[cfg(not(feature = "audio"))]
pub fn decode_audio(_: &hanzo_engine_core::AudioInput) -> hanzo_engine_core::Result<Vec<f32>> {
    Err(missing_feature_error("audio", "recordings"))
}
