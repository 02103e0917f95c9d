//! Speech to text and text to speech.
//!
//! A recording is decoded and transcribed a window at a time, so its length takes no memory, and other requests get
//! turns in between. A transcription pipeline takes each window as a job, and a chat model as a completion.

use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{
    AudioInput, Error, ModelKind, Result, SpeechRequest, TranscriptionRequest, preprocess,
};
use hanzo_engine_media::sound::{AudioReader, SAMPLE_RATE};
use hanzo_engine_media::{Segment, Speech, Transcription};
use hanzo_engine_models::multimodal::{TranscriptionAnswer, TranscriptionPrompt};
use hanzo_engine_models::pipeline::{Pipeline, WindowTranscript};

use super::stream::Kind;
use crate::{BlockingModel, Model};

const TRANSCRIBE: &str = "transcribe";
const SPEAK: &str = "speak";
const MAX_MINUTES: usize = 12 * 60;
/// A window with no sample as loud as this is skipped, since models make up words for silence.
const SILENCE_THRESHOLD: f32 = 2e-4;

/// The most samples that a chat model is given at once.
const CHAT_WINDOW_SAMPLES: usize = 30 * SAMPLE_RATE;
/// Far more than anyone says in a window.
const CHAT_WINDOW_MAX_TOKENS: usize = 1024;
/// Unless the model says where a window should end, it ends at a pause, which is looked for in this many last samples.
const PAUSE_SEARCH_SAMPLES: usize = 5 * SAMPLE_RATE;
const PAUSE_SAMPLES: usize = SAMPLE_RATE / 10;

/// A transcription in progress. It moves to the thread that reads each window, and back.
struct TranscriptionJob {
    reader: AudioReader,
    request: TranscriptionRequest,
}

impl Model {
    /// Transcribes a recording: an [`AudioInput`] or a [`TranscriptionRequest`].
    pub async fn transcribe(&self, request: impl Into<TranscriptionRequest>) -> Result<Transcription> {
        let mut request: TranscriptionRequest = request.into();
        self.check_transcription(&request)?;
        request.timestamps |= request.word_timestamps;
        let audio = request.audio.clone();
        let reader = preprocess(move || AudioReader::open(&audio, MAX_MINUTES)).await??;

        let mut job = TranscriptionJob { reader, request };
        let mut transcription = Transcription::default();
        loop {
            let window;
            (job, window) = if self.kind() == ModelKind::Transcription {
                self.next_window_by_pipeline(job).await?
            } else {
                self.next_window_by_completion(job).await?
            };
            if window.consumed_samples == 0 {
                break;
            }
            let window_start = seconds(job.reader.position());
            job.reader.skip(window.consumed_samples);
            if window.settles_language {
                job.request.language = window.language.clone();
            } else if transcription.language.is_none() {
                transcription.language = window.language.clone();
            }
            append_window(&mut transcription, window, window_start);
        }
        transcription.text = transcription.text.trim().into();
        transcription.language = job.request.language.or(transcription.language);
        transcription.duration = seconds(job.reader.position());
        Ok(transcription)
    }

    /// Speaks a text or a [`SpeechRequest`]. Dropping the future stops it within a step.
    pub async fn generate_speech(&self, request: impl Into<SpeechRequest>) -> Result<Speech> {
        let worker = self.pipeline(ModelKind::Speech, SPEAK)?;
        let request = request.into();
        request.validate()?;
        let kind = self.kind();
        let job = worker.run(move |pipeline, backend, check_cancelled| match pipeline {
            Pipeline::Speech(synthesizer) => synthesizer.synthesize(&request, backend, check_cancelled),
            _ => Err(kind.cannot(SPEAK)),
        });
        job.await
    }

    fn check_transcription(&self, request: &TranscriptionRequest) -> Result<()> {
        match self.kind() {
            ModelKind::Audio if request.translate => {
                Err(self.kind().cannot("translate a recording but in a chat"))
            }
            ModelKind::Audio if request.word_timestamps => Err(Error::argument(
                "word_timestamps",
                "this model cannot time words; Whisper and Parakeet can",
            )),
            ModelKind::Audio => {
                request.validate()?;
                (self.transcription_prompt()?.render)(request).map(drop)
            }
            kind if kind.transcribes() => request.validate(),
            kind => Err(kind.cannot(TRANSCRIBE)),
        }
    }

    fn transcription_prompt(&self) -> Result<TranscriptionPrompt> {
        let audio_modality = self.llm_engine()?.input_processor.multimodal.audio.as_ref();
        let prompt = audio_modality.and_then(|audio| audio.architecture.transcription_prompt);
        prompt.ok_or_else(|| self.kind().cannot(TRANSCRIBE))
    }

