//! Dia, an encoder-decoder for text to speech. The encoder reads a text's bytes, and at each step the decoder writes one
//! code for each of the codec's codebooks ("channels"). This file loads the model, and [`generation`] runs it.

mod generation;

use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::{Checkpoint, ModelFolder};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CrossAttention, Encoder, EncoderLayer, GatedMlp, Heads, Norm, inverse_frequencies,
};
use hanzo_engine_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::dac::{Dac, DacConfig};
use super::encoder_decoder::{CrossDecoder, CrossDecoderLayer};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::{COMMON_GENERATION_KEYS, check_model_config, check_strictly};
use crate::pipeline::{Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: PipelineArchitecture = PipelineArchitecture {
    name: "dia",
    diffusers_class: None,
    reads_gguf: false,
    kind: ModelKind::Speech,
    prefers_bf16: false,
    plan,
};

/// The codec of a model whose files name none.
const DEFAULT_CODEC: &str = "descript/dac_44khz";
const MAX_POSITIONS: usize = 1 << 16;

const KEYS: KeySet = KeySet {
    read: "encoder_config decoder_config delay_pattern",
    // The encoder and the decoder each have a `norm_eps` of their own.
    harmless: "is_encoder_decoder norm_eps",
    ..KeySet::NONE
};

/// The keys of `encoder_config` and `decoder_config`.
const STACK_KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        max_position_embeddings vocab_size norm_eps hidden_act rope_theta cross_num_attention_heads
        cross_num_key_value_heads cross_head_dim",
    harmless: "is_encoder_decoder cross_hidden_size num_channels",
    fixed: r#"rope_parameters.rope_type="default" rope_parameters.partial_rotary_factor=1
        rope_scaling.rope_type="default" rope_scaling.type="default""#,
    ..KeySet::NONE
};

const GENERATION_KEYS: KeySet =
    KeySet { read: "do_sample temperature top_k top_p guidance_scale", ..KeySet::NONE };

fn plan(source: &PipelineSource) -> Result<PipelinePlan> {
    let Checkpoint::Folder(folder) = source.checkpoint else {
        return Err(Error::Unsupported("Dia is not read from GGUF".into()));
    };
    let Checkpoint::Folder(codec_folder) = source.open(&codec_model_id(source, folder)?)? else {
        return Err(Error::argument("dac_model_id", "it must be a folder or a repository of safetensors"));
    };
    let codec_config = DacConfig::new(&codec_folder.config)?;
    let config = DiaConfig::new(&folder.config, &folder.read_json("generation_config.json")?, &codec_config)?;
    let mut codec_tensors = codec_folder.fetch_tensors(true)?;
    codec_tensors.retain(|name, _| !name.starts_with("encoder."));
    Ok(PipelinePlan {
        tokenizer: config.tokenizer.clone(),
        context_length: config.max_text_tokens(),
        components: vec![
            Component { tensors: folder.fetch_tensors(source.as_floats)?, is_quantizable: true },
            Component { tensors: codec_tensors, is_quantizable: false },
        ],
        can_offload: false,
        load: Box::new(|weights, _| {
            let codec = weights[1].load(|root| Dac::load(root, codec_config))?;
            let dia = weights[0].load(|root| Dia::load(root, config, codec))?;
            Ok(Pipeline::Speech(Box::new(dia)))
        }),
    })
}

/// The codec that the user named, or else the one that the model's files name, or else the default.
fn codec_model_id(source: &PipelineSource, folder: &ModelFolder) -> Result<String> {
    let processor = folder.read_json("processor_config.json")?;
    let older_config = folder.read_json("audio_tokenizer_config.json")?;
    let stated = [&processor["audio_tokenizer"], &older_config]
        .into_iter()
        .find_map(|config| config["audio_tokenizer_name_or_path"].as_str());
    Ok(source.codec_model_id.or(stated).unwrap_or(DEFAULT_CODEC).to_owned())
}

/// Dia's configs, checked against each other and against the codec's.
struct DiaConfig {
    encoder: StackConfig,
    decoder: StackConfig,
    cross_attention: CrossAttentionConfig,
    channels: ChannelConfig,
    generation: GenerationConfig,
    tokenizer: Tokenizer,
}

