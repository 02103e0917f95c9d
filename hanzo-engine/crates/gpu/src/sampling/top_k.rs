//! Selects the highest logits of each row on the GPU, so that only those need to be copied to the host.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_types::{TOP_K, TopK, TopLogit};

use super::SamplingLayout;
use crate::floats::LOWEST;
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

/// The words of a selection: its header, and then its candidates.
const SELECTION_WORDS: usize = 512;
/// The number of candidates, and the log-sum-exp of the row.
const HEADER_WORDS: usize = 2;
/// A token, its logit, and its raw logit.
const CANDIDATE_WORDS: usize = 3;
/// The most candidates that a selection holds.
const CAPACITY: usize = (SELECTION_WORDS - HEADER_WORDS) / CANDIDATE_WORDS;
const READ_AT_ONCE: usize = 8;

impl SamplingLayout {
    /// Raw logits need a selection of their own only if edits may have changed the order.
    fn selections_per_row(self) -> usize {
        1 + usize::from(self.needs_logprobs && self.has_edits())
    }
}

impl Gpu {
    /// Selects candidates from each row of `logits`, for [`Self::download_top_k`]. `edits` has the words of
    /// the layout's [`SamplingInputs`](super::SamplingInputs), if there are any.
    pub fn select_top_k(&self, logits: &Handle, edits: Option<&Handle>, layout: SamplingLayout) -> Handle {
        bounds::select_top_k(words(logits), layout.rows, layout.vocab_size);
        let edited = edits.map(|edits| self.edit_logits(logits, edits, layout));
        let per_row = layout.selections_per_row();
        let out = self.empty(layout.rows * per_row * SELECTION_WORDS);
        let width = self.max_units();
        for (index, ranked) in
            [edited.as_ref().unwrap_or(logits), logits].into_iter().enumerate().take(per_row)
        {
            // SAFETY: both inputs are `rows` rows of `vocab_size`, and the kernel clamps the row and the token
            // of each read to those. `out` has `per_row` selections for each row, and `index` is below that. Of
            // its selection a cube writes the header and at most `CAPACITY` candidates; spare cubes write
            // nothing. Its shared arrays have a place for each of the `width` units.
            unsafe {
                select_top_k::launch_unchecked(
                    &self.client,
                    cubes(layout.rows),
                    units(width),
                    arg(ranked),
                    arg(logits),
                    arg(&out),
                    layout.rows,
                    layout.vocab_size,
                    per_row,
                    index,
                    width,
                    layout.needs_logprobs && index + 1 == per_row,
                )
            };
        }
        out
    }

    /// Waits for the top k of the first `rows` rows of a selection.
    ///
    /// Returns `None` if a row has no token left, too many ties, a NaN or plus infinity. The caller must then
    /// read all the logits.
    pub fn download_top_k(
        &self,
        selection: &Handle,
        layout: SamplingLayout,
        rows: usize,
    ) -> Result<Option<Vec<TopK>>, Error> {
        let row_words = layout.selections_per_row() * SELECTION_WORDS;
        let read_row = |row: &[u32]| {
            let last = &row[row_words - SELECTION_WORDS..];
            let mut raw = None;
            if layout.needs_logprobs {
                raw = Some((read_candidates(last)?, f32::from_bits(last[1])));
            }
            Some(TopK { edited: read_candidates(&row[..SELECTION_WORDS])?, raw })
        };
        let words = self.download::<u32>(Self::slice(selection, 0, rows * row_words))?;
        Ok(words.chunks(row_words).map(read_row).collect())
    }
}

fn read_candidates(selection: &[u32]) -> Option<Vec<TopLogit>> {
    // The kernel reports a failure as a count that is beyond the capacity.
    let found = selection[HEADER_WORDS..].as_chunks().0.get(..selection[0] as usize)?;
    let candidate = |&[token, logit, raw_logit]: &[u32; CANDIDATE_WORDS]| TopLogit {
        token,
        logit: f32::from_bits(logit),
        raw_logit: f32::from_bits(raw_logit),
    };
    let mut candidates = Vec::from_iter(found.iter().map(candidate));
    candidates.sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
    candidates.truncate(TOP_K);
    (!candidates.is_empty()).then_some(candidates)
}

