//! A decoder's self-attention, with grouped queries and rotary positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::HeadNorms;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer, Norm, Rope, head_dim};

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

pub struct Attention {
    /// Of the key heads. `heads` counts only those that it has.
    share: Shard,
    heads: Heads,
    qkv: Linears<3>,
    /// Its sigmoid multiplies the heads' outputs.
    gate: Option<Linear>,
    output: Linear,
    rope: Option<Arc<Rope>>,
    qk_norms: Option<HeadNorms>,
    scoring: AttentionParams,
    sinks: Option<Tensor<1>>,
    /// The most later positions that a token sees, among those that see each other.
    reach: usize,
    is_bidirectional: bool,
    /// Whether its window is a fixed run of positions, which starts afresh at each multiple of its length.
    is_chunked: bool,
    warming: Option<AttentionTemperature>,
}

/// Sharpens attention as a sequence grows: queries are multiplied by `1 + gain × ln(1 + whole periods so far)`.
#[derive(Clone, Copy)]
pub struct AttentionTemperature {
    pub gain: f32,
    pub period: usize,
    /// What the first token counts as.
    pub first: usize,
}

impl Heads {
    pub fn new(queries: usize, keys: usize, dim: usize) -> Result<Self> {
        if !queries.is_multiple_of(keys) || !dim.is_multiple_of(2) || !(2..=4096).contains(&dim) {
            return Err(Error::InvalidModel(format!(
                "{queries} query and {keys} key heads of size {dim} cannot work together"
            )));
        }
        Ok(Self { query_heads: queries, kv_heads: keys, head_dim: dim })
    }

    /// A width that is divided among heads, each of which has its own keys.
    pub fn multi_head(width: usize, count: usize) -> Result<Self> {
        Self::new(count, count, head_dim(width, count)?)
    }

    /// The layers that make the queries, keys and values, which may be stored as one.
    pub fn qkv_parts(self, weights: &Weights) -> [RowSlice<'static>; 3] {
        let (queries, keys) = (self.query_heads * self.head_dim, self.kv_heads * self.head_dim);
        match weights.has("qkv_proj.weight") {
            true => RowSlice::split("qkv_proj", 1, [queries, keys, keys]),
            false => [
                RowSlice::whole("q_proj", queries),
                RowSlice::whole("k_proj", keys),
                RowSlice::whole("v_proj", keys),
            ],
        }
    }
}

impl Attention {
    /// It has sinks if the checkpoint has them.
    pub fn load(
        weights: &Weights,
        hidden: usize,
        heads: Heads,
        qkv: [RowSlice; 3],
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let inner = heads.query_heads * heads.head_dim;
        let share = weights.shard(heads.kv_heads, "o_proj", inner);
        let (queries, sinks) =
            (share.scaled_range(heads.query_heads), || weights.values("sinks", &[heads.query_heads]));
        Ok(Self {
            heads: Heads { query_heads: queries.len(), kv_heads: share.range.len(), ..heads },
            qkv: weights.linear_slices(hidden, qkv.map(|part| part.sharded(&share)))?,
            gate: None,
            output: weights.row_parallel_linear("o_proj", inner, hidden, &share)?,
            rope: Some(rope),
            qk_norms: None,
            scoring: AttentionParams::for_head_dim(heads.head_dim),
            sinks: weights
                .has("sinks")
                .then(sinks)
                .transpose()?
                .map(|all| weights.upload(all[queries].to_vec(), 1).flatten(0, 1)),
            reach: usize::MAX,
            is_bidirectional: false,
            is_chunked: false,
            warming: None,
            share,
        })
    }

    pub fn with_gate(self, weights: &Weights, hidden: usize, gate: RowSlice) -> Result<Self> {
        Ok(Self { gate: Some(weights.linear_slices(hidden, [gate.sharded(&self.share)])?), ..self })
    }

    /// With `false`, its queries and keys go to the cache as they are, and it has no sense of position.
    pub fn with_rope(self, rotates: bool) -> Self {
        Self { rope: self.rope.filter(|_| rotates), ..self }
    }

