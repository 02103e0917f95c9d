//! What only a GPU has: its kernels, layer offloading, CUDA graphs and its own memory limit.

mod kernels;
mod refusals;
mod steps;

use hanzo_engine::{Device, Error, ModelDType, Speculation, SystemInfo, TextModelBuilder};
use hanzo_engine_backend::gpu;
use hanzo_engine_core::error::catch_panic;

use super::architectures::{FULL_PRECISION, assert_matches};
use super::support::{Tiny, assert_fails, builder, gpus, in_own_process, printed_by, skip_for_lack_of_a_gpu};

/// The GPUs that are emulated on the CPU. Like integrated ones, they take their memory from the host's.
fn software_gpus() -> Vec<Device> {
    let working = SystemInfo::gpus().into_iter().filter(|gpu| gpu.is_software && gpu.name.is_ok());
    let found = Vec::from_iter(working.map(|gpu| gpu.device));
    if found.is_empty() {
        skip_for_lack_of_a_gpu();
    }
    found
}

fn f32_model(folder: &tempfile::TempDir, device: Device) -> TextModelBuilder {
    builder(folder).with_device(device).with_dtype(ModelDType::F32).with_speculation(Speculation::Off)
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
fn memory_that_a_gpu_shares_with_the_host_is_counted_once() {
    let folder = Tiny::named("llama").folder();
    let weight_bytes = folder.path().join("model.safetensors").metadata().unwrap().len();
    for device in software_gpus() {
        let load = |available: u64, layers| {
            let mut builder = builder(&folder).with_device(device).with_n_gpu_layers(layers);
            builder.config.overrides.available_memory = Some(available);
            builder.build_blocking()
        };
        // Either device alone has room for its part of the weights.
        assert_fails(load(weight_bytes * 9 / 10, 1), "the weights need");
        for layers in [1, -1] {
            let available = weight_bytes + (4 << 20);
            let cache_bytes = load(available, layers).unwrap().stats().cache_limit_bytes;
            assert!(cache_bytes > 1 << 20 && weight_bytes + cache_bytes <= available, "{cache_bytes}");
        }
    }
}

#[test]
fn auto_keeps_to_the_cpu_beside_a_slower_integrated_gpu() {
    for device in software_gpus() {
        assert!(!gpu::would_choose(device, 1).unwrap());
    }
}
