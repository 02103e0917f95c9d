//! Downloading and the cache, against a mock of the Hub on the loopback interface.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hanzo_engine::{HubCache, TextModelBuilder};
use hanzo_engine_cpu::DType;

use super::support::mock_hub::{COMMIT, Fault, Hub, names_in, set_variable, sha256};
use super::support::{Tiny, assert_fails, builder, far_logits, in_own_process};

const NEXT_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
/// A first try and its retries.
const TRIES: usize = 5;

impl Hub {
    /// Checks that the model gives the logits of the files that the Hub serves.
    fn assert_loads(&self, from_hub: TextModelBuilder) {
        assert!(far_logits(from_hub) == far_logits(builder(&self.files)));
    }

    fn weights(&self) -> Vec<u8> {
        std::fs::read(self.files.path().join("model.safetensors")).unwrap()
    }

    fn cached_weights(&self) -> PathBuf {
        self.cached("blobs").join(sha256(&self.weights()))
    }

    /// Leaves the start of the weights in the cache, as a process that was killed does.
    fn leave_partial_weights(&self, len: usize) {
        std::fs::create_dir_all(self.cached("blobs")).unwrap();
        std::fs::write(self.cached_weights().with_extension("incomplete"), &self.weights()[..len]).unwrap();
    }

    /// Publishes a commit in which the weights are slightly different.
    fn push_new_weights(&self) {
        let mut weights = self.weights();
        let half = weights.len() / 8 * 4;
        for low_byte in weights[half..].iter_mut().step_by(4) {
            *low_byte ^= 1;
        }
        std::fs::write(self.files.path().join("model.safetensors"), weights).unwrap();
        self.push(NEXT_COMMIT);
    }
}

fn is_listed_as_partial() -> bool {
    HubCache::default().list().unwrap()[0].is_partial
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_layout() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
        assert!(hub.cached(&format!("snapshots/{COMMIT}/model.safetensors")).is_file());
        assert!(hub.cached_weights().is_file());
        hub.requests();
        hub.assert_loads(builder("acme/tiny").with_hf_revision("v2"));
        assert_eq!(hub.requests(), ["GET /api/models/acme/tiny/revision/v2"]);
    });
}

#[cfg(feature = "diffusion")]
#[test]
fn only_the_components_of_a_pipeline_are_downloaded() {
    use super::support::Pipeline;

    in_own_process(&[], || {
        let hub = Hub::start();
        let pipeline = Pipeline::named("schnell").published();
        std::fs::remove_dir_all(&hub.files).unwrap();
        pipeline.write_into(hub.files.path());
        let generate = |model| {
            pipeline
                .image("one step")
                .generated_by(&Pipeline::builder(&model).build_blocking().unwrap())
                .image
        };
        let local = generate(hub.files.path());
        let remote = std::path::Path::new("acme/tiny");
        assert!(generate(remote) == local);
        let mut fetched = names_in(&hub.cached(&format!("snapshots/{COMMIT}")));
        fetched.retain(|name| !name.contains('/'));
        assert_eq!(fetched, ["model_index.json"]);
        hub.set(Fault::Down);
        assert!(generate(remote) == local);
    });
}

#[test]
fn offline_a_cache_made_by_python_needs_no_request() {
    in_own_process(&[("HF_HUB_OFFLINE", "1")], || {
        let hub = Hub::start();
        assert_fails(builder("acme/tiny").build_blocking(), "HF_HUB_OFFLINE is set");
        for folder in ["refs", "snapshots"] {
            std::fs::create_dir_all(hub.cached(folder)).unwrap();
        }
        std::fs::write(hub.cached("refs/main"), COMMIT).unwrap();
        std::fs::rename(Tiny::named("llama").folder().keep(), hub.cached("snapshots").join(COMMIT)).unwrap();
        hub.assert_loads(builder("acme/tiny"));

        set_variable("HF_HOME", hub.files.path());
        hub.assert_loads(builder("acme/tiny").from_hf_cache_path(hub.home.path().join("hub")));
        set_variable("HF_HUB_CACHE", hub.home.path().join("hub"));
        hub.assert_loads(builder("acme/tiny").with_hf_revision(COMMIT));
        assert_eq!(hub.requests(), [""; 0]);
    });
}

