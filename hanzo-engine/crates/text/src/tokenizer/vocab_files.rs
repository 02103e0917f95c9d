//! Reads the byte-level tokenizers that come as a bare vocabulary: `vocab.json` with `merges.txt`, Mistral's
//! `tekken.json`, and `tiktoken.model`. Each is turned into the `tokenizer.json` that it stands for.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::json_error;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::Tokenizer;
use super::pre_tokenizer_families::KIMI_K2;
use super::token_table::spell_bytes;

const QWEN_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const CLIP_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
/// Bounds the table that a damaged count or id would otherwise size.
pub(super) const MAX_SPECIAL_TOKENS: usize = 1 << 16;
/// Kimi's tokenizer keeps this many ids after those of the file for special tokens.
const TIKTOKEN_RESERVED: usize = 256;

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
    #[doc(hidden)]
    pub fn from_merges(path: &Path, vocab: &str, merges: &str, config: &Value) -> Result<Self> {
        let mut vocab: Map<String, Value> =
            serde_json::from_str(vocab).map_err(|error| json_error(path, vocab, error))?;
        let mut added = Vec::new();
        for (id, token) in config_added_tokens(config) {
            added.push(added_token_json(id, &token.content, token.special));
            vocab.insert(token.content, json!(id));
        }
        let class = tokenizer_class(config);
        let mut file = match class {
            "Qwen2Tokenizer" => byte_level_json(QWEN_PATTERN, vocab, added),
            "CLIPTokenizer" => byte_level_json(CLIP_PATTERN, vocab, added),
            _ => {
                return Err(Error::file(
                    path,
                    "this tokenizer is read only from a tokenizer.json; save one with transformers",
                ));
            }
        };
        file["normalizer"] = json!({"type": "NFC"});
        file["model"]["merges"] =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
        if class.starts_with("CLIP") {
            file["normalizer"] =
                json!({"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]});
            file["model"]["end_of_word_suffix"] = json!("</w>");
            // CLIP keeps only the matches of its pattern, and drops the text between them.
            let split = &mut file["pre_tokenizer"]["pretokenizers"][0];
            split["behavior"] = json!("Removed");
            split["invert"] = json!(true);
        }
        Self::from_json(path, &file.to_string(), config)
    }

    /// From Mistral's `tekken.json`, in which the earlier of two tokens is merged first.
    pub(crate) fn from_tekken(path: &Path, text: &str) -> Result<Self> {
        let Tekken { config, vocab, special_tokens } =
            serde_json::from_str(text).map_err(|error| json_error(path, text, error))?;
        let special_count = config.default_num_special_tokens.min(MAX_SPECIAL_TOKENS);
        let special = |id: usize| {
            special_tokens.get(id).map_or_else(|| format!("<SPECIAL_{id}>"), |token| token.token_str.clone())
        };
        let mut tokens = Vec::from_iter((0..special_count).map(special));
        let added = tokens.iter().enumerate().map(|(id, text)| added_token_json(id, text, true)).collect();
        for token in vocab.iter().take(config.default_vocab_size.saturating_sub(special_count)) {
            let bytes = base64::prelude::BASE64_STANDARD
                .decode(&token.token_bytes)
                .map_err(|error| Error::file(path, error))?;
            tokens.push(spell_bytes(&bytes));
        }
        let scores = scores_by_rank(tokens.len());
        let file = byte_level_json(&config.pattern, vocab_in_order(tokens), added);
        Self::from_json_with_scores(
            path,
            &file.to_string(),
            &json!({"add_bos_token": true, "bos_token": "<s>"}),
            Some(scores),
        )
    }

    /// From a `tiktoken.model`, whose lines each have a token in base64 and its rank. The rest is known from the
    /// class that `config` names.
    pub(crate) fn from_tiktoken(path: &Path, text: &str, config: &Value) -> Result<Self> {
        let class = tokenizer_class(config);
        if class != "TikTokenTokenizer" {
            return Err(Error::Unsupported(format!(
                "{} does not say how text is split, and the class `{class}` is not known; save a tokenizer.json with transformers",
                path.display()
            )));
        }
        let mut tokens = Vec::new();
        for line in text.lines().filter(|line| !line.is_empty()) {
            let (encoded, rank) = line.split_once(' ').unwrap_or_default();
            match base64::prelude::BASE64_STANDARD.decode(encoded) {
                Ok(bytes) if rank.parse() == Ok(tokens.len()) => tokens.push(spell_bytes(&bytes)),
                _ => {
                    let reason =
                        format!("`{line:.60}` is not a token in base64 and the rank {}", tokens.len());
                    return Err(Error::file(path, reason));
                }
            }
        }
        let scores = scores_by_rank(tokens.len());
        let first_special = tokens.len();
        let mut specials: BTreeMap<_, _> = (first_special..first_special + TIKTOKEN_RESERVED)
            .map(|id| (id, AddedToken::from(format!("<|reserved_token_{id}|>"), true)))
            .collect();
        specials.extend(config_added_tokens(config));
        let mut vocab = vocab_in_order(tokens);
        vocab.extend(specials.iter().map(|(id, token)| (token.content.clone(), json!(id))));
        let added =
            specials.iter().map(|(&id, token)| added_token_json(id, &token.content, token.special)).collect();
        Self::from_json_with_scores(
            path,
            &byte_level_json(KIMI_K2, vocab, added).to_string(),
            config,
            Some(scores),
        )
    }

    /// A tokenizer in which each byte's id is its value, except that the first ids stand for `words`.
    #[doc(hidden)]
    pub fn from_byte_ids(words: &[&str]) -> Result<Self> {
        let added = words.iter().enumerate().map(|(id, word)| added_token_json(id, word, id == 0));
        let tokens = (0..=u8::MAX).map(|byte| {
            words.get(usize::from(byte)).map_or_else(|| spell_bytes(&[byte]), ToString::to_string)
        });
        Self::from_json(
            Path::new("bytes"),
            &byte_level_json(".", vocab_in_order(tokens), added.collect()).to_string(),
            &Value::Null,
        )
    }
}

/// The class of transformers that a `tokenizer_config.json` names, or nothing.
pub(super) fn tokenizer_class(config: &Value) -> &str {
    config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast")
}

/// The added tokens of a `tokenizer_config.json`, by id.
pub(super) fn config_added_tokens(config: &Value) -> BTreeMap<usize, AddedToken> {
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let read = |(id, token): (&String, &Value)| {
        let added = AddedToken::from(token["content"].as_str()?, token["special"] == true)
            .normalized(false)
            .single_word(token["single_word"] == true)
            .lstrip(token["lstrip"] == true)
            .rstrip(token["rstrip"] == true);
        Some((id.parse().ok()?, added))
    };
    listed.filter_map(read).collect()
}

/// Scores under which the token with the lower id is merged first.
fn scores_by_rank(vocab_size: usize) -> Vec<f32> {
    (0..vocab_size).map(|id| -(id as f32)).collect()
}

fn vocab_in_order(tokens: impl IntoIterator<Item = String>) -> Map<String, Value> {
    tokens.into_iter().zip((0_u32..).map(Value::from)).collect()
}

pub(super) fn added_token_json(id: usize, text: &str, is_special: bool) -> Value {
    json!({"id": id, "content": text, "special": is_special, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

/// The `tokenizer.json` of a byte-level BPE with no merges, which splits words by `pattern`.
fn byte_level_json(pattern: &str, vocab: Map<String, Value>, added: Vec<Value>) -> Value {
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({
        "added_tokens": added, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]}, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
