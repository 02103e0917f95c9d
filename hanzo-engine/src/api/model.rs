//! A loaded model.

use std::sync::Arc;

use super::adapters::Adapters;
use super::inputs::Reader;
use super::prepare::Preparer;
use super::rounds::Rounds;
use super::stream::{Kind, Stream};
use crate::cluster::Group;
use crate::engine::{Engine, Studio};
use crate::error::contain;
use crate::runner::{Either, Loaded, Options, Setup, whole};
use crate::{
    ChatCompletionResponse, CompletionRequest, CompletionResponse, Device, Error, ModelInfo, ModelKind,
    ModelStats, RequestBuilder, Result, TextMessageRole, TextMessages, Tokenizer, Toolbox,
};

/// A loaded model. Requests from all its clones, on any thread, are batched together.
///
/// Dropping a request's future or stream cancels it. Dropping the last clone and stream frees the model.
/// The futures need no particular runtime.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Inner>);

pub(super) struct Inner {
    core: Core,
    pub toolbox: Toolbox,
    tokenizer: Tokenizer,
    context_length: usize,
    info: ModelInfo,
    threads: usize,
    devices: Vec<Device>,
    /// Dropped last, which tells the receiver's clones that the model is gone.
    alive: (flume::Sender<()>, flume::Receiver<()>),
}

enum Core {
    Steps(Box<Stepper>),
    Jobs(Studio),
}

/// What a model has if it is run a step at a time.
pub(super) struct Stepper {
    pub engine: Engine,
    /// `None` if the model generates.
    pub reader: Option<Arc<Reader>>,
    pub adapters: Adapters,
    pub group: Option<Arc<Group>>,
    pub preparer: Preparer,
}

impl Model {
    pub(super) fn start(loaded: Either, options: &Options, toolbox: Toolbox) -> Result<Self> {
        let alive = flume::bounded(0);
        let Loaded { runner, guessing, limits, setup, context_length, threads, devices, isa } = match loaded {
            Either::Steps(loaded) => *loaded,
            Either::Jobs(loaded) => {
                let whole::Loaded { model, backends, tokenizer, context_length, info, threads, device } =
                    *loaded;
                let (core, devices) = (Core::Jobs(Studio::start(model, backends)?), vec![device]);
                return Ok(Self(Arc::new(Inner {
                    core,
                    toolbox,
                    tokenizer,
                    context_length,
                    info,
                    threads,
                    devices,
                    alive,
                })));
            }
        };
        let (Setup { text, senses, reading, info, base, adapters }, vocab_size) =
            (setup, runner.vocab_size());
        let (tokenizer, is_bidirectional) = (text.tokenizer.clone(), runner.is_bidirectional());
        let reader = |reading| Reader {
            reading,
            tokenizer: tokenizer.clone(),
            vocab_size,
            limit: context_length,
            is_bidirectional,
            threads,
        };
        let core = Core::Steps(Box::new(Stepper {
            reader: reading.map(reader).map(Arc::new),
            adapters: Adapters::new(base, adapters, options)?,
            group: runner.group(),
            preparer: Preparer::new(text, senses, vocab_size, context_length, isa),
            engine: Engine::start(runner, guessing, limits)?,
        }));
        let model =
            Self(Arc::new(Inner { core, toolbox, tokenizer, context_length, info, threads, devices, alive }));
        model.set_gate(options.gate.clone()).map(|()| model)
    }

    pub(super) fn stepper(&self) -> Result<&Stepper> {
        match &self.0.core {
            Core::Steps(stepper) => Ok(stepper),
            Core::Jobs(_) => Err(self.kind().cannot("take chats, prompts or adapters")),
        }
    }

    /// That of a model of this kind.
    #[cfg(any(feature = "audio", feature = "diffusion"))]
    pub(crate) fn studio(&self, kind: ModelKind, task: &str) -> Result<&Studio> {
        match &self.0.core {
            Core::Jobs(studio) if self.kind() == kind => Ok(studio),
            _ => Err(self.kind().cannot(task)),
        }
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
        let request = request.into().set_constraint(crate::Constraint::json_schema_of::<T>());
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
        &self.0.tokenizer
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
        contain(Error::Template, || Ok(self.stepper()?.preparer.text.chat.render(&chat)?.text))
    }

    /// The exact tokens that the model is given for a chat. Its images' headers are read, since their sizes decide that.
    pub fn tokenize_chat(&self, chat: impl Into<RequestBuilder>) -> Result<Vec<u32>> {
        let chat = self.with_own_tools(chat.into())?;
        contain(Error::Template, || self.stepper()?.preparer.tokenize(&chat))
    }

    #[cfg(feature = "openai")]
    pub(crate) fn can_search(&self) -> bool {
        self.0.toolbox.search.is_some()
    }

    fn with_own_tools(&self, request: RequestBuilder) -> Result<TextMessages> {
        Ok(Rounds::new(self, &request)?.map_or(request, |rounds| rounds.request().clone()).input)
    }

    /// What the model is for.
    pub fn kind(&self) -> ModelKind {
        self.0.info.kind.unwrap_or(ModelKind::Text)
    }

    /// Whether its chats can have recordings.
    pub fn hears(&self) -> bool {
        self.stepper().is_ok_and(|stepper| stepper.preparer.senses.hearing.is_some())
    }

    /// A description of the files that the model was loaded from.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The most tokens that a prompt and its answer can have together, or that an input to embed or score can have.
    pub fn context_length(&self) -> usize {
        self.0.context_length
    }

    /// The number of threads that compute.
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// The device of each layer, or the only one of a model that transcribes, speaks or draws.
    pub fn layer_devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// Its queue, its cache and its token counts.
    pub fn stats(&self) -> ModelStats {
        match &self.0.core {
            Core::Steps(stepper) => stepper.engine.stats(),
            Core::Jobs(studio) => studio.stats(),
        }
    }

    /// Drops this handle, and waits until all the others are gone.
    pub(super) async fn release(self) {
        let gone = self.0.alive.1.clone();
        drop(self);
        let _ = gone.into_recv_async().await;
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("info", &self.0.info).finish_non_exhaustive()
    }
}
