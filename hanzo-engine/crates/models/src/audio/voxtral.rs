//! Voxtral: Whisper's encoder, a few of whose rows make each of a Llama's tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use hanzo_engine_text::PlaceholderFormat;

use super::whisper::encoder::{AudioEncoderShape, FeatureExtractor, WhisperEncoder};
use super::{AudioArchitecture, Configured, MultimodalConfig, ProcessedInput};
use crate::config::activation;

const MARKUP: PlaceholderFormat = PlaceholderFormat::new("[AUDIO]");

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "voxtral",
    decoder: Some("llama"),
    transcription_prompt: Some(transcription_prompt),
    markup: MARKUP,
    configure,
};

struct Voxtral {
    ear: WhisperEncoder,
    projection: Mlp,
}

/// The prompt that has a recording written down.
fn transcription_prompt(language: Option<&str>) -> String {
    format!(
        "<s>[INST]{}[/INST]{}[TRANSCRIBE]",
        MARKUP.marker,
        language.map(|code| format!("lang:{code}")).unwrap_or_default()
    )
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let shape = AudioEncoderShape::new(&config["audio_config"])?;
    let (mel, merged, all) = (
        FeatureExtractor::new(processor, shape.bands)?,
        shape.encoder.intermediate_size,
        shape.positions * shape.encoder.hidden_size,
    );
    if !all.is_multiple_of(merged) || shape.positions < 2 {
        return Err(Error::InvalidModel("its audio encoder's rows do not make whole tokens".into()));
    }
    let between = activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?;
    Ok(Configured {
        processor: Box::new(move |samples, _| {
            let frames = mel.frames(samples, samples.len().next_multiple_of(shape.window()));
            let windows = frames.chunks(2 * shape.positions * shape.bands);
            let cut = ProcessedInput::placeholders_only(
                &MARKUP,
                windows.map(|window| MultimodalItem::audio(window.to_vec(), [0; 3], all / merged)).collect(),
            );
            Ok(ProcessedInput { replacement: format!("[BEGIN_AUDIO]{}", cut.replacement), ..cut })
        }),
        load_tower: Box::new(move |root, width| {
            let projector = root.prefix_containing("linear_1.weight", "multi_modal_projector");
            let projection =
                Mlp::load(&projector, ["linear_1", "linear_2"], [merged, width, width], between)?;
            Ok(Box::new(Voxtral { ear: WhisperEncoder::load(root, shape)?, projection }))
        }),
    })
}

impl Tower for Voxtral {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let x = self.ear.forward(tile.spectrogram.clone(), backend, still_wanted)?;
        let [rows, width] = x.dims();
        Ok(vec![
            self.projection
                .forward(x.reshape([tile.num_tokens(), rows * width / tile.num_tokens()]), backend)?,
        ])
    }
}
