//! From the one name that a user gives to the files of one model.

use std::path::Path;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};

use crate::gguf::{Gguf, shard_names};
use crate::repository::Repository;
use crate::{ModelFolder, ProjectorFiles, Tensors, ambiguity, hub, uqff};

/// Tried in turn among several GGUF files when none is named. Ternary models have no Q4_K_M.
const DEFAULT_QUANTIZATIONS: [&str; 2] = ["Q4_K_M", "PQ2_0"];

/// Says which model to open.
#[derive(Clone, Debug, Default)]
pub struct ModelLocator {
    /// A file, or a folder or Hub id with an optional `:QUANTIZATION`.
    pub model: String,
    /// One GGUF or UQFF file in that folder or repository, or the shards of one. `config.json` stands for its safetensors.
    pub files: Vec<String>,
    pub hub: hub::Settings,
}

pub enum Checkpoint {
    Folder(ModelFolder),
    Gguf(Gguf),
}

impl Checkpoint {
    /// The tensors of one of our UQFF files, which have their final names and forms.
    pub fn uqff_tensors(&self) -> Option<&Tensors> {
        match self {
            Self::Folder(folder) => folder.uqff_tensors.as_ref(),
            Self::Gguf(file) => file.uqff_tensors.as_ref(),
        }
    }

    /// Reads all the weights that have checksums, and fails if any are damaged.
    pub fn verify_checksums(&self, monitor: &Reporter) -> Result<()> {
        let files = crate::tensor::files_of(self.uqff_tensors().into_iter().flat_map(Tensors::values));
        files.iter().try_for_each(|file| file.verify(&|| monitor.check_cancelled()))
    }

    pub fn format_name(&self) -> &'static str {
        match self {
            _ if self.uqff_tensors().is_some() => "uqff",
            Self::Folder(folder) if !folder.uqff_shards.is_empty() => "uqff",
            Self::Folder(_) => "safetensors",
            Self::Gguf(_) => "gguf",
        }
    }
}

impl ModelLocator {
    /// Finds another model, such as an adapter or a draft model, with the same Hub cache and token.
    pub fn for_model(&self, model: &str) -> Self {
        let hub = hub::Settings { revision: None, ..self.hub.clone() };
        Self { model: model.into(), files: Vec::new(), hub }
    }

    pub fn open(&self, monitor: &Reporter) -> Result<Checkpoint> {
        Ok(self.open_with_projectors(monitor)?.0)
    }

    pub fn open_with_projectors(&self, monitor: &Reporter) -> Result<(Checkpoint, ProjectorFiles)> {
        let path = Path::new(&self.model);
        if path.exists() && !path.is_dir() {
            return Ok((self.open_file(path)?, ProjectorFiles { model: path.into(), repository: None }));
        }
        let (repository, quantization) = self.repository(monitor)?;
        if self.files == ["config.json"] {
            return Ok((
                Checkpoint::Folder(ModelFolder::open(repository, Vec::new())?),
                ProjectorFiles::default(),
            ));
        }
        if let Some(shards) = uqff::choose(&repository, &self.files, quantization)? {
            let path = repository.required(&shards[0])?;
            if !uqff::is_ours(&path)? {
                return Ok((
                    Checkpoint::Folder(ModelFolder::open(repository, shards)?),
                    ProjectorFiles::default(),
                ));
            }
            repository.origin.complete();
            return Ok((uqff::open(&path)?, ProjectorFiles { model: path, repository: Some(repository) }));
        }

        let has = |extension: &str| repository.files().any(|file| file.ends_with(extension));
        let wants_gguf =
            quantization.is_some() || !self.files.is_empty() || (has(".gguf") && !has(".safetensors"));
        if !wants_gguf {
            let beside =
                Vec::from_iter(ambiguity::local_model_files(&repository).into_iter().map(String::from));
            let folder = ModelFolder::open(repository, Vec::new())?;
            ambiguity::require_conversions_of(&folder, &beside)?;
            return Ok((Checkpoint::Folder(folder), ProjectorFiles::default()));
        }
        let chosen = match self.files.first() {
            Some(file) => file,
            None => choose_gguf(&repository, quantization)?,
        };
        let shards = shard_names(chosen).unwrap_or_else(|| vec![chosen.to_owned()]);
        if let Some(other) = self.files.iter().find(|file| !shards.contains(file)) {
            return Err(Error::argument(
                "files",
                format!("`{other}` and `{chosen}` are not shards of one model"),
            ));
        }
        let paths = shards.iter().map(|shard| repository.required(shard)).collect::<Result<Vec<_>>>()?;
        repository.origin.complete();
        Ok((
            Checkpoint::Gguf(Gguf::open(&paths[0])?),
            ProjectorFiles { model: paths[0].clone(), repository: Some(repository) },
        ))
    }

