//! The tokenizer, for every file format that models ship one in.
//!
//! Each format is read into a `TokenizerSpec`, which holds the vocabulary and the merges in the `tokenizers` crate
//! ("the library"). `encode` then runs the usual pipeline: added tokens, normalizer, pre-tokenizer, model. We drive
//! that ourselves instead of calling the library's `encode`, which keeps alignments that take hundreds of bytes for
//! each byte of text and cannot be stopped part of the way.
//!
//! A *control token* is an added token marked as special, such as `<|im_end|>`. To keep one that a text only quotes
//! from being recognized, a marker character is put inside it, and removed once the real ones have been found.

mod added_tokens;
mod encode;
pub mod gguf;
mod json;
mod normalize;
mod pre_tokenize;
mod pre_tokenizer_families;
mod protobuf;
mod scored_bpe;
mod sentencepiece_file;
mod token_table;
mod vocab_files;
mod word_piece_file;

use std::collections::HashSet;
use std::sync::Arc;

use added_tokens::AddedTokens;
use aho_corasick::AhoCorasick;
use encode::Encoder;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use normalize::Normalizer;
use pre_tokenize::PreTokenizerStage;
use token_table::{TokenSpelling, TokenTable};

/// The longest text that is encoded, which is about two million tokens.
pub const MAX_TEXT_BYTES: usize = 8 << 20;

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
    pipeline: Arc<Pipeline>,
    /// See [`Self::with_context_limit`].
    context_length: Option<usize>,
    /// See [`Self::always_adds_bos`].
    always_adds_bos: bool,
}

/// A spec, with the tables and automata that are built from it.
struct Pipeline {
    spec: TokenizerSpec,
    tokens: TokenTable,
    control_tokens: AhoCorasick,
    normalizer: Normalizer,
    /// The added tokens that are looked for before the text is normalized.
    raw_tokens: AddedTokens,
    /// The added tokens that are looked for in the normalized text.
    normalized_tokens: AddedTokens,
}

/// What a file says about its tokenizer.
struct TokenizerSpec {
    /// The added tokens, the normalizer and the vocabulary.
    library: tokenizers::Tokenizer,
    pre_tokenizer: Vec<PreTokenizerStage>,
    /// If present, words are merged by these SentencePiece scores instead of the library's model.
    scores: Option<Vec<f32>>,
    spelling: TokenSpelling,
    /// Whether encoding puts a space before the text, which decoding removes.
    adds_prefix_space: bool,
    dummy_prefix: DummyPrefix,
    /// The white space that an added token may swallow.
    is_space: fn(char) -> bool,
    special_tokens: SpecialTokenTemplate,
}

impl TokenizerSpec {
    /// A spec that adds nothing to what `library` does, and has no pre-tokenizer.
    fn new(library: tokenizers::Tokenizer, spelling: TokenSpelling) -> Self {
        Self {
            library,
            pre_tokenizer: Vec::new(),
            scores: None,
            spelling,
            adds_prefix_space: false,
            dummy_prefix: DummyPrefix::Never,
            is_space: char::is_whitespace,
            special_tokens: SpecialTokenTemplate::default(),
        }
    }
}

/// Where SentencePiece's `▁` is put before normalized text. A `tokenizer.json` has steps of its own for that.
#[derive(Clone, Copy)]
enum DummyPrefix {
    Never,
    AtStart,
    /// At the start, and after each added token.
    AfterAddedTokens,
}

/// The special tokens that go around a text, or a pair of texts.
#[derive(Default)]
pub struct SpecialTokenTemplate {
    /// Before the first text, such as BOS or `[CLS]`.
    pub start: Vec<u32>,
    /// Between the two texts of a pair.
    pub between: Vec<u32>,
    /// After the last text.
    pub end: Vec<u32>,
    /// Whether the model is told which tokens are of the second text.
    pub uses_token_type_ids: bool,
}

