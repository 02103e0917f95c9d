//! Chat models that take audio, against transformers.

mod gemma4;
mod qwen3_asr;

use hanzo_engine::TextMessageRole::{Assistant, Custom, System, User};
use hanzo_engine::{
    AudioInput, BlockingModel, Cluster, IsqType, Message, ModelDType, ModelKind, Split, Tokenizer,
    TranscriptionRequest, VisionMessages, VisionModelBuilder,
};
use hanzo_engine_media::sound::SAMPLE_RATE;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::support::{
    KEPT_LOGITS, Random, Tiny, assert_fails, builder, items, largest_difference, on, targets, typed,
};
use super::vision::{FULL_PRECISION, WITH_RESIZING, check_each, load, noise, run, vision_builder};

const NOTE: usize = 800;

/// Sawtooth notes over a hiss, in 16 bits.
fn sound(tune: &str, len: usize) -> Vec<f32> {
    let (mut notes, mut hiss, mut note) = (Random::new(tune), Random::new("hiss"), 0);
    let sample = |at: usize| {
        if at.is_multiple_of(NOTE) {
            note = notes.below(4096);
        }
        let tooth = (at * (1 + note % 64) % 256) as f32 - 128.0;
        (tooth * (note / 64) as f32 + hiss.below(256) as f32 - 128.0) / 32_768.0
    };
    (0..len).map(sample).collect()
}

pub(super) fn sound_of(part: &Value) -> Vec<f32> {
    sound(part["tune"].as_str().unwrap(), typed(&part["samples"]))
}

fn audio(samples: Vec<f32>) -> AudioInput {
    AudioInput::from_samples(samples, SAMPLE_RATE as u32)
}

fn asking_about(samples: Vec<f32>) -> VisionMessages {
    let message = Message::new(User, "Tell me, in a word or two, the mood of ").add_audio(audio(samples));
    VisionMessages::new().push(message.add_text(", and no more than that."))
}

fn chat_of(case: &Value) -> VisionMessages {
    let message = |(role, parts): (String, Vec<Value>)| {
        let known = [("system", System), ("user", User), ("assistant", Assistant)];
        let role = known.into_iter().find(|(name, _)| *name == role).map_or(Custom(role), |(_, own)| own);
        parts.iter().fold(Message::new(role, ""), |message, part| match part {
            Value::String(text) => message.add_text(text),
            Value::Array(size) => message.add_image(noise(typed(&size[0]), typed(&size[1]))),
            _ => message.add_audio(audio(sound_of(part))),
        })
    };
    typed::<Vec<_>>(&case["messages"])
        .into_iter()
        .map(message)
        .fold(VisionMessages::new(), VisionMessages::push)
}

/// A model with a `tekken.json` has no other tokenizer and no template, as Mistral publishes them.
fn folder_of(tiny: &Tiny) -> TempDir {
    let folder = tiny.folder();
    if tiny.files["tekken.json"].is_object() {
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            std::fs::remove_file(folder.path().join(name)).unwrap();
        }
    }
    folder
}

fn load_audio_model(tiny: &Tiny) -> BlockingModel {
    vision_builder(&folder_of(tiny)).build_blocking().unwrap()
}

/// The chats that are not slow to run, and between them use every tower.
fn is_typical(chat: &str) -> bool {
    matches!(chat, "sound" | "both")
}

fn chats(tiny: &Tiny, is_chosen: fn(&str) -> bool) -> impl Iterator<Item = (&str, &Value)> {
    let all = items(&tiny.expected["chats"]).iter().map(|case| (case["name"].as_str().unwrap(), case));
    all.filter(move |(name, _)| is_chosen(name))
}

