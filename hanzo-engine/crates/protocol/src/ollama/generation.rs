//! `/api/chat` and `/api/generate`: the request, its conversion to the library's, and the start of its reply.

use std::time::Duration;

use hanzo_engine_agent::Toolbox;
use hanzo_engine_core::request::{SamplingParams, check_range};
use hanzo_engine_core::{Constraint, Error, TextMessageRole, preprocess};
use hanzo_engine_frontend::{CompletionRequest, KeepAlive, Model, RequestBuilder, Stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::messages::{InputMessage, to_messages, with_images};
use super::options::{Options, Think, to_constraint};
use super::output::{Writer, empty_response};
use super::parse_keep_alive;
use crate::common::generation::MAX_TOP_LOGPROBS;
use crate::common::{ApiError, Reply, set_optional};
use crate::openai::ChatTool;

/// Which of the two routes a [`GenerationRequest`] came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `/api/chat`, which takes `messages`.
    Chat,
    /// `/api/generate`, which takes a `prompt`.
    Generate,
}

/// The body of `/api/chat` and `/api/generate`. Each ignores the fields that are the other's, as Ollama does.
#[derive(Deserialize, JsonSchema)]
pub struct GenerationRequest {
    /// A name from `/api/tags`.
    model: Option<String>,
    /// For a chat. If the last one is the assistant's, the answer goes on from it.
    messages: Option<Vec<InputMessage>>,
    /// For a chat.
    tools: Option<Vec<ChatTool>>,
    /// For `/api/generate`: a user's message, or with `raw` or `suffix` a text to continue.
    prompt: Option<String>,
    /// The text that follows the answer, for a model that can fill in the middle.
    suffix: Option<String>,
    /// The system prompt that goes with `prompt`.
    system: Option<String>,
    /// Files in base64, which go with `prompt`.
    images: Option<Vec<String>>,
    /// Give `prompt` to the model with no chat template.
    raw: Option<bool>,
    /// The `context` of an earlier response, which goes before `prompt`.
    context: Option<Vec<u32>>,
    /// `json`, or a JSON schema.
    format: Option<Value>,
    options: Option<Options>,
    think: Option<Think>,
    logprobs: Option<bool>,
    /// Up to 20.
    top_logprobs: Option<usize>,
    /// Drops the start of a prompt that is too long, which is otherwise refused. The alias is the name in that error.
    #[serde(alias = "truncate_sequence")]
    truncate: Option<bool>,
    /// The default is true.
    stream: Option<bool>,
    /// How long a model that was loaded on demand stays afterwards: seconds, or a time such as `10m`. -1 is no limit.
    keep_alive: Option<Value>,
    /// Read only to be refused.
    #[schemars(skip)]
    template: Option<String>,

    // The host sets these, and no client can.
    #[serde(skip)]
    adapter: Option<String>,
    #[serde(skip)]
    toolbox: Toolbox,
}

