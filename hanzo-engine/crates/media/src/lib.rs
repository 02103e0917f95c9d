//! Decodes images and audio for the models, and encodes what they generate. An internal crate with no stable API.
//!
//! An image goes from its path, URL or bytes to upright RGB pixels in [`with_decoded_image`], and a model's processor
//! then calls [`resize`]. A recording is streamed as mono samples at 16 kHz by `sound::AudioReader`, and becomes a
//! mel spectrogram there too. Inputs are untrusted, so their size, their decoding memory and their download are all
//! bounded. Web search fetches its pages under the same rules.
//!
//! Without the `vision` or the `audio` feature, the entry points remain, and fail with an error that names the feature.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

#[cfg(any(all(any(feature = "audio", feature = "vision"), feature = "hub"), feature = "search"))]
pub mod fetch;
#[cfg(feature = "diffusion")]
mod generated_image;
#[cfg(feature = "vision")]
mod images;
#[cfg(any(feature = "audio", feature = "vision"))]
mod input;
#[cfg(feature = "audio")]
pub mod sound;
mod speech;
mod transcription;
#[cfg(not(feature = "vision"))]
mod without_vision;

#[cfg(feature = "diffusion")]
pub use generated_image::GeneratedImage;
use hanzo_engine_core::Error;
#[cfg(feature = "vision")]
pub use images::{resize, with_decoded_image};
#[cfg(feature = "audio")]
pub use sound::decode_audio;
pub use speech::Speech;
pub use transcription::{Segment, SegmentDecoding, Transcription, Word};
#[cfg(not(feature = "vision"))]
pub use without_vision::{resize, with_decoded_image};

/// How much of an image is decoded.
#[derive(Clone, Copy, PartialEq)]
pub enum DecodeMode {
    /// Only its size, which is all that its number of tokens depends on.
    HeaderOnly,
    Pixels,
}

/// Pillow's resampling filters, which antialias when an image shrinks.
#[derive(Clone, Copy)]
pub enum ResizeFilter {
    Lanczos,
    Bilinear,
    Bicubic,
}

/// The error for a Cargo feature that is off. `needed_by` is a plural, such as "images".
pub fn missing_feature_error(feature: &str, needed_by: &str) -> Error {
    Error::Unsupported(format!("this build lacks the `{feature}` feature, which {needed_by} need"))
}

/// Fails, since this build cannot decode audio.
#[cfg(not(feature = "audio"))]
pub fn decode_audio(_: &hanzo_engine_core::AudioInput) -> hanzo_engine_core::Result<Vec<f32>> {
    Err(missing_feature_error("audio", "recordings"))
}
