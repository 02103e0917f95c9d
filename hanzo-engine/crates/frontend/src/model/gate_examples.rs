//! The examples that an AnyMoE gate is trained on, and the files that hold them.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use serde::Deserialize;
use serde_json::Value;

/// Prompts, each with the expert that should answer it: an adapter's name, or `base`.
///
/// A number stands for an expert too: 0 is `base`, and 1 is the adapter that was loaded first.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GateExamples(pub(super) Vec<(String, String)>);

impl GateExamples {
    /// An empty set of examples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an example. A gate can be trained on up to 10,000.
    pub fn add_example(mut self, prompt: impl ToString, expert: impl ToString) -> Self {
        self.0.push((prompt.to_string(), expert.to_string()));
        self
    }

    /// Reads records with a `prompt` and an `expert`: CSV with a header, JSON lines, a JSON list, or one under `rows`.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path)?;
        let rows = if text.trim_start().starts_with(['[', '{']) { from_json(&text) } else { from_csv(&text) };
        rows.map(Self).map_err(|reason| Error::file(path, reason))
    }
}

/// Prompts with their experts, or what is wrong with the file.
type Rows = Result<Vec<(String, String)>, String>;

fn from_json(text: &str) -> Rows {
    #[derive(Deserialize)]
    struct Row {
        prompt: String,
        expert: Value,
    }
    let mut rows = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
        let value = value.map_err(|error| format!("its JSON is damaged: {error}"))?;
        for record in
            value.as_array().or(value["rows"].as_array()).map_or(std::slice::from_ref(&value), Vec::as_slice)
        {
            let Row { prompt, expert } =
                Row::deserialize(record).map_err(|error| format!("in record {}, {error}", rows.len() + 1))?;
            rows.push((prompt, expert.as_str().map_or_else(|| expert.to_string(), String::from)));
        }
    }
    Ok(rows)
}

fn from_csv(text: &str) -> Rows {
    // Spreadsheets separate with what their language prefers.
    let delimiter = text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).trim(csv::Trim::All).from_reader(text.as_bytes());
    let header = reader.headers().map_err(|error| error.to_string())?;
    let [Some(prompt), Some(expert)] =
        ["prompt", "expert"].map(|name| header.iter().position(|column| column.eq_ignore_ascii_case(name)))
    else {
        return Err("it must be JSON, or CSV whose first line names the columns `prompt` and `expert`".into());
    };
    let records = reader
        .records()
        .filter(|record| !record.as_ref().is_ok_and(|record| record.iter().all(str::is_empty)));
    records
        .map(|record| {
            record
                .map(|record| (record[prompt].into(), record[expert].into()))
                .map_err(|error| error.to_string())
        })
        .collect()
}
