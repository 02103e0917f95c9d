//! Opens an adapter's files, and gives its tensors the names and row orders of the model that it is for.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::adapter::{self, LoraWeights, XLoraWeights};
use hanzo_engine_formats::{Checkpoint, ExpertShape, ModelLocator, StoredTensor};
use hanzo_engine_layers::weights::lora::{AdapterFiles, TiledHeads};
use serde_json::Value;

use crate::TextArchitecture;
use crate::checkpoint::{architecture_of, tensors_of};
use crate::gguf::RopeLayout;

/// What is needed to read an adapter for a model.
#[derive(Clone)]
pub struct AdapterReader {
    architecture: &'static TextArchitecture,
    heads: RopeLayout,
    tiled_heads: Option<TiledHeads>,
    experts: Option<ExpertShape>,
    is_gguf: bool,
    /// The model's own, whose Hub cache and token serve its adapters too.
    locator: ModelLocator,
    as_floats: bool,
    /// For adapters that are loaded after the model, when its builder's caller has gone.
    reporter: Reporter,
}

impl AdapterReader {
    pub fn new(
        checkpoint: &Checkpoint,
        config: &Value,
        locator: &ModelLocator,
        as_floats: bool,
        reporter: &Reporter,
    ) -> Result<Self> {
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        Ok(Self {
            architecture: architecture_of(checkpoint)?,
            heads: RopeLayout::from_config(config),
            tiled_heads: TiledHeads::in_config(config),
            experts: experts_in(config),
            is_gguf,
            locator: locator.clone(),
            as_floats,
            reporter: Reporter { caller: None, ..reporter.clone() },
        })
    }

    /// Fetches and checks an adapter's files.
    pub fn open(&self, source: &str, monitor: Option<&Reporter>) -> Result<AdapterFiles> {
        let monitor = monitor.unwrap_or(&self.reporter);
        match self.locator.for_model(source).open_adapter(self.experts, monitor)? {
            adapter::AdapterSource::Lora(lora) => self.renamed(lora).map(AdapterFiles::Lora),
            adapter::AdapterSource::Model(checkpoint) => {
                tensors_of(&checkpoint, self.as_floats).map(AdapterFiles::FineTune)
            }
        }
    }

    pub fn open_lora(&self, source: &str, monitor: &Reporter) -> Result<LoraWeights> {
        match self.open(source, Some(monitor))? {
            AdapterFiles::Lora(lora) => Ok(lora),
            AdapterFiles::FineTune(_) => {
                Err(Error::argument("lora", format!("`{source}` is a whole model, and not a LoRA")))
            }
        }
    }

    pub fn open_xlora(&self, source: &str, monitor: &Reporter) -> Result<XLoraWeights> {
        let files = self.locator.for_model(source).open_xlora(monitor)?;
        Ok(XLoraWeights {
            adapters: files.adapters.into_iter().map(|lora| self.renamed(lora)).collect::<Result<_>>()?,
            ..files
        })
    }

    fn renamed(&self, LoraWeights { pairs, replaced, is_gguf }: LoraWeights) -> Result<LoraWeights> {
        let mut lora = LoraWeights::default();
        let other_format = |name: &str| {
            Error::argument(
                "adapter",
                format!("it changes `{name}`, so it and the model must both be GGUF, or neither"),
            )
        };
        for (name, mut pair) in pairs {
            let (own, row_order) = self.place_of(&name, &pair.up, is_gguf)?;
            pair.up.row_order = row_order;
            if is_gguf && !self.is_gguf && own.contains(".linear_attn.") {
                return Err(other_format(&name));
            }
            if let Some(heads) = self.tiled_heads.filter(|_| !is_gguf) {
                heads.reorder(&own, &mut pair);
            }
            lora.pairs.insert(own, pair);
        }
        for (name, tensor) in replaced {
            let (own, _) = self.place_of(&name, &tensor, is_gguf)?;
            // llama.cpp's converter reorders the heads of these layers, and adds to some norms.
            if is_gguf != self.is_gguf && (own.contains(".linear_attn.") || own.contains("norm.")) {
                return Err(other_format(&name));
            }
            lora.replaced.insert(own, tensor);
        }
        Ok(lora)
    }

    /// The model's name for a layer that an adapter changes, and the order in which the model wants its rows.
    fn place_of(
        &self,
        name: &str,
        rows: &StoredTensor,
        is_gguf: bool,
    ) -> Result<(String, Option<Vec<usize>>)> {
        let lacks =
            || Error::argument("adapter", format!("it changes `{name}`, which this model does not have"));
        if is_gguf {
            let mapping = &self.architecture.gguf;
            return Ok((
                mapping.transformers_name(name).ok_or_else(lacks)?,
                mapping.row_order(name, rows, self.heads),
            ));
        }
        let adapted = (self.architecture.adapt)([(name.to_owned(), rows.clone())].into())?;
        let (own, tensor) = adapted.into_iter().next().ok_or_else(lacks)?;
        Ok((own, tensor.row_order.filter(|order| Some(&order.len()) == rows.shape.first())))
    }
}

fn experts_in(config: &Value) -> Option<ExpertShape> {
    let size = |keys: &[&str]| keys.iter().find_map(|&key| config[key].as_u64().filter(|&size| size > 0));
    Some(ExpertShape {
        num_experts: size(&["num_experts", "num_local_experts", "n_routed_experts"])? as usize,
        hidden_size: size(&["hidden_size"])? as usize,
        intermediate_size: size(&["moe_intermediate_size", "intermediate_size"])? as usize,
    })
}
