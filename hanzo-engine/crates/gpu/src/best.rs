//! The likeliest tokens of each row of logits, so that only those need to be read back.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::device::{arg, cubes, units, words};
use crate::floats::LOWEST;
use crate::{Gpu, bounds};

/// At least this many of the highest logits are found, and any that tie with them.
const BEST: usize = 64;
/// A row's words: a count and a spare, then a token and its logit for each.
const ROW_WORDS: usize = 512;
const CAPACITY: usize = ROW_WORDS / 2 - 1;
const READ_AT_ONCE: usize = 8;

impl Gpu {
    /// Selects from each row of `len` logits. [`best_of`] reads the result.
    pub fn select_top_k(&self, logits: &Handle, len: usize) -> Handle {
        let rows = bounds::rows("logits", words(logits), len);
        let width = self.max_units();
        let out = self.empty(rows * ROW_WORDS);
        // SAFETY: `logits` is `rows` rows of `len`, and the kernel clamps the row and the token of each read
        // to those. `out` has `ROW_WORDS` for each row, of which it writes a count and at most `CAPACITY`
        // pairs; spare cubes write nothing. Its shared arrays have a place for each of the `width` units.
        unsafe {
            select_best::launch_unchecked(
                &self.client,
                cubes(rows),
                units(width),
                arg(logits),
                arg(&out),
                rows,
                len,
                width,
            )
        };
        out
    }
}

/// The tokens and the logits of each row's best `count`, which is at most 64, in the order of the tokens. Ties go to the
/// lower token. `None` if a row has too few logits, too many ties, or a logit that is not finite.
pub fn read_top_k(selection: &[u32], count: usize) -> Option<(Vec<u32>, Vec<f32>)> {
    assert!(count <= BEST);
    let mut all = (Vec::new(), Vec::new());
    for words in selection.chunks(ROW_WORDS) {
        let entries =
            words[2..].as_chunks().0.get(..words[0] as usize).filter(|entries| entries.len() >= count)?;
        let mut best: Vec<_> = entries.iter().map(|&[token, logit]| (token, f32::from_bits(logit))).collect();
        best.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        best[..count].sort_unstable_by_key(|&(token, _)| token);
        all.extend(best.into_iter().take(count));
    }
    Some(all)
}

/// Each unit finds the highest of its own logits. `BEST` of those are at least the `BEST`th highest of them, so
/// no logit below that is wanted, and few more than `BEST` are above it.
#[cube(launch_unchecked)]
pub(crate) fn select_best(
    logits: &[f32],
    out: &mut [u32],
    rows: usize,
    len: usize,
    #[comptime] width: usize,
) {
    let (unit, row) = (UNIT_POS as usize, min(CUBE_POS, rows - 1));
    let mut highest = Shared::<[f32]>::new_slice(width);
    let mut bar = Shared::<[f32]>::new_slice(1usize);
    let count = Shared::<[Atomic<u32>]>::new_slice(1usize);
    let (mut own, mut is_finite) = (LOWEST.runtime(), true);
    for round in 0..len.div_ceil(width * READ_AT_ONCE) {
        #[unroll]
        for part in 0..READ_AT_ONCE {
            let token = (round * READ_AT_ONCE + part) * width + unit;
            let logit = logits[row * len + min(token, len - 1)];
            own = max(own, select(token < len, logit, LOWEST));
            is_finite = is_finite && (u32::reinterpret(logit) & 0x7f80_0000_u32) != 0x7f80_0000_u32;
        }
    }
    highest[unit] = own;
    if unit == 0 {
        count[0].store(0u32);
        bar[0] = LOWEST;
    }
    sync_cube();
    let mut rank = 0usize;
    for other in 0..width {
        rank += select(highest[other] > own || (highest[other] == own && other < unit), 1usize, 0usize);
    }
    if rank == BEST - 1 {
        bar[0] = own;
    }
    sync_cube();
    let least = bar[0];
    if !is_finite {
        count[0].fetch_add(ROW_WORDS as u32);
    } else if own >= least && CUBE_POS < rows {
        for round in 0..len.div_ceil(width * READ_AT_ONCE) {
            let mut found = Array::<f32>::new(READ_AT_ONCE);
            #[unroll]
            for part in 0..READ_AT_ONCE {
                found[part] = logits[row * len + min((round * READ_AT_ONCE + part) * width + unit, len - 1)];
            }
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let token = (round * READ_AT_ONCE + part) * width + unit;
                if token < len && found[part] >= least {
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
