//! The agent loop: the model calls tools, the engine runs them, and the model goes on with their results.
//!
//! Each *round* is an ordinary request to the engine, whose chat has grown by the last round's calls and results, so
//! the prefix cache makes it cheap. The loop runs on a thread of its own, and joins the rounds' chunks into one
//! stream. It ends when the model answers without a call, or calls one of the caller's own tools.

use flume::{Receiver, RecvTimeoutError, Sender};
use hanzo_engine_agent::{Agent, CANCEL_POLL_INTERVAL, SEARCH_TOOL};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::machine::STACK_BYTES;
use hanzo_engine_core::{
    Delta, Error, FinishReason, Message, Result, TextMessageRole, Tool, ToolCallResponse, ToolChoice, Usage,
};
use hanzo_engine_runtime::engine::GenerationChunk;
use hanzo_engine_text::tool_parser::new_call_id;
use serde_json::json;

use crate::{Model, RequestBuilder};

/// Later calls in a round are dropped, since a small model can go on calling for ever.
const MAX_CALLS_PER_ROUND: usize = 32;
/// How much of the user's message becomes the query of a search that comes first.
const MAX_QUERY_CHARACTERS: usize = 400;
/// Goes between the texts of two rounds.
const ROUND_SEPARATOR: &str = "\n\n";

type ChunkReceiver = Receiver<Result<GenerationChunk>>;
type ChunkSender = Sender<Result<GenerationChunk>>;

pub(crate) struct AgentLoop {
    model: Model,
    agent: Agent,
    /// The next round's request. It offers the engine's tools after the caller's.
    request: RequestBuilder,
    /// The tools that the caller runs itself.
    caller_tools: Vec<Tool>,
    /// What to search for before the first round, if the request asks for that.
    first_query: Option<String>,
    /// The content of all the rounds so far, in which citations are found at the end.
    content: String,
}

/// What the model said in one round.
#[derive(Default)]
struct Turn {
    content: String,
    reasoning: Option<String>,
    /// The calls for the engine to run.
    engine_calls: Vec<ToolCallResponse>,
    /// How many calls were to the caller's tools.
    caller_call_count: usize,
    /// Whether the call that is being streamed is to one of the caller's tools.
    is_in_caller_call: bool,
}

impl AgentLoop {
    /// The loop for a request, or `None` if the engine has no tool to offer it.
    pub fn new(model: &Model, request: &RequestBuilder) -> Result<Option<Self>> {
        let chat = &request.input;
        let toolbox = model.toolbox().clone().merge(request.toolbox.clone());
        let agent = Agent::new(
            toolbox,
            request.web_search.clone(),
            model.tokenizer().clone(),
            model.context_length(),
        )?;
        // A caller's tool takes the place of the engine's of the same name.
        let mut engine_tools = agent.tools();
        engine_tools.retain(|tool| chat.tools.iter().all(|caller_tool| caller_tool.name != tool.name));
        if engine_tools.is_empty() || chat.tool_choice == ToolChoice::None || agent.toolbox.max_rounds() == 0
        {
            return Ok(None);
        }
        if request.sampling.n.is_some_and(|choices| choices > 1) {
            return Err(Error::argument(
                "n",
                "it must be 1 when the engine runs tools, or `tool_choice` must be `none`",
            ));
        }
        Ok(Some(Self {
            model: model.clone(),
            agent,
            request: request.clone().set_tools([&chat.tools[..], &engine_tools].concat()),
            caller_tools: chat.tools.clone(),
            first_query: first_query(request),
            content: String::new(),
        }))
    }

    /// The request as the model first sees it.
    pub fn request(&self) -> &RequestBuilder {
        &self.request
    }

    /// Whether the first round has to wait for a search.
    pub fn searches_first(&self) -> bool {
        self.first_query.is_some()
    }

