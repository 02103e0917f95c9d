//! `complete`: continues a raw prompt.

use std::io::IsTerminal;

use anyhow::{Result, bail};
use hanzo_engine::CompletionRequest;

use super::show;
use crate::cli::args::{LoadArgs, MAX_PROMPT_MIB, SamplingArgs, read_input};
use crate::cli::cluster::lead_or_follow;

#[derive(clap::Args)]
pub struct Args {
    /// The text to continue [default: standard input]
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The text that follows, for a model that can fill in the middle
    #[arg(long, allow_hyphen_values = true)]
    suffix: Option<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Some(builder) = lead_or_follow(self.load.builder()?)? else { return Ok(()) };
        let prompt = match self.prompt {
            Some(prompt) => prompt,
            None if std::io::stdin().is_terminal() => {
                bail!("give the text to continue with -p, or on standard input")
            }
            None => read_input("-".as_ref(), MAX_PROMPT_MIB)?,
        };
        let request = match self.suffix {
            Some(suffix) => CompletionRequest::infill(prompt, suffix),
            None => CompletionRequest::new(prompt),
        };
        let model = builder.build_blocking()?;
        for piece in model.stream_completion_request(self.sampling.apply(request))? {
            show(piece.text()?)?;
        }
        if std::io::stdout().is_terminal() {
            show("\n")?;
        }
        Ok(())
    }
}
