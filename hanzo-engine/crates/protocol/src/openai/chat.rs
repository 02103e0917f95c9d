//! `/v1/chat/completions`: the request, its conversion to the library's, and the start of its reply.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hanzo_engine_agent::Toolbox;
use hanzo_engine_core::LogitsProcessor;
use hanzo_engine_core::request::{SamplingParams, check_range};
use hanzo_engine_frontend::{Model, RequestBuilder, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::chat_response::{ChatChoice, ChunkChoice};
use super::envelope::{Delivery, Envelope, StreamOptions, Update};
use super::messages::{ChatMessage, ChatTool, ChatToolChoice};
use super::search::SearchFields;
use crate::common::generation::{
    Effort, MAX_CHOICES, MAX_TOP_LOGPROBS, ResponseFormat, SamplingFields, continues_final_message,
    set_effort, set_template_variables,
};
use crate::common::reply::stream_error;
use crate::common::{ApiError, MediaAccess, Reply, at_least_one, set_optional};

/// The body of `/v1/chat/completions`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct ChatRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<ChatToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// Turns reasoning on or off, where the model's template has that switch.
    enable_thinking: Option<bool>,
    reasoning_effort: Option<Effort>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Go on with the last message, which is the assistant's, instead of starting a new one.
    continue_final_message: Option<bool>,
    logprobs: Option<bool>,
    /// Up to 20.
    top_logprobs: Option<usize>,
    /// Takes the place of `max_tokens` if both are given.
    max_completion_tokens: Option<usize>,
    /// Searches for the last message, and lets the model search again. The operator must have named a provider.
    web_search_options: Option<SearchFields>,
    /// The number of answers, up to 128.
    n: Option<usize>,
    /// Add `token_ids` to each choice.
    return_token_ids: Option<bool>,
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    #[schemars(with = "SamplingParams")]
    sampling: SamplingFields,

    // These are read only to refuse the values that the engine cannot honour.
    #[schemars(skip)]
    add_generation_prompt: Option<bool>,
    #[schemars(skip)]
    functions: Option<Vec<Value>>,
    #[schemars(skip)]
    modalities: Option<Vec<String>>,
    #[schemars(skip)]
    audio: Option<Value>,

    // The host sets these, and no client can.
    #[serde(skip)]
    media_access: MediaAccess,
    #[serde(skip)]
    toolbox: Toolbox,
    #[serde(skip)]
    logits_processor: Option<Arc<dyn LogitsProcessor>>,
}

