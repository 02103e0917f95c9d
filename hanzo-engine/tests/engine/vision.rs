//! Vision models against transformers, and what their caches may and may not reuse.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use hanzo_engine::TextMessageRole::{Assistant, Custom, User};
use hanzo_engine::{
    BlockingModel, Cluster, IsqType, Message, ModelBuilder, ModelDType, ModelKind, RequestBuilder, Split,
    Usage, VisionMessages, VisionModelBuilder,
};
use hanzo_engine_cpu::DType;
use hanzo_engine_models::vision::VisionArchitecture;
use image::{DynamicImage, GrayImage, Rgb, RgbImage};
use serde_json::{Value, json};

use super::support::{
    KEPT_LOGITS, Random, Recording, Tiny, assert_fails, builder, expected, gguf_tensor, items,
    largest_difference, on, scripted, targets, typed,
};

pub(super) const FULL_PRECISION: f32 = 1e-3;
/// Resizing rounds some pixels the other way.
pub(super) const WITH_RESIZING: f32 = 2e-2;

pub(super) fn vision_builder(path: &(impl AsRef<Path> + ?Sized)) -> VisionModelBuilder {
    VisionModelBuilder::new(path.as_ref().display()).with_threads(1).with_force_cpu()
}

pub(super) fn load(name: &str) -> BlockingModel {
    vision_builder(&Tiny::of("vision", name).folder()).build_blocking().unwrap()
}

pub(super) fn noise(width: u32, height: u32) -> DynamicImage {
    let mut random = Random::new(&format!("{width}x{height}"));
    RgbImage::from_fn(width, height, |_, _| Rgb([(); 3].map(|()| random.below(256) as u8))).into()
}

pub(super) fn chat_of(case: &Value) -> VisionMessages {
    let message = |(role, parts): (String, Vec<Value>)| {
        parts.iter().fold(Message::new(Custom(role), ""), |message, part| match part.as_str() {
            Some(text) => message.add_text(text),
            None => message.add_image(noise(typed(&part[0]), typed(&part[1]))),
        })
    };
    typed::<Vec<_>>(&case["messages"])
        .into_iter()
        .map(message)
        .fold(VisionMessages::new(), VisionMessages::push)
}

/// The logits before each token of `answer`.
pub(super) fn run(model: &BlockingModel, chat: VisionMessages, answer: &[u32]) -> (Vec<Vec<f32>>, Usage) {
    let recording = Recording::default();
    let request = scripted(recording.of(RequestBuilder::from(chat)), answer).set_sampler_ignore_eos(true);
    let usage = model.send_chat_request(request).unwrap().usage;
    (recording.rows(), usage)
}

/// Llama 3.2 Vision has no logit for its image's token, so another stands in for it.
fn in_our_prompts(tiny: &Tiny, token: u32) -> u32 {
    if tiny.name == "mllama" && token == 260 { 0 } else { token }
}

/// The largest error in the logits of each chat, whose prompt must be exactly transformers'.
pub(super) fn errors(tiny: &Tiny, builder: VisionModelBuilder) -> Vec<f32> {
    let model = builder.build_blocking().unwrap();
    let error = |case: &Value| {
        let prompt = typed::<Vec<u32>>(&case["prompt"]).into_iter().map(|token| in_our_prompts(tiny, token));
        assert_eq!(model.tokenize_chat(chat_of(case)).unwrap(), Vec::from_iter(prompt), "{}", tiny.name);
        let (rows, _) = run(&model, chat_of(case), &typed::<Vec<u32>>(&case["answer"]));
        largest_difference(
            rows.iter().flat_map(|row| row.iter().step_by(KEPT_LOGITS)),
            &typed::<Vec<Vec<f32>>>(&case["logits"]).concat(),
        )
    };
    items(&tiny.expected["chats"]).iter().map(error).collect()
}

