//! Cutting text into words in linear time.
//!
//! The patterns that models use need a backtracking engine only for `\s+(?!\S)`, and such engines give
//! up on long runs. Here that one look-ahead is done by hand, and the rest by an automaton.

use regex_automata::meta::{BuildError, Regex};
use regex_automata::{Input, PatternID};
use tokenizers::pattern::Pattern;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{Offsets, PreTokenizedString, PreTokenizer, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::pre_tokenizers::GPT2;

pub(super) enum Stage {
    Split(Splitter),
    Library(PreTokenizerWrapper),
}

impl Stage {
    /// The stage that spells each byte as a character.
    pub fn bytes() -> Self {
        Self::Library(ByteLevel::new(false, false, false).into())
    }

    /// Stages that do what `original` does, with a [`Splitter`] wherever its pattern allows.
    pub fn like(original: &PreTokenizerWrapper) -> Vec<Self> {
        let replacement = match original {
            PreTokenizerWrapper::Sequence(stages) => {
                Some(stages.as_ref().iter().flat_map(Self::like).collect())
            }
            PreTokenizerWrapper::ByteLevel(stage) if stage.use_regex && !stage.add_prefix_space => {
                Splitter::new(GPT2).ok().map(|splitter| vec![Self::Split(splitter), Self::bytes()])
            }
            PreTokenizerWrapper::Split(stage) if stage.behavior == SplitDelimiterBehavior::Isolated => {
                match &stage.pattern {
                    SplitPattern::Regex(pattern) => {
                        Splitter::new(pattern).ok().map(|splitter| vec![Self::Split(splitter)])
                    }
                    SplitPattern::String(_) => None,
                }
            }
            _ => None,
        };
        replacement.unwrap_or_else(|| vec![Self::Library(original.clone())])
    }

    pub fn apply(&self, words: &mut PreTokenizedString) -> tokenizers::Result<()> {
        match self {
            Self::Split(splitter) => {
                words.split(|_, word| word.split(splitter, SplitDelimiterBehavior::Isolated))
            }
            Self::Library(stage) => stage.pre_tokenize(words),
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
}

impl Pattern for &Splitter {
    fn find_matches(&self, text: &str) -> tokenizers::Result<Vec<(Offsets, bool)>> {
        let (mut parts, mut done, mut from) = (Vec::new(), 0, 0);
        while let Some(found) =
            (from < text.len()).then(|| self.0.search(&Input::new(text).range(from..))).flatten()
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
            parts.extend((done < start).then_some(((done, start), false)));
            parts.push(((start, end), true));
            (done, from) = (end, end);
        }
        parts.extend((done < text.len() || parts.is_empty()).then_some(((done, text.len()), false)));
        Ok(parts)
    }
}
