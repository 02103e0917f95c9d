//! All that happens on the caller's side of a model's thread. An internal crate with no stable API.
//!
//! A [`Builder`] fills in an [`EngineConfig`](config::EngineConfig), the loader turns that into a running engine, and
//! a [`Model`] is the handle on it. `Model` checks and tokenizes each request with the input processor, submits it,
//! and hands back a [`Stream`] of what the engine emits.

mod agent_loop;
mod builder;
pub mod config;
mod input_processor;
mod loader;
mod model;
mod request;
mod response;
mod system;

#[cfg(feature = "diffusion")]
pub use builder::DiffusionModelBuilder;
#[cfg(feature = "audio")]
pub use builder::SpeechModelBuilder;
pub use builder::{
    Builder, EmbeddingModelBuilder, GgufModelBuilder, ModelBuilder, TextModelBuilder, VisionModelBuilder,
    expects,
};
pub use config::Speculation;
pub use loader::ModelInfo;
pub use model::{
    AvailableModel, BlockingModel, BlockingStream, Divergence, GateExamples, KeepAlive, LabelProbability,
    LabelsResponse, LoadedModel, Model, ModelRegistry, OnDemandModels, OnDemandOptions, Perplexity,
    PerplexityRequest, Stream,
};
pub use request::{CompletionRequest, Prompt, Request, RequestBuilder, StopTokens};
pub use response::{
    ChatCompletionChunkResponse, ChatCompletionResponse, Choice, ChunkChoice, ClassificationResponse,
    CompletionChoice, CompletionChunkChoice, CompletionChunkResponse, CompletionResponse, EmbeddingResponse,
    InputUsage, LabelScore, Ranking, RerankResponse, Response, ResponseMessage,
};
#[cfg(feature = "hub")]
pub use system::HubAccount;
pub use system::SystemInfo;
