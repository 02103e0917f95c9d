//! The files of adapters: PEFT's folders for LoRA and X-LoRA, and llama.cpp's GGUF.

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use regex_automata::meta::Regex;
use serde_json::Value;

use crate::file::read_json;
use crate::folder::read_first_of;
use crate::gguf::Gguf;
use crate::repository::Repository;
use crate::{Checkpoint, ExpertShape, ModelLocator, StoredTensor, Tensors, expert_lora};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PYTORCH_WEIGHTS: &str = "adapter_model.bin";
const CLASSIFIER: &str = "internal_xlora_classifier.";
/// Options that make a LoRA compute something else. So does any `use_*` or `*_config` that is not listed below.
const VARIANTS: [&str; 5] = [
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
];
/// Options of those forms that are followed, or that concern only training.
const KNOWN_OPTIONS: [&str; 8] = [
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

/// A layer's weight changes by `scale × up × down`.
#[derive(Clone)]
pub struct LoraPair {
    pub down: StoredTensor,
    pub up: StoredTensor,
    pub scale: f32,
}

/// Its keys are the names of the base model's tensors, in the adapter's own format.
#[derive(Clone, Default)]
pub struct LoraWeights {
    pub pairs: BTreeMap<String, LoraPair>,
    /// Tensors that were trained whole.
    pub replaced: Tensors,
    pub is_gguf: bool,
}

impl LoraWeights {
    /// Those of all the tensors that it changes.
    pub fn target_names(&self) -> impl Iterator<Item = &str> {
        self.pairs.keys().chain(self.replaced.keys()).map(String::as_str)
    }
}

pub struct XLoraWeights {
    pub config: Value,
    /// Its tensors, such as `layers.0.weight`.
    pub classifier: Tensors,
    pub adapters: Vec<LoraWeights>,
}

pub enum AdapterSource {
    Lora(LoraWeights),
    /// A fine-tune, which is a whole model.
    Model(Checkpoint),
}

impl ModelLocator {
    /// `experts` are those of the base model, if it has any.
    pub fn open_adapter(&self, experts: Option<ExpertShape>, monitor: &Reporter) -> Result<AdapterSource> {
        let path = Path::new(&self.model);
        if path.is_file()
            && path
                .file_name()
                .is_some_and(|name| name == WEIGHTS || name == PYTORCH_WEIGHTS || name == CONFIG)
        {
            return Err(Error::file(path, "this is one of an adapter's files; give its folder instead"));
        }
        if !path.is_file() {
            let (repository, _) = self.repository(monitor)?;
            if repository.has(CONFIG) {
                return peft(&repository, "", experts)
                    .inspect(|_| repository.origin.complete())
                    .map(AdapterSource::Lora);
            }
        }
        Ok(match self.open(monitor)? {
            Checkpoint::Gguf(file) if file.metadata.contains_key("adapter.type") => {
                AdapterSource::Lora(from_gguf(&file)?)
            }
            other => AdapterSource::Model(other),
        })
    }

    /// Each of its adapters is in a subfolder, or else where its config says.
    pub fn open_xlora(&self, monitor: &Reporter) -> Result<XLoraWeights> {
        let (repository, _) = self.repository(monitor)?;
        let path = repository.required(CONFIG)?;
        let config = read_json(&path)?;
        let Some(listed) = config["adapters"]
            .as_object()
            .filter(|listed| config["peft_type"] == "XLORA" && !listed.is_empty())
        else {
            return Err(Error::file(&path, "it is not the config of an X-LoRA with adapters"));
        };
        let open = |(name, place): (&String, &Value)| {
            if repository.has(&format!("{name}/{CONFIG}")) {
                return peft(&repository, &format!("{name}/"), None);
            }
            let locator = Self { model: place.as_str().unwrap_or(name).into(), ..self.clone() };
            peft(&locator.repository(monitor)?.0, "", None)
        };
        let tensors = weights_in(&repository, "")?.into_iter();
        let classifier = tensors
            .filter_map(|(name, tensor)| Some((name.split_once(CLASSIFIER)?.1.to_owned(), tensor)))
            .collect();
        let adapters = listed.iter().map(open).collect::<Result<_>>()?;
        repository.origin.complete();
        Ok(XLoraWeights { config, classifier, adapters })
    }
}

fn weights_in(repository: &Repository, folder: &str) -> Result<Tensors> {
    read_first_of(repository, &[WEIGHTS, PYTORCH_WEIGHTS].map(|name| format!("{folder}{name}")))
}

/// The option that makes a LoRA something other than a product added to the base model's weights.
fn variant_in(config: &Value) -> Option<&str> {
    let is_set = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(items) => !items.is_empty(),
        _ => true,
    };
    let is_variant = |(key, value): &(&String, &Value)| match key.as_str() {
        "init_lora_weights" => value.as_str().is_some_and(|init| {
            BASE_CHANGING_INITS.iter().any(|known| init.to_lowercase().starts_with(known))
        }),
        key if KNOWN_OPTIONS.contains(&key) => false,
        key => {
            is_set(value) && (VARIANTS.contains(&key) || key.starts_with("use_") || key.ends_with("_config"))
        }
    };
    config.as_object()?.iter().find(is_variant).map(|(key, _)| key.as_str())
}

