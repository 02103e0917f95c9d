//! Top-k, top-p and threshold searches that never sort the vocabulary.

use std::cmp::Ordering;

/// Logits are compared with a threshold this many at a time. That vectorizes, and nearly all chunks have none above it.
const CHUNK_LEN: usize = 32;
/// [`ColumnMaxima`] reads the logits as square tiles with this many rows and columns.
const TILE_SIDE: usize = 16;
const TILE_LEN: usize = TILE_SIDE * TILE_SIDE;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    /// An index into the logits that were searched.
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// Orders by descending logit. A tie goes to the lower token.
    fn best_first(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }
}

/// The tokens whose logit is at least `threshold`, in order of token.
pub(crate) fn at_least(logits: &[f32], threshold: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    let (chunks, rest) = logits.as_chunks::<CHUNK_LEN>();
    for (index, chunk) in chunks.iter().enumerate() {
        push_at_least(chunk, index * CHUNK_LEN, 1, threshold, &mut kept);
    }
    push_at_least(rest, logits.len() - rest.len(), 1, threshold, &mut kept);
    kept
}

/// The best `k` of the tokens whose logit is at least `threshold`, best first.
pub(crate) fn top_k(logits: &[f32], k: usize, mut threshold: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    for (index, chunk) in logits.chunks(CHUNK_LEN).enumerate() {
        push_at_least(chunk, index * CHUNK_LEN, 1, threshold, &mut kept);
        // Now and then, cut back to the best `k`, and raise the threshold to the best of those cut.
        if kept.len() > 2 * k + CHUNK_LEN {
            let (_, first_cut, _) = kept.select_nth_unstable_by(k, Candidate::best_first);
            threshold = first_cut.logit;
            kept.truncate(k);
        }
    }
    kept.sort_unstable_by(Candidate::best_first);
    kept.truncate(k);
    kept
}

/// Top-p: keeps the fewest of the best candidates whose weights add up to `min_weight`, in no particular order.
///
/// It is a binary search for the cut, in which each round partitions only the candidates that are still undecided.
pub(crate) fn keep_nucleus(
    candidates: &mut Vec<Candidate>,
    min_weight: f32,
    weight: impl Fn(&Candidate) -> f32,
) {
    let mut undecided = 0..candidates.len();
    let mut missing_weight = f64::from(min_weight);
    while undecided.len() > 1 {
        let half = undecided.len() / 2;
        let (better_half, ..) =
            candidates[undecided.clone()].select_nth_unstable_by(half, Candidate::best_first);
        let half_weight: f64 = better_half.iter().map(|candidate| f64::from(weight(candidate))).sum();
        if half_weight >= missing_weight {
            undecided.end = undecided.start + half;
        } else {
            undecided.start += half;
            missing_weight -= half_weight;
        }
    }
    candidates.truncate(undecided.end);
}

/// An index for repeated threshold searches: the largest logit in each column of each tile. A search reads only the columns
/// whose maximum passes. Maxima are taken down columns because that vectorizes with no shuffles.
pub(crate) struct ColumnMaxima<'a> {
    logits: &'a [f32],
    /// One array for each whole tile.
    maxima: Vec<[f32; TILE_SIDE]>,
}

impl<'a> ColumnMaxima<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        // `f32::max` is slower because it handles NaNs, and there are none.
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let (rows, _) = logits.as_chunks::<TILE_SIDE>();
        let (tiles, _) = rows.as_chunks::<TILE_SIDE>();
        let maxima = tiles.iter().map(|tile| {
            tile.iter().fold(tile[0], |maxima, row| {
                std::array::from_fn(|column| larger(maxima[column], row[column]))
            })
        });
        Self { logits, maxima: maxima.collect() }
    }

    /// The tokens whose logit is at least `threshold`, in no particular order.
    pub fn at_least(&self, threshold: f32) -> Vec<Candidate> {
        let all_columns = self.maxima.as_flattened();
        let passing_columns = at_least(all_columns, threshold);
        // Past an eighth of the columns, it is quicker to read straight through.
        if passing_columns.len() > all_columns.len() / 8 {
            return at_least(self.logits, threshold);
        }

        let mut kept = Vec::new();
        for column in passing_columns {
            let index = column.token as usize;
            let first_token = index / TILE_SIDE * TILE_LEN + index % TILE_SIDE;
            let logits: [f32; TILE_SIDE] =
                std::array::from_fn(|row| self.logits[first_token + row * TILE_SIDE]);
            push_at_least(&logits, first_token, TILE_SIDE, threshold, &mut kept);
        }
        let num_tiled = self.maxima.len() * TILE_LEN;
        for (index, chunk) in self.logits[num_tiled..].chunks(CHUNK_LEN).enumerate() {
            push_at_least(chunk, num_tiled + index * CHUNK_LEN, 1, threshold, &mut kept);
        }
        kept
    }
}

/// Adds to `kept` the logits that are at least `threshold`. There are at most 32, and `logits[i]` belongs to the token
/// `first_token + i * stride`.
#[inline(always)]
fn push_at_least(
    logits: &[f32],
    first_token: usize,
    stride: usize,
    threshold: f32,
    kept: &mut Vec<Candidate>,
) {
    // The fold does not stop early, which lets it vectorize.
    let is_any_kept = logits.iter().fold(false, |any, &logit| any | (logit >= threshold));
    if is_any_kept {
        // A bit mask, since a branch on each logit would often be mispredicted.
        let mut mask = logits.iter().rfold(0_u32, |mask, &logit| mask << 1 | u32::from(logit >= threshold));
        while mask != 0 {
            let index = mask.trailing_zeros() as usize;
            kept.push(Candidate { token: (first_token + index * stride) as u32, logit: logits[index] });
            mask &= mask - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use hanzo_engine_core::random::splitmix64;

    use super::*;

    #[test]
    fn column_maxima_find_the_same_tokens_as_a_filter() {
        let logit =
            |token| if token % 7 == 3 { f32::NEG_INFINITY } else { (splitmix64(token) % 1000) as f32 };
        for len in [1, 255, 256, 257, 1000, 5000] {
            let logits: Vec<_> = (0..len).map(logit).collect();
            for threshold in [0.0, 900.0, 995.0, 999.0, 1000.0] {
                let found = ColumnMaxima::new(&logits).at_least(threshold);
                let mut found: Vec<_> =
                    found.iter().map(|candidate| (candidate.token, candidate.logit)).collect();
                found.sort_by_key(|&(token, _)| token);
                let expected = (0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= threshold);
                assert_eq!(found, expected.collect::<Vec<_>>());
            }
        }
    }
}
