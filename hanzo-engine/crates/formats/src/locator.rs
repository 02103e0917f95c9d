//! Resolves the name that a user gives to the files of one model.
//!
//! The name is a file, a folder or a Hub id. In a folder or a repository, the format is chosen in this order:
//!
//! 1. UQFF, if such a file is named or there are no other weights.
//! 2. GGUF, if a file or a `:QUANTIZATION` is named or there are no safetensors.
//! 3. The layout that transformers saves.

use std::path::Path;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};

use crate::atomic_file::parent_folder;
use crate::folder::MISTRAL_RS_RESIDUAL;
use crate::gguf::{Gguf, leading_architecture, shard_names};
use crate::repository::Repository;
use crate::{Checkpoint, ModelFolder, ProjectorFiles, ambiguity, hub, safetensors, uqff};

/// Tried in turn among several GGUF files when none is named. Ternary models have no Q4_K_M.
pub(crate) const DEFAULT_QUANTIZATIONS: [&str; 2] = ["Q4_K_M", "PQ2_0"];

/// How much of a GGUF file is read to learn its architecture, before the rest is downloaded.
const GGUF_PEEK_BYTES: usize = 256;

/// Fails if a GGUF file with this `general.architecture` is not worth downloading.
type ArchitectureCheck = fn(&str) -> Result<()>;

/// Says which model to open.
#[derive(Clone, Debug, Default)]
pub struct ModelLocator {
    /// A file, or a folder or Hub id with an optional `:QUANTIZATION`.
    pub model: String,
    /// One GGUF or UQFF file in that folder or repository, or the shards of one. `config.json` picks the safetensors.
    pub files: Vec<String>,
    pub hub: hub::Settings,
    /// Whether `model` is never taken for a path, because someone else chose it.
    pub is_hub_id: bool,
}

impl ModelLocator {
    /// Locates another model, such as an adapter or a draft model, with the same Hub cache and token.
    pub fn for_model(&self, model: &str) -> Self {
        let hub = hub::Settings { revision: None, ..self.hub.clone() };
        Self { model: model.into(), files: Vec::new(), hub, is_hub_id: false }
    }

    pub fn open(&self, reporter: &Reporter) -> Result<Checkpoint> {
        let (checkpoint, _) = self.open_with_projectors(reporter, |_| Ok(()))?;
        Ok(checkpoint)
    }

    /// Opens the model, and says where to look for the `mmproj` files that may lie beside it.
    pub fn open_with_projectors(
        &self,
        reporter: &Reporter,
        check: ArchitectureCheck,
    ) -> Result<(Checkpoint, ProjectorFiles)> {
        if let Some(path) = self.existing_path(&self.model).filter(|path| !path.is_dir()) {
            return Ok((self.open_file(path)?, ProjectorFiles::beside(path.into(), None)));
        }
        let repository = self.open_repository(reporter)?;
        if self.files == ["config.json"] {
            return Ok(without_projectors(ModelFolder::open(repository)?));
        }
        if let Some(shards) = self.choose_uqff(&repository)? {
            return open_uqff(repository, shards);
        }
        if self.wants_gguf(&repository) {
            return self.open_gguf(repository, check);
        }
        let single_file_models = ambiguity::single_file_models(&repository);
        let folder = ModelFolder::open(repository)?;
        ambiguity::require_conversions_of(&folder, &single_file_models)?;
        Ok(without_projectors(folder))
    }

    /// Lists the folder or the Hub repository.
    pub(crate) fn open_repository(&self, reporter: &Reporter) -> Result<Repository> {
        let (name, _) = self.name_and_quantization();
        if self.existing_path(name).is_some_and(Path::is_dir) {
            self.refuse_revision()?;
            return Repository::from_folder(name.into(), Path::new(name));
        }
        if !hub::is_repo_id(name) {
            let reason = if self.is_hub_id {
                "it is not a Hub id like `org/name`"
            } else {
                "there is no such file or folder, and it is not a Hub id like `org/name`"
            };
            return Err(Error::not_found(&self.model, reason));
        }
        hub::open(name, &self.hub, reporter)
    }

