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
use super::resolve::{Models, NamedModel};
use super::{HttpError, State};

const MAX_STORED_BYTES: usize = 128 << 20;
const MAX_STORED_IMAGES: usize = 4096;

/// The latest generated images, in memory, for their URLs to serve. The oldest is at the front, and is evicted first.
#[derive(Default)]
pub(super) struct ImageStore(Mutex<VecDeque<StoredImage>>);

struct StoredImage {
    name: String,
    png: Bytes,
}

impl ImageStore {
    fn insert(&self, name: String, png: Vec<u8>) {
        let mut images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.push_back(StoredImage { name, png: png.into() });
        let mut bytes: usize = images.iter().map(|image| image.png.len()).sum();
        while images.len() > MAX_STORED_IMAGES || bytes > MAX_STORED_BYTES {
            let Some(evicted) = images.pop_front() else { break };
            bytes -= evicted.png.len();
        }
    }

    fn get(&self, name: &str) -> Option<Bytes> {
        let images = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        images.iter().find(|image| image.name == name).map(|image| image.png.clone())
    }
}

pub(super) async fn generate(
    app: State,
    models: Models,
    route: MatchedPath,
    headers: HeaderMap,
    Body(request, memory): Body<ImagesRequest>,
) -> Result<Response, HttpError> {
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Diffusion).await?;
    let slot = app.admission.admit_job(memory)?;
    let state = Arc::clone(&app);
    // The URL follows the matched route, so that it is right when the router is nested.
    let folder = format!("{}{}files", origin(&headers), route.as_str().trim_end_matches("generations"));
    let request = request.with_publisher(move |name, png| {
        let url = format!("{folder}/{name}");
        state.images.insert(name, png);
        url
    });
    respond(app, name, request.send(&model)?, slot, None).await
}

pub(super) async fn file(app: State, Path(name): Path<String>) -> Result<Response, HttpError> {
    let Some(png) = app.images.get(&name) else {
        let message = "there is no such image; a restart and newer images drop them";
        return Err(HttpError::new(StatusCode::NOT_FOUND, message));
    };
    Ok(([(header::CONTENT_TYPE, "image/png")], png).into_response())
}

/// The scheme and host by which this client reached the server.
fn origin(headers: &HeaderMap) -> String {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let scheme = if text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    text("host").map(|host| format!("{scheme}://{host}")).unwrap_or_default()
}
