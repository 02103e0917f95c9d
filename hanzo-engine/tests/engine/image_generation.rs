//! FLUX, against the images that diffusers generates from the same noise.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use hanzo_engine::{
    BlockingModel, DiffusionModelBuilder, ImageRequest, IsqType, Model, ModelDType, RequestBuilder,
    TextMessageRole,
};
use hanzo_engine_cpu::DType;
use serde_json::json;

use super::support::{Pipeline, Tiny, assert_fails, builder, on, printed_by, targets};

/// In levels of 255, of which a half is the rounding to bytes.
const EXACT: f32 = 0.55;
/// Mean errors. Two unrelated pictures differ by about 60.
const EIGHT_BITS: f32 = 3.0;
const FOUR_BITS: f32 = 20.0;

fn precise(builder: DiffusionModelBuilder) -> BlockingModel {
    builder.with_dtype(ModelDType::F32).build_blocking().unwrap()
}

fn schnell() -> BlockingModel {
    precise(Pipeline::builder(&Pipeline::named("schnell").folder()))
}

fn small() -> ImageRequest {
    ImageRequest::new("a cat").with_size(16, 16).with_steps(1)
}

#[track_caller]
fn assert_within(errors: &[(String, f32)], limit: f32) {
    let wrong = Vec::from_iter(errors.iter().filter(|(_, error)| *error > limit));
    assert!(!errors.is_empty() && wrong.is_empty(), "{wrong:#?}");
}

/// Generates the image named `everywhere` on every target, and all the images on the default one.
fn assert_matches(pipeline: &Pipeline, everywhere: &str) {
    let folder = pipeline.folder();
    let picture = pipeline.image(everywhere);
    let error = |target| {
        picture.largest_error(&picture.generated_by(&precise(on(target, Pipeline::builder(&folder)))))
    };
    let mut errors = Vec::from_iter(targets().map(|target| (format!("{target:?}"), error(target))));
    let model = precise(Pipeline::builder(&folder));
    errors.extend(
        pipeline.pictures.iter().map(|own| (own.name.clone(), own.largest_error(&own.generated_by(&model)))),
    );
    assert_within(&errors, EXACT);
}

#[test]
fn schnell_matches_diffusers_whole_and_in_tiles() {
    assert_matches(&Pipeline::named("schnell").published(), "one step");
}

#[test]
fn dev_matches_diffusers() {
    assert_matches(&Pipeline::named("dev"), "guided");
}

#[cfg(feature = "hub")]
#[test]
fn the_real_tokenizer_of_t5_is_read() {
    use hanzo_engine_formats::{Checkpoint, ModelLocator};

    let locator = ModelLocator { model: "google-t5/t5-small".into(), ..ModelLocator::default() };
    let Checkpoint::Folder(real) = locator.open(&Default::default()).unwrap() else {
        panic!("it is a folder")
    };
    let mut pipeline = Pipeline::named("t5_tokenizer");
    pipeline.files["tokenizer_2/tokenizer.json"] =
        json!(*real.read_text("tokenizer.json").unwrap().unwrap().1);
    let model = precise(Pipeline::builder(&pipeline.folder()));
    let picture = &pipeline.pictures[0];
    assert_within(&[(picture.name.clone(), picture.largest_error(&picture.generated_by(&model)))], EXACT);
}

