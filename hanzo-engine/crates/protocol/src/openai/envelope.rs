//! The object around the choices of a chat or a completion, and the sending of those choices whole or in chunks.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use hanzo_engine_core::{Error, Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::common::reply::{new_id, unix_time};
use crate::common::{ApiError, Event, Reply};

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
pub(super) struct TokenCounts {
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

impl TokenCounts {
    pub fn add(&mut self, usage: &Usage) {
        self.prompt_tokens += usage.prompt_tokens;
        self.completion_tokens += usage.completion_tokens;
        self.total_tokens += usage.total_tokens;
        self.prompt_tokens_details.cached_tokens += usage.cached_tokens;
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub(super) struct StreamOptions {
    /// End with a chunk that has no choices and holds the usage.
    include_usage: Option<bool>,
}

/// How the client wants its response.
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

/// Whole choices, or pieces of them, that belong to one prompt.
pub(super) struct Update<Choice> {
    pub choices: Vec<Choice>,
    /// Present on the prompt's last update.
    pub usage: Option<Usage>,
}

type Updates<Choice> = BoxStream<'static, Result<Update<Choice>, ApiError>>;

impl<Choice: Serialize + Send + 'static> Envelope<Choice> {
    pub fn new(id_prefix: &str, object: &'static str, model: &str) -> Self {
        Self {
            id: format!("{id_prefix}-{}", new_id()),
            object,
            created: unix_time(),
            model: model.into(),
            choices: Vec::new(),
            usage: None,
        }
    }

    /// Sends `updates` in this envelope: all of their choices in one, or each in a copy of its own.
    pub fn into_reply(self, delivery: Delivery, updates: Updates<Choice>) -> Reply {
        let writer = Writer { envelope: self, delivery, usage: TokenCounts::default() };
        // The state is `None` once the last events have been yielded.
        let batches = stream::unfold(Some((writer, updates)), async |state| {
            let (mut writer, mut updates) = state?;
            Some(match updates.next().await {
                Some(Ok(update)) => (writer.add(update), Some((writer, updates))),
                Some(Err(error)) => (vec![Err(error)], None),
                None => (writer.finish(), None),
            })
        });
        Reply::new(delivery != Delivery::Whole, batches.flat_map(stream::iter).fuse().boxed())
    }
}

/// Turns updates into events.
struct Writer<Choice> {
    envelope: Envelope<Choice>,
    delivery: Delivery,
    /// The sum over the prompts that have ended.
    usage: TokenCounts,
}

impl<Choice: Serialize> Writer<Choice> {
    fn add(&mut self, update: Update<Choice>) -> Vec<Result<Event, ApiError>> {
        let mut events = Vec::new();
        if let Some(usage) = update.usage {
            self.usage.add(&usage);
            events.push(Ok(Event::Finished(usage)));
        }
        for choice in update.choices {
            self.envelope.choices.push(choice);
            if self.delivery != Delivery::Whole {
                events.push(self.flush());
            }
        }
        events
    }

    /// The last event: the whole response, or the chunk with the usage if that was asked for.
    fn finish(mut self) -> Vec<Result<Event, ApiError>> {
        if self.delivery == Delivery::Chunks {
            return Vec::new();
        }
        self.envelope.usage = Some(self.usage);
        vec![self.flush()]
    }

    /// Serializes the envelope, and empties it of its choices.
    fn flush(&mut self) -> Result<Event, ApiError> {
        let json =
            serde_json::to_string(&self.envelope).map_err(|error| Error::Internal(error.to_string()))?;
        self.envelope.choices.clear();
        Ok(Event::Json(json))
    }
}
