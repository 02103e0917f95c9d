//! One sequence, and the entries of the cache that it holds.
//!
//! Layers with a window and recurrent layers keep too little to resume from any page. What they need is kept for
//! the prefix cache only at a sequence's end and at its marks: the places where a later prompt is likely to branch off.

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_core::batch::{CacheSizes, PromptMetadata, RequestId, SequenceId};
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::SchedulerConfig;
use crate::pages::{Contents, Pages, PrefixId};
use crate::pool::{Pool, PoolLimits};
use crate::saved::Chain;
use crate::trail::{States, Trail};

/// A template may write this many of a prompt's last tokens differently once their turn has been answered.
const OPENING_TOKENS: usize = 16;
/// A finished sequence's entries outlast this many pages of other work for each page that it has.
const WORTH_PER_PAGE: usize = 4;

pub(super) struct Pools {
    pub limits: SchedulerConfig,
    pub pages: Pages,
    /// Each is keyed by the prefix that ends with it.
    pub window_pages: Pool<PrefixId>,
    pub states: States,
    pub draft_states: States,
}

impl Pools {
    pub fn new(limits: SchedulerConfig) -> Self {
        let of = |share: fn(CacheSizes) -> usize| PoolLimits {
            capacity: share(limits.capacity),
            cached_sequences: limits.max_cached_sequences,
            cached_entries: share(limits.max_cached),
        };
        let (pages, window_pages) =
            (Pages::new(of(|all| all.blocks)), Pool::new(of(|all| all.window_blocks)));
        let [states, draft_states] = [(); 2].map(|()| Pool::new(of(|all| all.state_slots)));
        Self { limits, pages, window_pages, states, draft_states }
    }

    pub fn created(&self) -> CacheSizes {
        CacheSizes {
            blocks: self.pages.pool.created(),
            window_blocks: self.window_pages.created(),
            state_slots: self.states.created(),
        }
    }

    /// No sequence may hold an entry beyond the new capacity.
    pub fn set_capacity(&mut self, capacity: CacheSizes) {
        self.limits.capacity = capacity;
        self.pages.pool.set_capacity(capacity.blocks);
        self.window_pages.set_capacity(capacity.window_blocks);
        self.states.set_capacity(capacity.state_slots);
        self.draft_states.set_capacity(capacity.state_slots);
    }

    fn age(&mut self, pages: usize) {
        self.pages.pool.age(pages);
        self.window_pages.age(pages);
        self.states.age(pages);
        self.draft_states.age(pages);
    }

    /// The first window page that is read after `pages` whole pages.
    pub fn first_in_window(&self, pages: usize) -> usize {
        self.limits
            .sliding_window
            .map_or(pages, |window| (pages * KV_BLOCK_SIZE + 1).saturating_sub(window) / KV_BLOCK_SIZE)
    }

    /// The window pages and the snapshot with which to go on from the last of `prefixes`, if they are all kept.
    pub fn find_resumption(&self, prefixes: &[PrefixId]) -> Option<(Vec<u32>, Option<u32>)> {
        let pages = prefixes.len() - 1;
        let snapshot = if self.limits.is_recurrent && pages > 0 {
            Some(self.states.find(&prefixes[pages])?)
        } else {
            None
        };
        let window =
            prefixes[self.first_in_window(pages) + 1..].iter().map(|prefix| self.window_pages.find(prefix));
        Some((window.collect::<Option<_>>()?, snapshot))
    }
}

#[derive(Default)]
pub(super) struct Sequence {
    pub id: SequenceId,
    pub request: RequestId,
    pub tokens: Vec<u32>,
    pub outline: Arc<PromptMetadata>,
    pub computed: usize,
    /// How many tokens were already computed when it was first admitted.
    pub cached: Option<usize>,
    /// The first position whose logits are still needed.
    pub wanted_from: usize,
    pub guesses: VecDeque<u32>,
    /// How many of its tokens and guesses the draft model has computed.
    pub drafted: usize,
    pub is_long: bool,
    pub pages: Vec<u32>,
    pub window_pages: Vec<u32>,
    /// How many of the first of those it has given back.
    pub slid: usize,
    pub trail: Trail,
    pub draft_trail: Trail,
    /// What its first whole computed pages hold, for each number of them from zero.
    pub prefixes: Vec<PrefixId>,
    /// In pages.
    pub marks: Vec<usize>,
    /// Its latest snapshot that is not at a mark.
    passing_snapshot: Option<PrefixId>,
    /// While its prompt is being saved.
    pub chain: Option<Chain>,
}

