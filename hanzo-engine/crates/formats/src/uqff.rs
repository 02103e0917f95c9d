//! Our UQFF: one file with all of a model, whose matrices the kernels read where they lie.
//!
//! `docs/quantization.md` gives the layout. mistral.rs's folders of the same name are read in `prequantized`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use serde::{Deserialize, Serialize};

use crate::checkpoint::has_tag;
use crate::file::{CUT_SHORT, Checksum, ModelFile};
use crate::gguf::{Gguf, writer};
use crate::repository::Repository;
use crate::{AtomicFile, Checkpoint, InputTransform, ModelFolder, StoredTensor, Tensors};

const MAGIC: &[u8; 4] = b"UQFF";
const VERSION: u32 = 2;
const HEADER_BYTES: usize = 64;
const ALIGNMENT: u64 = 64;
const MAX_INDEX_BYTES: u64 = 256 << 20;
/// A GGUF's tensors of up to this many values are kept in its copy, since some are settings.
const SMALL_TENSOR: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
struct Index {
    /// The text files of a model that came from a folder.
    files: BTreeMap<String, String>,
    /// Where the header of a model that came from GGUF is.
    gguf: Option<u64>,
    /// That of the GGUF header. Version 1 has none.
    gguf_checksum: Option<Hashed>,
    folds: Vec<InputTransform>,
    tensors: BTreeMap<String, Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    dtype: u32,
    shape: Vec<usize>,
    offset: u64,
    panels: bool,
    fold: Option<usize>,
    /// Version 1 has none.
    checksum: Option<Hashed>,
}

/// How many bytes something has, and their BLAKE3 hash in hexadecimal.
#[derive(Clone, Serialize, Deserialize)]
struct Hashed {
    bytes: u64,
    blake3: String,
}

impl Hashed {
    fn new(bytes: u64, hash: blake3::Hash) -> Self {
        Self { bytes, blake3: hash.to_string() }
    }

    fn at(&self, file: &ModelFile, offset: u64, subject: String) -> Result<Checksum> {
        let end = offset.checked_add(self.bytes).filter(|&end| end <= file.len);
        match (end, blake3::Hash::from_hex(&self.blake3)) {
            (Some(end), Ok(hash)) => Ok(Checksum { subject, bytes: offset..end, hash }),
            _ => Err(Error::file(
                &file.path,
                format!("its index is damaged: {subject} has an impossible checksum"),
            )),
        }
    }
}

pub(super) fn is_ours(path: &Path) -> Result<bool> {
    let file = ModelFile::open(path)?;
    Ok(file.len >= 4 && file.map(0, 4)?[..] == *MAGIC)
}

/// The files of the UQFF model that is asked for, or that is all a repository has.
pub(super) fn choose(
    repository: &Repository,
    named: &[String],
    tag: Option<&str>,
) -> Result<Option<Vec<String>>> {
    if let Some(file) = named.first() {
        return Ok(file.ends_with(".uqff").then(|| shards_with(repository, file)));
    }
    let is_other = |file: &str| {
        file.ends_with(".gguf") && !file.contains("mmproj")
            || file.ends_with(".safetensors") && file != "residual.safetensors"
    };
    let is_first = |file: &&str| file.ends_with(".uqff") && shards_with(repository, file)[0] == *file;
    let models = Vec::from_iter(repository.files().filter(is_first));
    match models.iter().filter(|file| tag.is_none_or(|tag| has_tag(file, tag))).collect::<Vec<_>>()[..] {
        _ if models.is_empty() || repository.files().any(is_other) => Ok(None),
        [only] => Ok(Some(shards_with(repository, only))),
        _ => Err(Error::not_found(
            &repository.name,
            format!("name one of its UQFF files (`-f`, `from_uqff`): {}", models.join(", ")),
        )),
    }
}

/// mistral.rs numbers its shards `name-0.uqff`, `name-1.uqff` and so on.
pub(super) fn shards_with(repository: &Repository, file: &str) -> Vec<String> {
    let numbered = file
        .strip_suffix(".uqff")
        .and_then(|name| name.rsplit_once('-'))
        .filter(|(_, number)| number.parse::<u32>().is_ok());
    let names =
        numbered.into_iter().flat_map(|(stem, _)| (0..).map(move |number| format!("{stem}-{number}.uqff")));
    let shards = Vec::from_iter(names.take_while(|name| repository.has(name)));
    if shards.iter().any(|shard| shard == file) { shards } else { vec![file.into()] }
}

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    let mut file = ModelFile::open(path)?;
    let Index { files, gguf, gguf_checksum, folds, tensors: entries } = read_index(&file)?;
    // A start reads the GGUF header, so that is verified now. The tensors are not read until they are used.
    if let Some((start, hashed)) = gguf.zip(gguf_checksum) {
        file.verify_part(&hashed.at(&file, start, "its GGUF header".into())?, &|| Ok(()))?;
    }
    file.checksums = checksums_of(&entries, &file)?;
    let file = Arc::new(file);
    let (folds, mut tensors) = (Vec::from_iter(folds.into_iter().map(Arc::new)), Tensors::new());
    for (name, Entry { dtype, shape, offset, panels, fold, .. }) in entries {
        let dtype = DType::from_id(dtype).ok_or_else(|| dtype.to_string());
        let mut tensor = StoredTensor::new(&file, name.clone(), shape, dtype, offset)?;
        let fitting =
            |index: usize| folds.get(index).filter(|fold| fold.is_valid_for(tensor.columns())).cloned();
        tensor.input_transform = fold
            .map(|index| fitting(index).ok_or_else(|| tensor.invalid("has a fold that does not fit it")))
            .transpose()?;
        tensors.insert(name, if panels { tensor.in_panels()? } else { tensor });
    }
    if let Some(start) = gguf {
        return Ok(Checkpoint::Gguf(Gguf { uqff_tensors: Some(tensors), ..Gguf::inside(&file, start)? }));
    }
    let texts = files.into_iter().map(|(name, text)| (name.clone(), (path.join(name), text.into())));
    ModelFolder::inside(path, texts.collect(), tensors).map(Checkpoint::Folder)
}

