//! The prefix cache: the blocks of the full-attention layers, found by what they were computed from.
//!
//! vLLM keys a block by a hash of its tokens and of its parent's hash. Here the key is the tokens themselves and the
//! parent's [`PrefixId`], so no two texts can collide. The cached blocks thus form a trie, with one block on each edge.

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::block_pool::{BlockPool, OutOfBlocks, PoolConfig};
use crate::sequence::Sequence;

/// Identifies one exact run of full blocks from the start of a sequence. Ids are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PrefixId(u64);

impl PrefixId {
    const SHORT_ROPE_ROOT: Self = Self(0);
    const LONG_ROPE_ROOT: Self = Self(1);

    /// The prefix of no blocks. LongRoPE changes every key from the first token on, so it has a trie of its own.
    fn root(uses_long_rope: bool) -> Self {
        if uses_long_rope { Self::LONG_ROPE_ROOT } else { Self::SHORT_ROPE_ROOT }
    }
}

/// What one block is computed from, other than the blocks before it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct BlockContents {
    pub tokens: [u32; KV_BLOCK_SIZE],
    /// The position and the digest of each image or audio item that these tokens depend on.
    pub multimodal_items: Vec<(usize, Digest)>,
    adapter_ids: Vec<u64>,
}

impl BlockContents {
    /// The contents of the sequence's block number `index`, which must be full.
    pub fn new(sequence: &Sequence, index: usize) -> Self {
        let positions = index * KV_BLOCK_SIZE..(index + 1) * KV_BLOCK_SIZE;
        Self {
            tokens: sequence.tokens.as_chunks().0[index],
            multimodal_items: sequence.metadata.item_digests(positions).collect(),
            adapter_ids: sequence.metadata.adapter_ids().collect(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct BlockKey {
    parent: PrefixId,
    contents: BlockContents,
}

#[derive(Clone, Copy, Default)]
struct BlockInfo {
    /// The prefix that ends with this block, once it is full.
    prefix_id: PrefixId,
    /// Whether the block of the same id in the draft model's cache is computed too.
    has_draft_kv: bool,
}

/// The leading blocks of a sequence that are in the prefix cache.
pub(super) struct PrefixMatch {
    pub blocks: Vec<u32>,
    /// `prefix_ids[n]` identifies the first `n` blocks, so this is one longer than `blocks`.
    pub prefix_ids: Vec<PrefixId>,
}

pub(super) struct PrefixCache {
    pub pool: BlockPool<BlockKey>,
    /// Indexed by block id.
    infos: Vec<BlockInfo>,
    last_prefix_id: PrefixId,
}

impl PrefixCache {
    pub fn new(config: PoolConfig) -> Self {
        Self { pool: BlockPool::new(config), infos: Vec::new(), last_prefix_id: PrefixId::LONG_ROPE_ROOT }
    }

    /// The longest run of cached blocks that `sequence` starts with. It takes no references.
    pub fn find_longest_match(&self, sequence: &Sequence, uses_long_rope: bool) -> PrefixMatch {
        let mut parent = PrefixId::root(uses_long_rope);
        let mut matched = PrefixMatch { blocks: Vec::new(), prefix_ids: vec![parent] };
        // A token whose logits are needed must be computed, cached or not.
        for index in 0..sequence.first_output_position / KV_BLOCK_SIZE {
            let key = BlockKey { parent, contents: BlockContents::new(sequence, index) };
            let Some(block) = self.pool.get_cached_block(&key) else { break };
            parent = self.infos[block as usize].prefix_id;
            matched.blocks.push(block);
            matched.prefix_ids.push(parent);
        }
        matched
    }

    pub fn allocate(&mut self) -> Result<u32, OutOfBlocks> {
        let block = self.pool.allocate()?;
        self.infos.resize(self.pool.num_created(), BlockInfo::default());
        self.infos[block as usize] = BlockInfo::default();
        Ok(block)
    }

    /// Caches `block`, which holds `contents` and follows the prefix `parent`. Returns the prefix that ends with it.
    pub fn cache_full_block(&mut self, block: u32, parent: PrefixId, contents: BlockContents) -> PrefixId {
        let key = BlockKey { parent, contents };
        if let Some(duplicate) = self.pool.get_cached_block(&key) {
            // Another sequence computed the same block meanwhile. This one stays uncached, and ends with its sequence.
            return self.infos[duplicate as usize].prefix_id;
        }
        self.pool.cache_block(block, key);
        self.last_prefix_id.0 += 1;
        self.infos[block as usize].prefix_id = self.last_prefix_id;
        self.last_prefix_id
    }

    /// Records that the draft model has computed these blocks.
    pub fn mark_draft_computed(&mut self, blocks: &[u32]) {
        for &block in blocks {
            self.infos[block as usize].has_draft_kv = true;
        }
    }

    /// How many leading blocks of `blocks` the draft model has computed.
    pub fn num_draft_computed(&self, blocks: &[u32]) -> usize {
        blocks.iter().take_while(|&&block| self.infos[block as usize].has_draft_kv).count()
    }
}
