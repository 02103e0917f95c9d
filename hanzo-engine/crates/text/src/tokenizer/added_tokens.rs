//! Finds the added tokens in a text, such as `<|im_end|>`, which are never split or merged.

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use hanzo_engine_core::Result;
use regex_automata::util::look::LookMatcher;
use tokenizers::AddedToken;

/// A stretch of the input.
#[derive(Clone, Copy)]
pub(super) struct TextSpan<'a> {
    pub text: &'a str,
    /// Whether this is the start of the whole input. Some tokenizers put a space only there.
    pub starts_input: bool,
}

impl TextSpan<'_> {
    pub fn slice(self, start: usize, end: usize) -> Self {
        Self { text: &self.text[start..end], starts_input: self.starts_input && start == 0 }
    }
}

pub(super) enum Segment<'a> {
    Text(TextSpan<'a>),
    Token(u32),
}

pub(super) struct AddedTokens {
    finder: AhoCorasick,
    /// Each token with its id, in the order of the finder's patterns.
    tokens: Vec<(u32, AddedToken)>,
    /// Which characters a token's `lstrip` and `rstrip` swallow.
    is_space: fn(char) -> bool,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<(u32, AddedToken)>, is_space: fn(char) -> bool) -> Result<Self, BuildError> {
        tokens.retain(|(_, token)| !token.content.is_empty());
        tokens.sort_by_key(|&(id, _)| id);
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|(_, token)| &token.content))?;
        Ok(Self { finder, tokens, is_space })
    }

    /// Visits, in order, the added tokens in `span` and the text between them.
    pub fn split(&self, span: TextSpan, mut visit: impl FnMut(Segment) -> Result<()>) -> Result<()> {
        let text = span.text;
        let mut consumed = 0;
        if !self.tokens.is_empty() {
            for found in self.finder.find_iter(text) {
                let (id, token) = &self.tokens[found.pattern()];
                let mut start = found.start();
                let mut end = found.end();
                if token.single_word && !is_whole_word(text, start, end) {
                    continue;
                }
                if token.lstrip && consumed < start {
                    start = consumed + text[consumed..start].trim_end_matches(self.is_space).len();
                }
                if token.rstrip {
                    end = text.len() - text[end..].trim_start_matches(self.is_space).len();
                }
                if consumed < start {
                    visit(Segment::Text(span.slice(consumed, start)))?;
                }
                visit(Segment::Token(*id))?;
                consumed = end;
            }
        }
        if consumed < text.len() {
            visit(Segment::Text(span.slice(consumed, text.len())))?;
        }
        Ok(())
    }
}

fn is_whole_word(text: &str, start: usize, end: usize) -> bool {
    let looks = LookMatcher::new();
    looks.is_word_start_half_unicode(text.as_bytes(), start).unwrap_or(true)
        && looks.is_word_end_half_unicode(text.as_bytes(), end).unwrap_or(true)
}
