//! A request's output as it is generated, and gathered into a whole.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flume::Receiver;
use flume::r#async::RecvStream;
use futures_core::Stream as _;
use hanzo_engine_core::{
    Citation, Error, FinishReason, Result, TokenLogprobs, ToolCallResponse, ToolRun, Usage,
};
use hanzo_engine_runtime::engine::GenerationChunk;

use crate::Model;
use crate::response::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

/// The pieces of a request's answers. It is also a `futures` stream. Dropping it cancels the request.
///
/// Each answer's last chunk has a finish reason. The last item of all has the usage, or is an error.
#[must_use = "dropping a stream cancels its request"]
pub struct Stream {
    kind: Kind,
    prompt: Vec<u32>,
    pieces: RecvStream<'static, Result<GenerationChunk>>,
    choices: usize,
    unfinished: usize,
    usage: Option<Usage>,
    _keeps_alive: Model,
}

/// One answer, from its pieces.
#[derive(Default)]
struct Gathered {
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
        pieces: Receiver<Result<GenerationChunk>>,
        model: Model,
    ) -> Self {
        Self {
            kind,
            prompt,
            pieces: pieces.into_stream(),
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

    fn poll_piece(&mut self, context: &mut Context) -> Poll<Option<Result<GenerationChunk>>> {
        if self.unfinished == 0 {
            return Poll::Ready(None);
        }
        let piece = ready!(Pin::new(&mut self.pieces).poll_next(context));
        let piece = piece.unwrap_or_else(|| Err(Error::Internal("the engine stopped".into())));
        match &piece {
            Ok(GenerationChunk { end: None, .. }) => {}
            Ok(GenerationChunk { end: Some((_, usage)), .. }) => {
                self.unfinished -= 1;
                self.usage = Some(self.usage.map_or(*usage, |earlier| earlier.add_choice(*usage)));
            }
            Err(_) => self.unfinished = 0,
        }
        Poll::Ready(Some(piece))
    }

    async fn gather(&mut self) -> Result<(Vec<Gathered>, Option<Vec<TokenLogprobs>>)> {
        let (mut answers, mut prompt_logprobs) = (Vec::new(), None);
        answers.resize_with(self.choices, Gathered::default);
        while let Some(piece) = std::future::poll_fn(|context| self.poll_piece(context)).await {
            let mut piece = piece?;
            prompt_logprobs = prompt_logprobs.or(piece.prompt_logprobs.take());
            answers[piece.index].add(piece);
        }
        Ok((answers, prompt_logprobs))
    }

    /// Waits for the rest of a raw completion, and gathers the pieces that have not been read.
    pub async fn into_completion_response(mut self) -> Result<CompletionResponse> {
        let (answers, prompt_logprobs) = self.gather().await?;
        let choices = answers.into_iter().map(
            |Gathered { content: text, token_ids, logprobs, finish_reason, .. }| CompletionChoice {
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

    /// Waits for the rest of a chat's answers, and gathers the pieces that have not been read.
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

    fn chunk(&self, piece: GenerationChunk) -> Response {
        let GenerationChunk { index, token, delta, logprobs, prompt_logprobs, end, stop_sequence } = piece;
        let (token_ids, logprobs) = (Vec::from_iter(token), logprobs.map(|entry| vec![entry]));
        let (finish_reason, usage) =
            (end.map(|(reason, _)| reason), self.usage.filter(|_| self.unfinished == 0));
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

impl Gathered {
    fn add(&mut self, GenerationChunk { token, delta, logprobs, end, stop_sequence, .. }: GenerationChunk) {
        self.tool_runs.extend(delta.tool_run);
        self.citations.extend(delta.citations);
        self.stop_sequence = stop_sequence;
        self.content.extend(delta.content);
        if let Some(text) = delta.reasoning_content {
            self.reasoning.get_or_insert_default().push_str(&text);
        }
        delta.tool_calls.into_iter().for_each(|call| call.append_to(&mut self.tool_calls));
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
        let piece = ready!(self.poll_piece(context));
        Poll::Ready(piece.map(|piece| piece.map_or_else(Response::Error, |piece| self.chunk(piece))))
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
