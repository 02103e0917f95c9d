//! Voxtral: Whisper's encoder, a few of whose output positions are concatenated into each token of a Llama.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result, TranscriptionRequest};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use hanzo_engine_text::PlaceholderFormat;

use super::Configured;
use super::whisper::encoder::{self, FeatureExtractor, WhisperEncoder, WhisperEncoderConfig};
use crate::config::activation;
use crate::multimodal::{
    AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput, TranscriptionAnswer,
    TranscriptionPrompt,
};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "voxtral",
    decoder: Some("llama"),
    placeholders: PlaceholderFormat::new(AUDIO_TOKEN),
    transcription_prompt: Some(TranscriptionPrompt { render: transcription_prompt, parse_answer }),
    keys: &[&KeySet { read: "projector_hidden_act", ..KeySet::NONE }, &encoder::KEYS],
    processor_keys: encoder::PROCESSOR_KEYS,
    mmproj: None,
    adapt_tensors: std::convert::identity,
    configure,
};

const AUDIO_TOKEN: &str = "[AUDIO]";

fn transcription_prompt(request: &TranscriptionRequest) -> Result<String> {
    if request.prompt.is_some() {
        return Err(Error::argument("prompt", "Voxtral takes none when it transcribes; ask it in a chat"));
    }
    let language = request.language.as_ref().map(|code| format!("lang:{code}")).unwrap_or_default();
    Ok(format!("<s>[INST]{AUDIO_TOKEN}[/INST]{language}[TRANSCRIBE]"))
}

fn parse_answer(answer: &str) -> TranscriptionAnswer {
    TranscriptionAnswer { text: answer.trim().into(), language: None }
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let encoder = WhisperEncoderConfig::new(&config["audio_config"])?;
    encoder.check_chunk_length(processor)?;
    // The projector's input has the size of the encoder's MLP, which is that of several positions.
    let token_size = encoder.layers.intermediate_size;
    let values_per_window = encoder.max_positions * encoder.layers.hidden_size;
    if !values_per_window.is_multiple_of(token_size) || encoder.max_positions < 2 {
        return Err(Error::InvalidModel("its audio encoder's rows do not make whole tokens".into()));
    }
    let projector_activation = activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?;
    let processor = VoxtralProcessor {
        feature_extractor: FeatureExtractor::new(processor, encoder.num_mel_bins)?,
        encoder,
        tokens_per_window: values_per_window / token_size,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        VoxtralTower::load(root, encoder, projector_activation, text_hidden_size)
    }))
}

/// Pads a recording to whole windows, each of which is an item.
struct VoxtralProcessor {
    feature_extractor: FeatureExtractor,
    encoder: WhisperEncoderConfig,
    tokens_per_window: usize,
}

impl AudioProcessor for VoxtralProcessor {
    fn process(&self, samples: &[f32], _has_images: bool) -> Result<ProcessedInput> {
        let padded_len = samples.len().next_multiple_of(self.encoder.window_samples());
        let spectrogram = self.feature_extractor.log_mel(samples, padded_len);
        let windows = spectrogram.chunks(self.encoder.window_frames() * self.encoder.num_mel_bins);
        let items =
            windows.map(|window| MultimodalItem::audio(window.to_vec(), [0; 3], self.tokens_per_window));
        let mut processed = ProcessedInput::placeholders_only(AUDIO_TOKEN, items.collect());
        processed.replacement.insert_str(0, "[BEGIN_AUDIO]");
        Ok(processed)
    }
}

struct VoxtralTower {
    encoder: WhisperEncoder,
    projector: Mlp,
}

impl VoxtralTower {
    fn load(
        root: &Weights,
        config: WhisperEncoderConfig,
        activation: Activation,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let projector = root.prefix_containing("linear_1.weight", "multi_modal_projector");
        let sizes = [config.layers.intermediate_size, text_hidden_size, text_hidden_size];
        Ok(Self {
            projector: Mlp::load(&projector, ["linear_1", "linear_2"], sizes, activation)?,
            encoder: WhisperEncoder::load(root, config)?,
        })
    }
}

impl Tower for VoxtralTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let x = self.encoder.forward(item.spectrogram.clone(), backend, check_cancelled)?;
        let [num_positions, hidden_size] = x.dims();
        let tokens = x.reshape([item.num_tokens(), num_positions * hidden_size / item.num_tokens()]);
        Ok(vec![self.projector.forward(tokens, backend)?])
    }
}
