//! Tools that are Python functions.
//!
//! The engine's threads never call Python. A tool's callback instead queues a [`Call`] and blocks. Python reads the
//! queue as a task, runs the function on a thread of its own, and hands the result to [`Toolbox::respond`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use hanzo_engine::{SearchResult, Tool, ToolError, WebSearch};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::task::Task;

/// The Python tools of one request.
#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Toolbox {
    /// Gives each call as JSON, and ends when the request does.
    #[pyo3(get)]
    calls: Py<Task>,
    pending: Arc<Mutex<PendingCalls>>,
    /// The library's toolbox, until the request takes it.
    inner: Mutex<hanzo_engine::Toolbox>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    functions: Vec<Function>,
    has_approval: bool,
    has_search: bool,
    max_rounds: usize,
    timeout: Duration,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Function {
    name: String,
    description: Option<String>,
    /// The JSON of the arguments' schema.
    parameters: String,
}

/// What the engine asks Python to do.
#[derive(serde::Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Call<'a> {
    Function { name: &'a str, arguments: String },
    Approve { id: &'a str, name: &'a str, arguments: &'a str },
    Search { query: &'a str },
}

/// The calls that Python has not yet responded to.
#[derive(Default)]
struct PendingCalls {
    next_number: u64,
    result_senders: HashMap<u64, flume::Sender<Result<String, String>>>,
}

/// The engine's end of the queue of calls.
#[derive(Clone)]
struct Caller {
    calls: flume::Sender<String>,
    pending: Arc<Mutex<PendingCalls>>,
}

#[pymethods]
impl Toolbox {
    #[new]
    fn new(py: Python, settings: Settings) -> PyResult<Self> {
        let (sender, calls) = flume::unbounded();
        let caller = Caller { calls: sender, pending: Arc::default() };
        let mut inner =
            hanzo_engine::Toolbox::new().with_max_rounds(settings.max_rounds).with_timeout(settings.timeout);
        for Function { name, description, parameters } in settings.functions {
            let tool = Tool::new(&name)
                .with_description(description.unwrap_or_default())
                .with_parameters(serde_json::from_str(&parameters).unwrap_or_default());
            let caller = caller.clone();
            inner = inner.with_callback(tool, move |arguments: Value| {
                caller.call(&Call::Function { name: &name, arguments: arguments.to_string() })
            });
        }
        if settings.has_approval {
            let caller = caller.clone();
            inner = inner.with_approval(move |call| {
                let function = &call.function;
                caller.call(&Call::Approve {
                    id: &call.id,
                    name: &function.name,
                    arguments: &function.arguments,
                })?;
                Ok(())
            });
        }
        if settings.has_search {
            let caller = caller.clone();
            let search = move |query: &str| parse_search_results(&caller.call(&Call::Search { query })?);
            inner = inner.with_search(WebSearch::callback(search));
        }
        let calls = Py::new(py, Task::new(calls.into_stream().map(Ok)))?;
        Ok(Self { calls, pending: caller.pending, inner: inner.into() })
    }

    /// Gives the call with this number its result, or with `is_error` the text of its error.
    fn respond(&self, number: u64, text: String, is_error: bool) {
        if let Some(sender) = lock(&self.pending).result_senders.remove(&number) {
            let _ = sender.send(if is_error { Err(text) } else { Ok(text) });
        }
    }
}

impl Toolbox {
    /// Moves the library's toolbox out, for a request. When the request drops it, the task of calls ends.
    pub fn take(toolbox: Option<&Self>) -> hanzo_engine::Toolbox {
        toolbox.map(|toolbox| std::mem::take(&mut *lock(&toolbox.inner))).unwrap_or_default()
    }
}

impl Caller {
    /// Queues `[number, call]` for Python, and blocks until it responds.
    fn call(&self, call: &Call) -> Result<String, ToolError> {
        let (sender, result) = flume::bounded(1);
        let mut pending = lock(&self.pending);
        let number = pending.next_number;
        pending.next_number += 1;
        pending.result_senders.insert(number, sender);
        drop(pending);
        self.calls.send(json!([number, call]).to_string())?;
        Ok(result.recv()??)
    }
}

fn parse_search_results(json: &str) -> Result<Vec<SearchResult>, ToolError> {
    let mut results = Vec::new();
    for page in serde_json::from_str::<Vec<Value>>(json)? {
        let field = |name: &str| page[name].as_str();
        let url = field("url").ok_or("each result of a search must have a `url`")?;
        let mut result =
            SearchResult::new(url, field("title").unwrap_or(url), field("snippet").unwrap_or_default());
        if let Some(text) = field("text") {
            result = result.with_text(text);
        }
        results.push(result);
    }
    Ok(results)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