/// What the configs of the encoder and of the decoder have in common.
#[derive(Deserialize)]
struct StackConfig {
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    num_key_value_heads: Dimension,
    head_dim: Dimension,
    max_position_embeddings: Dimension,
    vocab_size: Dimension,
    norm_eps: f32,
    hidden_act: String,
    rope_theta: f32,
}

#[derive(Deserialize)]
struct CrossAttentionConfig {
    cross_num_attention_heads: Dimension,
    cross_num_key_value_heads: Dimension,
    cross_head_dim: Dimension,
}

#[derive(Deserialize)]
struct ChannelConfig {
    /// How many steps each channel is behind the first.
    delay_pattern: Vec<usize>,
    /// The codes below this one are the codec's.
    eos_token_id: u32,
    pad_token_id: u32,
    bos_token_id: u32,
}

#[derive(Deserialize)]
struct GenerationConfig {
    do_sample: bool,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    guidance_scale: f32,
}

impl DiaConfig {
    fn new(stated: &Value, generation: &Value, codec: &DacConfig) -> Result<Self> {
        check_model_config("", stated, &[&KEYS])?;
        check_strictly("generation_config", generation, &[&GENERATION_KEYS, &COMMON_GENERATION_KEYS])?;
        let encoder_defaults = json!({
            "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_key_value_heads": 16,
            "max_position_embeddings": 1024, "vocab_size": 256,
        });
        let decoder_defaults = json!({
            "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18, "num_key_value_heads": 4,
            "max_position_embeddings": 3072, "vocab_size": 1028, "cross_num_attention_heads": 16,
            "cross_num_key_value_heads": 16, "cross_head_dim": 128, "delay_pattern": [0, 8, 9, 10, 11, 12, 13, 14, 15],
            "eos_token_id": 1024, "pad_token_id": 1025, "bos_token_id": 1026,
        });
        let generation_defaults =
            json!({"do_sample": true, "temperature": 1.8, "top_k": 50, "top_p": 0.9, "guidance_scale": 3});
        let encoder = read_section(stated, "encoder_config", encoder_defaults)?;
        let decoder = read_section(stated, "decoder_config", decoder_defaults)?;
        let config = Self {
            encoder: parse(&encoder)?,
            decoder: parse(&decoder)?,
            cross_attention: parse(&decoder)?,
            // Versions of transformers differ in which level has these.
            channels: parse(&with_defaults(stated, decoder))?,
            generation: parse(&with_defaults(generation, generation_defaults))?,
            tokenizer: Tokenizer::from_byte_ids(&["<pad>", "[S1]", "[S2]"])?,
        };
        if !config.is_consistent_with(codec) {
            return Err(Error::InvalidModel(
                "its channels, delays and codes do not fit each other and its DAC's".into(),
            ));
        }
        Ok(config)
    }

    fn is_consistent_with(&self, codec: &DacConfig) -> bool {
        let ChannelConfig { ref delay_pattern, eos_token_id, pad_token_id, bos_token_id } = self.channels;
        let max_positions = self.decoder.max_position_embeddings.0;
        delay_pattern.first() == Some(&0)
            && delay_pattern.iter().all(|&delay| delay < max_positions.saturating_sub(2))
            && max_positions <= MAX_POSITIONS
            && self.encoder.vocab_size.0 >= 256
            && [eos_token_id, pad_token_id, bos_token_id]
                .iter()
                .all(|&id| (id as usize) < self.decoder.vocab_size.0)
            && delay_pattern.len() == codec.n_codebooks.0
            && eos_token_id as usize == codec.codebook_size.0
    }

    /// A token is a byte of text, or a speaker's tag.
    fn max_text_tokens(&self) -> usize {
        self.encoder.max_position_embeddings.0
    }
}

/// Checks `encoder_config` or `decoder_config`, and fills in what it leaves out.
fn read_section(config: &Value, name: &str, defaults: Value) -> Result<Value> {
    let section = &config[name];
    check_model_config(name, section, &[&STACK_KEYS])?;
    let shared_defaults = json!({
        "num_attention_heads": 16, "head_dim": 128, "norm_eps": 1e-5, "hidden_act": "silu",
        "rope_theta": section["rope_parameters"]["rope_theta"].as_f64().unwrap_or(1e4),
    });
    Ok(with_defaults(section, with_defaults(&defaults, shared_defaults)))
}

