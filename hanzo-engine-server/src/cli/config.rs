//! The TOML file of `from-config`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hanzo_engine::PagedCacheType;
use serde::Deserialize;

use super::args::read_input;
use super::commands::serve::ServerSettings;
use super::tools::ToolSettings;
use crate::model_settings::{ModelSettings, parsed};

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
    #[serde(deserialize_with = "parsed")]
    cache_type: Option<PagedCacheType>,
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
        for model in &mut config.models {
            // Named before its path changes.
            model.name = Some(model.name().into());
            for own in model.paths() {
                let beside = path.with_file_name(&*own);
                if !own.is_empty() && beside.exists() {
                    *own = beside.display().to_string();
                }
            }
        }
        let caches = config.models.iter_mut().flat_map(|model| &mut model.prefix_cache_dir);
        for own in caches.chain(&mut config.server.media_dirs).chain(&mut config.tools.mcp_client_config) {
            *own = path.parent().unwrap_or(path).join(&*own);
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
        ensure!(!config.models.is_empty(), "there is no model; add a [model] table with a `model_id`");
        for model in &mut config.models {
            model.gpu_mem_fraction = model.gpu_mem_fraction.or(config.paged_attention.gpu_mem_fraction);
            model.block_size = model.block_size.or(config.paged_attention.block_size);
            model.cache_type = model.cache_type.or(config.paged_attention.cache_type);
        }
        if let Some(Speculative { draft_model, gamma }) = config.speculative.take() {
            let first = &mut config.models[0];
            ensure!(
                first.draft_model.is_none() && first.gamma.is_none(),
                "give `draft_model` and `gamma` in [speculative] or in the model's table, not both"
            );
            (first.draft_model, first.gamma) = (draft_model, gamma);
        }
        Ok(config)
    }
}

/// Given serde's "unknown field `a`, expected one of `b`, `c`", the expected name that is most like `a`.
fn nearest_key(message: &str) -> Option<&str> {
    let mut names = message.split('`').skip(1).step_by(2).filter(|_| message.starts_with("unknown "));
    let given = names.next()?.to_lowercase();
    let scored = names.map(|name| (strsim::jaro_winkler(&given, name), name));
    scored.filter(|(likeness, _)| *likeness > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
