//! The reference backend's caches, which keep one F32 tensor per position or state slot.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::activation::{relu, sigmoid, softmax};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads, StateSegment};

use super::ReferenceBackend;
use crate::{Backend, CacheStore, KvCache, LatentCache, PartialAttention, RowLists, Sparsity, StateSlots};

/// Serves as a KV cache, a latent cache or state slots.
pub(super) struct ReferenceCache {
    backend: ReferenceBackend,
    /// `KV_BLOCK_SIZE` for a paged cache, and 1 for state slots.
    slots_per_entry: usize,
    /// The shape of one slot. In a KV cache it is `[2 × kv_heads, head_dim]`: the keys, and then the values.
    slot_shape: [usize; 2],
    /// `None` until the slot is written.
    slots: Vec<Option<Tensor<2>>>,
}

impl ReferenceCache {
    pub fn new(backend: &ReferenceBackend, slots_per_entry: usize, slot_shape: [usize; 2]) -> Self {
        Self { backend: backend.clone(), slots_per_entry, slot_shape, slots: Vec::new() }
    }

    fn slot(&self, index: usize) -> Tensor<2> {
        self.slots[index].clone().expect("a slot is written before it is read")
    }

    fn concat_slots(&self, indices: impl Iterator<Item = usize>) -> Tensor<2> {
        Tensor::cat(indices.map(|index| self.slot(index)).collect(), 0)
    }

    fn slot_bytes(&self) -> usize {
        self.slot_shape[0] * self.slot_shape[1] * size_of::<f32>()
    }

    /// Textbook attention for one span, with an explicit mask.
    fn attend_span(
        &self,
        span: &AttentionSpan,
        queries: Tensor<2>,
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let [_, width] = queries.dims();
        let kv_heads = self.slot_shape[0] / 2;
        let head_dim = self.slot_shape[1];
        let heads = width / head_dim;
        let window = params.window.unwrap_or(usize::MAX);
        let query_positions = span.start..span.start + span.len;
        let key_positions = (span.start + 1).saturating_sub(window)..query_positions.end;
        let key_count = key_positions.len();

        // Repeat each KV head for its query heads, giving `[heads, key_count, head_dim]`.
        let cached = self.concat_slots(key_positions.clone().map(|position| slot_index(span, position)));
        let cached = cached.reshape([key_count, 2 * kv_heads, 1, head_dim]);
        let [keys, values] = [0, kv_heads].map(|first_head| {
            let repeated = cached.clone().narrow(1, first_head, kv_heads).repeat_dim(2, heads / kv_heads);
            repeated.reshape([key_count, heads, head_dim]).swap_dims(0, 1)
        });

        let mut mask = Vec::new();
        for query in query_positions {
            for key in key_positions.clone() {
                let is_visible =
                    key <= query.saturating_add(span.lookahead) && query.saturating_sub(key) < window;
                mask.push(if is_visible { 0.0 } else { f32::MIN });
            }
        }

        let queries = queries.reshape([span.len, heads, head_dim]).swap_dims(0, 1);
        let mut scores = queries.matmul(keys.swap_dims(1, 2)) * params.scale;
        if let Some(cap) = params.soft_cap {
            scores = (scores / cap).tanh() * cap;
        }
        let mut columns = vec![scores + self.backend.upload(mask, key_count).unsqueeze()];
        if let Some(sinks) = sinks {
            // A sink takes part in the softmax, and is dropped after it.
            columns.push(sinks.reshape([heads, 1, 1]).repeat_dim(1, span.len));
        }
        let probabilities = softmax(Tensor::cat(columns, 2), 2).narrow(2, 0, key_count);
        probabilities.matmul(values).swap_dims(0, 1).reshape([span.len, width])
    }

    /// For each token whose list is not empty: its index, its rows, and the dot products of its queries with them.
    fn latents_and_scores(
        &self,
        reads: &LatentReads,
        queries: Tensor<2>,
    ) -> impl Iterator<Item = (usize, Tensor<2>, Tensor<2>)> {
        let heads = queries.dims()[0] / reads.tokens.len();
        let not_empty = reads.tokens.iter().enumerate().filter(|(_, range)| !range.is_empty());
        not_empty.map(move |(token, range)| {
            let latents = self.concat_slots(reads.rows[range.clone()].iter().map(|&row| row as usize));
            let scores = queries.clone().narrow(0, token * heads, heads).matmul(latents.clone().transpose());
            (token, latents, scores)
        })
    }

