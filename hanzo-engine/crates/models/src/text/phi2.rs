//! Phi 1 and 2: attention and an ungated MLP run side by side on the output of one layer norm, and the rope rotates only
//! part of each head.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{DecoderLayer, ParallelBlock, Sublayer};
use serde_json::{Value, json};

use crate::config::with_defaults;
use crate::decoder::{self, DecoderConfig, DecoderModel, MlpKind, NormKind};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "phi",
    class: "PhiForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping::decoder(&["phi2"]),
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, NAMES)),
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet { read: "qk_layernorm", ..KeySet::NONE };

struct Phi2 {
    decoder: DecoderConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    if config["qk_layernorm"] == true {
        return Err(Error::Unsupported("Phi 2 is not supported with `qk_layernorm`".into()));
    }
    let config = with_defaults(config, json!({"partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}));
    let mut decoder = DecoderConfig::new(&config)?;
    decoder.norm_kind = NormKind::Layer;
    decoder.mlp_kind = MlpKind::Ungated;
    Ok(decoder::assemble(Phi2 { decoder }))
}

impl DecoderModel for Phi2 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let norm = self.decoder.norm(weights, "input_layernorm")?;
        let attention = self.decoder.attention(weights)?;
        let block =
            ParallelBlock { mixer: Box::new(attention), feed_forward: self.decoder.feed_forward(weights)? };
        Ok(DecoderLayer { mixer: Sublayer::pre_norm(norm, Box::new(block)), feed_forward: None })
    }
}

const NAMES: &NameTable = &[
    (".dense.", ".o_proj."),
    (".fc1.", ".up_proj."),
    (".fc2.", ".down_proj."),
    ("final_layernorm.", "norm."),
];
