//! Runs the tool calls of one request.

use hanzo_engine_core::{Citation, Error, Result, Source, Tool, ToolCallResponse, ToolRun};
use hanzo_engine_text::Tokenizer;
use serde_json::{Value, json};

use crate::sources::{Quote, Sources};
use crate::timeout::{panic_to_error, run_with_timeout};
use crate::toolbox::ToolCallback;
use crate::{Toolbox, WebSearchOptions};

/// The name under which a model is offered web search.
pub const SEARCH_TOOL: &str = "web_search";
const TRUNCATION_NOTICE: &str = "\n[The rest was cut, because it is too long.]";
/// More bytes than a token of ordinary text has. It bounds how much of a long result is tokenized.
const MAX_BYTES_PER_TOKEN: usize = 16;
const MAX_RESULT_BYTES: usize = 1 << 20;

pub struct Agent {
    pub toolbox: Toolbox,
    /// Present if the request asked for web search.
    search: Option<WebSearchOptions>,
    search_count: usize,
    sources: Sources,
    tokenizer: Tokenizer,
    /// The limit on one result, which is a quarter of the context.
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
            search_count: 0,
            sources: Sources::default(),
            tokenizer,
            max_result_tokens: context_length / 4,
        })
    }

    /// The tools to offer the model. Web search takes the place of a callback of the same name.
    pub fn tools(&self) -> Vec<Tool> {
        let callbacks = self.toolbox.tools.iter().map(|callback| &callback.tool);
        let mut tools: Vec<_> = callbacks.filter(|tool| !self.is_search(&tool.name)).cloned().collect();
        if self.search.is_some() {
            tools.push(search_tool());
        }
        tools
    }

    /// The pages that `answer` cites, of those that searches have found.
    pub fn citations(&self, answer: &str) -> Vec<Citation> {
        self.sources.cited_in(answer)
    }

    /// Runs one call. Any failure becomes the output, and it gives up early once `is_wanted` says no.
    pub fn run(&mut self, call: ToolCallResponse, is_wanted: &dyn Fn() -> bool) -> ToolRun {
        let name = &call.function.name;
        let callback = self.toolbox.tools.iter().find(|callback| callback.tool.name == *name).cloned();
        let mcp_server = callback.as_ref().and_then(|callback| callback.mcp_server.clone());

        let mut pages = Vec::new();
        let outcome = self.approved_arguments(&call).and_then(|arguments| match callback {
            Some(callback) if !self.is_search(name) => self.run_callback(callback, arguments, is_wanted),
            _ => self.run_search(&arguments, &mut pages, is_wanted),
        });
        let is_error = outcome.is_err();
        // Chat templates have no flag for a failed call, so only the text can tell the model.
        let output = outcome.unwrap_or_else(|reason| self.truncate_result(format!("Error: {reason}")));
        tracing::debug!(target: "hanzo_engine", name, is_error, "tool ran");
        let sources = self.is_search(name).then_some(pages);
        ToolRun::new(call, output, is_error, mcp_server, sources)
    }

    fn is_search(&self, name: &str) -> bool {
        self.search.is_some() && name == SEARCH_TOOL
    }

    /// The call's arguments, if it names a tool, is well formed, and every approval hook allows it.
    fn approved_arguments(&self, call: &ToolCallResponse) -> Result<Value, String> {
        let name = &call.function.name;
        let known_names: Vec<_> = self.tools().into_iter().map(|tool| tool.name).collect();
        if !known_names.contains(name) {
            return Err(format!("there is no tool `{name}`; there are {}", known_names.join(", ")));
        }
        let text = call.function.arguments.trim();
        let arguments = match serde_json::from_str(text) {
            Ok(object @ Value::Object(_)) => object,
            _ if text.is_empty() => json!({}),
            _ => return Err("the arguments must be a JSON object".into()),
        };
        for approve in &self.toolbox.approvals {
            panic_to_error(|| approve(call).map_err(|error| error.to_string()))
                .map_err(|reason| format!("the call was refused: {reason}"))?;
        }
        Ok(arguments)
    }

    fn run_callback(
        &self,
        callback: ToolCallback,
        arguments: Value,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<String, String> {
        let timeout = callback.timeout.unwrap_or(self.toolbox.timeout());
        let work = move || (callback.handler)(arguments, timeout).map_err(|error| error.to_string());
        let output = run_with_timeout(timeout, is_wanted, work)?;
        Ok(self.truncate_result(output))
    }

    /// Returns the text for the model, and adds the pages that it quotes to `pages`.
    fn run_search(
        &mut self,
        arguments: &Value,
        pages: &mut Vec<Source>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<String, String> {
        let query = arguments["query"].as_str().unwrap_or_default();
        if query.trim().is_empty() {
            return Err("`query` must be the text to search for".into());
        }
        self.search_count += 1;
        let max_searches = self.search.as_ref().and_then(|options| options.max_searches);
        if max_searches.is_some_and(|max| self.search_count > max) {
            return Err("no more searches are allowed".into());
        }
        let quotes = self.find_quotes(query.into(), is_wanted)?;
        pages.extend(quotes.iter().map(|quote| quote.source.clone()));
        Ok(self.sources.format_quotes(quotes))
    }

    #[cfg(feature = "search")]
    fn find_quotes(&self, query: String, is_wanted: &dyn Fn() -> bool) -> Result<Vec<Quote>, String> {
        let provider = self.toolbox.search.clone().ok_or("search is off")?;
        let options = self.search.clone().ok_or("search is off")?;
        let tokenizer = self.tokenizer.clone();
        let max_tokens = self.max_result_tokens;
        let work = move || crate::search::find_quotes(&query, &provider, &options, &tokenizer, max_tokens);
        run_with_timeout(self.toolbox.timeout(), is_wanted, work)
    }

    #[cfg(not(feature = "search"))]
    fn find_quotes(&self, _: String, _: &dyn Fn() -> bool) -> Result<Vec<Quote>, String> {
        Err("this build lacks the `search` feature".into())
    }

    /// Cuts a result that would crowd the rest of the chat out of the context.
    fn truncate_result(&self, mut text: String) -> String {
        let max_bytes = self.max_result_tokens.saturating_mul(MAX_BYTES_PER_TOKEN).min(MAX_RESULT_BYTES);
        let mut kept_len = text.floor_char_boundary(max_bytes);
        let tokens = self.tokenizer.encode_plain(&text[..kept_len]).unwrap_or_default();
        if tokens.len() > self.max_result_tokens {
            let kept_tokens = &tokens[..self.max_result_tokens];
            kept_len = kept_tokens.iter().map(|&token| self.tokenizer.token_bytes(token).len()).sum();
        }
        if kept_len < text.len() {
            text.truncate(text.floor_char_boundary(kept_len));
            text += TRUNCATION_NOTICE;
        }
        text
    }
}

fn search_tool() -> Tool {
    let parameters =
        json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
    Tool::new(SEARCH_TOOL)
        .with_description("Searches the web, and quotes the best pages")
        .with_parameters(parameters)
}
