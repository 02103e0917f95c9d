//! A tokenizer rebuilt from a GGUF file's metadata.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::gguf::{Gguf, Value};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NFC, Precompiled, Prepend, Replace, Sequence};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{AddedToken, ModelWrapper};

pub use super::pre_tokenizers::PRE_TOKENIZER_FAMILIES;
use super::pre_tokenizers::PreTokenizerFamily;
use super::split::Splitter;
use super::token_type::{CONTROL, UNKNOWN, USER_DEFINED};
use super::{Parts, SpecialTokenTemplate, Spelling, Stage, Tokenizer};

/// GGUF has no list of end tokens, so llama.cpp knows them by their text. Converters have given these the wrong
/// type, so they are control tokens whatever the file says.
pub const END_TOKENS: [&str; 13] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<｜end▁of▁sentence｜>",
];
/// These end the output only where the file makes them control tokens: in other vocabularies `</s>` is an HTML tag.
pub const END_TOKENS_IF_CONTROL: [&str; 12] = [
    "</s>",
    "<eos>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<fim_pad>",
    "<reponame>",
];

/// GGUF does not record which added tokens swallow the white space after them. In llama.cpp all but
/// [`NEVER_STRIPPING`] do, if `general.name` holds one of these.
const STRIPPING_MODELS: [&str; 2] = ["phi-3", "phi3"];
const NEVER_STRIPPING: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// The `tokenizer.ggml.` keys of a file.
#[derive(Clone, Copy)]
pub struct GgufVocabulary<'a>(pub &'a Gguf);

