//! From the samples of one window to its phrases and words.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result, TranscriptionRequest};
use hanzo_engine_cpu::Isa;
use hanzo_engine_layers::CancelCheck;
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_media::{Segment, Word};
use hanzo_engine_sampler::Sampler;

use super::Whisper;
use super::alignment::{Alignment, split_words};
use super::fallback::{Attempt, NO_SPEECH_THRESHOLD, decode_with_fallback, is_repetitive};
use super::rules::{Phrase, log_sum_exp};
use crate::audio::HOP;
use crate::audio::translator::DecoderState;
use crate::pipeline::{Transcriber, WindowTranscript};

/// The samples from one timestamp token to the next, and from one row of the encoder's output to the next.
const TICK: usize = 2 * HOP;
/// A language that is detected with more than this probability holds for the rest of the recording.
const LANGUAGE_THRESHOLD: f32 = 0.5;

/// One request's work on one window.
struct Decoding<'a> {
    model: &'a Whisper,
    request: &'a TranscriptionRequest,
    backend: &'a dyn Backend,
    still_wanted: CancelCheck<'a>,
}

/// An encoded window, with what the decoder makes of it before any text.
struct Window {
    encoded: Tensor<2>,
    draft: DecoderState,
    no_speech_probability: f32,
    language: String,
    language_probability: f32,
}

impl Transcriber for Whisper {
    /// The most samples that it hears at once.
    fn window_samples(&self) -> usize {
        self.design.shape.window()
    }

    /// Transcribes up to a [window](Self::window) of samples.
    fn transcribe_window(
        &self,
        samples: &[f32],
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<WindowTranscript> {
        Decoding { model: self, request, backend, still_wanted }.run(samples)
    }
}

impl Decoding<'_> {
    fn run(&self, samples: &[f32]) -> Result<WindowTranscript> {
        let design = &self.model.design;
        if self.request.word_timestamps {
            design.alignment_heads()?;
        }
        let mut window = self.encode(design.mel.frames(samples, self.model.window_samples()))?;
        let prompt = self.prompt(&window.language)?;
        let may_be_noise = window.no_speech_probability > NO_SPEECH_THRESHOLD;
        if may_be_noise && self.is_noise(samples, &mut window)? {
            return Ok(WindowTranscript::silent(samples.len()));
        }
        let Some(attempt) = self.decode(&mut window, &prompt, self.request.timestamps)? else {
            return Ok(WindowTranscript::silent(samples.len()));
        };

        let (phrases, next) = design.rules.phrases(&attempt.tokens);
        let samples_at =
            |time: Option<usize>| time.map_or(samples.len(), |time| (time * TICK).min(samples.len()));
        let segment = |phrase: &Phrase| {
            Segment::new(
                seconds(samples_at(Some(phrase.start))),
                seconds(samples_at(phrase.end)),
                self.text_of(&attempt.tokens[phrase.tokens.clone()]),
            )
        };
        let segments = Vec::from_iter(phrases.iter().map(segment));
        if segments.iter().all(|segment| segment.text.trim().is_empty()) {
            return Ok(WindowTranscript::silent(samples_at(next)));
        }
        let mut words = Vec::new();
        if self.request.word_timestamps {
            let ends = self.token_ends(&mut window, &prompt, &attempt.tokens, samples.len())?;
            let language = if self.request.translate { "en" } else { &window.language };
            for phrase in &phrases {
                words.extend(self.words_of(phrase, &attempt.tokens, &ends, language));
            }
        }
        Ok(WindowTranscript {
            segments,
            words,
            consumed_samples: samples_at(next),
            settles_language: !may_be_noise && window.language_probability > LANGUAGE_THRESHOLD,
            language: Some(window.language),
        })
    }

