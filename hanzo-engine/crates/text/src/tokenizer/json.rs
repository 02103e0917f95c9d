//! Reads a tokenizer from transformers' `tokenizer.json`.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::json_error;
use serde_json::Value;
use tokenizers::decoders::metaspace::PrependScheme;
use tokenizers::{DecoderWrapper, Encoding, ModelWrapper, PostProcessor, Token};

use super::{PreTokenizerStage, SpecialTokenTemplate, TokenSpelling, Tokenizer, TokenizerSpec};

impl Tokenizer {
    /// `config` is the contents of `tokenizer_config.json`.
    #[doc(hidden)]
    pub fn from_json(path: &Path, text: &str, config: &Value) -> Result<Self> {
        Self::from_json_with_scores(path, text, config, None)
    }

    /// With `scores`, words are merged by those and not by the file's merges.
    pub(super) fn from_json_with_scores(
        path: &Path,
        text: &str,
        config: &Value,
        scores: Option<Vec<f32>>,
    ) -> Result<Self> {
        let mut library: tokenizers::Tokenizer =
            text.parse().map_err(|error| json_error(path, text, error))?;
        if let ModelWrapper::BPE(model) = library.get_model() {
            // The cache lives in the caller's threads, where it would outlast the model.
            let mut model = model.clone();
            model.resize_cache(0);
            library.with_model(model);
        }
        let spelling = match library.get_model() {
            ModelWrapper::WordPiece(_) => Some((TokenSpelling::WordPiece, true)),
            _ => library.get_decoder().and_then(decoder_spelling),
        };
        let Some((spelling, adds_prefix_space)) = spelling else {
            let reason =
                format!("{} is not a byte-level, SentencePiece or WordPiece tokenizer", path.display());
            return Err(Error::Unsupported(reason));
        };
        let mut special_tokens = probe_post_processor(&library).map_err(|error| Error::file(path, error))?;
        apply_config_switches(&mut special_tokens, config, &library);
        let pre_tokenizer =
            library.get_pre_tokenizer().map(PreTokenizerStage::from_library).unwrap_or_default();

        let spec = TokenizerSpec {
            pre_tokenizer,
            scores,
            adds_prefix_space,
            special_tokens,
            ..TokenizerSpec::new(library, spelling)
        };
        Self::new(spec).map_err(|error| Error::file(path, error))
    }

    /// A token that a tokenizer config names, either plainly or as an object.
    #[doc(hidden)]
    pub fn named_token<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
        config[name].as_str().or(config[name]["content"].as_str())
    }
}

/// Applies `add_bos_token` and `add_eos_token` of a `tokenizer_config.json`.
fn apply_config_switches(
    template: &mut SpecialTokenTemplate,
    config: &Value,
    library: &tokenizers::Tokenizer,
) {
    let named_id = |name| library.token_to_id(Tokenizer::named_token(config, name)?);
    if config["add_bos_token"] == false {
        template.start.clear();
    } else if config["add_bos_token"] == true
        && let Some(bos) = named_id("bos_token")
    {
        template.start = vec![bos];
    }
    // Some embedding models ask for their EOS only here, and pool the hidden state at it.
    if config["add_eos_token"] == true
        && template.end.is_empty()
        && let Some(eos) = named_id("eos_token")
    {
        template.end.push(eos);
        template.between.insert(0, eos);
    }
}

/// The spelling that a decoder undoes, and whether it strips a leading space.
fn decoder_spelling(decoder: &DecoderWrapper) -> Option<(TokenSpelling, bool)> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Some((TokenSpelling::ByteLevel, false)),
        DecoderWrapper::ByteFallback(_) | DecoderWrapper::Replace(_) => {
            Some((TokenSpelling::SentencePiece, false))
        }
        DecoderWrapper::Strip(strip) => Some((TokenSpelling::SentencePiece, strip.start > 0)),
        DecoderWrapper::Metaspace(metaspace) => {
            Some((TokenSpelling::SentencePiece, metaspace.prepend_scheme != PrependScheme::Never))
        }
        DecoderWrapper::Sequence(steps) => steps
            .get_decoders()
            .iter()
            .filter_map(decoder_spelling)
            .reduce(|(spelling, strips), (_, next_strips)| (spelling, strips || next_strips)),
        _ => None,
    }
}

/// Finds the special tokens that the post-processor adds, by giving it texts of one impossible token.
fn probe_post_processor(library: &tokenizers::Tokenizer) -> tokenizers::Result<SpecialTokenTemplate> {
    const PROBE: u32 = u32::MAX;
    let Some(processor) = library.get_post_processor() else { return Ok(SpecialTokenTemplate::default()) };
    let text = |type_id| Encoding::from_tokens(vec![Token::new(PROBE, "a".into(), (0, 1))], type_id);
    let single = processor.process(text(0), None, true)?;
    let pair = processor.process(text(0), Some(text(1)), true)?;

    let ids_after_probes = |encoding: &Encoding, probes| {
        encoding.get_ids().split(|&id| id == PROBE).nth(probes).unwrap_or_default().to_vec()
    };
    Ok(SpecialTokenTemplate {
        start: ids_after_probes(&single, 0),
        between: ids_after_probes(&pair, 1),
        end: ids_after_probes(&single, 1),
        uses_token_type_ids: pair.get_type_ids().last().is_some_and(|&type_id| type_id > 0),
    })
}
