//! The builders, and what can be done with one. The methods that set options are in [`config`](crate::config).

use std::marker::PhantomData;
use std::path::PathBuf;

use hanzo_engine_core::background::in_background;
use hanzo_engine_core::reporter::LoadProgress;
use hanzo_engine_core::{ModelKind, Result};
use hanzo_engine_formats::{StagingDir, with_cache_fallback};
use hanzo_engine_text::Tokenizer;

use crate::config::EngineConfig;
use crate::{BlockingModel, Model, ModelInfo, loader};

/// Loads a model that continues text.
pub type TextModelBuilder = Builder<expects::Text>;

/// Loads a model that takes images or recordings as well as text.
pub type VisionModelBuilder = Builder<expects::Vision>;

/// Loads a model that embeds, reranks or classifies.
pub type EmbeddingModelBuilder = Builder<expects::Embedding>;

/// Loads a model that transcribes, such as Whisper, Parakeet or Qwen3-ASR, or that speaks, such as Dia.
#[cfg(feature = "audio")]
pub type SpeechModelBuilder = Builder<expects::Speech>;

/// Loads a model that makes images, such as FLUX.
#[cfg(feature = "diffusion")]
pub type DiffusionModelBuilder = Builder<expects::Diffusion>;

/// Loads a model of any kind. [`Model::kind`] then says which it is.
pub type ModelBuilder = Builder<expects::Any>;

/// The kinds of model that a [`Builder`] can insist on.
pub mod expects {
    use hanzo_engine_core::ModelKind;

    pub(crate) mod sealed {
        pub trait Expects {
            const KIND: Option<hanzo_engine_core::ModelKind>;
        }
    }

    macro_rules! markers {
        ($($name:ident = $kind:expr, $builder:literal;)+) => {$(
            #[doc = concat!("Makes a [`", $builder, "`](crate::", $builder, ").")]
            #[derive(Clone, Debug)]
            pub enum $name {}

            impl sealed::Expects for $name {
                const KIND: Option<ModelKind> = $kind;
            }
        )+};
    }

    markers! {
        Text = Some(ModelKind::Text), "TextModelBuilder";
        Vision = Some(ModelKind::Vision), "VisionModelBuilder";
        Embedding = Some(ModelKind::Embedding), "EmbeddingModelBuilder";
        Any = None, "ModelBuilder";
    }

    #[cfg(feature = "audio")]
    markers! {
        Speech = Some(ModelKind::Speech), "SpeechModelBuilder";
    }

    #[cfg(feature = "diffusion")]
    markers! {
        Diffusion = Some(ModelKind::Diffusion), "DiffusionModelBuilder";
    }
}

/// The options of [`TextModelBuilder`], [`VisionModelBuilder`] and the other builders.
///
/// The model's architecture, quantization and chat template are detected. A model of the wrong kind is an
/// error, and so is an option that its kind has no use for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder<Kind> {
    #[doc(hidden)]
    pub config: EngineConfig,
    kind: PhantomData<Kind>,
}

impl ModelBuilder {
    /// Refuses any model that the builder for this kind would refuse.
    pub fn expecting(mut self, kind: ModelKind) -> Self {
        self.config.source.expected_kind = Some(kind);
        self
    }
}

impl<Kind: expects::sealed::Expects> Builder<Kind> {
    /// Names the model: a Hub id such as `org/repo`, a folder, or a `.gguf` or `.uqff` file.
    ///
    /// For a repository or folder of such files, a suffix picks one: `org/repo:Q8_0`.
    pub fn new(model_id: impl ToString) -> Self {
        let mut config = EngineConfig::default();
        config.source.locator.model = model_id.to_string();
        config.source.expected_kind = Kind::KIND;
        Self { config, kind: PhantomData }
    }

    /// Shows download progress on standard error, and messages too if there is no `tracing` subscriber.
    ///
    /// A subscriber gets the messages with or without this. None is ever installed.
    pub fn with_logging(mut self) -> Self {
        self.config.reporter.print = true;
        self
    }

    /// Calls `report` as each file downloads, with its name, its bytes so far and its size.
    pub fn with_download_progress(mut self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.config.reporter.on_download = Some(std::sync::Arc::new(report));
        self
    }

