//! `/v1/completions`: raw prompts, with no chat template.
//!
//! One body may have several prompts. Each is a request of its own to the library, and their choices are numbered in
//! one sequence: prompt `p` has the indices from `p * n`.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use hanzo_engine_core::request::{SamplingParams, check_range};
use hanzo_engine_core::{Error, FinishReason, LogitsProcessor, TokenLogprobs};
use hanzo_engine_frontend::{CompletionChoice, CompletionRequest, Model, Prompt, Response, Stream};
use hanzo_engine_text::Tokenizer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::envelope::{Delivery, Envelope, StreamOptions, Update};
use super::legacy_logprobs::LegacyLogprobs;
use crate::common::generation::{MAX_CHOICES, MAX_TOP_LOGPROBS, ResponseFormat, SamplingFields};
use crate::common::reply::stream_error;
use crate::common::{ApiError, Reply, foreign};

/// OpenAI's default, on this route only.
const DEFAULT_MAX_TOKENS: usize = 16;

/// The body of `/v1/completions`. `max_tokens` defaults to 16, and may be 0 to only score the prompt.
#[derive(Deserialize, JsonSchema)]
pub struct TextRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    prompt: Prompts,
    /// The text that follows the answer, for a model that can fill in the middle.
    suffix: Option<String>,
    /// Put the prompt before the text, and its logprobs before the text's.
    echo: Option<bool>,
    /// Return logprobs, with this many alternatives, up to 20.
    logprobs: Option<usize>,
    /// Generate this many answers, and return the `n` with the best mean logprob.
    best_of: Option<usize>,
    /// The number of answers, up to 128.
    n: Option<usize>,
    /// Add `token_ids` to each choice.
    return_token_ids: Option<bool>,
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    #[schemars(with = "SamplingParams")]
    sampling: SamplingFields,
    /// Only the host sets this.
    #[serde(skip)]
    logits_processor: Option<Arc<dyn LogitsProcessor>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

impl Prompts {
    fn count(&self) -> usize {
        match self {
            Self::Text(_) | Self::Tokens(_) => 1,
            Self::Texts(texts) => texts.len(),
            Self::TokenLists(lists) => lists.len(),
        }
    }

    fn to_requests(&self, suffix: Option<&str>) -> Result<Vec<CompletionRequest>, ApiError> {
        let of_text = |text: &String| match suffix {
            Some(suffix) => CompletionRequest::infill(text, suffix),
            None => CompletionRequest::new(text),
        };
        Ok(match self {
            Self::Text(text) => vec![of_text(text)],
            Self::Texts(texts) => texts.iter().map(of_text).collect(),
            _ if suffix.is_some() => return Err(ApiError::invalid("suffix", "it needs `prompt` to be text")),
            Self::Tokens(tokens) => vec![CompletionRequest::from_tokens(tokens.clone())],
            Self::TokenLists(lists) => lists.iter().cloned().map(CompletionRequest::from_tokens).collect(),
        })
    }
}

/// The JSON schema of a completion's response, and of each of its chunks.
#[derive(Serialize, JsonSchema)]
pub struct TextResponse(Envelope<TextChoice>);

