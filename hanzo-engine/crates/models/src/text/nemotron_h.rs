//! Nemotron-H and Nemotron 3: each layer is a single block, which is Mamba-2, attention without a rope, an MLP or a
//! mixture of experts. MLPs and experts have no gate, and the larger models' experts work in a narrower latent space.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Recurrence;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    DecoderLayer, ExpertGating, FeedForward, FeedForwardMixer, Mamba2, Mixer, RecurrentConfig,
    SquaredReluMlp, Sublayer,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::granite::{MAMBA_GGUF_TENSORS, refuse_time_step_limit};
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "nemotron_h",
    class: "NemotronHForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        // The converter reorders query and key rows as it does Llama's, although there is no rope.
        interleaves_rope: true,
        reorders_whole_heads: true,
        tensors: &[GGUF_TENSORS, MAMBA_GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["nemotron_h", "nemotron_h_moe"])
    },
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, NAMES)),
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "hybrid_override_pattern layers_block_type attention_head_dim layer_norm_epsilon mamba_num_heads mamba_head_dim
        ssm_state_size n_groups mamba_n_groups conv_kernel mamba_d_conv time_step_limit mamba_dt_limit",
    // The first line repeats other keys or the tensors' shapes, the second concerns speed and rounding, and the third
    // only initializes weights.
    harmless: "norm_eps expand mamba_expand time_step_rank moe_latent_size moe_shared_expert_intermediate_size
        mamba_proj_bias use_conv_bias mamba_conv_bias
        chunk_size mamba_chunk_size use_mamba_kernels residual_in_fp32 moe_shared_expert_overlap
        time_step_min time_step_max time_step_floor mamba_dt_min mamba_dt_max mamba_dt_init_floor rescale_prenorm_residual",
    fixed: r#"mlp_hidden_act="relu2" mamba_hidden_act="silu""#,
    ..KeySet::NONE
};

/// Other spellings of keys, each with the one that is read. The other spelling counts if a config has both.
const ALIASES: &NameTable = &[
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_dt_limit", "time_step_limit"),
    ("layer_norm_epsilon", "rms_norm_eps"),
];

#[derive(Deserialize)]
struct Config {
    /// The name of each layer's block. Its tensors show the same, so only the length is used.
    layers_block_type: Option<Vec<String>>,
    /// The older form of `layers_block_type`, with a letter for each layer.
    hybrid_override_pattern: Option<String>,
    num_hidden_layers: Option<Dimension>,
    mamba_num_heads: Dimension,
    mamba_head_dim: Dimension,
    ssm_state_size: Dimension,
    n_groups: Dimension,
    conv_kernel: Dimension,
}

impl Config {
    fn num_layers(&self) -> Result<Option<usize>> {
        let stated = self.num_hidden_layers.map(usize::from);
        let pattern_len = self.hybrid_override_pattern.as_ref().map(String::len);
        let listed = self.layers_block_type.as_ref().map(Vec::len).or(pattern_len);
        if let (Some(stated), Some(listed)) = (stated, listed)
            && stated != listed
        {
            return Err(Error::InvalidModel(format!(
                "its config lists {listed} layers, but its `num_hidden_layers` is {stated}"
            )));
        }
        Ok(listed.or(stated))
    }

    fn mamba(&self) -> Result<RecurrentConfig> {
        let recurrence = Recurrence {
            heads: self.mamba_num_heads.0,
            key_heads: self.n_groups.0,
            key_dim: self.ssm_state_size.0,
            value_dim: self.mamba_head_dim.0,
            is_tiled: false,
        };
        RecurrentConfig::new(recurrence, self.conv_kernel.0)
    }
}

fn defaults(config: &Value) -> Value {
    json!({
        "head_dim": config["attention_head_dim"].as_u64().unwrap_or(128), "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": false,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
        "scoring_func": "sigmoid", "norm_topk_prob": true,
    })
}

