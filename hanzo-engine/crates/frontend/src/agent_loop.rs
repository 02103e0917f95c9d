//! The tool loop: the model calls, the engine runs the calls, and the model goes on. The caller sees one answer.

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

/// A small model can go on calling for ever.
const MAX_CALLS_IN_A_ROUND: usize = 32;

type Pieces = Receiver<Result<GenerationChunk>>;

pub(crate) struct AgentLoop {
    model: Model,
    agent: Agent,
    /// With the engine's tools after the caller's.
    request: RequestBuilder,
    callers_tools: Vec<Tool>,
    first_query: Option<String>,
    content: String,
    usage: Option<Usage>,
}

/// What the model said in one round.
#[derive(Default)]
struct Turn {
    content: String,
    reasoning: Option<String>,
    /// Those for the engine to run.
    calls: Vec<ToolCallResponse>,
    /// How many are the caller's, and whether the latest is.
    passed_on: usize,
    is_passing_on: bool,
}

impl AgentLoop {
    /// `None` if the engine has no tool to offer.
    pub fn new(model: &Model, request: &RequestBuilder) -> Result<Option<Self>> {
        let chat = &request.input;
        let toolbox = model.toolbox().clone().merge(request.toolbox.clone());
        let agent = Agent::new(
            toolbox,
            request.web_search.clone(),
            model.tokenizer().clone(),
            model.context_length(),
        )?;
        let mut tools = agent.tools();
        tools.retain(|tool| chat.tools.iter().all(|callers| callers.name != tool.name));
        if tools.is_empty() || chat.tool_choice == ToolChoice::None || agent.toolbox.max_rounds() == 0 {
            return Ok(None);
        }
        if request.sampling.n.is_some_and(|choices| choices > 1) {
            return Err(Error::argument(
                "n",
                "it must be 1 when the engine runs tools, or `tool_choice` must be `none`",
            ));
        }
        let asked = chat.messages.last().filter(|last| last.role == "user" && !last.text.trim().is_empty());
        let searches_first = request.web_search.as_ref().is_some_and(|options| options.search_first);
        Ok(Some(Self {
            model: model.clone(),
            agent,
            request: request.clone().set_tools([&chat.tools[..], &tools].concat()),
            callers_tools: chat.tools.clone(),
            first_query: asked.filter(|_| searches_first).map(|asked| format!("{:.400}", asked.text)),
            content: String::new(),
            usage: None,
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

    /// Goes on from `first`, the pieces of the first round if that has begun, on a thread of its own.
    pub fn start(mut self, first: Option<Pieces>) -> Result<Pieces> {
        let (output, pieces) = flume::unbounded();
        let thread = std::thread::Builder::new().name("hanzo-tools".into()).stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            let last = catch_panic(Error::Internal, || self.run(first, &output));
            // Before the caller hears of the end, so that it then has the last handle on the model.
            drop(self);
            let _ = output.send(last);
        });
        started.map(|_| pieces).map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))
    }

    /// Sends every piece but the last.
    fn run(
        &mut self,
        mut pieces: Option<Pieces>,
        output: &Sender<Result<GenerationChunk>>,
    ) -> Result<GenerationChunk> {
        let (mut rounds, limit) = (0, self.request.sampling.max_tokens);
        if let Some(query) = self.first_query.take() {
            let call = ToolCallResponse::new(new_call_id(), SEARCH_TOOL, json!({"query": query}));
            self.answer(Turn { calls: vec![call], ..Turn::default() }, output);
            rounds += 1;
        }
        loop {
            let is_last = rounds >= self.agent.toolbox.max_rounds();
            if is_last {
                self.request.input.tools.clone_from(&self.callers_tools);
            }
            let current = pieces.take().map_or_else(|| self.model.begin_round(self.request.clone()), Ok)?;
            let (turn, mut last) = self.follow(&current, output)?;
            let Some((mut reason, own)) = last.end.take() else { unreachable!("a round ends with a reason") };
            let usage = *self.usage.insert(self.usage.map_or(own, |earlier| earlier.add_round(own)));
            self.request.sampling.max_tokens =
                limit.map(|limit| limit.saturating_sub(usage.completion_tokens));
            if reason == FinishReason::ToolCalls && turn.passed_on == 0 {
                if !is_last && self.request.sampling.max_tokens != Some(0) {
                    let _ = output.send(Ok(GenerationChunk { stop_sequence: None, ..last }));
                    self.answer(turn, output);
                    rounds += 1;
                    continue;
                }
                reason = FinishReason::Length;
            }
            last.delta.citations = self.agent.citations(&self.content);
            return Ok(GenerationChunk { end: Some((reason, usage)), ..last });
        }
    }

    /// Passes a round's pieces on without the engine's calls, and returns the last.
    fn follow(
        &mut self,
        pieces: &Pieces,
        output: &Sender<Result<GenerationChunk>>,
    ) -> Result<(Turn, GenerationChunk)> {
        let mut turn = Turn::default();
        while !output.is_disconnected() {
            let mut piece = match pieces.recv_timeout(CANCEL_POLL_INTERVAL) {
                Ok(piece) => piece?,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            self.content.extend(piece.delta.content.clone());
            turn.content.extend(piece.delta.content.clone());
            if let Some(text) = &piece.delta.reasoning_content {
                turn.reasoning.get_or_insert_default().push_str(text);
            }
            for mut call in std::mem::take(&mut piece.delta.tool_calls) {
                if let Some(name) = &call.name {
                    turn.is_passing_on = self.callers_tools.iter().any(|tool| tool.name == *name);
                    turn.passed_on += usize::from(turn.is_passing_on);
                }
                if turn.is_passing_on {
                    call.index = turn.passed_on - 1;
                    piece.delta.tool_calls.push(call);
                } else {
                    call.append_to(&mut turn.calls);
                }
            }
            if piece.end.is_some() {
                return Ok((turn, piece));
            }
            let _ = output.send(Ok(piece));
        }
        Err(Error::Internal("the engine stopped".into()))
    }

    /// Runs a turn's calls, and adds them and their results to the chat.
    fn answer(&mut self, mut turn: Turn, output: &Sender<Result<GenerationChunk>>) {
        let send = |delta| _ = output.send(Ok(GenerationChunk { delta, ..GenerationChunk::default() }));
        if self.content.ends_with(|last: char| !last.is_whitespace()) {
            self.content += "\n\n";
            let mut gap = Delta::default();
            gap.content = Some("\n\n".into());
            send(gap);
        }
        turn.calls.truncate(MAX_CALLS_IN_A_ROUND);
        let (chat, is_wanted) = (&mut self.request.input, || !output.is_disconnected());
        let mut said =
            Message::new(TextMessageRole::Assistant, turn.content).with_tool_calls(turn.calls.clone());
        said.reasoning = turn.reasoning;
        chat.push_completion(said);
        chat.tool_choice = ToolChoice::Auto;
        for call in turn.calls.into_iter().take_while(|_| is_wanted()) {
            let run = self.agent.run(call, &is_wanted);
            chat.messages
                .push(Message::new(TextMessageRole::Tool, &run.output).with_tool_call_id(&run.call.id));
            let mut report = Delta::default();
            report.tool_run = Some(run);
            send(report);
        }
    }
}
