//! What images cost before they reach the model.

use image::ImageFormat;

use super::support::{Tiny, assert_fails, bytes_allocated_by};
use super::vision::{check_each, load, noise};
use crate::TextMessageRole::User;
use crate::{Image, RequestBuilder, VisionMessages};

fn png(width: u32, height: u32) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    noise(width, height).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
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
fn counting_tokens_makes_no_pixels() {
    let (model, side) = (load("idefics3"), 1000);
    let chat = chat_with(&png(side, side));
    let (_, bytes) = bytes_allocated_by(|| model.tokenize_chat(chat).unwrap());
    assert!(bytes < (side * side) as usize, "{bytes} bytes were allocated");
}
