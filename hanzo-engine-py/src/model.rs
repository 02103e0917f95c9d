//! A loaded model. Requests and responses are OpenAI's JSON.

use std::future::ready;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use hanzo_engine::openai::{ApiError, ChatRequest, Event, Reply, TextRequest, parse};
use pyo3::prelude::*;

use crate::errors::{contain, from_request};
use crate::owned::Owned;
use crate::task::Task;

#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Model(Owned<hanzo_engine::Model>);

impl Model {
    pub fn new(model: hanzo_engine::Model) -> Self {
        Self(Owned::new(model))
    }

    /// Works without the GIL, and without keeping other threads from the model.
    fn with<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(hanzo_engine::Model) -> Result<R, ApiError> + Send,
    ) -> PyResult<R> {
        py.detach(|| {
            let model = self.0.with(|model| Ok(model.clone()))?;
            contain(|| work(model).map_err(from_request))
        })
    }
}

/// Its first item is empty, and says that the request was accepted.
fn task_of(sending: impl Future<Output = Result<Reply, ApiError>> + Send + 'static) -> Task {
    let documents = |reply: Reply| {
        let json = reply
            .try_filter_map(|event| ready(Ok(if let Event::Json(json) = event { Some(json) } else { None })));
        stream::iter([Ok(String::new())]).chain(json)
    };
    Task::new(sending.map_ok(documents).try_flatten_stream().map_err(from_request))
}

#[pymethods]
impl Model {
    fn chat(&self, py: Python, name: String, request: &str) -> PyResult<Task> {
        self.with(py, |model| {
            let request: ChatRequest = parse(request.as_bytes())?;
            Ok(task_of(async move { request.send(&model, &name).await }))
        })
    }

    fn complete(&self, py: Python, name: String, request: &str) -> PyResult<Task> {
        self.with(py, |model| {
            let request: TextRequest = parse(request.as_bytes())?;
            Ok(task_of(async move { request.send(&model, &name).await }))
        })
    }

    fn apply_template(&self, py: Python, request: &str) -> PyResult<String> {
        self.with(py, |model| {
            Ok(model.apply_chat_template(parse::<ChatRequest>(request.as_bytes())?.to_chat()?)?)
        })
    }

    fn tokenize(&self, py: Python, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        self.with(py, |model| Ok(model.tokenize(text, add_special_tokens)?))
    }

    fn detokenize(&self, py: Python, tokens: Vec<u32>, skip_special_tokens: bool) -> PyResult<String> {
        self.with(py, |model| Ok(model.detokenize(&tokens, skip_special_tokens)?))
    }

    fn context_length(&self, py: Python) -> PyResult<usize> {
        self.with(py, |model| Ok(model.context_length()))
    }

    fn stats(&self, py: Python) -> PyResult<String> {
        self.with(py, |model| Ok(serde_json::json!(model.stats()).to_string()))
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}
