//! From the one name that a user gives to the files of one model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::file::{bad_json, read_json, read_text};
use super::gguf::{Gguf, shard_names};
use super::repository::Repository;
use super::{Projectors, Tensors, hub, safetensors};
use crate::monitor::Monitor;
use crate::{Error, Result};

const SHARD_INDEX: &str = "model.safetensors.index.json";
/// Tried in turn among several GGUF files when none is named. Ternary models have no Q4_K_M.
const DEFAULT_QUANTIZATIONS: [&str; 2] = ["Q4_K_M", "PQ2_0"];
const PICKLES: &str = "its weights are PyTorch pickles, which are not read; convert them to safetensors";

/// Says which model to open.
#[derive(Clone, Debug, Default)]
pub(crate) struct Locator {
    /// A file, or a folder or Hub id with an optional `:QUANTIZATION`.
    pub model: String,
    /// One GGUF file in that folder or repository, or the shards of one.
    pub gguf_files: Vec<String>,
    pub hub: hub::Settings,
}

pub(crate) enum Checkpoint {
    Folder(Folder),
    Gguf(Gguf),
}

/// A model as transformers saves it.
pub(crate) struct Folder {
    pub config: Value,
    repository: Repository,
}

impl Locator {
    pub fn open(&self, monitor: &Monitor) -> Result<Checkpoint> {
        Ok(self.open_with_projectors(monitor)?.0)
    }

    pub fn open_with_projectors(&self, monitor: &Monitor) -> Result<(Checkpoint, Projectors)> {
        let path = Path::new(&self.model);
        if path.exists() && !path.is_dir() {
            return Ok((self.open_file(path)?, Projectors { model: path.into(), repository: None }));
        }
        let (name, quantization) = match self.model.rsplit_once(':') {
            Some((name, tag)) if !path.exists() && !tag.contains(['/', '\\']) => (name, Some(tag)),
            _ => (self.model.as_str(), None),
        };
        let repository = if Path::new(name).is_dir() {
            self.refuse_revision()?;
            Repository::folder(name.into(), Path::new(name))?
        } else if hub::is_id(name) {
            hub::open(name, &self.hub, monitor)?
        } else {
            return Err(Error::not_found(
                &self.model,
                "there is no such file or folder, and it is not a Hub id like `org/name`",
            ));
        };

        let has = |extension: &str| repository.files().any(|file| file.ends_with(extension));
        let wants_gguf =
            quantization.is_some() || !self.gguf_files.is_empty() || (has(".gguf") && !has(".safetensors"));
        if !wants_gguf {
            return Ok((Checkpoint::Folder(Folder::open(repository)?), Projectors::default()));
        }
        let chosen = match self.gguf_files.first() {
            Some(file) => file,
            None => choose_gguf(&repository, quantization)?,
        };
        let shards = shard_names(chosen).unwrap_or_else(|| vec![chosen.to_owned()]);
        if let Some(other) = self.gguf_files.iter().find(|file| !shards.contains(file)) {
            return Err(Error::argument(
                "files",
                format!("`{other}` and `{chosen}` are not shards of one model"),
            ));
        }
        let paths = shards.iter().map(|shard| repository.required(shard)).collect::<Result<Vec<_>>>()?;
        repository.origin.complete();
        Ok((
            Checkpoint::Gguf(Gguf::open(&paths[0])?),
            Projectors { model: paths[0].clone(), repository: Some(repository) },
        ))
    }

    fn open_file(&self, path: &Path) -> Result<Checkpoint> {
        self.refuse_revision()?;
        if !self.gguf_files.is_empty() {
            return Err(Error::argument(
                "files",
                "the model is a file already; name its folder or repository instead",
            ));
        }
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            return Err(Error::file(
                path,
                "a safetensors file needs its config and tokenizer; give its folder instead",
            ));
        }
        Gguf::open(path).map(Checkpoint::Gguf)
    }

    fn refuse_revision(&self) -> Result<()> {
        match self.hub.revision {
            Some(_) => {
                Err(Error::argument("revision", format!("`{}` is a local path, not a Hub id", self.model)))
            }
            None => Ok(()),
        }
    }
}

