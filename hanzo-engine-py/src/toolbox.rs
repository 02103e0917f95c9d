//! Tools that are Python functions. The engine posts each call, and Python posts the answer back.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use hanzo_engine::{SearchResult, Tool, ToolError, WebSearch};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::task::Task;

/// For one request.
#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Toolbox {
    /// Gives each question as JSON, and ends with the request.
    #[pyo3(get)]
    questions: Py<Task>,
    unanswered: Arc<Mutex<Unanswered>>,
    inner: Mutex<hanzo_engine::Toolbox>,
}

#[derive(Default)]
struct Unanswered {
    asked: u64,
    senders: HashMap<u64, flume::Sender<Result<String, String>>>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    /// Each one's name, its description, and the JSON of its schema.
    functions: Vec<(String, Option<String>, String)>,
    approves: bool,
    searches: bool,
    max_rounds: Option<usize>,
    timeout: Option<Duration>,
}

#[derive(Clone)]
struct Post {
    questions: flume::Sender<String>,
    unanswered: Arc<Mutex<Unanswered>>,
}

#[pymethods]
impl Toolbox {
    #[new]
    fn new(py: Python, settings: Settings) -> PyResult<Self> {
        type Inner = hanzo_engine::Toolbox;
        let (sender, questions) = flume::unbounded();
        let post = Post { questions: sender, unanswered: Arc::default() };
        let mut inner = settings.max_rounds.into_iter().fold(Inner::new(), Inner::with_max_rounds);
        inner = settings.timeout.into_iter().fold(inner, Inner::with_timeout);
        for (name, description, schema) in settings.functions {
            let tool = Tool::new(&name).with_description(description.unwrap_or_default());
            let (tool, post) =
                (tool.with_parameters(serde_json::from_str(&schema).unwrap_or_default()), post.clone());
            inner = inner.with_callback(tool, move |arguments: Value| {
                post.ask("call", "", &name, &arguments.to_string())
            });
        }
        if settings.approves {
            let post = post.clone();
            inner = inner.with_approval(move |call| {
                post.ask("approve", &call.id, &call.function.name, &call.function.arguments).map(drop)
            });
        }
        if settings.searches {
            let post = post.clone();
            inner = inner.with_search(WebSearch::callback(move |query| {
                results_of(&post.ask("search", "", "", query)?)
            }));
        }
        let questions = Py::new(py, Task::new(questions.into_stream().map(Ok)))?;
        Ok(Self { questions, unanswered: post.unanswered, inner: inner.into() })
    }

    fn answer(&self, number: u64, text: String, is_error: bool) {
        let sender = locked(&self.unanswered).senders.remove(&number);
        sender.inspect(|sender| _ = sender.send(if is_error { Err(text) } else { Ok(text) }));
    }
}

impl Toolbox {
    /// Once the request has dropped these, there are no more questions.
    pub fn take(toolbox: Option<&Self>) -> hanzo_engine::Toolbox {
        toolbox.map(|toolbox| std::mem::take(&mut *locked(&toolbox.inner))).unwrap_or_default()
    }
}

impl Post {
    fn ask(&self, kind: &str, id: &str, name: &str, text: &str) -> Result<String, ToolError> {
        let ((sender, answer), mut unanswered) = (flume::bounded(1), locked(&self.unanswered));
        unanswered.asked += 1;
        let number = unanswered.asked;
        unanswered.senders.insert(number, sender);
        drop(unanswered);
        self.questions.send(json!([number, kind, id, name, text]).to_string())?;
        Ok(answer.recv()??)
    }
}

fn results_of(json: &str) -> Result<Vec<SearchResult>, ToolError> {
    let result = |page: Value| {
        let field = |name: &str| page[name].as_str();
        let url = field("url").ok_or("each result of a search must have a `url`")?;
        let result =
            SearchResult::new(url, field("title").unwrap_or(url), field("snippet").unwrap_or_default());
        Ok(field("text").into_iter().fold(result, SearchResult::with_text))
    };
    serde_json::from_str::<Vec<Value>>(json)?.into_iter().map(result).collect()
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
