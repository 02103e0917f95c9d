//! Models that compute straight from their files: until their weights are repacked, or for lack of memory.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flume::Sender;
use hanzo_engine::{BlockingModel, CompletionRequest};
use hanzo_engine_cpu::DType;

use crate::support::{Recording, Tiny, assert_fails, builder, far_logits, logits, reference_tokens};

/// Starts a model and holds its engine, before that has finished repacking. Dropping the sender lets it go on.
fn start_and_hold(path: &Path) -> (BlockingModel, Sender<()>) {
    // On a busy machine, the engine may be idle for long enough to finish first.
    for _ in 0..20 {
        let mut builder = builder(path);
        builder.config.overrides.repack_small_models_later = true;
        let model = builder.build_blocking().unwrap();
        let (is_held, held) = flume::bounded(1);
        let (hold, released) = flume::bounded(0);
        model
            .between_steps(move |_| {
                is_held.send(()).unwrap();
                let _ = released.recv();
            })
            .unwrap();
        held.recv().unwrap();
        if model.stats().bytes_to_repack > 0 {
            return (model, hold);
        }
    }
    panic!("nothing was ever left to repack");
}

fn wait_until_repacked(model: &BlockingModel) {
    for _ in 0..6000 {
        if model.stats().bytes_to_repack == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("an idle engine did not finish its repacking");
}

#[test]
fn a_model_gives_the_same_bits_while_it_is_repacked_and_then_needs_its_file_no_more() {
    let tokens = reference_tokens(60);
    for name in ["llama", "qwen3_moe", "deepseek_v2"] {
        let tiny = Tiny::named(name);
        let folder = tiny.folder();
        let safetensors = folder.path().join("model.safetensors");
        let files = tempfile::tempdir().unwrap();
        let gguf = tiny.gguf(DType::Q8_0).unwrap().save(&files, "tiny.gguf");
        for (path, file) in [(folder.path(), &safetensors), (&gguf, &gguf)] {
            let repacked_at_load = builder(path).build_blocking().unwrap();
            assert_eq!(repacked_at_load.stats().bytes_to_repack, 0);
            let [expected, actual] = [(); 2].map(|()| Recording::default());
            repacked_at_load.send_completion_request(expected.request(&tokens, 20)).unwrap();

            let (model, hold) = start_and_hold(path);
            let stream = model.stream_completion_request(actual.request(&tokens, 20)).unwrap();
            drop(hold);
            stream.last().unwrap().text().unwrap();
            assert!(actual.rows() == expected.rows(), "{name}");

            wait_until_repacked(&model);
            fs::write(file, "").unwrap();
            model.check_health().unwrap();
            assert!(logits(&model, &[7, 8, 9]) == logits(&repacked_at_load, &[7, 8, 9]), "{name}");
        }
    }
}

#[test]
fn a_busy_engine_repacks_between_its_steps_but_not_before_the_first_token() {
    let folder = Tiny::named("llama").folder();
    let (model, hold) = start_and_hold(folder.path());
    let at_start = model.stats().bytes_to_repack;
    let at_each_token = Arc::new(Mutex::new(Vec::new()));
    let record = {
        let model = model.clone();
        let at_each_token = Arc::clone(&at_each_token);
        move |_: &mut [f32], _: &[u32]| {
            at_each_token.lock().unwrap().push(model.stats().bytes_to_repack);
            Ok(())
        }
    };
    // The prompt takes several steps.
    let request =
        CompletionRequest::from_tokens(reference_tokens(400)).add_logits_processor(Arc::new(record));
    let stream =
        model.stream_completion_request(request.set_sampler_max_len(2).set_sampler_ignore_eos(true)).unwrap();
    drop(hold);
    stream.last().unwrap().text().unwrap();
    let left = at_each_token.lock().unwrap();
    assert!(left[0] == at_start && left[1] < at_start, "{at_start}, then {left:?}");
}

#[cfg(unix)]
#[test]
fn a_file_that_changes_before_it_is_repacked_fails_the_model_for_good() {
    // `cp` truncates the file when it begins, and has filled it again when it ends.
    for is_copy_finished in [false, true] {
        let folder = Tiny::named("llama").folder();
        let file = folder.path().join("model.safetensors");
        let len = if is_copy_finished { file.metadata().unwrap().len() as usize } else { 0 };
        let (model, hold) = start_and_hold(folder.path());
        fs::write(&file, vec![0; len]).unwrap();
        drop(hold);
        // The idle engine reads the changed file, and then has no more use for it.
        wait_until_repacked(&model);
        assert_fails(
            model.send_completion_request(CompletionRequest::from_tokens([1])),
            "the file was changed",
        );
        assert_fails(model.check_health(), "the file was changed");
    }
}

#[test]
fn quantized_layers_that_do_not_fit_stay_in_their_file_and_floats_are_refused() {
    let tiny = Tiny::named("llama");
    let files = tempfile::tempdir().unwrap();
    let short_of_memory = |path: &Path| {
        let mut builder = builder(path).with_max_cache_bytes(8 << 20);
        builder.config.overrides.available_memory = Some(path.metadata().unwrap().len() * 2 / 3);
        builder
    };
    let quantized = tiny.gguf(DType::Q8_0).unwrap().save(&files, "quantized.gguf");
    assert!(far_logits(short_of_memory(&quantized)) == far_logits(builder(&quantized)));
    let floats = tiny.gguf(DType::F16).unwrap().save(&files, "floats.gguf");
    assert_fails(short_of_memory(&floats).build_blocking(), "quantize them");
}
