//! A set of named files: a folder, or a Hub repository whose files arrive as they are asked for.

use std::path::{Component, Path, PathBuf};

use hanzo_engine_core::{Error, Result};

/// Where the files of a repository come from.
pub(super) trait Origin {
    /// The local path of one of the files.
    fn fetch(&self, file: &str) -> Result<PathBuf>;

    /// The path of a file if it is already here.
    fn local(&self, file: &str) -> Option<PathBuf>;

    /// Called once everything that a model needs has been fetched.
    fn complete(&self) {}
}

pub(super) struct Repository {
    /// What the user called it.
    pub name: String,
    /// Relative paths with forward slashes, sorted.
    files: Vec<String>,
    pub origin: Box<dyn Origin>,
}

impl Repository {
    /// Names that would lead outside the repository are dropped.
    pub fn new(name: String, mut files: Vec<String>, origin: impl Origin + 'static) -> Self {
        files.retain(|file| Path::new(file).components().all(|part| matches!(part, Component::Normal(_))));
        files.sort();
        Self { name, files, origin: Box::new(origin) }
    }

    /// A folder and its immediate subfolders, where split GGUF files are often kept.
    pub fn folder(name: String, path: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for entry in path.read_dir().map_err(Error::io(path))?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.path().read_dir() {
                Ok(inner) => {
                    files.extend(inner.flatten().map(|file| format!("{name}/{}", file.file_name().display())))
                }
                Err(_) => files.push(name),
            }
        }
        // Hidden files include the `._` twins that macOS leaves on other file systems.
        files.retain(|file| !file.starts_with('.') && !file.contains("/."));
        Ok(Self::new(name, files, path.to_owned()))
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(String::as_str)
    }

    pub fn has(&self, file: &str) -> bool {
        self.files().any(|known| known == file)
    }

    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        self.has(file).then(|| self.origin.fetch(file)).transpose()
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        let missing = || {
            Error::file(&Path::new(&self.name).join(file), "this file is missing; get the whole model again")
        };
        self.optional(file)?.ok_or_else(missing)
    }
}

impl Origin for PathBuf {
    fn fetch(&self, file: &str) -> Result<PathBuf> {
        Ok(self.join(file))
    }

    fn local(&self, file: &str) -> Option<PathBuf> {
        Some(self.join(file)).filter(|path| path.exists())
    }
}
