//! Scaling a picture as the models' own processors do.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use super::Filter;
use crate::picture::Picture;
use crate::{Error, Result};

/// Each pass rounds to bytes, so their order matters. Pillow and PyTorch go across first.
pub(crate) fn resize(picture: Picture, width: usize, height: usize, filter: Filter) -> Result<Picture> {
    if picture.pixels.is_empty() {
        return Ok(Picture::size_only(width, height));
    }
    let own_height = picture.height;
    pass(pass(picture, width, own_height, filter)?, width, height, filter)
}

fn pass(picture: Picture, width: usize, height: usize, filter: Filter) -> Result<Picture> {
    if (picture.width, picture.height) == (width, height) {
        return Ok(picture);
    }
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        Filter::Lanczos => FilterType::Lanczos3,
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
    }));
    let mut pixels = vec![0; 3 * width * height];
    // The untyped calls would compile the resizer for every other type of pixel too.
    let source =
        TypedImageRef::<U8x3>::from_buffer(picture.width as u32, picture.height as u32, &picture.pixels)
            .map_err(failed)?;
    let mut target = TypedImage::from_buffer(width as u32, height as u32, &mut pixels).map_err(failed)?;
    Resizer::new().resize_typed(&source, &mut target, &options).map_err(failed)?;
    Ok(Picture { width, height, pixels })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resize an image: {error}"))
}
