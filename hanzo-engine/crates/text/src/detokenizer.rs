//! Incremental detokenization: turns the bytes of generated tokens into text that is safe to stream.
//!
//! A token can end in the middle of a character or of a stop string. Those bytes are held back until later tokens
//! settle them, so a client never sees half a character or any part of a stop string.

use std::mem::take;

/// The text of one sequence.
#[derive(Clone)]
pub struct Detokenizer {
    stop_strings: Vec<String>,
    /// The start of a character whose other bytes have not arrived.
    incomplete_char: Vec<u8>,
    /// Text that may be the start of a stop string.
    held_back: String,
    stopped_by: Option<String>,
}

impl Detokenizer {
    pub fn new(stop_strings: Vec<String>) -> Self {
        Self { stop_strings, incomplete_char: Vec::new(), held_back: String::new(), stopped_by: None }
    }

    /// The stop string that ended the text, if one has.
    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.as_deref()
    }

    /// Whether the last token ended in the middle of a character.
    pub fn is_inside_character(&self) -> bool {
        !self.incomplete_char.is_empty()
    }

    /// Adds a token's bytes, and returns the text that is now certain.
    ///
    /// If `may_stop` is false, a stop string that ends in these bytes is ordinary text.
    pub fn push(&mut self, bytes: &[u8], may_stop: bool) -> String {
        let searched_len = self.held_back.len();
        self.decode_utf8(bytes);
        if may_stop && let Some((start, stop)) = self.find_stop_string(searched_len) {
            self.stopped_by = Some(stop.to_owned());
            self.incomplete_char.clear();
            self.held_back.truncate(start);
            return take(&mut self.held_back);
        }
        let certain_len = strip_partial_marker(&self.held_back, &self.stop_strings).len();
        self.held_back.drain(..certain_len).collect()
    }

    /// Returns what was held back. A character that was cut off becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        let mut text = take(&mut self.held_back);
        text += &String::from_utf8_lossy(&take(&mut self.incomplete_char));
        text
    }

    /// The first stop string in `held_back` that ends after `searched_len` bytes, with its start.
    fn find_stop_string(&self, searched_len: usize) -> Option<(usize, &str)> {
        let matches = self.stop_strings.iter().filter_map(|stop| {
            let earliest = self.held_back.ceil_char_boundary((searched_len + 1).saturating_sub(stop.len()));
            let offset = self.held_back[earliest..].find(stop)?;
            Some((earliest + offset, stop.as_str()))
        });
        matches.min()
    }

    /// Appends the whole characters to `held_back`, and keeps an unfinished last one for the next token.
    fn decode_utf8(&mut self, new_bytes: &[u8]) {
        let mut bytes = take(&mut self.incomplete_char);
        bytes.extend_from_slice(new_bytes);
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.held_back.push_str(chunk.valid());
            let Err(error) = str::from_utf8(chunk.invalid()) else { continue };
            let is_only_unfinished = error.error_len().is_none() && chunks.peek().is_none();
            if is_only_unfinished {
                self.incomplete_char = chunk.invalid().into();
            } else {
                self.held_back.push(char::REPLACEMENT_CHARACTER);
            }
        }
    }
}

/// `text` without its longest suffix that more text could complete into one of `markers`.
pub(crate) fn strip_partial_marker<'a>(text: &'a str, markers: &[impl AsRef<str>]) -> &'a str {
    let markers = || markers.iter().map(AsRef::as_ref);
    let longest = markers().map(str::len).max().unwrap_or(0);
    for start in text.len().saturating_sub(longest)..text.len() {
        if let Some(suffix) = text.get(start..)
            && markers().any(|marker| marker.len() > suffix.len() && marker.starts_with(suffix))
        {
            return &text[..start];
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use hanzo_engine_core::random::Random;

    use super::*;

    #[test]
    fn any_split_of_the_bytes_gives_the_text_before_the_stop() {
        let alphabet: [&[u8]; 7] = [b"a", b"b", b"#", "é".as_bytes(), "🦉".as_bytes(), b"\xf0\x9f", b"\xff"];
        let mut random = Random::new("stream");
        for _ in 0..5000 {
            let bytes: Vec<u8> =
                (0..random.below(20)).flat_map(|_| alphabet[random.below(7)]).copied().collect();
            let stop = ["#a#b", "aa", "é🦉", "never"][random.below(4)];
            let mut detokenizer = Detokenizer::new(vec![stop.into()]);
            let mut text = String::new();
            let mut rest = &bytes[..];
            while !rest.is_empty() && detokenizer.stopped_by().is_none() {
                text +=
                    &detokenizer.push(rest.split_off(..1 + random.below(rest.len().min(5))).unwrap(), true);
            }
            text += &detokenizer.finish();
            let whole = String::from_utf8_lossy(&bytes);
            assert_eq!(
                (text.as_str(), detokenizer.stopped_by()),
                (whole.split(stop).next().unwrap(), whole.contains(stop).then_some(stop))
            );
        }
    }
}
