//! `/v1/chat/completions`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hanzo_engine::{ReasoningEffort, Request, RequestBuilder};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::chat_response::{ChatChoice, ChunkChoice};
use super::fields::{MAX_ANSWERS, MAX_TOP_LOGPROBS, at_least_one, request, unsupported, within};
use super::messages::{ChatMessage, ChatTool, ChatToolChoice};
use super::{Exchange, Item, unexpected};
use crate::http::body::Body;
use crate::http::{ApiError, State};
use crate::model_settings::set;

request! {
    /// Fields that are not listed, such as `user` and `metadata`, are ignored.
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
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        unsupported([
            ("functions", self.functions.as_ref().is_some_and(|all| !all.is_empty()), "give them as `tools`"),
            (
                "modalities",
                self.modalities.iter().flatten().any(|kind| kind != "text"),
                "this model writes only text",
            ),
            ("audio", self.audio.is_some(), "this model writes only text"),
            ("web_search_options", self.web_search_options.is_some(), "this server does not search the web"),
        ])?;
        let mut chat =
            RequestBuilder::new().set_tools(self.tools.iter().flatten().map(ChatTool::to_tool).collect());
        for (index, message) in self.messages.iter().enumerate() {
            chat = chat.push(message.to_message(index)?);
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
        self.sampling().apply(set(
            chat,
            within("n", self.n, 1..=MAX_ANSWERS)?,
            Request::set_sampler_n_choices,
        ))
    }
}

pub(in crate::http) async fn chat(
    app: State,
    Body(mut request, share): Body<ChatRequest>,
) -> Result<Response, ApiError> {
    let ((name, model), chat) = (app.model(request.model.as_deref())?, request.to_chat()?);
    let (answers, with_ids) = (request.n.unwrap_or(1), request.return_token_ids == Some(true));
    let mut exchange = Exchange::admit(&app, "chatcmpl", name, answers)?;
    request.messages = Vec::new();
    let chunks = model
        .stream_chat_request(chat)
        .await
        .map_err(|error| request.explain(error).renaming("prompt", "messages"))?;
    drop(share);

    if request.stream != Some(true) {
        let response = chunks.into_chat_response().await.map_err(|error| request.explain(error))?;
        exchange.count(&response.usage);
        let choices = response
            .choices
            .into_iter()
            .enumerate()
            .map(|(index, choice)| ChatChoice::new(index, choice, with_ids));
        return Ok(Json(exchange.envelope("chat.completion", choices.collect(), true)).into_response());
    }
    let usage_chunk = request.wants_usage_chunk();
    let openings = Item { choices: (0..answers).map(ChunkChoice::opening).collect(), usage: None };
    let items = chunks.map(move |item| match item {
        hanzo_engine::Response::Chunk(chunk) => {
            let choices = chunk.choices.into_iter().flat_map(|choice| ChunkChoice::all_of(choice, with_ids));
            Ok(Item { choices: choices.collect(), usage: chunk.usage })
        }
        other => Err(request.explain(unexpected(other))),
    });
    Ok(exchange.stream("chat.completion.chunk", usage_chunk, stream::iter([Ok(openings)]).chain(items)))
}
