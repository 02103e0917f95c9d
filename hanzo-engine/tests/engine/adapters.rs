//! LoRA and X-LoRA against PEFT, and choosing adapters for each request.

use hanzo_engine::{BlockingModel, CompletionRequest, IsqType, ModelDType, TextModelBuilder};
use hanzo_engine_cpu::DType;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{
    Adapted, Recording, Tiny, assert_fails, builder, expected_folder, gpus, largest_difference, logits, on,
    reference_tokens, targets,
};

const UNMERGED_CASES: [&str; 8] =
    ["lora", "rslora", "patterns", "fused", "hybrid", "experts", "experts-stacked", "experts-interleaved"];

fn in_f32(builder: TextModelBuilder) -> TextModelBuilder {
    builder.with_dtype(ModelDType::F32)
}

/// A request that records the logits of four positions after a prompt of 60 tokens.
fn request(recording: &Recording, adapters: &[&str]) -> CompletionRequest {
    recording
        .request(&reference_tokens(63), 60)
        .set_adapters(adapters.iter().map(|&name| name.into()).collect())
}

fn logits_with(model: &BlockingModel, adapters: &[&str]) -> Vec<Vec<f32>> {
    let recording = Recording::default();
    model.send_completion_request(request(&recording, adapters)).unwrap();
    recording.rows()
}

#[test]
fn an_unmerged_lora_matches_peft_on_every_backend() {
    for Adapted { tiny, base, source, .. } in &UNMERGED_CASES.map(Adapted::named) {
        for target in targets() {
            assert_matches(tiny, in_f32(on(target, builder(base))).with_lora(source), FULL_PRECISION);
        }
    }
}

#[test]
fn a_merged_adapter_matches_peft_and_can_be_written() {
    for name in UNMERGED_CASES.into_iter().chain(["embeddings"]) {
        let Adapted { tiny, base, source, .. } = &Adapted::named(name);
        let merged = in_f32(builder(base)).with_merged_lora(source);
        assert_matches(tiny, merged.clone(), FULL_PRECISION);
        assert_matches(tiny, merged.write_uqff(base.path().join("merged.uqff")), FULL_PRECISION);
    }
}

#[test]
fn either_format_of_adapter_fits_either_format_of_model() {
    let Adapted { tiny, base, source, .. } = &Adapted::named("patterns");
    let gguf = tiny.gguf(DType::F16).unwrap().save(base, "tiny.gguf");
    for model in [base.path(), &gguf] {
        for adapter in [source.clone(), expected_folder().join("stored/lora.gguf").display().to_string()] {
            assert_matches(tiny, in_f32(builder(model)).with_lora(&adapter), FULL_PRECISION);
            assert_matches(tiny, in_f32(builder(model)).with_merged_lora(&adapter), FULL_PRECISION);
        }
    }
}

#[test]
fn a_peft_adapter_fits_the_stacked_experts_and_the_tiled_heads_of_gguf() {
    for Adapted { tiny, base, source, .. } in &["experts", "experts-stacked", "hybrid"].map(Adapted::named) {
        let gguf = tiny.gguf(DType::F32).unwrap().save(base, "tiny.gguf");
        assert_matches(tiny, in_f32(builder(&gguf)).with_lora(source), FULL_PRECISION);
        assert_matches(tiny, in_f32(builder(&gguf)).with_merged_lora(source), FULL_PRECISION);
    }
}

#[test]
fn an_adapter_of_experts_changes_only_its_own_requests_in_a_batch() {
    let Adapted { base, source, .. } = &Adapted::named("experts");
    let model = || builder(base).with_adapter("a", source).with_prefill_chunk(50).build_blocking().unwrap();
    let choices: [&[&str]; 3] = [&[], &["a"], &[]];
    let alone = choices.map(|names| logits_with(&model(), names));
    assert!(alone[0] != alone[1]);
    assert!(alone[0] == logits_with(&builder(base).build_blocking().unwrap(), &[]));

    let recordings = choices.map(|_| Recording::default());
    let requests = recordings.iter().zip(choices).map(|(recording, names)| request(recording, names));
    assert!(model().send_completion_batch(requests).into_iter().all(|response| response.is_ok()));
    assert!(recordings.map(|recording| recording.rows()) == alone);
}

