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

mod chat;
mod chat_response;
mod classify;
mod completions;
mod embeddings;
mod envelope;
#[cfg(feature = "diffusion")]
mod images;
mod legacy_logprobs;
mod messages;
mod rerank;
mod responses;
mod search;
#[cfg(feature = "audio")]
mod speech;
#[cfg(feature = "audio")]
mod transcriptions;

pub use chat::ChatRequest;
pub use chat_response::{ChatChunk, ChatResponse};
pub use classify::{ClassifyRequest, ClassifyResponse};
pub use completions::{TextRequest, TextResponse};
pub use embeddings::{EmbeddingsRequest, EmbeddingsResponse};
#[cfg(feature = "diffusion")]
pub use images::{ImagesRequest, ImagesResponse};
pub use rerank::{RerankRequest, RerankResponse};
pub use responses::{ResponseStore, ResponsesRequest};
#[cfg(feature = "audio")]
pub use {
    crate::common::reply::Document, speech::AudioSpeechRequest, transcriptions::AudioTranscriptionRequest,
};

pub use crate::common::parse::{memory_needed, parse};
pub use crate::common::{ApiError, Event, MediaAccess, Reply};
