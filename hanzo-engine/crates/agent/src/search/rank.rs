//! Cuts pages into passages, and picks those that best match a query by BM25.

use std::collections::{BTreeMap, BTreeSet};

use crate::sources::Quote;

const MAX_PASSAGE_BYTES: usize = 500;
/// BM25's usual `k1`, which sets how soon the repeats of a term stop counting.
const K1: f32 = 1.2;
/// BM25's usual `b`, which sets how much a passage's length counts against it.
const B: f32 = 0.75;
/// Only this many of the best passages are tokenized to see whether they fit.
const MAX_CANDIDATES: usize = 256;

struct Passage<'a> {
    page: usize,
    /// Its index among the passages of its page.
    position: usize,
    text: &'a str,
}

/// Keeps the best passages that fit in `budget` tokens, in their original order. A page with none is left out.
pub(super) fn best_passages(
    query: &str,
    pages: &[Quote],
    mut budget: usize,
    count_tokens: impl Fn(&str) -> usize,
) -> Vec<Quote> {
    let mut passages = Vec::new();
    for (page, quote) in pages.iter().enumerate() {
        for (position, text) in split_passages(&quote.text).into_iter().enumerate() {
            passages.push(Passage { page, position, text });
        }
    }
    let mut ranked: Vec<_> = bm25_scores(query, &passages).into_iter().zip(passages).collect();
    // Among equal scores, the starts of the pages come first.
    ranked.sort_by(|(score_a, a), (score_b, b)| score_b.total_cmp(score_a).then(a.position.cmp(&b.position)));

    let mut chosen_by_page = vec![BTreeMap::new(); pages.len()];
    for (_, passage) in ranked.into_iter().take(MAX_CANDIDATES) {
        let chosen = &mut chosen_by_page[passage.page];
        let mut cost = count_tokens(passage.text);
        if chosen.is_empty() {
            let source = &pages[passage.page].source;
            cost += count_tokens(&source.title) + count_tokens(&source.url);
        }
        if cost <= budget {
            budget -= cost;
            chosen.insert(passage.position, passage.text);
        }
    }

    let mut quotes = Vec::new();
    for (page, chosen) in pages.iter().zip(chosen_by_page) {
        if !chosen.is_empty() {
            let texts: Vec<_> = chosen.into_values().collect();
            quotes.push(Quote { source: page.source.clone(), text: texts.join("\n") });
        }
    }
    quotes
}

/// Short lines share a passage, and long ones are cut.
fn split_passages(text: &str) -> Vec<&str> {
    let mut passages = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        let (passage, later) = rest.split_at(first_passage_len(rest));
        passages.push(passage.trim_end());
        rest = later.trim_start();
    }
    passages
}

/// A passage ends at a line if it can, or else at a sentence, or else at a word, but not in its first third.
fn first_passage_len(text: &str) -> usize {
    if text.len() <= MAX_PASSAGE_BYTES {
        return text.len();
    }
    let longest = &text[..text.floor_char_boundary(MAX_PASSAGE_BYTES)];
    for separator in ["\n", ". ", " "] {
        if let Some(offset) = longest.rfind(separator)
            && offset > MAX_PASSAGE_BYTES / 3
        {
            return offset + 1;
        }
    }
    longest.len()
}

/// The lowercase words of `text`. In Chinese and Japanese, which have no spaces, each character counts as a word.
fn words(text: &str) -> Vec<String> {
    let is_cjk = |character: char| ('\u{2e80}'..'\u{a000}').contains(&character);
    let runs = text.split(|character: char| !character.is_alphanumeric());
    runs.flat_map(|run| run.split_inclusive(is_cjk)).map(str::to_lowercase).collect()
}

/// What BM25 needs to know of one passage.
struct TermCounts {
    word_count: f32,
    /// How often each of the query's terms occurs.
    frequencies: Vec<f32>,
}

impl TermCounts {
    fn new(text: &str, terms: &BTreeSet<String>) -> Self {
        let words = words(text);
        let frequency = |term| words.iter().filter(|&word| word == term).count() as f32;
        Self { word_count: words.len() as f32, frequencies: terms.iter().map(frequency).collect() }
    }
}

fn bm25_scores(query: &str, passages: &[Passage]) -> Vec<f32> {
    let terms = BTreeSet::from_iter(words(query));
    let counts: Vec<_> = passages.iter().map(|passage| TermCounts::new(passage.text, &terms)).collect();
    let passage_count = counts.len() as f32;
    let mean_word_count =
        (counts.iter().map(|counts| counts.word_count).sum::<f32>() / passage_count).max(1.0);

    let inverse_document_frequency = |term: usize| {
        let with_term = counts.iter().filter(|counts| counts.frequencies[term] > 0.0).count() as f32;
        ((passage_count - with_term + 0.5) / (with_term + 0.5)).ln_1p()
    };
    let idfs: Vec<_> = (0..terms.len()).map(inverse_document_frequency).collect();

    let score = |counts: &TermCounts| {
        let damping = K1 * (1.0 - B + B * counts.word_count / mean_word_count);
        counts
            .frequencies
            .iter()
            .zip(&idfs)
            .map(|(frequency, idf)| idf * frequency / (frequency + damping))
            .sum()
    };
    counts.iter().map(score).collect()
}
