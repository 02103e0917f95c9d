//! Loading a model.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::stream;
use hanzo_engine::config::{LoadSettings, Spelling};
use hanzo_engine::{ModelBuilder, ModelKind};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::errors::{ClosedError, InvalidRequestError, from_loading};
use crate::model::Model;
use crate::task::Task;

/// What the loading thread has to report.
#[derive(Default)]
struct Outcome {
    download: Option<(String, u64, u64)>,
    model: Option<hanzo_engine::Model>,
}

#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Load {
    /// Gives one empty item when the model is ready, or has been downloaded.
    #[pyo3(get)]
    task: Py<Task>,
    outcome: Arc<Mutex<Outcome>>,
}

#[pymethods]
impl Load {
    #[new]
    fn new(py: Python, source: &str, only_download: bool) -> PyResult<Self> {
        crate::logs::start_collecting();
        let outcome = Arc::<Mutex<Outcome>>::default();
        let (for_progress, for_model) = (Arc::clone(&outcome), Arc::clone(&outcome));
        let builder = builder(source)?.with_download_progress(move |file, done, size| {
            for_progress.lock().unwrap_or_else(PoisonError::into_inner).download =
                Some((file.into(), done, size));
        });
        let task = Task::new(stream::once(async move {
            if only_download {
                return builder.download().await.map(|_| String::new()).map_err(from_loading);
            }
            let model = builder.build().await.map_err(from_loading)?;
            for_model.lock().unwrap_or_else(PoisonError::into_inner).model = Some(model);
            Ok(String::new())
        }));
        Ok(Self { task: Py::new(py, task)?, outcome })
    }

    /// The latest file, its bytes so far, and its size.
    fn download(&self) -> Option<(String, u64, u64)> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner).download.clone()
    }

    fn take_model(&self) -> PyResult<Model> {
        let model = self.outcome.lock().unwrap_or_else(PoisonError::into_inner).model.take();
        model.map(Model::new).ok_or_else(|| ClosedError::new_err("the model did not load"))
    }
}

/// Gives one empty item when the file is written.
#[pyfunction]
pub(crate) fn quantize(source: &str, output: PathBuf) -> PyResult<Task> {
    crate::logs::start_collecting();
    let writing = builder(source)?.quantize(output);
    Ok(Task::new(stream::once(async { writing.await.map(|()| String::new()).map_err(from_loading) })))
}

/// Gives one item: the TOML.
#[pyfunction]
pub(crate) fn propose_topology(source: &str, max_bytes: u64) -> PyResult<Task> {
    let proposing = builder(source)?.propose_topology(max_bytes);
    Ok(Task::new(stream::once(async { proposing.await.map_err(from_loading) })))
}

/// The JSON in which Python describes a model to load.
#[derive(Deserialize)]
struct Source {
    model_id: String,
    /// The name of a class in `Which`.
    which: Option<String>,
    /// Values by Python's keywords for the load options.
    options: Map<String, Value>,
}

fn builder(source: &str) -> PyResult<ModelBuilder> {
    let Source { model_id, which, options } = serde_json::from_str(source).map_err(|error| {
        InvalidRequestError::new_err((format!("invalid `model_id` or option: {error}"), "model_id"))
    })?;
    let builder = ModelBuilder::new(model_id);
    let builder = match which.as_deref() {
        Some("Plain") => builder.expecting(ModelKind::Text),
        Some("VisionPlain") => builder.expecting(ModelKind::Vision),
        Some("Embedding") => builder.expecting(ModelKind::Embedding),
        Some("Speech") => builder.expecting(ModelKind::Speech),
        Some("DiffusionPlain") => builder.expecting(ModelKind::Diffusion),
        _ => builder,
    };
    let mut settings = LoadSettings::new(Spelling::Python);
    for (keyword, value) in options {
        let Some(option) = Spelling::Python.find(&keyword) else {
            return Err(InvalidRequestError::new_err((format!("there is no option `{keyword}`"), keyword)));
        };
        settings.set(option.name, value);
    }
    settings.apply(builder).map_err(from_loading)
}
