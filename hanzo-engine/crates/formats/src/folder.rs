//! A model as transformers saves it: a config, small text files, and weights in safetensors or PyTorch's format.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Error, Result};
use serde_json::{Value, json};

use crate::file::{json_error, parse_json, read_small, read_text};
use crate::repository::Repository;
use crate::{Tensors, mlx, prequantized, pytorch, safetensors};

const SHARD_INDEX: &str = "model.safetensors.index.json";
/// What mistral.rs leaves unquantized.
const RESIDUAL: &str = "residual.safetensors";
const PYTORCH_WEIGHTS: &str = "pytorch_model.bin";
const PYTORCH_SHARD_INDEX: &str = "pytorch_model.bin.index.json";
/// Where NVIDIA's Model Optimizer describes its quantization. Its older exports do so nowhere else.
const MODELOPT_CONFIG: &str = "hf_quant_config.json";

pub struct ModelFolder {
    pub config: Value,
    repository: Repository,
    /// The text files that have been read, or all those of a UQFF file.
    texts: RefCell<BTreeMap<String, TextFile>>,
    /// Those of a UQFF model that mistral.rs wrote.
    pub(super) uqff_shards: Vec<String>,
    pub(super) uqff_tensors: Option<Tensors>,
}

/// Where a text is from, and what it says.
pub type TextFile = (PathBuf, std::sync::Arc<str>);

impl ModelFolder {
    pub(super) fn open(repository: Repository, uqff_shards: Vec<String>) -> Result<Self> {
        Self { config: Value::Null, repository, texts: RefCell::default(), uqff_shards, uqff_tensors: None }
            .configured()
    }

    /// The one that a UQFF file holds.
    pub(super) fn inside(file: &Path, texts: BTreeMap<String, TextFile>, tensors: Tensors) -> Result<Self> {
        let repository = Repository::new(file.display().to_string(), Vec::new(), PathBuf::new());
        Self {
            config: Value::Null,
            repository,
            texts: texts.into(),
            uqff_shards: Vec::new(),
            uqff_tensors: Some(tensors),
        }
        .configured()
    }

    fn configured(self) -> Result<Self> {
        let reason = match self
            .read_text("config.json")?
            .map_or_else(|| self.read_text("model_index.json"), |text| Ok(Some(text)))?
        {
            Some((path, text)) => {
                let config = self.with_modelopt_settings(parse_json(&path, &text)?)?;
                return Ok(Self { config, ..self });
            }
            None if self.repository.has("adapter_config.json") => {
                "it is an adapter; give its base model, and this with `--lora`".into()
            }
            None => {
                let inner = Vec::from_iter(
                    self.repository.files().filter_map(|file| file.strip_suffix("/config.json")),
                );
                let hint = if inner.is_empty() {
                    String::new()
                } else {
                    format!("; its subfolders have models: {}", inner.join(", "))
                };
                format!("it has neither a config.json nor a GGUF file{hint}")
            }
        };
        Err(Error::not_found(self.name(), reason))
    }

