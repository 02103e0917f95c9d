//! Finds the `mmproj` files beside a GGUF model, one of which may hold its vision encoder.

use std::cmp::Reverse;
use std::path::PathBuf;

use hanzo_engine_core::Result;

use crate::atomic_file::parent_folder;
use crate::gguf::Gguf;
use crate::repository::Repository;

/// Words in a projector's name that do not say which model it is for.
const GENERIC_WORDS: [&str; 10] =
    ["mmproj", "model", "gguf", "f16", "fp16", "bf16", "f32", "fp32", "q8", "0"];

/// The place to look for a model's projectors.
#[derive(Default)]
pub struct ProjectorFiles {
    model_path: PathBuf,
    /// `None` if the model was named by its path.
    repository: Option<Repository>,
}

impl ProjectorFiles {
    pub(crate) fn beside(model_path: PathBuf, repository: Option<Repository>) -> Self {
        Self { model_path, repository }
    }

    /// The projectors that are named after this model or after none. The most specific name is first, and then F16.
    pub fn candidates(&self) -> Vec<String> {
        let model_words = words(&self.model_path.file_name().unwrap_or_default().to_string_lossy());
        let mut names = self.sibling_files();
        names.retain(|name| name.contains("mmproj") && name.ends_with(".gguf") && !name.starts_with('.'));
        names.retain(|name| specific_words(name).iter().all(|word| model_words.contains(word)));
        names.sort_by_cached_key(|name| {
            let is_f16 = words(name).iter().any(|word| word == "f16");
            (Reverse(specific_words(name).len()), Reverse(is_f16), name.clone())
        });
        // Only the best is worth a download. The others are usually the same encoder at another precision.
        if let Some(repository) = &self.repository
            && let Some(best) = names.first().cloned()
        {
            names.retain(|name| *name == best || repository.local_path(name).is_some());
        }
        names
    }

    /// Opens the file of this name beside the model. If there is none, `name` is taken as a path.
    pub fn open(&self, name: &str) -> Result<Gguf> {
        let sibling = match &self.repository {
            Some(repository) => repository.fetch_optional(name)?,
            None => Some(self.model_path.with_file_name(name)).filter(|path| path.exists()),
        };
        Gguf::open(&sibling.unwrap_or_else(|| name.into()))
    }

    fn sibling_files(&self) -> Vec<String> {
        if let Some(repository) = &self.repository {
            return repository.files().map(String::from).collect();
        }
        let Ok(entries) = parent_folder(&self.model_path).read_dir() else { return Vec::new() };
        entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

/// The lowercase words of a file's name, without its folder.
fn words(file: &str) -> Vec<String> {
    let name = file.rsplit('/').next().unwrap_or(file);
    name.split(|character: char| !character.is_alphanumeric()).map(str::to_lowercase).collect()
}

fn specific_words(file: &str) -> Vec<String> {
    words(file).into_iter().filter(|word| !GENERIC_WORDS.contains(&word.as_str())).collect()
}
