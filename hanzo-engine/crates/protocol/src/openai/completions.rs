//! `/v1/completions`.

use futures_util::{StreamExt, TryStreamExt, stream};
use hanzo_engine_core::{FinishReason, TokenLogprobs};
use hanzo_engine_frontend::{CompletionChoice, CompletionRequest, Model, Request, Response, Stream};
use hanzo_engine_text::Tokenizer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::{MAX_ANSWERS, MAX_TOP_LOGPROBS, StreamOptions, request, unsupported, within};
use super::legacy_logprobs::LegacyLogprobs;
use super::reply::{Delivery, Envelope, Item, Reply, unexpected};
use super::{ApiError, foreign, set};

/// OpenAI's default, on this route only.
const DEFAULT_MAX_TOKENS: usize = 16;

/// The JSON schema of a completion's response, and of each of its chunks.
#[derive(Serialize, JsonSchema)]
pub struct TextResponse(Envelope<TextChoice>);

request! {
    /// The body of `/v1/completions`. `max_tokens` defaults to 16, and may be 0 to only score the prompt.
    struct TextRequest {
        prompt: Prompts,
        /// Put the prompt before the text, and its logprobs before the text's.
        echo: Option<bool>,
        /// Return logprobs, with this many alternatives, up to 20.
        logprobs: Option<usize>,
        /// Generate this many answers, and return the `n` with the best mean logprob.
        best_of: Option<usize>,
        #[schemars(skip)]
        suffix: Option<String>,
        /// The number of answers, up to 128.
        n: Option<usize>,
        /// Add `token_ids` to each choice.
        return_token_ids: Option<bool>,
        stream_options: Option<StreamOptions>,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<LegacyLogprobs>,
    /// `stop` or `length`.
    finish_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl TextRequest {
    /// The number of answers to return for each prompt, and the number to generate.
    fn counts(&self) -> Result<(usize, usize), ApiError> {
        let n = within("n", self.n, 1..=MAX_ANSWERS)?.unwrap_or(1);
        let best_of = within("best_of", self.best_of, n..=MAX_ANSWERS)?.unwrap_or(n);
        unsupported([
            ("best_of", best_of > n && self.stream == Some(true), "the best answers cannot be streamed"),
            (
                "suffix",
                self.suffix.as_ref().is_some_and(|text| !text.is_empty()),
                "write the model's own fill-in tokens in `prompt`",
            ),
        ])?;
        Ok((n, best_of))
    }

    /// How many answers it would generate.
    pub fn answers(&self) -> Result<usize, ApiError> {
        let prompts = match &self.prompt {
            Prompts::Texts(texts) => texts.len(),
            Prompts::TokenLists(lists) => lists.len(),
            _ => 1,
        };
        match prompts * self.counts()?.1 {
            answers @ 1..=MAX_ANSWERS => Ok(answers),
            _ => Err(ApiError::invalid(
                "prompt",
                format!("the prompts must have from 1 to {MAX_ANSWERS} answers in all"),
            )),
        }
    }

    /// Starts it on `model`, which the response calls `name`. A bad request fails here.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let explain = self.explainer();
        let ((n, _), delivery, mut running) =
            (self.counts()?, Delivery::new(self.stream, self.stream_options.as_ref()), Vec::new());
        for (index, (request, text)) in self.to_requests()?.into_iter().enumerate() {
            let chunks = model.stream_completion_request(request).await.map_err(explain)?;
            running.push((Writer::new(&self, model, text, chunks.prompt_token_ids()), chunks, index * n));
        }
        let items = match delivery {
            Delivery::Whole => stream::iter(running)
                .then(move |(writer, chunks, first)| whole(writer, chunks, first, n))
                .boxed(),
            _ => {
                let streams = running.into_iter().map(|(writer, chunks, first)| {
                    let mut writers = vec![writer; n];
                    chunks.map(move |item| piece(&mut writers, item, first))
                });
                stream::select_all(streams).boxed()
            }
        };
        Ok(Reply::new(("cmpl", "text_completion"), name, delivery, items.map_err(explain).boxed()))
    }

    /// Each prompt's request, with its text if that is to be echoed.
    fn to_requests(&self) -> Result<Vec<(CompletionRequest, Option<String>)>, ApiError> {
        self.other_fields.refuse(&[foreign::COMPLETIONS, foreign::GENERATION])?;
        self.answers()?;
        let (n, best_of) = self.counts()?;
        let (top_logprobs, echo) =
            (within("logprobs", self.logprobs, 0..=MAX_TOP_LOGPROBS)?, self.echo == Some(true));
        let prepare = |request: CompletionRequest, text: Option<&String>| {
            let request = request
                .set_sampler_max_len(self.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS))
                .set_sampler_n_choices(best_of)
                .return_logprobs(best_of > n)
                .return_prompt_logprobs(echo && top_logprobs.is_some());
            let request =
                self.sampling().apply(set(request, top_logprobs, Request::set_sampler_topn_logprobs))?;
            Ok((request, text.filter(|_| echo && self.truncate_sequence != Some(true)).cloned()))
        };
        let (of_text, of_tokens) = (
            |text| prepare(CompletionRequest::new(text), Some(text)),
            |tokens: &Vec<u32>| prepare(CompletionRequest::from_tokens(tokens.clone()), None),
        );
        match &self.prompt {
            Prompts::Text(text) => [text].into_iter().map(of_text).collect(),
            Prompts::Texts(texts) => texts.iter().map(of_text).collect(),
            Prompts::Tokens(tokens) => [tokens].into_iter().map(of_tokens).collect(),
            Prompts::TokenLists(lists) => lists.iter().map(of_tokens).collect(),
        }
    }
}

