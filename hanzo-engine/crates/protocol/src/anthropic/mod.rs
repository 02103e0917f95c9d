//! Anthropic's Messages API in and out, with no HTTP. It shares [`parse`](crate::openai::parse), its replies and its
//! errors with [`openai`](crate::openai).

mod context;
mod input;
mod output;
mod tools;

use hanzo_engine_agent::Toolbox;
use hanzo_engine_core::{Constraint, Error};
use hanzo_engine_frontend::{Model, Request, RequestBuilder, StopTokens};
use input::{Content, Turn};
use output::Output;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tools::{Choice, Definition};

use crate::openai::fields::{
    Effort, at_least_one, hosted, request, set_effort, set_template_variables, unsupported,
};
use crate::openai::{ApiError, CONTEXT_LENGTH_EXCEEDED, MediaAccess, Reply, blocks, foreign, set};

request! {
    /// The body of `/v1/messages` and `/v1/messages/count_tokens`. Unknown fields are ignored, unless they change the output in other servers.
    struct MessagesRequest {
        /// If the last one is the assistant's, the answer goes on from it.
        messages: Vec<Turn>,
        system: Option<Content>,
        stop_sequences: Option<Vec<String>>,
        tools: Option<Vec<Definition>>,
        tool_choice: Option<Choice>,
        /// It is off unless this is given.
        thinking: Option<Thinking>,
        output_config: Option<OutputConfig>,
        /// Of its `edits`, only `clear_thinking`.
        context_management: Option<Value>,
        /// More variables for the chat template.
        chat_template_kwargs: Option<Map<String, Value>>,
        #[schemars(skip)]
        output_format: Option<Format>,
        #[schemars(skip)]
        mcp_servers: Option<Vec<Value>>,
        #[serde(skip)]
        media_access: MediaAccess,
        #[serde(skip)]
        toolbox: Toolbox,
    }
}

hosted!(MessagesRequest);

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
struct Thinking {
    /// `enabled`, `adaptive` or `disabled`.
    r#type: String,
    /// Under 4,096 is a low effort, and over 16,384 a high one, for the models that take one. It is not a limit.
    budget_tokens: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<Format>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
#[schemars(rename = "OutputFormat")]
struct Format {
    schema: Value,
}

impl MessagesRequest {
    /// The same request in the library's own terms.
    pub fn to_chat(&self) -> Result<RequestBuilder, ApiError> {
        self.other_fields.refuse(&[foreign::MESSAGES, foreign::GENERATION])?;
        let has_servers = self.mcp_servers.as_ref().is_some_and(|servers| !servers.is_empty());
        unsupported([(
            "mcp_servers",
            has_servers,
            "only the operator names them, with --mcp-client-config",
        )])?;
        let mut chat = input::to_chat(self.system.as_ref(), &self.messages, &self.media_access)?;
        if let Some(settings) = &self.context_management {
            context::apply_edits(settings, &mut chat.input.messages)?;
        }
        let chat = set_template_variables(chat, self.chat_template_kwargs.as_ref());
        let chat = tools::apply(chat, self.tools.as_deref().unwrap_or_default(), self.tool_choice.as_ref())?;
        let mut chat = self.sampling().apply(self.with_thinking(chat).with_toolbox(self.toolbox.clone()))?;
        chat = set(chat, at_least_one("max_tokens", self.max_tokens)?, Request::set_sampler_max_len);
        if let Some(stops) = &self.stop_sequences {
            let stops = [&chat.sampling.stop_strings[..], stops].concat();
            chat = chat.set_sampler_stop_toks(StopTokens::Seqs(stops));
        }
        let format = self.output_config.as_ref().and_then(|config| config.format.as_ref());
        let schema = format.or(self.output_format.as_ref()).map(|format| format.schema.clone());
        if schema.is_some() && (self.grammar.is_some() || self.response_format.is_some()) {
            let reason = "it cannot be given with `grammar` or `response_format`";
            return Err(ApiError::invalid("output_config.format", reason));
        }
        Ok(set(chat, schema.map(Constraint::JsonSchema), Request::set_constraint))
    }

    /// The number of tokens in its prompt. It blocks while its images are read.
    pub fn count_tokens(&self, model: &Model) -> Result<usize, ApiError> {
        Ok(model.tokenize_chat(self.to_chat()?).map_err(|error| self.translate(error))?.len())
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let chunks =
            model.stream_chat_request(self.to_chat()?).await.map_err(|error| self.translate(error))?;
        Ok(blocks::reply(
            Output::new(name, chunks.prompt_token_ids().len()),
            self.stream == Some(true),
            chunks,
        ))
    }

    fn with_thinking(&self, chat: RequestBuilder) -> RequestBuilder {
        let thinking = self.thinking.as_ref().filter(|thinking| thinking.r#type != "disabled");
        let by_budget = thinking.and_then(|thinking| thinking.budget_tokens).map(|tokens| match tokens {
            ..4096 => Effort::Low,
            4096..=16_384 => Effort::Medium,
            _ => Effort::High,
        });
        let effort = self.output_config.as_ref().and_then(|config| config.effort).or(by_budget);
        set(chat, effort, set_effort).enable_thinking(thinking.is_some())
    }

    fn translate(&self, error: Error) -> ApiError {
        match error {
            // Claude Code shortens its history when it sees these words.
            Error::PromptTooLong { tokens, context, .. } => ApiError::new(
                400u16,
                format!("prompt is too long: {tokens} tokens > {} maximum", context - 1),
            )
            .with_code(CONTEXT_LENGTH_EXCEEDED),
            error => self.explainer()(error)
                .renaming("prompt", "messages")
                .renaming("continue_final_message", "messages")
                .renaming("stop", "stop_sequences")
                .renaming("response_format", "output_config.format")
                .renaming("web_search_options", "tools"),
        }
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
