//! The link to one MCP server, which is made again after it breaks.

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

use super::config::{Address, Server};
use crate::timeout_message;

/// `npx` and `uvx` may have to download the server first.
const START_TIME: Duration = Duration::from_secs(60);
/// For a server that has failed to finish saying why.
const LAST_WORDS_TIME: Duration = Duration::from_millis(500);
const LAST_WORDS_BYTES: usize = 1000;
const MAX_REDIRECTS: usize = 10;
/// A server gets only these of the process's variables, since the others may be secrets.
const INHERITED: &str = "HOME LANG LOGNAME PATH SHELL TERM TMPDIR USER \
    APPDATA HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROGRAMFILES SYSTEMDRIVE SYSTEMROOT TEMP USERNAME USERPROFILE";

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
        tokio::time::timeout(START_TIME, listing).await.unwrap_or_else(|_| Err(timeout_message(START_TIME)))
    }

    /// A call is never repeated, since it may have had its effect.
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
        let text = match (result.content.is_empty(), result.structured_content) {
            (true, Some(json)) => json.to_string(),
            _ => Vec::from_iter(result.content.into_iter().map(text_of)).join("\n"),
        };
        if result.is_error == Some(true) { Err(text) } else { Ok(text) }
    }

    pub async fn close(&self) {
        self.session.lock().await.take();
    }

    async fn session(&self) -> Result<Session, String> {
        let mut session = self.session.lock().await;
        if let Some(open) = session.as_ref().filter(|open| !open.is_transport_closed()) {
            return Ok(Arc::clone(open));
        }
        Ok(Arc::clone(session.insert(open(&self.server.address).await?)))
    }
}

async fn open(address: &Address) -> Result<Session, String> {
    let client = Implementation::new("hanzo-engine", env!("CARGO_PKG_VERSION"));
    let client = ClientConfig::new(ClientCapabilities::default(), client);
    match address {
        Address::Http { url, headers } => {
            let header = |(name, value): (&String, &String)| {
                name.parse()
                    .ok()
                    .zip(value.parse().ok())
                    .ok_or_else(|| format!("its header `{name}` cannot be sent"))
            };
            let headers = headers.iter().map(header).collect::<Result<_, _>>()?;
            let config = StreamableHttpClientTransportConfig::with_uri(&**url).custom_headers(headers);
            client
                .serve(StreamableHttpClientTransport::with_client(http_client()?, config))
                .await
                .map(Arc::new)
                .map_err(innermost)
        }
        Address::Process { command: program, args, env, folder } => {
            let mut command = Command::new(program);
            let inherited = INHERITED.split(' ').filter_map(|name| Some((name, std::env::var_os(name)?)));
            command.args(args).env_clear().envs(inherited).envs(env).kill_on_drop(true);
            folder.iter().for_each(|folder| _ = command.current_dir(folder));
            #[cfg(target_os = "linux")]
            end_with_this_thread(&mut command);
            let spawned = TokioChildProcess::builder(command).stderr(Stdio::piped()).spawn();
            let (process, log) = spawned.map_err(|error| format!("cannot start `{program}`: {error}"))?;
            let last_words = tokio::spawn(follow(log));
            match client.serve(process).await {
                Ok(session) => Ok(session.into()),
                Err(error) => Err(match tokio::time::timeout(LAST_WORDS_TIME, last_words).await {
                    Ok(Ok(words)) if !words.is_empty() => {
                        format!("{}, and it said: {words}", innermost(error))
                    }
                    _ => innermost(error),
                }),
            }
        }
    }
}

/// Follows only the redirects that keep a message's body, and keep the server's secret headers on its own origin.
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

/// For when this process is killed, and so cannot stop its servers.
#[cfg(target_os = "linux")]
fn end_with_this_thread(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call, which takes no pointer and no lock.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
}

/// Passes a server's standard error on to the log, and returns the end of it.
async fn follow(log: Option<ChildStderr>) -> String {
    let (Some(mut log), mut buffer, mut end) = (log, [0; 4096], Vec::new()) else { return String::new() };
    while let Ok(len @ 1..) = log.read(&mut buffer).await {
        tracing::debug!(target: "hanzo_engine", "MCP server: {}", String::from_utf8_lossy(&buffer[..len]).trim_end());
        end.extend_from_slice(&buffer[..len]);
        end.drain(..end.len().saturating_sub(LAST_WORDS_BYTES));
    }
    String::from_utf8_lossy(&end).trim().into()
}

fn text_of(content: ContentBlock) -> String {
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
