//! What the prefix cache keeps, what it evicts, and what it saves to disk.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::multimodal::Digest;

use super::{add_text, new_scheduler, prefill, run_step, test_config, with_image};
use crate::{PrefixStore, Scheduler, SchedulerConfig};

#[test]
fn a_long_prompt_outlasts_short_ones_in_a_full_cache_but_not_for_ever() {
    let cached_after = |short_prompts: u32| {
        let mut config = test_config(10_000, usize::MAX, 2000);
        config.max_cached.blocks = 80;
        let mut scheduler = Scheduler::new(config);
        prefill(&mut scheduler, vec![0; 1071]);
        for prompt in 1..=short_prompts {
            prefill(&mut scheduler, vec![prompt; 33]);
        }
        assert!(scheduler.cache_allocated().blocks <= 80 + 3);
        prefill(&mut scheduler, vec![0; 1071])
    };
    assert_eq!([40, 400].map(cached_after), [1056, 0]);
}

#[test]
fn a_prompt_that_came_back_outlasts_a_later_one_that_did_not() {
    let mut scheduler = new_scheduler(25, usize::MAX, 1000);
    for prompt in [1, 1, 2, 3] {
        prefill(&mut scheduler, vec![prompt; 161]);
    }
    assert_eq!(prefill(&mut scheduler, vec![1; 161]), 160);
    assert!(prefill(&mut scheduler, vec![2; 161]) < 160);
}

#[test]
fn a_hit_is_a_multiple_of_prefix_match_blocks() {
    let mut scheduler =
        Scheduler::new(SchedulerConfig { prefix_match_blocks: 4, ..test_config(100, 1, 1000) });
    assert_eq!([120, 120].map(|len| prefill(&mut scheduler, vec![1; len])), [0, 64]);
}

#[test]
fn old_prefixes_are_evicted_before_the_cache_grows() {
    let mut scheduler = new_scheduler(10_000, 3, 1000);
    for prompt in 0..100 {
        assert_eq!(prefill(&mut scheduler, vec![prompt; 33]), 0);
    }
    assert!(scheduler.cache_allocated().blocks <= 4 * 3);
    assert_eq!(prefill(&mut scheduler, vec![97; 33]), 32);
    assert_eq!(prefill(&mut scheduler, vec![99; 32]), 16);
    assert_eq!(prefill(&mut scheduler, vec![5; 33]), 0);
}

fn recurrent_scheduler(state_slots: usize) -> Scheduler {
    let mut config = SchedulerConfig { is_recurrent: true, ..test_config(1000, usize::MAX, 2000) };
    config.capacity.state_slots = state_slots;
    Scheduler::new(config)
}

#[test]
fn a_checkpoint_is_kept_where_two_prompts_parted() {
    let mut scheduler = recurrent_scheduler(100);
    let cached = [2, 3, 4].map(|ending| prefill(&mut scheduler, [vec![1; 64], vec![ending; 100]].concat()));
    assert_eq!(cached, [0, 0, 64]);
}

#[test]
fn a_long_prompts_checkpoint_outlasts_those_of_short_ones() {
    let mut scheduler = recurrent_scheduler(6);
    prefill(&mut scheduler, vec![0; 1071]);
    for prompt in 1..=20 {
        prefill(&mut scheduler, vec![prompt; 33]);
    }
    assert_eq!(prefill(&mut scheduler, vec![0; 1071]), 1040);
}

#[test]
fn a_generation_keeps_only_its_latest_checkpoint() {
    let mut scheduler = recurrent_scheduler(100);
    add_text(&mut scheduler, 0, 0, vec![1, 2]);
    for _ in 0..200 {
        run_step(&mut scheduler);
    }
    scheduler.remove(0);
    assert!(scheduler.cache_allocated().state_slots <= 3);
    assert_eq!(prefill(&mut scheduler, [vec![1, 2], vec![9; 200]].concat()), 192);
}

#[test]
fn the_draft_model_does_not_compute_a_cached_prefix_again() {
    let mut scheduler = new_scheduler(100, 1, 1000);
    let drafted_from = [0, 1].map(|id| {
        add_text(&mut scheduler, id, id, vec![1; 100]);
        run_step(&mut scheduler);
        let draft = scheduler.schedule_draft([id], 1000);
        scheduler.commit_draft(&draft);
        scheduler.remove(id);
        draft.sequences[0].start
    });
    assert_eq!(drafted_from, [0, 96]);
}

/// A store that has nothing, and remembers what it was given.
#[derive(Default)]
struct SavedKeys(BTreeSet<Digest>);

impl PrefixStore for SavedKeys {
    fn touch(&mut self, _: &Digest, _: SystemTime) -> bool {
        false
    }

    fn save(&mut self, key: &Digest, _: &CacheEntries, _: SystemTime) {
        self.0.insert(*key);
    }

    fn restore(&mut self, _: &Digest, _: &CacheEntries, _: CacheSizes) -> bool {
        false
    }
}

#[test]
fn only_long_prompts_are_saved_and_their_keys_tell_images_and_ropes_apart() {
    let keys = |len: usize, image: u8| {
        let mut scheduler =
            Scheduler::new(SchedulerConfig { long_rope_threshold: 400, ..test_config(100, 1, 1000) });
        let mut store = SavedKeys::default();
        scheduler.add_sequence(0, 0, vec![1; len], with_image(image), false);
        scheduler.enable_disk_cache(0, &[0; 32]);
        scheduler.restore_from_disk(&mut store);
        run_step(&mut scheduler);
        scheduler.save_to_disk(&mut store);
        store.0
    };
    let usual = keys(300, 1);
    assert_eq!([keys(256, 1).len(), usual.len()], [0, 18]);
    assert!(usual.is_subset(&keys(400, 1)));
    assert!(usual.is_disjoint(&keys(401, 1)) && usual.is_disjoint(&keys(300, 2)));
}
