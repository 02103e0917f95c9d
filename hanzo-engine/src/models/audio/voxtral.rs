//! Voxtral: Whisper's encoder, a few of whose rows make each of a Llama's tokens.

use burn::tensor::Tensor;

use super::whisper::encoder::{Ear, LogMel, Shape};
use super::{Configured, Cut, Hearing, Settings};
use crate::backend::Backend;
use crate::models::config::activation;
use crate::nn::{FeedForward, Mlp, StillWanted, Tower};
use crate::picture::Tile;
use crate::text::Markup;
use crate::{Error, Result};

const MARKUP: Markup = Markup::of("[AUDIO]");

pub(super) const HEARING: Hearing = Hearing { name: "voxtral", markup: MARKUP, configure };

struct Voxtral {
    ear: Ear,
    projection: Mlp,
}

/// The prompt that has a recording written down.
pub(crate) fn transcription_prompt(language: Option<&str>) -> String {
    format!(
        "<s>[INST]{}[/INST]{}[TRANSCRIBE]",
        MARKUP.marker,
        language.map(|code| format!("lang:{code}")).unwrap_or_default()
    )
}

fn configure(Settings { config, processor, .. }: &Settings) -> Result<Configured> {
    let shape = Shape::new(&config["audio_config"])?;
    let (mel, merged, all) =
        (LogMel::new(processor, shape.bands)?, shape.encoder.inner, shape.positions * shape.encoder.width);
    if !all.is_multiple_of(merged) || shape.positions < 2 {
        return Err(Error::InvalidModel("its audio encoder's rows do not make whole tokens".into()));
    }
    let between = activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?;
    Ok(Configured {
        cut: Box::new(move |samples, _| {
            let frames = mel.frames(samples, samples.len().next_multiple_of(shape.window()));
            let windows = frames.chunks(2 * shape.positions * shape.bands);
            let cut = Cut::plain(
                &MARKUP,
                windows.map(|window| Tile::sound(window.to_vec(), [0; 3], all / merged)).collect(),
            );
            Ok(Cut { text: format!("[BEGIN_AUDIO]{}", cut.text), ..cut })
        }),
        assemble: Box::new(move |root, width| {
            let projector = root.holding("linear_1.weight", "multi_modal_projector");
            let projection =
                Mlp::load(&projector, ["linear_1", "linear_2"], [merged, width, width], between)?;
            Ok(Box::new(Voxtral { ear: Ear::load(root, shape)?, projection }))
        }),
    })
}

impl Tower for Voxtral {
    fn encode(
        &self,
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let x = self.ear.forward(tile.frames.clone(), backend, still_wanted)?;
        let [rows, width] = x.dims();
        Ok(vec![self.projection.forward(x.reshape([tile.tokens(), rows * width / tile.tokens()]), backend)?])
    }
}
