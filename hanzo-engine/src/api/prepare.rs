//! From a request to generations that the engine can run. All that can be wrong with it is found here.

use std::sync::Arc;

use flume::Sender;
use hanzo_engine_kernels::{Isa, PAGE_TOKENS};

use super::anymoe::GATE_BYTES;
use super::attachments::Cuts;
use crate::engine::{Generation, Job, Output, Piece, Siblings, Stops};
use crate::grammar::{Grammars, Guide, Reply};
use crate::request::Sampling;
use crate::runner::{Senses, TextSetup};
use crate::sample::Sampler;
use crate::step::{AdapterRef, Outline};
use crate::text::reply::ReplyParser;
use crate::{CompletionRequest, Error, Prompt, RequestBuilder, Result, TextMessages, Tokenizer};

/// More bytes than a token of ordinary text has.
pub(super) const GENEROUS_TOKEN_BYTES: usize = 8;

pub(super) struct Preparer {
    pub text: TextSetup,
    pub context_length: usize,
    pub senses: Senses,
    grammars: Grammars,
    vocab_size: usize,
    isa: Isa,
}

pub(super) struct Prepared {
    pub prompt: Vec<u32>,
    /// The start of a chat's last user message.
    pub topic: Option<String>,
    pub outline: Outline,
    pub sampling: Sampling,
    guide: Option<Guide>,
    output: Output,
    isa: Isa,
}

/// A chat as the model is given it.
struct Rendered {
    text: String,
    tokens: Vec<u32>,
    outline: Outline,
}

impl Preparer {
    pub fn new(text: TextSetup, senses: Senses, vocab_size: usize, context_length: usize, isa: Isa) -> Self {
        let grammars =
            Grammars::new(text.tokenizer.clone(), vocab_size, &text.end_tokens, &text.markup_tokens);
        Self { text, context_length, senses, grammars, vocab_size, isa }
    }

    pub fn chat(&self, RequestBuilder { input: chat, sampling }: RequestBuilder) -> Result<Prepared> {
        sampling.validate(self.vocab_size)?;
        let cuts = Cuts::new(&self.senses);
        let Rendered { text, tokens: mut prompt, outline } = match sampling.truncate {
            true => self.recent_turns(&chat, &cuts, self.room(&sampling))?,
            false => self.render(&chat, &cuts, true)?,
        };
        self.fit(&mut prompt, &sampling, outline.tiles.is_empty())?;
        let dialect = self.text.chat.dialect;
        let parser = ReplyParser::new(dialect, &chat, &text);
        let guide = self
            .grammars
            .guide(&sampling.constraint, Some(Reply { chat: &chat, dialect, thinking: parser.thinking() }))?;
        let asked = chat.messages.iter().rfind(|message| message.role == "user").map(|message| &message.text);
        let topic = asked.map(|text| text[..text.floor_char_boundary(GATE_BYTES)].to_owned());
        Ok(Prepared { topic, ..self.assemble(prompt, outline, sampling, guide, Some(parser)) })
    }