impl Sequence {
    pub fn new(
        request: RequestId,
        id: SequenceId,
        tokens: Vec<u32>,
        outline: Arc<PromptMetadata>,
        wanted_from: usize,
        pages_per_block: usize,
    ) -> Self {
        let marks = [outline.preamble_len, tokens.len().saturating_sub(OPENING_TOKENS)];
        let marks = marks.map(|position| position / KV_BLOCK_SIZE / pages_per_block * pages_per_block).into();
        Self { id, request, tokens, outline, wanted_from, marks, ..Self::default() }
    }

    /// How many of its known tokens are still to be computed.
    pub fn gap(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// What its entries are worth to the prefix cache. A longer prompt costs more to compute again, and the part
    /// that was found in the cache counts twice, since what has come back once is likely to come back again.
    pub fn worth(&self) -> u64 {
        (WORTH_PER_PAGE * (self.tokens.len() + self.cached.unwrap_or(0)) / KV_BLOCK_SIZE) as u64
    }

    /// False until the disk prefix cache has been asked for its prompt.
    pub fn is_looked_up(&self) -> bool {
        self.chain.as_ref().is_none_or(|chain| chain.is_looked_up)
    }

    pub fn contents(&self, page: usize) -> Contents {
        let tiles = self.outline.items_needed_by(page * KV_BLOCK_SIZE..(page + 1) * KV_BLOCK_SIZE);
        Contents {
            tokens: self.tokens.as_chunks().0[page],
            tiles: tiles.map(|(start, tile)| (*start, tile.digest)).collect(),
            adapters: self.outline.adapters.iter().map(|adapter| adapter.id).collect(),
        }
    }

    /// Takes what the prefix cache has of its tokens, and room for the rest. If they do not all fit, it takes nothing.
    pub fn start(&mut self, pools: &mut Pools) -> Option<()> {
        let (limits, needed) = (pools.limits, self.tokens.len().div_ceil(KV_BLOCK_SIZE));
        self.is_long = self.tokens.len() > limits.long_rope_threshold;
        // A token whose logits are needed must be computed.
        let reusable = (0..self.wanted_from / KV_BLOCK_SIZE).map(|page| self.contents(page));
        let (found, prefixes) = pools.pages.find(PrefixId::empty(self.is_long), reusable);
        let mut blocks = (0..=found.len() / limits.prefix_match_blocks)
            .rev()
            .map(|blocks| blocks * limits.prefix_match_blocks);
        let (hits, (window, snapshot)) =
            blocks.find_map(|hits| Some((hits, pools.find_resumption(&prefixes[..=hits])?)))?;
        let slid = pools.first_in_window(hits);
        let fits = pools.pages.pool.has_room(&found[..hits], needed)
            && (limits.sliding_window.is_none()
                || pools
                    .window_pages
                    .has_room(&window, (needed - slid).min(limits.max_window_blocks_per_seq)))
            && (!limits.is_recurrent
                || pools.states.has_room(snapshot.as_slice(), 1 + snapshot.iter().len()));
        fits.then_some(())?;

        self.pages = found[..hits].iter().map(|&page| pools.pages.pool.hold(page)).collect();
        if limits.sliding_window.is_some() {
            let held = window.into_iter().map(|page| pools.window_pages.hold(page));
            (self.window_pages, self.slid) = (std::iter::repeat_n(0, slid).chain(held).collect(), slid);
        }
        self.trail = Trail::from(snapshot.map(|slot| pools.states.hold(slot)));
        (self.computed, self.prefixes) = (hits * KV_BLOCK_SIZE, prefixes[..=hits].to_vec());
        self.marks.extend([hits, found.len() - found.len() % limits.prefix_match_blocks]);
        self.drafted = if limits.has_recurrent_draft {
            0
        } else {
            pools.pages.count_drafted(&self.pages) * KV_BLOCK_SIZE
        };
        self.cached.get_or_insert(self.computed);
        if let Some(slot) = snapshot {
            pools.states.raise_worth(slot, self.worth());
        }
        self.reserve(0, pools).or_else(|| {
            self.release(pools);
            None
        })
    }

    /// Gets room for its tokens, its guesses and `more`. In layers with a window, that is for one step of them.
    pub fn reserve(&mut self, more: usize, pools: &mut Pools) -> Option<()> {
        while self.pages.len() * KV_BLOCK_SIZE < self.tokens.len() + self.guesses.len() + more {
            self.pages.push(pools.pages.allocate()?);
        }
        if pools.limits.sliding_window.is_some() {
            let known = self
                .outline
                .next_chunk_boundary(self.computed.saturating_add(pools.limits.prefill_chunk))
                .min(self.tokens.len());
            while self.window_pages.len() * KV_BLOCK_SIZE < known + self.guesses.len() + more {
                self.window_pages.push(pools.window_pages.allocate()?);
            }
        }
        if pools.limits.is_recurrent { self.trail.reserve(&mut pools.states) } else { Some(()) }
    }

    pub fn advance_to(&mut self, computed: usize, pools: &mut Pools) {
        for index in self.computed / KV_BLOCK_SIZE..computed / KV_BLOCK_SIZE {
            let prefix = pools.pages.publish(self.pages[index], self.prefixes[index], self.contents(index));
            self.window_pages.get(index).map(|&page| pools.window_pages.publish(page, prefix));
            self.prefixes.push(prefix);
        }
        (self.computed, self.wanted_from) = (computed, self.wanted_from.max(computed));
        self.slide(pools);
        while let Some((position, slot)) = self.trail.advance(computed, &mut pools.states) {
            let (pages, prefix) = (position / KV_BLOCK_SIZE, self.prefixes[position / KV_BLOCK_SIZE]);
            let is_block_end = position.is_multiple_of(KV_BLOCK_SIZE * pools.limits.prefix_match_blocks);
            if is_block_end && pools.states.publish(slot, prefix) {
                pools.states.raise_worth(slot, self.worth());
                if !self.marks.contains(&pages) {
                    self.passing_snapshot.replace(prefix).inspect(|older| pools.states.discard(older));
                }
            }
        }
    }

    /// Gives back the pages that its window has left.
    fn slide(&mut self, pools: &mut Pools) {
        while self.slid < pools.first_in_window(self.computed / KV_BLOCK_SIZE).min(self.window_pages.len()) {
            pools.window_pages.raise_worth(self.window_pages[self.slid], self.worth());
            pools.window_pages.release(self.window_pages[self.slid]);
            if !self.marks.iter().any(|&mark| (pools.first_in_window(mark)..mark).contains(&self.slid)) {
                pools.window_pages.discard(&self.prefixes[self.slid + 1]);
            }
            self.slid += 1;
        }
    }

    pub fn release(&mut self, pools: &mut Pools) {
        pools.pages.mark_drafted(&self.pages[..self.drafted.min(self.computed) / KV_BLOCK_SIZE]);
        let worth = self.worth();
        for page in self.pages.drain(..).rev() {
            pools.pages.pool.raise_worth(page, worth);
            pools.pages.pool.release(page);
        }
        for page in self.window_pages.drain(..).skip(self.slid).rev() {
            pools.window_pages.raise_worth(page, worth);
            pools.window_pages.release(page);
        }
        std::mem::take(&mut self.trail).release(&mut pools.states);
        std::mem::take(&mut self.draft_trail).release(&mut pools.draft_states);
        pools.age(self.computed.saturating_sub(self.cached.unwrap_or(0)).div_ceil(KV_BLOCK_SIZE));
        self.guesses.clear();
    }
}