/// In the order of the file, and once for a tensor that has two names.
fn checksums_of(entries: &BTreeMap<String, Entry>, file: &ModelFile) -> Result<Vec<Checksum>> {
    let mut checksums = Vec::new();
    for (name, Entry { offset, checksum, .. }) in entries {
        if let Some(hashed) = checksum {
            checksums.push(hashed.at(file, *offset, format!("the tensor `{name}`"))?);
        }
    }
    checksums.sort_by_key(|checksum| checksum.bytes.start);
    checksums.dedup_by_key(|checksum| checksum.bytes.start);
    Ok(checksums)
}

fn read_index(file: &ModelFile) -> Result<Index> {
    let header = file.map(0, HEADER_BYTES)?;
    let number = |at: usize, len: usize| {
        header[at..at + len].iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
    };
    let (version, start, len) = (number(4, 4), number(8, 8), number(16, 8));
    let fault = |reason: &str| Error::file(&file.path, reason);
    if version > VERSION.into() {
        return Err(fault(&format!(
            "it has UQFF version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
        )));
    }
    if version == 0 || len > MAX_INDEX_BYTES {
        return Err(fault("its header is damaged; write it again"));
    }
    if start.saturating_add(len) > file.len {
        return Err(fault(CUT_SHORT));
    }
    let index = file.map(start, len as usize)?;
    if blake3::hash(&index).as_bytes()[..] != header[24..56] {
        return Err(fault("its index does not match its checksum, so the file is damaged; write it again"));
    }
    serde_json::from_slice(&index).map_err(|error| fault(&format!("its index is damaged: {error}")))
}

pub struct UqffWriter {
    output: AtomicFile,
    index: Index,
}

impl UqffWriter {
    /// Starts a file with all that `checkpoint` has been asked for besides its weights.
    pub fn create(path: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        let (mut output, mut index) = (AtomicFile::create(path)?, Index::default());
        output.write(&[0; HEADER_BYTES])?;
        match checkpoint {
            Checkpoint::Folder(folder) => {
                index.files = folder
                    .loaded_text_files()
                    .into_iter()
                    .map(|(name, (_, text))| (name, text.to_string()))
                    .collect();
            }
            Checkpoint::Gguf(file) => {
                let tensors = Vec::from_iter(file.tensors.values());
                let entries = Vec::from_iter(tensors.iter().map(|tensor| writer::TensorInfo {
                    name: tensor.name.clone(),
                    shape: tensor.shape.clone(),
                    dtype: tensor.dtype.clone().ok().filter(|_| tensor.element_count() <= SMALL_TENSOR),
                }));
                let start = output.len;
                output.hasher = Some(blake3::Hasher::new());
                writer::write(&mut output, &writer::EncodedMetadata::copy_from(file)?, &entries, |at| {
                    Ok(tensors[at].bytes()?.to_vec())
                })?;
                index.gguf = Some(start);
                index.gguf_checksum =
                    output.hasher.take().map(|hasher| Hashed::new(output.len - start, hasher.finalize()));
            }
        }
        Ok(Self { output, index })
    }

    /// Adds `bytes` with the shape and the fold of `like`.
    pub fn add_tensor(
        &mut self,
        name: &str,
        like: &StoredTensor,
        dtype: DType,
        panels: bool,
        bytes: &[u8],
    ) -> Result<()> {
        let folds = &mut self.index.folds;
        let fold = like.input_transform.as_deref().map(|fold| {
            folds.iter().position(|known| known == fold).unwrap_or_else(|| {
                folds.push(fold.clone());
                folds.len() - 1
            })
        });
        self.output.align(ALIGNMENT)?;
        let checksum = Some(Hashed::new(bytes.len() as u64, blake3::hash(bytes)));
        let entry = Entry {
            dtype: dtype as u32,
            shape: like.shape.clone(),
            offset: self.output.len,
            panels,
            fold,
            checksum,
        };
        self.index.tensors.insert(name.into(), entry);
        self.output.write(bytes)
    }

    /// Gives a second name to a tensor that has been added.
    pub fn add_alias(&mut self, name: &str, original: &str) {
        self.index.tensors.insert(name.into(), self.index.tensors[original].clone());
    }

    pub fn finish(mut self) -> Result<()> {
        let index = serde_json::to_vec(&self.index).map_err(|error| Error::Internal(error.to_string()))?;
        let [start, len] = [self.output.len, index.len() as u64].map(u64::to_le_bytes);
        self.output.write(&index)?;
        self.output.finish(
            &[&MAGIC[..], &VERSION.to_le_bytes(), &start, &len, blake3::hash(&index).as_bytes()].concat(),
        )
    }
}
