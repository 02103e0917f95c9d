//! AnyMoE: a model's adapters become experts, and a gate sends each request to one of them.

use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::background::in_background;
use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::request::PoolingType;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use hanzo_engine_layers::weights::lora::AnyMoeGate;
use hanzo_engine_runtime::engine::{Job, PoolingTask};
use serde::Deserialize;
use serde_json::Value;

use super::adapters::BASE;
use crate::Model;
use crate::input_processor::ProcessedRequest;

const MAX_EXAMPLES: usize = 10_000;
/// The gate reads only this much of a prompt.
const GATE_TOKENS: usize = 512;
pub(crate) const GATE_BYTES: usize = 16 * GATE_TOKENS;

/// Prompts, each with the expert that should answer it: an adapter's name, or `base`.
///
/// A number stands for an expert too: 0 is `base`, and 1 is the adapter that was loaded first.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GateExamples(Vec<(String, String)>);

impl GateExamples {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one. There can be 10,000.
    pub fn add_example(mut self, prompt: impl ToString, expert: impl ToString) -> Self {
        self.0.push((prompt.to_string(), expert.to_string()));
        self
    }

    /// Reads records with a `prompt` and an `expert`: CSV with a header, JSON lines, a JSON list, or one under `rows`.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let (path, text) = (path.as_ref(), read_text(path.as_ref())?);
        let rows = if text.trim_start().starts_with(['[', '{']) { from_json(&text) } else { from_csv(&text) };
        rows.map(Self).map_err(|reason| Error::file(path, reason))
    }
}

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
        ["prompt", "expert"].map(|name| header.iter().position(|own| own.eq_ignore_ascii_case(name)))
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

impl Model {
    /// Trains a gate to tell which expert a prompt is for, and [sets](Self::set_gate) it. The experts do not change.
    pub async fn train_gate(&self, GateExamples(examples): GateExamples) -> Result<AnyMoeGate> {
        let (loaded, mut names, mut labels) =
            ([vec![BASE.to_owned()], self.adapters()].concat(), Vec::new(), Vec::new());
        for (_, expert) in &examples {
            let numbered = || loaded.get(expert.parse::<usize>().ok()?);
            let name = loaded.iter().find(|name| *name == expert).or_else(numbered).ok_or_else(|| {
                Error::argument(
                    "examples",
                    format!("the expert `{expert}` is not one of {}", loaded.join(", ")),
                )
            })?;
            names.extend((!names.contains(name)).then(|| name.clone()));
            labels.extend(names.iter().position(|known| known == name));
        }
        if names.len() < 2 || examples.len() > MAX_EXAMPLES {
            return Err(Error::argument(
                "examples",
                format!("give at most {MAX_EXAMPLES}, for at least two experts"),
            ));
        }
        let mut states = Vec::new();
        for (prompt, _) in &examples {
            states.push(self.mean_state(self.gate_tokens(prompt)?).await?);
        }
        let gate =
            in_background(move || Ok(AnyMoeGate::train(names, states.into_iter().zip(labels).collect())))
                .await?;
        self.set_gate(Some(gate.clone())).map(|()| gate)
    }

    /// Lets a gate choose the adapter of each request that names none, or with `None` stops that.
    ///
    /// It reads the last user message of a chat, or the start of a raw prompt.
    pub fn set_gate(&self, gate: Option<AnyMoeGate>) -> Result<()> {
        let mut state = self.llm_engine()?.adapters.write();
        if let Some(gate) = &gate {
            state.find(Some(&Vec::from_iter(gate.experts().map(String::from))))?;
            if Some(gate.width()) != self.info().hidden_size {
                return Err(Error::argument(
                    "gate",
                    format!("it was trained on another model, whose states have {} values", gate.width()),
                ));
            }
        }
        state.gate = gate.map(Arc::new);
        Ok(())
    }

    /// The expert that the gate would send a prompt to.
    pub async fn route(&self, prompt: &str) -> Result<String> {
        let gate = self
            .llm_engine()?
            .adapters
            .read()
            .gate
            .clone()
            .ok_or_else(|| Error::argument("gate", "the model has none"))?;
        Ok(gate.choose(&self.mean_state(self.gate_tokens(prompt)?).await?).into())
    }

    /// The expert that the gate chooses for a request, if the model has a gate. This blocks while it reads the prompt.
    pub(super) fn expert_for(&self, request: &ProcessedRequest) -> Result<Option<String>> {
        let Some(gate) = self.llm_engine()?.adapters.read().gate.clone() else { return Ok(None) };
        let topic = request.topic.as_deref().and_then(|text| self.gate_tokens(text).ok());
        let state = pollster::block_on(self.mean_state(topic.unwrap_or_else(|| request.prompt.clone())))?;
        Ok(Some(gate.choose(&state).into()))
    }

    fn gate_tokens(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer().encode_plain(&text[..text.floor_char_boundary(GATE_BYTES)])?;
        if tokens.is_empty() {
            return Err(Error::argument("prompt", "it is empty, so no expert can be chosen for it"));
        }
        self.tokenizer().ensure_bos(&mut tokens);
        Ok(tokens)
    }

    async fn mean_state(&self, mut tokens: Vec<u32>) -> Result<Vec<f32>> {
        tokens.truncate(GATE_TOKENS.min(self.context_length() - 1));
        // A model's first state is huge, and much the same for any text.
        let (positions, (sender, result)) = (usize::from(tokens.len() > 1)..tokens.len(), flume::bounded(1));
        let outline = PromptMetadata { is_pooled: true, ..PromptMetadata::default() };
        self.llm_engine()?.engine.submit(vec![Job::Pooling(
            tokens,
            outline,
            PoolingTask::new(0, positions, &[PoolingType::Mean], sender),
        )]);
        result.into_recv_async().await.map_err(|_| Error::Internal("the engine stopped".into()))?.1
    }
}
