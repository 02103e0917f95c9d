//! Whisper, an encoder-decoder that transcribes a recording a window at a time.
//!
//! This file loads the model. `decoding` runs it on a window, with the token rules of `generation_config`, the retries
//! of [`fallback`], and the word timestamps of [`alignment`].

pub mod alignment;
mod decoding;
pub mod encoder;
pub mod fallback;
mod generation_config;
mod languages;

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::AttentionParams;
use hanzo_engine_formats::Checkpoint;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CrossAttention, EncoderConfig, EncoderLayer, Heads, Norm};
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::checkpoint::load_tokenizer;
use serde::Deserialize;
use serde_json::{Value, json};

use self::encoder::{FeatureExtractor, WhisperEncoder, WhisperEncoderConfig};
use self::generation_config::GenerationConfig;
use super::encoder_decoder::{CrossDecoder, CrossDecoderLayer};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{check_model_config, require_values};
use crate::multimodal::read_feature_extractor_config;
use crate::pipeline::{Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: PipelineArchitecture = PipelineArchitecture {
    name: "whisper",
    diffusers_class: None,
    reads_gguf: false,
    kind: ModelKind::Transcription,
    prefers_bf16: false,
    plan,
};

/// The fewest decoder positions that hold a prompt and some text.
const MIN_CONTEXT_LENGTH: usize = 16;

/// The keys of `config.json`, besides the encoder's.
const KEYS: KeySet = KeySet {
    read: "decoder_layers decoder_attention_heads decoder_ffn_dim max_target_positions median_filter_width",
    // These are for training and for classification. `forced_decoder_ids` is read from the generation config.
    harmless: "is_encoder_decoder decoder_layerdrop apply_spec_augment mask_time_prob mask_time_length
        mask_time_min_masks mask_feature_prob mask_feature_length mask_feature_min_masks classifier_proj_size
        use_weighted_layer_sum forced_decoder_ids",
    ..KeySet::NONE
};

fn plan(source: &PipelineSource) -> Result<PipelinePlan> {
    let Checkpoint::Folder(folder) = source.checkpoint else {
        return Err(Error::Unsupported("Whisper is not read from GGUF".into()));
    };
    let tokenizer = load_tokenizer(source.checkpoint, source.tokenizer_json)?;
    let generation = folder.read_json("generation_config.json")?;
    let processor = read_feature_extractor_config(folder)?;
    let config = WhisperConfig::new(&folder.config, &generation, &processor, tokenizer.clone())?;
    Ok(PipelinePlan {
        tokenizer,
        context_length: config.context_length(),
        components: vec![Component {
            tensors: folder.fetch_tensors(source.as_floats)?,
            is_quantizable: true,
        }],
        can_offload: false,
        load: Box::new(|weights, _| {
            let whisper = weights[0].load(|root| Whisper::load(root, config))?;
            Ok(Pipeline::Transcription(Box::new(whisper)))
        }),
    })
}

#[derive(Deserialize)]
struct DecoderConfig {
    vocab_size: Dimension,
    decoder_layers: Dimension,
    decoder_attention_heads: Dimension,
    decoder_ffn_dim: Dimension,
    max_target_positions: Dimension,
    /// How many frames of attention are smoothed together before words are timed.
    median_filter_width: usize,
}

/// Whisper's configs, checked against each other.
struct WhisperConfig {
    encoder: WhisperEncoderConfig,
    decoder: DecoderConfig,
    generation: GenerationConfig,
    feature_extractor: FeatureExtractor,
    tokenizer: Tokenizer,
}

impl WhisperConfig {
    fn new(config: &Value, generation: &Value, processor: &Value, tokenizer: Tokenizer) -> Result<Self> {
        check_model_config("", config, &[&KEYS, &encoder::KEYS])?;
        require_values("", config, json!({"tie_word_embeddings": true}))?;
        let encoder = WhisperEncoderConfig::new(config)?;
        let decoder: DecoderConfig = parse(&with_defaults(config, json!({"median_filter_width": 7})))?;
        if decoder.max_target_positions.0 < MIN_CONTEXT_LENGTH || encoder.max_positions < 2 {
            return Err(Error::InvalidModel("its windows are too short to hold anything".into()));
        }
        encoder::PROCESSOR_KEYS.check_feature_extractor(processor)?;
        encoder.check_chunk_length(processor)?;
        Ok(Self {
            generation: GenerationConfig::new(generation, config, &tokenizer, decoder.vocab_size.0)?,
            feature_extractor: FeatureExtractor::new(processor, encoder.num_mel_bins)?,
            encoder,
            decoder,
            tokenizer,
        })
    }

    fn context_length(&self) -> usize {
        self.decoder.max_target_positions.0
    }

    /// The layer and head of each cross-attention head that follows the speech.
    ///
    /// They are checked only when words are timed: distilled models often keep those of their larger teacher.
    fn alignment_heads(&self) -> Result<&[[usize; 2]]> {
        let heads = &self.generation.alignment_heads;
        let exists = |&[layer, head]: &[usize; 2]| {
            layer < self.decoder.decoder_layers.0 && head < self.decoder.decoder_attention_heads.0
        };
        if heads.is_empty() || !heads.iter().all(exists) {
            let reason = "this model's generation_config.json has no `alignment_heads` that fit its decoder";
            return Err(Error::argument("word_timestamps", reason));
        }
        Ok(heads)
    }
}

struct Whisper {
    config: WhisperConfig,
    encoder: WhisperEncoder,
    /// This is the LM head too.
    token_embedding: Linear,
    position_embedding: Tensor<2>,
    decoder: CrossDecoder,
}

impl Whisper {
    fn load(root: &Weights, config: WhisperConfig) -> Result<Self> {
        // Whisper was trained in F16 and is published in F32. Each token reads all of the decoder, so it is halved.
        let model = root.prefix_containing("embed_tokens.weight", "model.decoder").with_lossless_f16();
        let layer_config = EncoderConfig {
            intermediate_size: config.decoder.decoder_ffn_dim.0,
            heads: config.decoder.decoder_attention_heads.0,
            ..config.encoder.layers
        };
        let EncoderConfig { hidden_size, epsilon, .. } = layer_config;
        let heads = Heads::multi_head(hidden_size, layer_config.heads)?;
        let load_layer = |index| {
            let weights = model.at("layers").at(index);
            Ok(CrossDecoderLayer {
                base: EncoderLayer::load(&weights, &encoder::LAYER_NAMES, layer_config)?,
                cross_attention_norm: Norm::layer(
                    &weights.at("encoder_attn_layer_norm"),
                    hidden_size,
                    epsilon,
                )?,
                cross_attention: CrossAttention::load(&weights.at("encoder_attn"), [hidden_size; 2], heads)?,
            })
        };
        Ok(Self {
            encoder: WhisperEncoder::load(root, config.encoder)?,
            token_embedding: model.linear("embed_tokens", hidden_size, config.decoder.vocab_size.0)?,
            position_embedding: model.dense_matrix(
                "embed_positions.weight",
                config.context_length(),
                hidden_size,
            )?,
            decoder: CrossDecoder {
                layers: (0..config.decoder.decoder_layers.0).map(load_layer).collect::<Result<_>>()?,
                norm: Norm::layer(&model.at("layer_norm"), hidden_size, epsilon)?,
                heads,
                attention_params: AttentionParams::for_head_dim(heads.head_dim),
                rope_frequencies: None,
                cache_type: root.cache_type(),
            },
            config,
        })
    }
}
