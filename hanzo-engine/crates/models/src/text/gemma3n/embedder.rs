//! From the features of Gemma 3n's towers, and from the tokens that fence them, to the decoder's rows.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::Norm;
use hanzo_engine_layers::weights::{Linear, Weights};
use serde_json::Value;

pub struct MultimodalEmbedder {
    pub input_size: usize,
    /// How many tokens it has.
    pub vocab_size: usize,
    table: Tensor<2>,
    /// Of tokens, of features, and of the result.
    norms: [Norm; 3],
    projection: Linear,
}

impl MultimodalEmbedder {
    /// `config` is the tower's.
    pub fn load(root: &Weights, name: &str, config: &Value, outputs: usize) -> Result<Self> {
        let weights = root.prefix_containing(&format!("{name}.embedding.weight"), "model").at(name);
        let (len, inputs) = (weights.rows_of("embedding.weight")?, weights.columns_of("embedding.weight")?);
        let epsilon = config["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32;
        let norm = |name| Norm::rms(&weights.at(name), inputs, epsilon);
        Ok(Self {
            input_size: inputs,
            vocab_size: len,
            table: weights.dense_matrix("embedding.weight", len, inputs)?,
            norms: [
                norm("hard_embedding_norm")?,
                norm("soft_embedding_norm")?,
                Norm::rms_constant(&weights, outputs, 1.0, epsilon),
            ],
            projection: weights.linear("embedding_projection", inputs, outputs)?,
        })
    }

    /// Its own tokens are counted from zero.
    pub fn embed_tokens(&self, tokens: impl Iterator<Item = usize>, backend: &dyn Backend) -> Tensor<2> {
        self.project(&self.norms[0], backend.gather(&self.table, tokens), backend)
    }

    pub fn embed_features(&self, features: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.project(&self.norms[1], features, backend)
    }

    fn project(&self, norm: &Norm, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.norms[2].forward(self.projection.forward(norm.forward(x, backend)), backend)
    }
}
