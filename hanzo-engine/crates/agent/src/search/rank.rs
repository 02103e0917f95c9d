//! Chooses passages by BM25.

use std::collections::BTreeSet;

use super::Quote;

const PASSAGE_BYTES: usize = 500;
/// BM25's usual constants: how soon repeats stop counting, and how much length does.
const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;
/// Only so many of the best are tokenized.
const MAX_TRIED: usize = 256;

/// Keeps the best passages of `pages` that fit in `budget`, in their own order. `count` gives a text's tokens.
pub(super) fn best_passages(
    query: &str,
    pages: Vec<Quote>,
    mut budget: usize,
    count: impl Fn(&str) -> usize,
) -> Vec<Quote> {
    let of_page = |(page, (_, text)): (usize, &'_ Quote)| {
        passages_of(text).into_iter().enumerate().map(move |(place, text)| (page, place, text))
    };
    let passages = Vec::from_iter(pages.iter().enumerate().flat_map(of_page));
    let scores = scores(query, passages.iter().map(|(.., text)| &**text));
    let mut order = Vec::from_iter(0..passages.len());
    // Where the words do not decide, the starts of the pages come first.
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(passages[a].1.cmp(&passages[b].1)));

    let mut chosen = vec![BTreeSet::new(); pages.len()];
    for (page, place, text) in order.into_iter().take(MAX_TRIED).map(|index| &passages[index]) {
        let source = &pages[*page].0;
        let heading = if chosen[*page].is_empty() { count(&source.title) + count(&source.url) } else { 0 };
        if let Some(left) = budget.checked_sub(heading + count(text)) {
            budget = left;
            chosen[*page].insert((place, &**text));
        }
    }
    let quoted = pages.iter().zip(chosen).filter(|(_, own)| !own.is_empty());
    quoted
        .map(|((source, _), own)| {
            (source.clone(), Vec::from_iter(own.into_iter().map(|(_, text)| text)).join("\n"))
        })
        .collect()
}

/// Short lines are joined, and long ones cut at a sentence or a word.
fn passages_of(text: &str) -> Vec<String> {
    let (mut passages, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let most = &rest[..rest.floor_char_boundary(PASSAGE_BYTES)];
        let late_break = |mark| most.rfind(mark).filter(|&at| at > PASSAGE_BYTES / 3).map(|at| at + 1);
        let cut = ["\n", ". ", " "].into_iter().find_map(late_break).filter(|_| most.len() < rest.len());
        let (passage, later) = rest.split_at(cut.unwrap_or(most.len()));
        passages.push(passage.trim_end().to_owned());
        rest = later.trim_start();
    }
    passages
}

/// In scripts that have no spaces, each character counts as a word.
fn words_of(text: &str) -> Vec<String> {
    let stands_alone = |character: char| ('\u{2e80}'..'\u{a000}').contains(&character);
    let runs = text.split(|character: char| !character.is_alphanumeric());
    runs.flat_map(|run| run.split_inclusive(stands_alone)).map(str::to_lowercase).collect()
}

fn scores<'a>(query: &str, passages: impl Iterator<Item = &'a str>) -> Vec<f32> {
    let terms = BTreeSet::from_iter(words_of(query));
    let tally = |text| {
        let words = words_of(text);
        let repeats = terms.iter().map(|term| words.iter().filter(|word| *word == term).count() as f32);
        (words.len() as f32, Vec::from_iter(repeats))
    };
    let tallies = Vec::from_iter(passages.map(tally));
    let total = tallies.len() as f32;
    let mean_len = (tallies.iter().map(|(len, _)| len).sum::<f32>() / total).max(1.0);
    let rarity = |term: usize| {
        let having = tallies.iter().filter(|(_, repeats)| repeats[term] > 0.0).count() as f32;
        ((total - having + 0.5) / (having + 0.5)).ln_1p()
    };
    let rarities = Vec::from_iter((0..terms.len()).map(rarity));
    let score = |(len, repeats): &(f32, Vec<f32>)| {
        let damping = SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * len / mean_len);
        repeats.iter().zip(&rarities).map(|(repeats, rarity)| rarity * repeats / (repeats + damping)).sum()
    };
    tallies.iter().map(score).collect()
}
