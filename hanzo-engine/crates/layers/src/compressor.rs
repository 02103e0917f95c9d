//! The compressor of compressed attention, which makes one *entry* of each *group* of `rate` consecutive tokens.
//!
//! Each token is projected to values and gates, and each column of an entry is the group's values weighted by the softmax
//! of its gates. If groups overlap, a token has a second set of values and gates, for the entry of the next group.
//!
//! A group may start in an earlier step, so the latest tokens' projections are cached, as a sliding window is. An entry is
//! made by the step that has its group's last token, and is kept in that token's KV block. So a block depends on no later
//! token, which is what prefix caching needs, and a rejected draft token's entry is overwritten like its key.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::{Batch, ScheduledSequence};
use hanzo_engine_cpu::TrailingRope;
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use crate::weights::{Linears, Weights};
use crate::{ForwardContext, Norm, Rope, RowCacheSpec};

#[derive(Clone, Copy)]
pub(crate) struct CompressorConfig {
    pub hidden_size: usize,
    /// The width of an entry.
    pub head_dim: usize,
    pub rate: usize,
    /// Whether an entry also covers the group before its own.
    pub overlaps: bool,
    pub norm_epsilon: f32,
    /// The index among its layer's caches of that of the projections. The entries are in the next.
    pub first_cache: usize,
}

impl CompressorConfig {
    /// How many entries a token is a part of. It has a row of values and gates for each, the later entry's first.
    fn parts(&self) -> usize {
        if self.overlaps { 2 } else { 1 }
    }

    fn entries_per_block(&self) -> usize {
        KV_BLOCK_SIZE.div_ceil(self.rate)
    }
}

pub(crate) struct Compressor {
    config: CompressorConfig,
    kv_gate_proj: Linears<2>,
    /// What is added to the gates, for each position within a group.
    position_bias: Tensor<2>,
    norm: Norm,
    rope: Arc<Rope>,
}

impl Compressor {
    pub fn load(weights: &Weights, config: CompressorConfig, rope: Arc<Rope>) -> Result<Self> {
        let width = config.parts() * config.head_dim;
        Ok(Self {
            config,
            kv_gate_proj: weights.linears(config.hidden_size, [("kv_proj", width), ("gate_proj", width)])?,
            position_bias: weights.dense_matrix("position_bias", config.rate, width)?,
            norm: Norm::rms(&weights.at("kv_norm"), config.head_dim, config.norm_epsilon)?,
            rope,
        })
    }

    pub fn cache_specs(&self) -> [RowCacheSpec; 2] {
        let CompressorConfig { head_dim, rate, .. } = self.config;
        let parts = self.config.parts();
        // An error in a gate is magnified by the softmax, so the projections are not rounded.
        let projections = RowCacheSpec {
            width: 2 * head_dim,
            rows_per_block: parts * KV_BLOCK_SIZE,
            window: Some(parts * rate),
            is_f32: true,
        };
        let rows_per_block = self.config.entries_per_block();
        [projections, RowCacheSpec { width: head_dim, rows_per_block, window: None, is_f32: false }]
    }

    /// The index among its layer's caches of that of the entries.
    pub fn entry_cache(&self) -> usize {
        self.config.first_cache + 1
    }

    /// Caches the entry of each group that the batch completes.
    pub fn compress(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) {
        let CompressorConfig { head_dim, rate, first_cache, .. } = self.config;
        self.cache_projections(x, layer, context);

        let mut groups = LatentReads::default();
        let mut entry_rows = Vec::new();
        let mut first_positions = Vec::new();
        for sequence in &context.batch.sequences {
            let positions = sequence.positions();
            for group in positions.start / rate..positions.end / rate {
                self.push_group(sequence, group, &mut groups);
                entry_rows.push(self.entry_row(sequence, group));
                first_positions.push((sequence, group * rate));
            }
        }
        if entry_rows.is_empty() {
            return;
        }

        let backend = context.backend;
        let pooled = context.cache.row_cache(layer, first_cache).pool(&groups);
        let cos_sin = backend.upload(self.rope.table_at(first_positions), self.rope.rotary_dim());
        let rotation = TrailingRope { head_dim, norm_epsilon: None, is_inverse: false };
        let entries = backend.trailing_rope(self.norm.forward(pooled, backend), cos_sin, rotation);
        context.cache.row_cache(layer, self.entry_cache()).write(&entry_rows, entries);
    }

    /// For each token, the entries of all the groups that end with it or before it.
    pub fn visible_entries(&self, batch: &Batch) -> LatentReads {
        let rate = self.config.rate;
        let mut reads = LatentReads::default();
        for sequence in &batch.sequences {
            let first = reads.rows.len();
            reads
                .rows
                .extend((0..sequence.positions().end / rate).map(|group| self.entry_row(sequence, group)));
            reads.tokens.extend(sequence.positions().map(|position| first..first + (position + 1) / rate));
        }
        reads
    }

    fn cache_projections(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) {
        let CompressorConfig { head_dim, rate, first_cache, .. } = self.config;
        let [values, gates] = self.kv_gate_proj.forward_each(x);
        let offsets = Vec::from_iter(context.batch.positions().map(|position| (position % rate) as u32));
        let gates = gates + context.backend.gather_padded(&self.position_bias, &offsets);

        let mut rows = Vec::new();
        for sequence in &context.batch.sequences {
            for position in sequence.positions() {
                rows.extend(
                    (0..self.config.parts()).map(|part| self.projection_row(sequence, position, part)),
                );
            }
        }
        let halves = [values, gates].map(|half| half.reshape([rows.len(), head_dim]));
        context.cache.row_cache(layer, first_cache).write(&rows, Tensor::cat(halves.into(), 1));
    }

    /// Appends the list of the projections that a group's entry is pooled from.
    fn push_group(&self, sequence: &ScheduledSequence, group: usize, groups: &mut LatentReads) {
        let rate = self.config.rate;
        let rows_of = |group: usize, part: usize| {
            (group * rate..(group + 1) * rate)
                .map(move |position| self.projection_row(sequence, position, part))
        };
        let first = groups.rows.len();
        if self.config.overlaps && group > 0 {
            groups.rows.extend(rows_of(group - 1, 0));
        }
        groups.rows.extend(rows_of(group, self.config.parts() - 1));
        groups.tokens.push(first..groups.rows.len());
    }

    fn projection_row(&self, sequence: &ScheduledSequence, position: usize, part: usize) -> u32 {
        window_slot(sequence, position) * self.config.parts() as u32 + part as u32
    }

    fn entry_row(&self, sequence: &ScheduledSequence, group: usize) -> u32 {
        let last_position = (group + 1) * self.config.rate - 1;
        let block = sequence.block_table[last_position / KV_BLOCK_SIZE];
        let index_in_block = last_position % KV_BLOCK_SIZE / self.config.rate;
        block * self.config.entries_per_block() as u32 + index_in_block as u32
    }
}

/// Where a position is in a cache that has a sliding window, counted in tokens.
pub(crate) fn window_slot(sequence: &ScheduledSequence, position: usize) -> u32 {
    let has_own_table = !sequence.window_block_table.is_empty();
    let block_table = if has_own_table { &sequence.window_block_table } else { &sequence.block_table };
    block_table[position / KV_BLOCK_SIZE] * KV_BLOCK_SIZE as u32 + (position % KV_BLOCK_SIZE) as u32
}
