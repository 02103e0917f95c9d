//! From text to ids: added tokens, normalizer, pre-tokenizer, then the model.
//!
//! Each word goes through to its ids before the next is cut, so memory stays at a few copies of the text, and
//! encoding can stop part of the way.

use std::borrow::Cow;

use hanzo_engine_core::{Error, Result, cancel};
use tokenizers::{Model as _, ModelWrapper, Token};

use super::added_tokens::{Segment, TextSpan};
use super::{DummyPrefix, Pipeline, PreTokenizerStage, TokenSpelling, library_error, scored_bpe};

/// How much text is encoded between two checks that the result is still wanted.
const CHECK_BYTES: usize = 64 << 10;
/// A longer word is merged a window at a time. With no pre-tokenizer, the whole text is one word.
const WINDOW_BYTES: usize = 16 << 10;
/// The length of the end of a window, whose tokens may change with the text that follows.
const MARGIN_BYTES: usize = 2 << 10;
/// The longest word that is merged whole, if it cannot be taken in windows. The model needs over a hundred bytes
/// for each of its bytes.
const MAX_WHOLE_WORD_BYTES: usize = 1 << 20;

pub(super) struct Encoder<'a> {
    pipeline: &'a Pipeline,
    /// The character inside quoted control tokens, which is removed once the real ones have been found.
    marker: Option<char>,
    /// Encoding gives up soon after it has this many tokens.
    context_length: Option<usize>,
    ids: Vec<u32>,
    /// How much text has been encoded since the limits were last checked.
    unchecked_bytes: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(pipeline: &'a Pipeline, marker: Option<char>, context_length: Option<usize>) -> Self {
        Self { pipeline, marker, context_length, ids: Vec::new(), unchecked_bytes: 0 }
    }

    pub fn encode(mut self, text: &str) -> Result<Vec<u32>> {
        let pipeline = self.pipeline;
        pipeline.raw_tokens.split(TextSpan { text, starts_input: true }, |segment| match segment {
            Segment::Token(id) => self.push_added_token(id),
            Segment::Text(span) => self.encode_raw_text(span),
        })?;
        Ok(self.ids)
    }

    fn push_added_token(&mut self, id: u32) -> Result<()> {
        self.check_limits(self.pipeline.tokens.bytes(id).len())?;
        self.ids.push(id);
        Ok(())
    }

    /// Encodes the text between two of the added tokens that are found before normalizing.
    fn encode_raw_text(&mut self, span: TextSpan) -> Result<()> {
        let pipeline = self.pipeline;
        let mut text = pipeline.normalizer.apply(span.text)?;
        let has_prefix = match pipeline.spec.dummy_prefix {
            DummyPrefix::Never => false,
            DummyPrefix::AtStart => span.starts_input,
            DummyPrefix::AfterAddedTokens => true,
        };
        if has_prefix && !text.is_empty() {
            text.to_mut().insert(0, '▁');
        }
        pipeline.normalized_tokens.split(TextSpan { text: &text, ..span }, |segment| match segment {
            Segment::Token(id) => self.push_added_token(id),
            Segment::Text(span) => {
                let text = match self.marker {
                    Some(marker) => span.text.replace(marker, "").into(),
                    None => Cow::from(span.text),
                };
                self.pre_tokenize(&pipeline.spec.pre_tokenizer, TextSpan { text: &text, ..span })
            }
        })
    }

    /// Passes `span` through the remaining stages of the pre-tokenizer, and encodes each word that comes out.
    fn pre_tokenize(&mut self, stages: &[PreTokenizerStage], span: TextSpan) -> Result<()> {
        match stages {
            _ if span.text.is_empty() => Ok(()),
            [stage, later @ ..] => stage.apply(span, &mut |word| self.pre_tokenize(later, word)),
            [] => self.encode_word(span.text),
        }
    }

    fn encode_word(&mut self, word: &str) -> Result<()> {
        let pipeline = self.pipeline;
        let model = pipeline.spec.library.get_model();
        if word.len() > WINDOW_BYTES && matches!(model, ModelWrapper::BPE(_)) {
            let before = self.ids.len();
            if self.merge_in_windows(&pipeline.without_dropped_characters(word))? {
                return Ok(());
            }
            self.ids.truncate(before);
        }
        // WordPiece takes a long word as one unknown token, at no cost.
        if word.len() > MAX_WHOLE_WORD_BYTES && !matches!(model, ModelWrapper::WordPiece(_)) {
            let reason = format!("it has a word of over {} MiB", MAX_WHOLE_WORD_BYTES >> 20);
            return Err(Error::argument("prompt", reason));
        }
        self.check_limits(word.len())?;
        pipeline.tokenize(word, |id, _| self.ids.push(id))
    }

    /// Encodes a long word a window at a time. It returns `false` if it cannot prove that the ids are those of the
    /// whole word.
    ///
    /// A sequence of tokens is the BPE of its text if each two neighbours are the BPE of theirs. That holds within a
    /// window. Each window starts where a token of the last one did, and if it begins with that same token, the
    /// two sequences join into one for which it holds too.
    fn merge_in_windows(&mut self, word: &str) -> Result<bool> {
        let mut start = 0;
        let mut shared_token = None;
        let mut tokens = Vec::new();
        loop {
            let end = word.floor_char_boundary(start + WINDOW_BYTES);
            self.check_limits(end - start)?;
            tokens.clear();
            self.pipeline.tokenize(&word[start..end], |id, offset| tokens.push((id, start + offset)))?;
            if shared_token.is_some() && tokens.first() != shared_token.as_ref() {
                return Ok(false);
            }
            if end == word.len() {
                self.ids.extend(tokens.iter().map(|&(id, _)| id));
                return Ok(true);
            }
            let can_start_next = |&(_, offset): &(u32, usize)| {
                start < offset && offset + MARGIN_BYTES <= end && word.is_char_boundary(offset)
            };
            let Some(kept) = tokens.iter().rposition(can_start_next) else { return Ok(false) };
            self.ids.extend(tokens[..kept].iter().map(|&(id, _)| id));
            shared_token = Some(tokens[kept]);
            (_, start) = tokens[kept];
        }
    }

    /// Counts `bytes` that are about to be encoded. Every [`CHECK_BYTES`], it fails if the caller has left or the
    /// prompt is already too long.
    fn check_limits(&mut self, bytes: usize) -> Result<()> {
        if self.unchecked_bytes >= CHECK_BYTES {
            self.unchecked_bytes = 0;
            cancel::check()?;
            if let Some(context) = self.context_length.filter(|&context| self.ids.len() >= context) {
                return Err(Error::prompt_too_long(self.ids.len(), false, context));
            }
        }
        self.unchecked_bytes += bytes;
        Ok(())
    }
}

