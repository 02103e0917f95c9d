//! The routes for chats, labels, completions and infill, and the sending of any route's reply, whole or as server-sent events.

use std::convert::Infallible;

use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use hanzo_engine::Error;
use hanzo_engine::llama_cpp::InfillRequest;
use hanzo_engine::openai::{ApiError, ChatRequest, Event, LabelsRequest, Reply, TextRequest};
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::body::Body;
use super::request_log::RequestLog;
use super::resolve::{GenerationModel, Models};
use super::{AppState, HttpError, State};

/// The data of the last event of a chat's or a completion's stream.
const DONE: &str = "[DONE]";

pub(super) async fn chat(
    app: State,
    models: Models,
    Body(mut request, memory): Body<ChatRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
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
    models: Models,
    Body(mut request, memory): Body<TextRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slots = app.admission.admit_sequences(request.answers()?)?;
    let reply = request.send(&model, &name).await?;
    drop(memory);
    respond(app, name, reply, slots, Some(DONE)).await
}

pub(super) async fn labels(
    app: State,
    models: Models,
    Body(fields, _memory): Body<Map<String, Value>>,
) -> Result<Response, HttpError> {
    let mut request = LabelsRequest::from_fields(fields)?.with_media_access(app.config.media.clone());
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slots = app.admission.admit_sequences(request.answers());
    let slots = slots.map_err(|HttpError(error)| error.renaming("n", "labels"))?;
    let reply = request.send(&model, &name).await?;
    respond(app, name, reply, slots, None).await
}

pub(super) async fn infill(
    app: State,
    models: Models,
    Body(mut request, memory): Body<InfillRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slot = app.admission.admit_sequences(1)?;
    let reply = request.send(&model, &name).await?;
    drop(memory);
    respond(app, name, reply, slot, None).await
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
    let reader = ReplyReader::new(app, model_name, reply, permits);
    if !reader.is_streamed() {
        return reader.into_whole().await;
    }
    let events =
        stream::unfold(reader, |mut reader| async move { Some((reader.next_event().await?, reader)) });
    let last_event = last_data.map(|data| sse::Event::default().data(data));
    let events = events.chain(stream::iter(last_event)).map(Ok::<_, Infallible>);
    // Proxies such as nginx would otherwise hold the chunks back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events)).into_response())
}

/// Reads a reply for the client, and records its usage on the way.
pub(super) struct ReplyReader<Permits> {
    app: State,
    /// `None` once the reply has ended.
    log: Option<RequestLog>,
    reply: Reply,
    _permits: Permits,
}

/// A whole response, or one chunk of it.
pub(super) struct Document {
    /// The name of its server-sent event, in the APIs that name them.
    event_name: Option<String>,
    pub json: String,
}

impl<Permits> ReplyReader<Permits> {
    pub fn new(app: State, model_name: String, reply: Reply, permits: Permits) -> Self {
        Self { app, log: Some(RequestLog::start(model_name)), reply, _permits: permits }
    }

    pub fn is_streamed(&self) -> bool {
        self.reply.is_streamed()
    }

    /// The response for a reply that is not streamed.
    pub async fn into_whole(mut self) -> Result<Response, HttpError> {
        let document = self.next_document().await;
        let document = document.ok_or_else(|| Error::Internal("there was no response".into()))??;
        self.log_end();
        Ok(([(header::CONTENT_TYPE, "application/json")], document.json).into_response())
    }

    pub async fn next_document(&mut self) -> Option<Result<Document, ApiError>> {
        while let Some(event) = self.reply.next().await {
            match event {
                Ok(Event::Json(json)) => return Some(Ok(Document { event_name: None, json })),
                Ok(Event::Named { name, json, .. }) => {
                    return Some(Ok(Document { event_name: Some(name), json }));
                }
                Ok(Event::Finished(usage)) => {
                    self.app.metrics.record(&usage);
                    if let Some(log) = &mut self.log {
                        log.generated(&usage);
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    self.log = None;
                    return Some(Err(error));
                }
            }
        }
        self.log_end();
        None
    }

    /// Logs a reply that had no tokens to count, as one of images has not.
    fn log_end(&mut self) {
        if let Some(log) = self.log.take() {
            log.done("ended");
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
}
