//! The plain data and small services that all of hanzo-engine shares. An internal crate with no stable API.
//!
//! The names at its root are public in `hanzo-engine`. Their members that only the engine uses are hidden from the docs.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

pub mod background;
pub mod batch;
pub mod budget;
pub mod cancel;
mod choice;
mod device;
pub mod error;
#[cfg(feature = "http")]
pub mod http;
pub mod machine;
mod model_kind;
pub mod multimodal;
pub mod preprocess;
pub mod random;
pub mod reporter;
pub mod request;
pub mod response;

pub use choice::parse_choice;
pub use device::Device;
pub use error::{Error, Result};
pub use model_kind::ModelKind;
pub use preprocess::preprocess;
pub use request::{
    AudioInput, ClassificationRequest, Constraint, EmbeddingRequest, EmbeddingRequestBuilder, Image,
    ImageRequest, LogitsProcessor, Message, ReasoningEffort, RerankRequest, SpeechRequest, TextMessageRole,
    TextMessages, Tool, ToolChoice, TranscriptionRequest, VisionMessages,
};
pub use response::{
    CalledFunction, Citation, Delta, FinishReason, Logprob, ModelStats, Source, TokenLogprobs, ToolCallDelta,
    ToolCallResponse, ToolRun, Usage,
};
