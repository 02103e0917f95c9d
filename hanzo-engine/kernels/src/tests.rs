//! Each kernel against a naive form in f64, on every instruction set, and against itself for equal bits.

use std::sync::atomic::{AtomicUsize, Ordering};

use half::f16;

use crate::quant::{Block, Quantized, with_format};
use crate::simd::{Simd, dispatch};
use crate::{Activation, CacheType, Cpu, DType, Isa, KvPages, Matrix, PAGE_TOKENS, Source, Span};

fn every_isa() -> Vec<Isa> {
    Isa::available().into_iter().chain(Isa::best().rounding_to_bf16()).collect()
}

/// Repeatable, roughly normal values.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(|_| uniform() + uniform() + uniform()).collect()
}

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    every_isa().into_iter().map(move |isa| Cpu::new(isa, threads).unwrap())
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes_for(values.len())];
    dtype.encode(Isa::best(), values, &mut bytes);
    bytes
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    dtype.decode(bytes, &mut values);
    values
}

fn pack(cpu: &Cpu, dtype: DType, columns: usize, bytes: &[u8]) -> [Matrix; 1] {
    [cpu.pack(Source { dtype, columns, bytes, row_order: None }, dtype).unwrap()]
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Checks a product against dequantized weights times activations rounded as the kernels round them.
fn check_product(cpu: &Cpu, dtype: DType, columns: usize, bytes: &[u8], x: &[f32]) {
    let mut rounded = x.to_vec();
    for block in rounded.chunks_mut(dtype.block_len()).filter(|_| dtype.is_quantized()) {
        let scale = block.iter().fold(0.0f32, |max, value| max.max(value.abs())) / 127.0;
        for value in block.iter_mut().filter(|_| scale > 0.0) {
            *value = (*value * (1.0 / scale)).round_ties_even() * scale;
        }
    }
    if dtype == DType::BF16 && columns.is_multiple_of(2) && dispatch!(cpu.isa, |s| s.dots_bf16()) {
        rounded = decode(dtype, &encode(dtype, x));
    }
    let weights = decode(dtype, bytes);
    let actual = cpu.multiply(x, &pack(cpu, dtype, columns, bytes)).remove(0);
    let mut actual = actual.iter();
    for x in rounded.chunks(columns) {
        for row in weights.chunks(columns) {
            let products = || row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let (expected, size) = (products().sum::<f64>(), products().map(f64::abs).sum::<f64>());
            let actual = f64::from(*actual.next().unwrap());
            assert!(
                (actual - expected).abs() <= 1e-5 * size,
                "{dtype} on {:?}: {actual} != {expected}",
                cpu.isa
            );
        }
    }
}

#[test]
fn products_match_the_naive_form_at_ragged_sizes() {
    for cpu in cpus(2) {
        let blocks =
            DType::ALL.map(|dtype| (dtype, if dtype.is_quantized() { 3 * dtype.block_len() } else { 37 }));
        for (dtype, columns) in blocks.into_iter().chain([(DType::BF16, 38)]) {
            let bytes = encode(dtype, &noise(1, 35 * columns));
            for tokens in [1, 2, 3, 4, 5, 6, 7, 8, 13, 75] {
                let mut x = noise(2, tokens * columns);
                x[..dtype.block_len()].fill(0.0);
                check_product(&cpu, dtype, columns, &bytes, &x);
            }
        }
    }
}

#[test]
fn extreme_codes_and_inputs_do_not_saturate() {
    fn extreme_rows<Q: Quantized>() -> Vec<u8> {
        let top = ((1u16 << Q::SCHEME.bits()) - 1) as u8;
        let mut bytes = Vec::new();
        for (code, filler) in [(0, 0x80), (top, 0xff), (top / 2, 0x7f), (top / 2 + 1, 0x00), (0, 0xff)] {
            let (mut stored, mut block) = (vec![filler; Q::SCHEME.bytes], Block::new());
            block.read::<Q>(&stored);
            (block.scale, block.min_scale, block.codes) = (f16::ONE, f16::from_f32(0.25), [code; _]);
            block.write::<Q>(&mut stored);
            bytes.extend(stored);
        }
        bytes
    }
    for cpu in cpus(1) {
        for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_quantized()) {
            let bytes = with_format!(dtype, |Q| extreme_rows::<Q>(), |_E| unreachable!());
            for (value, tokens) in [(1.0, 1), (-1.0, 1), (1.0, 9), (-1.0, 9)] {
                check_product(
                    &cpu,
                    dtype,
                    dtype.block_len(),
                    &bytes,
                    &vec![value; tokens * dtype.block_len()],
                );
            }
        }
    }
}

