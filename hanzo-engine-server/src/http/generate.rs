//! `/v1/chat/completions` and `/v1/completions`, and the sending of any reply.

use std::convert::Infallible;

use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use futures_util::{StreamExt, stream};
use hanzo_engine::openai::{ApiError, ChatRequest, Event, Reply, TextRequest};
use hanzo_engine::{Error, Usage};
use tokio::time::timeout;

use super::body::Body;
use super::{AppState, HttpError, State};

const DONE: &str = "[DONE]";

pub(super) async fn chat(app: State, Body(request, share): Body<ChatRequest>) -> Result<Response, HttpError> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(request.answers()?)?;
    let request =
        request.with_media_access(app.options.media.clone()).with_toolbox(app.options.toolbox.clone());
    let reply = request.send(&model, &name).await?;
    drop(share);
    respond(app, name, reply, place, Some(DONE)).await
}

pub(super) async fn completions(
    app: State,
    Body(request, share): Body<TextRequest>,
) -> Result<Response, HttpError> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(request.answers()?)?;
    let reply = request.send(&model, &name).await?;
    drop(share);
    respond(app, name, reply, place, Some(DONE)).await
}

/// `permits`, such as a place in the queue, are kept until the response has been sent or dropped. A stream ends with
/// the data `last`.
pub(super) async fn respond(
    app: State,
    model: String,
    reply: Reply,
    permits: impl Send + 'static,
    last: Option<&'static str>,
) -> Result<Response, HttpError> {
    let mut sending = Sending { app, model, reply, _permits: permits };
    if !sending.reply.is_streamed() {
        let (_, json) =
            sending.next().await.ok_or_else(|| Error::Internal("there was no response".into()))??;
        return Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response());
    }
    let events =
        stream::unfold(sending, |mut sending| async move { Some((sending.next_event().await?, sending)) })
            .chain(stream::iter(last.map(|data| sse::Event::default().data(data))))
            .map(Ok::<_, Infallible>);
    // Proxies such as nginx would otherwise hold the chunks back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events)).into_response())
}

/// A reply on its way to the client.
struct Sending<Permits> {
    app: State,
    model: String,
    reply: Reply,
    _permits: Permits,
}

impl<Permits> Sending<Permits> {
    /// The next JSON document, with the name of its event if it has one.
    async fn next(&mut self) -> Option<Result<(Option<String>, String), ApiError>> {
        loop {
            match self.reply.next().await? {
                Ok(Event::Json(json)) => return Some(Ok((None, json))),
                Ok(Event::Named { name, json, .. }) => return Some(Ok((Some(name), json))),
                Ok(Event::Finished(usage)) => self.app.record(&self.model, &usage),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }

    /// The next server-sent event. A long silence is broken by the API's heartbeat, or else by a comment.
    async fn next_event(&mut self) -> Option<sse::Event> {
        let event = sse::Event::default();
        let document = loop {
            match timeout(self.app.options.keep_alive, self.next()).await {
                Ok(document) => break document?,
                Err(_) if self.reply.request_heartbeat() => {}
                Err(_) => return Some(event.comment("")),
            }
        };
        Some(match document {
            Ok((Some(name), json)) => event.event(name).data(json),
            Ok((None, json)) => event.data(json),
            Err(error) => event.data(serde_json::json!(error).to_string()),
        })
    }
}

impl AppState {
    pub(super) fn record(&self, model: &str, usage: &Usage) {
        self.metrics.record(usage);
        let (prompt, cached, generated) = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
        let time = usage.time_to_first_token + usage.decode_time;
        tracing::info!(
            "{model}: {prompt} prompt tokens ({cached} cached) and {generated} generated in {time:.1?}"
        );
    }
}
