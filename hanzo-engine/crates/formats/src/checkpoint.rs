//! One opened model, in any format.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Result, machine};

use crate::gguf::Gguf;
use crate::integrity::verify_file;
use crate::tensor::distinct_files;
use crate::{ModelFolder, Tensors};

/// A model's config, tokenizer and tensor headers. A UQFF file is the variant that it was made from.
pub enum Checkpoint {
    Folder(ModelFolder),
    Gguf(Gguf),
}

impl Checkpoint {
    /// If this is one of the engine's own UQFF files, its tensors, which have their final names and layouts.
    pub fn uqff_tensors(&self) -> Option<&Tensors> {
        match self {
            Self::Folder(folder) => folder.uqff_tensors.as_ref(),
            Self::Gguf(gguf) => gguf.uqff_tensors.as_ref(),
        }
    }

    /// Reads all the weights that have checksums, and fails if any are damaged.
    pub fn verify_checksums(&self, reporter: &Reporter) -> Result<()> {
        let Some(tensors) = self.uqff_tensors() else { return Ok(()) };
        for file in distinct_files(tensors.values()) {
            verify_file(&file, machine::usable_cores(), &|| reporter.check_cancelled())?;
        }
        Ok(())
    }

    /// The format, as a model's information reports it.
    pub fn format_name(&self) -> &'static str {
        match self {
            _ if self.uqff_tensors().is_some() => "uqff",
            Self::Folder(folder) if folder.is_mistral_rs_uqff() => "uqff",
            Self::Folder(_) => "safetensors",
            Self::Gguf(_) => "gguf",
        }
    }
}