    pub fn completion(&self, CompletionRequest { input, sampling }: CompletionRequest) -> Result<Prepared> {
        sampling.validate(self.vocab_size)?;
        let mut prompt = match input {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                if !sampling.truncate {
                    self.refuse_far_too_long(&text)?;
                }
                let mut tokens = self.tokenizer(!sampling.truncate).encode(&text, false)?;
                self.text.tokenizer.ensure_start(&mut tokens);
                tokens
            }
        };
        self.fit(&mut prompt, &sampling, true)?;
        let guide = self.grammars.guide(&sampling.constraint, None)?;
        Ok(self.assemble(prompt, Outline::default(), sampling, guide, None))
    }

    /// A raw prompt that has one marker, for `audio`.
    #[cfg(feature = "audio")]
    pub fn hearing(&self, text: &str, audio: crate::AudioInput, sampling: Sampling) -> Result<Prepared> {
        let chat = TextMessages::new().add_audio_message(crate::TextMessageRole::User, "", [audio]);
        let (attached, tokenizer) =
            (Cuts::new(&self.senses).of(&chat, Some(self.context_length))?, &self.text.tokenizer);
        let (mut prompt, placeholders) = crate::text::markers::encode(
            text,
            &attached.expansions(tokenizer, self.vocab_size),
            None,
            tokenizer,
        )?;
        self.fit(&mut prompt, &sampling, false)?;
        Ok(self.assemble(prompt, attached.outline(&placeholders), sampling, None, None))
    }

    pub fn tokenize(&self, chat: &TextMessages) -> Result<Vec<u32>> {
        Ok(self.render(chat, &Cuts::for_counting(&self.senses), false)?.tokens)
    }

    fn render(&self, chat: &TextMessages, cuts: &Cuts, must_fit: bool) -> Result<Rendered> {
        let attached = cuts.of(chat, must_fit.then_some(self.context_length))?;
        let prompt = self.text.chat.render(chat)?;
        if must_fit {
            self.refuse_far_too_long(&prompt.text)?;
        }
        let expansions = attached.expansions(&self.text.tokenizer, self.vocab_size);
        let (tokens, placeholders) =
            self.text.chat.encode(chat, &prompt, &self.tokenizer(must_fit), &expansions)?;
        let outline = attached.outline(&placeholders);
        Ok(Rendered { text: prompt.text, tokens, outline })
    }

    /// For a prompt that `must_fit`, the tokenizer fails soon after it has filled the context.
    fn tokenizer(&self, must_fit: bool) -> Tokenizer {
        let tokenizer = &self.text.tokenizer;
        if must_fit { tokenizer.for_context(self.context_length) } else { tokenizer.clone() }
    }

    /// Tries the start of a huge text first, so that even one that is beyond the tokenizer's limit is called too long.
    fn refuse_far_too_long(&self, text: &str) -> Result<()> {
        let context = self.context_length;
        let len = context.saturating_mul(GENEROUS_TOKEN_BYTES).max(1 << 16);
        if text.len() / 2 > len {
            let tokens = self.text.tokenizer.encode(&text[..text.floor_char_boundary(len)], false)?.len();
            if tokens >= context {
                return Err(Error::PromptTooLong { tokens, counted_all: false, context });
            }
        }
        Ok(())
    }

    /// The most tokens that a truncated prompt keeps.
    fn room(&self, sampling: &Sampling) -> usize {
        let context = self.context_length;
        context - sampling.max_tokens.unwrap_or(context / 4).clamp(1, context / 2)
    }

    /// Drops as few of the oldest exchanges as it can, and no instruction.
    fn recent_turns(&self, chat: &TextMessages, cuts: &Cuts, room: usize) -> Result<Rendered> {
        match self.render(chat, cuts, true) {
            Ok(whole) if whole.tokens.len() >= self.context_length => {}
            Err(Error::PromptTooLong { .. }) => {}
            whole => return whole,
        }
        let from = |start: usize, must_fit| {
            let kept = chat
                .messages
                .iter()
                .enumerate()
                .filter(|(index, message)| *index >= start || message.is_instruction());
            self.render(
                &TextMessages {
                    messages: kept.map(|(_, message)| message.clone()).collect(),
                    ..chat.clone()
                },
                cuts,
                must_fit,
            )
        };
        let starts: Vec<_> =
            (0..chat.messages.len()).filter(|&index| chat.messages[index].role == "user").collect();
        let too_long =
            starts.partition_point(|&start| !from(start, true).is_ok_and(|rest| rest.tokens.len() <= room));
        let start = starts.get(too_long).or(starts.last()).copied().unwrap_or(0);
        from(start, chat.messages[start..].iter().any(|message| !message.attachments.is_empty()))
    }

    fn fit(&self, prompt: &mut Vec<u32>, sampling: &Sampling, can_be_cut: bool) -> Result<()> {
        let (vocab_size, context) = (self.vocab_size, self.context_length);
        if prompt.is_empty() {
            return Err(Error::argument(
                "prompt",
                "it is empty, and this model has no start token to begin from",
            ));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocab_size) {
            return Err(Error::argument(
                "prompt",
                format!("it has the token {token}, and the model's ids are below {vocab_size}"),
            ));
        }
        if prompt.len() >= context {
            if !(sampling.truncate && can_be_cut) {
                return Err(Error::PromptTooLong { tokens: prompt.len(), counted_all: true, context });
            }
            // Models lean on their first token, whatever it is.
            prompt.drain(1..=prompt.len() - self.room(sampling));
        }
        Ok(())
    }

    fn assemble(
        &self,
        prompt: Vec<u32>,
        outline: Outline,
        mut sampling: Sampling,
        guide: Option<Guide>,
        parser: Option<ReplyParser>,
    ) -> Prepared {
        let is_control = |&at: &usize| self.text.tokenizer.is_control(prompt[at]);
        let preamble = (PAGE_TOKENS..prompt.len()).find(is_control).unwrap_or(0);
        sampling.stop_tokens.extend(self.text.end_tokens.iter().filter(|_| !sampling.ignore_eos));
        let has_markup = guide.is_some() || parser.as_ref().is_some_and(ReplyParser::expects_markup);
        let output = Output {
            tokenizer: self.text.tokenizer.clone(),
            stops: Stops::new(std::mem::take(&mut sampling.stop_strings), parser.as_ref()),
            markup_tokens: if has_markup { self.text.markup_tokens.clone() } else { Vec::new() },
            end_tokens: sampling.stop_tokens.clone(),
            min_tokens: sampling.min_tokens,
            max_tokens: sampling.max_tokens.unwrap_or(usize::MAX).min(self.context_length - prompt.len()),
            starts_text: parser.as_ref().is_some_and(|parser| !parser.continues_message()) && guide.is_none(),
            parser,
        };
        Prepared {
            prompt,
            topic: None,
            outline: Outline { preamble, ..outline },
            sampling: sampling.or(&self.text.defaults),
            guide,
            output,
            isa: self.isa,
        }
    }
}

impl Prepared {
    /// One for each answer.
    pub fn generations(&mut self, adapters: Vec<AdapterRef>, pieces: &Sender<Result<Piece>>) -> Vec<Job> {
        let outline = Arc::new(Outline { adapters, ..std::mem::take(&mut self.outline) });
        let siblings = Arc::new(Siblings::new(&self.sampling));
        let generation = |index| {
            let sampler = Sampler::new(self.sampling.for_choice(index), self.isa, self.prompt.clone());
            Generation::new(
                index,
                sampler.guided_by(self.guide.as_ref().map(Guide::fork)),
                Arc::clone(&outline),
                self.output.clone(),
                Arc::clone(&siblings),
                pieces.clone(),
            )
        };
        (0..self.sampling.choices.unwrap_or(1))
            .map(|index| Job::Generation(Box::new(generation(index))))
            .collect()
    }
}