#[test]
fn a_gguf_transformer_with_the_original_names_matches_diffusers() {
    let (original, rest, files) =
        (Pipeline::named("gguf"), Pipeline::named("dev").folder(), tempfile::tempdir().unwrap());
    std::fs::remove_file(rest.path().join("transformer/diffusion_pytorch_model.safetensors")).unwrap();
    let picture = &original.pictures[0];
    let open = |prefix, dtype| {
        let file = original.gguf(prefix, dtype).save(&files, &format!("{prefix}{dtype}.gguf"));
        Pipeline::builder(&file).with_tok_model_id(rest.path().display())
    };
    let errors = ["", "model.diffusion_model."].map(|prefix| {
        (prefix.into(), picture.largest_error(&picture.generated_by(&precise(open(prefix, DType::F16)))))
    });
    assert_within(&errors, EXACT);

    let quantized = open("", DType::Q8_0);
    let error = picture.mean_error(&picture.generated_by(&quantized.clone().build_blocking().unwrap()));
    assert_within(&[("Q8_0".into(), error)], EIGHT_BITS);
    let llama = Tiny::named("llama").folder();
    assert_fails(
        quantized.with_tok_model_id(llama.path().display()).build_blocking(),
        "the diffusers pipeline",
    );
}

#[test]
fn quantizing_changes_the_image_a_little() {
    let pipeline = Pipeline::named("schnell");
    let folder = pipeline.folder();
    let picture = pipeline.image("one step");
    let error = |builder: DiffusionModelBuilder, isq| {
        let drawn = picture.generated_by(&builder.with_isq(isq).build_blocking().unwrap());
        assert!(picture.largest_error(&drawn) > EXACT, "nothing was quantized");
        picture.mean_error(&drawn)
    };
    let errors = targets()
        .map(|target| (format!("{target:?}"), error(on(target, Pipeline::builder(&folder)), IsqType::Q8_0)));
    assert_within(&Vec::from_iter(errors), EIGHT_BITS);
    assert_within(&[("Q4K".into(), error(Pipeline::builder(&folder), IsqType::Q4K))], FOUR_BITS);
}

#[test]
fn offloaded_components_generate_the_same_image() {
    let printed = printed_by(&[], || {
        let pipeline = Pipeline::named("schnell");
        let folder = pipeline.folder();
        let picture = pipeline.image("one step");
        let within = |bytes| {
            let mut builder = Pipeline::builder(&folder).with_logging();
            builder.config.overrides.available_memory = Some(bytes);
            builder.build_blocking()
        };
        let [resident, offloaded] = [1 << 30, 2_800_000].map(|bytes| within(bytes).unwrap());
        let first = picture.generated_by(&resident).image;
        assert!((0..2).all(|_| picture.generated_by(&offloaded).image == first));
        assert_fails(within(1 << 20), "quantize them");
    });
    assert_eq!(printed.matches("loaded in turn").count(), 1, "{printed}");
}

#[test]
fn each_image_has_the_next_seed_and_each_step_is_reported() {
    let (model, pictures, reports) =
        (schnell(), Pipeline::named("schnell").pictures, Arc::new(Mutex::new(Vec::new())));
    let kept = Arc::clone(&reports);
    let request = pictures[0].request().with_count(2);
    let drawn = model
        .generate_image(request.with_progress(move |done, all| kept.lock().unwrap().push((done, all))))
        .unwrap();
    assert_eq!(Vec::from_iter(drawn.iter().map(|image| image.seed)), [7, 8]);
    assert_within(
        &[0, 1].map(|at| (pictures[at].name.clone(), pictures[at].largest_error(&drawn[at]))),
        EXACT,
    );
    assert_eq!(*reports.lock().unwrap(), Vec::from_iter((1..=8).map(|done| (done, 8))));

    let [first, second] = [(); 2].map(|()| model.generate_image(small()).unwrap().remove(0));
    assert!(first.seed != second.seed && first.image != second.image);
    assert!(model.generate_image(small().with_seed(first.seed)).unwrap()[0].image == first.image);
    assert_eq!(model.generate_image(small().with_seed(u64::MAX).with_count(2)).unwrap()[1].seed, 0);
}

