//! The library inside a host program: it works with any async runtime, uses the host's logger, and frees what it took.

use std::io::Write;

use hanzo_engine::{BlockingModel, Model};

use super::support::{Tiny, assert_fails, builder, in_own_process, printed_by, scripted};

/// Checks that the model answers a request.
fn assert_answers(model: &BlockingModel) {
    assert_eq!(model.send_completion_request(scripted("a".into(), &[98])).unwrap().choices[0].text, "b");
}

#[test]
fn threads_share_a_model() {
    fn shareable<T: Clone + Send + Sync + 'static>(value: T) -> T {
        value
    }
    let model = shareable(BlockingModel::from(shareable(Model::from(Tiny::model()))));
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_answers(&model));
        }
    });
}

#[test]
fn any_executor_or_none_will_do() {
    let scenario = || async {
        let folder = Tiny::named("llama").folder();
        let model = builder(&folder).build().await.unwrap();
        let mut stream = model.stream_completion_request(scripted("a".into(), &[98])).await.unwrap();
        assert_eq!(stream.next().await.unwrap().text().unwrap(), "b");
        assert!(stream.next().await.is_none());
        assert_answers(&builder(&folder).build_blocking().unwrap());
    };
    assert_answers(&Tiny::model());
    futures::executor::block_on(scenario());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(scenario());
    let runtime = tokio::runtime::Builder::new_multi_thread().build().unwrap();
    runtime.block_on(runtime.spawn(scenario())).unwrap();
}

#[test]
fn nothing_is_printed_unless_asked_for() {
    assert_eq!(printed_by(&[], || assert_answers(&Tiny::model())), "");
}

#[test]
fn the_hosts_subscriber_gets_events_whenever_it_is_installed() {
    let printed = printed_by(&[], || {
        let load = || builder(&Tiny::named("llama").folder()).with_logging().build_blocking().unwrap();
        let earlier = load();
        tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG).try_init().unwrap();
        assert_answers(&earlier);
        load();
        std::io::stdout().flush().unwrap();
    });
    for line in ["hanzo-engine: loaded", "hanzo_engine: request ended", "hanzo_engine: loaded"] {
        assert_eq!(printed.matches(line).count(), 1, "{line} in {printed}");
    }
}

#[test]
fn a_variable_forces_lower_kernels() {
    let printed = printed_by(&[("HANZO_ENGINE_KERNELS", "portable")], || {
        assert_answers(&builder(&Tiny::named("llama").folder()).with_logging().build_blocking().unwrap());
    });
    assert!(printed.contains("portable kernels"), "{printed}");
}

#[test]
fn unknown_kernels_are_refused() {
    in_own_process(&[("HANZO_ENGINE_KERNELS", "mmx")], || {
        let words = if cfg!(feature = "ndarray") {
            "one of burn, ndarray, portable"
        } else {
            "one of burn, portable"
        };
        assert_fails(builder(&Tiny::named("llama").folder()).build_blocking(), words);
    });
}

#[test]
fn a_stream_outlives_its_model_and_a_model_its_twin() {
    let first = Tiny::model();
    let second = Tiny::model();
    let stream = first.stream_completion_request(scripted("a".into(), &[98; 50])).unwrap();
    drop(first);
    assert_eq!(stream.map(|item| item.text().unwrap().len()).sum::<usize>(), 50);
    assert_answers(&second);
}

#[cfg(target_os = "linux")]
mod resources {
    use std::time::Duration;

    use super::*;

    fn status(field: &str) -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
            .unwrap()
    }

    /// Waits for a state that is reached a moment after the last call returns.
    fn eventually(mut holds: impl FnMut() -> bool) -> bool {
        (0..200).any(|_| {
            std::thread::sleep(Duration::from_millis(50));
            holds()
        })
    }

    #[test]
    fn dropping_a_model_frees_its_threads_mappings_and_memory() {
        in_own_process(&[], || {
            let folder = Tiny::named("qwen3").folder();
            let threads = status("Threads:");
            let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
            let cycles = |count| {
                for _ in 0..count {
                    assert_answers(&builder(&folder).with_threads(3).build_blocking().unwrap());
                }
                assert!(eventually(|| status("Threads:") == threads));
                (mappings(), status("VmRSS:"))
            };
            let before = cycles(3);
            let after = cycles(25);
            // One model is 2,500 KiB in 16 mappings.
            assert!(after.0 < before.0 + 16 && after.1 < before.1 + 5000, "{before:?} became {after:?}");
        });
    }

    #[test]
    fn thousands_of_unique_prompts_keep_the_cache_under_its_limit_and_memory_level() {
        in_own_process(&[], || {
            const LIMIT: u64 = 48 << 20;
            let folder = Tiny::named("llama").folder();
            let builder = builder(&folder).with_prefix_cache_n(Some(1_000_000));
            let model = builder.with_max_cache_bytes(LIMIT).build_blocking().unwrap();
            let mut random = hanzo_engine_core::random::Random::new("prompts");
            let mut resident_after = |count| {
                for _ in 0..count {
                    let prompt: Vec<_> = (0..100).map(|_| random.below(256) as u32).collect();
                    model
                        .send_completion_request(
                            hanzo_engine::CompletionRequest::from_tokens(prompt).set_sampler_max_len(1),
                        )
                        .unwrap();
                    assert!(model.stats().cache_allocated_bytes <= LIMIT);
                }
                status("VmRSS:")
            };
            let full = resident_after(1500);
            let later = resident_after(1500);
            assert!(
                model.stats().cache_allocated_bytes == LIMIT && later < full + 4000,
                "{full} KiB became {later}"
            );
        });
    }

    #[test]
    fn an_idle_model_sleeps() {
        in_own_process(&[], || {
            let model = builder(&Tiny::named("llama").folder()).with_threads(4).build_blocking().unwrap();
            assert_answers(&model);
            let running = || {
                let threads = std::fs::read_dir("/proc/self/task").unwrap();
                let stats =
                    threads.flat_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("stat")));
                stats.filter(|stat| stat.contains("(hanzo-") && !stat.contains(") S ")).count()
            };
            assert!(eventually(|| running() == 0));
        });
    }
}
