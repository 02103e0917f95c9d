//! Liquid's LFM 2, 2.5 and 3: most layers mix tokens with a gated short convolution, and the others with attention.
//!
//! LFM 2's larger models have experts. LFM 3 adds sliding windows with a rope of their own, a gate on each attention
//! head, and a norm after each block.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::{Weights, is_in_tower};
use hanzo_engine_layers::{Attention, DecoderLayer, Mixer, Rope, ShortConv};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gemma::{LayerTypeConfigs, split_by_layer_type};
use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::{NameTable, replace_in_names};
use crate::settings::{KeySet, ROPE_SECTION};
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const LFM2: TextArchitecture = TextArchitecture {
    name: "lfm2",
    class: "Lfm2ForCausalLM",
    keys: &[&decoder::KEYS, &KEYS, &LFM2_KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: lfm2_gguf_settings,
        ..gguf::Mapping::decoder(&["lfm2"])
    },
    adapt_tensors,
    ..TextArchitecture::decoder(configure_lfm2)
};

pub(crate) const LFM2_MOE: TextArchitecture = TextArchitecture {
    name: "lfm2_moe",
    class: "Lfm2MoeForCausalLM",
    gguf: gguf::Mapping { names: &["lfm2moe"], ..LFM2.gguf },
    configure: configure_lfm2_moe,
    ..LFM2
};

pub(crate) const LFM3: TextArchitecture = TextArchitecture {
    name: "lfm3",
    class: "Lfm3ForCausalLM",
    keys: &[&decoder::KEYS, &KEYS, &LFM3_KEYS, &LFM3_ROPE_KEYS],
    gguf: gguf::Mapping { names: &["lfm3"], settings: lfm3_gguf_settings, ..LFM2.gguf },
    configure: configure_lfm3,
    ..LFM2
};

const KEYS: KeySet = KeySet {
    read: "norm_eps conv_L_cache tie_embedding",
    // The tensors show the biases and the kind of each layer. The other keys are left from Liquid's training code, and
    // either repeat a size or initialize the weights.
    harmless: "conv_bias full_attn_idxs block_dim block_norm_eps conv_dim conv_dim_out num_heads
        block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_use_xavier_init",
    fixed: "block_use_swiglu=true use_pos_enc=true",
    layer_types: "conv",
    ..KeySet::NONE
};

const LFM2_KEYS: KeySet = KeySet {
    read: "block_ff_dim block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of",
    harmless: "num_dense_layers use_expert_bias",
    ..KeySet::NONE
};

const LFM3_KEYS: KeySet = KeySet {
    read: "sliding_window use_sandwich_norm use_attention_gate",
    fixed: "block_auto_adjust_ff_dim=false",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

const LFM3_ROPE_KEYS: KeySet =
    KeySet { section: ROPE_SECTION, read: "full_attention sliding_attention", ..KeySet::NONE };

#[derive(Deserialize)]
struct Config {
    #[serde(rename = "conv_L_cache")]
    conv_kernel_size: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    sliding_window: Option<Dimension>,
    use_sandwich_norm: bool,
    use_attention_gate: bool,
}

/// How LFM 2 states the width inside its MLPs.
#[derive(Deserialize)]
struct MlpWidth {
    intermediate_size: Dimension,
    /// The older name of `intermediate_size`. It counts if a config has both.
    block_ff_dim: Option<Dimension>,
    block_auto_adjust_ff_dim: bool,
    block_ffn_dim_multiplier: Option<f64>,
    block_multiple_of: Dimension,
}

impl MlpWidth {
    /// An adjusted width is two thirds of the stated one, so that a gated MLP is as large as an ungated one would be.
    fn get(&self) -> usize {
        let stated = self.block_ff_dim.unwrap_or(self.intermediate_size).0;
        if !self.block_auto_adjust_ff_dim {
            return stated;
        }
        let reduced = 2 * stated / 3;
        let Some(multiplier) = self.block_ffn_dim_multiplier else { return reduced };
        let scaled = (multiplier * reduced as f64) as u32;
        (scaled as usize).next_multiple_of(self.block_multiple_of.0)
    }
}

struct Lfm {
    decoder: DecoderConfig,
    config: Config,
    sliding_rope: Arc<Rope>,
}

fn configure_lfm2(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "intermediate_size": 12_288, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    });
    let mut config = with_nullable_defaults(config, defaults);
    config["intermediate_size"] = json!(parse::<MlpWidth>(&config)?.get());
    Ok(decoder::assemble(Lfm::new(&config)?))
}

fn configure_lfm2_moe(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4,
        "norm_topk_prob": true, "scoring_func": "sigmoid",
    });
    Ok(decoder::assemble(Lfm::new(&with_defaults(config, defaults))?))
}

fn configure_lfm3(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "head_dim": 128, "num_key_value_heads": 4, "conv_L_cache": 7, "sliding_window": 256,
        "use_sandwich_norm": true, "use_attention_gate": true, "rope_local_base_freq": 1e4,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    });
    let LayerTypeConfigs { full, sliding } = split_by_layer_type(&with_defaults(config, defaults));
    let mut model = Lfm::new(&with_proportional_rope(full))?;
    model.sliding_rope = DecoderConfig::new(&with_proportional_rope(sliding))?.rope;
    Ok(decoder::assemble(model))
}