#[derive(Serialize, JsonSchema)]
struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<LegacyLogprobs>,
    /// `stop` or `length`.
    finish_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl TextRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Uses this adapter, unless the request lists its own.
    #[must_use]
    pub fn with_default_adapter(mut self, name: impl ToString) -> Self {
        self.sampling.set_default_adapter(name.to_string());
        self
    }

    /// Lets `processor` change the logits before each token is sampled.
    #[must_use]
    pub fn with_logits_processor(self, processor: Arc<dyn LogitsProcessor>) -> Self {
        Self { logits_processor: Some(processor), ..self }
    }

    /// How many answers it would generate.
    pub fn answers(&self) -> Result<usize, ApiError> {
        check_range("n", self.n, 1..=MAX_CHOICES)?;
        check_range("best_of", self.best_of, self.num_returned()..=MAX_CHOICES)?;
        let total = self.prompt.count() * self.num_generated();
        if !(1..=MAX_CHOICES).contains(&total) {
            let reason = format!("the prompts must have from 1 to {MAX_CHOICES} answers in all");
            return Err(ApiError::invalid("prompt", reason));
        }
        Ok(total)
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        self.answers()?;
        self.refuse_unsupported()?;
        let sampling = self.sampling_params()?;
        let convert_error = self.sampling.error_converter();
        let n = self.num_returned();

        let mut prompts = Vec::new();
        for (prompt_index, mut request) in self.prompt.to_requests(self.suffix())?.into_iter().enumerate() {
            request.sampling = sampling.clone();
            // The text of a prompt that may be truncated is echoed from the tokens that were kept.
            let text_to_echo = match &request.input {
                Prompt::Text(text) if self.echoes() && !sampling.truncate_sequence => Some(text.clone()),
                _ => None,
            };
            let chunks = model.stream_completion_request(request).await.map_err(convert_error)?;
            let writer = self.choice_writer(model, text_to_echo, chunks.prompt_token_ids());
            prompts.push(RunningPrompt { chunks, writers: vec![writer; n], first_index: prompt_index * n });
        }

        let delivery = Delivery::new(self.stream, self.stream_options.as_ref());
        let updates = if delivery == Delivery::Whole {
            stream::iter(prompts).then(RunningPrompt::into_whole).boxed()
        } else {
            stream::select_all(prompts.into_iter().map(RunningPrompt::into_chunks)).boxed()
        };
        let envelope = Envelope::new("cmpl", "text_completion", name);
        Ok(envelope.into_reply(delivery, updates.map_err(convert_error).boxed()))
    }

    /// The number of choices that the client gets for each prompt.
    fn num_returned(&self) -> usize {
        self.n.unwrap_or(1)
    }

    /// The number of choices that are generated for each prompt.
    fn num_generated(&self) -> usize {
        self.best_of.unwrap_or(self.num_returned())
    }

    fn picks_best(&self) -> bool {
        self.num_generated() > self.num_returned()
    }

    /// With nothing after it, a prompt is simply continued, which any model can do.
    fn suffix(&self) -> Option<&str> {
        self.suffix.as_deref().filter(|suffix| !suffix.is_empty())
    }

    fn echoes(&self) -> bool {
        self.echo == Some(true)
    }

    fn refuse_unsupported(&self) -> Result<(), ApiError> {
        if self.picks_best() && self.stream == Some(true) {
            return Err(ApiError::unsupported("best_of", "the best answers cannot be streamed"));
        }
        if self.suffix().is_some() && self.echoes() {
            return Err(ApiError::unsupported("echo", "it cannot be given with `suffix`"));
        }
        self.sampling.refuse_foreign(foreign::COMPLETIONS)
    }

    /// The shared sampling options, with those that this route spells in its own way.
    fn sampling_params(&self) -> Result<SamplingParams, ApiError> {
        check_range("logprobs", self.logprobs, 0..=MAX_TOP_LOGPROBS)?;
        let mut params = self.sampling.to_params(self.response_format.as_ref())?;
        params.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        params.n = Some(self.num_generated());
        params.prompt_logprobs = self.echoes() && self.logprobs.is_some();
        params.top_logprobs = self.logprobs;
        params.logits_processors.extend(self.logits_processor.clone());
        if self.picks_best() {
            // The choices are ranked by their logprobs, even if the client does not want to see those.
            params.top_logprobs.get_or_insert(0);
        }
        Ok(params)
    }

    fn choice_writer(&self, model: &Model, prompt_text: Option<String>, token_ids: &[u32]) -> ChoiceWriter {
        let mut echo = Echo::default();
        if self.echoes() {
            echo.text = prompt_text.unwrap_or_else(|| model.detokenize(token_ids, false).unwrap_or_default());
            echo.first_token = token_ids.first().copied();
        }
        ChoiceWriter {
            tokenizer: model.tokenizer().clone(),
            echo,
            text_offset: 0,
            with_logprobs: self.logprobs.is_some(),
            with_token_ids: self.return_token_ids == Some(true),
        }
    }
}

/// One of the body's prompts, which the model is completing.
struct RunningPrompt {
    chunks: Stream,
    /// One for each choice that is returned.
    writers: Vec<ChoiceWriter>,
    /// The index in the response of this prompt's first choice.
    first_index: usize,
}

