//! Runs the tools of one request: callbacks, those of MCP servers, and web search.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "search")]
mod search;
mod sources;
mod toolbox;
mod web_search;

use std::time::{Duration, Instant};

use flume::RecvTimeoutError;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Citation, Error, Result, Tool, ToolCallResponse, ToolRun};
use hanzo_engine_text::Tokenizer;
#[cfg(feature = "mcp")]
pub use mcp::McpClientConfig;
use serde_json::{Value, json};
use sources::Sources;
pub use toolbox::{ToolError, Toolbox};
pub use web_search::{SearchResult, WebSearch, WebSearchOptions};

pub const SEARCH_TOOL: &str = "web_search";
/// How often a wait looks at whether its request has been cancelled.
pub const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const CUT: &str = "\n[The rest was cut, because it is too long.]";
/// More bytes than a token of ordinary text has.
const TOKEN_BYTES: usize = 16;

/// The tools that a builder has been told of.
#[derive(Clone, Debug, Default)]
pub struct ToolConfig {
    pub toolbox: Toolbox,
    #[cfg(feature = "mcp")]
    pub mcp_servers: Vec<McpClientConfig>,
}

impl ToolConfig {
    pub fn is_empty(&self) -> bool {
        #[cfg(feature = "mcp")]
        if !self.mcp_servers.is_empty() {
            return false;
        }
        self.toolbox.tools.is_empty() && self.toolbox.search.is_none()
    }

    pub fn connect(&self) -> Result<Toolbox> {
        let toolbox = self.toolbox.clone();
        #[cfg(feature = "mcp")]
        let toolbox = self.mcp_servers.iter().try_fold(toolbox, mcp::connect)?;
        Ok(toolbox)
    }
}

pub struct Agent {
    pub toolbox: Toolbox,
    search: Option<WebSearchOptions>,
    searches: usize,
    sources: Sources,
    tokenizer: Tokenizer,
    /// The most tokens of a result.
    max_result_tokens: usize,
}

impl Agent {
    pub fn new(
        toolbox: Toolbox,
        search: Option<WebSearchOptions>,
        tokenizer: Tokenizer,
        context_length: usize,
    ) -> Result<Self> {
        if search.is_some() && toolbox.search.is_none() {
            let reason = "no search provider has been named (`--search`, `with_search`)";
            return Err(Error::argument("web_search_options", reason));
        }
        if search.is_some() && cfg!(not(feature = "search")) {
            return Err(Error::Unsupported("this build lacks the `search` feature".into()));
        }
        Ok(Self {
            toolbox,
            search,
            searches: 0,
            sources: Sources::default(),
            tokenizer,
            max_result_tokens: context_length / 4,
        })
    }

    pub fn tools(&self) -> Vec<Tool> {
        let search = self.search.as_ref().map(|_| {
            let query =
                json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
            Tool::new(SEARCH_TOOL)
                .with_description("Searches the web, and quotes the best pages")
                .with_parameters(query)
        });
        let callbacks = self.toolbox.tools.iter().map(|callable| callable.tool.clone());
        callbacks.filter(|tool| !self.is_search(&tool.name)).chain(search).collect()
    }

    pub fn citations(&self, answer: &str) -> Vec<Citation> {
        self.sources.cited_in(answer)
    }

    fn is_search(&self, name: &str) -> bool {
        self.search.is_some() && name == SEARCH_TOOL
    }

    /// Whatever goes wrong becomes the output. It gives up early once `is_wanted` says no.
    pub fn run(&mut self, call: ToolCallResponse, is_wanted: &dyn Fn() -> bool) -> ToolRun {
        let (name, mut sources) = (&call.function.name, Vec::new());
        let callable = self.toolbox.tools.iter().find(|callable| callable.tool.name == *name).cloned();
        let server = callable.as_ref().and_then(|callable| callable.mcp_server.clone());
        let outcome = self.approved_arguments(&call).and_then(|arguments| match callable {
            Some(callable) if !self.is_search(name) => {
                let timeout = callable.timeout.unwrap_or(self.toolbox.timeout());
                let work = move || (callable.handler)(arguments, timeout).map_err(|error| error.to_string());
                run_with_timeout(timeout, is_wanted, work)
            }
            _ => self.search(&arguments, is_wanted).map(|quotes| {
                sources.extend(quotes.iter().map(|(source, _)| source.clone()));
                self.sources.present(quotes)
            }),
        });
        let is_error = outcome.is_err();
        let output = match outcome {
            // A search keeps to its own budget.
            Ok(output) if self.is_search(name) => output,
            outcome => self.truncate_result(outcome.unwrap_or_else(|reason| format!("Error: {reason}"))),
        };
        tracing::debug!(target: "hanzo_engine", name, is_error, "tool ran");
        let sources = self.is_search(name).then_some(sources);
        ToolRun::new(call, output, is_error, server, sources)
    }

