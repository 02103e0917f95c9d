//! Parakeet: NVIDIA's FastConformer encoder, under a CTC head or a transducer (RNN-T or TDT).
//!
//! This file loads the model and runs it on a window. `features` makes the spectrogram, `encoder` turns that into a
//! state for every 80 ms, `decoding` finds the tokens in those, and `transcript` groups them into words and phrases.

mod decoding;
mod encoder;
mod features;
mod transcript;

use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, ModelKind, Result, TranscriptionRequest};
use hanzo_engine_formats::{Checkpoint, Tensors};
use hanzo_engine_layers::CancelCheck;
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::checkpoint::load_tokenizer;

pub use self::decoding::Step;
use self::decoding::{Head, HeadConfig, HeadKind};
use self::encoder::{ConformerConfig, FastConformer, SUBSAMPLING};
use self::features::FeatureExtractor;
use super::HOP_LENGTH;
use crate::multimodal::read_feature_extractor_config;
use crate::names::{NameTable, rename};
use crate::pipeline::{
    Component, Pipeline, PipelineArchitecture, PipelinePlan, PipelineSource, Transcriber, WindowTranscript,
};

pub(crate) const CTC: PipelineArchitecture = PipelineArchitecture {
    name: "parakeet_ctc",
    diffusers_class: None,
    reads_gguf: false,
    kind: ModelKind::Transcription,
    prefers_bf16: false,
    plan: |source| plan(source, HeadKind::Ctc),
};

pub(crate) const RNNT: PipelineArchitecture =
    PipelineArchitecture { name: "parakeet_rnnt", plan: |source| plan(source, HeadKind::Rnnt), ..CTC };

pub(crate) const TDT: PipelineArchitecture =
    PipelineArchitecture { name: "parakeet_tdt", plan: |source| plan(source, HeadKind::Tdt), ..CTC };

/// The model takes any length, but the cost of its attention grows with the square of that.
const WINDOW_SAMPLES: usize = 30 * SAMPLE_RATE;
/// The samples that one of the encoder's states stands for.
const SAMPLES_PER_FRAME: usize = SUBSAMPLING * HOP_LENGTH;
const WINDOW_FRAMES: usize = WINDOW_SAMPLES.div_ceil(SAMPLES_PER_FRAME);

/// Presents each of an LSTM's matrices as a linear layer.
const LSTM_NAMES: &NameTable = &[
    ("decoder.lstm.weight_ih_l#", "decoder.lstm.ih_l#.weight"),
    ("decoder.lstm.bias_ih_l#", "decoder.lstm.ih_l#.bias"),
    ("decoder.lstm.weight_hh_l#", "decoder.lstm.hh_l#.weight"),
    ("decoder.lstm.bias_hh_l#", "decoder.lstm.hh_l#.bias"),
];

fn plan(source: &PipelineSource, head_kind: HeadKind) -> Result<PipelinePlan> {
    let Checkpoint::Folder(folder) = source.checkpoint else {
        return Err(Error::Unsupported("Parakeet is not read from GGUF".into()));
    };
    let head = HeadConfig::new(head_kind, &folder.config, &folder.read_json("generation_config.json")?)?;
    let encoder = ConformerConfig::new(&folder.config["encoder_config"])?;
    let features = FeatureExtractor::new(&read_feature_extractor_config(folder)?, encoder.num_mel_bins.0)?;
    let tokenizer = load_tokenizer(source.checkpoint, source.tokenizer_json)?;
    // The blank is usually the last token, and a tokenizer need not have it.
    if tokenizer.vocab_size() + 1 < head.vocab_size {
        return Err(Error::InvalidModel(format!(
            "its tokenizer has {} tokens, but its config has a `vocab_size` of {}",
            tokenizer.vocab_size(),
            head.vocab_size
        )));
    }
    let tensors = adapt_tensors(folder.fetch_tensors(source.as_floats)?);
    Ok(PipelinePlan {
        tokenizer: tokenizer.clone(),
        context_length: WINDOW_FRAMES,
        components: vec![Component { tensors, is_quantizable: true }],
        can_offload: false,
        load: Box::new(move |weights, _| {
            let parakeet = weights[0].load(|root| {
                Ok(Parakeet {
                    features,
                    encoder: FastConformer::load(&root.at("encoder"), &encoder, WINDOW_FRAMES)?,
                    blank: head.blank,
                    head: Head::load(root, head, encoder.hidden_size.0)?,
                    tokenizer,
                })
            })?;
            Ok(Pipeline::Transcription(Box::new(parakeet)))
        }),
    })
}

/// Presents the LSTM and the pointwise convolutions as linear layers, so that they are quantized as those are.
fn adapt_tensors(tensors: Tensors) -> Tensors {
    let mut adapted = Tensors::new();
    for (name, mut tensor) in tensors {
        if let [_, _, 1] = tensor.shape[..] {
            tensor.shape.pop();
        }
        adapted.insert(rename(&name, &[LSTM_NAMES]).unwrap_or(name), tensor);
    }
    adapted
}

pub struct Parakeet {
    features: FeatureExtractor,
    encoder: FastConformer,
    head: Head,
    /// The token with which the head says that there is nothing to write.
    blank: u32,
    tokenizer: Tokenizer,
}

impl Parakeet {
    /// The steps of greedy decoding for up to a window of samples, with those that chose the blank.
    pub fn decode(
        &self,
        samples: &[f32],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Step>> {
        let Some(spectrogram) = self.features.normalized_log_mel(samples) else { return Ok(Vec::new()) };
        let states = self.encoder.forward(spectrogram, backend, check_cancelled)?;
        self.head.decode(states, backend, check_cancelled)
    }
}

impl Transcriber for Parakeet {
    fn window_samples(&self) -> usize {
        WINDOW_SAMPLES
    }

    fn consumes_whole_windows(&self) -> bool {
        true
    }

    fn check_request(&self, request: &TranscriptionRequest) -> Result<()> {
        if request.language.is_some() {
            let reason =
                "Parakeet cannot be told the language, and writes the one that it hears; leave it out";
            return Err(Error::argument("language", reason));
        }
        if request.prompt.is_some() {
            return Err(Error::argument("prompt", "Parakeet takes none"));
        }
        if request.translate {
            return Err(Error::argument("translate", "Parakeet writes only the language that is spoken"));
        }
        if request.temperature != 0.0 {
            return Err(Error::argument("temperature", "Parakeet is decoded greedily, so it must be 0"));
        }
        Ok(())
    }

    fn transcribe_window(
        &self,
        samples: &[f32],
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<WindowTranscript> {
        let mut steps = self.decode(samples, backend, check_cancelled)?;
        steps.retain(|step| step.token != self.blank && !self.tokenizer.is_control(step.token));
        let words = transcript::words(&steps, &self.tokenizer, samples.len());
        Ok(WindowTranscript {
            segments: transcript::phrases(&words),
            words: if request.word_timestamps { words } else { Vec::new() },
            consumed_samples: samples.len(),
            ..WindowTranscript::default()
        })
    }
}
