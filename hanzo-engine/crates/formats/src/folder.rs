//! A model as transformers or diffusers saves it: a config, small text files, and safetensors or PyTorch weights.
//!
//! Files are fetched only when they are asked for, so a model that cannot run is refused before its weights are
//! downloaded. The small files that have been read are kept, and they are the ones that a UQFF file gets.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::{Error, Result};
use serde_json::{Value, json};

use crate::file::{json_error, parse_json_object, read_small_file, read_text};
use crate::repository::{LocalFolder, Repository};
use crate::{StoredTensor, Tensors, mlx, prequantized, pytorch, safetensors};

const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const PYTORCH_WEIGHTS: &str = "pytorch_model.bin";
const PYTORCH_SHARD_INDEX: &str = "pytorch_model.bin.index.json";
/// Holds the tensors that mistral.rs leaves unquantized.
pub(crate) const MISTRAL_RS_RESIDUAL: &str = "residual.safetensors";
/// Where NVIDIA's Model Optimizer describes its quantization. Its older exports do so nowhere else.
const MODELOPT_CONFIG: &str = "hf_quant_config.json";

/// A file's path, for error messages, and its text.
pub type TextFile = (PathBuf, Arc<str>);

pub struct ModelFolder {
    /// `config.json`, or the `model_index.json` of a diffusers pipeline.
    pub config: Value,
    repository: Repository,
    /// The text files that have been read, or all those of a UQFF file.
    text_files: RefCell<BTreeMap<String, TextFile>>,
    /// The weight files, if this is a UQFF model that mistral.rs wrote.
    mistral_rs_shards: Vec<String>,
    /// The weights, if this is the folder inside one of the engine's own UQFF files.
    pub(crate) uqff_tensors: Option<Tensors>,
}

// Opening.
impl ModelFolder {
    pub(crate) fn open(repository: Repository) -> Result<Self> {
        Self::with_text_files(repository, BTreeMap::new())
    }

    pub(crate) fn open_mistral_rs_uqff(repository: Repository, shards: Vec<String>) -> Result<Self> {
        Ok(Self { mistral_rs_shards: shards, ..Self::open(repository)? })
    }

    /// The folder that the UQFF file at `path` holds. `texts` are its files, by name.
    pub(crate) fn from_uqff(path: &Path, texts: BTreeMap<String, String>, tensors: Tensors) -> Result<Self> {
        let no_files = Repository::new(path.display().to_string(), Vec::new(), LocalFolder(PathBuf::new()));
        let text_files =
            texts.into_iter().map(|(name, text)| (name.clone(), (path.join(name), text.into()))).collect();
        Ok(Self { uqff_tensors: Some(tensors), ..Self::with_text_files(no_files, text_files)? })
    }

    fn with_text_files(repository: Repository, text_files: BTreeMap<String, TextFile>) -> Result<Self> {
        let mut folder = Self {
            config: Value::Null,
            repository,
            text_files: RefCell::new(text_files),
            mistral_rs_shards: Vec::new(),
            uqff_tensors: None,
        };
        folder.config = folder.read_config()?;
        Ok(folder)
    }

    fn read_config(&self) -> Result<Value> {
        let Some(name) = ["config.json", "model_index.json"].into_iter().find(|name| self.has_file(name))
        else {
            return Err(Error::not_found(self.name(), self.explain_missing_config()));
        };
        let mut config = self.read_json(name)?;
        if config["quantization_config"].is_null() && self.has_file(MODELOPT_CONFIG) {
            let modelopt = self.read_json(MODELOPT_CONFIG)?;
            let algorithm = &modelopt.get("quantization").unwrap_or(&modelopt)["quant_algo"];
            config["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": algorithm});
        }
        Ok(config)
    }

    fn explain_missing_config(&self) -> String {
        if self.repository.has("adapter_config.json") {
            return "it is an adapter; give its base model, and this with `--lora`".into();
        }
        let mut reason = String::from("it has neither a config.json nor a GGUF file");
        let subfolders: Vec<_> =
            self.repository.files().filter_map(|file| file.strip_suffix("/config.json")).collect();
        if !subfolders.is_empty() {
            reason += &format!("; its subfolders have models: {}", subfolders.join(", "));
        }
        reason
    }

    /// The path or Hub id, as the user gave it.
    pub fn name(&self) -> &str {
        &self.repository.name
    }

    pub(crate) fn is_mistral_rs_uqff(&self) -> bool {
        !self.mistral_rs_shards.is_empty()
    }
}

