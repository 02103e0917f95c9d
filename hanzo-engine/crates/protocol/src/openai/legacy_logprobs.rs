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
    /// Appends a token, and moves `text_offset` past it. A prompt's first token has no `logprobs`.
    pub fn push(&mut self, bytes: &[u8], logprobs: Option<&TokenLogprobs>, text_offset: &mut usize) {
        self.tokens.push(token_text(bytes));
        self.token_logprobs.push(logprobs.map(|logprobs| logprobs.chosen.logprob));
        self.top_logprobs.push(logprobs.map(top_logprobs_by_text));
        self.text_offset.push(*text_offset);
        // Every byte of UTF-8 starts a character, except those of the form `10xxxxxx`.
        *text_offset += bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
    }
}

/// The likeliest tokens and the chosen one. Of two tokens with the same text, the likelier is kept.
fn top_logprobs_by_text(logprobs: &TokenLogprobs) -> Map<String, Value> {
    let mut top = Map::new();
    for token in logprobs.top.iter().chain([&logprobs.chosen]) {
        // Widened through its text, so that it is written with the same digits as in `token_logprobs`.
        let logprob = token.logprob.to_string().parse::<f64>().ok();
        top.entry(token_text(&token.bytes)).or_insert(logprob.into());
    }
    top
}

/// A token as text. As in OpenAI's API, part of a character is written like `bytes:\xf0\x9f`.
pub(super) fn token_text(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}
