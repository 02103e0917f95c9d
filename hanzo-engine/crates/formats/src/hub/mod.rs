//! Models on the Hugging Face Hub, in the cache that its Python client uses.
//!
//! `hf-hub` names the cache's folders and refs. The transfers are made here, since no version of it checks what it
//! downloads or waits for another process, and the one that resumes cannot be timed out or cancelled.

#[cfg(feature = "hub")]
pub mod account;
#[cfg(feature = "hub")]
mod blob;
mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod fallback;
#[cfg(feature = "hub")]
mod progress;

use std::env;
use std::path::PathBuf;

pub use cache::{CachedModel, HubCache};
pub use fallback::with_cache_fallback;
use fallback::{ATTEMPT, Attempt};
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hf_hub::{Cache, CacheRepo, Repo, RepoType};

use crate::repository::Repository;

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
pub struct Settings {
    pub revision: Option<String>,
    pub cache: Option<PathBuf>,
    pub token: TokenSource,
    /// Whether files that are cached already are checked against the Hub, and fetched again if they differ.
    pub verify: bool,
}

/// One revision of a repository, and its place in the cache.
struct CacheEntry {
    id: String,
    repo: Repo,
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
pub(super) fn open(id: &str, settings: &Settings, monitor: &Reporter) -> Result<Repository> {
    let revision = settings.revision.clone().unwrap_or_else(|| "main".into());
    if !revision.split('/').all(is_plain_name) {
        return Err(Error::argument("revision", format!("`{revision}` is not a branch, a tag or a commit")));
    }
    let entry = CacheEntry {
        id: id.into(),
        repo: Repo::with_revision(id.into(), RepoType::Model, revision),
        root: settings.cache.clone().unwrap_or_else(default_cache),
    };
    let why_no_download = if is_offline() {
        "HF_HUB_OFFLINE is set"
    } else if ATTEMPT.get() == Attempt::Cached {
        "the Hub is failing"
    } else {
        #[cfg(feature = "hub")]
        return download::open(entry, settings, monitor);
        #[cfg(not(feature = "hub"))]
        "this build lacks the `hub` feature"
    };
    let Some(snapshot) = entry.cached_snapshot() else {
        let cache = entry.root.display();
        return Err(Error::not_found(
            id,
            format!("it is not a folder or in the cache at {cache}, and {why_no_download}"),
        ));
    };
    Repository::folder(entry.id, &snapshot)
}

fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE")
}

/// Reads a switch in the environment as Python's client does.
fn is_set(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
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
    fn revision(&self) -> &str {
        self.repo.revision()
    }

    fn cache(&self) -> CacheRepo {
        Cache::new(self.root.clone()).repo(self.repo.clone())
    }

    /// The repository's folder, which holds `blobs`, `refs` and `snapshots`.
    fn folder(&self) -> PathBuf {
        self.root.join(self.repo.folder_name())
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache().pointer_path(commit)
    }

    /// The commit that the cache has for the revision. A revision with no ref may be a commit itself.
    fn cached_commit(&self) -> String {
        let reference = std::fs::read_to_string(self.folder().join("refs").join(self.revision()));
        reference.as_deref().unwrap_or(self.revision()).trim().to_owned()
    }

    /// The folder of what is cached of the revision, if anything is.
    fn cached_snapshot(&self) -> Option<PathBuf> {
        let commit = self.cached_commit();
        Some(self.snapshot(&commit)).filter(|folder| is_plain_name(&commit) && folder.is_dir())
    }
}