impl StackConfig {
    fn heads(&self) -> Result<Heads> {
        Heads::new(self.num_attention_heads.0, self.num_key_value_heads.0, self.head_dim.0)
    }

    fn rope_frequencies(&self) -> Vec<f32> {
        inverse_frequencies(self.rope_theta, self.head_dim.0 / 2)
    }

    fn load_norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.hidden_size.0, self.norm_eps)
    }

    /// A layer's self-attention and MLP.
    fn load_layer(&self, weights: &Weights, mlp_norm_name: &str) -> Result<EncoderLayer> {
        let attention = weights.at("self_attention");
        let hidden_size = self.hidden_size.0;
        let heads = self.heads()?;
        let mlp = GatedMlp::load(
            &weights.at("mlp"),
            hidden_size,
            self.intermediate_size.0,
            activation(&self.hidden_act)?,
        )?;
        Ok(EncoderLayer {
            attention_norm: self.load_norm(&weights.at("pre_sa_norm"))?,
            qkv: attention.linear_slices(hidden_size, heads.qkv_slices(&attention))?,
            output: attention.linear("o_proj", heads.query_heads * heads.head_dim, hidden_size)?,
            attention_scale: None,
            feed_forward_norm: self.load_norm(&weights.at(mlp_norm_name))?,
            feed_forward: Box::new(mlp),
        })
    }
}

struct Dia {
    config: DiaConfig,
    text_embedding: Linear,
    encoder: Encoder,
    encoder_norm: Norm,
    /// Each channel's embeddings, one channel after another.
    code_embedding: Linear,
    decoder: CrossDecoder,
    /// Gives each channel's logits, one channel after another.
    lm_head: Linear,
    codec: Dac,
}

impl Dia {
    fn load(root: &Weights, config: DiaConfig, codec: Dac) -> Result<Self> {
        let encoder_weights = root.at("model.encoder");
        let encoder_size = config.encoder.hidden_size.0;
        let encoder_layers = (0..config.encoder.num_hidden_layers.0)
            .map(|index| config.encoder.load_layer(&encoder_weights.at("layers").at(index), "post_sa_norm"));
        let mut encoder = Encoder::new(root, config.encoder.heads()?, encoder_layers)?;
        // None of Dia's attention layers scales its logits.
        encoder.params.scale = 1.0;
        let attention_params = encoder.params;

        let decoder_weights = root.at("model.decoder");
        let decoder_size = config.decoder.hidden_size.0;
        let cross = &config.cross_attention;
        let cross_heads = Heads::new(
            cross.cross_num_attention_heads.0,
            cross.cross_num_key_value_heads.0,
            cross.cross_head_dim.0,
        )?;
        let mut decoder_layers = Vec::new();
        for index in 0..config.decoder.num_hidden_layers.0 {
            let weights = decoder_weights.at("layers").at(index);
            let mut cross_attention = CrossAttention::load(
                &weights.at("cross_attention"),
                [decoder_size, encoder_size],
                cross_heads,
            )?;
            cross_attention.params = attention_params;
            decoder_layers.push(CrossDecoderLayer {
                base: config.decoder.load_layer(&weights, "pre_mlp_norm")?,
                cross_attention_norm: config.decoder.load_norm(&weights.at("pre_ca_norm"))?,
                cross_attention,
            });
        }
        let decoder = CrossDecoder {
            layers: decoder_layers,
            norm: config.decoder.load_norm(&decoder_weights.at("norm"))?,
            heads: config.decoder.heads()?,
            attention_params,
            rope_frequencies: Some(config.decoder.rope_frequencies()),
            cache_type: root.cache_type(),
        };

        let num_codes = config.channels.delay_pattern.len() * config.decoder.vocab_size.0;
        Ok(Self {
            text_embedding: encoder_weights.linear("embedding", encoder_size, config.encoder.vocab_size.0)?,
            encoder,
            encoder_norm: config.encoder.load_norm(&encoder_weights.at("norm"))?,
            code_embedding: decoder_weights.linear("embeddings.embed", decoder_size, num_codes)?,
            decoder,
            lm_head: root.linear("logits_dense", decoder_size, num_codes)?,
            codec,
            config,
        })
    }
}
