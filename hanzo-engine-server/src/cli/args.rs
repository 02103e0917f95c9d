//! The groups of flags that commands share.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hanzo_engine::{Device, ModelBuilder, PagedCacheType, Request, Speculation, StopTokens};

use super::weights::{AdapterArgs, QuantizationArgs};
use crate::model_settings::{Bytes, DeviceLayers, ModelSettings, set};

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
    /// A branch, tag or commit of the Hub repository
    #[arg(long)]
    revision: Option<String>,
    /// A tokenizer.json to use instead of the model's own
    #[arg(long, value_name = "FILE")]
    tokenizer_json: Option<String>,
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
    /// Threads to compute with [default: the physical cores that this process may use]
    #[arg(long)]
    threads: Option<usize>,
    /// The most tokens in a prompt and its answer [default: the model's own]
    #[arg(long, value_name = "TOKENS")]
    context_length: Option<usize>,
    /// The most prompt tokens computed in one step [default on a CPU: 144, 432 with experts, fewer while answers stream, or 288 to embed or score]
    #[arg(long, value_name = "TOKENS")]
    prefill_chunk: Option<usize>,
    /// How the next tokens are guessed, which changes only the speed: auto, ngram or off [default: auto]
    #[arg(long, value_name = "MODE")]
    speculative: Option<Speculation>,
    /// A much smaller model with the same vocabulary, to guess with
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<String>,
    /// The most tokens guessed in a step [default: 16, or 4 with recurrent layers]
    #[arg(long, value_name = "TOKENS")]
    gamma: Option<usize>,
    /// The file that has a GGUF model's image encoder [default: the mmproj file beside the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<String>,
    /// A model to take the tokenizer and chat template from, or for FLUX in a GGUF file all the other parts
    #[arg(long, value_name = "MODEL")]
    tok_model_id: Option<String>,
    /// The codec of a model that speaks [default: the one that its files name]
    #[arg(long, value_name = "MODEL")]
    dac_model_id: Option<String>,
    /// Scale images down until their longer side is about this long [default: as the model does]
    #[arg(long, value_name = "PIXELS")]
    max_edge: Option<u32>,
    #[command(flatten)]
    quantization: QuantizationArgs,
    #[command(flatten)]
    adapters: AdapterArgs,
    #[command(flatten)]
    devices: DeviceArgs,
}

/// Where the model and its cache go.
#[derive(clap::Args)]
#[command(next_help_heading = "Devices and memory")]
struct DeviceArgs {
    /// auto, cpu, cuda:N, wgpu:N or metal; `doctor` lists the GPUs [default: auto]
    #[arg(long)]
    device: Option<Device>,
    /// Layers to put on the GPU, or -1 for all [default: as many as fit]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    n_gpu_layers: Option<i64>,
    /// Layers for each device in turn, such as cuda:0=16,cuda:1=16; the CPU gets the rest
    #[arg(long, value_name = "LIST")]
    device_layers: Option<DeviceLayers>,
    /// The most that the weights and the cache take of each GPU, such as 6GiB [default: 90% of what is free]
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Bytes>,
    /// The size that the cache may grow to, such as 512MiB [default: most of what the weights leave]
    #[arg(long, visible_alias = "paged-attn-gpu-memory", value_name = "SIZE")]
    cache_size: Option<Bytes>,
    /// auto (F16), or for a cache of half the size f8e4m3, or on the CPU the more accurate q8 [default: auto]
    #[arg(long, value_name = "TYPE")]
    paged_cache_type: Option<PagedCacheType>,
    /// Keep long prompts' cache in this folder, so that it outlasts the process
    #[arg(long, value_name = "FOLDER")]
    prefix_cache_dir: Option<PathBuf>,
    /// The most that the folder holds [default: 8GiB]
    #[arg(long, value_name = "SIZE", requires = "prefix_cache_dir")]
    prefix_cache_dir_size: Option<Bytes>,
    /// Use a paged cache, as is always done
    #[arg(long)]
    paged_attn: bool,
}

impl ModelArgs {
    fn settings(&self, gguf_file: Option<&String>) -> Result<ModelSettings> {
        let (model_id, file) = match (self.model.as_ref().or(self.positional.as_ref()), gguf_file) {
            (Some(model), file) => (model.clone(), file.cloned()),
            (None, Some(file)) => (file.clone(), None),
            (None, None) => bail!("name a model, for example: -m HuggingFaceTB/SmolLM2-360M-Instruct"),
        };
        let (revision, tokenizer_json) = (self.revision.clone(), self.tokenizer_json.clone());
        Ok(ModelSettings { model_id, file, revision, tokenizer_json, ..ModelSettings::default() })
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
    pub fn settings(&self) -> Result<ModelSettings> {
        let Self { threads, context_length, prefill_chunk, speculative, gamma, max_edge, .. } = *self;
        let (draft_model, source) =
            (self.draft_model.clone(), self.adapters.apply(self.quantization.apply(self.source.settings()?)));
        let DeviceArgs { device, n_gpu_layers, gpu_memory, cache_size, paged_cache_type: cache_type, .. } =
            self.devices;
        Ok(ModelSettings {
            device,
            n_gpu_layers,
            gpu_memory,
            cache_size,
            cache_type,
            device_layers: self.devices.device_layers.clone(),
            prefix_cache_dir: self.devices.prefix_cache_dir.clone(),
            prefix_cache_dir_size: self.devices.prefix_cache_dir_size,
            threads,
            context_length,
            prefill_chunk,
            speculative,
            draft_model,
            gamma,
            max_edge,
            mmproj: self.mmproj.clone(),
            tok_model_id: self.tok_model_id.clone(),
            dac_model_id: self.dac_model_id.clone(),
            ..source
        })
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
        set(request, self.seed, Request::set_sampler_seed)
    }
}

/// The most that the library tokenizes at once.
pub const MAX_PROMPT_MIB: u64 = 8;

/// Reads a file, or standard input for `-`. Windows programs may add a byte order mark, and write UTF-16.
pub fn read_input(path: &Path, max_mib: u64) -> Result<String> {
    let (unreadable, mut bytes) = (|| format!("cannot read {}", path.display()), Vec::new());
    let source: Box<dyn Read> = match path == Path::new("-") {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).with_context(unreadable)?),
    };
    source.take((max_mib << 20) + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "{}: it is over the limit of {max_mib} MiB", unreadable());
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, "{}: it is not UTF-8 text; save it as UTF-8", unreadable());
    Ok(text.into())
}
