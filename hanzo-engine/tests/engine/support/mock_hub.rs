//! A mock of the Hub on the loopback interface, which can be made to fail in the ways that the real one does.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use super::Tiny;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every request gets 503.
    Down,
    /// No request is answered.
    Silent,
    Gated,
    /// Requests for weights get 500.
    LosesWeights,
    /// A transfer of weights ends at nine tenths of the file.
    DropsWeights,
    /// A transfer of weights ends after 4,096 bytes.
    DropsWeightsOften,
    /// Weights arrive with some bytes zeroed.
    DamagesWeights,
    /// The config arrives with a byte changed.
    DamagesConfig,
    /// Requests for weights get 429.
    RateLimited,
    /// Weights always arrive from their first byte.
    IgnoresRanges,
    /// Weights arrive after half a second.
    Slow,
}

struct State {
    fault: Fault,
    /// How many more times the fault happens.
    times: usize,
    commit: &'static str,
    requests: Vec<String>,
}

/// Serves the tiny Llama as `acme/tiny`, at `main` and `v2`. As on the Hub, weights redirect to another origin.
pub struct Hub {
    pub files: TempDir,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Clone)]
struct Server {
    files: PathBuf,
    storage_url: String,
    state: Arc<Mutex<State>>,
}

struct Request {
    method: String,
    target: String,
    token: Option<String>,
    offset: usize,
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// The number of bytes of the body after which the connection breaks.
    cut_at: Option<usize>,
}

pub fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: each test that calls this has a process of its own, and calls it only while no model is loading, so no
    // other thread reads the environment at the same time.
    unsafe { std::env::set_var(name, value) }
}

impl Hub {
    pub fn start() -> Self {
        let state = State { fault: Fault::None, times: 0, commit: COMMIT, requests: Vec::new() };
        let hub = Self {
            files: Tiny::named("llama").folder(),
            home: tempfile::tempdir().unwrap(),
            state: Arc::new(Mutex::new(state)),
        };
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [hub_url, storage_url] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        set_variable("HF_ENDPOINT", hub_url);
        set_variable("NO_PROXY", "127.0.0.1");
        set_variable("HF_HOME", hub.home.path());
        let server =
            Server { files: hub.files.path().to_owned(), storage_url, state: Arc::clone(&hub.state) };
        for listener in listeners {
            let server = server.clone();
            std::thread::spawn(move || {
                for client in listener.incoming() {
                    let server = server.clone();
                    std::thread::spawn(move || server.serve(&client.unwrap()));
                }
            });
        }
        hub
    }

    /// Makes `fault` happen from now on.
    pub fn set(&self, fault: Fault) {
        self.set_for(usize::MAX, fault);
    }

    /// Makes `fault` happen this many times.
    pub fn set_for(&self, times: usize, fault: Fault) {
        let mut state = self.state.lock().unwrap();
        state.fault = fault;
        state.times = times;
    }

    /// Moves the branches to another commit, whose files are those in the folder now.
    pub fn push(&self, commit: &'static str) {
        self.state.lock().unwrap().commit = commit;
    }

    /// The requests since the last call, as `METHOD TARGET`, and ` from OFFSET` for a range.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    /// The offsets from which weights have been asked for since the last call.
    pub fn weight_transfers(&self) -> Vec<usize> {
        let transfers = self.requests().into_iter().filter(|request| request.starts_with("GET /storage/"));
        transfers
            .map(|request| request.split_once(" from ").map_or(0, |(_, at)| at.parse().unwrap()))
            .collect()
    }

    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--acme--tiny").join(path)
    }
}

impl Server {
    fn serve(&self, mut client: &TcpStream) {
        let head: Vec<_> = BufReader::new(client)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some(request) = Request::parse(&head) else { return };
        let range = if request.offset > 0 { format!(" from {}", request.offset) } else { String::new() };
        self.state.lock().unwrap().requests.push(format!("{} {}{range}", request.method, request.target));

        let Response { status, headers, body, cut_at } = self.respond(&request);
        let len = body.len();
        let head =
            format!("HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n");
        let sent = if request.method == "HEAD" { 0 } else { cut_at.unwrap_or(len).min(len) };
        let _ = client.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }

    /// Whether `fault` happens to this request. If it does, that counts as one of its times.
    fn injects(&self, fault: Fault) -> bool {
        let mut state = self.state.lock().unwrap();
        let happens = state.fault == fault && state.times > 0;
        state.times -= usize::from(happens);
        happens
    }

