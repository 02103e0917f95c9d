//! The handle on a running model.

mod adapters;
mod anymoe;
mod blocking;
mod gate_examples;
#[cfg(feature = "diffusion")]
mod image_generation;
mod labels;
mod on_demand;
mod perplexity;
mod pooling;
mod registry;
#[cfg(feature = "audio")]
mod speech;
mod stream;
mod submit;

use std::sync::Arc;

use adapters::Adapters;
pub(crate) use anymoe::GATE_BYTES;
pub use blocking::{BlockingModel, BlockingStream};
pub use gate_examples::GateExamples;
use hanzo_engine_agent::Toolbox;
use hanzo_engine_backend::distributed::ProcessGroup;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Device, Error, ModelKind, ModelStats, Result, TextMessageRole, TextMessages};
use hanzo_engine_models::pipeline::Pipeline;
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_runtime::engine::{Engine, Job, PipelineWorker};
use hanzo_engine_text::Tokenizer;
pub use labels::{LabelProbability, LabelsResponse};
use on_demand::Lease;
pub use on_demand::{AvailableModel, KeepAlive, LoadedModel, OnDemandModels, OnDemandOptions};
pub use perplexity::{Divergence, Perplexity, PerplexityRequest};
pub use registry::ModelRegistry;
use stream::Kind;
pub use stream::Stream;

use crate::agent_loop::AgentLoop;
use crate::config::EngineConfig;
use crate::input_processor::{InputProcessor, PoolingProcessor};
use crate::loader::{LoadedPipeline, ModelSetup, ReadyModel};
use crate::{ChatCompletionResponse, CompletionRequest, CompletionResponse, ModelInfo, RequestBuilder};

/// A loaded model. Requests from all its clones, on any thread, are batched together.
///
/// Dropping a request's future or stream cancels it. Dropping the last clone and stream frees the model.
/// The futures need no particular runtime.
#[derive(Clone)]
pub struct Model {
    shared: Arc<Shared>,
    /// For a model that was loaded on demand, this keeps it from being idle.
    #[expect(dead_code, reason = "it acts by being dropped")]
    lease: Option<Arc<Lease>>,
}

/// What the clones of a [`Model`] share.
struct Shared {
    worker: Worker,
    toolbox: Toolbox,
    tokenizer: Tokenizer,
    context_length: usize,
    info: ModelInfo,
    threads: usize,
    devices: Vec<Device>,
    /// Dropped last, which tells the receiver's clones that the model is gone.
    alive: (flume::Sender<()>, flume::Receiver<()>),
}

/// The thread that runs the model.
enum Worker {
    Llm(Box<LlmEngine>),
    Pipeline(PipelineWorker<Pipeline>),
}

/// A language model's engine, and what turns requests into jobs for it.
struct LlmEngine {
    engine: Engine,
    input_processor: InputProcessor,
    /// `None` if the model generates.
    pooling: Option<Arc<PoolingProcessor>>,
    adapters: Adapters,
    /// The ranks that share the model, if it is in a cluster.
    group: Option<Arc<ProcessGroup>>,
}

impl Model {
    fn new(shared: Shared) -> Self {
        Self { shared: Arc::new(shared), lease: None }
    }

    /// The last stage of loading a language model.
    pub(crate) fn start_engine(ready: ReadyModel, config: &EngineConfig, toolbox: Toolbox) -> Result<Self> {
        let ReadyModel { runner, speculative, scheduler, setup, context_length, threads, devices, isa } =
            ready;
        let ModelSetup { text, multimodal, pooler, info, adapter_reader, builtin_adapters, adapters } = setup;
        let tokenizer = text.tokenizer.clone();
        let vocab_size = runner.vocab_size();
        let pooling = pooler.map(|pooler| PoolingProcessor {
            pooler,
            tokenizer: tokenizer.clone(),
            vocab_size,
            max_input_tokens: context_length,
            is_bidirectional: runner.is_bidirectional(),
            threads,
        });
        let worker = Worker::Llm(Box::new(LlmEngine {
            pooling: pooling.map(Arc::new),
            adapters: Adapters::new(adapter_reader, builtin_adapters, adapters, config)?,
            group: runner.group(),
            input_processor: InputProcessor::new(text, multimodal, vocab_size, context_length, isa),
            engine: Engine::start(runner, speculative, scheduler)?,
        }));
        let alive = flume::bounded(0);
        let model =
            Self::new(Shared { worker, toolbox, tokenizer, context_length, info, threads, devices, alive });
        model.set_gate(config.adapters.gate.clone())?;
        Ok(model)
    }

