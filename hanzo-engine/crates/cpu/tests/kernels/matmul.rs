//! Block formats, packing, matmul and grouped GEMM.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use half::f16;
use hanzo_engine_cpu::{
    Activation, Cpu, DType, Isa, MappedBytes, Matrix, MatrixSource, QuantBlock, Residency,
};
use memmap2::{Mmap, MmapMut};

use super::{bits, cpus, every_isa, noise};

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    dtype.test_weights(values)
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    dtype.decode(bytes, &mut values);
    values
}

fn pack(cpu: &Cpu, dtype: DType, columns: usize, bytes: &[u8]) -> [Matrix; 1] {
    [cpu.pack(&[MatrixSource::new(dtype, columns, bytes)], dtype).unwrap()]
}

fn in_file(name: &str, bytes: &[u8]) -> MappedBytes {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    fs::write(&path, bytes).unwrap();
    // SAFETY: only this call knows the file's name, and it does not write to the file again.
    let map = unsafe { Mmap::map(&File::open(&path).unwrap()) }.unwrap();
    fs::remove_file(path).unwrap();
    MappedBytes { map: Arc::new(map), bytes: 0..bytes.len() }
}

/// Checks a matmul against dequantized weights times activations that are rounded as the kernels round them.
fn check_matmul((isa, cpu): &(Isa, Cpu), dtype: DType, columns: usize, bytes: &[u8], x: &[f32]) {
    let mut rounded = x.to_vec();
    for block in rounded.chunks_mut(dtype.block_len()).filter(|_| dtype.rounds_activations()) {
        let scale = block.iter().fold(0.0f32, |max, value| max.max(value.abs())) / 127.0;
        for value in block.iter_mut().filter(|_| scale > 0.0) {
            *value = (*value * (1.0 / scale)).round_ties_even() * scale;
        }
    }
    if dtype == DType::BF16 && columns.is_multiple_of(2) && isa.name() == "avx512bf16" {
        rounded = decode(dtype, &encode(dtype, x));
    }
    let weights = decode(dtype, bytes);
    let actual = cpu.matmul(x, &pack(cpu, dtype, columns, bytes)).remove(0);
    let mut actual = actual.iter();
    for x in rounded.chunks(columns) {
        for row in weights.chunks(columns) {
            let products = || row.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x));
            let expected = products().sum::<f64>();
            let size = products().map(f64::abs).sum::<f64>();
            let actual = f64::from(*actual.next().unwrap());
            assert!((actual - expected).abs() <= 1e-5 * size, "{dtype} on {:?}: {actual} != {expected}", isa);
        }
    }
}

#[test]
fn matmul_matches_the_naive_form_at_ragged_sizes() {
    for cpu in every_isa().into_iter().zip(cpus(2)) {
        let blocks =
            DType::ALL.map(|dtype| (dtype, if dtype.is_quantized() { 3 * dtype.block_len() } else { 37 }));
        for (dtype, columns) in blocks.into_iter().chain([(DType::BF16, 38)]) {
            let bytes = encode(dtype, &noise(1, 35 * columns));
            for tokens in [1, 2, 3, 4, 5, 6, 7, 8, 13, 75] {
                let mut x = noise(2, tokens * columns);
                x[..dtype.block_len()].fill(0.0);
                check_matmul(&cpu, dtype, columns, &bytes, &x);
            }
        }
    }
}

#[test]
fn matmul_matches_the_naive_form_where_a_task_takes_several_panels() {
    for cpu in every_isa().into_iter().zip(cpus(1)) {
        for (dtype, columns) in [(DType::Q8_0, 288), (DType::Q4K, 256), (DType::F16, 150)] {
            let bytes = encode(dtype, &noise(1, 835 * columns));
            for tokens in [1, 5] {
                check_matmul(&cpu, dtype, columns, &bytes, &noise(2, tokens * columns));
            }
        }
    }
}

