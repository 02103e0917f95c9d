//! The TOML file of `from-config`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hanzo_engine::config::ValueKind;
use serde::Deserialize;
use serde_json::json;

use super::args::read_input;
use super::commands::serve::ServerSettings;
use super::tools::ToolSettings;
use crate::model_settings::ModelSettings;

pub(super) const VERSION: u32 = 1;
const MAX_MIB: u64 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    #[expect(dead_code, reason = "it is checked before the rest is read")]
    version: Option<u32>,
    model: Option<ModelSettings>,
    /// More models, after `model`.
    #[serde(default)]
    pub models: Vec<ModelSettings>,
    #[serde(default)]
    pub server: ServerSettings,
    #[serde(default)]
    pub tools: ToolSettings,
    speculative: Option<Speculative>,
    #[serde(default)]
    paged_attention: PagedAttention,
}

/// These keys for each model that does not have its own.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PagedAttention {
    gpu_mem_fraction: Option<f64>,
    block_size: Option<usize>,
    cache_type: Option<String>,
}

/// Another way to write these keys of the first model.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Speculative {
    draft_model: Option<String>,
    gamma: Option<usize>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut config =
            Self::parse(&read_input(path, MAX_MIB)?).with_context(|| format!("in {}", path.display()))?;
        let folder = path.parent().unwrap_or(path);
        for model in &mut config.models {
            // Named before its path changes.
            model.name = Some(model.name().into());
            resolve_if_beside(path, &mut model.model_id);
            model.options.visit_paths(|option, named| match option.value {
                ValueKind::OutputPath(_) => *named = folder.join(&*named).display().to_string(),
                // This one is relative to the model.
                _ if option.name == "file" => {}
                _ => resolve_if_beside(path, named),
            });
        }
        for named in config.server.media_dirs.iter_mut().chain(&mut config.tools.mcp_client_config) {
            *named = folder.join(&*named);
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self> {
        let version = toml::from_str::<toml::Table>(text)?.get("version").and_then(toml::Value::as_integer);
        if let Some(version) = version.filter(|&version| version != i64::from(VERSION)) {
            bail!("it has version {version}, and this hanzo-engine reads version {VERSION}");
        }
        let mut config: Self = toml::from_str(text).map_err(|error| match nearest_key(error.message()) {
            Some(key) => anyhow!("{error}did you mean `{key}`?"),
            None => anyhow!(error),
        })?;
        config.models.splice(..0, config.model.take());
        ensure!(
            !config.models.is_empty() || config.server.on_demand,
            "there is no model; add a [model] table with a `model_id`, or `on_demand = true` to [server]"
        );
        let PagedAttention { gpu_mem_fraction, block_size, cache_type } = &config.paged_attention;
        let shared = [
            ("memory_fraction", json!(gpu_mem_fraction)),
            ("block_size", json!(block_size)),
            ("cache_type", json!(cache_type)),
        ];
        for model in &mut config.models {
            for (option, value) in &shared {
                if !model.has(option) {
                    model.options.set(option, value.clone());
                }
            }
        }
        if let Some(Speculative { draft_model, gamma }) = config.speculative.take() {
            let first = config.models.first_mut().context("[speculative] needs a [model] table")?;
            ensure!(
                !first.has("draft_model") && !first.has("gamma"),
                "give `draft_model` and `gamma` in [speculative] or in the model's table, not both"
            );
            first.options.set("draft_model", draft_model);
            first.options.set("gamma", gamma);
        }
        Ok(config)
    }
}

/// Makes `name` a path beside the config file, if there is such a file. Otherwise it may be a Hub id, and is left alone.
fn resolve_if_beside(config_file: &Path, name: &mut String) {
    let beside = config_file.with_file_name(&*name);
    if !name.is_empty() && beside.exists() {
        *name = beside.display().to_string();
    }
}

/// Given serde's "unknown field `a`, expected one of `b`, `c`", the expected name that is most like `a`.
fn nearest_key(message: &str) -> Option<&str> {
    let mut names = message.split('`').skip(1).step_by(2).filter(|_| message.starts_with("unknown "));
    let given = names.next()?.to_lowercase();
    let scored = names.map(|name| (strsim::jaro_winkler(&given, name), name));
    scored.filter(|(likeness, _)| *likeness > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