impl RunningPrompt {
    /// Waits for all the choices, and keeps the best if more were generated than are returned.
    async fn into_whole(self) -> Result<Update<TextChoice>, Error> {
        let mut response = self.chunks.into_completion_response().await?;
        if response.choices.len() > self.writers.len() {
            response.choices.sort_by(|a, b| mean_logprob(b).total_cmp(&mean_logprob(a)));
        }
        let mut choices = Vec::new();
        for (mut writer, choice) in self.writers.into_iter().zip(response.choices) {
            let piece = ChoicePiece {
                prompt_logprobs: response.prompt_logprobs.as_deref(),
                text: choice.text,
                token_ids: choice.token_ids,
                logprobs: choice.logprobs,
                finish_reason: Some(choice.finish_reason),
            };
            choices.push(writer.write(self.first_index + choices.len(), piece));
        }
        Ok(Update { choices, usage: Some(response.usage) })
    }

    fn into_chunks(self) -> impl futures_util::Stream<Item = Result<Update<TextChoice>, Error>> {
        let Self { chunks, mut writers, first_index } = self;
        chunks.map(move |item| {
            let Response::CompletionChunk(chunk) = item else { return Err(stream_error(item)) };
            let mut choices = Vec::new();
            for choice in chunk.choices {
                let piece = ChoicePiece {
                    prompt_logprobs: chunk.prompt_logprobs.as_deref(),
                    text: choice.text,
                    token_ids: choice.token_ids,
                    logprobs: choice.logprobs,
                    finish_reason: choice.finish_reason,
                };
                choices.push(writers[choice.index].write(first_index + choice.index, piece));
            }
            Ok(Update { choices, usage: chunk.usage })
        })
    }
}

fn mean_logprob(choice: &CompletionChoice) -> f32 {
    let logprobs = choice.logprobs.iter().flatten().map(|entry| entry.chosen.logprob);
    logprobs.sum::<f32>() / choice.token_ids.len().max(1) as f32
}

/// A whole choice from the library, or one chunk of it.
struct ChoicePiece<'a> {
    prompt_logprobs: Option<&'a [TokenLogprobs]>,
    text: String,
    token_ids: Vec<u32>,
    logprobs: Option<Vec<TokenLogprobs>>,
    finish_reason: Option<FinishReason>,
}

/// A prompt that goes before a choice's text. It is empty without `echo`, and once it has been written.
#[derive(Clone, Default)]
struct Echo {
    text: String,
    /// The one token of the prompt that has no logprob.
    first_token: Option<u32>,
}

/// Writes one choice, all at once or a piece at a time.
#[derive(Clone)]
struct ChoiceWriter {
    tokenizer: Tokenizer,
    echo: Echo,
    /// Where the next token starts in the choice's text, in characters.
    text_offset: usize,
    with_logprobs: bool,
    with_token_ids: bool,
}

impl ChoiceWriter {
    fn write(&mut self, index: usize, piece: ChoicePiece) -> TextChoice {
        let echo = std::mem::take(&mut self.echo);
        let mut logprobs = LegacyLogprobs::default();
        if let (Some(first_token), Some(prompt_logprobs)) = (echo.first_token, piece.prompt_logprobs) {
            let bytes = self.tokenizer.token_bytes(first_token);
            logprobs.push(bytes, None, &mut self.text_offset);
            // A start token that the tokenizer added is not in the echoed text.
            if !echo.text.as_bytes().starts_with(bytes.trim_ascii_start()) {
                self.text_offset = 0;
            }
            for entry in prompt_logprobs {
                logprobs.push(&entry.chosen.bytes, Some(entry), &mut self.text_offset);
            }
            self.text_offset = echo.text.chars().count();
        }
        for entry in piece.logprobs.iter().flatten() {
            logprobs.push(&entry.chosen.bytes, Some(entry), &mut self.text_offset);
        }
        TextChoice {
            index,
            text: echo.text + &piece.text,
            logprobs: self.with_logprobs.then_some(logprobs),
            finish_reason: piece.finish_reason.map(|reason| reason.to_string()),
            token_ids: self.with_token_ids.then_some(piece.token_ids),
        }
    }
}