    /// Calls `report` as the weights are loaded, with the parameters that have been read and their total.
    ///
    /// The total grows if the model turns out to have a further part, such as a draft model. In the last call of a load
    /// that succeeds, the two are equal.
    pub fn with_load_progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.config.reporter.load_progress = Some(LoadProgress::new(std::sync::Arc::new(report)));
        self
    }

    /// Downloads and loads the model on a thread of its own, so that any executor can wait for it.
    ///
    /// Dropping the future stops the download or the load.
    pub async fn build(self) -> Result<Model> {
        self.run(loader::load).await
    }

    /// The blocking form of [`build`](Self::build).
    pub fn build_blocking(self) -> Result<BlockingModel> {
        pollster::block_on(self.build()).map(BlockingModel::from)
    }

    /// Describes the model without loading it, even if its architecture is not supported.
    pub async fn inspect(self) -> Result<ModelInfo> {
        self.run(ModelInfo::inspect).await
    }

    /// The blocking form of [`inspect`](Self::inspect).
    pub fn inspect_blocking(self) -> Result<ModelInfo> {
        pollster::block_on(self.inspect())
    }

    /// Fetches and checks all the files that [`build`](Self::build) would, so that it needs no network. Nothing is loaded.
    /// Cached files that do not match the Hub's checksums are fetched again.
    pub async fn download(mut self) -> Result<ModelInfo> {
        self.config.source.locator.hub.verify = true;
        self.run(loader::download).await
    }

    /// The blocking form of [`download`](Self::download).
    pub fn download_blocking(self) -> Result<ModelInfo> {
        pollster::block_on(self.download())
    }

    /// Loads only the tokenizer, which needs no weights.
    pub async fn build_tokenizer(self) -> Result<Tokenizer> {
        self.run(loader::load_tokenizer).await
    }

    /// The blocking form of [`build_tokenizer`](Self::build_tokenizer).
    pub fn build_tokenizer_blocking(self) -> Result<Tokenizer> {
        pollster::block_on(self.build_tokenizer())
    }

    /// Writes the model, quantized as it would be loaded, to a `.uqff` or a `.gguf` file.
    ///
    /// The file appears whole or not at all, and dropping the future leaves nothing behind. One tensor is in memory at a time.
    pub async fn quantize(self, output: impl Into<PathBuf>) -> Result<()> {
        let output = output.into();
        let staging = StagingDir::beside(&output)?;
        let folder = staging.path().to_owned();
        self.run(move |config| {
            StagingDir::write_then_move(&folder, &output, |path| {
                loader::export(&loader::calibrate(config)?, path)
            })
        })
        .await
    }

    /// The blocking form of [`quantize`](Self::quantize).
    pub fn quantize_blocking(self, output: impl Into<PathBuf>) -> Result<()> {
        pollster::block_on(self.quantize(output))
    }

    /// The TOML of a `Topology` with as many bits as fit, if the weights may take `bytes`.
    pub async fn propose_topology(self, bytes: u64) -> Result<String> {
        self.run(move |config| loader::propose_topology(config, bytes)).await
    }

    /// The blocking form of [`propose_topology`](Self::propose_topology).
    pub fn propose_topology_blocking(self, bytes: u64) -> Result<String> {
        pollster::block_on(self.propose_topology(bytes))
    }

    /// What a rank other than 0 calls in the place of [`build`](Self::build).
    ///
    /// It computes its share until rank 0 drops the model, or a rank fails. Dropping the future fails the cluster.
    pub async fn follow(self) -> Result<()> {
        self.run(loader::follow).await
    }

    /// The blocking form of [`follow`](Self::follow).
    pub fn follow_blocking(self) -> Result<()> {
        pollster::block_on(self.follow())
    }

    /// Does `work` on a thread of its own, which learns through the reporter if the future is dropped.
    async fn run<T: Send + 'static>(
        self,
        work: impl Fn(&EngineConfig) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut config = self.config;
        let (_still_waiting, caller) = flume::bounded(0);
        config.reporter.caller = Some(caller);
        // Clones of one builder must not add to each other's counts.
        config.reporter.load_progress = config.reporter.load_progress.as_ref().map(LoadProgress::restarted);
        let spelling = config.spelling;
        let outcome = in_background(move || match config.devices.cluster {
            // The other ranks cannot be asked to start their loads again.
            Some(_) => work(&config),
            None => with_cache_fallback(&config.reporter, || work(&config)),
        });
        outcome.await.map_err(|error| spelling.respell_name(error))
    }
}

/// Starts a [`TextModelBuilder`] from a GGUF file's exact name.
#[derive(Debug)]
#[non_exhaustive]
pub struct GgufModelBuilder;

impl GgufModelBuilder {
    /// `files` is one file in the Hub repository or folder `model_id`, or shards of one model.
    #[expect(clippy::new_ret_no_self, reason = "the options are the same as for any text model")]
    pub fn new(model_id: impl ToString, files: Vec<impl ToString>) -> TextModelBuilder {
        TextModelBuilder::new(model_id).with_gguf_files(files)
    }
}
