//! What the tests share.

mod adapted;
pub(super) mod allocations;
mod gguf_file;
#[cfg(feature = "hub")]
pub mod mock_hub;
#[cfg(feature = "diffusion")]
mod pipeline;
mod process;
mod tensor;
mod tiny;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub(super) use adapted::Adapted;
#[cfg(feature = "vision")]
pub(super) use adapted::vision_lora;
pub(super) use allocations::bytes_allocated_by;
pub(super) use gguf_file::GgufFile;
use hanzo_engine::{
    BlockingModel, Builder, CompletionRequest, Device, Request, Result, SystemInfo, TextModelBuilder,
};
use hanzo_engine_backend::Kernels;
pub(super) use hanzo_engine_core::random::Random;
#[cfg(feature = "diffusion")]
pub(super) use pipeline::Pipeline;
pub(crate) use process::in_own_process;
pub(super) use process::printed_by;
use serde_json::Value;
pub(super) use tensor::gguf_tensor;
pub(super) use tiny::{KEPT_LOGITS, Tiny, byte_vocabulary};

pub(super) const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub(super) fn expected_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/expected")
}

pub(super) fn expected(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(expected_folder().join(format!("{name}.json"))).unwrap()).unwrap()
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

pub(super) fn typed<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

/// One thread, because the tests themselves run side by side.
pub(super) fn builder(path: &(impl AsRef<Path> + ?Sized)) -> TextModelBuilder {
    TextModelBuilder::new(path.as_ref().display()).with_threads(1).with_force_cpu()
}

#[track_caller]
pub(super) fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.expect_err(words).to_string();
    assert!(message.contains(words), "`{message}` does not say `{words}`");
}

#[track_caller]
pub(super) fn largest_difference<'a>(ours: impl IntoIterator<Item = &'a f32>, theirs: &[f32]) -> f32 {
    let ours: Vec<_> = ours.into_iter().collect();
    assert_eq!(ours.len(), theirs.len());
    ours.into_iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).max_by(f32::total_cmp).unwrap()
}

/// Somewhere that a model can run.
#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    Cpu(Kernels),
    Gpu(Device),
}

/// Every GPU that works, software ones included.
pub(super) fn gpus() -> Vec<Device> {
    let working = SystemInfo::gpus().into_iter().filter(|gpu| gpu.name.is_ok());
    let found = Vec::from_iter(working.map(|gpu| gpu.device));
    if found.is_empty() {
        skip_for_lack_of_a_gpu();
    }
    found
}

/// Says that the running test skips its GPU part. In CI, a build with a GPU feature fails instead.
pub(super) fn skip_for_lack_of_a_gpu() {
    let is_built = cfg!(feature = "gpu");
    let is_ci = std::env::var("CI").is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false"));
    assert!(!(is_built && is_ci), "CI needs a GPU that works; install lavapipe, and build with `wgpu`");
    let reason = if is_built { "none works here" } else { "the build has no GPU feature" };
    let test = std::thread::current();
    let line = format!("{}: skipped on GPUs, as {reason}\n", test.name().unwrap_or("a test"));
    // The harness hides what a passing test prints with `eprintln!`, but not this.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Every set of CPU kernels, and in a build with a GPU feature every GPU.
pub(super) fn targets() -> impl Iterator<Item = Target> {
    let gpus = if cfg!(feature = "gpu") { gpus() } else { Vec::new() };
    Kernels::available().into_iter().map(Target::Cpu).chain(gpus.into_iter().map(Target::Gpu))
}

pub(super) fn on<Kind>(target: Target, mut builder: Builder<Kind>) -> Builder<Kind> {
    match target {
        Target::Cpu(kernels) => builder.config.overrides.kernels = Some(kernels),
        Target::Gpu(device) => {
            let mut any_kind = hanzo_engine::ModelBuilder::new("");
            any_kind.config = builder.config;
            builder.config = any_kind.with_device(device).config;
        }
    }
    builder
}

/// The tokens that the reference logits were made from.
pub(super) fn reference_tokens(count: usize) -> Vec<u32> {
    let mut random = Random::new("tokens");
    (0..count).map(|_| random.below(tiny::VOCAB_SIZE) as u32).collect()
}

/// The tiny models' tokens for a text.
pub(super) fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// Makes the model say `script`, whatever it would rather say.
pub(super) fn scripted<Input>(request: Request<Input>, script: &[u32]) -> Request<Input> {
    let request = request.set_sampler_max_len(script.len());
    let script = Mutex::new(Vec::from(script).into_iter());
    request.add_logits_processor(Arc::new(move |logits: &mut [f32], _: &[u32]| {
        logits.fill(f32::NEG_INFINITY);
        logits[script.lock().unwrap().next().unwrap() as usize] = 0.0;
        Ok(())
    }))
}

/// The rows of logits that a request was sampled from.
#[derive(Clone, Default)]
pub(super) struct Recording(Arc<Mutex<Vec<Vec<f32>>>>);

impl Recording {
    pub fn of<Input>(&self, request: Request<Input>) -> Request<Input> {
        let rows = Arc::clone(&self.0);
        request.add_logits_processor(Arc::new(move |logits: &mut [f32], _: &[u32]| {
            rows.lock().unwrap().push(logits.to_vec());
            Ok(())
        }))
    }

    /// A request whose prompt is the first `prompt` of `tokens`, and which then decodes the others.
    pub fn request(&self, tokens: &[u32], prompt: usize) -> CompletionRequest {
        let request = CompletionRequest::from_tokens(&tokens[..prompt]).set_sampler_ignore_eos(true);
        scripted(self.of(request), &[&tokens[prompt..], &[0]].concat())
    }

    pub fn rows(&self) -> Vec<Vec<f32>> {
        self.0.lock().unwrap().clone()
    }
}

/// The logits that follow a prompt.
pub(super) fn logits(model: &BlockingModel, prompt: &[u32]) -> Vec<f32> {
    let recording = Recording::default();
    model.send_completion_request(recording.request(prompt, prompt.len())).unwrap();
    recording.rows().remove(0)
}

/// The logits at position 900, where a wrong rotation shows.
pub(super) fn far_logits(builder: TextModelBuilder) -> Vec<f32> {
    logits(&builder.build_blocking().unwrap(), &reference_tokens(901))
}
