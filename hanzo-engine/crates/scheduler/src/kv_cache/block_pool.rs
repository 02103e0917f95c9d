//! A pool of numbered blocks, with reference counts, an index of cached blocks, and eviction.
//!
//! A block is in one of three states:
//!
//! | State | `ref_count` | Key | |
//! |---|---|---|---|
//! | Used | Above 0 | If it is full and cached | Held by one sequence, or shared by several |
//! | Evictable | 0 | Yes | Still found by its key, until its number is needed |
//! | Free | 0 | No | Holds nothing of value |
//!
//! The pool starts empty and creates blocks on demand, up to its capacity. The model runner grows its tensors to match, so
//! memory follows use.
//!
//! Eviction is LRU with a bonus. The block with the earliest *expiry* goes first: the time when it was freed, plus its
//! `retention`. Time is counted in blocks computed, so a long prompt outlasts many short ones, but not for ever.
//!
//! Recurrent state slots are managed by the same code, with one slot as a block.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

/// The pool is at its capacity, and every block is used.
#[derive(Debug)]
pub(crate) struct OutOfBlocks;

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolConfig {
    pub capacity: usize,
    /// While more blocks than this are evictable, the pool evicts instead of growing.
    pub max_cached_blocks: usize,
    /// The pool also evicts, instead of growing, a block that was freed more than this many sequences ago. With zero,
    /// no block is ever cached.
    pub max_cached_sequences: usize,
}

/// Logical time.
#[derive(Clone, Copy, Default)]
struct Clock {
    sequences_ended: u64,
    blocks_computed: u64,
    /// Counts calls of `free`, so it orders blocks that are otherwise equal.
    frees: u64,
}

struct Block<Key> {
    ref_count: usize,
    key: Option<Key>,
    /// How much longer than plain LRU this block is kept, in blocks computed.
    retention: u64,
    /// When it last became evictable.
    freed_at: Clock,
}

impl<Key> Block<Key> {
    fn is_evictable(&self) -> bool {
        self.ref_count == 0 && self.key.is_some()
    }

    /// Its place in the order of eviction.
    fn expiry(&self) -> (u64, u64) {
        (self.freed_at.blocks_computed + self.retention, self.freed_at.frees)
    }
}

pub(super) struct BlockPool<Key> {
    config: PoolConfig,
    /// Every block that has been created, indexed by its id.
    blocks: Vec<Block<Key>>,
    free_blocks: Vec<u32>,
    /// The evictable blocks, in the order in which they were freed.
    evictable_by_age: BTreeMap<u64, u32>,
    /// The evictable blocks, in order of expiry.
    evictable_by_expiry: BTreeMap<(u64, u64), u32>,
    /// Every block that has a key, whether used or evictable.
    cached_blocks: HashMap<Key, u32>,
    clock: Clock,
}

impl<Key: Clone + Eq + Hash> BlockPool<Key> {
    pub fn new(config: PoolConfig) -> Self {
        Self {
            config,
            blocks: Vec::new(),
            free_blocks: Vec::new(),
            evictable_by_age: BTreeMap::new(),
            evictable_by_expiry: BTreeMap::new(),
            cached_blocks: HashMap::new(),
            clock: Clock::default(),
        }
    }

    /// Returns a block with no key and a `ref_count` of 1.
    pub fn allocate(&mut self) -> Result<u32, OutOfBlocks> {
        let id = if let Some(id) = self.free_blocks.pop() {
            id
        } else if let Some(id) = self.stale_block() {
            id
        } else if self.may_grow() {
            self.create_block()
        } else {
            *self.evictable_by_expiry.values().next().ok_or(OutOfBlocks)?
        };
        self.acquire(id);
        self.remove_key(id);
        self.blocks[id as usize].retention = 0;
        Ok(id)
    }

    /// The oldest evictable block, if more than `max_cached_sequences` have ended since it was freed.
    fn stale_block(&self) -> Option<u32> {
        let oldest = *self.evictable_by_age.values().next()?;
        let age = self.clock.sequences_ended - self.blocks[oldest as usize].freed_at.sequences_ended;
        (age > self.config.max_cached_sequences as u64).then_some(oldest)
    }

    fn may_grow(&self) -> bool {
        self.blocks.len() < self.config.capacity
            && self.evictable_by_age.len() <= self.config.max_cached_blocks
    }

    fn create_block(&mut self) -> u32 {
        self.blocks.push(Block { ref_count: 0, key: None, retention: 0, freed_at: self.clock });
        self.blocks.len() as u32 - 1
    }

    /// Adds a reference to a block, which protects it from eviction.
    pub fn acquire(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        if block.is_evictable() {
            self.evictable_by_age.remove(&block.freed_at.frees);
            self.evictable_by_expiry.remove(&block.expiry());
        }
        block.ref_count += 1;
    }

