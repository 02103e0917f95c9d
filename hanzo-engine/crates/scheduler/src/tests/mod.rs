//! The scheduler's tests. None needs a model, since the scheduler deals only in integers.

mod policy;
mod prefix_cache;
mod simulation;

use std::sync::Arc;

use hanzo_engine_core::batch::{CacheSizes, PromptMetadata, RequestId, SequenceId};
use hanzo_engine_core::multimodal::MultimodalItem;

use crate::{Scheduler, SchedulerConfig};

/// The config for a model that has only full attention.
fn test_config(num_blocks: usize, max_cached_sequences: usize, prefill_chunk: usize) -> SchedulerConfig {
    SchedulerConfig {
        max_num_seqs: 4,
        prefill_chunk,
        mixed_prefill_chunk: prefill_chunk.div_ceil(2),
        capacity: CacheSizes { blocks: num_blocks, ..CacheSizes::default() },
        max_cached: CacheSizes { blocks: 1000, window_blocks: 1000, state_slots: 1000 },
        max_cached_sequences,
        prefix_match_blocks: 1,
        sliding_window: None,
        max_window_blocks_per_seq: 0,
        is_recurrent: false,
        has_recurrent_draft: false,
        long_rope_threshold: usize::MAX,
    }
}

fn new_scheduler(num_blocks: usize, max_cached_sequences: usize, prefill_chunk: usize) -> Scheduler {
    Scheduler::new(test_config(num_blocks, max_cached_sequences, prefill_chunk))
}

fn add_text(scheduler: &mut Scheduler, request: RequestId, id: SequenceId, tokens: Vec<u32>) {
    scheduler.add_sequence(request, id, tokens, Arc::default(), false);
}

/// Runs a prompt for one step, removes it, and returns how many of its tokens were cached.
fn prefill(scheduler: &mut Scheduler, tokens: Vec<u32>) -> usize {
    add_text(scheduler, 0, 0, tokens);
    let batch = scheduler.schedule();
    scheduler.commit(&batch);
    let num_cached_tokens = scheduler.num_cached_tokens(0);
    scheduler.remove(0);
    num_cached_tokens
}

/// Runs one step, in which every sequence that has logits samples a 9. Returns each sequence's id and scheduled length.
fn run_step(scheduler: &mut Scheduler) -> Vec<(SequenceId, usize)> {
    let batch = scheduler.schedule();
    scheduler.commit(&batch);
    for sequence in batch.sequences.iter().filter(|sequence| sequence.num_outputs > 0) {
        scheduler.append_token(sequence.id, 9);
    }
    scheduler.audit();
    batch.sequences.iter().map(|sequence| (sequence.id, sequence.len)).collect()
}

/// A prompt whose first four tokens are an image.
fn with_image(digest: u8) -> Arc<PromptMetadata> {
    let image = MultimodalItem { rows: 2, columns: 2, digest: [digest; 32], ..Default::default() };
    Arc::new(PromptMetadata { multimodal_items: vec![(0, Arc::new(image))], ..PromptMetadata::default() })
}
