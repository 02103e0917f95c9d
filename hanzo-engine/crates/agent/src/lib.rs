//! The tools that the engine runs for a model: callbacks, MCP servers and web search.
//!
//! A [`Toolbox`] holds them. MCP servers' tools join it as ordinary callbacks. For each request an [`Agent`] runs the
//! calls that the model makes, and turns every outcome, even a panic or a timeout, into text for the model.
//!
//! The loop that alternates between the model and its tools needs the engine, so it is in the frontend crate.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod agent;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "search")]
mod search;
mod sources;
mod timeout;
mod toolbox;
mod web_search;

pub use agent::{Agent, SEARCH_TOOL};
use hanzo_engine_core::Result;
#[cfg(feature = "mcp")]
pub use mcp::McpClientConfig;
pub use timeout::CANCEL_POLL_INTERVAL;
pub use toolbox::{ToolError, Toolbox};
pub use web_search::{SearchResult, WebSearch, WebSearchOptions};

/// The tools that a model is loaded with, before any MCP server has been started.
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

    /// Starts the MCP servers, and returns the toolbox with their tools added.
    pub fn connect(&self) -> Result<Toolbox> {
        let toolbox = self.toolbox.clone();
        #[cfg(feature = "mcp")]
        let toolbox = self.mcp_servers.iter().try_fold(toolbox, mcp::connect)?;
        Ok(toolbox)
    }
}
