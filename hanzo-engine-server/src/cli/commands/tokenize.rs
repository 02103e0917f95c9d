//! `tokenize`: prints the ids of a text.

use std::path::PathBuf;

use anyhow::Result;

use super::show;
use crate::cli::args::{MAX_PROMPT_MIB, ModelArgs, read_input};

#[derive(clap::Args)]
pub struct Args {
    /// A UTF-8 file with the text, or - for standard input
    #[arg(long, default_value = "-")]
    file: PathBuf,
    /// The text itself
    #[arg(short, long, conflicts_with = "file", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let tokenizer = self.model.builder()?.build_tokenizer_blocking()?;
        let text = self.prompt.map_or_else(|| read_input(&self.file, MAX_PROMPT_MIB), Ok)?;
        Ok(show(&format!("{}\n", serde_json::to_string(&tokenizer.encode(&text, false)?)?))?)
    }
}
