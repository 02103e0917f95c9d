//! Draft heads propose what the reference does, and change nothing but the speed.

use std::sync::mpsc::{self, Receiver};

use hanzo_engine::{BlockingModel, Cluster, CompletionRequest, ModelDType, Speculation, TextModelBuilder};
use hanzo_engine_cpu::DType;
use hanzo_engine_runtime::DrafterOutput;

use super::architectures::FULL_PRECISION;
use super::speculation::{always_speculating, outputs};
use super::support::{
    GgufFile, KEPT_LOGITS, Recording, Target, Tiny, assert_fails, builder, gpus, items, largest_difference,
    on, reference_tokens, typed,
};

/// What the expected values have for a token that a head leaves out.
const MASKED: f32 = -1000.0;

/// A model that drafts two tokens at every step, with the logits that it drafts them from.
fn observed(builder: TextModelBuilder) -> (BlockingModel, Receiver<DrafterOutput>) {
    let (sender, receiver) = mpsc::channel();
    let mut builder = builder.with_dtype(ModelDType::F32).with_speculative_gamma(2);
    builder.config.overrides.drafter_observer = Some(sender);
    (always_speculating(builder), receiver)
}

/// Decodes the reference tokens after a prompt of 40. Returns how many tokens were cached.
fn decode_reference(model: &BlockingModel) -> usize {
    let request = Recording::default().request(&reference_tokens(125), 40).set_sampler_temperature(0.0);
    model.send_completion_request(request).unwrap().usage.cached_tokens
}

#[track_caller]
fn assert_drafts_match(tiny: &Tiny, drafts: &Receiver<DrafterOutput>) {
    let drafts = Vec::from_iter(drafts.try_iter());
    for expected in items(&tiny.expected["drafts"]) {
        let place = format!("{} after {} + {}", tiny.name, expected["num_tokens"], expected["num_drafted"]);
        let is_there = |draft: &&DrafterOutput| {
            expected["num_tokens"] == draft.num_tokens && expected["num_drafted"] == draft.num_drafted
        };
        let ours = drafts.iter().find(is_there).expect(&place).logits.iter().step_by(KEPT_LOGITS);
        let ours = Vec::from_iter(ours.map(|&logit| if logit == f32::NEG_INFINITY { MASKED } else { logit }));
        let error = largest_difference(&ours, &typed::<Vec<f32>>(&expected["logits"]));
        assert!(error < FULL_PRECISION, "{place} is off by {error}");
    }
}

/// The converter joins Qwen 4's two projections row by row, and a recipe can only put one after the other.
fn converted(tiny: &Tiny) -> Option<GgufFile> {
    let mut file = tiny.gguf(DType::F32)?;
    if tiny.name.starts_with("qwen4") {
        let joined = file.tensors.iter_mut().find(|tensor| tensor.name.contains("eh_proj"))?;
        let row_bytes = joined.shape[0] * size_of::<f32>();
        let (first, second) = joined.bytes.split_at(joined.bytes.len() / 2);
        let rows = first.chunks(row_bytes).zip(second.chunks(row_bytes));
        joined.bytes = rows.flat_map(|(first, second)| [first, second].concat()).collect();
    }
    Some(file)
}

#[test]
fn an_mtp_head_drafts_as_in_transformers() {
    for tiny in Tiny::all_of("drafters") {
        let folder = tiny.folder();
        let (model, drafts) = observed(builder(&folder).with_prefill_chunk(7));
        for is_cached in [false, true] {
            assert_eq!(decode_reference(&model) > 0, is_cached);
            assert_drafts_match(&tiny, &drafts);
        }
        if let Some(file) = converted(&tiny) {
            let (model, drafts) = observed(builder(&file.save(&folder, "tiny.gguf")));
            decode_reference(&model);
            assert_drafts_match(&tiny, &drafts);
        }
    }
}

