//! The files of adapters: PEFT's folders for LoRA and X-LoRA, and llama.cpp's GGUF.

use std::collections::BTreeMap;
use std::path::Path;

use regex_automata::meta::Regex;
use serde_json::Value;

use super::file::read_json;
use super::gguf::Gguf;
use super::repository::Repository;
use super::{Checkpoint, Locator, StoredTensor, Tensors, safetensors};
use crate::monitor::Monitor;
use crate::{Error, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const CLASSIFIER: &str = "internal_xlora_classifier.";
/// Options that make a LoRA compute something else.
const VARIANTS: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "arrow_config",
];

/// A layer's weight changes by `scale × up × down`.
#[derive(Clone)]
pub(crate) struct Pair {
    pub down: StoredTensor,
    pub up: StoredTensor,
    pub scale: f32,
}

/// Its keys are the names of the base model's tensors, in the adapter's own format.
#[derive(Clone, Default)]
pub(crate) struct Lora {
    pub pairs: BTreeMap<String, Pair>,
    /// Tensors that were trained whole.
    pub replaced: Tensors,
    pub is_gguf: bool,
}

pub(crate) struct XLora {
    pub config: Value,
    /// Its tensors, such as `layers.0.weight`.
    pub classifier: Tensors,
    pub adapters: Vec<Lora>,
}

pub(crate) enum Adapter {
    Lora(Lora),
    /// A fine-tune, which is a whole model.
    Model(Checkpoint),
}

impl Locator {
    pub fn open_adapter(&self, monitor: &Monitor) -> Result<Adapter> {
        let path = Path::new(&self.model);
        if path.is_file() && path.file_name().is_some_and(|name| name == WEIGHTS || name == CONFIG) {
            return Err(Error::file(path, "this is one of an adapter's files; give its folder instead"));
        }
        if !path.is_file() {
            let (repository, _) = self.repository(monitor)?;
            if repository.has(CONFIG) {
                return peft(&repository, "").inspect(|_| repository.origin.complete()).map(Adapter::Lora);
            }
        }
        Ok(match self.open(monitor)? {
            Checkpoint::Gguf(file) if file.metadata.contains_key("adapter.type") => {
                Adapter::Lora(from_gguf(&file)?)
            }
            other => Adapter::Model(other),
        })
    }

    /// Each of its adapters is in a subfolder, or else where its config says.
    pub fn open_xlora(&self, monitor: &Monitor) -> Result<XLora> {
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
                return peft(&repository, &format!("{name}/"));
            }
            let locator = Self { model: place.as_str().unwrap_or(name).into(), ..self.clone() };
            peft(&locator.repository(monitor)?.0, "")
        };
        let tensors = safetensors::read(&repository.required(WEIGHTS)?)?.into_iter();
        let classifier = tensors
            .filter_map(|(name, tensor)| Some((name.split_once(CLASSIFIER)?.1.to_owned(), tensor)))
            .collect();
        let adapters = listed.iter().map(open).collect::<Result<_>>()?;
        repository.origin.complete();
        Ok(XLora { config, classifier, adapters })
    }
}

fn peft(repository: &Repository, folder: &str) -> Result<Lora> {
    let path = repository.required(&format!("{folder}{CONFIG}"))?;
    let config = read_json(&path)?;
    let is_set = |value: &Value| {
        !value.is_null() && *value != false && value.as_array().is_none_or(|list| !list.is_empty())
    };
    let refusal = match (
        config["peft_type"].as_str().unwrap_or("LORA"),
        VARIANTS.iter().find(|&&key| is_set(&config[key])),
    ) {
        ("LORA", None) => None,
        ("LORA", Some(key)) => Some(format!("a LoRA with `{key}` is not supported; merge it with peft")),
        ("XLORA", _) => Some("it is an X-LoRA; give it with `--xlora` or `with_xlora`".into()),
        (other, _) => Some(format!("it is an adapter of type {other}, and only LoRA is supported")),
    };
    if let Some(reason) = refusal {
        return Err(Error::file(&path, reason));
    }
    if !repository.has(&format!("{folder}{WEIGHTS}")) && repository.has(&format!("{folder}adapter_model.bin"))
    {
        return Err(Error::not_found(
            &repository.name,
            "its weights are PyTorch pickles, which are not read; save it again with peft",
        ));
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
            .find(|(layers, _)| layers.is_match(layer))
            .map_or(&config["lora_alpha"], |(_, alpha)| alpha);
        alpha.as_f64().unwrap_or(8.0) as f32
            / if config["use_rslora"] == true { (rank as f32).sqrt() } else { rank as f32 }
    };
    let tensors = safetensors::read(&repository.required(&format!("{folder}{WEIGHTS}"))?)?.into_iter().map(
        |(name, tensor)| {
            let name = name.strip_prefix("base_model.model.").unwrap_or(&name).replace(".base_layer.", ".");
            // An embedding's pair is stored transposed, and so in the other order.
            match (name.strip_suffix(".lora_embedding_A"), name.strip_suffix(".lora_embedding_B")) {
                (Some(layer), _) => (format!("{layer}.lora_B.weight"), tensor.transposed()),
                (_, Some(layer)) => (format!("{layer}.lora_A.weight"), tensor.transposed()),
                _ => (name, tensor),
            }
        },
    );
    paired(tensors.collect(), [".lora_A.weight", ".lora_B.weight"], scale, &path)
}

fn from_gguf(file: &Gguf) -> Result<Lora> {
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
    Ok(Lora { is_gguf: true, ..paired(tensors, [".weight.lora_a", ".weight.lora_b"], scale, &file.path)? })
}

fn paired(
    mut tensors: Tensors,
    [down_end, up_end]: [&str; 2],
    scale: impl Fn(&str, usize) -> f32,
    path: &Path,
) -> Result<Lora> {
    let mut pairs = BTreeMap::new();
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
        pairs.insert(format!("{layer}.weight"), Pair { scale: scale(&layer, down.shape[0]), down, up });
    }
    tensors.retain(|name, _| !name.ends_with(down_end) && !name.ends_with(up_end));
    if pairs.is_empty() {
        return Err(Error::file(path, "it has no LoRA weights"));
    }
    Ok(Lora { pairs, replaced: tensors, is_gguf: false })
}
