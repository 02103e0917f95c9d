//! A repository on the Hub, whose files are downloaded into the cache as they are asked for, all from one commit.

use std::path::{Path, PathBuf};

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use reqwest::StatusCode;
use serde::Deserialize;

use super::blob::Blob;
use super::client::{Client, Failure, Patience};
use super::fallback::{ATTEMPT, Attempt, GAVE_UP_EARLY};
use super::{CacheEntry, Settings, TokenSource, account, is_plain_name};
use crate::file::read_text;
use crate::repository::{Origin, Repository};

/// The Hub's description of a revision.
#[derive(Deserialize)]
struct Listing {
    sha: String,
    #[serde(default)]
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
}

struct Remote {
    entry: CacheEntry,
    commit: String,
    client: Client,
    /// Whether cached files are checked against the Hub's checksums.
    verify: bool,
    /// The snapshot that the cache held for this revision, if a failing Hub can be passed over for it.
    fallback: Option<PathBuf>,
}

/// Asks the Hub what the revision holds. If it does not say, the cached copy is used.
pub(super) fn open(entry: CacheEntry, settings: &Settings, monitor: &Reporter) -> Result<Repository> {
    let client = Client::new(read_token(&settings.token)?, monitor)?;
    let fallback = entry.cached_snapshot().filter(|_| ATTEMPT.get() == Attempt::First && !settings.verify);
    let url = client
        .url(["api", "models"].into_iter().chain(entry.id.split('/')).chain(["revision", entry.revision()]));
    let listing = ask(fallback.is_some(), |patience| match client.get_json::<Listing>(&url, patience)? {
        listing if is_plain_name(&listing.sha) => Ok(listing),
        _ => Err(Failure::transient("the Hub's answer names no commit")),
    });
    match (listing, entry.cached_snapshot()) {
        (Ok(Listing { sha: commit, siblings }), _) => {
            let files = siblings.into_iter().map(|file| file.rfilename).collect();
            let id = entry.id.clone();
            Ok(Repository::new(
                id,
                files,
                Remote { entry, commit, client, verify: settings.verify, fallback },
            ))
        }
        (Err(failure @ Failure::Local(_)), _) | (Err(failure), None) => Err(explain(&entry, failure)),
        (Err(failure), Some(snapshot)) => {
            let id = entry.id;
            monitor
                .warn(format_args!("using the cached copy of {id}, as the Hub did not list it: {failure}"));
            Repository::folder(id, &snapshot)
        }
    }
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

/// Runs `request` with little patience if the cache has a copy of what it is for, and with much if not.
fn ask<T>(is_cached: bool, request: impl FnOnce(Patience) -> Result<T, Failure>) -> Result<T, Failure> {
    if is_cached {
        request(Patience::SHORT).inspect_err(|_| GAVE_UP_EARLY.set(true))
    } else {
        request(Patience::LONG)
    }
}

fn explain(entry: &CacheEntry, failure: Failure) -> Error {
    let model = entry.id.clone();
    match failure {
        Failure::Local(error) => error,
        Failure::Refused { code, .. } if code == "GatedRepo" => Error::access_denied(model),
        Failure::Refused { code, .. } if code == "RevisionNotFound" => {
            Error::not_found(model, format!("it has no revision `{}`", entry.revision()))
        }
        // To a stranger, the Hub gives the same answer for a private repository as for none.
        Failure::Refused {
            status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND,
            code,
        } if code != "EntryNotFound" => {
            let reason = "it is neither a folder nor a Hub repository that you can read; check the spelling, \
                          or set HF_TOKEN if it is private";
            Error::not_found(model, reason)
        }
        failure => Error::download(model, failure.to_string()),
    }
}

impl Origin for Remote {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        if let Some(path) = self.local(file) {
            return Ok(path);
        }
        let pointer = self.entry.snapshot(&self.commit).join(file);
        let url =
            self.client.url(self.entry.id.split('/').chain(["resolve", &self.commit]).chain(file.split('/')));
        // A file that is new in this commit is one that the cached commit can do without.
        let is_update =
            self.fallback.as_ref().is_some_and(|cached| *cached != self.entry.snapshot(&self.commit));
        ask(is_update, |patience| {
            Blob::describe(&self.client, url, file, patience)?.store(&self.entry, &pointer, self.verify)
        })
        .map_err(|failure| explain(&self.entry, failure))?;
        if self.entry.cached_snapshot().is_none() {
            self.complete();
        }
        Ok(pointer)
    }

    /// A file that is to be verified does not count until it has been fetched.
    fn local(&self, file: &str) -> Option<PathBuf> {
        self.entry.snapshot(&self.commit).local(file).filter(|_| !self.verify)
    }

    /// Points the branch at this commit. Until then, an older whole copy stays the one used offline.
    fn complete(&self) {
        if self.entry.cached_commit() != self.commit {
            // A read-only cache is no reason to fail.
            let _ = self.entry.cache().create_ref(&self.commit);
        }
    }
}
