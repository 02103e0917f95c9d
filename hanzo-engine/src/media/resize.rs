//! Scaling a picture as the models' own processors do.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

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
    let source = ImageRef::new(picture.width as u32, picture.height as u32, &picture.pixels, PixelType::U8x3);
    let mut target = Image::new(width as u32, height as u32, PixelType::U8x3);
    Resizer::new().resize(&source.map_err(failed)?, &mut target, &options).map_err(failed)?;
    Ok(Picture { width, height, pixels: target.into_vec() })
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("cannot resize an image: {error}"))
}
