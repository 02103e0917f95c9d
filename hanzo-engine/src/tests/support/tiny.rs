//! Tiny checkpoints, whose weights come from their tensors' names as they do in the reference script.

use std::path::Path;

use hanzo_engine_kernels::{DType, Isa};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::gguf_file::{GgufFile, GgufTensor};
use super::{Random, builder, expected, expected_folder, typed};
use crate::BlockingModel;

pub const VOCAB_SIZE: usize = 263;
/// One logit in this many is kept in the expected values.
const KEPT_LOGITS: usize = 11;
const CONTROL_TOKENS: [&str; 3] = ["<s>", "<|im_start|>", "<|im_end|>"];
const TEMPLATE: &str = include_str!("../../text/template/builtin/chatml.jinja");

#[derive(Clone, Deserialize)]
pub struct Tiny {
    #[serde(skip)]
    pub name: String,
    pub config: Value,
    pub tensors: Vec<Tensor>,
    gguf: Option<Recipe>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Deserialize)]
pub struct Tensor {
    pub name: String,
    shape: Vec<usize>,
    gguf: Option<String>,
    /// The size of the heads whose halves GGUF interleaves.
    interleave: Option<usize>,
}

#[derive(Clone, Deserialize)]
struct Recipe {
    metadata: Map<String, Value>,
    vectors: Map<String, Value>,
}

/// What transformers gives at one position.
#[derive(Clone, Deserialize)]
pub struct Row {
    pub position: usize,
    logits: Vec<f32>,
}

impl Tiny {
    pub const BOS: u32 = 256;
    pub const END: u32 = 258;
    pub const PLAN: u32 = 259;

    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..typed(&expected(&format!("models/{name}"))) }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let files = expected_folder().join("models").read_dir().unwrap();
        files.map(|file| Self::named(file.unwrap().path().file_stem().unwrap().to_str().unwrap()))
    }

    /// A model for tests in which the architecture does not matter.
    pub fn model() -> BlockingModel {
        builder(&Self::named("llama").folder()).build_blocking().unwrap()
    }

    pub fn with_template(template: &str) -> BlockingModel {
        builder(&Self::named("llama").folder()).with_chat_template(template).build_blocking().unwrap()
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    pub fn folder(&self) -> TempDir {
        self.folder_in(DType::BF16, 1)
    }

    pub fn folder_in(&self, dtype: DType, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write =
            |name: &str, json: &Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        write("config.json", &self.config);
        write("tokenizer.json", &tokenizer_json());
        write(
            "tokenizer_config.json",
            &json!({"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}),
        );
        let mut weight_map = Map::new();
        for (index, tensors) in (1..).zip(self.tensors.chunks(self.tensors.len().div_ceil(shards))) {
            let suffix = if shards == 1 { String::new() } else { format!("-{index:05}-of-{shards:05}") };
            let file = format!("model{suffix}.safetensors");
            write_safetensors(&folder.path().join(&file), tensors, dtype);
            weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), json!(file))));
        }
        if shards > 1 {
            write("model.safetensors.index.json", &json!({"weight_map": weight_map}));
        }
        folder
    }

    /// The model with its matrices in `dtype` where that fits, unless GGUF cannot express it.
    pub fn gguf(&self, dtype: DType) -> Option<GgufFile> {
        let recipe = self.gguf.as_ref()?;
        let mut file = GgufFile::vocabulary(&byte_vocabulary()).with("tokenizer.chat_template", TEMPLATE);
        file.metadata.as_object_mut()?.extend(recipe.metadata.clone());
        let mut add = |name: &String, shape: Vec<usize>, values: Vec<f32>| {
            let fits = shape.len() > 1 && shape[shape.len() - 1].is_multiple_of(dtype.block_len());
            let dtype = if fits { dtype } else { DType::F32 };
            let bytes = encode(dtype, &values);
            file.tensors.push(GgufTensor { name: name.clone(), shape, type_id: dtype as u32, bytes });
        };
        for (name, values) in &recipe.vectors {
            add(name, vec![values.as_array()?.len()], typed(values));
        }
        for tensor in &self.tensors {
            add(tensor.gguf.as_ref()?, tensor.shape.clone(), tensor.interleaved());
        }
        Some(file)
    }
}

impl Row {
    fn differences(&self, logits: &[f32]) -> impl Iterator<Item = f32> {
        assert_eq!(logits.len(), VOCAB_SIZE);
        logits.iter().step_by(KEPT_LOGITS).zip(&self.logits).map(|(ours, theirs)| (ours - theirs).abs())
    }

    pub fn largest_error(&self, logits: &[f32]) -> f32 {
        self.differences(logits).max_by(f32::total_cmp).unwrap()
    }

    /// The size of the error over the size of the logits.
    pub fn relative_error(&self, logits: &[f32]) -> f32 {
        let error: f32 = self.differences(logits).map(|difference| difference.powi(2)).sum();
        (error / self.logits.iter().map(|logit| logit.powi(2)).sum::<f32>()).sqrt()
    }
}

impl Tensor {
    fn values(&self) -> Vec<f32> {
        let (mut random, columns) = (Random::new(&self.name), self.shape[self.shape.len() - 1]);
        let (centre, divisor) =
            if self.name.contains("norm") { (1.0, 128) } else { (0.0, 32 << (columns.ilog2() / 2)) };
        (0..self.shape.iter().product())
            .map(|_| centre + (random.below(128) as f32 - 64.0) / divisor as f32)
            .collect()
    }

    fn interleaved(&self) -> Vec<f32> {
        let values = self.values();
        let Some(head) = self.interleave else { return values };
        let rows: Vec<_> = values.chunks(values.len() / self.shape[0]).collect();
        let pairs = rows.chunks(head).flat_map(|rows| rows.iter().zip(&rows[head / 2..]));
        pairs.flat_map(|(first, second)| [*first, *second].concat()).collect()
    }
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes_for(values.len())];
    dtype.encode(Isa::best(), values, &mut bytes);
    bytes
}

fn write_safetensors(path: &Path, tensors: &[Tensor], dtype: DType) {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for tensor in tensors {
        let start = data.len();
        data.extend(encode(dtype, &tensor.values()));
        header[&tensor.name] =
            json!({"dtype": dtype.to_string(), "shape": tensor.shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
}

/// Each byte is the token of the same number. Then come the control tokens, and one that is user-defined.
fn tokens() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let spell = |byte| {
        if matches!(byte, 33..=126 | 161..=172 | 174..) {
            char::from(byte)
        } else {
            stand_ins.next().unwrap()
        }
    };
    (0..=u8::MAX)
        .map(spell)
        .map(String::from)
        .chain(CONTROL_TOKENS.map(String::from))
        .chain(["<plan>".into()])
        .collect()
}

/// The `tokenizer.ggml.` keys of the tiny models.
pub fn byte_vocabulary() -> Value {
    let token_type = [vec![1; 256], vec![3; CONTROL_TOKENS.len()], vec![4]].concat();
    json!({
        "model": "gpt2", "pre": "gpt-2", "tokens": tokens(), "token_type": token_type, "merges": [],
        "bos_token_id": Tiny::BOS, "eos_token_id": Tiny::END,
    })
}

fn tokenizer_json() -> Value {
    let tokens = tokens();
    let vocab: Map<_, _> = (0..256).map(|id| (tokens[id].clone(), json!(id))).collect();
    let added = (256..tokens.len()).map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": id != Tiny::PLAN as usize,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
