//! Prompt lookup: guesses that the text goes on as it did the last time that it ended this way.

use std::collections::HashMap;

use super::odds::Rate;

/// Longer matches are no better a sign.
const LONGEST: usize = 12;
/// How many earlier places of the last two tokens are compared.
const CANDIDATES: usize = 32;
/// How often a match of 2, 3, ... tokens is first assumed to go on.
const PRIORS: [f64; LONGEST - 1] = [0.25, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9];

/// One sequence's index.
pub(super) struct Lookup {
    /// For each pair of tokens, the positions that follow it.
    after: HashMap<[u32; 2], Vec<u32>>,
    indexed: usize,
    /// Where the best earlier match ends, and its length.
    found: Option<(usize, usize)>,
    rates: [Rate; LONGEST - 1],
}

impl Lookup {
    pub fn new() -> Self {
        Self { after: HashMap::new(), indexed: 0, found: None, rates: PRIORS.map(Rate::new) }
    }

    /// Catches up with `tokens`. Each new one shows whether a guess would have been right, made or not.
    pub fn follow(&mut self, tokens: &[u32]) {
        let is_new = self.indexed == 0;
        for end in self.indexed + 1..=tokens.len() {
            if let Some((at, len)) = self.found {
                self.rates[len - 2].observe(tokens[at] == tokens[end - 1]);
            }
            let Some(&pair) = tokens[..end].last_chunk() else { continue };
            let places = self.after.entry(pair).or_default();
            // How a prompt repeats itself says little about its answer.
            if !is_new || end == tokens.len() {
                let followed =
                    self.found.map(|(at, _)| at + 1).filter(|&at| at >= 2 && tokens[at - 2..at] == pair);
                let earlier =
                    places.iter().rev().take(CANDIDATES).rev().map(|&at| at as usize).chain(followed);
                let shared = |at: usize| {
                    (1..=LONGEST.min(at)).take_while(|back| tokens[at - back] == tokens[end - back]).count()
                };
                self.found = earlier.map(|at| (at, shared(at))).max_by_key(|&(_, len)| len);
            }
            places.push(end as u32);
        }
        self.indexed = tokens.len();
    }

    /// The tokens that would follow, each with the chance that it is right if those before it are.
    pub fn guesses<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, f64)> + 'a {
        self.found.into_iter().flat_map(move |(at, len)| {
            // A match that overlaps its own end is a cycle.
            tokens[at..]
                .iter()
                .cycle()
                .zip(len..)
                .map(|(&token, len)| (token, self.rates[len.min(LONGEST) - 2].get()))
        })
    }
}