#[test]
fn a_token_has_the_same_product_in_any_batch_on_any_threads() {
    for (alone, crowded) in cpus(1).zip(cpus(3)) {
        for dtype in DType::ALL {
            let matrix = pack(&alone, dtype, 512, &encode(dtype, &noise(3, 40 * 512)));
            let x = noise(4, 151 * 512);
            let expected: Vec<_> = x.chunks(512).flat_map(|x| alone.multiply(x, &matrix).remove(0)).collect();
            for batch in [3, 4, 7, 151] {
                let actual = x.chunks(batch * 512).flat_map(|x| crowded.multiply(x, &matrix).remove(0));
                assert_eq!(
                    bits(&actual.collect::<Vec<_>>()),
                    bits(&expected),
                    "{dtype} in batches of {batch}"
                );
            }
        }
    }
}

#[test]
fn matrices_of_mixed_types_multiply_together_as_they_do_apart() {
    let (cpu, x) = (Cpu::new(Isa::best(), 2).unwrap(), noise(5, 5 * 256));
    let matrices =
        [(DType::Q4K, 20), (DType::BF16, 3), (DType::Q6K, 33), (DType::Q4K, 16)].map(|(dtype, rows)| {
            let [matrix] = pack(&cpu, dtype, 256, &encode(dtype, &noise(rows as u64, rows * 256)));
            matrix
        });
    let apart: Vec<_> = matrices.chunks(1).flat_map(|matrix| cpu.multiply(&x, matrix)).collect();
    assert_eq!(cpu.multiply(&x, &matrices), apart);
}

#[test]
fn packing_loses_nothing_and_follows_the_row_order() {
    let order: Vec<usize> = (0..19).rev().collect();
    for cpu in cpus(2) {
        for dtype in DType::ALL {
            let bytes = encode(dtype, &noise(6, 19 * 512));
            let matrix = cpu
                .pack(Source { dtype, columns: 512, bytes: &bytes, row_order: Some(&order) }, dtype)
                .unwrap();
            for (row, expected) in decode(dtype, &bytes).chunks(512).rev().enumerate() {
                let mut actual = [0.0; 512];
                matrix.read_row(row, &mut actual);
                assert_eq!(bits(&actual), bits(expected), "{dtype} row {row}");
            }
        }
    }
}

#[test]
fn flat_blocks_survive_quantization() {
    for dtype in DType::ALL {
        for value in [0.0f32, 1e-30, 0.5, -3.0] {
            for actual in decode(dtype, &encode(dtype, &[value; 256])) {
                assert!(
                    (actual - value).abs() <= 0.02 * value.abs() + 1e-20,
                    "{dtype}: {value} became {actual}"
                );
            }
        }
    }
}

#[test]
fn half_floats_widen_exactly() {
    for isa in every_isa() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let actual = dispatch!(isa, |s| s.store(s.load_f16(&[half; 16]))[0]);
            assert!(actual.to_bits() == half.to_f32().to_bits() || (actual.is_nan() && half.is_nan()));
        }
    }
}

