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

use super::admission::MemoryReservation;
use super::{AppState, HttpError};

const MAX_BYTES: usize = 64 << 20;
/// A body reserves room for three copies: as it arrived, as it was parsed, and in the library's request.
pub(super) const COPIES_OF_BODY: usize = 3;
/// A body this small is parsed faster than another thread could be woken.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// Extracts a JSON body, with the memory that is reserved for it. The content type is not looked at.
pub(super) struct Body<T>(pub T, pub MemoryReservation);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<AppState>> for Body<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self, HttpError> {
        let (bytes, mut memory) = receive(request, app).await?;
        let is_small = bytes.len() <= MAX_INLINE_BYTES;

        let parse_body = move || {
            reserve_for_parsing(&bytes, &mut memory)?;
            Ok(Self(parse(&bytes)?, memory))
        };
        if is_small { parse_body() } else { preprocess(parse_body).await? }
    }
}

/// Grows a reservation to what its JSON will take once parsed, which for many small values is far more than its length.
pub(super) fn reserve_for_parsing(json: &[u8], memory: &mut MemoryReservation) -> Result<(), HttpError> {
    let more = memory_needed(json)?.saturating_sub(memory.bytes());
    memory.grow(more)
}

/// A JSON response that keeps `memory` reserved until the client has been sent all of it.
pub(super) fn json_response(
    value: &impl Serialize,
    memory: MemoryReservation,
) -> Result<Response, HttpError> {
    struct ReservedJson {
        json: Vec<u8>,
        _memory: MemoryReservation,
    }
    impl AsRef<[u8]> for ReservedJson {
        fn as_ref(&self) -> &[u8] {
            &self.json
        }
    }

    let json = serde_json::to_vec(value).map_err(|error| Error::Internal(error.to_string()))?;
    let body = Bytes::from_owner(ReservedJson { json, _memory: memory });
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// Reads a body within the time limit, reserving memory as it arrives.
pub(super) async fn receive(
    request: Request,
    app: &AppState,
) -> Result<(Vec<u8>, MemoryReservation), HttpError> {
    let timeout = app.config.request_timeout;
    let expects_continue = request.headers().contains_key(header::EXPECT);
    let declared_len = request.body().size_hint().lower();
    let mut chunks = request.into_body().into_data_stream();
    let late = |_| HttpError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
    let outcome =
        tokio::time::timeout(timeout, read_chunks(&mut chunks, declared_len, app)).await.map_err(late)?;
    if outcome.is_err() && !expects_continue {
        // Most clients read no response until they have sent everything, and would see only a reset. So the rest of
        // the body is read and thrown away.
        let drain = chunks.take_while(|chunk| ready(chunk.is_ok())).count();
        tokio::spawn(tokio::time::timeout(timeout, drain));
    }
    outcome
}

async fn read_chunks(
    chunks: &mut BodyDataStream,
    declared_len: u64,
    app: &AppState,
) -> Result<(Vec<u8>, MemoryReservation), HttpError> {
    let too_large =
        || HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BYTES >> 20));
    if declared_len > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let mut memory = app.admission.new_reservation()?;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            HttpError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"))
        })?;
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        memory.grow(chunk.len() * COPIES_OF_BODY)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, memory))
}
