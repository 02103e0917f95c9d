//! The connection to one MCP server, over stdio or streamable HTTP. After it breaks, the next call reopens it.

use std::collections::{BTreeMap, HashMap};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use hanzo_engine_core::http::innermost;
use reqwest::StatusCode;
use reqwest::redirect::Policy;
use rmcp::model::{
    CallToolRequestParams, ClientCapabilities, ClientConfig, ContentBlock, Implementation, ResourceContents,
};
use rmcp::service::RunningService;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, TokioChildProcess};
use rmcp::{RoleClient, ServiceError, ServiceExt};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, Command};
use tokio::sync::Mutex;

use super::config::{Server, ServerProcess, Transport};
#[cfg(windows)]
use super::windows;
use crate::timeout::timeout_message;

/// How long a server may take to start and list its tools. `npx` and `uvx` may have to download it first.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a server that has failed to start is given to finish its error message.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);
/// How much of the end of that message is kept.
const STDERR_TAIL_BYTES: usize = 1000;
const MAX_REDIRECTS: usize = 10;
/// A server gets only these of the process's variables, since the others may be secrets.
const INHERITED_VARIABLES: &str = "HOME LANG LOGNAME PATH SHELL TERM TMPDIR USER \
    APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE PROGRAMFILES SYSTEMDRIVE \
    SYSTEMROOT TEMP USERNAME USERPROFILE";

type Session = Arc<RunningService<RoleClient, ClientConfig>>;

pub(super) struct Connection {
    pub server: Server,
    session: Mutex<Option<Session>>,
}

impl Connection {
    pub fn new(server: Server) -> Self {
        Self { server, session: Mutex::default() }
    }

    pub async fn list_tools(&self) -> Result<Vec<rmcp::model::Tool>, String> {
        let listing = async { self.session().await?.list_all_tools().await.map_err(innermost) };
        tokio::time::timeout(START_TIMEOUT, listing)
            .await
            .unwrap_or_else(|_| Err(timeout_message(START_TIMEOUT)))
    }

    /// Calls a tool. A failed call is never retried, since it may have had its effect.
    pub async fn call(&self, tool: String, arguments: Value) -> Result<String, String> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let request = CallToolRequestParams::new(tool).with_arguments(arguments);
        let result = match self.session().await?.call_tool(request).await {
            Ok(result) => result,
            Err(ServiceError::McpError(error)) => return Err(error.message.into()),
            Err(error) => {
                self.close().await;
                return Err(format!(
                    "the server `{}` is not answering: {}",
                    self.server.name,
                    innermost(error)
                ));
            }
        };
        let text = match result.structured_content {
            Some(json) if result.content.is_empty() => json.to_string(),
            _ => result.content.into_iter().map(content_text).collect::<Vec<_>>().join("\n"),
        };
        if result.is_error == Some(true) { Err(text) } else { Ok(text) }
    }

    pub async fn close(&self) {
        self.session.lock().await.take();
    }

    /// The open session, or a new one if there is none.
    async fn session(&self) -> Result<Session, String> {
        let mut slot = self.session.lock().await;
        if let Some(session) = &*slot
            && !session.is_transport_closed()
        {
            return Ok(Arc::clone(session));
        }
        let session = match &self.server.transport {
            Transport::Http { url, headers } => open_http(url, headers).await?,
            Transport::Stdio(process) => open_stdio(process).await?,
        };
        *slot = Some(Arc::clone(&session));
        Ok(session)
    }
}

fn client_config() -> ClientConfig {
    let implementation = Implementation::new("hanzo-engine", env!("CARGO_PKG_VERSION"));
    ClientConfig::new(ClientCapabilities::default(), implementation)
}

