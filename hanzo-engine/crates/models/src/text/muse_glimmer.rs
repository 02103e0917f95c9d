//! The decoder of Muse Glimmer. It has Gemma 2's four norms in each layer and its soft cap on the logits. Its embeddings,
//! queries and keys go through norms that have no weights, and a sigmoid gate multiplies the attention's output. Three
//! layers in four have a sliding window and a rope, and the fourth has neither.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::{RowSlice, Weights, interleaved_rope_row};
use hanzo_engine_layers::{Attention, DecoderLayer, Mixer, Norm, Sublayer};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gemma;
use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "muse_glimmer_text",
    class: "MuseGlimmerTextModel",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        interleaves_rope: true,
        tensors: &[GGUF_TENSORS, gemma::GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["muse-glimmer"])
    },
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, PROJECTOR_NAMES)),
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "hidden_activation sliding_window layer_rope_theta qk_scale_factor post_norm_eps output_multiplier
        final_logit_softcapping",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// By default, one layer in this many has full attention.
const FULL_ATTENTION_PERIOD: usize = 4;
const DEFAULT_ROPE_THETA: f64 = 1e4;

/// The image projector gets the name by which the weight loader knows a part of a tower. That is done here, and not in
/// the vision architecture, so that an adapter's tensors are renamed too.
const PROJECTOR_NAMES: &NameTable =
    &[("vision_adapter.", "multi_modal_projector."), ("vision_projection.", "multi_modal_projector.fc3.")];

#[derive(Deserialize)]
struct Config {
    num_hidden_layers: Dimension,
    sliding_window: Option<Dimension>,
    #[serde(default)]
    layer_types: LayerTypes,
    /// The rope's base for each layer, or zero for a layer with no rope.
    layer_rope_theta: Vec<f64>,
    /// Multiplies the normalized queries.
    qk_scale_factor: f32,
    /// The epsilon of the norms after the blocks.
    post_norm_eps: f32,
    output_multiplier: f32,
    final_logit_softcapping: f32,
    /// This key is not transformers'. It is zero if a converter has added one to the weights of the layers' norms.
    norm_offset: f32,
}

impl Config {
    /// The layers with full attention are counted back from the last.
    fn is_sliding_by_default(&self, layer: usize) -> bool {
        !(self.num_hidden_layers.0 - 1 - layer).is_multiple_of(FULL_ATTENTION_PERIOD)
    }

    fn is_sliding(&self, layer: usize) -> bool {
        self.layer_types.is_sliding(layer).unwrap_or(self.is_sliding_by_default(layer))
    }

    fn has_rope(&self, layer: usize) -> bool {
        self.layer_rope_theta.get(layer).map_or(self.is_sliding_by_default(layer), |&theta| theta != 0.0)
    }
}

fn defaults() -> Value {
    json!({
        "vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "hidden_activation": "silu",
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "layer_rope_theta": [],
        "qk_scale_factor": 3.87, "output_multiplier": 0.196_116_135, "final_logit_softcapping": 20, "norm_offset": 1,
    })
}

fn rope_theta(config: &Value) -> f64 {
    let places = [&config["rope_scaling"], &config["rope_parameters"], config];
    places.into_iter().find_map(|place| place["rope_theta"].as_f64()).unwrap_or(DEFAULT_ROPE_THETA)
}

struct MuseGlimmer {
    decoder: DecoderConfig,
    config: Config,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_nullable_defaults(config, json!({"sliding_window": 2048}));
    let mut json = with_defaults(&json, defaults());
    json["hidden_act"] = json["hidden_activation"].clone();
    let config: Config = parse(&json)?;
    // transformers documents that a layer's own base overrides the model's, but it computes with the model's.
    let model_theta = rope_theta(&json);
    if config.layer_rope_theta.iter().any(|&theta| theta != 0.0 && theta != model_theta) {
        return Err(Error::Unsupported(format!(
            "each of its `layer_rope_theta` must be zero, or its `rope_theta` of {model_theta}"
        )));
    }

