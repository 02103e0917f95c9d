//! Streams a completion as content blocks, as the Responses and Messages APIs do.
//!
//! The library gives deltas of reasoning, text and tool calls. These APIs instead have blocks that open, grow and close,
//! one at a time. [`BlockWriter`] decides where the blocks begin and end, and a [`BlockEncoder`] writes one API's events
//! for them. A request that does not stream takes the same path, and only the whole response is kept.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use futures_util::{StreamExt, stream};
use hanzo_engine_core::{Citation, Delta, FinishReason, ToolCallResponse, ToolRun, Usage};
use hanzo_engine_frontend::{ChunkChoice, Response, Stream};
use serde_json::Value;

use super::reply::stream_error;
use super::{ApiError, Event, Reply};

pub(crate) enum Block {
    Reasoning(String),
    /// The citations' offsets count from the start of this text. They are complete when the block closes.
    Text(String, Vec<Citation>),
    /// A call for the client to run.
    ToolCall(ToolCallResponse),
    /// A call that the engine ran, with its result. It is complete when the block opens.
    ToolRun(ToolRun),
}

/// How a completion ended.
pub(crate) struct Finish {
    pub reason: FinishReason,
    pub stop_sequence: Option<String>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
}

/// Writes one API's events. Each method returns JSON objects whose `type` is the name of the event.
pub(crate) trait BlockEncoder: Send {
    fn begin(&mut self) -> Vec<Value>;

    fn open_block(&mut self, block: &Block) -> Vec<Value>;

    /// `block` already includes `piece`.
    fn append(&mut self, block: &Block, piece: &str) -> Vec<Value>;

    /// `is_truncated` says that the token limit ended the block.
    fn close_block(&mut self, block: Block, is_truncated: bool) -> Vec<Value>;

    /// Events that add nothing to the completion, and show that it is still coming.
    fn heartbeat(&mut self, open_block: Option<&Block>) -> Vec<Value>;

    /// Returns the last events, and the JSON of the whole response.
    fn finish(&mut self, finish: &Finish) -> (Vec<Value>, String);

    fn fail(&mut self, error: &ApiError) -> Vec<Value>;
}

/// The reply that `encoder` makes of the library's `chunks`.
pub(crate) fn reply(encoder: Box<dyn BlockEncoder>, streamed: bool, mut chunks: Stream) -> Reply {
    let mut writer = BlockWriter::begin(encoder, streamed);
    let heartbeat_wanted = Arc::new(AtomicBool::new(false));
    let wanted = Arc::clone(&heartbeat_wanted);
    let events = stream::poll_fn(move |context| {
        let mut wants_heartbeat = wanted.swap(false, Ordering::Relaxed);
        while writer.events.is_empty() {
            match chunks.poll_next_unpin(context) {
                Poll::Ready(Some(Response::Chunk(chunk))) => {
                    for choice in chunk.choices {
                        writer.add_chunk(choice, chunk.usage);
                    }
                }
                Poll::Ready(Some(other)) => writer.fail(stream_error(other).into()),
                Poll::Ready(None) => break,
                Poll::Pending if wants_heartbeat && !writer.has_ended => {
                    wants_heartbeat = false;
                    writer.heartbeat();
                }
                Poll::Pending => return Poll::Pending,
            }
        }
        Poll::Ready(writer.events.pop_front())
    });
    Reply::new(streamed, events.fuse().boxed()).with_heartbeats(heartbeat_wanted)
}

/// A stream that begins and then fails at once.
pub(crate) fn failed_stream(encoder: Box<dyn BlockEncoder>, error: ApiError) -> Reply {
    let mut writer = BlockWriter::begin(encoder, true);
    writer.fail(error);
    Reply::new(true, stream::iter(writer.events).boxed())
}

struct BlockWriter {
    encoder: Box<dyn BlockEncoder>,
    streamed: bool,
    /// The events that the client has not yet been given.
    events: VecDeque<Result<Event, ApiError>>,
    has_ended: bool,
    current_block: Option<Block>,
    /// The number of characters in the text blocks that have closed.
    closed_text_chars: usize,
    reasoning_tokens: usize,
}

