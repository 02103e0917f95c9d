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
//!
//! The engine is a guest in its host. No panic crosses the API, nothing is printed unless asked for, no
//! particular async runtime is needed, and an idle model uses no CPU. A request gives the same bits
//! alone or among others, and whether or not its prompt was cached.

// Each group of modules imports only from the groups above it.
mod error;
mod machine;
mod monitor;
mod request;
mod response;
mod step;

mod format;
mod schedule;
mod text;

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

#[cfg(test)]
mod tests;

#[cfg(feature = "hub")]
pub use api::HubAccount;
pub use api::{
    BlockingModel, BlockingStream, GgufModelBuilder, Model, ModelRegistry, Stream, SystemInfo,
    TextModelBuilder,
};
pub use error::{Error, Result};
pub use format::{CachedModel, HubCache, TokenSource, read_gguf_metadata};
pub use request::{
    CompletionRequest, Constraint, LogitsProcessor, Message, Prompt, ReasoningEffort, Request,
    RequestBuilder, StopTokens, TextMessageRole, TextMessages, Tool, ToolChoice,
};
pub use response::{
    CalledFunction, ChatCompletionChunkResponse, ChatCompletionResponse, Choice, ChunkChoice,
    CompletionChoice, CompletionChunkChoice, CompletionChunkResponse, CompletionResponse, Delta,
    FinishReason, Logprob, ModelStats, Response, ResponseMessage, TokenLogprobs, ToolCallDelta,
    ToolCallResponse, Usage,
};
pub use runner::{ModelInfo, Speculation};
pub use text::Tokenizer;
pub use weights::{IsqBits, IsqType, ModelDType};
