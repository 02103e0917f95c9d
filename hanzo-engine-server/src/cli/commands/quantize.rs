//! `quantize`: writes a model as one file.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::note;
use crate::cli::args::FileArgs;
use crate::cli::option_flags::{OptionFlags, ReadingWeights};
use crate::cli::signals::StopSignals;
use crate::cli::values::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, whose name ends with .uqff or .gguf. One that exists is replaced once the new one is whole
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    source: FileArgs,
    #[command(flatten)]
    weights: OptionFlags<ReadingWeights>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut settings = self.source.settings()?;
        settings.options.extend(&self.weights.settings);
        let builder = self.source.model.builder_of(&settings)?;
        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            // The signals are caught before the file is begun. Dropping the work deletes that.
            let mut signals = StopSignals::catch()?;
            tokio::select! {
                biased;
                () = signals.next() => bail!("interrupted before {} was written", self.output.display()),
                written = builder.quantize(&self.output) => Ok(written?),
            }
        })?;
        if !self.source.model.quiet {
            note(&format!("Wrote {} ({}).", self.output.display(), Bytes(self.output.metadata()?.len())));
        }
        Ok(())
    }
}
