//! OpenAI's JSON in and out, with no HTTP. The server and the Python package are both built on this.
//!
//! ```no_run
//! use futures::StreamExt;
//! use hanzo_engine::openai::{self, ChatRequest, Event};
//!
//! # async fn example(model: hanzo_engine::Model) -> Result<(), openai::ApiError> {
//! let request: ChatRequest = openai::parse(br#"{"messages": [{"role": "user", "content": "Hello!"}]}"#)?;
//! let mut reply = request.send(&model, "my-model").await?;
//! while let Some(event) = reply.next().await {
//!     if let Event::Json(response) = event? {
//!         println!("{response}");
//!     }
//! }
//! # Ok(())
//! # }
//! ```

pub(crate) mod blocks;
mod chat;
mod chat_response;
mod completions;
mod embeddings;
mod error;
pub(crate) mod fields;
pub(crate) mod foreign;
pub(crate) mod history;
#[cfg(feature = "diffusion")]
mod images;
mod legacy_logprobs;
mod media;
mod messages;
mod parse;
mod reply;
mod responses;
mod scores;
mod search;
#[cfg(feature = "audio")]
mod speech;
#[cfg(feature = "audio")]
mod transcriptions;

pub use chat::ChatRequest;
pub use chat_response::{ChatChunk, ChatResponse};
pub use completions::{TextRequest, TextResponse};
pub use embeddings::{EmbeddingsRequest, EmbeddingsResponse};
pub use error::ApiError;
pub(crate) use error::CONTEXT_LENGTH_EXCEEDED;
#[cfg(feature = "diffusion")]
pub use images::{ImagesRequest, ImagesResponse};
pub use media::MediaAccess;
pub use parse::{memory_needed, parse};
pub(crate) use parse::{read, required};
#[cfg(feature = "audio")]
pub use reply::Document;
pub(crate) use reply::new_id;
pub use reply::{Event, Reply};
pub use responses::{ResponseStore, ResponsesRequest};
pub use scores::{ClassifyRequest, ClassifyResponse, RerankRequest, RerankResponse};
#[cfg(feature = "audio")]
pub use {speech::AudioSpeechRequest, transcriptions::AudioTranscriptionRequest};

/// Calls a builder's method if its field was given.
pub(crate) fn set<B, T>(builder: B, value: Option<T>, method: impl Fn(B, T) -> B) -> B {
    value.into_iter().fold(builder, method)
}