/// The largest error in the logits of each chosen chat, whose prompt must be exactly transformers'.
fn errors<'a>(tiny: &'a Tiny, model: &BlockingModel, is_chosen: fn(&str) -> bool) -> Vec<(&'a str, f32)> {
    let error = |(name, case): (&'a str, &Value)| {
        let prompt = model.tokenize_chat(chat_of(case)).unwrap();
        assert_eq!(prompt, typed::<Vec<u32>>(&case["prompt"]), "{}: {name}", tiny.name);
        let (rows, _) = run(model, chat_of(case), &typed::<Vec<u32>>(&case["answer"]));
        let ours = rows.iter().flat_map(|row| row.iter().step_by(KEPT_LOGITS));
        (name, largest_difference(ours, &typed::<Vec<Vec<f32>>>(&case["logits"]).concat()))
    };
    chats(tiny, is_chosen).map(error).collect()
}

#[track_caller]
fn assert_matches(tiny: &Tiny, builder: VisionModelBuilder, is_chosen: fn(&str) -> bool) {
    let target = format!("{:?}", builder.config);
    let errors = errors(tiny, &builder.with_dtype(ModelDType::F32).build_blocking().unwrap(), is_chosen);
    let bound = |name| if name == "resized" { WITH_RESIZING } else { FULL_PRECISION };
    let are_small = errors.iter().all(|&(name, error)| error < bound(name));
    assert!(are_small && !errors.is_empty(), "{} on {target:?}: {errors:?}", tiny.name);
}

#[test]
fn every_chat_matches_transformers() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        assert_matches(&tiny, vision_builder(&folder_of(&tiny)), |_| true)
    });
}

#[test]
fn every_architecture_matches_transformers_on_every_backend() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let folder = folder_of(&tiny);
        for target in targets() {
            assert_matches(&tiny, on(target, vision_builder(&folder)), is_typical);
        }
    });
}

#[test]
fn a_cluster_matches_transformers_or_is_refused() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let folder = folder_of(&tiny);
        for split in [Split::Tensor, Split::Layers] {
            let builder = vision_builder(&folder).with_cluster(Cluster::local(2).unwrap().with_split(split));
            match &*tiny.name {
                "gemma3n" | "gemma4" | "phi4mm" => {
                    assert_fails(builder.build_blocking(), "cannot run in a cluster")
                }
                _ => assert_matches(&tiny, builder, is_typical),
            }
        }
    });
}

#[test]
fn gemma_3n_also_loads_as_a_text_model() {
    let tiny = Tiny::of("hearing", "gemma3n");
    let model = builder(&tiny.folder()).with_dtype(ModelDType::F32).build_blocking().unwrap();
    assert_eq!(model.kind(), ModelKind::Text);
    assert!(errors(&tiny, &model, |name| name == "text")[0].1 < FULL_PRECISION);
}

#[test]
fn quantized_models_stay_near_full_precision() {
    check_each(Tiny::all_of("hearing"), |mut tiny| {
        // In so small a model one other choice of expert changes everything.
        if let Some(text) = tiny.config.pointer_mut("/thinker_config/text_config") {
            text["num_experts_per_tok"] = text["num_experts"].clone();
        }
        let folder = folder_of(&tiny);
        let [exact, quantized] = [
            vision_builder(&folder).with_dtype(ModelDType::F32),
            vision_builder(&folder).with_isq(IsqType::Q8_0),
        ]
        .map(|builder| builder.build_blocking().unwrap());
        for (name, case) in chats(&tiny, is_typical) {
            let logits = |model| run(model, chat_of(case), &[1, 2]).0.concat();
            let error = largest_difference(&logits(&quantized), &logits(&exact));
            assert!((FULL_PRECISION..0.25).contains(&error), "{}: {name} is off by {error}", tiny.name);
        }
    });
}

#[test]
fn a_uqff_file_keeps_the_towers_and_their_loras() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let scratch = tempfile::tempdir().unwrap();
        let folder = folder_of(&tiny);
        let path = scratch.path().join("tiny.uqff");
        let (_, case) = chats(&tiny, is_typical).last().unwrap();
        let logits =
            |builder: VisionModelBuilder| run(&builder.build_blocking().unwrap(), chat_of(case), &[1]).0;
        let written = logits(vision_builder(&folder).with_isq(IsqType::Q8_0).write_uqff(path.clone()));
        drop(folder);
        assert!(logits(vision_builder(&path)) == written);
    });
}

