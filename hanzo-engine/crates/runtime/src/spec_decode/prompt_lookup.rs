//! Prompt lookup, also called n-gram speculation: finds the longest earlier occurrence of the sequence's last tokens, and
//! proposes the tokens that followed it.

use std::collections::HashMap;

use super::estimates::AcceptanceRate;

/// The index is keyed by n-grams of this length, so no match is shorter.
const MIN_NGRAM: usize = 2;
/// A match longer than this predicts no better.
const MAX_NGRAM: usize = 12;
/// How many of the latest occurrences of the last two tokens are compared.
const MAX_CANDIDATES: usize = 32;
/// The acceptance rate that is first assumed after a match of each length, from `MIN_NGRAM` to `MAX_NGRAM`.
const PRIORS: [f64; MAX_NGRAM - MIN_NGRAM + 1] = [0.25, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9];

/// The `len` tokens before position `end` equal the sequence's last `len`.
#[derive(Clone, Copy)]
struct Match {
    end: usize,
    len: usize,
}

/// One sequence's n-gram index.
pub(super) struct PromptLookup {
    /// For each pair of tokens, the position after each of its occurrences.
    occurrences: HashMap<[u32; MIN_NGRAM], Vec<u32>>,
    num_indexed_tokens: usize,
    best_match: Option<Match>,
    /// By the length of the match, less `MIN_NGRAM`.
    rates: [AcceptanceRate; PRIORS.len()],
}

impl PromptLookup {
    pub fn new() -> Self {
        Self {
            occurrences: HashMap::new(),
            num_indexed_tokens: 0,
            best_match: None,
            rates: PRIORS.map(AcceptanceRate::new),
        }
    }

    /// Indexes the new tokens of `tokens`. Each one also shows whether a proposal would have been accepted, made or not.
    pub fn update(&mut self, tokens: &[u32]) {
        let is_prompt = self.num_indexed_tokens == 0;
        for end in self.num_indexed_tokens + 1..=tokens.len() {
            if let Some(best) = self.best_match {
                self.rates[best.len - MIN_NGRAM].observe(tokens[best.end] == tokens[end - 1]);
            }
            let Some(&last_pair) = tokens[..end].last_chunk() else { continue };
            let occurrences = self.occurrences.entry(last_pair).or_default();
            // How a prompt repeats itself says little about the output, so it is only indexed.
            if !is_prompt || end == tokens.len() {
                self.best_match = longest_match(&tokens[..end], occurrences, self.best_match);
            }
            occurrences.push(end as u32);
        }
        self.num_indexed_tokens = tokens.len();
    }

    /// The tokens that followed the best match, each with its acceptance rate if those before it are accepted.
    pub fn proposals<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, f64)> + 'a {
        self.best_match.into_iter().flat_map(move |best| {
            // Where the continuation reaches the end of the sequence, it goes on with its own proposals: a cycle.
            let continuation = tokens[best.end..].iter().copied().cycle();
            // Each accepted token lengthens the match by one.
            let rates = (best.len..).map(|len| self.rates[len.min(MAX_NGRAM) - MIN_NGRAM].get());
            continuation.zip(rates)
        })
    }
}

/// The longest match for the end of `tokens`, among the latest `occurrences` of its last pair and the extension of the
/// `previous` match by one token. A tie goes to that extension, and then to the latest occurrence.
fn longest_match(tokens: &[u32], occurrences: &[u32], previous: Option<Match>) -> Option<Match> {
    let match_ending_at = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(MAX_NGRAM).take_while(|(earlier, later)| earlier == later).count();
        Match { end, len }
    };
    let latest = &occurrences[occurrences.len().saturating_sub(MAX_CANDIDATES)..];
    let extended =
        previous.map(|previous| match_ending_at(previous.end + 1)).filter(|found| found.len >= MIN_NGRAM);
    latest.iter().map(|&end| match_ending_at(end as usize)).chain(extended).max_by_key(|found| found.len)
}
