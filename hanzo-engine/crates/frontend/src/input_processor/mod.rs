//! Turns a request into jobs that the engine can run.
//!
//! It renders the chat template, decodes images and sound, tokenizes, fits the prompt to the context and compiles any
//! grammar. All that can be wrong with a request is found here, on the `preprocess` pool, so the engine's thread never
//! waits for that work and never meets a bad request.

mod labels;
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
    Generation, GenerationChunk, Job, OutputProcessor, SequenceGroup, StopStrings, ThinkingBudget,
};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_text::checkpoint::TextConfig;
use hanzo_engine_text::grammar::{ChatContext, GrammarFactory, GrammarMatcher};
use hanzo_engine_text::tokenizer::MAX_TEXT_BYTES;
use hanzo_engine_text::tool_parser::OutputParser;
use hanzo_engine_text::{Infill, Tokenizer, is_oversized_chat};
use hanzo_engine_types::KV_BLOCK_SIZE;
pub(crate) use pooling::{EncodedInput, PoolingProcessor};

use self::multimodal::AttachmentCache;
use crate::model::GATE_BYTES;
use crate::{CompletionRequest, Prompt, RequestBuilder};

/// More bytes than a token of ordinary text has. It sizes the start of a huge text that is tokenized as a trial.
const GENEROUS_TOKEN_BYTES: usize = 8;

/// The input processor of a model that generates.
pub(crate) struct InputProcessor {
    pub text: TextConfig,
    pub context_length: usize,
    pub multimodal: MultimodalProcessor,
    grammars: GrammarFactory,
    vocab_size: usize,
    isa: Isa,
}

