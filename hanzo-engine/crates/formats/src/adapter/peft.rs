//! Reads a LoRA as peft saves it, and refuses the variants that compute something other than `W + scale × B × A`.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use regex_automata::meta::Regex;
use serde_json::Value;

use super::{LoraWeights, PairSuffixes, experts, pair_up};
use crate::file::read_json;
use crate::folder::read_either;
use crate::repository::Repository;
use crate::{ExpertShape, StoredTensor, Tensors};

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PYTORCH_WEIGHTS: &str = "adapter_model.bin";
pub(super) const FILES: [&str; 3] = [CONFIG, WEIGHTS, PYTORCH_WEIGHTS];

const SUFFIXES: PairSuffixes = PairSuffixes { down: ".lora_A.weight", up: ".lora_B.weight" };
const DEFAULT_ALPHA: f64 = 8.0;

/// Options that make a LoRA compute something else. So does any `use_*` or `*_config` not in [`HARMLESS_OPTIONS`].
const UNSUPPORTED_OPTIONS: [&str; 5] = [
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
];
/// The `use_*` and `*_config` options that are implemented, or that concern only training.
const HARMLESS_OPTIONS: [&str; 8] = [
    "use_rslora",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
];
/// The values of `init_lora_weights` with which peft changes the base model's own weights as it loads an adapter.
const BASE_CHANGING_INITS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

/// Reads the LoRA whose files' names start with `prefix`, which is empty or a subfolder and a slash.
pub(super) fn read_lora(
    repository: &Repository,
    prefix: &str,
    expert_shape: Option<ExpertShape>,
) -> Result<LoraWeights> {
    let path = repository.fetch(&format!("{prefix}{CONFIG}"))?;
    let config = read_json(&path)?;
    if let Some(reason) = refusal(&config) {
        return Err(Error::file(&path, reason));
    }
    let scaling = Scaling::from_config(&config, &path)?;
    let scale = |layer: &str, rank| scaling.scale(layer, rank);

    let mut tensors: Tensors = read_tensors(repository, prefix)?
        .into_iter()
        .map(|(name, tensor)| (name.trim_start_matches("base_model.model.").to_owned(), tensor))
        .collect();
    let expert_pairs = experts::take_pairs(&mut tensors, expert_shape, scale)?;
    let tensors = tensors.into_iter().map(|(name, tensor)| as_linear_lora(&name, tensor)).collect();
    pair_up(tensors, expert_pairs, SUFFIXES, scale, &path)
}

pub(super) fn read_tensors(repository: &Repository, prefix: &str) -> Result<Tensors> {
    read_either(repository, &format!("{prefix}{WEIGHTS}"), &format!("{prefix}{PYTORCH_WEIGHTS}"))
}

/// Gives a tensor the name and the layout that it would have in the LoRA of a linear layer.
fn as_linear_lora(name: &str, tensor: StoredTensor) -> (String, StoredTensor) {
    let name = name.replace(".base_layer.", ".");
    // An embedding's pair is stored transposed, which also swaps A and B.
    if let Some(layer) = name.strip_suffix(".lora_embedding_A") {
        (format!("{layer}{}", SUFFIXES.up), tensor.transposed())
    } else if let Some(layer) = name.strip_suffix(".lora_embedding_B") {
        (format!("{layer}{}", SUFFIXES.down), tensor.transposed())
    } else {
        (name, tensor)
    }
}

/// Why an adapter with this config cannot be read as a LoRA, if it cannot.
fn refusal(config: &Value) -> Option<String> {
    match config["peft_type"].as_str().unwrap_or("LORA") {
        "LORA" => {
            let (key, _) =
                config.as_object()?.iter().find(|(key, value)| is_unsupported_option(key, value))?;
            Some(format!("a LoRA with this `{key}` is not supported; merge it with peft"))
        }
        "XLORA" => Some("it is an X-LoRA; give it with `--xlora` or `with_xlora`".into()),
        other => Some(format!("it is an adapter of type {other}, and only LoRA is supported")),
    }
}

fn is_unsupported_option(key: &str, value: &Value) -> bool {
    if key == "init_lora_weights" {
        let init = value.as_str().unwrap_or_default().to_lowercase();
        return BASE_CHANGING_INITS.iter().any(|prefix| init.starts_with(prefix));
    }
    let is_set = match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(items) => !items.is_empty(),
        _ => true,
    };
    let selects_variant =
        UNSUPPORTED_OPTIONS.contains(&key) || key.starts_with("use_") || key.ends_with("_config");
    is_set && selects_variant && !HARMLESS_OPTIONS.contains(&key)
}

/// Works out each layer's scale: `alpha / rank`, or `alpha / √rank` for a rank-stabilized LoRA.
struct Scaling {
    alpha: f64,
    /// The layers that have an alpha of their own. The first match wins.
    alpha_patterns: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
}

impl Scaling {
    fn from_config(config: &Value, path: &Path) -> Result<Self> {
        let mut alpha_patterns = Vec::new();
        for (pattern, alpha) in config["alpha_pattern"].as_object().into_iter().flatten() {
            let layers = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                .map_err(|error| Error::file(path, format!("in `alpha_pattern`, {error}")))?;
            alpha_patterns.push((layers, alpha.as_f64().unwrap_or(DEFAULT_ALPHA)));
        }
        Ok(Self {
            alpha: config["lora_alpha"].as_f64().unwrap_or(DEFAULT_ALPHA),
            alpha_patterns,
            is_rank_stabilized: config["use_rslora"] == true,
        })
    }

    fn scale(&self, layer: &str, rank: usize) -> f32 {
        let weight = format!("{layer}.weight");
        let matching =
            self.alpha_patterns.iter().find(|(layers, _)| layers.is_match(layer) || layers.is_match(&weight));
        let alpha = matching.map_or(self.alpha, |(_, alpha)| *alpha);
        let divisor = if self.is_rank_stabilized { (rank as f32).sqrt() } else { rank as f32 };
        alpha as f32 / divisor
    }
}
