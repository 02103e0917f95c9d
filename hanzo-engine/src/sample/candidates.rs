//! Finding the best few of a large vocabulary without sorting it.

use std::cmp::Ordering;

/// Logits are tested this many at a time, which vectorizes, as nearly all fall short.
const STRIDE: usize = 32;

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
        keep(index * STRIDE, logits, bar, &mut kept);
    }
    keep(logits.len() - rest.len(), rest, bar, &mut kept);
    kept
}

/// The best `count` of the tokens whose logit is at least `bar`, best first.
pub(super) fn best(logits: &[f32], count: usize, mut bar: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    for (index, logits) in logits.chunks(STRIDE).enumerate() {
        keep(index * STRIDE, logits, bar, &mut kept);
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

#[inline(always)]
fn keep(first: usize, logits: &[f32], bar: f32, kept: &mut Vec<Candidate>) {
    if logits.iter().fold(false, |any, &logit| any | (logit >= bar)) {
        // A mask, since a branch on each logit would often be mispredicted.
        let mut mask = logits.iter().rfold(0_u32, |mask, &logit| mask << 1 | u32::from(logit >= bar));
        while mask != 0 {
            let at = mask.trailing_zeros() as usize;
            kept.push(Candidate { token: (first + at) as u32, logit: logits[at] });
            mask &= mask - 1;
        }
    }
}