#[test]
fn a_dropped_download_resumes_where_it_stopped() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.set_for(1, Fault::DropsWeights);
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(hub.weight_transfers(), [0, hub.weights().len() * 9 / 10]);
    });
}

#[test]
fn a_download_survives_any_number_of_drops_while_it_advances() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.set_for(3 * TRIES, Fault::DropsWeightsOften);
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(hub.weight_transfers(), Vec::from_iter((0..=3 * TRIES).map(|drops| drops * 4096)));
    });
}

#[test]
fn a_killed_download_is_listed_as_partial_and_resumed() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.leave_partial_weights(5000);
        hub.set(Fault::LosesWeights);
        assert_fails(builder("acme/tiny").build_blocking(), "cannot download");
        assert_eq!(hub.weight_transfers(), [5000; TRIES]);
        assert!(is_listed_as_partial());

        hub.set(Fault::None);
        hub.assert_loads(builder("acme/tiny"));
        assert!(!hub.requests().iter().any(|request| request.ends_with(".json")));
        assert!(!is_listed_as_partial());
    });
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_file() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.leave_partial_weights(5000);
        hub.set(Fault::IgnoresRanges);
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(hub.weight_transfers(), [5000]);
    });
}

#[test]
fn a_rate_limit_is_waited_out() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.set_for(1, Fault::RateLimited);
        let started = Instant::now();
        builder("acme/tiny").download_blocking().unwrap();
        assert!(started.elapsed() >= Duration::from_secs(1), "the Hub asked for a second");
        assert_eq!(hub.weight_transfers(), [0, 0]);
    });
}

#[test]
fn a_file_that_arrives_damaged_is_fetched_again() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.set_for(1, Fault::DamagesWeights);
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(hub.weight_transfers(), [0, 0]);

        std::fs::remove_dir_all(hub.cached("")).unwrap();
        // The first time is the answer to HEAD, which has no body.
        hub.set_for(2, Fault::DamagesConfig);
        hub.assert_loads(builder("acme/tiny"));
        let is_config = |request: &&String| request.starts_with("GET") && request.ends_with("/config.json");
        assert_eq!(hub.requests().iter().filter(is_config).count(), 2);
    });
}

#[test]
fn download_repairs_a_cached_file_that_is_damaged_or_short() {
    in_own_process(&[], || {
        let hub = Hub::start();
        builder("acme/tiny").download_blocking().unwrap();
        let mut zeroed = hub.weights();
        zeroed[5000..6000].fill(0);
        for (cached, transfers) in [(hub.weights(), 0), (zeroed, 1), (hub.weights()[..100].to_vec(), 1)] {
            std::fs::write(hub.cached_weights(), cached).unwrap();
            hub.requests();
            builder("acme/tiny").download_blocking().unwrap();
            assert_eq!(hub.weight_transfers().len(), transfers);
            assert!(std::fs::read(hub.cached_weights()).unwrap() == hub.weights());
        }
    });
}

#[test]
fn loads_that_start_together_fetch_nothing_twice() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.set(Fault::Slow);
        // Each load opens the lock file for itself, as another process would.
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| hub.assert_loads(builder("acme/tiny")));
            }
        });
        let mut files = hub.requests();
        files.retain(|request| request.starts_with("GET") && !request.contains("/api/"));
        files.sort();
        assert!(files.iter().any(|request| request.contains("/storage/")));
        assert!(files.windows(2).all(|pair| pair[0] != pair[1]), "{files:?}");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named_and_not_retried() {
    in_own_process(&[], || {
        let hub = Hub::start();
        let partial = hub.cached_weights().with_extension("incomplete");
        std::fs::create_dir_all(hub.cached("blobs")).unwrap();
        std::os::unix::fs::symlink("/dev/full", partial).unwrap();
        assert_fails(builder("acme/tiny").download_blocking(), "No space left on device");
        assert_eq!(hub.weight_transfers(), [0]);
    });
}

