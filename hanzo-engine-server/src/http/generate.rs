//! `/v1/chat/completions` and `/v1/completions`, and the sending of any reply.

use std::convert::Infallible;
use std::future::ready;

use axum::http::header;
use axum::response::sse::{self, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{StreamExt, stream};
use hanzo_engine::openai::{ChatRequest, Event, Reply, TextRequest};
use hanzo_engine::{Error, Usage};
use tokio::sync::OwnedSemaphorePermit;

use super::body::Body;
use super::{App, Refusal, State};

const DONE: &str = "[DONE]";

pub(super) async fn chat(app: State, Body(request, share): Body<ChatRequest>) -> Result<Response, Refusal> {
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
) -> Result<Response, Refusal> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(request.answers()?)?;
    let reply = request.send(&model, &name).await?;
    drop(share);
    respond(app, name, reply, place, Some(DONE)).await
}

/// `place` in the queue is kept until the response has been sent or dropped. A stream ends with the data `last`.
pub(super) async fn respond(
    app: State,
    model: String,
    reply: Reply,
    place: OwnedSemaphorePermit,
    last: Option<&'static str>,
) -> Result<Response, Refusal> {
    let (streamed, keep_alive) = (reply.is_streamed(), KeepAlive::new().interval(app.options.keep_alive));
    let mut documents = reply.filter_map(move |event| {
        let _kept = &place;
        if let Ok(Event::Finished(usage)) = &event {
            app.record(&model, usage);
        }
        ready(match event {
            Ok(Event::Json(json)) => Some(Ok((sse::Event::default(), json))),
            Ok(Event::Named { name, json, .. }) => Some(Ok((sse::Event::default().event(name), json))),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        })
    });
    if !streamed {
        let (_, json) =
            documents.next().await.ok_or_else(|| Error::Internal("there was no response".into()))??;
        return Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response());
    }
    let events = documents
        .map(|document| {
            document.unwrap_or_else(|error| (sse::Event::default(), serde_json::json!(error).to_string()))
        })
        .chain(stream::iter(last.map(|data| (sse::Event::default(), data.into()))))
        .map(|(event, data)| Ok::<_, Infallible>(event.data(data)));
    // Proxies such as nginx would otherwise hold the chunks back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response())
}

impl App {
    pub(super) fn record(&self, model: &str, usage: &Usage) {
        self.metrics.record(usage);
        let (prompt, cached, generated) = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
        let time = usage.time_to_first_token + usage.decode_time;
        tracing::info!(
            "{model}: {prompt} prompt tokens ({cached} cached) and {generated} generated in {time:.1?}"
        );
    }
}
