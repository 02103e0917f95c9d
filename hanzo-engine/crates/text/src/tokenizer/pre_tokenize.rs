//! Pre-tokenization: cutting text into words in linear time, and handing on each as it is found.
//!
//! The patterns that models use need a backtracking engine only for `\s+(?!\S)`, and such engines give
//! up on long runs. Here that one look-ahead is done by hand, and the rest by an automaton.

use hanzo_engine_core::{Result, cancel};
use regex_automata::meta::{BuildError, Regex};
use regex_automata::{Input, PatternID};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
    SplitDelimiterBehavior,
};

use super::added_tokens::TextSpan;
use super::library_error;
use super::pre_tokenizer_families::GPT2;
use super::token_table::spell_bytes;

/// How much text the library's pre-tokenizers are given at once. They take hundreds of bytes for each word.
const WINDOW_BYTES: usize = 8 << 10;

/// Takes each word as it is found.
type Emit<'a> = dyn FnMut(TextSpan) -> Result<()> + 'a;

/// One stage of a pre-tokenizer. It takes a word, and gives the next stage one word or several.
pub(super) enum PreTokenizerStage {
    /// Splits at the matches of a regular expression.
    Split(Splitter),
    /// Puts a space before a word that has none.
    PrefixSpace,
    /// Spells each byte as a character.
    Bytes,
    /// Replaces spaces with `▁`, and may split before each.
    Metaspace(Metaspace),
    /// A library pre-tokenizer that only cuts text, and does not change it.
    Library(PreTokenizerWrapper),
}

impl PreTokenizerStage {
    /// Stages that do what `original` does, with a [`Splitter`] wherever its pattern allows.
    pub fn from_library(original: &PreTokenizerWrapper) -> Vec<Self> {
        let split = |pattern: &str| match Splitter::new(pattern) {
            Ok(splitter) => Self::Split(splitter),
            Err(_) => Self::Library(original.clone()),
        };
        match original {
            PreTokenizerWrapper::Sequence(stages) => {
                stages.as_ref().iter().flat_map(Self::from_library).collect()
            }
            PreTokenizerWrapper::ByteLevel(stage) => {
                let mut stages = Vec::new();
                if stage.add_prefix_space {
                    stages.push(Self::PrefixSpace);
                }
                if stage.use_regex {
                    stages.push(split(GPT2));
                }
                stages.push(Self::Bytes);
                stages
            }
            PreTokenizerWrapper::Metaspace(stage) => vec![Self::Metaspace(stage.clone())],
            PreTokenizerWrapper::Digits(stage) => {
                vec![split(if stage.individual_digits { r"\p{N}" } else { r"\p{N}+" })]
            }
            PreTokenizerWrapper::Split(stage) => match &stage.pattern {
                SplitPattern::Regex(pattern) if stage.behavior == SplitDelimiterBehavior::Isolated => {
                    vec![split(pattern)]
                }
                _ => vec![Self::Library(original.clone())],
            },
            _ => vec![Self::Library(original.clone())],
        }
    }

    /// Emits the words of `span` in order. Some may be empty.
    pub fn apply(&self, span: TextSpan, emit: &mut Emit) -> Result<()> {
        match self {
            Self::Split(splitter) => splitter.split(span, emit),
            Self::PrefixSpace if span.text.starts_with(' ') => emit(span),
            Self::PrefixSpace => emit(TextSpan { text: &format!(" {}", span.text), ..span }),
            Self::Bytes => emit(TextSpan { text: &spell_bytes(span.text.as_bytes()), ..span }),
            Self::Metaspace(stage) => apply_metaspace(stage, span, emit),
            Self::Library(stage) if lacks_delimiter(stage, span.text) => emit(span),
            Self::Library(stage) => split_in_windows(stage, span, emit),
        }
    }
}

fn apply_metaspace(stage: &Metaspace, span: TextSpan, emit: &mut Emit) -> Result<()> {
    let space = stage.get_replacement();
    let mut text = span.text.replace(' ', space.encode_utf8(&mut [0; 4]));
    let prepends = match stage.prepend_scheme {
        PrependScheme::Always => true,
        PrependScheme::First => span.starts_input,
        PrependScheme::Never => false,
    };
    if prepends && !text.starts_with(space) {
        text.insert(0, space);
    }
    let span = TextSpan { text: &text, ..span };
    let mut consumed = 0;
    if stage.split {
        for (start, _) in text.match_indices(space) {
            emit(span.slice(consumed, start))?;
            consumed = start;
        }
    }
    emit(span.slice(consumed, text.len()))
}

/// Whether `stage` splits at a delimiter that `text` lacks. Gemma's splits at spaces, which its normalizer has
/// already replaced.
fn lacks_delimiter(stage: &PreTokenizerWrapper, text: &str) -> bool {
    let PreTokenizerWrapper::Split(stage) = stage else { return false };
    !stage.invert && matches!(&stage.pattern, SplitPattern::String(delimiter) if !text.contains(delimiter))
}

/// Runs a library pre-tokenizer on one window of the text at a time.
///
/// The last two words of a window may depend on the text after it, so the next window starts with them.
fn split_in_windows(stage: &PreTokenizerWrapper, span: TextSpan, emit: &mut Emit) -> Result<()> {
    let mut start = 0;
    let mut window_len = WINDOW_BYTES;
    loop {
        let end = span.text.floor_char_boundary(start + window_len);
        let mut window = PreTokenizedString::from(&span.text[start..end]);
        stage.pre_tokenize(&mut window).map_err(library_error)?;
        let words = window.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let is_last = end == span.text.len();
        let certain_count = if is_last { words.len() } else { words.len().saturating_sub(2) };
        for &(_, (from, to), _) in &words[..certain_count] {
            emit(span.slice(start + from, start + to))?;
        }
        if is_last {
            return Ok(());
        }
        cancel::check()?;
        if certain_count == 0 {
            // Growing by a small share keeps the time linear, and takes in few words beyond a long one.
            window_len += WINDOW_BYTES.max(window_len / 8);
        } else {
            let (_, (next_word, _), _) = words[certain_count];
            start += next_word;
            window_len = WINDOW_BYTES;
        }
    }
}

/// Splits text by a regular expression. If that ends with `\s+(?!\S)|\s+`, the ending is a second pattern.
pub(super) struct Splitter(Regex);

impl Splitter {
    pub fn new(pattern: &str) -> Result<Self, Box<BuildError>> {
        let regex = match pattern.strip_suffix(r"|\s+(?!\S)|\s+") {
            Some(words) => Regex::new_many(&[words, r"\s+"]),
            None => Regex::new(pattern),
        };
        Ok(Self(regex?))
    }

    /// Emits each match, and the text between matches.
    fn split(&self, span: TextSpan, emit: &mut Emit) -> Result<()> {
        let text = span.text;
        let mut consumed = 0;
        let mut from = 0;
        while from < text.len()
            && let Some(found) = self.0.search(&Input::new(text).range(from..))
        {
            let start = found.start();
            let mut end = found.end();
            if start == end {
                from = end + 1;
                continue;
            }
            // This is the look-ahead: a run of white space leaves its last character to the word that follows.
            if found.pattern() != PatternID::ZERO && end < text.len() {
                let last_character = text.floor_char_boundary(end - 1);
                if last_character > start {
                    end = last_character;
                }
            }
            emit(span.slice(consumed, start))?;
            emit(span.slice(start, end))?;
            consumed = end;
            from = end;
        }
        emit(span.slice(consumed, text.len()))
    }
}
