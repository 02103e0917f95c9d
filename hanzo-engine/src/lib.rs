//! Runs open language models inside your own process.
//!
//! ```no_run
//! use hanzo_engine::{IsqType, TextMessageRole, TextMessages, TextModelBuilder};
//!
//! # async fn example() -> hanzo_engine::Result<()> {
//! let model = TextModelBuilder::new("HuggingFaceTB/SmolLM2-360M-Instruct").with_isq(IsqType::Q4K).build().await?;
//! let messages = TextMessages::new().add_message(TextMessageRole::User, "Hello!");
//! let response = model.send_chat_request(messages).await?;
//! println!("{}", response.choices[0].message.content.as_deref().unwrap_or_default());
//! # Ok(())
//! # }
//! ```
//!
//! [`TextModelBuilder`] loads a [`Model`], or a [`BlockingModel`] for code that is not async.
//! [`RequestBuilder`] and [`CompletionRequest`] carry the sampling options.
//! A [`Toolbox`] has the tools that the engine runs for a model.
//! [`VisionModelBuilder`] loads a model whose messages can hold an [`Image`], and [`EmbeddingModelBuilder`] one
//! that takes an [`EmbeddingRequest`], a [`RerankRequest`] or a [`ClassificationRequest`].
//! With the `audio` and `diffusion` features, `SpeechModelBuilder` loads one that transcribes or speaks, and
//! `DiffusionModelBuilder` one that draws.
//!
//! The engine is a guest in its host. No panic crosses the API, nothing is printed unless asked for, no
//! particular async runtime is needed, and an idle model uses no CPU. On the CPU, a request gives the same bits
//! alone or among others, and whether or not its prompt was cached.

// Each group of modules imports only from the groups above it.
mod budget;
mod cancel;
mod device;
mod error;
#[cfg(feature = "http")]
mod http;
mod kind;
mod machine;
mod monitor;
mod picture;
mod preprocess;
mod request;
mod response;
mod step;

mod format;
mod media;
mod schedule;
mod text;

mod agent;
mod cluster;
mod grammar;

mod sample;

mod backend;

mod cache;
mod weights;

mod nn;

mod models;

mod runner;

mod speculate;

mod engine;

mod api;

#[cfg(feature = "openai")]
pub mod openai;

#[cfg(feature = "openai")]
pub mod anthropic;

#[cfg(test)]
mod tests;

#[cfg(feature = "mcp")]
pub use agent::McpClientConfig;
#[cfg(feature = "hub")]
pub use api::HubAccount;
pub use api::{
    BlockingModel, BlockingStream, Builder, Divergence, EmbeddingModelBuilder, GateExamples,
    GgufModelBuilder, Model, ModelBuilder, ModelRegistry, Perplexity, PerplexityRequest, Stream, SystemInfo,
    TextModelBuilder, VisionModelBuilder, expects,
};
pub use cluster::{Cluster, Split};
pub use device::{Device, GpuInfo, KernelCheck};
pub use error::{Error, Result};
pub use format::{CachedModel, HubCache, TokenSource, read_gguf_metadata};
/// The crate that `DynamicImage` is from.
#[cfg(feature = "vision")]
pub use image;
pub use kind::ModelKind;
pub use preprocess::preprocess;
pub use request::{
    AudioInput, ClassificationRequest, CompletionRequest, Constraint, EmbeddingRequest,
    EmbeddingRequestBuilder, Image, LogitsProcessor, Message, Prompt, ReasoningEffort, Request,
    RequestBuilder, RerankRequest, SearchResult, StopTokens, TextMessageRole, TextMessages, Tool, ToolChoice,
    ToolError, Toolbox, VisionMessages, WebSearch, WebSearchOptions,
};
pub use response::{
    CalledFunction, ChatCompletionChunkResponse, ChatCompletionResponse, Choice, ChunkChoice, Citation,
    ClassificationResponse, CompletionChoice, CompletionChunkChoice, CompletionChunkResponse,
    CompletionResponse, Delta, EmbeddingResponse, FinishReason, InputUsage, LabelScore, Logprob, ModelStats,
    Ranking, RerankResponse, Response, ResponseMessage, Source, TokenLogprobs, ToolCallDelta,
    ToolCallResponse, ToolRun, Usage,
};
pub use runner::{ModelInfo, Speculation};
pub use text::Tokenizer;
pub use weights::adapt::AnyMoeGate;
pub use weights::{IsqBits, IsqType, ModelDType, PagedCacheType, Topology};
#[cfg(feature = "diffusion")]
pub use {api::DiffusionModelBuilder, request::ImageRequest, response::GeneratedImage};
#[cfg(feature = "audio")]
pub use {
    api::SpeechModelBuilder,
    request::{SpeechRequest, TranscriptionRequest},
    response::{Segment, Speech, Transcription, Word},
};