#[track_caller]
pub(super) fn assert_matches(tiny: &Tiny, builder: VisionModelBuilder) {
    let target = format!("{:?}", builder.config);
    let errors = errors(tiny, builder.with_dtype(ModelDType::F32));
    // Idefics 3 resizes even an image of the right size.
    let unresized = if tiny.name == "idefics3" { WITH_RESIZING } else { FULL_PRECISION };
    let bounds = [FULL_PRECISION, WITH_RESIZING, WITH_RESIZING, unresized];
    assert!(
        errors.iter().zip(bounds).all(|(error, bound)| *error < bound),
        "{} on {target:?}: {errors:?}",
        tiny.name
    );
}

/// Goes on after a model fails, so that one run names them all.
pub(super) fn check_each(models: impl Iterator<Item = Tiny>, check: impl Fn(Tiny)) {
    let failed = models.filter_map(|tiny| {
        let name = tiny.name.clone();
        catch_unwind(AssertUnwindSafe(|| check(tiny))).err().map(|_| name)
    });
    assert_eq!(Vec::from_iter(failed), [""; 0]);
}

#[test]
fn every_architecture_matches_transformers_on_every_backend() {
    // The models that also take audio have tests of their own.
    let with_audio = Vec::from_iter(Tiny::all_of("hearing").map(|tiny| tiny.config["model_type"].clone()));
    let names = VisionArchitecture::all()
        .map(|entry| entry.name)
        .filter(|&name| Tiny::is_wanted(name) && !with_audio.contains(&name.into()));
    // SmolVLM is only another name for Idefics 3, and Qwen 4's mixture for its preview.
    let checkpoint_of = |name: &str| name.replace("smolvlm", "idefics3").replace("qwen4_moe", "qwen4_exp");
    let models = names.map(|name| Tiny::of("vision", &checkpoint_of(name)).with("model_type", name));
    let variants = Tiny::all_of("vision").filter(|tiny| tiny.name.contains('-'));
    check_each(models.chain(variants), |tiny| {
        let folder = tiny.folder();
        for target in targets() {
            assert_matches(&tiny, on(target, vision_builder(&folder)));
        }
    });
}

#[test]
fn every_architecture_matches_transformers_in_a_cluster() {
    check_each(Tiny::all_of("vision"), |tiny| {
        let folder = tiny.folder();
        for split in [Split::Tensor, Split::Layers] {
            let builder = vision_builder(&folder).with_cluster(Cluster::local(2).unwrap().with_split(split));
            match &*tiny.name {
                "mllama" => assert_fails(builder.build_blocking(), "cannot run in a cluster"),
                _ => assert_matches(&tiny, builder),
            }
        }
    });
}

#[test]
fn quantized_models_stay_near_transformers() {
    check_each(Tiny::all_of("vision"), |tiny| {
        let tiny = tiny.steady();
        let errors = errors(&tiny, vision_builder(&tiny.folder()).with_isq(IsqType::Q8_0));
        assert!(
            errors.iter().all(|error| (FULL_PRECISION..0.25).contains(error)),
            "{}: {errors:?}",
            tiny.name
        );
    });
}

#[test]
fn a_gguf_file_finds_its_mmproj_and_matches_transformers() {
    for tiny in Tiny::all_of("vision") {
        let (Some(decoder), folder) = (tiny.gguf(DType::F16), tempfile::tempdir().unwrap()) else { continue };
        let file = decoder.save(&folder, "Tiny-VL-Q4_K_M.gguf");
        tiny.projector(DType::F16).save(&folder, "mmproj-tiny-vl-f16.gguf");
        assert_matches(&tiny, vision_builder(&file));
        assert_matches(&tiny, vision_builder(&folder));
    }
}

#[test]
fn what_llama_cpps_converter_writes_of_a_model_and_its_tower_matches_transformers() {
    for name in ["qwen3_vl_moe-mmproj", "mistral3-mmproj"] {
        let tiny = Tiny::of("converted", name);
        let folder = tempfile::tempdir().unwrap();
        let file = tiny.gguf(DType::F16).unwrap().save(&folder, "tiny.gguf");
        let mut projector = tiny.projector(DType::F16);
        if name.starts_with("mistral3") {
            projector.tensors.push(gguf_tensor("v.token_embd.img_break", vec![96], DType::F32, &[0.0; 96]));
            // The file's one epsilon also serves the projector's norm, which has the decoder's. Published models' are equal.
            projector = projector.with("clip.vision.attention.layer_norm_epsilon", 0.02);
        } else {
            // The converter leaves out the processor's limits, which are tiny here.
            projector = projector
                .with("clip.vision.image_min_pixels", 256)
                .with("clip.vision.image_max_pixels", 4096);
        }
        projector.save(&folder, "mmproj-f16.gguf");
        assert_matches(&tiny, vision_builder(&file));

        projector.with("clip.vision.feature_layer", [1]).save(&folder, "mmproj-f16.gguf");
        assert_fails(vision_builder(&file).build_blocking(), "`clip.vision.feature_layer` = [1]");
    }
}

