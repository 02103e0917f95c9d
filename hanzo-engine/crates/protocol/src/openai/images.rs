//! `/v1/images/generations`: a prompt to PNG files, whole or with an event after each denoising step.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use hanzo_engine_core::request::deserialize_seed;
use hanzo_engine_core::{Error, ImageRequest, preprocess};
use hanzo_engine_frontend::Model;
use hanzo_engine_media::GeneratedImage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::common::reply::{new_id, unix_time};
use crate::common::{ApiError, Event, Reply, foreign, set_optional};

/// Stores a PNG file under a name, and returns its URL.
type Publisher = Arc<dyn Fn(String, Vec<u8>) -> String + Send + Sync>;

/// The body of `/v1/images/generations`.
#[derive(Deserialize, JsonSchema)]
pub struct ImagesRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    prompt: String,
    /// From 1 to 10.
    n: Option<usize>,
    /// Such as `1024x1024`, the default. Each side is a multiple of 16, up to 2,048.
    size: Option<String>,
    /// The seed of the first image. The others' follow it.
    #[serde(default, deserialize_with = "deserialize_seed")]
    #[schemars(with = "Option<i128>")]
    seed: Option<u64>,
    /// From 1 to 200. The default is 4 for FLUX schnell and 28 for dev.
    #[serde(alias = "num_inference_steps")]
    steps: Option<usize>,
    /// How closely FLUX dev keeps to the prompt.
    guidance_scale: Option<f32>,
    response_format: Option<ImageResponseFormat>,
    /// Send an event after each step, and then one with each image.
    stream: Option<bool>,
    /// Only `png`.
    output_format: Option<String>,
    // The next three are read only to refuse the values that the engine cannot honour.
    #[schemars(skip)]
    background: Option<String>,
    #[schemars(skip)]
    partial_images: Option<usize>,
    #[schemars(skip)]
    negative_prompt: Option<String>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
    #[serde(skip)]
    publisher: Option<Publisher>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ImageResponseFormat {
    /// The default, except in a stream.
    Url,
    B64Json,
}

/// The response of `/v1/images/generations`.
#[derive(Serialize, JsonSchema)]
pub struct ImagesResponse {
    created: u64,
    data: Vec<ImageEntry>,
}

#[derive(Serialize, JsonSchema)]
struct ImageEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<String>,
    /// A PNG file.
    #[serde(skip_serializing_if = "Option::is_none")]
    b64_json: Option<String>,
    seed: u64,
}

impl ImagesRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Has `publish` keep each PNG file, under a name that cannot be predicted, and return its URL.
    ///
    /// Without this, a `url` is a `data:` URI.
    #[must_use]
    pub fn with_publisher(self, publish: impl Fn(String, Vec<u8>) -> String + Send + Sync + 'static) -> Self {
        Self { publisher: Some(Arc::new(publish)), ..self }
    }

    /// The same request in the library's own terms.
    pub fn to_request(&self) -> Result<ImageRequest, ApiError> {
        self.refuse_unsupported()?;
        let mut request = ImageRequest::new(&self.prompt);
        if let Some(size) = self.size.as_deref().filter(|size| *size != "auto") {
            let (width, height) =
                parse_size(size).ok_or_else(|| ApiError::invalid("size", "it must be like `1024x768`"))?;
            request = request.with_size(width, height);
        }
        request = set_optional(request, self.n, ImageRequest::with_count);
        request = set_optional(request, self.seed, ImageRequest::with_seed);
        request = set_optional(request, self.steps, ImageRequest::with_steps);
        request = set_optional(request, self.guidance_scale, ImageRequest::with_guidance);
        request.validate()?;
        Ok(request)
    }

    /// Starts it on `model`.
    pub fn send(self, model: &Model) -> Result<Reply, ApiError> {
        let streamed = self.stream == Some(true);
        let (progress_sender, progress_events) = flume::unbounded();
        let request = self.to_request()?.with_progress(move |step, steps| {
            if streamed {
                let event = named_event("image_generation.progress", json!({"step": step, "steps": steps}));
                // Sending fails only if the client has left.
                let _ = progress_sender.send(Ok(event));
            }
        });
        let model = model.clone();
        let outcome = async move {
            let images = model.generate_image(request).await?;
            preprocess(move || images.iter().map(|image| self.encode(image)).collect()).await?
        };
        let last_events =
            stream::once(outcome).flat_map(move |outcome| stream::iter(result_events(outcome, streamed)));
        // Progress is polled first, so that none of it comes after the images.
        let progress_first = |(): &mut ()| stream::PollNext::Left;
        let events = stream::select_with_strategy(progress_events.into_stream(), last_events, progress_first);
        Ok(Reply::new(streamed, events.boxed()))
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        foreign::refuse(&self.other_fields, &[foreign::IMAGES])?;
        if self.output_format.as_ref().is_some_and(|format| format != "png") {
            return Err(ApiError::unsupported("output_format", "it must be `png`"));
        }
        if self.background.as_deref() == Some("transparent") {
            return Err(ApiError::unsupported("background", "the images are opaque"));
        }
        if self.partial_images.is_some_and(|count| count > 0) {
            return Err(ApiError::unsupported("partial_images", "only whole images are sent"));
        }
        if self.negative_prompt.as_ref().is_some_and(|prompt| !prompt.is_empty()) {
            return Err(ApiError::unsupported("negative_prompt", "FLUX takes none"));
        }
        Ok(())
    }

    /// Encodes an image as a PNG file, in the `response_format`.
    fn encode(&self, image: &GeneratedImage) -> Result<ImageEntry, Error> {
        let default_format =
            if self.stream == Some(true) { ImageResponseFormat::B64Json } else { ImageResponseFormat::Url };
        let png = image.to_png()?;
        let mut entry = ImageEntry { url: None, b64_json: None, seed: image.seed };
        if self.response_format.unwrap_or(default_format) == ImageResponseFormat::B64Json {
            entry.b64_json = Some(BASE64_STANDARD.encode(png));
        } else if let Some(publish) = &self.publisher {
            entry.url = Some(publish(new_id() + ".png", png));
        } else {
            entry.url = Some(format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png)));
        }
        Ok(entry)
    }
}

/// Reads `WIDTHxHEIGHT`.
fn parse_size(size: &str) -> Option<(u32, u32)> {
    let (width, height) = size.split_once('x')?;
    Some((width.parse().ok()?, height.parse().ok()?))
}

/// The events that end a reply: the whole response, or in a stream an event for each image.
fn result_events(outcome: Result<Vec<ImageEntry>, Error>, streamed: bool) -> Vec<Result<Event, ApiError>> {
    match outcome {
        Ok(images) if streamed => images.iter().map(|image| Ok(completed_event(image))).collect(),
        Ok(data) => vec![Ok(Event::Json(json!(ImagesResponse { created: unix_time(), data }).to_string()))],
        Err(error) if streamed => vec![Ok(named_event("error", json!(ApiError::from(error))))],
        Err(error) => vec![Err(error.into())],
    }
}

fn completed_event(image: &ImageEntry) -> Event {
    let mut fields = json!(image);
    fields["created_at"] = unix_time().into();
    fields["output_format"] = "png".into();
    named_event("image_generation.completed", fields)
}

fn named_event(name: &str, mut fields: Value) -> Event {
    fields["type"] = name.into();
    Event::Named { name: name.into(), json: fields.to_string() }
}
