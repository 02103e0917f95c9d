//! The MCP client: connects to servers, and adds their tools to a [`Toolbox`] as callbacks.
//!
//! The SDK needs tokio, but the host need not have it. So the connections live on a thread with a runtime of its
//! own, and a callback blocks on a task that it spawns there.

mod config;
mod connection;
#[cfg(windows)]
mod windows;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use config::McpClientConfig;
use connection::Connection;
use futures_util::future::join_all;
use hanzo_engine_core::background::in_background;
use hanzo_engine_core::{Error, Result, Tool};
use rmcp::model::Tool as McpTool;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::Toolbox;
use crate::timeout::timeout_message;
use crate::toolbox::ToolCallback;

/// How long servers are given to end. The SDK closes a server's input, waits 3 s, asks it to end, waits 3 s more,
/// and kills it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_NAME_BYTES: usize = 128;

/// The runtime on which the connections live. Dropping it ends the servers' processes, and waits for that.
struct Client {
    runtime: Handle,
    /// One for each call that may run at once.
    call_permits: Semaphore,
    /// Dropping this tells the thread to shut down.
    keep_running: Option<flume::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Toolbox {
    /// Starts these servers and adds their tools, each named `SERVER_TOOL`. They end with the toolbox's last clone.
    pub async fn with_mcp_client(self, config: McpClientConfig) -> Result<Self> {
        in_background(move || connect(self, &config)).await
    }

    /// The blocking form of [`with_mcp_client`](Self::with_mcp_client).
    pub fn with_mcp_client_blocking(self, config: McpClientConfig) -> Result<Self> {
        pollster::block_on(self.with_mcp_client(config))
    }
}

/// Starts every server, and adds their tools as `PREFIX_NAME`.
pub(crate) fn connect(mut toolbox: Toolbox, config: &McpClientConfig) -> Result<Toolbox> {
    let connections: Vec<_> =
        config.servers.iter().map(|server| Arc::new(Connection::new(server.clone()))).collect();
    let client = Client::start(connections.clone(), config.max_concurrent_calls)
        .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
    let client = Arc::new(client);

    for (connection, listing) in connections.iter().zip(client.list_tools(&connections)) {
        let server_error = |reason| Error::mcp_server(&connection.server.name, reason);
        for mcp_tool in listing.map_err(server_error)? {
            let callback = callback_for(mcp_tool, Arc::clone(&client), Arc::clone(connection));
            let name = callback.tool.name.as_str();
            if toolbox.tool_names().contains(&name) {
                return Err(server_error(format!(
                    "there is a tool named `{name}` already; give it a `tool_prefix`"
                )));
            }
            toolbox = toolbox.with_tool_callback(callback);
        }
    }
    Ok(toolbox)
}

fn callback_for(mcp_tool: McpTool, client: Arc<Client>, connection: Arc<Connection>) -> ToolCallback {
    let server = &connection.server;
    let tool = Tool::new(prefixed_name(&server.tool_prefix, &mcp_tool.name))
        .with_description(mcp_tool.description.unwrap_or_default())
        .with_parameters(Value::Object((*mcp_tool.input_schema).clone()));
    ToolCallback {
        tool,
        timeout: server.timeout,
        mcp_server: Some(server.name.clone()),
        handler: Arc::new(move |arguments, timeout| {
            Ok(client.call(Arc::clone(&connection), mcp_tool.name.to_string(), arguments, timeout)?)
        }),
    }
}

/// `PREFIX_NAME`, cut to length, with `_` for each character that a tool's name should not have.
fn prefixed_name(prefix: &str, name: &str) -> String {
    let full_name = if prefix.is_empty() { name.into() } else { format!("{prefix}_{name}") };
    let sanitize =
        |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
    full_name.chars().take(MAX_NAME_BYTES).map(sanitize).collect()
}

impl Client {
    fn start(connections: Vec<Arc<Connection>>, max_concurrent_calls: usize) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (keep_running, shutdown_signal) = flume::bounded(0);
        let thread = std::thread::Builder::new().name("hanzo-mcp".into()).spawn(move || {
            runtime.block_on(async {
                let _ = shutdown_signal.recv_async().await;
                close_connections(&connections).await;
            });
            runtime.shutdown_background();
        })?;
        Ok(Self {
            runtime: handle,
            call_permits: Semaphore::new(max_concurrent_calls),
            keep_running: Some(keep_running),
            thread: Some(thread),
        })
    }

    /// Starts all the servers at once, and returns the tools of each.
    fn list_tools(&self, connections: &[Arc<Connection>]) -> Vec<Result<Vec<McpTool>, String>> {
        let spawn =
            |connection: Arc<Connection>| self.runtime.spawn(async move { connection.list_tools().await });
        let outcomes = pollster::block_on(join_all(connections.iter().cloned().map(spawn)));
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|error| Err(error.to_string()))).collect()
    }

    /// The wait for a permit counts against `timeout`.
    fn call(
        &self,
        connection: Arc<Connection>,
        tool: String,
        arguments: Value,
        timeout: Duration,
    ) -> Result<String, String> {
        let started = Instant::now();
        let _permit = pollster::block_on(self.call_permits.acquire());
        let remaining = timeout.checked_sub(started.elapsed()).ok_or_else(|| timeout_message(timeout))?;
        let call = async move { tokio::time::timeout(remaining, connection.call(tool, arguments)).await };
        let outcome = pollster::block_on(self.runtime.spawn(call)).map_err(|error| error.to_string())?;
        outcome.unwrap_or_else(|_| Err(timeout_message(timeout)))
    }
}

/// Closes each connection, and waits for the SDK's tasks that end the servers' processes.
async fn close_connections(connections: &[Arc<Connection>]) {
    join_all(connections.iter().map(|connection| connection.close())).await;
    let started = Instant::now();
    while Handle::current().metrics().num_alive_tasks() > 0 && started.elapsed() < SHUTDOWN_TIMEOUT {
        tokio::time::sleep(SHUTDOWN_POLL_INTERVAL).await;
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        drop(self.keep_running.take());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