impl<'a> GgufVocabulary<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.metadata.get(&format!("tokenizer.ggml.{key}"))
    }

    fn list(self, key: &str) -> &'a [Value] {
        self.get(key).and_then(Value::as_list).unwrap_or_default()
    }

    fn flag(self, key: &str) -> Option<bool> {
        self.get(key).and_then(Value::as_bool)
    }

    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(self) -> usize {
        self.list("tokens").len()
    }

    /// The id and text of the token with a role such as `bos`.
    pub fn special_token(self, role: &str) -> Option<(u32, &'a str)> {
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
            Some("bert") => self.word_pieces(),
            Some("t5") => self.unigram(),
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

    fn family(self) -> Result<&'static PreTokenizerFamily> {
        let Some(name) = self.get("pre").and_then(Value::as_str) else {
            let reason = format!(
                "it names no pre-tokenizer, so its text would be split wrongly; convert it again, or {WAY_OUT}"
            );
            return Err(Error::file(&self.0.path, reason));
        };
        let family = PRE_TOKENIZER_FAMILIES.iter().find(|family| family.names.contains(&name));
        family.ok_or_else(|| {
            Error::Unsupported(format!("the pre-tokenizer `{name}` is not supported; {WAY_OUT}"))
        })
    }

    fn sentencepiece(self) -> tokenizers::Result<Parts> {
        let mut parts = self.parts(self.merged(Vec::new(), false)?, Spelling::SentencePiece, true)?;
        parts.adds_prefix_space = self.flag("add_space_prefix").unwrap_or(true);
        let mut steps = vec![Replace::new(" ", "▁")?.into()];
        steps.extend(parts.adds_prefix_space.then(|| Prepend::new("▁".into()).into()));
        parts.library.with_normalizer(Some(Sequence::new(steps)))?;
        let mut scores: Vec<_> =
            self.list("scores").iter().map(|score| score.as_f64().unwrap_or(0.0) as f32).collect();
        scores.resize(self.len(), 0.0);
        Ok(Parts { scores: Some(scores), ..parts })
    }

    fn byte_level(self, family: &PreTokenizerFamily) -> tokenizers::Result<Parts> {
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
        let mut parts =
            self.parts(self.merged(merges, family.ignore_merges)?, Spelling::ByteLevel, family.adds_bos)?;
        for pattern in family.patterns {
            parts.stages.push(Stage::Split(Splitter::new(pattern)?));
        }
        parts.stages.push(Stage::Bytes);
        Ok(parts)
    }

    /// The converter marks the tokens that start a word, where BERT marks those that do not.
    fn word_pieces(self) -> tokenizers::Result<Parts> {
        let (tokens, is_special) =
            (self.tokens()?, |token: &str| token.starts_with('[') && token.ends_with(']'));
        let original = |(&token, id): (&&str, u32)| match token.strip_prefix('▁') {
            Some(word) => (word.to_owned(), id),
            None if is_special(token)
                || self.token_type(id as usize).is_some_and(|kind| kind == CONTROL || kind == UNKNOWN) =>
            {
                (token.to_owned(), id)
            }
            None => (format!("##{token}"), id),
        };
        let unknown = self.special_token("unknown").map_or("[UNK]", |(_, text)| text);
        let model = WordPiece::builder()
            .vocab(tokens.iter().zip(0..).map(original).collect::<Vocab>())
            .unk_token(unknown.into());
        let mut parts = self.parts(model.build()?.into(), Spelling::WordPiece, true)?;
        // Few files say, and only a model that keeps case has capitals in its words.
        let has_capitals = tokens.contains(&"▁A");
        let lowercases = self.flag("normalizer.lowercase").unwrap_or(!has_capitals);
        parts.library.with_normalizer(Some(BertNormalizer::new(
            true,
            true,
            self.flag("normalizer.strip_accents"),
            lowercases,
        )))?;
        let id = |roles: [&str; 2], usual| {
            roles
                .iter()
                .find_map(|role| Some(self.special_token(role)?.0))
                .or(parts.library.token_to_id(usual))
        };
        let (start, end) =
            (Vec::from_iter(id(["cls", "bos"], "[CLS]")), Vec::from_iter(id(["seperator", "eos"], "[SEP]")));
        let frame = SpecialTokenTemplate { start, between: end.clone(), end, uses_token_type_ids: true };
        Ok(Parts {
            stages: vec![Stage::Library(BertPreTokenizer.into())],
            adds_prefix_space: true,
            frame,
            ..parts
        })
    }

    fn unigram(self) -> tokenizers::Result<Parts> {
        let scores = self
            .list("scores")
            .iter()
            .map(|score| score.as_f64().unwrap_or(0.0))
            .chain(std::iter::repeat(0.0));
        let scored = self.tokens()?.into_iter().map(String::from).zip(scores).collect();
        let unknown = self
            .special_token("unknown")
            .map(|(id, _)| id as usize)
            .or((0..self.len()).find(|&id| self.token_type(id) == Some(UNKNOWN)));
        let mut parts =
            self.parts(Unigram::from(scored, unknown, false)?.into(), Spelling::SentencePiece, true)?;
        let table =
            self.list("precompiled_charsmap").iter().map(|byte| byte.as_f64().unwrap_or(0.0) as i64 as u8);
        let mut steps = Vec::new();
        if self.flag("normalizer.nfc") == Some(true) {
            steps.push(NFC.into());
        }
        if table.len() > 0 {
            steps.push(Precompiled::from(&table.collect::<Vec<_>>())?.into());
        }
        parts.library.with_normalizer(Some(Sequence::new(steps)))?;
        let stages = vec![
            Stage::Library(WhitespaceSplit.into()),
            Stage::Metaspace(Metaspace::new('▁', PrependScheme::Always, true)),
        ];
        Ok(Parts { stages, adds_prefix_space: true, ..parts })
    }

    fn tokens(self) -> tokenizers::Result<Vec<&'a str>> {
        Ok(self
            .list("tokens")
            .iter()
            .map(Value::as_str)
            .collect::<Option<_>>()
            .ok_or("a token is not text")?)
    }

    fn token_type(self, token: usize) -> Option<usize> {
        self.list("token_type").get(token)?.as_usize()
    }

    fn merged(self, merges: Vec<(String, String)>, whole_words: bool) -> tokenizers::Result<ModelWrapper> {
        let vocab: Vocab = self.tokens()?.into_iter().map(String::from).zip(0..).collect();
        if let Some((left, right)) =
            merges.iter().find(|(left, right)| !vocab.contains_key(&format!("{left}{right}")))
        {
            return Err(format!("the merge of `{left}` and `{right}` is not a token").into());
        }
        Ok(BPE::builder()
            .vocab_and_merges(vocab, merges)
            .ignore_merges(whole_words)
            .cache_capacity(0)
            .build()?
            .into())
    }

    fn parts(self, model: ModelWrapper, spelling: Spelling, adds_start: bool) -> tokenizers::Result<Parts> {
        let mut library = tokenizers::Tokenizer::new(model);
        library.add_tokens(self.added_tokens()?)?;
        // RoBERTa and XLM-R always have both, and two end tokens between texts.
        let is_encoder = self.0.architecture().is_ok_and(|name| name == "bert");
        let marker = |role, default| {
            let wanted = self.flag(&format!("add_{role}_token")).unwrap_or(default || is_encoder);
            Vec::from_iter(self.special_token(role).filter(|_| wanted).map(|(id, _)| id))
        };
        let (start, end) = (marker("bos", adds_start), marker("eos", false));
        let between = if is_encoder { end.repeat(2) } else { start.clone() };
        let frame = SpecialTokenTemplate { start, between, end, uses_token_type_ids: false };
        let is_space = |character| matches!(character, ' ' | '\t'..='\r');
        Ok(Parts { frame, is_space, ..Parts::new(library, spelling) })
    }

    fn added_tokens(self) -> tokenizers::Result<Vec<AddedToken>> {
        let model_name = self.0.metadata.get("general.name").and_then(Value::as_str).unwrap_or_default();
        let strips = STRIPPING_MODELS.iter().any(|name| model_name.to_lowercase().contains(name));
        let kinds = self.list("token_type");
        let mut added = Vec::new();
        for (id, token) in self.tokens()?.into_iter().enumerate() {
            let is_control = match kinds.get(id).and_then(Value::as_usize) {
                Some(UNKNOWN | CONTROL) => true,
                _ if END_TOKENS.contains(&token) => true,
                Some(USER_DEFINED) => false,
                _ => continue,
            };
            let rstrip = strips && !NEVER_STRIPPING.contains(&token);
            added.push(AddedToken::from(token, is_control).normalized(false).rstrip(rstrip));
        }
        Ok(added)
    }
}

const WAY_OUT: &str = "give the original model's tokenizer.json (`--tokenizer-json`, `with_tokenizer_json`)";