#[test]
fn a_cached_model_starts_after_one_request_to_a_hub_that_is_down_or_silent() {
    in_own_process(&[], || {
        let hub = Hub::start();
        builder("acme/tiny").download_blocking().unwrap();
        for fault in [Fault::Down, Fault::Silent] {
            hub.requests();
            hub.set(fault);
            hub.assert_loads(builder("acme/tiny"));
            assert_eq!(hub.requests(), ["GET /api/models/acme/tiny/revision/main"]);
        }
    });
}

#[test]
fn a_new_commit_is_used_only_once_all_of_it_has_arrived() {
    in_own_process(&[], || {
        let hub = Hub::start();
        let old = far_logits(builder("acme/tiny"));
        hub.push_new_weights();
        hub.requests();
        hub.set(Fault::LosesWeights);
        assert!(far_logits(builder("acme/tiny")) == old);
        assert_eq!(hub.weight_transfers(), [0]);
        assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);

        hub.set(Fault::None);
        hub.assert_loads(builder("acme/tiny"));
        assert!(far_logits(builder("acme/tiny")) != old);
        assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), NEXT_COMMIT);
    });
}

#[test]
fn the_hub_gets_its_retries_when_the_cache_lacks_the_file() {
    in_own_process(&[], || {
        let hub = Hub::start();
        builder("acme/tiny").download_blocking().unwrap();
        Tiny::named("llama").gguf(DType::Q8_0).unwrap().save(&hub.files, "tiny-Q8_0.gguf");
        hub.set_for(3, Fault::Down);
        assert!(builder("acme/tiny:q8_0").build_blocking().unwrap().info().parameters.contains_key("Q8_0"));
    });
}

#[test]
fn only_the_chosen_quantization_is_downloaded() {
    in_own_process(&[], || {
        let hub = Hub::start();
        for dtype in [DType::Q4_0, DType::Q8_0] {
            Tiny::named("llama").gguf(dtype).unwrap().save(&hub.files, &format!("tiny-{dtype}.gguf"));
        }
        assert!(builder("acme/tiny:q8_0").build_blocking().unwrap().info().parameters.contains_key("Q8_0"));
        assert!(hub.requests()[1..].iter().all(|request| request.ends_with("/tiny-Q8_0.gguf")));
    });
}

#[test]
fn an_unknown_model_is_refused_before_its_weights_are_downloaded() {
    in_own_process(&[], || {
        let hub = Hub::start();
        let tiny = Tiny::named("llama").with("model_type", "smollm9");
        std::fs::write(hub.files.path().join("config.json"), tiny.config.to_string()).unwrap();
        let file = tiny.gguf(DType::Q8_0).unwrap().with("general.architecture", "smollm9");
        file.save(&hub.files, "tiny-Q8_0.gguf");
        for model in ["acme/tiny", "acme/tiny:q8_0"] {
            let message = "`smollm9` is not supported, and the nearest by name is `smollm3`";
            assert_fails(builder(model).build_blocking(), message);
            assert_fails(builder(model).download_blocking(), message);
        }
        assert_eq!(names_in(&hub.cached(&format!("snapshots/{COMMIT}"))), ["config.json"]);
        assert!(!builder("acme/tiny:q8_0").inspect_blocking().unwrap().supported);
    });
}

#[test]
fn refusals_say_what_to_do() {
    in_own_process(&[], || {
        let hub = Hub::start();
        assert_fails(builder("acme/tinny").build_blocking(), "check the spelling");
        assert_fails(builder("acme/tiny").with_hf_revision("v9").build_blocking(), "no revision `v9`");
        hub.set(Fault::Down);
        assert_fails(builder("acme/tiny").build_blocking(), "503");
        hub.set(Fault::Gated);
        assert_fails(builder("acme/tiny").build_blocking(), "accept its terms");
        set_variable("HF_TOKEN", "hf_secret");
        hub.assert_loads(builder("acme/tiny"));
    });
}

#[test]
fn a_downloaded_model_loads_with_no_request() {
    in_own_process(&[], || {
        let hub = Hub::start();
        assert_eq!(builder("acme/tiny").download_blocking().unwrap().architecture, "llama");
        hub.requests();
        set_variable("HF_HUB_OFFLINE", "1");
        hub.assert_loads(builder("acme/tiny"));
        assert!(hub.requests().is_empty());
    });
}
