//! What a builder has been told.

use std::path::PathBuf;
use std::str::FromStr;

use hanzo_engine_kernels::PAGE_TOKENS;

use crate::agent::Equipment;
use crate::backend::Kernels;
use crate::format::{HubSettings, Locator};
use crate::monitor::Monitor;
use crate::weights::{Calibration, Importance, Isq, ModelDType, PagedCacheType, Topology, parse_choice};
use crate::{AnyMoeGate, Cluster, Device, Error, ModelKind, Result};

pub(super) const MAX_THREADS: usize = 1024;
pub(super) const DEFAULT_GAMMA: usize = 16;
const MAX_GAMMA: usize = 64;

/// Where guesses at the next tokens come from. The output is the same with each; only the speed differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Prompt lookup, and the draft model if there is one.
    #[default]
    Auto,
    /// Only prompt lookup, which guesses that the text will repeat itself.
    Ngram,
    /// No guessing.
    Off,
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("speculative", text, &[("auto", Self::Auto), ("ngram", Self::Ngram), ("off", Self::Off)])
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub locator: Locator,
    /// `None` takes any kind of model.
    pub expected: Option<ModelKind>,
    pub projector: Option<String>,
    pub max_edge: Option<usize>,
    pub dtype: ModelDType,
    pub isq: Option<Isq>,
    pub topology: Topology,
    pub imatrix: Option<PathBuf>,
    pub calibration_file: Option<PathBuf>,
    /// While that file is read, what its measurements go to. Afterwards, what they were.
    pub calibration: Option<Calibration>,
    pub importance: Importance,
    pub write_uqff: Option<PathBuf>,
    pub lora: Option<String>,
    pub merged_loras: Vec<String>,
    /// Names and sources.
    pub adapters: Vec<(String, String)>,
    pub xlora: Option<String>,
    pub gate: Option<AnyMoeGate>,
    pub chat_template: Option<String>,
    pub tokenizer_json: Option<PathBuf>,
    pub tokenizer_model: Option<String>,
    pub codec_model: Option<String>,
    pub kernels: Option<Kernels>,
    pub cluster: Option<Cluster>,
    pub device: Device,
    pub gpu_layers: Option<usize>,
    pub device_layers: Vec<(Device, usize)>,
    pub gpu_bytes: Option<u64>,
    pub memory_fraction: Option<f64>,
    /// For tests, whose weights are too small to be split.
    pub gpu_buffer_limit: Option<usize>,
    /// For tests, in the place of what the machine has.
    pub available_memory: Option<u64>,
    pub cache_type: PagedCacheType,
    pub block_size: usize,
    pub threads: Option<usize>,
    pub context_length: Option<usize>,
    pub cache_bytes: Option<u64>,
    pub max_sequences: usize,
    /// Zero turns prefix caching off, and `usize::MAX` sets no cap.
    pub cached_sequences: usize,
    pub prefix_cache_dir: Option<PathBuf>,
    pub prefix_cache_dir_bytes: Option<u64>,
    /// Tests change this, to read what an earlier release saved.
    pub numerics_revision: u32,
    pub tools: Equipment,
    pub prefill_chunk: Option<usize>,
    pub speculation: Speculation,
    pub draft_model: Option<String>,
    pub gamma: Option<usize>,
    /// For tests, whose models are too small for guessing to pay.
    pub guess_at_any_cost: bool,
    pub monitor: Monitor,
}

impl Options {
    /// The name of the adapter that `lora` gives.
    pub const DEFAULT_ADAPTER: &str = "lora";

    pub(super) const NO_ADAPTERS: &str =
        "in a cluster a LoRA must be merged (`--merge-lora`, `with_merged_lora`)";

