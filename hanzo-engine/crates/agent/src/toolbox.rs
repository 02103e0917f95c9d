//! The set of tools that the engine runs itself, with the limits on running them.

use std::sync::Arc;
use std::time::Duration;

use hanzo_engine_core::{Tool, ToolCallResponse};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::WebSearch;

const DEFAULT_MAX_ROUNDS: usize = 8;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a tool failed. The model is told, and goes on.
pub type ToolError = Box<dyn std::error::Error + Send + Sync>;

/// Takes a call's arguments, and how long its result will be waited for.
type ToolHandler = dyn Fn(Value, Duration) -> Result<String, ToolError> + Send + Sync;
type ApprovalHook = dyn Fn(&ToolCallResponse) -> Result<(), ToolError> + Send + Sync;

/// Tools that the engine calls for the model, giving it each result until it answers.
///
/// Give one to a builder for all requests, or to a request. Calls run in order, off the engine's thread,
/// so a tool may use the same model.
#[derive(Clone, Default)]
#[must_use]
pub struct Toolbox {
    pub(crate) tools: Vec<ToolCallback>,
    pub(crate) approvals: Vec<Arc<ApprovalHook>>,
    #[doc(hidden)]
    pub search: Option<WebSearch>,
    max_rounds: Option<usize>,
    timeout: Option<Duration>,
}

/// A tool and the code that runs it.
#[derive(Clone)]
pub(crate) struct ToolCallback {
    pub tool: Tool,
    pub handler: Arc<ToolHandler>,
    /// Overrides the toolbox's timeout.
    pub timeout: Option<Duration>,
    /// The name of the MCP server that the tool is from.
    pub mcp_server: Option<String>,
}

impl Toolbox {
    /// A toolbox with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tool, or replaces the one of its name. `callback` gets the arguments as a `serde_json::Value`,
    /// or as any type that they deserialize to.
    pub fn with_callback<Arguments: DeserializeOwned>(
        self,
        tool: Tool,
        callback: impl Fn(Arguments) -> Result<String, ToolError> + Send + Sync + 'static,
    ) -> Self {
        let handler = move |arguments: Value, _| match serde_path_to_error::deserialize(arguments) {
            Ok(arguments) => callback(arguments),
            Err(error) => Err(format!("the arguments do not fit: {error}").into()),
        };
        self.with_tool_callback(ToolCallback {
            tool,
            handler: Arc::new(handler),
            timeout: None,
            mcp_server: None,
        })
    }

    /// Shows `approve` each call before it runs, with no time limit. An error vetoes the call, and the model is
    /// told why.
    pub fn with_approval(
        mut self,
        approve: impl Fn(&ToolCallResponse) -> Result<(), ToolError> + Send + Sync + 'static,
    ) -> Self {
        self.approvals.push(Arc::new(approve));
        self
    }

    /// Lets the requests that have [`WebSearchOptions`](crate::WebSearchOptions) search the web.
    pub fn with_search(self, search: WebSearch) -> Self {
        Self { search: Some(search), ..self }
    }

    /// Sets how many times the model may call tools before it must answer without them. The default is 8.
    pub fn with_max_rounds(self, rounds: usize) -> Self {
        Self { max_rounds: Some(rounds), ..self }
    }

    /// Sets how long a call may take. The default is 30 seconds. A callback that is late is left to finish,
    /// and its result is dropped.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The names of its tools, in the order in which the model is shown them.
    pub fn tool_names(&self) -> Vec<&str> {
        self.tools.iter().map(|callback| &*callback.tool.name).collect()
    }

    pub(crate) fn with_tool_callback(mut self, callback: ToolCallback) -> Self {
        self.tools.retain(|known| known.tool.name != callback.tool.name);
        self.tools.push(callback);
        self
    }

    /// The tools of both. Where both have a setting or a tool's name, `later` wins. A call needs the approval of both.
    #[doc(hidden)]
    pub fn merge(self, later: Self) -> Self {
        let settings = Self {
            tools: self.tools,
            approvals: [self.approvals, later.approvals].concat(),
            search: later.search.or(self.search),
            max_rounds: later.max_rounds.or(self.max_rounds),
            timeout: later.timeout.or(self.timeout),
        };
        later.tools.into_iter().fold(settings, Self::with_tool_callback)
    }

    #[doc(hidden)]
    pub fn max_rounds(&self) -> usize {
        self.max_rounds.unwrap_or(DEFAULT_MAX_ROUNDS)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

impl std::fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Toolbox").field("tools", &self.tool_names()).finish_non_exhaustive()
    }
}
