//! Byte-level tokenizers that come without a `tokenizer.json`, and are given one.

use std::path::Path;

use base64::Engine;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Tokenizer;
use super::pieces::byte_alphabet;
use crate::format::file::bad_json;
use crate::{Error, Result};

const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const CLIP_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
const MAX_SPECIAL_TOKENS: usize = 1 << 16;

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Vec<TekkenSpecial>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    token_str: String,
}

impl Tokenizer {
    /// From `vocab.json` and `merges.txt`. The rest is known from the class that `config` names.
    pub(crate) fn from_merges(path: &Path, vocab: &str, merges: &str, config: &Value) -> Result<Self> {
        let mut vocab: Map<String, Value> =
            serde_json::from_str(vocab).map_err(|error| bad_json(path, vocab, error))?;
        let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
        let mut added = Vec::new();
        for (id, token) in listed.filter_map(|(id, token)| Some((id.parse().ok()?, token))) {
            let text = token["content"].as_str().unwrap_or_default();
            vocab.insert(text.into(), json!(id));
            added.push(added_token(id, text, token["special"] == true));
        }
        let class = config["tokenizer_class"].as_str().unwrap_or_default();
        let mut whole = match class.trim_end_matches("Fast") {
            "Qwen2Tokenizer" => byte_level(QWEN_WORDS, vocab, added),
            "CLIPTokenizer" => byte_level(CLIP_WORDS, vocab, added),
            _ => {
                return Err(Error::file(
                    path,
                    "this tokenizer is read only from a tokenizer.json; save one with transformers",
                ));
            }
        };
        whole["normalizer"] = json!({"type": "NFC"});
        whole["model"]["merges"] =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
        if class.starts_with("CLIP") {
            whole["normalizer"] =
                json!({"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]});
            whole["model"]["end_of_word_suffix"] = json!("</w>");
            let words = &mut whole["pre_tokenizer"]["pretokenizers"][0];
            (words["behavior"], words["invert"]) = (json!("Removed"), json!(true));
        }
        Self::from_json(path, &whole.to_string(), config)
    }

    /// From Mistral's `tekken.json`, in which the earlier of two tokens is merged first.
    pub(crate) fn from_tekken(path: &Path, text: &str) -> Result<Self> {
        let Tekken { config, vocab, special_tokens } =
            serde_json::from_str(text).map_err(|error| bad_json(path, text, error))?;
        let (specials, spell) = (config.default_num_special_tokens.min(MAX_SPECIAL_TOKENS), speller());
        let special = |id: usize| {
            special_tokens.get(id).map_or_else(|| format!("<SPECIAL_{id}>"), |token| token.token_str.clone())
        };
        let mut tokens = Vec::from_iter((0..specials).map(special));
        let added = tokens.iter().enumerate().map(|(id, text)| added_token(id, text, true)).collect();
        for token in vocab.iter().take(config.default_vocab_size.saturating_sub(specials)) {
            let bytes = base64::prelude::BASE64_STANDARD
                .decode(&token.token_bytes)
                .map_err(|error| Error::file(path, error))?;
            tokens.push(spell(&bytes));
        }
        let scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
        let whole = byte_level(&config.pattern, numbered(tokens), added);
        Self::scored(
            path,
            &whole.to_string(),
            &json!({"add_bos_token": true, "bos_token": "<s>"}),
            Some(scores),
        )
    }

    /// Each byte is the token of its own number, but for the first few, which stand for these words.
    #[cfg(feature = "audio")]
    pub(crate) fn of_bytes(words: &[&str]) -> Result<Self> {
        let (spell, added) =
            (speller(), words.iter().enumerate().map(|(id, word)| added_token(id, word, id == 0)));
        let tokens = (0..=u8::MAX)
            .map(|byte| words.get(usize::from(byte)).map_or_else(|| spell(&[byte]), ToString::to_string));
        Self::from_json(
            Path::new("bytes"),
            &byte_level(".", numbered(tokens), added.collect()).to_string(),
            &Value::Null,
        )
    }
}

fn speller() -> impl Fn(&[u8]) -> String {
    let mut letters = ['\0'; 256];
    byte_alphabet().into_iter().for_each(|(letter, byte)| letters[usize::from(byte)] = letter);
    move |bytes| bytes.iter().map(|&byte| letters[usize::from(byte)]).collect()
}

fn numbered(tokens: impl IntoIterator<Item = String>) -> Map<String, Value> {
    tokens.into_iter().zip((0_u32..).map(Value::from)).collect()
}

fn added_token(id: usize, text: &str, is_special: bool) -> Value {
    json!({"id": id, "content": text, "special": is_special, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

fn byte_level(words: &str, vocab: Map<String, Value>, added: Vec<Value>) -> Value {
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    json!({
        "added_tokens": added, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]}, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
