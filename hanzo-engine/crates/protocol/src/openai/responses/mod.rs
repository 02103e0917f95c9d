//! `/v1/responses`.

mod input;
mod output;
mod store;
mod tools;

use hanzo_engine_agent::{Toolbox, WebSearchOptions};
use hanzo_engine_core::Constraint;
use hanzo_engine_frontend::{Model, Request, RequestBuilder};
use input::Input;
use output::Output;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
pub use store::ResponseStore;
use tools::Offer;

use super::fields::{
    Effort, at_least_one, continues_final_message, hosted, json_object_schema, request, set_effort,
    set_template_variables, unsupported,
};
use super::{ApiError, CONTEXT_LENGTH_EXCEEDED, MediaAccess, Reply, blocks, foreign, read, set};

const LOGPROBS: &str = "message.output_text.logprobs";

request! {
    /// The body of `/v1/responses`. Unknown fields are ignored, unless they change the output in other servers.
    struct ResponsesRequest {
        input: Option<Input>,
        /// A system message for this response alone.
        instructions: Option<String>,
        /// The response whose input and output come before `input`.
        previous_response_id: Option<String>,
        /// Whether later requests can name this response. The default is true.
        store: Option<bool>,
        /// Of the types `function`, `custom`, `namespace` and `web_search`.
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
        /// More variables for the chat template.
        chat_template_kwargs: Option<Map<String, Value>>,
        /// Go on with the last message, which is the assistant's, instead of starting a new one.
        continue_final_message: Option<bool>,
        #[schemars(skip)]
        add_generation_prompt: Option<bool>,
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
    JsonObject { schema: Option<Value> },
    JsonSchema { schema: Value },
}

impl ResponsesRequest {
    /// The memory that what it names in `store` would take, beyond its own [`memory_needed`](super::memory_needed).
    pub fn stored_memory_needed(&self, store: &ResponseStore) -> usize {
        let conversation = self.previous_response_id.as_ref().map_or(0, |id| store.conversation_memory(id));
        conversation + self.input.as_ref().map_or(0, |input| input.referenced_memory(store))
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here, except that a stream whose
    /// prompt is too long begins and then fails, which is what makes Codex shorten its history.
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
        let can_search = self.toolbox.search.is_some() || model.toolbox().search.is_some();
        let search = offer.search.clone().filter(|_| can_search);
        let search =
            search.map(|search| set(search, self.max_tool_calls, WebSearchOptions::with_max_searches));
        let chat = set(offer.apply(chat), search, RequestBuilder::with_web_search_options);
        let started = model.stream_chat_request(self.configure(chat)?).await;
        let streamed = self.stream == Some(true);
        let keeping = (self.store != Some(false)).then(|| (store.clone(), items));
        let output = Output::new(self.echo(name), offer, keeping);
        match started.map_err(|error| self.translate(error)) {
            Ok(chunks) => Ok(blocks::reply(output, streamed, chunks)),
            Err(error) if streamed && error.code() == Some(CONTEXT_LENGTH_EXCEEDED) => {
                Ok(blocks::failed_stream(output, error))
            }
            Err(error) => Err(error),
        }
    }

    /// Names the field at fault as this API does.
    fn translate(&self, error: hanzo_engine_core::Error) -> ApiError {
        let error = self.explainer()(error).renaming("prompt", "input").renaming("messages", "input");
        if self.response_format.is_none() { error.renaming("response_format", "text.format") } else { error }
    }

    fn refuse_the_unsupported(&self) -> Result<(), ApiError> {
        self.other_fields.refuse(&[foreign::RESPONSES, foreign::GENERATION])?;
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
        chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        let continues = continues_final_message(self.continue_final_message, self.add_generation_prompt)?;
        chat = chat.continue_final_message(continues);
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
            Some(Format::JsonObject { schema }) => json_object_schema(schema),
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