    /// Starts the loop's thread, and returns the chunks of the whole answer. `first_round` has the chunks of the
    /// first round, if that has been submitted already.
    pub fn start(mut self, first_round: Option<ChunkReceiver>) -> Result<ChunkReceiver> {
        let (output, chunks) = flume::unbounded();
        let thread = std::thread::Builder::new().name("hanzo-tools".into()).stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            let last_chunk = catch_panic(Error::Internal, || self.run(first_round, &output));
            // Release the model before the caller hears of the end, so that the caller's handle is then the last.
            drop(self);
            let _ = output.send(last_chunk);
        });
        started.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        Ok(chunks)
    }

    /// Runs all the rounds. It sends every chunk but the last, which it returns.
    fn run(
        &mut self,
        mut first_round: Option<ChunkReceiver>,
        output: &ChunkSender,
    ) -> Result<GenerationChunk> {
        let max_tokens = self.request.sampling.max_tokens;
        let mut total_usage: Option<Usage> = None;
        let mut tool_rounds = 0;
        if let Some(query) = self.first_query.take() {
            let call = ToolCallResponse::new(new_call_id(), SEARCH_TOOL, json!({"query": query}));
            self.run_calls(Turn { engine_calls: vec![call], ..Turn::default() }, output);
            tool_rounds += 1;
        }
        loop {
            let may_run_tools = tool_rounds < self.agent.toolbox.max_rounds();
            if !may_run_tools {
                self.request.input.tools.clone_from(&self.caller_tools);
            }
            let chunks = match first_round.take() {
                Some(chunks) => chunks,
                None => self.model.begin_round(self.request.clone())?,
            };
            let (turn, mut last_chunk) = self.forward_round(&chunks, output)?;
            let (finish_reason, round_usage) =
                last_chunk.end.take().expect("a round's last chunk has its end");

            // The request's token limit is for all the rounds together.
            let usage = total_usage.map_or(round_usage, |earlier| earlier.add_round(round_usage));
            total_usage = Some(usage);
            let tokens_left = max_tokens.map(|max| max.saturating_sub(usage.completion_tokens));
            self.request.sampling.max_tokens = tokens_left;

            let awaits_engine_tools = finish_reason == FinishReason::ToolCalls && turn.caller_call_count == 0;
            if awaits_engine_tools && may_run_tools && tokens_left != Some(0) {
                let _ = output.send(Ok(GenerationChunk { stop_sequence: None, ..last_chunk }));
                self.run_calls(turn, output);
                tool_rounds += 1;
                continue;
            }
            let finish_reason = if awaits_engine_tools { FinishReason::Length } else { finish_reason };
            last_chunk.delta.citations = self.agent.citations(&self.content);
            return Ok(GenerationChunk { end: Some((finish_reason, usage)), ..last_chunk });
        }
    }

    /// Passes a round's chunks on to the caller, without the calls to the engine's tools. The last chunk is returned
    /// instead of sent.
    fn forward_round(
        &mut self,
        chunks: &ChunkReceiver,
        output: &ChunkSender,
    ) -> Result<(Turn, GenerationChunk)> {
        let mut turn = Turn::default();
        while !output.is_disconnected() {
            let mut chunk = match chunks.recv_timeout(CANCEL_POLL_INTERVAL) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            if let Some(text) = &chunk.delta.content {
                self.content += text;
            }
            turn.record(&mut chunk.delta, &self.caller_tools);
            if chunk.end.is_some() {
                return Ok((turn, chunk));
            }
            let _ = output.send(Ok(chunk));
        }
        Err(Error::Internal("the engine stopped".into()))
    }

    /// Runs a turn's calls in order, and adds the turn and their results to the chat.
    fn run_calls(&mut self, mut turn: Turn, output: &ChunkSender) {
        if self.content.ends_with(|last: char| !last.is_whitespace()) {
            self.content += ROUND_SEPARATOR;
            let mut delta = Delta::default();
            delta.content = Some(ROUND_SEPARATOR.into());
            send_delta(output, delta);
        }

        turn.engine_calls.truncate(MAX_CALLS_PER_ROUND);
        let mut message =
            Message::new(TextMessageRole::Assistant, turn.content).with_tool_calls(turn.engine_calls.clone());
        message.reasoning = turn.reasoning;
        let chat = &mut self.request.input;
        chat.push_completion(message);
        // Any forced call has now been made, so the model must be free to answer.
        chat.tool_choice = ToolChoice::Auto;

        let is_wanted = || !output.is_disconnected();
        for call in turn.engine_calls {
            if !is_wanted() {
                break;
            }
            let run = self.agent.run(call, &is_wanted);
            chat.messages
                .push(Message::new(TextMessageRole::Tool, &run.output).with_tool_call_id(&run.call.id));
            let mut delta = Delta::default();
            delta.tool_run = Some(run);
            send_delta(output, delta);
        }
    }
}

impl Turn {
    /// Adds a delta to the turn. The engine's calls are taken out of it, and the caller's are numbered again.
    fn record(&mut self, delta: &mut Delta, caller_tools: &[Tool]) {
        if let Some(text) = &delta.content {
            self.content += text;
        }
        if let Some(text) = &delta.reasoning_content {
            self.reasoning.get_or_insert_default().push_str(text);
        }
        for mut call in std::mem::take(&mut delta.tool_calls) {
            // Only the first fragment of a call has its name.
            if let Some(name) = &call.name {
                self.is_in_caller_call = caller_tools.iter().any(|tool| tool.name == *name);
                self.caller_call_count += usize::from(self.is_in_caller_call);
            }
            if self.is_in_caller_call {
                call.index = self.caller_call_count - 1;
                delta.tool_calls.push(call);
            } else {
                call.append_to(&mut self.engine_calls);
            }
        }
    }
}

/// The user's last message, if the request asks to search for that before the model says anything.
fn first_query(request: &RequestBuilder) -> Option<String> {
    let searches_first = request.web_search.as_ref()?.search_first;
    let message = request.input.messages.last()?;
    let is_question = message.role == "user" && !message.text.trim().is_empty();
    (searches_first && is_question).then(|| format!("{:.MAX_QUERY_CHARACTERS$}", message.text))
}

/// A caller that has left is noticed at the next wait, so a failure to send is ignored.
fn send_delta(output: &ChunkSender, delta: Delta) {
    let _ = output.send(Ok(GenerationChunk { delta, ..GenerationChunk::default() }));
}
