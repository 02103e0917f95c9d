//! From an image file's bytes to upright, opaque pixels.

use std::io::Cursor;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits};

use crate::DecodeMode;

const MAX_PIXELS: u64 = 1 << 26;
/// The most that JPEG can hold. A longer side, however thin, would make a huge image on its way to being resized.
const MAX_SIDE: u32 = 65_535;
/// Four channels of a byte at the largest size.
const MAX_DECODED_BYTES: u64 = 4 * MAX_PIXELS;
/// Larger images take turns, so that a crowd of them cannot use up the memory.
const LARGE_PIXELS: u64 = 1 << 22;
const FORMATS: &str = "PNG, JPEG, WebP, GIF, BMP or TIFF";

pub(super) fn decode<T>(
    bytes: &[u8],
    detail: DecodeMode,
    work: impl FnOnce(RgbImage) -> Result<T>,
) -> Result<T> {
    let mut reader = ImageReader::new(Cursor::new(bytes))
        .with_guessed_format()
        .map_err(|error| unreadable(error.into()))?;
    if !reader.format().is_some_and(|format| format.reading_enabled()) {
        return Err(Error::argument("image", format!("it is not a {FORMATS} file; save it as one")));
    }
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits.clone());
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    limits.reserve(decoder.total_bytes()).map_err(unreadable)?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    if detail == DecodeMode::HeaderOnly {
        let mut probe = DynamicImage::new_luma8(2, 1);
        probe.apply_orientation(orientation);
        let is_turned = probe.width() == 1;
        let (width, height) = if is_turned { (height, width) } else { (width, height) };
        return work(RgbImage::size_only(width as usize, height as usize));
    }
    let _turn = wait_for_turn(width, height);
    let mut image = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder).map_err(unreadable)?));
    image.apply_orientation(orientation);
    work(picture(image.into_rgb8()))
}

pub(super) fn convert<T>(
    image: &DynamicImage,
    detail: DecodeMode,
    work: impl FnOnce(RgbImage) -> Result<T>,
) -> Result<T> {
    check_size(image.width(), image.height())?;
    if detail == DecodeMode::HeaderOnly {
        return work(RgbImage::size_only(image.width() as usize, image.height() as usize));
    }
    let _turn = wait_for_turn(image.width(), image.height());
    work(picture(on_white(image.clone())))
}

fn check_size(width: u32, height: u32) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_SIDE {
        let rule = format!("it must have from 1 to {MAX_PIXELS} pixels, and at most {MAX_SIDE} on a side");
        return Err(Error::argument("image", format!("it is {width}x{height}, and {rule}")));
    }
    Ok(())
}

/// A large image waits until no other is being decoded. A small one needs no turn.
fn wait_for_turn(width: u32, height: u32) -> Option<MutexGuard<'static, ()>> {
    static ONE_LARGE_IMAGE: Mutex<()> = Mutex::new(());
    let is_large = u64::from(width) * u64::from(height) > LARGE_PIXELS;
    is_large.then(|| ONE_LARGE_IMAGE.lock().unwrap_or_else(PoisonError::into_inner))
}

fn on_white(image: DynamicImage) -> image::RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    image::RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image[(x, y)].0.map(u32::from);
        colour.map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}

fn picture(image: image::RgbImage) -> RgbImage {
    let (width, height, mut pixels) = (image.width() as usize, image.height() as usize, image.into_raw());
    pixels.truncate(3 * width * height);
    RgbImage { width, height, pixels }
}

fn unreadable(error: ImageError) -> Error {
    Error::argument(
        "image",
        match error {
            ImageError::Limits(_) => {
                format!(
                    "it is too large to decode; it can have at most {MAX_PIXELS} pixels, or half as many of 16 bits"
                )
            }
            ImageError::Unsupported(error) => format!("{error}; save it as a plain {FORMATS} file"),
            error => format!("it is damaged or cut short: {error}"),
        },
    )
}
