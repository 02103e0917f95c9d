//! The groups of flags that commands share.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::config::{LoadSettings, Spelling};
use hanzo_engine::{Constraint, ModelBuilder, Request, StopTokens};

use super::option_flags::{All, OptionFlags, ReadingWeights, Running};
use super::values::set;
use crate::model_settings::ModelSettings;

/// Which model.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A Hub id (org/repo, or org/repo:Q4_K_M for a GGUF), a folder, or a .gguf or .uqff file
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    positional: Option<String>,
    /// The same as MODEL
    #[arg(short, long, alias = "model-id")]
    model: Option<String>,
    #[command(flatten)]
    options: OptionFlags<All>,
    /// Print no progress or status
    #[arg(short, long)]
    pub quiet: bool,
}

/// Which model, for the commands in which `-f` names a GGUF file.
#[derive(clap::Args)]
pub struct FileArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Say that the model is the GGUF file given by -f
    #[arg(long, value_parser = ["gguf"], requires = "file")]
    format: Option<String>,
    /// A GGUF or UQFF file: its path, or its name within MODEL
    #[arg(short, long, alias = "from-uqff")]
    file: Option<String>,
}

/// Which model, and how to load it.
#[derive(clap::Args)]
pub struct LoadArgs {
    #[command(flatten)]
    pub source: FileArgs,
    #[command(flatten)]
    weights: OptionFlags<ReadingWeights>,
    #[command(flatten)]
    running: OptionFlags<Running>,
    /// Use a paged cache, as is always done
    #[arg(long, help_heading = "Cache")]
    paged_attn: bool,
}

impl ModelArgs {
    fn settings(&self, gguf_file: Option<&String>) -> Result<ModelSettings> {
        let (model_id, file) = match (self.model.as_ref().or(self.positional.as_ref()), gguf_file) {
            (Some(model), file) => (model.clone(), file.cloned()),
            (None, Some(file)) => (file.clone(), None),
            (None, None) => bail!("name a model, for example: -m HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        };
        let mut settings = ModelSettings::new(model_id, Spelling::Flag);
        settings.options.set("file", file);
        settings.options.extend(&self.options.settings);
        Ok(settings)
    }

    pub fn builder_of(&self, settings: &ModelSettings) -> Result<ModelBuilder> {
        Ok(if self.quiet { settings.builder()? } else { settings.builder()?.with_logging() })
    }

    pub fn builder(&self) -> Result<ModelBuilder> {
        self.builder_of(&self.settings(None)?)
    }
}

impl FileArgs {
    pub fn settings(&self) -> Result<ModelSettings> {
        self.model.settings(self.file.as_ref())
    }

    pub fn builder(&self) -> Result<ModelBuilder> {
        self.model.builder_of(&self.settings()?)
    }
}

impl LoadArgs {
    pub fn names_model(&self) -> bool {
        let ModelArgs { positional, model, .. } = &self.source.model;
        positional.is_some() || model.is_some() || self.source.file.is_some()
    }

    /// The load options that were given, apart from which model to load.
    pub fn options(&self) -> LoadSettings {
        let mut options = self.source.model.options.settings.clone();
        options.extend(&self.weights.settings);
        options.extend(&self.running.settings);
        options
    }

    pub fn settings(&self) -> Result<ModelSettings> {
        let mut settings = self.source.settings()?;
        settings.options.extend(&self.options());
        Ok(settings)
    }

    pub fn builder(&self) -> Result<ModelBuilder> {
        self.source.model.builder_of(&self.settings()?)
    }
}

/// How to choose tokens. What is not given comes from the model's generation config.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// The most tokens to generate
    #[arg(long, default_value_t = 2048)]
    max_tokens: usize,
    /// Randomness; 0 always takes the likeliest token [default: the model's, or 0.7]
    #[arg(long)]
    pub temperature: Option<f64>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: the model's, or 50]
    #[arg(long)]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to this total probability [default: the model's, or 0.9]
    #[arg(long)]
    top_p: Option<f64>,
    /// Drop tokens less than this share as likely as the best
    #[arg(long)]
    min_p: Option<f64>,
    /// Above 1, discourage tokens that are in the prompt or the output
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Discourage a token by this much for each time that it was generated
    #[arg(long)]
    frequency_penalty: Option<f32>,
    /// Discourage a token by this much once it was generated
    #[arg(long)]
    presence_penalty: Option<f32>,
    /// Fix the random draws
    #[arg(long)]
    seed: Option<u64>,
    /// End before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Hold the output to the GBNF grammar in this file
    #[arg(long, value_name = "FILE", value_parser = read_grammar)]
    grammar_file: Option<Constraint>,
}

fn read_grammar(path: &str) -> Result<Constraint, String> {
    read_input(path.as_ref(), MAX_GRAMMAR_MIB).map(Constraint::Gbnf).map_err(|error| format!("{error:#}"))
}

impl SamplingArgs {
    pub fn apply<Input>(&self, request: Request<Input>) -> Request<Input> {
        let mut request = request
            .set_sampler_max_len(self.max_tokens)
            .set_sampler_stop_toks(StopTokens::Seqs(self.stop.clone()));
        request = set(request, self.temperature, Request::set_sampler_temperature);
        request = set(request, self.top_k, Request::set_sampler_topk);
        request = set(request, self.top_p, Request::set_sampler_topp);
        request = set(request, self.min_p, Request::set_sampler_minp);
        request = set(request, self.repetition_penalty, Request::set_sampler_repetition_penalty);
        request = set(request, self.frequency_penalty, Request::set_sampler_frequency_penalty);
        request = set(request, self.presence_penalty, Request::set_sampler_presence_penalty);
        request = set(request, self.grammar_file.clone(), Request::set_constraint);
        set(request, self.seed, Request::set_sampler_seed)
    }
}

/// The most that the library tokenizes at once.
pub const MAX_PROMPT_MIB: u64 = 8;
const MAX_GRAMMAR_MIB: u64 = 1;

/// Reads a file, or standard input for `-`. Windows programs may add a byte order mark, and write UTF-16.
pub fn read_input(path: &Path, max_mib: u64) -> Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).with_context(unreadable)?)
    };
    let mut bytes = Vec::new();
    source.take((max_mib << 20) + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "{}: it is over the limit of {max_mib} MiB", unreadable());
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, "{}: it is not UTF-8 text; save it as UTF-8", unreadable());
    Ok(text.into())
}
