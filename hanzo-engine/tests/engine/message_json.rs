//! Messages and chats, to JSON and back.

use hanzo_engine::{Image, Message, TextMessageRole, TextMessages, ToolCallResponse};
use serde_json::json;

#[test]
fn a_chat_is_openais_list_of_messages_and_comes_back_whole() {
    let image = Image::from_public_url("https://example.com/a.png");
    let call = ToolCallResponse::new("call_1", "book", r#"{"room": 4}"#);
    let chat = TextMessages::new()
        .push(Message::new(TextMessageRole::User, "Is é").add_image(image).add_text("free?").with_name("Ana"))
        .push(Message::new(TextMessageRole::Assistant, "").with_reasoning("Ask.").with_tool_calls(vec![call]))
        .push(Message::new(TextMessageRole::Tool, "yes").with_tool_call_id("call_1"));
    let expected = json!([
        {"role": "user", "name": "Ana", "content": [
            {"type": "text", "text": "Is é"},
            {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
            {"type": "text", "text": "free?"},
        ]},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [
            {"type": "function", "id": "call_1", "function": {"name": "book", "arguments": "{\"room\": 4}"}},
        ]},
        {"role": "tool", "content": "yes", "tool_call_id": "call_1"},
    ]);
    assert_eq!(json!(chat), expected);
    assert_eq!(serde_json::from_value::<TextMessages>(expected).unwrap().messages(), chat.messages());
}

#[test]
fn a_stored_message_names_no_file() {
    for url in ["/etc/hostname", "file:///etc/hostname", "photo.png"] {
        let message = json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]});
        assert!(
            serde_json::from_value::<Message>(message)
                .unwrap_err()
                .to_string()
                .contains("is not a `data:` URI")
        );
    }
    let missing = Message::new(TextMessageRole::User, "").add_image(Image::from_path("absent.png"));
    assert!(serde_json::to_string(&missing).unwrap_err().to_string().contains("absent.png"));
}

#[cfg(all(feature = "audio", feature = "vision"))]
#[test]
fn pixels_and_samples_come_back_exactly() {
    use base64::Engine;
    use hanzo_engine::{AudioInput, image};
    use hanzo_engine_media::sound::decode_audio;

    let pixels =
        image::DynamicImage::from(image::RgbImage::from_fn(5, 3, |x, y| [x as u8, y as u8, 7].into()));
    let samples = [0.25, -1.0, 1e-9, 0.0];
    let audio = AudioInput::from_samples(samples, 16_000);
    let parts =
        json!(Message::new(TextMessageRole::User, "").add_image(pixels.clone()).add_audio(audio))["content"]
            .take();

    let png = parts[0]["image_url"]["url"].as_str().unwrap().strip_prefix("data:image/png;base64,").unwrap();
    assert_eq!(
        image::load_from_memory(&base64::prelude::BASE64_STANDARD.decode(png).unwrap()).unwrap(),
        pixels
    );
    assert_eq!(
        decode_audio(&AudioInput::from_url(parts[1]["audio_url"]["url"].as_str().unwrap())).unwrap(),
        samples
    );
}
