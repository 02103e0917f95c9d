//! Opens adapters: peft's folders for LoRA and X-LoRA, llama.cpp's GGUF LoRAs, and whole fine-tunes.

pub(crate) mod experts;
mod peft;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use serde_json::Value;

use crate::file::read_json;
use crate::gguf::{self, Gguf};
use crate::{Checkpoint, ExpertShape, ModelLocator, StoredTensor, Tensors};

const XLORA_CLASSIFIER_PREFIX: &str = "internal_xlora_classifier.";

/// The LoRA of one layer, which adds `scale × up × down` to its weight.
#[derive(Clone)]
pub struct LoraPair {
    /// `[rank, inputs]`, peft's `lora_A`.
    pub down: StoredTensor,
    /// `[outputs, rank]`, peft's `lora_B`.
    pub up: StoredTensor,
    pub scale: f32,
}

/// A LoRA. Its maps are keyed by the names of the base model's tensors, as the adapter's own format spells them.
#[derive(Clone, Default)]
pub struct LoraWeights {
    pub pairs: BTreeMap<String, LoraPair>,
    /// Tensors that were trained whole, such as peft's `modules_to_save`.
    pub replaced: Tensors,
    /// Whether the names and row orders are llama.cpp's, and not transformers'.
    pub is_gguf: bool,
}

impl LoraWeights {
    /// The names of all the tensors that the adapter changes.
    pub fn target_names(&self) -> impl Iterator<Item = &str> {
        self.pairs.keys().chain(self.replaced.keys()).map(String::as_str)
    }
}

/// Several LoRAs, and a classifier that weighs them for each token.
pub struct XLoraWeights {
    pub config: Value,
    /// The classifier's tensors, with names such as `layers.0.weight`.
    pub classifier: Tensors,
    pub adapters: Vec<LoraWeights>,
}

/// What the user gave as an adapter.
pub enum AdapterSource {
    Lora(LoraWeights),
    /// A fine-tune, which is a whole model.
    Model(Checkpoint),
}

impl ModelLocator {
    /// Opens a LoRA or a fine-tune. `experts` describes the base model's, if it has any.
    pub fn open_adapter(&self, experts: Option<ExpertShape>, reporter: &Reporter) -> Result<AdapterSource> {
        let path = Path::new(&self.model);
        if !path.is_file() {
            let repository = self.open_repository(reporter)?;
            if repository.has(peft::CONFIG) {
                let lora = peft::read_lora(&repository, "", experts)?;
                repository.mark_download_complete();
                return Ok(AdapterSource::Lora(lora));
            }
        } else if peft::FILES.iter().any(|name| path.ends_with(name)) {
            return Err(Error::file(path, "this is one of an adapter's files; give its folder instead"));
        }
        match self.open(reporter)? {
            Checkpoint::Gguf(gguf) if gguf.metadata.contains_key("adapter.type") => {
                read_gguf_lora(&gguf).map(AdapterSource::Lora)
            }
            checkpoint => Ok(AdapterSource::Model(checkpoint)),
        }
    }

    /// Opens an X-LoRA. Each of its adapters is in a subfolder of that name, or else where its config says.
    pub fn open_xlora(&self, reporter: &Reporter) -> Result<XLoraWeights> {
        let repository = self.open_repository(reporter)?;
        let path = repository.fetch(peft::CONFIG)?;
        let config = read_json(&path)?;
        let locations = match config["adapters"].as_object() {
            Some(locations) if config["peft_type"] == "XLORA" && !locations.is_empty() => locations,
            _ => return Err(Error::file(&path, "it is not the config of an X-LoRA with adapters")),
        };

        let mut classifier = Tensors::new();
        for (name, tensor) in peft::read_tensors(&repository, "")? {
            if let Some((_, inner_name)) = name.split_once(XLORA_CLASSIFIER_PREFIX) {
                classifier.insert(inner_name.into(), tensor);
            }
        }
        let mut adapters = Vec::new();
        for (name, location) in locations {
            let lora = if repository.has(&format!("{name}/{}", peft::CONFIG)) {
                peft::read_lora(&repository, &format!("{name}/"), None)?
            } else {
                let locator = Self { model: location.as_str().unwrap_or(name).into(), ..self.clone() };
                peft::read_lora(&locator.open_repository(reporter)?, "", None)?
            };
            adapters.push(lora);
        }
        repository.mark_download_complete();
        Ok(XLoraWeights { config, classifier, adapters })
    }
}