    /// The arguments of a call that may run.
    fn approved_arguments(&self, call: &ToolCallResponse) -> Result<Value, String> {
        let (name, text) = (&call.function.name, call.function.arguments.trim());
        let names = Vec::from_iter(self.tools().into_iter().map(|tool| tool.name));
        if !names.contains(name) {
            return Err(format!("there is no tool `{name}`; there are {}", names.join(", ")));
        }
        let arguments = match serde_json::from_str(if text.is_empty() { "{}" } else { text }) {
            Ok(object @ Value::Object(_)) => object,
            _ => return Err("the arguments must be a JSON object".into()),
        };
        for approve in &self.toolbox.approvals {
            without_panics(|| approve(call).map_err(|error| error.to_string()))
                .map_err(|reason| format!("the call was refused: {reason}"))?;
        }
        Ok(arguments)
    }

    fn search(
        &mut self,
        arguments: &Value,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<sources::Quote>, String> {
        let query = arguments["query"].as_str().filter(|query| !query.trim().is_empty());
        let query = query.ok_or("`query` must be the text to search for")?.to_owned();
        let (provider, options) =
            self.toolbox.search.clone().zip(self.search.clone()).ok_or("search is off")?;
        self.searches += 1;
        if options.max_searches.is_some_and(|most| self.searches > most) {
            return Err("no more searches are allowed".into());
        }
        let (tokenizer, room) = (self.tokenizer.clone(), self.max_result_tokens);
        run_with_timeout(self.toolbox.timeout(), is_wanted, move || {
            #[cfg(feature = "search")]
            return search::quotes(&query, &provider, &options, &tokenizer, room);
            #[cfg(not(feature = "search"))]
            unreachable!("{:?} is refused with its request", (query, provider, options, tokenizer, room))
        })
    }

    /// Cuts a result that would crowd the rest of the chat out.
    fn truncate_result(&self, mut text: String) -> String {
        let start = &text
            [..text.floor_char_boundary(self.max_result_tokens.saturating_mul(TOKEN_BYTES).min(1 << 20))];
        let tokens = self.tokenizer.encode_plain(start).unwrap_or_default();
        let len = match tokens.get(..self.max_result_tokens).filter(|kept| kept.len() < tokens.len()) {
            Some(kept) => kept.iter().map(|&token| self.tokenizer.bytes(token).len()).sum(),
            None => start.len(),
        };
        if len < text.len() {
            text.replace_range(text.floor_char_boundary(len).., CUT);
        }
        text
    }
}

fn without_panics<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_panic(Error::Unsupported, || Ok(work()))
        .unwrap_or_else(|panic| Err(format!("it panicked: {panic}")))
}

/// Runs `work` on a thread of its own, which is left behind if it is late.
fn run_with_timeout<T: Send + 'static>(
    timeout: Duration,
    is_wanted: &dyn Fn() -> bool,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let ((sender, outcome), started) = (flume::bounded(1), Instant::now());
    let thread = std::thread::Builder::new().name("hanzo-tool".into());
    thread.spawn(move || _ = sender.send(without_panics(work))).map_err(|error| error.to_string())?;
    while let Some(left) = timeout.checked_sub(started.elapsed()).filter(|_| is_wanted()) {
        match outcome.recv_timeout(left.min(CANCEL_POLL_INTERVAL)) {
            Err(RecvTimeoutError::Timeout) => {}
            outcome => return outcome.map_err(|error| error.to_string())?,
        }
    }
    Err(timeout_message(timeout))
}

fn timeout_message(timeout: Duration) -> String {
    format!("it gave no answer within {} s", timeout.as_secs_f32())
}