#[test]
fn qwen_3_omni_is_tokenized_without_a_tokenizer_json() {
    let tiny = Tiny::of("hearing", "qwen3_omni_moe");
    let case = &tiny.expected["vocabulary"];
    let file = |name: &str| case["files"][name].as_str().unwrap();
    let config = serde_json::from_str(file("tokenizer_config.json")).unwrap();
    let tokenizer =
        Tokenizer::from_merges("vocab.json".as_ref(), file("vocab.json"), file("merges.txt"), &config);
    let tokens = tokenizer.unwrap().encode(case["text"].as_str().unwrap(), true).unwrap();
    assert_eq!(tokens, typed::<Vec<u32>>(&case["tokens"]));
}

#[test]
fn logits_have_the_same_bits_however_they_are_computed() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let folder = folder_of(&tiny);
        let chats = Vec::from_iter(chats(&tiny, is_typical));
        let logits = |model: &BlockingModel, case| run(model, chat_of(case), &[1, 2]).0;
        let whole = vision_builder(&folder)
            .with_prefill_chunk(2000)
            .with_prefix_cache_n(None)
            .build_blocking()
            .unwrap();
        let expected = Vec::from_iter(chats.iter().map(|&(_, case)| logits(&whole, case)));
        for (chunk, threads) in [(1, 1), (13, 3)] {
            let model = &vision_builder(&folder)
                .with_prefill_chunk(chunk)
                .with_threads(threads)
                .build_blocking()
                .unwrap();
            std::thread::scope(|scope| {
                for (&(name, case), expected) in chats.iter().zip(&expected) {
                    let check = move |state| {
                        assert!(logits(model, case) == *expected, "{name}: {state}, in chunks of {chunk}")
                    };
                    scope.spawn(move || ["cold", "warm"].map(check));
                }
            });
        }
    });
}

#[test]
fn the_caches_are_keyed_on_what_a_recording_holds() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let model = load_audio_model(&tiny);
        let ask = |model: &BlockingModel, tune| {
            let before = model.stats().encoded_tiles;
            let (rows, usage) = run(model, asking_about(sound(tune, SAMPLE_RATE)), &[1, 2]);
            (rows.concat(), usage, model.stats().encoded_tiles - before)
        };
        let [(first, ..), (other, usage, encoded), (again, reused, encoded_again)] =
            ["first", "second", "first"].map(|tune| ask(&model, tune));
        assert!(other == ask(&load_audio_model(&tiny), "second").0 && again == first);
        assert!(largest_difference(&first, &other) > 20.0 * FULL_PRECISION, "the model hardly listens");
        assert_eq!((encoded, encoded_again), (1, 0));
        assert!(reused.cached_tokens > usage.cached_tokens, "{reused:?} after {usage:?}");
    });
}

#[test]
fn gemma_3n_splits_a_long_recording_into_several() {
    let model = load_audio_model(&Tiny::of("hearing", "gemma3n"));
    let samples = sound("long", 30 * SAMPLE_RATE + 100);
    let prompt = |pieces: &[&[f32]]| {
        let recordings = pieces.iter().map(|piece| audio(piece.to_vec()));
        model.tokenize_chat(VisionMessages::new().add_audio_message(User, "", recordings)).unwrap()
    };
    assert_eq!(prompt(&[&samples]), prompt(&[&samples[..30 * SAMPLE_RATE], &samples[30 * SAMPLE_RATE..]]));
}