    /// Drops a reference to a block. Of blocks with equal retention, the one freed first is evicted first.
    pub fn free(&mut self, id: u32) {
        self.clock.frees += 1;
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.is_evictable() {
            block.freed_at = self.clock;
            self.evictable_by_age.insert(block.freed_at.frees, id);
            self.evictable_by_expiry.insert(block.expiry(), id);
        } else if block.ref_count == 0 {
            self.free_blocks.push(id);
        }
    }

    /// Raises the retention of a used block to at least `retention`.
    ///
    /// Retention never falls while a block keeps its contents. So a block is kept at least as long as the blocks that
    /// follow it in any sequence, which are of no use without it.
    pub fn raise_retention(&mut self, id: u32, retention: u64) {
        let block = &mut self.blocks[id as usize];
        debug_assert!(block.ref_count > 0, "an evictable block is indexed by its retention");
        block.retention = block.retention.max(retention);
    }

    pub fn free_with_retention(&mut self, id: u32, retention: u64) {
        self.raise_retention(id, retention);
        self.free(id);
    }

    /// Makes a used block findable by `key`. Returns false, and leaves the block without a key, if prefix caching is
    /// off or another block has that key.
    pub fn cache_block(&mut self, id: u32, key: Key) -> bool {
        if self.config.max_cached_sequences == 0 || self.cached_blocks.contains_key(&key) {
            return false;
        }
        self.blocks[id as usize].key = Some(key.clone());
        self.cached_blocks.insert(key, id);
        true
    }

    pub fn get_cached_block(&self, key: &Key) -> Option<u32> {
        self.cached_blocks.get(key).copied()
    }

    /// Evicts the block that has `key` at once, unless it is used.
    pub fn evict(&mut self, key: &Key) {
        if let Some(id) = self.get_cached_block(key)
            && self.blocks[id as usize].is_evictable()
        {
            self.acquire(id);
            self.remove_key(id);
            self.free(id);
        }
    }

    fn remove_key(&mut self, id: u32) {
        if let Some(key) = self.blocks[id as usize].key.take() {
            self.cached_blocks.remove(&key);
        }
    }

    /// Ages every evictable block by one sequence, which computed `blocks_computed` blocks.
    pub fn record_sequence_end(&mut self, blocks_computed: usize) {
        self.clock.sequences_ended += 1;
        self.clock.blocks_computed += blocks_computed as u64;
    }

    /// Whether a sequence can hold `num_blocks` blocks, counting its cache hits `hits` among them.
    pub fn has_room(&self, hits: &[u32], num_blocks: usize) -> bool {
        let num_shared = hits.iter().filter(|&&id| self.blocks[id as usize].ref_count > 0).count();
        num_blocks.saturating_sub(num_shared) <= self.config.capacity - self.num_used()
    }

    /// Whether the block has one holder and no key, so that the holder may overwrite it.
    pub fn is_exclusive(&self, id: u32) -> bool {
        let block = &self.blocks[id as usize];
        block.ref_count == 1 && block.key.is_none()
    }

    /// How many blocks exist. Every id is below this.
    pub fn num_created(&self) -> usize {
        self.blocks.len()
    }

    pub fn num_used(&self) -> usize {
        self.blocks.len() - self.free_blocks.len() - self.evictable_by_age.len()
    }

    /// Changes the capacity, and deletes the blocks whose ids are beyond it. None of those may be used.
    pub fn set_capacity(&mut self, capacity: usize) {
        for id in capacity..self.blocks.len() {
            assert_eq!(self.blocks[id].ref_count, 0, "a block in use cannot be deleted");
            self.acquire(id as u32);
            self.remove_key(id as u32);
        }
        self.blocks.truncate(capacity);
        self.free_blocks.retain(|&id| (id as usize) < capacity);
        self.config.capacity = capacity;
    }

    /// Checks the reference counts and the indexes against `references`, which has an id for each reference held.
    #[cfg(test)]
    pub fn audit(&self, references: impl Iterator<Item = u32>) {
        let references: Vec<u32> = references.collect();
        assert!(self.blocks.len() <= self.config.capacity);
        for (id, block) in (0..).zip(&self.blocks) {
            assert_eq!(block.ref_count, references.iter().filter(|&&held| held == id).count());
            let unused = self.free_blocks.iter().chain(self.evictable_by_age.values());
            assert_eq!(unused.filter(|&&unused| unused == id).count(), usize::from(block.ref_count == 0));
            if block.is_evictable() {
                assert_eq!(self.evictable_by_expiry[&block.expiry()], id);
            }
            if let Some(key) = &block.key {
                assert_eq!(self.cached_blocks[key], id);
            }
        }
        assert_eq!(self.evictable_by_expiry.len(), self.evictable_by_age.len());
        assert_eq!(self.cached_blocks.len(), self.blocks.iter().filter(|block| block.key.is_some()).count());
    }
}