// Small files.
impl ModelFolder {
    pub fn has_file(&self, name: &str) -> bool {
        self.repository.has(name) || self.text_files.borrow().contains_key(name)
    }

    /// A text file, or `None` if there is no such file.
    pub fn read_text(&self, name: &str) -> Result<Option<TextFile>> {
        let mut text_files = self.text_files.borrow_mut();
        if !text_files.contains_key(name)
            && let Some(path) = self.repository.fetch_optional(name)?
        {
            let text = read_text(&path)?;
            text_files.insert(name.into(), (path, text.into()));
        }
        Ok(text_files.get(name).cloned())
    }

    /// A small binary file. It is kept among the text files as base64, so that a UQFF file holds it too.
    pub fn read_binary(&self, name: &str) -> Result<Option<(PathBuf, Vec<u8>)>> {
        let key = format!("{name}.base64");
        if let Some((path, text)) = self.text_files.borrow().get(&key) {
            let bytes = BASE64_STANDARD.decode(text.as_bytes()).map_err(|error| Error::file(path, error))?;
            return Ok(Some((path.clone(), bytes)));
        }
        let Some(path) = self.repository.fetch_optional(name)? else { return Ok(None) };
        let bytes = read_small_file(&path)?;
        self.text_files.borrow_mut().insert(key, (path.clone(), BASE64_STANDARD.encode(&bytes).into()));
        Ok(Some((path, bytes)))
    }

    /// A JSON object, which is empty if there is no such file.
    pub fn read_json(&self, name: &str) -> Result<Value> {
        let Some((path, text)) = self.read_text(name)? else { return Ok(json!({})) };
        parse_json_object(&path, &text)
    }

    /// A JSON list, which is empty if there is no such file.
    pub fn read_json_list(&self, name: &str) -> Result<Vec<Value>> {
        let Some((path, text)) = self.read_text(name)? else { return Ok(Vec::new()) };
        serde_json::from_str(&text).map_err(|error| json_error(&path, &text, error))
    }

    /// The text of each file that has been read so far, by name. Shard indexes are left out.
    pub(crate) fn loaded_text_files(&self) -> BTreeMap<String, String> {
        self.text_files
            .borrow()
            .iter()
            .filter(|(name, _)| *name != SHARD_INDEX && *name != PYTORCH_SHARD_INDEX)
            .map(|(name, (_, text))| (name.clone(), text.to_string()))
            .collect()
    }
}

// Weights. With `as_floats`, layers that another tool has quantized become F32 instead of keeping their codes.
impl ModelFolder {
    /// Fetches the model's weight files and reads their headers.
    pub fn fetch_tensors(&self, as_floats: bool) -> Result<Tensors> {
        let files = self.weight_files()?;
        let paths = files.iter().map(|file| self.repository.fetch(file)).collect::<Result<Vec<_>>>()?;
        self.mark_download_complete();
        self.read_tensors(&paths, as_floats)
    }

    /// The model's tensors, if their headers can be read without a download.
    pub fn local_tensors(&self) -> Result<Option<Tensors>> {
        let Ok(files) = self.weight_files() else { return Ok(None) };
        let paths: Option<Vec<_>> = files.iter().map(|file| self.repository.local_path(file)).collect();
        let Some(paths) = paths else { return Ok(None) };
        self.read_tensors(&paths, false).map(Some)
    }

    /// Fetches the one weight file in a subfolder, such as that of a sentence-transformers module.
    pub fn subfolder_tensors(&self, subfolder: &str) -> Result<Tensors> {
        read_either(
            &self.repository,
            &format!("{subfolder}/{WEIGHTS}"),
            &format!("{subfolder}/{PYTORCH_WEIGHTS}"),
        )
    }

    /// Fetches the weight files of one component of a diffusers pipeline, and reads their headers.
    pub fn component_tensors(&self, subfolder: &str, as_floats: bool) -> Result<Tensors> {
        let mut files = BTreeSet::new();
        for stem in ["model", "diffusion_pytorch_model"] {
            let single_file = format!("{subfolder}/{stem}.safetensors");
            let shards = self.shards_in_index(&format!("{single_file}.index.json"))?;
            if self.repository.has(&single_file) {
                files.insert(single_file);
            } else {
                files.extend(shards.iter().map(|shard| format!("{subfolder}/{shard}")));
            }
        }
        if files.is_empty() {
            return Err(Error::not_found(
                self.name(),
                format!("it has no safetensors weights in {subfolder}"),
            ));
        }
        let mut tensors = Tensors::new();
        for file in files {
            tensors.append(&mut safetensors::read(&self.repository.fetch(&file)?)?);
        }
        let config = self.read_json(&format!("{subfolder}/config.json"))?;
        prequantized::check_quant_method(&config)?;
        prequantized::join_layers(tensors, &config, as_floats)
    }