/// Writes one choice, all at once or a piece at a time.
#[derive(Clone)]
struct Writer {
    tokenizer: Tokenizer,
    /// The prompt's text and tokens, until they have been written.
    echo: Option<(String, Vec<u32>)>,
    offset: usize,
    with_logprobs: bool,
    with_ids: bool,
}

/// What the library gives of a choice.
struct Written<'a> {
    prompt_logprobs: Option<&'a [TokenLogprobs]>,
    text: String,
    token_ids: Vec<u32>,
    logprobs: Option<Vec<TokenLogprobs>>,
    finish_reason: Option<FinishReason>,
}

impl Writer {
    fn new(request: &TextRequest, model: &Model, text: Option<String>, prompt: &[u32]) -> Self {
        let text = || text.unwrap_or_else(|| model.detokenize(prompt, false).unwrap_or_default());
        Self {
            tokenizer: model.tokenizer().clone(),
            echo: (request.echo == Some(true)).then(|| (text(), prompt.to_vec())),
            offset: 0,
            with_logprobs: request.logprobs.is_some(),
            with_ids: request.return_token_ids == Some(true),
        }
    }

    fn write(&mut self, index: usize, piece: Written) -> TextChoice {
        let ((echoed, prompt), mut logprobs) =
            (self.echo.take().unwrap_or_default(), LegacyLogprobs::default());
        if let Some((&first, scores)) = prompt.first().zip(piece.prompt_logprobs) {
            let bytes = self.tokenizer.token_bytes(first);
            logprobs.push(bytes, None, &mut self.offset);
            // A start token that was added is not in the echoed text.
            if !echoed.as_bytes().starts_with(bytes.trim_ascii_start()) {
                self.offset = 0;
            }
            scores
                .iter()
                .for_each(|scores| logprobs.push(&scores.chosen.bytes, Some(scores), &mut self.offset));
            self.offset = echoed.chars().count();
        }
        piece
            .logprobs
            .iter()
            .flatten()
            .for_each(|scores| logprobs.push(&scores.chosen.bytes, Some(scores), &mut self.offset));
        TextChoice {
            index,
            text: echoed + &piece.text,
            logprobs: self.with_logprobs.then_some(logprobs),
            finish_reason: piece.finish_reason.map(|reason| reason.to_string()),
            token_ids: self.with_ids.then_some(piece.token_ids),
        }
    }
}

fn mean_logprob(choice: &CompletionChoice) -> f32 {
    let logprobs = choice.logprobs.iter().flatten().map(|entry| entry.chosen.logprob);
    logprobs.sum::<f32>() / choice.token_ids.len().max(1) as f32
}

/// All of one prompt's choices, the first of which has index `first`.
async fn whole(
    writer: Writer,
    chunks: Stream,
    first: usize,
    n: usize,
) -> hanzo_engine_core::Result<Item<TextChoice>> {
    let mut response = chunks.into_completion_response().await?;
    if response.choices.len() > n {
        response.choices.sort_by(|a, b| mean_logprob(b).total_cmp(&mean_logprob(a)));
    }
    let prompt_logprobs = response.prompt_logprobs.as_deref();
    let choices = (first..first + n).zip(response.choices).map(|(index, choice)| {
        let CompletionChoice { text, token_ids, logprobs, finish_reason, .. } = choice;
        writer.clone().write(
            index,
            Written { prompt_logprobs, text, token_ids, logprobs, finish_reason: Some(finish_reason) },
        )
    });
    Ok(Item { choices: choices.collect(), usage: Some(response.usage) })
}

fn piece(
    writers: &mut [Writer],
    item: Response,
    first: usize,
) -> hanzo_engine_core::Result<Item<TextChoice>> {
    let Response::CompletionChunk(chunk) = item else { return Err(unexpected(item)) };
    let prompt_logprobs = chunk.prompt_logprobs.as_deref();
    let choices = chunk.choices.into_iter().map(|choice| {
        let hanzo_engine_frontend::CompletionChunkChoice {
            index,
            text,
            token_ids,
            logprobs,
            finish_reason,
            ..
        } = choice;
        writers[index]
            .write(first + index, Written { prompt_logprobs, text, token_ids, logprobs, finish_reason })
    });
    Ok(Item { choices: choices.collect(), usage: chunk.usage })
}
