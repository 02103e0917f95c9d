//! Errors as HTTP responses.

use std::fmt::Display;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hanzo_engine::openai::ApiError;
use hanzo_engine::{Error, anthropic, ollama};

use super::messages;

/// An [`ApiError`] that axum can send.
#[derive(Debug)]
pub(super) struct HttpError(pub ApiError);

impl HttpError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self(ApiError::new(status, message))
    }

    /// Converts an error from loading a model. Most are the fault of the model that was asked for, and so are a 400.
    pub fn from_loading(error: Error) -> Self {
        match error {
            Error::InvalidArgument { .. } | Error::ModelNotFound { .. } | Error::Internal(_) => error.into(),
            _ => Self(ApiError::new(StatusCode::BAD_REQUEST, error).with_param("model")),
        }
    }
}

impl From<ApiError> for HttpError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl From<tokio::task::JoinError> for HttpError {
    fn from(error: tokio::task::JoinError) -> Self {
        Error::Internal(error.to_string()).into()
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{}", self.0);
        }
        let is_temporary = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let retry_after = is_temporary.then_some([(header::RETRY_AFTER, "1")]);
        // The extension lets `reshape_for_route` write the error again in another API's shape.
        (status, retry_after, Extension(self.0.clone()), Json(self.0)).into_response()
    }
}

/// Middleware that gives the errors of Anthropic's and Ollama's routes those APIs' shapes, whichever layer they come from.
pub(super) async fn reshape_for_route(request: Request, next: Next) -> Response {
    let error_json = match request.uri().path() {
        path if path.starts_with(messages::ROUTE) => anthropic::error_json,
        path if path.starts_with("/api/") => ollama::error_json,
        _ => return next.run(request).await,
    };
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error_json(&error).to_string().into();
    }
    response
}

/// The response when a handler panics.
pub(super) fn after_panic<Payload>(_: Payload) -> Response {
    HttpError::from(Error::Internal("a handler panicked".into())).into_response()
}
