//! A tokenizer from `tokenizer.json`.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::json_error;
use serde_json::Value;
use tokenizers::{DecoderWrapper, Encoding, ModelWrapper, PostProcessor, Token};

use super::{Parts, SpecialTokenTemplate, Spelling, Stage, Tokenizer};

impl Tokenizer {
    /// `config` is the contents of `tokenizer_config.json`.
    #[doc(hidden)]
    pub fn from_json(path: &Path, text: &str, config: &Value) -> Result<Self> {
        Self::scored(path, text, config, None)
    }

    /// With `scores`, words are merged by those and not by the file's merges.
    pub(super) fn scored(path: &Path, text: &str, config: &Value, scores: Option<Vec<f32>>) -> Result<Self> {
        let mut library: tokenizers::Tokenizer =
            text.parse().map_err(|error| json_error(path, text, error))?;
        if let ModelWrapper::BPE(model) = library.get_model() {
            // The cache lives in the caller's threads, where it would outlast the model.
            let mut model = model.clone();
            model.resize_cache(0);
            library.with_model(model);
        }
        let word_pieces =
            matches!(library.get_model(), ModelWrapper::WordPiece(_)).then_some((Spelling::WordPiece, true));
        let (spelling, adds_space) =
            word_pieces.or(library.get_decoder().and_then(spelling_of)).ok_or_else(|| {
                Error::Unsupported(format!(
                    "{} is not a byte-level, SentencePiece or WordPiece tokenizer",
                    path.display()
                ))
            })?;
        let mut frame = frame_of(&library).map_err(|error| Error::file(path, error))?;
        if let Some(add) = config["add_bos_token"].as_bool() {
            let bos = Self::named_token(config, "bos_token").and_then(|token| library.token_to_id(token));
            frame.start = if add { bos.map_or(frame.start, |bos| vec![bos]) } else { Vec::new() };
        }
        // Some embedders ask for their end token only here, and pool the state at it.
        if config["add_eos_token"] == true
            && frame.end.is_empty()
            && let Some(eos) =
                Self::named_token(config, "eos_token").and_then(|token| library.token_to_id(token))
        {
            frame.end.push(eos);
            frame.between.insert(0, eos);
        }
        let stages = library.get_pre_tokenizer().map(Stage::like).unwrap_or_default();
        Self::new(Parts {
            stages,
            scores,
            adds_prefix_space: adds_space,
            frame,
            ..Parts::new(library, spelling)
        })
        .map_err(|error| Error::file(path, error))
    }

    /// A token that a tokenizer config names, either plainly or as an object.
    #[doc(hidden)]
    pub fn named_token<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
        config[name].as_str().or(config[name]["content"].as_str())
    }
}

/// The spelling that a decoder undoes, and whether it strips a leading space.
fn spelling_of(decoder: &DecoderWrapper) -> Option<(Spelling, bool)> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Some((Spelling::ByteLevel, false)),
        DecoderWrapper::ByteFallback(_) | DecoderWrapper::Replace(_) => {
            Some((Spelling::SentencePiece, false))
        }
        DecoderWrapper::Strip(strip) => Some((Spelling::SentencePiece, strip.start > 0)),
        DecoderWrapper::Metaspace(metaspace) => Some((
            Spelling::SentencePiece,
            metaspace.prepend_scheme != tokenizers::decoders::metaspace::PrependScheme::Never,
        )),
        DecoderWrapper::Sequence(steps) => steps
            .get_decoders()
            .iter()
            .filter_map(spelling_of)
            .reduce(|first, next| (first.0, first.1 || next.1)),
        _ => None,
    }
}

/// What the post-processor adds, found by giving it texts of one token.
fn frame_of(library: &tokenizers::Tokenizer) -> tokenizers::Result<SpecialTokenTemplate> {
    let Some(processor) = library.get_post_processor() else { return Ok(SpecialTokenTemplate::default()) };
    let probe = |segment| Encoding::from_tokens(vec![Token::new(u32::MAX, "a".into(), (0, 1))], segment);
    let side = |processed: &Encoding, index| {
        processed.get_ids().split(|&id| id == u32::MAX).nth(index).unwrap_or_default().to_vec()
    };
    let (single, pair) =
        (processor.process(probe(0), None, true)?, processor.process(probe(0), Some(probe(1)), true)?);
    let marks_second = pair.get_type_ids().last().is_some_and(|&segment| segment > 0);
    Ok(SpecialTokenTemplate {
        start: side(&single, 0),
        between: side(&pair, 1),
        end: side(&single, 1),
        uses_token_type_ids: marks_second,
    })
}
