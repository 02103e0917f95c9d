//! Whisper, which writes down a recording a window at a time.

pub(crate) mod encoder;
mod rules;

use burn::tensor::Tensor;
use encoder::{Ear, LogMel, NAMES, Shape};
use hanzo_engine_kernels::{Isa, Scoring};
use rules::{Rules, code_of, log_sum_exp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::HOP;
use super::translator::{Draft, Layer, Translator};
use crate::backend::Backend;
use crate::media::sound::RATE;
use crate::models::config::{Size, parse, with_defaults};
use crate::nn::{CrossAttention, EncoderLayer, EncoderShape, Heads, Norm, StillWanted};
use crate::request::Sampling;
use crate::sample::Sampler;
use crate::weights::{Linear, Weights};
use crate::{Error, Result, Segment, Tokenizer, TranscriptionRequest};

/// The samples from one of its times to the next.
const TICK: usize = 2 * HOP;
/// A window is taken for no speech if the model thinks that this likely, and is this unsure of its words.
const NO_SPEECH: f32 = 0.6;
const UNSURE: f32 = -1.0;

#[derive(Deserialize)]
struct Config {
    vocab_size: Size,
    decoder_layers: Size,
    decoder_attention_heads: Size,
    decoder_ffn_dim: Size,
    max_target_positions: Size,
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

/// What was said in the first `len` samples of a window. Its times are from the window's start.
pub(crate) struct Heard {
    pub segments: Vec<Segment>,
    pub len: usize,
    pub language: Option<String>,
}

impl Design {
    pub fn new(config: &Value, generation: &Value, processor: &Value, tokenizer: Tokenizer) -> Result<Self> {
        let (own, shape): (Config, _) = (parse(config)?, Shape::new(config)?);
        let defaults = json!({
            "no_timestamps_token_id": tokenizer.id("<|notimestamps|>"), "prev_sot_token_id": tokenizer.id("<|startofprev|>"),
            "lang_to_id": {}, "task_to_id": {}, "suppress_tokens": [], "begin_suppress_tokens": [],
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

    pub fn listen(
        &self,
        samples: &[f32],
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Heard> {
        let (Design { mel, rules, tokenizer, .. }, limit) = (&self.design, self.design.context_length());
        let heard = self.ear.forward(mel.frames(samples, self.window()), backend, still_wanted)?;
        let mut draft = self.decoder.begin(&[heard], limit, backend)?;

        let opening = self.advance(&mut draft, &[rules.start], backend)?;
        let likeliest = rules
            .languages
            .iter()
            .max_by(|(_, a), (_, b)| opening[**a as usize].total_cmp(&opening[**b as usize]));
        let language =
            request.language.as_deref().unwrap_or(likeliest.map_or("en", |(token, _)| code_of(token)));
        let mut prompt = vec![rules.start];
        if let Some(text) = &request.prompt {
            let earlier = rules.earlier.ok_or_else(|| Error::argument("prompt", "this model takes none"))?;
            let tokens = tokenizer.encode_plain(&format!(" {}", text.trim()))?;
            prompt = [&[earlier], &tokens[tokens.len().saturating_sub(limit / 2 - 1)..], &prompt].concat();
        }
        prompt.extend(rules.instructions(language, request, request.timestamps)?);
        draft.len = 0;
        let (written, sureness) = self.write(&mut draft, prompt, request, backend, still_wanted)?;
        let silence = (opening[rules.untimed as usize - 1] - log_sum_exp(&opening)).exp();
        if silence > NO_SPEECH && sureness < UNSURE {
            return Ok(Heard { segments: Vec::new(), len: samples.len(), language: None });
        }

        let (phrases, next) = rules.phrases(&written);
        let samples_at =
            |time: Option<usize>| time.map_or(samples.len(), |time| (time * TICK).min(samples.len()));
        let segment = |phrase: rules::Phrase| {
            let words = written[phrase.tokens].iter().filter(|&&token| token < rules.end);
            let text = String::from_utf8_lossy(&Vec::from_iter(
                words.flat_map(|&token| tokenizer.bytes(token)).copied(),
            ))
            .into_owned();
            let [start, end] =
                [Some(phrase.start), phrase.end].map(|time| samples_at(time) as f64 / RATE as f64);
            Segment { start, end, text }
        };
        Ok(Heard {
            segments: phrases.into_iter().map(segment).collect(),
            len: samples_at(next),
            language: Some(language.into()),
        })
    }

    /// Returns the tokens that follow the prompt, and their mean logprob.
    fn write(
        &self,
        draft: &mut Draft,
        mut unread: Vec<u32>,
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<(Vec<u32>, f32)> {
        let (temperature, rules) = (Some(request.temperature), &self.design.rules);
        let sampling =
            Sampling { temperature, top_k: Some(0), top_p: Some(1.0), seed: Some(0), ..Sampling::default() };
        let (mut sampler, mut written, mut logprob) =
            (Sampler::new(sampling, Isa::best(), Vec::new()), Vec::new(), 0.0);
        while draft.len + unread.len() < self.design.context_length() {
            still_wanted()?;
            let mut logits = self.advance(draft, &unread, backend)?;
            rules.restrict(&mut logits, &written, request.timestamps);
            let (token, _) = sampler.sample(&mut logits.clone(), &[])?;
            logprob += logits[token as usize] - log_sum_exp(&logits);
            if token == rules.end {
                break;
            }
            written.push(token);
            unread = vec![token];
        }
        let mean = logprob / (written.len() + 1) as f32;
        Ok((written, mean))
    }

    /// Returns the logits that follow `tokens`.
    fn advance(&self, draft: &mut Draft, tokens: &[u32], backend: &dyn Backend) -> Result<Vec<f32>> {
        let rows = self.embedding.rows(tokens) + self.positions.clone().narrow(0, draft.len, tokens.len());
        backend.download(self.embedding.forward(self.decoder.advance(draft, rows, backend)?))
    }
}
