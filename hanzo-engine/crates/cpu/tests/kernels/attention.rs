//! Paged attention and latent attention.

use hanzo_engine_cpu::{AttentionParams, CacheType, Cpu, EntryStorage, PagedKvCache, PagedLatentCache};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads};

use super::{bits, cpus, noise};

const CONTEXT: usize = 531;
const SINKS: [f32; 4] = [2.0, -1.0, 200.0, 5.0];

/// The shape and options of one attention layer.
pub(super) struct Case {
    pub kv_heads: usize,
    pub group: usize,
    pub head_dim: usize,
    pub window: Option<usize>,
    pub lookahead: usize,
    pub soft_cap: Option<f32>,
    pub has_sinks: bool,
}

pub(super) const PLAIN: Case = Case {
    kv_heads: 2,
    group: 1,
    head_dim: 32,
    window: None,
    lookahead: 0,
    soft_cap: None,
    has_sinks: false,
};

impl Case {
    /// Queries, keys and values. A cache of `kind`, unless it is Q4, holds the keys and values exactly, so
    /// the reference need not round them.
    pub fn inputs(&self, kind: CacheType) -> [Vec<f32>; 3] {
        let width = self.kv_heads * self.head_dim;
        let exact = |seed| {
            let mut values = noise(seed, CONTEXT * width);
            for head in values.chunks_mut(self.head_dim) {
                let step = head.iter().fold(0.0, |largest, v| v.abs().max(largest)) / 127.0;
                for v in head {
                    *v = match kind {
                        CacheType::Q8 => (*v / step).round() * step,
                        _ => f32::from_bits(((*v * 512.0).round() / 512.0).to_bits() & 0xfff0_0000),
                    };
                }
            }
            values
        };
        [noise(11, CONTEXT * width * self.group), exact(12), exact(13)]
    }

    /// Runs the whole context in chunks of `chunk` tokens.
    pub fn run(&self, cpu: &Cpu, kind: CacheType, chunk: usize) -> Vec<f32> {
        let [queries, keys, values] = self.inputs(kind);
        let width = self.kv_heads * self.head_dim;
        let block_table: Vec<u32> = (0..CONTEXT.div_ceil(KV_BLOCK_SIZE) as u32).rev().collect();
        let mut cache = PagedKvCache::new(kind, self.kv_heads, self.head_dim);
        cache.grow(block_table.len()).unwrap();
        // Fills the blocks with NaN first, as a previous owner might have, which must not reach any output.
        let stale = vec![f32::NAN; block_table.len() * KV_BLOCK_SIZE * width];
        cpu.write_kv_cache(
            &mut cache,
            &[AttentionSpan {
                start: 0,
                len: block_table.len() * KV_BLOCK_SIZE,
                lookahead: 0,
                block_table: &block_table,
            }],
            &stale,
            &stale,
        );
        let mut output = Vec::new();
        for start in (0..CONTEXT).step_by(chunk) {
            let spans = [AttentionSpan {
                start,
                len: chunk.min(CONTEXT - start),
                lookahead: self.lookahead,
                block_table: &block_table,
            }];
            cpu.write_kv_cache(&mut cache, &spans, &keys[start * width..], &values[start * width..]);
            let queries = &queries[start * width * self.group..][..spans[0].len * width * self.group];
            output.extend(cpu.paged_attention(
                &cache,
                &spans,
                queries,
                AttentionParams { scale: 0.4, window: self.window, soft_cap: self.soft_cap },
                self.has_sinks.then_some(&SINKS),
            ));
            // Rejected draft tokens, which the next chunk overwrites.
            let drafts = AttentionSpan { start: start + spans[0].len, len: 3, ..spans[0] };
            cpu.write_kv_cache(&mut cache, &[drafts], &values, &keys);
        }
        output
    }

    pub fn naive(&self, [queries, keys, values]: [Vec<f32>; 3]) -> Vec<f64> {
        let mut output = Vec::new();
        for (row, query) in queries.chunks(self.head_dim).enumerate() {
            let token = row / (self.kv_heads * self.group);
            let head = row / self.group % self.kv_heads;
            let seen = (token + 1).saturating_sub(self.window.unwrap_or(CONTEXT))
                ..CONTEXT.min(token + 1 + self.lookahead);
            let at = |position: usize, i: usize| (position * self.kv_heads + head) * self.head_dim + i;
            let score = |position| {
                (0..self.head_dim).map(|i| f64::from(query[i] * keys[at(position, i)])).sum::<f64>()
            };
            let capped =
                |score: f64| self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let weights: Vec<_> =
                seen.map(|position| (position, capped(0.4 * score(position)).exp())).collect();
            let sink_weight =
                if self.has_sinks { f64::from(SINKS[row % (self.kv_heads * self.group)]).exp() } else { 0.0 };
            let total = sink_weight + weights.iter().map(|(_, weight)| weight).sum::<f64>();
            let mix =
                |i| weights.iter().map(|&(p, weight)| weight * f64::from(values[at(p, i)])).sum::<f64>();
            output.extend((0..self.head_dim).map(|i| mix(i) / total));
        }
        output
    }
}