/// Checks a model with a head against the same model with no speculation: alone, in a batch, and when preempted.
fn assert_same_bits(plain: TextModelBuilder, drafting: TextModelBuilder) {
    let expected = outputs(&plain.with_speculation(Speculation::Off).build_blocking().unwrap(), 6);
    let drafting = drafting.with_speculative_gamma(2).with_prefill_chunk(20);
    let roomy = always_speculating(drafting.clone());
    assert!(outputs(&roomy, 3) == expected);

    // Noise outweighs the logits here, and the head samples with the model's own. Such text does not repeat itself.
    let before = roomy.stats();
    let noisy = CompletionRequest::from_tokens(reference_tokens(20)).set_sampler_temperature(2.0);
    let noisy =
        noisy.set_sampler_topk(0).set_sampler_topp(1.0).set_sampler_seed(1).set_sampler_ignore_eos(true);
    roomy.send_completion_request(noisy.set_sampler_max_len(60)).unwrap();
    let accepted = roomy.stats().accepted_guesses - before.accepted_guesses;
    let proposed = roomy.stats().guessed_tokens - before.guessed_tokens;
    assert!(accepted >= 10 && proposed > accepted, "{accepted} of {proposed}");
    assert!(roomy.stats().drafter_steps - before.drafter_steps >= accepted);

    let cramped = always_speculating(drafting.with_max_cache_bytes(before.cache_allocated_bytes / 2));
    assert!(outputs(&cramped, 6) == expected);
    assert!(cramped.stats().preemptions > 0, "{:?}", cramped.stats());
}

#[test]
fn the_output_has_the_same_bits_with_an_mtp_head() {
    for name in ["deepseek_v3", "qwen3_5_text", "qwen4_moe_text"] {
        let folder = Tiny::of("drafters", name).folder();
        assert_same_bits(builder(&folder), builder(&folder));
    }
}

#[test]
fn a_head_goes_on_drafting_after_blocks_that_it_has_not_seen() {
    let tiny = Tiny::of("drafters", "glm4_moe");
    let folder = tiny.folder();
    let saved = tempfile::tempdir().unwrap();
    let with_disk_cache = builder(&folder).with_dtype(ModelDType::F32).with_prefix_cache_dir(saved.path());
    let cached_tokens = |model: &BlockingModel| {
        let request = Recording::default().request(&reference_tokens(305), 300);
        model.send_completion_request(request).unwrap().usage.cached_tokens
    };
    cached_tokens(&with_disk_cache.clone().with_speculation(Speculation::Off).build_blocking().unwrap());

    let (model, drafts) = observed(with_disk_cache);
    assert_eq!(cached_tokens(&model), 288);
    let first = drafts.try_recv().unwrap();
    assert_eq!(first.num_tokens, 301);
    assert!(first.logits.iter().all(|logit| logit.is_finite()));
}

#[test]
fn a_head_is_loaded_only_where_it_can_draft() {
    let tiny = Tiny::of("drafters", "qwen3_5_text");
    let folder = tiny.folder();
    let mut incomplete = tiny.clone();
    incomplete.tensors.retain(|tensor| tensor.name != "mtp.norm.weight");
    let incomplete = incomplete.folder();
    let cases = [
        (builder(&folder), true),
        (builder(&folder).with_speculation(Speculation::Off), false),
        (builder(&folder).with_speculation(Speculation::Ngram), false),
        (builder(&folder).with_cluster(Cluster::local(2).unwrap()), false),
        (builder(&incomplete), false),
    ];
    let mut cache_sizes = Vec::new();
    for (mut builder, has_head) in cases {
        let (sender, drafts) = mpsc::channel();
        builder.config.overrides.drafter_observer = Some(sender);
        let model = always_speculating(builder);
        model.send_completion_request(Recording::default().request(&reference_tokens(12), 8)).unwrap();
        assert_eq!(drafts.try_recv().is_ok(), has_head);
        cache_sizes.push(model.stats().cache_allocated_bytes);
    }
    // The head's layer has a KV cache, which counts towards the limit.
    assert!(cache_sizes[0] > cache_sizes[1], "{cache_sizes:?}");
}

