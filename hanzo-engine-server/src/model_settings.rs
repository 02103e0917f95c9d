//! How to load a model, as flags, as a table of the config file, and as the body of a request.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use hanzo_engine::{
    AnyMoeGate, Device, IsqBits, IsqType, ModelBuilder, ModelDType, PagedCacheType, Speculation, Topology,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

/// A model to load.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelSettings {
    /// A Hub id (`org/repo`, or `org/repo:Q4_K_M` for a GGUF), a folder, or a `.gguf` or `.uqff` file.
    #[serde(alias = "model")]
    pub model_id: String,
    /// The name that requests use. By default it is `model_id`.
    pub name: Option<String>,
    /// The name of a GGUF or UQFF file within the repository or folder.
    pub file: Option<String>,
    /// The file that has a GGUF model's image encoder, if it is not found beside the model.
    pub mmproj: Option<String>,
    /// Scale images down until their longer side is about this many pixels.
    pub max_edge: Option<u32>,
    /// A branch, tag or commit of the Hub repository.
    pub revision: Option<String>,
    /// A `tokenizer.json` to use instead of the model's own.
    pub tokenizer_json: Option<String>,
    /// A model to take the tokenizer and chat template from, or for FLUX in a GGUF file all the other parts.
    pub tok_model_id: Option<String>,
    /// The codec of a model that speaks, instead of the one that its files name.
    pub dac_model_id: Option<String>,
    /// A Jinja file, Jinja text, or one of chatml, llama, mistral, vicuna, alpaca and zephyr.
    pub chat_template: Option<String>,
    /// Quantize while loading: a mix for 2, 3, 4, 5, 6 or 8 bits, or one type such as `Q4K`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub isq: Option<Isq>,
    /// A TOML or YAML file that sets the quantization and the device of layers and matrices.
    pub topology: Option<String>,
    /// An importance matrix from llama.cpp, to guide quantization.
    pub imatrix: Option<String>,
    /// A text file to measure importance on, to guide quantization.
    pub calibration_file: Option<String>,
    /// A LoRA for the requests that name no other: a PEFT folder, a GGUF file or a Hub id.
    pub lora: Option<String>,
    /// LoRAs to add to the weights.
    #[serde(default)]
    pub merge_lora: Vec<String>,
    /// Adapters for the requests that name them, by name.
    #[serde(default, deserialize_with = "pairs")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub adapters: Vec<(String, String)>,
    /// An X-LoRA that peft saved.
    pub xlora: Option<String>,
    /// The file of an AnyMoE gate, which chooses among `adapters`.
    pub gate: Option<String>,
    /// `auto`, `bf16`, `f16` or `f32`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub dtype: Option<ModelDType>,
    /// `auto`, `cpu`, `cuda:N`, `wgpu:N` or `metal`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub device: Option<Device>,
    /// How many layers go on the GPU, or -1 for all. By default as many as fit.
    pub n_gpu_layers: Option<i64>,
    /// Layers for each device in turn, such as `cuda:0=16,cuda:1=16`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub device_layers: Option<DeviceLayers>,
    /// The most that the weights and the cache take of each GPU, such as `6GiB`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub gpu_memory: Option<Bytes>,
    /// The share of each device's free memory that the weights and the cache may take.
    pub gpu_mem_fraction: Option<f64>,
    /// `auto`, `f8e4m3` or `q8`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub cache_type: Option<PagedCacheType>,
    /// Prefixes are shared in whole blocks of this many tokens: a multiple of 16.
    pub block_size: Option<usize>,
    /// Threads to compute with.
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its answer.
    pub context_length: Option<usize>,
    /// How many answers are computed at once.
    pub max_seqs: Option<usize>,
    /// The size that the cache may grow to, such as `512MiB`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub cache_size: Option<Bytes>,
    /// The most finished requests whose prefixes are kept: by default, as many as fit. 0 turns prefix caching off.
    pub prefix_cache_n: Option<usize>,
    /// A folder that keeps long prompts' cache across restarts.
    #[schemars(skip)]
    pub prefix_cache_dir: Option<PathBuf>,
    /// The most that it holds.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(skip)]
    pub prefix_cache_dir_size: Option<Bytes>,
    /// The most prompt tokens computed in one step.
    pub prefill_chunk: Option<usize>,
    /// How the next tokens are guessed: `auto`, `ngram` or `off`.
    #[serde(default, deserialize_with = "parsed")]
    #[schemars(with = "Option<String>")]
    pub speculative: Option<Speculation>,
    /// A much smaller model with the same vocabulary, to guess with.
    pub draft_model: Option<String>,
    /// The most tokens guessed in a step.
    pub gamma: Option<usize>,
}

