//! Requests as plain data: messages, media, tools and sampling options, and the requests of the pooling, speech and
//! image generation models.
//!
//! Builders check nothing, so they never fail. A request is validated when it is sent.

mod audio;
mod image;
mod image_generation;
mod logits_processor;
mod message_json;
mod messages;
mod pooling;
mod progress;
mod range;
mod sampling;
mod sampling_json;
mod speech;
mod tools;

pub use audio::{AudioInput, AudioSource};
pub use image_generation::ImageRequest;
pub use logits_processor::{LogitsProcessor, PromptLogitsObserver};
pub use messages::{Attachment, Message, TextMessageRole, TextMessages, VisionMessages};
pub use pooling::{
    ClassificationRequest, EmbeddingRequest, EmbeddingRequestBuilder, PoolingInput, PoolingInputs,
    PoolingType, RerankRequest,
};
pub use range::check_range;
pub use sampling::SamplingParams;
pub use sampling_json::deserialize_seed;
pub use speech::{SpeechRequest, TranscriptionRequest};
pub use tools::{Constraint, ReasoningEffort, Tool, ToolChoice, is_valid_tool_name};

pub use self::image::{Image, ImageSource};
