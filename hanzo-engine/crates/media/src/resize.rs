//! Scaling a picture as the models' own processors do.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};

use crate::ResizeFilter;

/// Each pass rounds to bytes, so their order matters. Pillow and PyTorch go across first.
pub fn resize(picture: RgbImage, width: usize, height: usize, filter: ResizeFilter) -> Result<RgbImage> {
    if picture.pixels.is_empty() {
        return Ok(RgbImage::size_only(width, height));
    }
    let own_height = picture.height;
    pass(pass(picture, width, own_height, filter)?, width, height, filter)
}

fn pass(picture: RgbImage, width: usize, height: usize, filter: ResizeFilter) -> Result<RgbImage> {
    if (picture.width, picture.height) == (width, height) {
        return Ok(picture);
    }
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        ResizeFilter::Lanczos => FilterType::Lanczos3,
        ResizeFilter::Bilinear => FilterType::Bilinear,
        ResizeFilter::Bicubic => FilterType::CatmullRom,
    }));
    let mut pixels = vec![0; 3 * width * height];
    // The untyped calls would compile the resizer for every other type of pixel too.
    let source =
        TypedImageRef::<U8x3>::from_buffer(picture.width as u32, picture.height as u32, &picture.pixels)
            .map_err(failed)?;
    let mut target = TypedImage::from_buffer(width as u32, height as u32, &mut pixels).map_err(failed)?;
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(failed)?;
    Ok(RgbImage { width, height, pixels })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resize an image: {error}"))
}
