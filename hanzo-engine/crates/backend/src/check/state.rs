//! The checks of the operations that have a cache or a state.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use super::{Checker, EXACT, ROUNDED, noise, strided, vector};

/// So that the plain form, whose cache is F32, is the reference for every type of cache.
fn exact_in_fp8(seed: usize, len: usize) -> Vec<f32> {
    noise(seed, len)
        .into_iter()
        .map(|value| f32::from_bits(((value * 512.0).round() / 512.0).to_bits() & 0xfff0_0000))
        .collect()
}

impl Checker<'_> {
    pub(super) fn attention(&mut self) -> Result<()> {
        let pages: Vec<u32> = (0..60).rev().collect();
        let span = |start, len, ahead, first_page: usize| AttentionSpan {
            start,
            len,
            lookahead: ahead,
            block_table: &pages[first_page..],
        };
        let steps = [
            vec![span(0, 37, usize::MAX, 55)],
            vec![span(0, 700, 0, 0), span(37, 1, 0, 55), span(0, 50, 9, 50)],
            vec![span(700, 1, 0, 0)],
            vec![span(701, 3, 0, 0), span(38, 1, 0, 55)],
        ];
        for kind in [CacheType::F32, CacheType::F16, CacheType::F8E4M3] {
            let bound =
                if self.has_matrix_units && kind != CacheType::F32 { 2.0 * ROUNDED[0] } else { EXACT };
            for (heads, group, dim, window) in [(2, 4, 128, None), (3, 1, 72, Some(45)), (1, 7, 256, None)] {
                self.compare(format!("attention in {kind:?}, {heads}x{group} heads of {dim}"), bound, |b| {
                    let mut cache = b.new_kv_cache(kind, heads, dim);
                    let step = |(seed, spans): (usize, &Vec<AttentionSpan>)| {
                        // The second step moves the cache, which must keep what the first wrote.
                        let room = if seed == 0 { pages.len() } else { 2 * pages.len() };
                        cache.grow(room, room)?;
                        let tokens = spans.iter().map(|span| span.len).sum();
                        let [keys, values] = [1, 2].map(|part| {
                            b.upload(exact_in_fp8(3 * seed + part, tokens * heads * dim), heads * dim)
                        });
                        let qkv = [strided(b, 3 * seed, tokens, heads * group * dim), keys, values];
                        // The heads with a window have a cap and sinks too.
                        let scoring = AttentionParams {
                            scale: 2.0 / (dim as f32).sqrt(),
                            window,
                            soft_cap: window.map(|_| 1.5),
                        };
                        Ok(cache.write_and_attend(
                            spans,
                            qkv,
                            scoring,
                            window.map(|_| vector(b, 9, heads * group)),
                        ))
                    };
                    steps.iter().enumerate().map(step).collect()
                })?;
            }
        }
        self.compare("attention to what was written earlier".into(), EXACT, |b| {
            let (mut cache, heads, dim) = (b.new_kv_cache(CacheType::F32, 3, 72), 3, 72);
            cache.grow(pages.len(), pages.len())?;
            cache.write(&[span(0, 70, 0, 0)], [1, 2].map(|seed| strided(b, seed, 70, heads * dim)));
            let read = |span: AttentionSpan| {
                let queries = strided(b, 3, span.len, heads * dim);
                cache.paged_attention(&[span], queries, AttentionParams::for_head_dim(dim), None)
            };
            Ok([span(69, 1, 0, 0), span(50, 20, 0, 0), span(0, 70, usize::MAX, 0)].map(read).into())
        })
    }

    pub(super) fn latents(&mut self) -> Result<()> {
        let (heads, width) = (3, 90);
        let reads = LatentReads { rows: (0..150).rev().collect(), tokens: vec![0..1, 5..70, 0..150] };
        for kind in [CacheType::F32, CacheType::F16, CacheType::F8E4M3] {
            self.compare(format!("latent attention in {kind:?}"), EXACT, |b| {
                let (mut cache, queries) = (b.new_latent_cache(kind, width), strided(b, 1, 3 * heads, width));
                cache.grow(10, 10)?;
                cache.write(&reads.rows, b.upload(exact_in_fp8(2, 150 * width), width));
                cache.grow(20, 20)?;
                Ok(vec![
                    cache.attend(&reads, queries.clone(), 70, 0.2),
                    cache.indexer_scores(&reads, queries, strided(b, 3, 3, heads)),
                ])
            })?;
        }
        Ok(())
    }

    pub(super) fn recurrences(&mut self) -> Result<()> {
        let leg = |len, from, to| StateSegment { len, from, to };
        let steps = [
            [leg(9, None, 1), leg(2, Some(1), 0), leg(1, None, 2)],
            [leg(1, Some(0), 0), leg(10, Some(1), 4), leg(1, Some(2), 3)],
        ];
        for (is_delta, is_tiled) in [(true, true), (false, false)] {
            let shape = Recurrence { heads: 6, key_heads: 2, key_dim: 9, value_dim: 20, is_tiled };
            self.compare(if is_delta { "Gated DeltaNet" } else { "Mamba-2" }.into(), EXACT, |b| {
                let (mut pasts, mut states, mut outputs) =
                    (b.new_state_slots(3 * 120), b.new_state_slots(shape.state_len()), Vec::new());
                let constants = b.upload(
                    noise(1, 6)
                        .into_iter()
                        .flat_map(|value| [-value.abs(), 3.0 * value, 1.0 - value])
                        .collect(),
                    3,
                );
                for (legs, room) in steps.iter().zip([3, 5]) {
                    [&mut pasts, &mut states]
                        .into_iter()
                        .try_for_each(|slots| slots.grow(room, room).map(drop))?;
                    let input = |seed: usize, width| strided(b, room + seed, 12, width);
                    let values = pasts.causal_conv1d(legs, input(0, 120), strided(b, 2, 5, 120));
                    let (qkv, strengths) =
                        ([input(10, 18), input(20, 18) * 0.3, values], is_delta.then(|| input(30, 6)));
                    outputs.push(states.scan(
                        legs,
                        shape,
                        RecurrenceInputs {
                            qkv,
                            time_steps: input(40, 6),
                            betas: strengths,
                            head_params: constants.clone(),
                        },
                    ));
                }
                Ok(outputs)
            })?;
        }
        Ok(())
    }
}
