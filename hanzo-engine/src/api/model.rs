//! A loaded model.

use std::sync::Arc;

use hanzo_engine_kernels::Isa;

use super::stream::{Kind, Stream};
use crate::engine::{Engine, Generation};
use crate::error::contain;
use crate::request::Sampling;
use crate::runner::{Loaded, TextSetup};
use crate::{
    ChatCompletionResponse, CompletionRequest, CompletionResponse, Error, ModelInfo, Prompt, RequestBuilder,
    Result, TextMessageRole, TextMessages, Tokenizer,
};

/// A loaded model. Requests from all its clones, on any thread, are batched together.
///
/// Dropping a request's future or stream cancels it. Dropping the last clone and stream frees the model.
/// The futures need no particular runtime.
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    engine: Engine,
    text: TextSetup,
    info: ModelInfo,
    vocab_size: usize,
    context_length: usize,
    threads: usize,
    isa: Isa,
}

/// A request as tokens.
struct Prepared {
    kind: Kind,
    tokens: Vec<u32>,
    sampling: Sampling,
}

impl Model {
    pub(super) fn start(
        Loaded { runner, limits, text, info, context_length, threads, isa }: Loaded,
    ) -> Result<Self> {
        let vocab_size = runner.vocab_size();
        let engine = Engine::start(runner, limits)?;
        Ok(Self(Arc::new(Inner { engine, text, info, vocab_size, context_length, threads, isa })))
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
        self.stream_chat_request(request).await?.into_chat().await
    }

    /// Answers a chat piece by piece. A bad request fails here, before the stream starts.
    pub async fn stream_chat_request(&self, request: impl Into<RequestBuilder>) -> Result<Stream> {
        self.submit([self.prepare_chat(request.into())]).remove(0)
    }

    /// Answers chats together. The results are in order, and one's failure does not affect the others.
    pub async fn send_chat_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<RequestBuilder>>,
    ) -> Vec<Result<ChatCompletionResponse>> {
        let streams = self.submit(requests.into_iter().map(|request| self.prepare_chat(request.into())));
        let mut responses = Vec::new();
        for stream in streams {
            responses.push(async { stream?.into_chat().await }.await);
        }
        responses
    }

    /// Continues a raw prompt: a string or a [`CompletionRequest`].
    pub async fn send_completion_request(
        &self,
        request: impl Into<CompletionRequest>,
    ) -> Result<CompletionResponse> {
        self.stream_completion_request(request).await?.into_completion().await
    }

    /// Continues a raw prompt piece by piece. A bad request fails here, before the stream starts.
    pub async fn stream_completion_request(&self, request: impl Into<CompletionRequest>) -> Result<Stream> {
        self.submit([self.prepare_completion(request.into())]).remove(0)
    }

    /// Continues prompts together. The results are in order, and one's failure does not affect the others.
    pub async fn send_completion_batch(
        &self,
        requests: impl IntoIterator<Item = impl Into<CompletionRequest>>,
    ) -> Vec<Result<CompletionResponse>> {
        let streams =
            self.submit(requests.into_iter().map(|request| self.prepare_completion(request.into())));
        let mut responses = Vec::new();
        for stream in streams {
            responses.push(async { stream?.into_completion().await }.await);
        }
        responses
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.text.tokenizer
    }

    /// See [`Tokenizer::encode`].
    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.tokenizer().encode(text, add_special_tokens)
    }

    /// See [`Tokenizer::decode`].
    pub fn detokenize(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.tokenizer().decode(tokens, skip_special_tokens)
    }

    /// The text of the prompt that the chat template makes of a chat.
    pub fn apply_chat_template(&self, chat: impl Into<RequestBuilder>) -> Result<String> {
        let chat = chat.into().input;
        contain(Error::Template, || self.0.text.chat.render(&chat))
    }

    /// The exact tokens that the model is given for a chat.
    pub fn tokenize_chat(&self, chat: impl Into<RequestBuilder>) -> Result<Vec<u32>> {
        Ok(self.prepare_chat(chat.into())?.tokens)
    }

    /// A description of the files that the model was loaded from.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context_length(&self) -> usize {
        self.0.context_length
    }

    /// The number of threads that compute.
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    fn prepare_chat(&self, request: RequestBuilder) -> Result<Prepared> {
        let tokens = contain(Error::Template, || self.0.text.chat.encode(&request.input, self.tokenizer()))?;
        Ok(Prepared { kind: Kind::Chat, tokens, sampling: request.sampling })
    }

    fn prepare_completion(&self, request: CompletionRequest) -> Result<Prepared> {
        let tokens = match request.input {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                let mut tokens = self.tokenize(&text, false)?;
                self.tokenizer().ensure_start(&mut tokens);
                tokens
            }
        };
        Ok(Prepared { kind: Kind::Completion, tokens, sampling: request.sampling })
    }

    /// Hands the valid requests to the engine at once, so that they share their first step.
    fn submit(&self, requests: impl IntoIterator<Item = Result<Prepared>>) -> Vec<Result<Stream>> {
        let mut generations = Vec::new();
        let streams = requests.into_iter().map(|request| {
            let Prepared { kind, tokens, sampling } = request?;
            let sampling = self.check(&tokens, sampling)?;
            let (generation, pieces) =
                Generation::new(tokens, sampling, kind == Kind::Chat, &self.0.text, self.0.isa);
            generations.push(generation);
            Ok(Stream::new(kind, pieces, self.clone()))
        });
        let streams = streams.collect();
        self.0.engine.submit(generations);
        streams
    }

    /// Refuses what the engine cannot run, and fills in the defaults.
    fn check(&self, prompt: &[u32], sampling: Sampling) -> Result<Sampling> {
        let (vocab_size, context) = (self.0.vocab_size, self.0.context_length);
        sampling.validate(vocab_size)?;
        if prompt.is_empty() {
            return Err(Error::argument(
                "prompt",
                "it is empty, and this model has no start token to begin from",
            ));
        }
        if prompt.len() >= context {
            return Err(Error::PromptTooLong { tokens: prompt.len(), context });
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(Error::argument(
                "prompt",
                format!("it has the token {token}, and the model's ids are below {vocab_size}"),
            ));
        }
        let max_tokens = sampling.max_tokens.unwrap_or(usize::MAX).min(context - prompt.len());
        Ok(Sampling { max_tokens: Some(max_tokens), ..sampling.or(&self.0.text.defaults) })
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("info", &self.0.info).finish_non_exhaustive()
    }
}