impl ModelSettings {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.model_id)
    }

    pub fn builder(&self) -> hanzo_engine::Result<ModelBuilder> {
        let file = self.file.as_ref().map(|file| file.trim_start_matches("./"));
        let mut builder = ModelBuilder::new(&self.model_id).with_gguf_files(file);
        builder = set(builder, self.mmproj.as_ref(), ModelBuilder::with_mmproj);
        builder = set(builder, self.max_edge, ModelBuilder::with_max_edge);
        builder = set(builder, self.revision.as_ref(), ModelBuilder::with_hf_revision);
        builder = set(builder, self.tokenizer_json.as_ref(), ModelBuilder::with_tokenizer_json);
        builder = set(builder, self.tok_model_id.as_ref(), ModelBuilder::with_tok_model_id);
        builder = set(builder, self.dac_model_id.as_ref(), ModelBuilder::with_dac_model_id);
        builder = set(builder, self.chat_template.as_ref(), ModelBuilder::with_chat_template);
        builder = set(builder, self.dtype, ModelBuilder::with_dtype);
        builder = set(builder, self.device, ModelBuilder::with_device);
        builder = set(builder, self.n_gpu_layers, ModelBuilder::with_n_gpu_layers);
        builder =
            set(builder, self.device_layers.clone().map(|layers| layers.0), ModelBuilder::with_device_layers);
        builder = set(builder, self.gpu_memory.map(|size| size.0), ModelBuilder::with_max_gpu_bytes);
        builder = set(builder, self.gpu_mem_fraction, ModelBuilder::with_memory_fraction);
        builder = set(builder, self.cache_type, ModelBuilder::with_cache_type);
        builder = set(builder, self.block_size, ModelBuilder::with_block_size);
        builder = set(builder, self.threads, ModelBuilder::with_threads);
        builder = set(builder, self.context_length, ModelBuilder::with_context_length);
        builder = set(builder, self.max_seqs, ModelBuilder::with_max_num_seqs);
        builder = set(builder, self.cache_size.map(|size| size.0), ModelBuilder::with_max_cache_bytes);
        builder = set(builder, self.prefix_cache_n.map(Some), ModelBuilder::with_prefix_cache_n);
        builder = set(builder, self.prefix_cache_dir.clone(), ModelBuilder::with_prefix_cache_dir);
        builder = set(
            builder,
            self.prefix_cache_dir_size.map(|size| size.0),
            ModelBuilder::with_prefix_cache_dir_bytes,
        );
        builder = set(builder, self.prefill_chunk, ModelBuilder::with_prefill_chunk);
        builder = set(builder, self.speculative, ModelBuilder::with_speculation);
        builder = set(builder, self.draft_model.as_ref(), ModelBuilder::with_draft_model);
        builder = set(builder, self.gamma, ModelBuilder::with_speculative_gamma);
        self.with_weights(builder)
    }

    fn with_weights(&self, mut builder: ModelBuilder) -> hanzo_engine::Result<ModelBuilder> {
        builder = set(
            builder,
            self.topology.as_ref().map(Topology::from_path).transpose()?,
            ModelBuilder::with_topology,
        );
        builder = set(builder, self.imatrix.as_ref().map(Into::into), ModelBuilder::with_imatrix);
        builder =
            set(builder, self.calibration_file.as_ref().map(Into::into), ModelBuilder::with_calibration_file);
        builder = set(builder, self.lora.as_ref(), ModelBuilder::with_lora);
        builder = self.merge_lora.iter().fold(builder, ModelBuilder::with_merged_lora);
        builder =
            self.adapters.iter().fold(builder, |builder, (name, source)| builder.with_adapter(name, source));
        builder = set(builder, self.xlora.as_ref(), ModelBuilder::with_xlora);
        builder =
            set(builder, self.gate.as_ref().map(AnyMoeGate::from_path).transpose()?, ModelBuilder::with_gate);
        Ok(set(builder, self.isq, |builder, isq| match isq {
            Isq::Bits(bits) => builder.with_auto_isq(bits),
            Isq::Type(isq) => builder.with_isq(isq),
        }))
    }

    /// The settings that may be paths.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let optional = [
            &mut self.draft_model,
            &mut self.mmproj,
            &mut self.tokenizer_json,
            &mut self.tok_model_id,
            &mut self.dac_model_id,
            &mut self.chat_template,
            &mut self.topology,
            &mut self.imatrix,
            &mut self.calibration_file,
            &mut self.lora,
            &mut self.xlora,
            &mut self.gate,
        ];
        let adapters = self.adapters.iter_mut().map(|(_, source)| source);
        optional.into_iter().flatten().chain([&mut self.model_id]).chain(&mut self.merge_lora).chain(adapters)
    }

    /// For timing on made-up prompts, whose output is too easy to guess: speculation is off unless it was asked for.
    pub fn for_timing(mut self) -> Self {
        if self.draft_model.is_none() && self.gamma.is_none() {
            self.speculative.get_or_insert(Speculation::Off);
        }
        Self { prefix_cache_n: Some(0), ..self }
    }
}

/// Calls a builder's method if its option was given.
pub(crate) fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// Reads a string or a number as its flag would be read.
pub(crate) fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::Null => return Ok(None),
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse().map(Some).map_err(serde::de::Error::custom)
}

fn pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    BTreeMap::deserialize(deserializer).map(Vec::from_iter)
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Isq {
    Bits(IsqBits),
    Type(IsqType),
}

impl FromStr for Isq {
    type Err = hanzo_engine::Error;

    fn from_str(text: &str) -> hanzo_engine::Result<Self> {
        match text.starts_with(|first: char| first.is_ascii_digit()) {
            true => text.parse().map(Self::Bits),
            false => text.parse().map(Self::Type),
        }
    }
}

impl Display for Isq {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bits(bits) => bits.fmt(f),
            Self::Type(isq) => isq.fmt(f),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct DeviceLayers(Vec<(Device, usize)>);

impl FromStr for DeviceLayers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let share = |share: &str| {
            let (device, layers) = share.split_once('=')?;
            Some((device.parse().ok()?, layers.trim().parse().ok()?))
        };
        text.split(',')
            .map(share)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not like cuda:0=16,cpu=8"))
    }
}

/// A size such as `48MiB` or `1.5 GB`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().parse::<bytesize::ByteSize>();
        size.map(|size| Self(size.0)).map_err(|_| format!("`{text}` is not a size such as 512MiB or 2GB"))
    }
}

impl Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&bytesize::ByteSize(self.0).to_string())
    }
}