fn peft(repository: &Repository, folder: &str, experts: Option<ExpertShape>) -> Result<LoraWeights> {
    let path = repository.required(&format!("{folder}{CONFIG}"))?;
    let config = read_json(&path)?;
    let refusal = match (config["peft_type"].as_str().unwrap_or("LORA"), variant_in(&config)) {
        ("LORA", None) => None,
        ("LORA", Some(key)) => Some(format!("a LoRA with this `{key}` is not supported; merge it with peft")),
        ("XLORA", _) => Some("it is an X-LoRA; give it with `--xlora` or `with_xlora`".into()),
        (other, _) => Some(format!("it is an adapter of type {other}, and only LoRA is supported")),
    };
    if let Some(reason) = refusal {
        return Err(Error::file(&path, reason));
    }
    let mut alphas = Vec::new();
    for (pattern, alpha) in config["alpha_pattern"].as_object().into_iter().flatten() {
        let layers = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
            .map_err(|error| Error::file(&path, format!("in `alpha_pattern`, {error}")))?;
        alphas.push((layers, alpha));
    }
    let scale = |layer: &str, rank: usize| {
        let alpha = alphas
            .iter()
            .find(|(layers, _)| layers.is_match(layer) || layers.is_match(&format!("{layer}.weight")))
            .map_or(&config["lora_alpha"], |(_, alpha)| alpha);
        alpha.as_f64().unwrap_or(8.0) as f32
            / if config["use_rslora"] == true { (rank as f32).sqrt() } else { rank as f32 }
    };
    let unwrapped =
        |(name, tensor): (String, _)| (name.trim_start_matches("base_model.model.").to_owned(), tensor);
    let mut tensors: Tensors = weights_in(repository, folder)?.into_iter().map(unwrapped).collect();
    let of_experts = expert_lora::take_pairs(&mut tensors, experts, scale)?;
    let tensors = tensors.into_iter().map(|(name, tensor)| {
        let name = name.replace(".base_layer.", ".");
        // An embedding's pair is stored transposed, and so in the other order.
        match (name.strip_suffix(".lora_embedding_A"), name.strip_suffix(".lora_embedding_B")) {
            (Some(layer), _) => (format!("{layer}.lora_B.weight"), tensor.transposed()),
            (_, Some(layer)) => (format!("{layer}.lora_A.weight"), tensor.transposed()),
            _ => (name, tensor),
        }
    });
    paired(tensors.collect(), of_experts, [".lora_A.weight", ".lora_B.weight"], scale, &path)
}

fn from_gguf(file: &Gguf) -> Result<LoraWeights> {
    if file.metadata["adapter.type"].as_str() != Some("lora")
        || file.metadata.contains_key("adapter.alora.invocation_tokens")
    {
        return Err(Error::file(&file.path, "it is an adapter, but not a plain LoRA"));
    }
    let alpha = file
        .metadata
        .get("adapter.lora.alpha")
        .and_then(|alpha| alpha.as_f64())
        .filter(|&alpha| alpha != 0.0);
    let mut tensors = file.tensors.clone();
    if let (Some(up), Some(down)) =
        (tensors.remove("token_embd.weight.lora_a"), tensors.remove("token_embd.weight.lora_b"))
    {
        tensors.extend([
            ("token_embd.weight.lora_a".into(), down.transposed()),
            ("token_embd.weight.lora_b".into(), up),
        ]);
    }
    let scale = |_: &str, rank| alpha.map_or(1.0, |alpha| alpha as f32 / rank as f32);
    Ok(LoraWeights {
        is_gguf: true,
        ..paired(tensors, BTreeMap::new(), [".weight.lora_a", ".weight.lora_b"], scale, &file.path)?
    })
}

/// Adds the pairs among `tensors` to `pairs`.
fn paired(
    mut tensors: Tensors,
    mut pairs: BTreeMap<String, LoraPair>,
    [down_end, up_end]: [&str; 2],
    scale: impl Fn(&str, usize) -> f32,
    path: &Path,
) -> Result<LoraWeights> {
    for layer in Vec::from_iter(
        tensors
            .keys()
            .filter_map(|name| Some(name.strip_suffix(down_end).or(name.strip_suffix(up_end))?.to_owned())),
    ) {
        let [down, up] = [down_end, up_end].map(|end| tensors.get(&format!("{layer}{end}")).cloned());
        let fits = |(down, up): &(StoredTensor, StoredTensor)| matches!((&down.shape[..], &up.shape[..]), ([rank @ (1..), (1..)], [(1..), same]) if rank == same);
        let (down, up) = down
            .zip(up)
            .filter(fits)
            .ok_or_else(|| Error::file(path, format!("`{layer}` does not have two matrices of one rank")))?;
        pairs.insert(format!("{layer}.weight"), LoraPair { scale: scale(&layer, down.shape[0]), down, up });
    }
    tensors.retain(|name, _| !name.ends_with(down_end) && !name.ends_with(up_end));
    if pairs.is_empty() {
        return Err(Error::file(path, "it has no LoRA weights"));
    }
    Ok(LoraWeights { pairs, replaced: tensors, is_gguf: false })
}