#[cfg(feature = "vision")]
#[test]
fn an_adapter_that_changes_an_image_encoder_matches_peft() {
    use super::vision::{assert_matches, vision_builder};

    for Adapted { tiny, base, source, .. } in &["sight-gemma3", "sight-qwen2_5_vl"].map(Adapted::named) {
        assert_matches(tiny, vision_builder(base).with_lora(source));
        assert_matches(tiny, vision_builder(base).with_merged_lora(source));
    }
}

#[cfg(feature = "vision")]
#[test]
fn an_image_is_encoded_anew_under_another_adapter() {
    use super::vision::{chat_of, run, vision_builder};

    let Adapted { tiny, base, source, .. } = &Adapted::named("sight-gemma3");
    let image_logits = |model: &BlockingModel| run(model, chat_of(&tiny.expected["chats"][1]), &[0]).0;
    let model = vision_builder(base).with_lora(source).build_blocking().unwrap();
    let adapted = image_logits(&model);
    model.unload_adapter("lora").unwrap();
    let plain = image_logits(&model);
    assert!(plain != adapted && plain == image_logits(&vision_builder(base).build_blocking().unwrap()));
}

#[test]
fn an_adapter_works_on_a_quantized_base() {
    let Adapted { tiny, base, source, .. } = &Adapted::named("lora");
    let gguf = tiny.gguf(DType::Q8_0).unwrap().save(base, "tiny.gguf");
    for quantized in [builder(&gguf), builder(base).with_isq(IsqType::Q8_0)] {
        let [unmerged, merged, unadapted] =
            [quantized.clone().with_lora(source), quantized.clone().with_merged_lora(source), quantized]
                .map(|builder| relative_error(tiny, builder));
        // A merge into a quantized file rounds its weights a second time.
        assert!(merged < 0.04 * 2f32.sqrt(), "{merged}");
        assert!(unmerged < 0.04, "{unmerged}");
        assert!(unadapted > 0.2, "{unadapted}");
    }
}

#[test]
fn x_lora_matches_peft() {
    for Adapted { tiny, base, source, .. } in &["xlora", "xlora-layerwise"].map(Adapted::named) {
        for target in targets() {
            assert_matches(tiny, in_f32(on(target, builder(base))).with_xlora(source), FULL_PRECISION);
        }
        let [whole, stepwise] = [1000, 1].map(|chunk| {
            builder(base).with_xlora(source).with_prefill_chunk(chunk).build_blocking().unwrap()
        });
        assert!(logits_with(&whole, &[]) == logits_with(&stepwise, &[]));
        assert_fails(whole.load_adapter("more", source), "X-LoRA");
    }
}

#[test]
fn adapters_share_a_batch_and_a_prefix_cache_without_mixing() {
    let [first, second] = ["lora", "rslora"].map(Adapted::named);
    let both = builder(&first.base)
        .with_isq(IsqType::Q4_0)
        .with_adapter("a", &first.source)
        .with_adapter("b", &second.source);
    let choices: [&[&str]; 4] = [&["a"], &[], &["b"], &["a", "b"]];
    let alone = choices.map(|names| logits_with(&both.clone().build_blocking().unwrap(), names));
    assert!((0..4).all(|index| !alone[..index].contains(&alone[index])));
    assert!(
        alone[1] == logits_with(&builder(&first.base).with_isq(IsqType::Q4_0).build_blocking().unwrap(), &[])
    );

    let model = both.with_prefill_chunk(50).build_blocking().unwrap();
    for cached in [0, 48] {
        let recordings = choices.map(|_| Recording::default());
        for response in model.send_completion_batch(
            recordings.iter().zip(choices).map(|(recording, names)| request(recording, names)),
        ) {
            assert_eq!(response.unwrap().usage.cached_tokens, cached);
        }
        assert!(recordings.map(|recording| recording.rows()) == alone);
    }
}

