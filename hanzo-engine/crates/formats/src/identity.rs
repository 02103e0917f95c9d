//! One digest for all that a model's results depend on.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};

use crate::adapter::{LoraWeights, XLoraWeights};
use crate::file::ModelFile;
use crate::{DiskCache, StoredTensor};

const HASHED_AT_ONCE: usize = 64 << 20;

/// Changing what is noted, or how, makes every saved context stale.
#[derive(Clone, Default)]
pub struct ModelFingerprint {
    facts: blake3::Hasher,
    files: Vec<Arc<ModelFile>>,
}

impl ModelFingerprint {
    pub fn add_setting(&mut self, fact: impl Display) {
        self.facts.update(format!("{fact}\n").as_bytes());
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        ModelFile::open(path).map(|file| self.files.push(file.into()))
    }

    pub fn add_tensors<'a>(&mut self, tensors: impl IntoIterator<Item = &'a StoredTensor>) {
        for StoredTensor { file, .. } in tensors {
            if !self.files.iter().any(|known| Arc::ptr_eq(known, file)) {
                self.files.push(Arc::clone(file));
            }
        }
    }

    pub fn add_lora(&mut self, lora: &LoraWeights) {
        lora.pairs.values().for_each(|pair| self.add_setting(pair.scale));
        self.add_tensors(lora.pairs.values().map(|pair| &pair.up).chain(lora.replaced.values()));
    }

    pub fn add_xlora(&mut self, files: &XLoraWeights) {
        self.add_setting(&files.config);
        self.add_tensors(files.classifier.values());
        files.adapters.iter().for_each(|lora| self.add_lora(lora));
    }

    /// A digest that reads only a sample of each file. It tells apart models, but not a small change to one.
    pub fn sampled_digest(&self) -> Result<String> {
        const SAMPLES: u64 = 64;
        const SAMPLE_BYTES: u64 = 4096;
        let mut hasher = self.facts.clone();
        for file in self.files.iter().filter(|file| file.len > 0) {
            for offset in (0..SAMPLES).map(|sample| file.len / SAMPLES * sample) {
                hasher.update(&file.map(offset, SAMPLE_BYTES.min(file.len - offset) as usize)?);
            }
        }
        Ok(hasher.finalize().to_string())
    }

    /// Each file is read through once. After that `archive` has its hash, for as long as the file is unchanged.
    pub fn digest(mut self, archive: &mut DiskCache) -> Result<Digest> {
        for file in &self.files {
            let (key, mut hash) = (blake3::hash(stamp(file)?.as_bytes()).into(), Digest::default());
            if !(archive.touch(&key, SystemTime::now()) && archive.read(&key, &mut hash)) {
                hash = hash_of(file)?;
                // With a full disk, the model still loads.
                let _ = archive.write(&key, &hash, SystemTime::now());
            }
            self.facts.update(&hash);
        }
        Ok(self.facts.finalize().into())
    }
}

fn stamp(file: &ModelFile) -> Result<String> {
    let metadata = file.metadata().map_err(Error::io(&file.path))?;
    // Copying can keep a file's modification time, but not this one.
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let changed = metadata.created().ok();
    Ok(format!(
        "{:?}",
        (std::path::absolute(&file.path).ok(), metadata.len(), metadata.modified().ok(), changed)
    ))
}

fn hash_of(file: &ModelFile) -> Result<Digest> {
    let mut hasher = blake3::Hasher::new();
    for offset in (0..file.len).step_by(HASHED_AT_ONCE) {
        hasher.update(&file.map(offset, HASHED_AT_ONCE.min((file.len - offset) as usize))?);
    }
    Ok(hasher.finalize().into())
}
