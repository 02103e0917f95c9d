//! Downloading and the cache, against a mock of the Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hanzo_engine_kernels::DType;
use serde_json::json;
use tempfile::TempDir;

use super::support::{Tiny, assert_fails, builder, far_logits, in_own_process};
use crate::TextModelBuilder;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Default, PartialEq)]
enum Mood {
    #[default]
    Working,
    Down,
    CutsWeightsShort,
    Gated,
}

#[derive(Default)]
struct State {
    mood: Mood,
    requests: Vec<String>,
}

/// Serves the tiny Llama as `acme/tiny`, at `main` and `v2`.
struct Hub {
    files: TempDir,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: these tests have a process each, and set variables only while no model is loading.
    unsafe { std::env::set_var(name, value) }
}

impl Hub {
    fn start() -> Self {
        let hub = Self {
            files: Tiny::named("llama").folder(),
            home: tempfile::tempdir().unwrap(),
            state: Arc::default(),
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        set_variable("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
        set_variable("NO_PROXY", "127.0.0.1");
        set_variable("HF_HOME", hub.home.path());
        let (files, state) = (hub.files.path().to_owned(), Arc::clone(&hub.state));
        std::thread::spawn(move || {
            listener.incoming().for_each(|client| answer(&client.unwrap(), &files, &state))
        });
        hub
    }

    /// Changes how it answers, and returns the requests so far.
    fn switch_to(&self, mood: Mood) -> Vec<String> {
        std::mem::replace(&mut *self.state.lock().unwrap(), State { mood, requests: Vec::new() }).requests
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--acme--tiny").join(path)
    }

    fn assert_loads(&self, from_hub: TextModelBuilder) {
        assert!(far_logits(from_hub) == far_logits(builder(&self.files)));
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let names = |name: String| match folder.join(&name) {
        inner if inner.is_dir() => names_in(&inner).iter().map(|own| format!("{name}/{own}")).collect(),
        _ => vec![name],
    };
    folder
        .read_dir()
        .unwrap()
        .flat_map(|file| names(file.unwrap().file_name().into_string().unwrap()))
        .collect()
}

fn answer(mut client: &TcpStream, files: &Path, state: &Mutex<State>) {
    let head: Vec<_> =
        BufReader::new(client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, target, ..] = head[0].split([' ', '?']).collect::<Vec<_>>()[..] else { return };
    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {target}"));
    let has_token = head.iter().any(|line| line.ends_with("Bearer hf_secret"));
    let refusal = |status, code| (status, format!("X-Error-Code: {code}\r\n"), Vec::new());
    let (status, headers, body) = match target.split('/').collect::<Vec<_>>()[1..] {
        _ if state.mood == Mood::Down => (503, String::new(), Vec::new()),
        ["api", "models", "acme", "tiny", "revision", "main" | "v2"] => {
            let names = names_in(files).into_iter().map(|name| json!({"rfilename": name}));
            (
                200,
                String::new(),
                json!({"id": "acme/tiny", "sha": COMMIT, "siblings": Vec::from_iter(names)})
                    .to_string()
                    .into(),
            )
        }
        ["api", "models", "acme", "tiny", ..] => refusal(404, "RevisionNotFound"),
        ["acme", "tiny", ..] if state.mood == Mood::Gated && !has_token => refusal(401, "GatedRepo"),
        ["acme", "tiny", "resolve", COMMIT, ref path @ ..] => (
            200,
            format!("X-Repo-Commit: {COMMIT}\r\nETag: \"of-{}\"\r\n", path.join("-")),
            std::fs::read(files.join(path.join("/"))).unwrap(),
        ),
        _ => refusal(401, "RepoNotFound"),
    };
    let sent = match method {
        "HEAD" => 0,
        _ if state.mood == Mood::CutsWeightsShort && target.ends_with(".safetensors") => body.len() / 2,
        _ => body.len(),
    };
    let head = format!(
        "HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let _ = client.write_all(&[head.as_bytes(), &body[..sent]].concat());
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_layout() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.assert_loads(builder("acme/tiny"));
        assert_eq!(std::fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
        assert!(hub.cached(&format!("snapshots/{COMMIT}/model.safetensors")).is_file());
        assert!(hub.cached("blobs/of-model.safetensors").is_file());
        hub.switch_to(Mood::Working);
        hub.assert_loads(builder("acme/tiny").with_hf_revision("v2"));
        assert_eq!(hub.switch_to(Mood::Down), ["GET /api/models/acme/tiny/revision/v2"]);
        hub.assert_loads(builder("acme/tiny"));
    });
}

#[cfg(feature = "diffusion")]
#[test]
fn only_the_parts_of_a_pipeline_are_downloaded() {
    use super::support::Pipeline;

    in_own_process(&[], || {
        let (hub, pipeline) = (Hub::start(), Pipeline::named("schnell").published());
        std::fs::remove_dir_all(&hub.files).unwrap();
        pipeline.write_into(hub.files.path());
        let draw = |model| {
            pipeline.picture("one step").drawn_by(&Pipeline::builder(&model).build_blocking().unwrap()).image
        };
        let (local, remote) = (draw(hub.files.path()), Path::new("acme/tiny"));
        assert!(draw(remote) == local);
        let mut fetched = names_in(&hub.cached(&format!("snapshots/{COMMIT}")));
        fetched.retain(|name| !name.contains('/'));
        assert_eq!(fetched, ["model_index.json"]);
        hub.switch_to(Mood::Down);
        assert!(draw(remote) == local);
    });
}

#[test]
fn offline_a_cache_made_by_python_needs_no_request() {
    in_own_process(&[("HF_HUB_OFFLINE", "1")], || {
        let hub = Hub::start();
        assert_fails(builder("acme/tiny").build_blocking(), "HF_HUB_OFFLINE is set");
        ["refs", "snapshots"].iter().for_each(|folder| std::fs::create_dir_all(hub.cached(folder)).unwrap());
        std::fs::write(hub.cached("refs/main"), COMMIT).unwrap();
        std::fs::rename(Tiny::named("llama").folder().keep(), hub.cached("snapshots").join(COMMIT)).unwrap();
        hub.assert_loads(builder("acme/tiny"));

        set_variable("HF_HOME", hub.files.path());
        hub.assert_loads(builder("acme/tiny").from_hf_cache_path(hub.home.path().join("hub")));
        set_variable("HF_HUB_CACHE", hub.home.path().join("hub"));
        hub.assert_loads(builder("acme/tiny").with_hf_revision(COMMIT));
        assert_eq!(hub.switch_to(Mood::Working), [""; 0]);
    });
}

#[test]
fn an_interrupted_download_does_no_harm() {
    in_own_process(&[], || {
        let hub = Hub::start();
        hub.switch_to(Mood::CutsWeightsShort);
        assert_fails(builder("acme/tiny").build_blocking(), "cannot download");
        hub.switch_to(Mood::Working);
        hub.assert_loads(builder("acme/tiny"));
        assert!(!hub.switch_to(Mood::Working).iter().any(|request| request.ends_with(".json")));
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
        assert!(hub.switch_to(Mood::Working)[1..].iter().all(|request| request.ends_with("/tiny-Q8_0.gguf")));
    });
}

#[test]
fn refusals_say_what_to_do() {
    in_own_process(&[], || {
        let hub = Hub::start();
        assert_fails(builder("acme/tinny").build_blocking(), "check the spelling");
        assert_fails(builder("acme/tiny").with_hf_revision("v9").build_blocking(), "no revision `v9`");
        hub.switch_to(Mood::Down);
        assert_fails(builder("acme/tiny").build_blocking(), "503");
        hub.switch_to(Mood::Gated);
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
        hub.switch_to(Mood::Working);
        set_variable("HF_HUB_OFFLINE", "1");
        hub.assert_loads(builder("acme/tiny"));
        assert!(hub.switch_to(Mood::Working).is_empty());
    });
}
