//! What is asked of a model, as plain data.

mod audio;
mod image;
mod image_generation;
mod messages;
mod pooling;
mod progress;
mod sampling;
mod speech;
mod tools;

pub use audio::{AudioInput, AudioSource};
pub use image_generation::ImageRequest;
pub use messages::{Attachment, Message, TextMessageRole, TextMessages, VisionMessages};
pub use pooling::{
    ClassificationRequest, EmbeddingRequest, EmbeddingRequestBuilder, PoolingInput, PoolingInputs,
    PoolingType, RerankRequest,
};
pub use sampling::{LogitsProcessor, PromptLogitsObserver, SamplingParams};
pub use speech::{SpeechRequest, TranscriptionRequest};
pub use tools::{Constraint, ReasoningEffort, Tool, ToolChoice, is_valid_tool_name};

pub use self::image::{Image, ImageSource};