#[test]
fn a_job_holds_up_no_other_model_and_stops_when_it_is_dropped() {
    let (model, chatting) = (schnell(), Tiny::model());
    let ((report, reports), (hold, held)) = (flume::unbounded(), flume::bounded::<()>(0));
    let request = small().with_steps(5).with_progress(move |done, _| {
        report.send(done).unwrap();
        let _ = held.recv();
    });
    let mut job = Box::pin(Model::generate_image(&model, request));
    assert!(job.as_mut().now_or_never().is_none());
    assert_eq!(reports.recv(), Ok(1));

    let chat = RequestBuilder::new().add_message(TextMessageRole::User, "Hello").set_sampler_ignore_eos(true);
    assert_eq!(chatting.send_chat_request(chat.set_sampler_max_len(3)).unwrap().usage.completion_tokens, 3);

    drop(job);
    drop(hold);
    assert_eq!(model.generate_image(small()).unwrap().len(), 1);
    assert_eq!(reports.iter().count(), 0);
}

#[test]
fn bad_requests_are_refused() {
    let model = schnell();
    for (width, height) in [(0, 16), (16, 24), (2064, 16), (u32::MAX, u32::MAX)] {
        assert_fails(model.generate_image(small().with_size(width, height)), "a multiple of 16, up to 2048");
    }
    let prompt = |text: String| ImageRequest::new(text).with_size(16, 16);
    for (request, words) in [
        (small().with_steps(0), "between 1 and 200"),
        (small().with_steps(201), "between 1 and 200"),
        (small().with_count(0), "between 1 and 10"),
        (small().with_count(11), "between 1 and 10"),
        (small().with_guidance(f32::NAN), "between 0 and 30"),
        (small().with_guidance(3.5), "schnell takes no guidance"),
        (prompt("cat ".repeat(512)), "at most 512 tokens"),
        (prompt("x".repeat(1 << 20)), "at most 512 tokens"),
    ] {
        assert_fails(model.generate_image(request), words);
    }
    assert_eq!(model.generate_image(small().with_guidance(0.0)).unwrap().len(), 1);
    assert_fails(Tiny::model().generate_image(small()), "make images");
}

#[test]
fn pipelines_that_cannot_work_are_refused() {
    for (file, key, value, words) in [
        (
            "scheduler/scheduler_config.json",
            "use_karras_sigmas",
            json!(true),
            "`scheduler.use_karras_sigmas`",
        ),
        (
            "scheduler/scheduler_config.json",
            "num_train_timesteps",
            json!(500),
            "`scheduler.num_train_timesteps`",
        ),
        ("scheduler/scheduler_config.json", "_class_name", json!("DDIMScheduler"), "plain flow matching"),
        ("text_encoder/config.json", "logit_softcapping", json!(30), "`text_encoder.logit_softcapping`"),
        ("text_encoder_2/config.json", "dense_act_fn", json!("relu"), "`text_encoder_2.dense_act_fn`"),
        ("transformer/config.json", "patch_size", json!(2), "`transformer.patch_size`"),
        ("vae/config.json", "act_fn", json!("relu"), "`vae.act_fn`"),
        ("vae/config.json", "use_post_quant_conv", json!(true), "`vae.use_post_quant_conv`"),
        ("vae/config.json", "up_block_types", json!(["AttnUpDecoderBlock2D"]), "`vae.up_block_types`"),
        ("text_encoder_2/config.json", "d_model", json!(32), "not those of one"),
        ("transformer/config.json", "axes_dims_rope", json!([16, 56, 56]), "do not add up"),
        ("transformer/config.json", "num_layers", json!(3), "transformer_blocks.2"),
        ("vae/config.json", "norm_num_groups", json!(32), "its VAE"),
    ] {
        let mut pipeline = Pipeline::named("schnell");
        pipeline.files[file][key] = value;
        assert_fails(Pipeline::builder(&pipeline.folder()).build_blocking(), words);
    }
    let folder = Pipeline::named("schnell").folder();
    assert_fails(builder(&folder).build_blocking(), "DiffusionModelBuilder");
    std::fs::remove_file(folder.path().join("vae/diffusion_pytorch_model.safetensors")).unwrap();
    assert_fails(Pipeline::builder(&folder).build_blocking(), "no safetensors weights in vae");
}
