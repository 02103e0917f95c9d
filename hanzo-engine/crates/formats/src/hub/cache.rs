//! Lists and deletes the models in the Hub cache.

use std::path::{Path, PathBuf};

use hanzo_engine_core::{Error, Result};

const MODEL_PREFIX: &str = "models--";
/// Ends the name of a blob that is still being downloaded.
pub(super) const INCOMPLETE_SUFFIX: &str = ".incomplete";

/// The folder that models are downloaded to. Python's `huggingface_hub` and other tools share it.
#[derive(Clone, Debug)]
pub struct HubCache(PathBuf);

/// All the revisions of one repository in a [`HubCache`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// The Hub id.
    pub id: String,
    /// The size of its files.
    pub bytes: u64,
    /// Whether a file's download has begun and not finished. Loading or downloading the model resumes it.
    pub is_partial: bool,
    folder: PathBuf,
}

impl Default for HubCache {
    /// The folder that `HF_HUB_CACHE` or `HF_HOME` gives, or else the usual one.
    fn default() -> Self {
        Self(super::default_cache_root())
    }
}

impl HubCache {
    /// The cache in this folder.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The models, in order of id. Data sets and other tools' files are left out.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        Ok(self.repositories()?.into_iter().map(|(id, folder)| CachedModel::at(id, folder)).collect())
    }

    /// The id and the folder of each model's repository, in order of id.
    pub(super) fn repositories(&self) -> Result<Vec<(String, PathBuf)>> {
        if !self.0.exists() {
            return Ok(Vec::new());
        }
        let mut repositories = Vec::new();
        for entry in self.0.read_dir().map_err(Error::io(&self.0))?.flatten() {
            if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_prefix(MODEL_PREFIX)) {
                repositories.push((name.replace("--", "/"), entry.path()));
            }
        }
        repositories.sort();
        Ok(repositories)
    }
}

impl CachedModel {
    fn at(id: String, folder: PathBuf) -> Self {
        Self { id, bytes: size_of_tree(&folder), is_partial: has_unfinished_blob(&folder), folder }
    }

    /// Deletes its files. A model that is already loaded goes on working, though Windows may then refuse to delete them.
    pub fn delete(self) -> Result<()> {
        std::fs::remove_dir_all(&self.folder).map_err(Error::write(&self.folder))
    }
}

/// Whether a blob has an incomplete file and no complete one.
///
/// Python's client leaves `ETAG.RANDOM.incomplete` files behind when it is killed, even if a later try succeeds.
fn has_unfinished_blob(folder: &Path) -> bool {
    let blobs = folder.join("blobs");
    entries_of(&blobs).any(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Some(stem) = name.strip_suffix(INCOMPLETE_SUFFIX) else { return false };
        let etag = stem.split_once('.').map_or(stem, |(etag, _)| etag);
        !blobs.join(etag).exists()
    })
}

/// A folder that cannot be read has no entries.
fn entries_of(folder: &Path) -> impl Iterator<Item = std::fs::DirEntry> {
    folder.read_dir().into_iter().flatten().flatten()
}

/// The size of the files under `path`. Links are not followed: snapshots link to blobs that are counted already.
fn size_of_tree(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(entry) if entry.is_dir() => entries_of(path).map(|entry| size_of_tree(&entry.path())).sum(),
        Ok(entry) if entry.is_file() => entry.len(),
        _ => 0,
    }
}
