//! `/v1/responses`.

mod input;
mod output;
mod store;
mod tools;

use input::Input;
use output::Output;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
pub use store::ResponseStore;
use tools::Offer;

use super::fields::{Effort, at_least_one, hosted, request, set_effort, unsupported};
use super::{ApiError, MediaAccess, Reply, blocks, read, set};
use crate::{Constraint, Model, Request, RequestBuilder, Toolbox, WebSearchOptions};

const LOGPROBS: &str = "message.output_text.logprobs";

request! {
    /// The body of `/v1/responses`. Unknown fields, such as `user` and `prompt_cache_key`, are ignored.
    struct ResponsesRequest {
        input: Option<Input>,
        /// A system message for this response alone.
        instructions: Option<String>,
        /// The response whose input and output come before `input`.
        previous_response_id: Option<String>,
        /// Whether later requests can name this response. The default is true.
        store: Option<bool>,
        /// Of the types `function`, `custom`, `namespace` and `web_search`. OpenAI's hosted tools are left out.
        tools: Option<Vec<Value>>,
        tool_choice: Option<Value>,
        parallel_tool_calls: Option<bool>,
        /// The most web searches.
        max_tool_calls: Option<usize>,
        reasoning: Option<Map<String, Value>>,
        text: Option<Map<String, Value>>,
        max_output_tokens: Option<usize>,
        truncation: Option<Truncation>,
        metadata: Option<Map<String, Value>>,
        #[schemars(skip)]
        include: Option<Vec<String>>,
        #[schemars(skip)]
        top_logprobs: Option<usize>,
        #[schemars(skip)]
        background: Option<bool>,
        #[schemars(skip)]
        conversation: Option<Value>,
        #[schemars(skip)]
        prompt: Option<Value>,
        #[serde(skip)]
        media_access: MediaAccess,
        #[serde(skip)]
        toolbox: Toolbox,
    }
}

hosted!(ResponsesRequest);

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum Format {
    Text,
    JsonObject,
    JsonSchema { schema: Value },
}

impl ResponsesRequest {
    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    ///
    /// `store` has the responses that it may name, and is given this one.
    pub async fn send(mut self, model: &Model, name: &str, store: &ResponseStore) -> Result<Reply, ApiError> {
        self.refuse_the_unsupported()?;
        let earlier = self.previous_response_id.as_deref().map(|id| store.conversation(id)).transpose()?;
        let (mut items, own) = (earlier.unwrap_or_default(), Input::into_items(self.input.take(), store)?);
        let inherited = items.len();
        items.extend(own);

        let offer = Offer::new(self.tools.as_deref().unwrap_or_default(), self.tool_choice.as_ref())?;
        let chat =
            input::to_chat(self.instructions.as_deref(), &items, inherited, &offer, &self.media_access)?;
        let can_search = self.toolbox.search.is_some() || model.can_search();
        let search = offer.search.clone().filter(|_| can_search);
        let search =
            search.map(|search| set(search, self.max_tool_calls, WebSearchOptions::with_max_searches));
        let chat = set(offer.apply(chat), search, RequestBuilder::with_web_search_options);
        let chunks = model.stream_chat_request(self.configure(chat)?).await.map_err(|error| {
            let error = self.explain(error).renaming("prompt", "input").renaming("messages", "input");
            if self.response_format.is_none() {
                error.renaming("response_format", "text.format")
            } else {
                error
            }
        })?;
        let keeping = (self.store != Some(false)).then(|| (store.clone(), items));
        Ok(blocks::reply(Output::new(self.echo(name), offer, keeping), self.stream == Some(true), chunks))
    }

    fn refuse_the_unsupported(&self) -> Result<(), ApiError> {
        let no_logprobs = "logprobs come from /v1/chat/completions";
        unsupported([
            ("background", self.background == Some(true), "use `stream` for a long answer"),
            ("conversation", self.conversation.is_some(), "use `previous_response_id`"),
            ("prompt", self.prompt.is_some(), "the engine stores no prompts; use `instructions`"),
            ("top_logprobs", self.top_logprobs.is_some_and(|count| count > 0), no_logprobs),
            ("include", self.include.iter().flatten().any(|name| name == LOGPROBS), no_logprobs),
        ])
    }

    fn configure(&self, chat: RequestBuilder) -> Result<RequestBuilder, ApiError> {
        let mut chat = self.sampling().apply(chat.with_toolbox(self.toolbox.clone()))?;
        chat = set(chat, self.parallel_tool_calls, RequestBuilder::set_parallel_tool_calls);
        chat = set(
            chat,
            read::<Option<Effort>>("reasoning.effort", &json!(self.reasoning)["effort"])?,
            set_effort,
        );
        chat =
            set(chat, self.truncation.map(|mode| mode == Truncation::Auto), Request::with_truncate_sequence);
        let limit = at_least_one("max_output_tokens", self.max_output_tokens)?;
        chat =
            set(chat, limit.or(at_least_one("max_tokens", self.max_tokens)?), Request::set_sampler_max_len);
        let schema = match read("text.format", &json!(self.text)["format"])? {
            None | Some(Format::Text) => return Ok(chat),
            Some(Format::JsonObject) => json!({"type": "object"}),
            Some(Format::JsonSchema { schema }) => schema,
        };
        if self.grammar.is_some() || self.response_format.is_some() {
            return Err(ApiError::invalid(
                "text.format",
                "it cannot be given with `grammar` or `response_format`",
            ));
        }
        Ok(chat.set_constraint(Constraint::JsonSchema(schema)))
    }

    /// The fields that a response repeats.
    fn echo(&self, model: &str) -> Value {
        json!({
            "model": model,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store != Some(false),
            "tools": self.tools.as_deref().unwrap_or_default(),
            "tool_choice": self.tool_choice.as_ref().unwrap_or(&json!("auto")),
            "parallel_tool_calls": self.parallel_tool_calls != Some(false),
            "max_tool_calls": self.max_tool_calls,
            "reasoning": self.reasoning,
            "text": blocks::merged(json!({"format": {"type": "text"}}), json!(self.text)),
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "truncation": if self.truncation == Some(Truncation::Auto) { "auto" } else { "disabled" },
            "metadata": self.metadata.clone().unwrap_or_default(),
        })
    }
}
