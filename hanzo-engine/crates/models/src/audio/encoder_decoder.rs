//! The decoder of an encoder-decoder model, as Whisper and Dia have it.
//!
//! It runs outside the scheduler, with KV caches of its own that last for one job. Its batch is a few sequences that
//! take the same inputs and attend to different encoder outputs, which is what classifier-free guidance needs.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv, KvCache, contiguous_block_table};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_layers::{
    CrossAttention, EncoderAttentionContext, EncoderLayer, Heads, Norm, axial_rope_table,
};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

pub(super) struct CrossDecoder {
    pub layers: Vec<CrossDecoderLayer>,
    pub norm: Norm,
    /// The heads of self-attention.
    pub heads: Heads,
    pub attention_params: AttentionParams,
    /// The inverse frequencies of RoPE, if the model has it.
    pub rope_frequencies: Option<Vec<f32>>,
    pub cache_type: CacheType,
}

/// Self-attention, cross-attention and an MLP.
pub(super) struct CrossDecoderLayer {
    /// The self-attention and the MLP, which are those of an encoder's layer.
    pub base: EncoderLayer,
    pub cross_attention_norm: Norm,
    pub cross_attention: CrossAttention,
}

/// The KV caches of one job.
pub(super) struct DecoderState {
    layers: Vec<LayerCache>,
    /// Every sequence's block table, one after another.
    block_tables: Vec<u32>,
    batch_size: usize,
    /// The tokens that each sequence has in the cache.
    len: usize,
}

struct LayerCache {
    self_attention: Box<dyn KvCache>,
    /// One for each sequence.
    cross_attention: Vec<CrossAttentionKv>,
}

impl DecoderState {
    pub fn num_tokens(&self) -> usize {
        self.len
    }

    /// Forgets every token, and keeps the cross-attention KV.
    pub fn rewind(&mut self) {
        self.len = 0;
    }
}

impl CrossDecoder {
    /// Starts a sequence of up to `max_len` tokens for each of `encoder_outputs`.
    pub fn new_state(
        &self,
        encoder_outputs: &[Tensor<2>],
        max_len: usize,
        backend: &dyn Backend,
    ) -> Result<DecoderState> {
        let batch_size = encoder_outputs.len();
        let block_tables = contiguous_block_table(batch_size * max_len.next_multiple_of(KV_BLOCK_SIZE));
        let mut layers = Vec::new();
        for layer in &self.layers {
            let mut self_attention =
                backend.new_kv_cache(self.cache_type, self.heads.kv_heads, self.heads.head_dim);
            self_attention.grow(block_tables.len(), block_tables.len())?;
            let cross_attention = encoder_outputs
                .iter()
                .map(|output| layer.cross_attention.compute_kv(output.clone(), backend));
            layers.push(LayerCache {
                self_attention,
                cross_attention: cross_attention.collect::<Result<_>>()?,
            });
        }
        Ok(DecoderState { layers, block_tables, batch_size, len: 0 })
    }

    /// Appends the same embeddings to every sequence, and returns each one's last hidden state.
    pub fn forward(
        &self,
        state: &mut DecoderState,
        embeddings: Tensor<2>,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        self.forward_observed(state, embeddings, backend, |_| {})
    }

    /// Like [`Self::forward`], and shows `observe` the input of each layer's cross-attention in turn.
    pub fn forward_observed(
        &self,
        state: &mut DecoderState,
        embeddings: Tensor<2>,
        backend: &dyn Backend,
        mut observe: impl FnMut(&Tensor<2>),
    ) -> Result<Tensor<2>> {
        let [new_tokens, _] = embeddings.dims();
        let batch_size = state.batch_size;
        let start = state.len;
        let block_tables = state.block_tables.chunks(state.block_tables.len() / batch_size);
        let spans = Vec::from_iter(block_tables.map(|block_table| AttentionSpan {
            start,
            len: new_tokens,
            lookahead: 0,
            block_table,
        }));
        let positions = (0..batch_size * new_tokens).map(|row| [start + row % new_tokens]);
        let rope_table = self
            .rope_frequencies
            .as_ref()
            .map(|frequencies| axial_rope_table(positions, [frequencies], backend));

        let mut x = Tensor::cat(vec![embeddings; batch_size], 0);
        for (layer, cache) in self.layers.iter().zip(&mut state.layers) {
            let mut context = EncoderAttentionContext {
                backend,
                cache: &mut *cache.self_attention,
                spans: &spans,
                query_spans: None,
                head_dim: self.heads.head_dim,
                params: self.attention_params,
                rope_table: rope_table.as_ref(),
            };
            let normalized = layer.base.attention_norm.forward(x.clone(), backend);
            x = layer.base.attend(normalized, &mut context) + x;

            let normalized = layer.cross_attention_norm.forward(x.clone(), backend);
            observe(&normalized);
            x = layer.cross_attention.forward(normalized, &cache.cross_attention, backend) + x;

            let normalized = layer.base.feed_forward_norm.forward(x.clone(), backend);
            x = layer.base.feed_forward.forward(normalized, backend)? + x;
        }
        state.len += new_tokens;
        let last_rows = (1..=batch_size).map(|sequence| sequence * new_tokens - 1);
        Ok(self.norm.forward(backend.gather(&x, last_rows), backend))
    }
}