#[test]
fn another_models_mmproj_is_not_used() {
    let tiny = Tiny::of("vision", "qwen2_vl");
    let folder = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().save(&folder, "tiny.gguf");
    let kind = || ModelBuilder::new(file.display()).build_blocking().unwrap().kind();
    tiny.projector(DType::F16).save(&folder, "mmproj-other-f16.gguf");
    assert_eq!(kind(), ModelKind::Text);
    assert_fails(vision_builder(&file).build_blocking(), "put its mmproj file beside it");
    assert_matches(&tiny, vision_builder(&file).with_mmproj("mmproj-other-f16.gguf"));

    Tiny::of("vision", "gemma3").projector(DType::F16).save(&folder, "mmproj-F16.gguf");
    assert_eq!(kind(), ModelKind::Text);
    assert_fails(vision_builder(&file).build_blocking(), "made for another model");
    tiny.projector(DType::F16).save(&folder, "mmproj-F16.gguf");
    assert_eq!(kind(), ModelKind::Vision);
    assert_eq!(builder(&file).build_blocking().unwrap().kind(), ModelKind::Text);
    assert_fails(
        builder(&tiny.folder()).build_blocking(),
        "a vision model: load it with `VisionModelBuilder`",
    );
}

#[test]
fn logits_have_the_same_bits_however_they_are_computed() {
    check_each(Tiny::all_of("vision"), |tiny| {
        let folder = tiny.folder();
        let chats = Vec::from_iter(items(&tiny.expected["chats"]).iter().map(chat_of));
        let whole = vision_builder(&folder)
            .with_prefill_chunk(2000)
            .with_prefix_cache_n(None)
            .build_blocking()
            .unwrap();
        let expected: Vec<_> = chats.iter().map(|chat| run(&whole, chat.clone(), &[1, 2]).0).collect();
        for (chunk, threads) in [(1, 1), (13, 3)] {
            let model = vision_builder(&folder)
                .with_prefill_chunk(chunk)
                .with_threads(threads)
                .build_blocking()
                .unwrap();
            std::thread::scope(|scope| {
                for (chat, expected) in chats.iter().zip(&expected) {
                    let model = &model;
                    let name = &tiny.name;
                    scope.spawn(move || {
                        let (cold, _) = run(model, chat.clone(), &[1, 2]);
                        assert!(cold == *expected, "{name}: cold, in chunks of {chunk}");
                        let (warm, usage) = run(model, chat.clone(), &[1, 2]);
                        assert!(warm == *expected, "{name}: warm, in chunks of {chunk}");
                        // A shorter prompt may have no whole KV block outside a bidirectional span.
                        assert!(
                            usage.cached_tokens > 0 || usage.prompt_tokens < 48,
                            "{name}: the cache was not used"
                        );
                    });
                }
            });
        }
    });
}