struct NemotronH {
    decoder: DecoderConfig,
    mamba: RecurrentConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let mut json = with_defaults(config, defaults(config));
    for &(alias, key) in ALIASES {
        if !json[alias].is_null() {
            json[key] = json[alias].clone();
        }
    }
    refuse_time_step_limit(&json)?;
    let config: Config = parse(&json)?;
    json["num_hidden_layers"] = json!(config.num_layers()?);
    let mut decoder = DecoderConfig::new(&json)?;
    decoder.expert_gating = ExpertGating::SquaredRelu;
    Ok(decoder::assemble(NemotronH { decoder, mamba: config.mamba()? }))
}

impl DecoderModel for NemotronH {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let mamba = weights.at("mamba");
        let mlp = weights.at("mlp");
        let block: Box<dyn Mixer> = if mamba.exists() {
            Box::new(Mamba2::load(&mamba, self.decoder.hidden_size, self.mamba, self.decoder.norm_eps())?)
        } else if mlp.exists() {
            Box::new(FeedForwardMixer(self.feed_forward(&mlp)?))
        } else {
            Box::new(self.decoder.attention(weights)?.without_rope())
        };
        let norm = self.decoder.norm(weights, "norm")?;
        Ok(DecoderLayer { mixer: Sublayer::pre_norm(norm, block), feed_forward: None })
    }
}

impl NemotronH {
    fn feed_forward(&self, mlp: &Weights) -> Result<Box<dyn FeedForward>> {
        if !mlp.has("gate.weight") {
            return Ok(Box::new(self.dense_mlp(mlp)?));
        }
        let shared_expert = self.dense_mlp(&mlp.at("shared_experts"))?;
        Ok(Box::new(self.decoder.routed_experts_only(mlp)?.with_shared_expert(Box::new(shared_expert))))
    }

    /// The width inside the MLP is taken from its tensors.
    fn dense_mlp(&self, mlp: &Weights) -> Result<SquaredReluMlp> {
        SquaredReluMlp::load(mlp, self.decoder.hidden_size, mlp.rows_of("up_proj.weight")?)
    }
}

/// Every kind of block is called `mixer`. The rows before the last take attention and the feed-forward blocks out of it.
const NAMES: &NameTable = &[
    ("backbone.", "model."),
    ("embeddings.weight", "embed_tokens.weight"),
    ("norm_f.", "norm."),
    (".mixer.q_proj.", ".self_attn.q_proj."),
    (".mixer.k_proj.", ".self_attn.k_proj."),
    (".mixer.v_proj.", ".self_attn.v_proj."),
    (".mixer.o_proj.", ".self_attn.o_proj."),
    (".mixer.up_proj.", ".mlp.up_proj."),
    (".mixer.down_proj.", ".mlp.down_proj."),
    (".mixer.gate.", ".mlp.gate."),
    (".mixer.experts.", ".mlp.experts."),
    (".mixer.shared_experts.", ".mlp.shared_experts."),
    (".mixer.fc1_latent_proj.", ".mlp.fc1_latent_proj."),
    (".mixer.fc2_latent_proj.", ".mlp.fc2_latent_proj."),
    // MLX's names for the stacked experts.
    (".experts.fc1.", ".experts.up_proj."),
    (".experts.fc2.", ".experts.down_proj."),
    (".mixer.", ".mamba."),
];

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.attn_norm", "model.layers.#.norm"),
    ("blk.#.ffn_latent_down", "model.layers.#.mlp.fc1_latent_proj"),
    ("blk.#.ffn_latent_up", "model.layers.#.mlp.fc2_latent_proj"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
        // Where a file has both epsilons, this is the one that transformers uses.
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
        ("ssm.time_step_rank", "mamba_num_heads"),
        ("ssm.group_count", "n_groups"),
        ("ssm.state_size", "ssm_state_size"),
        ("ssm.conv_kernel", "conv_kernel"),
    ];
    keys.copy(&names, config);
    let inner_size = keys.count("ssm.inner_size");
    let heads = keys.count("ssm.time_step_rank");
    config["mamba_head_dim"] = json!(inner_size.zip(heads).and_then(|(size, heads)| size.checked_div(heads)));
    // The tensors show these sizes.
    keys.accept("feed_forward_length");
    keys.accept("moe_latent_size");
    // An adapter's reader goes by this to know that the experts have no gate.
    config["mlp_hidden_act"] = json!("relu2");
    // The converter writes a size for the rope, which need not even fit in a head.
    config["rotary_dim"] = Value::Null;
}
