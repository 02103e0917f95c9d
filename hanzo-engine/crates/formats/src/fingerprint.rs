//! One digest of everything that a model's results depend on: its files, its adapters and its settings.
//!
//! The disk prefix cache is keyed by it. So changing what is added, or how, invalidates every cache that users have.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};

use crate::adapter::{LoraWeights, XLoraWeights};
use crate::model_file::ModelFile;
use crate::{DiskCache, StoredTensor};

const HASH_CHUNK_BYTES: usize = 64 << 20;

#[derive(Clone, Default)]
pub struct ModelFingerprint {
    settings: blake3::Hasher,
    /// They are not read until a digest is asked for.
    files: Vec<Arc<ModelFile>>,
}

impl ModelFingerprint {
    pub fn add_setting(&mut self, setting: impl Display) {
        self.settings.update(format!("{setting}\n").as_bytes());
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        self.files.push(Arc::new(ModelFile::open(path)?));
        Ok(())
    }

    /// Adds the files that `tensors` are in.
    pub fn add_tensors<'a>(&mut self, tensors: impl IntoIterator<Item = &'a StoredTensor>) {
        for StoredTensor { file, .. } in tensors {
            if !self.files.iter().any(|known| Arc::ptr_eq(known, file)) {
                self.files.push(Arc::clone(file));
            }
        }
    }

    pub fn add_lora(&mut self, lora: &LoraWeights) {
        for pair in lora.pairs.values() {
            self.add_setting(pair.scale);
            self.add_tensors([&pair.up]);
        }
        self.add_tensors(lora.replaced.values());
    }

    pub fn add_xlora(&mut self, xlora: &XLoraWeights) {
        self.add_setting(&xlora.config);
        self.add_tensors(xlora.classifier.values());
        for lora in &xlora.adapters {
            self.add_lora(lora);
        }
    }

    /// A quick digest that reads only samples of each file. It tells models apart, but misses a small change to one.
    pub fn sampled_digest(&self) -> Result<String> {
        const SAMPLES: u64 = 64;
        const SAMPLE_BYTES: u64 = 4096;
        let mut hasher = self.settings.clone();
        for file in self.files.iter().filter(|file| file.len > 0) {
            for sample in 0..SAMPLES {
                let offset = file.len / SAMPLES * sample;
                hasher.update(&file.map(offset, SAMPLE_BYTES.min(file.len - offset) as usize)?);
            }
        }
        Ok(hasher.finalize().to_string())
    }

    /// The digest of every byte. A file is read only once: `cache` keeps its hash for as long as it is unchanged.
    pub fn digest(self, cache: &mut DiskCache) -> Result<Digest> {
        let mut hasher = self.settings;
        for file in &self.files {
            hasher.update(&cached_file_hash(file, cache)?);
        }
        Ok(hasher.finalize().into())
    }
}

fn cached_file_hash(file: &ModelFile, cache: &mut DiskCache) -> Result<Digest> {
    let key = file_version_key(file)?;
    let mut hash = Digest::default();
    if cache.touch(&key, SystemTime::now()) && cache.read(&key, &mut hash) {
        return Ok(hash);
    }
    let hash = hash_file(file)?;
    // A full disk must not fail the load.
    let _ = cache.write(&key, &hash, SystemTime::now());
    Ok(hash)
}

/// A key that changes whenever the file is written, replaced or moved.
fn file_version_key(file: &ModelFile) -> Result<Digest> {
    let metadata = file.metadata().map_err(Error::io(&file.path))?;
    // Copying over a file can preserve its modification time, but not its change time.
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let changed = metadata.created().ok();
    let version = (std::path::absolute(&file.path).ok(), metadata.len(), metadata.modified().ok(), changed);
    Ok(blake3::hash(format!("{version:?}").as_bytes()).into())
}

fn hash_file(file: &ModelFile) -> Result<Digest> {
    let mut hasher = blake3::Hasher::new();
    for offset in (0..file.len).step_by(HASH_CHUNK_BYTES) {
        hasher.update(&file.map(offset, HASH_CHUNK_BYTES.min((file.len - offset) as usize))?);
    }
    Ok(hasher.finalize().into())
}
