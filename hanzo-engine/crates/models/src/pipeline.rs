//! Models that run each request as one job, with no scheduler: speech to text, text to speech and image generation.
//!
//! A new model of one of these kinds implements that kind's trait. A new kind adds a trait, a variant of [`Pipeline`],
//! a [`ModelKind`], and the method of `Model` that runs it.

use std::any::Any;
use std::path::Path;

use hanzo_engine_backend::Backend;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{FinishReason, ModelKind, Result, SpeechRequest, TranscriptionRequest};
use hanzo_engine_formats::{Checkpoint, ModelLocator, Tensors};
use hanzo_engine_layers::CancelCheck;
use hanzo_engine_layers::weights::OffloadedWeights;
use hanzo_engine_media::{Segment, Speech, Word};
use hanzo_engine_text::Tokenizer;

/// How to recognize and plan one family of pipelines.
pub struct PipelineArchitecture {
    /// The `model_type` in transformers, which is also the `general.architecture` of a GGUF file.
    pub name: &'static str,
    /// The `_class_name` in diffusers.
    pub diffusers_class: Option<&'static str>,
    pub reads_gguf: bool,
    pub kind: ModelKind,
    /// Whether the model is made to run in BF16, so that its activations may be rounded to that by default.
    pub prefers_bf16: bool,
    /// Finds and checks the model's files. No weight is read.
    pub plan: fn(&PipelineSource) -> Result<PipelinePlan>,
}

impl PipelineArchitecture {
    pub(crate) fn is_named(&self, name: &str, is_gguf: bool) -> bool {
        if is_gguf {
            self.reads_gguf && name == self.name
        } else {
            name == self.name || Some(name) == self.diffusers_class
        }
    }
}

/// A pipeline's checkpoint, and where the user said its other components are.
pub struct PipelineSource<'a> {
    pub checkpoint: &'a Checkpoint,
    pub locator: &'a ModelLocator,
    pub tokenizer_json: Option<&'a Path>,
    /// The model that has the components which a GGUF file lacks.
    pub tok_model_id: Option<&'a str>,
    pub codec_model_id: Option<&'a str>,
    /// Whether prequantized layers are to be dequantized.
    pub as_floats: bool,
    pub reporter: &'a Reporter,
}

impl PipelineSource<'_> {
    /// Opens another model that has some of the pipeline's components.
    pub fn open(&self, model_id: &str) -> Result<Checkpoint> {
        self.locator.for_model(model_id).open(self.reporter)
    }
}

/// A pipeline whose files have been checked, and whose weights have not been read.
pub struct PipelinePlan {
    pub tokenizer: Tokenizer,
    pub context_length: usize,
    pub components: Vec<Component>,
    /// Whether the components can be loaded in turn for each request, so that only the largest need fit in memory.
    pub can_offload: bool,
    pub load: LoadPipeline,
}

/// The weights of one component of a pipeline, such as its text encoder.
pub struct Component {
    pub tensors: Tensors,
    pub is_quantizable: bool,
}

/// Builds a pipeline from its components' weights, in the plan's order, and whether they all stay in memory.
pub type LoadPipeline = Box<dyn FnOnce(Vec<OffloadedWeights>, bool) -> Result<Pipeline>>;

/// A loaded pipeline.
pub enum Pipeline {
    Transcription(Box<dyn Transcriber>),
    Speech(Box<dyn SpeechSynthesizer>),
    #[cfg(feature = "diffusion")]
    Image(Box<dyn ImageGenerator>),
}

/// A model for speech to text, which transcribes a recording a window at a time.
pub trait Transcriber: Any + Send {
    /// The most samples in a window.
    fn window_samples(&self) -> usize;

    /// Whether the model transcribes all that it is given. Its windows, which must be whole seconds and at least ten
    /// of them, are then cut at pauses. Otherwise the model says where the next window starts.
    fn consumes_whole_windows(&self) -> bool {
        false
    }

    /// Refuses the options that the model cannot honour, even if the recording is silent.
    fn check_request(&self, _request: &TranscriptionRequest) -> Result<()> {
        Ok(())
    }

    /// Transcribes up to [`Self::window_samples`] mono samples at 16 kHz.
    fn transcribe_window(
        &self,
        samples: &[f32],
        request: &TranscriptionRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<WindowTranscript>;
}

/// What was said in one window. Times count from the window's start.
#[derive(Default)]
pub struct WindowTranscript {
    pub segments: Vec<Segment>,
    pub words: Vec<Word>,
    /// How far into the window the next one starts.
    pub consumed_samples: usize,
    /// The language of the window's text, if it has any.
    pub language: Option<String>,
    /// Whether the window was clearly speech in that language, so that later windows need not detect theirs.
    pub settles_language: bool,
}

impl WindowTranscript {
    /// The transcript of a window in which nothing was said.
    pub fn silent(consumed_samples: usize) -> Self {
        Self { consumed_samples, ..Self::default() }
    }
}

/// A model for text to speech.
pub trait SpeechSynthesizer: Send {
    /// The codec's tokens for each frame of the speech, and why it ended.
    fn generate_codes(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<(Vec<Vec<u32>>, FinishReason)>;

    /// Generates the codec's tokens, and decodes them to samples.
    fn synthesize(
        &self,
        request: &SpeechRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Speech>;
}

/// A model for text to image.
#[cfg(feature = "diffusion")]
pub trait ImageGenerator: Send {
    fn generate(
        &self,
        request: &hanzo_engine_core::ImageRequest,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<hanzo_engine_media::GeneratedImage>>;
}