#[test]
fn fusing_the_activation_into_a_matmul_changes_no_bit() {
    for cpu in cpus(2) {
        for (dtype, columns) in [(DType::Q8_0, 288), (DType::Q4K, 512), (DType::F16, 37)] {
            let matrix = pack(&cpu, dtype, columns, &encode(dtype, &noise(1, 20 * columns)));
            let up = noise(3, 21 * columns);
            for factors in [None, Some(&up[..])] {
                let mut gate = noise(2, up.len());
                let fused = cpu.activate_and_matmul(Activation::Silu, &mut gate.clone(), factors, &matrix);
                cpu.activate(Activation::Silu, &mut gate, factors);
                assert_eq!(bits(&fused[0]), bits(&cpu.matmul(&gate, &matrix)[0]), "{dtype}");
            }
        }
    }
}

#[test]
fn extreme_codes_and_inputs_do_not_saturate() {
    fn extreme_rows(dtype: DType) -> Vec<u8> {
        let top = match dtype {
            DType::Q1_0 => 1,
            DType::MXFP4 => 15,
            _ => ((1u16 << dtype.coding().unwrap().bits) - 1) as u8,
        };
        let mut bytes = Vec::new();
        for (code, filler) in [(0, 0x80), (top, 0xff), (top / 2, 0x7f), (top / 2 + 1, 0x00), (0, 0xff)] {
            let mut stored = vec![filler; dtype.block_bytes()];
            let mut block = QuantBlock::default();
            dtype.read_blocks(&stored, |_, read| {
                (block.group_scales, block.group_mins) = (read.group_scales, read.group_mins);
            });
            (block.scale, block.min_scale, block.codes) = (f16::ONE, f16::from_f32(0.25), [code; _]);
            dtype.write_block(&block, &mut stored);
            if dtype == DType::MXFP4 {
                // Its exponent, for a scale of one.
                stored[0] = 128;
            }
            bytes.extend(stored);
        }
        bytes
    }
    for cpu in every_isa().into_iter().zip(cpus(1)) {
        for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_quantized() && !dtype.is_transcoded()) {
            let bytes = extreme_rows(dtype);
            for (value, tokens) in [(1.0, 1), (-1.0, 1), (1.0, 9), (-1.0, 9)] {
                check_matmul(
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
fn matmul_gives_a_token_the_same_bits_in_any_batch_on_any_threads() {
    for (alone, threaded) in cpus(1).zip(cpus(3)) {
        for dtype in DType::ALL {
            let matrix = pack(&alone, dtype, 512, &encode(dtype, &noise(3, 40 * 512)));
            let x = noise(4, 151 * 512);
            let expected: Vec<_> = x.chunks(512).flat_map(|x| alone.matmul(x, &matrix).remove(0)).collect();
            for batch in [3, 4, 7, 151] {
                let actual = x.chunks(batch * 512).flat_map(|x| threaded.matmul(x, &matrix).remove(0));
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
    let cpu = Cpu::new(Isa::best(), 2).unwrap();
    let x = noise(5, 5 * 256);
    let matrices =
        [(DType::Q4K, 20), (DType::BF16, 3), (DType::Q6K, 33), (DType::Q4K, 16)].map(|(dtype, rows)| {
            let [matrix] = pack(&cpu, dtype, 256, &encode(dtype, &noise(rows as u64, rows * 256)));
            matrix
        });
    let apart: Vec<_> = matrices.chunks(1).flat_map(|matrix| cpu.matmul(&x, matrix)).collect();
    assert_eq!(cpu.matmul(&x, &matrices), apart);
}

#[test]
fn packing_loses_nothing_and_follows_the_row_order() {
    let order: Vec<usize> = (0..19).rev().collect();
    for cpu in cpus(2) {
        for dtype in DType::ALL {
            let bytes = encode(dtype, &noise(6, 19 * 512));
            let matrix = cpu
                .pack(&[MatrixSource::new(dtype, 512, &bytes).slice_rows(0..19, Some(&order))], dtype)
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
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_encodable()) {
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
fn a_bias_is_added_to_every_token() {
    let x = noise(16, 11 * 32);
    let bias = noise(17, 35);
    for cpu in cpus(2) {
        for dtype in [DType::F32, DType::Q8_0] {
            let plain = pack(&cpu, dtype, 32, &encode(dtype, &noise(18, 35 * 32)));
            let products = cpu.matmul(&x, &plain).remove(0);
            let expected: Vec<_> = products.iter().zip(bias.iter().cycle()).map(|(a, b)| a + b).collect();
            assert_eq!(cpu.matmul(&x, &plain.map(|matrix| matrix.with_bias(&bias))), [expected]);
        }
    }
}

#[test]
fn grouped_gemm_gives_the_bits_of_its_experts_whether_packed_or_mapped() {
    let x = noise(19, 90 * 256);
    let bias = noise(20, 4 * 35);
    let expert_ids =
        Vec::from_iter(noise(21, 90 * 2).iter().map(|value| [0, 0, 3, 1][(value.abs() * 2.0) as usize % 4]));
    for (cpu, dtype) in
        every_isa().into_iter().flat_map(|isa| DType::ALL.map(|dtype| (Cpu::new(isa, 2).unwrap(), dtype)))
    {
        let bytes = encode(dtype, &noise(22, 4 * 35 * 256));
        let sources =
            Vec::from_iter(bytes.chunks(bytes.len() / 4).map(|bytes| MatrixSource::new(dtype, 256, bytes)));
        let alone = Vec::from_iter(
            (0..4).map(|at| [cpu.pack(&sources[at..=at], dtype).unwrap().with_bias(&bias[35 * at..][..35])]),
        );
        let expert_output = |(row, &expert): (usize, &u32)| {
            cpu.matmul(&x[row / 2 * 256..][..256], &alone[expert as usize]).remove(0)
        };
        let expected = Vec::from_iter(expert_ids.iter().enumerate().flat_map(expert_output));

        let file = in_file("experts", &bytes);
        let whole = MatrixSource::from_file(dtype, 256, &file, Residency::Offloaded);
        let offloaded = Vec::from_iter((0..4).map(|at| whole.slice_rows(35 * at..35 * (at + 1), None)));
        let stacks = [cpu.pack(&sources, dtype).unwrap(), cpu.load(&offloaded, dtype).unwrap()];
        assert!(stacks[1].bytes().is_empty() && cpu.bytes_to_repack() == 0);
        for stack in stacks {
            stack.read_ahead(&expert_ids);
            assert!(
                bits(&cpu.grouped_gemm(&x, &expert_ids, &[stack.with_bias(&bias)])[0]) == bits(&expected),
                "{dtype}"
            );
        }
    }
}

#[test]
fn a_stack_gives_the_same_bits_before_during_and_after_its_repacking() {
    const ROWS: usize = 1_000;
    const COLUMNS: usize = 1_024;
    let cpu = Cpu::new(Isa::best(), 1).unwrap();
    let x = noise(26, 2 * COLUMNS);
    let expert_ids = [0, 1, 2, 2, 0, 1];
    let order = Vec::from_iter((0..ROWS).map(|row| row ^ 5));
    for (dtype, slices) in [(DType::F32, 3), (DType::Q4K, 1)] {
        let file = in_file("stack", &encode(dtype, &noise(27, 101 * 2 * COLUMNS)).repeat(30));
        let whole = MatrixSource::from_file(dtype, 2 * COLUMNS, &file, Residency::RepackedLater);
        let sources = [0, 1, 2].map(|at| {
            whole.slice_rows(at * ROWS..(at + 1) * ROWS, Some(&order)).slice_columns(256..256 + COLUMNS)
        });
        let packed = [cpu.pack(&sources, dtype).unwrap()];
        let expected = cpu.grouped_gemm(&x, &expert_ids, &packed);

        let stack = [cpu.load(&sources, dtype).unwrap()];
        for _ in 0..slices {
            assert!(cpu.bytes_to_repack() > 0);
            assert_eq!(stack[0].bytes().len() + cpu.bytes_to_repack(), packed[0].bytes().len());
            assert!(cpu.grouped_gemm(&x, &expert_ids, &stack) == expected, "{dtype}");
            cpu.repack_slice();
        }
        assert!(stack[0].bytes() == packed[0].bytes(), "{dtype}");
        assert!(cpu.grouped_gemm(&x, &expert_ids, &stack) == expected, "{dtype}");
        assert_eq!((cpu.bytes_to_repack(), Arc::strong_count(&file.map)), (0, 1));
    }
}

/// A quantizer leaves some patterns of bits unused, such as the largest scales.
#[test]
fn arbitrary_blocks_are_packed_as_they_are_read() {
    let arbitrary = Vec::from_iter(noise(28, 1 << 16).iter().map(|value| (value.to_bits() >> 4) as u8));
    for cpu in cpus(1) {
        // NVFP4's scales are rounded as they are packed.
        for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::NVFP4) {
            let columns = if dtype.is_quantized() { 3 * dtype.block_len() } else { 70 };
            let bytes = &arbitrary[..dtype.bytes_for(35 * columns)];
            let [matrix] = pack(&cpu, dtype, columns, bytes);
            for (row, expected) in decode(dtype, bytes).chunks(columns).enumerate() {
                let mut actual = vec![0.0; columns];
                matrix.read_row(row, &mut actual);
                let is_same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
                assert!(actual.iter().zip(expected).all(is_same), "{dtype} row {row}");
            }
        }
    }
}

#[test]
fn stored_panels_give_the_same_rows_and_matmuls_as_the_matrix_that_they_came_from() {
    let cpu = Cpu::new(Isa::best(), 2).unwrap();
    let x = noise(23, 3 * 256);
    for dtype in DType::ALL.into_iter().filter(|dtype| !dtype.is_transcoded()) {
        let bytes = encode(dtype, &noise(24, 37 * 256));
        let [packed] = pack(&cpu, dtype, 256, &bytes);
        let mut map = MmapMut::map_anon(packed.bytes().len()).unwrap();
        map.copy_from_slice(packed.bytes());
        let mapped = MappedBytes { bytes: 0..map.len(), map: Arc::new(map.make_read_only().unwrap()) };
        let sources =
            [MatrixSource::from_panels(dtype, 37, 256, &mapped), MatrixSource::new(dtype, 256, &bytes)];
        assert!(cpu.convert(sources[0], dtype) == bytes, "{dtype}");
        for rows in [0..37, 16..20, 3..37] {
            let [stored, usual] =
                sources.map(|source| [cpu.pack(&[source.slice_rows(rows.clone(), None)], dtype).unwrap()]);
            assert_eq!(mapped.map.as_ptr_range().contains(&stored[0].bytes().as_ptr()), rows.start != 3);
            assert!(cpu.matmul(&x, &stored) == cpu.matmul(&x, &usual), "{dtype}");
        }
    }
}

#[test]
fn quantization_spares_the_important_columns() {
    let cpu = Cpu::new(Isa::best(), 1).unwrap();
    let values = noise(25, 64 * 256);
    let importance = Vec::from_iter((0..256).map(|column| if column % 16 == 3 { 100.0 } else { 1.0 }));
    for dtype in [DType::Q2K, DType::Q4K, DType::Q4_0, DType::IQ4_NL, DType::AFQ3] {
        let [plain, weighted] = [None, Some(&importance[..])].map(|given| {
            let kept = decode(
                dtype,
                &cpu.convert(MatrixSource::from_floats(256, &values).with_importance(given), dtype),
            );
            kept.iter()
                .zip(&values)
                .skip(3)
                .step_by(16)
                .map(|(kept, value)| (kept - value).powi(2))
                .sum::<f32>()
        });
        assert!(weighted < 0.8 * plain, "{dtype}: {weighted} and {plain}");
    }
}

/// No package reads these two formats, so the bytes were worked out from their written description.
#[test]
fn prisms_ternary_blocks_are_read_and_written_as_described() {
    let weights = Vec::from_iter((0..128).map(|at| 0.5 * ((at * at % 131 % 3) as f32 - 1.0)));
    for (dtype, hex) in [
        (DType::PTQ1_0, "556c950f726c22a27c45668f56cfbfa266ca8ce0feb0450562750038"),
        (DType::PQ2_0, "003814455169229189844a8815a06614200882200814990a5422a112624688694551"),
    ] {
        let bytes = Vec::from_iter(
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()),
        );
        assert_eq!(decode(dtype, &bytes), weights);
        assert_eq!(encode(dtype, &weights), bytes);
    }
}
