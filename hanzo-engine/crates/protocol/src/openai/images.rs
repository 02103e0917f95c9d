//! `/v1/images/generations`.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use hanzo_engine_core::{ImageRequest, preprocess};
use hanzo_engine_frontend::Model;
use hanzo_engine_media::GeneratedImage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::fields::{seed, unsupported};
use super::foreign::OtherFields;
use super::reply::unix_time;
use super::{ApiError, Event, Reply, foreign, new_id, set};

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
    /// That of the first image. Each one's is one more than the last's.
    seed: Option<i128>,
    /// From 1 to 200. The default is 4 for FLUX schnell and 28 for dev.
    #[serde(alias = "num_inference_steps")]
    steps: Option<usize>,
    /// How closely FLUX dev keeps to the prompt.
    guidance_scale: Option<f32>,
    response_format: Option<Format>,
    /// Send an event after each step, and then one with each image.
    stream: Option<bool>,
    /// Only `png`.
    output_format: Option<String>,
    #[schemars(skip)]
    background: Option<String>,
    #[schemars(skip)]
    partial_images: Option<usize>,
    #[schemars(skip)]
    negative_prompt: Option<String>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: OtherFields,
    #[serde(skip)]
    publisher: Option<Publisher>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// The default, except in a stream.
    Url,
    B64Json,
}

/// The response of `/v1/images/generations`.
#[derive(Serialize, JsonSchema)]
pub struct ImagesResponse {
    created: u64,
    data: Vec<Picture>,
}

#[derive(Serialize, JsonSchema)]
struct Picture {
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

    /// Has `publish` keep each PNG file, under a name that cannot be guessed, and return its URL.
    ///
    /// Without this, a `url` is a `data:` URI.
    #[must_use]
    pub fn with_publisher(self, publish: impl Fn(String, Vec<u8>) -> String + Send + Sync + 'static) -> Self {
        Self { publisher: Some(Arc::new(publish)), ..self }
    }

    /// What it asks of the model.
    pub fn to_request(&self) -> Result<ImageRequest, ApiError> {
        self.other_fields.refuse(&[foreign::IMAGES])?;
        unsupported([
            ("output_format", self.output_format.iter().any(|kind| kind != "png"), "it must be `png`"),
            ("background", self.background.as_deref() == Some("transparent"), "the images are opaque"),
            ("partial_images", self.partial_images > Some(0), "only whole images are sent"),
            ("negative_prompt", self.negative_prompt.iter().any(|text| !text.is_empty()), "FLUX takes none"),
        ])?;
        let mut request = set(ImageRequest::new(&self.prompt), self.n, ImageRequest::with_count);
        if let Some(size) = self.size.as_ref().filter(|size| *size != "auto") {
            let sides =
                size.split_once('x').and_then(|(width, height)| width.parse().ok().zip(height.parse().ok()));
            let (width, height) = sides.ok_or(ApiError::invalid("size", "it must be like `1024x768`"))?;
            request = request.with_size(width, height);
        }
        request = set(request, seed(self.seed)?, ImageRequest::with_seed);
        request = set(request, self.steps, ImageRequest::with_steps);
        request = set(request, self.guidance_scale, ImageRequest::with_guidance);
        request.validate()?;
        Ok(request)
    }

    /// Starts it on `model`.
    pub fn send(self, model: &Model) -> Result<Reply, ApiError> {
        let (streamed, model, (report, steps)) =
            (self.stream == Some(true), model.clone(), flume::unbounded());
        let request = self.to_request()?.with_progress(move |step, steps| {
            if streamed {
                let _ = report
                    .send(Ok(named("image_generation.progress", json!({"step": step, "steps": steps}))));
            }
        });
        let outcome = async move {
            let images = model.generate_image(request).await?;
            preprocess(move || images.iter().map(|image| self.picture(image)).collect()).await?
        };
        let last =
            stream::once(outcome).flat_map(move |outcome| stream::iter(last_events(outcome, streamed)));
        // Steps go first, so that none comes after the images.
        let events =
            stream::select_with_strategy(steps.into_stream(), last, |(): &mut ()| stream::PollNext::Left);
        Ok(Reply { streamed, events: events.boxed(), heartbeat_wanted: None })
    }

    fn picture(&self, image: &GeneratedImage) -> hanzo_engine_core::Result<Picture> {
        let usual = if self.stream == Some(true) { Format::B64Json } else { Format::Url };
        let (png, seed) = (image.to_png()?, image.seed);
        let (url, b64_json) = match (self.response_format.unwrap_or(usual), &self.publisher) {
            (Format::B64Json, _) => (None, Some(BASE64_STANDARD.encode(png))),
            (Format::Url, Some(publish)) => (Some(publish(new_id() + ".png", png)), None),
            (Format::Url, None) => {
                (Some(format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))), None)
            }
        };
        Ok(Picture { url, b64_json, seed })
    }
}

fn last_events(
    outcome: hanzo_engine_core::Result<Vec<Picture>>,
    streamed: bool,
) -> Vec<Result<Event, ApiError>> {
    let completed = |picture: Picture| {
        let mut fields = json!(picture);
        (fields["created_at"], fields["output_format"]) = (unix_time().into(), "png".into());
        Ok(named("image_generation.completed", fields))
    };
    match outcome {
        Ok(data) if streamed => data.into_iter().map(completed).collect(),
        Ok(data) => vec![Ok(Event::Json(json!(ImagesResponse { created: unix_time(), data }).to_string()))],
        Err(error) if streamed => vec![Ok(named("error", json!(ApiError::from(error))))],
        Err(error) => vec![Err(error.into())],
    }
}

fn named(name: &str, mut fields: Value) -> Event {
    fields["type"] = name.into();
    Event::Named { name: name.into(), json: fields.to_string() }
}
