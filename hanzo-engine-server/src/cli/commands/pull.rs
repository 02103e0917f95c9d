//! `pull`: downloads a model for later.

use anyhow::Result;

use super::{note, printable};
use crate::cli::args::FileArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: FileArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let info = self.source.builder()?.download_blocking()?;
        if !self.source.model.quiet {
            let quantization = info.quantization_type.unwrap_or_default();
            note(&printable(&format!(
                "The model is on this machine: {} in {quantization}.",
                info.architecture
            )));
        }
        Ok(())
    }
}
