//! Parakeet's heads, and their greedy decoding.
//!
//! A CTC head gives each of the encoder's frames a token by itself. A transducer also looks at the tokens so far: it
//! stays on a frame until it chooses the blank (RNN-T), or chooses with each token how many frames to move on (TDT).

use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::CancelCheck;
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::{COMMON_GENERATION_KEYS, check_model_config, check_strictly, require_values};
use crate::settings::KeySet;

/// The last two keys are for training.
const CTC_KEYS: KeySet =
    KeySet { read: "encoder_config", harmless: "ctc_loss_reduction ctc_zero_infinity", ..KeySet::NONE };

const RNNT_KEYS: KeySet = KeySet {
    read: "encoder_config decoder_hidden_size num_decoder_layers hidden_act max_symbols_per_step",
    harmless: "is_encoder_decoder",
    ..KeySet::NONE
};

const TDT_KEYS: KeySet = KeySet { read: "durations", ..KeySet::NONE };

const GENERATION_KEYS: KeySet = KeySet { read: "suppress_tokens", ..KeySet::NONE };

/// No real model comes near this. It bounds the steps that a window can take.
const MAX_SYMBOLS_PER_STEP: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HeadKind {
    Ctc,
    Rnnt,
    Tdt,
}

/// One choice of a token, which may be the blank.
pub struct Step {
    pub token: u32,
    pub logit: f32,
    /// The encoder's frames in which the token is spoken. A TDT's may be empty, or reach past the last.
    pub frames: Range<usize>,
}

pub(super) struct HeadConfig {
    /// This counts the blank.
    pub vocab_size: usize,
    pub blank: u32,
    /// `None` for a CTC head.
    transducer: Option<TransducerConfig>,
}

#[derive(Deserialize)]
struct VocabularyConfig {
    vocab_size: Dimension,
    blank_token_id: u32,
}

#[derive(Deserialize)]
struct TransducerConfig {
    decoder_hidden_size: Dimension,
    num_decoder_layers: Dimension,
    hidden_act: String,
    /// The most tokens that are written for one frame.
    max_symbols_per_step: Dimension,
    /// The numbers of frames that a TDT chooses among. An RNN-T has none.
    durations: Vec<u16>,
}

impl HeadConfig {
    pub fn new(kind: HeadKind, config: &Value, generation: &Value) -> Result<Self> {
        let (keys, defaults): (&[&KeySet], _) = match kind {
            HeadKind::Ctc => {
                // A CTC head's blank is its padding token.
                let blank = config["pad_token_id"].as_u64().unwrap_or(1024);
                (&[&CTC_KEYS], json!({"vocab_size": 1025, "blank_token_id": blank}))
            }
            HeadKind::Rnnt => (&[&RNNT_KEYS], transducer_defaults(&[])),
            HeadKind::Tdt => (&[&RNNT_KEYS, &TDT_KEYS], transducer_defaults(&[0, 1, 2, 3, 4])),
        };
        check_model_config("", config, keys)?;
        let config = with_defaults(config, defaults);
        let VocabularyConfig { vocab_size: Dimension(vocab_size), blank_token_id: blank } = parse(&config)?;
        if blank as usize >= vocab_size {
            let reason = format!("its blank token, {blank}, is not below its `vocab_size` of {vocab_size}");
            return Err(Error::InvalidModel(reason));
        }
        if kind == HeadKind::Ctc {
            return Ok(Self { vocab_size, blank, transducer: None });
        }

        check_generation_config(generation, vocab_size, blank)?;
        let transducer: TransducerConfig = parse(&config)?;
        activation(&transducer.hidden_act)?;
        if transducer.max_symbols_per_step.0 > MAX_SYMBOLS_PER_STEP {
            let reason = format!("its `max_symbols_per_step` can be at most {MAX_SYMBOLS_PER_STEP}");
            return Err(Error::InvalidModel(reason));
        }
        Ok(Self { vocab_size, blank, transducer: Some(transducer) })
    }
}

