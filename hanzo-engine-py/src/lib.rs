//! The native half of the `hanzo_engine` package. It converts types, and Python does the waiting.
//!
//! No thread of the engine ever calls into Python, so none can hold up the interpreter or outlive it badly.

mod errors;
mod jobs;
mod load;
mod logs;
mod model;
mod owned;
mod task;
mod toolbox;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        describe_gguf, load::Load, load::propose_topology, load::quantize, logs::take_logs, model::Model,
        run_command, task::Doorbell, task::Task, toolbox::Toolbox,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| hanzo_engine_server::run_command(arguments))
}

/// The file's description, with its raw keys under `metadata`, as JSON.
#[pyfunction]
fn describe_gguf(py: Python, path: PathBuf) -> PyResult<String> {
    let description = py.detach(|| {
        let metadata = hanzo_engine::read_gguf_metadata(&path)?;
        let mut description =
            serde_json::json!(hanzo_engine::ModelBuilder::new(path.display()).inspect_blocking()?);
        description["metadata"] = metadata.into();
        Ok(description.to_string())
    });
    description.map_err(errors::from_loading)
}