    fn encode(&self, frames: Vec<f32>) -> Result<Window> {
        let Whisper { design, ear, decoder, .. } = self.model;
        let encoded = ear.forward(frames, self.backend, self.still_wanted)?;
        let mut draft =
            decoder.begin(std::slice::from_ref(&encoded), design.context_length(), self.backend)?;
        let logits = self.advance(&mut draft, &[design.rules.start])?;
        let (language, language_probability) = match &self.request.language {
            Some(language) => (language.as_str(), 1.0),
            None => design.rules.detect_language(&logits),
        };
        Ok(Window {
            encoded,
            draft,
            no_speech_probability: design.rules.no_speech_probability(&logits),
            language: language.into(),
            language_probability,
        })
    }

    /// Whisper's no-speech test, under the conditions in which it tells noise from speech best.
    ///
    /// A short window is otherwise padded with silence, as in transformers, but noise that stops dead reads as a
    /// confident "you". So here the spectrogram is padded with zeros, as in OpenAI's code and faster-whisper. The
    /// user's prompt and timestamps are left out, since both lend confidence to invented text.
    fn is_noise(&self, samples: &[f32], window: &mut Window) -> Result<bool> {
        let (design, window_len) = (&self.model.design, self.model.window_samples());
        let mut zero_padded;
        let window = if samples.len() < window_len {
            let mut frames = design.mel.frames(samples, window_len);
            frames[samples.len() / HOP * design.shape.bands..].fill(0.0);
            zero_padded = self.encode(frames)?;
            &mut zero_padded
        } else {
            window
        };
        if window.no_speech_probability <= NO_SPEECH_THRESHOLD {
            return Ok(false);
        }
        let mut prompt = vec![design.rules.start];
        prompt.extend(design.rules.instructions(&window.language, self.request, false)?);
        Ok(self.decode(window, &prompt, false)?.is_none())
    }

    fn prompt(&self, language: &str) -> Result<Vec<u32>> {
        let design = &self.model.design;
        let mut prompt = Vec::new();
        if let Some(text) = &self.request.prompt {
            prompt.push(
                design.rules.earlier.ok_or_else(|| Error::argument("prompt", "this model takes none"))?,
            );
            let tokens = design.tokenizer.encode_plain(&format!(" {}", text.trim()))?;
            prompt.extend(&tokens[tokens.len().saturating_sub(design.context_length() / 2 - 1)..]);
        }
        prompt.push(design.rules.start);
        prompt.extend(design.rules.instructions(language, self.request, self.request.timestamps)?);
        Ok(prompt)
    }

    /// Returns `None` if the window holds no speech.
    fn decode(&self, window: &mut Window, prompt: &[u32], is_timed: bool) -> Result<Option<Attempt>> {
        decode_with_fallback(self.request.temperature, window.no_speech_probability, |retry, temperature| {
            let sampling = SamplingParams {
                temperature: Some(temperature),
                top_k: Some(0),
                top_p: Some(1.0),
                seed: Some(self.request.seed.wrapping_add(retry)),
                ..SamplingParams::default()
            };
            self.attempt(&mut window.draft, prompt, is_timed, sampling)
        })
    }

    fn attempt(
        &self,
        draft: &mut DecoderState,
        prompt: &[u32],
        is_timed: bool,
        sampling: SamplingParams,
    ) -> Result<Attempt> {
        let (rules, context_length) = (&self.model.design.rules, self.model.design.context_length());
        let mut sampler = Sampler::new(sampling, Isa::best(), Vec::new());
        let mut unread = prompt.to_vec();
        let mut tokens = Vec::new();
        let mut logprob = 0.0;
        let mut is_finished = false;
        draft.len = 0;
        while draft.len + unread.len() < context_length {
            (self.still_wanted)()?;
            let mut logits = self.advance(draft, &unread)?;
            rules.restrict(&mut logits, &tokens, is_timed);
            let (token, _) = sampler.sample(&mut logits.clone(), &[])?;
            logprob += logits[token as usize] - log_sum_exp(&logits);
            if token == rules.end {
                is_finished = true;
                break;
            }
            tokens.push(token);
            unread = vec![token];
            // OpenAI's code stops every attempt here. Dense speech needs more, but a loop does not.
            if tokens.len() == context_length / 2 && is_repetitive(&self.text_of(&tokens)) {
                break;
            }
        }
        let mean_logprob = logprob / (tokens.len() + 1) as f32;
        Ok(Attempt { text: self.text_of(&tokens), tokens, mean_logprob, is_finished })
    }

