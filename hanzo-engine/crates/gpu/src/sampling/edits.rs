//! Changes to logits, as one buffer of words, and the kernels that apply them.
//!
//! Every row has the same number of words, so that a CUDA graph can be replayed on new ones:
//!
//! | Part | Words |
//! |---|---|
//! | Header | The number of edited tokens, and the repetition penalty |
//! | Edits | For each token, its id with [`IS_REPEATED`], and its bias. Then padding |
//! | Bitmask | A bit for each token, if any row has a bitmask |

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_types::{LogitEdits, TopKRequest};

use crate::floats::LOWEST;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 256;
const HEADER_WORDS: usize = 2;
const IS_REPEATED: u32 = 1 << 31;
/// Rows have room for at least this many edits, so that a short output does not keep changing the layout.
const MIN_PADDED_EDITS: usize = 256;

/// The sizes of a batch's edits, which decide the kernels that are launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SamplingLayout {
    pub(super) rows: usize,
    pub(super) vocab_size: usize,
    pub(super) needs_logprobs: bool,
    max_edits: usize,
    bitmask_words: usize,
}

/// A batch's edits, on the host.
pub struct SamplingInputs {
    /// How `words` is laid out.
    pub layout: SamplingLayout,
    /// Empty if no row has an edit.
    pub words: Vec<u32>,
}

impl SamplingLayout {
    fn row_words(self) -> usize {
        HEADER_WORDS + 2 * self.max_edits + self.bitmask_words
    }

    /// Whether any row has an edit or a bitmask.
    pub fn has_edits(self) -> bool {
        self.row_words() > HEADER_WORDS
    }
}

impl SamplingInputs {
    /// Describes the edits of `rows` rows of `vocab_size` logits. Rows beyond the request's have none.
    pub fn new(request: &TopKRequest, rows: usize, vocab_size: usize) -> Self {
        let most_edits = request.rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0);
        let has_bitmask = request.rows.iter().any(|row| row.bitmask.is_some());
        let layout = SamplingLayout {
            rows,
            vocab_size,
            needs_logprobs: request.needs_logprobs,
            max_edits: if most_edits > 0 { most_edits.max(MIN_PADDED_EDITS).next_power_of_two() } else { 0 },
            bitmask_words: if has_bitmask { vocab_size.div_ceil(32) } else { 0 },
        };
        let mut words = Vec::new();
        if !layout.has_edits() {
            return Self { layout, words };
        }
        let no_edits = LogitEdits::default();
        for row in (0..rows).map(|row| request.rows.get(row).unwrap_or(&no_edits)) {
            let end = words.len() + layout.row_words();
            words.extend([row.tokens.len() as u32, row.repetition_penalty.to_bits()]);
            for edit in &row.tokens {
                // Not every shader language can compute with minus infinity.
                let bias = if edit.bias == f32::NEG_INFINITY { 2.0 * LOWEST } else { edit.bias };
                words.extend([edit.token | if edit.is_repeated { IS_REPEATED } else { 0 }, bias.to_bits()]);
            }
            words.resize(end - layout.bitmask_words, 0);
            words.extend(row.bitmask.iter().flatten());
            words.resize(end, u32::MAX);
        }
        Self { layout, words }
    }
}

impl Gpu {
    /// Returns a copy of `logits` with the edits applied. A token that is ruled out gets [`LOWEST`] or less.
    pub(super) fn edit_logits(&self, logits: &Handle, edits: &Handle, layout: SamplingLayout) -> Handle {
        let SamplingLayout { rows, vocab_size, max_edits, bitmask_words, .. } = layout;
        bounds::edit_logits(words(edits), rows, layout.row_words());
        let out = self.empty(words(logits));
        let sizes = || EditSizesLaunch::new(rows, vocab_size, layout.row_words(), max_edits, bitmask_words);
        // SAFETY: the caller showed that `logits`, and so `out`, is `rows` rows of `vocab_size`, and
        // `bounds::edit_logits` that `edits` has a row of the layout for each. A bitmask is read only if the
        // layout has one, which covers the vocabulary. Whatever the words of `edits` are, the kernels skip a
        // row, an edit or a token that is beyond these sizes.
        unsafe {
            let count = cubes((rows * vocab_size).div_ceil(UNITS));
            mask_logits::launch_unchecked(
                &self.client,
                count,
                units(UNITS),
                arg(logits),
                arg(edits),
                arg(&out),
                sizes(),
            );
            if max_edits > 0 {
                let count = cubes((rows * max_edits).div_ceil(UNITS));
                penalize::launch_unchecked(&self.client, count, units(UNITS), arg(edits), arg(&out), sizes());
            }
        }
        out
    }
}

#[derive(CubeLaunch, CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct EditSizes {
    rows: usize,
    vocab_size: usize,
    row_words: usize,
    max_edits: usize,
    bitmask_words: usize,
}

/// A unit copies one logit, unless its row's bitmask rules it out.
#[cube(launch_unchecked)]
fn mask_logits(logits: &[f32], edits: &[u32], out: &mut [f32], sizes: EditSizes) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    let (row, token) = (index / sizes.vocab_size, index % sizes.vocab_size);
    if row < sizes.rows {
        let mut bits = 0xffff_ffff_u32;
        if sizes.bitmask_words > 0 {
            bits = edits[(row + 1) * sizes.row_words - sizes.bitmask_words + token / 32];
        }
        out[index] = select((bits >> (token % 32) as u32) & 1 == 1, logits[index], LOWEST);
    }
}

/// A unit applies one edit, unless its token has been ruled out.
#[cube(launch_unchecked)]
fn penalize(edits: &[u32], logits: &mut [f32], sizes: EditSizes) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    let (row, edit) = (index / sizes.max_edits, index % sizes.max_edits);
    let start = min(row, sizes.rows - 1) * sizes.row_words;
    let word = edits[start + HEADER_WORDS + 2 * edit];
    let token = (word & (IS_REPEATED - 1)) as usize;
    if row < sizes.rows && edit < edits[start] as usize && token < sizes.vocab_size {
        let mut logit = logits[row * sizes.vocab_size + token];
        if logit > LOWEST {
            if word >= IS_REPEATED {
                let penalty = f32::reinterpret(edits[start + 1]);
                logit = select(logit > 0.0, logit / penalty, logit * penalty);
            }
            let bias = f32::reinterpret(edits[start + HEADER_WORDS + 2 * edit + 1]);
            logits[row * sizes.vocab_size + token] = logit + bias;
        }
    }
}