    pub fn new(model: String) -> Self {
        Self {
            locator: Locator { model, ..Locator::default() },
            expected: None,
            projector: None,
            max_edge: None,
            dtype: ModelDType::Auto,
            isq: None,
            topology: Topology::default(),
            imatrix: None,
            calibration_file: None,
            calibration: None,
            importance: Importance::default(),
            write_uqff: None,
            lora: None,
            merged_loras: Vec::new(),
            adapters: Vec::new(),
            xlora: None,
            gate: None,
            chat_template: None,
            tokenizer_json: None,
            tokenizer_model: None,
            codec_model: None,
            kernels: None,
            cluster: None,
            device: Device::Auto,
            gpu_layers: None,
            device_layers: Vec::new(),
            gpu_bytes: None,
            memory_fraction: None,
            gpu_buffer_limit: None,
            available_memory: None,
            cache_type: PagedCacheType::Auto,
            block_size: PAGE_TOKENS,
            threads: None,
            context_length: None,
            cache_bytes: None,
            max_sequences: 32,
            cached_sequences: usize::MAX,
            prefix_cache_dir: None,
            prefix_cache_dir_bytes: None,
            numerics_revision: super::saved::NUMERICS_REVISION,
            tools: Equipment::default(),
            prefill_chunk: None,
            speculation: Speculation::Auto,
            draft_model: None,
            gamma: None,
            guess_at_any_cost: false,
            monitor: Monitor::default(),
        }
    }

    /// Finds another model with the same cache and token.
    pub fn locator_of(&self, model: &str) -> Locator {
        let hub = HubSettings { revision: None, ..self.locator.hub.clone() };
        Locator { model: model.into(), files: Vec::new(), hub }
    }

    /// Refuses a model of the wrong kind, and options that its kind has no use for.
    pub(super) fn validate_for(&self, kind: ModelKind, is_gguf: bool) -> Result<()> {
        if let Some(expected) = self.expected.filter(|expected| expected.loaders() != kind.loaders()) {
            let mut remedy = format!("load it with {}", kind.loaders());
            if is_gguf && (expected, kind) == (ModelKind::Vision, ModelKind::Text) {
                remedy += ", or put its mmproj file beside it, or name that file (`--mmproj`, `with_mmproj`)";
            }
            return Err(Error::WrongKind { kind, remedy });
        }
        let (sees, generates) = (kind == ModelKind::Vision, kind.generates());
        let (is_whole, usual) = (kind.runs_whole_jobs(), Self::new(String::new()));
        let unused = [
            ("dac_model_id", self.codec_model.is_some() && kind != ModelKind::Speech),
            ("tok_model_id", self.tokenizer_model.is_some() && is_whole && !is_gguf),
            ("tokenizer_json", self.tokenizer_json.is_some() && is_whole && kind != ModelKind::Transcription),
            ("lora", (self.lora.is_some() || !self.merged_loras.is_empty()) && is_whole),
            ("imatrix", self.imatrix.is_some() && is_whole),
            ("topology", !self.topology.is_empty() && is_whole),
            ("device_layers", !self.device_layers.is_empty() && is_whole),
            (
                "n_gpu_layers",
                self.gpu_layers.is_some_and(|layers| (1..usize::MAX).contains(&layers)) && is_whole,
            ),
            ("context_length", self.context_length.is_some() && is_whole),
            ("max_cache_bytes", self.cache_bytes.is_some() && is_whole),
            ("cache_type", self.cache_type != usual.cache_type && is_whole),
            ("block_size", self.block_size != usual.block_size && is_whole),
            ("prefill_chunk", self.prefill_chunk.is_some() && is_whole),
            ("max_edge", self.max_edge.is_some() && !sees),
            ("mmproj", self.projector.is_some() && !sees),
            ("chat_template", self.chat_template.is_some() && !generates),
            ("draft_model", self.draft_model.is_some() && !generates),
            ("gamma", self.gamma.is_some() && !generates),
            ("adapter", !self.adapters.is_empty() && !generates),
            ("xlora", self.xlora.is_some() && !generates),
            ("gate", self.gate.is_some() && !generates),
            ("prefix_cache_dir", self.prefix_cache_dir.is_some() && !generates),
            ("tools", !self.tools.is_empty() && !generates),
            ("speculative", self.speculation == Speculation::Ngram && !generates),
        ];
        match unused.into_iter().find(|(_, is_unused)| *is_unused) {
            Some((name, _)) => Err(Error::argument(name, format!("{kind} models have no use for it"))),
            None => Ok(()),
        }
    }

