//! What only a GPU has: its kernels, offloading, recorded steps and its own memory.

use hanzo_engine_gpu::{Adapter, Attend, Spans};
use hanzo_engine_kernels::{CacheType, Span};

use super::architectures::{FULL_PRECISION, assert_matches, decoded};
use super::support::{
    Random, Tiny, assert_fails, builder, gpus, in_own_process, largest_difference, reference_tokens,
};
use crate::backend::{check_kernels, gpu};
use crate::{
    BlockingModel, CompletionRequest, Device, KernelCheck, ModelDType, Speculation, SystemInfo,
    TextModelBuilder,
};

fn exact(folder: &tempfile::TempDir, device: Device) -> TextModelBuilder {
    builder(folder).with_device(device).with_dtype(ModelDType::F32).with_speculation(Speculation::Off)
}

fn assert_passed(checks: Vec<KernelCheck>) {
    let failed: Vec<_> = checks.iter().filter(|check| !check.passed()).collect();
    assert!(checks.len() > 40 && failed.is_empty(), "{failed:#?}");
}

#[test]
fn each_kernel_matches_its_plain_form() {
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
fn layers_go_where_they_are_sent() {
    let tiny = Tiny::named("qwen3");
    let folder = tiny.folder();
    for gpu in gpus() {
        let (on_gpu, cpu) = (|| builder(&folder).with_device(gpu), Device::Cpu);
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
        let cramped = || builder(&folder).with_device(device).with_max_gpu_bytes(size * 3 / 4);
        assert_eq!(cramped().build_blocking().unwrap().layer_devices(), [Device::Cpu, device]);
        assert_fails(cramped().with_n_gpu_layers(-1).build_blocking(), "1 of the 2 layers would fit");
        assert_fails(cramped().with_max_cache_bytes(1 << 30).build_blocking(), "has room for a cache of");
    }
}

#[test]
fn recorded_steps_give_the_logits_of_the_cpu_alone_or_in_a_crowd() {
    // Nothing is recorded while another model is using the GPU.
    in_own_process(&[], || {
        let folder = Tiny::named("gemma3_text").folder();
        let expected = decoded(&exact(&folder, Device::Cpu).build_blocking().unwrap(), 0).concat();
        for device in gpus() {
            let model = exact(&folder, device).with_prefill_chunk(100).build_blocking().unwrap();
            for others in [0, 5, 0] {
                let error = largest_difference(&decoded(&model, others).concat(), &expected);
                assert!(error < FULL_PRECISION, "off by {error} among {others} others");
                assert!(model.stats().recorded_steps > 0);
            }
        }
    });
}

#[test]
fn tokens_drawn_from_the_best_logits_are_those_of_the_cpu() {
    let folder = Tiny::named("llama").folder();
    let draw = |model: BlockingModel| {
        let request = || {
            CompletionRequest::from_tokens(reference_tokens(9))
                .set_sampler_max_len(40)
                .set_sampler_ignore_eos(true)
        };
        let random = || request().set_sampler_seed(7).set_sampler_temperature(1.5);
        [request().set_deterministic_sampler(), random().set_sampler_topk(20), random().set_sampler_topk(200)]
            .map(|request| model.send_completion_request(request).unwrap().choices.remove(0).text)
    };
    let expected = draw(exact(&folder, Device::Cpu).build_blocking().unwrap());
    for device in gpus() {
        assert_eq!(draw(exact(&folder, device).build_blocking().unwrap()), expected);
    }
}

/// No model asks for these yet, so they are held to their formula.
#[test]
fn attention_caps_its_scores_and_leaves_weight_to_its_sinks() {
    let (tokens, dim, cap, sinks) = (70, 32, 1.5, [-1.0_f32, 4.0]);
    let mut random = Random::new("sinks");
    let [queries, keys, values] = [2, 1, 1]
        .map(|heads| Vec::from_iter((0..tokens * heads * dim).map(|_| random.below(17) as f32 / 8.0 - 1.0)));
    let expected = queries.chunks(dim).enumerate().flat_map(|(row, query)| {
        let weight =
            |key: &[f32]| (cap * (query.iter().zip(key).map(|(a, b)| a * b).sum::<f32>() / cap).tanh()).exp();
        let weights: Vec<_> = keys.chunks(dim).take(row / 2 + 1).map(weight).collect();
        let (total, values) = (weights.iter().sum::<f32>() + sinks[row % 2].exp(), &values);
        (0..dim).map(move |at| {
            weights.iter().zip(values.chunks(dim)).map(|(weight, value)| weight * value[at] / total).sum()
        })
    });
    let expected: Vec<f32> = expected.collect();
    for adapter in Adapter::cuda().into_iter().chain(Adapter::wgpu()) {
        let ours = gpu::session(|| {
            let gpu = adapter.open().unwrap();
            let spans = Spans::new(&[Span { start: 0, len: tokens, ahead: 0, pages: &[4, 2, 0, 1, 3] }]);
            let (mut cache, table) = (gpu.kv_pages(CacheType::F16, 1, dim), gpu.upload(spans.words.clone()));
            gpu.grow(&mut cache, 5).unwrap();
            let (qkv, sinks) =
                ([&queries, &keys, &values].map(|x| gpu.upload(x.clone())), gpu.upload(sinks.to_vec()));
            let (qkv, spans, sinks) = (qkv.each_ref(), (&spans, &table), Some(&sinks));
            let call = Attend { qkv, spans, scale: 1.0, window: None, soft_cap: Some(cap), sinks };
            gpu.download::<f32>(gpu.attend(&cache, call)).unwrap()
        });
        assert!(largest_difference(&ours, &expected) < FULL_PRECISION, "{adapter:?}");
    }
}