impl Pipeline {
    /// Emits each token of one word, with the byte at which it starts.
    fn tokenize(&self, word: &str, mut emit: impl FnMut(u32, usize)) -> Result<()> {
        let model = self.spec.library.get_model();
        let Some(scores) = &self.spec.scores else { return self.tokenize_with_library(word, emit) };
        // Text that only quotes a control token must not merge into it.
        let id_of = |piece: &str| model.token_to_id(piece).filter(|&id| !self.tokens.is_control(id));
        // tiktoken and Tekken take a word that is a token whole, even if no merges lead to it.
        if self.spec.spelling == TokenSpelling::ByteLevel
            && let Some(id) = id_of(word)
        {
            emit(id, 0);
        } else {
            scored_bpe::encode(word, id_of, scores, model.token_to_id("<unk>"), emit);
        }
        Ok(())
    }

    fn tokenize_with_library(&self, word: &str, mut emit: impl FnMut(u32, usize)) -> Result<()> {
        let model = self.spec.library.get_model();
        for token in model.tokenize(word).map_err(library_error)? {
            let (start, _) = token.offsets;
            if !self.quotes_control_token(&token) {
                emit(token.id, start);
                continue;
            }
            // Cut after its first character, the text no longer matches the control token.
            let (first, rest) = token.value.split_at(token.value.ceil_char_boundary(1));
            for (part, part_start) in [(first, start), (rest, start + first.len())] {
                for piece in model.tokenize(part).map_err(library_error)? {
                    emit(piece.id, part_start + piece.offsets.0);
                }
            }
        }
        Ok(())
    }

    /// A Unigram vocabulary has the control tokens among its pieces, so text that only quotes one is matched to it.
    fn quotes_control_token(&self, token: &Token) -> bool {
        let model = self.spec.library.get_model();
        matches!(model, ModelWrapper::Unigram(_))
            && self.tokens.is_control(token.id)
            // An unknown character gets the id of `<unk>` without being that text.
            && model.token_to_id(&token.value) == Some(token.id)
    }

    /// A BPE model with no unknown token skips the characters that it lacks, and its offsets leave them out.
    fn without_dropped_characters<'a>(&self, word: &'a str) -> Cow<'a, str> {
        match self.spec.library.get_model() {
            ModelWrapper::BPE(model)
                if self.spec.scores.is_none() && model.unk_token.is_none() && !model.byte_fallback =>
            {
                let is_known =
                    |character: &char| model.token_to_id(character.encode_utf8(&mut [0; 4])).is_some();
                word.chars().filter(is_known).collect()
            }
            _ => word.into(),
        }
    }
}
