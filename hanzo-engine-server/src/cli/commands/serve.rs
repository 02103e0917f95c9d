//! `serve` and `from-config`.

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use hanzo_engine::config::{LoadSettings, Spelling};
use hanzo_engine::openai::MediaAccess;
use hanzo_engine::{Cluster, KeepAlive, ModelBuilder, ModelRegistry, OnDemandModels, OnDemandOptions};
use serde::Deserialize;
use tokio::net::TcpListener;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Server;
use crate::cli::args::LoadArgs;
use crate::cli::cluster::lead_or_follow;
use crate::cli::config::Config;
use crate::cli::option_flags::{Chatting, OptionFlags, Serving};
use crate::cli::signals::StopSignals;
use crate::cli::tools::ToolSettings;
use crate::cli::values::{parsed, set};
use crate::model_settings::ModelSettings;

const DEFAULT_HOST: &str = "127.0.0.1";
const DEFAULT_PORT: u16 = 36900;
const HOST_VARIABLE: &str = "HANZO_ENGINE_HOST";
const KEY_VARIABLE: &str = "HANZO_ENGINE_API_KEY";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    load: LoadArgs,
    /// The name that requests use [default: MODEL]
    #[arg(long, visible_alias = "alias")]
    name: Option<String>,
    #[command(flatten)]
    chatting: OptionFlags<Chatting>,
    #[command(flatten)]
    serving: OptionFlags<Serving>,
    #[command(flatten)]
    server: ServerSettings,
    #[command(flatten)]
    tools: ToolSettings,
}

#[derive(clap::Args)]
pub struct FromConfig {
    /// The TOML file
    #[arg(short, long)]
    file: PathBuf,
}

/// Both the flags and the `[server]` table.
#[derive(clap::Args, Default, Deserialize)]
#[command(next_help_heading = "Server")]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    /// The address to listen on; 0.0.0.0 for all [default: $HANZO_ENGINE_HOST, or 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 for any free one [default: 36900]
    #[arg(long)]
    port: Option<u16>,
    /// Also offer the models as MCP tools, at /mcp on this port
    #[arg(long, value_name = "PORT")]
    mcp_port: Option<u16>,
    /// Serve a chat page at /ui
    #[arg(long)]
    ui: bool,
    /// Also load any downloaded model that a request names, as is done when no model is given
    #[arg(long)]
    pub on_demand: bool,
    /// How long an idle model that was loaded on demand stays, such as 90s or 1h; -1 for no limit [default: 5m]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    #[serde(deserialize_with = "parsed")]
    keep_alive: Option<KeepAlive>,
    /// The most models that are loaded on demand at once, if they fit [default: 3]
    #[arg(long, value_name = "COUNT")]
    max_loaded_models: Option<NonZeroUsize>,
    /// Require this key from clients [default: $HANZO_ENGINE_API_KEY, or none]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages from this origin call the server, or * for any; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    cors_origins: Vec<String>,
    /// Answer to this host name too, as behind a proxy; may be repeated
    #[arg(long = "allowed-host", value_name = "NAME")]
    allowed_hosts: Vec<String>,
    /// Fetch images, recordings and searches' pages from this machine and from private networks too
    #[arg(long)]
    allow_private_urls: bool,
    /// Let requests name image and audio files under this folder; may be repeated
    #[arg(long = "media-dir", value_name = "FOLDER")]
    pub media_dirs: Vec<PathBuf>,
    /// Answers running or waiting before requests get 429 [default: 256]
    #[arg(long, value_name = "COUNT")]
    max_requests: Option<usize>,
    /// Seconds that a client has to send its headers, and again its body [default: 30]
    #[arg(long, value_name = "SECONDS")]
    request_timeout: Option<f64>,
    /// off, error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    #[serde(deserialize_with = "parsed")]
    log: Option<LevelFilter>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Self { load, name, chatting, serving, mut server, tools } = self;
        server.log = server.log.or(load.source.model.quiet.then_some(LevelFilter::WARN));
        let mut options = load.options();
        options.extend(&chatting.settings);
        options.extend(&serving.settings);
        if !load.names_model() {
            ensure!(name.is_none(), "--name needs a model to give the name to");
            server.on_demand = true;
            return server.serve(&[], options, &tools);
        }
        let mut model = ModelSettings { name, ..load.settings()? };
        model.options.extend(&options);
        // The flags are for the model that was named. Only the ban on downloads holds for the others too.
        let mut on_demand_options = LoadSettings::new(Spelling::Flag);
        on_demand_options.set("offline", options.get("offline").cloned());
        server.serve(&[model], on_demand_options, &tools)
    }
}

