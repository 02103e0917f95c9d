//! A tokenizer from SentencePiece's `tokenizer.model`, which is a protocol buffer.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Precompiled, Replace, Sequence};
use tokenizers::{AddedToken, ModelWrapper};

use super::assembled::{MAX_SPECIAL_TOKENS, class_of, listed_tokens};
use super::{DummyPrefix, Parts, SpecialTokenTemplate, Spelling, Tokenizer, token_type};

/// The classes of transformers that keep the file's ids, and put a start token before a text by default.
const KNOWN_CLASSES: [&str; 4] = ["", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer"];

// Values of `TrainerSpec.model_type`.
const UNIGRAM: u64 = 1;
const MERGES: u64 = 2;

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
    kind: usize,
}

impl Tokenizer {
    /// `config` is the contents of `tokenizer_config.json`.
    #[doc(hidden)]
    pub fn from_sentencepiece(path: &Path, bytes: &[u8], config: &Value) -> Result<Self> {
        let unsupported = |what: &str| {
            Error::Unsupported(format!(
                "{} {what}, which is not supported; save a tokenizer.json with transformers",
                path.display()
            ))
        };
        let class = class_of(config);
        if !KNOWN_CLASSES.contains(&class) {
            return Err(unsupported(&format!("is for the class `{class}`")));
        }
        let file =
            ModelFile::read(bytes).ok_or_else(|| Error::file(path, "it is not a SentencePiece model"))?;
        if ![UNIGRAM, MERGES].contains(&file.model_type) {
            return Err(unsupported("is a model of words or characters"));
        }
        if file.space_is_suffix || !file.escape_whitespace {
            return Err(unsupported("does not start its words with `▁`"));
        }
        file.into_parts(config).and_then(Self::new).map_err(|error| Error::file(path, error))
    }
}

