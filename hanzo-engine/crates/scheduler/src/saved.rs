//! The prefix cache's second level, which outlasts the process.
//!
//! Each page of a long prompt is saved under a hash of all that it was computed from. At the prompt's marks, so are the
//! window pages and the snapshot with which to go on. What is restored becomes ordinary idle entries, which the sequence then finds.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use hanzo_engine_core::batch::{CacheEntries, CacheSizes, RequestId};
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::Scheduler;
use crate::pages::{Contents, PrefixId};
use crate::sequence::{Pools, Sequence};

/// Shorter prompts are quick to compute, and would only push longer ones out.
const MIN_PAGES: usize = 256 / KV_BLOCK_SIZE;

/// Where entries are saved.
pub trait PrefixStore {
    /// Records that an entry was used, and returns whether it is there.
    fn touch(&mut self, key: &Digest, used: SystemTime) -> bool;

    fn save(&mut self, key: &Digest, entries: &CacheEntries, used: SystemTime);

    /// Returns whether it could. Every number is below `counts`.
    fn restore(&mut self, key: &Digest, entries: &CacheEntries, counts: CacheSizes) -> bool;
}

/// What a sequence's prompt is called on a shelf.
pub(super) struct Chain {
    /// For each number of whole pages, from zero.
    keys: Vec<Digest>,
    made: SystemTime,
    /// Until it is, the sequence does not start.
    pub is_looked_up: bool,
    /// How many pages have been offered to the shelf.
    saved: usize,
}

impl Chain {
    fn resumption_key(&self, pages: usize) -> Digest {
        blake3::keyed_hash(&self.keys[pages], b"resumption").into()
    }

    /// A page is of no use without those before it, so it counts as older than they are.
    fn used(&self, pages: usize) -> SystemTime {
        self.made - Duration::from_micros(pages as u64)
    }
}

fn key_after(before: &Digest, Contents { tokens, tiles, .. }: Contents) -> Digest {
    let mut hasher = blake3::Hasher::new_keyed(before);
    hasher.update(tokens.map(u32::to_le_bytes).as_flattened());
    for (start, digest) in tiles {
        hasher.update(&(start as u64).to_le_bytes()).update(&digest);
    }
    hasher.finalize().into()
}

impl Scheduler {
    /// Lets the sequence that has just been added to `request` use a shelf. `model` stands for all that its results depend on.
    pub fn link(&mut self, request: RequestId, model: &Digest) {
        let Some(sequence) = self.waiting.get_mut(&request).and_then(VecDeque::back_mut) else { return };
        let pages = sequence.wanted_from / KV_BLOCK_SIZE;
        if pages < MIN_PAGES {
            return;
        }
        let mut root = blake3::Hasher::new_keyed(model);
        root.update(&[(sequence.tokens.len() > self.pools.limits.long_rope_threshold).into()]);
        sequence.outline.adapters.iter().for_each(|adapter| _ = root.update(&adapter.digest));
        let mut keys = vec![root.finalize().into()];
        (0..pages).for_each(|page| keys.push(key_after(&keys[page], sequence.contents(page))));
        sequence.chain = Some(Chain { keys, made: SystemTime::now(), is_looked_up: false, saved: 0 });
    }

    /// Brings back what the shelf has for the sequence that is next to start.
    pub fn restore(&mut self, shelf: &mut impl PrefixStore) {
        let Some(request) = self.next_to_start(self.budget()).map(|next| next.request) else { return };
        let Some(sequence) = self.waiting.get_mut(&request).and_then(VecDeque::front_mut) else { return };
        if let Some(mut chain) = sequence.chain.take_if(|chain| !chain.is_looked_up) {
            self.pools.restore(sequence, &chain, shelf);
            chain.is_looked_up = true;
            sequence.chain = Some(chain);
        }
    }

