//! The indexer of sparse attention: it scores the groups of rows in each token's list, and keeps the best. The host
//! waits for neither.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::kv_cache::HeadLayout;
use super::latent::{PagedLatentCache, dot};
use super::row_lists::{DeviceRowLists, LIST_WORDS};
use crate::floats::sort_key;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

/// Also the number of values of a byte, so that each unit has one bin of a histogram.
const UNITS: usize = 256;

impl Gpu {
    /// Cuts each list down to its `top_k` best whole groups of `group_size` rows, and the rows after its last whole group.
    ///
    /// A group's score is `Σ weight × max(query · key, 0)` over the heads, where the key is its last row in `cache`.
    /// `queries` is `[lists, heads, width]` and `weights` is `[lists, heads]`.
    pub fn select_rows(
        &self,
        cache: &PagedLatentCache,
        lists: &DeviceRowLists,
        [queries, weights]: [&Handle; 2],
        top_k: usize,
        group_size: usize,
    ) -> DeviceRowLists {
        let count = lists.layout().lists;
        let max_len = lists.layout().max_len;
        let heads =
            bounds::select_rows(count, cache.row.dim, [queries, weights].map(words), top_k, group_size);
        let table = lists.buffer_for(cache);
        let max_groups = max_len.div_ceil(group_size);
        let scores = self.empty(count * max_groups);
        // SAFETY: `bounds::select_rows` showed that each list has `heads` queries and as many weights, and
        // `buffer_for` that every listed row is in the cache. No list has more than `max_groups` groups, for which
        // `scores` has room. A unit runs only if its list exists and its group is a whole one of that list.
        unsafe {
            score_groups::launch_unchecked(
                &self.client,
                cubes((count * max_groups).div_ceil(UNITS)),
                units(UNITS),
                arg(queries),
                arg(weights),
                cache.arg(),
                arg(table),
                arg(&scores),
                count,
                max_groups,
                group_size,
                heads,
                cache.row,
            )
        };

        let top_k = top_k.min(max_groups);
        let capacity = max_len.min((top_k + 1) * group_size - 1);
        let out = self.empty(count * (LIST_WORDS + capacity));
        // SAFETY: a cube clamps its list, and reads only that list's rows and the scores of its whole groups. Scores are
        // compared as integers, so whatever they are it keeps exactly `top_k` groups, or all if there are fewer. Those
        // and the rest of the list are at most `capacity` rows, for which each list has its own place in `out`. So
        // `out` then holds what `subset` requires.
        unsafe {
            keep_best_groups::launch_unchecked(
                &self.client,
                cubes(count),
                units(UNITS),
                arg(&scores),
                arg(table),
                arg(&out),
                count,
                max_groups,
                group_size,
                top_k,
                capacity,
            );
            lists.subset(out, capacity)
        }
    }
}

/// A unit scores one group for one list.
#[cube(launch_unchecked)]
fn score_groups(
    queries: &[f32],
    weights: &[f32],
    cache: &[u32],
    table: &[u32],
    scores: &mut [f32],
    lists: usize,
    max_groups: usize,
    group_size: usize,
    heads: usize,
    #[comptime] row: HeadLayout,
) {
    let thread = CUBE_POS * UNITS + UNIT_POS as usize;
    let list = thread / max_groups;
    let group_end = (thread % max_groups + 1) * group_size;
    let list_at = min(list, lists - 1) * LIST_WORDS;
    if list < lists && group_end <= table[list_at + 1] as usize {
        let slot = table[table[list_at] as usize + group_end - 1];
        let mut sum = 0.0f32;
        for query in list * heads..(list + 1) * heads {
            sum += max(dot(queries, query, cache, slot, row), 0.0) * weights[query];
        }
        scores[thread] = sum;
    }
}

/// Where the best scores end.
#[derive(CubeType)]
struct Cutoff {
    /// The sort key of the lowest score that is kept.
    key: u32,
    /// How many of the scores with that very key are kept.
    ties: usize,
}

