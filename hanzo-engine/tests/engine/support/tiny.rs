//! Tiny checkpoints, as the reference scripts describe them.

use std::collections::BTreeMap;

use hanzo_engine::BlockingModel;
use hanzo_engine_cpu::DType;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::gguf_file::{GgufFile, GgufTensor};
use super::tensor::{Tensor, gguf_tensor, in_gguf, write_safetensors};
use super::{builder, expected, expected_folder, items, typed};

pub const VOCAB_SIZE: usize = 263;
/// One logit in this many is kept in the expected values.
pub const KEPT_LOGITS: usize = 11;
const CONTROL_TOKENS: [&str; 3] = ["<s>", "<|im_start|>", "<|im_end|>"];
const TEMPLATE: &str = include_str!("../../../crates/text/src/chat_template/builtin/chatml.jinja");

#[derive(Clone, Deserialize)]
pub struct Tiny {
    #[serde(skip)]
    pub name: String,
    /// Its folder among the expected values.
    #[serde(skip)]
    group: String,
    pub config: Value,
    pub tensors: Vec<Tensor>,
    gguf: Option<Recipe>,
    #[serde(default)]
    pub rows: Vec<Row>,
    /// More JSON files, or changes to the usual ones.
    #[serde(default)]
    pub files: Value,
    /// Control tokens after the usual ones.
    #[serde(default)]
    more_tokens: Vec<String>,
    /// What the reference gives for embedders, classifiers and vision models.
    #[serde(flatten)]
    pub expected: Value,
}

#[derive(Clone, Deserialize)]
struct Recipe {
    metadata: Map<String, Value>,
    #[serde(default)]
    vectors: BTreeMap<String, Vec<f32>>,
    #[serde(default)]
    projector: Value,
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

    /// One of the text models.
    pub fn named(name: &str) -> Self {
        Self::of("models", name)
    }

    pub fn of(group: &str, name: &str) -> Self {
        let mut description = expected(&format!("{group}/{name}"));
        // It may state only how it differs from another.
        let base = description["base"].as_str().map(expected);
        for (key, value) in base.iter().filter_map(Value::as_object).flatten() {
            description.as_object_mut().unwrap().entry(key).or_insert_with(|| value.clone());
        }
        Self { name: name.into(), group: group.into(), ..typed(&description) }
    }

