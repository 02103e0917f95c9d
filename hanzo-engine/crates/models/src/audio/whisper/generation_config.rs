//! Whisper's special tokens, and the rules about where each may come.
//!
//! The vocabulary has the text tokens, then EOS and the other special tokens up to `<|notimestamps|>`, and then the
//! timestamps. With timestamps, each phrase is written between two: `<|0.00|> Hello.<|1.20|><|1.20|> Bye.<|2.00|>`.

use std::collections::BTreeMap;
use std::ops::Range;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Isa;
use hanzo_engine_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::languages::{code_in_token, language_code};
use crate::config::{parse, with_defaults};
use crate::multimodal::keys::{COMMON_GENERATION_KEYS, check_strictly};
use crate::settings::KeySet;

const KEYS: KeySet = KeySet {
    read: "lang_to_id task_to_id language forced_decoder_ids suppress_tokens begin_suppress_tokens
        max_initial_timestamp_index alignment_heads",
    // Each request states its task, timestamps and temperature.
    harmless:
        "task is_multilingual return_timestamps return_token_timestamps num_frames do_sample temperature top_k
        top_p",
    fixed: "no_speech_threshold=0.6 logprob_threshold=-1",
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct GenerationConfig {
    pub decoder_start_token_id: u32,
    pub eos_token_id: u32,
    no_timestamps_token_id: u32,
    /// Comes before the text that the user gives as a prompt.
    pub prev_sot_token_id: Option<u32>,
    /// Empty for a model that knows only English.
    lang_to_id: BTreeMap<String, u32>,
    task_to_id: BTreeMap<String, u32>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    max_initial_timestamp_index: Option<u32>,
    pub alignment_heads: Vec<[usize; 2]>,
    /// The language that the model was tuned for. It is used, and not detected, unless a request names another.
    #[serde(skip)]
    pub default_language: Option<String>,
    #[serde(skip)]
    pub can_write_timestamps: bool,
}

/// A window's tokens, divided at their timestamps. Times are timestamp indexes.
pub(super) struct Phrases {
    pub phrases: Vec<Phrase>,
    /// Where the next window must start, if this one ended inside a phrase. That phrase is left out.
    pub resume_at: Option<usize>,
}

pub(super) struct Phrase {
    pub tokens: Range<usize>,
    pub start: usize,
    /// `None` if the phrase lasts to the end of the window.
    pub end: Option<usize>,
}

impl GenerationConfig {
    /// What `generation` lacks is taken from `model_config`, where older checkpoints keep it.
    pub fn new(
        generation: &Value,
        model_config: &Value,
        tokenizer: &Tokenizer,
        vocab_size: usize,
    ) -> Result<Self> {
        check_strictly("generation_config", generation, &[&KEYS, &COMMON_GENERATION_KEYS])?;
        let defaults = json!({
            "no_timestamps_token_id": tokenizer.token_to_id("<|notimestamps|>"),
            "prev_sot_token_id": tokenizer.token_to_id("<|startofprev|>"),
            "lang_to_id": {}, "task_to_id": {}, "suppress_tokens": [], "begin_suppress_tokens": [], "alignment_heads": [],
        });
        let mut config: Self = parse(&with_defaults(generation, with_defaults(model_config, defaults)))?;

        let mut special_tokens =
            vec![config.decoder_start_token_id, config.eos_token_id, config.no_timestamps_token_id];
        special_tokens.extend(config.prev_sot_token_id);
        special_tokens.extend(config.lang_to_id.values().chain(config.task_to_id.values()));
        if config.eos_token_id >= config.no_timestamps_token_id
            || special_tokens.iter().any(|&token| token as usize >= vocab_size)
        {
            return Err(Error::InvalidModel(
                "its generation config names tokens that it does not have".into(),
            ));
        }
        let first_timestamp = config.first_timestamp();
        config.can_write_timestamps =
            (first_timestamp as usize) < vocab_size && !config.suppress_tokens.contains(&first_timestamp);
        config.default_language = config.stated_language(generation)?;
        Ok(config)
    }

    /// The language that `language` names, or else the one whose token `forced_decoder_ids` puts first.
    fn stated_language(&self, generation: &Value) -> Result<Option<String>> {
        if self.lang_to_id.is_empty() {
            return Ok(None);
        }
        if let Some(language) = generation["language"].as_str() {
            let code = language_code(language);
            if self.language_token(&code).is_none() {
                return Err(Error::InvalidModel(format!(
                    "its generation config has `language` = {language}, which it does not know"
                )));
            }
            return Ok(Some(code));
        }
        // As in transformers, a stated task replaces `forced_decoder_ids`.
        if !generation["task"].is_null() {
            return Ok(None);
        }
        let forced_token = &generation["forced_decoder_ids"][0][1];
        let forced = self.lang_to_id.iter().find(|(_, id)| *forced_token == **id);
        Ok(forced.map(|(token, _)| code_in_token(token).to_owned()))
    }

    fn language_token(&self, code: &str) -> Option<u32> {
        self.lang_to_id.get(&format!("<|{code}|>")).copied()
    }

    fn first_timestamp(&self) -> u32 {
        self.no_timestamps_token_id + 1
    }

    /// `None` for a token that is not a timestamp.
    fn timestamp_index(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.first_timestamp()).map(|index| index as usize)
    }

    pub fn is_text(&self, token: u32) -> bool {
        token < self.eos_token_id
    }

    /// The likeliest language and its share of all the languages' probability, from the logits after the start token.
    pub fn detect_language(&self, logits: &[f32]) -> (&str, f32) {
        let language_logits = Vec::from_iter(self.lang_to_id.values().map(|&token| logits[token as usize]));
        match self.lang_to_id.keys().zip(&language_logits).max_by(|(_, a), (_, b)| a.total_cmp(b)) {
            Some((token, logit)) => (code_in_token(token), (logit - log_sum_exp(&language_logits)).exp()),
            None => ("en", 1.0),
        }
    }

    /// The probability of the no-speech token, from the logits after the start token.
    pub fn no_speech_probability(&self, logits: &[f32]) -> f32 {
        // In every Whisper vocabulary, it precedes `<|notimestamps|>`.
        (logits[self.no_timestamps_token_id as usize - 1] - log_sum_exp(logits)).exp()
    }

    /// The start token, and those that state the language, the task and whether timestamps are wanted.
    pub fn start_tokens(&self, language: &str, translate: bool, with_timestamps: bool) -> Result<Vec<u32>> {
        let mut tokens = vec![self.decoder_start_token_id];
        match self.language_token(language) {
            Some(token) => tokens.push(token),
            None if self.lang_to_id.is_empty() && language == "en" => {}
            None => {
                let codes = Vec::from_iter(self.lang_to_id.keys().map(|token| code_in_token(token)));
                let known = if codes.is_empty() { "en".into() } else { codes.join(", ") };
                return Err(Error::argument("language", format!("this model knows only: {known}")));
            }
        }
        tokens.extend(self.task_to_id.get(if translate { "translate" } else { "transcribe" }));
        if !with_timestamps {
            tokens.push(self.no_timestamps_token_id);
        }
        Ok(tokens)
    }

    /// Masks the tokens that cannot follow `generated`.
    pub fn mask_logits(&self, logits: &mut [f32], generated: &[u32], with_timestamps: bool) {
        let suppressed_at_start: &[u32] =
            if generated.is_empty() { &self.begin_suppress_tokens } else { &[] };
        for &token in self.suppress_tokens.iter().chain(suppressed_at_start) {
            mask(logits, token as usize..token as usize + 1);
        }
        if with_timestamps {
            self.apply_timestamp_rules(logits, generated);
        }
    }

    fn apply_timestamp_rules(&self, logits: &mut [f32], generated: &[u32]) {
        let first_timestamp = self.first_timestamp() as usize;
        let is_timestamp = |token: u32| self.timestamp_index(token).is_some();
        mask(logits, self.no_timestamps_token_id as usize..first_timestamp);

        // Timestamps never go back. The one that ends a phrase may be repeated, to start the next.
        let just_ended_phrase =
            matches!(*generated, [.., before, last] if !is_timestamp(before) && is_timestamp(last));
        if let Some(&latest) = generated.iter().rfind(|&&token| is_timestamp(token)) {
            mask(logits, first_timestamp..latest as usize + usize::from(!just_ended_phrase));
        }
        match generated.last() {
            None => {
                // The first token is a timestamp, and an early one.
                mask(logits, 0..first_timestamp);
                if let Some(max_index) = self.max_initial_timestamp_index {
                    mask(logits, first_timestamp + max_index as usize + 1..usize::MAX);
                }
            }
            // EOS or another timestamp follows the end of a phrase, and text follows the start of one.
            Some(_) if just_ended_phrase => mask(logits, 0..self.eos_token_id as usize),
            Some(&last) if is_timestamp(last) => mask(logits, first_timestamp..usize::MAX),
            Some(_) => {}
        }

        // A timestamp is forced if all of them together are likelier than any one other token.
        let (others, timestamps) = logits.split_at_mut(first_timestamp);
        if log_sum_exp(timestamps) > Isa::best().checked_max(others) {
            others.fill(f32::NEG_INFINITY);
        }
    }

    /// Divides a window's tokens wherever two timestamps meet.
    pub fn split_phrases(&self, tokens: &[u32]) -> Phrases {
        let time_at = |index: usize| self.timestamp_index(tokens[index]);
        let mut ends = Vec::from_iter(
            (1..tokens.len()).filter(|&index| time_at(index - 1).is_some() && time_at(index).is_some()),
        );
        let Some(&last_end) = ends.last() else {
            let end = (0..tokens.len()).rev().find_map(time_at).filter(|&time| time > 0);
            return Phrases {
                phrases: vec![Phrase { tokens: 0..tokens.len(), start: 0, end }],
                resume_at: None,
            };
        };

        // A single timestamp at the very end closes the last phrase, and says that no speech follows in this window.
        let is_complete = time_at(tokens.len() - 1).is_some() && time_at(tokens.len() - 2).is_none();
        if is_complete {
            ends.push(tokens.len());
        }
        let mut phrases = Vec::new();
        let mut first = 0;
        for end in ends {
            phrases.push(Phrase {
                tokens: first..end,
                start: time_at(first).unwrap_or(0),
                end: time_at(end - 1),
            });
            first = end;
        }
        Phrases { phrases, resume_at: time_at(last_end - 1).filter(|&time| !is_complete && time > 0) }
    }
}

/// Masks those of `tokens` that are in the vocabulary.
fn mask(logits: &mut [f32], tokens: Range<usize>) {
    let vocab_size = logits.len();
    logits[tokens.start.min(vocab_size)..tokens.end.min(vocab_size)].fill(f32::NEG_INFINITY);
}

pub(super) fn log_sum_exp(logits: &[f32]) -> f32 {
    let isa = Isa::best();
    let max = isa.checked_max(logits).max(f32::MIN);
    max + isa.sum_exp(logits, max, 1.0).ln()
}
