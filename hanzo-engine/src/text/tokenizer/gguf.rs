//! A tokenizer rebuilt from a GGUF file's metadata.

use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence};

pub(crate) use super::pre_tokenizers::FAMILIES;
use super::pre_tokenizers::Family;
use super::split::Splitter;
use super::{Parts, Spelling, Stage, Tokenizer};
use crate::format::gguf::{Gguf, Value};
use crate::{Error, Result};

// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;

/// The `tokenizer.ggml.` keys of a file.
#[derive(Clone, Copy)]
pub(crate) struct Vocabulary<'a>(pub &'a Gguf);

impl<'a> Vocabulary<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn list(self, key: &str) -> &'a [Value] {
        self.get(key).and_then(Value::as_list).unwrap_or_default()
    }

    fn flag(self, key: &str) -> Option<bool> {
        self.get(key).and_then(Value::as_bool)
    }

    pub fn len(self) -> usize {
        self.list("tokens").len()
    }

    /// The id and text of the token with a role such as `bos`.
    pub fn special(self, role: &str) -> Option<(u32, &'a str)> {
        let usual =
            ["unknown", "bos", "eos"].iter().position(|&name| name == role && self.model() == Some("llama"));
        let id = self.get(&format!("{role}_token_id")).and_then(Value::as_usize).or(usual)?;
        Some((id as u32, self.list("tokens").get(id)?.as_str()?))
    }

    fn model(self) -> Option<&'a str> {
        self.get("model").and_then(Value::as_str)
    }

    pub fn tokenizer(self) -> Result<Tokenizer> {
        let parts = match self.model() {
            Some("llama") => self.sentencepiece(),
            Some("gpt2") => self.byte_level(self.family()?),
            Some(other) => {
                return Err(Error::Unsupported(format!(
                    "the GGUF tokenizer `{other}` is not supported; {WAY_OUT}"
                )));
            }
            None => return Err(Error::file(&self.0.path, format!("it has no tokenizer; {WAY_OUT}"))),
        };
        parts
            .and_then(Tokenizer::new)
            .map_err(|error| Error::file(&self.0.path, format!("its tokenizer is damaged: {error}")))
    }

    fn family(self) -> Result<&'static Family> {
        let Some(name) = self.get("pre").and_then(Value::as_str) else {
            let reason = format!(
                "it names no pre-tokenizer, so its text would be split wrongly; convert it again, or {WAY_OUT}"
            );
            return Err(Error::file(&self.0.path, reason));
        };
        let family = FAMILIES.iter().find(|family| family.names.contains(&name));
        family.ok_or_else(|| {
            Error::Unsupported(format!("the pre-tokenizer `{name}` is not supported; {WAY_OUT}"))
        })
    }

    fn sentencepiece(self) -> tokenizers::Result<Parts> {
        let mut parts = self.parts(Spelling::SentencePiece, Vec::new(), false, true)?;
        parts.adds_space = self.flag("add_space_prefix").unwrap_or(true);
        let mut steps = vec![Replace::new(" ", "▁")?.into()];
        steps.extend(parts.adds_space.then(|| Prepend::new("▁".into()).into()));
        parts.library.with_normalizer(Some(Sequence::new(steps)))?;
        let mut scores: Vec<_> =
            self.list("scores").iter().map(|score| score.as_f64().unwrap_or(0.0) as f32).collect();
        scores.resize(self.len(), 0.0);
        Ok(Parts { scores: Some(scores), ..parts })
    }

    fn byte_level(self, family: &Family) -> tokenizers::Result<Parts> {
        let pair = |merge: &Value| {
            let (left, right) = merge.as_str()?.split_once(' ')?;
            Some((left.to_owned(), right.to_owned()))
        };
        let merges = self
            .list("merges")
            .iter()
            .map(pair)
            .collect::<Option<Vec<_>>>()
            .ok_or("a merge is not a pair")?;
        let mut parts = self.parts(Spelling::ByteLevel, merges, family.whole_words, family.adds_start)?;
        for pattern in family.patterns {
            parts.stages.push(Stage::Split(Splitter::new(pattern)?));
        }
        parts.stages.push(Stage::bytes());
        Ok(parts)
    }

    fn parts(
        self,
        spelling: Spelling,
        merges: Vec<(String, String)>,
        whole_words: bool,
        adds_start: bool,
    ) -> tokenizers::Result<Parts> {
        let tokens = self
            .list("tokens")
            .iter()
            .map(Value::as_str)
            .collect::<Option<Vec<_>>>()
            .ok_or("a token is not text")?;
        let vocab: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
        if let Some((left, right)) =
            merges.iter().find(|(left, right)| !vocab.contains_key(&format!("{left}{right}")))
        {
            return Err(format!("the merge of `{left}` and `{right}` is not a token").into());
        }
        let model =
            BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(whole_words).cache_capacity(0);
        let mut library = tokenizers::Tokenizer::new(model.build()?);
        let added = tokens.iter().zip(self.list("token_type")).filter_map(|(&token, kind)| {
            match kind.as_usize()? {
                UNKNOWN | CONTROL => Some(AddedToken::from(token, true)),
                USER_DEFINED => Some(AddedToken::from(token, false).normalized(false)),
                _ => None,
            }
        });
        library.add_tokens(added)?;
        let marker = |role, default| {
            let wanted = self.flag(&format!("add_{role}_token")).unwrap_or(default);
            self.special(role).filter(|_| wanted).map(|(id, _)| id).into_iter().collect()
        };
        let (start, end) = (marker("bos", adds_start), marker("eos", false));
        Ok(Parts { library, stages: Vec::new(), scores: None, spelling, adds_space: false, start, end })
    }
}

const WAY_OUT: &str = "give the original model's tokenizer.json (`--tokenizer-json`, `with_tokenizer_json`)";