fn transducer_defaults(durations: &[u16]) -> Value {
    json!({
        "vocab_size": 8193, "blank_token_id": 8192, "decoder_hidden_size": 640, "num_decoder_layers": 2,
        "hidden_act": "relu", "max_symbols_per_step": 10, "durations": durations,
    })
}

/// A published generation config only keeps transformers from taking the logit of a duration for that of a token.
fn check_generation_config(generation: &Value, vocab_size: usize, blank: u32) -> Result<()> {
    const NAME: &str = "generation_config";
    check_strictly(NAME, generation, &[&GENERATION_KEYS, &COMMON_GENERATION_KEYS])?;
    let suppressed = generation["suppress_tokens"].as_array().into_iter().flatten();
    let durations =
        Vec::from_iter(suppressed.filter(|id| id.as_u64().is_some_and(|id| id >= vocab_size as u64)));
    require_values(NAME, generation, json!({"decoder_start_token_id": blank, "suppress_tokens": durations}))
}

pub(super) enum Head {
    Ctc(Linear),
    Transducer(Box<Transducer>),
}

impl Head {
    pub fn load(root: &Weights, config: HeadConfig, encoder_size: usize) -> Result<Self> {
        let HeadConfig { vocab_size, blank, transducer } = config;
        let Some(config) = transducer else {
            return Ok(Self::Ctc(root.linear("ctc_head", encoder_size, vocab_size)?));
        };
        let hidden_size = config.decoder_hidden_size.0;
        Ok(Self::Transducer(Box::new(Transducer {
            encoder_projector: root.linear("encoder_projector", encoder_size, hidden_size)?,
            predictor: Predictor::load(&root.at("decoder"), &config, vocab_size)?,
            joint_activation: activation(&config.hidden_act)?,
            joint: root.linear("joint.head", hidden_size, vocab_size + config.durations.len())?,
            vocab_size,
            blank,
            config,
        })))
    }

