//! `/v1/images/generations`, and the files that its URLs name.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Bytes;
use axum::extract::{MatchedPath, Path};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hanzo_engine::ModelKind;
use hanzo_engine::openai::ImagesRequest;

use super::body::Body;
use super::generate::respond;
use super::{HttpError, State};

const KEPT_BYTES: usize = 128 << 20;
const KEPT_IMAGES: usize = 4096;

/// The latest images, oldest first.
#[derive(Default)]
pub(super) struct ImageStore(Mutex<VecDeque<(String, Bytes)>>);

impl ImageStore {
    fn add(&self, name: String, png: Vec<u8>) {
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.push_back((name, png.into()));
        while images.len() > KEPT_IMAGES
            || images.iter().map(|(_, png)| png.len()).sum::<usize>() > KEPT_BYTES
        {
            images.pop_front();
        }
    }

    fn get(&self, name: &str) -> Option<Bytes> {
        let images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.iter().find(|(own, _)| own == name).map(|(_, png)| png.clone())
    }
}

pub(super) async fn generate(
    app: State,
    route: MatchedPath,
    headers: HeaderMap,
    Body(request, share): Body<ImagesRequest>,
) -> Result<Response, HttpError> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Diffusion)?;
    let (place, keeper) = (app.admission.admit_job(share)?, Arc::clone(&app));
    let folder = format!("{}{}files", origin(&headers), route.as_str().trim_end_matches("generations"));
    let request = request.with_publisher(move |name, png| {
        let url = format!("{folder}/{name}");
        keeper.gallery.add(name, png);
        url
    });
    respond(app, name, request.send(&model)?, place, None).await
}

pub(super) async fn file(app: State, Path(name): Path<String>) -> Result<Response, HttpError> {
    let gone = || {
        HttpError::new(StatusCode::NOT_FOUND, "there is no such image; a restart and newer images drop them")
    };
    Ok(([(header::CONTENT_TYPE, "image/png")], app.gallery.get(&name).ok_or_else(gone)?).into_response())
}

/// The server as this client reached it.
fn origin(headers: &HeaderMap) -> String {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let scheme = if text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    text("host").map(|host| format!("{scheme}://{host}")).unwrap_or_default()
}
