//! What only a GPU has: its kernels, layer offloading, CUDA graphs and its own memory limit.

mod refusals;

use hanzo_engine::{
    BlockingModel, CompletionRequest, Device, Error, KernelCheck, ModelDType, Speculation, SystemInfo,
    TextModelBuilder,
};
use hanzo_engine_backend::{check_kernels, gpu};
use hanzo_engine_core::error::catch_panic;

use super::architectures::{FULL_PRECISION, assert_matches, decoded};
use super::support::{
    Tiny, assert_fails, builder, gpus, in_own_process, largest_difference, printed_by, reference_tokens,
    skip_for_lack_of_a_gpu,
};

fn f32_model(folder: &tempfile::TempDir, device: Device) -> TextModelBuilder {
    builder(folder).with_device(device).with_dtype(ModelDType::F32).with_speculation(Speculation::Off)
}

fn assert_passed(checks: Vec<KernelCheck>) {
    let failed: Vec<_> = checks.iter().filter(|check| !check.passed()).collect();
    assert!(checks.len() > 40 && failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_test_without_a_gpu_fails_in_ci() {
    in_own_process(&[("CI", "true")], || {
        let outcome = catch_panic(Error::Device, || {
            skip_for_lack_of_a_gpu();
            Ok(())
        });
        assert_fails(outcome, "CI needs a GPU");
    });
}

#[test]
fn a_test_without_a_gpu_says_that_it_was_skipped() {
    let printed = printed_by(&[("CI", "")], skip_for_lack_of_a_gpu);
    assert!(printed.contains("says_that_it_was_skipped: skipped on GPUs"), "{printed}");
}

#[test]
fn each_kernel_matches_the_reference_backend() {
    for device in gpus() {
        assert_passed(SystemInfo::check_kernels(device).unwrap());
    }
}

#[test]
fn the_portable_kernels_match_with_weights_split_among_buffers() {
    for device in gpus() {
        assert_passed(check_kernels(&gpu::open(device, 2, Some(20_000)).unwrap()).unwrap());
    }
}

#[test]
fn layers_are_offloaded_as_requested() {
    let tiny = Tiny::named("qwen3");
    let folder = tiny.folder();
    for gpu in gpus() {
        let on_gpu = || builder(&folder).with_device(gpu);
        let cpu = Device::Cpu;
        for (builder, devices) in [
            (on_gpu(), [gpu, gpu]),
            (on_gpu().with_n_gpu_layers(99), [gpu, gpu]),
            (on_gpu().with_n_gpu_layers(1), [cpu, gpu]),
            (on_gpu().with_n_gpu_layers(0), [cpu, cpu]),
            (builder(&folder).with_device(Device::Auto).with_device_layers([(gpu, 1)]), [gpu, cpu]),
        ] {
            assert_eq!(builder.clone().build_blocking().unwrap().layer_devices(), devices);
            assert_matches(&tiny, builder.with_dtype(ModelDType::F32), FULL_PRECISION);
        }
    }
}

#[test]
fn a_full_gpu_takes_what_fits_or_says_what_would() {
    let folder = Tiny::named("llama").folder();
    let size = folder.path().join("model.safetensors").metadata().unwrap().len();
    for device in gpus() {
        let short_of_memory = || builder(&folder).with_device(device).with_max_gpu_bytes(size * 3 / 4);
        assert_eq!(short_of_memory().build_blocking().unwrap().layer_devices(), [Device::Cpu, device]);
        assert_fails(short_of_memory().with_n_gpu_layers(-1).build_blocking(), "1 of the 2 layers would fit");
        assert_fails(
            short_of_memory().with_max_cache_bytes(1 << 30).build_blocking(),
            "has room for a cache of",
        );
    }
}

#[test]
fn cuda_graphs_give_the_logits_of_the_cpu_alone_or_in_a_batch() {
    let devices = gpus();
    // No graph is captured while another model is using the GPU.
    in_own_process(&[], || {
        let folder = Tiny::named("gemma3_text").folder();
        let expected = decoded(&f32_model(&folder, Device::Cpu).build_blocking().unwrap(), 0).concat();
        for device in devices {
            let model = f32_model(&folder, device).with_prefill_chunk(100).build_blocking().unwrap();
            for others in [0, 5, 0] {
                let error = largest_difference(&decoded(&model, others).concat(), &expected);
                assert!(error < FULL_PRECISION, "off by {error} among {others} others");
                assert!(model.stats().recorded_steps > 0);
            }
        }
    });
}

#[test]
fn tokens_sampled_from_the_top_k_logits_are_those_of_the_cpu() {
    let folder = Tiny::named("llama").folder();
    let sample = |model: BlockingModel| {
        let request = || {
            CompletionRequest::from_tokens(reference_tokens(9))
                .set_sampler_max_len(40)
                .set_sampler_ignore_eos(true)
        };
        let random = || request().set_sampler_seed(7).set_sampler_temperature(1.5);
        [request().set_deterministic_sampler(), random().set_sampler_topk(20), random().set_sampler_topk(200)]
            .map(|request| model.send_completion_request(request).unwrap().choices.remove(0).text)
    };
    let expected = sample(f32_model(&folder, Device::Cpu).build_blocking().unwrap());
    for device in gpus() {
        assert_eq!(sample(f32_model(&folder, device).build_blocking().unwrap()), expected);
    }
}
