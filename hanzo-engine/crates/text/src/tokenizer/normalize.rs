//! Normalizes text without the `tokenizers` crate's alignments, which take tens of bytes for each byte.

use std::borrow::Cow;
use std::sync::LazyLock;

use hanzo_engine_core::{Result, cancel};
use regex_automata::Input;
use regex_automata::meta::Regex;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};

use super::failed;

/// How much text the crate's normalizers are given at once.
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
    /// One of the crate's that sees a grapheme at a time, such as NFC or lowercasing.
    Chunked(NormalizerWrapper),
    /// A replacement whose pattern needs a backtracking engine.
    Whole(NormalizerWrapper),
}

impl Normalizer {
    /// One that does what `original` does.
    pub fn like(original: Option<&NormalizerWrapper>) -> Self {
        Self(original.map(Step::like).unwrap_or_default())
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
    fn like(original: &NormalizerWrapper) -> Vec<Self> {
        let step = match original {
            NormalizerWrapper::Sequence(steps) => {
                return steps.as_ref().iter().flat_map(Self::like).collect();
            }
            NormalizerWrapper::Prepend(step) => Self::Prepend(step.prepend.clone()),
            NormalizerWrapper::StripNormalizer(step) => {
                Self::Strip { left: step.strip_left, right: step.strip_right }
            }
            NormalizerWrapper::Replace(step) => {
                // The crate shows the pattern only when it serializes it.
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
                if *right { text.trim_end() } else { text }.to_owned()
            }
            Self::ReplaceText { from, to } => text.replace(from, to),
            Self::ReplaceMatches { from, to } => {
                let mut replaced = String::with_capacity(text.len());
                let mut done = 0;
                for found in from.find_iter(text) {
                    replaced += &text[done..found.start()];
                    replaced += to;
                    done = found.end();
                }
                replaced + &text[done..]
            }
            Self::Chunked(NormalizerWrapper::NFC(_) | NormalizerWrapper::NFKC(_)) if text.is_ascii() => {
                return Ok(None);
            }
            Self::Chunked(step) => {
                let mut normalized = String::with_capacity(text.len());
                let mut rest = text;
                while !rest.is_empty() {
                    cancel::check()?;
                    let (chunk, after) = rest.split_at(chunk_len(rest));
                    normalized += normalize(step, chunk)?.get();
                    rest = after;
                }
                normalized
            }
            Self::Whole(step) => normalize(step, text)?.get().to_owned(),
        };
        Ok(Some(changed))
    }
}

fn normalize(step: &NormalizerWrapper, text: &str) -> Result<NormalizedString> {
    let mut text = NormalizedString::from(text);
    step.normalize(&mut text).map_err(failed)?;
    Ok(text)
}

fn chunk_len(text: &str) -> usize {
    if text.len() <= CHUNK_BYTES {
        return text.len();
    }
    match INDEPENDENT_PAIR.find(Input::new(text).range(CHUNK_BYTES..)) {
        Some(pair) => text.ceil_char_boundary(pair.start() + 1),
        None => text.len(),
    }
}
