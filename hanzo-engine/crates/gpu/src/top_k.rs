//! Selects the highest logits of each row on the GPU, so that only those need to be copied to the host.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::floats::LOWEST;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

/// At least this many of the highest logits are selected, with any that tie with them.
const MAX_K: usize = 64;
/// The length of a row of the selection: a count, an unused word, then pairs of a token and its logit.
const ROW_WORDS: usize = 512;
/// The most pairs that a row of the selection holds.
const CAPACITY: usize = ROW_WORDS / 2 - 1;
const READ_AT_ONCE: usize = 8;

impl Gpu {
    /// Selects candidates from each row of `vocab_size` logits. [`read_top_k`] reads the result once it is
    /// downloaded.
    pub fn select_top_k(&self, logits: &Handle, vocab_size: usize) -> Handle {
        let rows = bounds::rows("logits", words(logits), vocab_size);
        let width = self.max_units();
        let out = self.empty(rows * ROW_WORDS);
        // SAFETY: `logits` is `rows` rows of `vocab_size`, and the kernel clamps the row and the token of
        // each read to those. `out` has `ROW_WORDS` for each row, of which it writes a count and at most
        // `CAPACITY` pairs; spare cubes write nothing. Its shared arrays have a place for each of the `width`
        // units.
        unsafe {
            select_top_k::launch_unchecked(
                &self.client,
                cubes(rows),
                units(width),
                arg(logits),
                arg(&out),
                rows,
                vocab_size,
                width,
            )
        };
        out
    }
}

/// The tokens and the logits of each row's top `k`, ordered by token. `k` is at most 64, and ties go to the
/// lower token.
///
/// Returns `None` if a row has too few logits, too many ties, or a logit that is not finite. The caller must
/// then read all the logits.
pub fn read_top_k(selection: &[u32], k: usize) -> Option<(Vec<u32>, Vec<f32>)> {
    assert!(k <= MAX_K);
    let mut tokens = Vec::new();
    let mut logits = Vec::new();
    for row in selection.chunks(ROW_WORDS) {
        // The kernel reports a failure as a count that is beyond the row's capacity.
        let pairs = row[2..].as_chunks().0.get(..row[0] as usize)?;
        if pairs.len() < k {
            return None;
        }
        let mut candidates: Vec<_> =
            pairs.iter().map(|&[token, logit]| (token, f32::from_bits(logit))).collect();
        candidates.sort_unstable_by(|(a_token, a), (b_token, b)| b.total_cmp(a).then(a_token.cmp(b_token)));
        candidates.truncate(k);
        candidates.sort_unstable_by_key(|&(token, _)| token);
        for (token, logit) in candidates {
            tokens.push(token);
            logits.push(logit);
        }
    }
    Some((tokens, logits))
}

/// A cube selects from one row, in two passes with no sort.
///
/// First each unit finds the maximum of its own logits, and the `MAX_K`th highest of those maxima becomes the
/// threshold. At least `MAX_K` logits reach it, and usually few more. The second pass writes out those that
/// do.
#[cube(launch_unchecked)]
fn select_top_k(logits: &[f32], out: &mut [u32], rows: usize, vocab_size: usize, #[comptime] width: usize) {
    let (unit, row) = (UNIT_POS as usize, min(CUBE_POS, rows - 1));
    let mut maxima = Shared::<[f32]>::new_slice(width);
    let mut shared_threshold = Shared::<[f32]>::new_slice(1usize);
    let count = Shared::<[Atomic<u32>]>::new_slice(1usize);
    let (mut unit_max, mut is_finite) = (LOWEST.runtime(), true);
    for round in 0..vocab_size.div_ceil(width * READ_AT_ONCE) {
        #[unroll]
        for part in 0..READ_AT_ONCE {
            let token = (round * READ_AT_ONCE + part) * width + unit;
            let logit = logits[row * vocab_size + min(token, vocab_size - 1)];
            unit_max = max(unit_max, select(token < vocab_size, logit, LOWEST));
            is_finite = is_finite && (u32::reinterpret(logit) & 0x7f80_0000_u32) != 0x7f80_0000_u32;
        }
    }
    maxima[unit] = unit_max;
    if unit == 0 {
        count[0].store(0u32);
        shared_threshold[0] = LOWEST;
    }
    sync_cube();
    let mut rank = 0usize;
    for other in 0..width {
        rank +=
            select(maxima[other] > unit_max || (maxima[other] == unit_max && other < unit), 1usize, 0usize);
    }
    if rank == MAX_K - 1 {
        shared_threshold[0] = unit_max;
    }
    sync_cube();
    let threshold = shared_threshold[0];
    if !is_finite {
        count[0].fetch_add(ROW_WORDS as u32);
    } else if unit_max >= threshold && CUBE_POS < rows {
        for round in 0..vocab_size.div_ceil(width * READ_AT_ONCE) {
            let mut found = Array::<f32>::new(READ_AT_ONCE);
            #[unroll]
            for part in 0..READ_AT_ONCE {
                found[part] = logits
                    [row * vocab_size + min((round * READ_AT_ONCE + part) * width + unit, vocab_size - 1)];
            }
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let token = (round * READ_AT_ONCE + part) * width + unit;
                if token < vocab_size && found[part] >= threshold {
                    let at = row * ROW_WORDS + 2 + 2 * min(count[0].fetch_add(1u32) as usize, CAPACITY - 1);
                    out[at] = token as u32;
                    out[at + 1] = u32::reinterpret(found[part]);
                }
            }
        }
    }
    sync_cube();
    if unit == 0 && CUBE_POS < rows {
        out[row * ROW_WORDS] = count[0].load();
    }
}
