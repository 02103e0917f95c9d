//! `/v1/chat/completions` and `/v1/completions`.

use std::convert::Infallible;
use std::future::ready;

use axum::http::header;
use axum::response::sse::{self, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::{StreamExt, stream};
use hanzo_engine::Error;
use hanzo_engine::openai::{ChatRequest, Event, Reply, TextRequest};
use tokio::sync::OwnedSemaphorePermit;

use super::body::Body;
use super::{Refusal, State};

pub(super) async fn chat(app: State, Body(request, share): Body<ChatRequest>) -> Result<Response, Refusal> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(request.answers()?)?;
    let reply = request.with_image_access(app.options.images.clone()).send(&model, &name).await?;
    drop(share);
    respond(app, name, reply, place).await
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
    respond(app, name, reply, place).await
}

/// `place` in the queue is kept until the response has been sent or dropped.
async fn respond(
    app: State,
    model: String,
    reply: Reply,
    place: OwnedSemaphorePermit,
) -> Result<Response, Refusal> {
    let (streamed, keep_alive) = (reply.is_streamed(), KeepAlive::new().interval(app.options.keep_alive));
    let mut documents = reply.filter_map(move |event| {
        let _kept = &place;
        if let Ok(Event::Finished(usage)) = &event {
            app.metrics.record(usage);
            let (prompt, cached, generated) =
                (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
            let time = usage.time_to_first_token + usage.decode_time;
            tracing::info!(
                "{model}: {prompt} prompt tokens ({cached} cached) and {generated} generated in {time:.1?}"
            );
        }
        ready(event.map(|event| if let Event::Json(json) = event { Some(json) } else { None }).transpose())
    });
    if !streamed {
        let json =
            documents.next().await.ok_or_else(|| Error::Internal("there was no response".into()))??;
        return Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response());
    }
    let lines = documents.map(|json| json.unwrap_or_else(|error| serde_json::json!(error).to_string()));
    let events = lines
        .chain(stream::iter(["[DONE]".into()]))
        .map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)));
    // Proxies such as nginx would otherwise hold the chunks back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response())
}