impl GenerationRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How long it asks for the model to be kept.
    pub fn keep_alive(&self) -> Result<Option<KeepAlive>, ApiError> {
        parse_keep_alive(self.keep_alive.as_ref())
    }

    /// Uses this adapter.
    #[must_use]
    pub fn with_default_adapter(self, name: impl ToString) -> Self {
        Self { adapter: Some(name.to_string()), ..self }
    }

    /// Gives it tools for the engine to run, beside the model's own.
    #[must_use]
    pub fn with_toolbox(self, toolbox: Toolbox) -> Self {
        Self { toolbox, ..self }
    }

    /// Whether it has nothing to answer. Such a request only loads its model, or with a `keep_alive` of 0 unloads it.
    pub fn is_empty(&self, route: Route) -> bool {
        match route {
            Route::Chat => self.messages.as_ref().is_none_or(Vec::is_empty),
            Route::Generate => is_blank(&self.prompt) && is_blank(&self.suffix) && !self.has_images(),
        }
    }

    /// The response to a request that [is empty](Self::is_empty). `done_reason` is `load` or `unload`.
    pub fn empty_response(&self, route: Route, done_reason: &str) -> Value {
        empty_response(route, self.model().unwrap_or_default(), done_reason)
    }

    /// Starts it on `model`, which took `load_duration` to get. A bad request fails here.
    ///
    /// The response calls the model as the request did, or else `name`.
    pub async fn send(
        mut self,
        route: Route,
        model: &Model,
        name: &str,
        load_duration: Duration,
    ) -> Result<Reply, ApiError> {
        let sampling = self.sampling_params()?;
        let is_streamed = self.stream != Some(false);
        let mut writer = Writer::new(route, self.model().unwrap_or(name), load_duration, is_streamed);
        let chunks = match route {
            Route::Chat => self.start_chat(model, sampling).await,
            Route::Generate if self.raw == Some(true) || !is_blank(&self.suffix) => {
                self.start_completion(model, sampling).await
            }
            Route::Generate => {
                let chunks = self.start_prompt(model, sampling).await?;
                writer.return_context(chunks.prompt_token_ids());
                Ok(chunks)
            }
        };
        Ok(writer.into_reply(chunks?))
    }

    async fn start_chat(&mut self, model: &Model, sampling: SamplingParams) -> Result<Stream, ApiError> {
        let mut chat =
            self.new_chat(sampling).set_tools(self.tools.iter().flatten().map(ChatTool::to_tool).collect());
        chat.input.messages = to_messages(self.messages.take().unwrap_or_default());
        let last = chat.input.messages.last();
        let is_begun = last.is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
        chat.input.continue_final_message = is_begun && chat.sampling.constraint == Constraint::None;
        let started = model.stream_chat_request(chat).await;
        started.map_err(|error| convert_error(error).renaming("prompt", "messages"))
    }

    /// Answers `prompt` as a user's message.
    async fn start_prompt(&mut self, model: &Model, sampling: SamplingParams) -> Result<Stream, ApiError> {
        let context = self.context.take().unwrap_or_default();
        if !context.is_empty() && self.has_images() {
            return Err(ApiError::unsupported("context", "it cannot be given with `images`; use /api/chat"));
        }
        let mut chat = self.new_chat(sampling.clone());
        if let Some(system) = self.system.as_ref().filter(|system| !system.is_empty()) {
            chat = chat.add_message(TextMessageRole::System, system);
        }
        chat = chat.push(with_images(TextMessageRole::User, self.prompt.as_deref(), self.images.take()));
        if context.is_empty() {
            return model.stream_chat_request(chat).await.map_err(convert_error);
        }

        // What follows tokens is a raw completion, in which reasoning could not be told from the answer.
        chat.input.enable_thinking = Some(false);
        let tokenizing = model.clone();
        let turn = preprocess(move || tokenizing.tokenize_chat(chat)).await??;
        let mut request = CompletionRequest::from_tokens([context, turn].concat());
        request.sampling = sampling;
        let started = model.stream_completion_request(request).await;
        started.map_err(|error| convert_error(error).renaming("prompt", "context"))
    }

    /// Continues `prompt` as it is, or up to `suffix`.
    async fn start_completion(&self, model: &Model, sampling: SamplingParams) -> Result<Stream, ApiError> {
        let has_context = self.context.as_ref().is_some_and(|tokens| !tokens.is_empty());
        if has_context || self.has_images() || !is_blank(&self.system) {
            let field = if is_blank(&self.suffix) { "raw" } else { "suffix" };
            return Err(ApiError::invalid(field, "it cannot be given with `system`, `context` or `images`"));
        }
        let prompt = self.prompt.as_deref().unwrap_or_default();
        let mut request = match self.suffix.as_deref() {
            None | Some("") => CompletionRequest::new(prompt),
            Some(suffix) => CompletionRequest::infill(prompt, suffix),
        };
        request.sampling = sampling;
        model.stream_completion_request(request).await.map_err(convert_error)
    }

    fn new_chat(&self, sampling: SamplingParams) -> RequestBuilder {
        let mut chat =
            set_optional(RequestBuilder::new(), self.think, Think::apply).with_toolbox(self.toolbox.clone());
        chat.sampling = sampling;
        chat
    }

    fn has_images(&self) -> bool {
        self.images.as_ref().is_some_and(|images| !images.is_empty())
    }

    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        if !is_blank(&self.template) {
            let advice =
                "only the operator sets the template, with --chat-template; or write the prompt with `raw`";
            return Err(ApiError::unsupported("template", advice));
        }
        check_range("top_logprobs", self.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        Ok(SamplingParams {
            constraint: to_constraint(self.format.as_ref())?,
            top_logprobs: (self.logprobs == Some(true)).then(|| self.top_logprobs.unwrap_or(0)),
            truncate_sequence: self.truncate == Some(true),
            adapters: self.adapter.clone().map(|name| vec![name]),
            ..self.options.as_ref().unwrap_or(&Options::default()).to_params()?
        })
    }
}

fn is_blank(text: &Option<String>) -> bool {
    text.as_ref().is_none_or(String::is_empty)
}

/// Converts an error of the library, naming the field at fault as this API does.
pub(super) fn convert_error(error: Error) -> ApiError {
    ApiError::from(error).renaming("grammar", "format").renaming("repetition_penalty", "repeat_penalty")
}