    fn existing_path<'a>(&self, name: &'a str) -> Option<&'a Path> {
        Some(Path::new(name)).filter(|path| !self.is_hub_id && path.exists())
    }

    /// Splits `org/name:Q4_K_M`. A colon that is part of a path does not split.
    fn name_and_quantization(&self) -> (&str, Option<&str>) {
        match self.model.rsplit_once(':') {
            Some((name, tag)) if self.existing_path(&self.model).is_none() && !tag.contains(['/', '\\']) => {
                (name, Some(tag))
            }
            _ => (&self.model, None),
        }
    }

    fn quantization(&self) -> Option<&str> {
        self.name_and_quantization().1
    }

    /// The files of the UQFF model that is asked for, or that is all the repository has.
    fn choose_uqff(&self, repository: &Repository) -> Result<Option<Vec<String>>> {
        if let Some(file) = self.files.first() {
            return Ok(file.ends_with(".uqff").then(|| uqff_shard_names(repository, file)));
        }
        let has_other_weights = repository.files().any(|file| {
            (file.ends_with(".gguf") && !file.contains("mmproj"))
                || (file.ends_with(".safetensors") && file != MISTRAL_RS_RESIDUAL)
        });
        let models: Vec<_> = repository
            .files()
            .filter(|file| file.ends_with(".uqff") && uqff_shard_names(repository, file)[0] == *file)
            .collect();
        if models.is_empty() || has_other_weights {
            return Ok(None);
        }
        let candidates = match self.quantization() {
            Some(tag) => files_with_tag(&models, tag),
            None => models.clone(),
        };
        let [only] = candidates[..] else {
            let reason = format!("name one of its UQFF files (`-f`, `from_uqff`): {}", models.join(", "));
            return Err(Error::not_found(&repository.name, reason));
        };
        Ok(Some(uqff_shard_names(repository, only)))
    }

    fn wants_gguf(&self, repository: &Repository) -> bool {
        let has = |extension: &str| repository.files().any(|file| file.ends_with(extension));
        self.quantization().is_some() || !self.files.is_empty() || (has(".gguf") && !has(".safetensors"))
    }

    fn open_gguf(
        &self,
        repository: Repository,
        check: ArchitectureCheck,
    ) -> Result<(Checkpoint, ProjectorFiles)> {
        let chosen = match self.files.first() {
            Some(file) => file,
            None => choose_gguf(&repository, self.quantization())?,
        };
        let shards = shard_names(chosen).unwrap_or_else(|| vec![chosen.to_owned()]);
        if let Some(other) = self.files.iter().find(|file| !shards.contains(file)) {
            return Err(Error::argument(
                "files",
                format!("`{other}` and `{chosen}` are not shards of one model"),
            ));
        }
        if let Some(start) = repository.peek(&shards[0], GGUF_PEEK_BYTES)
            && let Some(architecture) = leading_architecture(&start)
        {
            check(&architecture)?;
        }
        let paths = shards.iter().map(|shard| repository.fetch(shard)).collect::<Result<Vec<_>>>()?;
        repository.mark_download_complete();
        let gguf = Gguf::open(&paths[0])?;
        Ok((Checkpoint::Gguf(gguf), ProjectorFiles::beside(paths[0].clone(), Some(repository))))
    }

    /// Opens a model that was named by the path of a file.
    fn open_file(&self, path: &Path) -> Result<Checkpoint> {
        self.refuse_revision()?;
        if !self.files.is_empty() {
            let reason = "the model is a file already; name its folder or repository instead";
            return Err(Error::argument("files", reason));
        }
        if uqff::has_magic(path)? {
            return uqff::open(path);
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let refusal = match extension.as_str() {
            "uqff" => return open_mistral_rs_shard(path, &name),
            "safetensors" => "a safetensors file needs its config and tokenizer; give its folder instead",
            "bin" if name.starts_with("pytorch_model") => {
                "a PyTorch file needs its config and tokenizer; give its folder instead"
            }
            "zse" => {
                "ZSE's files are not read; convert the model that it was made from \
                 (`hanzo-engine convert MODEL -o model.uqff`)"
            }
            _ => return Gguf::open(path).map(Checkpoint::Gguf),
        };
        Err(Error::file(path, refusal))
    }

    fn refuse_revision(&self) -> Result<()> {
        if self.hub.revision.is_some() {
            return Err(Error::argument(
                "revision",
                format!("`{}` is a local path, not a Hub id", self.model),
            ));
        }
        Ok(())
    }
}

