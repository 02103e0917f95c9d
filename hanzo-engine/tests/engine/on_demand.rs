//! Models of the cache that are loaded when they are asked for, and the builders' offline switch and load progress.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use hanzo_engine::{HubCache, KeepAlive, Model, OnDemandModels, OnDemandOptions, TextModelBuilder};
use tempfile::TempDir;

use super::support::{Tiny, assert_fails, builder};

/// Makes the snapshot of a repository's `main`, as the Hub's clients do.
fn snapshot(cache: &Path, id: &str) -> PathBuf {
    let folder = cache.join(format!("models--{}", id.replace('/', "--")));
    std::fs::create_dir_all(folder.join("refs")).unwrap();
    std::fs::write(folder.join("refs/main"), "abc").unwrap();
    std::fs::create_dir_all(folder.join("snapshots/abc")).unwrap();
    folder.join("snapshots/abc")
}

/// A cache with the models `org/a`, `org/b` and `org/c`.
fn cache() -> TempDir {
    let cache = tempfile::tempdir().unwrap();
    let files = Tiny::named("llama").folder();
    for id in ["org/a", "org/b", "org/c"] {
        for file in files.path().read_dir().unwrap().flatten() {
            std::fs::copy(file.path(), snapshot(cache.path(), id).join(file.file_name())).unwrap();
        }
    }
    cache
}

fn options(cache: &TempDir) -> OnDemandOptions {
    OnDemandOptions::default()
        .with_cache(HubCache::at(cache.path()))
        .with_load_options(|builder, _| Ok(builder.with_threads(1).with_force_cpu()))
}

fn get(models: &OnDemandModels, name: &str) -> Model {
    block_on(models.get(name, None)).unwrap().model
}

