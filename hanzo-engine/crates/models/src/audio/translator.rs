//! A decoder that writes one sequence while it looks at another, as Whisper's and Dia's do.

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
    pub heads: Heads,
    pub scoring: AttentionParams,
    /// Of its rope, if it has one.
    pub frequencies: Option<Vec<f32>>,
    pub cache_type: CacheType,
}

/// An encoder's layer, with cross-attention between its two blocks.
pub(super) struct CrossDecoderLayer {
    pub blocks: EncoderLayer,
    pub cross_norm: Norm,
    pub cross: CrossAttention,
}

/// What has been written so far, in streams that keep in step. Each looks at a source of its own.
pub(super) struct DecoderState {
    /// For each layer.
    states: Vec<(Box<dyn KvCache>, Vec<CrossAttentionKv>)>,
    pages: Vec<u32>,
    streams: usize,
    /// It can be set back, to write again from there.
    pub len: usize,
}

impl CrossDecoder {
    pub fn begin(
        &self,
        sources: &[Tensor<2>],
        max_len: usize,
        backend: &dyn Backend,
    ) -> Result<DecoderState> {
        let pages = contiguous_block_table(sources.len() * max_len.next_multiple_of(KV_BLOCK_SIZE));
        let state = |layer: &CrossDecoderLayer| {
            let mut cache = backend.new_kv_cache(self.cache_type, self.heads.kv_heads, self.heads.head_dim);
            cache.grow(pages.len(), pages.len())?;
            Ok((
                cache,
                sources
                    .iter()
                    .map(|source| layer.cross.compute_kv(source.clone(), backend))
                    .collect::<Result<_>>()?,
            ))
        };
        Ok(DecoderState {
            states: self.layers.iter().map(state).collect::<Result<_>>()?,
            pages,
            streams: sources.len(),
            len: 0,
        })
    }

    /// Adds the same rows to each stream, and returns each one's last hidden state.
    pub fn advance(
        &self,
        draft: &mut DecoderState,
        rows: Tensor<2>,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        self.advance_observed(draft, rows, backend, |_| {})
    }

    /// Like [`Self::advance`], and shows `observe` the input of each layer's cross-attention in turn.
    pub fn advance_observed(
        &self,
        draft: &mut DecoderState,
        rows: Tensor<2>,
        backend: &dyn Backend,
        mut observe: impl FnMut(&Tensor<2>),
    ) -> Result<Tensor<2>> {
        let (DecoderState { states, pages, streams, len: start }, [len, _]) = (draft, rows.dims());
        let spans = Vec::from_iter(pages.chunks(pages.len() / *streams).map(|pages| AttentionSpan {
            start: *start,
            len,
            lookahead: 0,
            block_table: pages,
        }));
        let places = (0..*streams * len).map(|row| [*start + row % len]);
        let angles =
            self.frequencies.as_ref().map(|frequencies| axial_rope_table(places, [frequencies], backend));
        let mut x = Tensor::cat(vec![rows; *streams], 0);
        for (CrossDecoderLayer { blocks, cross_norm, cross }, (cache, memories)) in
            self.layers.iter().zip(states)
        {
            let (cache, head_dim, scoring, angles) =
                (&mut **cache, self.heads.head_dim, self.scoring, angles.as_ref());
            let mut view = EncoderAttentionContext {
                backend,
                cache,
                spans: &spans,
                query_spans: None,
                head_dim,
                scoring,
                rope_table: angles,
            };
            x = blocks.attend(blocks.attention_norm.forward(x.clone(), backend), &mut view) + x;
            let cross_input = cross_norm.forward(x.clone(), backend);
            observe(&cross_input);
            x = cross.forward(cross_input, memories, backend) + x;
            x = blocks.feed_forward.forward(blocks.feed_forward_norm.forward(x.clone(), backend), backend)?
                + x;
        }
        *start += len;
        Ok(self.norm.forward(backend.gather(&x, (1..=*streams).map(|stream| stream * len - 1)), backend))
    }
}
