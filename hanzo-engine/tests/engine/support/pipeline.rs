//! Tiny FLUX pipelines, and the images that diffusers generates with them.

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine::{BlockingModel, DiffusionModelBuilder, GeneratedImage, ImageRequest};
use hanzo_engine_cpu::DType;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::tensor::{Tensor, in_gguf, write_safetensors};
use super::{GgufFile, expected, typed};

/// One value in this many is kept of the expected images.
const KEPT_VALUES: usize = 61;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pipeline {
    /// JSON, or text.
    pub files: Map<String, Value>,
    parts: BTreeMap<String, Vec<Tensor>>,
    /// A transformer's tensors under Black Forest Labs' names.
    tensors: Vec<Tensor>,
    pub pictures: Vec<ExpectedImage>,
}

#[derive(Deserialize)]
pub struct ExpectedImage {
    pub name: String,
    prompt: String,
    repeats: Option<usize>,
    size: [u32; 2],
    seed: u64,
    steps: Option<usize>,
    guidance: Option<f32>,
    /// From 0 to 255, and not rounded to bytes.
    values: Vec<f32>,
}

impl Pipeline {
    /// Loads a pipeline, which is stored as its difference from schnell.
    pub fn named(name: &str) -> Self {
        let [mut whole, own] =
            ["schnell", name].map(|name| typed::<Self>(&expected(&format!("drawing/{name}"))));
        whole.files.extend(own.files);
        for (file, tensors) in own.parts {
            let part = whole.parts.entry(file).or_default();
            part.retain(|usual| tensors.iter().all(|tensor| tensor.name != usual.name));
            part.extend(tensors);
        }
        Self { files: whole.files, parts: whole.parts, ..own }
    }

    pub fn builder(path: &impl AsRef<Path>) -> DiffusionModelBuilder {
        DiffusionModelBuilder::new(path.as_ref().display()).with_threads(1).with_force_cpu()
    }

    /// The layout on the Hub: the transformer in shards, and Black Forest Labs' own files beside the components.
    pub fn published(mut self) -> Self {
        let (stem, mut map) = ("diffusion_pytorch_model", Map::new());
        let tensors = self.parts.remove(&format!("transformer/{stem}.safetensors")).unwrap();
        for (number, shard) in (1..).zip(tensors.chunks(tensors.len().div_ceil(3))) {
            let file = format!("{stem}-{number:05}-of-00003.safetensors");
            map.extend(shard.iter().map(|tensor| (tensor.name.clone(), json!(file))));
            self.parts.insert(format!("transformer/{file}"), shard.into());
        }
        self.files.insert(format!("transformer/{stem}.safetensors.index.json"), json!({"weight_map": map}));
        self.files
            .extend(["ae", "flux1-schnell"].map(|name| (format!("{name}.safetensors"), json!("unread"))));
        self
    }

    pub fn image(&self, name: &str) -> &ExpectedImage {
        self.pictures.iter().find(|image| image.name == name).unwrap()
    }

    pub fn folder(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        self.write_into(folder.path());
        folder
    }

    pub fn write_into(&self, folder: &Path) {
        for (name, contents) in &self.files {
            let text = contents.as_str().map_or_else(|| contents.to_string(), String::from);
            std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            std::fs::write(folder.join(name), text).unwrap();
        }
        for (name, tensors) in &self.parts {
            write_safetensors(&folder.join(name), "", tensors, DType::BF16);
        }
    }

    pub fn gguf(&self, prefix: &str, dtype: DType) -> GgufFile {
        let mut tensors = self.tensors.clone();
        for tensor in &mut tensors {
            tensor.keep_whole_as(format!("{prefix}{}", tensor.name));
        }
        let metadata = json!({"general.architecture": "flux"});
        GgufFile { version: 3, metadata, tensors: in_gguf(tensors.iter(), dtype) }
    }
}

impl ExpectedImage {
    pub fn request(&self) -> ImageRequest {
        let request = ImageRequest::new(self.prompt.repeat(self.repeats.unwrap_or(1)));
        let mut request = request.with_size(self.size[0], self.size[1]).with_seed(self.seed);
        if let Some(steps) = self.steps {
            request = request.with_steps(steps);
        }
        if let Some(guidance) = self.guidance {
            request = request.with_guidance(guidance);
        }
        request
    }

    pub fn generated_by(&self, model: &BlockingModel) -> GeneratedImage {
        model.generate_image(self.request()).unwrap().remove(0)
    }

    fn errors(&self, drawn: &GeneratedImage) -> Vec<f32> {
        assert_eq!(<[u32; 2]>::from(drawn.image.dimensions()), self.size);
        let ours = drawn.image.as_raw().iter().step_by(KEPT_VALUES);
        ours.zip(&self.values).map(|(&ours, theirs)| (f32::from(ours) - theirs).abs()).collect()
    }

    /// In levels of 255. Half of one is the rounding to bytes.
    pub fn largest_error(&self, drawn: &GeneratedImage) -> f32 {
        self.errors(drawn).into_iter().fold(0.0, f32::max)
    }

    pub fn mean_error(&self, drawn: &GeneratedImage) -> f32 {
        self.errors(drawn).iter().sum::<f32>() / self.values.len() as f32
    }
}