#[test]
fn the_caches_are_keyed_on_what_an_image_shows() {
    let ask = |colour| {
        let message = Message::new(User, "Tell me, in a word or two, the colour of ");
        VisionMessages::new().push(
            message
                .add_image(DynamicImage::from(RgbImage::from_pixel(64, 64, Rgb(colour))))
                .add_text(", and no more than that."),
        )
    };
    let green = ask([0, 160, 0]);
    let orange = ask([255, 140, 0]);
    let later = green.clone().add_message(Assistant, "Green.").add_message(User, "Sure?");
    check_each(Tiny::all_of("vision"), |tiny| {
        let model = load(&tiny.name);
        let tokens = model.tokenize_chat(green.clone()).unwrap();
        let image_start = tokens.iter().position(|&token| token == in_our_prompts(&tiny, 260)).unwrap();
        let mut encoded_before = 0;
        for (chat, is_new) in [(&green, true), (&orange, true), (&green, false), (&later, false)] {
            let (rows, usage) = run(&model, chat.clone(), &[1, 2]);
            assert!(rows == run(&load(&tiny.name), chat.clone(), &[1, 2]).0, "{}", tiny.name);
            let encoded = model.stats().encoded_tiles - encoded_before;
            encoded_before += encoded;
            let reused = if is_new {
                usage.cached_tokens <= image_start
            } else {
                usage.cached_tokens + 32 > tokens.len()
            };
            assert!(
                reused && is_new == (encoded > 0),
                "{}: {usage:?} and {encoded} items encoded",
                tiny.name
            );
        }
        // With another text before it, the image's tokens are computed again, but its encoding is not.
        let moved = VisionMessages::new().add_message(User, "Hello").push(green.messages[0].clone());
        assert_eq!(
            (run(&model, moved, &[1]).1.cached_tokens, model.stats().encoded_tiles),
            (0, encoded_before)
        );
    });
}

#[test]
fn quoted_markers_stay_text_and_a_lost_image_is_an_error() {
    let model = load("idefics3");
    let chat = |text| VisionMessages::new().add_image_message(User, text, [noise(8, 8)]);
    let placeholders =
        |chat| model.tokenize_chat(chat).unwrap().into_iter().filter(|&token| token == 260).count();
    for parse in [false, true] {
        assert_eq!(placeholders(chat("<image> <image>").parse_control_tokens(parse)), placeholders(chat("")));
    }
    let folder = Tiny::of("vision", "idefics3").folder();
    let blind = vision_builder(&folder).with_chat_template("{{ messages[0].role }}");
    assert_fails(blind.build_blocking().unwrap().send_chat_request(chat("")), "shows 0 of the 1 images");
    assert_fails(Tiny::model().send_chat_request(chat("")), "reads only text");
    let too_many = VisionMessages::new().add_image_message(User, "", vec![noise(1, 1); 129]);
    assert_fails(model.send_chat_request(too_many), "at most 128 images");
}

#[test]
fn truncation_drops_whole_exchanges_and_never_part_of_an_image() {
    let (model, images) = (load("idefics3"), |count| vec![noise(96, 96); count]);
    let request = |chat| RequestBuilder::from(chat).with_truncate_sequence(true).set_sampler_max_len(1);
    let last = VisionMessages::new().add_image_message(User, "And this?", images(1));
    let long = VisionMessages::new()
        .add_image_message(User, "", images(9))
        .add_message(Assistant, "Noise.")
        .push(last.messages[0].clone());
    assert_fails(model.send_chat_request(long.clone()), "must have fewer than the context's 1024");
    assert_eq!(
        model.send_chat_request(request(long)).unwrap().usage.prompt_tokens,
        model.tokenize_chat(last).unwrap().len()
    );
    assert_fails(
        model.send_chat_request(request(VisionMessages::new().add_image_message(User, "", images(4)))),
        "fewer than",
    );
}

#[test]
fn a_limit_on_the_edge_makes_fewer_tokens() {
    for (name, placeholders) in [("idefics3", 16), ("qwen2_vl", 4 * 2)] {
        let model =
            vision_builder(&Tiny::of("vision", name).folder()).with_max_edge(32).build_blocking().unwrap();
        let tokens = model
            .tokenize_chat(VisionMessages::new().add_image_message(User, "", [noise(200, 100)]))
            .unwrap();
        assert_eq!(tokens.iter().filter(|&&token| token == 260).count(), placeholders);
    }
}

