//! The disk prefix cache: a second level below the one in memory, which outlasts the process.
//!
//! Each full block of a long prompt is saved under a *block hash*, which chains the hash of the blocks before it with
//! its own contents. The checkpoints at the prompt's branch points are saved too. Before a sequence is admitted, what the
//! disk has of it is loaded into ordinary evictable blocks, and admission then finds those like any other cache hit.
//!
//! The hashes name files that users have stored, so what goes into them must not change.

use std::time::{Duration, SystemTime};

use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::block_pool::BlockPool;
use super::prefix_cache::{BlockContents, PrefixId, PrefixMatch};
use super::{KvCacheManager, retention};
use crate::sequence::Sequence;

/// Shorter prompts are quick to compute, and would only push longer ones off the disk.
const MIN_BLOCKS_TO_SAVE: usize = 256 / KV_BLOCK_SIZE;

/// Copies cache entries to and from storage. The model runner implements it, since it has the tensors.
pub trait PrefixStore {
    /// Sets the time of last use of what is stored under `key`, and returns whether there is any such thing.
    fn touch(&mut self, key: &Digest, last_used: SystemTime) -> bool;

    /// Stores the contents of `entries` under `key`.
    fn save(&mut self, key: &Digest, entries: &CacheEntries, last_used: SystemTime);

    /// Fills `entries` with what is stored under `key`, and returns whether it could. The cache may first have to grow
    /// to `cache_sizes`.
    fn restore(&mut self, key: &Digest, entries: &CacheEntries, cache_sizes: CacheSizes) -> bool;
}

/// A prompt's keys in the disk prefix cache, and how far it has got with them.
pub(crate) struct BlockHashes {
    /// `hashes[n]` covers the first `n` blocks, and is the key of the last of those.
    hashes: Vec<Digest>,
    created_at: SystemTime,
    pub is_looked_up: bool,
    /// Leading blocks that have been offered to the store.
    num_saved_blocks: usize,
}

impl BlockHashes {
    fn num_blocks(&self) -> usize {
        self.hashes.len() - 1
    }

    /// The key of the block that completes a prefix of `prefix_len` blocks.
    fn block_key(&self, prefix_len: usize) -> Digest {
        self.hashes[prefix_len]
    }

    fn checkpoint_key(&self, prefix_len: usize) -> Digest {
        blake3::keyed_hash(&self.hashes[prefix_len], b"resumption").into()
    }

    /// The store evicts the least recently used. A block is of no use without those before it, so it is dated earlier.
    fn last_used(&self, prefix_len: usize) -> SystemTime {
        self.created_at - Duration::from_micros(prefix_len as u64)
    }
}

/// The adapters are left out, because their ids last only as long as the process. The root hash has their digests.
fn hash_block(parent: &Digest, contents: &BlockContents) -> Digest {
    let mut hasher = blake3::Hasher::new_keyed(parent);
    hasher.update(contents.tokens.map(u32::to_le_bytes).as_flattened());
    for (position, digest) in &contents.multimodal_items {
        hasher.update(&(*position as u64).to_le_bytes());
        hasher.update(digest);
    }
    hasher.finalize().into()
}

fn single_block(block: u32) -> CacheEntries {
    CacheEntries { blocks: vec![block], ..CacheEntries::default() }
}

impl KvCacheManager {
    /// The block hashes of a new sequence's prompt, unless it is too short to be worth saving.
    pub fn hash_prompt(&self, sequence: &Sequence, model_digest: &Digest) -> Option<BlockHashes> {
        let num_blocks = sequence.first_output_position / KV_BLOCK_SIZE;
        if num_blocks < MIN_BLOCKS_TO_SAVE {
            return None;
        }
        let mut root = blake3::Hasher::new_keyed(model_digest);
        root.update(&[u8::from(self.config.needs_long_rope(sequence.tokens.len()))]);
        for adapter in &sequence.metadata.adapters {
            root.update(&adapter.digest);
        }

        let mut hashes = vec![root.finalize().into()];
        for index in 0..num_blocks {
            hashes.push(hash_block(&hashes[index], &BlockContents::new(sequence, index)));
        }
        Some(BlockHashes { hashes, created_at: SystemTime::now(), is_looked_up: false, num_saved_blocks: 0 })
    }

    /// Saves the prompt blocks that a running sequence has gained since the last call, and the checkpoints among them.
    pub fn save_to_disk(&self, sequence: &mut Sequence, store: &mut impl PrefixStore) {
        let Some(mut hashes) = sequence.block_hashes.take() else { return };
        let num_full_blocks = (sequence.num_computed_tokens / KV_BLOCK_SIZE).min(hashes.num_blocks());
        for prefix_len in hashes.num_saved_blocks + 1..=num_full_blocks {
            // A block that had to be computed is written even if the store has its key. Restoring stopped before it, at
            // a file that was torn or missing, and whatever did that may have torn this one too.
            let was_computed = prefix_len * KV_BLOCK_SIZE > sequence.num_cached_tokens.unwrap_or(0);
            let last_used = hashes.last_used(prefix_len);
            let mut save = |key: Digest, entries: CacheEntries| {
                if was_computed || !store.touch(&key, last_used) {
                    store.save(&key, &entries, last_used);
                }
            };

            save(hashes.block_key(prefix_len), single_block(sequence.block_table[prefix_len - 1]));
            if self.config.needs_checkpoints()
                && sequence.branch_points.contains(&prefix_len)
                && let Some(checkpoint) = self.find_checkpoint(&sequence.prefix_ids[..=prefix_len])
            {
                let entries = CacheEntries {
                    blocks: Vec::new(),
                    window_blocks: checkpoint.window_blocks,
                    state_slots: Vec::from_iter(checkpoint.state_slot),
                };
                save(hashes.checkpoint_key(prefix_len), entries);
            }
        }
        hashes.num_saved_blocks = hashes.num_saved_blocks.max(num_full_blocks);
        if hashes.num_saved_blocks < hashes.num_blocks() {
            sequence.block_hashes = Some(hashes);
        }
    }

