//! A set of named files: a local folder, or a Hub repository whose files are downloaded as they are asked for.

use std::path::{Component, Path, PathBuf};

use hanzo_engine_core::{Error, Result};

/// Where the files of a repository come from.
pub(crate) trait FileSource {
    /// The local path of a file, which is downloaded first if need be.
    fn fetch(&self, file: &str) -> Result<PathBuf>;

    /// The local path of a file, if it needs no download.
    fn local_path(&self, file: &str) -> Option<PathBuf>;

    /// At least the first `len` bytes of a file that has not been downloaded, if they can be had quickly.
    fn peek(&self, _file: &str, _len: usize) -> Option<Vec<u8>> {
        None
    }

    /// Called once everything that a model needs has been fetched.
    fn mark_download_complete(&self) {}
}

/// A folder on this machine.
pub(crate) struct LocalFolder(pub PathBuf);

impl FileSource for LocalFolder {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        Ok(self.0.join(file))
    }

    fn local_path(&self, file: &str) -> Option<PathBuf> {
        Some(self.0.join(file)).filter(|path| path.exists())
    }
}

pub(crate) struct Repository {
    /// The path or Hub id, as the user gave it.
    pub name: String,
    /// Relative paths with forward slashes, sorted.
    files: Vec<String>,
    source: Box<dyn FileSource>,
}

impl Repository {
    /// File names that would lead outside the repository are dropped.
    pub fn new(name: String, mut files: Vec<String>, source: impl FileSource + 'static) -> Self {
        files.retain(|file| Path::new(file).components().all(|part| matches!(part, Component::Normal(_))));
        files.sort();
        Self { name, files, source: Box::new(source) }
    }

    /// Lists a folder and its immediate subfolders, where split GGUF files are often kept.
    pub fn from_folder(name: String, path: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for entry in path.read_dir().map_err(Error::io(path))?.flatten() {
            let entry_name = entry.file_name().to_string_lossy().into_owned();
            let Ok(subfolder) = entry.path().read_dir() else {
                files.push(entry_name);
                continue;
            };
            files.extend(
                subfolder.flatten().map(|file| format!("{entry_name}/{}", file.file_name().display())),
            );
        }
        // Hidden files are skipped. They include the `._` copies that macOS leaves on other file systems.
        files.retain(|file| !file.starts_with('.') && !file.contains("/."));
        Ok(Self::new(name, files, LocalFolder(path.into())))
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(String::as_str)
    }

    pub fn has(&self, file: &str) -> bool {
        self.files().any(|known| known == file)
    }

    /// The local path of a file that the model needs, which is downloaded first if need be.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        if !self.has(file) {
            let path = Path::new(&self.name).join(file);
            return Err(Error::file(&path, "this file is missing; get the whole model again"));
        }
        self.source.fetch(file)
    }

    /// Like [`Self::fetch`], but gives `None` if the repository has no such file.
    pub fn fetch_optional(&self, file: &str) -> Result<Option<PathBuf>> {
        if self.has(file) { self.source.fetch(file).map(Some) } else { Ok(None) }
    }

    /// The local path of a file, if it needs no download.
    pub fn local_path(&self, file: &str) -> Option<PathBuf> {
        self.source.local_path(file)
    }

    /// See [`FileSource::peek`].
    pub fn peek(&self, file: &str, len: usize) -> Option<Vec<u8>> {
        if self.has(file) { self.source.peek(file, len) } else { None }
    }

    /// Says that everything the model needs has been fetched, so that this revision can be used offline.
    pub fn mark_download_complete(&self) {
        self.source.mark_download_complete();
    }
}
