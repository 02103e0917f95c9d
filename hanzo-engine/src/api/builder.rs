//! Choosing a model and how to load it.

use std::marker::PhantomData;
use std::path::PathBuf;

use super::{BlockingModel, Model, in_background};
use crate::runner::{self, Options};
use crate::{
    Device, IsqBits, IsqType, ModelDType, ModelInfo, ModelKind, PagedCacheType, Result, Speculation,
    TokenSource, Tokenizer,
};

/// Loads a model that continues text.
pub type TextModelBuilder = Builder<expects::Text>;

/// Loads a model that takes images or recordings as well as text.
pub type VisionModelBuilder = Builder<expects::Vision>;

/// Loads a model that embeds, reranks or classifies.
pub type EmbeddingModelBuilder = Builder<expects::Embedding>;

/// Loads a model that transcribes, such as Whisper, or that speaks, such as Dia.
#[cfg(feature = "audio")]
pub type SpeechModelBuilder = Builder<expects::Speech>;

/// Loads a model that makes images, such as FLUX.
#[cfg(feature = "diffusion")]
pub type DiffusionModelBuilder = Builder<expects::Diffusion>;

/// Loads a model of any kind. [`Model::kind`] then says which it is.
pub type ModelBuilder = Builder<expects::Any>;

/// The kinds of model that a [`Builder`] can insist on.
pub mod expects {
    use crate::ModelKind;

    pub(crate) mod sealed {
        pub trait Expects {
            const KIND: Option<crate::ModelKind>;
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
    pub(crate) options: Options,
    kind: PhantomData<Kind>,
}

impl ModelBuilder {
    /// Refuses any model that the builder for this kind would refuse.
    pub fn expecting(mut self, kind: ModelKind) -> Self {
        self.options.expected = Some(kind);
        self
    }
}

impl<Kind: expects::sealed::Expects> Builder<Kind> {
    /// Names the model: a Hub id such as `org/repo`, a folder, or a `.gguf` or `.uqff` file.
    ///
    /// For a repository or folder of such files, a suffix picks one: `org/repo:Q8_0`.
    pub fn new(model_id: impl ToString) -> Self {
        Self {
            options: Options { expected: Kind::KIND, ..Options::new(model_id.to_string()) },
            kind: PhantomData,
        }
    }

    /// Names one GGUF file in the repository or folder, or the shards of one model.
    pub fn with_gguf_files(mut self, files: impl IntoIterator<Item = impl ToString>) -> Self {
        self.options.locator.files = files.into_iter().map(|file| file.to_string()).collect();
        self
    }

    /// Names the file that has a GGUF model's image encoder: one beside the model, or a path.
    ///
    /// By default it is the `mmproj` file beside the model that is named after it, or after no model.
    pub fn with_mmproj(mut self, file: impl ToString) -> Self {
        self.options.projector = Some(file.to_string());
        self
    }

    /// Scales images down until their longer side is about this many pixels, which makes fewer tokens.
    pub fn with_max_edge(mut self, pixels: u32) -> Self {
        self.options.max_edge = Some(pixels as usize);
        self
    }

    /// Quantizes the layers' weights to one type while they load.
    ///
    /// Embeddings and the output head get at least six bits. Rows whose length the type's blocks do not
    /// divide get a nearby type.
    pub fn with_isq(mut self, isq: IsqType) -> Self {
        self.options.isq = Some(isq.into());
        self
    }

    /// Like [`with_isq`](Self::with_isq), with more bits for the weights that matter most.
    pub fn with_auto_isq(mut self, bits: IsqBits) -> Self {
        self.options.isq = Some(bits.into());
        self
    }

    /// Converts the weights to a float type. By default they stay as stored.
    pub fn with_dtype(mut self, dtype: ModelDType) -> Self {
        self.options.dtype = dtype;
        self
    }

    /// Shows download progress on standard error, and messages too if there is no `tracing` subscriber.
    ///
    /// A subscriber gets the messages with or without this. None is ever installed.
    pub fn with_logging(mut self) -> Self {
        self.options.monitor.print = true;
        self
    }

