//! Reads BERT's `vocab.txt`, which has a WordPiece token on each line, as the `tokenizer.json` that it stands for.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::Tokenizer;
use super::vocab_files::{added_token_json, config_added_tokens, tokenizer_class};

/// The classes that split text as BERT does. The first BERT models name none.
const CLASSES: [&str; 3] = ["", "BertTokenizer", "DistilBertTokenizer"];

/// Each special token's key in a config, and its default.
const SPECIAL_TOKENS: [(&str, &str); 5] = [
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("unk_token", "[UNK]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

impl Tokenizer {
    pub(crate) fn from_word_pieces(path: &Path, text: &str, config: &Value) -> Result<Self> {
        if !CLASSES.contains(&tokenizer_class(config)) {
            let reason = "this tokenizer is read only from a tokenizer.json; save one with transformers";
            return Err(Error::file(path, reason));
        }
        let mut vocab: Map<_, _> = text.lines().map(String::from).zip((0_u32..).map(Value::from)).collect();
        let mut added = config_added_tokens(config);
        for (&id, token) in &added {
            vocab.insert(token.content.clone(), json!(id));
        }

        let special_tokens =
            SPECIAL_TOKENS.map(|(key, default)| Self::named_token(config, key).unwrap_or(default));
        let id_of = |token: &str| vocab.get(token).and_then(Value::as_u64).map(|id| id as usize);
        for token in special_tokens {
            if let Some(id) = id_of(token) {
                added.insert(id, AddedToken::from(token, true));
            }
        }
        let added = Vec::from_iter(
            added.iter().map(|(&id, token)| added_token_json(id, &token.content, token.special)),
        );
        let required_id =
            |token| id_of(token).ok_or_else(|| Error::file(path, format!("it lacks the token `{token}`")));
        let [start, separator, unknown, ..] = special_tokens;
        required_id(unknown)?;

        let file = json!({
            "added_tokens": added,
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
                "strip_accents": config["strip_accents"],
                "lowercase": config["do_lower_case"] != false,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "BertProcessing", "cls": [start, required_id(start)?], "sep": [separator, required_id(separator)?],
            },
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            "model": {
                "type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100, "vocab": vocab,
            },
        });
        Self::from_json(path, &file.to_string(), config)
    }
}
