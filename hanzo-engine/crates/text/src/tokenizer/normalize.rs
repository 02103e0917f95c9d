//! Normalizes text without the `tokenizers` crate's alignments, which take tens of bytes for each byte.

use std::borrow::Cow;
use std::sync::LazyLock;

use hanzo_engine_core::{Result, cancel};
use regex_automata::Input;
use regex_automata::meta::Regex;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};

use super::library_error;

/// How much text the library's normalizers are given at once.
const CHUNK_BYTES: usize = 16 << 10;

/// Two characters that no Unicode normal form and no grapheme joins, so that a text may be cut between them.
/// The ranges are the Hangul letters whose compatibility forms combine.
static INDEPENDENT_PAIR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(concat!(
        r"[^\r\p{gcb=ZWJ}\p{gcb=Prepend}\p{gcb=L}]",
        r"[^\p{M}\p{gcb=Extend}\p{gcb=SpacingMark}\p{gcb=ZWJ}\p{gcb=RI}\p{gcb=V}\p{gcb=T}\u{3131}-\u{318e}\u{ffa0}-\u{ffdc}]",
    ))
    .expect("the pattern is valid")
});

pub(super) struct Normalizer(Vec<Step>);

enum Step {
    Prepend(String),
    Strip {
        left: bool,
        right: bool,
    },
    ReplaceText {
        from: String,
        to: String,
    },
    ReplaceMatches {
        from: Regex,
        to: String,
    },
    /// A library normalizer that sees one grapheme at a time, such as NFC or lowercasing. It is run in chunks.
    Chunked(NormalizerWrapper),
    /// A replacement whose pattern needs a backtracking engine. The library runs it on the whole text.
    Whole(NormalizerWrapper),
}

impl Normalizer {
    /// A normalizer that gives the same text as the library's.
    pub fn from_library(original: Option<&NormalizerWrapper>) -> Self {
        Self(original.map(Step::from_library).unwrap_or_default())
    }

    pub fn apply<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        let mut text = Cow::from(text);
        for step in &self.0 {
            if let Some(changed) = step.apply(&text)? {
                text = changed.into();
            }
        }
        Ok(text)
    }
}

impl Step {
    fn from_library(original: &NormalizerWrapper) -> Vec<Self> {
        let step = match original {
            NormalizerWrapper::Sequence(steps) => {
                return steps.as_ref().iter().flat_map(Self::from_library).collect();
            }
            NormalizerWrapper::Prepend(step) => Self::Prepend(step.prepend.clone()),
            NormalizerWrapper::StripNormalizer(step) => {
                Self::Strip { left: step.strip_left, right: step.strip_right }
            }
            NormalizerWrapper::Replace(step) => {
                // The library shows the pattern only when it serializes it.
                let pattern = &serde_json::to_value(step).unwrap_or_default()["pattern"];
                let to = step.content.clone();
                if let Some(from) = pattern["String"].as_str() {
                    Self::ReplaceText { from: from.into(), to }
                } else if let Some(Ok(from)) = pattern["Regex"].as_str().map(Regex::new) {
                    Self::ReplaceMatches { from, to }
                } else {
                    Self::Whole(original.clone())
                }
            }
            _ => Self::Chunked(original.clone()),
        };
        vec![step]
    }

    /// Returns `None` if the text stays as it is.
    fn apply(&self, text: &str) -> Result<Option<String>> {
        let changed = match self {
            _ if text.is_empty() => return Ok(None),
            Self::Prepend(prefix) => format!("{prefix}{text}"),
            Self::Strip { left, right } => {
                let text = if *left { text.trim_start() } else { text };
                let text = if *right { text.trim_end() } else { text };
                text.to_owned()
            }
            Self::ReplaceText { from, to } => text.replace(from, to),
            Self::ReplaceMatches { from, to } => replace_matches(text, from, to),
            Self::Chunked(NormalizerWrapper::NFC(_) | NormalizerWrapper::NFKC(_)) if text.is_ascii() => {
                return Ok(None);
            }
            Self::Chunked(step) => normalize_in_chunks(step, text)?,
            Self::Whole(step) => normalize(step, text)?.get().to_owned(),
        };
        Ok(Some(changed))
    }
}

fn replace_matches(text: &str, pattern: &Regex, replacement: &str) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut consumed = 0;
    for found in pattern.find_iter(text) {
        replaced += &text[consumed..found.start()];
        replaced += replacement;
        consumed = found.end();
    }
    replaced + &text[consumed..]
}

fn normalize_in_chunks(step: &NormalizerWrapper, mut text: &str) -> Result<String> {
    let mut normalized = String::with_capacity(text.len());
    while !text.is_empty() {
        cancel::check()?;
        let (chunk, rest) = text.split_at(chunk_len(text));
        normalized += normalize(step, chunk)?.get();
        text = rest;
    }
    Ok(normalized)
}

fn normalize(step: &NormalizerWrapper, text: &str) -> Result<NormalizedString> {
    let mut text = NormalizedString::from(text);
    step.normalize(&mut text).map_err(library_error)?;
    Ok(text)
}

/// The first place after [`CHUNK_BYTES`] at which `text` may be cut.
fn chunk_len(text: &str) -> usize {
    if text.len() <= CHUNK_BYTES {
        return text.len();
    }
    match INDEPENDENT_PAIR.find(Input::new(text).range(CHUNK_BYTES..)) {
        Some(pair) => text.ceil_char_boundary(pair.start() + 1),
        None => text.len(),
    }
}
