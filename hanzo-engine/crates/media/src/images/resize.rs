//! Resizes an image as the models' own processors do.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};

use crate::ResizeFilter;

/// Resizes `image`. One that has only a size gets only the new size.
pub fn resize(image: RgbImage, width: usize, height: usize, filter: ResizeFilter) -> Result<RgbImage> {
    if image.pixels.is_empty() {
        return Ok(RgbImage::size_only(width, height));
    }
    // Each pass rounds to bytes, so their order matters. Pillow and PyTorch do the horizontal one first.
    let original_height = image.height;
    let image = resize_pass(image, width, original_height, filter)?;
    resize_pass(image, width, height, filter)
}

fn resize_pass(image: RgbImage, width: usize, height: usize, filter: ResizeFilter) -> Result<RgbImage> {
    if image.width == width && image.height == height {
        return Ok(image);
    }
    let filter = match filter {
        ResizeFilter::Lanczos => FilterType::Lanczos3,
        ResizeFilter::Bilinear => FilterType::Bilinear,
        ResizeFilter::Bicubic => FilterType::CatmullRom,
    };
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    let mut pixels = vec![0; 3 * width * height];
    // The typed API is used because the untyped one would compile the resizer for every other type of pixel too.
    let source = TypedImageRef::<U8x3>::from_buffer(image.width as u32, image.height as u32, &image.pixels)
        .map_err(resize_error)?;
    let mut target =
        TypedImage::from_buffer(width as u32, height as u32, &mut pixels).map_err(resize_error)?;
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(resize_error)?;
    Ok(RgbImage { width, height, pixels })
}

fn resize_error(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resize an image: {error}"))
}