impl<'a> ModelFile<'a> {
    /// The numbers and defaults are those of `sentencepiece_model.proto`.
    fn read(bytes: &'a [u8]) -> Option<Self> {
        let model = Message::read(bytes)?;
        let trainer = Message::read(model.bytes(2))?;
        let normalizer = Message::read(model.bytes(3))?;
        let piece = |bytes| {
            let piece = Message::read(bytes)?;
            Some(Piece {
                text: str::from_utf8(piece.bytes(1)).ok()?.into(),
                score: piece.bytes(2).try_into().map_or(0.0, f32::from_le_bytes),
                kind: piece.integer(3, 1) as usize,
            })
        };
        let pieces: Vec<_> = model.repeated(1).map(piece).collect::<Option<_>>()?;
        // The specs follow the pieces, so a file that was cut short between two pieces has none.
        if pieces.is_empty() || model.bytes(2).is_empty() || model.bytes(3).is_empty() {
            return None;
        }
        Some(Self {
            pieces,
            model_type: trainer.integer(3, UNIGRAM),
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

    fn into_parts(mut self, config: &Value) -> tokenizers::Result<Parts> {
        let added = self.added_tokens(config)?;
        let mut library = tokenizers::Tokenizer::new(self.model()?);
        library.add_tokens(added)?;
        library.with_normalizer(Some(self.normalizer()?))?;

        let marker = |name: &str, own_id: u64, by_default: bool| {
            let named = Tokenizer::named_token(config, name).and_then(|token| library.token_to_id(token));
            let own = (own_id < self.pieces.len() as u64).then_some(own_id as u32);
            let is_added = config[format!("add_{name}")].as_bool().unwrap_or(by_default);
            Vec::from_iter(named.or(own).filter(|_| is_added))
        };
        let start = marker("bos_token", self.bos_id, true);
        let end = marker("eos_token", self.eos_id, false);
        let frame = SpecialTokenTemplate {
            between: [&end[..], &start].concat(),
            start,
            end,
            uses_token_type_ids: false,
        };

        let adds_space = self.add_dummy_prefix && config["add_prefix_space"] != false;
        let dummy_prefix = match config["legacy"].as_bool() {
            _ if !adds_space => DummyPrefix::Never,
            Some(true) => DummyPrefix::AfterAddedTokens,
            _ => DummyPrefix::AtStart,
        };
        let scores =
            (self.model_type == MERGES).then(|| self.pieces.iter().map(|piece| piece.score).collect());
        Ok(Parts {
            scores,
            adds_prefix_space: adds_space,
            dummy_prefix,
            frame,
            ..Parts::new(library, Spelling::SentencePiece)
        })
    }

    /// The file's own, then those of the config, which also join the pieces.
    fn added_tokens(&mut self, config: &Value) -> tokenizers::Result<Vec<AddedToken>> {
        let mut added = Vec::new();
        for piece in &self.pieces {
            match piece.kind {
                token_type::UNKNOWN | token_type::CONTROL => added.push(AddedToken::from(&piece.text, true)),
                token_type::USER_DEFINED => added.push(AddedToken::from(&piece.text, false).normalized(true)),
                _ => {}
            }
        }
        let own_len = self.pieces.len();
        for (id, token) in listed_tokens(config) {
            if id >= own_len + MAX_SPECIAL_TOKENS {
                return Err(
                    format!("the added token `{}` has the id {id}, of {own_len}", token.content).into()
                );
            }
            while self.pieces.len() <= id {
                let text = format!("<unused id {}>", self.pieces.len());
                self.pieces.push(Piece { text, score: 0.0, kind: token_type::CONTROL });
            }
            self.pieces[id].text.clone_from(&token.content);
            added.push(token);
        }
        Ok(added)
    }

    fn model(&self) -> tokenizers::Result<ModelWrapper> {
        if self.model_type == MERGES {
            let vocab: Vocab = self.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
            return Ok(BPE::builder().vocab_and_merges(vocab, Vec::new()).cache_capacity(0).build()?.into());
        }
        // Only ordinary pieces are found in text. The others get a score that no path through them survives.
        let lowest = self.pieces.iter().map(|piece| f64::from(piece.score)).fold(0.0, f64::min);
        let scored = self.pieces.iter().map(|piece| match piece.kind {
            token_type::NORMAL | token_type::USER_DEFINED => (piece.text.clone(), piece.score.into()),
            _ => (piece.text.clone(), (lowest - 10.0) * piece.text.len() as f64),
        });
        let unknown = self.pieces.iter().position(|piece| piece.kind == token_type::UNKNOWN);
        Ok(Unigram::from(scored.collect(), unknown, self.byte_fallback)?.into())
    }

    fn normalizer(&self) -> tokenizers::Result<Sequence> {
        let mut steps = Vec::new();
        if !self.character_map.is_empty() {
            steps.push(Precompiled::from(self.character_map)?.into());
        }
        if self.remove_extra_whitespace {
            steps.push(Replace::new(ReplacePattern::Regex(" {2,}".into()), " ")?.into());
            steps.push(Replace::new(ReplacePattern::Regex(r"\A | \z".into()), "")?.into());
        }
        steps.push(Replace::new(" ", "▁")?.into());
        Ok(Sequence::new(steps))
    }
}

/// The fields of one protocol buffer message, each with its number.
struct Message<'a>(Vec<(u64, Field<'a>)>);

enum Field<'a> {
    Integer(u64),
    /// A string, a message or a float.
    Bytes(&'a [u8]),
}

impl<'a> Message<'a> {
    fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = varint(&mut bytes)?;
            let field = match key & 7 {
                0 => Field::Integer(varint(&mut bytes)?),
                1 => Field::Bytes(bytes.split_off(..8)?),
                2 => {
                    let len = usize::try_from(varint(&mut bytes)?).ok()?;
                    Field::Bytes(bytes.split_off(..len)?)
                }
                5 => Field::Bytes(bytes.split_off(..4)?),
                _ => return None,
            };
            fields.push((key >> 3, field));
        }
        Some(Self(fields))
    }

    fn repeated(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |(own, field)| match field {
            Field::Bytes(bytes) if *own == number => Some(*bytes),
            _ => None,
        })
    }

    /// Empty if the field is absent.
    fn bytes(&self, number: u64) -> &'a [u8] {
        self.repeated(number).last().unwrap_or_default()
    }

    fn integer(&self, number: u64, default: u64) -> u64 {
        match self.0.iter().rfind(|(own, _)| *own == number) {
            Some((_, Field::Integer(value))) => *value,
            _ => default,
        }
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