fn loaded(models: &OnDemandModels) -> Vec<String> {
    models.loaded().into_iter().map(|loaded| loaded.name).collect()
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn the_least_recently_used_idle_model_makes_room() {
    let cache = cache();
    let models = OnDemandModels::new(options(&cache).with_max_loaded(2));
    for name in ["org/a", "org/b", "hf.co/ORG/A:latest", "org/c"] {
        drop(get(&models, name));
    }
    assert_eq!(loaded(&models), ["org/a", "org/c"]);

    let busy = get(&models, "org/a");
    drop(get(&models, "org/c"));
    drop(get(&models, "org/b"));
    assert_eq!(loaded(&models), ["org/a", "org/b"]);
    drop(busy);
}

#[test]
fn a_load_waits_for_the_requests_of_the_model_that_it_replaces() {
    let cache = cache();
    let models = OnDemandModels::new(options(&cache).with_max_loaded(1));
    let request =
        hanzo_engine::CompletionRequest::new("a").set_sampler_max_len(9).set_sampler_ignore_eos(true);
    let stream = block_on(get(&models, "org/a").stream_completion_request(request)).unwrap();
    std::thread::scope(|scope| {
        let waiting = [(); 2].map(|()| scope.spawn(|| get(&models, "org/b").stats().cache_limit_bytes));
        eventually(|| loaded(&models).is_empty());
        assert!(waiting.iter().all(|thread| !thread.is_finished()));
        assert_eq!(block_on(stream.into_completion_response()).unwrap().usage.completion_tokens, 9);
    });
    assert_eq!(loaded(&models), ["org/b"]);
}

#[test]
fn a_model_is_unloaded_once_it_has_been_idle_for_its_time() {
    let cache = cache();
    let models = OnDemandModels::new(options(&cache).with_keep_alive(KeepAlive::For(Duration::ZERO)));
    let in_use = get(&models, "org/a");
    let kept = block_on(models.get("org/b", Some(KeepAlive::Forever))).unwrap();
    assert_eq!(kept.expires_at, None);
    drop(kept);
    drop(block_on(models.get("org/c", Some(KeepAlive::For(Duration::from_millis(30))))).unwrap());
    eventually(|| loaded(&models) == ["org/a", "org/b"]);
    drop(in_use);
    eventually(|| loaded(&models) == ["org/b"]);
    assert_eq!(block_on(models.unload("org/b:latest")).unwrap().as_deref(), Some("org/b"));
    assert!(block_on(models.get_if_loaded("org/b", None)).unwrap().is_none());
}

#[test]
fn only_runnable_models_are_listed_and_a_name_is_never_a_path() {
    let cache = cache();
    let folder = Tiny::named("llama").folder();
    for name in ["m-Q8_0.gguf", "m-Q4_K_M.gguf"] {
        builder(&folder).quantize_blocking(snapshot(cache.path(), "org/gguf").join(name)).unwrap();
    }
    std::fs::write(snapshot(cache.path(), "org/b").join("config.json"), r#"{"model_type": "owl"}"#).unwrap();
    std::fs::remove_file(snapshot(cache.path(), "org/c").join("model.safetensors")).unwrap();

    let models = OnDemandModels::new(options(&cache).with_max_loaded(1));
    let names = Vec::from_iter(block_on(models.available()).unwrap().into_iter().map(|model| model.name));
    assert_eq!(names, ["org/a", "org/gguf:Q4_K_M", "org/gguf:Q8_0"]);
    assert_eq!(block_on(models.get("org/gguf:q8_0", None)).unwrap().name, "org/gguf:Q8_0");
    assert_eq!(block_on(models.get("org/gguf", None)).unwrap().name, "org/gguf:Q4_K_M");

    assert_fails(block_on(models.get("org/b", None)), "`owl` is not supported");
    // `tests/engine` is a folder here, and has the form of a Hub id.
    for name in [folder.path().to_str().unwrap(), "tests/engine", "org/a/../a", "org/c", "org/gguf:Q2_K", ""]
    {
        assert_fails(block_on(models.get(name, None)), "not among the downloaded models");
    }
    let offline = OnDemandModels::new(options(&cache).with_offline(true));
    assert_fails(block_on(offline.download(folder.path().to_str().unwrap(), |_, _, _| {})), "not a Hub id");
    assert_fails(block_on(offline.download("tests/engine", |_, _, _| {})), "downloads are turned off");
    assert_eq!(loaded(&models), ["org/gguf:Q4_K_M"]);
}

#[test]
fn a_time_to_keep_is_read_as_ollama_reads_it() {
    for (text, seconds) in
        [("0", 0.0), ("300", 300.0), ("5m", 300.0), ("1h30m", 5400.0), ("1.5s", 1.5), ("250ms", 0.25)]
    {
        assert_eq!(text.parse::<KeepAlive>().unwrap(), KeepAlive::For(Duration::from_secs_f64(seconds)));
    }
    for text in ["-1", "-5m", "1e300"] {
        assert_eq!(text.parse::<KeepAlive>().unwrap(), KeepAlive::Forever);
    }
    for text in ["", "5 minutes", "m", "1h30", "NaN", "--1"] {
        assert_fails(text.parse::<KeepAlive>(), "is not a time");
    }
}

#[test]
fn an_offline_builder_uses_the_cache_and_reports_its_load() {
    let cache = cache();
    let offline = |id| {
        TextModelBuilder::new(id).from_hf_cache_path(cache.path().into()).with_offline(true).with_force_cpu()
    };
    assert_fails(offline("org/absent").build_blocking(), "downloads are turned off");

    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&reports);
    let reporting =
        offline("org/a").with_load_progress(move |read, total| seen.lock().unwrap().push((read, total)));
    for _ in 0..2 {
        let parameters: u64 = reporting.clone().build_blocking().unwrap().info().parameters.values().sum();
        let reports = std::mem::take(&mut *reports.lock().unwrap());
        assert!(reports.len() > 10 && reports.is_sorted(), "{reports:?}");
        assert_eq!((reports[0], reports[reports.len() - 1]), ((0, parameters), (parameters, parameters)));
    }
}
