//! Dia, which reads a text's bytes and writes the codes of its speech, several to a frame.

mod speaking;

use burn::tensor::Tensor;
use serde::Deserialize;
use serde_json::{Value, json};

use super::dac::{self, Dac};
use super::translator::{Layer, Translator};
use crate::backend::Backend;
use crate::models::config::{Size, activation, parse, with_defaults};
use crate::nn::{
    CrossAttention, Encoder, EncoderLayer, GatedMlp, Heads, Norm, Reach, StillWanted, angles_of, frequencies,
};
use crate::weights::{Linear, Weights};
use crate::{Error, Result, Tokenizer};

const MAX_POSITIONS: usize = 1 << 16;

/// That of its encoder, or of its decoder.
#[derive(Deserialize)]
struct Stack {
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    num_key_value_heads: Size,
    head_dim: Size,
    max_position_embeddings: Size,
    vocab_size: Size,
    norm_eps: f32,
    hidden_act: String,
    rope_theta: f32,
}

#[derive(Deserialize)]
struct Codes {
    cross_num_attention_heads: Size,
    cross_num_key_value_heads: Size,
    cross_head_dim: Size,
    /// How many steps each channel is behind the first.
    delay_pattern: Vec<usize>,
    eos_token_id: u32,
    pad_token_id: u32,
    bos_token_id: u32,
}

/// Its generation config.
#[derive(Deserialize)]
struct Defaults {
    do_sample: bool,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    guidance_scale: f32,
}

/// One whose configs have been checked.
pub(crate) struct Design {
    encoder: Stack,
    decoder: Stack,
    codes: Codes,
    defaults: Defaults,
    pub tokenizer: Tokenizer,
}

pub(crate) struct Dia {
    design: Design,
    bytes: Linear,
    encoder: (Encoder, Norm),
    codes: Linear,
    decoder: Translator,
    head: Linear,
    codec: Dac,
}

impl Design {
    pub fn new(config: &Value, generation: &Value, codec: &dac::Config) -> Result<Self> {
        let stack = |name: &str, sizes: Value| {
            let theta = config[name]["rope_parameters"]["rope_theta"].as_f64().unwrap_or(1e4);
            let usual = json!({"num_attention_heads": 16, "head_dim": 128, "norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": theta});
            with_defaults(&config[name], with_defaults(&sizes, usual))
        };
        let encoder = stack(
            "encoder_config",
            json!({
                "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_key_value_heads": 16,
                "max_position_embeddings": 1024, "vocab_size": 256,
            }),
        );
        let decoder = stack(
            "decoder_config",
            json!({
                "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18, "num_key_value_heads": 4,
                "max_position_embeddings": 3072, "vocab_size": 1028, "cross_num_attention_heads": 16,
                "cross_num_key_value_heads": 16, "cross_head_dim": 128, "delay_pattern": [0, 8, 9, 10, 11, 12, 13, 14, 15],
                "eos_token_id": 1024, "pad_token_id": 1025, "bos_token_id": 1026,
            }),
        );
        let defaults =
            json!({"do_sample": true, "temperature": 1.8, "top_k": 50, "top_p": 0.9, "guidance_scale": 3});
        let design = Self {
            codes: parse(&with_defaults(config, decoder.clone()))?,
            encoder: parse(&encoder)?,
            decoder: parse(&decoder)?,
            defaults: parse(&with_defaults(generation, defaults))?,
            tokenizer: Tokenizer::of_bytes(&["<pad>", "[S1]", "[S2]"])?,
        };
        let (Codes { delay_pattern: delays, eos_token_id: end, pad_token_id, bos_token_id, .. }, positions) =
            (&design.codes, design.decoder.max_position_embeddings.0);
        let is_sound = delays.first() == Some(&0)
            && delays.iter().all(|&delay| delay < positions.saturating_sub(2))
            && positions <= MAX_POSITIONS
            && design.encoder.vocab_size.0 >= 256
            && [end, pad_token_id, bos_token_id]
                .iter()
                .all(|&&code| (code as usize) < design.decoder.vocab_size.0);
        match is_sound && (delays.len(), *end as usize) == (codec.n_codebooks.0, codec.codebook_size.0) {
            true => Ok(design),
            false => Err(Error::InvalidModel(
                "its channels, delays and codes do not fit each other and its DAC's".into(),
            )),
        }
    }

