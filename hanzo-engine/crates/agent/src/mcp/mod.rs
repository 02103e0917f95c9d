//! Turns the tools of MCP servers into those of a toolbox.

mod config;
mod connection;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use config::McpClientConfig;
use connection::Connection;
use futures_util::future::join_all;
use hanzo_engine_core::background::in_background;
use hanzo_engine_core::{Error, Result, Tool};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::toolbox::ToolCallback;
use crate::{Toolbox, timeout_message};

/// The SDK closes a server's input, waits 3 s, asks it to end, waits 3 s more, and kills it.
const CLOSING_TIME: Duration = Duration::from_secs(8);
const MAX_NAME_BYTES: usize = 128;

/// The thread on which the connections live, so that the host needs no runtime. Dropping it ends the servers' processes.
struct Client {
    runtime: Handle,
    calls: Semaphore,
    thread: Option<(flume::Sender<()>, JoinHandle<()>)>,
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
pub fn connect(mut toolbox: Toolbox, config: &McpClientConfig) -> Result<Toolbox> {
    let connections = Vec::from_iter(config.servers.iter().cloned().map(Connection::new).map(Arc::new));
    let client = Client::start(connections.clone(), config.max_concurrent_calls);
    let client =
        Arc::new(client.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?);
    let listings =
        connections.iter().cloned().map(|own| client.runtime.spawn(async move { own.list_tools().await }));
    for (listing, connection) in pollster::block_on(join_all(listings)).into_iter().zip(&connections) {
        let server = &connection.server;
        let fault = |reason| Error::mcp_server(&server.name, reason);
        for theirs in listing.unwrap_or_else(|error| Err(error.to_string())).map_err(fault)? {
            let name = tool_name(&server.tool_prefix, &theirs.name);
            if toolbox.tool_names().contains(&&*name) {
                return Err(fault(format!(
                    "there is a tool named `{name}` already; give it a `tool_prefix`"
                )));
            }
            let tool = Tool::new(name)
                .with_description(theirs.description.unwrap_or_default())
                .with_parameters(Value::Object((*theirs.input_schema).clone()));
            let (client, connection) = (Arc::clone(&client), Arc::clone(connection));
            let handler = Arc::new(move |arguments, timeout| {
                client
                    .call(Arc::clone(&connection), theirs.name.to_string(), arguments, timeout)
                    .map_err(Into::into)
            });
            toolbox = toolbox.with_tool_callback(ToolCallback {
                tool,
                handler,
                timeout: server.timeout,
                mcp_server: Some(server.name.clone()),
            });
        }
    }
    Ok(toolbox)
}

fn tool_name(prefix: &str, name: &str) -> String {
    let whole = if prefix.is_empty() { name.into() } else { format!("{prefix}_{name}") };
    let plain =
        |character: char| if character.is_ascii_alphanumeric() || character == '-' { character } else { '_' };
    whole.chars().take(MAX_NAME_BYTES).map(plain).collect()
}

impl Client {
    fn start(connections: Vec<Arc<Connection>>, max_calls: usize) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), flume::bounded(0));
        let thread = std::thread::Builder::new().name("hanzo-mcp".into()).spawn(move || {
            runtime.block_on(async {
                let _ = stopped.recv_async().await;
                join_all(connections.iter().map(|connection| connection.close())).await;
                let started = Instant::now();
                while runtime.metrics().num_alive_tasks() > 0 && started.elapsed() < CLOSING_TIME {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, calls: Semaphore::new(max_calls), thread: Some((stop, thread)) })
    }

    fn call(
        &self,
        connection: Arc<Connection>,
        tool: String,
        arguments: Value,
        timeout: Duration,
    ) -> Result<String, String> {
        let (started, _place) = (Instant::now(), pollster::block_on(self.calls.acquire()));
        let left = timeout.checked_sub(started.elapsed()).ok_or_else(|| timeout_message(timeout))?;
        let call = async move { tokio::time::timeout(left, connection.call(tool, arguments)).await };
        let outcome = pollster::block_on(self.runtime.spawn(call)).map_err(|error| error.to_string())?;
        outcome.unwrap_or_else(|_| Err(timeout_message(timeout)))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
