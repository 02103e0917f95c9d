//! Bounds the memory that image decoding takes, over all requests and threads.
//!
//! An image's header gives its peak: the decoded pixels, and whichever copy is largest of those that its decoder, its
//! conversion to RGB and its rotation need. An image reserves that much of one budget before it is decoded, and waits
//! if need be. An image that would not fit the budget alone is refused.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use hanzo_engine_core::{Result, cancel};
use image::{ColorType, ImageFormat};

pub(super) const BUDGET_BYTES: u64 = 320 << 20;
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(10);

static RESERVED_BYTES: Mutex<u64> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();
/// Held by the image that is next, so that a stream of small images cannot starve a large one.
static NEXT_IN_LINE: Mutex<()> = Mutex::new(());

/// A part of the budget, which is released when this is dropped.
pub(super) struct Reservation {
    bytes: u64,
}

impl Reservation {
    /// Waits until `bytes`, which must not exceed the budget, are free. Fails if the caller leaves meanwhile.
    pub fn wait_for(bytes: u64) -> Result<Self> {
        let _next_in_line = NEXT_IN_LINE.lock().unwrap_or_else(PoisonError::into_inner);
        let mut reserved = RESERVED_BYTES.lock().unwrap_or_else(PoisonError::into_inner);
        while *reserved + bytes > BUDGET_BYTES {
            cancel::check()?;
            (reserved, _) =
                RELEASED.wait_timeout(reserved, CANCEL_POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner);
        }
        *reserved += bytes;
        Ok(Self { bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *RESERVED_BYTES.lock().unwrap_or_else(PoisonError::into_inner) -= self.bytes;
        RELEASED.notify_one();
    }
}

/// The size of the 8-bit buffer that an image of this colour type is converted in: RGBA if it has alpha, or else RGB.
pub(super) fn converted_bytes(pixels: u64, color: ColorType) -> u64 {
    if color.has_alpha() { 4 * pixels } else { 3 * pixels }
}

/// The most memory that `file` takes at once on its way to upright RGB.
pub(super) fn peak_bytes(
    file: &[u8],
    format: ImageFormat,
    pixels: u64,
    color: ColorType,
    is_rotated: bool,
) -> u64 {
    let decoded = pixels * u64::from(color.bytes_per_pixel());
    let converted = converted_bytes(pixels, color);
    let decoder_buffers = match format {
        // The decoder copies the file.
        ImageFormat::Jpeg => file.len() as u64 + progressive_jpeg_bytes(file, pixels).unwrap_or(0),
        ImageFormat::Tiff => decoded,
        // A frame is decoded to RGBA before it is drawn. GIF has its palette indices too, and WebP its YUV planes.
        ImageFormat::Gif => 5 * pixels,
        ImageFormat::WebP if color.has_alpha() => 6 * pixels,
        ImageFormat::WebP => 4 * pixels,
        _ => 0,
    };
    let is_converted_in_place = matches!(color, ColorType::Rgb8 | ColorType::Rgba8);

    let while_decoding = decoded + decoder_buffers;
    let while_converting = if is_converted_in_place { decoded } else { decoded + converted };
    let while_rotating = if is_rotated { converted + 3 * pixels } else { converted };
    while_decoding.max(while_converting).max(while_rotating)
}

/// For a progressive JPEG, the size of its DCT coefficients, which the decoder keeps until the last scan.
fn progressive_jpeg_bytes(file: &[u8], pixels: u64) -> Option<u64> {
    const PROGRESSIVE_FRAME: u8 = 0xc2;
    const START_OF_SCAN: u8 = 0xda;

    // After the first two bytes, each segment has 0xff, a marker, and a length that counts itself.
    let mut rest = file.get(2..)?;
    let frame = loop {
        rest = match *rest {
            [0xff, PROGRESSIVE_FRAME, _, _, ref frame @ ..] => break frame,
            [0xff, START_OF_SCAN, ..] => return None,
            [0xff, 0x01..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..)?
            }
            // Decoders skip padding between segments.
            _ => rest.get(1..)?,
        };
    };
    // The precision, the height and the width take five bytes. Then each component has an id, its horizontal and
    // vertical sampling factors in one byte, and a table.
    let (&num_components, components) = frame.get(5..)?.split_first()?;
    let samples = components
        .chunks_exact(3)
        .take(num_components.into())
        .map(|component| u64::from(component[1] >> 4) * u64::from(component[1] & 0xf));
    let full_resolution = samples.clone().max()?;
    (size_of::<i16>() as u64 * pixels * samples.sum::<u64>()).checked_div(full_resolution)
}
