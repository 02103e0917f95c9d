//! Whisper, which writes down a recording a window at a time.

mod alignment;
mod decoding;
pub mod encoder;
mod fallback;
mod rules;

use burn::tensor::Tensor;
use encoder::{AudioEncoderShape, FeatureExtractor, NAMES, WhisperEncoder};
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::AttentionParams;
use hanzo_engine_formats::Checkpoint;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CrossAttention, EncoderConfig, EncoderLayer, Heads, Norm};
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::checkpoint::load_tokenizer;
use rules::GenerationConfig;
use serde::Deserialize;
use serde_json::{Value, json};

use super::translator::{CrossDecoder, CrossDecoderLayer};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::{SOUND_PROCESSORS, processor_in};
use crate::pipeline::{Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource};

pub(crate) const ARCHITECTURE: PipelineArchitecture = PipelineArchitecture {
    name: "whisper",
    diffusers_class: None,
    reads_gguf: false,
    kind: ModelKind::Transcription,
    prefers_bf16: false,
    plan,
};

fn plan(source: &PipelineSource) -> Result<PipelinePlan> {
    let Checkpoint::Folder(folder) = source.checkpoint else {
        return Err(Error::Unsupported("Whisper is not read from GGUF".into()));
    };
    let tokenizer = load_tokenizer(source.checkpoint, source.tokenizer_json)?;
    let generation = folder.read_json("generation_config.json")?;
    let processor = processor_in(folder, &SOUND_PROCESSORS)?;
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
            let whisper = weights[0].load(|root| config.load(root))?;
            Ok(Pipeline::Transcription(Box::new(whisper)))
        }),
    })
}

#[derive(Deserialize)]
struct Config {
    vocab_size: Dimension,
    decoder_layers: Dimension,
    decoder_attention_heads: Dimension,
    decoder_ffn_dim: Dimension,
    max_target_positions: Dimension,
    /// How many frames of attention are smoothed together before words are timed.
    median_filter_width: usize,
}

/// One whose configs have been checked.
pub struct WhisperConfig {
    config: Config,
    shape: AudioEncoderShape,
    mel: FeatureExtractor,
    rules: GenerationConfig,
    tokenizer: Tokenizer,
}

pub struct Whisper {
    design: WhisperConfig,
    ear: WhisperEncoder,
    /// It is the head too.
    embedding: Linear,
    positions: Tensor<2>,
    decoder: CrossDecoder,
}

impl WhisperConfig {
    pub fn new(config: &Value, generation: &Value, processor: &Value, tokenizer: Tokenizer) -> Result<Self> {
        let own: Config = parse(&with_defaults(config, json!({"median_filter_width": 7})))?;
        let shape = AudioEncoderShape::new(config)?;
        let defaults = json!({
            "no_timestamps_token_id": tokenizer.token_to_id("<|notimestamps|>"), "prev_sot_token_id": tokenizer.token_to_id("<|startofprev|>"),
            "lang_to_id": {}, "task_to_id": {}, "suppress_tokens": [], "begin_suppress_tokens": [],
            "alignment_heads": [],
        });
        let rules: GenerationConfig = parse(&with_defaults(generation, with_defaults(config, defaults)))?;
        rules.check(own.vocab_size.0)?;
        if own.max_target_positions.0 < 16 || shape.positions < 2 {
            return Err(Error::InvalidModel("its windows are too short to hold anything".into()));
        }
        Ok(Self { config: own, shape, mel: FeatureExtractor::new(processor, shape.bands)?, rules, tokenizer })
    }

    pub fn context_length(&self) -> usize {
        self.config.max_target_positions.0
    }

    /// The layer and head of each cross-attention that follows the speech.
    ///
    /// They are checked only when words are timed: distilled models often keep those of their larger teacher.
    fn alignment_heads(&self) -> Result<&[[usize; 2]]> {
        let heads = &self.rules.alignment_heads;
        let exists = |&[layer, head]: &[usize; 2]| {
            layer < self.config.decoder_layers.0 && head < self.config.decoder_attention_heads.0
        };
        if heads.is_empty() || !heads.iter().all(exists) {
            let reason = "this model's generation_config.json has no `alignment_heads` that fit its decoder";
            return Err(Error::argument("word_timestamps", reason));
        }
        Ok(heads)
    }

    pub fn load(self, root: &Weights) -> Result<Whisper> {
        // It was trained in F16 and is published in F32, and each token reads all of the decoder.
        let model = root.prefix_containing("embed_tokens.weight", "model.decoder").with_lossless_f16();
        let (config, width) = (&self.config, self.shape.encoder.hidden_size);
        let shape = EncoderConfig {
            intermediate_size: config.decoder_ffn_dim.0,
            heads: config.decoder_attention_heads.0,
            ..self.shape.encoder
        };
        let heads = Heads::multi_head(width, shape.heads)?;
        let layer = |index| {
            let weights = model.at("layers").at(index);
            Ok(CrossDecoderLayer {
                blocks: EncoderLayer::load(&weights, &NAMES, shape)?,
                cross_norm: Norm::layer(&weights.at("encoder_attn_layer_norm"), width, shape.epsilon)?,
                cross: CrossAttention::load(&weights.at("encoder_attn"), [width; 2], heads)?,
            })
        };
        Ok(Whisper {
            ear: WhisperEncoder::load(root, self.shape)?,
            embedding: model.linear("embed_tokens", width, config.vocab_size.0)?,
            positions: model.dense_matrix("embed_positions.weight", self.context_length(), width)?,
            decoder: CrossDecoder {
                layers: (0..config.decoder_layers.0).map(layer).collect::<Result<_>>()?,
                norm: Norm::layer(&model.at("layer_norm"), width, shape.epsilon)?,
                heads,
                scoring: AttentionParams::for_head_dim(heads.head_dim),
                frequencies: None,
                cache_type: root.cache_type(),
            },
            design: self,
        })
    }
}