impl FromConfig {
    pub fn run(self) -> Result<()> {
        let config = Config::read(&self.file)?;
        config.server.serve(&config.models, LoadSettings::new(Spelling::Toml), &config.tools)
    }
}

impl ServerSettings {
    /// `on_demand_options` are the load options of the models that are loaded on demand.
    fn serve(
        &self,
        models: &[ModelSettings],
        on_demand_options: LoadSettings,
        tools: &ToolSettings,
    ) -> Result<()> {
        let registry = ModelRegistry::new();
        let level = self.log.unwrap_or(LevelFilter::INFO);
        let on_demand = self.on_demand_models(on_demand_options)?;
        let server = set(self.server(registry.clone())?, on_demand, Server::with_on_demand);
        let format =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).with_ansi(false);
        let _ = tracing_subscriber::registry()
            .with(format)
            .with(Targets::new().with_target("hanzo_engine", level))
            .try_init();
        let Some(builders) = builders(models, level >= LevelFilter::INFO)? else { return Ok(()) };
        let server = server.with_toolbox(tools.start(self.allow_private_urls)?);

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let outcome = runtime.block_on(async {
            let mut signals = StopSignals::catch()?;
            let listener = self.listen(self.port.unwrap_or(DEFAULT_PORT), "--port").await?;
            let address = listener.local_addr()?;
            tracing::info!("listening on http://{address}");

            if self.on_demand && self.key().is_none() && !address.ip().to_canonical().is_loopback() {
                anyhow::bail!(
                    "on {address}, loading models on demand needs --api-key; or name a model with -m"
                );
            }

            let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
            let shutdown = async { _ = stopped.await };
            let serving = match self.mcp_port {
                None => tokio::spawn(server.serve(listener, shutdown)),
                Some(port) => {
                    let mcp = self.listen(port, "--mcp-port").await?;
                    tracing::info!("MCP is at http://{}/mcp", mcp.local_addr()?);
                    tokio::spawn(server.serve_with_mcp(listener, mcp, shutdown))
                }
            };
            tokio::select! {
                loaded = load(builders, &registry) => loaded?,
                () = signals.next() => return Ok(()),
            }
            let page = if self.ui { "ui" } else { "docs" };
            tracing::info!("ready: the API is at http://{address}/v1, and see http://{address}/{page}");
            signals.next().await;
            tracing::info!("finishing the running requests; signal again to stop at once");
            drop(stop);
            tokio::select! {
                served = serving => Ok(served?),
                () = signals.next() => anyhow::bail!("stopped with requests still running"),
            }
        });
        runtime.shutdown_background();
        outcome
    }

    fn on_demand_models(&self, load_options: LoadSettings) -> Result<Option<OnDemandModels>> {
        if !self.on_demand {
            ensure!(
                self.keep_alive.is_none() && self.max_loaded_models.is_none(),
                "a model that is named stays loaded; --keep-alive and --max-loaded-models need --on-demand"
            );
            return Ok(None);
        }
        ensure!(Cluster::from_env()?.is_none(), "a cluster serves one model, which must be named");
        ensure!(load_options.get("revision").is_none(), "--revision needs a model");
        let mut options = OnDemandOptions::default().with_offline(load_options.get("offline").is_some());
        options = set(options, self.keep_alive, OnDemandOptions::with_keep_alive);
        options = set(options, self.max_loaded_models.map(usize::from), OnDemandOptions::with_max_loaded);
        options = options.with_load_options(move |builder, model| load_options.used_by(model).apply(builder));
        Ok(Some(OnDemandModels::new(options)))
    }

    async fn listen(&self, port: u16, flag: &str) -> Result<TcpListener> {
        let host = self.host.clone().or(env::var(HOST_VARIABLE).ok().filter(|host| !host.is_empty()));
        let host = host.as_deref().unwrap_or(DEFAULT_HOST);
        let listener = TcpListener::bind((host, port)).await;
        listener.with_context(|| format!("cannot listen on {host}:{port}; choose another --host or {flag}"))
    }

    fn key(&self) -> Option<String> {
        self.api_key.clone().or(env::var(KEY_VARIABLE).ok())
    }

    fn server(&self, models: ModelRegistry) -> Result<Server> {
        let key = self.key();
        ensure!(
            key.as_ref().is_none_or(|key| !key.is_empty() && key.trim() == key),
            "the API key is empty, or has spaces around it"
        );
        ensure!(self.max_requests != Some(0), "max_requests must be at least 1");
        let timeout = self.request_timeout;
        ensure!(
            timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= 86_400.0),
            "request_timeout must be above 0 and at most a day"
        );
        for origin in &self.cors_origins {
            let is_origin =
                origin.trim_end_matches('/').split_once("://").is_some_and(|(_, host)| !host.contains('/'));
            ensure!(
                is_origin || origin == "*",
                "`{origin}` is not an origin such as https://example.com, or *"
            );
        }
        let interval = env::var("KEEP_ALIVE_INTERVAL").ok().filter(|text| !text.is_empty()).map(|text| {
            let milliseconds = text.trim().parse::<std::num::NonZeroU32>();
            milliseconds.with_context(|| {
                format!("KEEP_ALIVE_INTERVAL must be a number of milliseconds, not `{text}`")
            })
        });

        for folder in &self.media_dirs {
            ensure!(folder.is_dir(), "the media folder {} is not a folder", folder.display());
        }
        let media = self.media_dirs.iter().fold(MediaAccess::default(), MediaAccess::with_folder);
        let media = if self.allow_private_urls { media.with_private_urls() } else { media };

        let mut server = set(Server::new(models).with_media_access(media), key, Server::with_api_key);
        server = self.cors_origins.iter().fold(server, Server::with_cors_origin);
        server = self.allowed_hosts.iter().fold(server, Server::with_allowed_host);
        server = set(server, self.max_requests, Server::with_max_requests);
        server = set(server, timeout.map(Duration::from_secs_f64), Server::with_request_timeout);
        let interval =
            interval.transpose()?.map(|milliseconds| Duration::from_millis(milliseconds.get().into()));
        server = set(server, interval, Server::with_keep_alive_interval);
        Ok(if self.ui { server.with_ui() } else { server })
    }
}

/// The name and the builder of each model. A rank that follows does its work here, and gets `None` once its leader has ended.
fn builders(models: &[ModelSettings], show_progress: bool) -> Result<Option<Vec<(&str, ModelBuilder)>>> {
    ensure!(models.len() == 1 || Cluster::from_env()?.is_none(), "a cluster serves one model");
    let mut builders = Vec::new();
    for settings in models {
        let name = settings.name();
        ensure!(
            builders.iter().all(|(earlier, _)| *earlier != name),
            "two models are named `{name}`; give one a `name`"
        );
        let builder = if show_progress { settings.builder()?.with_logging() } else { settings.builder()? };
        let Some(builder) = lead_or_follow(builder)? else { return Ok(None) };
        builders.push((name, builder));
    }
    Ok(Some(builders))
}

/// Loads the models. They are offered only once all have loaded, so that a healthy server has them all.
async fn load(builders: Vec<(&str, ModelBuilder)>, registry: &ModelRegistry) -> Result<()> {
    let mut loaded = Vec::new();
    for (name, builder) in builders {
        loaded.push((name, builder.build().await?));
    }
    Ok(loaded.into_iter().try_for_each(|(name, model)| registry.insert(name, model))?)
}
