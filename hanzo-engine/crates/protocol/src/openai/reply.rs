//! A request's response, whole or as chunks.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::SystemTime;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use hanzo_engine_core::{Error, Usage};
use hanzo_engine_frontend::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::ApiError;
use super::fields::StreamOptions;

/// A stream of [`Event`]s that ends after any error. Dropping it cancels the request.
#[must_use = "dropping a reply cancels its request"]
pub struct Reply {
    pub(super) streamed: bool,
    pub(super) events: BoxStream<'static, Result<Event, ApiError>>,
    /// Set to ask `events` for a heartbeat. `None` if the API has no such event.
    pub(super) heartbeat_wanted: Option<Arc<AtomicBool>>,
}

/// An item of a [`ChatContext`].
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

/// A response or a chunk.
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub(super) struct Envelope<Choice> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<TokenCounts>,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
struct TokenCounts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
struct PromptDetails {
    /// Found in the prefix cache.
    cached_tokens: usize,
}

/// Some choices, and the usage of their prompt if they are its last.
pub(super) struct Item<Choice> {
    pub choices: Vec<Choice>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    Whole,
    Chunks,
    ChunksThenUsage,
}

impl Delivery {
    pub fn new(stream: Option<bool>, options: Option<&StreamOptions>) -> Self {
        match (stream, options.and_then(|options| options.include_usage)) {
            (Some(true), Some(true)) => Self::ChunksThenUsage,
            (Some(true), _) => Self::Chunks,
            _ => Self::Whole,
        }
    }
}

impl Reply {
    pub(super) fn new<Choice: Serialize + Send + 'static>(
        (id_prefix, object): (&str, &'static str),
        model: &str,
        delivery: Delivery,
        items: BoxStream<'static, Result<Item<Choice>, ApiError>>,
    ) -> Self {
        let envelope = Envelope {
            id: format!("{id_prefix}-{}", new_id()),
            object,
            created: unix_time(),
            model: model.into(),
            choices: Vec::new(),
            usage: None,
        };
        let start = Some((envelope, TokenCounts::default(), items));
        let batches = stream::unfold(start, move |state| async move {
            let (mut envelope, mut counts, mut items) = state?;
            let Item { choices, usage } = match items.next().await {
                Some(Ok(item)) => item,
                Some(Err(error)) => return Some((vec![Err(error)], None)),
                None => {
                    envelope.usage = Some(counts);
                    return (delivery != Delivery::Chunks).then(|| (vec![envelope.send()], None));
                }
            };
            usage.inspect(|usage| counts.add(usage));
            let mut events = Vec::from_iter(usage.map(|usage| Ok(Event::Finished(usage))));
            for choice in choices {
                envelope.choices.push(choice);
                events.extend((delivery != Delivery::Whole).then(|| envelope.send()));
            }
            Some((events, Some((envelope, counts, items))))
        });
        let events = batches.flat_map(stream::iter).fuse().boxed();
        Self { streamed: delivery != Delivery::Whole, events, heartbeat_wanted: None }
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

impl<Choice: Serialize> Envelope<Choice> {
    /// Empties it of its choices.
    fn send(&mut self) -> Result<Event, ApiError> {
        let json = serde_json::to_string(self).map_err(|error| Error::Internal(error.to_string()))?;
        self.choices.clear();
        Ok(Event::Json(json))
    }
}

impl TokenCounts {
    fn add(&mut self, usage: &Usage) {
        self.prompt_tokens += usage.prompt_tokens;
        self.completion_tokens += usage.completion_tokens;
        self.total_tokens += usage.total_tokens;
        self.prompt_tokens_details.cached_tokens += usage.cached_tokens;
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

pub(super) fn unexpected(item: Response) -> Error {
    item.text().err().unwrap_or_else(|| Error::Internal("a stream gave the wrong kind of chunk".into()))
}

/// 32 digits that a client cannot guess.
pub(crate) fn new_id() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:016x}", keys.hash_one(0), keys.hash_one(1))
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