/// Qwen 3.5 is published with its vision encoder.
#[cfg(feature = "vision")]
#[test]
fn a_vision_models_head_drafts_after_an_image() {
    use super::vision::{chat_of, run, vision_builder};

    let mut tiny = Tiny::of("vision", "qwen3_5");
    let mut head = Tiny::of("drafters", "qwen3_5_text").tensors;
    head.retain(|tensor| tensor.name.starts_with("mtp."));
    tiny.tensors.extend(head);
    let folder = tiny.folder();
    let [expected, drafted] = [Speculation::Off, Speculation::Auto].map(|speculation| {
        let mut builder = vision_builder(&folder).with_speculation(speculation);
        builder.config.overrides.ignore_speculation_cost = true;
        let model = builder.build_blocking().unwrap();
        let (rows, _) = run(&model, chat_of(&tiny.expected["chats"][0]), &[1, 2, 3, 4, 5, 6]);
        assert_eq!(model.stats().drafter_steps > 0, speculation == Speculation::Auto);
        rows
    });
    assert!(drafted == expected);
}

/// The Gemma 4 that an assistant was made for.
fn model_of(assistant: &Tiny) -> Tiny {
    let mut model = assistant.clone();
    model.config = assistant.expected["model_config"].clone();
    model.tensors = typed(&assistant.expected["model_tensors"]);
    model
}

#[test]
fn gemma_4s_assistant_drafts_as_in_transformers() {
    for assistant in Tiny::all_of("assistants") {
        let folder = model_of(&assistant).folder();
        let draft = assistant.folder();
        let (model, drafts) =
            observed(builder(&folder).with_draft_model(draft.path().display()).with_prefill_chunk(7));
        for is_cached in [false, true] {
            assert_eq!(decode_reference(&model) > 0, is_cached);
            assert_drafts_match(&assistant, &drafts);
        }
    }
}

#[test]
fn heads_draft_the_same_on_a_gpu() {
    let with_mtp = Tiny::of("drafters", "qwen3_5_text");
    let assistant = Tiny::of("assistants", "gemma4-e_series");
    let [qwen, gemma, draft] = [&with_mtp, &model_of(&assistant), &assistant].map(Tiny::folder);
    for gpu in gpus() {
        let assisted = builder(&gemma).with_draft_model(draft.path().display());
        for (tiny, builder) in [(&with_mtp, builder(&qwen)), (&assistant, assisted)] {
            let (model, drafts) = observed(on(Target::Gpu(gpu), builder));
            let request = Recording::default().request(&reference_tokens(44), 40);
            model.send_completion_request(request.set_sampler_temperature(0.0)).unwrap();
            // Only the first step's two drafts are checked, since a software GPU is slow.
            let mut first_step = tiny.clone();
            first_step.expected["drafts"].as_array_mut().unwrap().truncate(2);
            assert_drafts_match(&first_step, &drafts);
        }
    }
}

#[test]
fn the_output_has_the_same_bits_with_an_assistant() {
    for assistant in Tiny::all_of("assistants") {
        let folder = model_of(&assistant).folder();
        let draft = assistant.folder();
        assert_same_bits(builder(&folder), builder(&folder).with_draft_model(draft.path().display()));
    }
}

#[test]
fn an_assistant_that_cannot_be_used_is_refused() {
    let assistant = Tiny::of("assistants", "gemma4-e_series");
    let folder = model_of(&assistant).folder();
    let with = |model: &tempfile::TempDir, assistant: &Tiny| {
        let draft = assistant.folder();
        builder(model).with_draft_model(draft.path().display()).build_blocking()
    };
    assert_fails(
        with(&Tiny::named("llama").folder(), &assistant),
        "made for a Gemma 4 that has a width of 96",
    );
    assert_fails(with(&folder, &assistant.clone().with("num_centroids", 7)), "7 equal clusters");

    let mut other_heads = assistant.clone();
    other_heads.config["text_config"]["head_dim"] = 16.into();
    assert_fails(with(&folder, &other_heads), "sliding attention with heads of 16");

    let mut damaged = assistant.clone();
    damaged.tensors.iter_mut().find_map(|tensor| tensor.integers.as_mut()).unwrap()[5] = 264;
    assert_fails(with(&folder, &damaged), "has 264, which is not a token");

    let draft = assistant.folder();
    let in_cluster = builder(&folder).with_draft_model(draft.path().display());
    assert_fails(in_cluster.with_cluster(Cluster::local(2).unwrap()).build_blocking(), "a cluster divides");
}
