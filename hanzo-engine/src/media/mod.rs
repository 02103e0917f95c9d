//! From an image or a recording, wherever it is, to the pixels or the spectrum that a model wants.
//! Web pages are fetched by the same rules.

#[cfg(not(feature = "vision"))]
mod absent;
#[cfg(feature = "vision")]
mod decode;
#[cfg(any(all(any(feature = "audio", feature = "vision"), feature = "hub"), feature = "search"))]
pub(crate) mod fetch;
#[cfg(any(feature = "audio", feature = "vision"))]
mod locate;
#[cfg(feature = "vision")]
mod resize;
#[cfg(feature = "audio")]
pub(crate) mod sound;
#[cfg(feature = "vision")]
mod source;

#[cfg(not(feature = "vision"))]
pub(crate) use absent::{resize, with_picture};
#[cfg(feature = "vision")]
pub(crate) use {resize::resize, source::with_picture};

#[cfg(feature = "audio")]
pub(crate) use sound::samples_of;

use crate::Error;

/// How much of an image is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Only its header, which is all that its number of tokens depends on.
    Size,
    Pixels,
}

/// These are Pillow's, which widen as an image shrinks.
#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

pub(crate) fn lacks_feature(feature: &str, needy: &str) -> Error {
    Error::Unsupported(format!("this build lacks the `{feature}` feature, which {needy} need"))
}

/// All of a recording in a chat, at the rate that models hear.
#[cfg(not(feature = "audio"))]
pub(crate) fn samples_of(_: &crate::AudioInput) -> crate::Result<Vec<f32>> {
    Err(lacks_feature("audio", "recordings"))
}
