//! The error of every route: an HTTP status, and a body in OpenAI's shape that names the field at fault.

use std::fmt::Display;

use hanzo_engine_core::Error;
use schemars::JsonSchema;
use serde::Serialize;

pub(crate) const BAD_REQUEST: u16 = 400;
pub(crate) const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";

/// An error that serializes as OpenAI's do.
#[derive(Clone, Debug, Serialize, JsonSchema, thiserror::Error)]
#[error("{}", error.message)]
pub struct ApiError {
    #[serde(skip)]
    status: u16,
    error: Details,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct Details {
    message: String,
    r#type: &'static str,
    /// The field of the request that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    /// An error with this HTTP status.
    pub fn new(status: impl Into<u16>, message: impl Display) -> Self {
        let status = status.into();
        let r#type = match status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        Self { status, error: Details { message: message.to_string(), r#type, param: None, code: None } }
    }

    /// A 400 for a field whose value cannot be used.
    pub fn invalid(param: &str, reason: impl Display) -> Self {
        let param = format!("{param:.200}");
        Self::new(BAD_REQUEST, format!("invalid `{param}`: {reason}")).with_param(&param)
    }

    /// A 400 for a field that asks for something the engine does not do. `advice` says what to send instead.
    pub(crate) fn unsupported(param: &str, advice: impl Display) -> Self {
        Self::invalid(param, advice).with_code("unsupported_parameter")
    }

    /// Names the field that is at fault.
    #[must_use]
    pub fn with_param(mut self, param: &str) -> Self {
        self.error.param = Some(param.into());
        self
    }

    /// Sets the code that programs match on, such as `context_length_exceeded`.
    #[must_use]
    pub fn with_code(mut self, code: &'static str) -> Self {
        self.error.code = Some(code);
        self
    }

    /// Respells the field at fault: if the library's name for it is `ours`, the error uses the client's, `theirs`.
    #[must_use]
    pub fn renaming(mut self, ours: &str, theirs: &str) -> Self {
        if self.param() == Some(ours) {
            self.error.message = self.error.message.replacen(&format!("`{ours}`"), &format!("`{theirs}`"), 1);
            return self.with_param(theirs);
        }
        self
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The field that is at fault.
    pub fn param(&self) -> Option<&str> {
        self.error.param.as_deref()
    }

    /// The code that programs match on, such as `context_length_exceeded`.
    pub fn code(&self) -> Option<&str> {
        self.error.code
    }
}

/// Unwraps a field that only some types of item need. `path` is the item's, such as `input[2]`.
pub(crate) fn required<T>(value: Option<T>, path: &str, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::invalid(&format!("{path}.{field}"), "it is required"))
}

/// Refuses a count of zero.
pub(crate) fn at_least_one(field: &str, count: Option<usize>) -> Result<Option<usize>, ApiError> {
    if count == Some(0) {
        return Err(ApiError::invalid(field, "it must be at least 1"));
    }
    Ok(count)
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let with_status = |status: u16| Self::new(status, &error);
        match &error {
            Error::InvalidArgument { name, .. } => with_status(BAD_REQUEST).with_param(name),
            Error::PromptTooLong { context, .. } => {
                // Clients match on words: LangChain on "prompt is too long", and LiteLLM on OpenAI's, which follow.
                let message = format!("{error}. This model's maximum context length is {context} tokens");
                Self::new(BAD_REQUEST, message).with_param("prompt").with_code(CONTEXT_LENGTH_EXCEEDED)
            }
            Error::InputTooLong { .. } => {
                with_status(BAD_REQUEST).with_param("input").with_code(CONTEXT_LENGTH_EXCEEDED)
            }
            Error::WrongKind { .. } => with_status(BAD_REQUEST).with_param("model"),
            Error::Template(_) => with_status(BAD_REQUEST).with_param("messages"),
            Error::Unsupported(_) => with_status(BAD_REQUEST),
            Error::ModelNotFound { .. } => with_status(404).with_param("model").with_code("model_not_found"),
            Error::Cluster(_) => with_status(503).with_code("cluster_failed"),
            Error::OutOfMemory(_) => with_status(503).with_code("out_of_memory"),
            _ => with_status(500),
        }
    }
}
