//! `embed`, `rerank` and `classify`. Each prints a line of JSON for each text.

use std::io::{BufWriter, IsTerminal, Write};

use anyhow::{Result, ensure};
use hanzo_engine::{
    ClassificationRequest, EmbeddingRequest, InputUsage, RequestBuilder, RerankRequest, TextMessageRole,
};
use serde::Serialize;

use super::lines::Lines;
use super::{note, show};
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

#[derive(clap::Args)]
pub struct Classify {
    /// An answer to score, with a chat model that is given each text as a message; may be repeated
    #[arg(long = "label", value_name = "LABEL", allow_hyphen_values = true)]
    labels: Vec<String>,
    /// The system prompt, which tells that model what the labels mean
    #[arg(long, requires = "labels", allow_hyphen_values = true)]
    system: Option<String>,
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

impl Classify {
    pub fn run(self) -> Result<()> {
        if !self.labels.is_empty() {
            return self.score_labels();
        }
        let builder = self.texts.load.builder()?;
        let request = ClassificationRequest::new().with_truncate_sequence(self.texts.truncate);
        let request = self.texts.read()?.into_iter().fold(request, ClassificationRequest::add_text);
        let response = builder.build_blocking()?.send_classification_request(request)?;
        let lines = response.results.iter().map(|labels| {
            Vec::from_iter(labels.iter().map(|each| Scored { label: &each.label, score: each.score }))
        });
        print(lines, response.usage)
    }

    fn score_labels(self) -> Result<()> {
        let builder = self.texts.load.builder()?;
        let texts = self.texts.read()?;
        let model = builder.build_blocking()?;
        let mut start = RequestBuilder::new().with_truncate_sequence(self.texts.truncate);
        if let Some(system) = self.system {
            start = start.add_message(TextMessageRole::System, system);
        }
        for text in texts {
            let response =
                model.score_labels(start.clone().add_message(TextMessageRole::User, text), &self.labels)?;
            let scores = response
                .labels
                .iter()
                .map(|each| Scored { label: &each.label, score: each.probability as f32 });
            show(&(serde_json::to_string(&Vec::from_iter(scores))? + "\n"))?;
        }
        Ok(())
    }
}

impl Texts {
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
