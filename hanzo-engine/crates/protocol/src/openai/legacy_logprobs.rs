//! Logprobs in the shape that `/v1/completions` has.

use hanzo_engine_core::TokenLogprobs;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Default, Serialize, JsonSchema)]
pub(super) struct LegacyLogprobs {
    tokens: Vec<String>,
    /// Null for the first token of an echoed prompt.
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In characters.
    text_offset: Vec<usize>,
}

impl LegacyLogprobs {
    /// `offset` is moved past the token.
    pub fn push(&mut self, bytes: &[u8], scores: Option<&TokenLogprobs>, offset: &mut usize) {
        self.tokens.push(spelling(bytes));
        self.token_logprobs.push(scores.map(|scores| scores.chosen.logprob));
        self.top_logprobs.push(scores.map(|scores| {
            let mut top = Map::new();
            for token in scores.top.iter().chain([&scores.chosen]) {
                // Through its text, so that it is written with the same digits as in `token_logprobs`.
                top.entry(spelling(&token.bytes))
                    .or_insert_with(|| token.logprob.to_string().parse::<f64>().ok().into());
            }
            top
        }));
        self.text_offset.push(*offset);
        let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        *offset += bytes.iter().filter(starts_character).count();
    }
}

/// A token as text. As in OpenAI's API, part of a character is written like `bytes:\xf0\x9f`.
pub(super) fn spelling(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
