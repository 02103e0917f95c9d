//! A request's output as it is generated, and gathered into a whole.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flume::Receiver;
use flume::r#async::RecvStream;
use futures_core::Stream as _;
use hanzo_engine_core::{Citation, FinishReason, Result, TokenLogprobs, ToolCallResponse, ToolRun, Usage};
use hanzo_engine_runtime::engine::GenerationChunk;

use super::engine_stopped;
use crate::Model;
use crate::response::*;

/// Which shape a stream's items have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

/// The chunks of a request's answers. It is also a `futures` stream. Dropping it cancels the request.
///
/// Each answer's last chunk has a finish reason. The last item of all has the usage, or is an error.
#[must_use = "dropping a stream cancels its request"]
pub struct Stream {
    kind: Kind,
    prompt: Vec<u32>,
    chunks: RecvStream<'static, Result<GenerationChunk>>,
    choices: usize,
    unfinished: usize,
    usage: Option<Usage>,
    _keeps_alive: Model,
}

/// One answer, as gathered from its chunks so far.
#[derive(Default)]
struct Answer {
    content: String,
    reasoning: Option<String>,
    tool_calls: Vec<ToolCallResponse>,
    token_ids: Vec<u32>,
    logprobs: Option<Vec<TokenLogprobs>>,
    finish_reason: Option<FinishReason>,
    stop_sequence: Option<String>,
    tool_runs: Vec<ToolRun>,
    citations: Vec<Citation>,
}

impl Stream {
    pub(super) fn new(
        kind: Kind,
        prompt: Vec<u32>,
        choices: usize,
        chunks: Receiver<Result<GenerationChunk>>,
        model: Model,
    ) -> Self {
        Self {
            kind,
            prompt,
            chunks: chunks.into_stream(),
            choices,
            unfinished: choices,
            usage: None,
            _keeps_alive: model,
        }
    }

    /// Waits for the next item. `None` follows the last.
    pub async fn next(&mut self) -> Option<Response> {
        std::future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The tokens that the model was given at first.
    ///
    /// If the engine searches the web before it asks the model, they are without the results.
    pub fn prompt_token_ids(&self) -> &[u32] {
        &self.prompt
    }

    fn poll_chunk(&mut self, context: &mut Context) -> Poll<Option<Result<GenerationChunk>>> {
        if self.unfinished == 0 {
            return Poll::Ready(None);
        }
        let chunk = ready!(Pin::new(&mut self.chunks).poll_next(context));
        let chunk = chunk.unwrap_or_else(|| Err(engine_stopped()));
        match &chunk {
            Ok(GenerationChunk { end: None, .. }) => {}
            Ok(GenerationChunk { end: Some((_, usage)), .. }) => {
                self.unfinished -= 1;
                self.usage = Some(self.usage.map_or(*usage, |earlier| earlier.add_choice(*usage)));
            }
            Err(_) => self.unfinished = 0,
        }
        Poll::Ready(Some(chunk))
    }

    /// Waits for the end, and returns the answers and any logprobs of the prompt.
    async fn gather(&mut self) -> Result<(Vec<Answer>, Option<Vec<TokenLogprobs>>)> {
        let mut prompt_logprobs = None;
        let mut answers = Vec::new();
        answers.resize_with(self.choices, Answer::default);
        while let Some(chunk) = std::future::poll_fn(|context| self.poll_chunk(context)).await {
            let mut chunk = chunk?;
            prompt_logprobs = prompt_logprobs.or(chunk.prompt_logprobs.take());
            answers[chunk.index].add(chunk);
        }
        Ok((answers, prompt_logprobs))
    }

    /// Waits for the rest of a raw completion, and gathers the chunks that have not been read.
    pub async fn into_completion_response(mut self) -> Result<CompletionResponse> {
        let (answers, prompt_logprobs) = self.gather().await?;
        let choices = answers.into_iter().map(
            |Answer { content: text, token_ids, logprobs, finish_reason, .. }| CompletionChoice {
                text,
                finish_reason: finish_reason.unwrap_or(FinishReason::Stop),
                token_ids,
                logprobs,
            },
        );
        let usage = self.usage.unwrap_or_default();
        Ok(CompletionResponse {
            choices: choices.collect(),
            usage,
            prompt_token_ids: self.prompt,
            prompt_logprobs,
        })
    }

    /// Waits for the rest of a chat's answers, and gathers the chunks that have not been read.
    pub async fn into_chat_response(mut self) -> Result<ChatCompletionResponse> {
        let choices = self.gather().await?.0.into_iter().map(|answer| Choice {
            message: ResponseMessage {
                role: "assistant".into(),
                content: Some(answer.content).filter(|text| !text.is_empty() || answer.tool_calls.is_empty()),
                reasoning_content: answer.reasoning,
                tool_calls: Some(answer.tool_calls).filter(|calls| !calls.is_empty()),
                tool_runs: answer.tool_runs,
                citations: answer.citations,
            },
            finish_reason: answer.finish_reason.unwrap_or(FinishReason::Stop),
            stop_sequence: answer.stop_sequence,
            token_ids: answer.token_ids,
            logprobs: answer.logprobs,
        });
        Ok(ChatCompletionResponse { choices: choices.collect(), usage: self.usage.unwrap_or_default() })
    }

    fn to_response(&self, chunk: GenerationChunk) -> Response {
        let GenerationChunk { index, token, delta, logprobs, prompt_logprobs, end, stop_sequence } = chunk;
        let token_ids = Vec::from_iter(token);
        let logprobs = logprobs.map(|entry| vec![entry]);
        let finish_reason = end.map(|(reason, _)| reason);
        let usage = self.usage.filter(|_| self.unfinished == 0);
        match self.kind {
            Kind::Chat => {
                let choices =
                    vec![ChunkChoice { index, delta, finish_reason, stop_sequence, token_ids, logprobs }];
                Response::Chunk(ChatCompletionChunkResponse { choices, usage })
            }
            Kind::Completion => {
                let text = delta.content.unwrap_or_default();
                let choices = vec![CompletionChunkChoice { index, text, finish_reason, token_ids, logprobs }];
                Response::CompletionChunk(CompletionChunkResponse { choices, usage, prompt_logprobs })
            }
        }
    }
}

impl Answer {
    fn add(&mut self, GenerationChunk { token, delta, logprobs, end, stop_sequence, .. }: GenerationChunk) {
        self.tool_runs.extend(delta.tool_run);
        self.citations.extend(delta.citations);
        self.stop_sequence = stop_sequence;
        self.content.extend(delta.content);
        if let Some(text) = delta.reasoning_content {
            self.reasoning.get_or_insert_default().push_str(&text);
        }
        for call in delta.tool_calls {
            call.append_to(&mut self.tool_calls);
        }
        self.token_ids.extend(token);
        if let Some(entry) = logprobs {
            self.logprobs.get_or_insert_default().push(entry);
        }
        self.finish_reason = end.map(|(reason, _)| reason);
    }
}

impl futures_core::Stream for Stream {
    type Item = Response;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Response>> {
        let chunk = ready!(self.poll_chunk(context));
        Poll::Ready(chunk.map(|chunk| chunk.map_or_else(Response::Error, |chunk| self.to_response(chunk))))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream")
            .field("kind", &self.kind)
            .field("unfinished", &self.unfinished)
            .finish_non_exhaustive()
    }
}
