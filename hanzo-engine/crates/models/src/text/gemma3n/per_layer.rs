//! The per-layer embeddings (PLE) of Gemma 3n and Gemma 4: each token has a small input of its own for each layer.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::Norm;
use hanzo_engine_layers::weights::{Linear, Weights};

use crate::decoder::DecoderConfig;

/// Makes each token's inputs to all the layers, from its id and from its embedding.
pub(crate) struct PerLayerInputs {
    embedding: Linear,
    /// Only this many of the first token ids have a row in `embedding`.
    vocab_size: usize,
    num_layers: usize,
    projection: Linear,
    projection_norm: Norm,
}

impl PerLayerInputs {
    /// `input_size` is the width of a token's input to one layer.
    pub fn load(
        decoder: &DecoderConfig,
        weights: &Weights,
        vocab_size: usize,
        input_size: usize,
    ) -> Result<Self> {
        let total_size = decoder.num_layers * input_size;
        Ok(Self {
            embedding: weights.linear("embed_tokens_per_layer", total_size, vocab_size)?,
            vocab_size,
            num_layers: decoder.num_layers,
            projection: weights.linear("per_layer_model_projection", decoder.hidden_size, total_size)?,
            projection_norm: decoder.norm_of_size(weights, "per_layer_projection_norm", input_size)?,
        })
    }

    /// A token that has no row is given that of token 0.
    pub fn has_row_for(&self, token: u32) -> bool {
        (token as usize) < self.vocab_size
    }

    /// Returns a tensor for each layer. `x` has the embeddings of `tokens`.
    pub fn forward(&self, tokens: &[u32], x: Tensor<2>, backend: &dyn Backend) -> Vec<Tensor<2>> {
        let ids = Vec::from_iter(tokens.iter().map(|&token| if self.has_row_for(token) { token } else { 0 }));
        let looked_up = self.embedding.embed(&ids);
        let input_size = looked_up.dims()[1] / self.num_layers;
        let [_, hidden_size] = x.dims();
        let projected = self.projection.forward(x) / (hidden_size as f32).sqrt();
        let projected = self.projection_norm.forward(projected, backend);
        let inputs = (projected + looked_up * (input_size as f32).sqrt()) * FRAC_1_SQRT_2;
        inputs.chunk(self.num_layers, 1)
    }
}

/// Gates a token's input for one layer by its hidden state, and projects the result to the hidden size.
pub(crate) struct PerLayerInputGate {
    gate: Linear,
    activation: Activation,
    projection: Linear,
    norm: Norm,
}

impl PerLayerInputGate {
    pub fn load(decoder: &DecoderConfig, layer: &Weights, input_size: usize) -> Result<Self> {
        Ok(Self {
            gate: layer.linear("per_layer_input_gate", decoder.hidden_size, input_size)?,
            activation: decoder.activation,
            projection: layer.linear("per_layer_projection", input_size, decoder.hidden_size)?,
            norm: decoder.norm(layer, "post_per_layer_input_norm")?,
        })
    }

    pub fn forward(&self, x: Tensor<2>, layer_input: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let gate = self.gate.forward(x);
        let projected = self.projection.forward_activated(self.activation, gate, Some(layer_input), backend);
        self.norm.forward(projected, backend)
    }
}
