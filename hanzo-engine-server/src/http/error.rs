//! Errors in OpenAI's shape.

use std::any::Any;
use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hanzo_engine::Error;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Debug, Serialize, JsonSchema)]
pub(super) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    error: Details,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Details {
    message: String,
    r#type: &'static str,
    /// The field of the request that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let r#type = match status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        Self { status, error: Details { message: message.to_string(), r#type, param: None, code: None } }
    }

    pub fn invalid(param: &str, reason: impl Display) -> Self {
        let param = format!("{param:.200}");
        Self::new(StatusCode::BAD_REQUEST, format!("invalid `{param}`: {reason}")).with_param(&param)
    }

    pub fn with_param(mut self, param: &str) -> Self {
        self.error.param = Some(param.into());
        self
    }

    pub fn with_code(mut self, code: &'static str) -> Self {
        self.error.code = Some(code);
        self
    }

    /// For a field that the library knows by another name.
    pub fn renaming(mut self, ours: &str, theirs: &str) -> Self {
        if self.error.param.as_deref() == Some(ours) {
            self.error.message = self.error.message.replacen(&format!("`{ours}`"), &format!("`{theirs}`"), 1);
            return self.with_param(theirs);
        }
        self
    }

    /// Whatever stops a model from loading is a fault of the model that was asked for.
    pub fn from_loading(error: Error) -> Self {
        match error {
            Error::InvalidArgument { .. } | Error::ModelNotFound { .. } | Error::Internal(_) => error.into(),
            _ => Self::new(StatusCode::BAD_REQUEST, error).with_param("model"),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let bad = || Self::new(StatusCode::BAD_REQUEST, &error);
        match &error {
            Error::InvalidArgument { name, .. } => bad().with_param(name),
            Error::PromptTooLong { .. } => bad().with_param("prompt").with_code("context_length_exceeded"),
            Error::Template(_) => bad().with_param("messages"),
            Error::Unsupported(_) => bad(),
            Error::ModelNotFound { .. } => {
                Self::new(StatusCode::NOT_FOUND, error).with_param("model").with_code("model_not_found")
            }
            Error::OutOfMemory(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => {
                tracing::error!("{error}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
        }
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(error: tokio::task::JoinError) -> Self {
        Error::Internal(error.to_string()).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let will_pass =
            matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        (self.status, will_pass.then_some([(header::RETRY_AFTER, "1")]), Json(self)).into_response()
    }
}

pub(super) fn after_panic(_: Box<dyn Any + Send>) -> Response {
    ApiError::from(Error::Internal("a handler panicked".into())).into_response()
}
