//! Downloads into the cache, all from one commit.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{CacheEntry, TokenSource, is_plain_name};
use crate::format::file::read_text;
use crate::format::repository::{Origin, Repository};
use crate::log::Log;
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const STALL_TIMEOUT: Duration = Duration::from_secs(300);
const RETRIES: usize = 2;

struct Remote {
    entry: CacheEntry,
    commit: String,
    hub: HFRepositorySync<RepoTypeModel>,
    log: Log,
}

/// Asks the Hub what the revision holds, or else falls back to the cache.
pub(super) fn open(entry: CacheEntry, token: &TokenSource, log: Log) -> Result<Repository> {
    let token = match token {
        TokenSource::CacheToken => None,
        TokenSource::Literal(token) => Some(token.clone()),
        TokenSource::EnvVar(name) => Some(
            std::env::var(name)
                .map_err(|error| Error::argument("token_source", format!("{name}: {error}")))?,
        ),
        TokenSource::Path(path) => Some(read_text(Path::new(path))?),
    };
    let listing = client(&entry.root, token.as_deref()).and_then(|client| {
        let (owner, name) = hf_hub::split_id(&entry.id);
        let hub = client.model(owner, name);
        let info = hub.info().revision(entry.revision.clone()).send()?;
        let commit = info.sha.filter(|commit| is_plain_name(commit));
        let commit = commit.ok_or_else(|| HFError::Other("the Hub's answer names no commit".into()))?;
        Ok((hub, commit, info.siblings.into_iter().flatten().map(|file| file.rfilename).collect()))
    });
    match listing {
        Ok((hub, commit, files)) => {
            Ok(Repository::new(entry.id.clone(), files, Remote { entry, commit, hub, log }))
        }
        Err(error) => {
            let cached = entry.snapshot().ok_or_else(|| explain(&entry, &error))?;
            log.warn(format_args!(
                "using the cached copy of {}, as the Hub did not list it: {error}",
                entry.id
            ));
            cached
        }
    }
}

pub(super) fn client(cache: &Path, token: Option<&str>) -> Result<HFClientSync, HFError> {
    let http = reqwest::Client::builder()
        .user_agent(concat!("hanzo-engine/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(STALL_TIMEOUT);
    let mut client = HFClient::builder().client(http.build()?).cache_dir(cache).retry_max_attempts(RETRIES);
    if let Some(token) = token {
        client = client.token(token.trim());
    }
    client.build_sync()
}

fn explain(entry: &CacheEntry, error: &HFError) -> Error {
    let model = entry.id.clone();
    let code = match error {
        HFError::AuthRequired { context }
        | HFError::Forbidden { context }
        | HFError::RevisionNotFound { context: Some(context), .. } => context.error_code.as_deref(),
        _ => None,
    };
    match (error, code) {
        (_, Some("GatedRepo")) => Error::AccessDenied { model },
        (_, Some("RevisionNotFound")) => {
            Error::not_found(model, format!("it has no revision `{}`", entry.revision))
        }
        // To a stranger, the Hub gives the same answer for a private repository as for none.
        (HFError::AuthRequired { .. } | HFError::Forbidden { .. }, _)
        | (HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. }, _) => Error::not_found(
            model,
            "it is neither a folder nor a Hub repository that you can read; check the spelling, \
             or set HF_TOKEN if it is private",
        ),
        _ => Error::Download { model, reason: error.to_string() },
    }
}

impl Origin for Remote {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        if let Some(path) = self.local(file) {
            return Ok(path);
        }
        let target = if self.log.print { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar = ProgressBar::with_draw_target(None, target).with_message(file.to_owned());
        if let Ok(style) =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        {
            bar.set_style(style);
        }
        self.log.info(format_args!("downloading {}/{file}", self.entry.id));
        let download = self.hub.download_file().filename(file).revision(self.commit.clone());
        let path = download.progress(Progress::new(Bar(bar.clone()))).send();
        bar.finish_and_clear();
        let path = path.map_err(|error| explain(&self.entry, &error))?;

        // The client stores whatever body arrives, even that of an error.
        let len = path.metadata().map_err(Error::io(&path))?.len();
        if let Some(expected) = bar.length().filter(|&expected| expected != 0 && expected != len) {
            let _ = path.canonicalize().and_then(std::fs::remove_file);
            let _ = std::fs::remove_file(&path);
            let reason = format!("{file} arrived with {len} of its {expected} bytes");
            return Err(Error::Download { model: self.entry.id.clone(), reason });
        }
        if !self.entry.path("refs", &self.entry.revision).exists() {
            self.complete();
        }
        Ok(path)
    }

    fn local(&self, file: &str) -> Option<PathBuf> {
        self.entry.path("snapshots", &self.commit).local(file)
    }

    /// Points the branch at this commit. Until then, an older whole copy stays the one used offline.
    fn complete(&self) {
        let reference = self.entry.path("refs", &self.entry.revision);
        let current = std::fs::read_to_string(&reference).unwrap_or_else(|_| self.entry.revision.clone());
        if current != self.commit {
            // A read-only cache is no reason to fail.
            let _ = reference.parent().map(std::fs::create_dir_all);
            let _ = std::fs::write(reference, &self.commit);
        }
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.0.set_length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed);
            }
            _ => {}
        }
    }
}
