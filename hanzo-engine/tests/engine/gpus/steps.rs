//! Decoding with the host out of the step: CUDA graphs, and sampling from the top k.

use hanzo_engine::{BlockingModel, CompletionRequest, Device, IsqType, ModelDType, Speculation};

use super::f32_model;
use crate::architectures::{FULL_PRECISION, decoded};
use crate::support::{Recording, Tiny, builder, gpus, in_own_process, largest_difference, reference_tokens};
use crate::vision::{check_each, vision_builder};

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

/// The logits of sequences that decode together. Each is its tokens, and how many of those are its prompt.
fn decode_batch(model: &BlockingModel, sequences: &[(&[u32], usize)]) -> Vec<f32> {
    let recordings = Vec::from_iter(sequences.iter().map(|_| Recording::default()));
    let requests = recordings
        .iter()
        .zip(sequences)
        .map(|(recording, &(tokens, prompt))| recording.request(tokens, prompt));
    assert!(model.send_completion_batch(Vec::from_iter(requests)).iter().all(Result::is_ok));
    recordings.iter().flat_map(|recording| recording.rows().concat()).collect()
}

/// The same, for sequences with short prompts that each decode their number of `steps`.
fn decode_together(model: &BlockingModel, steps: &[usize]) -> Vec<f32> {
    let tokens = reference_tokens(60);
    let sequences = steps.iter().enumerate().map(|(index, steps)| (&tokens[index..][..12 + steps], 12));
    decode_batch(model, &Vec::from_iter(sequences))
}

/// Checks that `decode` makes each GPU capture a graph, and gives the CPU's logits.
fn assert_captured(load: impl Fn(Device) -> BlockingModel, decode: impl Fn(&BlockingModel) -> Vec<f32>) {
    let expected = decode(&load(Device::Cpu));
    for device in gpus() {
        let model = load(device);
        let error = largest_difference(&decode(&model), &expected);
        assert!(error < FULL_PRECISION, "off by {error}");
        assert!(model.stats().recorded_steps > 0, "no step was captured");
    }
}

fn f32_multimodal_model(folder: &tempfile::TempDir, device: Device) -> BlockingModel {
    let builder = vision_builder(folder).with_device(device).with_dtype(ModelDType::F32);
    builder.with_speculation(Speculation::Off).build_blocking().unwrap()
}

#[test]
fn every_family_is_captured_with_a_padded_batch() {
    in_own_process(&[], || {
        check_each(Tiny::all(), |tiny| {
            let folder = tiny.folder();
            let load = |device| f32_model(&folder, device).build_blocking().unwrap();
            assert_captured(load, |model| decode_together(model, &[8; 3]));
        });
    });
}

#[test]
fn the_decoders_that_only_multimodal_models_have_are_captured() {
    // Llama 4 starts a new chunk of attention at position 16, which is a replay.
    let models = [("vision", "llama4"), ("vision", "mllama"), ("hearing", "gemma3n"), ("hearing", "gemma4")];
    in_own_process(&[], || {
        check_each(models.into_iter().map(|(group, name)| Tiny::of(group, name)), |tiny| {
            let folder = tiny.folder();
            assert_captured(
                |device| f32_multimodal_model(&folder, device),
                |model| decode_together(model, &[8; 3]),
            );
        });
    });
}

#[test]
fn gemma_3n_embeds_a_token_of_its_vision_vocabulary_between_replays() {
    const VISION_TOKEN: u32 = 263;
    in_own_process(&[], || {
        let folder = Tiny::of("hearing", "gemma3n").folder();
        let mut tokens = reference_tokens(22);
        tokens[18] = VISION_TOKEN;
        assert_captured(
            |device| f32_multimodal_model(&folder, device),
            |model| decode_batch(model, &[(&tokens, 12)]),
        );
    });
}

#[test]
fn replays_choose_the_rows_of_sparse_attention_and_end_its_groups() {
    // The indexers keep at most 200 positions. The sequences end their groups of 4 and of 128 in different steps.
    let tokens = reference_tokens(270);
    let sequences = [(&tokens[..262], 246), (&tokens[3..][..259], 243), (&tokens[7..][..17], 1)];
    in_own_process(&[], || {
        check_each(["deepseek_v4", "glm_moe_dsa", "qwen4_text"].into_iter().map(Tiny::named), |tiny| {
            let folder = tiny.folder();
            let load = |device| f32_model(&folder, device).with_prefill_chunk(1000).build_blocking().unwrap();
            assert_captured(load, |model| decode_batch(model, &sequences));
        });
    });
}