/// A cube selects from one row, in two passes with no sort. It writes selection number `index` of the row.
///
/// First each unit finds the maximum of its own logits, and the `TOP_K`th highest of those maxima becomes the
/// threshold. At least `TOP_K` logits reach it, and usually few more. The second pass writes out those that
/// do, except any that are ruled out.
#[cube(launch_unchecked)]
fn select_top_k(
    logits: &[f32],
    raw_logits: &[f32],
    out: &mut [u32],
    rows: usize,
    vocab_size: usize,
    per_row: usize,
    index: usize,
    #[comptime] width: usize,
    #[comptime] needs_log_sum: bool,
) {
    let unit = UNIT_POS as usize;
    let row = min(CUBE_POS, rows - 1);
    let first = row * vocab_size;
    let start = (row * per_row + index) * SELECTION_WORDS;
    let mut maxima = Shared::<[f32]>::new_slice(width);
    // The threshold, and the highest logit.
    let mut limits = Shared::<[f32]>::new_slice(2usize);
    let count = Shared::<[Atomic<u32>]>::new_slice(1usize);
    let mut unit_max = LOWEST.runtime();
    let mut is_valid = true;
    for round in 0..vocab_size.div_ceil(width * READ_AT_ONCE) {
        #[unroll]
        for part in 0..READ_AT_ONCE {
            let token = (round * READ_AT_ONCE + part) * width + unit;
            let logit = logits[first + min(token, vocab_size - 1)];
            unit_max = max(unit_max, select(token < vocab_size, logit, LOWEST));
            let bits = u32::reinterpret(logit);
            is_valid = is_valid && ((bits & 0x7f80_0000_u32) != 0x7f80_0000_u32 || bits == 0xff80_0000_u32);
        }
    }
    maxima[unit] = unit_max;
    if unit == 0 {
        count[0].store(0u32);
        limits[0] = LOWEST;
    }
    sync_cube();
    let mut rank = 0usize;
    for other in 0..width {
        rank +=
            select(maxima[other] > unit_max || (maxima[other] == unit_max && other < unit), 1usize, 0usize);
    }
    if rank == TOP_K - 1 {
        limits[0] = unit_max;
    }
    if rank == 0 {
        limits[1] = unit_max;
    }
    sync_cube();
    let threshold = limits[0];
    if !is_valid {
        count[0].fetch_add(SELECTION_WORDS as u32);
    } else if unit_max >= threshold && unit_max > LOWEST && CUBE_POS < rows {
        for round in 0..vocab_size.div_ceil(width * READ_AT_ONCE) {
            let mut found = Array::<f32>::new(READ_AT_ONCE);
            #[unroll]
            for part in 0..READ_AT_ONCE {
                found[part] =
                    logits[first + min((round * READ_AT_ONCE + part) * width + unit, vocab_size - 1)];
            }
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let token = (round * READ_AT_ONCE + part) * width + unit;
                if token < vocab_size && found[part] >= threshold && found[part] > LOWEST {
                    let place = min(count[0].fetch_add(1u32) as usize, CAPACITY - 1);
                    let at = start + HEADER_WORDS + CANDIDATE_WORDS * place;
                    out[at] = token as u32;
                    out[at + 1] = u32::reinterpret(found[part]);
                    out[at + 2] = u32::reinterpret(raw_logits[first + token]);
                }
            }
        }
    }
    if needs_log_sum {
        // The maxima have been used, so their array now takes each unit's sum.
        let mut sum = 0.0f32;
        for token in range_stepped(unit, vocab_size, width) {
            sum += max(logits[first + token] - limits[1], -100.0).exp();
        }
        maxima[unit] = sum;
    }
    sync_cube();
    if unit == 0 && CUBE_POS < rows {
        out[start] = count[0].load();
        if needs_log_sum {
            let mut sum = 0.0f32;
            for other in 0..width {
                sum += maxima[other];
            }
            out[start + 1] = u32::reinterpret(limits[1] + sum.ln());
        }
    }
}
