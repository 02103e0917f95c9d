//! Finds and loads the multi-token prediction (MTP) head that some checkpoints ship, to draft tokens with.
//!
//! The head's tensors are kept apart from the model's, so that nothing about the model depends on whether it is loaded.
//! Wherever a file has them, they are presented as DeepSeek's are: as the layer after the last. Of several MTP layers
//! only the first is used, again and again.

use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::{Weights, is_in_tower};
use hanzo_engine_layers::{DraftHead, MtpHead, MtpInput, StreamsConfig};

use super::{DecoderConfig, DecoderModel};
use crate::names::NameTable;

/// Where an architecture's safetensors have its head. GGUF files always have it after the last layer.
#[derive(Clone, Copy)]
pub(crate) enum MtpLocation {
    AfterLastLayer,
    /// Under `mtp`, as in Qwen.
    OwnModule,
}

/// The start of a name under `mtp`, and what it becomes in the layer.
const OWN_MODULE_NAMES: &NameTable = &[
    ("layers.0.", ""),
    ("fc.", "eh_proj."),
    ("fc_embedding.", "e_proj."),
    ("fc_hidden.", "h_proj."),
    ("pre_fc_norm_embedding.", "enorm."),
    ("pre_fc_norm_hidden.", "hnorm."),
    ("norm.", "shared_head.norm."),
    ("hyper_connection_mixer.", "hyper_connection_mixer."),
];

/// Copies of the model's own matrices, which some heads have.
const COPIES: [&str; 2] = ["embed_tokens.", "shared_head.head."];

impl MtpLocation {
    /// The head's tensors among `tensors`, for a model of `num_layers` layers.
    pub fn select(self, tensors: &Tensors, num_layers: usize) -> Tensors {
        let layer = format!("layers.{num_layers}.");
        let mut head = Tensors::new();
        for (name, tensor) in tensors.iter().filter(|(name, _)| !is_in_tower(name)) {
            let inner = match self {
                Self::AfterLastLayer => name.split_once(&layer).map(|(_, inner)| inner.to_owned()),
                Self::OwnModule => name_in_own_module(name),
            };
            if let Some(inner) = inner
                && !COPIES.iter().any(|copy| inner.starts_with(copy))
            {
                head.insert(format!("model.{layer}{inner}"), tensor.clone());
            }
        }
        head
    }
}

fn name_in_own_module(name: &str) -> Option<String> {
    let name = name.trim_start_matches("model.").strip_prefix("mtp.")?;
    OWN_MODULE_NAMES.iter().find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)))
}

impl DecoderConfig {
    /// The module of the MTP head, among the head's own tensors.
    pub fn mtp_weights<'a>(&self, root: &Weights<'a>) -> Weights<'a> {
        root.at("model.layers").at(self.num_layers)
    }
}

/// The head of a model with one residual stream.
pub(super) fn load(model: &dyn DecoderModel, root: &Weights) -> Result<Box<dyn DraftHead>> {
    let config = model.decoder();
    let weights = config.mtp_weights(root);
    let one_stream = StreamsConfig {
        count: 1,
        hidden_size: config.hidden_size,
        rank: 0,
        norm_eps: config.norm_eps(),
        norm_offset: config.norm_offset,
    };
    Ok(Box::new(MtpHead {
        input: MtpInput::load(&weights, one_stream)?,
        layer: model.layer(&weights, config.num_layers)?,
        final_norm: config.norm(&weights, "shared_head.norm")?,
        final_mix: None,
    }))
}
