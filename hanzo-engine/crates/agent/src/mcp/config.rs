//! The JSON that names MCP servers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use serde::Deserialize;
use serde_json::Value;

const DEFAULT_CONCURRENT_CALLS: usize = 10;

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
    pub address: Address,
}

#[derive(Clone)]
pub(super) enum Address {
    Process { command: String, args: Vec<String>, env: BTreeMap<String, String>, folder: Option<PathBuf> },
    Http { url: String, headers: BTreeMap<String, String> },
}

/// The keys of a server in either format.
#[derive(Deserialize)]
struct Entry {
    name: Option<String>,
    enabled: Option<bool>,
    disabled: Option<bool>,
    tool_prefix: Option<String>,
    bearer_token: Option<String>,
    /// mistral.rs has the rest in here.
    source: Option<Box<Entry>>,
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
    /// Reads a file. A server's relative working folder is taken from the file's.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut config = Self::parse(&read_text(path)?).map_err(|reason| Error::file(path, reason))?;
        for server in &mut config.servers {
            if let Address::Process { folder: Some(folder), .. } = &mut server.address {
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
        let timeout: Option<f64> = setting(&json, "tool_timeout_secs")?;
        let mut servers = Vec::new();
        for (name, entry) in entries {
            let name = entry["name"].as_str().map_or(name, String::from);
            let server = server_of(&name, entry.clone(), timeout);
            servers.extend(server.map_err(|reason| format!("in the server `{name}`: {reason}"))?);
        }
        if setting(&json, "auto_register_tools")? == Some(false) {
            servers.clear();
        }
        match setting(&json, "max_concurrent_calls")?.unwrap_or(DEFAULT_CONCURRENT_CALLS) {
            max_concurrent_calls @ 1..=65_536 => Ok(Self { servers, max_concurrent_calls }),
            _ => Err("`max_concurrent_calls` must be between 1 and 65536".into()),
        }
    }
}

fn setting<T: serde::de::DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&json[key]).map_err(|error| format!("in `{key}`: {error}"))
}

/// `None` if it is turned off.
fn server_of(name: &str, mut json: Value, timeout: Option<f64>) -> Result<Option<Server>, String> {
    let expansion = expand_all(&mut json);
    let mut entry: Entry = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
    if entry.enabled == Some(false) || entry.disabled == Some(true) {
        return Ok(None);
    }
    expansion?;
    let (tool_prefix, token) = (entry.tool_prefix.take().or(entry.name.take()), entry.bearer_token.take());
    let source = entry.source.take().map_or(entry, |source| *source);
    if let Some(kind @ ("sse" | "ws" | "websocket")) =
        source.r#type.map(|kind| kind.to_lowercase()).as_deref()
    {
        return Err(format!("the transport `{kind}` is not supported; use stdio or streamable HTTP"));
    }
    let address = match (source.command, source.url) {
        (Some(command), None) => {
            let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
            let env = source.env.into_iter().flatten().map(|(name, value)| (name, text(value))).collect();
            Address::Process { command, args: source.args.unwrap_or_default(), env, folder: source.cwd }
        }
        (None, Some(url)) if url.starts_with("http://") || url.starts_with("https://") => {
            let bearer = token.map(|token| ("authorization".into(), format!("Bearer {token}")));
            Address::Http { url, headers: source.headers.into_iter().flatten().chain(bearer).collect() }
        }
        _ => {
            return Err(
                "it must have either a `command`, or a `url` that starts with http:// or https://".into()
            );
        }
    };
    let timeout = match source.timeout_secs.or(timeout) {
        Some(seconds) if seconds > 0.0 && seconds <= 86_400.0 => Some(Duration::from_secs_f64(seconds)),
        Some(_) => return Err("its timeout must be above 0 and at most a day".into()),
        None => None,
    };
    Ok(Some(Server { name: name.into(), tool_prefix: tool_prefix.unwrap_or(name.into()), timeout, address }))
}

fn expand_all(json: &mut Value) -> Result<(), String> {
    match json {
        Value::String(text) => expanded(text).map(|expanded| *text = expanded),
        Value::Array(items) => items.iter_mut().try_for_each(expand_all),
        Value::Object(fields) => fields.values_mut().try_for_each(expand_all),
        _ => Ok(()),
    }
}

fn expanded(mut rest: &str) -> Result<String, String> {
    let mut text = String::new();
    while let Some((before, (inside, after))) =
        rest.split_once("${").and_then(|(before, later)| Some((before, later.split_once('}')?)))
    {
        let inside = inside.strip_prefix("env:").unwrap_or(inside);
        let (name, default) =
            inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        let value = std::env::var(name).ok().or(default.map(String::from));
        text = text + before + &value.ok_or_else(|| format!("the variable {name} is not set"))?;
        rest = after;
    }
    Ok(text + rest)
}

impl FromStr for McpClientConfig {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        Self::parse(json).map_err(|reason| Error::argument("mcp_client_config", reason))
    }
}

/// The rest may hold secrets.
impl std::fmt::Debug for McpClientConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names = Vec::from_iter(self.servers.iter().map(|server| &server.name));
        f.debug_struct("McpClientConfig").field("servers", &names).finish_non_exhaustive()
    }
}
