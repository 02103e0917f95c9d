//! Transcribes one window: encodes it, detects its language, tests it for noise, decodes it with the temperature
//! fallback, and divides the tokens into timed segments and words.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result, TranscriptionRequest};
use hanzo_engine_cpu::Isa;
use hanzo_engine_layers::CancelCheck;
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_media::{Segment, SegmentDecoding, Word};
use hanzo_engine_sampler::Sampler;

use super::Whisper;
use super::alignment::{Alignment, split_words};
use super::encoder::FRAMES_PER_POSITION;
use super::fallback::{
    Attempt, NO_SPEECH_THRESHOLD, Retry, compression_ratio, decode_with_fallback, is_repetitive,
};
use super::generation_config::{Phrase, Phrases, log_sum_exp};
use crate::audio::HOP_LENGTH;
use crate::audio::encoder_decoder::DecoderState;
use crate::pipeline::{Transcriber, WindowTranscript};

/// The samples from one position of the encoder's output to the next, and from one timestamp token to the next.
const SAMPLES_PER_POSITION: usize = FRAMES_PER_POSITION * HOP_LENGTH;
/// A language that is detected with more than this probability holds for the rest of the recording.
const LANGUAGE_THRESHOLD: f32 = 0.5;

impl Transcriber for Whisper {
    fn window_samples(&self) -> usize {
        self.config.encoder.window_samples()
    }

    fn transcribe_window(
        &self,
        samples: &[f32],
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<WindowTranscript> {
        WindowJob { model: self, request, backend, check_cancelled }.run(samples)
    }
}

/// One request's work on one window.
struct WindowJob<'a> {
    model: &'a Whisper,
    request: &'a TranscriptionRequest,
    backend: &'a dyn Backend,
    check_cancelled: CancelCheck<'a>,
}

/// An encoded window, with what the decoder makes of it before any text.
struct EncodedWindow {
    encoder_output: Tensor<2>,
    state: DecoderState,
    no_speech_probability: f32,
    language: String,
    language_probability: f32,
}

