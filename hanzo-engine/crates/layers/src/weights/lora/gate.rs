//! AnyMoE's gate: a linear classifier from the base model's mean state for a prompt to an expert.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::AtomicFile;
use hanzo_engine_formats::file::read_json;
use serde::{Deserialize, Serialize};

use super::xlora::softmax;

const VERSION: u32 = 1;
const STEPS: usize = 300;
const MOMENTUM: f32 = 0.9;
const DECAY: f32 = 1e-3;

/// Chooses one of a model's adapters, or none, for each request. `Model::train_gate` makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyMoeGate(Stored);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stored {
    anymoe_gate_version: u32,
    experts: Vec<Expert>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Expert {
    name: String,
    bias: f32,
    weights: Vec<f32>,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl AnyMoeGate {
    /// Reads a file that [`save`](Self::save) wrote.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let (path, json) = (path.as_ref(), read_json(path.as_ref())?);
        if let Some(version) =
            json["anymoe_gate_version"].as_u64().filter(|&version| version > VERSION.into())
        {
            return Err(Error::file(
                path,
                format!(
                    "it has version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
                ),
            ));
        }
        let gate = Self(
            Stored::deserialize(json)
                .map_err(|error| Error::file(path, format!("it is not an AnyMoE gate: {error}")))?,
        );
        match gate.0.experts.len() > 1
            && gate.0.experts.iter().all(|expert| expert.weights.len() == gate.width())
        {
            true => Ok(gate),
            false => Err(Error::file(path, "its experts are too few, or differ in size; train it again")),
        }
    }

    /// Writes it as JSON. If that fails, any file that was there is left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut output = AtomicFile::create(path.as_ref())?;
        output.write(&serde_json::to_vec(&self.0).map_err(|error| Error::Internal(error.to_string()))?)?;
        output.finish(&[])
    }

    /// The names of the adapters that it chooses among. `base` is the model with none.
    pub fn experts(&self) -> impl Iterator<Item = &str> {
        self.0.experts.iter().map(|expert| &*expert.name)
    }

    #[doc(hidden)]
    pub fn width(&self) -> usize {
        self.0.experts[0].weights.len()
    }

    #[doc(hidden)]
    pub fn choose(&self, state: &[f32]) -> &str {
        let scored =
            self.0.experts.iter().map(|expert| (expert.bias + dot(&expert.weights, state), &*expert.name));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map_or("", |(_, name)| name)
    }

    /// Logistic regression on standardized states. Each comes with the index of its expert among `names`.
    #[doc(hidden)]
    pub fn train(names: Vec<String>, mut examples: Vec<(Vec<f32>, usize)>) -> Self {
        let (count, width) = (examples.len() as f32, examples[0].0.len());
        let (mut means, mut factors) = (Vec::new(), Vec::new());
        for at in 0..width {
            let mean = examples.iter().map(|(state, _)| state[at]).sum::<f32>() / count;
            let variance = examples.iter().map(|(state, _)| (state[at] - mean).powi(2)).sum::<f32>() / count;
            // This leaves the states about one long, so that a step of one is safe.
            let factor = (variance * width as f32 + 1e-12).sqrt().recip();
            examples.iter_mut().for_each(|(state, _)| state[at] = (state[at] - mean) * factor);
            means.push(mean);
            factors.push(factor);
        }
        examples.iter_mut().for_each(|(state, _)| state.push(1.0));
        let [mut weights, mut speeds] = [(); 2].map(|()| vec![vec![0.0; width + 1]; names.len()]);
        for _ in 0..STEPS {
            for (speed, weight) in speeds.iter_mut().flatten().zip(weights.iter().flatten()) {
                *speed = MOMENTUM * *speed - DECAY * weight;
            }
            for (state, label) in &examples {
                let mut shares = Vec::from_iter(weights.iter().map(|own| dot(own, state)));
                softmax(shares.iter_mut().collect());
                shares[*label] -= 1.0;
                for (speeds, error) in speeds.iter_mut().zip(shares) {
                    speeds.iter_mut().zip(state).for_each(|(speed, value)| *speed -= error / count * value);
                }
            }
            weights
                .iter_mut()
                .flatten()
                .zip(speeds.iter().flatten())
                .for_each(|(weight, speed)| *weight += speed);
        }
        let experts = names.into_iter().zip(weights).map(|(name, own)| {
            let weights = Vec::from_iter(own.iter().zip(&factors).map(|(weight, factor)| weight * factor));
            Expert { name, bias: own[width] - dot(&weights, &means), weights }
        });
        Self(Stored { anymoe_gate_version: VERSION, experts: experts.collect() })
    }
}
