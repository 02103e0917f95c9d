//! `embed`, `rerank` and `classify`. Each prints a line of JSON for each text.

use std::io::{BufWriter, IsTerminal, Write};

use anyhow::{Result, ensure};
use hanzo_engine::{ClassificationRequest, EmbeddingRequest, InputUsage, RerankRequest};
use serde::Serialize;

use super::lines::Lines;
use super::note;
use crate::cli::args::{LoadArgs, read_input};
use crate::cli::values::set;

const MAX_INPUT_MIB: u64 = 256;

#[derive(clap::Args)]
pub struct Texts {
    /// A text; may be repeated [default: each line of standard input]
    #[arg(short, long, allow_hyphen_values = true)]
    text: Vec<String>,
    /// Cut the end off a text that is too long, instead of refusing it; `rerank` always does
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(clap::Args)]
pub struct Embed {
    /// Keep only this many values of each vector, and scale those to a length of one
    #[arg(long, value_name = "COUNT")]
    dimensions: Option<usize>,
    /// query, document, or another of the model's prompts to put before each text
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    #[command(flatten)]
    texts: Texts,
}

#[derive(clap::Args)]
pub struct Rerank {
    /// What the texts should answer
    #[arg(long, allow_hyphen_values = true)]
    query: String,
    /// Print only this many of the best
    #[arg(long, value_name = "COUNT")]
    top_n: Option<usize>,
    /// Read only this many tokens of each text [default: as many as fit]
    #[arg(long, value_name = "COUNT")]
    max_tokens_per_doc: Option<usize>,
    #[command(flatten)]
    texts: Texts,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    score: f32,
    text: &'a str,
}

#[derive(Serialize)]
struct Scored<'a> {
    label: &'a str,
    score: f32,
}

impl Embed {
    pub fn run(self) -> Result<()> {
        let builder = self.texts.load.builder()?;
        let mut request = EmbeddingRequest::builder()
            .add_prompts(self.texts.read()?)
            .with_truncate_sequence(self.texts.truncate);
        request = set(request, self.dimensions, EmbeddingRequest::with_dimensions);
        request = set(request, self.prompt_name, EmbeddingRequest::with_prompt_name);
        let response = builder.build_blocking()?.send_embedding_request(request)?;
        print(response.embeddings, response.usage)
    }
}

impl Rerank {
    pub fn run(self) -> Result<()> {
        let builder = self.texts.load.builder()?;
        let texts = self.texts.read()?;
        let mut request = set(RerankRequest::new(self.query, &texts), self.top_n, RerankRequest::with_top_n);
        request = set(request, self.max_tokens_per_doc, RerankRequest::with_max_tokens_per_doc);
        let response = builder.build_blocking()?.send_rerank_request(request)?;
        print(
            response.results.iter().map(|found| Ranked {
                index: found.index,
                score: found.score,
                text: &texts[found.index],
            }),
            response.usage,
        )
    }
}

impl Texts {
    pub fn classify(self) -> Result<()> {
        let builder = self.load.builder()?;
        let request = ClassificationRequest::new().with_truncate_sequence(self.truncate);
        let request = self.read()?.into_iter().fold(request, ClassificationRequest::add_text);
        let response = builder.build_blocking()?.send_classification_request(request)?;
        let lines = response.results.iter().map(|labels| {
            Vec::from_iter(labels.iter().map(|each| Scored { label: &each.label, score: each.score }))
        });
        print(lines, response.usage)
    }

    fn read(&self) -> Result<Vec<String>> {
        if !self.text.is_empty() {
            return Ok(self.text.clone());
        }
        ensure!(!std::io::stdin().is_terminal(), "give texts with -t, or one to a line on standard input");
        let input = read_input("-".as_ref(), MAX_INPUT_MIB)?;
        Lines::new(input.as_bytes(), MAX_INPUT_MIB).collect()
    }
}

fn print(lines: impl IntoIterator<Item = impl Serialize>, usage: InputUsage) -> Result<()> {
    let mut stdout = BufWriter::new(std::io::stdout().lock());
    for line in lines {
        writeln!(stdout, "{}", serde_json::to_string(&line)?)?;
    }
    if usage.truncated_inputs > 0 {
        note(&format!("texts cut short: {}", usage.truncated_inputs));
    }
    Ok(stdout.flush()?)
}
