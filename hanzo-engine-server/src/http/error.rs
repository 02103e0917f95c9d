//! Errors as HTTP responses.

use std::any::Any;
use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hanzo_engine::Error;
use hanzo_engine::openai::ApiError;

#[derive(Debug)]
pub(super) struct HttpError(pub ApiError);

impl HttpError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self(ApiError::new(status, message))
    }

    /// Whatever stops a model from loading is a fault of the model that was asked for.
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
        let will_pass = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        (status, will_pass.then_some([(header::RETRY_AFTER, "1")]), Extension(self.0.clone()), Json(self.0))
            .into_response()
    }
}

pub(super) fn after_panic(_: Box<dyn Any + Send>) -> Response {
    HttpError::from(Error::Internal("a handler panicked".into())).into_response()
}
