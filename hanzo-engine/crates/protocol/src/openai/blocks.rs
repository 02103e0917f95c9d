//! An answer as blocks that open, grow and close in turn, which is how the Responses and Messages APIs stream one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use futures_util::{StreamExt, stream};
use hanzo_engine_core::{Citation, Delta, FinishReason, ToolCallResponse, ToolRun, Usage};
use hanzo_engine_frontend::{ChunkChoice, Response, Stream};
use serde_json::Value;

use super::reply::unexpected;
use super::{ApiError, Event, Reply};

pub(crate) enum Block {
    Reasoning(String),
    /// Its citations count from its own start, and are there once it closes.
    Text(String, Vec<Citation>),
    Call(ToolCallResponse),
    /// It is whole when it opens.
    Run(ToolRun),
}

pub(crate) struct Ending {
    pub reason: FinishReason,
    pub stop_sequence: Option<String>,
    pub usage: Usage,
    pub reasoning_tokens: usize,
}

/// One API's way to say it. Each method returns events, which have their name as `type`.
pub(crate) trait Dialect: Send + 'static {
    fn begin(&mut self) -> Vec<Value>;

    fn open(&mut self, block: &Block) -> Vec<Value>;

    fn grow(&mut self, block: &Block, piece: &str) -> Vec<Value>;

    fn close(&mut self, block: Block, is_cut_short: bool) -> Vec<Value>;

    /// Events that add nothing to the answer, and show that it is still coming.
    fn heartbeat(&mut self, open: Option<&Block>) -> Vec<Value>;

    /// Returns the whole response too.
    fn end(&mut self, ending: &Ending) -> (Vec<Value>, String);

    fn fail(&mut self, error: &ApiError) -> Vec<Value>;
}

struct Writer<D> {
    dialect: D,
    streamed: bool,
    events: VecDeque<Result<Event, ApiError>>,
    has_ended: bool,
    open: Option<Block>,
    /// In the texts that have closed.
    characters: usize,
    reasoning_tokens: usize,
}

pub(crate) fn reply(dialect: impl Dialect, streamed: bool, mut chunks: Stream) -> Reply {
    let mut writer = Writer::begin(dialect, streamed);
    let heartbeat_wanted = Arc::new(AtomicBool::new(false));
    let wanted = Arc::clone(&heartbeat_wanted);
    let events = stream::poll_fn(move |context| {
        let mut wants_heartbeat = wanted.swap(false, Ordering::Relaxed);
        while writer.events.is_empty() {
            match chunks.poll_next_unpin(context) {
                Poll::Ready(Some(Response::Chunk(chunk))) => {
                    for choice in chunk.choices {
                        writer.add(choice, chunk.usage);
                    }
                }
                Poll::Ready(Some(other)) => writer.fail(unexpected(other).into()),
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
    Reply { streamed, events: events.fuse().boxed(), heartbeat_wanted: Some(heartbeat_wanted) }
}

/// A stream that begins and then fails at once.
pub(crate) fn failed_stream(dialect: impl Dialect, error: ApiError) -> Reply {
    let mut writer = Writer::begin(dialect, true);
    writer.fail(error);
    Reply { streamed: true, events: stream::iter(writer.events).boxed(), heartbeat_wanted: None }
}

impl<D: Dialect> Writer<D> {
    fn begin(dialect: D, streamed: bool) -> Self {
        let mut writer = Self {
            dialect,
            streamed,
            events: VecDeque::new(),
            has_ended: false,
            open: None,
            characters: 0,
            reasoning_tokens: 0,
        };
        writer.say(Dialect::begin);
        writer
    }

    fn add(&mut self, choice: ChunkChoice, usage: Option<Usage>) {
        let Delta { content, reasoning_content, tool_calls, tool_run, citations, .. } = choice.delta;
        if let Some(piece) = reasoning_content.filter(|piece| !piece.is_empty()) {
            if !matches!(self.open, Some(Block::Reasoning(_))) {
                self.open(Block::Reasoning(String::new()));
            }
            self.reasoning_tokens += choice.token_ids.len();
            self.grow(&piece);
        }
        if let Some(piece) = content.filter(|piece| !piece.is_empty()) {
            if !matches!(self.open, Some(Block::Text(..))) {
                self.open(Block::Text(String::new(), Vec::new()));
            }
            self.grow(&piece);
        }
        for call in tool_calls {
            if let Some((id, name)) = call.id.zip(call.name) {
                self.open(Block::Call(ToolCallResponse::new(id, name, "")));
            }
            self.grow(&call.arguments);
        }
        if let Some(run) = tool_run {
            self.open(Block::Run(run));
            self.close(false);
        }
        if let Some(Block::Text(_, own)) = &mut self.open {
            own.extend(citations.into_iter().filter_map(|Citation { source, characters, .. }| {
                let start = characters.start.checked_sub(self.characters)?;
                Some(Citation::new(source, start..start + characters.len()))
            }));
        }
        if let Some((reason, usage)) = choice.finish_reason.zip(usage) {
            self.end(Ending {
                reason,
                stop_sequence: choice.stop_sequence,
                usage,
                reasoning_tokens: self.reasoning_tokens,
            });
        }
    }

    fn open(&mut self, block: Block) {
        self.close(false);
        self.say(|dialect| dialect.open(&block));
        self.open = Some(block);
    }

    fn grow(&mut self, piece: &str) {
        let Some(mut block) = self.open.take_if(|_| !piece.is_empty()) else { return };
        match &mut block {
            Block::Reasoning(text) | Block::Text(text, _) => text.push_str(piece),
            Block::Call(call) => call.function.arguments.push_str(piece),
            Block::Run(_) => {}
        }
        self.say(|dialect| dialect.grow(&block, piece));
        self.open = Some(block);
    }

    fn close(&mut self, is_cut_short: bool) {
        let Some(block) = self.open.take() else { return };
        if let Block::Text(text, _) = &block {
            self.characters += text.chars().count();
        }
        self.say(|dialect| dialect.close(block, is_cut_short));
    }

    fn end(&mut self, ending: Ending) {
        self.close(ending.reason == FinishReason::Length);
        self.has_ended = true;
        self.events.push_back(Ok(Event::Finished(ending.usage)));
        let (events, whole) = self.dialect.end(&ending);
        self.say(|_| events);
        self.events.extend((!self.streamed).then_some(Ok(Event::Json(whole))));
    }

    fn fail(&mut self, error: ApiError) {
        self.has_ended = true;
        self.say(|dialect| dialect.fail(&error));
        self.events.extend((!self.streamed).then_some(Err(error)));
    }

    fn heartbeat(&mut self) {
        let events = self.dialect.heartbeat(self.open.as_ref());
        self.say(|_| events);
    }

    fn say(&mut self, events: impl FnOnce(&mut D) -> Vec<Value>) {
        for event in events(&mut self.dialect).into_iter().filter(|_| self.streamed) {
            let name = event["type"].as_str().unwrap_or_default().into();
            self.events.push_back(Ok(Event::Named { name, json: event.to_string() }));
        }
    }
}

/// An object with more fields.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