impl BlockWriter {
    fn begin(mut encoder: Box<dyn BlockEncoder>, streamed: bool) -> Self {
        let events = encoder.begin();
        let mut writer = Self {
            encoder,
            streamed,
            events: VecDeque::new(),
            has_ended: false,
            current_block: None,
            closed_text_chars: 0,
            reasoning_tokens: 0,
        };
        writer.emit(events);
        writer
    }

    fn add_chunk(&mut self, choice: ChunkChoice, usage: Option<Usage>) {
        let Delta { content, reasoning_content, tool_calls, tool_run, citations, .. } = choice.delta;
        if let Some(piece) = reasoning_content.filter(|piece| !piece.is_empty()) {
            if !matches!(self.current_block, Some(Block::Reasoning(_))) {
                self.open_block(Block::Reasoning(String::new()));
            }
            self.reasoning_tokens += choice.token_ids.len();
            self.append(&piece);
        }
        if let Some(piece) = content.filter(|piece| !piece.is_empty()) {
            if !matches!(self.current_block, Some(Block::Text(..))) {
                self.open_block(Block::Text(String::new(), Vec::new()));
            }
            self.append(&piece);
        }
        for call in tool_calls {
            if let (Some(id), Some(name)) = (call.id, call.name) {
                self.open_block(Block::ToolCall(ToolCallResponse::new(id, name, "")));
            }
            self.append(&call.arguments);
        }
        if let Some(run) = tool_run {
            self.open_block(Block::ToolRun(run));
            self.close_block(false);
        }
        self.add_citations(citations);
        if let (Some(reason), Some(usage)) = (choice.finish_reason, usage) {
            let reasoning_tokens = self.reasoning_tokens;
            self.finish(Finish { reason, stop_sequence: choice.stop_sequence, usage, reasoning_tokens });
        }
    }

    /// Gives the open text block its citations. The library's offsets count from the start of all the text, and a
    /// citation in a block that has closed is dropped.
    fn add_citations(&mut self, citations: Vec<Citation>) {
        let Some(Block::Text(_, block_citations)) = &mut self.current_block else { return };
        for Citation { source, characters, .. } in citations {
            if let Some(start) = characters.start.checked_sub(self.closed_text_chars) {
                block_citations.push(Citation::new(source, start..start + characters.len()));
            }
        }
    }

    fn open_block(&mut self, block: Block) {
        self.close_block(false);
        let events = self.encoder.open_block(&block);
        self.emit(events);
        self.current_block = Some(block);
    }

    fn append(&mut self, piece: &str) {
        if piece.is_empty() {
            return;
        }
        let Some(block) = &mut self.current_block else { return };
        match block {
            Block::Reasoning(text) | Block::Text(text, _) => text.push_str(piece),
            Block::ToolCall(call) => call.function.arguments.push_str(piece),
            Block::ToolRun(_) => {}
        }
        let events = self.encoder.append(block, piece);
        self.emit(events);
    }

    fn close_block(&mut self, is_truncated: bool) {
        let Some(block) = self.current_block.take() else { return };
        if let Block::Text(text, _) = &block {
            self.closed_text_chars += text.chars().count();
        }
        let events = self.encoder.close_block(block, is_truncated);
        self.emit(events);
    }

    fn finish(&mut self, finish: Finish) {
        self.close_block(finish.reason == FinishReason::Length);
        self.has_ended = true;
        self.events.push_back(Ok(Event::Finished(finish.usage)));
        let (events, response) = self.encoder.finish(&finish);
        self.emit(events);
        if !self.streamed {
            self.events.push_back(Ok(Event::Json(response)));
        }
    }

    fn fail(&mut self, error: ApiError) {
        self.has_ended = true;
        let events = self.encoder.fail(&error);
        self.emit(events);
        if !self.streamed {
            self.events.push_back(Err(error));
        }
    }

    fn heartbeat(&mut self) {
        let events = self.encoder.heartbeat(self.current_block.as_ref());
        self.emit(events);
    }

    /// Queues the encoder's events, or drops them if the client did not ask for a stream.
    fn emit(&mut self, events: Vec<Value>) {
        if !self.streamed {
            return;
        }
        for event in events {
            let name = event["type"].as_str().unwrap_or_default().into();
            self.events.push_back(Ok(Event::Named { name, json: event.to_string() }));
        }
    }
}
