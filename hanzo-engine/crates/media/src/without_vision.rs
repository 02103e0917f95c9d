//! The image entry points of a build without the `vision` feature. Both fail with an error that names it.

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Image, Result};

use crate::{DecodeMode, ResizeFilter, missing_feature_error};

pub fn with_decoded_image<T>(_: &Image, _: DecodeMode, _: impl FnOnce(RgbImage) -> Result<T>) -> Result<T> {
    Err(missing_feature_error("vision", "images"))
}

pub fn resize(_: RgbImage, _: usize, _: usize, _: ResizeFilter) -> Result<RgbImage> {
    Err(missing_feature_error("vision", "images"))
}
