//! The one error type.

use std::any::Any;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::ModelKind;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Each message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name matches no file, folder or Hub repository, or no model in it.
    #[error("cannot find the model `{model}`: {reason}")]
    #[non_exhaustive]
    ModelNotFound {
        /// The name that was given.
        model: String,
        /// Where it was looked for, and what to try.
        reason: String,
    },

    /// The Hub refused access to a gated or private repository.
    #[error(
        "`{model}` is gated or private: accept its terms at https://huggingface.co/{model}, \
         then set HF_TOKEN to a token that can read it"
    )]
    #[non_exhaustive]
    AccessDenied {
        /// The repository.
        model: String,
    },

    /// The Hub could not be reached, or a transfer broke off.
    #[error(
        "cannot download `{model}`: {reason}. Check the connection and try again; what has arrived is kept"
    )]
    #[non_exhaustive]
    Download {
        /// The repository.
        model: String,
        /// What failed.
        reason: String,
    },

    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: Arc<io::Error>,
    },

    /// A file could not be written or deleted.
    #[error("cannot change {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: Arc<io::Error>,
    },

    /// The Hub could not be asked about an account.
    #[error("cannot reach the Hub: {0}")]
    Hub(String),

    /// A file is damaged, or is not what its name says.
    #[error("cannot load {}: {reason}", path.display())]
    #[non_exhaustive]
    InvalidFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// The model's config, weights and tokenizer do not fit together.
    #[error(
        "cannot run this model: {0}. It is a variant that is not supported, or its files do not belong together"
    )]
    InvalidModel(String),

    /// The model is of an architecture that this engine does not have.
    #[error(
        "the architecture `{name}` is not supported, and the nearest by name is `{nearest}`; \
         use a model of one of these: {supported}"
    )]
    #[non_exhaustive]
    UnsupportedArchitecture {
        /// The name in the model's files.
        name: String,
        /// The supported name that is most like it. That model is not always a relative.
        nearest: String,
        /// The names that are supported, separated by commas.
        supported: String,
    },

    /// A weight is stored in a type that this engine does not have.
    #[error(
        "the tensor `{tensor}` has type {name}, which is not supported; use a file of floats, \
         or of another quantization such as Q4_K or Q8_0"
    )]
    #[non_exhaustive]
    UnsupportedTensorType {
        /// The tensor.
        tensor: String,
        /// The type's name, or its number.
        name: String,
    },

    /// The model was given to the wrong builder, or asked for what its kind cannot do.
    #[error("this is {} {kind} model: {remedy}", if matches!(kind, ModelKind::Embedding | ModelKind::Audio) { "an" } else { "a" })]
    #[non_exhaustive]
    WrongKind {
        /// The kind that it is.
        kind: ModelKind,
        /// What to do instead.
        remedy: String,
    },

    /// The model needs some other feature that this engine does not have.
    #[error("{0}")]
    Unsupported(String),

    /// The model or its cache does not fit in memory.
    #[error("not enough memory: {0}")]
    OutOfMemory(String),

    /// A GPU or its driver failed.
    #[error("the GPU failed: {0}. `--device cpu` does without it")]
    Device(String),

    /// The chat template is missing, does not parse, or refused the messages.
    #[error("chat template: {0}")]
    Template(String),

    /// An option of a builder or a request has a value that cannot be used.
    #[error("invalid `{name}`: {reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The option.
        name: &'static str,
        /// What it must be.
        reason: String,
    },

    /// The prompt leaves no room in the context for an answer.
    #[error(
        "the prompt is too long: it has {}{tokens} tokens, and must have fewer than the context's {context}; shorten it",
        if *counted_all { "" } else { "over " }
    )]
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// Whether that is all of it. Of a very long text, only the start is counted.
        counted_all: bool,
        /// The length of the context.
        context: usize,
    },

    /// A text to embed or score is longer than the model reads.
    #[error(
        "input {index} has {}{tokens} tokens, and the model reads at most {limit}; split it, or set `truncate_sequence` (`--truncate` on the command line)",
        if *counted_all { "" } else { "over " }
    )]
    #[non_exhaustive]
    InputTooLong {
        /// Its place in the request, from zero.
        index: usize,
        /// Its length, special tokens included.
        tokens: usize,
        /// Whether that is all of it. Of a very long text, only the start is counted.
        counted_all: bool,
        /// The most that the model reads.
        limit: usize,
    },

    /// The answer is not a value of the type that was asked for, usually because it was cut short.
    #[error("the answer is not a whole value of the type: {0}")]
    StructuredOutput(String),

    /// A logits processor returned an error or panicked.
    #[error("the logits processor failed: {0}")]
    LogitsProcessor(String),

    /// An MCP server could not be started or reached, or did not list its tools.
    #[error("cannot use the MCP server `{server}`: {reason}")]
    #[non_exhaustive]
    McpServer {
        /// Its name in the config.
        server: String,
        /// What failed.
        reason: String,
    },

    /// The ranks of a cluster could not be joined, or one of them has failed. The model cannot be used again.
    #[error("the cluster failed: {0}")]
    Cluster(String),

    /// A fault in the engine. The model can still be used.
    #[error("internal error: {0}. Please report this")]
    Internal(String),
}

/// The variants are `#[non_exhaustive]`, so the engine's other crates make them with these.
#[doc(hidden)]
impl Error {
    pub fn access_denied(model: impl Display) -> Self {
        Self::AccessDenied { model: model.to_string() }
    }

    pub fn download(model: impl Display, reason: impl Display) -> Self {
        Self::Download { model: model.to_string(), reason: reason.to_string() }
    }

    pub fn unsupported_architecture(name: &str, nearest: &str, supported: String) -> Self {
        Self::UnsupportedArchitecture { name: name.into(), nearest: nearest.into(), supported }
    }

    pub fn unsupported_tensor_type(tensor: impl Display, name: impl Display) -> Self {
        Self::UnsupportedTensorType { tensor: tensor.to_string(), name: name.to_string() }
    }

    pub fn wrong_kind(kind: ModelKind, remedy: String) -> Self {
        Self::WrongKind { kind, remedy }
    }

    pub fn prompt_too_long(tokens: usize, counted_all: bool, context: usize) -> Self {
        Self::PromptTooLong { tokens, counted_all, context }
    }

    pub fn input_too_long(index: usize, tokens: usize, counted_all: bool, limit: usize) -> Self {
        Self::InputTooLong { index, tokens, counted_all, limit }
    }

    pub fn mcp_server(server: impl Display, reason: impl Display) -> Self {
        Self::McpServer { server: server.to_string(), reason: reason.to_string() }
    }

    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause: Arc::new(cause) }
    }

    pub fn write(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause: Arc::new(cause) }
    }

    pub fn file(path: &Path, reason: impl Display) -> Self {
        Self::InvalidFile { path: path.into(), reason: reason.to_string() }
    }

    pub fn argument(name: &'static str, reason: impl Display) -> Self {
        Self::InvalidArgument { name, reason: reason.to_string() }
    }

    pub fn not_found(model: impl Display, reason: impl Display) -> Self {
        Self::ModelNotFound { model: model.to_string(), reason: reason.to_string() }
    }
}

/// Runs `work`, turning a panic into the error that `describe` makes of its message.
pub fn catch_panic<T>(describe: fn(String) -> Error, work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(describe(message(&*panic))))
}

fn message(panic: &(dyn Any + Send)) -> String {
    let text =
        panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("a panic").to_owned()
}
