//! A repository on the Hub, whose files are downloaded into the cache as they are asked for, all from one commit.

use std::path::{Path, PathBuf};

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::blob::Blob;
use super::client::{Client, HubError, RetryPolicy};
use super::fallback::{ATTEMPT, Attempt, GAVE_UP_EARLY};
use super::{RepoRevision, Settings, TokenSource, account, is_safe_name};
use crate::file::read_text;
use crate::repository::{FileSource, Repository};

/// The Hub's description of a revision.
#[derive(Deserialize)]
struct Listing {
    #[serde(rename = "sha")]
    commit: String,
    #[serde(default, rename = "siblings")]
    files: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    #[serde(rename = "rfilename")]
    name: String,
}

struct RemoteRepository {
    revision: RepoRevision,
    /// The commit that the Hub gave for the revision.
    commit: String,
    client: Client,
    /// Whether cached files are checked against the Hub's checksums.
    verify: bool,
    /// Whether the cache has an older commit of the revision, which the load can use if the Hub fails.
    can_fall_back: bool,
}

/// Asks the Hub what the revision holds. If it does not say, the cached copy is used.
pub(super) fn open(revision: RepoRevision, settings: &Settings, reporter: &Reporter) -> Result<Repository> {
    let client = Client::new(read_token(&settings.token)?, reporter)?;
    let id = revision.id.clone();
    let may_give_up = ATTEMPT.get() == Attempt::QuickHub && !settings.verify;
    let fallback = revision.cached_snapshot().filter(|_| may_give_up);

    let listing = match with_retry_policy(fallback.is_some(), |policy| list(&client, &revision, policy)) {
        Ok(listing) => listing,
        Err(HubError::Local(error)) => return Err(error),
        Err(error) => {
            let Some(snapshot) = revision.cached_snapshot() else { return Err(explain(&revision, error)) };
            reporter.warn(format_args!("using the cached copy of {id}, as the Hub did not list it: {error}"));
            return Repository::from_folder(id, &snapshot);
        }
    };
    let files = listing.files.into_iter().map(|file| file.name).collect();
    let commit = listing.commit;
    let can_fall_back = fallback.is_some_and(|snapshot| snapshot != revision.snapshot(&commit));
    let remote = RemoteRepository { revision, commit, client, verify: settings.verify, can_fall_back };
    Ok(Repository::new(id, files, remote))
}

fn list(client: &Client, revision: &RepoRevision, policy: RetryPolicy) -> Result<Listing, HubError> {
    let mut path = vec!["api", "models"];
    path.extend(revision.id.split('/'));
    path.extend(["revision", revision.name()]);
    let listing: Listing = client.get_json(&client.url(&path), policy)?;
    if !is_safe_name(&listing.commit) {
        return Err(HubError::transient("the Hub's answer names no commit"));
    }
    Ok(listing)
}

fn read_token(source: &TokenSource) -> Result<Option<String>> {
    match source {
        TokenSource::CacheToken => Ok(account::saved_token()),
        TokenSource::Literal(token) => Ok(Some(token.clone())),
        TokenSource::EnvVar(name) => std::env::var(name)
            .map(Some)
            .map_err(|error| Error::argument("token_source", format!("{name}: {error}"))),
        TokenSource::Path(path) => read_text(Path::new(path)).map(Some),
    }
}

/// Runs `request` with a short timeout if the cache can stand in for it, and otherwise with retries.
fn with_retry_policy<T>(
    can_fall_back: bool,
    request: impl FnOnce(RetryPolicy) -> Result<T, HubError>,
) -> Result<T, HubError> {
    if !can_fall_back {
        return request(RetryPolicy::PATIENT);
    }
    let outcome = request(RetryPolicy::QUICK);
    if outcome.is_err() {
        GAVE_UP_EARLY.set(true);
    }
    outcome
}

/// The error that the user sees.
fn explain(revision: &RepoRevision, error: HubError) -> Error {
    let model = &revision.id;
    match error {
        HubError::Local(error) => error,
        HubError::Refused { code, .. } if code == "GatedRepo" => Error::access_denied(model),
        HubError::Refused { code, .. } if code == "RevisionNotFound" => {
            Error::not_found(model, format!("it has no revision `{}`", revision.name()))
        }
        // Without access, the Hub gives the same answer for a private repository as for none.
        HubError::Refused {
            status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND,
            code,
        } if code != "EntryNotFound" => {
            let reason = "it is neither a folder nor a Hub repository that you can read; check the spelling, \
                          or set HF_TOKEN if it is private";
            Error::not_found(model, reason)
        }
        other => Error::download(model, other),
    }
}

impl RemoteRepository {
    /// The path of `file` in the commit's snapshot.
    fn snapshot_path(&self, file: &str) -> PathBuf {
        self.revision.snapshot(&self.commit).join(file)
    }

    fn url(&self, file: &str) -> Url {
        let mut path: Vec<_> = self.revision.id.split('/').collect();
        path.extend(["resolve", &self.commit]);
        path.extend(file.split('/'));
        self.client.url(&path)
    }

    fn download(&self, file: &str, policy: RetryPolicy) -> Result<(), HubError> {
        let blob = Blob::describe(&self.client, self.url(file), file, policy)?;
        blob.store(&self.revision, &self.snapshot_path(file), self.verify)
    }
}

impl FileSource for RemoteRepository {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        if let Some(path) = self.local_path(file) {
            return Ok(path);
        }
        with_retry_policy(self.can_fall_back, |policy| self.download(file, policy))
            .map_err(|error| explain(&self.revision, error))?;
        // With no older copy to protect, the ref is written at once, so that what has arrived can be used offline.
        if self.revision.cached_snapshot().is_none() {
            self.mark_download_complete();
        }
        Ok(self.snapshot_path(file))
    }

    /// A file that is to be verified does not count as local until it has been fetched.
    fn local_path(&self, file: &str) -> Option<PathBuf> {
        let path = self.snapshot_path(file);
        (!self.verify && path.exists()).then_some(path)
    }

    /// The transfer is dropped once enough has arrived. A failure is left for the download to report.
    fn peek(&self, file: &str, len: usize) -> Option<Vec<u8>> {
        if self.snapshot_path(file).exists() {
            return None;
        }
        let mut response = self.client.send(&Method::GET, &self.url(file), 0, RetryPolicy::QUICK).ok()?;
        let mut start = Vec::new();
        while start.len() < len {
            start.extend(self.client.with_timeout(RetryPolicy::QUICK, response.chunk()).ok()??);
        }
        Some(start)
    }

    /// Points the revision's ref at this commit. Until then, an older complete copy stays the one used offline.
    fn mark_download_complete(&self) {
        if self.revision.cached_commit() != self.commit {
            // A read-only cache is no reason to fail.
            let _ = self.revision.cache().create_ref(&self.commit);
        }
    }
}
