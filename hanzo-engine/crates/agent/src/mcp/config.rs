//! Reads the JSON that lists MCP servers, in the common `mcpServers` format or in mistral.rs's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use serde::Deserialize;
use serde_json::Value;

const DEFAULT_CONCURRENT_CALLS: usize = 10;
const MAX_CONCURRENT_CALLS: usize = 65_536;
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;

/// MCP servers whose tools a model may use. It parses from the same JSON as its file has.
///
/// That is `{"mcpServers": {"NAME": {"command": .., "args": [..]}}}`, with `url` for a server on streamable HTTP,
/// or mistral.rs's `{"servers": [..]}`. `${NAME}` and `${NAME:-default}` stand for environment variables.
#[derive(Clone)]
pub struct McpClientConfig {
    pub(super) servers: Vec<Server>,
    pub(super) max_concurrent_calls: usize,
}

#[derive(Clone)]
pub(super) struct Server {
    pub name: String,
    pub tool_prefix: String,
    pub timeout: Option<Duration>,
    pub transport: Transport,
}

#[derive(Clone)]
pub(super) enum Transport {
    Stdio(ServerProcess),
    Http { url: String, headers: BTreeMap<String, String> },
}

#[derive(Clone)]
pub(super) struct ServerProcess {
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
}

/// The keys of a server in either format.
#[derive(Deserialize)]
struct ServerEntry {
    name: Option<String>,
    enabled: Option<bool>,
    disabled: Option<bool>,
    tool_prefix: Option<String>,
    bearer_token: Option<String>,
    /// mistral.rs nests the keys below in this one.
    source: Option<Box<ServerEntry>>,
    #[serde(alias = "transport")]
    r#type: Option<String>,
    command: Option<String>,
    args: Option<Vec<String>>,
    env: Option<BTreeMap<String, Value>>,
    #[serde(alias = "work_dir")]
    cwd: Option<PathBuf>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    timeout_secs: Option<f64>,
}

impl McpClientConfig {
    /// Reads a file. A server's relative working folder is resolved from the file's own folder.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut config = Self::parse(&read_text(path)?).map_err(|reason| Error::file(path, reason))?;
        for server in &mut config.servers {
            if let Transport::Stdio(ServerProcess { cwd: Some(folder), .. }) = &mut server.transport {
                *folder = path.parent().unwrap_or(path).join(&*folder);
            }
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let json: Value =
            serde_json::from_str(text).map_err(|error| format!("its JSON is damaged: {error}"))?;
        let entries: Vec<_> = match json.get("mcpServers").unwrap_or(&json["servers"]) {
            Value::Object(named) => named.iter().map(|(name, entry)| (name.clone(), entry)).collect(),
            Value::Array(listed) => {
                (1..).zip(listed).map(|(number, entry)| (format!("mcp{number}"), entry)).collect()
            }
            _ => return Err("it must have `mcpServers` or `servers`".into()),
        };
        let default_timeout: Option<f64> = setting(&json, "tool_timeout_secs")?;
        let mut servers = Vec::new();
        for (name, entry) in entries {
            let name = entry["name"].as_str().map_or(name, String::from);
            let server = parse_server(&name, entry.clone(), default_timeout);
            servers.extend(server.map_err(|reason| format!("in the server `{name}`: {reason}"))?);
        }
        if setting(&json, "auto_register_tools")? == Some(false) {
            servers.clear();
        }
        let max_concurrent_calls =
            setting(&json, "max_concurrent_calls")?.unwrap_or(DEFAULT_CONCURRENT_CALLS);
        if !(1..=MAX_CONCURRENT_CALLS).contains(&max_concurrent_calls) {
            return Err(format!("`max_concurrent_calls` must be between 1 and {MAX_CONCURRENT_CALLS}"));
        }
        Ok(Self { servers, max_concurrent_calls })
    }
}

fn setting<T: serde::de::DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&json[key]).map_err(|error| format!("in `{key}`: {error}"))
}

