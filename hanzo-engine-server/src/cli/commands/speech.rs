//! `transcribe` and `speak`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use hanzo_engine::{FinishReason, SpeechRequest, TranscriptionRequest};
use serde_json::json;

use super::{check_writable, note, save, show, step_counter};
use crate::cli::args::LoadArgs;
use crate::cli::attachment::recording;
use crate::cli::values::set;

#[derive(clap::Args)]
pub struct Transcribe {
    /// A WAV, MP3, FLAC, Ogg, WebM or M4A file, or its URL
    #[arg(short, long, value_name = "FILE")]
    audio: String,
    /// What to print
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    output_format: Format,
    /// The language that is spoken, such as en [default: detected]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// A text that might have come before, to guide the spelling and style of Whisper or Qwen3-ASR
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Have Whisper write in English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Have Whisper or Parakeet time each word; it needs --output-format json
    #[arg(long)]
    word_timestamps: bool,
    #[command(flatten)]
    load: LoadArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Srt,
    Vtt,
}

#[derive(clap::Args)]
pub struct Speak {
    #[arg(
        short,
        long,
        allow_hyphen_values = true,
        help = "The text; for Dia, [S1] and [S2] start each speaker's turn"
    )]
    prompt: String,
    /// The WAV file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The same seed and text give the same sound
    #[arg(long)]
    seed: Option<u64>,
    /// From 0, which takes the likeliest sounds, to 5 [default: the model's]
    #[arg(long)]
    temperature: Option<f64>,
    /// How strongly the text steers the sound, from 1 to 20 [default: the model's]
    #[arg(long, value_name = "SCALE")]
    guidance: Option<f32>,
    /// Stop after this long [default: the model's limit]
    #[arg(long, value_name = "SECONDS")]
    max_seconds: Option<f64>,
    #[command(flatten)]
    load: LoadArgs,
}

impl Transcribe {
    pub fn run(self) -> Result<()> {
        ensure!(
            !self.word_timestamps || self.output_format == Format::Json,
            "only JSON holds the times of words; add --output-format json"
        );
        let mut request = TranscriptionRequest::new(recording(&self.audio))
            .with_timestamps(self.output_format != Format::Text)
            .with_word_timestamps(self.word_timestamps)
            .with_translation(self.translate);
        request = set(request, self.language, TranscriptionRequest::with_language);
        request = set(request, self.prompt, TranscriptionRequest::with_prompt);
        let heard = self.load.builder()?.build_blocking()?.transcribe(request)?;
        Ok(show(&match self.output_format {
            Format::Text => heard.text + "\n",
            Format::Json => format!("{}\n", json!(heard)),
            Format::Srt => heard.to_srt(),
            Format::Vtt => heard.to_vtt(),
        })?)
    }
}

impl Speak {
    pub fn run(self) -> Result<()> {
        let is_wav = self.output.extension().is_none_or(|kind| kind.eq_ignore_ascii_case("wav"));
        ensure!(is_wav, "speech is written as WAV, so --output must end in .wav");
        check_writable(&self.output)?;
        let mut request =
            SpeechRequest::new(self.prompt).with_progress(step_counter(self.load.source.model.quiet));
        request = set(request, self.seed, SpeechRequest::with_seed);
        request = set(request, self.temperature, SpeechRequest::with_temperature);
        request = set(request, self.guidance, SpeechRequest::with_guidance);
        request = set(request, self.max_seconds, SpeechRequest::with_max_seconds);
        let speech = self.load.builder()?.build_blocking()?.generate_speech(request)?;
        if speech.finish_reason == FinishReason::Length {
            note("(the speech reached --max-seconds or the model's limit)");
        }
        save(&self.output, &speech.to_wav())
    }
}
