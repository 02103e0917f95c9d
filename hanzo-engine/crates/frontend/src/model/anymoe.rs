//! AnyMoE: a model's adapters become experts, and a gate sends each request to one of them.

use std::sync::Arc;

use hanzo_engine_core::background::in_background;
use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::request::PoolingType;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::lora::AnyMoeGate;
use hanzo_engine_runtime::engine::{Job, PoolingTask};

use super::adapters::BASE;
use super::{GateExamples, engine_stopped};
use crate::Model;
use crate::input_processor::ProcessedRequest;

const MAX_EXAMPLES: usize = 10_000;
/// The gate reads only this much of a prompt.
const GATE_TOKENS: usize = 512;
pub(crate) const GATE_BYTES: usize = 16 * GATE_TOKENS;

impl Model {
    /// Trains a gate to tell which expert a prompt is for, and [sets](Self::set_gate) it. The experts do not change.
    pub async fn train_gate(&self, GateExamples(examples): GateExamples) -> Result<AnyMoeGate> {
        let loaded = [vec![BASE.to_owned()], self.adapters()].concat();
        // The experts that the examples name, and for each example its expert's index among those.
        let mut names = Vec::new();
        let mut labels = Vec::new();
        for (_, expert) in &examples {
            let numbered = || loaded.get(expert.parse::<usize>().ok()?);
            let name = loaded.iter().find(|name| *name == expert).or_else(numbered).ok_or_else(|| {
                Error::argument(
                    "examples",
                    format!("the expert `{expert}` is not one of {}", loaded.join(", ")),
                )
            })?;
            if !names.contains(name) {
                names.push(name.clone());
            }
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
        self.set_gate(Some(gate.clone()))?;
        Ok(gate)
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

    /// The mean of the base model's hidden states over the start of a prompt.
    async fn mean_state(&self, mut tokens: Vec<u32>) -> Result<Vec<f32>> {
        tokens.truncate(GATE_TOKENS.min(self.context_length() - 1));
        // The first token is left out: its state is huge, and much the same for any text.
        let first_pooled = usize::from(tokens.len() > 1);
        let (sender, result) = flume::bounded(1);
        let task = PoolingTask::new(0, first_pooled..tokens.len(), &[PoolingType::Mean], sender);
        let metadata = PromptMetadata { is_pooled: true, ..PromptMetadata::default() };
        self.llm_engine()?.engine.submit(vec![Job::Pooling(tokens, metadata, task)]);
        let (_, state) = result.into_recv_async().await.map_err(|_| engine_stopped())?;
        state
    }
}
