//! `/v1/responses`, OpenAI's API for agents.
//!
//! A request's `input` is a flat list of items, which follow those of the stored response that it names. `input` turns
//! them into a chat, `tools` turns the tools into plain functions, `output` writes the response's items and events, and
//! `store` keeps the response for later requests.

mod input;
mod output;
mod store;
mod tools;

use hanzo_engine_agent::{Toolbox, WebSearchOptions};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Constraint, Error};
use hanzo_engine_frontend::{Model, RequestBuilder};
use input::ResponsesInput;
use output::{PendingEntry, ResponseEncoder};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
pub use store::ResponseStore;
use tools::ToolSet;

use crate::common::generation::{
    Effort, ResponseFormat, SamplingFields, continues_final_message, json_object_schema, set_effort,
    set_template_variables,
};
use crate::common::{
    ApiError, CONTEXT_LENGTH_EXCEEDED, MediaAccess, Reply, at_least_one, blocks, deserialize_at, foreign,
    merged, set_optional,
};

/// The body of `/v1/responses`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    input: Option<ResponsesInput>,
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
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    #[serde(flatten)]
    #[schemars(with = "SamplingParams")]
    sampling: SamplingFields,

    // These are read only to refuse the values that the engine cannot honour.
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
    #[schemars(skip)]
    prompt_cache_options: Option<Value>,

    // The host sets these, and no client can.
    #[serde(skip)]
    media_access: MediaAccess,
    #[serde(skip)]
    toolbox: Toolbox,
}

#[derive(Clone, Copy, Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

/// `text.format`, which is this API's `response_format`.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum TextFormat {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { schema: Value },
}

impl ResponsesRequest {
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

    /// The memory that what it names in `store` would take, beyond its own [`memory_needed`](super::memory_needed).
    pub fn stored_memory_needed(&self, store: &ResponseStore) -> usize {
        let conversation = self.previous_response_id.as_ref().map_or(0, |id| store.conversation_memory(id));
        let referenced_items = self.input.as_ref().map_or(0, |input| input.referenced_memory(store));
        conversation + referenced_items
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here, except that a stream whose
    /// prompt is too long begins and then fails, which is what makes Codex shorten its history.
    ///
    /// `store` has the responses that it may name, and is given this one.
    pub async fn send(mut self, model: &Model, name: &str, store: &ResponseStore) -> Result<Reply, ApiError> {
        self.refuse_unsupported()?;
        let sampling = self.sampling_params()?;
        let echoed_fields = self.echoed_fields(name, &sampling);

        let mut items = match &self.previous_response_id {
            Some(id) => store.conversation(id)?,
            None => Vec::new(),
        };
        let num_inherited = items.len();
        if let Some(input) = self.input.take() {
            items.extend(input.into_items(store)?);
        }

        let tools = ToolSet::new(self.tools.as_deref().unwrap_or_default(), self.tool_choice.as_ref())?;
        let instructions = self.instructions.as_deref();
        let mut chat = input::to_chat(instructions, &items, num_inherited, &tools, &self.media_access)?;
        chat = self.set_tool_options(chat, &tools, model);
        chat = self.set_template_options(chat)?;
        chat.sampling = sampling;
        let started = model.stream_chat_request(chat).await;

        let pending_entry =
            self.is_stored().then(|| PendingEntry { store: store.clone(), input_items: items });
        let encoder = Box::new(ResponseEncoder::new(echoed_fields, tools, pending_entry));
        let streamed = self.stream == Some(true);
        match started.map_err(|error| self.convert_error(error)) {
            Ok(chunks) => Ok(blocks::reply(encoder, streamed, chunks)),
            Err(error) if streamed && error.code() == Some(CONTEXT_LENGTH_EXCEEDED) => {
                Ok(blocks::failed_stream(encoder, error))
            }
            Err(error) => Err(error),
        }
    }

    fn is_stored(&self) -> bool {
        self.store != Some(false)
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        self.sampling.refuse_foreign(foreign::RESPONSES)?;
        let (field, advice) = if self.background == Some(true) {
            ("background", "use `stream` for a long answer")
        } else if self.conversation.is_some() {
            ("conversation", "use `previous_response_id`")
        } else if self.prompt.is_some() {
            ("prompt", "the engine stores no prompts; use `instructions`")
        } else if self.top_logprobs.is_some_and(|count| count > 0) {
            ("top_logprobs", foreign::NO_LOGPROBS)
        } else if self.include.iter().flatten().any(|name| name == "message.output_text.logprobs") {
            ("include", foreign::NO_LOGPROBS)
        } else if self.prompt_cache_options.as_ref().is_some_and(|options| options["prewarm"] == true) {
            ("prompt_cache_options.prewarm", "every prompt is cached; set `max_output_tokens` to 1")
        } else {
            return Ok(());
        };
        Err(ApiError::unsupported(field, advice))
    }

    /// The shared sampling options, with those that this route spells in its own way.
    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        let mut params = self.sampling.to_params(self.response_format.as_ref())?;
        if let Some(truncation) = self.truncation {
            params.truncate_sequence = truncation == Truncation::Auto;
        }
        let max_output_tokens = at_least_one("max_output_tokens", self.max_output_tokens)?;
        params.max_tokens = max_output_tokens.or(at_least_one("max_tokens", params.max_tokens)?);

        let schema = match deserialize_at("text.format", subfield(self.text.as_ref(), "format"))? {
            None | Some(TextFormat::Text) => return Ok(params),
            Some(TextFormat::JsonObject { schema }) => json_object_schema(schema),
            Some(TextFormat::JsonSchema { schema }) => schema,
        };
        if self.sampling.has_grammar() || self.response_format.is_some() {
            return Err(ApiError::invalid(
                "text.format",
                "it cannot be given with `grammar` or `response_format`",
            ));
        }
        params.constraint = Constraint::JsonSchema(schema);
        Ok(params)
    }