fn read_gguf_lora(gguf: &Gguf) -> Result<LoraWeights> {
    const SUFFIXES: PairSuffixes = PairSuffixes { down: ".weight.lora_a", up: ".weight.lora_b" };
    const EMBEDDING_A: &str = "token_embd.weight.lora_a";
    const EMBEDDING_B: &str = "token_embd.weight.lora_b";

    let metadata = &gguf.metadata;
    if metadata["adapter.type"].as_str() != Some("lora")
        || metadata.contains_key("adapter.alora.invocation_tokens")
    {
        return Err(Error::file(&gguf.path, "it is an adapter, but not a plain LoRA"));
    }
    let alpha = metadata.get("adapter.lora.alpha").and_then(gguf::Value::as_f64).unwrap_or(0.0);
    let scale = |_: &str, rank: usize| if alpha == 0.0 { 1.0 } else { alpha as f32 / rank as f32 };

    let mut tensors = gguf.tensors.clone();
    // For an embedding, `lora_a` is the up projection, and `lora_b` the transposed down projection.
    if let (Some(up), Some(down)) = (tensors.remove(EMBEDDING_A), tensors.remove(EMBEDDING_B)) {
        tensors.insert(EMBEDDING_A.into(), down.transposed());
        tensors.insert(EMBEDDING_B.into(), up);
    }
    let lora = pair_up(tensors, BTreeMap::new(), SUFFIXES, scale, &gguf.path)?;
    Ok(LoraWeights { is_gguf: true, ..lora })
}

/// How a format ends the names of a layer's two matrices.
struct PairSuffixes {
    down: &'static str,
    up: &'static str,
}

/// Moves each layer's two matrices from `tensors` to `pairs`. The tensors that are left replace the base model's.
///
/// `scale` is given a layer's name and its rank. `path` is the file that errors name.
fn pair_up(
    mut tensors: Tensors,
    mut pairs: BTreeMap<String, LoraPair>,
    suffixes: PairSuffixes,
    scale: impl Fn(&str, usize) -> f32,
    path: &Path,
) -> Result<LoraWeights> {
    let layers: BTreeSet<String> = tensors
        .keys()
        .filter_map(|name| name.strip_suffix(suffixes.down).or(name.strip_suffix(suffixes.up)))
        .map(String::from)
        .collect();
    for layer in layers {
        let down = tensors.remove(&format!("{layer}{}", suffixes.down));
        let up = tensors.remove(&format!("{layer}{}", suffixes.up));
        let Some((down, up)) = down.zip(up).filter(|(down, up)| have_one_rank(down, up)) else {
            return Err(Error::file(path, format!("`{layer}` does not have two matrices of one rank")));
        };
        let scale = scale(&layer, down.shape[0]);
        pairs.insert(format!("{layer}.weight"), LoraPair { down, up, scale });
    }
    if pairs.is_empty() {
        return Err(Error::file(path, "it has no LoRA weights"));
    }
    Ok(LoraWeights { pairs, replaced: tensors, is_gguf: false })
}

/// Whether both are matrices that are not empty, and `up × down` is defined.
fn have_one_rank(down: &StoredTensor, up: &StoredTensor) -> bool {
    let [rank, inputs] = down.shape[..] else { return false };
    let [outputs, up_rank] = up.shape[..] else { return false };
    rank == up_rank && rank > 0 && inputs > 0 && outputs > 0
}
