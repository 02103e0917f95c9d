//! `train-gate`: teaches an AnyMoE gate which adapter each kind of prompt is for.

use std::path::PathBuf;

use anyhow::Result;
use hanzo_engine::GateExamples;

use super::{note, printable};
use crate::cli::args::LoadArgs;

#[derive(clap::Args)]
pub struct Args {
    /// CSV, JSON or JSON lines with a `prompt` and an `expert`: an adapter's name, or base
    #[arg(long, value_name = "FILE")]
    examples: PathBuf,
    /// Where to save the gate, for --gate
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    load: LoadArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let examples = GateExamples::from_path(&self.examples)?;
        let gate = self.load.builder()?.build_blocking()?.train_gate(examples)?;
        gate.save(&self.output)?;
        if !self.load.source.model.quiet {
            let experts = Vec::from_iter(gate.experts()).join(", ");
            note(&printable(&format!("Wrote {}, which chooses among {experts}.", self.output.display())));
        }
        Ok(())
    }
}