    /// The folder or Hub repository, and any suffix of its name.
    pub(super) fn repository(&self, monitor: &Reporter) -> Result<(Repository, Option<&str>)> {
        let (name, suffix) = match self.model.rsplit_once(':') {
            Some((name, tag)) if !Path::new(&self.model).exists() && !tag.contains(['/', '\\']) => {
                (name, Some(tag))
            }
            _ => (self.model.as_str(), None),
        };
        if Path::new(name).is_dir() {
            self.refuse_revision()?;
            return Ok((Repository::folder(name.into(), Path::new(name))?, suffix));
        }
        if !hub::is_id(name) {
            let reason = "there is no such file or folder, and it is not a Hub id like `org/name`";
            return Err(Error::not_found(&self.model, reason));
        }
        Ok((hub::open(name, &self.hub, monitor)?, suffix))
    }

    fn open_file(&self, path: &Path) -> Result<Checkpoint> {
        self.refuse_revision()?;
        if !self.files.is_empty() {
            return Err(Error::argument(
                "files",
                "the model is a file already; name its folder or repository instead",
            ));
        }
        if uqff::is_ours(path)? {
            return uqff::open(path);
        }
        match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
            Some("safetensors") => Err(Error::file(
                path,
                "a safetensors file needs its config and tokenizer; give its folder instead",
            )),
            Some("bin")
                if path
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with("pytorch_model")) =>
            {
                Err(Error::file(
                    path,
                    "a PyTorch file needs its config and tokenizer; give its folder instead",
                ))
            }
            Some("zse") => Err(Error::file(
                path,
                "ZSE's files are not read; convert the model that it was made from (`hanzo-engine convert MODEL -o model.uqff`)",
            )),
            Some("uqff") => {
                let folder =
                    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
                let repository = Repository::folder(folder.display().to_string(), folder)?;
                let shards =
                    uqff::shards_with(&repository, &path.file_name().unwrap_or_default().to_string_lossy());
                crate::safetensors::read(path)?;
                ModelFolder::open(repository, shards).map(Checkpoint::Folder)
            }
            _ => Gguf::open(path).map(Checkpoint::Gguf),
        }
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
    let files = ambiguity::gguf_models(repository);
    if quantization.is_none() {
        ambiguity::require_one_model(repository, &ambiguity::local_model_files(repository))?;
    }
    let tagged = |tag| Vec::from_iter(files.iter().copied().filter(|file| has_tag(file, tag)));
    let candidates = match quantization {
        Some(tag) => tagged(tag),
        None => {
            DEFAULT_QUANTIZATIONS.map(tagged).into_iter().find(|files| !files.is_empty()).unwrap_or_default()
        }
    };
    ambiguity::require_one_model(repository, &candidates)?;
    let chosen = candidates.into_iter().min_by_key(|file| file.len());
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
pub(super) fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_ascii_lowercase(), tag.to_ascii_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        !file[..at].ends_with(char::is_alphanumeric)
            && !file[at + tag.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}
