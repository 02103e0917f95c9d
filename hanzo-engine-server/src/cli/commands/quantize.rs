//! `quantize`: writes a model as one file.

use std::path::PathBuf;

use anyhow::Result;

use super::note;
use crate::cli::args::FileArgs;
use crate::cli::weights::QuantizationArgs;
use crate::model_settings::{Bytes, ModelSettings};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, whose name ends with .uqff or .gguf. One that exists is replaced once the new one is whole
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Threads to compute with [default: the physical cores that this process may use]
    #[arg(long)]
    threads: Option<usize>,
    #[command(flatten)]
    source: FileArgs,
    #[command(flatten)]
    quantization: QuantizationArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let settings =
            ModelSettings { threads: self.threads, ..self.quantization.apply(self.source.settings()?) };
        self.source.model.builder_of(&settings)?.quantize_blocking(&self.output)?;
        if !self.source.model.quiet {
            note(&format!("Wrote {} ({}).", self.output.display(), Bytes(self.output.metadata()?.len())));
        }
        Ok(())
    }
}
