//! One sequence, and the entries of the cache that it holds.
//!
//! Layers with a window and recurrent layers keep too little to resume from any page. What they need is kept for
//! the prefix cache only at a sequence's end and at its marks: the places where a later prompt is likely to branch off.

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_kernels::PAGE_TOKENS;

use super::Limits;
use super::pages::{Contents, Pages, PrefixId};
use super::pool::{Pool, PoolLimits};
use super::saved::Chain;
use super::trail::{States, Trail};
use crate::step::{Outline, RequestId, SequenceId, Shares};

/// A template may write this many of a prompt's last tokens differently once their turn has been answered.
const OPENING_TOKENS: usize = 16;
/// A finished sequence's entries outlast this many pages of other work for each page that it has.
const WORTH_PER_PAGE: usize = 4;

pub(super) struct Pools {
    pub limits: Limits,
    pub pages: Pages,
    /// Each is keyed by the prefix that ends with it.
    pub window_pages: Pool<PrefixId>,
    pub states: States,
    pub draft_states: States,
}

impl Pools {
    pub fn new(limits: Limits) -> Self {
        let of = |share: fn(Shares) -> usize| PoolLimits {
            capacity: share(limits.capacity),
            cached_sequences: limits.cached_sequences,
            cached_entries: share(limits.cached),
        };
        let (pages, window_pages) = (Pages::new(of(|all| all.pages)), Pool::new(of(|all| all.window_pages)));
        let [states, draft_states] = [(); 2].map(|()| Pool::new(of(|all| all.states)));
        Self { limits, pages, window_pages, states, draft_states }
    }

    pub fn created(&self) -> Shares {
        Shares {
            pages: self.pages.pool.created(),
            window_pages: self.window_pages.created(),
            states: self.states.created(),
        }
    }

    /// No sequence may hold an entry beyond the new capacity.
    pub fn set_capacity(&mut self, capacity: Shares) {
        self.limits.capacity = capacity;
        self.pages.pool.set_capacity(capacity.pages);
        self.window_pages.set_capacity(capacity.window_pages);
        self.states.set_capacity(capacity.states);
        self.draft_states.set_capacity(capacity.states);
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
            .window
            .map_or(pages, |window| (pages * PAGE_TOKENS + 1).saturating_sub(window) / PAGE_TOKENS)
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
    pub outline: Arc<Outline>,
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
        outline: Arc<Outline>,
        wanted_from: usize,
        pages_per_block: usize,
    ) -> Self {
        let marks = [outline.preamble, tokens.len().saturating_sub(OPENING_TOKENS)];
        let marks = marks.map(|position| position / PAGE_TOKENS / pages_per_block * pages_per_block).into();
        Self { id, request, tokens, outline, wanted_from, marks, ..Self::default() }
    }

