//! The `mmproj` files beside a GGUF model, one of which may hold its image encoder.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use hanzo_engine_core::Result;

use crate::gguf::Gguf;
use crate::repository::Repository;

/// Words in their names that say nothing of the model.
const PLAIN_WORDS: [&str; 10] = ["mmproj", "model", "gguf", "f16", "fp16", "bf16", "f32", "fp32", "q8", "0"];

#[derive(Default)]
pub struct ProjectorFiles {
    /// The model's own file.
    pub(super) model: PathBuf,
    /// `None` if that file was named by its path.
    pub(super) repository: Option<Repository>,
}

impl ProjectorFiles {
    /// Those that are named after the model, or after none. The best comes first.
    pub fn candidates(&self) -> Vec<String> {
        let (mut names, own) =
            (self.names(), words(&self.model.file_name().unwrap_or_default().to_string_lossy()));
        let telling = |name: &str| {
            Vec::from_iter(words(name).into_iter().filter(|word| !PLAIN_WORDS.contains(&&**word)))
        };
        names.retain(|name| name.contains("mmproj") && name.ends_with(".gguf") && !name.starts_with('.'));
        names.retain(|name| telling(name).iter().all(|word| own.contains(word)));
        names.sort_by_cached_key(|name| {
            (Reverse(telling(name).len()), !words(name).contains(&"f16".into()), name.clone())
        });
        // The others are usually the same encoder at another precision, and not worth a download.
        let is_here =
            |name: &String| self.repository.as_ref().is_none_or(|all| all.origin.local(name).is_some());
        names
            .into_iter()
            .enumerate()
            .filter(|(index, name)| *index == 0 || is_here(name))
            .map(|(_, name)| name)
            .collect()
    }

    /// `name` is a file beside the model, or else a path.
    pub fn open(&self, name: &str) -> Result<Gguf> {
        let beside = match &self.repository {
            Some(repository) => repository.optional(name)?,
            None => Some(self.model.with_file_name(name)).filter(|path| path.exists()),
        };
        Gguf::open(&beside.unwrap_or_else(|| name.into()))
    }

    fn names(&self) -> Vec<String> {
        if let Some(repository) = &self.repository {
            return repository.files().map(String::from).collect();
        }
        let entries =
            Path::new(".").join(&self.model).with_file_name("").read_dir().into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

fn words(name: &str) -> Vec<String> {
    let name = name.rsplit('/').next().unwrap_or(name);
    name.split(|character: char| !character.is_alphanumeric()).map(str::to_lowercase).collect()
}
