//! The decoder of Llama 4. Most layers have a rope and attend within fixed chunks. The others have no rope, attend to all
//! positions, and sharpen their attention as the sequence grows. A token's routing weight scales its expert's input.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{AttentionTemperature, DecoderLayer, ExpertGating, Norm};
use hanzo_engine_types::KV_BLOCK_SIZE;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::{NameTable, replace_in_names, transpose_input_major_experts};
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "llama4_text",
    class: "Llama4ForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["llama4"]) },
    adapt_tensors: |tensors| Ok(transpose_input_major_experts(replace_in_names(tensors, NAMES))),
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "intermediate_size_mlp no_rope_layers no_rope_layer_interval attention_chunk_size use_qk_norm floor_scale
        attn_scale attn_temperature_tuning",
    harmless: "interleave_moe_layer_step moe_layers for_llm_compressor",
    fixed: "nope_layer_interval=4",
    layer_types: "chunked_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    /// Despite its name, this has a one for each layer with a rope.
    no_rope_layers: Vec<u8>,
    no_rope_layer_interval: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    attention_chunk_size: Option<Dimension>,
    use_qk_norm: bool,
    floor_scale: Dimension,
    attn_scale: f32,
}

impl Config {
    fn has_rope(&self, layer: usize) -> bool {
        match self.no_rope_layers.get(layer) {
            Some(&flag) => flag != 0,
            None => !(layer + 1).is_multiple_of(self.no_rope_layer_interval.0),
        }
    }

    fn is_chunked(&self, layer: usize) -> bool {
        self.layer_types.is(layer, "chunked_attention").unwrap_or(self.has_rope(layer))
    }
}

fn defaults() -> Value {
    json!({
        "intermediate_size": 8192, "intermediate_size_mlp": 16_384, "head_dim": 128, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "max_position_embeddings": 131_072, "num_local_experts": 16, "num_experts_per_tok": 1,
        "no_rope_layers": [], "no_rope_layer_interval": 4, "use_qk_norm": true, "floor_scale": 8192, "attn_scale": 0.1,
    })
}

struct Llama4 {
    decoder: DecoderConfig,
    config: Config,
    /// The temperature of the layers that have no rope.
    temperature: Option<AttentionTemperature>,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_nullable_defaults(config, json!({"attention_chunk_size": 8192}));
    let mut json = with_defaults(&json, defaults());
    // Here `intermediate_size` is the width of an expert, and not of a dense MLP.
    json["moe_intermediate_size"] = json["intermediate_size"].take();
    json["intermediate_size"] = json["intermediate_size_mlp"].take();
    json["scoring_func"] = json!("sigmoid");

    let config: Config = parse(&json)?;
    if config.attention_chunk_size.is_some_and(|size| !size.0.is_multiple_of(KV_BLOCK_SIZE)) {
        return Err(Error::Unsupported(format!(
            "its `attention_chunk_size` must be a multiple of {KV_BLOCK_SIZE}"
        )));
    }
    // The first releases have a number here, and later ones a boolean.
    let has_temperature = json["attn_temperature_tuning"] != false && json["attn_temperature_tuning"] != 0;
    let temperature =
        AttentionTemperature { scale: config.attn_scale, period: config.floor_scale.0, position_offset: 1 };

    let mut decoder = DecoderConfig::new(&json)?;
    decoder.interleaved_rope = true;
    decoder.expert_gating = ExpertGating::WeightedInput(Activation::Silu);
    Ok(decoder::assemble(Llama4 { decoder, config, temperature: has_temperature.then_some(temperature) }))
}

impl DecoderModel for Llama4 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let mut attention = decoder.attention(weights)?;
        if self.config.is_chunked(index) {
            attention = attention.with_chunks(self.config.attention_chunk_size.map(usize::from));
        }
        if !self.config.has_rope(index) {
            attention = attention.without_rope().with_temperature(self.temperature);
        } else if self.config.use_qk_norm {
            let weightless_norm =
                || Norm::rms_constant(weights, decoder.heads.head_dim, 1.0, decoder.norm_eps());
            attention = attention.with_qk_norms([weightless_norm(), weightless_norm()]);
        }
        decoder.pre_norm_layer(weights, Box::new(attention), decoder.feed_forward(weights)?)
    }
}

const NAMES: &NameTable =
    &[(".feed_forward.", ".mlp."), (".router.", ".gate."), (".shared_expert.", ".shared_experts.")];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    const MAVERICK_EXPERTS: usize = 128;
    config["intermediate_size_mlp"] = config["intermediate_size"].take();
    config["intermediate_size"] = config["moe_intermediate_size"].take();
    config["norm_topk_prob"] = json!(keys.flag("expert_weights_norm") == Some(true));
    config["no_rope_layers"] = keys.rope_layers();
    // The files do not say whether there are QK norms, so llama.cpp too goes by the number of experts.
    config["use_qk_norm"] = json!(config["num_experts"] != MAVERICK_EXPERTS);
    // The converter writes a window of zero for a model without chunks, all of whose layers have a rope.
    // Any other window stays unread, and is refused.
    if keys.read("attention.sliding_window", |window| window.as_usize().filter(|&size| size == 0)).is_some() {
        config["attention_chunk_size"] = Value::Null;
        config["no_rope_layer_interval"] =
            json!(config["num_hidden_layers"].as_u64().map(|layers| layers + 1));
    }
}
