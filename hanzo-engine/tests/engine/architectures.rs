//! Every architecture against transformers, from every format and on every backend.

use hanzo_engine::{BlockingModel, IsqBits, IsqType, ModelDType, TextModelBuilder};
use hanzo_engine_cpu::DType;
use hanzo_engine_models::TextArchitecture;

use super::support::{Recording, Tiny, builder, far_logits, logits, on, reference_tokens, targets};

pub(super) const FULL_PRECISION: f32 = 1e-3;
const WITH_F16_CACHE: f32 = 2e-2;

#[track_caller]
pub(super) fn assert_matches(tiny: &Tiny, builder: TextModelBuilder, tolerance: f32) {
    let description = format!("{} with {:?}", tiny.name, builder.config);
    let model = builder.build_blocking().unwrap();
    for row in &tiny.rows {
        let error = row.largest_error(&logits(&model, &reference_tokens(row.position + 1)));
        assert!(error < tolerance, "off by {error} at position {}: {description}", row.position);
    }
}

/// The mean relative error of the logits, over the first few reference positions.
pub(super) fn relative_error(tiny: &Tiny, builder: TextModelBuilder) -> f32 {
    let model = builder.build_blocking().unwrap();
    let rows = &tiny.rows[..4];
    let errors =
        rows.iter().map(|row| row.relative_error(&logits(&model, &reference_tokens(row.position + 1))));
    errors.sum::<f32>() / rows.len() as f32
}

/// The factor by which a model's tolerance for quantization error is widened.
///
/// Rounding costs more with experts or a third layer. In llama.cpp, Q8_0 is off by up to 0.053 there, and by 0.035 on Llama.
pub(super) fn depth(tiny: &Tiny) -> f32 {
    if tiny.choosing_all().is_some() || tiny.config["num_hidden_layers"] != 2 { 1.5 } else { 1.0 }
}

#[test]
fn every_architecture_has_a_checkpoint_in_both_formats() {
    let covered: Vec<_> = Tiny::all()
        .chain(Tiny::all_of("readers"))
        .filter_map(|tiny| {
            let architecture = TextArchitecture::for_config(&tiny.config).unwrap();
            // llama.cpp has no form for some architectures.
            (architecture.gguf.names.is_empty() || tiny.gguf(DType::F32).is_some())
                .then_some(architecture.name)
        })
        .collect();
    // Kimi K2 is DeepSeek V3 under another name.
    for architecture in
        TextArchitecture::all().filter(|entry| entry.capabilities.is_standalone && entry.name != "kimi_k2")
    {
        assert!(
            covered.contains(&architecture.name),
            "add {} to models.py or readers.py in tests/reference",
            architecture.name
        );
    }
}

