//! Dia, which reads a text's bytes and writes the codes of its speech, several to a frame.

mod speaking;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::Checkpoint;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, CrossAttention, Encoder, EncoderLayer, EncoderMask, GatedMlp, Heads, Norm, axial_rope_table,
    inverse_frequencies,
};
use hanzo_engine_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::dac;
use super::dac::Dac;
use super::translator::{CrossDecoder, CrossDecoderLayer};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::pipeline::{Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource};

const MAX_POSITIONS: usize = 1 << 16;

/// That of its encoder, or of its decoder.
#[derive(Deserialize)]
struct Stack {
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
struct Codes {
    cross_num_attention_heads: Dimension,
    cross_num_key_value_heads: Dimension,
    cross_head_dim: Dimension,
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
pub struct DiaConfig {
    encoder: Stack,
    decoder: Stack,
    codes: Codes,
    defaults: Defaults,
    pub tokenizer: Tokenizer,
}

pub struct Dia {
    design: DiaConfig,
    bytes: Linear,
    encoder: (Encoder, Norm),
    codes: Linear,
    decoder: CrossDecoder,
    head: Linear,
    codec: Dac,
}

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

fn plan(source: &PipelineSource) -> Result<PipelinePlan> {
    let Checkpoint::Folder(folder) = source.checkpoint else {
        return Err(Error::Unsupported("Dia is not read from GGUF".into()));
    };
    let processor = folder.read_json("processor_config.json")?;
    let older_config = folder.read_json("audio_tokenizer_config.json")?;
    let stated_codec = [&processor["audio_tokenizer"], &older_config]
        .into_iter()
        .find_map(|config| config["audio_tokenizer_name_or_path"].as_str());
    let codec_id = source.codec_model_id.or(stated_codec).unwrap_or(DEFAULT_CODEC);
    let Checkpoint::Folder(codec_folder) = source.open(codec_id)? else {
        return Err(Error::argument("dac_model_id", "it must be a folder or a repository of safetensors"));
    };
    let codec_config = dac::DacConfig::new(&codec_folder.config)?;
    let config = DiaConfig::new(&folder.config, &folder.read_json("generation_config.json")?, &codec_config)?;
    let mut codec_tensors = codec_folder.fetch_tensors(true)?;
    codec_tensors.retain(|name, _| !name.starts_with("encoder."));
    Ok(PipelinePlan {
        tokenizer: config.tokenizer.clone(),
        context_length: config.context_length(),
        components: vec![
            Component { tensors: folder.fetch_tensors(source.as_floats)?, is_quantizable: true },
            Component { tensors: codec_tensors, is_quantizable: false },
        ],
        can_offload: false,
        load: Box::new(|weights, _| {
            let codec = weights[1].load(|root| codec_config.load(root))?;
            let dia = weights[0].load(|root| config.load(root, codec))?;
            Ok(Pipeline::Speech(Box::new(dia)))
        }),
    })
}

impl DiaConfig {
    pub fn new(config: &Value, generation: &Value, codec: &dac::DacConfig) -> Result<Self> {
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
            tokenizer: Tokenizer::from_byte_ids(&["<pad>", "[S1]", "[S2]"])?,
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
            Ok(CrossDecoderLayer {
                blocks: writing.blocks(&weights, "pre_mlp_norm")?,
                cross_norm: writing.norm(&weights.at("pre_ca_norm"))?,
                cross,
            })
        };
        let decoder = CrossDecoder {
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
        inverse_frequencies(self.rope_theta, self.head_dim.0 / 2)
    }

    fn norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.hidden_size.0, self.norm_eps)
    }

    fn blocks(&self, weights: &Weights, last_norm: &str) -> Result<EncoderLayer> {
        let (attention, width, heads) = (weights.at("self_attention"), self.hidden_size.0, self.heads()?);
        Ok(EncoderLayer {
            attention_norm: self.norm(&weights.at("pre_sa_norm"))?,
            qkv: attention.linear_slices(width, heads.qkv_parts(&attention))?,
            output: attention.linear("o_proj", heads.query_heads * heads.head_dim, width)?,
            attention_scale: None,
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
    fn read(&self, bytes: &[u32], backend: &dyn Backend, still_wanted: CancelCheck) -> Result<Tensor<2>> {
        let ((encoder, norm), places) = (&self.encoder, (0..bytes.len()).map(|at| [at]));
        let angles = axial_rope_table(places, [&self.design.encoder.frequencies()], backend);
        Ok(norm.forward(
            encoder.forward(
                self.bytes.embed(bytes),
                EncoderMask::Full,
                Some(&angles),
                backend,
                still_wanted,
            )?,
            backend,
        ))
    }
}
