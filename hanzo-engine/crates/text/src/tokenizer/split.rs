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

use super::added::TextSpan;
use super::failed;
use super::pieces::spell_bytes;
use super::pre_tokenizers::GPT2;

/// How much text the crate's pre-tokenizers are given at once. They take hundreds of bytes for each word.
const WINDOW_BYTES: usize = 8 << 10;

type Emit<'a> = dyn FnMut(TextSpan) -> Result<()> + 'a;

pub(super) enum Stage {
    Split(Splitter),
    /// Puts a space before a word that has none.
    PrefixSpace,
    /// Spells each byte as a character.
    Bytes,
    Metaspace(Metaspace),
    /// One of the crate's that only cuts text, and does not change it.
    Library(PreTokenizerWrapper),
}

impl Stage {
    /// Stages that do what `original` does, with a [`Splitter`] wherever its pattern allows.
    pub fn like(original: &PreTokenizerWrapper) -> Vec<Self> {
        let split = |pattern: &str| match Splitter::new(pattern) {
            Ok(splitter) => Self::Split(splitter),
            Err(_) => Self::Library(original.clone()),
        };
        match original {
            PreTokenizerWrapper::Sequence(stages) => stages.as_ref().iter().flat_map(Self::like).collect(),
            PreTokenizerWrapper::ByteLevel(stage) => {
                let space = stage.add_prefix_space.then_some(Self::PrefixSpace);
                let words = stage.use_regex.then(|| split(GPT2));
                space.into_iter().chain(words).chain([Self::Bytes]).collect()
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
            Self::Metaspace(stage) => metaspace(stage, span, emit),
            Self::Library(stage) if lacks_delimiter(stage, span.text) => emit(span),
            Self::Library(stage) => split_in_windows(stage, span, emit),
        }
    }
}

fn metaspace(stage: &Metaspace, span: TextSpan, emit: &mut Emit) -> Result<()> {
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
    let mut done = 0;
    if stage.split {
        for (start, _) in text.match_indices(space) {
            emit(span.slice(done, start))?;
            done = start;
        }
    }
    emit(span.slice(done, text.len()))
}

/// Gemma splits at the spaces that its normalizer has already replaced.
fn lacks_delimiter(stage: &PreTokenizerWrapper, text: &str) -> bool {
    let PreTokenizerWrapper::Split(stage) = stage else { return false };
    !stage.invert && matches!(&stage.pattern, SplitPattern::String(delimiter) if !text.contains(delimiter))
}

/// The last two words of a window may depend on the text after it, so the next window starts with them.
fn split_in_windows(stage: &PreTokenizerWrapper, span: TextSpan, emit: &mut Emit) -> Result<()> {
    let mut start = 0;
    let mut len = WINDOW_BYTES;
    loop {
        let end = span.text.floor_char_boundary(start + len);
        let mut window = PreTokenizedString::from(&span.text[start..end]);
        stage.pre_tokenize(&mut window).map_err(failed)?;
        let words = window.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let is_last = end == span.text.len();
        let certain = if is_last { words.len() } else { words.len().saturating_sub(2) };
        for &(_, (from, to), _) in &words[..certain] {
            emit(span.slice(start + from, start + to))?;
        }
        if is_last {
            return Ok(());
        }
        cancel::check()?;
        if certain == 0 {
            // Growing by a small share keeps the time linear, and takes in few words beyond a long one.
            len += WINDOW_BYTES.max(len / 8);
        } else {
            let (_, (next_word, _), _) = words[certain];
            start += next_word;
            len = WINDOW_BYTES;
        }
    }
}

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
        let (mut done, mut from) = (0, 0);
        while from < text.len()
            && let Some(found) = self.0.search(&Input::new(text).range(from..))
        {
            let (start, mut end) = (found.start(), found.end());
            if start == end {
                from = end + 1;
                continue;
            }
            // A run of spaces leaves its last one to the word that follows.
            if found.pattern() != PatternID::ZERO && end < text.len() {
                end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > start).unwrap_or(end);
            }
            emit(span.slice(done, start))?;
            emit(span.slice(start, end))?;
            (done, from) = (end, end);
        }
        emit(span.slice(done, text.len()))
    }
}
