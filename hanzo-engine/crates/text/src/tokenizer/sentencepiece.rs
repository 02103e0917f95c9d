//! SentencePiece's merge rule, for vocabularies that have scores and no list of merges.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Starts from characters, and keeps joining the neighbours whose union has the best score, leftmost first.
///
/// Emits each token with the byte at which it starts.
pub(super) fn encode(
    text: &str,
    id_of: impl Fn(&str) -> Option<u32>,
    scores: &[f32],
    unknown: Option<u32>,
    mut emit: impl FnMut(u32, usize),
) {
    // Indexed by the byte at which a symbol starts. A symbol that has been absorbed ends at zero.
    let (mut ends, mut previous) = (vec![0; text.len()], vec![0; text.len() + 1]);
    for (start, character) in text.char_indices() {
        ends[start] = start + character.len_utf8();
        previous[ends[start]] = start;
    }
    let candidate = |ends: &[usize], start: usize| {
        let end = *ends.get(ends[start])?;
        Some((rank(*scores.get(id_of(&text[start..end])? as usize)?), Reverse(start), end))
    };
    let mut queue: BinaryHeap<_> =
        text.char_indices().filter_map(|(start, _)| candidate(&ends, start)).collect();
    while let Some((_, Reverse(start), end)) = queue.pop() {
        let middle = ends[start];
        if middle == 0 || ends.get(middle) != Some(&end) {
            continue;
        }
        (ends[start], ends[middle], previous[end]) = (end, 0, start);
        queue.extend(candidate(&ends, start));
        queue.extend((start > 0).then(|| candidate(&ends, previous[start])).flatten());
    }

    let mut start = 0;
    let mut follows_unknown = false;
    while let Some(&end) = ends.get(start) {
        let symbol = &text[start..end];
        let byte_ids =
            || symbol.bytes().map(|byte| id_of(&format!("<0x{byte:02X}>"))).collect::<Option<Vec<_>>>();
        let mut is_unknown = false;
        if let Some(id) = id_of(symbol) {
            emit(id, start);
        } else if let Some(ids) = byte_ids() {
            for (offset, id) in ids.into_iter().enumerate() {
                emit(id, start + offset);
            }
        } else {
            // A run of characters that the vocabulary lacks is one unknown token.
            is_unknown = true;
            if !follows_unknown && let Some(id) = unknown {
                emit(id, start);
            }
        }
        follows_unknown = is_unknown;
        start = end;
    }
}

/// An integer that orders as the score does.
fn rank(score: f32) -> i32 {
    let magnitude = score.abs().to_bits() as i32;
    if score < 0.0 { -magnitude } else { magnitude }
}
