//! Refuses to pick silently among different models in one folder or repository.
//!
//! Several quantizations of one model are no ambiguity. They are told from different models by their file names, or,
//! beside a `config.json`, by their dimensions.

use std::collections::BTreeSet;
use std::path::Path;

use hanzo_engine_core::{Error, Result};

use crate::gguf::{Gguf, shard_names};
use crate::repository::Repository;
use crate::{Checkpoint, ModelFolder, uqff};

/// Followed by a number, these start the name of a type, as in `Q4_K_M` and `bf16`.
const TYPE_PREFIXES: [&str; 10] = ["q", "iq", "tq", "pq", "ptq", "f", "fp", "bf", "mxfp", "nvfp"];
/// These may continue the name of a type.
const TYPE_SUFFIXES: [&str; 14] =
    ["0", "1", "4", "8", "k", "s", "m", "l", "xl", "xs", "xxs", "nl", "moe", "g64"];
/// These say how a file was quantized, wherever they are in its name.
const METHOD_WORDS: [&str; 4] = ["ud", "i1", "imat", "imatrix"];

#[derive(PartialEq)]
struct Dimensions {
    hidden_size: usize,
    num_layers: usize,
}

/// The GGUF files that are models, each by its first shard.
pub(crate) fn gguf_models(repository: &Repository) -> Vec<&str> {
    let is_model = |file: &&str| {
        let is_accessory =
            file.contains("mmproj") || file.starts_with("imatrix") || file.ends_with(".imatrix.gguf");
        let is_later_shard = shard_names(file).is_some_and(|shards| shards[0] != *file);
        file.ends_with(".gguf") && !is_accessory && !is_later_shard
    };
    repository.files().filter(is_model).collect()
}

/// The GGUF and UQFF models in a local folder. A Hub repository is one model whatever it has, so it gives none.
pub(crate) fn single_file_models(repository: &Repository) -> Vec<String> {
    if !Path::new(&repository.name).is_dir() {
        return Vec::new();
    }
    let is_uqff = |file: &&str| {
        file.ends_with(".uqff")
            && repository.local_path(file).is_some_and(|path| uqff::has_magic(&path).unwrap_or(false))
    };
    let uqff_models = repository.files().filter(is_uqff);
    gguf_models(repository).into_iter().chain(uqff_models).map(String::from).collect()
}

/// Fails unless the names of `files` differ only in their quantization.
pub(crate) fn require_one_model(repository: &Repository, files: &[impl AsRef<str>]) -> Result<()> {
    let files: Vec<&str> = files.iter().map(AsRef::as_ref).collect();
    let models: BTreeSet<_> = files.iter().map(|file| model_name_words(file)).collect();
    if models.len() > 1 {
        return Err(several_models(&repository.name, &files));
    }
    Ok(())
}

/// Fails if one of `files`, which lie beside a folder's own weights, is a model of other dimensions.
pub(crate) fn require_conversions_of(folder: &ModelFolder, files: &[String]) -> Result<()> {
    let Some(expected) = folder_dimensions(folder) else { return Ok(()) };
    let mut models = vec!["config.json"];
    for file in files {
        if file_dimensions(&Path::new(folder.name()).join(file)).is_some_and(|found| found != expected) {
            models.push(file);
        }
    }
    if models.len() > 1 {
        return Err(several_models(folder.name(), &models));
    }
    Ok(())
}

fn several_models(folder: &str, files: &[&str]) -> Error {
    let files = files.join(", ");
    Error::not_found(folder, format!("it holds several models; name the file of one (`-f`): {files}"))
}

/// The dimensions of a GGUF or UQFF file, if it can be read.
fn file_dimensions(path: &Path) -> Option<Dimensions> {
    if path.extension()? != "uqff" {
        return gguf_dimensions(&Gguf::open(path).ok()?);
    }
    match uqff::open(path).ok()? {
        Checkpoint::Folder(folder) => folder_dimensions(&folder),
        Checkpoint::Gguf(gguf) => gguf_dimensions(&gguf),
    }
}

fn gguf_dimensions(gguf: &Gguf) -> Option<Dimensions> {
    let number = |key| gguf.arch_value(key)?.as_usize();
    // GGUF counts the layers for multi-token prediction, and a config does not.
    let num_layers = number("block_count")?.saturating_sub(number("nextn_predict_layers").unwrap_or(0));
    Some(Dimensions { hidden_size: number("embedding_length")?, num_layers })
}

fn folder_dimensions(folder: &ModelFolder) -> Option<Dimensions> {
    let config = folder.config.get("text_config").unwrap_or(&folder.config);
    let number = |key: &str| config[key].as_u64().map(|number| number as usize);
    Some(Dimensions { hidden_size: number("hidden_size")?, num_layers: number("num_hidden_layers")? })
}

/// The words of a file's name, without those for its shard and its quantization.
fn model_name_words(file: &str) -> Vec<String> {
    let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
    let stem = match name.rsplit_once("-00001-of-").or(name.rsplit_once('.')) {
        Some((stem, _)) => stem,
        None => &name,
    };
    let mut words = Vec::new();
    let mut is_in_type_name = false;
    for word in stem.split(|character: char| !character.is_alphanumeric()) {
        let first_digit = word.find(|character: char| character.is_ascii_digit());
        let starts_type_name = first_digit.is_some_and(|at| TYPE_PREFIXES.contains(&&word[..at]));
        is_in_type_name = starts_type_name || (is_in_type_name && TYPE_SUFFIXES.contains(&word));
        if !is_in_type_name && !METHOD_WORDS.contains(&word) {
            words.push(word.to_owned());
        }
    }
    words
}
