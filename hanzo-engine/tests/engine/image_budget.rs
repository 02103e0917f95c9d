//! The time and memory that images take before they reach the model.

use hanzo_engine::TextMessageRole::User;
use hanzo_engine::{Image, RequestBuilder, VisionMessages};
use hanzo_engine_core::cancel;
use hanzo_engine_media::{DecodeMode, with_decoded_image};
use image::{DynamicImage, ImageFormat};

use super::support::allocations::peak_bytes_held_by;
use super::support::{Tiny, assert_fails, bytes_allocated_by, in_own_process};
use super::vision::{check_each, load, noise};

fn encode(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn png(width: u32, height: u32) -> Vec<u8> {
    encode(&noise(width, height), ImageFormat::Png)
}

fn chat_with(file: &[u8]) -> VisionMessages {
    VisionMessages::new().add_image_message(User, "", [Image::from_bytes(file)])
}

#[test]
fn tokens_are_counted_from_an_images_header_alone() {
    let whole = png(150, 90);
    let header = &whole[..100];
    check_each(Tiny::all_of("vision"), |tiny| {
        let model = load(&tiny.name);
        let send =
            |file| model.send_chat_request(RequestBuilder::from(chat_with(file)).set_sampler_max_len(1));
        assert_eq!(
            model.tokenize_chat(chat_with(header)).unwrap().len(),
            send(&whole).unwrap().usage.prompt_tokens
        );
        assert_fails(send(header), "damaged or cut short");
    });
}

#[test]
fn counting_tokens_decodes_no_pixels() {
    let model = load("idefics3");
    let side = 1000;
    let chat = chat_with(&png(side, side));
    let (_, bytes) = bytes_allocated_by(|| model.tokenize_chat(chat).unwrap());
    assert!(bytes < (side * side) as usize, "{bytes} bytes were allocated");
}

/// The start of a JPEG file with three components. `luma_sampling` is 0x22 for 4:2:0, and 0x11 for 4:4:4.
fn jpeg_header(width: u16, height: u16, is_progressive: bool, luma_sampling: u8, is_rotated: bool) -> Image {
    const BASELINE_FRAME: [u8; 2] = [0xff, 0xc0];
    /// An APP1 segment whose one tag is the orientation 6: turn a quarter to the right.
    const EXIF: &[u8] =
        b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let mut file = encode(&noise(16, 16), ImageFormat::Jpeg);
    let frame = file.windows(2).position(|marker| marker == BASELINE_FRAME).unwrap();
    if is_progressive {
        file[frame + 1] = 0xc2;
    }
    file[frame + 5..][..2].copy_from_slice(&height.to_be_bytes());
    file[frame + 7..][..2].copy_from_slice(&width.to_be_bytes());
    file[frame + 11] = luma_sampling;
    if is_rotated {
        file.splice(2..2, EXIF.iter().copied());
    }
    Image::from_bytes(file)
}

#[test]
fn an_image_whose_copies_would_pass_the_decoding_budget_is_refused_from_its_header() {
    let size =
        |image| with_decoded_image(&image, DecodeMode::HeaderOnly, |image| Ok([image.width, image.height]));
    let too_large = "at most 320 MiB while it is decoded";
    // A phone's 50 megapixels fit twice: for a rotation, or for a progressive file's coefficients at 4:2:0.
    assert_eq!(size(jpeg_header(8192, 6144, false, 0x22, true)).unwrap(), [6144, 8192]);
    assert_eq!(size(jpeg_header(8192, 6144, true, 0x22, true)).unwrap(), [6144, 8192]);
    assert_fails(size(jpeg_header(8192, 6144, true, 0x11, false)), too_large);
    // The largest image fits only once.
    assert_eq!(size(jpeg_header(8192, 8192, false, 0x22, false)).unwrap(), [8192, 8192]);
    assert_fails(size(jpeg_header(8192, 8192, false, 0x22, true)), too_large);
}

#[test]
fn transparency_is_composited_without_a_second_buffer() {
    let side = 1000;
    let file = Image::from_bytes(encode(&DynamicImage::new_rgba8(side, side), ImageFormat::Png));
    let (image, peak_bytes) =
        peak_bytes_held_by(|| with_decoded_image(&file, DecodeMode::Pixels, Ok).unwrap());
    assert!(image.pixels == vec![255; (3 * side * side) as usize]);
    assert!(peak_bytes < (5 * side * side) as usize, "{peak_bytes} bytes were held");
}

#[test]
fn images_share_the_decoding_budget_by_their_bytes() {
    // The budget is global, so no other test may share the process.
    in_own_process(&[], || {
        // Its caller has left, so a decode that has to wait ends in an error.
        let must_wait = |image: &Image| {
            let (_, caller) = flume::bounded(0);
            cancel::on_behalf_of(Some(caller), || with_decoded_image(image, DecodeMode::Pixels, Ok)).is_err()
        };
        let over_half = Image::from(DynamicImage::new_rgb8(8000, 7100));
        let small = Image::from(DynamicImage::new_rgb8(100, 100));
        let while_held = |_| Ok([must_wait(&over_half), must_wait(&small)]);
        assert_eq!(with_decoded_image(&over_half, DecodeMode::Pixels, while_held).unwrap(), [true, false]);
        assert!(!must_wait(&over_half));
    });
}
