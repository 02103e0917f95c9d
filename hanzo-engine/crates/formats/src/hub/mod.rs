//! Models on the Hugging Face Hub, kept in the cache that its Python client uses.
//!
//! [`open`] lists one revision of a repository. Its files are then downloaded as the loader asks for them, each
//! resumed, verified and shared between processes. If the Hub is slow or failing, a cached copy is used instead.
//!
//! `hf-hub` names the cache's folders and refs. The transfers are made here, since no version of it verifies what it
//! downloads or waits for another process, and the one that resumes cannot be timed out or cancelled.

#[cfg(feature = "hub")]
pub mod account;
#[cfg(feature = "hub")]
mod blob;
mod cache;
mod cached_weights;
#[cfg(feature = "hub")]
mod client;
mod fallback;
#[cfg(feature = "hub")]
mod progress;
#[cfg(feature = "hub")]
mod remote;

use std::path::PathBuf;
use std::{env, fmt};

pub use cache::{CachedModel, HubCache};
pub use cached_weights::CachedWeights;
pub use fallback::with_cache_fallback;
use fallback::{ATTEMPT, Attempt};
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hf_hub::{Cache, CacheRepo, Repo, RepoType};

use crate::repository::Repository;
use crate::user_dirs::{cache_home, path_from_env};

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

/// The token itself is never shown.
impl fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CacheToken => f.write_str("CacheToken"),
            Self::Literal(_) => f.write_str("Literal(..)"),
            Self::EnvVar(name) => write!(f, "EnvVar({name:?})"),
            Self::Path(path) => write!(f, "Path({path:?})"),
        }
    }
}

/// How a model is fetched from the Hub.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// A branch, a tag or a commit. The default is `main`.
    pub revision: Option<String>,
    /// The cache's folder, if it is not the default one.
    pub cache: Option<PathBuf>,
    pub token: TokenSource,
    /// Whether files that are cached already are checked against the Hub, and fetched again if they differ.
    pub verify: bool,
    /// Whether only the cache is used.
    pub offline: bool,
}

/// Whether `name` has the form `org/name`, and is not the relative path of a GGUF file.
pub(crate) fn is_repo_id(name: &str) -> bool {
    let Some((org, repo)) = name.split_once('/') else { return false };
    is_safe_name(org) && is_safe_name(repo) && !repo.ends_with(".gguf")
}

/// Whether `name` can be one component of a path in the cache, with no way to lead outside it.
fn is_safe_name(name: &str) -> bool {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.+".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

/// Lists a repository, from the Hub if that may be used, and otherwise from the cache.
#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
pub(crate) fn open(id: &str, settings: &Settings, reporter: &Reporter) -> Result<Repository> {
    let revision = RepoRevision::new(id, settings)?;
    if settings.offline {
        return revision.open_cached("downloads are turned off");
    }
    if is_offline() {
        return revision.open_cached("HF_HUB_OFFLINE is set");
    }
    if ATTEMPT.get() == Attempt::CacheOnly {
        return revision.open_cached("the Hub is failing");
    }
    #[cfg(feature = "hub")]
    return remote::open(revision, settings, reporter);
    #[cfg(not(feature = "hub"))]
    revision.open_cached("this build lacks the `hub` feature")
}

/// One revision of a repository, and its place in the cache.
struct RepoRevision {
    id: String,
    repo: Repo,
    cache_root: PathBuf,
}

impl RepoRevision {
    fn new(id: &str, settings: &Settings) -> Result<Self> {
        let revision = settings.revision.as_deref().unwrap_or("main");
        if !revision.split('/').all(is_safe_name) {
            return Err(Error::argument(
                "revision",
                format!("`{revision}` is not a branch, a tag or a commit"),
            ));
        }
        Ok(Self {
            id: id.into(),
            repo: Repo::with_revision(id.into(), RepoType::Model, revision.into()),
            cache_root: settings.cache.clone().unwrap_or_else(default_cache_root),
        })
    }

    /// The branch, tag or commit.
    fn name(&self) -> &str {
        self.repo.revision()
    }

    fn cache(&self) -> CacheRepo {
        Cache::new(self.cache_root.clone()).repo(self.repo.clone())
    }

    /// The repository's folder, which holds `blobs`, `refs` and `snapshots`.
    fn folder(&self) -> PathBuf {
        self.cache_root.join(self.repo.folder_name())
    }

    /// The folder that has a commit's files under their own names.
    fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache().pointer_path(commit)
    }

    /// The commit that the cache has for the revision. A revision with no ref may be a commit itself.
    fn cached_commit(&self) -> String {
        let reference = std::fs::read_to_string(self.folder().join("refs").join(self.name()));
        reference.as_deref().unwrap_or(self.name()).trim().to_owned()
    }

    /// The folder of what is cached of the revision, if anything is.
    fn cached_snapshot(&self) -> Option<PathBuf> {
        let commit = self.cached_commit();
        let snapshot = self.snapshot(&commit);
        (is_safe_name(&commit) && snapshot.is_dir()).then_some(snapshot)
    }

    /// Lists the cached copy. `why_no_download` completes the error if there is none.
    fn open_cached(self, why_no_download: &str) -> Result<Repository> {
        let Some(snapshot) = self.cached_snapshot() else {
            let cache = self.cache_root.display();
            let reason = format!("it is not a folder or in the cache at {cache}, and {why_no_download}");
            return Err(Error::not_found(self.id, reason));
        };
        Repository::from_folder(self.id, &snapshot)
    }
}

fn is_offline() -> bool {
    env_flag("HF_HUB_OFFLINE")
}

/// Reads a boolean environment variable as Python's client does.
fn env_flag(variable: &str) -> bool {
    let value = env::var(variable).unwrap_or_default().to_lowercase();
    matches!(value.as_str(), "1" | "on" | "yes" | "true")
}

fn default_cache_root() -> PathBuf {
    path_from_env("HF_HUB_CACHE")
        .or_else(|| path_from_env("HUGGINGFACE_HUB_CACHE"))
        .unwrap_or_else(|| hf_home().join("hub"))
}

fn hf_home() -> PathBuf {
    path_from_env("HF_HOME").unwrap_or_else(|| cache_home().join("huggingface"))
}