impl ChatRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Uses this adapter, unless the request lists its own.
    #[must_use]
    pub fn with_default_adapter(mut self, name: impl ToString) -> Self {
        self.sampling.set_default_adapter(name.to_string());
        self
    }

    /// Says where its images and recordings may come from. By default no file is read, and no private address fetched.
    #[must_use]
    pub fn with_media_access(self, media_access: MediaAccess) -> Self {
        Self { media_access, ..self }
    }

    /// Gives it tools for the engine to run, beside the model's own.
    #[must_use]
    pub fn with_toolbox(self, toolbox: Toolbox) -> Self {
        Self { toolbox, ..self }
    }

    /// Lets `processor` change the logits before each token is sampled.
    #[must_use]
    pub fn with_logits_processor(self, processor: Arc<dyn LogitsProcessor>) -> Self {
        Self { logits_processor: Some(processor), ..self }
    }

    /// How many answers it would generate.
    pub fn answers(&self) -> Result<usize, ApiError> {
        check_range("n", self.n, 1..=MAX_CHOICES)?;
        Ok(self.n.unwrap_or(1))
    }

    /// The same request in the library's own terms.
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        self.refuse_unsupported()?;
        let mut chat = RequestBuilder::new();
        for (index, message) in self.messages.iter().enumerate() {
            chat = chat.push(message.to_message(index, &self.media_access)?);
        }
        chat = self.set_tool_options(chat);
        chat = self.set_template_options(chat)?;
        chat.sampling = self.sampling_params()?;
        Ok(chat)
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let chat = self.to_chat()?;
        let num_choices = self.answers()?;
        let delivery = Delivery::new(self.stream, self.stream_options.as_ref());
        let with_token_ids = self.return_token_ids == Some(true);
        let convert_error = self.sampling.error_converter();
        // The body may be large, and `chat` has all that is needed of it.
        drop(self);
        let started = model.stream_chat_request(chat).await;
        let chunks = started.map_err(|error| convert_error(error).renaming("prompt", "messages"))?;

        if delivery == Delivery::Whole {
            let update = stream::once(async move {
                let response = chunks.into_chat_response().await.map_err(convert_error)?;
                let mut choices = Vec::new();
                for (index, choice) in response.choices.into_iter().enumerate() {
                    choices.push(ChatChoice::new(index, choice, with_token_ids));
                }
                Ok(Update { choices, usage: Some(response.usage) })
            });
            return Ok(
                Envelope::new("chatcmpl", "chat.completion", name).into_reply(delivery, update.boxed())
            );
        }

        let roles = Update { choices: (0..num_choices).map(ChunkChoice::role_chunk).collect(), usage: None };
        let deltas = chunks.map(move |item| {
            let Response::Chunk(chunk) = item else { return Err(convert_error(stream_error(item))) };
            let choices =
                chunk.choices.into_iter().flat_map(|choice| ChunkChoice::split(choice, with_token_ids));
            Ok(Update { choices: choices.collect(), usage: chunk.usage })
        });
        let updates = stream::iter([Ok(roles)]).chain(deltas).boxed();
        Ok(Envelope::new("chatcmpl", "chat.completion.chunk", name).into_reply(delivery, updates))
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        self.sampling.refuse_foreign(&[])?;
        if self.functions.as_ref().is_some_and(|functions| !functions.is_empty()) {
            return Err(ApiError::unsupported("functions", "give them as `tools`"));
        }
        if self.modalities.iter().flatten().any(|modality| modality != "text") {
            return Err(ApiError::unsupported("modalities", "this model writes only text"));
        }
        if self.audio.is_some() {
            return Err(ApiError::unsupported("audio", "this model writes only text"));
        }
        Ok(())
    }

    fn set_tool_options(&self, chat: RequestBuilder) -> RequestBuilder {
        let tools = self.tools.iter().flatten().map(ChatTool::to_tool).collect();
        let mut chat = chat.set_tools(tools).with_toolbox(self.toolbox.clone());
        if let Some(choice) = &self.tool_choice {
            chat = chat.set_tool_choice(choice.to_choice());
        }
        if let Some(search) = &self.web_search_options {
            chat = chat.with_web_search_options(search.to_options().searching_first());
        }
        set_optional(chat, self.parallel_tool_calls, RequestBuilder::set_parallel_tool_calls)
    }

    fn set_template_options(&self, mut chat: RequestBuilder) -> Result<RequestBuilder, ApiError> {
        chat = set_optional(chat, self.reasoning_effort, set_effort);
        chat = set_optional(chat, self.enable_thinking, RequestBuilder::enable_thinking);
        chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        let continues = continues_final_message(self.continue_final_message, self.add_generation_prompt)?;
        Ok(chat.continue_final_message(continues))
    }

    /// The shared sampling options, with those that this route spells in its own way.
    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        let mut params = self.sampling.to_params(self.response_format.as_ref())?;
        let max_completion_tokens = at_least_one("max_completion_tokens", self.max_completion_tokens)?;
        params.max_tokens = max_completion_tokens.or(at_least_one("max_tokens", params.max_tokens)?);
        params.n = Some(self.answers()?);
        params.logits_processors.extend(self.logits_processor.clone());

        check_range("top_logprobs", self.top_logprobs, 0..=MAX_TOP_LOGPROBS)?;
        let top_logprobs = self.top_logprobs.unwrap_or(0);
        if self.logprobs == Some(true) {
            params.top_logprobs = Some(top_logprobs);
        } else if top_logprobs > 0 {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        Ok(params)
    }
}