#[test]
fn row_kernels_match_the_naive_forms() {
    let close =
        |actual: f32, expected: f64| (f64::from(actual) - expected).abs() <= 2e-6 * (1.0 + expected.abs());
    for cpu in cpus(2) {
        let (x, weight) = (noise(7, 900 * 22), noise(8, 22));
        for (actual, row) in cpu.rms_norm(&x, &weight, 0.1).chunks(22).zip(x.chunks(22)) {
            let root = (row.iter().map(|&v| f64::from(v).powi(2)).sum::<f64>() / 22.0 + 0.1).sqrt();
            assert!((0..22).all(|i| close(actual[i], f64::from(row[i] * weight[i]) / root)));
        }

        let bias = noise(14, 22);
        for (actual, row) in cpu.layer_norm(&x, &weight, &bias, 0.1).chunks(22).zip(x.chunks(22)) {
            let mean = row.iter().map(|&v| f64::from(v)).sum::<f64>() / 22.0;
            let root = (row.iter().map(|&v| (f64::from(v) - mean).powi(2)).sum::<f64>() / 22.0 + 0.1).sqrt();
            let expected =
                |i: usize| (f64::from(row[i]) - mean) / root * f64::from(weight[i]) + f64::from(bias[i]);
            assert!((0..22).all(|i| close(actual[i], expected(i))));
        }

        let gate: Vec<_> = x.iter().map(|v| v * 60.0).take(17_003).collect();
        let (up, mut actual) = (noise(9, gate.len()), gate.clone());
        cpu.activate(Activation::Silu, &mut actual, Some(&up));
        for i in 0..gate.len() {
            assert!(close(actual[i], f64::from(gate[i] * up[i]) / (1.0 + f64::from(-gate[i]).exp())));
        }

        let mut heads = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
        cpu.rotate(&mut heads, 8, &[0.0, 1.0, 1.0, 0.0], 4);
        assert_eq!(heads, [-3.0, 2.0, 1.0, 4.0, -7.0, 6.0, 5.0, 8.0]);

        let mut logits = noise(10, 101);
        logits[3] = f32::NEG_INFINITY;
        let max = cpu.isa.checked_max(&logits);
        assert_eq!(max, logits.iter().copied().fold(f32::MIN, f32::max));
        assert!(close(
            cpu.isa.sum_exp(&logits, max, 2.0),
            logits.iter().map(|v| f64::from(2.0 * (v - max)).exp()).sum()
        ));
        for (at, bad) in [(0, f32::NAN), (100, f32::NAN), (50, f32::INFINITY)] {
            let mut logits = logits.clone();
            logits[at] = bad;
            assert!(cpu.isa.checked_max(&logits).is_nan());
        }
    }
}

#[test]
fn activations_match_their_definitions() {
    let normal_integral = |x: f64| {
        let density = |step: i32| (-0.5 * (x * (f64::from(step) + 0.5) / 4000.0).powi(2)).exp();
        0.5 + (0..4000).map(density).sum::<f64>() * x / 4000.0 / std::f64::consts::TAU.sqrt()
    };
    let x: Vec<_> = noise(15, 99).iter().map(|v| v * 3.0).chain([0.0, 200.0, -200.0]).collect();
    for cpu in cpus(1) {
        for activation in [
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
            Activation::Relu,
            Activation::Tanh,
        ] {
            let mut actual = x.clone();
            cpu.activate(activation, &mut actual, None);
            for (x, actual) in x.iter().map(|&x| f64::from(x)).zip(actual) {
                let expected = match activation {
                    Activation::Gelu => x * normal_integral(x),
                    Activation::GeluTanh => {
                        0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
                    }
                    Activation::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
                    Activation::Relu => x.max(0.0),
                    _ => x.tanh(),
                };
                assert!(
                    (f64::from(actual) - expected).abs() < 1e-6 * (1.0 + expected.abs()),
                    "{activation:?} of {x}"
                );
            }
        }
    }
}

#[test]
fn a_bias_is_added_to_every_token() {
    let (x, bias) = (noise(16, 11 * 32), noise(17, 35));
    for cpu in cpus(2) {
        for dtype in [DType::F32, DType::Q8_0] {
            let plain = pack(&cpu, dtype, 32, &encode(dtype, &noise(18, 35 * 32)));
            let products = cpu.multiply(&x, &plain).remove(0);
            let expected: Vec<_> = products.iter().zip(bias.iter().cycle()).map(|(a, b)| a + b).collect();
            assert_eq!(cpu.multiply(&x, &plain.map(|matrix| matrix.with_bias(&bias))), [expected]);
        }
    }
}

const CONTEXT: usize = 531;

struct Heads {
    kv: usize,
    group: usize,
    dim: usize,
    window: Option<usize>,
    ahead: usize,
}

