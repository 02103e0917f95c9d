//! Reads a tokenizer from SentencePiece's `tokenizer.model`, which is a protocol buffer.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Precompiled, Replace, Sequence};
use tokenizers::{AddedToken, ModelWrapper};

use super::protobuf::Message;
use super::vocab_files::{MAX_SPECIAL_TOKENS, config_added_tokens, tokenizer_class};
use super::{DummyPrefix, SpecialTokenTemplate, TokenSpelling, Tokenizer, TokenizerSpec, token_type};

/// The classes of transformers that keep the file's ids, and put a start token before a text by default.
const KNOWN_CLASSES: [&str; 4] = ["", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"];

// Values of `TrainerSpec.model_type`.
const UNIGRAM_MODEL: u64 = 1;
const BPE_MODEL: u64 = 2;

/// The fields of a `ModelProto` that encoding depends on.
struct ModelFile<'a> {
    pieces: Vec<Piece>,
    model_type: u64,
    byte_fallback: bool,
    space_is_suffix: bool,
    bos_id: u64,
    eos_id: u64,
    character_map: &'a [u8],
    add_dummy_prefix: bool,
    remove_extra_whitespace: bool,
    escape_whitespace: bool,
}

struct Piece {
    text: String,
    score: f32,
    token_type: usize,
}

impl Tokenizer {
    /// `config` is the contents of `tokenizer_config.json`.
    pub(crate) fn from_sentencepiece(path: &Path, bytes: &[u8], config: &Value) -> Result<Self> {
        let unsupported = |what: &str| {
            Error::Unsupported(format!(
                "{} {what}, which is not supported; save a tokenizer.json with transformers",
                path.display()
            ))
        };
        let class = tokenizer_class(config);
        if !KNOWN_CLASSES.contains(&class) {
            return Err(unsupported(&format!("is for the class `{class}`")));
        }
        let file =
            ModelFile::read(bytes).ok_or_else(|| Error::file(path, "it is not a SentencePiece model"))?;
        if ![UNIGRAM_MODEL, BPE_MODEL].contains(&file.model_type) {
            return Err(unsupported("is a model of words or characters"));
        }
        if file.space_is_suffix || !file.escape_whitespace {
            return Err(unsupported("does not start its words with `▁`"));
        }
        file.into_spec(config).and_then(Self::new).map_err(|error| Error::file(path, error))
    }
}

impl<'a> ModelFile<'a> {
    /// The field numbers and defaults are those of `sentencepiece_model.proto`.
    fn read(bytes: &'a [u8]) -> Option<Self> {
        let model = Message::read(bytes)?;
        let trainer_spec = model.bytes(2);
        let normalizer_spec = model.bytes(3);
        let trainer = Message::read(trainer_spec)?;
        let normalizer = Message::read(normalizer_spec)?;
        let piece = |bytes| {
            let piece = Message::read(bytes)?;
            Some(Piece {
                text: str::from_utf8(piece.bytes(1)).ok()?.into(),
                score: piece.bytes(2).try_into().map_or(0.0, f32::from_le_bytes),
                token_type: piece.integer(3, 1) as usize,
            })
        };
        let pieces: Vec<_> = model.repeated(1).map(piece).collect::<Option<_>>()?;
        // The specs follow the pieces, so a file that was cut short between two pieces has none.
        if pieces.is_empty() || trainer_spec.is_empty() || normalizer_spec.is_empty() {
            return None;
        }
        Some(Self {
            pieces,
            model_type: trainer.integer(3, UNIGRAM_MODEL),
            byte_fallback: trainer.integer(35, 0) != 0,
            space_is_suffix: trainer.integer(24, 0) != 0,
            bos_id: trainer.integer(41, 1),
            eos_id: trainer.integer(42, 2),
            character_map: normalizer.bytes(2),
            add_dummy_prefix: normalizer.integer(3, 1) != 0,
            remove_extra_whitespace: normalizer.integer(4, 1) != 0,
            escape_whitespace: normalizer.integer(5, 1) != 0,
        })
    }

