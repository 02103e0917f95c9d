//! AnyMoE's gate: a linear classifier that picks an adapter for a prompt, from the base model's mean hidden state.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::AtomicFile;
use hanzo_engine_formats::file::read_json;
use serde::{Deserialize, Serialize};

use super::softmax;

const VERSION: u32 = 1;

// Training is full-batch gradient descent with momentum, at a learning rate of one.
const TRAINING_STEPS: usize = 300;
const MOMENTUM: f32 = 0.9;
const WEIGHT_DECAY: f32 = 1e-3;

/// Chooses one of a model's adapters, or none, for each request. `Model::train_gate` makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct AnyMoeGate(GateFile);

/// The gate as it is stored in JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct GateFile {
    anymoe_gate_version: u32,
    experts: Vec<Expert>,
}

/// An adapter's name, with its row of the classifier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Expert {
    name: String,
    bias: f32,
    weights: Vec<f32>,
}

impl AnyMoeGate {
    /// Reads a file that [`save`](Self::save) wrote.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = read_json(path)?;
        if let Some(version) = json["anymoe_gate_version"].as_u64()
            && version > VERSION.into()
        {
            let reason = format!(
                "it has version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
            );
            return Err(Error::file(path, reason));
        }
        let file = GateFile::deserialize(json)
            .map_err(|error| Error::file(path, format!("it is not an AnyMoE gate: {error}")))?;
        let experts = &file.experts;
        if experts.len() < 2 || experts.iter().any(|expert| expert.weights.len() != experts[0].weights.len())
        {
            return Err(Error::file(path, "its experts are too few, or differ in size; train it again"));
        }
        Ok(Self(file))
    }

    /// Writes the gate as JSON. If that fails, any file that was at `path` is left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let json = serde_json::to_vec(&self.0).map_err(|error| Error::Internal(error.to_string()))?;
        let mut file = AtomicFile::create(path.as_ref())?;
        file.write(&json)?;
        file.finish(&[])
    }

    /// The names of the adapters that the gate chooses among. `base` stands for the model without an adapter.
    pub fn experts(&self) -> impl Iterator<Item = &str> {
        self.0.experts.iter().map(|expert| expert.name.as_str())
    }

    /// The hidden size of the model that the gate was trained for.
    #[doc(hidden)]
    pub fn width(&self) -> usize {
        self.0.experts[0].weights.len()
    }

    /// The name of the expert with the highest score for a prompt's mean hidden state.
    #[doc(hidden)]
    pub fn choose(&self, state: &[f32]) -> &str {
        let score = |expert: &Expert| expert.bias + dot(&expert.weights, state);
        let best = self.0.experts.iter().max_by(|a, b| score(a).total_cmp(&score(b)));
        best.map_or("", |expert| &expert.name)
    }

    /// Trains a gate. Each example is a prompt's mean hidden state, with the index of its expert among `names`.
    #[doc(hidden)]
    pub fn train(names: Vec<String>, examples: Vec<(Vec<f32>, usize)>) -> Self {
        let (mut states, labels): (Vec<_>, Vec<_>) = examples.into_iter().unzip();
        let Standardization { means, scales } = standardize(&mut states);
        // A constant input makes the last weight of each row its bias.
        for state in &mut states {
            state.push(1.0);
        }
        let rows = fit_logistic_regression(&states, &labels, names.len());

        // Fold the standardization into the rows, so that the gate takes raw states.
        let experts = names.into_iter().zip(rows).map(|(name, row)| {
            let weights: Vec<_> = row.iter().zip(&scales).map(|(weight, scale)| weight * scale).collect();
            Expert { name, bias: row[scales.len()] - dot(&weights, &means), weights }
        });
        Self(GateFile { anymoe_gate_version: VERSION, experts: experts.collect() })
    }
}

/// Each feature `x` was replaced by `(x - mean) × scale`.
struct Standardization {
    means: Vec<f32>,
    scales: Vec<f32>,
}

/// Centres each feature, and scales it so that the states have a length of about one. That makes a learning rate of
/// one safe.
fn standardize(states: &mut [Vec<f32>]) -> Standardization {
    let count = states.len() as f32;
    let width = states[0].len();
    let mut means = Vec::new();
    let mut scales = Vec::new();
    for feature in 0..width {
        let mean = states.iter().map(|state| state[feature]).sum::<f32>() / count;
        let variance = states.iter().map(|state| (state[feature] - mean).powi(2)).sum::<f32>() / count;
        let scale = (variance * width as f32 + 1e-12).sqrt().recip();
        for state in states.iter_mut() {
            state[feature] = (state[feature] - mean) * scale;
        }
        means.push(mean);
        scales.push(scale);
    }
    Standardization { means, scales }
}

/// Multinomial logistic regression. Returns a row of weights for each class.
fn fit_logistic_regression(states: &[Vec<f32>], labels: &[usize], class_count: usize) -> Vec<Vec<f32>> {
    let count = states.len() as f32;
    let mut weights = vec![vec![0.0; states[0].len()]; class_count];
    let mut velocities = weights.clone();
    for _ in 0..TRAINING_STEPS {
        for (velocity, weight) in velocities.iter_mut().flatten().zip(weights.iter().flatten()) {
            *velocity = MOMENTUM * *velocity - WEIGHT_DECAY * weight;
        }
        for (state, &label) in states.iter().zip(labels) {
            // The gradient of the cross-entropy with respect to the logits is `softmax(logits) - one_hot(label)`.
            let mut gradients: Vec<_> = weights.iter().map(|row| dot(row, state)).collect();
            softmax(&mut gradients);
            gradients[label] -= 1.0;
            for (class_velocities, gradient) in velocities.iter_mut().zip(gradients) {
                for (velocity, input) in class_velocities.iter_mut().zip(state) {
                    *velocity -= gradient / count * input;
                }
            }
        }
        for (weight, velocity) in weights.iter_mut().flatten().zip(velocities.iter().flatten()) {
            *weight += velocity;
        }
    }
    weights
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
