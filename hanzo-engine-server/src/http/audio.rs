//! `/v1/audio/transcriptions`, `/v1/audio/translations` and `/v1/audio/speech`.

use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{AudioSpeechRequest, AudioTranscriptionRequest, Document, parse};

use super::body::{Body, receive};
use super::request_log::RequestLog;
use super::resolve::{Models, NamedModel};
use super::{AppState, HttpError, State};

const MAX_PARTS: usize = 64;

pub(super) async fn transcribe(app: State, models: Models, request: Request) -> Result<Response, HttpError> {
    recognize(&app, &models, request, false).await
}

pub(super) async fn translate(app: State, models: Models, request: Request) -> Result<Response, HttpError> {
    recognize(&app, &models, request, true).await
}

pub(super) async fn speak(
    app: State,
    models: Models,
    Body(request, memory): Body<AudioSpeechRequest>,
) -> Result<Response, HttpError> {
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Speech).await?;
    let _slot = app.admission.admit_job(memory)?;
    let log = RequestLog::start(name);
    let speech = request.send(&model).await?;
    log.done("spoke");
    Ok(document_response(speech))
}

/// Transcribes or translates a recording. The body is a multipart form, as in OpenAI's API, or JSON.
async fn recognize(
    app: &AppState,
    models: &Models,
    request: Request,
    translate: bool,
) -> Result<Response, HttpError> {
    let is_form = |kind: &&HeaderValue| kind.as_bytes().to_ascii_lowercase().starts_with(b"multipart/");
    let content_type = request.headers().get(header::CONTENT_TYPE).filter(is_form).cloned();
    let (bytes, memory) = receive(request, app).await?;
    let request = match content_type {
        Some(content_type) => AudioTranscriptionRequest::from_form(read_form(content_type, bytes).await?)?,
        None => hanzo_engine::preprocess(move || parse(&bytes)).await??,
    };
    let NamedModel { name, model } = models.of_kind(request.model(), ModelKind::transcribes).await?;
    let _slot = app.admission.admit_job(memory)?;
    let request = request.with_media_access(app.config.media.clone()).with_translation(translate);
    let log = RequestLog::start(name);
    let transcript = request.send(&model).await?;
    log.done("transcribed");
    Ok(document_response(transcript))
}

/// The name and the contents of each part of a multipart form.
async fn read_form(content_type: HeaderValue, bytes: Vec<u8>) -> Result<Vec<(String, Vec<u8>)>, HttpError> {
    let bad = |reason: String| {
        HttpError::new(StatusCode::BAD_REQUEST, format!("the form cannot be read: {reason:.300}"))
    };
    let mut request = Request::new(bytes.into());
    request.headers_mut().insert(header::CONTENT_TYPE, content_type);
    // The body is already within the server's own limit.
    DefaultBodyLimit::disable().apply(&mut request);
    let mut form = Multipart::from_request(request, &()).await.map_err(|error| bad(error.body_text()))?;
    let mut parts = Vec::new();
    while let Some(part) = form.next_field().await.map_err(|error| bad(error.body_text()))? {
        if parts.len() == MAX_PARTS {
            return Err(bad(format!("it has more than {MAX_PARTS} parts")));
        }
        let name = part.name().unwrap_or_default().into();
        parts.push((name, part.bytes().await.map_err(|error| bad(error.body_text()))?.into()));
    }
    Ok(parts)
}

fn document_response(document: Document) -> Response {
    ([(header::CONTENT_TYPE, document.content_type)], document.bytes).into_response()
}
