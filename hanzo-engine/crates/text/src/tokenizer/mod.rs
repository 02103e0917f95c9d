//! The tokenizer: the `tokenizers` crate's parts, driven so that long texts and quoted control tokens are safe.

mod added;
mod assembled;
mod encode;
pub mod gguf;
mod json;
mod model_file;
mod normalize;
mod pieces;
mod pre_tokenizers;
mod sentencepiece;
mod split;

use std::collections::HashSet;
use std::sync::Arc;

use added::AddedTokens;
use aho_corasick::AhoCorasick;
use encode::Encoder;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use normalize::Normalizer;
use pieces::{Pieces, Spelling};
use split::Stage;

/// About two million tokens.
const MAX_TEXT_BYTES: usize = 8 << 20;

/// SentencePiece's types of piece, which are also the values of GGUF's `tokenizer.ggml.token_type`.
mod token_type {
    pub const NORMAL: usize = 1;
    pub const UNKNOWN: usize = 2;
    pub const CONTROL: usize = 3;
    pub const USER_DEFINED: usize = 4;
}

/// Converts between text and token ids. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<Inner>,
    /// See [`Self::for_context`].
    context_length: Option<usize>,
    /// See [`Self::starts_every_prompt`].
    always_adds_bos: bool,
}

struct Inner {
    parts: Parts,
    pieces: Pieces,
    control_tokens: AhoCorasick,
    normalizer: Normalizer,
    /// The added tokens that are looked for before the text is normalized.
    raw_tokens: AddedTokens,
    /// The added tokens that are looked for after it.
    normalized_tokens: AddedTokens,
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
    adds_prefix_space: bool,
    dummy_prefix: DummyPrefix,
    /// The white space that an added token may swallow.
    is_space: fn(char) -> bool,
    frame: SpecialTokenTemplate,
}

impl Parts {
    /// Parts that add nothing to what `library` does, and have no pre-tokenizer.
    fn new(library: tokenizers::Tokenizer, spelling: Spelling) -> Self {
        Self {
            library,
            stages: Vec::new(),
            scores: None,
            spelling,
            adds_prefix_space: false,
            dummy_prefix: DummyPrefix::Never,
            is_space: char::is_whitespace,
            frame: SpecialTokenTemplate::default(),
        }
    }
}

/// Where SentencePiece's `▁` is put before normalized text. A `tokenizer.json` has steps of its own for that.
#[derive(Clone, Copy)]
enum DummyPrefix {
    Never,
    AtStart,
    /// At the start too.
    AfterAddedTokens,
}

/// The special tokens that go around a text, or a pair of texts.
#[derive(Default)]
pub struct SpecialTokenTemplate {
    pub start: Vec<u32>,
    pub between: Vec<u32>,
    pub end: Vec<u32>,
    /// Whether the model is told which tokens are of the second text.
    pub uses_token_type_ids: bool,
}

impl Tokenizer {
    fn new(parts: Parts) -> Result<Self, tokenizers::Error> {
        let added = parts.library.get_added_vocabulary().get_added_tokens_decoder();
        let control_tokens =
            AhoCorasick::new(added.values().filter(|token| token.special).map(|token| &token.content))?;
        let normalizer = Normalizer::like(parts.library.get_normalizer());
        let (mut raw, mut normalized) = (Vec::new(), Vec::new());
        for (&id, token) in added {
            if token.normalized {
                let content = normalizer.apply(&token.content)?.into_owned();
                normalized.push((id, tokenizers::AddedToken { content, ..*token }));
            } else {
                raw.push((id, token.clone()));
            }
        }
        let inner = Inner {
            pieces: Pieces::new(&parts.library, parts.spelling)?,
            control_tokens,
            normalizer,
            raw_tokens: AddedTokens::new(raw, parts.is_space)?,
            normalized_tokens: AddedTokens::new(normalized, parts.is_space)?,
            parts,
        };
        Ok(Self { inner: Arc::new(inner), context_length: None, always_adds_bos: false })
    }

    /// A clone that gives up on a long text with [`Error::PromptTooLong`], soon after it has filled the context.
    #[doc(hidden)]
    pub fn with_context_limit(&self, context_length: usize) -> Self {
        Self { context_length: Some(context_length), ..self.clone() }
    }

    /// Whether a chat gets the start token even if its template writes none. llama.cpp does so, and some GGUF
    /// files rely on it, while transformers leaves it to the template.
    pub(crate) fn always_adds_bos(&self) -> bool {
        self.always_adds_bos
    }

    #[doc(hidden)]
    pub fn with_bos_always_added(self) -> Self {
        Self { always_adds_bos: true, ..self }
    }

    /// One more than the highest token id.
    pub fn vocab_size(&self) -> usize {
        self.inner.pieces.len()
    }

    /// The ids of `text`, in which control tokens are parsed as transformers parses them.
    ///
    /// `add_special_tokens` adds those that the model expects around a text, such as a start token.
    ///
    /// # Errors
    /// If the text is over 8 MiB.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let (tokens, frame) = (self.encode_marked(text, None)?, self.special_token_template());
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
        Ok(String::from_utf8_lossy(self.strip_prefix_space(&bytes)).into_owned())
    }

    /// One token's text, which may be only part of a UTF-8 character. It is empty for an unused id.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.bytes(token)
    }

    #[doc(hidden)]
    pub fn special_token_template(&self) -> &SpecialTokenTemplate {
        &self.inner.parts.frame
    }

    /// Encodes a text in which control tokens are only text.
    #[doc(hidden)]
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        if text.len() > MAX_TEXT_BYTES || !self.has_control_token(text) {
            return self.encode_marked(text, None);
        }
        let marker = unused_character(text)?;
        self.encode_marked(&self.mark_control_tokens(text, marker), Some(marker))
    }

    #[doc(hidden)]
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.inner.parts.library.token_to_id(token)
    }

    /// A token's text. It is empty for the unused ids that pad many models' vocabularies.
    #[doc(hidden)]
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.inner.pieces.bytes(token)
    }

    #[doc(hidden)]
    pub fn is_control(&self, token: u32) -> bool {
        self.inner.pieces.is_control(token)
    }

    /// The start of a text, less the space that SentencePiece puts before it.
    #[doc(hidden)]
    pub fn strip_prefix_space<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        bytes.strip_prefix(b" ").filter(|_| self.inner.parts.adds_prefix_space).unwrap_or(bytes)
    }

    /// Adds the start token, if the model uses one and it is not there already.
    #[doc(hidden)]
    pub fn ensure_bos(&self, tokens: &mut Vec<u32>) {
        if !tokens.starts_with(&self.special_token_template().start) {
            tokens.splice(..0, self.special_token_template().start.iter().copied());
        }
    }

    pub(crate) fn has_control_token(&self, text: &str) -> bool {
        self.inner.control_tokens.is_match(text)
    }

    /// Puts `marker` inside each control token in `text`, so that it is no longer recognized.
    pub(crate) fn mark_control_tokens(&self, text: &str, marker: char) -> String {
        let mut starts: Vec<_> =
            self.inner.control_tokens.find_overlapping_iter(text).map(|found| found.start()).collect();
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
        catch_panic(Error::Internal, || Encoder::new(&self.inner, marker, self.context_length).encode(text))
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::InvalidModel(format!("its tokenizer failed: {error}"))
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
