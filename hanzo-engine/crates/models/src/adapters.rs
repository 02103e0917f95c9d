//! Opens an adapter's files, and gives its tensors the names and row orders of the base model.
//!
//! An adapter and its model may each be GGUF or safetensors, so an adapter's tensors go through the same translation as a
//! checkpoint of its own format would.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::adapter::{AdapterSource, LoraWeights, XLoraWeights};
use hanzo_engine_formats::{Checkpoint, ExpertShape, ModelLocator, StoredTensor};
use hanzo_engine_layers::weights::lora::{AdapterFiles, TiledHeads};
use serde_json::Value;

use crate::TextArchitecture;
use crate::checkpoint::{architecture_of, tensors_of};
use crate::gguf::RopeLayout;

/// Reads adapters for one base model.
#[derive(Clone)]
pub struct AdapterReader {
    architecture: &'static TextArchitecture,
    rope_layout: RopeLayout,
    tiled_heads: Option<TiledHeads>,
    expert_shape: Option<ExpertShape>,
    model_is_gguf: bool,
    /// The base model's locator, whose Hub cache and token serve its adapters too.
    locator: ModelLocator,
    /// Whether the prequantized layers of a whole fine-tune are dequantized.
    as_floats: bool,
    /// Reports on adapters that are loaded after the model, when its builder's caller has gone.
    reporter: Reporter,
}

/// The layer of the base model that an adapter's tensor changes.
struct Target {
    name: String,
    /// For each of the model's rows, its index in the adapter's tensor, if the orders differ.
    row_order: Option<Vec<usize>>,
}

impl AdapterReader {
    pub fn new(
        checkpoint: &Checkpoint,
        config: &Value,
        locator: &ModelLocator,
        as_floats: bool,
        reporter: &Reporter,
    ) -> Result<Self> {
        Ok(Self {
            architecture: architecture_of(checkpoint)?,
            rope_layout: RopeLayout::from_config(config),
            tiled_heads: TiledHeads::in_config(config),
            expert_shape: expert_shape(config),
            model_is_gguf: matches!(checkpoint, Checkpoint::Gguf(_)),
            locator: locator.clone(),
            as_floats,
            reporter: Reporter { caller: None, ..reporter.clone() },
        })
    }

    /// Fetches and checks a LoRA, or a whole fine-tune of the base model.
    pub fn open(&self, source: &str, reporter: Option<&Reporter>) -> Result<AdapterFiles> {
        let reporter = reporter.unwrap_or(&self.reporter);
        match self.locator.for_model(source).open_adapter(self.expert_shape, reporter)? {
            AdapterSource::Lora(lora) => self.translate(lora).map(AdapterFiles::Lora),
            AdapterSource::Model(checkpoint) => {
                tensors_of(&checkpoint, self.as_floats).map(AdapterFiles::FineTune)
            }
        }
    }

    pub fn open_lora(&self, source: &str, reporter: &Reporter) -> Result<LoraWeights> {
        match self.open(source, Some(reporter))? {
            AdapterFiles::Lora(lora) => Ok(lora),
            AdapterFiles::FineTune(_) => {
                Err(Error::argument("lora", format!("`{source}` is a whole model, and not a LoRA")))
            }
        }
    }

    pub fn open_xlora(&self, source: &str, reporter: &Reporter) -> Result<XLoraWeights> {
        let xlora = self.locator.for_model(source).open_xlora(reporter)?;
        let adapters = xlora.adapters.into_iter().map(|lora| self.translate(lora)).collect::<Result<_>>()?;
        Ok(XLoraWeights { adapters, ..xlora })
    }

    /// Gives a LoRA the base model's names and row orders.
    ///
    /// llama.cpp's converter reorders the heads of Gated DeltaNet layers, and adds one to the weights of some norms. Where
    /// that cannot be undone or repeated, the adapter must be in the model's own format.
    fn translate(&self, LoraWeights { pairs, replaced, is_gguf }: LoraWeights) -> Result<LoraWeights> {
        let format_mismatch = |name: &str| {
            Error::argument(
                "adapter",
                format!("it changes `{name}`, so it and the model must both be GGUF, or neither"),
            )
        };
        let mut translated = LoraWeights::default();
        for (name, mut pair) in pairs {
            let target = self.target(&name, &pair.up, is_gguf)?;
            if is_gguf && !self.model_is_gguf && target.name.contains(".linear_attn.") {
                return Err(format_mismatch(&name));
            }
            pair.up.row_order = target.row_order;
            if let Some(tiled_heads) = self.tiled_heads
                && !is_gguf
            {
                tiled_heads.reorder(&target.name, &mut pair);
            }
            translated.pairs.insert(target.name, pair);
        }
        for (name, tensor) in replaced {
            let target = self.target(&name, &tensor, is_gguf)?;
            let differs_by_format = target.name.contains(".linear_attn.") || target.name.contains("norm.");
            if differs_by_format && is_gguf != self.model_is_gguf {
                return Err(format_mismatch(&name));
            }
            translated.replaced.insert(target.name, tensor);
        }
        Ok(translated)
    }

    /// `tensor` is the one of the adapter that has a row for each of the layer's outputs.
    fn target(&self, name: &str, tensor: &StoredTensor, adapter_is_gguf: bool) -> Result<Target> {
        let unknown =
            || Error::argument("adapter", format!("it changes `{name}`, which this model does not have"));
        if adapter_is_gguf {
            let mapping = &self.architecture.gguf;
            return Ok(Target {
                name: mapping.transformers_name(name).ok_or_else(unknown)?,
                row_order: mapping.row_order(name, tensor, self.rope_layout),
            });
        }
        let mut adapted = (self.architecture.adapt_tensors)([(name.to_owned(), tensor.clone())].into())?;
        let (name, adapted) = adapted.pop_first().ok_or_else(unknown)?;
        let row_order = adapted.row_order.filter(|order| Some(&order.len()) == tensor.shape.first());
        Ok(Target { name, row_order })
    }
}

/// Returns `None` for a model without experts. It does so too for ungated experts: the LoRA of their fused `up_proj` has
/// the shapes of a transposed one of `down_proj`, and must be refused rather than mistaken for that.
fn expert_shape(config: &Value) -> Option<ExpertShape> {
    if config["mlp_hidden_act"] == "relu2" {
        return None;
    }
    let size = |keys: &[&str]| keys.iter().find_map(|&key| config[key].as_u64().filter(|&size| size > 0));
    Some(ExpertShape {
        num_experts: size(&["num_experts", "num_local_experts", "n_routed_experts"])? as usize,
        hidden_size: size(&["hidden_size"])? as usize,
        intermediate_size: size(&["moe_intermediate_size", "intermediate_size"])? as usize,
    })
}
