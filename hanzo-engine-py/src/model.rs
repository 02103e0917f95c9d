//! A loaded model, as Python's runners call it. Requests and responses are OpenAI's JSON.

use std::future::ready;
use std::path::PathBuf;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use hanzo_engine::openai::{
    ApiError, ChatRequest, ClassifyRequest, EmbeddingsRequest, Event, LabelsRequest, MediaAccess, Reply,
    RerankRequest, TextRequest, parse,
};
use hanzo_engine::{GateExamples, PerplexityRequest};
use pyo3::prelude::*;

use crate::errors::{catch_panic, from_loading, from_request};
use crate::jobs;
use crate::logits::LogitsQueue;
use crate::process_local::ProcessLocal;
use crate::task::Task;
use crate::toolbox::Toolbox;

#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Model(ProcessLocal<hanzo_engine::Model>);

impl Model {
    pub fn new(model: hanzo_engine::Model) -> Self {
        Self(ProcessLocal::new(model))
    }

    /// Runs `work` without the GIL, on a clone of the model's handle, so that other threads can use the model meanwhile.
    fn with<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(hanzo_engine::Model) -> Result<R, ApiError> + Send,
    ) -> PyResult<R> {
        py.detach(|| {
            let model = self.0.with(|model| Ok(model.clone()))?;
            catch_panic(|| work(model).map_err(from_request))
        })
    }
}

/// A task for a chat or a completion. Its first item is empty, and says that the request was accepted. The rest are the
/// whole response or its chunks.
fn reply_task(sending: impl Future<Output = Result<Reply, ApiError>> + Send + 'static) -> Task {
    let documents = |reply: Reply| {
        let json = reply.try_filter_map(|event| match event {
            Event::Json(json) => ready(Ok(Some(json))),
            _ => ready(Ok(None)),
        });
        stream::iter([Ok(String::new())]).chain(json)
    };
    Task::new(sending.map_ok(documents).try_flatten_stream().map_err(from_request))
}

/// A task for a request that never streams. Its items are an empty one, and then the response.
fn response_task(
    sending: impl Future<Output = Result<impl serde::Serialize, ApiError>> + Send + 'static,
) -> Task {
    let document = sending.map_ok(|response| serde_json::json!(response).to_string()).map_err(from_request);
    Task::new(stream::iter([Ok(String::new())]).chain(stream::once(document)))
}

/// A task for a method of the model. Its one item is the result as JSON.
fn call_task(
    call: impl Future<Output = hanzo_engine::Result<impl serde::Serialize>> + Send + 'static,
) -> Task {
    Task::new(stream::once(call.map_ok(|result| serde_json::json!(result).to_string()).map_err(from_loading)))
}

/// The examples that an AnyMoE gate is trained on: a file, or pairs of a prompt and an expert's name.
#[derive(FromPyObject)]
enum Examples {
    File(PathBuf),
    Pairs(Vec<(String, String)>),
}

impl Examples {
    fn load(self) -> hanzo_engine::Result<GateExamples> {
        let pairs = match self {
            Self::File(path) => return GateExamples::from_path(path),
            Self::Pairs(pairs) => pairs,
        };
        let mut examples = GateExamples::new();
        for (prompt, expert) in pairs {
            examples = examples.add_example(prompt, expert);
        }
        Ok(examples)
    }
}

/// Parses a chat. It comes from the program itself, so its images and recordings may be any file or address.
fn parse_chat(request: &str, toolbox: Option<&Toolbox>) -> Result<ChatRequest, ApiError> {
    Ok(parse::<ChatRequest>(request.as_bytes())?
        .with_media_access(MediaAccess::unrestricted())
        .with_toolbox(Toolbox::take(toolbox)))
}

#[pymethods]
impl Model {
    /// Starts a request, given as JSON. Its response calls the model `name`.
    fn start(
        &self,
        py: Python,
        route: &str,
        name: String,
        request: &str,
        toolbox: Option<&Toolbox>,
        logits: Option<&LogitsQueue>,
    ) -> PyResult<Task> {
        let processor = LogitsQueue::take(logits);
        self.with(py, |model| {
            let body = request.as_bytes();
            Ok(match route {
                "chat" => {
                    let mut request = parse_chat(request, toolbox)?;
                    if let Some(processor) = processor {
                        request = request.with_logits_processor(processor);
                    }
                    reply_task(async move { request.send(&model, &name).await })
                }
                "complete" => {
                    let mut request: TextRequest = parse(body)?;
                    if let Some(processor) = processor {
                        request = request.with_logits_processor(processor);
                    }
                    reply_task(async move { request.send(&model, &name).await })
                }
                "labels" => {
                    let request = LabelsRequest::from_fields(parse(body)?)?
                        .with_media_access(MediaAccess::unrestricted());
                    reply_task(async move { request.send(&model, &name).await })
                }
                "embed" => {
                    let request: EmbeddingsRequest = parse(body)?;
                    response_task(async move { request.send(&model, &name).await })
                }
                "rerank" => {
                    let request: RerankRequest = parse(body)?;
                    response_task(async move { request.send(&model, &name).await })
                }
                "classify" => {
                    let request: ClassifyRequest = parse(body)?;
                    response_task(async move { request.send(&model, &name).await })
                }
                "transcribe" | "translate" => jobs::transcribe(model, body, route == "translate")?,
                "generate_speech" => jobs::generate_speech(model, body)?,
                "generate_images" => jobs::generate_images(model, body)?,
                _ => return Err(ApiError::invalid("route", "there is no such route")),
            })
        })
    }

    fn load_adapter(&self, py: Python, name: String, source: String) -> PyResult<Task> {
        self.with(py, |model| Ok(call_task(async move { model.load_adapter(name, source).await })))
    }

    fn unload_adapter(&self, py: Python, name: &str) -> PyResult<()> {
        self.with(py, |model| Ok(model.unload_adapter(name)?))
    }

    fn adapters(&self, py: Python) -> PyResult<Vec<String>> {
        self.with(py, |model| Ok(model.adapters()))
    }

    fn train_gate(&self, py: Python, examples: Examples, save_to: Option<PathBuf>) -> PyResult<Task> {
        let train = async move |model: hanzo_engine::Model| {
            let gate = model.train_gate(examples.load()?).await?;
            if let Some(path) = save_to {
                gate.save(path)?;
            }
            Ok(())
        };
        self.with(py, |model| Ok(call_task(async move { train(model).await })))
    }

    fn route(&self, py: Python, prompt: String) -> PyResult<Task> {
        self.with(py, |model| Ok(call_task(async move { model.route(&prompt).await })))
    }

    fn perplexity(
        &self,
        py: Python,
        text: &str,
        base: Option<&Self>,
        chunk_tokens: usize,
        max_chunks: Option<usize>,
    ) -> PyResult<Task> {
        let mut request = PerplexityRequest::new(text).with_chunk_tokens(chunk_tokens);
        if let Some(max_chunks) = max_chunks {
            request = request.with_max_chunks(max_chunks);
        }
        if let Some(base) = base {
            request = request.with_base(&base.with(py, Ok)?);
        }
        self.with(py, |model| Ok(call_task(async move { model.perplexity(request).await })))
    }

    fn apply_template(&self, py: Python, request: &str, toolbox: Option<&Toolbox>) -> PyResult<String> {
        self.with(py, |model| Ok(model.apply_chat_template(parse_chat(request, toolbox)?.to_chat()?)?))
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
