//! Anthropic's Messages API in and out, with no HTTP. It shares [`parse`](crate::openai::parse), its replies and its
//! errors with [`openai`](crate::openai).

mod context;
mod input;
mod output;
mod tools;

use hanzo_engine_agent::Toolbox;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Constraint, Error};
use hanzo_engine_frontend::{Model, RequestBuilder};
use input::{Content, InputMessage};
use output::MessageEncoder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tools::{ToolDefinition, ToolUseChoice};

use crate::common::generation::{Effort, ResponseFormat, SamplingFields, set_effort, set_template_variables};
use crate::common::{
    ApiError, BAD_REQUEST, CONTEXT_LENGTH_EXCEEDED, MediaAccess, Reply, at_least_one, blocks, foreign,
    set_optional,
};

/// The body of `/v1/messages` and `/v1/messages/count_tokens`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct MessagesRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    /// If the last one is the assistant's, the answer goes on from it.
    messages: Vec<InputMessage>,
    system: Option<Content>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<ToolDefinition>>,
    tool_choice: Option<ToolUseChoice>,
    /// It is off unless this is given.
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// Of its `edits`, only `clear_thinking`.
    context_management: Option<Value>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    #[serde(flatten)]
    #[schemars(with = "SamplingParams")]
    sampling: SamplingFields,
    /// The beta API's name for `output_config.format`.
    #[schemars(skip)]
    output_format: Option<OutputFormat>,
    /// Read only to be refused.
    #[schemars(skip)]
    mcp_servers: Option<Vec<Value>>,

    // The host sets these, and no client can.
    #[serde(skip)]
    media_access: MediaAccess,
    #[serde(skip)]
    toolbox: Toolbox,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct Thinking {
    /// `enabled`, `adaptive` or `disabled`.
    r#type: String,
    /// The most tokens of reasoning. For the models that take an effort, under 4,096 is also a low one, and over 16,384 a high one.
    budget_tokens: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct OutputFormat {
    schema: Value,
}

impl MessagesRequest {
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

    /// The same request in the library's own terms.
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        self.sampling.refuse_foreign(foreign::MESSAGES)?;
        if self.mcp_servers.as_ref().is_some_and(|servers| !servers.is_empty()) {
            return Err(ApiError::unsupported(
                "mcp_servers",
                "only the operator names them, with --mcp-client-config",
            ));
        }
        let mut chat = input::to_chat(self.system.as_ref(), &self.messages, &self.media_access)?;
        if let Some(settings) = &self.context_management {
            context::apply_edits(settings, &mut chat.input.messages)?;
        }
        chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        chat = tools::apply(chat, self.tools.as_deref().unwrap_or_default(), self.tool_choice.as_ref())?;
        chat = self.set_thinking(chat).with_toolbox(self.toolbox.clone());
        chat.sampling = self.sampling_params()?;
        Ok(chat)
    }

    /// The number of tokens in its prompt. It blocks while its images are read.
    pub fn count_tokens(&self, model: &Model) -> Result<usize, ApiError> {
        let tokens = model.tokenize_chat(self.to_chat()?).map_err(|error| self.convert_error(error))?;
        Ok(tokens.len())
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let started = model.stream_chat_request(self.to_chat()?).await;
        let chunks = started.map_err(|error| self.convert_error(error))?;
        let encoder = MessageEncoder::new(name, chunks.prompt_token_ids().len());
        Ok(blocks::reply(Box::new(encoder), self.stream == Some(true), chunks))
    }

    /// The shared sampling options, with those that this API spells in its own way.
    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        let mut params = self.sampling.to_params(self.response_format.as_ref())?;
        at_least_one("max_tokens", params.max_tokens)?;
        params.thinking_budget_tokens = self.budget_tokens().or(params.thinking_budget_tokens);
        if let Some(stops) = &self.stop_sequences {
            params.stop_strings.extend_from_slice(stops);
        }
        let format = self.output_config.as_ref().and_then(|config| config.format.as_ref());
        if let Some(format) = format.or(self.output_format.as_ref()) {
            if self.sampling.has_grammar() || self.response_format.is_some() {
                let reason = "it cannot be given with `grammar` or `response_format`";
                return Err(ApiError::invalid("output_config.format", reason));
            }
            params.constraint = Constraint::JsonSchema(format.schema.clone());
        }
        Ok(params)
    }

    fn enabled_thinking(&self) -> Option<&Thinking> {
        self.thinking.as_ref().filter(|thinking| thinking.r#type != "disabled")
    }

    fn budget_tokens(&self) -> Option<usize> {
        self.enabled_thinking()?.budget_tokens
    }

    /// Turns reasoning on or off. Its effort is `output_config.effort`, or else follows from the budget.
    fn set_thinking(&self, chat: RequestBuilder) -> RequestBuilder {
        let budget_effort = self.budget_tokens().map(|tokens| match tokens {
            ..4096 => Effort::Low,
            4096..=16_384 => Effort::Medium,
            _ => Effort::High,
        });
        let effort = self.output_config.as_ref().and_then(|config| config.effort).or(budget_effort);
        set_optional(chat, effort, set_effort).enable_thinking(self.enabled_thinking().is_some())
    }

    /// Converts an error of the library, naming the field at fault as this API does.
    fn convert_error(&self, error: Error) -> ApiError {
        if let Error::PromptTooLong { tokens, context, .. } = error {
            // Claude Code shortens its history when it sees these words.
            let message = format!("prompt is too long: {tokens} tokens > {} maximum", context - 1);
            return ApiError::new(BAD_REQUEST, message).with_code(CONTEXT_LENGTH_EXCEEDED);
        }
        self.sampling.error_converter()(error)
            .renaming("prompt", "messages")
            .renaming("continue_final_message", "messages")
            .renaming("stop", "stop_sequences")
            .renaming("response_format", "output_config.format")
            .renaming("web_search_options", "tools")
    }
}

/// An error in Anthropic's shape.
pub fn error_json(error: &ApiError) -> Value {
    let kind = match error.status() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.to_string()}})
}