    /// How many of its known tokens are still to be computed.
    pub fn gap(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// What its entries are worth to the prefix cache. A longer prompt costs more to compute again, and the part
    /// that was found in the cache counts twice, since what has come back once is likely to come back again.
    pub fn worth(&self) -> u64 {
        (WORTH_PER_PAGE * (self.tokens.len() + self.cached.unwrap_or(0)) / PAGE_TOKENS) as u64
    }

    /// False until the disk prefix cache has been asked for its prompt.
    pub fn is_looked_up(&self) -> bool {
        self.chain.as_ref().is_none_or(|chain| chain.is_looked_up)
    }

    pub fn contents(&self, page: usize) -> Contents {
        let tiles = self.outline.tiles_for(page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS);
        Contents {
            tokens: self.tokens.as_chunks().0[page],
            tiles: tiles.map(|(start, tile)| (*start, tile.digest)).collect(),
            adapters: self.outline.adapters.iter().map(|adapter| adapter.id).collect(),
        }
    }

    /// Takes what the prefix cache has of its tokens, and room for the rest. If they do not all fit, it takes nothing.
    pub fn start(&mut self, pools: &mut Pools) -> Option<()> {
        let (limits, needed) = (pools.limits, self.tokens.len().div_ceil(PAGE_TOKENS));
        self.is_long = self.tokens.len() > limits.long_after;
        // A token whose logits are needed must be computed.
        let reusable = (0..self.wanted_from / PAGE_TOKENS).map(|page| self.contents(page));
        let (found, prefixes) = pools.pages.find(PrefixId::empty(self.is_long), reusable);
        let mut blocks =
            (0..=found.len() / limits.pages_per_block).rev().map(|blocks| blocks * limits.pages_per_block);
        let (hits, (window, snapshot)) =
            blocks.find_map(|hits| Some((hits, pools.find_resumption(&prefixes[..=hits])?)))?;
        let slid = pools.first_in_window(hits);
        let fits = pools.pages.pool.has_room(&found[..hits], needed)
            && (limits.window.is_none()
                || pools.window_pages.has_room(&window, (needed - slid).min(limits.window_pages)))
            && (!limits.is_recurrent
                || pools.states.has_room(snapshot.as_slice(), 1 + snapshot.iter().len()));
        fits.then_some(())?;

        self.pages = found[..hits].iter().map(|&page| pools.pages.pool.hold(page)).collect();
        if limits.window.is_some() {
            let held = window.into_iter().map(|page| pools.window_pages.hold(page));
            (self.window_pages, self.slid) = (std::iter::repeat_n(0, slid).chain(held).collect(), slid);
        }
        self.trail = Trail::from(snapshot.map(|slot| pools.states.hold(slot)));
        (self.computed, self.prefixes) = (hits * PAGE_TOKENS, prefixes[..=hits].to_vec());
        self.marks.extend([hits, found.len() - found.len() % limits.pages_per_block]);
        self.drafted =
            if limits.has_recurrent_draft { 0 } else { pools.pages.count_drafted(&self.pages) * PAGE_TOKENS };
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
        while self.pages.len() * PAGE_TOKENS < self.tokens.len() + self.guesses.len() + more {
            self.pages.push(pools.pages.allocate()?);
        }
        if pools.limits.window.is_some() {
            let known = self
                .outline
                .next_break(self.computed.saturating_add(pools.limits.prefill_chunk))
                .min(self.tokens.len());
            while self.window_pages.len() * PAGE_TOKENS < known + self.guesses.len() + more {
                self.window_pages.push(pools.window_pages.allocate()?);
            }
        }
        if pools.limits.is_recurrent { self.trail.reserve(&mut pools.states) } else { Some(()) }
    }

    pub fn advance_to(&mut self, computed: usize, pools: &mut Pools) {
        for index in self.computed / PAGE_TOKENS..computed / PAGE_TOKENS {
            let prefix = pools.pages.publish(self.pages[index], self.prefixes[index], self.contents(index));
            self.window_pages.get(index).map(|&page| pools.window_pages.publish(page, prefix));
            self.prefixes.push(prefix);
        }
        (self.computed, self.wanted_from) = (computed, self.wanted_from.max(computed));
        self.slide(pools);
        while let Some((position, slot)) = self.trail.advance(computed, &mut pools.states) {
            let (pages, prefix) = (position / PAGE_TOKENS, self.prefixes[position / PAGE_TOKENS]);
            let is_block_end = position.is_multiple_of(PAGE_TOKENS * pools.limits.pages_per_block);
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
        while self.slid < pools.first_in_window(self.computed / PAGE_TOKENS).min(self.window_pages.len()) {
            pools.window_pages.raise_worth(self.window_pages[self.slid], self.worth());
            pools.window_pages.release(self.window_pages[self.slid]);
            if !self.marks.iter().any(|&mark| (pools.first_in_window(mark)..mark).contains(&self.slid)) {
                pools.window_pages.discard(&self.prefixes[self.slid + 1]);
            }
            self.slid += 1;
        }
    }

    pub fn release(&mut self, pools: &mut Pools) {
        pools.pages.mark_drafted(&self.pages[..self.drafted.min(self.computed) / PAGE_TOKENS]);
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
        pools.age(self.computed.saturating_sub(self.cached.unwrap_or(0)).div_ceil(PAGE_TOKENS));
        self.guesses.clear();
    }
}
