//! Reads a JSON body within limits.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use hanzo_engine::openai::parse;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::{App, Refusal};

pub(super) const MAX_BYTES: usize = 64 << 20;

/// The parsed body, and its share of the memory for bodies. The content type is not looked at.
pub(super) struct Body<T>(pub T, pub OwnedSemaphorePermit);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<App>> for Body<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Refusal> {
        let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let (bytes, share) =
            tokio::time::timeout(app.options.request_timeout, read(request, app)).await.map_err(late)??;
        tokio::task::spawn_blocking(move || Ok(Self(parse(&bytes)?, share))).await?
    }
}

async fn read(request: Request, app: &App) -> Result<(Vec<u8>, OwnedSemaphorePermit), Refusal> {
    let too_large =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20));
    if axum::body::HttpBody::size_hint(request.body()).lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes, mut share) =
        (request.into_body().into_data_stream(), Vec::new(), app.admission.admit_bytes(0)?);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk
            .map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        share.merge(app.admission.admit_bytes(chunk.len())?);
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, share))
}
