//! OpenAI's JSON in and out, with no HTTP. The server and the Python package are both built on this.

mod chat;
mod chat_response;
mod classify;
mod completions;
mod embeddings;
mod envelope;
#[cfg(feature = "diffusion")]
mod images;
mod labels;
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
pub use labels::{LabelsRequest, LabelsResponse};
pub use rerank::{RerankRequest, RerankResponse};
pub use responses::{ResponseStore, ResponsesRequest};
#[cfg(feature = "audio")]
pub use {
    crate::common::reply::Document, speech::AudioSpeechRequest, transcriptions::AudioTranscriptionRequest,
};
pub(crate) use {chat_response::token_logprobs, messages::ChatTool};

pub use crate::common::parse::{memory_needed, parse};
pub use crate::common::{ApiError, Event, MediaAccess, Reply};
