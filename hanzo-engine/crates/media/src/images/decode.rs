//! Decodes an image file to RGB pixels. Its EXIF orientation is applied, and transparency is composited on white.

use std::io::Cursor;

use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbaImage};

use super::memory::{self, BUDGET_BYTES, Reservation};
use crate::DecodeMode;

const MAX_PIXELS: u64 = 1 << 26;
/// The most that JPEG can hold. A longer side, however thin, would make a huge image on its way to being resized.
const MAX_SIDE: u32 = 65_535;
const FORMATS: &str = "PNG, JPEG, WebP, GIF, BMP or TIFF";

pub(super) struct Decoded {
    pub image: RgbImage,
    /// The memory that is reserved for the pixels, if there are any.
    pub reservation: Option<Reservation>,
}

impl Decoded {
    fn size_only(width: u32, height: u32) -> Self {
        Self { image: RgbImage::size_only(width as usize, height as usize), reservation: None }
    }

    fn new(image: image::RgbImage, reservation: Reservation) -> Self {
        let width = image.width() as usize;
        let height = image.height() as usize;
        let mut pixels = image.into_raw();
        pixels.truncate(3 * width * height);
        Self { image: RgbImage { width, height, pixels }, reservation: Some(reservation) }
    }
}

/// Decodes the bytes of a file. Every limit is checked from its header, in either mode.
pub(super) fn from_file(file: &[u8], mode: DecodeMode) -> Result<Decoded> {
    let Some(format) = image::guess_format(file).ok().filter(|format| format.reading_enabled()) else {
        return Err(Error::argument("image", format!("it is not a {FORMATS} file; save it as one")));
    };
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(BUDGET_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(explain)?;

    let (width, height) = decoder.dimensions();
    let pixels = checked_pixel_count(width, height)?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let is_rotated = swaps_sides(orientation);
    let peak_bytes = memory::peak_bytes(file, format, pixels, decoder.color_type(), is_rotated);
    if peak_bytes > BUDGET_BYTES {
        return Err(too_large());
    }
    if mode == DecodeMode::HeaderOnly {
        return Ok(if is_rotated {
            Decoded::size_only(height, width)
        } else {
            Decoded::size_only(width, height)
        });
    }

    let reservation = Reservation::wait_for(peak_bytes)?;
    let decoded = DynamicImage::from_decoder(decoder).map_err(explain)?;
    let opaque =
        if decoded.has_alpha() { composite_on_white(decoded.into_rgba8()) } else { decoded.into_rgb8() };
    let mut upright = DynamicImage::from(opaque);
    upright.apply_orientation(orientation);
    Ok(Decoded::new(upright.into_rgb8(), reservation))
}

/// Converts pixels that the caller has decoded.
pub(super) fn from_pixels(image: &DynamicImage, mode: DecodeMode) -> Result<Decoded> {
    let pixels = checked_pixel_count(image.width(), image.height())?;
    if mode == DecodeMode::HeaderOnly {
        return Ok(Decoded::size_only(image.width(), image.height()));
    }
    let reservation = Reservation::wait_for(memory::converted_bytes(pixels, image.color()))?;
    let opaque = if image.has_alpha() { composite_on_white(image.to_rgba8()) } else { image.to_rgb8() };
    Ok(Decoded::new(opaque, reservation))
}

fn checked_pixel_count(width: u32, height: u32) -> Result<u64> {
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels) || width.max(height) > MAX_SIDE {
        let rule = format!("it must have from 1 to {MAX_PIXELS} pixels, and at most {MAX_SIDE} on a side");
        return Err(Error::argument("image", format!("it is {width}x{height}, and {rule}")));
    }
    Ok(pixels)
}

fn swaps_sides(orientation: Orientation) -> bool {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
}

/// Blends each pixel with white by its alpha, in the image's own buffer.
fn composite_on_white(image: RgbaImage) -> image::RgbImage {
    let (width, height) = image.dimensions();
    let mut bytes = image.into_raw();
    // A pixel's three bytes are written no later in the buffer than its four were read.
    for pixel in 0..width as usize * height as usize {
        let alpha = u32::from(bytes[4 * pixel + 3]);
        for channel in 0..3 {
            let value = u32::from(bytes[4 * pixel + channel]);
            bytes[3 * pixel + channel] = ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        }
    }
    image::RgbImage::from_raw(width, height, bytes).expect("an RGBA buffer is long enough for RGB")
}

fn explain(error: ImageError) -> Error {
    match error {
        ImageError::Limits(_) => too_large(),
        ImageError::Unsupported(error) => {
            Error::argument("image", format!("{error}; save it as a plain {FORMATS} file"))
        }
        error => Error::argument("image", format!("it is damaged or cut short: {error}")),
    }
}

fn too_large() -> Error {
    let budget = ByteSize(BUDGET_BYTES);
    let reason = format!(
        "it is too large to decode: an image can have at most {MAX_PIXELS} pixels, and take at most {budget} while it \
         is decoded; scale it down"
    );
    Error::argument("image", reason)
}
