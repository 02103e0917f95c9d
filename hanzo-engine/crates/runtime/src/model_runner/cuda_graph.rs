//! Runs decoding steps as CUDA graphs, in a few sizes of batch.
//!
//! A graph is for one shape of batch. As requests come and go, a batch takes every size in turn, so it is padded up
//! to the next *bucket* with dummy sequences. They write to a block and a slot that the scheduler has not created yet.

use hanzo_engine_backend::{BatchOutput, GraphStep};
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::{Batch, CacheSizes, ScheduledSequence};
use hanzo_engine_layers::{BatchTables, ForwardContext, TableKeys};
use hanzo_engine_types::{StateSegment, TopKRequest};

use super::{ModelRunner, run_model};

/// Buckets are the powers of two up to this size, and then its multiples.
const BUCKET_STEP: usize = 8;

impl ModelRunner {
    /// The batch's logits from a CUDA graph, which is captured if need be. `None` if the batch must run eagerly.
    ///
    /// The batch must need the logits of every token, and must have no multimodal input and no adapter.
    pub(super) fn run_cuda_graph(
        &mut self,
        batch: &Batch,
        top_k: Option<&TopKRequest>,
    ) -> Result<Option<BatchOutput>> {
        if self.cuda_graphs.is_none() || !self.model.backbone.supports_cuda_graph(batch) {
            return Ok(None);
        }
        // A cache that has no room for the dummies leaves the batch as it is.
        let padded = padded_to_bucket(batch).filter(|padded| self.grow_cache(padded.cache_sizes).is_ok());
        let Some(cuda_graphs) = &mut self.cuda_graphs else { return Ok(None) };
        let output_rows = batch.tokens.len();
        let batch = padded.as_ref().unwrap_or(batch);
        let keys = &self.table_keys;
        let step = GraphStep {
            batch,
            attention_spans: keys.attention_spans(batch),
            tables: keys.compute(batch),
            top_k,
            output_rows,
            vocab_size: self.model.vocab_size,
        };
        cuda_graphs.run(&step, &mut |uploaded| {
            let mut context = ForwardContext::new(&self.backends, batch, &mut self.cache, Vec::new());
            context.tables = BatchTables { keys: keys.clone(), uploaded };
            // A batch that fails here is run again eagerly, and reports its error there.
            let logits = run_model(&self.model, self.generates, false, &mut context).ok()?.rows;
            // A table that is not among the graph's inputs would never be renewed.
            logits.filter(|_| context.tables.keys == *keys)
        })
    }

    /// Makes the tables that an eager pass has read inputs of all later graphs.
    pub(super) fn add_graph_inputs(&mut self, used: &TableKeys) {
        let Some(cuda_graphs) = &mut self.cuda_graphs else { return };
        let keys = self.table_keys.union(used);
        if keys != self.table_keys {
            self.table_keys = keys;
            cuda_graphs.clear();
        }
    }
}

/// `None` if the batch fills its bucket, or if a sequence has draft tokens.
fn padded_to_bucket(batch: &Batch) -> Option<Batch> {
    let size = batch.sequences.len();
    let bucket = size.next_power_of_two().min(size.next_multiple_of(BUCKET_STEP));
    if bucket == size || batch.tokens.len() > size {
        return None;
    }
    let unused = batch.cache_sizes;
    let has_window_blocks = !batch.sequences[0].window_block_table.is_empty();
    let has_states = !batch.state_segments.is_empty();
    let dummy = ScheduledSequence {
        id: u64::MAX,
        start: 0,
        len: 1,
        preceding_tokens: Vec::new(),
        block_table: vec![unused.blocks as u32],
        window_block_table: Vec::from_iter(has_window_blocks.then_some(unused.window_blocks as u32)),
        uses_long_rope: false,
        num_outputs: 1,
        metadata: Default::default(),
    };
    let mut padded = batch.clone();
    padded.tokens.resize(bucket, 0);
    padded.sequences.resize(bucket, dummy);
    if has_states {
        let segment = StateSegment { len: 1, from: None, to: unused.state_slots as u32 };
        padded.state_segments.extend(std::iter::repeat_n(segment, bucket - size));
    }
    let added =
        CacheSizes { blocks: 1, window_blocks: has_window_blocks.into(), state_slots: has_states.into() };
    padded.cache_sizes = CacheSizes::sum([unused, added]);
    Some(padded)
}