#[test]
fn voxtral_transcribes_as_transformers_does() {
    let tiny = Tiny::of("hearing", "voxtral");
    for case in items(&tiny.expected["transcriptions"]) {
        let mut tiny = tiny.clone();
        tiny.files["generation_config.json"] = json!({"eos_token_id": case["end_tokens"]});
        let model = vision_builder(&folder_of(&tiny)).with_dtype(ModelDType::F32).build_blocking().unwrap();
        let mut samples = sound_of(&case["audio"]);
        let mut ends = vec![samples.len() as f64 / SAMPLE_RATE as f64];
        if let Some(pause) = typed::<Option<usize>>(&case["pause"]) {
            samples[pause..][..SAMPLE_RATE / 10].fill(0.0);
            ends.insert(0, (pause + SAMPLE_RATE / 20) as f64 / SAMPLE_RATE as f64);
        }
        let mut request = TranscriptionRequest::new(audio(samples));
        if let Some(language) = case["language"].as_str() {
            request = request.with_language(language);
        }
        let transcription = model.transcribe(request).unwrap();
        let texts: Vec<String> = typed(&case["texts"]);
        assert_eq!(Vec::from_iter(transcription.segments.iter().map(|segment| segment.text.clone())), texts);
        assert_eq!(transcription.text, texts.join(" "));
        assert!(
            transcription.segments.iter().zip(ends).all(|(segment, end)| (segment.end - end).abs() < 1e-6)
        );
    }
    let model = load_audio_model(&tiny);
    assert_eq!(model.kind(), ModelKind::Audio);
    let request = || TranscriptionRequest::new(audio(sound("first", SAMPLE_RATE)));
    assert_eq!(model.transcribe(audio(vec![0.0; SAMPLE_RATE])).unwrap().text, "");
    assert_fails(model.transcribe(request().with_prompt("Hello")), "Voxtral takes none");
    assert_fails(model.transcribe(request().with_translation(true)), "translate");
}

#[test]
fn a_silent_or_very_short_recording_gives_finite_logits() {
    check_each(Tiny::all_of("hearing"), |tiny| {
        let model = load_audio_model(&tiny);
        for samples in [vec![0.5], vec![0.0; SAMPLE_RATE / 2]] {
            assert!(run(&model, asking_about(samples), &[1]).0[0].iter().all(|logit| logit.is_finite()));
        }
    });
}

#[test]
fn a_recording_that_cannot_be_used_is_an_error() {
    let model = load_audio_model(&Tiny::of("hearing", "voxtral"));
    let send = |model: &BlockingModel, audio| {
        model.send_chat_request(VisionMessages::new().add_audio_message(User, "?", [audio]))
    };
    assert_fails(send(&model, audio(Vec::new())), "no samples");
    assert_fails(send(&model, AudioInput::from_bytes("not a recording")), "audio");
    assert_fails(send(&model, audio(vec![0.0; 30 * 60 * SAMPLE_RATE + 1])), "limit of 30 minutes");
    assert_fails(send(&model, audio(vec![0.0; 90 * SAMPLE_RATE])), "context's 1024");
    for without_audio in [Tiny::model(), load("gemma3")] {
        assert_fails(send(&without_audio, audio(sound("first", SAMPLE_RATE))), "cannot hear");
    }
    let image = VisionMessages::new().add_image_message(User, "?", [noise(8, 8)]);
    assert_fails(model.send_chat_request(image), "cannot see");
}

#[test]
fn a_feature_extractor_setting_that_would_be_dropped_is_refused_by_name() {
    for (name, section, key, value) in [
        ("gemma3n", "/processor_config.json/feature_extractor", "frame_length_ms", json!(25)),
        ("gemma3n", "/processor_config.json/feature_extractor", "per_bin_mean", json!([0.5])),
        ("phi4_multimodal", "/processor_config.json/audio_processor", "preemphasis", json!(0.5)),
        ("phi4mm", "/preprocessor_config.json", "audio_feat_stride", json!(2)),
        ("qwen3_omni_moe", "/processor_config.json/feature_extractor", "feature_size", json!(80)),
        ("voxtral", "/preprocessor_config.json", "sampling_rate", json!(8000)),
    ] {
        let mut tiny = Tiny::of("hearing", name);
        tiny.files.pointer_mut(section).unwrap()[key] = value;
        assert_fails(
            vision_builder(&folder_of(&tiny)).build_blocking(),
            &format!("`feature_extractor.{key}`"),
        );
    }
}
