//! Transcribing and speaking. A long recording goes a window at a time, so other requests get turns in between.

use super::stream::Kind;
use super::{BlockingModel, Model};
use crate::media::sound::{RATE, Recording, resampled};
use crate::models::audio::dia::Dia;
use crate::models::audio::voxtral::transcription_prompt;
use crate::models::audio::whisper::{Heard, Whisper};
use crate::request::Sampling;
use crate::response::Word;
use crate::{
    AudioInput, Error, ModelKind, Result, Segment, Speech, SpeechRequest, Transcription,
    TranscriptionRequest, preprocess,
};

const MAX_MINUTES: usize = 12 * 60;
/// Models make up words for a window in which no sample is louder than this.
const SILENCE: f32 = 2e-4;
/// A chat model gives no times, so its windows end at the quietest moment of their last seconds.
const CHAT_WINDOW: usize = 30 * RATE;
const SEARCHED: usize = 5 * RATE;
const MOMENT: usize = RATE / 10;
/// Far more than anyone says in a window.
const CHAT_WINDOW_TOKENS: usize = 1024;

impl Model {
    /// Writes down a recording: an [`AudioInput`] or a [`TranscriptionRequest`].
    pub async fn transcribe(&self, request: impl Into<TranscriptionRequest>) -> Result<Transcription> {
        let mut request: TranscriptionRequest = request.into();
        self.check_transcription(&request)?;
        request.timestamps |= request.word_timestamps;
        let (audio, mut transcription) = (request.audio.clone(), Transcription::default());
        let mut recording = preprocess(move || Recording::open(&audio, MAX_MINUTES)).await??;
        loop {
            let (start, heard) = (recording.position() as f64 / RATE as f64, self.hear(recording, request));
            let (segments, words, len, language, settles_language);
            (recording, request, Heard { segments, words, len, language, settles_language }) = heard.await?;
            if len == 0 {
                let (text, language) =
                    (transcription.text.trim().into(), request.language.or(transcription.language));
                return Ok(Transcription { text, language, duration: start, ..transcription });
            }
            recording.skip(len);
            if settles_language {
                request.language = language;
            } else {
                transcription.language = transcription.language.or(language);
            }
            for segment in segments.into_iter().filter(|segment| !segment.text.trim().is_empty()) {
                transcription.text += &segment.text;
                transcription.segments.push(Segment {
                    start: start + segment.start,
                    end: start + segment.end,
                    text: segment.text.trim().into(),
                });
            }
            for word in words {
                transcription.words.push(Word { start: start + word.start, end: start + word.end, ..word });
            }
        }
    }

    /// Speaks a text or a [`SpeechRequest`]. Dropping the future stops it within a step.
    pub async fn generate_speech(&self, request: impl Into<SpeechRequest>) -> Result<Speech> {
        let (studio, request) = (self.studio(ModelKind::Speech, "speak")?, request.into());
        request.validate()?;
        studio.run(move |dia: &Dia, backend, still_wanted| dia.speak(&request, backend, still_wanted)).await
    }

    fn check_transcription(&self, request: &TranscriptionRequest) -> Result<()> {
        match self.kind() {
            ModelKind::Audio if request.prompt.is_some() => {
                Err(Error::argument("prompt", "only Whisper takes one; ask this model in a chat"))
            }
            ModelKind::Audio if request.translates => {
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
        mut recording: Recording,
        mut request: TranscriptionRequest,
    ) -> Result<(Recording, TranscriptionRequest, Heard)> {
        if let Ok(studio) = self.studio(ModelKind::Transcription, "transcribe") {
            let job = studio.run(move |whisper: &Whisper, backend, still_wanted| {
                // Only its times say where the next window should start.
                request.timestamps |= recording.peek(whisper.window() + 1)?.len() > whisper.window();
                let samples = recording.peek(whisper.window())?;
                let heard = silence(samples)
                    .map_or_else(|| whisper.listen(samples, &request, backend, still_wanted), Ok)?;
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
        let sampling = Sampling {
            temperature,
            top_k: Some(0),
            top_p: Some(1.0),
            seed: Some(request.seed),
            max_tokens,
            ..Sampling::default()
        };
        let window = (
            transcription_prompt(request.language.as_deref()),
            AudioInput::from_samples(samples, RATE as u32),
            sampling,
        );
        let admit = |model: &Self, (text, audio, sampling): (String, _, _)| {
            model.admit(model.stepper()?.preparer.hearing(&text, audio, sampling)?)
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
            Heard {
                segments: vec![Segment { start: 0.0, end: len as f64 / RATE as f64, text }],
                ..Heard::nothing(len)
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

impl Speech {
    /// The same sound at another rate, from 1,000 to 768,000 Hz.
    pub fn resampled(&self, sample_rate: u32) -> Result<Self> {
        let samples = resampled(&self.samples, self.sample_rate as usize, sample_rate as usize)?;
        Ok(Self { samples, sample_rate, finish_reason: self.finish_reason })
    }
}

fn silence(samples: &[f32]) -> Option<Heard> {
    samples.iter().all(|sample| sample.abs() < SILENCE).then(|| Heard::nothing(samples.len()))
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