impl Tokenizer {
    fn new(spec: TokenizerSpec) -> Result<Self, tokenizers::Error> {
        let added = spec.library.get_added_vocabulary().get_added_tokens_decoder();
        let control_tokens =
            AhoCorasick::new(added.values().filter(|token| token.special).map(|token| &token.content))?;
        let normalizer = Normalizer::from_library(spec.library.get_normalizer());
        let mut raw = Vec::new();
        let mut normalized = Vec::new();
        for (&id, token) in added {
            if token.normalized {
                let content = normalizer.apply(&token.content)?.into_owned();
                normalized.push((id, tokenizers::AddedToken { content, ..*token }));
            } else {
                raw.push((id, token.clone()));
            }
        }
        let pipeline = Pipeline {
            tokens: TokenTable::new(&spec.library, spec.spelling)?,
            control_tokens,
            normalizer,
            raw_tokens: AddedTokens::new(raw, spec.is_space)?,
            normalized_tokens: AddedTokens::new(normalized, spec.is_space)?,
            spec,
        };
        Ok(Self { pipeline: Arc::new(pipeline), context_length: None, always_adds_bos: false })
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

    pub(crate) fn with_bos_always_added(self) -> Self {
        Self { always_adds_bos: true, ..self }
    }

    /// One more than the highest token id.
    pub fn vocab_size(&self) -> usize {
        self.pipeline.tokens.len()
    }

    /// The ids of `text`, in which control tokens are parsed as transformers parses them.
    ///
    /// `add_special_tokens` adds those that the model expects around a text, such as a start token.
    ///
    /// # Errors
    /// If the text is over 8 MiB.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let tokens = self.encode_marked(text, None)?;
        if !add_special_tokens {
            return Ok(tokens);
        }
        let template = self.special_token_template();
        Ok([&template.start[..], &tokens, &template.end].concat())
    }

    /// The text of `tokens`. Bytes that are not UTF-8 become replacement marks.
    ///
    /// # Errors
    /// If an id is not in the vocabulary.
    pub fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        let mut bytes = Vec::new();
        for &token in tokens {
            if token as usize >= self.vocab_size() {
                let reason = format!("{token} is not below the vocabulary's {}", self.vocab_size());
                return Err(Error::argument("tokens", reason));
            }
            if !(skip_special_tokens && self.is_control(token)) {
                bytes.extend_from_slice(self.token_bytes(token));
            }
        }
        Ok(String::from_utf8_lossy(self.strip_prefix_space(&bytes)).into_owned())
    }

    /// One token's text, which may be only part of a UTF-8 character. It is empty for an unused id.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.pipeline.tokens.bytes(token)
    }

    #[doc(hidden)]
    pub fn special_token_template(&self) -> &SpecialTokenTemplate {
        &self.pipeline.spec.special_tokens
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
        self.pipeline.spec.library.token_to_id(token)
    }

    #[doc(hidden)]
    pub fn is_control(&self, token: u32) -> bool {
        self.pipeline.tokens.is_control(token)
    }

    /// Removes the space that SentencePiece puts before a text. `bytes` must be the start of that text.
    #[doc(hidden)]
    pub fn strip_prefix_space<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        match bytes {
            [b' ', rest @ ..] if self.pipeline.spec.adds_prefix_space => rest,
            _ => bytes,
        }
    }

    /// Adds the start token, if the model uses one and it is not there already.
    #[doc(hidden)]
    pub fn ensure_bos(&self, tokens: &mut Vec<u32>) {
        let start = &self.special_token_template().start;
        if !tokens.starts_with(start) {
            tokens.splice(..0, start.iter().copied());
        }
    }

    pub(crate) fn has_control_token(&self, text: &str) -> bool {
        self.pipeline.control_tokens.is_match(text)
    }

    /// Puts `marker` inside each control token in `text`, so that it is no longer recognized.
    pub(crate) fn mark_control_tokens(&self, text: &str, marker: char) -> String {
        let mut starts: Vec<_> =
            self.pipeline.control_tokens.find_overlapping_iter(text).map(|found| found.start()).collect();
        starts.sort_unstable();
        let mut marked = String::with_capacity(text.len());
        for (offset, character) in text.char_indices() {
            marked.push(character);
            if starts.binary_search(&offset).is_ok() {
                marked.push(marker);
            }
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
        catch_panic(Error::Internal, || {
            Encoder::new(&self.pipeline, marker, self.context_length).encode(text)
        })
    }
}

/// For a failure inside the `tokenizers` crate while encoding.
fn library_error(error: tokenizers::Error) -> Error {
    Error::InvalidModel(format!("its tokenizer failed: {error}"))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

/// A character to use as a marker: a noncharacter or a private-use character that is not in `text`.
pub(super) fn unused_character(text: &str) -> Result<char> {
    let used: HashSet<char> = text.chars().filter(|&character| character >= '\u{fdd0}').collect();
    let mut spare = ('\u{fdd0}'..='\u{fdef}').chain('\u{f0000}'..=char::MAX);
    spare
        .find(|character| !used.contains(character))
        .ok_or_else(|| Error::argument("prompt", "it must not hold every private-use character"))
}
