//! What a route returns: a stream of JSON documents, which holds just one unless the request asked for chunks.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::SystemTime;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use hanzo_engine_core::{Error, Usage};
use hanzo_engine_frontend::Response;

use super::ApiError;

/// A stream of [`Event`]s that ends after any error. Dropping it cancels the request.
#[must_use = "dropping a reply cancels its request"]
pub struct Reply {
    streamed: bool,
    events: BoxStream<'static, Result<Event, ApiError>>,
    /// Set to ask `events` for a heartbeat. `None` if the API has no such event.
    heartbeat_wanted: Option<Arc<AtomicBool>>,
}

/// An item of a [`Reply`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The whole response, or if the request asked for a stream then one chunk.
    Json(String),
    /// An event of a stream from `/v1/responses`, `/v1/messages` or `/v1/images`. Such a stream reports a failure as an event too.
    #[non_exhaustive]
    Named {
        /// Its type.
        name: String,
        /// Its data.
        json: String,
    },
    /// One prompt's answers have all ended.
    Finished(Usage),
}

/// A response that need not be JSON.
#[cfg(feature = "audio")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Document {
    /// Its media type, such as `audio/wav`.
    pub content_type: &'static str,
    /// Its contents.
    pub bytes: Vec<u8>,
}

impl Reply {
    pub(crate) fn new(streamed: bool, events: BoxStream<'static, Result<Event, ApiError>>) -> Self {
        Self { streamed, events, heartbeat_wanted: None }
    }

    /// Says that the events include a heartbeat when `wanted` has been set.
    pub(super) fn with_heartbeats(self, wanted: Arc<AtomicBool>) -> Self {
        Self { heartbeat_wanted: Some(wanted), ..self }
    }

    /// Whether the request asked for chunks.
    pub fn is_streamed(&self) -> bool {
        self.streamed
    }

    /// Makes the next poll give an event even if the model has said nothing new.
    ///
    /// Clients such as Codex give up on a stream that has no events for long, whatever comments it has. Returns
    /// false if this API has no event for the purpose.
    pub fn request_heartbeat(&self) -> bool {
        let Some(wanted) = &self.heartbeat_wanted else { return false };
        wanted.store(true, Ordering::Relaxed);
        true
    }
}

impl Stream for Reply {
    type Item = Result<Event, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.events.poll_next_unpin(context)
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reply").field("streamed", &self.streamed).finish_non_exhaustive()
    }
}

/// The error for an item of the library's stream that is not the kind of chunk that the route expects.
pub(crate) fn stream_error(item: Response) -> Error {
    match item {
        Response::Error(error) => error,
        _ => Error::Internal("a stream gave the wrong kind of chunk".into()),
    }
}

/// 32 hexadecimal digits that a client cannot predict.
pub(crate) fn new_id() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:016x}", keys.hash_one(0), keys.hash_one(1))
}

/// Seconds since 1970, for the `created` fields.
pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