    /// Runs `advance` over each segment, and concatenates the outputs.
    ///
    /// `advance` takes the initial state and the segment's tokens, and returns the final state and the output.
    fn run_segments(
        &mut self,
        segments: &[StateSegment],
        [rows, width]: [usize; 2],
        advance: impl Fn(Tensor<2>, Range<usize>) -> (Tensor<2>, Tensor<2>),
    ) -> Tensor<2> {
        let mut outputs = Vec::new();
        let mut first_token = 0;
        for segment in segments {
            let state = match segment.from {
                // A state that `write_entry` restored is flat, and has the padding that other backends need.
                Some(slot) => {
                    let flat = self.slot(slot as usize).flatten::<1>(0, 1);
                    flat.narrow(0, 0, rows * width).reshape([rows, width])
                }
                None => self.backend.upload(vec![0.0; rows * width], width),
            };
            let (state, output) = advance(state, first_token..first_token + segment.len);
            self.slots[segment.to as usize] = Some(state);
            outputs.push(output);
            first_token += segment.len;
        }
        Tensor::cat(outputs, 0)
    }
}

/// Looks up a position in its span's block table.
fn slot_index(span: &AttentionSpan, position: usize) -> usize {
    span.block_table[position / KV_BLOCK_SIZE] as usize * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE
}

impl CacheStore for ReferenceCache {
    fn entry_bytes(&self) -> usize {
        self.slots_per_entry * self.slot_bytes()
    }

    fn grow(&mut self, count: usize, _limit: usize) -> Result<bool> {
        let slot_count = self.slots.len().max(count * self.slots_per_entry);
        self.slots.resize(slot_count, None);
        Ok(false)
    }

    fn read_entry(&mut self, index: u32, bytes: &mut [u8]) -> Result<()> {
        let slots = &self.slots[index as usize * self.slots_per_entry..];
        for (slot, destination) in slots.iter().zip(bytes.chunks_exact_mut(self.slot_bytes())) {
            let Some(slot) = slot else { continue };
            let values = self.backend.download(slot.clone())?;
            let source: &[u8] = bytemuck::cast_slice(&values);
            destination[..source.len()].copy_from_slice(source);
        }
        Ok(())
    }

    fn write_entry(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let sources = bytes.chunks_exact(self.slot_bytes());
        let slots = &mut self.slots[index as usize * self.slots_per_entry..];
        for (slot, source) in slots.iter_mut().zip(sources) {
            *slot = Some(self.backend.upload(bytemuck::pod_collect_to_vec(source), self.slot_shape[1]));
        }
        Ok(())
    }
}

impl KvCache for ReferenceCache {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        let keys_and_values = Tensor::cat(keys_and_values.into(), 1);
        let slot_mapping = spans
            .iter()
            .flat_map(|span| (0..span.len).map(move |token| slot_index(span, span.start + token)));
        for (token, slot) in slot_mapping.enumerate() {
            self.slots[slot] = Some(keys_and_values.clone().narrow(0, token, 1).reshape(self.slot_shape));
        }
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let mut outputs = Vec::new();
        let mut first_token = 0;
        for span in spans {
            let span_queries = queries.clone().narrow(0, first_token, span.len);
            outputs.push(self.attend_span(span, span_queries, params, sinks.clone()));
            first_token += span.len;
        }
        Tensor::cat(outputs, 0)
    }
}

impl LatentCache for ReferenceCache {
    fn write(&mut self, lists: &RowLists, latents: Tensor<2>) {
        let lists = lists.to_host();
        for (token, range) in lists.tokens.iter().enumerate() {
            if let Some(&slot) = lists.rows[range.clone()].last() {
                self.slots[slot as usize] = Some(latents.clone().narrow(0, token, 1));
            }
        }
    }

    fn attend(&self, reads: &RowLists, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let reads = reads.to_host();
        let outputs = self
            .latents_and_scores(&reads, queries)
            .map(|(_, latents, scores)| softmax(scores * scale, 1).matmul(latents.narrow(1, 0, value_len)));
        Tensor::cat(outputs.collect(), 0)
    }

    fn select(
        &self,
        lists: &RowLists,
        queries: Tensor<2>,
        weights: Tensor<2>,
        sparsity: Sparsity,
    ) -> RowLists {
        sparsity.select(&lists.to_host(), |keys| {
            let mut all_scores = Vec::new();
            for (token, _, scores) in self.latents_and_scores(keys, queries) {
                let summed = weights.clone().narrow(0, token, 1).matmul(relu(scores));
                all_scores.extend(summed.into_data().iter::<f32>());
            }
            all_scores
        })
    }

