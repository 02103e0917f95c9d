//! A builder's options for quantization and adapters, and writing a model to a file.

use std::path::{Path, PathBuf};

use super::builder::expects::sealed::Expects;
use super::{Builder, Model};
use crate::format::file::read_text;
use crate::format::{Locator, Staging};
use crate::runner::{self, Options};
use crate::weights::Calibration;
use crate::{AnyMoeGate, CompletionRequest, Error, IsqType, Result, Speculation, Toolbox, Topology};

const CALIBRATION_CHUNK: usize = 512;
const MAX_CALIBRATION_TOKENS: usize = 128 * CALIBRATION_CHUNK;

impl<Kind: Expects> Builder<Kind> {
    /// Sets the quantization and the device of the layers and matrices that it names. The others keep the builder's.
    pub fn with_topology(mut self, topology: Topology) -> Self {
        self.options.topology = topology;
        self
    }

    /// The same, from a file.
    pub fn with_topology_from_path(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(self.with_topology(Topology::from_path(path)?))
    }

    /// Guides quantization with an importance matrix from llama.cpp, in either of its forms.
    pub fn with_imatrix(mut self, path: PathBuf) -> Self {
        self.options.imatrix = Some(path);
        self
    }

    /// Guides quantization by first running the model, at eight bits, on up to 65,536 tokens of this text file.
    pub fn with_calibration_file(mut self, path: PathBuf) -> Self {
        self.options.calibration_file = Some(path);
        self
    }

    /// Names a UQFF file by its path, or by its name in the model's folder or repository. Of shards, one is enough.
    pub fn from_uqff(mut self, files: Vec<PathBuf>) -> Self {
        let locator = &mut self.options.locator;
        match files.first().filter(|file| file.is_file()) {
            Some(file) => locator.model = file.display().to_string(),
            None => locator.files = files.iter().map(|file| file.display().to_string()).collect(),
        }
        self
    }

    /// Makes [`build`](Self::build) write the model to this file, as [`quantize`](Self::quantize) does, and load it from there.
    pub fn write_uqff(mut self, path: PathBuf) -> Self {
        self.options.write_uqff = Some(path);
        self
    }

    /// Loads a LoRA for the requests that name no other adapter. Its own name is `lora`.
    ///
    /// `source` is a PEFT folder, a GGUF file or a Hub id. In an embedder or a classifier it is merged.
    pub fn with_lora(mut self, source: impl ToString) -> Self {
        self.options.lora = Some(source.to_string());
        self
    }

    /// Adds a LoRA to the weights before they are quantized, so that it costs no time. This can be called again.
    pub fn with_merged_lora(mut self, source: impl ToString) -> Self {
        self.options.merged_loras.push(source.to_string());
        self
    }

    /// Loads an adapter for the requests that name it. See [`Model::load_adapter`].
    pub fn with_adapter(mut self, name: impl ToString, source: impl ToString) -> Self {
        self.options.adapters.push((name.to_string(), source.to_string()));
        self
    }

    /// Loads an X-LoRA that peft saved, which mixes its adapters anew for each token. That takes two passes.
    pub fn with_xlora(mut self, source: impl ToString) -> Self {
        self.options.xlora = Some(source.to_string());
        self
    }

    /// Lets an AnyMoE gate choose among the named adapters, for the requests that name none.
    pub fn with_gate(mut self, gate: AnyMoeGate) -> Self {
        self.options.gate = Some(gate);
        self
    }

    /// Writes the model, quantized as it would be loaded, to a `.uqff` or a `.gguf` file.
    ///
    /// The file appears whole or not at all, and dropping the future leaves nothing behind. One tensor is in memory at a time.
    pub async fn quantize(self, output: impl Into<PathBuf>) -> Result<()> {
        let output = output.into();
        let staging = Staging::beside(&output)?;
        let folder = staging.path().to_owned();
        self.run(move |options| {
            Staging::write_through(&folder, &output, |path| runner::export(&calibrated(options)?, path))
        })
        .await
    }

    /// The blocking form of [`quantize`](Self::quantize).
    pub fn quantize_blocking(self, output: impl Into<PathBuf>) -> Result<()> {
        pollster::block_on(self.quantize(output))
    }

    /// The TOML of a [`Topology`] with as many bits as fit, if the weights may take `bytes`.
    pub async fn propose_topology(self, bytes: u64) -> Result<String> {
        self.run(move |options| runner::propose_topology(options, bytes)).await
    }

    /// The blocking form of [`propose_topology`](Self::propose_topology).
    pub fn propose_topology_blocking(self, bytes: u64) -> Result<String> {
        pollster::block_on(self.propose_topology(bytes))
    }
}

pub(super) fn load(options: &Options) -> Result<Model> {
    let toolbox = options.tools.start()?;
    let mut options = calibrated(options)?;
    if let Some(path) = options.write_uqff.take() {
        let weights_only = Options {
            chat_template: None,
            tokenizer_json: None,
            tokenizer_model: None,
            projector: None,
            ..without_adapters(&options)
        };
        runner::export(&weights_only, &path)?;
        options.locator = Locator { model: path.display().to_string(), ..options.locator_of("") };
        options.merged_loras.clear();
    }
    Model::start(runner::load(&options)?, &options, toolbox)
}

fn without_adapters(options: &Options) -> Options {
    Options { lora: None, adapters: Vec::new(), xlora: None, gate: None, ..options.clone() }
}

/// The same options, with the importance that their calibration file gives.
fn calibrated(options: &Options) -> Result<Options> {
    options.validate()?;
    let Some(path) = &options.calibration_file else { return Ok(options.clone()) };
    let (text, calibration) = (read_text(path)?, Calibration::default());
    if text.trim().is_empty() {
        return Err(Error::file(path, "it has no text to calibrate on"));
    }
    let measuring = Options {
        isq: Some(IsqType::Q8_0.into()),
        topology: Topology::default(),
        calibration: Some(calibration.clone()),
        speculation: Speculation::Off,
        draft_model: None,
        gamma: None,
        prefix_cache_dir: None,
        prefix_cache_dir_bytes: None,
        ..without_adapters(options)
    };
    let model = Model::start(runner::load(&measuring)?, &measuring, Toolbox::new())?;
    if !model.kind().generates() {
        return Err(Error::argument(
            "calibration_file",
            format!("{} models cannot be calibrated; use `imatrix`", model.kind()),
        ));
    }
    let tokens =
        model.tokenizer().encode_plain(&text[..text.floor_char_boundary(16 * MAX_CALIBRATION_TOKENS)])?;
    let tokens = &tokens[..tokens.len().min(MAX_CALIBRATION_TOKENS)];
    options.monitor.info(format_args!("calibrating on {} tokens", tokens.len()));
    for chunk in tokens.chunks(CALIBRATION_CHUNK.min(model.context_length().saturating_sub(2).max(1))) {
        options.monitor.check()?;
        let mut chunk = chunk.to_vec();
        model.tokenizer().ensure_start(&mut chunk);
        let request =
            CompletionRequest::from_tokens(chunk).return_prompt_logprobs(true).set_sampler_max_len(0);
        pollster::block_on(model.send_completion_request(request))?;
    }
    Ok(Options { importance: calibration.importance(), ..options.clone() })
}