    /// The last stage of loading a pipeline.
    pub(crate) fn start_pipeline(loaded: LoadedPipeline, toolbox: Toolbox) -> Result<Self> {
        let LoadedPipeline { pipeline, backends, tokenizer, context_length, info, threads, device } = loaded;
        let worker = Worker::Pipeline(PipelineWorker::start(pipeline, backends)?);
        let devices = vec![device];
        let alive = flume::bounded(0);
        Ok(Self::new(Shared { worker, toolbox, tokenizer, context_length, info, threads, devices, alive }))
    }

    fn llm_engine(&self) -> Result<&LlmEngine> {
        match &self.shared.worker {
            Worker::Llm(engine) => Ok(engine),
            Worker::Pipeline(_) => Err(self.kind().cannot("take chats, prompts or adapters")),
        }
    }

    /// The pipeline's thread, if the model is of this `kind`. Otherwise the error says that it cannot do `task`.
    #[cfg(any(feature = "audio", feature = "diffusion"))]
    #[doc(hidden)]
    pub fn pipeline(&self, kind: ModelKind, task: &str) -> Result<&PipelineWorker<Pipeline>> {
        match &self.shared.worker {
            Worker::Pipeline(worker) if self.kind() == kind => Ok(worker),
            _ => Err(self.kind().cannot(task)),
        }
    }

    /// The tools that the engine runs in all of this model's chats.
    #[doc(hidden)]
    pub fn toolbox(&self) -> &Toolbox {
        &self.shared.toolbox
    }

    /// For the engine's own tests: runs `work` on the engine's thread, before any later request.
    #[doc(hidden)]
    pub fn between_steps(&self, work: impl FnOnce(&mut ModelRunner) + Send + 'static) -> Result<()> {
        self.llm_engine()?.engine.submit(vec![Job::Call(Box::new(work))]);
        Ok(())
    }

    /// Answers one user message, with the default options.
    pub async fn chat(&self, message: impl ToString) -> Result<String> {
        let response =
            self.send_chat_request(TextMessages::new().add_message(TextMessageRole::User, message)).await?;
        Ok(response.choices.into_iter().filter_map(|choice| choice.message.content).collect())
    }

    /// Answers a chat: [`TextMessages`] or a [`RequestBuilder`].
    pub async fn send_chat_request(
        &self,
        request: impl Into<RequestBuilder>,
    ) -> Result<ChatCompletionResponse> {
        self.stream_chat_request(request).await?.into_chat_response().await
    }

    /// Answers a chat piece by piece. A bad request fails here, before the stream starts.
    pub async fn stream_chat_request(&self, request: impl Into<RequestBuilder>) -> Result<Stream> {
        self.submit(vec![request.into()], Kind::Chat, Self::admit_chat).await.remove(0)
    }

    /// Answers a chat with a value of `T`, whose JSON schema the output is held to.
    ///
    /// The model is not shown the schema, so the messages should say what is wanted.
    #[cfg(feature = "grammar")]
    pub async fn generate_structured<T>(&self, request: impl Into<RequestBuilder>) -> Result<T>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema,
    {
        let request = request.into().set_constraint(hanzo_engine_core::Constraint::json_schema_of::<T>());
        let choice = self.send_chat_request(request).await?.choices.swap_remove(0);
        serde_json::from_str(&choice.message.content.unwrap_or_default()).map_err(|error| {
            Error::StructuredOutput(format!("{error}, and it ended with `{}`", choice.finish_reason))
        })
    }

