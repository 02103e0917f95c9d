//! The sets of weights in the Hub cache, each under a name that picks it: `org/repo`, or `org/repo:Q4_K_M` for a GGUF file.

use std::time::SystemTime;

use hanzo_engine_core::Result;

use super::{HubCache, RepoRevision, Settings, is_repo_id};
use crate::ambiguity::gguf_models;
use crate::gguf::shard_names;
use crate::locator::DEFAULT_QUANTIZATIONS;
use crate::repository::Repository;

/// The endings of the files that hold weights in the layouts other than GGUF, in the order in which they are preferred.
const WEIGHT_EXTENSIONS: [&str; 3] = [".safetensors", ".uqff", ".bin"];

/// The weights of one model on the `main` branch of a cached repository.
#[derive(Clone, Debug, PartialEq)]
pub struct CachedWeights {
    pub name: String,
    /// The repository.
    pub id: String,
    /// The file, or its first shard, if the weights are in GGUF.
    pub gguf_file: Option<String>,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl CachedWeights {
    /// All that `cache` has, in order of repository.
    pub fn list(cache: &HubCache) -> Result<Vec<Self>> {
        Ok(cache.repositories()?.iter().flat_map(|(id, _)| Self::in_repository(cache, id)).collect())
    }

    /// Those that `name` picks, in any case. With no tag, that is what loading the repository would choose.
    pub fn find(cache: &HubCache, name: &str) -> Result<Option<Self>> {
        let id = name.split_once(':').map_or(name, |(id, _)| id);
        let repositories = cache.repositories()?;
        let matching = repositories.iter().filter(|(cached, _)| cached.eq_ignore_ascii_case(id));
        let candidates = Vec::from_iter(matching.flat_map(|(id, _)| Self::in_repository(cache, id)));
        let named = |name: &str| candidates.iter().find(|weights| weights.name.eq_ignore_ascii_case(name));

        let mut found = named(name);
        if name == id {
            let by_default = || DEFAULT_QUANTIZATIONS.iter().find_map(|tag| named(&format!("{id}:{tag}")));
            found = found.or_else(by_default).or(candidates.first().filter(|_| candidates.len() == 1));
        }
        Ok(found.cloned())
    }

    /// A repository that cannot be read has none.
    fn in_repository(cache: &HubCache, id: &str) -> Vec<Self> {
        let settings = Settings { cache: Some(cache.path().into()), ..Settings::default() };
        let repository = RepoRevision::new(id, &settings).and_then(|revision| revision.open_cached(""));
        let Some(repository) = repository.ok().filter(|_| is_repo_id(id)) else { return Vec::new() };

        let mut found = Vec::from_iter(WEIGHT_EXTENSIONS.iter().find_map(|extension| {
            let files = repository.files().filter(|file| file.ends_with(extension));
            Self::of_files(&repository, id.into(), &Vec::from_iter(files.map(String::from)))
        }));
        let gguf_files = gguf_models(&repository);
        for &file in &gguf_files {
            let is_tag_shared =
                gguf_files.iter().filter(|other| quantization(other) == quantization(file)).count() > 1;
            let tag = if is_tag_shared { stem(file) } else { quantization(file) };
            let shards = shard_names(file).unwrap_or_else(|| vec![file.into()]);
            let weights = Self::of_files(&repository, format!("{id}:{tag}"), &shards);
            found.extend(weights.map(|weights| Self { gguf_file: Some(file.into()), ..weights }));
        }
        found
    }

    /// `None` if there are no files, or one is missing.
    fn of_files(repository: &Repository, name: String, files: &[String]) -> Option<Self> {
        let mut bytes = 0;
        let mut modified = None;
        for file in files {
            let metadata = repository.local_path(file)?.metadata().ok()?;
            bytes += metadata.len();
            modified = modified.max(metadata.modified().ok());
        }
        Some(Self { name, id: repository.name.clone(), gguf_file: None, bytes, modified: modified? })
    }
}

/// A GGUF file's name without its folder, its shard's number and its extension.
fn stem(file: &str) -> &str {
    let name = file.rsplit('/').next().unwrap_or(file).trim_end_matches(".gguf");
    name.split_once("-00001-of-").map_or(name, |(stem, _)| stem)
}

/// The last word of a GGUF file's name, which by custom is its type, such as `Q4_K_M`.
fn quantization(file: &str) -> &str {
    stem(file).rsplit(['-', '.']).next().unwrap_or_default()
}