    /// In bytes of text.
    pub fn context_length(&self) -> usize {
        self.encoder.max_position_embeddings.0
    }

    pub fn load(self, root: &Weights, codec: Dac) -> Result<Dia> {
        let Self { encoder: reading, decoder: writing, codes, .. } = &self;
        let (reader, writer) = (root.at("model.encoder"), root.at("model.decoder"));
        let layers = (0..reading.num_hidden_layers.0)
            .map(|index| reading.blocks(&reader.at("layers").at(index), "post_sa_norm"));
        let mut encoder = Encoder::new(root, reading.heads()?, layers)?;
        // No score is scaled.
        encoder.scoring.scale = 1.0;
        let (widths, all_codes) = (
            [writing.hidden_size.0, reading.hidden_size.0],
            codes.delay_pattern.len() * writing.vocab_size.0,
        );
        let across = Heads::new(
            codes.cross_num_attention_heads.0,
            codes.cross_num_key_value_heads.0,
            codes.cross_head_dim.0,
        )?;
        let layer = |index| {
            let weights = writer.at("layers").at(index);
            let mut cross = CrossAttention::load(&weights.at("cross_attention"), widths, across)?;
            cross.scoring = encoder.scoring;
            Ok(Layer {
                blocks: writing.blocks(&weights, "pre_mlp_norm")?,
                cross_norm: writing.norm(&weights.at("pre_ca_norm"))?,
                cross,
            })
        };
        let decoder = Translator {
            layers: (0..writing.num_hidden_layers.0).map(layer).collect::<Result<_>>()?,
            norm: writing.norm(&writer.at("norm"))?,
            heads: writing.heads()?,
            scoring: encoder.scoring,
            frequencies: Some(writing.frequencies()),
            cache_type: root.cache_type(),
        };
        Ok(Dia {
            bytes: reader.linear("embedding", widths[1], reading.vocab_size.0)?,
            encoder: (encoder, reading.norm(&reader.at("norm"))?),
            codes: writer.linear("embeddings.embed", widths[0], all_codes)?,
            decoder,
            head: root.linear("logits_dense", widths[0], all_codes)?,
            codec,
            design: self,
        })
    }
}

impl Stack {
    fn heads(&self) -> Result<Heads> {
        Heads::new(self.num_attention_heads.0, self.num_key_value_heads.0, self.head_dim.0)
    }

    fn frequencies(&self) -> Vec<f32> {
        frequencies(self.rope_theta, self.head_dim.0 / 2)
    }

    fn norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.hidden_size.0, self.norm_eps)
    }

    fn blocks(&self, weights: &Weights, last_norm: &str) -> Result<EncoderLayer> {
        let (attention, width, heads) = (weights.at("self_attention"), self.hidden_size.0, self.heads()?);
        Ok(EncoderLayer {
            attention_norm: self.norm(&weights.at("pre_sa_norm"))?,
            qkv: attention.parts(width, heads.parts(&attention))?,
            output: attention.linear("o_proj", heads.queries * heads.dim, width)?,
            attention_gain: None,
            feed_forward_norm: self.norm(&weights.at(last_norm))?,
            feed_forward: Box::new(GatedMlp::load(
                &weights.at("mlp"),
                width,
                self.intermediate_size.0,
                activation(&self.hidden_act)?,
            )?),
        })
    }
}

impl Dia {
    fn read(&self, bytes: &[u32], backend: &dyn Backend, still_wanted: StillWanted) -> Result<Tensor<2>> {
        let ((encoder, norm), places) = (&self.encoder, (0..bytes.len()).map(|at| [at]));
        let angles = angles_of(places, [&self.design.encoder.frequencies()], backend);
        Ok(norm.forward(
            encoder.forward(self.bytes.rows(bytes), Reach::All, Some(&angles), backend, still_wanted)?,
            backend,
        ))
    }
}
