//! The tools that the engine runs, as flags and as the `[tools]` table.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use hanzo_engine::{McpClientConfig, Toolbox, WebSearch};
use serde::Deserialize;

use crate::cli::values::{parsed, set};

#[derive(clap::Args, Default, Deserialize)]
#[command(next_help_heading = "Tools")]
#[serde(default, deny_unknown_fields)]
pub struct ToolSettings {
    /// A JSON file of MCP servers, whose tools the engine runs for the model
    #[arg(long, alias = "mcp-config", value_name = "FILE")]
    pub mcp_client_config: Option<PathBuf>,
    /// Search the web with searxng:URL, or with brave, whose key is in $BRAVE_API_KEY
    #[arg(long, value_name = "PROVIDER")]
    #[serde(deserialize_with = "parsed")]
    pub search: Option<WebSearch>,
    /// Times that the model may call those tools before it must answer [default: 8]
    #[arg(long, value_name = "COUNT")]
    max_tool_rounds: Option<usize>,
    /// Seconds that a call may take [default: 30]
    #[arg(long, value_name = "SECONDS")]
    tool_timeout: Option<f64>,
}

impl ToolSettings {
    /// Starts the MCP servers. `private_urls` lets a search fetch pages from private addresses.
    pub fn start(&self, private_urls: bool) -> Result<Toolbox> {
        ensure!(
            self.tool_timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= 86_400.0),
            "tool_timeout must be above 0 and at most a day"
        );
        let search =
            self.search.clone().map(|search| if private_urls { search.with_private_urls() } else { search });
        let mut toolbox = set(Toolbox::new(), search, Toolbox::with_search);
        toolbox = set(toolbox, self.max_tool_rounds, Toolbox::with_max_rounds);
        toolbox = set(toolbox, self.tool_timeout.map(Duration::from_secs_f64), Toolbox::with_timeout);
        let Some(path) = &self.mcp_client_config else { return Ok(toolbox) };
        let toolbox = toolbox.with_mcp_client_blocking(McpClientConfig::from_path(path)?)?;
        tracing::info!("the MCP servers offer: {}", toolbox.tool_names().join(", "));
        Ok(toolbox)
    }
}
