//! The tokenizer: the `tokenizers` crate's parts, driven so that long runs and quoted control tokens are safe.

mod assembled;
pub(crate) mod gguf;
mod json;
mod pieces;
mod pre_tokenizers;
mod sentencepiece;
mod split;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use aho_corasick::AhoCorasick;
use pieces::{Pieces, Spelling};
use split::Stage;
use tokenizers::{Model as _, OffsetReferential, OffsetType};

use crate::error::contain;
use crate::{Error, Result};

/// Tokenizing takes many times the size of its text in memory. This is about two million tokens.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// Longer texts take turns, for the same reason.
const LONG_TEXT_BYTES: usize = 256 << 10;

/// Converts between text and token ids. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer(Arc<Inner>);

struct Inner {
    parts: Parts,
    pieces: Pieces,
    control_tokens: AhoCorasick,
    one_long_text: Mutex<()>,
}

/// What a file says about its tokenizer.
struct Parts {
    /// The added tokens, the normalizer and the vocabulary.
    library: tokenizers::Tokenizer,
    stages: Vec<Stage>,
    /// If present, words are merged by these SentencePiece scores instead of the library's model.
    scores: Option<Vec<f32>>,
    spelling: Spelling,
    /// Whether encoding puts a space before the text, which decoding removes.
    adds_space: bool,
    frame: Frame,
}

/// The special tokens that go around a text, or a pair of texts.
#[derive(Default)]
pub(crate) struct Frame {
    pub start: Vec<u32>,
    pub between: Vec<u32>,
    pub end: Vec<u32>,
    /// Whether the model is told which tokens are of the second text.
    pub marks_second: bool,
}

impl Tokenizer {
    fn new(parts: Parts) -> Result<Self, tokenizers::Error> {
        let added = parts.library.get_added_vocabulary().get_added_tokens_decoder().values();
        let control_tokens =
            AhoCorasick::new(added.filter(|token| token.special).map(|token| &token.content))?;
        let pieces = Pieces::new(&parts.library, parts.spelling)?;
        Ok(Self(Arc::new(Inner { parts, pieces, control_tokens, one_long_text: Mutex::new(()) })))
    }

    /// One more than the highest token id.
    pub fn vocab_size(&self) -> usize {
        self.0.pieces.len()
    }

    /// The ids of `text`, in which control tokens are parsed as transformers parses them.
    ///
    /// `add_special_tokens` adds those that the model expects around a text, such as a start token.
    ///
    /// # Errors
    /// If the text is over 8 MiB.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let (tokens, frame) = (self.encode_marked(text, None)?, self.frame());
        Ok(if add_special_tokens { [&frame.start[..], &tokens, &frame.end].concat() } else { tokens })
    }

    /// The text of `tokens`. Bytes that are not UTF-8 become replacement marks.
    ///
    /// # Errors
    /// If an id is not in the vocabulary.
    pub fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocab_size()) {
            return Err(Error::argument(
                "tokens",
                format!("{token} is not below the vocabulary's {}", self.vocab_size()),
            ));
        }
        let shown = tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_control(token)));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.bytes(token)).copied().collect();
        Ok(String::from_utf8_lossy(self.without_added_space(&bytes)).into_owned())
    }

    /// One token's text, which may be only part of a UTF-8 character. It is empty for an unused id.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.bytes(token)
    }

    pub(crate) fn frame(&self) -> &Frame {
        &self.0.parts.frame
    }

    /// Encodes a text in which control tokens are only text.
    pub(crate) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        if text.len() > MAX_TEXT_BYTES || !self.has_control_token(text) {
            return self.encode_marked(text, None);
        }
        let marker = unused_character(text)?;
        self.encode_marked(&self.mark_control_tokens(text, marker), Some(marker))
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.0.parts.library.token_to_id(token)
    }

    /// A token's text. It is empty for the unused ids that pad many models' vocabularies.
    pub(crate) fn bytes(&self, token: u32) -> &[u8] {
        self.0.pieces.bytes(token)
    }

    pub(crate) fn is_control(&self, token: u32) -> bool {
        self.0.pieces.is_control(token)
    }

    /// The start of a text, less the space that SentencePiece puts before it.
    pub(crate) fn without_added_space<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        bytes.strip_prefix(b" ").filter(|_| self.0.parts.adds_space).unwrap_or(bytes)
    }

    /// Adds the start token, if the model uses one and it is not there already.
    pub(crate) fn ensure_start(&self, tokens: &mut Vec<u32>) {
        if !tokens.starts_with(&self.frame().start) {
            tokens.splice(..0, self.frame().start.iter().copied());
        }
    }

    pub(crate) fn has_control_token(&self, text: &str) -> bool {
        self.0.control_tokens.is_match(text)
    }

    /// Puts `marker` inside each control token in `text`, so that it is no longer recognized.
    pub(crate) fn mark_control_tokens(&self, text: &str, marker: char) -> String {
        let mut starts: Vec<_> =
            self.0.control_tokens.find_overlapping_iter(text).map(|found| found.start()).collect();
        starts.sort_unstable();
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            marked.extend(starts.binary_search(&at).is_ok().then_some(marker));
        }
        marked
    }

    /// Encodes `text`, removing `marker` once the real control tokens have been found.
    pub(crate) fn encode_marked(&self, text: &str, marker: Option<char>) -> Result<Vec<u32>> {
        if text.len() > MAX_TEXT_BYTES {
            let reason =
                format!("it has {} bytes of text, and the limit is {} MiB", text.len(), MAX_TEXT_BYTES >> 20);
            return Err(Error::argument("prompt", reason));
        }
        let _turn = (text.len() > LONG_TEXT_BYTES).then(|| self.0.one_long_text.lock());
        contain(Error::Internal, || {
            self.0
                .parts
                .encode(text, marker)
                .map_err(|error| Error::InvalidModel(format!("its tokenizer failed: {error}")))
        })
    }
}

impl Parts {
    fn encode(&self, text: &str, marker: Option<char>) -> Result<Vec<u32>, tokenizers::Error> {
        let (added, model) = (self.library.get_added_vocabulary(), self.library.get_model());
        let mut words = added.extract_and_normalize(self.library.get_normalizer(), text);
        if let Some(marker) = marker {
            words.normalize(|text| {
                text.filter(|character| character != marker);
                Ok(())
            })?;
        }
        for stage in &self.stages {
            stage.apply(&mut words)?;
        }
        let mut ids = Vec::new();
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match (added, &self.scores) {
                (Some(tokens), _) => ids.extend(tokens.iter().map(|token| token.id)),
                (None, Some(scores)) => {
                    // Tekken takes a word that is a token whole, even if no merges lead to it.
                    let is_tekken = matches!(self.spelling, Spelling::ByteLevel);
                    match is_tekken.then(|| model.token_to_id(word)).flatten() {
                        Some(id) => ids.push(id),
                        None => {
                            sentencepiece::encode(word, |piece| model.token_to_id(piece), scores, &mut ids)
                        }
                    }
                }
                (None, None) => ids.extend(model.tokenize(word)?.iter().map(|token| token.id)),
            }
        }
        Ok(ids)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

/// A noncharacter or private-use character that is not in `text`.
pub(super) fn unused_character(text: &str) -> Result<char> {
    let used: HashSet<char> = text.chars().filter(|&character| character >= '\u{fdd0}').collect();
    let mut spare = ('\u{fdd0}'..='\u{fdef}').chain('\u{f0000}'..=char::MAX);
    spare
        .find(|character| !used.contains(character))
        .ok_or_else(|| Error::argument("prompt", "it must not hold every private-use character"))
}
