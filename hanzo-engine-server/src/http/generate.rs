//! `/v1/chat/completions` and `/v1/completions`, and the sending of any route's reply, whole or as server-sent events.

use std::convert::Infallible;

use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use hanzo_engine::openai::{ApiError, ChatRequest, Event, Reply, TextRequest};
use hanzo_engine::{Error, Usage};
use tokio::time::timeout;

use super::body::Body;
use super::models::GenerationModel;
use super::{AppState, HttpError, State};

/// The data of the last event of a chat's or a completion's stream.
const DONE: &str = "[DONE]";

pub(super) async fn chat(
    app: State,
    Body(mut request, memory): Body<ChatRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = app.generation_model(request.model())?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slots = app.admission.admit_sequences(request.answers()?)?;
    let reply = app.with_host_options(request).send(&model, &name).await?;
    // The prompt has been tokenized, and the body dropped.
    drop(memory);
    respond(app, name, reply, slots, Some(DONE)).await
}

pub(super) async fn completions(
    app: State,
    Body(mut request, memory): Body<TextRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = app.generation_model(request.model())?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slots = app.admission.admit_sequences(request.answers()?)?;
    let reply = request.send(&model, &name).await?;
    drop(memory);
    respond(app, name, reply, slots, Some(DONE)).await
}

/// Sends `reply` as one JSON body, or as server-sent events that end with the data `last_data`.
///
/// `permits`, such as slots in the queue, are held until the response has been sent or dropped.
pub(super) async fn respond(
    app: State,
    model_name: String,
    reply: Reply,
    permits: impl Send + 'static,
    last_data: Option<&'static str>,
) -> Result<Response, HttpError> {
    let mut reader = ReplyReader { app, model_name, reply, _permits: permits };
    if !reader.reply.is_streamed() {
        let document = reader.next_document().await;
        let document = document.ok_or_else(|| Error::Internal("there was no response".into()))??;
        return Ok(([(header::CONTENT_TYPE, "application/json")], document.json).into_response());
    }
    let events =
        stream::unfold(reader, |mut reader| async move { Some((reader.next_event().await?, reader)) });
    let last_event = last_data.map(|data| sse::Event::default().data(data));
    let events = events.chain(stream::iter(last_event)).map(Ok::<_, Infallible>);
    // Proxies such as nginx would otherwise hold the chunks back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events)).into_response())
}

/// Reads a reply for the client, and records its usage on the way.
struct ReplyReader<Permits> {
    app: State,
    model_name: String,
    reply: Reply,
    _permits: Permits,
}

/// A whole response, or one chunk of it.
struct Document {
    /// The name of its server-sent event, in the APIs that name them.
    event_name: Option<String>,
    json: String,
}

impl<Permits> ReplyReader<Permits> {
    async fn next_document(&mut self) -> Option<Result<Document, ApiError>> {
        loop {
            match self.reply.next().await? {
                Ok(Event::Json(json)) => return Some(Ok(Document { event_name: None, json })),
                Ok(Event::Named { name, json, .. }) => {
                    return Some(Ok(Document { event_name: Some(name), json }));
                }
                Ok(Event::Finished(usage)) => self.app.record_usage(&self.model_name, &usage),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }

    /// The next server-sent event. A long silence is broken by the API's heartbeat, or else by a comment.
    async fn next_event(&mut self) -> Option<sse::Event> {
        let event = sse::Event::default();
        let document = loop {
            match timeout(self.app.config.keep_alive, self.next_document()).await {
                Ok(document) => break document?,
                Err(_) if self.reply.request_heartbeat() => {}
                Err(_) => return Some(event.comment("")),
            }
        };
        Some(match document {
            Ok(Document { event_name: Some(name), json }) => event.event(name).data(json),
            Ok(Document { event_name: None, json }) => event.data(json),
            Err(error) => event.data(serde_json::json!(error).to_string()),
        })
    }
}

impl AppState {
    /// Gives a chat the server's rules for media, and the tools that the server runs.
    pub(super) fn with_host_options(&self, request: ChatRequest) -> ChatRequest {
        request.with_media_access(self.config.media.clone()).with_toolbox(self.config.toolbox.clone())
    }

    /// Adds a finished request to the metrics and the log.
    pub(super) fn record_usage(&self, model: &str, usage: &Usage) {
        self.metrics.record(usage);
        let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = usage;
        let time = usage.time_to_first_token + usage.decode_time;
        tracing::info!(
            "{model}: {prompt_tokens} prompt tokens ({cached_tokens} cached) and {completion_tokens} generated in {time:.1?}"
        );
    }
}
