//! From text to ids: added tokens, normalizer, pre-tokenizer, then the model.
//!
//! Each word goes through to its ids before the next is cut, so memory stays at a few copies of the text, and
//! encoding can stop part of the way.

use std::borrow::Cow;

use hanzo_engine_core::{Error, Result, cancel};
use tokenizers::{Model as _, ModelWrapper, Token};

use super::added::{Segment, TextSpan};
use super::{DummyPrefix, Inner, Spelling, Stage, failed, sentencepiece};

/// How much text is encoded between two checks that the result is still wanted.
const CHECK_BYTES: usize = 64 << 10;
/// A longer word is merged a window at a time. With no pre-tokenizer, the whole text is one word.
const WINDOW_BYTES: usize = 16 << 10;
/// The end of a window, whose tokens may change with the text that follows.
const MARGIN_BYTES: usize = 2 << 10;
/// For a word that cannot be taken in windows. The model needs over a hundred bytes for each of its bytes.
const MAX_WHOLE_WORD_BYTES: usize = 1 << 20;

pub(super) struct Encoder<'a> {
    tokenizer: &'a Inner,
    /// Removed once the real control tokens have been found.
    marker: Option<char>,
    /// Encoding gives up soon after it has this many tokens.
    context_length: Option<usize>,
    ids: Vec<u32>,
    unchecked_bytes: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Inner, marker: Option<char>, context_length: Option<usize>) -> Self {
        Self { tokenizer, marker, context_length, ids: Vec::new(), unchecked_bytes: 0 }
    }

    pub fn encode(mut self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        tokenizer.raw_tokens.split(TextSpan { text, starts_input: true }, |segment| match segment {
            Segment::Token(id) => self.added_token(id),
            Segment::Text(span) => self.raw_text(span),
        })?;
        Ok(self.ids)
    }

    fn added_token(&mut self, id: u32) -> Result<()> {
        self.before_encoding(self.tokenizer.pieces.bytes(id).len())?;
        self.ids.push(id);
        Ok(())
    }

    fn raw_text(&mut self, span: TextSpan) -> Result<()> {
        let tokenizer = self.tokenizer;
        let mut text = tokenizer.normalizer.apply(span.text)?;
        let has_prefix = match tokenizer.parts.dummy_prefix {
            DummyPrefix::Never => false,
            DummyPrefix::AtStart => span.starts_input,
            DummyPrefix::AfterAddedTokens => true,
        };
        if has_prefix && !text.is_empty() {
            text.to_mut().insert(0, '▁');
        }
        tokenizer.normalized_tokens.split(TextSpan { text: &text, ..span }, |segment| match segment {
            Segment::Token(id) => self.added_token(id),
            Segment::Text(span) => {
                let text = match self.marker {
                    Some(marker) => span.text.replace(marker, "").into(),
                    None => Cow::from(span.text),
                };
                self.pre_tokenize(&tokenizer.parts.stages, TextSpan { text: &text, ..span })
            }
        })
    }

    fn pre_tokenize(&mut self, stages: &[Stage], span: TextSpan) -> Result<()> {
        match stages {
            _ if span.text.is_empty() => Ok(()),
            [stage, later @ ..] => stage.apply(span, &mut |word| self.pre_tokenize(later, word)),
            [] => self.word(span.text),
        }
    }

    fn word(&mut self, word: &str) -> Result<()> {
        let tokenizer = self.tokenizer;
        let model = tokenizer.parts.library.get_model();
        if word.len() > WINDOW_BYTES && matches!(model, ModelWrapper::BPE(_)) {
            let before = self.ids.len();
            if self.merge_in_windows(&tokenizer.without_dropped_characters(word))? {
                return Ok(());
            }
            self.ids.truncate(before);
        }
        // WordPiece takes a long word as one unknown token, at no cost.
        if word.len() > MAX_WHOLE_WORD_BYTES && !matches!(model, ModelWrapper::WordPiece(_)) {
            let reason = format!("it has a word of over {} MiB", MAX_WHOLE_WORD_BYTES >> 20);
            return Err(Error::argument("prompt", reason));
        }
        self.before_encoding(word.len())?;
        tokenizer.tokenize(word, |id, _| self.ids.push(id))
    }

    /// Gives exactly the ids of the whole word, or returns `false`.
    ///
    /// A row of tokens is the BPE of its text if each two neighbours are the BPE of theirs. That holds within a
    /// window. Each window starts where a token of the last one did, and if it begins with that same token, the
    /// two rows join into one for which it holds too.
    fn merge_in_windows(&mut self, word: &str) -> Result<bool> {
        let mut start = 0;
        let mut shared_token = None;
        let mut tokens = Vec::new();
        loop {
            let end = word.floor_char_boundary(start + WINDOW_BYTES);
            self.before_encoding(end - start)?;
            tokens.clear();
            self.tokenizer.tokenize(&word[start..end], |id, offset| tokens.push((id, start + offset)))?;
            if shared_token.is_some() && tokens.first() != shared_token.as_ref() {
                return Ok(false);
            }
            if end == word.len() {
                self.ids.extend(tokens.iter().map(|&(id, _)| id));
                return Ok(true);
            }
            let can_start_next =
                |&(_, at): &(u32, usize)| start < at && at + MARGIN_BYTES <= end && word.is_char_boundary(at);
            let Some(kept) = tokens.iter().rposition(can_start_next) else { return Ok(false) };
            self.ids.extend(tokens[..kept].iter().map(|&(id, _)| id));
            shared_token = Some(tokens[kept]);
            (_, start) = tokens[kept];
        }
    }

    /// Now and then, fails if the caller has left or the prompt is already too long.
    fn before_encoding(&mut self, bytes: usize) -> Result<()> {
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

impl Inner {
    /// Emits each token of one word, with the byte at which it starts.
    fn tokenize(&self, word: &str, mut emit: impl FnMut(u32, usize)) -> Result<()> {
        let model = self.parts.library.get_model();
        let Some(scores) = &self.parts.scores else {
            for token in model.tokenize(word).map_err(failed)? {
                if !self.quotes_control_token(&token) {
                    emit(token.id, token.offsets.0);
                    continue;
                }
                let (first, rest) = token.value.split_at(token.value.ceil_char_boundary(1));
                for (part, start) in [(first, token.offsets.0), (rest, token.offsets.0 + first.len())] {
                    for piece in model.tokenize(part).map_err(failed)? {
                        emit(piece.id, start + piece.offsets.0);
                    }
                }
            }
            return Ok(());
        };
        // Text that only quotes a control token must not merge into it.
        let id_of = |piece: &str| model.token_to_id(piece).filter(|&id| !self.pieces.is_control(id));
        // tiktoken and Tekken take a word that is a token whole, even if no merges lead to it.
        if self.parts.spelling == Spelling::ByteLevel
            && let Some(id) = id_of(word)
        {
            emit(id, 0);
        } else {
            sentencepiece::encode(word, id_of, scores, model.token_to_id("<unk>"), emit);
        }
        Ok(())
    }

    /// A Unigram vocabulary has the control tokens among its pieces, so text that only quotes one is matched to it.
    fn quotes_control_token(&self, token: &Token) -> bool {
        let model = self.parts.library.get_model();
        matches!(model, ModelWrapper::Unigram(_))
            && self.pieces.is_control(token.id)
            // An unknown character gets the id of `<unk>` without being that text.
            && model.token_to_id(&token.value) == Some(token.id)
    }

    /// A BPE model with no unknown token skips the characters that it lacks, and its offsets leave them out.
    fn without_dropped_characters<'a>(&self, word: &'a str) -> Cow<'a, str> {
        match self.parts.library.get_model() {
            ModelWrapper::BPE(model)
                if self.parts.scores.is_none() && model.unk_token.is_none() && !model.byte_fallback =>
            {
                let is_known =
                    |character: &char| model.token_to_id(character.encode_utf8(&mut [0; 4])).is_some();
                word.chars().filter(is_known).collect()
            }
            _ => word.into(),
        }
    }
}
