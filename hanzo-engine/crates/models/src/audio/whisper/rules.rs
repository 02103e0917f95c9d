//! Whisper's control tokens, and the rules about where each may come.

use std::collections::BTreeMap;
use std::ops::Range;

use hanzo_engine_core::{Error, Result, TranscriptionRequest};
use hanzo_engine_cpu::Isa;
use serde::Deserialize;

/// Its generation config.
#[derive(Deserialize)]
pub(super) struct GenerationConfig {
    #[serde(rename = "decoder_start_token_id")]
    pub start: u32,
    #[serde(rename = "eos_token_id")]
    pub end: u32,
    /// Each token after this is a time.
    #[serde(rename = "no_timestamps_token_id")]
    pub untimed: u32,
    #[serde(rename = "prev_sot_token_id")]
    pub earlier: Option<u32>,
    #[serde(rename = "lang_to_id")]
    languages: BTreeMap<String, u32>,
    task_to_id: BTreeMap<String, u32>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    max_initial_timestamp_index: Option<u32>,
    pub alignment_heads: Vec<[usize; 2]>,
}

/// Some of a window's tokens, and the times that are stated for them.
pub(super) struct Phrase {
    pub tokens: Range<usize>,
    pub start: usize,
    pub end: Option<usize>,
}

impl GenerationConfig {
    pub fn check(&self, vocab_size: usize) -> Result<()> {
        let named = [&self.start, &self.end, &self.untimed].into_iter().chain(&self.earlier);
        let mut all = named.chain(self.languages.values()).chain(self.task_to_id.values());
        match self.end < self.untimed && all.all(|&token| (token as usize) < vocab_size) {
            true => Ok(()),
            false => {
                Err(Error::InvalidModel("its generation config names tokens that it does not have".into()))
            }
        }
    }

    /// The likeliest language and its share of all the languages' probability, from the start token's logits.
    pub fn detect_language(&self, logits: &[f32]) -> (&str, f32) {
        let of_languages = Vec::from_iter(self.languages.values().map(|&token| logits[token as usize]));
        match self.languages.keys().zip(&of_languages).max_by(|(_, a), (_, b)| a.total_cmp(b)) {
            Some((token, logit)) => (code_of(token), (logit - log_sum_exp(&of_languages)).exp()),
            None => ("en", 1.0),
        }
    }

    /// From the start token's logits. In every Whisper vocabulary, the no-speech token precedes `<|notimestamps|>`.
    pub fn no_speech_probability(&self, logits: &[f32]) -> f32 {
        (logits[self.untimed as usize - 1] - log_sum_exp(logits)).exp()
    }

    /// Those that follow the start token.
    pub fn instructions(
        &self,
        language: &str,
        request: &TranscriptionRequest,
        is_timed: bool,
    ) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(self.languages.get(&format!("<|{language}|>")).copied());
        if tokens.is_empty() && (language != "en" || !self.languages.is_empty()) {
            let known = Vec::from_iter(self.languages.keys().map(|token| code_of(token)));
            return Err(Error::argument(
                "language",
                format!(
                    "this model knows only: {}",
                    if known.is_empty() { "en".into() } else { known.join(", ") }
                ),
            ));
        }
        tokens.extend(self.task_to_id.get(if request.translate { "translate" } else { "transcribe" }));
        tokens.extend((!is_timed).then_some(self.untimed));
        Ok(tokens)
    }

    /// Rules out what cannot follow `written`.
    pub fn restrict(&self, logits: &mut [f32], written: &[u32], is_timed: bool) {
        let (first_time, len) = (self.untimed as usize + 1, logits.len());
        let mut forbid =
            |tokens: Range<usize>| logits[tokens.start.min(len)..tokens.end.min(len)].fill(f32::NEG_INFINITY);
        let at_start = self.begin_suppress_tokens.iter().filter(|_| written.is_empty());
        self.suppress_tokens
            .iter()
            .chain(at_start)
            .for_each(|&token| forbid(token as usize..token as usize + 1));
        if !is_timed {
            return;
        }
        forbid(first_time - 1..first_time);
        // Times come in pairs, but for the first, and never go back.
        let is_time = |back: usize| written.len().checked_sub(back).map(|at| written[at] > self.untimed);
        let ends_phrase = is_time(1) == Some(true) && is_time(2) == Some(false);
        if let Some(&last) = written.iter().rfind(|&&token| token > self.untimed) {
            forbid(first_time..last as usize + usize::from(!ends_phrase));
        }
        match is_time(1) {
            Some(true) if ends_phrase => forbid(0..self.end as usize),
            Some(true) => forbid(first_time..len),
            Some(false) => {}
            None => {
                forbid(0..first_time);
                forbid(
                    self.max_initial_timestamp_index.map_or(len, |index| first_time + index as usize + 1)
                        ..usize::MAX,
                );
            }
        }
        // A time is taken if all of them together are likelier than any one word.
        let (words, times) = logits.split_at_mut(first_time);
        if log_sum_exp(times) > Isa::best().checked_max(words) {
            words.fill(f32::NEG_INFINITY);
        }
    }

    /// The phrases of a window. If it ends inside one, that is left out, and the time to go on from is returned too.
    pub fn phrases(&self, written: &[u32]) -> (Vec<Phrase>, Option<usize>) {
        let time = |at: usize| written[at].checked_sub(self.untimed + 1).map(|time| time as usize);
        let mut cuts = Vec::from_iter((1..written.len()).filter(|&at| time(at - 1).and(time(at)).is_some()));
        let Some(&last) = cuts.last() else {
            let end = (0..written.len()).rev().find_map(time).filter(|&time| time > 0);
            return (vec![Phrase { tokens: 0..written.len(), start: 0, end }], None);
        };
        let is_whole = time(written.len() - 1).is_some() && time(written.len() - 2).is_none();
        cuts.extend(is_whole.then_some(written.len()));
        let phrase = |(first, &cut)| Phrase {
            tokens: first..cut,
            start: time(first).unwrap_or(0),
            end: time(cut - 1),
        };
        let phrases = [0].into_iter().chain(cuts.iter().copied()).zip(&cuts).map(phrase).collect();
        (phrases, time(last - 1).filter(|&time| !is_whole && time > 0))
    }
}

fn code_of(token: &str) -> &str {
    token.trim_matches(['<', '|', '>'])
}

pub(super) fn log_sum_exp(logits: &[f32]) -> f32 {
    let isa = Isa::best();
    let best = isa.checked_max(logits).max(f32::MIN);
    best + isa.sum_exp(logits, best, 1.0).ln()
}
