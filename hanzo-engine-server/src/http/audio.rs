//! `/v1/audio/transcriptions`, `/v1/audio/translations` and `/v1/audio/speech`.

use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{AudioSpeechRequest, AudioTranscriptionRequest, Document, parse};

use super::body::{Body, receive};
use super::{AppState, HttpError, State};

const MAX_PARTS: usize = 64;

pub(super) async fn transcribe(app: State, request: Request) -> Result<Response, HttpError> {
    write_down(&app, request, false).await
}

pub(super) async fn translate(app: State, request: Request) -> Result<Response, HttpError> {
    write_down(&app, request, true).await
}

pub(super) async fn speak(
    app: State,
    Body(request, share): Body<AudioSpeechRequest>,
) -> Result<Response, HttpError> {
    let (_, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Speech)?;
    let _place = app.admission.admit_job(share)?;
    Ok(respond(request.send(&model).await?))
}

async fn write_down(app: &AppState, request: Request, translates: bool) -> Result<Response, HttpError> {
    let is_form = |kind: &&HeaderValue| kind.as_bytes().to_ascii_lowercase().starts_with(b"multipart/");
    let form_type = request.headers().get(header::CONTENT_TYPE).filter(is_form).cloned();
    let (bytes, share) = receive(request, app).await?;
    let request = match form_type {
        Some(form_type) => AudioTranscriptionRequest::from_form(parts_of(form_type, bytes).await?)?,
        None => hanzo_engine::preprocess(move || parse(&bytes)).await??,
    };
    let (_, model) = app.suited_model(request.model(), ModelKind::transcribes)?;
    let _place = app.admission.admit_job(share)?;
    let request = request.with_media_access(app.options.media.clone()).with_translation(translates);
    Ok(respond(request.send(&model).await?))
}

async fn parts_of(form_type: HeaderValue, bytes: Vec<u8>) -> Result<Vec<(String, Vec<u8>)>, HttpError> {
    let bad = |reason: String| {
        HttpError::new(StatusCode::BAD_REQUEST, format!("the form cannot be read: {reason:.300}"))
    };
    let mut request = Request::new(bytes.into());
    request.headers_mut().insert(header::CONTENT_TYPE, form_type);
    // It has met the server's own limit.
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

fn respond(document: Document) -> Response {
    ([(header::CONTENT_TYPE, document.content_type)], document.bytes).into_response()
}