    fn respond(&self, request: &Request) -> Response {
        if self.injects(Fault::Silent) {
            std::thread::sleep(Duration::from_secs(600));
        }
        let commit = self.state.lock().unwrap().commit;
        let has_token = request.token.as_deref() == Some("hf_secret");
        match request.target.split('/').collect::<Vec<_>>()[1..] {
            _ if self.injects(Fault::Down) => Response::empty(503, "Retry-After: 0"),
            ["api", "models", "acme", "tiny", "revision", "main" | "v2"] => {
                let files =
                    Vec::from_iter(names_in(&self.files).into_iter().map(|name| json!({"rfilename": name})));
                let body = json!({"id": "acme/tiny", "sha": commit, "siblings": files}).to_string().into();
                Response { status: 200, body, ..Response::default() }
            }
            ["api", "models", "acme", "tiny", ..] => Response::empty(404, "X-Error-Code: RevisionNotFound"),
            ["acme", "tiny", ..] if !has_token && self.injects(Fault::Gated) => {
                Response::empty(401, "X-Error-Code: GatedRepo")
            }
            ["acme", "tiny", "resolve", asked, ref path @ ..] if asked == commit => {
                self.resolve(&path.join("/"))
            }
            ["storage", ..] if request.token.is_some() => Response::empty(400, "X-Error-Code: TokenLeaked"),
            ["storage", ref path @ ..] => self.weights(&path.join("/"), request.offset),
            _ => Response::empty(401, "X-Error-Code: RepoNotFound"),
        }
    }

    fn resolve(&self, name: &str) -> Response {
        let mut body = std::fs::read(self.files.join(name)).unwrap();
        if name.ends_with(".safetensors") || name.ends_with(".gguf") {
            let sha256 = sha256(&body);
            let len = body.len();
            let storage = &self.storage_url;
            let headers = format!(
                "X-Linked-ETag: \"{sha256}\"\r\nX-Linked-Size: {len}\r\nLocation: {storage}/storage/{name}"
            );
            return Response::empty(302, &headers);
        }
        let git_object = [format!("blob {}\0", body.len()).as_bytes(), &body].concat();
        let headers =
            format!("ETag: W/\"{}\"\r\n", hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &git_object).as_ref()));
        if name == "config.json" && self.injects(Fault::DamagesConfig) {
            let digit = body.iter().position(u8::is_ascii_digit).unwrap();
            body[digit] ^= 1;
        }
        Response { status: 200, headers, body, cut_at: None }
    }

    fn weights(&self, name: &str, offset: usize) -> Response {
        if self.injects(Fault::LosesWeights) {
            return Response::empty(500, "Retry-After: 0");
        }
        if self.injects(Fault::RateLimited) {
            return Response::empty(429, "RateLimit: \"resolvers\";r=0;t=1");
        }
        if self.injects(Fault::Slow) {
            std::thread::sleep(Duration::from_millis(500));
        }
        let mut file = std::fs::read(self.files.join(name)).unwrap();
        let len = file.len();
        if self.injects(Fault::DamagesWeights) {
            file[len / 2..][..1024].fill(0);
        }
        let offset = if self.injects(Fault::IgnoresRanges) { 0 } else { offset };
        let cut_at = if self.injects(Fault::DropsWeights) {
            Some((len * 9 / 10).saturating_sub(offset))
        } else {
            self.injects(Fault::DropsWeightsOften).then_some(4096)
        };
        // The storage's own tag looks like a SHA-256, and is not the file's.
        let headers = format!("ETag: \"{}\"\r\n", "f".repeat(64));
        Response { status: if offset > 0 { 206 } else { 200 }, headers, body: file.split_off(offset), cut_at }
    }
}

impl Request {
    fn parse(head: &[String]) -> Option<Self> {
        let [method, target, ..] = head.first()?.split(' ').collect::<Vec<_>>()[..] else { return None };
        let value_after = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        Some(Self {
            method: method.into(),
            target: target.into(),
            token: value_after("authorization: Bearer ").map(String::from),
            offset: value_after("range: bytes=")
                .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        })
    }
}

impl Response {
    fn empty(status: u16, headers: &str) -> Self {
        Self { status, headers: format!("{headers}\r\n"), ..Self::default() }
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The files in a folder and its subfolders.
pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let path = folder.join(&name);
        if path.is_dir() {
            names.extend(names_in(&path).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.push(name);
        }
    }
    names
}