    /// Normalizes each query and key head before it is rotated.
    pub fn with_qk_norms(
        self,
        weights: &Weights,
        load: impl Fn(&Weights, usize) -> Result<Norm>,
    ) -> Result<Self> {
        let norm = |name| load(&weights.at(name), self.heads.head_dim);
        Ok(Self { qk_norms: Some(Norm::qk_pair([norm("q_norm")?, norm("k_norm")?])), ..self })
    }

    /// Says that tokens see those after them too, so that a window given later lies on both sides.
    pub fn bidirectional(self, is_bidirectional: bool) -> Self {
        Self { is_bidirectional, ..self }
    }

    /// Limits each token to the last `window` positions, its own included. In bidirectional attention it sees that
    /// many on either side, as in transformers.
    pub fn with_window(self, window: Option<usize>) -> Self {
        match window {
            Some(window) if self.is_bidirectional => self.with_reach(window),
            _ => Self { scoring: AttentionParams { window, ..self.scoring }, ..self },
        }
    }

    /// Limits each token to `reach` positions on either side.
    pub fn with_reach(self, reach: usize) -> Self {
        Self { reach, scoring: AttentionParams { window: Some(reach + 1), ..self.scoring }, ..self }
    }

    /// Limits each token to its own run of `chunk` positions, which must be whole pages.
    pub fn with_chunks(self, chunk: Option<usize>) -> Self {
        Self { is_chunked: chunk.is_some(), ..self.with_window(chunk) }
    }

    pub fn with_temperature(self, warming: Option<AttentionTemperature>) -> Self {
        Self { warming, ..self }
    }

    /// Replaces the factor of the scores, which is usually one over the root of the head size.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scoring: AttentionParams { scale, ..self.scoring }, ..self }
    }

    pub fn with_soft_cap(self, soft_cap: Option<f32>) -> Self {
        Self { scoring: AttentionParams { soft_cap, ..self.scoring }, ..self }
    }
}

impl Mixer for Attention {
    fn state_kind(&self) -> CacheSpec {
        CacheSpec::Attention {
            kv_heads: self.heads.kv_heads,
            head_dim: self.heads.head_dim,
            window: self.scoring.window,
        }
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let [mut queries, mut keys, values] = self.qkv.forward_each(x.clone());
        if let Some(rope) = &self.rope {
            [queries, keys] = pass.rotate(rope, [queries, keys], self.qk_norms.clone(), self.heads.head_dim);
        }
        if let Some(AttentionTemperature { gain, period, first }) = self.warming {
            let factors = pass
                .batch
                .positions()
                .map(|position| 1.0 + gain * (((first + position) / period) as f32).ln_1p());
            queries = queries * pass.backend.upload(factors.collect(), 1);
        }
        let mut spans = pass.batch.attention_spans(self.scoring.window.is_some());
        if let Some(chunk) = self.scoring.window.filter(|_| self.is_chunked) {
            spans = spans.into_iter().flat_map(|span| by_chunks(span, chunk)).collect();
        }
        spans.iter_mut().for_each(|span| span.lookahead = span.lookahead.min(self.reach));
        let heads = pass.cache.kv_cache(layer).write_and_attend(
            &spans,
            [queries, keys, values],
            self.scoring,
            self.sinks.clone(),
        );
        let own = match &self.gate {
            Some(gate) => {
                self.output.forward_activated(Activation::Sigmoid, gate.forward(x), Some(heads), pass.backend)
            }
            None => self.output.forward(heads),
        };
        self.share.all_reduce(own, pass.backend)
    }
}

/// Makes each chunk that a span touches a sequence of its own.
fn by_chunks(span: AttentionSpan<'_>, chunk: usize) -> impl Iterator<Item = AttentionSpan<'_>> {
    let end = span.start + span.len;
    (span.start / chunk * chunk..end).step_by(chunk).map(move |origin| {
        let start = span.start.max(origin);
        let (len, pages) = (end.min(origin + chunk) - start, &span.block_table[origin / KV_BLOCK_SIZE..]);
        AttentionSpan { start: start - origin, len, block_table: pages, ..span }
    })
}