    fn set_tool_options(&self, chat: RequestBuilder, tools: &ToolSet, model: &Model) -> RequestBuilder {
        let mut chat = tools.apply(chat).with_toolbox(self.toolbox.clone());
        // Agents offer web search to every server, so without a provider it is left out instead of refused.
        let has_provider = self.toolbox.search.is_some() || model.toolbox().search.is_some();
        if has_provider && let Some(search) = tools.web_search.clone() {
            let search = set_optional(search, self.max_tool_calls, WebSearchOptions::with_max_searches);
            chat = chat.with_web_search_options(search);
        }
        set_optional(chat, self.parallel_tool_calls, RequestBuilder::set_parallel_tool_calls)
    }

    fn set_template_options(&self, mut chat: RequestBuilder) -> Result<RequestBuilder, ApiError> {
        if subfield(self.reasoning.as_ref(), "context") == "current_turn" {
            input::drop_earlier_reasoning(&mut chat.input.messages);
        }
        let effort: Option<Effort> =
            deserialize_at("reasoning.effort", subfield(self.reasoning.as_ref(), "effort"))?;
        chat = set_optional(chat, effort, set_effort);
        chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        let continues = continues_final_message(self.continue_final_message, self.add_generation_prompt)?;
        Ok(chat.continue_final_message(continues))
    }

    /// Converts an error of the library, naming the field at fault as this API does.
    fn convert_error(&self, error: Error) -> ApiError {
        let error =
            self.sampling.error_converter()(error).renaming("prompt", "input").renaming("messages", "input");
        if self.response_format.is_none() { error.renaming("response_format", "text.format") } else { error }
    }

    /// The fields of the request that its response repeats.
    fn echoed_fields(&self, model: &str, sampling: &SamplingParams) -> Value {
        json!({
            "model": model,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.is_stored(),
            "tools": self.tools.as_deref().unwrap_or_default(),
            "tool_choice": self.tool_choice.as_ref().unwrap_or(&json!("auto")),
            "parallel_tool_calls": self.parallel_tool_calls != Some(false),
            "max_tool_calls": self.max_tool_calls,
            "reasoning": self.reasoning,
            "text": merged(json!({"format": {"type": "text"}}), json!(self.text)),
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": if self.truncation == Some(Truncation::Auto) { "auto" } else { "disabled" },
            "metadata": self.metadata.clone().unwrap_or_default(),
        })
    }
}

/// A field of an optional object, or null.
fn subfield(object: Option<&Map<String, Value>>, name: &str) -> Value {
    object.and_then(|object| object.get(name)).cloned().unwrap_or_default()
}
