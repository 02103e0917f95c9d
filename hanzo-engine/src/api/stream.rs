//! A request's output as it is generated, and gathered into a whole.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flume::Receiver;
use flume::r#async::RecvStream;
use futures_core::Stream as _;

use super::Model;
use crate::engine::Piece;
use crate::response::*;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Chat,
    Completion,
}

/// The pieces of an answer. It is also a `futures` stream. Dropping it cancels the request.
///
/// The last item is either a chunk with a finish reason or an error.
#[must_use = "dropping a stream cancels its request"]
pub struct Stream {
    kind: Kind,
    pieces: RecvStream<'static, Result<Piece>>,
    ended: bool,
    _keeps_alive: Model,
}

impl Stream {
    pub(super) fn new(kind: Kind, pieces: Receiver<Result<Piece>>, model: Model) -> Self {
        Self { kind, pieces: pieces.into_stream(), ended: false, _keeps_alive: model }
    }

    /// Waits for the next item. `None` follows the last.
    pub async fn next(&mut self) -> Option<Response> {
        std::future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    fn poll_piece(&mut self, context: &mut Context) -> Poll<Result<Piece>> {
        let piece = ready!(Pin::new(&mut self.pieces).poll_next(context));
        let piece = piece.unwrap_or_else(|| Err(Error::Internal("the engine stopped".into())));
        self.ended = !matches!(piece, Ok(Piece { end: None, .. }));
        Poll::Ready(piece)
    }

    pub(super) async fn into_completion(mut self) -> Result<CompletionResponse> {
        let (mut text, mut token_ids, mut logprobs) = (String::new(), Vec::new(), None::<Vec<_>>);
        loop {
            let piece = std::future::poll_fn(|context| self.poll_piece(context)).await?;
            text += &piece.text;
            token_ids.push(piece.token);
            if let Some(entry) = piece.logprobs {
                logprobs.get_or_insert_default().push(entry);
            }
            if let Some((finish_reason, usage)) = piece.end {
                return Ok(CompletionResponse {
                    choices: vec![CompletionChoice { text, finish_reason, token_ids, logprobs }],
                    usage,
                });
            }
        }
    }

    pub(super) async fn into_chat(self) -> Result<ChatCompletionResponse> {
        let CompletionResponse { choices, usage } = self.into_completion().await?;
        let choices =
            choices.into_iter().map(|CompletionChoice { text, finish_reason, token_ids, logprobs }| Choice {
                message: ResponseMessage { role: "assistant".into(), content: Some(text) },
                finish_reason,
                token_ids,
                logprobs,
            });
        Ok(ChatCompletionResponse { choices: choices.collect(), usage })
    }

    fn chunk(&self, Piece { token, text, logprobs, end }: Piece) -> Response {
        let (token_ids, logprobs, (finish_reason, usage)) =
            (vec![token], logprobs.map(|entry| vec![entry]), end.unzip());
        match self.kind {
            Kind::Chat => {
                let choices = vec![ChunkChoice {
                    delta: Delta { content: Some(text) },
                    finish_reason,
                    token_ids,
                    logprobs,
                }];
                Response::Chunk(ChatCompletionChunkResponse { choices, usage })
            }
            Kind::Completion => {
                let choices = vec![CompletionChunkChoice { text, finish_reason, token_ids, logprobs }];
                Response::CompletionChunk(CompletionChunkResponse { choices, usage })
            }
        }
    }
}

impl futures_core::Stream for Stream {
    type Item = Response;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Response>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let piece = ready!(self.poll_piece(context));
        Poll::Ready(Some(piece.map_or_else(Response::Error, |piece| self.chunk(piece))))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("kind", &self.kind).field("ended", &self.ended).finish_non_exhaustive()
    }
}