    /// Says that everything the model needs has been fetched, so that this revision can be used offline.
    pub fn mark_download_complete(&self) {
        self.repository.mark_download_complete();
    }

    fn weight_files(&self) -> Result<BTreeSet<String>> {
        if self.is_mistral_rs_uqff() {
            return Ok(self.mistral_rs_shards.iter().cloned().chain([MISTRAL_RS_RESIDUAL.into()]).collect());
        }
        if self.repository.has(WEIGHTS) {
            return Ok([WEIGHTS.into()].into());
        }
        let shards = self.shards_in_index(SHARD_INDEX)?;
        if !shards.is_empty() {
            return Ok(shards);
        }
        // This comes before other safetensors files, which beside it may hold something else, such as another head.
        if self.repository.has(PYTORCH_WEIGHTS) {
            return Ok([PYTORCH_WEIGHTS.into()].into());
        }
        let is_weights = |file: &&str| {
            file.ends_with(".safetensors") && !file.contains('/') && *file != "adapter_model.safetensors"
        };
        let unindexed: BTreeSet<_> = self.repository.files().filter(is_weights).map(String::from).collect();
        if !unindexed.is_empty() {
            return Ok(unindexed);
        }
        let shards = self.shards_in_index(PYTORCH_SHARD_INDEX)?;
        if !shards.is_empty() {
            return Ok(shards);
        }
        let reason = "it has no weights as safetensors, GGUF or pytorch_model.bin; download them";
        Err(Error::not_found(self.name(), reason))
    }

    /// The files that a shard index names. There are none if there is no such index.
    fn shards_in_index(&self, index_name: &str) -> Result<BTreeSet<String>> {
        let index = self.read_json(index_name)?;
        let Some(weight_map) = index["weight_map"].as_object() else { return Ok(BTreeSet::new()) };
        Ok(weight_map.values().filter_map(Value::as_str).map(String::from).collect())
    }

    /// Reads the headers of all the weight files, and joins the parts of quantized layers.
    fn read_tensors(&self, paths: &[PathBuf], as_floats: bool) -> Result<Tensors> {
        let are_shards =
            self.is_mistral_rs_uqff() || self.has_file(SHARD_INDEX) || self.has_file(PYTORCH_SHARD_INDEX);
        let mut tensors = Tensors::new();
        for path in paths {
            let mut in_file = read_weight_file(path)?;
            if !are_shards && let Some(earlier) = in_file.keys().find_map(|name| tensors.get(name)) {
                return Err(self.duplicate_tensor_error(earlier, path));
            }
            tensors.append(&mut in_file);
        }
        if self.is_mistral_rs_uqff() {
            return prequantized::join_mistral_rs_layers(tensors, self.name(), as_floats);
        }
        // An unsupported method is refused when the config is read. Its tensors can still be listed as they are.
        if prequantized::check_quant_method(&self.config).is_err() {
            return Ok(tensors);
        }
        mlx::undo_conversion(prequantized::join_layers(tensors, &self.config, as_floats)?)
    }

    fn duplicate_tensor_error(&self, earlier: &StoredTensor, path: &Path) -> Error {
        let first = earlier.file.path.file_name().unwrap_or_default().display();
        let second = path.file_name().unwrap_or_default().display();
        let name = &earlier.name;
        let reason = format!(
            "it holds several models: {first} and {second} both have `{name}`; name one model.safetensors"
        );
        Error::not_found(self.name(), reason)
    }
}

/// Reads the header of `preferred`, or else of `fallback`. If neither is there, the error names `preferred`.
pub(crate) fn read_either(repository: &Repository, preferred: &str, fallback: &str) -> Result<Tensors> {
    let name = if !repository.has(preferred) && repository.has(fallback) { fallback } else { preferred };
    read_weight_file(&repository.fetch(name)?)
}

fn read_weight_file(path: &Path) -> Result<Tensors> {
    if path.extension().is_some_and(|extension| extension == "bin") {
        pytorch::read(path)
    } else {
        safetensors::read(path)
    }
}
