//! The native half of the `hanzo_engine` package. It converts types, and Python does the waiting.
//!
//! Requests and responses cross as OpenAI's JSON, so Python shares the server's parsing and its errors. Anything slow is
//! a `Task`, a stream of strings that Python polls. No thread of the engine ever calls into Python, so none can hold up
//! the interpreter, or touch it while it shuts down: log records, tool calls and logits are queued for Python to fetch.

mod errors;
mod jobs;
mod load;
mod logits;
mod logs;
mod model;
mod process_local;
mod task;
mod toolbox;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        describe_gguf, load::Load, load::propose_topology, load::quantize, logits::LogitsQueue,
        logs::take_logs, model::Model, run_command, task::Task, task::WakeQueue, toolbox::Toolbox,
    };

    #[pymodule_export]
    const HAS_CUDA: bool = cfg!(feature = "cuda");

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// Runs the `hanzo-engine` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| hanzo_engine_server::run_command(arguments))
}

/// A GGUF file's description, with its raw keys under `metadata`, as JSON.
#[pyfunction]
fn describe_gguf(py: Python, path: PathBuf) -> PyResult<String> {
    let description = py.detach(|| {
        let metadata = hanzo_engine::read_gguf_metadata(&path)?;
        let info = hanzo_engine::ModelBuilder::new(path.display()).inspect_blocking()?;
        let mut description = serde_json::json!(info);
        description["metadata"] = metadata.into();
        Ok(description.to_string())
    });
    description.map_err(errors::from_loading)
}
