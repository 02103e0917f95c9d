//! Choosing a device, a KV cache type and a KV block size. These run with or without a GPU.

use hanzo_engine::{CompletionRequest, Device, PagedCacheType, SystemInfo};
use hanzo_engine_backend::Kernels;

use super::architectures::{decoded, relative_error};
use super::support::{Target, Tiny, assert_fails, builder, on, reference_tokens, targets};

#[test]
fn devices_have_names() {
    for name in ["auto", "cpu", "cuda:1", "wgpu:0", "metal"] {
        assert_eq!(name.parse::<Device>().unwrap().to_string(), name);
    }
    assert_eq!(" CUDA".parse::<Device>().unwrap(), Device::Cuda(0));
    for name in ["", "gpu", "cpu:0", "cuda:-1", "metal:1"] {
        assert_fails(name.parse::<Device>(), "cuda:N");
    }
}

#[test]
fn a_missing_device_is_an_error() {
    let folder = Tiny::named("llama").folder();
    for (device, is_built) in
        [(Device::Cuda(99), cfg!(feature = "cuda")), (Device::Wgpu(99), cfg!(feature = "wgpu"))]
    {
        let message = if is_built { format!("there is no {device}") } else { "needs a build with".into() };
        assert_fails(builder(&folder).with_device(device).build_blocking(), &message);
        assert_fails(SystemInfo::check_kernels(device), &message);
    }
}

#[test]
fn auto_takes_only_a_real_gpu() {
    let real = SystemInfo::gpus().into_iter().find(|gpu| gpu.name.is_ok() && !gpu.is_software);
    let model = builder(&Tiny::named("llama").folder()).with_device(Device::Auto).build_blocking().unwrap();
    assert_eq!(model.layer_devices(), [real.map_or(Device::Cpu, |gpu| gpu.device); 2]);
}

#[test]
fn placements_that_contradict_themselves_are_refused() {
    let folder = Tiny::named("llama").folder();
    let auto = || builder(&folder).with_device(Device::Auto);
    assert_fails(builder(&folder).with_n_gpu_layers(1).build_blocking(), "the device is the CPU");
    assert_fails(auto().with_device_layers([(Device::Cpu, 3)]).build_blocking(), "only 2 layers");
    assert_fails(auto().with_device_layers([(Device::Auto, 1)]).build_blocking(), "name each device");
    assert_fails(
        auto().with_device_layers([(Device::Cpu, 1)]).with_n_gpu_layers(1).build_blocking(),
        "cannot be given",
    );
    assert_fails(auto().with_memory_fraction(f64::NAN).build_blocking(), "at most 1");
    assert_fails(auto().with_block_size(24).build_blocking(), "multiple of 16");
}

#[test]
fn an_fp8_cache_is_half_the_size_and_stays_near_transformers() {
    let tiny = Tiny::named("qwen3");
    let folder = tiny.folder();
    let has_cache_types = |target: &Target| matches!(target, Target::Gpu(_) | Target::Cpu(Kernels::Cpu(_)));
    for target in targets().filter(has_cache_types) {
        let [(f16_error, f16_context), (fp8_error, fp8_context)] =
            [PagedCacheType::Auto, PagedCacheType::F8E4M3].map(|cache_type| {
                let builder =
                    on(target, builder(&folder)).with_cache_type(cache_type).with_max_cache_bytes(1 << 17);
                (
                    relative_error(&tiny, builder.clone().with_max_cache_bytes(1 << 22)),
                    builder.build_blocking().unwrap().context_length(),
                )
            });
        assert!(f16_error < fp8_error && fp8_error < 0.1, "{target:?}: {f16_error} and {fp8_error}");
        assert_eq!(fp8_context / 32, f16_context / 16, "{target:?}");
    }
}

#[test]
fn a_q8_cache_is_nearer_than_fp8_and_only_for_the_cpu() {
    let tiny = Tiny::named("qwen3");
    let folder = tiny.folder();
    for target in targets() {
        let with_cache = |cache_type| on(target, builder(&folder)).with_cache_type(cache_type);
        match target {
            Target::Cpu(Kernels::Cpu(_)) => {
                let [f16_error, q8_error, fp8_error] =
                    [PagedCacheType::Auto, PagedCacheType::Q8, PagedCacheType::F8E4M3]
                        .map(|cache_type| relative_error(&tiny, with_cache(cache_type)));
                assert!(
                    f16_error < q8_error && q8_error < fp8_error,
                    "{target:?}: {f16_error}, {q8_error} and {fp8_error}"
                );
            }
            Target::Gpu(_) => {
                assert_fails(with_cache(PagedCacheType::Q8).build_blocking(), "only the CPU has q8")
            }
            Target::Cpu(_) => {}
        }
    }
}

#[test]
fn a_q4_cache_holds_over_three_times_the_context_and_is_refused_where_it_cannot_run() {
    let folder = Tiny::named("qwen3").folder();
    let [f16_context, q4_context] = [PagedCacheType::Auto, PagedCacheType::Q4].map(|cache_type| {
        let builder = builder(&folder).with_cache_type(cache_type).with_max_cache_bytes(1 << 17);
        builder.build_blocking().unwrap().context_length()
    });
    assert!(q4_context > 3 * f16_context, "{q4_context} and {f16_context}");

    let with_q4 = |folder| builder(folder).with_cache_type("q4".parse().unwrap());
    for target in targets().filter(|target| matches!(target, Target::Gpu(_))) {
        assert_fails(on(target, with_q4(&folder)).build_blocking(), "only the CPU has q8 and q4");
    }
    for folder in &["deepseek_v3", "deepseek_v4"].map(|name| Tiny::named(name).folder()) {
        assert_fails(with_q4(folder).build_blocking(), "q4 cannot hold this model's latent");
    }
}

#[test]
fn a_q4_cache_stays_near_transformers_with_the_same_bits_however_it_is_filled() {
    // These have sinks and windows, layers that share a cache, and keys of 48 with values of 32.
    for name in ["qwen3", "gpt_oss", "gemma4_text", "mimo_v2_flash"] {
        let tiny = Tiny::named(name);
        let folder = tiny.folder();
        let with_q4 = builder(&folder).with_cache_type(PagedCacheType::Q4);
        // Four bits leave a tenth of noise in each key and value, and random weights share nothing between keys.
        let error = relative_error(&tiny, with_q4.clone());
        assert!(error < 0.4, "{name} is off by {error}");

        let unchunked = with_q4.clone().with_prefill_chunk(1000).with_prefix_cache_n(None);
        let expected = decoded(&unchunked.build_blocking().unwrap(), 0);
        let model = with_q4.with_prefill_chunk(13).with_threads(3).build_blocking().unwrap();
        assert!(decoded(&model, 5) == expected, "{name} in a batch");
        let before = model.stats().computed_tokens;
        assert!(decoded(&model, 0) == expected, "{name} from the prefix cache");
        assert!(model.stats().computed_tokens - before < 100);
    }
}

#[test]
fn prefixes_are_shared_in_whole_blocks_with_the_same_bits() {
    let folder = Tiny::named("llama").folder();
    let [small, large] = [(16, 112), (48, 96)].map(|(block_size, shared)| {
        let model = builder(&folder).with_block_size(block_size).build_blocking().unwrap();
        let cached_tokens = |len| {
            let request = CompletionRequest::from_tokens(reference_tokens(len)).set_sampler_max_len(1);
            model.send_completion_request(request).unwrap().usage.cached_tokens
        };
        assert_eq!([cached_tokens(120), cached_tokens(200)], [0, shared]);
        decoded(&model, 2)
    });
    assert!(small == large);
}