    /// Shelves what the running prompts have computed, or found in memory.
    pub fn save(&mut self, shelf: &mut impl PrefixStore) {
        for Sequence { chain, computed, cached, pages, prefixes, marks, .. } in &mut self.running {
            let Some(own) = chain else { continue };
            let done = (*computed / KV_BLOCK_SIZE).min(own.keys.len() - 1);
            for count in own.saved + 1..=done {
                // What had to be computed is written even if a file has its name. Restoring stopped before that file, at
                // one that was torn or missing, and whatever did that may have torn this one too.
                let was_computed = count * KV_BLOCK_SIZE > cached.unwrap_or(0);
                let mut offer = |key: &Digest, entries: CacheEntries| {
                    if was_computed || !shelf.touch(key, own.used(count)) {
                        shelf.save(key, &entries, own.used(count));
                    }
                };
                offer(
                    &own.keys[count],
                    CacheEntries { blocks: vec![pages[count - 1]], ..CacheEntries::default() },
                );
                if self.pools.needs_resumption()
                    && marks.contains(&count)
                    && let Some((window_pages, snapshot)) = self.pools.find_resumption(&prefixes[..=count])
                {
                    let states = Vec::from_iter(snapshot);
                    offer(
                        &own.resumption_key(count),
                        CacheEntries {
                            window_blocks: window_pages,
                            state_slots: states,
                            ..CacheEntries::default()
                        },
                    );
                }
            }
            own.saved = own.saved.max(done);
            chain.take_if(|chain| chain.saved + 1 == chain.keys.len());
        }
    }
}

impl Pools {
    fn needs_resumption(&self) -> bool {
        self.limits.is_recurrent || self.limits.sliding_window.is_some()
    }

    fn restore(&mut self, sequence: &Sequence, chain: &Chain, shelf: &mut impl PrefixStore) {
        let empty = PrefixId::empty(sequence.tokens.len() > self.limits.long_rope_threshold);
        let contents = (0..chain.keys.len() - 1).map(|page| sequence.contents(page));
        let (mut pages, mut prefixes) = self.pages.find(empty, contents);
        let later = pages.len() + 1..chain.keys.len();
        let known = pages.len()
            + later.take_while(|&count| shelf.touch(&chain.keys[count], chain.used(count))).count();
        let is_in_memory =
            |count| prefixes.get(..=count).is_some_and(|own| self.find_resumption(own).is_some());
        let mut blocks =
            (0..=known).rev().filter(|count| count.is_multiple_of(self.limits.prefix_match_blocks));
        let target = blocks.find(|&count| {
            !self.needs_resumption()
                || is_in_memory(count)
                || shelf.touch(&chain.resumption_key(count), chain.used(count))
        });
        let Some(target) = target.filter(|&count| !is_in_memory(count)) else { return };

        pages.iter().for_each(|&page| _ = self.pages.pool.hold(page));
        for index in pages.len()..target {
            let Some(page) = self.pages.allocate() else { break };
            pages.push(page);
            let entries = CacheEntries { blocks: vec![page], ..CacheEntries::default() };
            if !shelf.restore(&chain.keys[index + 1], &entries, self.created()) {
                break;
            }
            prefixes.push(self.pages.publish(page, prefixes[index], sequence.contents(index)));
        }
        if let Some(prefixes) = prefixes.get(..=target).filter(|_| self.needs_resumption()) {
            self.restore_resumption(&chain.resumption_key(target), prefixes, sequence.worth(), shelf);
        }
        for page in pages.into_iter().rev() {
            self.pages.pool.raise_worth(page, sequence.worth());
            self.pages.pool.release(page);
        }
    }

    fn restore_resumption(
        &mut self,
        key: &Digest,
        prefixes: &[PrefixId],
        worth: u64,
        shelf: &mut impl PrefixStore,
    ) {
        let pages = prefixes.len() - 1;
        let in_window = &prefixes[self.first_in_window(pages) + 1..];
        let at_end = &prefixes[pages..][..self.limits.is_recurrent.into()];
        let entries = CacheEntries {
            window_blocks: in_window.iter().map_while(|_| self.window_pages.allocate()).collect(),
            state_slots: at_end.iter().map_while(|_| self.states.allocate()).collect(),
            ..CacheEntries::default()
        };
        let is_restored = (entries.window_blocks.len(), entries.state_slots.len())
            == (in_window.len(), at_end.len())
            && shelf.restore(key, &entries, self.created());
        for (pool, numbers, prefixes) in [
            (&mut self.window_pages, entries.window_blocks, in_window),
            (&mut self.states, entries.state_slots, at_end),
        ] {
            for (number, &prefix) in numbers.into_iter().zip(prefixes) {
                if is_restored {
                    pool.publish(number, prefix);
                    pool.raise_worth(number, worth);
                }
                pool.release(number);
            }
        }
    }
}
