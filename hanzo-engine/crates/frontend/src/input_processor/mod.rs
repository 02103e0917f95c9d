//! From a request to generations that the engine can run. All that can be wrong with it is found here.

mod multimodal;
mod pooling;

use std::sync::Arc;

use flume::Sender;
use hanzo_engine_core::batch::{AdapterRef, PromptMetadata};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result, TextMessages};
use hanzo_engine_cpu::Isa;
use hanzo_engine_models::multimodal::MultimodalProcessor;
use hanzo_engine_runtime::engine::{
    Generation, GenerationChunk, Job, OutputProcessor, SequenceGroup, StopStrings,
};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::checkpoint::TextConfig;
use hanzo_engine_text::grammar::{ChatContext, GrammarFactory, GrammarMatcher};
use hanzo_engine_text::tool_parser::OutputParser;
use hanzo_engine_types::KV_BLOCK_SIZE;
pub(crate) use pooling::{Encoded, PoolingProcessor};

use self::multimodal::Cuts;
use crate::model::GATE_BYTES;
use crate::{CompletionRequest, Prompt, RequestBuilder};

/// More bytes than a token of ordinary text has.
pub(crate) const GENEROUS_TOKEN_BYTES: usize = 8;

pub(crate) struct InputProcessor {
    pub text: TextConfig,
    pub context_length: usize,
    pub senses: MultimodalProcessor,
    grammars: GrammarFactory,
    vocab_size: usize,
    isa: Isa,
}

pub(crate) struct ProcessedRequest {
    pub prompt: Vec<u32>,
    /// The start of a chat's last user message.
    pub topic: Option<String>,
    pub metadata: PromptMetadata,
    pub sampling: SamplingParams,
    guide: Option<GrammarMatcher>,
    output: OutputProcessor,
    isa: Isa,
}

/// A chat as the model is given it.
struct Rendered {
    text: String,
    tokens: Vec<u32>,
    metadata: PromptMetadata,
}

impl InputProcessor {
    pub fn new(
        text: TextConfig,
        senses: MultimodalProcessor,
        vocab_size: usize,
        context_length: usize,
        isa: Isa,
    ) -> Self {
        let grammars =
            GrammarFactory::new(text.tokenizer.clone(), vocab_size, &text.end_tokens, &text.markup_tokens);
        Self { text, context_length, senses, grammars, vocab_size, isa }
    }

    pub fn chat(
        &self,
        RequestBuilder { input: chat, sampling, .. }: RequestBuilder,
    ) -> Result<ProcessedRequest> {
        sampling.validate(self.vocab_size)?;
        let cuts = Cuts::new(&self.senses);
        let Rendered { text, tokens: mut prompt, metadata: outline } = match sampling.truncate_sequence {
            true => self.recent_turns(&chat, &cuts, self.room(&sampling))?,
            false => self.render(&chat, &cuts, true)?,
        };
        self.fit(&mut prompt, &sampling, outline.multimodal_items.is_empty())?;
        let dialect = self.text.chat.syntax;
        let parser = OutputParser::new(dialect, &chat, &text);
        let guide = self.grammars.matcher_for(
            &sampling.constraint,
            Some(ChatContext { chat: &chat, syntax: dialect, reasoning: parser.pending_reasoning() }),
        )?;
        let asked = chat.messages.iter().rfind(|message| message.role == "user").map(|message| &message.text);
        let topic = asked.map(|text| text[..text.floor_char_boundary(GATE_BYTES)].to_owned());
        Ok(ProcessedRequest { topic, ..self.assemble(prompt, outline, sampling, guide, Some(parser)) })
    }

    pub fn completion(
        &self,
        CompletionRequest { input, sampling, .. }: CompletionRequest,
    ) -> Result<ProcessedRequest> {
        sampling.validate(self.vocab_size)?;
        let mut prompt = match input {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text(text) => {
                if !sampling.truncate_sequence {
                    self.refuse_far_too_long(&text)?;
                }
                let mut tokens = self.tokenizer(!sampling.truncate_sequence).encode(&text, false)?;
                self.text.tokenizer.ensure_bos(&mut tokens);
                tokens
            }
        };
        self.fit(&mut prompt, &sampling, true)?;
        let guide = self.grammars.matcher_for(&sampling.constraint, None)?;
        Ok(self.assemble(prompt, PromptMetadata::default(), sampling, guide, None))
    }