impl Heads {
    /// The cache holds these keys and values exactly, so that the reference need not round them.
    fn inputs(&self, kind: CacheType) -> [Vec<f32>; 3] {
        let width = self.kv * self.dim;
        let exact = |seed| {
            let mut values = noise(seed, CONTEXT * width);
            for head in values.chunks_mut(self.dim) {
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

    fn run(&self, cpu: &Cpu, kind: CacheType, chunk: usize) -> Vec<f32> {
        let ([queries, keys, values], width) = (self.inputs(kind), self.kv * self.dim);
        let pages: Vec<u32> = (0..CONTEXT.div_ceil(PAGE_TOKENS) as u32).rev().collect();
        let mut cache = KvPages::new(kind, self.kv, self.dim);
        cache.grow(pages.len()).unwrap();
        let stale = vec![f32::NAN; pages.len() * PAGE_TOKENS * width];
        cpu.write_cache(
            &mut cache,
            &[Span { start: 0, len: pages.len() * PAGE_TOKENS, ahead: 0, pages: &pages }],
            &stale,
            &stale,
        );
        let mut output = Vec::new();
        for start in (0..CONTEXT).step_by(chunk) {
            let spans = [Span { start, len: chunk.min(CONTEXT - start), ahead: self.ahead, pages: &pages }];
            cpu.write_cache(&mut cache, &spans, &keys[start * width..], &values[start * width..]);
            let queries = &queries[start * width * self.group..][..spans[0].len * width * self.group];
            output.extend(cpu.attend(&cache, &spans, queries, 0.4, self.window));
        }
        output
    }

    fn naive(&self, kind: CacheType) -> Vec<f64> {
        let [queries, keys, values] = self.inputs(kind);
        let mut output = Vec::new();
        for (row, query) in queries.chunks(self.dim).enumerate() {
            let (token, head) = (row / (self.kv * self.group), row / self.group % self.kv);
            let seen = (token + 1).saturating_sub(self.window.unwrap_or(CONTEXT))
                ..CONTEXT.min(token + 1 + self.ahead);
            let at = |position: usize, i: usize| (position * self.kv + head) * self.dim + i;
            let score =
                |position| (0..self.dim).map(|i| f64::from(query[i] * keys[at(position, i)])).sum::<f64>();
            let weights: Vec<_> = seen.map(|position| (position, (0.4 * score(position)).exp())).collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            let mix =
                |i| weights.iter().map(|&(p, weight)| weight * f64::from(values[at(p, i)])).sum::<f64>();
            output.extend((0..self.dim).map(|i| mix(i) / total));
        }
        output
    }
}

#[test]
fn attention_matches_the_naive_form_with_the_same_bits_for_any_chunking() {
    for heads in [
        Heads { kv: 2, group: 1, dim: 32, window: None, ahead: 0 },
        Heads { kv: 1, group: 7, dim: 20, window: None, ahead: 0 },
        Heads { kv: 3, group: 2, dim: 24, window: Some(37), ahead: 0 },
        Heads { kv: 1, group: 1, dim: 6, window: Some(2), ahead: 0 },
        Heads { kv: 2, group: 1, dim: 40, window: None, ahead: CONTEXT },
        Heads { kv: 1, group: 3, dim: 16, window: Some(20), ahead: 19 },
    ] {
        for kind in [CacheType::Q8, CacheType::F8E4M3, CacheType::F16, CacheType::F32] {
            let expected = heads.naive(kind);
            for cpu in cpus(2) {
                let whole = heads.run(&cpu, kind, CONTEXT);
                assert!(
                    whole
                        .iter()
                        .zip(&expected)
                        .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 2e-5)
                );
                for chunk in [1, 13, 256].into_iter().filter(|_| heads.ahead == 0) {
                    assert!(bits(&heads.run(&cpu, kind, chunk)) == bits(&whole), "chunks of {chunk}");
                }
            }
        }
    }
}

#[test]
fn the_pool_runs_each_task_once_and_outlives_a_panic() {
    let pool = crate::pool::Pool::new(5).unwrap();
    let failing = std::panic::AssertUnwindSafe(|| pool.run(64, &|task| assert_ne!(task, 40)));
    assert!(std::panic::catch_unwind(failing).is_err());
    for tasks in (0..3000).map(|round| round % 23) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
    }
}

#[cfg(target_arch = "aarch64")]
#[test]
fn neon_is_chosen_where_there_are_dot_products() {
    assert_eq!(Isa::best().name() == "neon", std::arch::is_aarch64_feature_detected!("dotprod"));
}
