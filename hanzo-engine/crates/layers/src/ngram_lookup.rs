//! Looks up a token's n-gram embeddings on the host. Each head hashes the token and the few before it to a row of a table
//! that [stays on disk](DiskTable).

use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::DiskTable;

use crate::NgramConfig;
use crate::weights::Weights;

/// The constants of the hash. A head's row is `offset + (XOR of token × multiplier over the n-gram) mod size`.
#[derive(Clone)]
pub struct NgramHash {
    /// For each token of the longest n-gram, from the latest back.
    pub multipliers: Vec<i64>,
    /// For each head, those of the shortest n-grams first.
    pub head_offsets: Vec<i64>,
    pub head_sizes: Vec<i64>,
}

impl NgramHash {
    fn load(weights: &Weights, config: &NgramConfig) -> Result<Self> {
        Ok(Self {
            multipliers: weights.integers("layer_multipliers", config.ngram_size)?,
            head_offsets: weights.integers("ngram_heads_offsets", config.heads())?,
            head_sizes: weights.integers("ngram_heads_vocab_sizes", config.heads())?,
        })
    }

    /// Fails unless every n-gram has a row in a table of `table_rows`.
    fn check(&self, config: &NgramConfig, table_rows: usize) -> Result<()> {
        let is_in_table = |(&offset, &size): (&i64, &i64)| {
            offset >= 0 && size > 0 && offset.unsigned_abs() + size.unsigned_abs() <= table_rows as u64
        };
        let is_valid = self.multipliers.len() == config.ngram_size
            && self.head_offsets.len() == config.heads()
            && self.head_sizes.len() == config.heads()
            && self.head_offsets.iter().zip(&self.head_sizes).all(is_in_table);
        if !is_valid {
            return Err(Error::InvalidModel(format!(
                "the hash of its n-grams does not fit {} heads and a table of {table_rows} rows",
                config.heads()
            )));
        }
        Ok(())
    }
}

pub(crate) struct NgramLookup {
    table: DiskTable,
    hash: NgramHash,
    heads_per_ngram: usize,
    eos_token: u32,
}

impl NgramLookup {
    pub fn load(weights: &Weights, config: &NgramConfig) -> Result<Self> {
        let table = weights.at("ngram_embedding").disk_table(config.embedding_size / config.heads())?;
        let hash = match &config.hash {
            Some(hash) => hash.clone(),
            None => NgramHash::load(weights, config)?,
        };
        hash.check(config, table.rows())?;
        Ok(Self { table, hash, heads_per_ngram: config.heads_per_ngram, eos_token: config.eos_token })
    }

    /// For each of the batch's tokens, the rows of all its heads, one after another.
    pub fn embed(&self, batch: &Batch) -> Vec<f32> {
        let mut rows = Vec::new();
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            let mut earlier = sequence.preceding_tokens.clone();
            for &token in &batch.tokens[first_row..][..sequence.len] {
                self.push_rows(token, &earlier, &mut rows);
                earlier.push(token);
            }
        }
        self.table.gather(&rows)
    }

    /// Appends the row of each head, for the n-grams that end with `token`. `earlier` has the tokens before it, in order.
    fn push_rows(&self, token: u32, earlier: &[u32], rows: &mut Vec<usize>) {
        let NgramHash { multipliers, head_offsets, head_sizes } = &self.hash;
        let mut backwards = earlier.iter().rev().copied().take_while(|&token| token != self.eos_token).fuse();
        let mut hash = i64::from(token).wrapping_mul(multipliers[0]);
        for (ngram, &multiplier) in multipliers[1..].iter().enumerate() {
            hash ^= i64::from(backwards.next().unwrap_or(self.eos_token)).wrapping_mul(multiplier);
            for head in ngram * self.heads_per_ngram..(ngram + 1) * self.heads_per_ngram {
                rows.push((head_offsets[head] + hash.rem_euclid(head_sizes[head])) as usize);
            }
        }
    }
}