#[test]
fn a_gpu_follows_a_change_of_adapter_between_steps() {
    let Adapted { base, source, .. } = &Adapted::named("lora");
    let source = in_f32(builder(base)).with_adapter("a", source);
    let cpu = source.clone().build_blocking().unwrap();
    for device in gpus() {
        let gpu = source.clone().with_device(device).build_blocking().unwrap();
        for names in [&[][..], &["a"], &[]] {
            let error =
                largest_difference(&logits_with(&gpu, names).concat(), &logits_with(&cpu, names).concat());
            assert!(error < FULL_PRECISION, "{names:?} is off by {error}");
        }
    }
}

#[test]
fn adapters_come_and_go_while_the_model_runs() {
    let [first, second] = ["lora", "rslora"].map(Adapted::named);
    let model = in_f32(builder(&first.base)).with_lora(&first.source).build_blocking().unwrap();
    let prompt = reference_tokens(41);
    assert!(first.tiny.rows[3].largest_error(&logits(&model, &prompt)) < FULL_PRECISION);
    model.unload_adapter("lora").unwrap();
    assert!(Tiny::named("llama").rows[3].largest_error(&logits(&model, &prompt)) < FULL_PRECISION);

    // A name that is used again must not find the old adapter's blocks in the prefix cache.
    let [old, new] = [&first, &second].map(|adapted| {
        model.load_adapter("a", &adapted.source).unwrap();
        assert_eq!(model.adapters(), ["a"]);
        assert_fails(model.load_adapter("a", &adapted.source), "is taken");
        let rows = logits_with(&model, &["a"]);
        model.unload_adapter("a").unwrap();
        rows
    });
    let fresh_model = in_f32(builder(&first.base)).with_lora(&second.source).build_blocking().unwrap();
    assert!(old != new);
    assert!(new == logits_with(&fresh_model, &["lora"]));
    assert_fails(model.send_completion_request(request(&Recording::default(), &["a"])), "`a` is not loaded");
}

#[test]
fn a_wrong_adapter_is_refused_and_the_model_goes_on() {
    let model = Tiny::model();
    let fitting = Adapted::named("lora");
    let before = logits_with(&model, &[]);
    for (name, message) in [("fused", "another model"), ("embeddings", "merge it"), ("xlora", "--xlora")] {
        assert_fails(model.load_adapter("a", &Adapted::named(name).source), message);
    }
    assert_fails(model.load_adapter("base", &fitting.source), "is taken");
    let smaller = Tiny::of("stored", "model").folder();
    assert_fails(builder(&smaller).with_merged_lora(&fitting.source).build_blocking(), "another model");
    assert_fails(builder(&fitting.source).build_blocking(), "it is an adapter");

    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"]
        .map(|name| std::path::Path::new(&fitting.source).join(name));
    std::fs::File::options().write(true).open(weights).unwrap().set_len(9000).unwrap();
    assert_fails(model.load_adapter("a", &fitting.source), "cut short");
    for (key, value) in
        [("use_dora", "true"), ("kasa_config", r#"{"beta": 1}"#), ("init_lora_weights", r#""pissa""#)]
    {
        std::fs::write(&config, format!(r#"{{"peft_type": "LORA", "{key}": {value}}}"#)).unwrap();
        assert_fails(model.load_adapter("a", &fitting.source), key);
    }
    assert_fails(model.load_adapter("a", &Adapted::named("experts").source), "another model");
    assert!(model.adapters().is_empty() && logits_with(&model, &[]) == before);
}