    fn validate_placement(&self) -> Result<()> {
        let is_mapped = !self.device_layers.is_empty();
        let faults = [
            (
                "device_layers",
                "it cannot be given with `device` or `n_gpu_layers`",
                is_mapped && (self.device != Device::Auto || self.gpu_layers.is_some()),
            ),
            (
                "device_layers",
                "it must name each device, and not `auto`",
                self.device_layers.iter().any(|(device, _)| *device == Device::Auto),
            ),
            (
                "n_gpu_layers",
                "the device is the CPU",
                self.device == Device::Cpu && self.gpu_layers.is_some_and(|layers| layers > 0),
            ),
            (
                "memory_fraction",
                "it must be above 0 and at most 1",
                self.memory_fraction.is_some_and(|share| !(share > 0.0 && share <= 1.0)),
            ),
            (
                "block_size",
                "it must be a multiple of 16",
                self.block_size == 0 || !self.block_size.is_multiple_of(PAGE_TOKENS),
            ),
        ];
        first_fault(faults)
    }

    fn validate_weights(&self) -> Result<()> {
        let (quantizes, calibrates) =
            (self.isq.is_some() || self.topology.quantizes(), self.calibration_file.is_some());
        let needless = "it only guides quantization; give `isq` or a topology too";
        let faults = [
            ("imatrix", "it cannot be given with `calibration_file`", self.imatrix.is_some() && calibrates),
            ("imatrix", needless, self.imatrix.is_some() && !quantizes),
            ("calibration_file", needless, calibrates && !quantizes),
            (
                "gate",
                "it chooses among named adapters, so `lora` would never apply",
                self.gate.is_some() && self.lora.is_some(),
            ),
        ];
        first_fault(faults)
    }

    fn validate_cluster(&self, cluster: &Cluster) -> Result<()> {
        let (apart, in_turn) = (Self::NO_ADAPTERS, "a cluster cannot do this; `quantize` the model first");
        let (placed, is_local) = ("each rank of one process has one whole device", cluster.local_ranks() > 1);
        first_fault([
            ("lora", apart, self.lora.is_some()),
            ("adapter", apart, !self.adapters.is_empty() || self.gate.is_some()),
            ("xlora", "a cluster cannot run one", self.xlora.is_some()),
            ("calibration_file", in_turn, self.calibration_file.is_some()),
            ("write_uqff", in_turn, self.write_uqff.is_some()),
            ("prefix_cache_dir", "a cluster's cache cannot be saved", self.prefix_cache_dir.is_some()),
            ("device_layers", placed, is_local && !self.device_layers.is_empty()),
            ("n_gpu_layers", placed, is_local && self.gpu_layers.is_some_and(|layers| layers < usize::MAX)),
        ])
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.cluster.iter().try_for_each(|cluster| self.validate_cluster(cluster))?;
        self.validate_placement()?;
        self.validate_weights()?;
        let saves = self.prefix_cache_dir.is_some();
        first_fault([
            ("prefix_cache_dir", "prefix caching is turned off", saves && self.cached_sequences == 0),
            (
                "prefix_cache_dir_size",
                "it needs `prefix_cache_dir`",
                self.prefix_cache_dir_bytes.is_some() && !saves,
            ),
        ])?;
        if self.draft_model.is_some() && self.speculation != Speculation::Auto {
            return Err(Error::argument("draft_model", "it is used only when speculation is `auto`"));
        }
        if self
            .gamma
            .is_some_and(|gamma| !(1..=MAX_GAMMA).contains(&gamma) || self.speculation == Speculation::Off)
        {
            return Err(Error::argument(
                "gamma",
                format!("it must be between 1 and {MAX_GAMMA}, with speculation on"),
            ));
        }
        if self.threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            return Err(Error::argument("threads", format!("it must be between 1 and {MAX_THREADS}")));
        }
        let minimums = [
            ("max_num_seqs", Some(self.max_sequences), 1),
            ("prefill_chunk", self.prefill_chunk, 1),
            ("max_edge", self.max_edge, 1),
            ("context_length", self.context_length, 2),
        ];
        match minimums.into_iter().find(|&(_, value, least)| value.is_some_and(|value| value < least)) {
            Some((name, _, least)) => Err(Error::argument(name, format!("it must be at least {least}"))),
            None => Ok(()),
        }
    }
}

/// Each has an option's name, what is wrong with it, and whether that is so.
fn first_fault<const N: usize>(faults: [(&'static str, &str, bool); N]) -> Result<()> {
    faults
        .into_iter()
        .find(|(.., is_fault)| *is_fault)
        .map_or(Ok(()), |(name, reason, _)| Err(Error::argument(name, reason)))
}
