//! Brings one of Gemma 3n's modalities into the decoder's embedding space: both its encoder's features ("soft" tokens) and
//! the special tokens that surround them ("hard" tokens).

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::Norm;
use hanzo_engine_layers::weights::{Linear, Weights};
use serde_json::Value;

pub(crate) struct MultimodalEmbedder {
    /// The width of the encoder's features.
    pub input_size: usize,
    /// The number of the modality's special tokens.
    pub vocab_size: usize,
    embedding: Tensor<2>,
    hard_embedding_norm: Norm,
    soft_embedding_norm: Norm,
    projection: Linear,
    output_norm: Norm,
}

impl MultimodalEmbedder {
    /// `name` is `embed_vision` or `embed_audio`, and `hidden_size` is the decoder's.
    pub fn load(root: &Weights, name: &str, tower_config: &Value, hidden_size: usize) -> Result<Self> {
        let weights = root.prefix_containing(&format!("{name}.embedding.weight"), "model").at(name);
        let vocab_size = weights.rows_of("embedding.weight")?;
        let input_size = weights.columns_of("embedding.weight")?;
        let epsilon = tower_config["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32;
        Ok(Self {
            input_size,
            vocab_size,
            embedding: weights.dense_matrix("embedding.weight", vocab_size, input_size)?,
            hard_embedding_norm: Norm::rms(&weights.at("hard_embedding_norm"), input_size, epsilon)?,
            soft_embedding_norm: Norm::rms(&weights.at("soft_embedding_norm"), input_size, epsilon)?,
            projection: weights.linear("embedding_projection", input_size, hidden_size)?,
            output_norm: Norm::rms_constant(&weights, hidden_size, 1.0, epsilon),
        })
    }

    /// The ids count from the modality's first token.
    pub fn embed_tokens(&self, local_ids: impl Iterator<Item = usize>, backend: &dyn Backend) -> Tensor<2> {
        let embeddings = backend.gather(&self.embedding, local_ids);
        self.project(self.hard_embedding_norm.forward(embeddings, backend), backend)
    }

    pub fn embed_features(&self, features: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.project(self.soft_embedding_norm.forward(features, backend), backend)
    }

    fn project(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.output_norm.forward(self.projection.forward(x), backend)
    }
}
