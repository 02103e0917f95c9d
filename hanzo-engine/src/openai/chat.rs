//! `/v1/chat/completions`.

use crate::{Model, ReasoningEffort, Request, RequestBuilder, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::chat_response::{ChatChoice, ChunkChoice};
use super::fields::{MAX_ANSWERS, MAX_TOP_LOGPROBS, at_least_one, request, unsupported, within};
use super::messages::{ChatMessage, ChatTool, ChatToolChoice};
use super::reply::{Delivery, Item, Reply, unexpected};
use super::set;
use super::{ApiError, ImageAccess};

request! {
    /// The body of `/v1/chat/completions`. Unknown fields, such as `user` and `metadata`, are ignored.
    struct ChatRequest {
        messages: Vec<ChatMessage>,
        tools: Option<Vec<ChatTool>>,
        tool_choice: Option<ChatToolChoice>,
        parallel_tool_calls: Option<bool>,
        /// Turns reasoning on or off, where the model's template has that switch.
        enable_thinking: Option<bool>,
        reasoning_effort: Option<Effort>,
        /// More variables for the chat template.
        chat_template_kwargs: Option<Map<String, Value>>,
        logprobs: Option<bool>,
        /// Up to 20.
        top_logprobs: Option<usize>,
        /// Takes the place of `max_tokens` if both are given.
        max_completion_tokens: Option<usize>,
        #[schemars(skip)]
        functions: Option<Vec<Value>>,
        #[schemars(skip)]
        modalities: Option<Vec<String>>,
        #[schemars(skip)]
        audio: Option<Value>,
        #[schemars(skip)]
        web_search_options: Option<Value>,
        #[serde(skip)]
        image_access: ImageAccess,
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Effort {
    None,
    #[serde(alias = "minimal")]
    Low,
    Medium,
    #[serde(alias = "xhigh")]
    High,
}

impl ChatRequest {
    /// How many answers it would generate.
    pub fn answers(&self) -> Result<usize, ApiError> {
        Ok(within("n", self.n, 1..=MAX_ANSWERS)?.unwrap_or(1))
    }

    /// Says where its images may come from. By default no file is read, and no private address fetched.
    #[must_use]
    pub fn with_image_access(self, image_access: ImageAccess) -> Self {
        Self { image_access, ..self }
    }

    /// The same request in the library's own terms.
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        unsupported([
            ("functions", self.functions.as_ref().is_some_and(|all| !all.is_empty()), "give them as `tools`"),
            (
                "modalities",
                self.modalities.iter().flatten().any(|kind| kind != "text"),
                "this model writes only text",
            ),
            ("audio", self.audio.is_some(), "this model writes only text"),
            ("web_search_options", self.web_search_options.is_some(), "the engine does not search the web"),
        ])?;
        let mut chat =
            RequestBuilder::new().set_tools(self.tools.iter().flatten().map(ChatTool::to_tool).collect());
        for (index, message) in self.messages.iter().enumerate() {
            chat = chat.push(message.to_message(index, &self.image_access)?);
        }
        chat = set(
            chat,
            self.tool_choice.as_ref().map(ChatToolChoice::to_choice),
            RequestBuilder::set_tool_choice,
        );
        chat = set(chat, self.parallel_tool_calls, RequestBuilder::set_parallel_tool_calls);
        chat = set(chat, self.reasoning_effort, |chat, effort| match effort {
            Effort::None => chat.enable_thinking(false),
            Effort::Low => chat.set_reasoning_effort(ReasoningEffort::Low),
            Effort::Medium => chat.set_reasoning_effort(ReasoningEffort::Medium),
            Effort::High => chat.set_reasoning_effort(ReasoningEffort::High),
        });
        chat = set(chat, self.enable_thinking, RequestBuilder::enable_thinking);
        for (name, value) in self.chat_template_kwargs.iter().flatten() {
            chat = chat.set_template_variable(name, value.clone());
        }

        let limit = at_least_one("max_completion_tokens", self.max_completion_tokens)?;
        chat =
            set(chat, limit.or(at_least_one("max_tokens", self.max_tokens)?), Request::set_sampler_max_len);
        let top_logprobs = within("top_logprobs", self.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        if self.logprobs == Some(true) {
            chat = chat.set_sampler_topn_logprobs(top_logprobs);
        } else if top_logprobs > 0 {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        self.sampling().apply(chat.set_sampler_n_choices(self.answers()?))
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(mut self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let (chat, delivery, with_ids) =
            (self.to_chat()?, self.delivery(), self.return_token_ids == Some(true));
        (self.messages, self.tools) = (Vec::new(), None);
        let chunks = model
            .stream_chat_request(chat)
            .await
            .map_err(|error| self.explain(error).renaming("prompt", "messages"))?;
        if delivery == Delivery::Whole {
            let whole = stream::once(async move {
                let response = chunks.into_chat_response().await.map_err(|error| self.explain(error))?;
                let choices = response
                    .choices
                    .into_iter()
                    .enumerate()
                    .map(|(index, choice)| ChatChoice::new(index, choice, with_ids));
                Ok(Item { choices: choices.collect(), usage: Some(response.usage) })
            });
            return Ok(Reply::new(("chatcmpl", "chat.completion"), name, delivery, whole.boxed()));
        }
        let openings =
            Item { choices: (0..self.answers()?).map(ChunkChoice::opening).collect(), usage: None };
        let items = chunks.map(move |item| {
            let Response::Chunk(chunk) = item else { return Err(self.explain(unexpected(item))) };
            let choices = chunk.choices.into_iter().flat_map(|choice| ChunkChoice::all_of(choice, with_ids));
            Ok(Item { choices: choices.collect(), usage: chunk.usage })
        });
        Ok(Reply::new(
            ("chatcmpl", "chat.completion.chunk"),
            name,
            delivery,
            stream::iter([Ok(openings)]).chain(items).boxed(),
        ))
    }
}