    /// A raw prompt that has one marker, for `audio`.
    #[cfg(feature = "audio")]
    pub fn hearing(
        &self,
        text: &str,
        audio: hanzo_engine_core::AudioInput,
        sampling: SamplingParams,
    ) -> Result<ProcessedRequest> {
        let chat =
            TextMessages::new().add_audio_message(hanzo_engine_core::TextMessageRole::User, "", [audio]);
        let (attached, tokenizer) =
            (Cuts::new(&self.senses).of(&chat, Some(self.context_length))?, &self.text.tokenizer);
        let (mut prompt, placeholders) = hanzo_engine_text::markers::encode(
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
        Ok(Rendered { text: prompt.text, tokens, metadata: outline })
    }

    /// For a prompt that `must_fit`, the tokenizer fails soon after it has filled the context.
    fn tokenizer(&self, must_fit: bool) -> Tokenizer {
        let tokenizer = &self.text.tokenizer;
        if must_fit { tokenizer.with_context_limit(self.context_length) } else { tokenizer.clone() }
    }

    /// Tries the start of a huge text first, so that even one that is beyond the tokenizer's limit is called too long.
    fn refuse_far_too_long(&self, text: &str) -> Result<()> {
        let context = self.context_length;
        let len = context.saturating_mul(GENEROUS_TOKEN_BYTES).max(1 << 16);
        if text.len() / 2 > len {
            let tokens = self.text.tokenizer.encode(&text[..text.floor_char_boundary(len)], false)?.len();
            if tokens >= context {
                return Err(Error::prompt_too_long(tokens, false, context));
            }
        }
        Ok(())
    }

    /// The most tokens that a truncated prompt keeps.
    fn room(&self, sampling: &SamplingParams) -> usize {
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
            let mut recent = chat.clone();
            recent.messages = kept.map(|(_, message)| message.clone()).collect();
            self.render(&recent, cuts, must_fit)
        };
        let starts: Vec<_> =
            (0..chat.messages.len()).filter(|&index| chat.messages[index].role == "user").collect();
        let too_long =
            starts.partition_point(|&start| !from(start, true).is_ok_and(|rest| rest.tokens.len() <= room));
        let start = starts.get(too_long).or(starts.last()).copied().unwrap_or(0);
        from(start, chat.messages[start..].iter().any(|message| !message.attachments.is_empty()))
    }

    fn fit(&self, prompt: &mut Vec<u32>, sampling: &SamplingParams, can_be_cut: bool) -> Result<()> {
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
            if !(sampling.truncate_sequence && can_be_cut) {
                return Err(Error::prompt_too_long(prompt.len(), true, context));
            }
            // Models lean on their first token, whatever it is.
            prompt.drain(1..=prompt.len() - self.room(sampling));
        }
        Ok(())
    }

    fn assemble(
        &self,
        prompt: Vec<u32>,
        outline: PromptMetadata,
        mut sampling: SamplingParams,
        guide: Option<GrammarMatcher>,
        parser: Option<OutputParser>,
    ) -> ProcessedRequest {
        let is_control = |&at: &usize| self.text.tokenizer.is_control(prompt[at]);
        let preamble = (KV_BLOCK_SIZE..prompt.len()).find(is_control).unwrap_or(0);
        sampling.stop_token_ids.extend(self.text.end_tokens.iter().filter(|_| !sampling.ignore_eos));
        let has_markup = guide.is_some() || parser.as_ref().is_some_and(OutputParser::expects_markup);
        let output = OutputProcessor {
            tokenizer: self.text.tokenizer.clone(),
            stops: StopStrings::new(std::mem::take(&mut sampling.stop_strings), parser.as_ref()),
            markup_tokens: if has_markup { self.text.markup_tokens.clone() } else { Vec::new() },
            end_tokens: sampling.stop_token_ids.clone(),
            min_tokens: sampling.min_tokens,
            max_tokens: sampling.max_tokens.unwrap_or(usize::MAX).min(self.context_length - prompt.len()),
            starts_text: parser.as_ref().is_some_and(|parser| !parser.continues_message()) && guide.is_none(),
            parser,
        };
        ProcessedRequest {
            prompt,
            topic: None,
            metadata: PromptMetadata { preamble_len: preamble, ..outline },
            sampling: sampling.with_defaults(&self.text.sampling_defaults),
            guide,
            output,
            isa: self.isa,
        }
    }
}

impl ProcessedRequest {
    /// One for each answer.
    pub fn generations(
        &mut self,
        adapters: Vec<AdapterRef>,
        pieces: &Sender<Result<GenerationChunk>>,
    ) -> Vec<Job> {
        let outline = Arc::new(PromptMetadata { adapters, ..std::mem::take(&mut self.metadata) });
        let siblings = Arc::new(SequenceGroup::new(&self.sampling));
        let generation = |index| {
            let sampler = Sampler::new(self.sampling.for_choice(index), self.isa, self.prompt.clone());
            Generation::new(
                index,
                sampler.with_grammar(self.guide.as_ref().map(GrammarMatcher::fork)),
                Arc::clone(&outline),
                self.output.clone(),
                Arc::clone(&siblings),
                pieces.clone(),
            )
        };
        (0..self.sampling.n.unwrap_or(1)).map(|index| Job::Generation(Box::new(generation(index)))).collect()
    }
}
