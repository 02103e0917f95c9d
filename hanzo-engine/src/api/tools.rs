//! A builder's options for the tools that the engine runs itself.

use serde::de::DeserializeOwned;

use super::Builder;
use super::builder::expects::sealed::Expects;
#[cfg(feature = "mcp")]
use crate::{McpClientConfig, Result};
use crate::{Tool, ToolError, Toolbox, WebSearch};

impl<Kind: Expects> Builder<Kind> {
    /// Offers these tools in every chat, and runs them when the model calls them.
    pub fn with_toolbox(mut self, toolbox: Toolbox) -> Self {
        self.options.tools.toolbox = self.options.tools.toolbox.and(toolbox);
        self
    }

    /// Does that for one tool. See [`Toolbox::with_callback`].
    pub fn with_tool_callback<Arguments: DeserializeOwned>(
        self,
        tool: Tool,
        callback: impl Fn(Arguments) -> std::result::Result<String, ToolError> + Send + Sync + 'static,
    ) -> Self {
        self.with_toolbox(Toolbox::new().with_callback(tool, callback))
    }

    /// See [`Toolbox::with_search`].
    pub fn with_search(self, search: WebSearch) -> Self {
        self.with_toolbox(Toolbox::new().with_search(search))
    }

    /// Starts these servers when the model is built, and offers their tools in every chat. They end with the model.
    #[cfg(feature = "mcp")]
    pub fn with_mcp_client(mut self, config: McpClientConfig) -> Self {
        self.options.tools.servers.push(config);
        self
    }
}

#[cfg(feature = "mcp")]
impl Toolbox {
    /// Starts these servers and adds their tools, each named `SERVER_TOOL`. They end with the toolbox's last clone.
    pub async fn with_mcp_client(self, config: McpClientConfig) -> Result<Self> {
        super::in_background(move || crate::agent::Equipment { toolbox: self, servers: vec![config] }.start())
            .await
    }

    /// The blocking form of [`with_mcp_client`](Self::with_mcp_client).
    pub fn with_mcp_client_blocking(self, config: McpClientConfig) -> Result<Self> {
        pollster::block_on(self.with_mcp_client(config))
    }
}