    /// Transcribes the next window on the pipeline's thread. At the end of the recording, it consumes no samples.
    async fn next_window_by_pipeline(
        &self,
        mut job: TranscriptionJob,
    ) -> Result<(TranscriptionJob, WindowTranscript)> {
        let worker = self.pipeline(ModelKind::Transcription, TRANSCRIBE)?;
        let kind = self.kind();
        let running = worker.run(move |pipeline, backend, check_cancelled| {
            let Pipeline::Transcription(transcriber) = pipeline else {
                return Err(kind.cannot(TRANSCRIBE));
            };
            transcriber.check_request(&job.request)?;
            let window_samples = transcriber.window_samples();
            // Only timestamps can say where the next window should start.
            let has_next_window = job.reader.peek(window_samples + 1)?.len() > window_samples;
            job.request.timestamps |= has_next_window;
            let samples = if transcriber.consumes_whole_windows() {
                up_to_a_pause(job.reader.peek(window_samples + 1)?, window_samples)
            } else {
                job.reader.peek(window_samples)?
            };
            let window = if is_silent(samples) {
                WindowTranscript::silent(samples.len())
            } else {
                transcriber.transcribe_window(samples, &job.request, backend, check_cancelled)?
            };
            Ok((job, window))
        });
        running.await
    }

    /// Transcribes the next window with a chat model. At the end of the recording, it consumes no samples.
    async fn next_window_by_completion(
        &self,
        mut job: TranscriptionJob,
    ) -> Result<(TranscriptionJob, WindowTranscript)> {
        let read_window = move || -> Result<_> {
            let samples =
                up_to_a_pause(job.reader.peek(CHAT_WINDOW_SAMPLES + 1)?, CHAT_WINDOW_SAMPLES).to_vec();
            Ok((job, samples))
        };
        let (job, samples) = preprocess(read_window).await??;
        let mut window = WindowTranscript::silent(samples.len());
        if !is_silent(&samples) {
            let end = seconds(samples.len());
            let answer = self.complete_transcription(samples, &job.request).await?;
            window.segments.push(Segment::new(0.0, end, format!(" {}", answer.text)));
            window.language = answer.language.filter(|_| !answer.text.is_empty()).map(String::from);
        }
        Ok((job, window))
    }

    /// Runs the model's own transcription prompt on one window.
    async fn complete_transcription(
        &self,
        samples: Vec<f32>,
        request: &TranscriptionRequest,
    ) -> Result<TranscriptionAnswer> {
        let TranscriptionPrompt { render, parse_answer } = self.transcription_prompt()?;
        let prompt = render(request)?;
        let audio = AudioInput::from_samples(samples, SAMPLE_RATE as u32);
        let sampling = SamplingParams {
            temperature: Some(request.temperature),
            top_k: Some(0),
            top_p: Some(1.0),
            seed: Some(request.seed),
            max_tokens: Some(CHAT_WINDOW_MAX_TOKENS),
            ..SamplingParams::default()
        };
        let admit = |model: &Self, (prompt, audio, sampling): (String, _, _)| {
            model.admit(model.llm_engine()?.input_processor.audio_completion(&prompt, audio, sampling)?)
        };
        let stream = self.submit(vec![(prompt, audio, sampling)], Kind::Completion, admit).await.remove(0)?;
        let response = stream.into_completion_response().await?;
        Ok(parse_answer(&response.choices[0].text))
    }
}

impl BlockingModel {
    /// See [`Model::transcribe`].
    pub fn transcribe(&self, request: impl Into<TranscriptionRequest>) -> Result<Transcription> {
        pollster::block_on(Model::transcribe(self, request))
    }

    /// See [`Model::generate_speech`].
    pub fn generate_speech(&self, request: impl Into<SpeechRequest>) -> Result<Speech> {
        pollster::block_on(Model::generate_speech(self, request))
    }
}

/// Adds the text, segments and words of a window that starts `window_start` seconds into the recording.
fn append_window(transcription: &mut Transcription, window: WindowTranscript, window_start: f64) {
    for mut segment in window.segments.into_iter().filter(|segment| !segment.text.trim().is_empty()) {
        transcription.text += &segment.text;
        segment.text = segment.text.trim().into();
        segment.start += window_start;
        segment.end += window_start;
        if let Some(decoding) = &mut segment.decoding {
            decoding.window_start = window_start;
        }
        transcription.segments.push(segment);
    }
    for mut word in window.words {
        word.start += window_start;
        word.end += window_start;
        transcription.words.push(word);
    }
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}

fn is_silent(samples: &[f32]) -> bool {
    samples.iter().all(|sample| sample.abs() < SILENCE_THRESHOLD)
}

/// If `samples` are more than a window, cuts them in the middle of the quietest moment near the window's end. Among
/// equally quiet moments, the latest is taken.
fn up_to_a_pause(samples: &[f32], window_samples: usize) -> &[f32] {
    if samples.len() <= window_samples {
        return samples;
    }
    let energy =
        |start: &usize| samples[*start..][..PAUSE_SAMPLES].iter().map(|sample| sample * sample).sum::<f32>();
    let starts = (window_samples - PAUSE_SEARCH_SAMPLES..window_samples).step_by(PAUSE_SAMPLES);
    let quietest = starts.rev().min_by(|a, b| energy(a).total_cmp(&energy(b)));
    &samples[..quietest.map_or(window_samples, |start| start + PAUSE_SAMPLES / 2)]
}