    /// Calls `report` as each file downloads, with its name, its bytes so far and its size.
    pub fn with_download_progress(mut self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        self.options.monitor.on_download = Some(std::sync::Arc::new(report));
        self
    }

    /// Replaces the model's chat template with Jinja text, a Jinja or JSON file, or one of `chatml`,
    /// `llama`, `mistral`, `vicuna`, `alpaca` and `zephyr`.
    pub fn with_chat_template(mut self, template: impl ToString) -> Self {
        self.options.chat_template = Some(template.to_string());
        self
    }

    /// Replaces the model's tokenizer with the `tokenizer.json` at this path.
    pub fn with_tokenizer_json(mut self, path: impl ToString) -> Self {
        self.options.tokenizer_json = Some(path.to_string().into());
        self
    }

    /// Takes the tokenizer, chat template and generation config from another model, such as a GGUF file's original.
    ///
    /// For FLUX's transformer in a GGUF file, it names the pipeline that has all the other parts.
    pub fn with_tok_model_id(mut self, model_id: impl ToString) -> Self {
        self.options.tokenizer_model = Some(model_id.to_string());
        self
    }

    /// Names the codec of a model that speaks, instead of the one that its files name.
    #[cfg(feature = "audio")]
    pub fn with_dac_model_id(mut self, model_id: impl ToString) -> Self {
        self.options.codec_model = Some(model_id.to_string());
        self
    }

    /// Uses this branch, tag or commit of a Hub repository instead of `main`.
    pub fn with_hf_revision(mut self, revision: impl ToString) -> Self {
        self.options.locator.hub.revision = Some(revision.to_string());
        self
    }

    /// Says where the Hub token comes from.
    pub fn with_token_source(mut self, source: TokenSource) -> Self {
        self.options.locator.hub.token = source;
        self
    }

    /// Uses this folder as the Hub cache, instead of the one that `HF_HUB_CACHE` or `HF_HOME` gives.
    pub fn from_hf_cache_path(mut self, path: PathBuf) -> Self {
        self.options.locator.hub.cache = Some(path);
        self
    }

    /// Chooses where the model runs. The default is a GPU if the build and the machine have one.
    pub fn with_device(mut self, device: Device) -> Self {
        self.options.device = device;
        self
    }

    /// Runs on the CPU, and opens no GPU.
    pub fn with_force_cpu(self) -> Self {
        self.with_device(Device::Cpu)
    }

    /// Puts the last `layers` layers on the GPU, or all if it is negative. By default as many as fit go there.
    pub fn with_n_gpu_layers(mut self, layers: i64) -> Self {
        self.options.gpu_layers = Some(layers.try_into().unwrap_or(usize::MAX));
        self
    }

    /// Gives each device in turn so many layers, from the first. The CPU gets any that are left.
    pub fn with_device_layers(mut self, layers: impl IntoIterator<Item = (Device, usize)>) -> Self {
        self.options.device_layers = layers.into_iter().collect();
        self
    }

    /// Limits what the weights and the cache take of each GPU's memory.
    pub fn with_max_gpu_bytes(mut self, bytes: u64) -> Self {
        self.options.gpu_bytes = Some(bytes);
        self
    }

    /// Sets the share of each device's free memory that the weights and the cache may take. A GPU's default is 0.9.
    pub fn with_memory_fraction(mut self, fraction: f64) -> Self {
        self.options.memory_fraction = Some(fraction);
        self
    }

    /// Chooses what keys and values are kept as.
    pub fn with_cache_type(mut self, kind: PagedCacheType) -> Self {
        self.options.cache_type = kind;
        self
    }

    /// Shares prompts' prefixes in whole blocks of this many tokens: 16, the default, or a multiple of it.
    pub fn with_block_size(mut self, tokens: usize) -> Self {
        self.options.block_size = tokens;
        self
    }

