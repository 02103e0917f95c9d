//! The library's errors as the package's exceptions.

use hanzo_engine::Error;
use hanzo_engine::openai::ApiError;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(hanzo_engine.errors, ClosedError);
import_exception!(hanzo_engine.errors, ContextLengthError);
import_exception!(hanzo_engine.errors, DownloadError);
import_exception!(hanzo_engine.errors, EngineError);
import_exception!(hanzo_engine.errors, InvalidRequestError);
import_exception!(hanzo_engine.errors, ModelLoadError);
import_exception!(hanzo_engine.errors, ModelNotFoundError);
import_exception!(hanzo_engine.errors, OutOfMemoryError);

/// The exception for an error in loading a model or an adapter.
pub(crate) fn from_loading(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::ModelNotFound { .. } | Error::AccessDenied { .. } => ModelNotFoundError::new_err(message),
        Error::Download { .. } => DownloadError::new_err(message),
        Error::InvalidArgument { .. } | Error::OutOfMemory(_) | Error::Internal(_) => from_request(error),
        _ => ModelLoadError::new_err(message),
    }
}

/// The exception for a request that failed. It follows the status and the code that the server would send.
pub(crate) fn from_request(error: impl Into<ApiError>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    let param = error.param().map(String::from);
    match (error.code(), error.status()) {
        (Some("context_length_exceeded"), _) => ContextLengthError::new_err((message, param)),
        (Some("out_of_memory"), _) => OutOfMemoryError::new_err(message),
        (_, 400..500) => InvalidRequestError::new_err((message, param)),
        _ => EngineError::new_err(message),
    }
}

/// Keeps a panic from becoming a `PanicException`, which `except Exception` does not catch.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(from_request(Error::Internal("the engine panicked".into()))))
}
