//! Prints subtitles for an audio file.

use anyhow::Context;
use hanzo_engine::{AudioInput, SpeechModelBuilder, TranscriptionRequest};

fn main() -> anyhow::Result<()> {
    let audio = AudioInput::from_path(std::env::args().nth(1).context("name an audio file")?);
    let model = SpeechModelBuilder::new("openai/whisper-tiny").build_blocking()?;
    print!("{}", model.transcribe(TranscriptionRequest::new(audio).with_timestamps(true))?.to_srt());
    Ok(())
}
