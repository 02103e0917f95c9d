//! Refuses to guess among the different models that one folder or repository holds.

use std::collections::BTreeSet;
use std::path::Path;

use hanzo_engine_core::{Error, Result};

use crate::gguf::{Gguf, shard_names};
use crate::repository::Repository;
use crate::{Checkpoint, ModelFolder, uqff};

/// Words that, with any number after them, start the name of a type, as in `Q4_K_M` and `bf16`.
const TYPES: [&str; 10] = ["q", "iq", "tq", "pq", "ptq", "f", "fp", "bf", "mxfp", "nvfp"];
/// Words that say how a file was quantized, wherever they are.
const METHODS: [&str; 4] = ["ud", "i1", "imat", "imatrix"];
/// Words that may follow the start of a type's name.
const VARIANTS: [&str; 14] = ["0", "1", "4", "8", "k", "s", "m", "l", "xl", "xs", "xxs", "nl", "moe", "g64"];

/// The GGUF files that are models, each by its first shard.
pub(super) fn gguf_models(repository: &Repository) -> Vec<&str> {
    let is_first_shard = |file: &&str| shard_names(file).is_none_or(|shards| shards[0] == *file);
    let is_accessory = |file: &str| {
        file.contains("mmproj") || file.starts_with("imatrix") || file.ends_with(".imatrix.gguf")
    };
    let files = repository.files().filter(|file| file.ends_with(".gguf") && !is_accessory(file));
    files.filter(is_first_shard).collect()
}

/// Fails unless the files' names differ only in their quantization.
pub(super) fn require_one_model(repository: &Repository, files: &[&str]) -> Result<()> {
    let names: BTreeSet<_> = files.iter().map(|file| model_name(file)).collect();
    if names.len() > 1 { Err(several_models(repository.name.as_str(), files)) } else { Ok(()) }
}

/// The models that a local folder has as single files. A Hub repository is one model, whatever else it has.
pub(super) fn local_model_files(repository: &Repository) -> Vec<&str> {
    if !Path::new(&repository.name).is_dir() {
        return Vec::new();
    }
    let is_ours = |file: &&str| {
        file.ends_with(".uqff")
            && repository.origin.local(file).is_some_and(|path| uqff::is_ours(&path).unwrap_or(false))
    };
    gguf_models(repository).into_iter().chain(repository.files().filter(is_ours)).collect()
}

/// Fails if one of `files`, which lie beside a folder's own weights, is of another size of model than those.
pub(super) fn require_conversions_of(folder: &ModelFolder, files: &[String]) -> Result<()> {
    let Some(own) = dimensions_in_config(folder) else { return Ok(()) };
    let differs = |file: &&String| {
        let path = Path::new(folder.name()).join(file);
        let opened =
            if file.ends_with(".uqff") { uqff::open(&path) } else { Gguf::open(&path).map(Checkpoint::Gguf) };
        opened.ok().and_then(|checkpoint| dimensions(&checkpoint)).is_some_and(|theirs| theirs != own)
    };
    let others = Vec::from_iter(files.iter().filter(differs).map(String::as_str));
    if others.is_empty() {
        return Ok(());
    }
    Err(several_models(folder.name(), &[&["config.json"], &others[..]].concat()))
}

fn several_models(folder: &str, files: &[&str]) -> Error {
    let files = files.join(", ");
    Error::not_found(folder, format!("it holds several models; name the file of one (`-f`): {files}"))
}

/// The hidden size and the number of layers.
fn dimensions(checkpoint: &Checkpoint) -> Option<[usize; 2]> {
    match checkpoint {
        Checkpoint::Folder(folder) => dimensions_in_config(folder),
        Checkpoint::Gguf(file) => {
            let number = |key| file.arch_value(key)?.as_usize();
            let layers = number("block_count")?.saturating_sub(number("nextn_predict_layers").unwrap_or(0));
            Some([number("embedding_length")?, layers])
        }
    }
}

fn dimensions_in_config(folder: &ModelFolder) -> Option<[usize; 2]> {
    let config = folder.config.get("text_config").unwrap_or(&folder.config);
    let number = |key: &str| config[key].as_u64().map(|number| number as usize);
    Some([number("hidden_size")?, number("num_hidden_layers")?])
}

/// The words of a file's name, less those for its shard and its quantization.
fn model_name(file: &str) -> Vec<String> {
    let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
    let stem = name.rsplit_once("-00001-of-").or(name.rsplit_once('.')).map_or(&*name, |(stem, _)| stem);
    let mut words = Vec::new();
    let mut is_in_type = false;
    for word in stem.split(|character: char| !character.is_alphanumeric()) {
        let number = word.find(|character: char| character.is_ascii_digit());
        let starts_type = number.is_some_and(|at| TYPES.contains(&&word[..at]));
        is_in_type = starts_type || is_in_type && VARIANTS.contains(&word);
        if !is_in_type && !METHODS.contains(&word) {
            words.push(word.to_owned());
        }
    }
    words
}
