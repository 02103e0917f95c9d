//! Transcribing and speaking. A long recording goes a window at a time, so other requests get turns in between.

use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{
    AudioInput, Error, ModelKind, Result, SpeechRequest, TranscriptionRequest, preprocess,
};
use hanzo_engine_media::sound::{AudioReader, SAMPLE_RATE};
use hanzo_engine_media::{Segment, Speech, Transcription};
use hanzo_engine_models::pipeline::{Pipeline, WindowTranscript};

use super::stream::Kind;
use crate::{BlockingModel, Model};

const MAX_MINUTES: usize = 12 * 60;
/// Models make up words for a window in which no sample is louder than this.
const SILENCE: f32 = 2e-4;
/// A chat model gives no times, so its windows end at the quietest moment of their last seconds.
const CHAT_WINDOW: usize = 30 * SAMPLE_RATE;
const SEARCHED: usize = 5 * SAMPLE_RATE;
const MOMENT: usize = SAMPLE_RATE / 10;
/// Far more than anyone says in a window.
const CHAT_WINDOW_TOKENS: usize = 1024;

impl Model {
    /// Writes down a recording: an [`AudioInput`] or a [`TranscriptionRequest`].
    pub async fn transcribe(&self, request: impl Into<TranscriptionRequest>) -> Result<Transcription> {
        let mut request: TranscriptionRequest = request.into();
        self.check_transcription(&request)?;
        request.timestamps |= request.word_timestamps;
        let (audio, mut transcription) = (request.audio.clone(), Transcription::default());
        let mut recording = preprocess(move || AudioReader::open(&audio, MAX_MINUTES)).await??;
        loop {
            let (start, heard) =
                (recording.position() as f64 / SAMPLE_RATE as f64, self.hear(recording, request));
            let (segments, words, len, language, settles_language);
            (
                recording,
                request,
                WindowTranscript { segments, words, consumed_samples: len, language, settles_language },
            ) = heard.await?;
            if len == 0 {
                transcription.text = transcription.text.trim().into();
                transcription.language = request.language.or(transcription.language);
                transcription.duration = start;
                return Ok(transcription);
            }
            recording.skip(len);
            if settles_language {
                request.language = language;
            } else {
                transcription.language = transcription.language.or(language);
            }
            for segment in segments.into_iter().filter(|segment| !segment.text.trim().is_empty()) {
                transcription.text += &segment.text;
                transcription.segments.push(Segment::new(
                    start + segment.start,
                    start + segment.end,
                    segment.text.trim().into(),
                ));
            }
            for mut word in words {
                word.start += start;
                word.end += start;
                transcription.words.push(word);
            }
        }
    }

    /// Speaks a text or a [`SpeechRequest`]. Dropping the future stops it within a step.
    pub async fn generate_speech(&self, request: impl Into<SpeechRequest>) -> Result<Speech> {
        const TASK: &str = "speak";
        let worker = self.pipeline(ModelKind::Speech, TASK)?;
        let request = request.into();
        request.validate()?;
        let kind = self.kind();
        let job = worker.run(move |pipeline, backend, check_cancelled| match pipeline {
            Pipeline::Speech(synthesizer) => synthesizer.synthesize(&request, backend, check_cancelled),
            _ => Err(kind.cannot(TASK)),
        });
        job.await
    }

    fn check_transcription(&self, request: &TranscriptionRequest) -> Result<()> {
        match self.kind() {
            ModelKind::Audio if request.prompt.is_some() => {
                Err(Error::argument("prompt", "only Whisper takes one; ask this model in a chat"))
            }
            ModelKind::Audio if request.translate => {
                Err(self.kind().cannot("translate a recording but in a chat"))
            }
            ModelKind::Audio if request.word_timestamps => {
                Err(Error::argument("word_timestamps", "only Whisper times words"))
            }
            kind if kind.transcribes() => request.validate(),
            kind => Err(kind.cannot("transcribe")),
        }
    }

    /// The next window, which is empty at the end. It hands back what it is given.
    async fn hear(
        &self,
        mut recording: AudioReader,
        mut request: TranscriptionRequest,
    ) -> Result<(AudioReader, TranscriptionRequest, WindowTranscript)> {
        if let Ok(worker) = self.pipeline(ModelKind::Transcription, "transcribe") {
            let kind = self.kind();
            let job = worker.run(move |pipeline, backend, still_wanted| {
                let Pipeline::Transcription(transcriber) = pipeline else {
                    return Err(kind.cannot("transcribe"));
                };
                // Only its times say where the next window should start.
                request.timestamps |=
                    recording.peek(transcriber.window_samples() + 1)?.len() > transcriber.window_samples();
                let samples = recording.peek(transcriber.window_samples())?;
                let heard = silence(samples).map_or_else(
                    || transcriber.transcribe_window(samples, &request, backend, still_wanted),
                    Ok,
                )?;
                Ok((recording, request, heard))
            });
            return job.await;
        }
        let next_window = move || -> Result<_> {
            Ok((up_to_a_pause(recording.peek(CHAT_WINDOW + 1)?).to_vec(), recording))
        };
        let (samples, recording) = preprocess(next_window).await??;
        if let Some(heard) = silence(&samples) {
            return Ok((recording, request, heard));
        }
        let (len, temperature, max_tokens) =
            (samples.len(), Some(request.temperature), Some(CHAT_WINDOW_TOKENS));
        let sampling = SamplingParams {
            temperature,
            top_k: Some(0),
            top_p: Some(1.0),
            seed: Some(request.seed),
            max_tokens,
            ..SamplingParams::default()
        };
        let audio_encoder = self.llm_engine()?.input_processor.senses.audio.as_ref();
        let Some(transcription_prompt) =
            audio_encoder.and_then(|(architecture, _)| architecture.transcription_prompt)
        else {
            return Err(self.kind().cannot("transcribe"));
        };
        let window = (
            transcription_prompt(request.language.as_deref()),
            AudioInput::from_samples(samples, SAMPLE_RATE as u32),
            sampling,
        );
        let admit = |model: &Self, (text, audio, sampling): (String, _, _)| {
            model.admit(model.llm_engine()?.input_processor.hearing(&text, audio, sampling)?)
        };
        let answer = self
            .submit(vec![window], Kind::Completion, admit)
            .await
            .remove(0)?
            .into_completion_response()
            .await?;
        let text = format!(" {}", answer.choices[0].text.trim());
        Ok((
            recording,
            request,
            WindowTranscript {
                segments: vec![Segment::new(0.0, len as f64 / SAMPLE_RATE as f64, text)],
                ..WindowTranscript::silent(len)
            },
        ))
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

fn silence(samples: &[f32]) -> Option<WindowTranscript> {
    samples.iter().all(|sample| sample.abs() < SILENCE).then(|| WindowTranscript::silent(samples.len()))
}

fn up_to_a_pause(samples: &[f32]) -> &[f32] {
    if samples.len() <= CHAT_WINDOW {
        return samples;
    }
    let energy =
        |start: &usize| samples[*start..][..MOMENT].iter().map(|sample| sample * sample).sum::<f32>();
    let quietest = (CHAT_WINDOW - SEARCHED..CHAT_WINDOW)
        .step_by(MOMENT)
        .rev()
        .min_by(|a, b| energy(a).total_cmp(&energy(b)));
    &samples[..quietest.map_or(CHAT_WINDOW, |start| start + MOMENT / 2)]
}
