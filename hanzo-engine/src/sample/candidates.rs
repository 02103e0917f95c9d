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
    for (index, logits) in logits.chunks(STRIDE).enumerate() {
        keep(index * STRIDE, logits, bar, &mut kept);
    }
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

fn keep(first: usize, logits: &[f32], bar: f32, kept: &mut Vec<Candidate>) {
    if logits.iter().fold(false, |any, &logit| any | (logit >= bar)) {
        let candidates = (first as u32..).zip(logits).map(|(token, &logit)| Candidate { token, logit });
        kept.extend(candidates.filter(|candidate| candidate.logit >= bar));
    }
}
