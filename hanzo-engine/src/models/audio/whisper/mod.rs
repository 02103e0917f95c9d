//! Whisper, which writes down a recording a window at a time.

mod alignment;
mod decoding;
pub(crate) mod encoder;
mod fallback;
mod rules;

use burn::tensor::Tensor;
pub(crate) use decoding::Heard;
use encoder::{Ear, LogMel, NAMES, Shape};
use hanzo_engine_kernels::Scoring;
use rules::Rules;
use serde::Deserialize;
use serde_json::{Value, json};

use super::translator::{Layer, Translator};
use crate::models::config::{Size, parse, with_defaults};
use crate::nn::{CrossAttention, EncoderLayer, EncoderShape, Heads, Norm};
use crate::weights::{Linear, Weights};
use crate::{Error, Result, Tokenizer};

#[derive(Deserialize)]
struct Config {
    vocab_size: Size,
    decoder_layers: Size,
    decoder_attention_heads: Size,
    decoder_ffn_dim: Size,
    max_target_positions: Size,
    /// How many frames of attention are smoothed together before words are timed.
    median_filter_width: usize,
}

/// One whose configs have been checked.
pub(crate) struct Design {
    config: Config,
    shape: Shape,
    mel: LogMel,
    rules: Rules,
    tokenizer: Tokenizer,
}

pub(crate) struct Whisper {
    design: Design,
    ear: Ear,
    /// It is the head too.
    embedding: Linear,
    positions: Tensor<2>,
    decoder: Translator,
}

impl Design {
    pub fn new(config: &Value, generation: &Value, processor: &Value, tokenizer: Tokenizer) -> Result<Self> {
        let own: Config = parse(&with_defaults(config, json!({"median_filter_width": 7})))?;
        let shape = Shape::new(config)?;
        let defaults = json!({
            "no_timestamps_token_id": tokenizer.id("<|notimestamps|>"), "prev_sot_token_id": tokenizer.id("<|startofprev|>"),
            "lang_to_id": {}, "task_to_id": {}, "suppress_tokens": [], "begin_suppress_tokens": [],
            "alignment_heads": [],
        });
        let rules: Rules = parse(&with_defaults(generation, with_defaults(config, defaults)))?;
        rules.check(own.vocab_size.0)?;
        if own.max_target_positions.0 < 16 || shape.positions < 2 {
            return Err(Error::InvalidModel("its windows are too short to hold anything".into()));
        }
        Ok(Self { config: own, shape, mel: LogMel::new(processor, shape.bands)?, rules, tokenizer })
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
        let model = root.holding("embed_tokens.weight", "model.decoder").halving_exact_floats();
        let (config, width) = (&self.config, self.shape.encoder.width);
        let shape = EncoderShape {
            inner: config.decoder_ffn_dim.0,
            heads: config.decoder_attention_heads.0,
            ..self.shape.encoder
        };
        let heads = Heads::even(width, shape.heads)?;
        let layer = |index| {
            let weights = model.at("layers").at(index);
            Ok(Layer {
                blocks: EncoderLayer::load(&weights, &NAMES, shape)?,
                cross_norm: Norm::layer(&weights.at("encoder_attn_layer_norm"), width, shape.epsilon)?,
                cross: CrossAttention::load(&weights.at("encoder_attn"), [width; 2], heads)?,
            })
        };
        Ok(Whisper {
            ear: Ear::load(root, self.shape)?,
            embedding: model.linear("embed_tokens", width, config.vocab_size.0)?,
            positions: model.table("embed_positions.weight", self.context_length(), width)?,
            decoder: Translator {
                layers: (0..config.decoder_layers.0).map(layer).collect::<Result<_>>()?,
                norm: Norm::layer(&model.at("layer_norm"), width, shape.epsilon)?,
                heads,
                scoring: Scoring::of_heads(heads.dim),
                frequencies: None,
                cache_type: root.cache_type(),
            },
            design: self,
        })
    }
}

impl Whisper {
    /// The most samples that it hears at once.
    pub fn window(&self) -> usize {
        self.design.shape.window()
    }
}