/// LFM 3's `partial_rotary_factor` stops the slowest pairs of a rope that spans whole heads. Liquid's own code and
/// llama.cpp's converter do so for the `default` rope, which is what the published config calls it.
fn with_proportional_rope(mut config: Value) -> Value {
    if let Some(rope) = config["rope_parameters"].as_object_mut()
        && rope.get("rope_type").is_some_and(|name| name == "default")
    {
        rope.insert("rope_type".into(), json!("proportional"));
    }
    config
}

impl Lfm {
    fn new(json: &Value) -> Result<Self> {
        // Liquid's encoders have the decoder's `model_type`. Only their class says that tokens see later ones.
        if let Some(class) = json["architectures"][0].as_str().filter(|class| class.contains("Bidirectional"))
        {
            return Err(Error::Unsupported(format!(
                "`{class}` is not supported: only causal LFM models are"
            )));
        }
        let defaults = json!({
            "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6, "conv_L_cache": 3,
            "rms_norm_eps": 1e-5, "use_sandwich_norm": false, "use_attention_gate": false,
        });
        let mut json = with_defaults(json, defaults);
        for (own_name, usual_name) in [("norm_eps", "rms_norm_eps"), ("tie_embedding", "tie_word_embeddings")]
        {
            if !json[own_name].is_null() {
                json[usual_name] = json[own_name].clone();
            }
        }
        let config: Config = parse(&json)?;
        ShortConv::check_kernel_size(config.conv_kernel_size.0)?;
        let decoder = DecoderConfig::new(&json)?;
        Ok(Self { sliding_rope: Arc::clone(&decoder.rope), decoder, config })
    }

    /// Whether an attention layer has a window. Without `layer_types`, every fourth layer of LFM 3 has one.
    fn is_sliding(&self, index: usize) -> bool {
        let has_windows = self.config.sliding_window.is_some();
        self.config.layer_types.is_sliding(index).unwrap_or(has_windows && index.is_multiple_of(4))
    }

    fn attention(&self, layer: &Weights, index: usize) -> Result<Attention> {
        let mut attention = if self.is_sliding(index) {
            let window = self.config.sliding_window.map(usize::from);
            self.decoder.attention_with_rope(layer, &self.sliding_rope)?.with_sliding_window(window)
        } else {
            self.decoder.attention(layer)?
        };
        if self.config.use_attention_gate {
            let heads = self.decoder.heads.query_heads;
            attention = attention.with_head_gate(
                &layer.at("self_attn"),
                "g_proj",
                self.decoder.hidden_size,
                heads,
            )?;
        }
        Ok(attention.with_qk_norms(self.decoder.qk_norms(layer)?))
    }
}

impl DecoderModel for Lfm {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let conv = weights.at("conv");
        let mixer: Box<dyn Mixer> = if conv.exists() {
            Box::new(ShortConv::load(&conv, self.decoder.hidden_size, self.config.conv_kernel_size.0)?)
        } else {
            Box::new(self.attention(weights, index)?)
        };
        let layer = self.decoder.pre_norm_layer(weights, mixer, self.decoder.feed_forward(weights)?)?;
        if !self.config.use_sandwich_norm {
            return Ok(layer);
        }
        let mixer_norm = self.decoder.norm(weights, "post_operator_norm")?;
        let feed_forward_norm = self.decoder.norm(weights, "post_ffn_norm")?;
        Ok(DecoderLayer {
            mixer: layer.mixer.with_output_norm(mixer_norm),
            feed_forward: layer.feed_forward.map(|sublayer| sublayer.with_output_norm(feed_forward_norm)),
        })
    }
}

const NAMES: &NameTable = &[
    ("embedding_norm.", "norm."),
    (".operator_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".self_attn.out_proj.", ".self_attn.o_proj."),
    (".self_attn.gate_proj.", ".self_attn.g_proj."),
    (".q_layernorm.", ".q_norm."),
    (".k_layernorm.", ".k_norm."),
    (".feed_forward.", ".mlp."),
    (".mlp.expert_bias", ".mlp.gate.e_score_correction_bias"),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

/// A vision tower has a `self_attn.out_proj` too, which keeps its name.
fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    let (tower, decoder): (Tensors, Tensors) = tensors.into_iter().partition(|(name, _)| is_in_tower(name));
    let mut adapted = replace_in_names(decoder, NAMES);
    adapted.extend(tower);
    Ok(adapted)
}

const GGUF_TENSORS: &NameTable = &[
    // Despite its name, this is LFM 2's final norm.
    ("token_embd_norm", "model.norm"),
    ("blk.#.shortconv.in_proj", "model.layers.#.conv.in_proj"),
    ("blk.#.shortconv.conv", "model.layers.#.conv.conv"),
    ("blk.#.shortconv.out_proj", "model.layers.#.conv.out_proj"),
    ("blk.#.attn_gate", "model.layers.#.self_attn.g_proj"),
    ("blk.#.post_attention_norm", "model.layers.#.post_operator_norm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_ffn_norm"),
];

fn lfm2_gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    keys.copy(&[("shortconv.l_cache", "conv_L_cache")], config);
    // The converter has adjusted the width already.
    config["block_auto_adjust_ff_dim"] = json!(false);
}

fn lfm3_gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("shortconv.l_cache", "conv_L_cache"),
        ("attention.sliding_window", "sliding_window"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
    ];
    keys.copy(&names, config);
    config["layer_types"] = json!(keys.layer_types());
    let has_tensor = |kind: &str| keys.file.tensors.keys().any(|name| name.contains(kind));
    config["use_sandwich_norm"] = json!(has_tensor(".post_ffw_norm."));
    config["use_attention_gate"] = json!(has_tensor(".attn_gate."));
}
