//! Caches and recurrent states as a tensor for each position or slot, always in F32.

use burn::tensor::Tensor;
use burn::tensor::activation::{relu, sigmoid, softmax};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads, StateSegment};

use super::PlainBackend;
use crate::{Backend, CacheStore, KvCache, LatentCache, StateSlots};

pub(super) struct Rows {
    backend: PlainBackend,
    per_entry: usize,
    shape: [usize; 2],
    rows: Vec<Option<Tensor<2>>>,
}

impl Rows {
    pub fn new(backend: &PlainBackend, per_entry: usize, shape: [usize; 2]) -> Self {
        Self { backend: backend.clone(), per_entry, shape, rows: Vec::new() }
    }

    fn joined(&self, rows: impl Iterator<Item = usize>) -> Tensor<2> {
        Tensor::cat(
            rows.map(|row| self.rows[row].clone().expect("a row is written before it is read")).collect(),
            0,
        )
    }

    fn attend_span(
        &self,
        span: &AttentionSpan,
        queries: Tensor<2>,
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let (window, [_, width], [both, dim]) =
            (scoring.window.unwrap_or(usize::MAX), queries.dims(), self.shape);
        let (seen, heads) = ((span.start + 1).saturating_sub(window)..span.start + span.len, width / dim);
        let stored = self.joined(seen.clone().map(|position| row_of(span, position))).reshape([
            seen.len(),
            both,
            1,
            dim,
        ]);
        let [keys, values] = [0, both / 2].map(|first| {
            let shared = stored.clone().narrow(1, first, both / 2).repeat_dim(2, 2 * heads / both);
            shared.reshape([seen.len(), heads, dim]).swap_dims(0, 1)
        });
        let sees = |token: usize, position: usize| {
            position <= token.saturating_add(span.lookahead) && token.saturating_sub(position) < window
        };
        let mask = (span.start..seen.end).flat_map(|token| {
            seen.clone().map(move |position| if sees(token, position) { 0.0 } else { f32::MIN })
        });
        let products = queries.reshape([span.len, heads, dim]).swap_dims(0, 1).matmul(keys.swap_dims(1, 2));
        let capped = scoring
            .soft_cap
            .into_iter()
            .fold(products * scoring.scale, |scores, cap| (scores / cap).tanh() * cap);
        let mut scores = vec![capped + self.backend.upload(mask.collect(), seen.len()).unsqueeze()];
        scores.extend(sinks.map(|sinks| sinks.reshape([heads, 1, 1]).repeat_dim(1, span.len)));
        let weights = softmax(Tensor::cat(scores, 2), 2).narrow(2, 0, seen.len());
        weights.matmul(values).swap_dims(0, 1).reshape([span.len, width])
    }

    /// For each token, the rows that it reads and its queries' products with them.
    fn products(&self, reads: &LatentReads, queries: Tensor<2>) -> impl Iterator<Item = [Tensor<2>; 2]> {
        let (all, heads) =
            (self.joined(reads.rows.iter().map(|&row| row as usize)), queries.dims()[0] / reads.tokens.len());
        reads.tokens.iter().enumerate().map(move |(token, own)| {
            let rows = all.clone().narrow(0, own.start, own.len());
            [rows.clone(), queries.clone().narrow(0, token * heads, heads).matmul(rows.transpose())]
        })
    }

    /// Gives `advance` each leg's first state and its tokens, keeps the state that it returns, and joins its outputs.
    fn walk(
        &mut self,
        legs: &[StateSegment],
        [rows, width]: [usize; 2],
        advance: impl Fn(Tensor<2>, usize, usize) -> [Tensor<2>; 2],
    ) -> Tensor<2> {
        let (mut outputs, mut first) = (Vec::new(), 0);
        for leg in legs {
            let state = match leg.from {
                // A restored state is flat, and has the padding that other backends need.
                Some(from) => {
                    let flat = self.joined([from as usize].into_iter()).flatten::<1>(0, 1);
                    flat.narrow(0, 0, rows * width).reshape([rows, width])
                }
                None => self.backend.upload(vec![0.0; rows * width], width),
            };
            let [state, output] = advance(state, first, leg.len);
            self.rows[leg.to as usize] = Some(state);
            outputs.push(output);
            first += leg.len;
        }
        Tensor::cat(outputs, 0)
    }
}

fn row_of(span: &AttentionSpan, position: usize) -> usize {
    span.block_table[position / KV_BLOCK_SIZE] as usize * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE
}

impl CacheStore for Rows {
    fn entry_bytes(&self) -> usize {
        self.per_entry * self.shape[0] * self.shape[1] * size_of::<f32>()
    }

    fn grow(&mut self, count: usize, _: usize) -> Result<bool> {
        self.rows.resize(self.rows.len().max(count * self.per_entry), None);
        Ok(false)
    }