#[test]
fn smolvlm_reads_a_drawn_word_as_transformers_does() {
    const CELL: u32 = 24;
    let expected = expected("smolvlm");
    let letters: Vec<String> = typed(&expected["letters"]);
    let sign = GrayImage::from_fn((4 * letters.len() as u32 + 6) * CELL, 11 * CELL, |x, y| {
        let [column, row] = [x, y].map(|at| ((at / CELL) as usize).wrapping_sub(3));
        let is_ink = row < 5
            && column % 4 < 3
            && letters.get(column / 4).is_some_and(|cells| cells.as_bytes()[3 * row + column % 4] == b'1');
        [if is_ink { 0 } else { 255 }].into()
    });
    let model = VisionModelBuilder::new("HuggingFaceTB/SmolVLM-256M-Instruct")
        .with_dtype(ModelDType::F32)
        .build_blocking()
        .unwrap();
    let chat = VisionMessages::new().add_image_message(
        User,
        expected["question"].as_str().unwrap(),
        [DynamicImage::from(sign)],
    );
    assert_eq!(model.tokenize_chat(chat.clone()).unwrap(), typed::<Vec<u32>>(&expected["prompt"]));
    let answer = model
        .send_chat_request(RequestBuilder::from(chat).set_deterministic_sampler().set_sampler_max_len(20))
        .unwrap()
        .choices
        .remove(0);
    assert_eq!(answer.token_ids, typed::<Vec<u32>>(&expected["answer"]));
    assert!(answer.message.content.unwrap().to_uppercase().contains("HOTEL"));
}

#[test]
fn a_processor_setting_that_would_be_dropped_is_refused_by_name() {
    for (name, key, value, named) in [
        ("gemma3", "do_pan_and_scan", json!(true), "`image_processor.do_pan_and_scan` = true"),
        ("gemma3", "size", json!({"height": 64, "width": 32}), "`image_processor.size.height` = 64"),
        ("idefics2", "do_center_crop", json!(true), "`image_processor.do_center_crop`"),
        (
            "idefics3",
            "max_image_size",
            json!({"longest_edge": 16}),
            "`image_processor.max_image_size.longest_edge`",
        ),
        ("llama4", "resize_to_max_canvas", json!(true), "`image_processor.resize_to_max_canvas`"),
        ("llava", "do_center_crop", json!(false), "`image_processor.do_center_crop`"),
        ("llava", "crop_size", json!(8), "`image_processor.crop_size`"),
        ("llava", "size", json!({"shortest_edge": 8}), "`image_processor.size.shortest_edge`"),
        ("llava", "image_processor_type", json!("SiglipImageProcessor"), "`image_processor_type`"),
        ("llava_next", "image_grid_pinpoints", json!([[16, 16]]), "`image_processor.image_grid_pinpoints`"),
        ("minicpmo", "slice_mode", json!(false), "`image_processor.slice_mode`"),
        ("mistral3", "pad_size", json!({"height": 64, "width": 64}), "`image_processor.pad_size`"),
        ("mllama", "max_image_tiles", json!(1), "`image_processor.max_image_tiles`"),
        ("phi3_v", "do_flip_channel_order", json!(true), "`image_processor.do_flip_channel_order`"),
        ("qwen2_vl", "do_resize", json!(false), "`image_processor.do_resize`"),
        ("qwen3_vl", "merge_size", json!(1), "`image_processor.merge_size`"),
    ] {
        let mut tiny = Tiny::of("vision", name);
        tiny.files["preprocessor_config.json"][key] = value;
        assert_fails(vision_builder(&tiny.folder()).build_blocking(), named);
    }
}

#[test]
fn a_processor_config_with_every_default_written_out_loads() {
    let written_by_transformers = json!({
        "crop_size": null, "data_format": "channels_first", "default_to_square": true, "device": null,
        "disable_grouping": null, "do_center_crop": null, "do_convert_rgb": true, "do_normalize": true, "do_pad": null,
        "do_rescale": true, "do_resize": true, "input_data_format": null, "pad_size": null, "return_tensors": null,
        "processor_class": "AutoProcessor", "rescale_factor": 1.0 / 255.0,
    });
    check_each(Tiny::all_of("vision"), |mut tiny| {
        let processor = tiny.files["preprocessor_config.json"].as_object_mut().unwrap();
        for (key, value) in written_by_transformers.as_object().unwrap() {
            processor.entry(key).or_insert(value.clone());
        }
        assert_eq!(vision_builder(&tiny.folder()).build_blocking().unwrap().kind(), ModelKind::Vision);
    });
}