#[test]
fn paged_attention_matches_the_naive_form_with_the_same_bits_for_any_chunking() {
    for heads in [
        Case { group: 2, soft_cap: Some(1.5), ..PLAIN },
        Case { group: 2, has_sinks: true, ..PLAIN },
        PLAIN,
        Case { kv_heads: 1, group: 7, head_dim: 20, window: None, lookahead: 0, ..PLAIN },
        Case { kv_heads: 3, group: 2, head_dim: 24, window: Some(37), lookahead: 0, ..PLAIN },
        Case { kv_heads: 1, group: 1, head_dim: 6, window: Some(2), lookahead: 0, ..PLAIN },
        Case { kv_heads: 2, group: 1, head_dim: 40, window: None, lookahead: CONTEXT, ..PLAIN },
        Case { kv_heads: 1, group: 3, head_dim: 16, window: Some(20), lookahead: 19, ..PLAIN },
    ] {
        for kind in [CacheType::Q8, CacheType::F8E4M3, CacheType::F16, CacheType::F32] {
            let expected = heads.naive(heads.inputs(kind));
            for cpu in cpus(2) {
                let whole = heads.run(&cpu, kind, CONTEXT);
                assert!(
                    whole
                        .iter()
                        .zip(&expected)
                        .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 2e-5)
                );
                for chunk in [1, 13, 256].into_iter().filter(|_| heads.lookahead == 0) {
                    assert!(bits(&heads.run(&cpu, kind, chunk)) == bits(&whole), "chunks of {chunk}");
                }
            }
        }
    }
}

#[test]
fn latent_attention_and_indexer_scores_match_the_naive_forms_with_the_same_bits_in_any_batch() {
    const WIDTH: usize = 90;
    let heads = 5;
    let value_len = 70;
    let tokens = 11;
    let shape = Case {
        kv_heads: 1,
        group: heads,
        head_dim: WIDTH,
        window: None,
        lookahead: 0,
        soft_cap: None,
        has_sinks: false,
    };
    let rows = Vec::from_iter((0..CONTEXT as u32).rev());
    let reads = LatentReads {
        rows: rows.clone(),
        tokens: (0..tokens).map(|token| 3 * token..1 + 53 * token).collect(),
    };
    for kind in [CacheType::Q8, CacheType::F8E4M3, CacheType::F16, CacheType::F32] {
        let [queries, latents, _] = shape.inputs(kind);
        let weights = noise(23, tokens * heads);
        let dot = |query: usize, row: usize| {
            (0..WIDTH).map(|i| f64::from(queries[query * WIDTH + i] * latents[row * WIDTH + i])).sum::<f64>()
        };
        let mut means = Vec::new();
        let mut scores = Vec::new();
        for (token, seen) in reads.tokens.iter().enumerate() {
            let token_heads = token * heads..(token + 1) * heads;
            for query in token_heads.clone() {
                let softmax_weights = Vec::from_iter(seen.clone().map(|row| (0.2 * dot(query, row)).exp()));
                let sum = |i| {
                    seen.clone()
                        .zip(&softmax_weights)
                        .map(|(row, share)| share * f64::from(latents[row * WIDTH + i]))
                        .sum::<f64>()
                };
                means.extend((0..value_len).map(|i| sum(i) / softmax_weights.iter().sum::<f64>()));
            }
            scores.extend(seen.clone().map(|row| {
                token_heads
                    .clone()
                    .map(|query| dot(query, row).max(0.0) * f64::from(weights[query]))
                    .sum::<f64>()
            }));
        }
        for cpu in cpus(2) {
            let mut cache = PagedLatentCache::new(kind, WIDTH);
            cache.grow(CONTEXT.div_ceil(KV_BLOCK_SIZE)).unwrap();
            cpu.write_latents(&mut cache, &rows, &latents);
            let run = |first: usize, count: usize| {
                let reads =
                    LatentReads { rows: rows.clone(), tokens: reads.tokens[first..][..count].to_vec() };
                let queries = &queries[first * heads * WIDTH..][..count * heads * WIDTH];
                [
                    cpu.latent_attention(&cache, &reads, queries, value_len, 0.2),
                    cpu.indexer_scores(&cache, &reads, queries, &weights[first * heads..][..count * heads]),
                ]
            };
            for (part, (whole, expected)) in run(0, tokens).iter().zip([&means, &scores]).enumerate() {
                assert_eq!(whole.len(), expected.len());
                assert!(
                    whole
                        .iter()
                        .zip(expected)
                        .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 5e-5),
                    "{kind:?}"
                );
                assert!(
                    bits(&Vec::from_iter((0..tokens).flat_map(|token| run(token, 1)[part].clone())))
                        == bits(whole)
                );
            }
        }
    }
}
