//! An image or a recording that a person names in the terminal.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine::{AudioInput, Image, Message, Model, ModelKind, TextMessageRole, VisionMessages, image};
use serde_json::{Value, json};

/// A URL, or a `data:` URI of a file, so that a chat does not change or break when the file does.
#[derive(Clone)]
pub enum Attachment {
    Image(String),
    Audio(String),
}

impl Attachment {
    pub fn image(name: &str, model: &Model) -> Result<Self> {
        ensure!(model.kind() == ModelKind::Vision, "this model reads only text; use a vision model");
        let image = if is_url(name) { Image::from_url(name) } else { Image::from_path(path_of(name)) };
        model.tokenize_chat(VisionMessages::new().add_image_message(TextMessageRole::User, "", [image]))?;
        url_of(name, |bytes| Ok(image::guess_format(bytes)?.to_mime_type())).map(Self::Image)
    }

    pub fn audio(name: &str, model: &Model) -> Result<Self> {
        model.tokenize_chat(VisionMessages::new().add_audio_message(
            TextMessageRole::User,
            "",
            [recording(name)],
        ))?;
        url_of(name, |_| Ok("application/octet-stream")).map(Self::Audio)
    }

    pub fn add_to(self, message: Message) -> Message {
        match self {
            Self::Image(url) => message.add_image(Image::from_url(url)),
            Self::Audio(url) => message.add_audio(AudioInput::from_url(url)),
        }
    }

    /// As a part of a chat request's message.
    pub fn to_json(&self) -> Value {
        match self {
            Self::Image(url) => json!({"type": "image_url", "image_url": {"url": url}}),
            Self::Audio(url) => json!({"type": "audio_url", "audio_url": {"url": url}}),
        }
    }
}

pub fn recording(name: &str) -> AudioInput {
    if is_url(name) { AudioInput::from_url(name) } else { AudioInput::from_path(path_of(name)) }
}

fn is_url(name: &str) -> bool {
    name.starts_with("http://") || name.starts_with("https://")
}

fn url_of(name: &str, media_type: impl Fn(&[u8]) -> Result<&'static str>) -> Result<String> {
    if is_url(name) {
        return Ok(name.into());
    }
    let path = path_of(name);
    let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!("data:{};base64,{}", media_type(&bytes)?, BASE64_STANDARD.encode(&bytes)))
}

/// A terminal quotes or escapes the name of a file that is dropped on it, and no shell has undone that.
fn path_of(name: &str) -> PathBuf {
    if Path::new(name).exists() {
        return name.into();
    }
    let name = name.trim_matches(['"', '\'']).replace("\\ ", " ");
    name.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| (&name).into(), |(rest, home)| home.join(rest))
}