    /// The text models.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::all_of("models")
    }

    /// Those of a group that are [wanted](Self::is_wanted).
    pub fn all_of(group: &str) -> impl Iterator<Item = Self> {
        let files = expected_folder().join(group).read_dir().unwrap();
        files
            .map(|file| file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned())
            .filter(|name| Self::is_wanted(name))
            .map(move |name| Self::of(group, &name))
    }

    /// With `HANZO_CHECKPOINTS=gemma,phi`, only the checkpoints whose names contain one of these words are tested.
    pub fn is_wanted(name: &str) -> bool {
        std::env::var("HANZO_CHECKPOINTS").unwrap_or_default().split(',').any(|word| name.contains(word))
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

    /// The same with every expert and every earlier token chosen, if it chooses among them. In so small a model one
    /// other choice changes everything, which would hide what rounding itself costs.
    pub fn choosing_all(&self) -> Option<Self> {
        let mut all = self.clone();
        let config = match all.config.get("text_config") {
            Some(_) => &mut all.config["text_config"],
            None => &mut all.config,
        };
        let experts = ["n_routed_experts", "num_local_experts", "num_experts"]
            .into_iter()
            .find_map(|key| config[key].as_u64().filter(|&experts| experts > 0))?;
        let changes =
            [("num_experts_per_tok", experts), ("n_group", 1), ("topk_group", 1), ("index_topk", 1024)];
        for (key, value) in changes {
            config.get_mut(key).into_iter().for_each(|own| *own = json!(value));
        }
        config["router_jitter_noise"] = json!(0);
        config.get_mut("indexer_budget").into_iter().for_each(|own| *own = json!(1200));
        if let Some(top_k) = config.get_mut("top_k_experts") {
            *top_k = json!(experts);
        }
        for tensor in &mut all.tensors {
            tensor.choose_experts(experts as usize);
        }
        let metadata = all.gguf.iter_mut().flat_map(|recipe| &mut recipe.metadata);
        metadata
            .filter(|(key, _)| key.ends_with(".expert_used_count"))
            .for_each(|(_, own)| *own = json!(experts));
        Some(all)
    }

    /// For tests of rounding. One that chooses among experts [chooses all](Self::choosing_all), and expects what
    /// transformers gives then.
    pub fn steady(self) -> Self {
        let Some(mut all) = self.choosing_all() else { return self };
        let steady = expected(&format!("steady/{}-{}", self.group, self.name));
        let logits = items(&steady["logits"]);
        for (row, logits) in all.rows.iter_mut().zip(logits) {
            row.logits = typed(logits);
        }
        let chats = all.expected.get_mut("chats").and_then(Value::as_array_mut);
        for (chat, logits) in chats.into_iter().flatten().zip(logits) {
            chat["logits"] = logits.clone();
        }
        all
    }

    pub fn folder(&self) -> TempDir {
        self.folder_in(DType::BF16, 1)
    }

    pub fn folder_in(&self, dtype: DType, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, json: &Value| {
            std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        };
        let mut files = json!({
            "config.json": self.config,
            "tokenizer.json": tokenizer_json(&self.more_tokens),
            "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": self.template()},
        });
        for (name, own) in self.files.as_object().into_iter().flatten() {
            match (files[name].as_object_mut(), own.as_object()) {
                (Some(usual), Some(own)) => usual.extend(own.clone()),
                _ => files[name] = own.clone(),
            }
        }
        files.as_object().unwrap().iter().for_each(|(name, json)| write(name, json));

        let (dense, main): (Vec<_>, Vec<_>) =
            self.tensors.iter().cloned().partition(|tensor| tensor.name.contains("_Dense."));
        for layer in dense.chunk_by(|a, b| a.name[..1] == b.name[..1]) {
            let path = layer[0].name.split('.').next().unwrap();
            write_safetensors(
                &folder.path().join(path).join("model.safetensors"),
                &format!("{path}."),
                layer,
                dtype,
            );
        }
        let mut weight_map = Map::new();
        for (index, tensors) in (1..).zip(main.chunks(main.len().div_ceil(shards))) {
            let suffix = if shards == 1 { String::new() } else { format!("-{index:05}-of-{shards:05}") };
            let file = format!("model{suffix}.safetensors");
            write_safetensors(&folder.path().join(&file), "", tensors, dtype);
            weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), json!(file))));
        }
        if shards > 1 {
            write("model.safetensors.index.json", &json!({"weight_map": weight_map}));
        }
        folder
    }

    /// The model with its matrices in `dtype` where that fits, unless GGUF cannot express it.
    pub fn gguf(&self, dtype: DType) -> Option<GgufFile> {
        let (recipe, mut vocabulary) = (self.gguf.as_ref()?, byte_vocabulary());
        for token in &self.more_tokens {
            vocabulary["tokens"].as_array_mut()?.push(json!(token));
            vocabulary["token_type"].as_array_mut()?.push(json!(3));
        }
        let mut file = GgufFile::vocabulary(&vocabulary).with("tokenizer.chat_template", self.template());
        file.metadata.as_object_mut()?.extend(recipe.metadata.clone());
        file.tensors.extend(
            recipe.vectors.iter().map(|(name, values)| gguf_tensor(name, vec![values.len()], dtype, values)),
        );
        file.tensors.extend(self.gguf_tensors(dtype, false));
        Some(file)
    }

    /// A vision model's `mmproj` file.
    pub fn projector(&self, dtype: DType) -> GgufFile {
        let metadata = self.gguf.as_ref().unwrap().projector.clone();
        GgufFile { version: 3, metadata, tensors: self.gguf_tensors(dtype, true) }
    }

    fn gguf_tensors(&self, dtype: DType, in_projector: bool) -> Vec<GgufTensor> {
        in_gguf(self.tensors.iter().filter(|tensor| tensor.in_projector == in_projector), dtype)
    }

    fn template(&self) -> &str {
        self.files["chat_template.json"]["chat_template"].as_str().unwrap_or(TEMPLATE)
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

fn tokenizer_json(more: &[String]) -> Value {
    let tokens = [&tokens(), more].concat();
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
