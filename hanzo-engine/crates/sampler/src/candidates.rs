//! Finding the best few of a large vocabulary without sorting it.

use std::cmp::Ordering;

/// Logits are tested this many at a time, which vectorizes, as nearly all fall short.
const STRIDE: usize = 32;
/// [`Peaks`] sees the logits as squares of this side.
const SIDE: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// Ties go to the lower id.
    pub fn best_first(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }
}

/// The tokens whose logit is at least `bar`, in order of id.
pub(super) fn above(logits: &[f32], bar: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    let (strides, rest) = logits.as_chunks::<STRIDE>();
    for (index, logits) in strides.iter().enumerate() {
        keep((index * STRIDE, 1), logits, bar, &mut kept);
    }
    keep((logits.len() - rest.len(), 1), rest, bar, &mut kept);
    kept
}

/// The largest logit in each column of each square, so that a search reads only the columns that matter.
pub(super) struct Peaks<'a> {
    logits: &'a [f32],
    peaks: Vec<[f32; SIDE]>,
}

impl<'a> Peaks<'a> {
    pub fn of(logits: &'a [f32]) -> Self {
        // `f32::max` is slower, for the sake of NaNs, and there are none.
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let peaks = logits.as_chunks::<SIDE>().0.as_chunks::<SIDE>().0.iter().map(|square| {
            square.iter().fold(square[0], |peaks, row| std::array::from_fn(|at| larger(peaks[at], row[at])))
        });
        Self { logits, peaks: peaks.collect() }
    }

    /// The tokens whose logit is at least `bar`, in no particular order.
    pub fn above(&self, bar: f32) -> Vec<Candidate> {
        let (peaks, mut kept) = (above(self.peaks.as_flattened(), bar), Vec::new());
        // Past an eighth of the columns, it is quicker to read straight through.
        if peaks.len() > self.peaks.len() * SIDE / 8 {
            return above(self.logits, bar);
        }
        for peak in peaks {
            let (square, column) = (peak.token as usize / SIDE, peak.token as usize % SIDE);
            let first = square * SIDE * SIDE + column;
            let logits: [f32; SIDE] = std::array::from_fn(|row| self.logits[first + row * SIDE]);
            keep((first, SIDE), &logits, bar, &mut kept);
        }
        let squared = self.peaks.len() * SIDE * SIDE;
        for (index, logits) in self.logits[squared..].chunks(STRIDE).enumerate() {
            keep((squared + index * STRIDE, 1), logits, bar, &mut kept);
        }
        kept
    }
}

/// The best `count` of the tokens whose logit is at least `bar`, best first.
pub(super) fn best(logits: &[f32], count: usize, mut bar: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    for (index, logits) in logits.chunks(STRIDE).enumerate() {
        keep((index * STRIDE, 1), logits, bar, &mut kept);
        if kept.len() > 2 * count + STRIDE {
            bar = kept.select_nth_unstable_by(count, Candidate::best_first).1.logit;
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(Candidate::best_first);
    kept.truncate(count);
    kept
}

/// Keeps the fewest of the best candidates whose weights come to `wanted`, in no particular order.
pub(super) fn cover(kept: &mut Vec<Candidate>, wanted: f32, weight: impl Fn(&Candidate) -> f32) {
    let (mut undecided, mut wanted) = (0..kept.len(), f64::from(wanted));
    while undecided.len() > 1 {
        let half = undecided.len() / 2;
        let (better, ..) = kept[undecided.clone()].select_nth_unstable_by(half, Candidate::best_first);
        let sum: f64 = better.iter().map(|candidate| f64::from(weight(candidate))).sum();
        if sum >= wanted {
            undecided.end = undecided.start + half;
        } else {
            undecided.start += half;
            wanted -= sum;
        }
    }
    kept.truncate(undecided.end);
}

/// The logits are those of the token `first`, and of each `step` tokens after it.
#[inline(always)]
fn keep((first, step): (usize, usize), logits: &[f32], bar: f32, kept: &mut Vec<Candidate>) {
    if logits.iter().fold(false, |any, &logit| any | (logit >= bar)) {
        // A mask, since a branch on each logit would often be mispredicted.
        let mut mask = logits.iter().rfold(0_u32, |mask, &logit| mask << 1 | u32::from(logit >= bar));
        while mask != 0 {
            let at = mask.trailing_zeros() as usize;
            kept.push(Candidate { token: (first + at * step) as u32, logit: logits[at] });
            mask &= mask - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use hanzo_engine_core::random::splitmix64;

    use super::*;

    #[test]
    fn peaks_find_the_tokens_that_a_filter_does() {
        for len in [1, 255, 256, 257, 1000, 5000] {
            let logit =
                |token| if token % 7 == 3 { f32::NEG_INFINITY } else { (splitmix64(token) % 1000) as f32 };
            let logits: Vec<_> = (0..len).map(logit).collect();
            for bar in [0.0, 900.0, 995.0, 999.0, 1000.0] {
                let mut found: Vec<_> =
                    Peaks::of(&logits).above(bar).iter().map(|each| (each.token, each.logit)).collect();
                found.sort_by_key(|&(token, _)| token);
                let expected = (0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= bar);
                assert_eq!(found, expected.collect::<Vec<_>>());
            }
        }
    }
}
