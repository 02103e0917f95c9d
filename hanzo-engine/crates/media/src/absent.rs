//! Stands in for the image libraries in a build without them.

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Image, Result};

use crate::{Detail, Filter, lacks_feature};

pub fn with_decoded_image<T>(_: &Image, _: Detail, _: impl FnOnce(RgbImage) -> Result<T>) -> Result<T> {
    Err(lacks_feature("vision", "images"))
}

pub fn resize(_: RgbImage, _: usize, _: usize, _: Filter) -> Result<RgbImage> {
    Err(lacks_feature("vision", "images"))
}