    /// Sets the number of threads. By default there is one for each physical core that the process may use.
    pub fn with_threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Limits a prompt and its answer to this many tokens, instead of the model's own context.
    ///
    /// For an embedder it limits each input, and can be above the length in its sentence-transformers files.
    pub fn with_context_length(mut self, tokens: usize) -> Self {
        self.options.context_length = Some(tokens);
        self
    }

    /// Limits the memory that the cache may grow to. The default is three quarters of what is available
    /// after loading. Requests that do not fit together take turns.
    pub fn with_max_cache_bytes(mut self, bytes: u64) -> Self {
        self.options.cache_bytes = Some(bytes);
        self
    }

    /// Sets how many requests run at once; others wait. The default is 32.
    pub fn with_max_num_seqs(mut self, sequences: usize) -> Self {
        self.options.max_sequences = sequences;
        self
    }

    /// Caps the prefix cache at about this many finished requests. `None` turns prefix caching off.
    ///
    /// Without this call only its bytes limit it, and short prompts that were used once are evicted first.
    pub fn with_prefix_cache_n(mut self, sequences: Option<usize>) -> Self {
        self.options.cached_sequences = sequences.unwrap_or(0);
        self
    }

    /// Also keeps the cache of prompts of over 256 tokens in this folder, so that it outlasts the process.
    ///
    /// Models and processes can share a folder. The first load reads the weights through once more, to tell models apart.
    pub fn with_prefix_cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.prefix_cache_dir = Some(folder.into());
        self
    }

    /// Limits that folder's size. The default is 8 GiB, and what was used longest ago is deleted first.
    pub fn with_prefix_cache_dir_bytes(mut self, bytes: u64) -> Self {
        self.options.prefix_cache_dir_bytes = Some(bytes);
        self
    }

    /// Sets the most prompt tokens computed in one step. Smaller steps keep running streams smoother
    /// while a long prompt arrives, so by default a CPU takes fewer while there are any. The output does
    /// not depend on it.
    pub fn with_prefill_chunk(mut self, tokens: usize) -> Self {
        self.options.prefill_chunk = Some(tokens);
        self
    }

    /// Chooses how the next tokens are guessed, so that one step can yield several. The default is `Auto`.
    pub fn with_speculation(mut self, speculation: Speculation) -> Self {
        self.options.speculation = speculation;
        self
    }

    /// Names a much smaller model with the same vocabulary, to guess the next tokens. It is loaded at eight bits.
    pub fn with_draft_model(mut self, model_id: impl ToString) -> Self {
        self.options.draft_model = Some(model_id.to_string());
        self
    }

    /// Sets the most tokens guessed in a step, up to 64. The default is 16, and fewer are used when more would not pay.
    pub fn with_speculative_gamma(mut self, tokens: usize) -> Self {
        self.options.gamma = Some(tokens);
        self
    }

    /// Downloads and loads the model on a thread of its own, so that any executor can wait for it.
    ///
    /// Dropping the future stops the download or the load.
    pub async fn build(self) -> Result<Model> {
        self.run(super::weights::load).await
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
        self.options.locator.hub.verify = true;
        self.run(runner::download).await
    }

    /// The blocking form of [`download`](Self::download).
    pub fn download_blocking(self) -> Result<ModelInfo> {
        pollster::block_on(self.download())
    }

    /// Loads only the tokenizer, which needs no weights.
    pub async fn build_tokenizer(self) -> Result<Tokenizer> {
        self.run(runner::load_tokenizer).await
    }

    /// The blocking form of [`build_tokenizer`](Self::build_tokenizer).
    pub fn build_tokenizer_blocking(self) -> Result<Tokenizer> {
        pollster::block_on(self.build_tokenizer())
    }

    pub(super) async fn run<T: Send + 'static>(
        mut self,
        work: impl Fn(&Options) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_waiting, caller) = flume::bounded(0);
        self.options.monitor.caller = Some(caller);
        let options = self.options;
        in_background(move || match options.cluster {
            // The other ranks cannot be asked to start their loads again.
            Some(_) => work(&options),
            None => crate::format::with_cache_fallback(&options.monitor, || work(&options)),
        })
        .await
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