    fn into_spec(mut self, config: &Value) -> tokenizers::Result<TokenizerSpec> {
        let added = self.added_tokens(config)?;
        let mut library = tokenizers::Tokenizer::new(self.model()?);
        library.add_tokens(added)?;
        library.with_normalizer(Some(self.normalizer()?))?;

        let added_ids = |name: &str, file_id: u64, by_default: bool| {
            let named = Tokenizer::named_token(config, name).and_then(|token| library.token_to_id(token));
            let from_file = (file_id < self.pieces.len() as u64).then_some(file_id as u32);
            let is_added = config[format!("add_{name}")].as_bool().unwrap_or(by_default);
            if is_added { Vec::from_iter(named.or(from_file)) } else { Vec::new() }
        };
        let start = added_ids("bos_token", self.bos_id, true);
        let end = added_ids("eos_token", self.eos_id, false);
        let special_tokens = SpecialTokenTemplate {
            between: [&end[..], &start].concat(),
            start,
            end,
            uses_token_type_ids: false,
        };

        let adds_prefix_space = self.add_dummy_prefix && config["add_prefix_space"] != false;
        let dummy_prefix = if !adds_prefix_space {
            DummyPrefix::Never
        } else if config["legacy"] == true {
            DummyPrefix::AfterAddedTokens
        } else {
            DummyPrefix::AtStart
        };
        let scores =
            (self.model_type == BPE_MODEL).then(|| self.pieces.iter().map(|piece| piece.score).collect());
        Ok(TokenizerSpec {
            scores,
            adds_prefix_space,
            dummy_prefix,
            special_tokens,
            ..TokenizerSpec::new(library, TokenSpelling::SentencePiece)
        })
    }

    /// The added tokens of the file, and then those of the config, which are appended to the pieces too.
    fn added_tokens(&mut self, config: &Value) -> tokenizers::Result<Vec<AddedToken>> {
        let mut added = Vec::new();
        for piece in &self.pieces {
            match piece.token_type {
                token_type::UNKNOWN | token_type::CONTROL => added.push(AddedToken::from(&piece.text, true)),
                token_type::USER_DEFINED => added.push(AddedToken::from(&piece.text, false).normalized(true)),
                _ => {}
            }
        }
        let file_len = self.pieces.len();
        for (id, token) in config_added_tokens(config) {
            if id >= file_len + MAX_SPECIAL_TOKENS {
                return Err(
                    format!("the added token `{}` has the id {id}, of {file_len}", token.content).into()
                );
            }
            while self.pieces.len() <= id {
                let text = format!("<unused id {}>", self.pieces.len());
                self.pieces.push(Piece { text, score: 0.0, token_type: token_type::CONTROL });
            }
            self.pieces[id].text.clone_from(&token.content);
            added.push(token);
        }
        Ok(added)
    }

    fn model(&self) -> tokenizers::Result<ModelWrapper> {
        if self.model_type == BPE_MODEL {
            let vocab: Vocab = self.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
            return Ok(BPE::builder().vocab_and_merges(vocab, Vec::new()).cache_capacity(0).build()?.into());
        }
        // Only ordinary pieces are found in text. The others get a score that no path through them survives.
        let lowest = self.pieces.iter().map(|piece| f64::from(piece.score)).fold(0.0, f64::min);
        let scored = self.pieces.iter().map(|piece| match piece.token_type {
            token_type::NORMAL | token_type::USER_DEFINED => (piece.text.clone(), piece.score.into()),
            _ => (piece.text.clone(), (lowest - 10.0) * piece.text.len() as f64),
        });
        let unknown = self.pieces.iter().position(|piece| piece.token_type == token_type::UNKNOWN);
        Ok(Unigram::from(scored.collect(), unknown, self.byte_fallback)?.into())
    }

    fn normalizer(&self) -> tokenizers::Result<Sequence> {
        let mut normalizers = Vec::new();
        if !self.character_map.is_empty() {
            normalizers.push(Precompiled::from(self.character_map)?.into());
        }
        if self.remove_extra_whitespace {
            normalizers.push(Replace::new(ReplacePattern::Regex(" {2,}".into()), " ")?.into());
            normalizers.push(Replace::new(ReplacePattern::Regex(r"\A | \z".into()), "")?.into());
        }
        normalizers.push(Replace::new(" ", "▁")?.into());
        Ok(Sequence::new(normalizers))
    }
}