    let mut decoder = DecoderConfig::new(&json)?;
    decoder.normalizes_embeddings = true;
    decoder.logit_scale = Some(config.output_multiplier);
    decoder.logit_soft_cap = Some(config.final_logit_softcapping).filter(|&cap| cap > 0.0);
    Ok(decoder::assemble(MuseGlimmer { decoder, config }))
}

impl MuseGlimmer {
    fn attention(&self, layer: &Weights, index: usize) -> Result<Attention> {
        let weights = layer.at("self_attn");
        let qk_norms = [
            self.head_norm(&weights.at("q_norm"), self.config.qk_scale_factor)?,
            self.head_norm(&weights.at("k_norm"), 1.0)?,
        ];
        let gate = RowSlice::whole("gate_proj", self.decoder.heads.query_size());
        let mut attention = self.decoder.attention(layer)?.with_qk_norms(qk_norms).with_gate(
            &weights,
            self.decoder.hidden_size,
            gate,
        )?;
        if self.config.is_sliding(index) {
            attention = attention.with_sliding_window(self.config.sliding_window.map(usize::from));
        }
        if !self.config.has_rope(index) {
            attention = attention.without_rope();
        }
        Ok(attention)
    }

    /// A norm of each head, times `gain`. Only a GGUF file has weights for it, which hold the gain, in that file's order
    /// of a head's elements.
    fn head_norm(&self, weights: &Weights, gain: f32) -> Result<Norm> {
        let head_dim = self.decoder.heads.head_dim;
        let epsilon = self.decoder.norm_eps();
        if !weights.has("weight") {
            return Ok(Norm::rms_constant(weights, head_dim, gain, epsilon));
        }
        let rotary_dim = self.decoder.rope.rotary_dim();
        Norm::rms_permuted(weights, head_dim, epsilon, |index| {
            interleaved_rope_row(index, head_dim, rotary_dim)
        })
    }
}

impl DecoderModel for MuseGlimmer {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        // Unlike the final norm, these multiply by `1 + weight`.
        let norm = |name: &str, epsilon: f32| -> Result<Norm> {
            Ok(Norm::rms(&weights.at(name), decoder.hidden_size, epsilon)?.offset_by(self.config.norm_offset))
        };
        let input_epsilon = decoder.norm_eps();
        let output_epsilon = self.config.post_norm_eps;

        let attention: Box<dyn Mixer> = Box::new(self.attention(weights, index)?);
        let attention = Sublayer::pre_norm(norm("input_layernorm", input_epsilon)?, attention)
            .with_output_norm(norm("post_attention_layernorm", output_epsilon)?);
        let mlp = decoder.feed_forward(weights)?;
        let mlp = Sublayer::pre_norm(norm("pre_feedforward_layernorm", input_epsilon)?, mlp)
            .with_output_norm(norm("post_feedforward_layernorm", output_epsilon)?);
        Ok(DecoderLayer { mixer: attention, feed_forward: Some(mlp) })
    }
}

const GGUF_TENSORS: &NameTable = &[("blk.#.attn_gate", "model.layers.#.self_attn.gate_proj")];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let names = [
        ("attention.sliding_window", "sliding_window"),
        ("logit_scale", "output_multiplier"),
        ("final_logit_softcapping", "final_logit_softcapping"),
        // Only the sliding layers have a rope.
        ("rope.freq_base_swa", "rope_theta"),
    ];
    keys.copy(&names, config);
    config["norm_offset"] = json!(0);

    // The pattern is a flag for each layer, or a period that is counted from the first layer.
    let is_sliding = keys.flags(PATTERN).unwrap_or_else(|| {
        let period = keys.count(PATTERN).unwrap_or(FULL_ATTENTION_PERIOD);
        // A damaged count cannot make the list longer than the file has tensors.
        let num_layers = keys.count("block_count").unwrap_or(0).min(keys.file.tensors.len());
        (1..=num_layers).map(|number| !number.is_multiple_of(period)).collect()
    });
    let theta = rope_theta(config);
    let layer_type = |&slides: &bool| if slides { "sliding_attention" } else { "full_attention" };
    config["layer_types"] = is_sliding.iter().map(layer_type).collect();
    config["layer_rope_theta"] = is_sliding.iter().map(|&slides| if slides { theta } else { 0.0 }).collect();
}
