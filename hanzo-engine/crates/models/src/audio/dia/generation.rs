//! Dia's generation loop.
//!
//! Channels are delayed against each other: step `s` writes frame `s - delay` of each. A channel is BOS until its delay
//! has passed. Only the first channel may end the speech, and each other one then writes EOS for that frame and padding
//! after it. With classifier-free guidance, a second sequence attends to a text of only padding.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, FinishReason, Result, SpeechRequest};
use hanzo_engine_cpu::Isa;
use hanzo_engine_layers::{CancelCheck, EncoderMask, axial_rope_table, top_k_indices};
use hanzo_engine_media::Speech;
use hanzo_engine_sampler::Sampler;

use super::{ChannelConfig, Dia, DiaConfig};
use crate::audio::encoder_decoder::DecoderState;
use crate::pipeline::SpeechSynthesizer;

const TEXT_PAD_TOKEN: u32 = 0;
/// A speaker's tag is this many bytes, and one token.
const MAX_BYTES_PER_TOKEN: usize = 4;

impl SpeechSynthesizer for Dia {
    fn generate_codes(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<(Vec<Vec<u32>>, FinishReason)> {
        let ChannelConfig { ref delay_pattern, eos_token_id, pad_token_id, bos_token_id } =
            self.config.channels;
        let num_channels = delay_pattern.len();
        let max_delay = delay_pattern.iter().copied().max().unwrap_or(0);
        let max_frames = self.max_frames(request, max_delay);
        let text = self.tokenize(&request.text)?;
        let mut sampler = CodeSampler::new(&self.config, request);

        let mut encoder_outputs = vec![self.encode(&text, backend, check_cancelled)?];
        if sampler.guidance_scale > 1.0 {
            encoder_outputs.push(self.encode(&vec![TEXT_PAD_TOKEN; text.len()], backend, check_cancelled)?);
        }
        let mut state = self.decoder.new_state(&encoder_outputs, max_frames + max_delay + 1, backend)?;

        let bos_codes = vec![bos_token_id; num_channels];
        let mut steps: Vec<Vec<u32>> = Vec::new();
        let mut num_frames = max_frames;
        let mut finish_reason = FinishReason::Length;
        while steps.len() < num_frames + max_delay {
            check_cancelled()?;
            let logits = self.forward(&mut state, steps.last().unwrap_or(&bos_codes), backend)?;
            let logits = Vec::from_iter(logits.chunks(self.config.decoder.vocab_size.0));
            let (conditional, unconditional) = logits.split_at(num_channels);
            let mut codes = Vec::new();
            for (channel, &delay) in delay_pattern.iter().enumerate() {
                let code = match steps.len().checked_sub(delay) {
                    None => bos_token_id,
                    Some(frame) if frame == num_frames => eos_token_id,
                    Some(frame) if frame > num_frames => pad_token_id,
                    Some(frame) => {
                        let code = sampler.sample(
                            conditional[channel],
                            unconditional.get(channel).copied(),
                            channel == 0,
                        )?;
                        if code == eos_token_id {
                            num_frames = frame;
                            finish_reason = FinishReason::Stop;
                        }
                        code
                    }
                };
                codes.push(code);
            }
            steps.push(codes);
            request.progress.report(steps.len(), max_frames + max_delay);
        }

        let undelayed = |frame: usize| {
            delay_pattern.iter().enumerate().map(|(channel, delay)| steps[frame + delay][channel]).collect()
        };
        Ok(((0..num_frames).map(undelayed).collect(), finish_reason))
    }

    fn synthesize(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Speech> {
        let (frames, finish_reason) = self.generate_codes(request, backend, check_cancelled)?;
        let samples = self.codec.decode(&frames, backend, check_cancelled)?;
        Ok(Speech::new(samples, self.codec.config.sampling_rate.0 as u32, finish_reason))
    }
}

impl Dia {
    /// The frames in the request's `max_seconds`, or as many as fit the decoder's positions with BOS, EOS and the delays.
    fn max_frames(&self, request: &SpeechRequest, max_delay: usize) -> usize {
        let limit = self.config.decoder.max_position_embeddings.0 - max_delay - 2;
        let Some(seconds) = request.max_seconds else { return limit };
        let codec = &self.codec.config;
        limit.min((seconds * codec.sampling_rate.0 as f64 / codec.hop_length() as f64).ceil() as usize)
    }

    /// A text that starts with no speaker's tag is given the first speaker's.
    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let text = text.trim();
        let limit = self.config.max_text_tokens();
        let too_long = || {
            Error::argument(
                "input",
                format!("this model speaks at most {limit} bytes of text at once; split it"),
            )
        };
        if text.len() > MAX_BYTES_PER_TOKEN * limit {
            return Err(too_long());
        }
        let speaker = if text.starts_with("[S1]") || text.starts_with("[S2]") { "" } else { "[S1] " };
        let tokens = self.config.tokenizer.encode_plain(&format!("{speaker}{text}"))?;
        if tokens.len() > limit {
            return Err(too_long());
        }
        Ok(tokens)
    }

    fn encode(&self, text: &[u32], backend: &dyn Backend, check_cancelled: CancelCheck) -> Result<Tensor<2>> {
        let positions = (0..text.len()).map(|position| [position]);
        let rope_table = axial_rope_table(positions, [&self.config.encoder.rope_frequencies()], backend);
        let x = self.text_embedding.embed(text);
        let x = self.encoder.forward(x, EncoderMask::Full, Some(&rope_table), backend, check_cancelled)?;
        Ok(self.encoder_norm.forward(x, backend))
    }

    /// Feeds one step's codes to the decoder. Returns the next step's logits, by sequence and then by channel.
    fn forward(&self, state: &mut DecoderState, codes: &[u32], backend: &dyn Backend) -> Result<Vec<f32>> {
        let vocab_size = self.config.decoder.vocab_size.0;
        let ids = Vec::from_iter(
            codes.iter().enumerate().map(|(channel, code)| (channel * vocab_size) as u32 + code),
        );
        let embedding = backend.sum_rows(self.code_embedding.embed(&ids), 1.0, ids.len());
        let hidden = self.decoder.forward(state, embedding, backend)?;
        backend.download(self.lm_head.forward(hidden))
    }
}

/// Samples the code of one channel at one step.
struct CodeSampler {
    sampler: Sampler,
    guidance_scale: f32,
    top_k: usize,
    /// The codes below this one are the codec's.
    eos: usize,
}

impl CodeSampler {
    fn new(config: &DiaConfig, request: &SpeechRequest) -> Self {
        let defaults = &config.generation;
        let default_temperature = if defaults.do_sample { defaults.temperature } else { 0.0 };
        let top_k = request.top_k.unwrap_or(defaults.top_k);
        let params = SamplingParams {
            temperature: Some(request.temperature.unwrap_or(default_temperature)),
            top_k: Some(top_k),
            top_p: Some(request.top_p.unwrap_or(defaults.top_p)),
            seed: request.seed,
            ..SamplingParams::default()
        };
        Self {
            sampler: Sampler::new(params, Isa::best(), Vec::new()),
            guidance_scale: request.guidance_scale.unwrap_or(defaults.guidance_scale),
            top_k,
            eos: config.channels.eos_token_id as usize,
        }
    }

    fn sample(&mut self, conditional: &[f32], unconditional: Option<&[f32]>, may_end: bool) -> Result<u32> {
        let mut logits = conditional.to_vec();
        if let Some(unconditional) = unconditional {
            for (logit, unconditional) in logits.iter_mut().zip(unconditional) {
                *logit += (*logit - unconditional) * self.guidance_scale;
            }
            // Guidance only picks the candidates, which keep their conditional logits, provided that one is allowed.
            let candidates = top_k_indices(&logits, self.top_k);
            let num_allowed = self.eos + usize::from(may_end);
            if candidates.first().is_some_and(|&code| code < num_allowed) {
                logits.fill(f32::NEG_INFINITY);
                for code in candidates {
                    logits[code] = conditional[code];
                }
            }
        }
        // The speech ends only where EOS is the likeliest code, and never by chance.
        if may_end && top_k_indices(&logits[..=self.eos], 1) == [self.eos] {
            return Ok(self.eos as u32);
        }
        let (code, _) = self.sampler.sample(&mut logits[..self.eos])?;
        Ok(code)
    }
}