/// Reads one server's entry. It returns `None` if the server is turned off.
fn parse_server(name: &str, mut json: Value, default_timeout: Option<f64>) -> Result<Option<Server>, String> {
    // A variable that is not set is an error only for a server that is turned on.
    let expansion = expand_variables_in_json(&mut json);
    let mut entry: ServerEntry = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
    if entry.enabled == Some(false) || entry.disabled == Some(true) {
        return Ok(None);
    }
    expansion?;

    let tool_prefix = entry.tool_prefix.take().or(entry.name.take()).unwrap_or_else(|| name.into());
    let bearer_token = entry.bearer_token.take();
    if let Some(source) = entry.source.take() {
        entry = *source;
    }
    let timeout_seconds = entry.timeout_secs.or(default_timeout);
    let transport = parse_transport(entry, bearer_token)?;
    let timeout = match timeout_seconds {
        Some(seconds) if seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS => {
            Some(Duration::from_secs_f64(seconds))
        }
        Some(_) => return Err("its timeout must be above 0 and at most a day".into()),
        None => None,
    };
    Ok(Some(Server { name: name.into(), tool_prefix, timeout, transport }))
}

fn parse_transport(entry: ServerEntry, bearer_token: Option<String>) -> Result<Transport, String> {
    let kind = entry.r#type.unwrap_or_default().to_lowercase();
    if matches!(kind.as_str(), "sse" | "ws" | "websocket") {
        return Err(format!("the transport `{kind}` is not supported; use stdio or streamable HTTP"));
    }
    match (entry.command, entry.url) {
        (Some(command), None) => {
            // A variable's value may be written as a number or a boolean.
            let to_text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
            let env = entry.env.into_iter().flatten().map(|(name, value)| (name, to_text(value))).collect();
            Ok(Transport::Stdio(ServerProcess {
                command,
                args: entry.args.unwrap_or_default(),
                env,
                cwd: entry.cwd,
            }))
        }
        (None, Some(url)) if url.starts_with("http://") || url.starts_with("https://") => {
            let mut headers = entry.headers.unwrap_or_default();
            if let Some(token) = bearer_token {
                headers.insert("authorization".into(), format!("Bearer {token}"));
            }
            Ok(Transport::Http { url, headers })
        }
        _ => Err("it must have either a `command`, or a `url` that starts with http:// or https://".into()),
    }
}

fn expand_variables_in_json(json: &mut Value) -> Result<(), String> {
    match json {
        Value::String(text) => *text = expand_variables(text)?,
        Value::Array(items) => items.iter_mut().try_for_each(expand_variables_in_json)?,
        Value::Object(fields) => fields.values_mut().try_for_each(expand_variables_in_json)?,
        _ => {}
    }
    Ok(())
}

/// Replaces each `${NAME}`, `${env:NAME}` and `${NAME:-default}`. Unlike in a shell, a bare `$NAME` stays as it is.
fn expand_variables(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((reference, after)) = rest.split_once('}')
    {
        expanded += before;
        expanded += &variable_value(reference)?;
        text = after;
    }
    Ok(expanded + text)
}

fn variable_value(reference: &str) -> Result<String, String> {
    let reference = reference.strip_prefix("env:").unwrap_or(reference);
    match reference.split_once(":-") {
        Some((name, default)) => Ok(std::env::var(name).unwrap_or_else(|_| default.into())),
        None => std::env::var(reference).map_err(|_| format!("the variable {reference} is not set")),
    }
}

impl FromStr for McpClientConfig {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        Self::parse(json).map_err(|reason| Error::argument("mcp_client_config", reason))
    }
}

/// Only the servers' names are shown, since their settings may hold secrets.
impl std::fmt::Debug for McpClientConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names = Vec::from_iter(self.servers.iter().map(|server| &server.name));
        f.debug_struct("McpClientConfig").field("servers", &names).finish_non_exhaustive()
    }
}
