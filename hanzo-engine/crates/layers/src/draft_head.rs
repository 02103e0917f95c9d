//! Draft heads: small networks that guess a model's next token from its latest hidden state, for speculative decoding.
//!
//! A head reads the model's state at one position and the token that follows it, and predicts the token after that.
//! It also gives a state of its own, from which it can go on to draft further.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Weights};
use crate::{DecoderLayer, FinalMix, ForwardContext, LanguageModel, Norm, StreamsConfig};

pub trait DraftHead: Send {
    /// What each of the head's layers keeps in a cache of the head's own.
    ///
    /// A head with no such layer is given the model's cache to read, and one token of each sequence, always at the
    /// position of its newest token. The model has yet to compute that one.
    fn cache_specs(&self) -> Vec<CacheSpec>;

    /// `states` has a row for each token of the batch: the state at the position before that token. The result is
    /// empty if the batch has no outputs.
    fn forward(
        &self,
        model: &LanguageModel,
        states: Tensor<2>,
        context: &mut ForwardContext,
    ) -> Result<DraftOutput>;
}

/// Builds a model's head from the head's own tensors.
pub type LoadDraftHead = Box<dyn FnOnce(&Weights, &LanguageModel) -> Result<Box<dyn DraftHead>> + Send>;

/// A row of each for every output of a batch, on the host.
#[derive(Default)]
pub struct DraftOutput {
    pub logits: Vec<f32>,
    pub states: Vec<f32>,
}

/// A multi-token prediction (MTP) head: one more decoder layer, between the model's own embedding and LM head.
///
/// ```text
/// state' = final_norm(layer(eh_proj([enorm(embedding(token)), hnorm(state)])))
/// ```
///
/// Where the model has several residual streams, so has the state, and each is projected with the same embedding.
pub struct MtpHead {
    pub input: MtpInput,
    pub layer: DecoderLayer,
    pub final_norm: Norm,
    /// Present if there are several streams.
    pub final_mix: Option<FinalMix>,
}

/// Joins a token's embedding and the state before it into the input of an [`MtpHead`]'s layer.
pub struct MtpInput {
    streams: StreamsConfig,
    embedding_norm: Norm,
    unit_norm: Norm,
    state_norm_weights: Tensor<2>,
    projection: Projection,
}

enum Projection {
    Fused(Linear),
    Split { e_proj: Linear, h_proj: Linear },
}

impl MtpInput {
    pub fn load(weights: &Weights, streams: StreamsConfig) -> Result<Self> {
        let StreamsConfig { hidden_size, norm_eps, norm_offset, .. } = streams;
        let projection = if weights.has("eh_proj.weight") {
            Projection::Fused(weights.linear("eh_proj", 2 * hidden_size, hidden_size)?)
        } else {
            Projection::Split {
                e_proj: weights.linear("e_proj", hidden_size, hidden_size)?,
                h_proj: weights.linear("h_proj", hidden_size, hidden_size)?,
            }
        };
        Ok(Self {
            streams,
            embedding_norm: Norm::rms(&weights.at("enorm"), hidden_size, norm_eps)?.offset_by(norm_offset),
            unit_norm: streams.unit_norm(weights),
            state_norm_weights: streams.norm_weights(weights, "hnorm", 1.0)?,
            projection,
        })
    }

    fn forward(&self, embeddings: Tensor<2>, states: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let StreamsConfig { count, hidden_size, .. } = self.streams;
        let [tokens, width] = states.dims();
        // Both inputs of the projection have a row for each stream of each token.
        let rows = tokens * count;
        let embeddings = self.embedding_norm.forward(embeddings, backend);
        let embeddings = backend.gather(&embeddings, (0..rows).map(|row| row / count));
        let states = self.unit_norm.forward(states, backend) * self.state_norm_weights.clone();
        let states = states.reshape([rows, hidden_size]);
        let projected = match &self.projection {
            Projection::Fused(eh_proj) => eh_proj.forward(Tensor::cat(vec![embeddings, states], 1)),
            Projection::Split { e_proj, h_proj } => e_proj.forward(embeddings) + h_proj.forward(states),
        };
        projected.reshape([tokens, width])
    }
}

impl DraftHead for MtpHead {
    fn cache_specs(&self) -> Vec<CacheSpec> {
        vec![self.layer.cache_spec()]
    }

    fn forward(
        &self,
        model: &LanguageModel,
        states: Tensor<2>,
        context: &mut ForwardContext,
    ) -> Result<DraftOutput> {
        let backend = context.backend;
        let x = self.input.forward(model.backbone.embed_tokens(context)?, states, backend);
        let Some(x) = self.layer.forward_outputs(x, 0, context)? else { return Ok(DraftOutput::default()) };
        let states = self.final_norm.forward(x, backend);
        let hidden = match &self.final_mix {
            Some(mix) => mix.forward(states.clone(), backend),
            None => states.clone(),
        };
        let logits = backend.download(model.logits(hidden, backend)?)?;
        Ok(DraftOutput { logits, states: backend.download(states)? })
    }
}
