//! BPE by SentencePiece's rule, for vocabularies that have a score for each token and no list of merges.
//!
//! Starting from single characters, it keeps merging the two neighbours whose union has the highest score.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A possible merge of the two symbols in `start..end`. The greatest has the best score, and is then the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merge {
    priority: i32,
    start: Reverse<usize>,
    end: usize,
}

/// Emits each token of `text` with the byte at which it starts.
pub(super) fn encode(
    text: &str,
    id_of: impl Fn(&str) -> Option<u32>,
    scores: &[f32],
    unknown_id: Option<u32>,
    mut emit: impl FnMut(u32, usize),
) {
    let symbol_ends = merge_symbols(text, |symbol| scores.get(id_of(symbol)? as usize).copied());
    let byte_fallback_ids = |symbol: &str| {
        symbol.bytes().map(|byte| id_of(&format!("<0x{byte:02X}>"))).collect::<Option<Vec<_>>>()
    };

    let mut start = 0;
    let mut follows_unknown = false;
    while let Some(&end) = symbol_ends.get(start) {
        let symbol = &text[start..end];
        let mut is_unknown = false;
        if let Some(id) = id_of(symbol) {
            emit(id, start);
        } else if let Some(ids) = byte_fallback_ids(symbol) {
            for (offset, id) in ids.into_iter().enumerate() {
                emit(id, start + offset);
            }
        } else {
            // A run of characters that the vocabulary lacks is one unknown token.
            is_unknown = true;
            if !follows_unknown && let Some(id) = unknown_id {
                emit(id, start);
            }
        }
        follows_unknown = is_unknown;
        start = end;
    }
}

/// Merges as far as possible. The result has each symbol's end at the index of its first byte, and zero elsewhere.
fn merge_symbols(text: &str, score_of: impl Fn(&str) -> Option<f32>) -> Vec<usize> {
    // These two make a doubly linked list of the symbols, indexed by the byte at which each starts.
    let mut ends = vec![0; text.len()];
    let mut previous_starts = vec![0; text.len() + 1];
    for (start, character) in text.char_indices() {
        let end = start + character.len_utf8();
        ends[start] = end;
        previous_starts[end] = start;
    }
    let merge_with_next = |ends: &[usize], start: usize| {
        let end = *ends.get(ends[start])?;
        let score = score_of(&text[start..end])?;
        Some(Merge { priority: ordered_bits(score), start: Reverse(start), end })
    };

    let mut queue: BinaryHeap<_> =
        text.char_indices().filter_map(|(start, _)| merge_with_next(&ends, start)).collect();
    while let Some(Merge { start: Reverse(start), end, .. }) = queue.pop() {
        let middle = ends[start];
        let is_stale = middle == 0 || ends.get(middle) != Some(&end);
        if is_stale {
            continue;
        }
        ends[start] = end;
        ends[middle] = 0;
        previous_starts[end] = start;
        queue.extend(merge_with_next(&ends, start));
        if start > 0 {
            queue.extend(merge_with_next(&ends, previous_starts[start]));
        }
    }
    ends
}

/// An integer that orders as the score does, with both zeros equal.
fn ordered_bits(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    if score < 0.0 { -magnitude } else { magnitude }
}
