//! Image files as people save them. The files, and Pillow's reading of them, are made by `images.py`.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use hanzo_engine::{Image, RequestBuilder, Result, TextMessageRole, VisionMessages};
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_media::{DecodeMode, with_decoded_image};
use image::DynamicImage;

use super::support::{Tiny, assert_fails, expected, items, typed};
use super::vision::{check_each, load};

pub(super) fn read(image: Image) -> Result<RgbImage> {
    with_decoded_image(&image, DecodeMode::Pixels, Ok)
}

pub(super) fn sample(name: &str) -> Vec<u8> {
    let files = expected("images");
    let file = items(&files["files"]).iter().find(|file| file["name"] == name).unwrap();
    BASE64_STANDARD.decode(file["data"].as_str().unwrap()).unwrap()
}

#[test]
fn every_kind_of_file_gives_the_upright_image_on_white() {
    for file in items(&expected("images")["files"]) {
        let name = file["name"].as_str().unwrap();
        let decoded = read(Image::from_bytes(sample(name))).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!((decoded.width, decoded.height), (60, 36), "{name}");
        let header_only =
            with_decoded_image(&Image::from_bytes(sample(name)), DecodeMode::HeaderOnly, Ok).unwrap();
        assert_eq!(header_only, RgbImage::size_only(60, 36), "{name}");
        let centres = [(15, 9), (45, 9), (15, 27), (45, 27)]
            .map(|(x, y)| &decoded.pixels[3 * (60 * y + x)..][..3])
            .concat();
        let pillows = typed::<Vec<u8>>(&file["quarters"]);
        let tolerance = if name.contains("jpeg") || name.contains("lossy") { 4 } else { 1 };
        assert!(
            centres.iter().zip(&pillows).all(|(ours, pillows)| ours.abs_diff(*pillows) <= tolerance),
            "{name}: {centres:?}, not {pillows:?}"
        );
    }
}

#[test]
fn every_source_gives_the_same_image() {
    let bytes = sample("RGBA png");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("named wrongly.jpg");
    let text = BASE64_STANDARD.encode(&bytes);
    std::fs::write(&path, &bytes).unwrap();
    let sources = [
        Image::from_path(path),
        image::load_from_memory(&bytes).unwrap().into(),
        Image::from_public_url(format!("data:image/jpeg;base64,{}\r\n{}\n", &text[..76], &text[76..])),
        Image::from_url(format!("DATA:;base64,{}", BASE64_URL_SAFE_NO_PAD.encode(&bytes))),
    ];
    for source in sources {
        assert_eq!(read(source).unwrap(), read(Image::from_bytes(&*bytes)).unwrap());
    }
}

#[test]
fn what_is_not_an_image_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    assert_fails(read(Image::from_bytes("<html>")), "not a PNG, JPEG, WebP, GIF, BMP or TIFF file");
    assert_fails(read(Image::from_bytes(&sample("RGB png")[..70])), "damaged or cut short");
    assert_fails(read(Image::from_path(folder.path())), "not a regular file");
    assert_fails(read(Image::from_path(folder.path().join("absent.png"))), "absent.png");
    assert_fails(read(Image::from_url("data:image/png;base64,@@")), "not base64");
    assert_fails(read(Image::from_url("data:image/png,abc")), "must start like");
    assert_fails(read(DynamicImage::new_rgb8(0, 5).into()), "0x5");
    let bomb = BASE64_STANDARD.decode(expected("images")["bomb"].as_str().unwrap()).unwrap();
    assert_fails(read(Image::from_bytes(bomb)), "67108864 pixels");
}

#[test]
fn damaged_files_give_an_image_or_an_error() {
    let mut random = super::support::Random::new("damage");
    for file in items(&expected("images")["files"]) {
        let original = sample(file["name"].as_str().unwrap());
        for _ in 0..30 {
            let mut bytes = original.clone();
            bytes[random.below(original.len())] ^= 1 << random.below(8);
            match read(Image::from_bytes(bytes)) {
                Ok(decoded) => assert_eq!(decoded.pixels.len(), 3 * decoded.width * decoded.height),
                Err(error) => assert!(error.to_string().starts_with("invalid `image`"), "{error}"),
            }
        }
    }
}

#[test]
fn huge_and_tiny_images_are_scaled_or_refused() {
    check_each(Tiny::all_of("vision"), |tiny| {
        let model = load(&tiny.name);
        let refuses_slivers = tiny.name.starts_with("qwen")
            || tiny.name.starts_with("glm4v")
            || ["llava", "llava-padded", "minicpmo"].contains(&&*tiny.name);
        // A camera's size is slow to scale, and one model of each way of scaling will do.
        let is_typical = ["gemma3", "idefics3", "llava_next", "qwen2_vl"].contains(&&*tiny.name);
        let large = if is_typical { (7000, 5000) } else { (1400, 1000) };
        for (width, height) in [large, (1, 1), (3, 700), (700, 3), (1, 60_000)] {
            let chat = VisionMessages::new().add_image_message(
                TextMessageRole::User,
                "",
                [DynamicImage::from(image::RgbImage::new(width, height))],
            );
            let response = model.send_chat_request(RequestBuilder::from(chat).set_sampler_max_len(1));
            let is_sliver = width.min(height) * 200 < width.max(height);
            if refuses_slivers && is_sliver {
                assert_fails(response, "at most 200 times");
            } else {
                assert!(response.unwrap().usage.prompt_tokens < 400);
            }
        }
    });
}
