//! OpenAI's two generation routes, and what their responses share.

mod chat;
mod chat_response;
mod completions;
mod fields;
mod legacy_logprobs;
mod messages;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
pub(super) use chat::{ChatRequest, chat};
pub(super) use chat_response::{ChatChunk, ChatResponse};
pub(super) use completions::{TextRequest, TextResponse, completions};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;

use super::{ApiError, App};

/// A response or a chunk.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{Choice}Envelope")]
pub(super) struct Envelope<Choice> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
struct Usage {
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

/// One request from when it is admitted until its response has been sent.
struct Exchange {
    app: Arc<App>,
    id: String,
    created: u64,
    model: String,
    usage: Usage,
    _place: OwnedSemaphorePermit,
}

impl Exchange {
    fn admit(app: &Arc<App>, prefix: &str, model: String, answers: usize) -> Result<Self, ApiError> {
        Ok(Self {
            _place: app.admission.admit_answers(answers)?,
            app: Arc::clone(app),
            id: format!("{prefix}-{:016x}", RandomState::new().hash_one(0)),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
            model,
            usage: Usage::default(),
        })
    }

    fn count(&mut self, usage: &hanzo_engine::Usage) {
        self.app.metrics.record(usage);
        self.usage.prompt_tokens += usage.prompt_tokens;
        self.usage.completion_tokens += usage.completion_tokens;
        self.usage.total_tokens += usage.total_tokens;
        self.usage.prompt_tokens_details.cached_tokens += usage.cached_tokens;
        let (prompt, cached, generated) = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
        let time = usage.time_to_first_token + usage.decode_time;
        tracing::info!(
            "{}: {prompt} prompt tokens ({cached} cached) and {generated} generated in {time:.1?}",
            self.model
        );
    }

    fn envelope<Choice>(
        &self,
        object: &'static str,
        choices: Vec<Choice>,
        with_usage: bool,
    ) -> Envelope<Choice> {
        let (id, model) = (self.id.clone(), self.model.clone());
        Envelope {
            id,
            object,
            created: self.created,
            model,
            choices,
            usage: with_usage.then_some(self.usage),
        }
    }

    /// Sends a chunk for each choice, then perhaps the usage, then `[DONE]`. An error ends the stream.
    fn stream<Choice: Serialize + Send + 'static>(
        self,
        object: &'static str,
        usage_chunk: bool,
        items: impl Stream<Item = Result<Item<Choice>, ApiError>> + Send + Unpin + 'static,
    ) -> Response {
        fn event(data: impl Serialize) -> Event {
            Event::default().json_data(data).expect("responses have only string keys")
        }
        let keep_alive = KeepAlive::new().interval(self.app.options.keep_alive);
        let batches = stream::unfold(Some((self, items)), move |state| async move {
            let (mut exchange, mut items) = state?;
            let mut events = Vec::new();
            match items.next().await {
                Some(Ok(Item { choices, usage })) => {
                    usage.inspect(|usage| exchange.count(usage));
                    events.extend(
                        choices
                            .into_iter()
                            .map(|choice| event(exchange.envelope(object, vec![choice], false))),
                    );
                    return Some((events, Some((exchange, items))));
                }
                Some(Err(error)) => events.push(event(error)),
                None => events.extend(
                    usage_chunk.then(|| event(exchange.envelope::<Choice>(object, Vec::new(), true))),
                ),
            }
            events.push(Event::default().data("[DONE]"));
            Some((events, None))
        });
        let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
        // Proxies such as nginx would otherwise hold the chunks back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response()
    }
}

/// What one item of the library's stream comes to.
struct Item<Choice> {
    choices: Vec<Choice>,
    usage: Option<hanzo_engine::Usage>,
}

fn unexpected(item: hanzo_engine::Response) -> hanzo_engine::Error {
    item.text()
        .err()
        .unwrap_or_else(|| hanzo_engine::Error::Internal("a stream gave the wrong kind of chunk".into()))
}
