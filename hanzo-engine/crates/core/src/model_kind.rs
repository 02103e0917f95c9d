//! What a model is for.

use std::fmt;

/// What a model takes and gives. It is detected from the model's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelKind {
    /// Continues text.
    Text,
    /// Continues text, and reads images too. Some also hear.
    Vision,
    /// Continues text, and hears too. It also transcribes.
    Audio,
    /// Turns a text into a vector.
    Embedding,
    /// Scores a text or a pair of texts: a reranker or a guard.
    Classification,
    /// Turns speech into text.
    Transcription,
    /// Turns text into speech.
    Speech,
    /// Turns text into images.
    Diffusion,
}

impl ModelKind {
    /// Whether it answers chats and continues prompts.
    pub fn generates(self) -> bool {
        matches!(self, Self::Text | Self::Vision | Self::Audio)
    }

    /// Whether it turns speech into text.
    pub fn transcribes(self) -> bool {
        matches!(self, Self::Audio | Self::Transcription)
    }

    /// Whether it is a pipeline, which takes one request at a time, and has no scheduler or paged cache.
    #[doc(hidden)]
    pub fn is_pipeline(self) -> bool {
        matches!(self, Self::Transcription | Self::Speech | Self::Diffusion)
    }

    /// The Rust builder and the Python class that load it, for messages.
    #[doc(hidden)]
    pub fn loaders(self) -> &'static str {
        match self {
            Self::Text => "`TextModelBuilder` (`Which.Plain` in Python)",
            Self::Transcription | Self::Speech => "`SpeechModelBuilder` (`Which.Speech` in Python)",
            Self::Diffusion => "`DiffusionModelBuilder` (`Which.DiffusionPlain` in Python)",
            Self::Vision | Self::Audio => "`VisionModelBuilder` (`Which.VisionPlain` in Python)",
            Self::Embedding | Self::Classification => "`EmbeddingModelBuilder` (`Which.Embedding` in Python)",
        }
    }

    /// The error for a request that needs another kind.
    #[doc(hidden)]
    pub fn cannot(self, task: &str) -> crate::Error {
        let uses = match self {
            Self::Text | Self::Vision => "chats and completions",
            Self::Audio => "chats, completions and transcriptions",
            Self::Transcription => "transcriptions",
            Self::Speech => "speech",
            Self::Diffusion => "images",
            Self::Embedding => "embeddings",
            Self::Classification => "reranking and classification",
        };
        crate::Error::WrongKind { kind: self, remedy: format!("it cannot {task}; use it for {uses}") }
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Text => "text",
            Self::Vision => "vision",
            Self::Audio => "audio",
            Self::Transcription => "transcription",
            Self::Speech => "speech",
            Self::Diffusion => "diffusion",
            Self::Embedding => "embedding",
            Self::Classification => "classification",
        })
    }
}
