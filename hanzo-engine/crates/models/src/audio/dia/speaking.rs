//! Drawing Dia's codes: the guidance, the channels' delays, and the end.

use hanzo_engine_backend::Backend;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, FinishReason, Result, SpeechRequest};
use hanzo_engine_cpu::Isa;
use hanzo_engine_layers::{CancelCheck, top_k_indices};
use hanzo_engine_media::Speech;
use hanzo_engine_sampler::Sampler;

use super::{Codes, Dia, DiaConfig};
use crate::pipeline::SpeechSynthesizer;

/// Chooses one channel's code.
struct Chooser {
    sampler: Sampler,
    guidance: f32,
    top_k: usize,
    end: usize,
}

impl SpeechSynthesizer for Dia {
    /// The codes of each frame, with the delays undone.
    fn generate_codes(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<(Vec<Vec<u32>>, FinishReason)> {
        let DiaConfig {
            decoder,
            codes: Codes { delay_pattern: delays, eos_token_id: end, pad_token_id, bos_token_id, .. },
            ..
        } = &self.design;
        let (text, mut chooser, vocab_size) =
            (self.design.bytes_of(&request.text)?, self.design.chooser(request), decoder.vocab_size.0);
        let (lag, codec) = (delays.iter().copied().max().unwrap_or(0), &self.codec.config);
        let asked = request.max_seconds.map(|seconds| {
            (seconds * codec.sampling_rate.0 as f64 / codec.hop_length() as f64).ceil() as usize
        });
        let most = asked.unwrap_or(usize::MAX).min(decoder.max_position_embeddings.0 - lag - 2);

        let mut sources = vec![self.read(&text, backend, still_wanted)?];
        if chooser.guidance > 1.0 {
            sources.push(self.read(&vec![0; text.len()], backend, still_wanted)?);
        }
        let mut draft = self.decoder.begin(&sources, most + lag + 1, backend)?;
        // Frame `n` has its code for a channel in row `1 + n + delay`.
        let (mut rows, mut frames, mut finish_reason) =
            (vec![vec![*bos_token_id; delays.len()]], most, FinishReason::Length);
        while rows.len() <= frames + lag {
            still_wanted()?;
            let last = Vec::from_iter(
                rows[rows.len() - 1]
                    .iter()
                    .enumerate()
                    .map(|(channel, code)| (channel * vocab_size) as u32 + code),
            );
            let input = backend.weighted_sum(self.codes.embed(&last), vec![1.0; last.len()], last.len());
            let logits =
                backend.download(self.head.forward(self.decoder.advance(&mut draft, input, backend)?))?;
            let (logits, mut row) = (Vec::from_iter(logits.chunks(vocab_size)), Vec::new());
            for (channel, delay) in delays.iter().enumerate() {
                row.push(match (rows.len() - 1).checked_sub(*delay) {
                    None => *bos_token_id,
                    Some(frame) if frame == frames => *end,
                    Some(frame) if frame > frames => *pad_token_id,
                    Some(frame) => {
                        let code = chooser.choose(
                            logits[channel],
                            logits.get(delays.len() + channel).copied(),
                            channel == 0,
                        )?;
                        if code == *end {
                            (frames, finish_reason) = (frame, FinishReason::Stop);
                        }
                        code
                    }
                });
            }
            request.progress.report(rows.len(), most + lag);
            rows.push(row);
        }
        let frame = |frame: usize| {
            delays.iter().enumerate().map(|(channel, delay)| rows[1 + frame + delay][channel]).collect()
        };
        Ok(((0..frames).map(frame).collect(), finish_reason))
    }

    fn synthesize(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Speech> {
        let (frames, finish_reason) = self.generate_codes(request, backend, still_wanted)?;
        let sample_rate = self.codec.config.sampling_rate.0 as u32;
        Ok(Speech::new(self.codec.decode(&frames, backend, still_wanted)?, sample_rate, finish_reason))
    }
}

impl DiaConfig {
    fn bytes_of(&self, text: &str) -> Result<Vec<u32>> {
        let (text, limit) = (text.trim(), self.context_length());
        let speaker = if text.starts_with("[S1]") || text.starts_with("[S2]") { "" } else { "[S1] " };
        // A speaker's tag is four bytes, and one token.
        let start = &text[..text.floor_char_boundary(4 * (limit + 1))];
        match self.tokenizer.encode_plain(&format!("{speaker}{start}"))? {
            bytes if bytes.len() <= limit && start.len() == text.len() => Ok(bytes),
            _ => Err(Error::argument(
                "input",
                format!("this model speaks at most {limit} bytes of text at once; split it"),
            )),
        }
    }

    fn chooser(&self, request: &SpeechRequest) -> Chooser {
        let (defaults, seed) = (&self.defaults, request.seed);
        let temperature =
            request.temperature.or(Some(if defaults.do_sample { defaults.temperature } else { 0.0 }));
        let (top_k, top_p) =
            (request.top_k.unwrap_or(defaults.top_k), request.top_p.or(Some(defaults.top_p)));
        let sampler = Sampler::new(
            SamplingParams { temperature, top_k: Some(top_k), top_p, seed, ..SamplingParams::default() },
            Isa::best(),
            Vec::new(),
        );
        Chooser {
            sampler,
            guidance: request.guidance_scale.unwrap_or(defaults.guidance_scale),
            top_k,
            end: self.codes.eos_token_id as usize,
        }
    }
}

impl Chooser {
    /// `unguided` are the logits that follow a text of only padding.
    fn choose(&mut self, own: &[f32], unguided: Option<&[f32]>, may_end: bool) -> Result<u32> {
        let mut logits = own.to_vec();
        if let Some(unguided) = unguided {
            logits
                .iter_mut()
                .zip(unguided)
                .for_each(|(logit, other)| *logit += (*logit - other) * self.guidance);
            // Guidance only says which codes are in the running, as long as one of them can be spoken.
            let best = top_k_indices(&logits, self.top_k);
            if best.first().is_some_and(|&code| code < self.end + usize::from(may_end)) {
                logits.fill(f32::NEG_INFINITY);
                best.into_iter().for_each(|code| logits[code] = own[code]);
            }
        }
        // The speech ends only where that is the likeliest thing, and never by chance.
        if may_end && top_k_indices(&logits[..=self.end], 1) == [self.end] {
            return Ok(self.end as u32);
        }
        Ok(self.sampler.sample(&mut logits[..self.end], &[])?.0)
    }
}