/// A request that has been checked and tokenized.
pub(crate) struct ProcessedRequest {
    pub prompt: Vec<u32>,
    /// The start of a chat's last user message, by which an AnyMoE gate chooses an expert.
    pub topic: Option<String>,
    pub metadata: PromptMetadata,
    pub sampling: SamplingParams,
    grammar: Option<GrammarMatcher>,
    output: OutputProcessor,
    /// For scoring, the tokens that each choice is made to generate. Otherwise it is empty.
    forced_outputs: Vec<Vec<u32>>,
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
        multimodal: MultimodalProcessor,
        vocab_size: usize,
        context_length: usize,
        isa: Isa,
    ) -> Self {
        let grammars =
            GrammarFactory::new(text.tokenizer.clone(), vocab_size, &text.end_tokens, &text.markup_tokens);
        Self { text, context_length, multimodal, grammars, vocab_size, isa }
    }

    pub fn chat(&self, request: RequestBuilder) -> Result<ProcessedRequest> {
        let RequestBuilder { input: chat, sampling, .. } = request;
        sampling.validate(self.vocab_size)?;
        let media = AttachmentCache::new(&self.multimodal);
        let Rendered { text, tokens: mut prompt, metadata } = if sampling.truncate_sequence {
            self.render_recent_turns(&chat, &media, self.max_truncated_len(&sampling))?
        } else {
            self.render(&chat, &media, true)?
        };
        self.fit_to_context(&mut prompt, &sampling, metadata.multimodal_items.is_empty())?;

        let parser = OutputParser::new(&self.text.chat.for_chat(&chat).syntax, &chat, &text)?;
        let context = ChatContext { chat: &chat, parser: &parser };
        let grammar = self.grammars.matcher_for(&sampling.constraint, Some(context))?;

        let thinking_budget = match sampling.thinking_budget_tokens {
            Some(max_tokens) => ThinkingBudget::new(max_tokens, &parser, &self.text.tokenizer)?,
            None => None,
        };

        let mut processed = self.finish(prompt, metadata, sampling, grammar, Some(parser));
        processed.output.thinking_budget = thinking_budget;
        if let Some(question) = chat.messages.iter().rfind(|message| message.role == "user") {
            processed.topic = Some(question.text[..question.text.floor_char_boundary(GATE_BYTES)].into());
        }
        Ok(processed)
    }

    pub fn completion(
        &self,
        CompletionRequest { input, mut sampling, .. }: CompletionRequest,
    ) -> Result<ProcessedRequest> {
        sampling.validate(self.vocab_size)?;
        if sampling.thinking_budget_tokens.is_some() {
            let reason = "only a chat has reasoning apart from its answer; use `max_tokens`";
            return Err(Error::argument("thinking_budget_tokens", reason));
        }
        let mut prompt = match input {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Infill(infill) => self.encode_infill(&infill, &mut sampling)?,
            Prompt::Text(text) => {
                if !sampling.truncate_sequence {
                    self.refuse_far_too_long(&text)?;
                }
                let mut tokens = self.tokenizer(!sampling.truncate_sequence).encode(&text, false)?;
                self.text.tokenizer.ensure_bos(&mut tokens);
                tokens
            }
        };
        self.fit_to_context(&mut prompt, &sampling, true)?;
        let grammar = self.grammars.matcher_for(&sampling.constraint, None)?;
        Ok(self.finish(prompt, PromptMetadata::default(), sampling, grammar, None))
    }

    /// The tokens of a prompt for fill-in-the-middle. Those that end the middle are added to `sampling`.
    fn encode_infill(&self, infill: &Infill, sampling: &mut SamplingParams) -> Result<Vec<u32>> {
        let Some(format) = &self.text.infill else {
            let reason =
                "this model has no tokens for fill-in-the-middle; use a code model such as Qwen2.5-Coder";
            return Err(Error::argument("suffix", reason));
        };
        if !sampling.ignore_eos {
            sampling.stop_token_ids.extend(&format.end_tokens);
        }
        let max_len = if sampling.truncate_sequence { self.max_truncated_len(sampling) } else { usize::MAX };
        format.encode(infill, &self.tokenizer(!sampling.truncate_sequence), max_len)
    }

    /// Processes a raw prompt whose one audio marker stands for `audio`.
    #[cfg(feature = "audio")]
    pub fn audio_completion(
        &self,
        text: &str,
        audio: hanzo_engine_core::AudioInput,
        sampling: SamplingParams,
    ) -> Result<ProcessedRequest> {
        let chat =
            TextMessages::new().add_audio_message(hanzo_engine_core::TextMessageRole::User, "", [audio]);
        let attached =
            AttachmentCache::new(&self.multimodal).process_chat(&chat, Some(self.context_length))?;
        let tokenizer = &self.text.tokenizer;
        let (mut prompt, placeholders) = hanzo_engine_text::placeholders::encode(
            text,
            &attached.expansions(tokenizer, self.vocab_size),
            None,
            tokenizer,
        )?;
        self.fit_to_context(&mut prompt, &sampling, false)?;
        Ok(self.finish(prompt, attached.prompt_metadata(&placeholders), sampling, None, None))
    }

    /// The tokens of a chat, however many they are. Of its images, only the headers are read.
    pub fn tokenize(&self, chat: &TextMessages) -> Result<Vec<u32>> {
        Ok(self.render(chat, &AttachmentCache::for_counting(&self.multimodal), false)?.tokens)
    }

    /// If the chat `must_fit` in the context, the work stops as soon as it is clear that it does not.
    fn render(&self, chat: &TextMessages, media: &AttachmentCache, must_fit: bool) -> Result<Rendered> {
        if must_fit && is_oversized_chat(chat) {
            // The renderer would refuse it, but clients and truncation act only on a prompt that is called too long.
            self.refuse_far_too_long(&start_of_messages(chat))?;
        }
        let attached = media.process_chat(chat, must_fit.then_some(self.context_length))?;
        let prompt = self.text.chat.for_chat(chat).render(chat)?;
        if must_fit {
            self.refuse_far_too_long(&prompt.text)?;
        }
        let expansions = attached.expansions(&self.text.tokenizer, self.vocab_size);
        let (tokens, placeholders) =
            self.text.chat.for_chat(chat).encode(chat, &prompt, &self.tokenizer(must_fit), &expansions)?;
        let metadata = attached.prompt_metadata(&placeholders);
        Ok(Rendered { text: prompt.text, tokens, metadata })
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
    fn max_truncated_len(&self, sampling: &SamplingParams) -> usize {
        let context = self.context_length;
        context - sampling.max_tokens.unwrap_or(context / 4).clamp(1, context / 2)
    }

    /// Renders a chat. If it overflows the context, its oldest exchanges are dropped until `max_len` tokens are left.
    /// System messages always stay.
    fn render_recent_turns(
        &self,
        chat: &TextMessages,
        media: &AttachmentCache,
        max_len: usize,
    ) -> Result<Rendered> {
        match self.render(chat, media, true) {
            Ok(whole) if whole.tokens.len() >= self.context_length => {}
            Err(Error::PromptTooLong { .. }) => {}
            whole => return whole,
        }
        let render_from = |start: usize, must_fit| {
            let mut recent = chat.clone();
            let older = chat.messages[..start].iter().filter(|message| message.is_instruction());
            recent.messages = older.chain(&chat.messages[start..]).cloned().collect();
            self.render(&recent, media, must_fit)
        };
        let fits = |start| render_from(start, true).is_ok_and(|rest| rest.tokens.len() <= max_len);
        let user_turns: Vec<_> =
            (0..chat.messages.len()).filter(|&index| chat.messages[index].role == "user").collect();
        let first_that_fits = user_turns.partition_point(|&start| !fits(start));
        let start = user_turns.get(first_that_fits).or(user_turns.last()).copied().unwrap_or(0);
        // A last turn that is still too long has its tokens cut later, unless some of them stand for media.
        let has_media = chat.messages[start..].iter().any(|message| !message.attachments.is_empty());
        render_from(start, has_media)
    }

    /// Checks a prompt's tokens. One that overflows the context loses its start, if the request allows that and it `can_be_cut`.
    fn fit_to_context(
        &self,
        prompt: &mut Vec<u32>,
        sampling: &SamplingParams,
        can_be_cut: bool,
    ) -> Result<()> {
        let vocab_size = self.vocab_size;
        let context = self.context_length;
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
            // The first token stays, since models use it as an attention sink.
            prompt.drain(1..=prompt.len() - self.max_truncated_len(sampling));
        }
        Ok(())
    }

    fn finish(
        &self,
        prompt: Vec<u32>,
        metadata: PromptMetadata,
        mut sampling: SamplingParams,
        grammar: Option<GrammarMatcher>,
        parser: Option<OutputParser>,
    ) -> ProcessedRequest {
        // The first control token after a whole block ends the first turn, which other prompts are likely to share.
        let is_control = |&at: &usize| self.text.tokenizer.is_control(prompt[at]);
        let preamble_len = (KV_BLOCK_SIZE..prompt.len()).find(is_control).unwrap_or(0);
        if !sampling.ignore_eos {
            sampling.stop_token_ids.extend(&self.text.end_tokens);
        }
        let has_markup = grammar.is_some() || parser.as_ref().is_some_and(OutputParser::expects_markup);
        let output = OutputProcessor {
            tokenizer: self.text.tokenizer.clone(),
            stop_strings: StopStrings::new(std::mem::take(&mut sampling.stop_strings), parser.as_ref()),
            kept_special_tokens: if has_markup { self.text.markup_tokens.clone() } else { Vec::new() },
            end_tokens: sampling.stop_token_ids.clone(),
            min_tokens: sampling.min_tokens,
            max_tokens: sampling.max_tokens.unwrap_or(usize::MAX).min(self.context_length - prompt.len()),
            strips_prefix_space: parser.as_ref().is_some_and(|parser| !parser.continues_message())
                && grammar.is_none(),
            parser,
            thinking_budget: None,
        };
        ProcessedRequest {
            prompt,
            topic: None,
            metadata: PromptMetadata { preamble_len, ..metadata },
            sampling: sampling.with_defaults(&self.text.sampling_defaults),
            grammar,
            output,
            forced_outputs: Vec::new(),
            isa: self.isa,
        }
    }
}

