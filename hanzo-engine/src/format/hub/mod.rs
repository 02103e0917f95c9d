//! Models on the Hugging Face Hub, in the cache that its Python client uses.

#[cfg(feature = "hub")]
pub(crate) mod account;
mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;

use std::env;
use std::path::{Path, PathBuf};

pub use cache::{CachedModel, HubCache};

use super::repository::Repository;
use crate::monitor::Monitor;
use crate::{Error, Result};

/// Where the token for gated and private repositories comes from.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum TokenSource {
    /// `HF_TOKEN`, or else the token that `hf auth login` saved.
    #[default]
    CacheToken,
    /// This token.
    Literal(String),
    /// The environment variable of this name.
    EnvVar(String),
    /// The file at this path.
    Path(String),
}

impl std::fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::CacheToken => f.write_str("CacheToken"),
            Self::Literal(_) => f.write_str("Literal(..)"),
            Self::EnvVar(name) => write!(f, "EnvVar({name:?})"),
            Self::Path(path) => write!(f, "Path({path:?})"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub revision: Option<String>,
    pub cache: Option<PathBuf>,
    pub token: TokenSource,
}

/// One revision of a repository, and its place in the cache.
struct CacheEntry {
    id: String,
    revision: String,
    root: PathBuf,
}

pub(super) fn is_id(name: &str) -> bool {
    name.split('/').count() == 2 && name.split('/').all(is_plain_name) && !name.ends_with(".gguf")
}

fn is_plain_name(part: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
pub(super) fn open(id: &str, settings: &Settings, monitor: &Monitor) -> Result<Repository> {
    let revision = settings.revision.clone().unwrap_or_else(|| "main".into());
    if !revision.split('/').all(is_plain_name) {
        return Err(Error::argument("revision", format!("`{revision}` is not a branch, a tag or a commit")));
    }
    let entry =
        CacheEntry { id: id.into(), revision, root: settings.cache.clone().unwrap_or_else(default_cache) };
    let offline = is_offline();
    #[cfg(feature = "hub")]
    if !offline {
        return download::open(entry, &settings.token, monitor);
    }
    entry.snapshot().unwrap_or_else(|| {
        let why = if offline { "HF_HUB_OFFLINE is set" } else { "this build lacks the `hub` feature" };
        Err(Error::not_found(
            id,
            format!("it is not a folder or in the cache at {}, and {why}", entry.root.display()),
        ))
    })
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn default_cache() -> PathBuf {
    path_in("HF_HUB_CACHE")
        .or_else(|| path_in("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| hub_home().join("hub"))
}

#[cfg(feature = "hub")]
fn token_path() -> PathBuf {
    path_in("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"))
}

fn hub_home() -> PathBuf {
    let caches = || path_in("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path_in("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

impl CacheEntry {
    fn path(&self, kind: &str, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(format!("models--{}", self.id.replace('/', "--"))).join(kind).join(name)
    }

    /// What is cached of the revision, if anything.
    fn snapshot(&self) -> Option<Result<Repository>> {
        let commit = std::fs::read_to_string(self.path("refs", &self.revision))
            .unwrap_or_else(|_| self.revision.clone());
        let folder = self.path("snapshots", commit.trim());
        (is_plain_name(commit.trim()) && folder.is_dir())
            .then(|| Repository::folder(self.id.clone(), &folder))
    }
}
