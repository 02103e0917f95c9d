//! The tools that the engine runs for a model. The command line gives those to its server, and not to one model.

#[cfg(feature = "mcp")]
use hanzo_engine_agent::McpClientConfig;
use hanzo_engine_agent::{ToolError, Toolbox, WebSearch};
use hanzo_engine_core::Tool;
use serde::de::DeserializeOwned;

use super::{LoadOption, ValueKind};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

pub(super) const OPTIONS: &[LoadOption] = &[
    #[cfg(feature = "mcp")]
    LoadOption::new(
        "mcp_client_config",
        "with_mcp_client",
        ValueKind::Custom(|builder, servers| {
            let config = match servers.as_str() {
                Some(path) => McpClientConfig::from_path(path)?,
                None => servers.to_string().parse()?,
            };
            Ok(builder.with_mcp_client(config))
        }),
        "MCP servers whose tools the engine runs for the model: a JSON file, or its contents",
    )
    .no_toml()
    .python_type("StrPath | Mapping[str, Any]"),
    LoadOption::new(
        "search",
        "with_search",
        ValueKind::Parsed(|builder, text| Ok(builder.with_search(text.parse()?))),
        "The provider of web searches: searxng:URL, or brave with its key in BRAVE_API_KEY",
    )
    .no_toml(),
];

impl<Kind: Expects> Builder<Kind> {
    /// Offers these tools in every chat, and runs them when the model calls them.
    pub fn with_toolbox(mut self, toolbox: Toolbox) -> Self {
        self.config.tools.toolbox = self.config.tools.toolbox.merge(toolbox);
        self
    }

    /// Like [`with_toolbox`](Self::with_toolbox), for one tool. See [`Toolbox::with_callback`].
    pub fn with_tool_callback<Arguments: DeserializeOwned>(
        self,
        tool: Tool,
        callback: impl Fn(Arguments) -> Result<String, ToolError> + Send + Sync + 'static,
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
        self.config.tools.mcp_servers.push(config);
        self
    }
}
