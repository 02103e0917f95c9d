//! What the engine does, and says of its health, when it fails.

use std::sync::Arc;

use hanzo_engine::{BlockingModel, CompletionRequest, CompletionResponse, Result};

use crate::support::{Recording, Tiny, assert_fails, builder, reference_tokens};

/// Bytes of cache for each block of the tiny Llama.
const BLOCK_BYTES: u64 = 16 * 512;

fn complete(model: &BlockingModel, prompt: &[u32]) -> Result<CompletionResponse> {
    model.send_completion_request(CompletionRequest::from_tokens(prompt).set_sampler_max_len(1))
}

#[test]
fn a_panic_on_the_engines_thread_is_reported_to_every_request_and_by_its_health() {
    let model = Tiny::model();
    model.check_health().unwrap();
    let (proceed, permits) = flume::unbounded::<()>();
    let running = CompletionRequest::new("a").set_sampler_ignore_eos(true);
    let running = running.add_logits_processor(Arc::new(move |_: &mut [f32], _: &[u32]| {
        let _ = permits.recv();
        Ok(())
    }));
    let running = model.stream_completion_request(running).unwrap();
    model.between_steps(|_| panic!("a bug in the engine")).unwrap();
    drop(proceed);
    assert_fails(running.last().unwrap().text(), "a bug in the engine");
    assert_fails(model.check_health(), "a bug in the engine");
    assert_fails(complete(&model, &[1]), "a bug in the engine");
}

#[test]
fn steps_that_keep_giving_nan_fail_the_health_check_until_one_succeeds() {
    // Only the embedding of token 0 is damaged.
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let offset = header["model.embed_tokens.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[data + offset..][..16].fill(0xff);
    std::fs::write(&path, bytes).unwrap();

    let model = builder(&folder).build_blocking().unwrap();
    let is_healthy_after = |token: u32| {
        assert_eq!(complete(&model, &[token]).is_ok(), token != 0);
        model.check_health().is_ok()
    };
    // A model that has never answered is given no second chance.
    assert_eq!([0, 1, 0, 0, 0].map(is_healthy_after), [false, true, true, true, false]);
    assert_fails(model.check_health(), "not numbers");
    assert!(is_healthy_after(1));
}

#[test]
fn a_cache_that_cannot_grow_lowers_its_capacity_and_its_requests_go_on() {
    let tokens = reference_tokens(150);
    let rows = |model: &BlockingModel| {
        let recordings = [(); 4].map(|()| Recording::default());
        let requests = (0..4).map(|index| recordings[index].request(&tokens[index..], 30));
        assert!(model.send_completion_batch(requests).iter().all(Result::is_ok));
        recordings.map(|recording| recording.rows())
    };
    let model = Tiny::model();
    model.between_steps(|runner| runner.fail_to_grow_beyond(13)).unwrap();
    assert!(rows(&model) == rows(&Tiny::model()));
    let stats = model.stats();
    assert!(stats.cache_limit_bytes <= 13 * BLOCK_BYTES && stats.preemptions > 0, "{stats:?}");

    assert_fails(complete(&model, &reference_tokens(300)), "the cache could not grow beyond");
    complete(&model, &tokens).unwrap();
    model.check_health().unwrap();
}

#[cfg(unix)]
#[test]
fn a_mapped_file_that_changes_fails_the_health_check_before_any_request() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    builder(&Tiny::named("llama").folder()).quantize_blocking(&path).unwrap();
    let model = builder(&path).build_blocking().unwrap();
    model.check_health().unwrap();
    std::fs::write(&path, "").unwrap();
    assert_fails(model.check_health(), "the file was changed");
}
