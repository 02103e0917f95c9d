//! Rebuilds a tokenizer from a GGUF file's metadata, so that it gives the ids that llama.cpp does.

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

use super::pre_tokenize::Splitter;
pub use super::pre_tokenizer_families::PRE_TOKENIZER_FAMILIES;
use super::pre_tokenizer_families::PreTokenizerFamily;
use super::token_type::{CONTROL, UNKNOWN, USER_DEFINED};
use super::{PreTokenizerStage, SpecialTokenTemplate, TokenSpelling, Tokenizer, TokenizerSpec};

/// GGUF has no list of end tokens, so llama.cpp knows them by their text. Converters have given these the wrong
/// type, so they are control tokens whatever the file says.
pub(crate) const END_TOKENS: [&str; 14] = [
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
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];
/// These end the output only where the file makes them control tokens: in other vocabularies `</s>` is an HTML tag.
pub(crate) const END_TOKENS_IF_CONTROL: [&str; 12] = [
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

/// What an error advises when the file's own tokenizer cannot be used.
const REMEDY: &str = "give the original model's tokenizer.json (`--tokenizer-json`, `with_tokenizer_json`)";

/// The `tokenizer.ggml.*` keys of a file.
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
        // A SentencePiece vocabulary has these at fixed ids, unless the file says otherwise.
        let default_id = match (self.model(), role) {
            (Some("llama"), "unknown") => Some(0),
            (Some("llama"), "bos") => Some(1),
            (Some("llama"), "eos") => Some(2),
            _ => None,
        };
        let id = self.get(&format!("{role}_token_id")).and_then(Value::as_usize).or(default_id)?;
        Some((id as u32, self.list("tokens").get(id)?.as_str()?))
    }

    pub(crate) fn special_token_id(self, role: &str) -> Option<u32> {
        self.special_token(role).map(|(id, _)| id)
    }

    fn model(self) -> Option<&'a str> {
        self.get("model").and_then(Value::as_str)
    }

    pub fn tokenizer(self) -> Result<Tokenizer> {
        let spec = match self.model() {
            Some("llama") => self.sentencepiece(),
            Some("gemma4") => self.sentencepiece_with_merges(),
            Some("bert") => self.word_piece(),
            Some("t5") => self.unigram(),
            Some("gpt2") => self.byte_level(self.family()?),
            Some(other) => {
                return Err(Error::Unsupported(format!(
                    "the GGUF tokenizer `{other}` is not supported; {REMEDY}"
                )));
            }
            None => return Err(Error::file(&self.0.path, format!("it has no tokenizer; {REMEDY}"))),
        };
        spec.and_then(Tokenizer::new)
            .map_err(|error| Error::file(&self.0.path, format!("its tokenizer is damaged: {error}")))
    }

    fn family(self) -> Result<&'static PreTokenizerFamily> {
        let Some(name) = self.get("pre").and_then(Value::as_str) else {
            let reason = format!(
                "it names no pre-tokenizer, so its text would be split wrongly; convert it again, or {REMEDY}"
            );
            return Err(Error::file(&self.0.path, reason));
        };
        let family = PRE_TOKENIZER_FAMILIES.iter().find(|family| family.names.contains(&name));
        family.ok_or_else(|| {
            Error::Unsupported(format!("the pre-tokenizer `{name}` is not supported; {REMEDY}"))
        })
    }

    fn sentencepiece(self) -> tokenizers::Result<TokenizerSpec> {
        let model = self.bpe_model(Vec::new(), false)?;
        let mut spec = self.base_spec(model, TokenSpelling::SentencePiece, true)?;
        spec.adds_prefix_space = self.flag("add_space_prefix").unwrap_or(true);
        let mut normalizers = vec![Replace::new(" ", "▁")?.into()];
        if spec.adds_prefix_space {
            normalizers.push(Prepend::new("▁".into()).into());
        }
        spec.library.with_normalizer(Some(Sequence::new(normalizers)))?;
        spec.scores = Some(self.scores().map(|score| score as f32).collect());
        Ok(spec)
    }

    /// SentencePiece's spelling, with a list of merges instead of scores. Each line is one word.
    fn sentencepiece_with_merges(self) -> tokenizers::Result<TokenizerSpec> {
        let mut model = self.bpe_model(self.merges()?, false)?;
        if let ModelWrapper::BPE(model) = &mut model {
            model.byte_fallback = true;
        }
        let mut spec = self.base_spec(model, TokenSpelling::SentencePiece, true)?;
        spec.library.with_normalizer(Some(Replace::new(" ", "▁")?))?;
        spec.pre_tokenizer.push(PreTokenizerStage::Split(Splitter::new(r"\n+")?));
        // The first files say that no BOS is added. The models need one, and llama.cpp adds it too.
        spec.special_tokens.start = Vec::from_iter(self.special_token_id("bos"));
        Ok(spec)
    }

    fn merges(self) -> tokenizers::Result<Vec<(String, String)>> {
        let mut merges = Vec::new();
        for merge in self.list("merges") {
            let (left, right) =
                merge.as_str().and_then(|text| text.split_once(' ')).ok_or("a merge is not a pair")?;
            merges.push((left.to_owned(), right.to_owned()));
        }
        Ok(merges)
    }

    fn byte_level(self, family: &PreTokenizerFamily) -> tokenizers::Result<TokenizerSpec> {
        let model = self.bpe_model(self.merges()?, family.ignore_merges)?;
        let mut spec = self.base_spec(model, TokenSpelling::ByteLevel, family.adds_bos)?;
        for pattern in family.patterns {
            spec.pre_tokenizer.push(PreTokenizerStage::Split(Splitter::new(pattern)?));
        }
        spec.pre_tokenizer.push(PreTokenizerStage::Bytes);
        Ok(spec)
    }

    fn word_piece(self) -> tokenizers::Result<TokenizerSpec> {
        let tokens = self.tokens()?;
        let vocab: Vocab =
            tokens.iter().enumerate().map(|(id, token)| (self.bert_spelling(id, token), id as u32)).collect();
        let unknown = self.special_token("unknown").map_or("[UNK]", |(_, text)| text);
        let model = WordPiece::builder().vocab(vocab).unk_token(unknown.into()).build()?;
        let mut spec = self.base_spec(model.into(), TokenSpelling::WordPiece, true)?;

        // Few files say whether to lowercase, but only a model that keeps case has capitals in its vocabulary.
        let has_capitals = tokens.contains(&"▁A");
        let lowercase = self.flag("normalizer.lowercase").unwrap_or(!has_capitals);
        let strip_accents = self.flag("normalizer.strip_accents");
        spec.library.with_normalizer(Some(BertNormalizer::new(true, true, strip_accents, lowercase)))?;
        spec.pre_tokenizer = vec![PreTokenizerStage::Library(BertPreTokenizer.into())];
        spec.adds_prefix_space = true;

        let find = |roles: [&str; 2], default_text| {
            let by_role = roles.iter().find_map(|role| self.special_token_id(role));
            Vec::from_iter(by_role.or(spec.library.token_to_id(default_text)))
        };
        let start = find(["cls", "bos"], "[CLS]");
        // GGUF's key has this spelling.
        let end = find(["seperator", "eos"], "[SEP]");
        spec.special_tokens =
            SpecialTokenTemplate { start, between: end.clone(), end, uses_token_type_ids: true };
        Ok(spec)
    }

    /// Undoes the converter's spelling. It marks the tokens that start a word, where BERT marks those that do not.
    fn bert_spelling(self, id: usize, token: &str) -> String {
        if let Some(word) = token.strip_prefix('▁') {
            return word.to_owned();
        }
        let is_bracketed = token.starts_with('[') && token.ends_with(']');
        let is_special = is_bracketed || matches!(self.token_type(id), Some(CONTROL | UNKNOWN));
        if is_special { token.to_owned() } else { format!("##{token}") }
    }

    fn unigram(self) -> tokenizers::Result<TokenizerSpec> {
        let scored_tokens = self.tokens()?.into_iter().map(String::from).zip(self.scores()).collect();
        let unknown = match self.special_token_id("unknown") {
            Some(id) => Some(id as usize),
            None => (0..self.len()).find(|&id| self.token_type(id) == Some(UNKNOWN)),
        };
        let model = Unigram::from(scored_tokens, unknown, false)?;
        let mut spec = self.base_spec(model.into(), TokenSpelling::SentencePiece, true)?;

        let mut normalizers = Vec::new();
        if self.flag("normalizer.nfc") == Some(true) {
            normalizers.push(NFC.into());
        }
        // The bytes may be stored as signed numbers.
        let to_byte = |number: &Value| number.as_f64().unwrap_or(0.0) as i64 as u8;
        let character_map: Vec<u8> = self.list("precompiled_charsmap").iter().map(to_byte).collect();
        if !character_map.is_empty() {
            normalizers.push(Precompiled::from(&character_map)?.into());
        }
        spec.library.with_normalizer(Some(Sequence::new(normalizers)))?;
        spec.pre_tokenizer = vec![
            PreTokenizerStage::Library(WhitespaceSplit.into()),
            PreTokenizerStage::Metaspace(Metaspace::new('▁', PrependScheme::Always, true)),
        ];
        spec.adds_prefix_space = true;
        Ok(spec)
    }

    fn tokens(self) -> tokenizers::Result<Vec<&'a str>> {
        let tokens: Option<Vec<_>> = self.list("tokens").iter().map(Value::as_str).collect();
        Ok(tokens.ok_or("a token is not text")?)
    }

    /// One score for each token. Any that the file lacks are zero.
    fn scores(self) -> impl Iterator<Item = f64> {
        let scores = self.list("scores");
        (0..self.len()).map(|id| scores.get(id).and_then(Value::as_f64).unwrap_or(0.0))
    }

    fn token_type(self, token: usize) -> Option<usize> {
        self.list("token_type").get(token)?.as_usize()
    }

    fn bpe_model(
        self,
        merges: Vec<(String, String)>,
        ignore_merges: bool,
    ) -> tokenizers::Result<ModelWrapper> {
        let vocab: Vocab = self.tokens()?.into_iter().map(String::from).zip(0..).collect();
        // The library refuses any other merge that is not a token, but panics at one that is longer than all.
        let longest = vocab.keys().map(String::len).max().unwrap_or(0);
        if let Some((left, right)) = merges.iter().find(|(left, right)| left.len() + right.len() > longest) {
            return Err(format!("the merge of `{left}` and `{right}` is not a token").into());
        }
        Ok(BPE::builder()
            .vocab_and_merges(vocab, merges)
            .ignore_merges(ignore_merges)
            .cache_capacity(0)
            .build()?
            .into())
    }

    /// The part of a spec that every kind of model shares: its added tokens, BOS and EOS.
    fn base_spec(
        self,
        model: ModelWrapper,
        spelling: TokenSpelling,
        adds_bos_by_default: bool,
    ) -> tokenizers::Result<TokenizerSpec> {
        let mut library = tokenizers::Tokenizer::new(model);
        library.add_tokens(self.added_tokens()?)?;

        // RoBERTa and XLM-R always have both BOS and EOS, and two EOS between texts.
        let is_encoder = self.0.architecture().is_ok_and(|name| name == "bert");
        let added_ids = |role, by_default| {
            let is_added = self.flag(&format!("add_{role}_token")).unwrap_or(by_default || is_encoder);
            if is_added { Vec::from_iter(self.special_token_id(role)) } else { Vec::new() }
        };
        let start = added_ids("bos", adds_bos_by_default);
        let end = added_ids("eos", false);
        let between = if is_encoder {
            end.repeat(2)
        } else if self.flag("add_sep_token") == Some(true) {
            self.special_token_id("seperator").map_or(end.clone(), |separator| vec![separator])
        } else {
            start.clone()
        };
        let special_tokens = SpecialTokenTemplate { start, between, end, uses_token_type_ids: false };

        // llama.cpp strips only ASCII white space, as C's `isspace` knows it.
        let is_space = |character| matches!(character, ' ' | '\t'..='\r');
        Ok(TokenizerSpec { special_tokens, is_space, ..TokenizerSpec::new(library, spelling) })
    }

    fn added_tokens(self) -> tokenizers::Result<Vec<AddedToken>> {
        let model_name = self.0.metadata.get("general.name").and_then(Value::as_str).unwrap_or_default();
        let strips = STRIPPING_MODELS.iter().any(|name| model_name.to_lowercase().contains(name));
        let token_types = self.list("token_type");
        let mut added = Vec::new();
        for (id, token) in self.tokens()?.into_iter().enumerate() {
            let is_control = match token_types.get(id).and_then(Value::as_usize) {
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