impl WindowJob<'_> {
    fn run(&self, samples: &[f32]) -> Result<WindowTranscript> {
        let config = &self.model.config;
        if self.request.word_timestamps {
            // Fails before any work is done.
            config.alignment_heads()?;
        }
        let mut window =
            self.encode(config.feature_extractor.log_mel(samples, self.model.window_samples()))?;
        let prompt = self.prompt(&window.language, self.request.timestamps)?;
        let may_be_noise = window.no_speech_probability > NO_SPEECH_THRESHOLD;
        if may_be_noise && self.is_noise(samples, &mut window)? {
            return Ok(WindowTranscript::silent(samples.len()));
        }
        let Some(Attempt { tokens, text, temperature, mean_logprob, .. }) = self.decode(&mut window)? else {
            return Ok(WindowTranscript::silent(samples.len()));
        };

        let Phrases { phrases, resume_at } = config.generation.split_phrases(&tokens);
        let sample_at = |timestamp: usize| (timestamp * SAMPLES_PER_POSITION).min(samples.len());
        let consumed_samples = resume_at.map_or(samples.len(), sample_at);
        let mut decoding = SegmentDecoding::default();
        decoding.temperature = temperature;
        decoding.avg_logprob = mean_logprob;
        decoding.compression_ratio = compression_ratio(&text);
        decoding.no_speech_prob = window.no_speech_probability;
        let mut segments = Vec::new();
        for phrase in &phrases {
            let start = seconds(sample_at(phrase.start));
            let end = seconds(phrase.end.map_or(samples.len(), sample_at));
            let phrase_tokens = tokens[phrase.tokens.clone()].iter().copied();
            decoding.tokens = phrase_tokens.filter(|&token| config.generation.is_text(token)).collect();
            let mut segment = Segment::new(start, end, self.detokenize(&decoding.tokens));
            segment.decoding = Some(decoding.clone());
            segments.push(segment);
        }
        if segments.iter().all(|segment| segment.text.trim().is_empty()) {
            return Ok(WindowTranscript::silent(consumed_samples));
        }

        let mut words = Vec::new();
        if self.request.word_timestamps {
            let end_times = self.token_end_times(&mut window, &prompt, &tokens, samples.len())?;
            let text_language = if self.request.translate { "en" } else { &window.language };
            for phrase in &phrases {
                words.extend(self.timed_words(phrase, &tokens, &end_times, text_language));
            }
        }
        Ok(WindowTranscript {
            segments,
            words,
            consumed_samples,
            settles_language: !may_be_noise && window.language_probability > LANGUAGE_THRESHOLD,
            language: Some(window.language),
        })
    }

    /// Runs the encoder, and the decoder on the start token alone.
    fn encode(&self, spectrogram: Vec<f32>) -> Result<EncodedWindow> {
        let Whisper { config, encoder, decoder, .. } = self.model;
        let generation = &config.generation;
        let encoder_output = encoder.forward(spectrogram, self.backend, self.check_cancelled)?;
        let mut state = decoder.new_state(
            std::slice::from_ref(&encoder_output),
            config.context_length(),
            self.backend,
        )?;
        let logits = self.forward(&mut state, &[generation.decoder_start_token_id])?;
        let (language, language_probability) =
            match self.request.language.as_ref().or(generation.default_language.as_ref()) {
                Some(language) => (language.as_str(), 1.0),
                None => generation.detect_language(&logits),
            };
        Ok(EncodedWindow {
            encoder_output,
            state,
            no_speech_probability: generation.no_speech_probability(&logits),
            language: language.into(),
            language_probability,
        })
    }

    /// Whisper's no-speech test, under the conditions in which it tells noise from speech best.
    ///
    /// A short window is otherwise padded with silence, as in transformers, but noise that stops dead reads as a
    /// confident "you". So here the spectrogram is padded with zeros, as in OpenAI's code and faster-whisper. The
    /// user's prompt and timestamps are left out, since both lend confidence to invented text.
    fn is_noise(&self, samples: &[f32], window: &mut EncodedWindow) -> Result<bool> {
        let config = &self.model.config;
        let window_samples = self.model.window_samples();
        let mut zero_padded;
        let window = if samples.len() < window_samples {
            let mut spectrogram = config.feature_extractor.log_mel(samples, window_samples);
            spectrogram[samples.len() / HOP_LENGTH * config.encoder.num_mel_bins..].fill(0.0);
            zero_padded = self.encode(spectrogram)?;
            &mut zero_padded
        } else {
            window
        };
        if window.no_speech_probability <= NO_SPEECH_THRESHOLD {
            return Ok(false);
        }
        let prompt = config.generation.start_tokens(&window.language, self.request.translate, false)?;
        let speech = decode_with_fallback(self.request.temperature, window.no_speech_probability, |retry| {
            self.generate(&mut window.state, &prompt, false, retry)
        })?;
        Ok(speech.is_none())
    }

    /// Returns `None` if the window holds no speech.
    ///
    /// After a loop, attempts have timestamps even if the request has none, as all do by default in OpenAI's code and
    /// faster-whisper. Timestamps keep the decoder's place in the audio. Without them, a draw that leaves the loop often
    /// ends there, and loses the speech that follows.
    fn decode(&self, window: &mut EncodedWindow) -> Result<Option<Attempt>> {
        let can_write_timestamps = self.model.config.generation.can_write_timestamps;
        decode_with_fallback(self.request.temperature, window.no_speech_probability, |retry| {
            let with_timestamps = self.request.timestamps || (retry.follows_loop && can_write_timestamps);
            let prompt = self.prompt(&window.language, with_timestamps)?;
            self.generate(&mut window.state, &prompt, with_timestamps, retry)
        })
    }

    /// The end of the user's prompt, in up to half of the context, and then the start tokens.
    fn prompt(&self, language: &str, with_timestamps: bool) -> Result<Vec<u32>> {
        let config = &self.model.config;
        let mut prompt = Vec::new();
        if let Some(text) = &self.request.prompt {
            let Some(prev_sot_token_id) = config.generation.prev_sot_token_id else {
                return Err(Error::argument("prompt", "this model takes none"));
            };
            let tokens = config.tokenizer.encode_plain(&format!(" {}", text.trim()))?;
            let max_tokens = config.context_length() / 2 - 1;
            prompt.push(prev_sot_token_id);
            prompt.extend(&tokens[tokens.len().saturating_sub(max_tokens)..]);
        }
        prompt.extend(config.generation.start_tokens(language, self.request.translate, with_timestamps)?);
        Ok(prompt)
    }

    /// Samples from `prompt` to EOS, or to the end of the context.
    fn generate(
        &self,
        state: &mut DecoderState,
        prompt: &[u32],
        with_timestamps: bool,
        retry: Retry,
    ) -> Result<Attempt> {
        let generation = &self.model.config.generation;
        let context_length = self.model.config.context_length();
        let params = SamplingParams {
            temperature: Some(retry.temperature),
            top_k: Some(0),
            top_p: Some(1.0),
            seed: Some(self.request.seed.wrapping_add(retry.index)),
            ..SamplingParams::default()
        };
        let mut sampler = Sampler::new(params, Isa::best(), Vec::new());
        let mut input = prompt.to_vec();
        let mut tokens = Vec::new();
        let mut sum_logprob = 0.0;
        let mut is_finished = false;
        state.rewind();
        while state.num_tokens() + input.len() < context_length {
            (self.check_cancelled)()?;
            let mut logits = self.forward(state, &input)?;
            generation.mask_logits(&mut logits, &tokens, with_timestamps);
            let (token, _) = sampler.sample(&mut logits.clone())?;
            sum_logprob += logits[token as usize] - log_sum_exp(&logits);
            if token == generation.eos_token_id {
                is_finished = true;
                break;
            }
            tokens.push(token);
            input = vec![token];
            // OpenAI's code stops every attempt here. Dense speech needs more, but a loop does not.
            if tokens.len() == context_length / 2 && is_repetitive(&self.detokenize(&tokens)) {
                break;
            }
        }
        let mean_logprob = sum_logprob / (tokens.len() + 1) as f32;
        Ok(Attempt {
            text: self.detokenize(&tokens),
            tokens,
            temperature: retry.temperature,
            mean_logprob,
            is_finished,
        })
    }

    /// The time in seconds at which each of `tokens` ends, from one more pass of the decoder over them all.
    fn token_end_times(
        &self,
        window: &mut EncodedWindow,
        prompt: &[u32],
        tokens: &[u32],
        num_samples: usize,
    ) -> Result<Vec<f64>> {
        let Whisper { config, decoder, .. } = self.model;
        let alignment_heads = config.alignment_heads()?;
        let mut cross_attention_inputs = Vec::new();
        window.state.rewind();
        let embeddings = self.embed(&[prompt, tokens].concat(), 0);
        decoder.forward_observed(&mut window.state, embeddings, self.backend, |input| {
            cross_attention_inputs.push(input.clone());
        })?;

        let num_positions = (num_samples.div_ceil(HOP_LENGTH) / FRAMES_PER_POSITION).max(1);
        let head_dim = decoder.heads.head_dim;
        let mut alignment = Alignment::new(tokens.len(), num_positions, config.decoder.median_filter_width);
        for (layer_index, (layer, input)) in decoder.layers.iter().zip(cross_attention_inputs).enumerate() {
            let heads = Vec::from_iter(
                alignment_heads.iter().filter(|[layer, _]| *layer == layer_index).map(|[_, head]| head),
            );
            if heads.is_empty() {
                continue;
            }
            (self.check_cancelled)()?;
            let attention = &layer.cross_attention;
            let input = input.narrow(0, prompt.len(), tokens.len());
            let queries_and_keys =
                attention.queries_and_keys(input, window.encoder_output.clone(), self.backend);
            for head in heads {
                let [queries, keys] =
                    queries_and_keys.clone().map(|all| all.narrow(1, head * head_dim, head_dim));
                let logits = queries.matmul(keys.transpose()) * attention.params.scale;
                alignment.add_head(&self.backend.download(logits)?);
            }
        }
        // A token's row predicts the next token, so it starts where its own token ends.
        Ok(alignment
            .first_frames()
            .into_iter()
            .map(|position| seconds(position * SAMPLES_PER_POSITION))
            .collect())
    }

    /// The words of one phrase. `end_times` has the time at which each of the window's `tokens` ends.
    fn timed_words(&self, phrase: &Phrase, tokens: &[u32], end_times: &[f64], language: &str) -> Vec<Word> {
        let config = &self.model.config;
        let text_indexes =
            Vec::from_iter(phrase.tokens.clone().filter(|&index| config.generation.is_text(tokens[index])));
        let token_bytes =
            Vec::from_iter(text_indexes.iter().map(|&index| config.tokenizer.token_bytes(tokens[index])));
        let mut words = Vec::new();
        for (text, range) in split_words(&token_bytes, language) {
            let first = text_indexes[range.start];
            let last = text_indexes[range.end - 1];
            let start = if first == 0 { 0.0 } else { end_times[first - 1] };
            words.push(Word::new(start, end_times[last], text));
        }
        words
    }

    /// The text of `tokens`, without special tokens and timestamps.
    fn detokenize(&self, tokens: &[u32]) -> String {
        let config = &self.model.config;
        let text_tokens = tokens.iter().filter(|&&token| config.generation.is_text(token));
        let bytes =
            Vec::from_iter(text_tokens.flat_map(|&token| config.tokenizer.token_bytes(token)).copied());
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn embed(&self, tokens: &[u32], first_position: usize) -> Tensor<2> {
        let positions = self.model.position_embedding.clone().narrow(0, first_position, tokens.len());
        self.model.token_embedding.embed(tokens) + positions
    }

    /// Feeds `tokens` to the decoder, and returns the logits that follow them.
    fn forward(&self, state: &mut DecoderState, tokens: &[u32]) -> Result<Vec<f32>> {
        let embeddings = self.embed(tokens, state.num_tokens());
        let hidden = self.model.decoder.forward(state, embeddings, self.backend)?;
        self.backend.download(self.model.token_embedding.forward(hidden))
    }
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}