    /// Loads into the prefix cache what the store has of a waiting sequence's prompt. It does so once for a sequence.
    pub fn restore_from_disk(&mut self, sequence: &mut Sequence, store: &mut impl PrefixStore) {
        let Some(mut hashes) = sequence.block_hashes.take_if(|hashes| !hashes.is_looked_up) else { return };
        let uses_long_rope = self.config.needs_long_rope(sequence.tokens.len());
        let in_memory = self.prefix_cache.find_longest_match(sequence, uses_long_rope);
        if let Some(prefix_len) = self.longest_restorable_prefix(&in_memory, &hashes, store) {
            self.restore_prefix(sequence, in_memory, prefix_len, &hashes, store);
        }
        hashes.is_looked_up = true;
        sequence.block_hashes = Some(hashes);
    }

    /// The length in blocks of the longest hit that memory and the store give together, unless memory alone gives it.
    fn longest_restorable_prefix(
        &self,
        in_memory: &PrefixMatch,
        hashes: &BlockHashes,
        store: &mut impl PrefixStore,
    ) -> Option<usize> {
        let num_on_disk = (in_memory.blocks.len() + 1..=hashes.num_blocks())
            .take_while(|&len| store.touch(&hashes.block_key(len), hashes.last_used(len)))
            .count();
        for len in self.config.hit_lengths(in_memory.blocks.len() + num_on_disk) {
            let prefix_ids = in_memory.prefix_ids.get(..=len);
            if prefix_ids.is_some_and(|ids| self.find_checkpoint(ids).is_some()) {
                return None;
            }
            if !self.config.needs_checkpoints()
                || store.touch(&hashes.checkpoint_key(len), hashes.last_used(len))
            {
                return Some(len);
            }
        }
        None
    }

    /// Extends `matched` to `prefix_len` blocks, and loads the checkpoint there. It stops early if a read fails or the
    /// pool runs out.
    fn restore_prefix(
        &mut self,
        sequence: &Sequence,
        matched: PrefixMatch,
        prefix_len: usize,
        hashes: &BlockHashes,
        store: &mut impl PrefixStore,
    ) {
        let PrefixMatch { mut blocks, mut prefix_ids } = matched;
        // The whole prefix is held meanwhile, so that allocating its tail cannot evict its head.
        for &block in &blocks {
            self.prefix_cache.pool.acquire(block);
        }
        for index in blocks.len()..prefix_len {
            let Ok(block) = self.prefix_cache.allocate() else { break };
            blocks.push(block);
            if !store.restore(&hashes.block_key(index + 1), &single_block(block), self.num_created()) {
                break;
            }
            let contents = BlockContents::new(sequence, index);
            prefix_ids.push(self.prefix_cache.cache_full_block(block, prefix_ids[index], contents));
        }

        let retention = retention(sequence);
        if self.config.needs_checkpoints()
            && let Some(prefix_ids) = prefix_ids.get(..=prefix_len)
        {
            self.restore_checkpoint(&hashes.checkpoint_key(prefix_len), prefix_ids, retention, store);
        }
        for block in blocks.into_iter().rev() {
            self.prefix_cache.pool.free_with_retention(block, retention);
        }
    }

    /// Loads the checkpoint at the last of `prefix_ids`: all of it, or none.
    fn restore_checkpoint(
        &mut self,
        key: &Digest,
        prefix_ids: &[PrefixId],
        retention: u64,
        store: &mut impl PrefixStore,
    ) {
        let window_keys = self.window_keys(prefix_ids);
        let state_keys = if self.config.is_recurrent { &prefix_ids[prefix_ids.len() - 1..] } else { &[] };
        let entries = CacheEntries {
            blocks: Vec::new(),
            window_blocks: allocate_up_to(&mut self.window_pool, window_keys.len()),
            state_slots: allocate_up_to(&mut self.state_pool, state_keys.len()),
        };
        let is_restored = entries.window_blocks.len() == window_keys.len()
            && entries.state_slots.len() == state_keys.len()
            && store.restore(key, &entries, self.num_created());

        let release = |pool: &mut BlockPool<PrefixId>, ids: &[u32], keys: &[PrefixId]| {
            for (&id, &key) in ids.iter().zip(keys) {
                if is_restored {
                    pool.cache_block(id, key);
                    pool.raise_retention(id, retention);
                }
                pool.free(id);
            }
        };
        release(&mut self.window_pool, &entries.window_blocks, window_keys);
        release(&mut self.state_pool, &entries.state_slots, state_keys);
    }
}

fn allocate_up_to(pool: &mut BlockPool<PrefixId>, count: usize) -> Vec<u32> {
    (0..count).map_while(|_| pool.allocate().ok()).collect()
}