#[test]
fn fast_kernels_check_themselves_and_are_captured_in_a_mixture() {
    let devices = gpus();
    let cache = tempfile::tempdir().unwrap();
    in_own_process(&[("XDG_CACHE_HOME", cache.path().to_str().unwrap())], || {
        let folder = Tiny::named("qwen3_moe").steady().folder();
        let load = |device| {
            builder(&folder).with_device(device).with_isq(IsqType::Q8_0).with_speculation(Speculation::Off)
        };
        // Eleven sequences are enough for tensor cores, and three are few enough for integer dot products.
        let steps = [5, 5, 5, 5, 5, 5, 5, 5, 10, 10, 10];
        let expected = decode_together(&load(Device::Cpu).build_blocking().unwrap(), &steps);
        for device in devices {
            let model = load(device).build_blocking().unwrap();
            let logits = decode_together(&model, &steps);
            let squared_error: f32 = logits.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (squared_error / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
            // That is within what quantizing to Q8_0 costs.
            assert!(error < 0.04, "off by {error}");
            assert_eq!(model.stats().recorded_steps, 2);
        }
    });
}

#[test]
fn batches_of_five_to_eight_share_one_graph() {
    let devices = gpus();
    in_own_process(&[], || {
        let folder = Tiny::named("llama").folder();
        // Each size from eight down to five lasts long enough to be captured by itself.
        let steps = [6, 12, 18, 24, 24, 24, 24, 24];
        let expected = decode_together(&f32_model(&folder, Device::Cpu).build_blocking().unwrap(), &steps);
        for device in devices {
            let model = f32_model(&folder, device).build_blocking().unwrap();
            let error = largest_difference(&decode_together(&model, &steps), &expected);
            assert!(error < FULL_PRECISION, "off by {error}");
            assert_eq!(model.stats().recorded_steps, 1);
        }
    });
}

#[test]
fn tokens_and_logprobs_from_the_top_k_are_those_of_the_cpu() {
    let devices = gpus();
    let request = || {
        CompletionRequest::from_tokens(reference_tokens(9))
            .set_sampler_max_len(30)
            .set_sampler_ignore_eos(true)
    };
    let random = || request().set_sampler_seed(7).set_sampler_temperature(1.5).set_sampler_topk(20);
    let penalized = || {
        let penalties = random().set_sampler_repetition_penalty(1.4).set_sampler_frequency_penalty(0.5);
        penalties.set_sampler_presence_penalty(-0.2).set_sampler_logits_bias([(70, 3.0), (71, -100.0)].into())
    };
    let requests = vec![
        request().set_deterministic_sampler(),
        random().set_sampler_topn_logprobs(3),
        penalized().set_sampler_topn_logprobs(5),
        random().set_sampler_ignore_eos(false).set_sampler_min_len(30),
        #[cfg(feature = "grammar")]
        penalized()
            .set_constraint(hanzo_engine::Constraint::Regex("[a-c]{4}[0-9 ]+".into()))
            .return_logprobs(true),
    ];
    // Each request alone, then all of them as one batch, and then one that needs whole rows.
    let sample = |model: BlockingModel| {
        let mut responses =
            Vec::from_iter(requests.iter().map(|request| model.send_completion_request(request.clone())));
        responses.extend(model.send_completion_batch(requests.clone()));
        responses.push(model.send_completion_request(random().set_sampler_topk(200)));
        let mut tokens = Vec::new();
        let mut logprobs = Vec::new();
        for choice in responses.into_iter().map(|response| response.unwrap().choices.remove(0)) {
            let entries = choice.logprobs.unwrap_or_default();
            logprobs.extend(entries.iter().map(|entry| entry.chosen.logprob));
            logprobs.extend(entries.iter().flat_map(|entry| &entry.top).map(|top| top.logprob));
            let top_tokens = Vec::from_iter(entries.iter().flat_map(|entry| &entry.top).map(|top| top.token));
            tokens.push((choice.text, top_tokens));
        }
        (tokens, logprobs, model.stats().recorded_steps)
    };
    in_own_process(&[], || {
        let folder = Tiny::named("llama").folder();
        let (expected_tokens, expected_logprobs, _) =
            sample(f32_model(&folder, Device::Cpu).build_blocking().unwrap());
        for device in devices {
            let (tokens, logprobs, graphs) = sample(f32_model(&folder, device).build_blocking().unwrap());
            assert_eq!(tokens, expected_tokens);
            assert!(largest_difference(&logprobs, &expected_logprobs) < FULL_PRECISION);
            assert!(graphs > 2, "{graphs}");
        }
    });
}
