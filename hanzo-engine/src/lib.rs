//! Runs open language models inside your own process.
//!
//! ```no_run
//! use hanzo_engine::{IsqType, TextMessageRole, TextMessages, TextModelBuilder};
//!
//! # async fn example() -> hanzo_engine::Result<()> {
//! let model = TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_isq(IsqType::Q4K).build().await?;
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

#[cfg(feature = "mcp")]
pub use hanzo_engine_agent::McpClientConfig;
pub use hanzo_engine_agent::{SearchResult, ToolError, Toolbox, WebSearch, WebSearchOptions};
pub use hanzo_engine_backend::distributed::{Cluster, Split};
pub use hanzo_engine_backend::{FastKernel, GpuInfo, KernelCheck};
#[cfg(feature = "diffusion")]
pub use hanzo_engine_core::ImageRequest;
pub use hanzo_engine_core::preprocess::preprocess;
pub use hanzo_engine_core::{
    AudioInput, CalledFunction, Citation, ClassificationRequest, Constraint, Delta, Device, EmbeddingRequest,
    EmbeddingRequestBuilder, Error, FinishReason, Image, LogitsProcessor, Logprob, Message, ModelKind,
    ModelStats, ReasoningEffort, RerankRequest, Result, Source, TextMessageRole, TextMessages, TokenLogprobs,
    Tool, ToolCallDelta, ToolCallResponse, ToolChoice, ToolRun, Usage, VisionMessages,
};
#[cfg(feature = "audio")]
pub use hanzo_engine_core::{SpeechRequest, TranscriptionRequest};
pub use hanzo_engine_formats::{CachedModel, HubCache, TokenSource, read_gguf_metadata};
#[cfg(feature = "diffusion")]
pub use hanzo_engine_frontend::DiffusionModelBuilder;
#[cfg(feature = "hub")]
pub use hanzo_engine_frontend::HubAccount;
#[cfg(feature = "audio")]
pub use hanzo_engine_frontend::SpeechModelBuilder;
/// The table of load options, from which the command and the Python package take theirs. It has no stable API.
#[doc(hidden)]
pub use hanzo_engine_frontend::config;
pub use hanzo_engine_frontend::{
    AvailableModel, BlockingModel, BlockingStream, Builder, ChatCompletionChunkResponse,
    ChatCompletionResponse, Choice, ChunkChoice, ClassificationResponse, CompletionChoice,
    CompletionChunkChoice, CompletionChunkResponse, CompletionRequest, CompletionResponse, Divergence,
    EmbeddingModelBuilder, EmbeddingResponse, GateExamples, GgufModelBuilder, InputUsage, KeepAlive,
    LabelProbability, LabelScore, LabelsResponse, LoadedModel, Model, ModelBuilder, ModelInfo, ModelRegistry,
    OnDemandModels, OnDemandOptions, Perplexity, PerplexityRequest, Prompt, Ranking, Request, RequestBuilder,
    RerankResponse, Response, ResponseMessage, Speculation, StopTokens, Stream, SystemInfo, TextModelBuilder,
    VisionModelBuilder, expects,
};
pub use hanzo_engine_layers::weights::lora::AnyMoeGate;
pub use hanzo_engine_layers::weights::{IsqBits, IsqType, ModelDType, PagedCacheType, Topology};
#[cfg(feature = "diffusion")]
pub use hanzo_engine_media::GeneratedImage;
#[cfg(feature = "audio")]
pub use hanzo_engine_media::{Segment, SegmentDecoding, Speech, Transcription, Word};
/// Answers a request that is written in OpenAI's JSON.
///
/// ```no_run
/// use futures::StreamExt;
/// use hanzo_engine::openai::{self, ChatRequest, Event};
///
/// # async fn example(model: hanzo_engine::Model) -> Result<(), openai::ApiError> {
/// let request: ChatRequest = openai::parse(br#"{"messages": [{"role": "user", "content": "Hello!"}]}"#)?;
/// let mut reply = request.send(&model, "my-model").await?;
/// while let Some(event) = reply.next().await {
///     if let Event::Json(response) = event? {
///         println!("{response}");
///     }
/// }
/// # Ok(())
/// # }
/// ```
///
#[cfg(feature = "openai")]
pub use hanzo_engine_protocol::openai;
#[cfg(feature = "openai")]
pub use hanzo_engine_protocol::{anthropic, llama_cpp, ollama};
pub use hanzo_engine_text::Tokenizer;
/// The crate that `DynamicImage` is from.
#[cfg(feature = "vision")]
pub use image;