    /// `states` has a row for each of the encoder's frames.
    pub fn decode(
        &self,
        states: Tensor<2>,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Step>> {
        match self {
            Self::Ctc(head) => decode_ctc(head.forward(states), backend),
            Self::Transducer(transducer) => transducer.decode(states, backend, check_cancelled),
        }
    }
}

/// Each run of frames that have the same token is one step, with the logit of its first frame.
fn decode_ctc(logits: Tensor<2>, backend: &dyn Backend) -> Result<Vec<Step>> {
    let [_, vocab_size] = logits.dims();
    let mut steps = Vec::<Step>::new();
    for (frame, row) in backend.download(logits)?.chunks(vocab_size).enumerate() {
        let token = argmax(row);
        match steps.last_mut() {
            Some(last) if last.token as usize == token => last.frames.end += 1,
            _ => steps.push(Step { token: token as u32, logit: row[token], frames: frame..frame + 1 }),
        }
    }
    Ok(steps)
}

pub(super) struct Transducer {
    config: TransducerConfig,
    vocab_size: usize,
    blank: u32,
    encoder_projector: Linear,
    predictor: Predictor,
    joint_activation: Activation,
    /// Gives a logit for each token, and then one for each duration.
    joint: Linear,
}

impl Transducer {
    fn decode(
        &self,
        states: Tensor<2>,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Step>> {
        let [num_frames, _] = states.dims();
        let states = self.encoder_projector.forward(states);
        let mut memory = self.predictor.empty_memory(backend);
        let mut prediction = self.predictor.step(self.blank, &mut memory, backend);
        let mut steps = Vec::new();
        let mut frame = 0;
        let mut symbols_at_frame = 0;
        while frame < num_frames {
            check_cancelled()?;
            let joined = states.clone().narrow(0, frame, 1) + prediction.clone();
            let logits = backend.download(self.joint.forward_activated(
                self.joint_activation,
                joined,
                None,
                backend,
            ))?;
            let (token_logits, duration_logits) = logits.split_at(self.vocab_size);
            let token = argmax(token_logits) as u32;
            let duration = self.config.durations.get(argmax(duration_logits)).copied().map(usize::from);
            let frames = frame..frame + duration.unwrap_or(1);
            steps.push(Step { token, logit: token_logits[token as usize], frames });

            if token != self.blank {
                prediction = self.predictor.step(token, &mut memory, backend);
                symbols_at_frame += 1;
            }
            // As in NeMo, the limit holds for a TDT too. transformers lets that one repeat until its output is full.
            let must_advance = token == self.blank || symbols_at_frame == self.config.max_symbols_per_step.0;
            let advance = duration.unwrap_or(0).max(usize::from(must_advance));
            if advance > 0 {
                frame += advance;
                symbols_at_frame = 0;
            }
        }
        Ok(steps)
    }
}

/// A transducer's prediction network: an LSTM over the tokens that have been written.
struct Predictor {
    hidden_size: usize,
    embedding: Linear,
    layers: Vec<LstmLayer>,
    projector: Linear,
}

/// Both projections give the input gate, the forget gate, the candidate and the output gate, in that order.
struct LstmLayer {
    from_input: Linears<4>,
    from_hidden: Linears<4>,
}

/// What one LSTM layer keeps from a token to the next.
#[derive(Clone)]
struct LstmState {
    hidden: Tensor<2>,
    cell: Tensor<2>,
}

impl Predictor {
    fn load(weights: &Weights, config: &TransducerConfig, vocab_size: usize) -> Result<Self> {
        let hidden_size = config.decoder_hidden_size.0;
        let gates =
            |name: &str| weights.linear_slices(hidden_size, RowSlice::split(name, 1, [hidden_size; 4]));
        let load_layer = |index| {
            Ok(LstmLayer {
                from_input: gates(&format!("lstm.ih_l{index}"))?,
                from_hidden: gates(&format!("lstm.hh_l{index}"))?,
            })
        };
        Ok(Self {
            hidden_size,
            embedding: weights.linear("embedding", hidden_size, vocab_size)?,
            layers: (0..config.num_decoder_layers.0).map(load_layer).collect::<Result<_>>()?,
            projector: weights.linear("decoder_projector", hidden_size, hidden_size)?,
        })
    }

    fn empty_memory(&self, backend: &dyn Backend) -> Vec<LstmState> {
        let zeros = backend.upload(vec![0.0; self.hidden_size], self.hidden_size);
        vec![LstmState { hidden: zeros.clone(), cell: zeros }; self.layers.len()]
    }

    /// Adds `token` to the memory, and returns the prediction for what follows it.
    fn step(&self, token: u32, memory: &mut [LstmState], backend: &dyn Backend) -> Tensor<2> {
        let mut x = self.embedding.embed(&[token]);
        for (layer, state) in self.layers.iter().zip(memory) {
            *state = layer.step(x, state, backend);
            x = state.hidden.clone();
        }
        self.projector.forward(x)
    }
}

impl LstmLayer {
    fn step(&self, x: Tensor<2>, state: &LstmState, backend: &dyn Backend) -> LstmState {
        let from_input = self.from_input.forward_each(x);
        let from_hidden = self.from_hidden.forward_each(state.hidden.clone());
        let [input_gate, forget_gate, candidate, output_gate] =
            std::array::from_fn(|part| from_input[part].clone() + from_hidden[part].clone());
        let gated = |gate, values| backend.activate(Activation::Sigmoid, gate, Some(values));
        let tanh = |values| backend.activate(Activation::Tanh, values, None);
        let cell = gated(forget_gate, state.cell.clone()) + gated(input_gate, tanh(candidate));
        LstmState { hidden: gated(output_gate, tanh(cell.clone())), cell }
    }
}

/// The index of the first of the largest values, or 0 if there are none.
fn argmax(values: &[f32]) -> usize {
    (1..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}
