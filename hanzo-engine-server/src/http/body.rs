//! Reads a body within limits.

use std::future::ready;
use std::sync::Arc;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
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
        let (bytes, share) = receive(request, app).await?;
        tokio::task::spawn_blocking(move || Ok(Self(parse(&bytes)?, share))).await?
    }
}

pub(super) async fn receive(request: Request, app: &App) -> Result<(Vec<u8>, OwnedSemaphorePermit), Refusal> {
    let (timeout, asks_first) = (app.options.request_timeout, request.headers().contains_key(header::EXPECT));
    let (declared, mut chunks) = (request.body().size_hint().lower(), request.into_body().into_data_stream());
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
    let outcome = tokio::time::timeout(timeout, read(&mut chunks, declared, app)).await.map_err(late)?;
    if outcome.is_err() && !asks_first {
        // Most clients read no response until they have sent everything, and would see only a reset.
        tokio::spawn(tokio::time::timeout(timeout, chunks.take_while(|chunk| ready(chunk.is_ok())).count()));
    }
    outcome
}

async fn read(
    chunks: &mut BodyDataStream,
    declared: u64,
    app: &App,
) -> Result<(Vec<u8>, OwnedSemaphorePermit), Refusal> {
    let too_large =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20));
    if declared > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let (mut bytes, mut share) = (Vec::new(), app.admission.admit_bytes(0)?);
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