async fn open_http(url: &str, headers: &BTreeMap<String, String>) -> Result<Session, String> {
    let mut parsed_headers = HashMap::new();
    for (name, value) in headers {
        let (Ok(parsed_name), Ok(parsed_value)) = (name.parse(), value.parse()) else {
            return Err(format!("its header `{name}` cannot be sent"));
        };
        parsed_headers.insert(parsed_name, parsed_value);
    }
    let config = StreamableHttpClientTransportConfig::with_uri(url).custom_headers(parsed_headers);
    let transport = StreamableHttpClientTransport::with_client(http_client()?, config);
    client_config().serve(transport).await.map(Arc::new).map_err(innermost)
}

async fn open_stdio(process: &ServerProcess) -> Result<Session, String> {
    let inherited = INHERITED_VARIABLES.split(' ').filter_map(|name| Some((name, std::env::var_os(name)?)));
    #[cfg(windows)]
    let mut command = Command::new(windows::find_program(process));
    #[cfg(not(windows))]
    let mut command = Command::new(&process.command);
    command.args(&process.args).env_clear().envs(inherited).envs(&process.env).kill_on_drop(true);
    if let Some(folder) = &process.cwd {
        command.current_dir(folder);
    }
    #[cfg(target_os = "linux")]
    kill_when_this_thread_ends(&mut command);
    #[cfg(windows)]
    let command = windows::tie_to_this_process(command);

    let (child, stderr) = TokioChildProcess::builder(command)
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot start `{}`: {error}", process.command))?;
    let stderr_tail = tokio::spawn(forward_stderr(stderr));
    let reason = match client_config().serve(child).await {
        Ok(session) => return Ok(Arc::new(session)),
        Err(error) => innermost(error),
    };
    match tokio::time::timeout(STDERR_TIMEOUT, stderr_tail).await {
        Ok(Ok(tail)) if !tail.is_empty() => Err(format!("{reason}, and it said: {tail}")),
        _ => Err(reason),
    }
}

/// A client that follows a redirect only if it keeps the request's body and stays on the same origin, so that the
/// server's secret headers go nowhere else.
fn http_client() -> Result<reqwest::Client, String> {
    let redirects = Policy::custom(|attempt| {
        let keeps_body =
            [StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT].contains(&attempt.status());
        let keeps_origin =
            attempt.previous().iter().all(|earlier| earlier.origin() == attempt.url().origin());
        if keeps_body && keeps_origin && attempt.previous().len() <= MAX_REDIRECTS {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    // The SDK leaves some responses half read, and a connection that is reused after one stalls.
    hanzo_engine_core::http::client()?
        .pool_max_idle_per_host(0)
        .redirect(redirects)
        .build()
        .map_err(innermost)
}

/// Has the kernel kill the server when the client's thread ends, as it does if this process is killed.
#[cfg(target_os = "linux")]
fn kill_when_this_thread_ends(command: &mut Command) {
    // SAFETY: the closure runs in the child between `fork` and `exec`, where it may only do what is async-signal-safe.
    // It makes one `prctl` system call with integer arguments, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
}

/// Passes a server's standard error on to the log, and returns the end of it.
async fn forward_stderr(stderr: Option<ChildStderr>) -> String {
    let Some(mut stderr) = stderr else { return String::new() };
    let mut buffer = [0; 4096];
    let mut tail = Vec::new();
    while let Ok(len @ 1..) = stderr.read(&mut buffer).await {
        let bytes = &buffer[..len];
        tracing::debug!(target: "hanzo_engine", "MCP server: {}", String::from_utf8_lossy(bytes).trim_end());
        tail.extend_from_slice(bytes);
        tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
    }
    String::from_utf8_lossy(&tail).trim().into()
}

fn content_text(content: ContentBlock) -> String {
    match content {
        ContentBlock::Text(text) => text.text,
        ContentBlock::ResourceLink(link) => link.uri,
        ContentBlock::Resource(embedded) => match embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => text,
            _ => "[A file, which cannot be shown.]".into(),
        },
        _ => "[An image or a sound, which cannot be shown.]".into(),
    }
}
