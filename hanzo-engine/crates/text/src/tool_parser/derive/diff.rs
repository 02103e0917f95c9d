//! Compares two renders atom by atom, so that a border never falls inside a tag or a word.

use crate::tool_parser::markup::{INDEX, atoms};

/// The length of what `first` and `second` both start with.
pub(super) fn common_prefix_len(first: &str, second: &str) -> usize {
    shared_len(atoms(first), atoms(second))
}

/// The length of what `first` and `second` both end with.
pub(super) fn common_suffix_len(first: &str, second: &str) -> usize {
    let backwards = |text| atoms(text).collect::<Vec<_>>().into_iter().rev();
    shared_len(backwards(first), backwards(second))
}

/// Any two single digits count as the same, since calls may be numbered.
fn shared_len<'a>(first: impl Iterator<Item = &'a str>, second: impl Iterator<Item = &'a str>) -> usize {
    let is_digit = |atom: &str| matches!(atom.as_bytes(), [b'0'..=b'9']);
    let shared = first.zip(second).take_while(|&(a, b)| a == b || (is_digit(a) && is_digit(b)));
    shared.map(|(atom, _)| atom.len()).sum()
}

/// The same markup of two calls, with a slot for the digits in which they differ.
pub(super) fn with_index_slots(first: &str, second: &str) -> String {
    first.chars().zip(second.chars()).map(|(a, b)| if a == b { a } else { INDEX }).collect()
}

/// Splits off the last `len` bytes.
pub(super) fn split_end(text: &str, len: usize) -> (&str, &str) {
    text.split_at(text.len() - len)
}