/// Finds the `wanted`th highest of `len` scores from `first` on, a byte of its key at a time (radix select).
#[cube]
fn find_cutoff(scores: &[f32], first: usize, len: usize, wanted: usize) -> Cutoff {
    let unit = UNIT_POS as usize;
    let histogram = Shared::<[Atomic<u32>]>::new_slice(UNITS);
    let mut key = 0u32;
    let mut known_bits = 0u32;
    // The rank of the cutoff among the scores whose keys have the known bits.
    let mut rank = wanted;
    for byte in 0..4u32 {
        let shift = 24 - 8 * byte;
        histogram[unit].store(0u32);
        sync_cube();
        for index in range_stepped(unit, len, UNITS) {
            let candidate = sort_key(scores[first + index]);
            if candidate & known_bits == key {
                histogram[((candidate >> shift) & 255) as usize].fetch_add(1u32);
            }
        }
        sync_cube();
        let mut higher = 0usize;
        let mut next_rank = rank;
        for step in 0..UNITS {
            let bin = UNITS - 1 - step;
            let count = histogram[bin].load() as usize;
            if higher < rank && rank <= higher + count {
                key |= (bin as u32) << shift;
                next_rank = rank - higher;
            }
            higher += count;
        }
        rank = next_rank;
        known_bits |= 255u32 << shift;
        sync_cube();
    }
    Cutoff { key, ties: rank }
}

/// A cube writes one list. The groups stay in their order, and the earlier one wins a tie.
#[cube(launch_unchecked)]
fn keep_best_groups(
    scores: &[f32],
    table: &[u32],
    out: &mut [u32],
    lists: usize,
    max_groups: usize,
    group_size: usize,
    top_k: usize,
    capacity: usize,
) {
    let unit = UNIT_POS as usize;
    let list = min(CUBE_POS, lists - 1);
    let rows = table[list * LIST_WORDS] as usize;
    let len = table[list * LIST_WORDS + 1] as usize;
    let groups = len / group_size;
    let kept = min(top_k, groups);
    let first_score = list * max_groups;
    let cutoff = find_cutoff(scores, first_score, groups, kept);

    // Each unit has a run of groups. To know where they go, it needs the counts of all the earlier units.
    let run = groups.div_ceil(UNITS);
    let run_start = min(unit * run, groups);
    let run_end = min(run_start + run, groups);
    let mut higher_counts = Shared::<[u32]>::new_slice(UNITS);
    let mut tie_counts = Shared::<[u32]>::new_slice(UNITS);
    let mut own_higher = 0u32;
    let mut own_ties = 0u32;
    for group in run_start..run_end {
        let key = sort_key(scores[first_score + group]);
        own_higher += select(key > cutoff.key, 1u32, 0u32);
        own_ties += select(key == cutoff.key, 1u32, 0u32);
    }
    higher_counts[unit] = own_higher;
    tie_counts[unit] = own_ties;
    sync_cube();
    let mut higher = 0usize;
    let mut ties = 0usize;
    for earlier in 0..unit {
        higher += higher_counts[earlier] as usize;
        ties += tie_counts[earlier] as usize;
    }

    let start = lists * LIST_WORDS + list * capacity;
    for group in run_start..run_end {
        let key = sort_key(scores[first_score + group]);
        if key > cutoff.key || (key == cutoff.key && ties < cutoff.ties) {
            let place = higher + min(ties, cutoff.ties);
            for index in 0..group_size {
                out[start + place * group_size + index] = table[rows + group * group_size + index];
            }
        }
        higher += select(key > cutoff.key, 1usize, 0usize);
        ties += select(key == cutoff.key, 1usize, 0usize);
    }

    // The unfinished group follows, and then zeros.
    let kept_rows = kept * group_size;
    let unfinished = len - groups * group_size;
    for index in range_stepped(unit, capacity - kept_rows, UNITS) {
        let mut row = 0u32;
        if index < unfinished {
            row = table[rows + groups * group_size + index];
        }
        out[start + kept_rows + index] = row;
    }
    if unit == 0 {
        out[list * LIST_WORDS] = start as u32;
        out[list * LIST_WORDS + 1] = (kept_rows + unfinished) as u32;
    }
}