    fn with_modelopt_settings(&self, mut config: Value) -> Result<Value> {
        if config["quantization_config"].is_null() && self.has_file(MODELOPT_CONFIG) {
            let file = self.read_json(MODELOPT_CONFIG)?;
            let algorithm = &file.get("quantization").unwrap_or(&file)["quant_algo"];
            config["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": algorithm});
        }
        Ok(config)
    }

    pub fn name(&self) -> &str {
        &self.repository.name
    }

    pub fn has_file(&self, name: &str) -> bool {
        self.repository.has(name) || self.texts.borrow().contains_key(name)
    }

    pub fn read_text(&self, name: &str) -> Result<Option<TextFile>> {
        let mut texts = self.texts.borrow_mut();
        if !texts.contains_key(name)
            && let Some(path) = self.repository.optional(name)?
        {
            texts.insert(name.into(), (path.clone(), read_text(&path)?.into()));
        }
        Ok(texts.get(name).cloned())
    }

    /// A small file that is not text. It is kept among the texts as base64, so that a UQFF file holds it too.
    pub fn read_binary(&self, name: &str) -> Result<Option<(PathBuf, Vec<u8>)>> {
        let key = format!("{name}.base64");
        if let Some((path, text)) = self.texts.borrow().get(&key) {
            let bytes = BASE64_STANDARD.decode(text.as_bytes()).map_err(|error| Error::file(path, error))?;
            return Ok(Some((path.clone(), bytes)));
        }
        let Some(path) = self.repository.optional(name)? else { return Ok(None) };
        let bytes = read_small(&path)?;
        self.texts.borrow_mut().insert(key, (path.clone(), BASE64_STANDARD.encode(&bytes).into()));
        Ok(Some((path, bytes)))
    }

    /// The files that loading the model has needed so far, besides those of its weights.
    pub fn loaded_text_files(&self) -> BTreeMap<String, TextFile> {
        let mut texts = self.texts.borrow().clone();
        texts.remove(SHARD_INDEX);
        texts.remove(PYTORCH_SHARD_INDEX);
        texts
    }

    /// A JSON file, or an empty object if there is none.
    pub fn read_json(&self, name: &str) -> Result<Value> {
        self.read_text(name)?.map_or_else(|| Ok(json!({})), |(path, text)| parse_json(&path, &text))
    }

    /// A JSON file that holds a list, or an empty list if there is none.
    pub fn read_json_list(&self, name: &str) -> Result<Vec<Value>> {
        let Some((path, text)) = self.read_text(name)? else { return Ok(Vec::new()) };
        serde_json::from_str(&text).map_err(|error| json_error(&path, &text, error))
    }

    /// The weights in a subfolder.
    pub fn subfolder_tensors(&self, subfolder: &str) -> Result<Tensors> {
        let names = ["model.safetensors", PYTORCH_WEIGHTS].map(|name| format!("{subfolder}/{name}"));
        read_first_of(&self.repository, &names)
    }

    /// Fetches the weights of one part of a diffusers pipeline, and reads their headers.
    pub fn component_tensors(&self, subfolder: &str, as_floats: bool) -> Result<Tensors> {
        let (mut tensors, mut files) = (Tensors::new(), BTreeSet::new());
        for stem in ["model", "diffusion_pytorch_model"].map(|stem| format!("{subfolder}/{stem}.safetensors"))
        {
            let index = self.read_json(&format!("{stem}.index.json"))?;
            let shards = index["weight_map"]
                .as_object()
                .into_iter()
                .flat_map(|map| map.values().filter_map(Value::as_str));
            match self.repository.has(&stem) {
                true => _ = files.insert(stem),
                false => files.extend(shards.map(|shard| format!("{subfolder}/{shard}"))),
            }
        }
        if files.is_empty() {
            return Err(Error::not_found(
                self.name(),
                format!("it has no safetensors weights in {subfolder}"),
            ));
        }
        for file in files {
            tensors.append(&mut safetensors::read(&self.repository.required(&file)?)?);
        }
        let config = self.read_json(&format!("{subfolder}/config.json"))?;
        prequantized::check_quant_method(&config)?;
        prequantized::join(tensors, &config, as_floats)
    }

    /// Says that all that the model needs has been fetched.
    pub fn mark_download_complete(&self) {
        self.repository.origin.complete();
    }

    /// Fetches the weights and reads their headers. Quantized layers are joined from their parts, `as_floats` or not.
    pub fn fetch_tensors(&self, as_floats: bool) -> Result<Tensors> {
        let paths = self
            .weight_files()?
            .iter()
            .map(|file| self.repository.required(file))
            .collect::<Result<Vec<_>>>()?;
        self.repository.origin.complete();
        self.read_all(&paths, as_floats)
    }

    /// The weights' headers, if they can be read without a download.
    pub fn local_tensors(&self) -> Result<Option<Tensors>> {
        let files = self.weight_files().ok();
        let paths: Option<Vec<_>> =
            files.and_then(|files| files.iter().map(|file| self.repository.origin.local(file)).collect());
        paths.map(|paths| self.read_all(&paths, false)).transpose()
    }

    fn weight_files(&self) -> Result<BTreeSet<String>> {
        if !self.uqff_shards.is_empty() {
            return Ok(self.uqff_shards.iter().cloned().chain([RESIDUAL.into()]).collect());
        }
        if self.repository.has("model.safetensors") {
            return Ok(["model.safetensors".into()].into());
        }
        if let Some(shards) = self.shards_in(SHARD_INDEX)? {
            return Ok(shards);
        }
        let is_weights = |file: &&str| {
            file.ends_with(".safetensors") && !file.contains('/') && *file != "adapter_model.safetensors"
        };
        let unlisted: BTreeSet<_> = self.repository.files().filter(is_weights).map(String::from).collect();
        // A folder with PyTorch's files may have a safetensors file for something else, such as another head.
        if self.repository.has(PYTORCH_WEIGHTS) {
            return Ok([PYTORCH_WEIGHTS.into()].into());
        }
        if !unlisted.is_empty() {
            return Ok(unlisted);
        }
        let reason = "it has no weights as safetensors, GGUF or pytorch_model.bin; download them";
        self.shards_in(PYTORCH_SHARD_INDEX)?.ok_or_else(|| Error::not_found(self.name(), reason))
    }

    /// The files that an index of shards names.
    fn shards_in(&self, index: &str) -> Result<Option<BTreeSet<String>>> {
        let index = self.read_json(index)?;
        let files = index["weight_map"].as_object().filter(|files| !files.is_empty());
        Ok(files.map(|files| files.values().filter_map(Value::as_str).map(String::from).collect()))
    }

    fn read_all(&self, paths: &[PathBuf], as_floats: bool) -> Result<Tensors> {
        let are_shards =
            !self.uqff_shards.is_empty() || self.has_file(SHARD_INDEX) || self.has_file(PYTORCH_SHARD_INDEX);
        let mut tensors = Tensors::new();
        for path in paths {
            let mut more = read_weights(path)?;
            if !are_shards && let Some(earlier) = more.keys().find_map(|name| tensors.get(name)) {
                let [first, second] =
                    [&earlier.file.path, path].map(|path| path.file_name().unwrap_or_default().display());
                let reason = format!(
                    "it holds several models: {first} and {second} both have `{}`; name one model.safetensors",
                    earlier.name
                );
                return Err(Error::not_found(self.name(), reason));
            }
            tensors.append(&mut more);
        }
        match self.uqff_shards.is_empty() {
            true if prequantized::check_quant_method(&self.config).is_err() => Ok(tensors),
            true => mlx::as_in_transformers(prequantized::join(tensors, &self.config, as_floats)?),
            false => prequantized::join_uqff(tensors, self.name(), as_floats),
        }
    }
}

/// Reads the header of the first of `names` that is there. If none is, the error names the first.
pub(super) fn read_first_of(repository: &Repository, names: &[String]) -> Result<Tensors> {
    let name = names.iter().find(|name| repository.has(name)).unwrap_or(&names[0]);
    read_weights(&repository.required(name)?)
}

fn read_weights(path: &Path) -> Result<Tensors> {
    if path.extension().is_some_and(|extension| extension == "bin") {
        pytorch::read(path)
    } else {
        safetensors::read(path)
    }
}