/// The messages' texts, one after another, up to as much as can be tokenized.
fn start_of_messages(chat: &TextMessages) -> String {
    let mut start = String::new();
    for message in &chat.messages {
        start += &message.text[..message.text.floor_char_boundary(MAX_TEXT_BYTES - start.len())];
    }
    start
}

impl ProcessedRequest {
    /// A job for each of the request's `n` answers. They all send their output to `chunks`.
    pub fn generations(
        &mut self,
        adapters: Vec<AdapterRef>,
        chunks: &Sender<Result<GenerationChunk>>,
    ) -> Vec<Job> {
        let metadata = Arc::new(PromptMetadata { adapters, ..std::mem::take(&mut self.metadata) });
        let group = Arc::new(SequenceGroup::new(&self.sampling));
        let generation = |index: usize| {
            let mut sampler = Sampler::new(self.sampling.for_choice(index), self.isa, self.prompt.clone());
            let mut output = self.output.clone();
            if let Some(tokens) = self.forced_outputs.get(index) {
                sampler.force(tokens);
                output.max_tokens = tokens.len();
            }
            Generation::new(
                index,
                sampler.with_grammar(self.grammar.as_ref().map(GrammarMatcher::fork)),
                Arc::clone(&metadata),
                output,
                Arc::clone(&group),
                chunks.clone(),
            )
        };
        (0..self.sampling.n.unwrap_or(1)).map(|index| Job::Generation(Box::new(generation(index)))).collect()
    }
}
