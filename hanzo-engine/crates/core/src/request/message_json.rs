//! Messages to and from OpenAI's JSON, for programs that store their chats.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Attachment, AudioSource, ImageSource};
use crate::{AudioInput, Error, Image, Message, Result, TextMessageRole, TextMessages, ToolCallResponse};

const UNKNOWN_MEDIA_TYPE: &str = "application/octet-stream";

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a message with `role` and `content`")]
struct MessageJson {
    role: String,
    content: Option<Content>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<ToolCallJson>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "`content` must be a string, or a list of `text`, `image_url` and `audio_url` parts"
)]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part {
    Text { text: String },
    ImageUrl { image_url: Url },
    AudioUrl { audio_url: Url },
}

#[derive(Serialize, Deserialize)]
struct Url {
    url: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
struct ToolCallJson {
    id: String,
    function: FunctionJson,
}

#[derive(Serialize, Deserialize)]
struct FunctionJson {
    name: String,
    arguments: String,
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut calls = Vec::new();
        for ToolCallResponse { id, function } in self.tool_calls.iter().cloned() {
            calls.push(ToolCallJson {
                id,
                function: FunctionJson { name: function.name, arguments: function.arguments },
            });
        }
        let json = MessageJson {
            role: self.role.clone(),
            content: Some(content_of(self).map_err(ser::Error::custom)?),
            name: self.name.clone(),
            reasoning_content: self.reasoning.clone(),
            tool_calls: Some(calls).filter(|calls| !calls.is_empty()),
            tool_call_id: self.tool_call_id.clone(),
        };
        json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = MessageJson::deserialize(deserializer)?;
        let parts = match json.content {
            Some(Content::Parts(parts)) => parts,
            Some(Content::Text(text)) => vec![Part::Text { text }],
            None => Vec::new(),
        };
        let mut message = Self::new(TextMessageRole::Custom(json.role), "");
        for part in parts {
            message = match part {
                Part::Text { text } => message.add_text(text),
                Part::ImageUrl { image_url } => {
                    message.add_image(Image::from_public_url(image_url.checked()?))
                }
                Part::AudioUrl { audio_url } => {
                    message.add_audio(AudioInput::from_public_url(audio_url.checked()?))
                }
            };
        }
        for ToolCallJson { id, function } in json.tool_calls.into_iter().flatten() {
            message.tool_calls.push(ToolCallResponse::new(id, function.name, function.arguments));
        }
        Ok(Self {
            name: json.name,
            reasoning: json.reasoning_content,
            tool_call_id: json.tool_call_id,
            ..message
        })
    }
}

impl Serialize for TextMessages {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.messages.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TextMessages {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { messages: Vec::deserialize(deserializer)?, ..Self::default() })
    }
}

impl Message {
    /// Lets its URLs lead to this machine and to private networks, for a message from a source that is trusted.
    pub fn with_private_urls(mut self) -> Self {
        for (_, attachment) in &mut self.attachments {
            match attachment {
                Attachment::Image(image) => {
                    if let ImageSource::Url { url, .. } = &*image.0 {
                        *image = Image::from_url(url);
                    }
                }
                Attachment::Audio(audio) => {
                    if let AudioSource::Url { url, .. } = &*audio.0 {
                        *audio = AudioInput::from_url(url);
                    }
                }
            }
        }
        self
    }
}

impl Url {
    fn checked<E: de::Error>(self) -> Result<String, E> {
        let scheme = self.url.split_once(':').map_or("", |(scheme, _)| scheme);
        if ["data", "http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
            return Ok(self.url);
        }
        Err(E::custom(format!("`{:.100}` is not a `data:` URI or an HTTP URL", self.url)))
    }
}

fn content_of(message: &Message) -> Result<Content> {
    if message.attachments.is_empty() {
        return Ok(Content::Text(message.text.clone()));
    }
    let text_part = |text: &str| (!text.is_empty()).then(|| Part::Text { text: text.into() });
    let mut parts = Vec::new();
    let mut written_len = 0;
    for (offset, attachment) in &message.attachments {
        parts.extend(text_part(&message.text[written_len..*offset]));
        written_len = *offset;
        parts.push(match attachment {
            Attachment::Image(image) => Part::ImageUrl { image_url: Url { url: image_url(image)? } },
            Attachment::Audio(audio) => Part::AudioUrl { audio_url: Url { url: audio_url(audio)? } },
        });
    }
    parts.extend(text_part(&message.text[written_len..]));
    Ok(Content::Parts(parts))
}

fn image_url(image: &Image) -> Result<String> {
    Ok(match &*image.0 {
        ImageSource::Url { url, .. } => url.clone(),
        ImageSource::Encoded(bytes) => image_data_uri(bytes),
        ImageSource::Path(path) => image_data_uri(&read(path)?),
        #[cfg(feature = "vision")]
        ImageSource::Pixels(pixels) => {
            // PNG cannot hold floats.
            let has_floats = matches!(pixels.color(), image::ColorType::Rgb32F | image::ColorType::Rgba32F);
            let format = if has_floats { image::ImageFormat::Tiff } else { image::ImageFormat::Png };
            let mut file = std::io::Cursor::new(Vec::new());
            pixels.write_to(&mut file, format).map_err(|error| Error::argument("image", error))?;
            image_data_uri(file.get_ref())
        }
    })
}

fn image_data_uri(bytes: &[u8]) -> String {
    #[cfg(feature = "vision")]
    if let Ok(format) = image::guess_format(bytes) {
        return data_uri(format.to_mime_type(), bytes);
    }
    data_uri(UNKNOWN_MEDIA_TYPE, bytes)
}

fn audio_url(audio: &AudioInput) -> Result<String> {
    Ok(match &*audio.0 {
        AudioSource::Url { url, .. } => url.clone(),
        AudioSource::Encoded(bytes) => data_uri(UNKNOWN_MEDIA_TYPE, bytes),
        AudioSource::Path(path) => data_uri(UNKNOWN_MEDIA_TYPE, &read(path)?),
        AudioSource::Samples { samples, sample_rate } => {
            data_uri("audio/wav", &float_wav(samples, *sample_rate)?)
        }
    })
}

/// A WAV file of one channel of 32-bit floats, which holds the samples exactly.
fn float_wav(samples: &[f32], sample_rate: u32) -> Result<Vec<u8>> {
    const IEEE_FLOAT: u16 = 3;
    const SAMPLE_BYTES: u16 = 4;
    const CHANNELS: u16 = 1;
    let chunk = |name: &[u8; 4], contents: &[u8]| -> Result<Vec<u8>> {
        let len = u32::try_from(contents.len()).map_err(|_| Error::argument("audio", "it is over 4 GiB"))?;
        Ok([&name[..], &len.to_le_bytes(), contents].concat())
    };
    let format = [
        &IEEE_FLOAT.to_le_bytes()[..],
        &CHANNELS.to_le_bytes(),
        &sample_rate.to_le_bytes(),
        &sample_rate.saturating_mul(SAMPLE_BYTES.into()).to_le_bytes(),
        &SAMPLE_BYTES.to_le_bytes(),
        &(8 * SAMPLE_BYTES).to_le_bytes(),
    ];
    let data: Vec<u8> = samples.iter().flat_map(|sample| sample.to_le_bytes()).collect();
    chunk(b"RIFF", &[b"WAVE".to_vec(), chunk(b"fmt ", &format.concat())?, chunk(b"data", &data)?].concat())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(Error::io(path))
}

fn data_uri(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes))
}
