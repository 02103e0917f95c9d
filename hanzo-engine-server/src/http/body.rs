//! Reads and writes bodies, within the memory that the server has for them.

use std::future::ready;
use std::sync::Arc;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use hanzo_engine::openai::{memory_needed, parse};
use hanzo_engine::{Error, preprocess};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::{AppState, HttpError};

pub(super) const MAX_BYTES: usize = 64 << 20;
/// A body's share of memory has room for it as it arrived, as it was parsed, and in the library's request.
pub(super) const COPIES_OF_BODY: usize = 3;
/// A body this small is parsed faster than another thread could be woken.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// The parsed body, and its share of the memory for bodies. The content type is not looked at.
pub(super) struct Body<T>(pub T, pub OwnedSemaphorePermit);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<AppState>> for Body<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self, HttpError> {
        let (bytes, mut share) = receive(request, app).await?;
        let is_small = bytes.len() <= MAX_INLINE_BYTES;
        let app = Arc::clone(app);
        let parse_body = move || {
            reserve_for_parsing(&bytes, &mut share, &app)?;
            Ok(Self(parse(&bytes)?, share))
        };
        if is_small { parse_body() } else { preprocess(parse_body).await? }
    }
}

/// Grows a share to what its JSON will take once parsed, which for many small values is far more than its length.
pub(super) fn reserve_for_parsing(
    json: &[u8],
    share: &mut OwnedSemaphorePermit,
    app: &AppState,
) -> Result<(), HttpError> {
    let more = memory_needed(json)?.saturating_sub(share.num_permits());
    app.admission.grow_share(share, more)
}

/// A JSON response that keeps `share` until the client has been sent all of it.
pub(super) fn json_response(
    value: &impl Serialize,
    share: OwnedSemaphorePermit,
) -> Result<Response, HttpError> {
    struct Counted {
        json: Vec<u8>,
        _share: OwnedSemaphorePermit,
    }
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.json
        }
    }

    let json = serde_json::to_vec(value).map_err(|error| Error::Internal(error.to_string()))?;
    let body = Bytes::from_owner(Counted { json, _share: share });
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// The bytes of a body, and its share of memory.
pub(super) async fn receive(
    request: Request,
    app: &AppState,
) -> Result<(Vec<u8>, OwnedSemaphorePermit), HttpError> {
    let (timeout, asks_first) = (app.options.request_timeout, request.headers().contains_key(header::EXPECT));
    let (declared, mut chunks) = (request.body().size_hint().lower(), request.into_body().into_data_stream());
    let late = |_| HttpError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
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
    app: &AppState,
) -> Result<(Vec<u8>, OwnedSemaphorePermit), HttpError> {
    let too_large =
        || HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20));
    if declared > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let (mut bytes, mut share) = (Vec::new(), app.admission.empty_share()?);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            HttpError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"))
        })?;
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        app.admission.grow_share(&mut share, chunk.len() * COPIES_OF_BODY)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, share))
}