fn without_projectors(folder: ModelFolder) -> (Checkpoint, ProjectorFiles) {
    (Checkpoint::Folder(folder), ProjectorFiles::default())
}

/// Opens this engine's UQFF or mistral.rs's, whichever the first shard turns out to be.
fn open_uqff(repository: Repository, shards: Vec<String>) -> Result<(Checkpoint, ProjectorFiles)> {
    let path = repository.fetch(&shards[0])?;
    if !uqff::has_magic(&path)? {
        return Ok(without_projectors(ModelFolder::open_mistral_rs_uqff(repository, shards)?));
    }
    repository.mark_download_complete();
    Ok((uqff::open(&path)?, ProjectorFiles::beside(path, Some(repository))))
}

/// Opens the folder around one shard of mistral.rs's UQFF.
fn open_mistral_rs_shard(path: &Path, name: &str) -> Result<Checkpoint> {
    let folder = parent_folder(path);
    let repository = Repository::from_folder(folder.display().to_string(), folder)?;
    let shards = uqff_shard_names(&repository, name);
    // If the file is not mistral.rs's either, the error should name it, and not a config that its folder lacks.
    safetensors::read(path)?;
    ModelFolder::open_mistral_rs_uqff(repository, shards).map(Checkpoint::Folder)
}

/// All the shards that `file` is one of, or `file` alone. mistral.rs names them `name-0.uqff`, `name-1.uqff` and so on.
fn uqff_shard_names(repository: &Repository, file: &str) -> Vec<String> {
    if let Some((stem, number)) = file.strip_suffix(".uqff").and_then(|name| name.rsplit_once('-'))
        && number.parse::<u32>().is_ok()
    {
        let names = (0..).map(|number| format!("{stem}-{number}.uqff"));
        let shards: Vec<_> = names.take_while(|name| repository.has(name)).collect();
        if shards.iter().any(|shard| shard == file) {
            return shards;
        }
    }
    vec![file.into()]
}

/// Picks the GGUF file with the named quantization, or else with a default one, or else the only one.
fn choose_gguf<'a>(repository: &'a Repository, quantization: Option<&str>) -> Result<&'a str> {
    let files = ambiguity::gguf_models(repository);
    let candidates = match quantization {
        Some(tag) => files_with_tag(&files, tag),
        None => {
            ambiguity::require_one_model(repository, &ambiguity::single_file_models(repository))?;
            let mut by_default = DEFAULT_QUANTIZATIONS.iter().map(|tag| files_with_tag(&files, tag));
            by_default.find(|tagged| !tagged.is_empty()).unwrap_or_default()
        }
    };
    ambiguity::require_one_model(repository, &candidates)?;
    // The shortest name is the plain variant: `m-Q4_K_M.gguf`, and not `m-UD-Q4_K_M.gguf`.
    if let Some(file) = candidates.into_iter().min_by_key(|file| file.len()) {
        return Ok(file);
    }
    let reason = match files[..] {
        [only] if quantization.is_none() => return Ok(only),
        [] => "it has no GGUF file".into(),
        _ => format!(
            "it has no {} file; end its name with a colon and the type of one of: {}",
            quantization.unwrap_or(DEFAULT_QUANTIZATIONS[0]),
            files.join(", ")
        ),
    };
    Err(Error::not_found(&repository.name, reason))
}

fn files_with_tag<'a>(files: &[&'a str], tag: &str) -> Vec<&'a str> {
    files.iter().copied().filter(|file| has_tag(file, tag)).collect()
}

/// Whether `tag` is a whole word of the name: `Q4_K` is not one of `a.Q4_K_M.gguf`, nor `F16` of `a-BF16.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let file = file.to_ascii_lowercase();
    let tag = tag.to_ascii_lowercase();
    file.match_indices(&tag).any(|(start, _)| {
        let before = &file[..start];
        let after = &file[start + tag.len()..];
        !before.ends_with(char::is_alphanumeric)
            && !after.starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}
