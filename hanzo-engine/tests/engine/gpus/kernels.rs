//! The kernels against the reference backend, and the fast ones on a real model.

use hanzo_engine::{Device, FastKernel, IsqType, KernelCheck, RequestBuilder, SystemInfo, TextMessageRole};
use hanzo_engine_backend::{Backend, GpuOptions, check_kernels, gpu};
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_types::AttentionSpan;

use crate::support::{REAL_MODEL, builder, gpus, largest_difference, skip_for_lack_of_a_gpu};

/// Returns the fast kernels that the checks ran on.
fn assert_passed(checks: Vec<KernelCheck>) -> Vec<FastKernel> {
    let failed: Vec<_> = checks.iter().filter(|check| !check.passed()).collect();
    assert!(checks.len() > 40 && failed.is_empty(), "{failed:#?}");
    let fast_kernels = Vec::from_iter(checks.into_iter().flat_map(|check| check.fast_kernels));
    assert!(fast_kernels.iter().all(|kernel| kernel.failure.is_none()), "{fast_kernels:#?}");
    fast_kernels
}

/// The GPUs that have tensor cores and integer dot products. In CI there must be one.
fn gpus_with_fast_kernels() -> Vec<Device> {
    let mut found = gpus();
    found.retain(|&device| {
        let gpu = gpu::open(device, 1, GpuOptions::default()).unwrap();
        gpu.has_tensor_cores && gpu.has_integer_dot
    });
    if found.is_empty() {
        skip_for_lack_of_a_gpu();
    }
    found
}

/// Asserts that for each of `kinds`, a fast kernel is in use whose name has all of those words.
#[track_caller]
fn assert_in_use(kernels: &[FastKernel], kinds: &[[&str; 2]]) {
    for words in kinds {
        let mut in_use = kernels.iter().filter(|kernel| kernel.failure.is_none());
        assert!(
            in_use.any(|kernel| words.iter().all(|word| kernel.name.contains(word))),
            "{words:?}: {kernels:#?}"
        );
    }
}

#[test]
fn each_kernel_matches_the_reference_backend() {
    let fast = gpus_with_fast_kernels();
    for device in gpus() {
        let fast_kernels = assert_passed(SystemInfo::check_kernels(device).unwrap());
        if fast.contains(&device) && !matches!(device, Device::Cuda(_)) {
            let kinds = [["matmul", "cooperative"], ["matmul", "integer dot"], ["attention", "cooperative"]];
            assert_in_use(&fast_kernels, &kinds);
        }
    }
}

#[test]
fn the_portable_kernels_match_with_weights_split_among_buffers() {
    for device in gpus() {
        let options = GpuOptions { is_portable: true, buffer_limit: Some(20_000), ..GpuOptions::default() };
        let checks = check_kernels(&gpu::open(device, 2, options).unwrap()).unwrap();
        assert!(assert_passed(checks).is_empty());
    }
}

#[test]
fn a_real_model_continues_a_text_on_the_fast_kernels_as_on_the_cpu() {
    let continuation = |device: Device| {
        let model = builder(REAL_MODEL).with_device(device).with_isq(IsqType::Q8_0).build_blocking().unwrap();
        let request = RequestBuilder::new()
            .add_message(TextMessageRole::User, "What is the capital of France?")
            .set_deterministic_sampler()
            .set_sampler_max_len(12)
            .return_logprobs(true);
        let choice = model.send_chat_request(request).unwrap().choices.remove(0);
        let logprobs = Vec::from_iter(choice.logprobs.unwrap().iter().map(|entry| entry.chosen.logprob));
        (choice.message.content.unwrap(), logprobs)
    };
    for device in gpus_with_fast_kernels() {
        let (expected_text, expected_logprobs) = continuation(Device::Cpu);
        let (text, logprobs) = continuation(device);
        assert_eq!(text, expected_text);
        // Both round their activations to bytes, but in runs of different lengths.
        let error = largest_difference(&logprobs, &expected_logprobs);
        assert!(error < 0.1, "off by {error}");
        // The models of one process share their verdicts.
        let kernels = gpu::open(device, 1, GpuOptions::default()).unwrap().backend.fast_kernels();
        assert_in_use(
            &kernels,
            &[["matmul of Q8_0", "x1"], ["matmul of Q8_0", "64x"], ["attention", "of 64"]],
        );
    }
}

#[test]
fn a_cache_spans_buffers_as_it_outgrows_them() {
    const HEADS: usize = 5;
    const HEAD_DIM: usize = 32;
    // One head has 2 KiB in a block, so the heads share one buffer, then three, and then have one each.
    const BUFFER_LIMIT: usize = 40 << 10;
    const BLOCK_COUNTS: [usize; 3] = [4, 8, 20];

    let run = |backend: &dyn Backend| {
        let mut cache = backend.new_kv_cache(CacheType::F16, HEADS, HEAD_DIM);
        let mut outputs = Vec::new();
        let mut start = 0;
        for blocks in BLOCK_COUNTS {
            cache.grow(blocks, blocks).unwrap();
            // The first block moves to the last place, as it would through the disk prefix cache.
            let mut block_table = vec![0, 1, 2];
            if start > 0 {
                let mut entry = vec![0; cache.entry_bytes()];
                cache.read_entry(0, &mut entry).unwrap();
                block_table[0] = blocks as u32 - 1;
                cache.write_entry(block_table[0], &entry).unwrap();
            }
            let span = AttentionSpan { start, len: 16, lookahead: 0, block_table: &block_table };
            let qkv = [1.0, 2.0, 3.0].map(|step| {
                let values = (0..16 * HEADS * HEAD_DIM).map(|index| ((start + index) as f32 * step).sin());
                backend.upload(values.collect(), HEADS * HEAD_DIM)
            });
            let output = cache.write_and_attend(&[span], qkv, AttentionParams::for_head_dim(HEAD_DIM), None);
            outputs.extend(backend.download(output).unwrap());
            start += 16;
        }
        (outputs, cache.max_entries())
    };
    for device in gpus() {
        let [(whole, _), (split, max_blocks)] = [None, Some(BUFFER_LIMIT)].map(|buffer_limit| {
            let gpu = gpu::open(device, 1, GpuOptions { buffer_limit, ..GpuOptions::default() }).unwrap();
            gpu::with_stream(|| run(&*gpu.backend))
        });
        assert_eq!(split, whole);
        assert!((10..=20).contains(&max_blocks), "{max_blocks}");
    }
}