fn choose_gguf<'a>(repository: &'a Repository, quantization: Option<&str>) -> Result<&'a str> {
    let is_first_shard = |file: &&str| shard_names(file).is_none_or(|shards| shards[0] == *file);
    let files = repository.files().filter(|file| file.ends_with(".gguf") && !file.contains("mmproj"));
    let files: Vec<_> = files.filter(is_first_shard).collect();
    let tagged = |tag| files.iter().filter(|file| has_tag(file, tag)).min_by_key(|file| file.len());
    let chosen = quantization.map_or_else(|| DEFAULT_QUANTIZATIONS.into_iter().find_map(tagged), tagged);
    let tag = quantization.unwrap_or(DEFAULT_QUANTIZATIONS[0]);
    match (chosen, files.as_slice()) {
        (Some(file), _) => Ok(file),
        (None, [only]) if quantization.is_none() => Ok(only),
        (None, []) => Err(Error::not_found(&repository.name, "it has no GGUF file")),
        (None, files) => Err(Error::not_found(
            &repository.name,
            format!(
                "it has no {tag} file; end its name with a colon and the type of one of: {}",
                files.join(", ")
            ),
        )),
    }
}

/// Whether `tag` is a whole word of the name: `Q4_K` is not one of `a.Q4_K_M.gguf`, nor `F16` of `a-BF16.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_ascii_lowercase(), tag.to_ascii_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        !file[..at].ends_with(char::is_alphanumeric)
            && !file[at + tag.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}

impl Folder {
    fn open(repository: Repository) -> Result<Self> {
        let Some(config) = repository.optional("config.json")? else {
            return Err(Error::not_found(&repository.name, "it has neither a config.json nor a GGUF file"));
        };
        Ok(Self { config: read_json(&config)?, repository })
    }

    pub fn name(&self) -> &str {
        &self.repository.name
    }

    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.repository.optional(name)
    }

    /// A JSON file, or an empty object if there is none.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.file(name)?.map_or_else(|| Ok(json!({})), |path| read_json(&path))
    }

    /// A JSON file that holds a list, or an empty list if there is none.
    pub fn json_list(&self, name: &str) -> Result<Vec<Value>> {
        let Some(path) = self.file(name)? else { return Ok(Vec::new()) };
        let text = read_text(&path)?;
        serde_json::from_str(&text).map_err(|error| bad_json(&path, &text, error))
    }

    /// The weights in a subfolder.
    pub fn tensors_in(&self, subfolder: &str) -> Result<Tensors> {
        let file = format!("{subfolder}/model.safetensors");
        if !self.repository.has(&file) && self.repository.has(&format!("{subfolder}/pytorch_model.bin")) {
            return Err(Error::not_found(self.name(), format!("in {subfolder}, {PICKLES}")));
        }
        safetensors::read(&self.repository.required(&file)?)
    }

    /// Fetches the weights and reads their headers.
    pub fn tensors(&self) -> Result<Tensors> {
        let paths = self
            .weight_files()?
            .iter()
            .map(|file| self.repository.required(file))
            .collect::<Result<Vec<_>>>()?;
        self.repository.origin.complete();
        read_all(&paths)
    }

    /// The weights' headers, if they can be read without a download.
    pub fn local_tensors(&self) -> Result<Option<Tensors>> {
        let files = self.weight_files().ok();
        let paths: Option<Vec<_>> =
            files.and_then(|files| files.iter().map(|file| self.repository.origin.local(file)).collect());
        paths.map(|paths| read_all(&paths)).transpose()
    }

    fn weight_files(&self) -> Result<BTreeSet<String>> {
        if self.repository.has("model.safetensors") {
            return Ok(["model.safetensors".into()].into());
        }
        let files: BTreeSet<String> = match self.json(SHARD_INDEX)?["weight_map"].as_object() {
            Some(index) => index.values().filter_map(Value::as_str).map(String::from).collect(),
            None => self
                .repository
                .files()
                .filter(|file| file.ends_with(".safetensors") && !file.contains('/'))
                .map(String::from)
                .collect(),
        };
        if files.is_empty() {
            let reason =
                match self.repository.files().any(|file| file.ends_with(".bin") || file.ends_with(".pth")) {
                    true => PICKLES,
                    false => "it has no safetensors or GGUF weights; download them",
                };
            return Err(Error::not_found(self.name(), reason));
        }
        Ok(files)
    }
}

fn read_all(paths: &[PathBuf]) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for path in paths {
        tensors.append(&mut safetensors::read(path)?);
    }
    Ok(tensors)
}