    fn extend_attention(
        &self,
        reads: &RowLists,
        queries: Tensor<2>,
        scale: f32,
        so_far: PartialAttention,
    ) -> PartialAttention {
        let reads = reads.to_host();
        let heads = queries.dims()[0] / reads.tokens.len();
        let mut outputs = Vec::new();
        let mut log_sums = Vec::new();
        for (token, range) in reads.tokens.iter().enumerate() {
            let [queries, mut output, mut log_sum] = [&queries, &so_far.output, &so_far.log_sums]
                .map(|x| x.clone().narrow(0, token * heads, heads));
            if !range.is_empty() {
                let rows = self.concat_slots(reads.rows[range.clone()].iter().map(|&row| row as usize));
                // The result so far takes part as one position, whose score is its log-sum.
                let scores = Tensor::cat(vec![log_sum, queries.matmul(rows.clone().transpose()) * scale], 1);
                let max = scores.clone().max_dim(1);
                log_sum = (scores.clone() - max.clone()).exp().sum_dim(1).log() + max;
                let weights = (scores - log_sum.clone()).exp();
                output =
                    output * weights.clone().narrow(1, 0, 1) + weights.narrow(1, 1, range.len()).matmul(rows);
            }
            outputs.push(output);
            log_sums.push(log_sum);
        }
        PartialAttention { output: Tensor::cat(outputs, 0), log_sums: Tensor::cat(log_sums, 0) }
    }

    fn pool(&self, groups: &RowLists) -> Tensor<2> {
        let groups = groups.to_host();
        let width = self.slot_shape[1] / 2;
        let pooled = groups.tokens.iter().map(|range| {
            let rows = self.concat_slots(groups.rows[range.clone()].iter().map(|&row| row as usize));
            let [values, gates] = [0, width].map(|first| rows.clone().narrow(1, first, width));
            (values * softmax(gates, 0)).sum_dim(0)
        });
        Tensor::cat(pooled.collect(), 0)
    }
}

impl StateSlots for ReferenceCache {
    fn causal_conv1d(&mut self, segments: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let [_, channels] = x.dims();
        let kernel_size = taps.dims()[0] - 1;
        let bias = taps.clone().narrow(0, kernel_size, 1);
        self.run_segments(segments, [kernel_size - 1, channels], |past, tokens| {
            let padded = Tensor::cat(vec![past, x.clone().narrow(0, tokens.start, tokens.len())], 0);
            let mut output = bias.clone();
            for tap in 0..kernel_size {
                output =
                    output + padded.clone().narrow(0, tap, tokens.len()) * taps.clone().narrow(0, tap, 1);
            }
            (padded.narrow(0, tokens.len(), kernel_size - 1), output)
        })
    }

    fn scan(
        &mut self,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let Recurrence { heads, key_heads, key_dim, value_dim, .. } = shape;
        let [queries, keys, values] = inputs.qkv;
        let [token_count, _] = values.dims();

        // Repeat each query and key head for the value heads that share it.
        let [queries, keys] = [queries, keys].map(|x| {
            let x = x.reshape([token_count * key_heads, key_dim]);
            let rows = (0..token_count)
                .flat_map(|token| (0..heads).map(move |head| token * key_heads + shape.key_head(head)));
            <dyn Backend>::gather(&self.backend, &x, rows).reshape([token_count, heads * key_dim])
        });
        let [rates, biases, skips] =
            [0, 1, 2].map(|column| inputs.head_params.clone().narrow(1, column, 1).reshape([1, heads]));
        let time_steps = softplus(inputs.time_steps + biases);
        let decays = (rates * time_steps.clone()).exp();
        let betas = inputs.betas.map(sigmoid);
        let skips = skips.reshape([heads, 1, 1]);

        self.run_segments(segments, [heads * key_dim, value_dim], |state, tokens| {
            let mut state = state.reshape([heads, key_dim, value_dim]);
            let mut outputs = Vec::new();
            for token in tokens {
                let row =
                    |x: &Tensor<2>| x.clone().narrow(0, token, 1).reshape([heads, 1, x.dims()[1] / heads]);
                state = state * row(&decays);
                let update = match &betas {
                    Some(betas) => row(betas) * (row(&values) - row(&keys).matmul(state.clone())),
                    None => row(&time_steps) * row(&values),
                };
                state = state + row(&keys).swap_dims(1, 2) * update;
                let output = row(&queries).matmul(state.clone()) + skips.clone() * row(&values);
                outputs.push(output.reshape([1, heads * value_dim]));
            }
            (state.reshape([heads * key_dim, value_dim]), Tensor::cat(outputs, 0))
        })
    }
}

/// `ln(1 + eˣ)`, in a form that does not overflow.
fn softplus(x: Tensor<2>) -> Tensor<2> {
    relu(x.clone()) + (-x.abs()).exp().log1p()
}