#[test]
fn a_model_with_a_type_of_its_own_loads_by_its_class() {
    let tiny = Tiny::named("deepseek_v3");
    let renamed = tiny.clone().with("model_type", "zen9").with("architectures", ["DeepseekV3ForCausalLM"]);
    for tiny in [renamed, tiny.with("model_type", "kimi_k2")] {
        assert_matches(&tiny, builder(&tiny.folder()).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn logits_match_transformers_on_every_backend() {
    for tiny in Tiny::all() {
        let folder = tiny.folder();
        for target in targets() {
            assert_matches(&tiny, on(target, builder(&folder)).with_dtype(ModelDType::F32), FULL_PRECISION);
        }
    }
}

#[test]
fn models_that_choose_all_their_experts_match_transformers() {
    for tiny in Tiny::all().filter(|tiny| tiny.choosing_all().is_some()).map(Tiny::steady) {
        assert_matches(&tiny, builder(&tiny.folder()).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn safetensors_load_at_any_width_whole_or_sharded() {
    for tiny in Tiny::all().map(Tiny::steady) {
        for (dtype, shards) in [(DType::F32, 1), (DType::F16, 3), (DType::BF16, 2)] {
            assert_matches(&tiny, builder(&tiny.folder_in(dtype, shards)), WITH_F16_CACHE);
        }
    }
}

#[test]
fn gguf_files_match_transformers() {
    let folder = tempfile::tempdir().unwrap();
    for tiny in Tiny::all() {
        if let Some(file) = tiny.gguf(DType::F16) {
            assert_matches(
                &tiny,
                builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
                FULL_PRECISION,
            );
        }
    }
}

#[test]
fn quantized_models_stay_near_transformers_on_every_backend() {
    for tiny in Tiny::all().map(Tiny::steady) {
        let folder = tiny.folder();
        for target in targets() {
            let error_8_bit = relative_error(&tiny, on(target, builder(&folder)).with_isq(IsqType::Q8_0));
            let error_4_bit =
                relative_error(&tiny, on(target, builder(&folder)).with_auto_isq(IsqBits::Four));
            assert!(
                0.001 < error_8_bit
                    && error_8_bit < 0.04 * depth(&tiny)
                    && error_8_bit < error_4_bit
                    && error_4_bit < 0.25 * depth(&tiny),
                "{}: {error_8_bit} and {error_4_bit}",
                tiny.name
            );
        }
    }
}

#[test]
fn each_bit_of_a_quantized_type_buys_accuracy() {
    let tiny = Tiny::named("qwen3");
    let folder = tempfile::tempdir().unwrap();
    let original = tiny.folder();
    for ascending_types in
        [&["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"][..], &["Q4_0", "Q5_0"], &["Q4_1", "Q5_1"]]
    {
        let errors = ascending_types.iter().map(|name| {
            let dtype = DType::ALL.into_iter().find(|dtype| dtype.to_string() == *name).unwrap();
            let file = tiny.gguf(dtype).unwrap().save(&folder, "tiny.gguf");
            [
                relative_error(&tiny, builder(&file)),
                relative_error(&tiny, builder(&original).with_isq(name.parse().unwrap())),
            ]
        });
        let errors: Vec<_> = errors.collect();
        assert!(
            errors.is_sorted_by(|a, b| a[0] > b[0] && a[1] > b[1]) && errors[0][0] < 1.0,
            "{ascending_types:?}: {errors:?}"
        );
    }
}

/// The logits of each position from 280 to 300, decoded after a prompt of the earlier ones, in a batch with
/// `others` unrelated requests.
pub(super) fn decoded(model: &BlockingModel, others: usize) -> Vec<Vec<f32>> {
    let tokens = reference_tokens(301);
    let recording = Recording::default();
    let other = |index: usize| Recording::default().request(&tokens[index..60 * index], 29 * index);
    let mut requests: Vec<_> = (1..=others).map(other).collect();
    requests.insert(others / 2, recording.request(&tokens, 281));
    assert!(model.send_completion_batch(requests).iter().all(Result::is_ok));
    recording.rows()
}

#[test]
fn logits_have_the_same_bits_however_they_are_computed() {
    for tiny in Tiny::all() {
        let folder = tiny.folder();
        for builder in [builder(&folder), builder(&folder).with_auto_isq(IsqBits::Four)] {
            let build = |builder: TextModelBuilder| builder.build_blocking().unwrap();
            let unchunked = build(builder.clone().with_prefill_chunk(1000).with_prefix_cache_n(None));
            let expected = decoded(&unchunked, 0);
            assert!(
                expected[20] == logits(&unchunked, &reference_tokens(301)),
                "{}: prefill and decode differ",
                tiny.name
            );
            for (chunk, threads) in [(1, 1), (13, 3), (256, 2)] {
                let model = build(builder.clone().with_prefill_chunk(chunk).with_threads(threads));
                assert!(decoded(&model, 5) == expected, "{}: cold, in chunks of {chunk}", tiny.name);
                let before = model.stats().computed_tokens;
                assert!(decoded(&model, 0) == expected, "{}: warm, in chunks of {chunk}", tiny.name);
                let computed = model.stats().computed_tokens - before;
                assert!(
                    computed < 100,
                    "{}: {computed} tokens were computed, so the cache was not used",
                    tiny.name
                );
            }
        }
    }
}

#[test]
fn a_dtype_is_applied() {
    let folder = Tiny::named("llama").folder();
    let [auto, full] =
        [ModelDType::Auto, ModelDType::F32].map(|dtype| far_logits(builder(&folder).with_dtype(dtype)));
    assert!(auto != full, "the cache's precision should show");
    let rounded = relative_error(&Tiny::named("llama"), builder(&folder).with_dtype(ModelDType::BF16));
    assert!(rounded < 0.01, "BF16 matmuls are off by {rounded}");
}

#[test]
fn a_bf16_gguf_file_has_bf16_matmuls_by_default() {
    let tiny = Tiny::named("llama");
    let folder = tempfile::tempdir().unwrap();
    let path = tiny.gguf(DType::BF16).unwrap().save(&folder, "tiny.gguf");
    assert!(far_logits(builder(&path)) == far_logits(builder(&path).with_dtype(ModelDType::BF16)));
    assert!(relative_error(&tiny, builder(&path)) < 0.01);
    assert_matches(&tiny, builder(&path).with_dtype(ModelDType::F32), FULL_PRECISION);
}
