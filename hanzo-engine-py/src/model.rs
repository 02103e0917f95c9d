//! A loaded model. Requests and responses are OpenAI's JSON.

use std::future::ready;
use std::path::PathBuf;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use hanzo_engine::openai::{
    ApiError, ChatRequest, ClassifyRequest, EmbeddingsRequest, Event, MediaAccess, Reply, RerankRequest,
    TextRequest, parse,
};
use hanzo_engine::{GateExamples, PerplexityRequest};
use pyo3::prelude::*;

use crate::errors::{contain, from_loading, from_request};
use crate::jobs;
use crate::owned::ProcessLocal;
use crate::task::Task;
use crate::toolbox::Toolbox;

#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Model(ProcessLocal<hanzo_engine::Model>);

impl Model {
    pub fn new(model: hanzo_engine::Model) -> Self {
        Self(ProcessLocal::new(model))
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

/// The same items, for a response that never streams.
fn task_of_one(
    sending: impl Future<Output = Result<impl serde::Serialize, ApiError>> + Send + 'static,
) -> Task {
    let document = sending.map_ok(|response| serde_json::json!(response).to_string()).map_err(from_request);
    Task::new(stream::iter([Ok(String::new())]).chain(stream::once(document)))
}

/// Its one item is JSON.
fn task_of_call(
    call: impl Future<Output = hanzo_engine::Result<impl serde::Serialize>> + Send + 'static,
) -> Task {
    Task::new(stream::once(call.map_ok(|result| serde_json::json!(result).to_string()).map_err(from_loading)))
}

#[derive(FromPyObject)]
enum Examples {
    File(PathBuf),
    Pairs(Vec<(String, String)>),
}

/// The program is its own client, so it may name any file or address.
fn chat_of(request: &str, toolbox: Option<&Toolbox>) -> Result<ChatRequest, ApiError> {
    Ok(parse::<ChatRequest>(request.as_bytes())?
        .with_media_access(MediaAccess::unrestricted())
        .with_toolbox(Toolbox::take(toolbox)))
}

#[pymethods]
impl Model {
    fn start(
        &self,
        py: Python,
        route: &str,
        name: String,
        request: &str,
        toolbox: Option<&Toolbox>,
    ) -> PyResult<Task> {
        self.with(py, |model| {
            let body = request.as_bytes();
            Ok(match route {
                "chat" => {
                    let request = chat_of(request, toolbox)?;
                    task_of(async move { request.send(&model, &name).await })
                }
                "complete" => {
                    let request: TextRequest = parse(body)?;
                    task_of(async move { request.send(&model, &name).await })
                }
                "embed" => {
                    let request: EmbeddingsRequest = parse(body)?;
                    task_of_one(async move { request.send(&model, &name).await })
                }
                "rerank" => {
                    let request: RerankRequest = parse(body)?;
                    task_of_one(async move { request.send(&model, &name).await })
                }
                "classify" => {
                    let request: ClassifyRequest = parse(body)?;
                    task_of_one(async move { request.send(&model, &name).await })
                }
                "transcribe" | "translate" => jobs::transcribe(model, body, route == "translate")?,
                "speak" => jobs::speak(model, body)?,
                "draw" => jobs::draw(model, body)?,
                _ => return Err(ApiError::invalid("route", "there is no such route")),
            })
        })
    }

    fn load_adapter(&self, py: Python, name: String, source: String) -> PyResult<Task> {
        self.with(py, |model| Ok(task_of_call(async move { model.load_adapter(name, source).await })))
    }

    fn unload_adapter(&self, py: Python, name: &str) -> PyResult<()> {
        self.with(py, |model| Ok(model.unload_adapter(name)?))
    }

    fn adapters(&self, py: Python) -> PyResult<Vec<String>> {
        self.with(py, |model| Ok(model.adapters()))
    }

    fn train_gate(&self, py: Python, examples: Examples, save_to: Option<PathBuf>) -> PyResult<Task> {
        let train = async move |model: hanzo_engine::Model| {
            let examples = match examples {
                Examples::File(path) => GateExamples::from_path(path)?,
                Examples::Pairs(pairs) => pairs
                    .into_iter()
                    .fold(GateExamples::new(), |all, (prompt, expert)| all.add_example(prompt, expert)),
            };
            let gate = model.train_gate(examples).await?;
            save_to.map_or(Ok(()), |path| gate.save(path))
        };
        self.with(py, |model| Ok(task_of_call(async move { train(model).await })))
    }

    fn route(&self, py: Python, prompt: String) -> PyResult<Task> {
        self.with(py, |model| Ok(task_of_call(async move { model.route(&prompt).await })))
    }

    fn perplexity(
        &self,
        py: Python,
        text: &str,
        base: Option<&Self>,
        chunk_tokens: usize,
        max_chunks: Option<usize>,
    ) -> PyResult<Task> {
        let base = base.map(|base| base.with(py, Ok)).transpose()?;
        let request = max_chunks.into_iter().fold(
            PerplexityRequest::new(text).with_chunk_tokens(chunk_tokens),
            PerplexityRequest::with_max_chunks,
        );
        let request = base.iter().fold(request, PerplexityRequest::with_base);
        self.with(py, |model| Ok(task_of_call(async move { model.perplexity(request).await })))
    }

    fn apply_template(&self, py: Python, request: &str, toolbox: Option<&Toolbox>) -> PyResult<String> {
        self.with(py, |model| Ok(model.apply_chat_template(chat_of(request, toolbox)?.to_chat()?)?))
    }

    fn kind(&self, py: Python) -> PyResult<String> {
        self.with(py, |model| Ok(model.kind().to_string()))
    }

    fn embedding_dimensions(&self, py: Python) -> PyResult<Option<usize>> {
        self.with(py, |model| Ok(model.embedding_dimensions()))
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