    fn read_entry(&mut self, number: u32, bytes: &mut [u8]) -> Result<()> {
        let rows = &self.rows[number as usize * self.per_entry..];
        for (row, bytes) in rows.iter().zip(bytes.chunks_exact_mut(self.entry_bytes() / self.per_entry)) {
            let values = row.clone().map(|row| self.backend.download(row)).transpose()?.unwrap_or_default();
            bytes[..size_of_val(&values[..])].copy_from_slice(bytemuck::cast_slice(&values));
        }
        Ok(())
    }

    fn write_entry(&mut self, number: u32, bytes: &[u8]) -> Result<()> {
        let rows = bytes.chunks_exact(self.entry_bytes() / self.per_entry);
        for (row, bytes) in self.rows[number as usize * self.per_entry..].iter_mut().zip(rows) {
            *row = Some(self.backend.upload(bytemuck::pod_collect_to_vec(bytes), self.shape[1]));
        }
        Ok(())
    }
}

impl KvCache for Rows {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        let both = Tensor::cat(keys_and_values.into(), 1);
        let rows =
            spans.iter().flat_map(|span| (0..span.len).map(move |token| row_of(span, span.start + token)));
        for (token, row) in rows.enumerate() {
            self.rows[row] = Some(both.clone().narrow(0, token, 1).reshape(self.shape));
        }
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let mut end = 0;
        let attend = |span: &AttentionSpan| {
            end += span.len;
            self.attend_span(
                span,
                queries.clone().narrow(0, end - span.len, span.len),
                scoring,
                sinks.clone(),
            )
        };
        Tensor::cat(spans.iter().map(attend).collect(), 0)
    }
}

impl LatentCache for Rows {
    fn write(&mut self, rows: &[u32], values: Tensor<2>) {
        for (token, &row) in rows.iter().enumerate() {
            self.rows[row as usize] = Some(values.clone().narrow(0, token, 1));
        }
    }

    fn attend(&self, reads: &LatentReads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let mean = |[rows, products]: [Tensor<2>; 2]| {
            softmax(products * scale, 1).matmul(rows.narrow(1, 0, value_len))
        };
        Tensor::cat(self.products(reads, queries).map(mean).collect(), 0)
    }

    fn indexer_scores(&self, reads: &LatentReads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let rank = |(token, [_, products]): (usize, [Tensor<2>; 2])| {
            weights.clone().narrow(0, token, 1).matmul(relu(products))
        };
        Tensor::cat(self.products(reads, queries).enumerate().map(rank).collect(), 1)
    }
}

impl StateSlots for Rows {
    fn causal_conv1d(&mut self, legs: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let (kept, [_, channels]) = (taps.dims()[0] - 2, x.dims());
        self.walk(legs, [kept, channels], |past, first, len| {
            let seen = Tensor::cat(vec![past, x.clone().narrow(0, first, len)], 0);
            let terms =
                (0..=kept).map(|tap| seen.clone().narrow(0, tap, len) * taps.clone().narrow(0, tap, 1));
            [seen.clone().narrow(0, len, kept), terms.fold(taps.clone().narrow(0, kept + 1, 1), Tensor::add)]
        })
    }

    fn scan(
        &mut self,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let (Recurrence { heads, key_heads, key_dim, value_dim, .. }, [queries, keys, values]) =
            (shape, update.qkv);
        let [tokens, _] = values.dims();
        let [queries, keys] = [queries, keys].map(|shared| {
            let own = (0..tokens * heads).map(|at| at / heads * key_heads + shape.key_head(at % heads));
            <dyn Backend>::gather(&self.backend, &shared.reshape([tokens * key_heads, key_dim]), own)
                .reshape([tokens, heads * key_dim])
        });
        let [rates, biases, skips] =
            [0, 1, 2].map(|at| update.head_params.clone().narrow(1, at, 1).reshape([1, heads]));
        let steps = update.time_steps + biases;
        let steps = relu(steps.clone()) + (-steps.abs()).exp().log1p();
        let (decays, strengths) = ((rates * steps.clone()).exp(), update.betas.map(sigmoid));
        self.walk(legs, [heads * key_dim, value_dim], |state, first, len| {
            let (mut state, mut outputs) = (state.reshape([heads, key_dim, value_dim]), Vec::new());
            for token in first..first + len {
                let own = |all: &Tensor<2>| {
                    all.clone().narrow(0, token, 1).reshape([heads, 1, all.dims()[1] / heads])
                };
                state = state * own(&decays);
                let change = match &strengths {
                    Some(strengths) => own(strengths) * (own(&values) - own(&keys).matmul(state.clone())),
                    None => own(&steps) * own(&values),
                };
                state = state + own(&keys).swap_dims(1, 2) * change;
                let output =
                    own(&queries).matmul(state.clone()) + skips.clone().reshape([heads, 1, 1]) * own(&values);
                outputs.push(output.reshape([1, heads * value_dim]));
            }
            [state.reshape([heads * key_dim, value_dim]), Tensor::cat(outputs, 0)]
        })
    }
}
