//! This engine's UQFF: one file with a whole model, whose matrices the CPU kernels read in place.
//!
//! The file has a header of 64 bytes, a copy of the source's GGUF header if it had one, the tensors, and a JSON index.
//! `docs/quantization.md` specifies the layout. mistral.rs has a different format of the same name, which
//! [`prequantized`](crate::prequantized) reads.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use serde::{Deserialize, Serialize};

use crate::gguf::writer::{self, EncodedMetadata, TensorInfo};
use crate::gguf::{Gguf, unsupported_type_id, unsupported_type_name};
use crate::integrity::{Checksum, verified};
use crate::model_file::{ModelFile, TRUNCATED};
use crate::{AtomicFile, Checkpoint, InputTransform, ModelFolder, StoredTensor, Tensors};

const MAGIC: &[u8; 4] = b"UQFF";
const VERSION: u32 = 2;
const HEADER_BYTES: usize = 64;
const ALIGNMENT: u64 = 64;
const MAX_INDEX_BYTES: u64 = 256 << 20;
/// The copy of a GGUF header keeps the data of tensors up to this size, since some of them are settings.
const MAX_SETTING_ELEMENTS: usize = 1024;

/// What follows the magic number. Numbers are little-endian.
struct Header {
    version: u32,
    index_offset: u64,
    index_len: u64,
    index_hash: [u8; blake3::OUT_LEN],
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (version, rest) = bytes.get(MAGIC.len()..)?.split_first_chunk()?;
        let (index_offset, rest) = rest.split_first_chunk()?;
        let (index_len, rest) = rest.split_first_chunk()?;
        Some(Self {
            version: u32::from_le_bytes(*version),
            index_offset: u64::from_le_bytes(*index_offset),
            index_len: u64::from_le_bytes(*index_len),
            index_hash: *rest.first_chunk()?,
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(self.version.to_le_bytes());
        bytes.extend(self.index_offset.to_le_bytes());
        bytes.extend(self.index_len.to_le_bytes());
        bytes.extend(self.index_hash);
        bytes
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    /// The text files of a model that came from a folder.
    files: BTreeMap<String, String>,
    /// For a model that came from GGUF, the offset of the copy of its header.
    #[serde(rename = "gguf")]
    gguf_offset: Option<u64>,
    /// The checksum of the GGUF header. Version 1 has none.
    gguf_checksum: Option<StoredChecksum>,
    #[serde(rename = "folds")]
    input_transforms: Vec<InputTransform>,
    tensors: BTreeMap<String, IndexEntry>,
}

#[derive(Clone, Serialize, Deserialize)]
struct IndexEntry {
    dtype: u32,
    shape: Vec<usize>,
    offset: u64,
    /// Whether the tensor is in the CPU kernels' layout, and not row-major.
    panels: bool,
    /// An index into [`Index::input_transforms`].
    #[serde(rename = "fold")]
    input_transform: Option<usize>,
    /// Version 1 has none.
    checksum: Option<StoredChecksum>,
}

/// The length of some bytes, and their BLAKE3 hash in hexadecimal.
#[derive(Clone, Serialize, Deserialize)]
struct StoredChecksum {
    bytes: u64,
    blake3: String,
}

impl StoredChecksum {
    fn new(bytes: u64, hash: blake3::Hash) -> Self {
        Self { bytes, blake3: hash.to_string() }
    }

    /// Places the checksum at `offset` in `file`. `subject` names what is there.
    fn locate(&self, file: &ModelFile, offset: u64, subject: String) -> Result<Checksum> {
        let end = offset.saturating_add(self.bytes);
        match blake3::Hash::from_hex(&self.blake3) {
            Ok(hash) if end <= file.len => Ok(Checksum { subject, range: offset..end, hash }),
            _ => {
                let reason = format!("its index is damaged: {subject} has an impossible checksum");
                Err(Error::file(&file.path, reason))
            }
        }
    }
}

impl Index {
    fn read(file: &ModelFile) -> Result<Self> {
        let invalid = |reason: &str| Error::file(&file.path, reason);
        let header = Header::parse(&file.map(0, HEADER_BYTES)?).ok_or_else(|| invalid(TRUNCATED))?;
        let version = header.version;
        if version > VERSION {
            return Err(invalid(&format!(
                "it has UQFF version {version}, and this release reads up to {VERSION}; upgrade hanzo-engine"
            )));
        }
        if version == 0 || header.index_len > MAX_INDEX_BYTES {
            return Err(invalid("its header is damaged; write it again"));
        }
        let json = file.map(header.index_offset, header.index_len as usize)?;
        if blake3::hash(&json) != header.index_hash {
            return Err(invalid(
                "its index does not match its checksum, so the file is damaged; write it again",
            ));
        }
        serde_json::from_slice(&json).map_err(|error| invalid(&format!("its index is damaged: {error}")))
    }

    /// The tensors' checksums in the order of the file. A tensor with two names is listed once.
    fn tensor_checksums(&self, file: &ModelFile) -> Result<Vec<Checksum>> {
        let mut checksums = Vec::new();
        for (name, entry) in &self.tensors {
            if let Some(checksum) = &entry.checksum {
                checksums.push(checksum.locate(file, entry.offset, format!("the tensor `{name}`"))?);
            }
        }
        checksums.sort_by_key(|checksum| checksum.range.start);
        checksums.dedup_by_key(|checksum| checksum.range.start);
        Ok(checksums)
    }

    /// The position of `transform` in the list, to which it is added if it is new.
    fn intern(&mut self, transform: &InputTransform) -> usize {
        if let Some(position) = self.input_transforms.iter().position(|known| known == transform) {
            return position;
        }
        self.input_transforms.push(transform.clone());
        self.input_transforms.len() - 1
    }
}

impl IndexEntry {
    fn into_tensor(
        self,
        file: &Arc<ModelFile>,
        name: String,
        transforms: &[Arc<InputTransform>],
    ) -> Result<StoredTensor> {
        let dtype = DType::from_id(self.dtype).ok_or_else(|| unsupported_type_name(self.dtype));
        let mut tensor = StoredTensor::new(file, name, self.shape, dtype, self.offset)?;
        if let Some(position) = self.input_transform {
            let transform = transforms
                .get(position)
                .filter(|transform| transform.is_valid_for(tensor.columns()))
                .ok_or_else(|| tensor.invalid("has a rotation or a column order that does not fit it"))?;
            tensor.input_transform = Some(Arc::clone(transform));
        }
        if self.panels { tensor.into_panels() } else { Ok(tensor) }
    }
}

/// Whether the file is in this engine's UQFF, and not in mistral.rs's or another format.
pub(crate) fn has_magic(path: &Path) -> Result<bool> {
    let file = ModelFile::open(path)?;
    Ok(file.len >= MAGIC.len() as u64 && file.map(0, MAGIC.len())?[..] == *MAGIC)
}

/// Opens a file as the kind of checkpoint that it was made from. No tensor is read or verified.
pub(crate) fn open(path: &Path) -> Result<Checkpoint> {
    let mut file = ModelFile::open(path)?;
    let index = Index::read(&file)?;
    if let (Some(offset), Some(checksum)) = (index.gguf_offset, &index.gguf_checksum) {
        checksum.locate(&file, offset, "its GGUF header".into())?.verify(&file, &|| Ok(()))?;
    }
    file.checksums = index.tensor_checksums(&file)?;
    let file = Arc::new(file);

    let transforms: Vec<_> = index.input_transforms.into_iter().map(Arc::new).collect();
    let mut tensors = Tensors::new();
    for (name, entry) in index.tensors {
        tensors.insert(name.clone(), entry.into_tensor(&file, name, &transforms)?);
    }
    match index.gguf_offset {
        Some(offset) => {
            Ok(Checkpoint::Gguf(Gguf { uqff_tensors: Some(tensors), ..Gguf::read_at(&file, offset)? }))
        }
        None => ModelFolder::from_uqff(path, index.files, tensors).map(Checkpoint::Folder),
    }
}

/// Writes a UQFF file, one tensor at a time.
pub struct UqffWriter {
    path: PathBuf,
    output: AtomicFile,
    index: Index,
}

impl UqffWriter {
    /// Starts a file with everything but the weights: a GGUF's header, or the text files that have been read so far.
    pub fn create(path: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        let mut writer =
            Self { path: path.into(), output: AtomicFile::create(path)?, index: Index::default() };
        // `finish` fills in the header.
        writer.output.write(&[0; HEADER_BYTES])?;
        match checkpoint {
            Checkpoint::Folder(folder) => writer.index.files = folder.loaded_text_files(),
            Checkpoint::Gguf(gguf) => writer.copy_gguf_header(gguf)?,
        }
        Ok(writer)
    }

    fn copy_gguf_header(&mut self, gguf: &Gguf) -> Result<()> {
        let tensors: Vec<_> = gguf.tensors.values().collect();
        let infos: Vec<_> = tensors
            .iter()
            .map(|tensor| TensorInfo {
                name: tensor.name.clone(),
                shape: tensor.shape.clone(),
                dtype: tensor.dtype.clone().ok().filter(|_| tensor.element_count() <= MAX_SETTING_ELEMENTS),
                is_integer: false,
            })
            .collect();
        let metadata = EncodedMetadata::copy_from(gguf)?;

        let offset = self.output.len;
        self.output.hasher = Some(blake3::Hasher::new());
        writer::write(&mut self.output, &metadata, &infos, |index| Ok(Box::new(tensors[index].bytes()?)))?;
        let len = self.output.len - offset;
        self.index.gguf_offset = Some(offset);
        self.index.gguf_checksum =
            self.output.hasher.take().map(|hasher| StoredChecksum::new(len, hasher.finalize()));
        Ok(())
    }

    /// Adds `bytes` as a tensor with the shape and the input transform of `source`.
    pub fn add_tensor(
        &mut self,
        name: &str,
        source: &StoredTensor,
        dtype: DType,
        is_in_panels: bool,
        bytes: &[u8],
    ) -> Result<()> {
        self.add_entry(name, source, dtype as u32, is_in_panels, bytes)
    }

    /// Copies a tensor from its file, without holding it in memory. It may have a type that the kernels lack.
    pub fn add_as_stored(&mut self, name: &str, tensor: &StoredTensor) -> Result<()> {
        let (type_id, bytes) = match unsupported_type_id(&tensor.type_name()) {
            Some(type_id) => (type_id, tensor.stored_bytes()?),
            None => (tensor.supported_dtype()? as u32, tensor.bytes()?),
        };
        self.add_entry(name, tensor, type_id, false, &bytes)
    }

    fn add_entry(
        &mut self,
        name: &str,
        source: &StoredTensor,
        type_id: u32,
        is_in_panels: bool,
        bytes: &[u8],
    ) -> Result<()> {
        self.output.align(ALIGNMENT)?;
        let entry = IndexEntry {
            dtype: type_id,
            shape: source.shape.clone(),
            offset: self.output.len,
            panels: is_in_panels,
            input_transform: source.input_transform.as_deref().map(|transform| self.index.intern(transform)),
            checksum: Some(StoredChecksum::new(bytes.len() as u64, blake3::hash(bytes))),
        };
        self.index.tensors.insert(name.into(), entry);
        self.output.write(bytes)
    }

    /// Gives a second name to a tensor that has been added.
    pub fn add_alias(&mut self, name: &str, original: &str) {
        self.index.tensors.insert(name.into(), self.index.tensors[original].clone());
    }

    /// Completes the file, and records it as verified, so that its first request need not wait for its checksums.
    pub fn finish(mut self) -> Result<()> {
        let json = serde_json::to_vec(&self.index).map_err(|error| Error::Internal(error.to_string()))?;
        let header = Header {
            version: VERSION,
            index_offset: self.output.len,
            index_len: json.len() as u64,
            index_hash: blake3::hash(&json).into(),
        };
        self.output.write(&json)?;
        self.output.finish(&header.to_bytes())?;

        let mut file = ModelFile::open(&self.path)?;
        file.checksums = self.index.tensor_checksums(&file)?;
        verified::insert(&file);
        Ok(())
    }
}
