//! From an image, wherever it is, to pixels of the size that a model wants. Web pages are fetched by the same rules.

#[cfg(not(feature = "vision"))]
mod absent;
#[cfg(feature = "vision")]
mod decode;
#[cfg(any(all(feature = "vision", feature = "hub"), feature = "search"))]
pub(crate) mod fetch;
#[cfg(feature = "vision")]
mod resize;
#[cfg(feature = "vision")]
mod source;

#[cfg(not(feature = "vision"))]
pub(crate) use absent::{resize, with_picture};
#[cfg(feature = "vision")]
pub(crate) use {resize::resize, source::with_picture};

use crate::Error;

/// These are Pillow's, which widen as an image shrinks.
#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

pub(crate) fn unsupported() -> Error {
    Error::Unsupported("this build lacks the `vision` feature, which images need".into())
}