    /// Answers chats together. The results are in order, and one's failure does not affect the others.
    pub async fn send_chat_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<RequestBuilder>>,
    ) -> Vec<Result<ChatCompletionResponse>> {
        let streams =
            self.submit(requests.into_iter().map(Into::into).collect(), Kind::Chat, Self::admit_chat).await;
        let mut responses = Vec::new();
        for stream in streams {
            responses.push(async { stream?.into_chat_response().await }.await);
        }
        responses
    }

    /// Continues a raw prompt: a string or a [`CompletionRequest`].
    pub async fn send_completion_request(
        &self,
        request: impl Into<CompletionRequest>,
    ) -> Result<CompletionResponse> {
        self.stream_completion_request(request).await?.into_completion_response().await
    }

    /// Continues a raw prompt piece by piece. A bad request fails here, before the stream starts.
    pub async fn stream_completion_request(&self, request: impl Into<CompletionRequest>) -> Result<Stream> {
        self.submit(vec![request.into()], Kind::Completion, Self::admit_completion).await.remove(0)
    }

    /// Continues prompts together. The results are in order, and one's failure does not affect the others.
    pub async fn send_completion_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<CompletionRequest>>,
    ) -> Vec<Result<CompletionResponse>> {
        let streams = self
            .submit(requests.into_iter().map(Into::into).collect(), Kind::Completion, Self::admit_completion)
            .await;
        let mut responses = Vec::new();
        for stream in streams {
            responses.push(async { stream?.into_completion_response().await }.await);
        }
        responses
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.shared.tokenizer
    }

    /// See [`Tokenizer::encode`].
    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.tokenizer().encode(text, add_special_tokens)
    }

    /// See [`Tokenizer::decode`].
    pub fn detokenize(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.tokenizer().decode(tokens, skip_special_tokens)
    }

    /// The text of the prompt that the chat template makes of a chat. Each image is one marker in it.
    pub fn apply_chat_template(&self, chat: impl Into<RequestBuilder>) -> Result<String> {
        let chat = self.with_own_tools(chat.into())?;
        catch_panic(Error::Template, || {
            Ok(self.llm_engine()?.input_processor.text.chat.for_chat(&chat).render(&chat)?.text)
        })
    }

    /// The exact tokens that the model is given for a chat. Its images' headers are read, since their sizes decide that.
    pub fn tokenize_chat(&self, chat: impl Into<RequestBuilder>) -> Result<Vec<u32>> {
        let chat = self.with_own_tools(chat.into())?;
        catch_panic(Error::Template, || self.llm_engine()?.input_processor.tokenize(&chat))
    }

    fn with_own_tools(&self, request: RequestBuilder) -> Result<TextMessages> {
        Ok(AgentLoop::new(self, &request)?.map_or(request, |agent| agent.request().clone()).input)
    }

    /// What the model is for.
    pub fn kind(&self) -> ModelKind {
        self.shared.info.kind.unwrap_or(ModelKind::Text)
    }

    /// Whether its chats can have recordings.
    pub fn hears(&self) -> bool {
        self.llm_engine().is_ok_and(|llm| llm.input_processor.multimodal.audio.is_some())
    }

    /// A description of the files that the model was loaded from.
    pub fn info(&self) -> &ModelInfo {
        &self.shared.info
    }

    /// The most tokens that a prompt and its answer can have together, or that an input to embed or score can have.
    pub fn context_length(&self) -> usize {
        self.shared.context_length
    }

    /// The number of threads that compute.
    pub fn threads(&self) -> usize {
        self.shared.threads
    }

    /// The device of each layer, or the only one of a model that transcribes, speaks or draws.
    pub fn layer_devices(&self) -> &[Device] {
        &self.shared.devices
    }

    /// Its queue, its cache and its token counts.
    pub fn stats(&self) -> ModelStats {
        match &self.shared.worker {
            Worker::Llm(llm) => llm.engine.stats(),
            Worker::Pipeline(worker) => worker.stats(),
        }
    }

    /// Fails, with the cause, if the model cannot answer.
    ///
    /// That is for good once its thread has panicked, a file that it has mapped has changed, or a rank of its cluster has
    /// gone. It is also so, until a step succeeds, after three steps in a row have failed or given NaN, or after one if
    /// the model has never answered. The call never waits for a step.
    pub fn check_health(&self) -> Result<()> {
        match &self.shared.worker {
            Worker::Llm(llm) => {
                if let Some(group) = &llm.group {
                    group.check()?;
                }
                llm.engine.check_health()
            }
            Worker::Pipeline(worker) => worker.check_health(),
        }
    }

    /// Drops this handle, and waits until all the others are gone.
    async fn release(self) {
        let gone = self.shared.alive.1.clone();
        drop(self);
        let _ = gone.into_recv_async().await;
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("info", &self.shared.info).finish_non_exhaustive()
    }
}

/// The error for a channel that the engine closed without an answer.
fn engine_stopped() -> Error {
    Error::Internal("the engine stopped".into())
}
