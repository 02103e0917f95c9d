//! `perplexity`: what a quantization costs on a text.

use std::path::PathBuf;

use anyhow::Result;
use hanzo_engine::PerplexityRequest;
use hanzo_engine::config::Spelling;

use super::show;
use crate::cli::args::{LoadArgs, MAX_PROMPT_MIB, read_input};
use crate::cli::cluster::lead_or_follow;
use crate::cli::values::set;
use crate::model_settings::ModelSettings;

#[derive(clap::Args)]
pub struct Args {
    /// The text to score, or - for standard input
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Also measure the divergence from this model, which is loaded as it is stored
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// The length of a chunk, whose second half is predicted
    #[arg(long, value_name = "TOKENS", default_value_t = 512)]
    chunk_tokens: usize,
    /// Score only this many chunks [default: all]
    #[arg(long, value_name = "COUNT")]
    chunks: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Some(builder) = lead_or_follow(self.load.builder()?)? else { return Ok(()) };
        let request = PerplexityRequest::new(read_input(&self.text, MAX_PROMPT_MIB)?)
            .with_chunk_tokens(self.chunk_tokens);
        let mut request = set(request, self.chunks, PerplexityRequest::with_max_chunks);
        let model = builder.build_blocking()?;
        if let Some(model_id) = self.base {
            let given = self.load.settings()?;
            let mut base = ModelSettings::new(model_id, Spelling::Flag);
            for option in ["threads", "device"] {
                base.options.set(option, given.options.get(option).cloned());
            }
            let base = self.load.source.model.builder_of(&base)?.build_blocking()?;
            request = request.with_base(&base);
        }
        let result = model.perplexity(request)?;
        if self.json {
            return Ok(show(&format!("{}\n", serde_json::json!(result)))?);
        }
        show(&format!(
            "perplexity       {:.4} ± {:.4} over {} tokens\n",
            result.perplexity, result.standard_error, result.tokens
        ))?;
        if let Some(other) = result.divergence {
            show(&format!(
                "base perplexity  {:.4}\nKL divergence    {:.5}\nsame top token   {:.1}%\n",
                other.base_perplexity,
                other.kl_divergence,
                100.0 * other.same_top_token
            ))?;
        }
        Ok(())
    }
}
