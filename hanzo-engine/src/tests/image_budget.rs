//! What images cost before they reach the model.

use image::{DynamicImage, GrayImage};

use super::support::{Tiny, bytes_allocated_by};
use super::vision::{check_each, load};
use crate::TextMessageRole::User;
use crate::{Image, RequestBuilder, VisionMessages};

fn png(image: &DynamicImage) -> Image {
    let mut file = std::io::Cursor::new(Vec::new());
    image.write_to(&mut file, image::ImageFormat::Png).unwrap();
    Image::from_bytes(file.into_inner())
}

#[test]
fn counting_tokens_decodes_no_image() {
    let side = 1000;
    let chat = VisionMessages::new().add_image_message(User, "", [png(&GrayImage::new(side, side).into())]);
    check_each(Tiny::all_of("vision"), |tiny| {
        let model = load(&tiny.name);
        let (tokens, bytes) = bytes_allocated_by(|| model.tokenize_chat(chat.clone()).unwrap());
        assert!(bytes < (side * side) as usize, "{bytes} bytes were allocated");
        let response =
            model.send_chat_request(RequestBuilder::from(chat.clone()).set_sampler_max_len(1)).unwrap();
        assert_eq!(tokens.len(), response.usage.prompt_tokens);
    });
}