    /// The time in seconds at which each of `tokens` ends, from one more pass of the decoder over them all.
    fn token_ends(
        &self,
        window: &mut Window,
        prompt: &[u32],
        tokens: &[u32],
        samples: usize,
    ) -> Result<Vec<f64>> {
        let Whisper { design, decoder, .. } = self.model;
        let heads = design.alignment_heads()?;
        let mut cross_inputs = Vec::new();
        window.draft.len = 0;
        let rows = self.embed(&[prompt, tokens].concat(), 0);
        decoder.advance_observed(&mut window.draft, rows, self.backend, |input| {
            cross_inputs.push(input.clone())
        })?;

        let frames = (samples.div_ceil(HOP) / 2).max(1);
        let mut alignment = Alignment::new(tokens.len(), frames, design.config.median_filter_width);
        for (index, (layer, input)) in decoder.layers.iter().zip(cross_inputs).enumerate() {
            let own_heads =
                Vec::from_iter(heads.iter().filter(|[own, _]| *own == index).map(|[_, head]| head));
            if own_heads.is_empty() {
                continue;
            }
            (self.still_wanted)()?;
            let input = input.narrow(0, prompt.len(), tokens.len());
            let projections = layer.cross.queries_and_keys(input, window.encoded.clone(), self.backend);
            for head in own_heads {
                let dim = decoder.heads.head_dim;
                let [queries, keys] = projections.clone().map(|all| all.narrow(1, head * dim, dim));
                let logits = queries.matmul(keys.transpose()) * layer.cross.scoring.scale;
                alignment.add_head(&self.backend.download(logits)?);
            }
        }
        // A token's row predicts the next token, so it starts where its own token ends.
        Ok(alignment.first_frames().into_iter().map(|frame| seconds(frame * TICK)).collect())
    }

    /// `ends` has the time at which each of the window's `tokens` ends.
    fn words_of(&self, phrase: &Phrase, tokens: &[u32], ends: &[f64], language: &str) -> Vec<Word> {
        let design = &self.model.design;
        let places = Vec::from_iter(phrase.tokens.clone().filter(|&place| tokens[place] < design.rules.end));
        let bytes = Vec::from_iter(places.iter().map(|&place| design.tokenizer.bytes(tokens[place])));
        let timed = split_words(&bytes, language).into_iter().map(|(text, range)| {
            Word::new(
                places[range.start].checked_sub(1).map_or(0.0, |before| ends[before]),
                ends[places[range.end - 1]],
                text,
            )
        });
        timed.collect()
    }

    fn text_of(&self, tokens: &[u32]) -> String {
        let design = &self.model.design;
        let text_tokens = tokens.iter().filter(|&&token| token < design.rules.end);
        let bytes = Vec::from_iter(text_tokens.flat_map(|&token| design.tokenizer.bytes(token)).copied());
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn embed(&self, tokens: &[u32], first_position: usize) -> Tensor<2> {
        self.model.embedding.embed(tokens)
            + self.model.positions.clone().narrow(0, first_position, tokens.len())
    }

    /// Returns the logits that follow `tokens`.
    fn advance(&self, draft: &mut DecoderState, tokens: &[u32]) -> Result<Vec<f32>> {
        let rows = self.embed(tokens, draft.len);
        let hidden = self.model.decoder.advance(draft, rows, self.backend)?;
        self.backend.download(self.model.embedding.forward(hidden))
    }
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}
