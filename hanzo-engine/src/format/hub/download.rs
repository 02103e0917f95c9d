//! Downloads into the cache, all from one commit.

use std::path::{Path, PathBuf};

use hf_hub::HFError;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::client::Client;
use super::{CacheEntry, TokenSource, is_plain_name};
use crate::format::file::read_text;
use crate::format::repository::{Origin, Repository};
use crate::monitor::{DownloadHook, Monitor};
use crate::{Error, Result};

struct Remote {
    entry: CacheEntry,
    commit: String,
    client: Client,
    monitor: Monitor,
}

/// Asks the Hub what the revision holds, or else falls back to the cache.
pub(super) fn open(entry: CacheEntry, token: &TokenSource, monitor: &Monitor) -> Result<Repository> {
    let token = match token {
        TokenSource::CacheToken => None,
        TokenSource::Literal(token) => Some(token.clone()),
        TokenSource::EnvVar(name) => Some(
            std::env::var(name)
                .map_err(|error| Error::argument("token_source", format!("{name}: {error}")))?,
        ),
        TokenSource::Path(path) => Some(read_text(Path::new(path))?),
    };
    let client =
        Client::new(&entry.root, token.as_deref(), monitor).map_err(|error| explain(&entry, &error))?;
    let listing = client
        .wait_for(client.model(&entry.id).info().revision(entry.revision.clone()).send())
        .and_then(|info| {
            let commit = info.sha.filter(|commit| is_plain_name(commit));
            let commit = commit.ok_or_else(|| HFError::Other("the Hub's answer names no commit".into()))?;
            Ok((commit, info.siblings.into_iter().flatten().map(|file| file.rfilename).collect()))
        });
    monitor.check()?;
    match listing {
        Ok((commit, files)) => Ok(Repository::new(
            entry.id.clone(),
            files,
            Remote { entry, commit, client, monitor: monitor.clone() },
        )),
        Err(error) => {
            let cached = entry.snapshot().ok_or_else(|| explain(&entry, &error))?;
            monitor.warn(format_args!(
                "using the cached copy of {}, as the Hub did not list it: {error}",
                entry.id
            ));
            cached
        }
    }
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
        let target =
            if self.monitor.print { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar = ProgressBar::with_draw_target(None, target).with_message(file.to_owned());
        if let Ok(style) =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        {
            bar.set_style(style);
        }
        self.monitor.info(format_args!("downloading {}/{file}", self.entry.id));
        let (hub, report) = (
            self.client.model(&self.entry.id),
            Bar { bar: bar.clone(), hook: self.monitor.on_download.clone() },
        );
        let download = hub.download_file().filename(file).revision(self.commit.clone());
        let path = self.client.wait_for(download.progress(Progress::new(report)).send());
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

struct Bar {
    bar: ProgressBar,
    hook: Option<DownloadHook>,
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let bar = &self.bar;
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => bar.set_length(*total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                bar.set_position(*bytes_completed)
            }
            _ => return,
        }
        if let Some(hook) = &self.hook {
            hook(&bar.message(), bar.position(), bar.length().unwrap_or(0));
        }
    }
}
