//! Reads a GGUF file's metadata keys, and records which were read, so that none is dropped unseen.

use std::cell::RefCell;
use std::collections::BTreeSet;

use hanzo_engine_formats::gguf::{Gguf, Value};
use serde_json::{Value as Json, json};

use crate::settings::UnreadKey;

/// Keys that cannot change the result.
const HARMLESS: &[&str] = &[
    // The tensors' names and shapes say the same.
    "attention.recurrent_layers",
    "attention.value_length",
    "dense_2_feat_in",
    "dense_2_feat_out",
    "dense_3_feat_in",
    "dense_3_feat_out",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "full_attention_interval",
    "interleave_moe_layer_step",
    "leading_dense_block_count",
    "vocab_size",
    // These concern images, and the `mmproj` file says the same.
    "deepstack_mapping",
    "n_deepstack_layers",
    // Converters have written these for any model. llama.cpp does not use them in an architecture that does not
    // read them here.
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "use_parallel_residual",
    // The pooling config reads these.
    "classifier.output_labels",
    "pooling_type",
];

/// Whether this value of a key asks for what is done without the key.
fn is_neutral(key: &str, value: &Value) -> bool {
    match key {
        "rope.scaling.attn_factor" | "rope.scaling.yarn_ext_factor" => value.as_f64() == Some(1.0),
        "normalize_embeddings" => value.as_bool() == Some(true),
        "rope.section_order" => value.as_str() == Some("tyxz"),
        // GGUF turns a feature off with a size or a scale of zero.
        _ => value.as_f64() == Some(0.0),
    }
}

/// The keys under one prefix, such as `llama.`.
pub(crate) struct Keys<'a> {
    pub file: &'a Gguf,
    prefix: String,
    /// The keys, without the prefix, that have been read or declared harmless.
    understood: RefCell<BTreeSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(file: &'a Gguf, prefix: &str) -> Self {
        Self { file, prefix: format!("{prefix}."), understood: RefCell::default() }
    }

    /// Returns the key's value as `convert` makes it. If that gives `None`, the key stays unread, and the file is refused.
    pub fn read<T>(&self, key: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Option<T> {
        let converted = convert(self.file.metadata.get(&format!("{}{key}", self.prefix))?)?;
        self.accept(key);
        Some(converted)
    }

    /// Declares that a key cannot change this architecture's result.
    pub fn accept(&self, key: &str) {
        self.understood.borrow_mut().insert(key.into());
    }

    pub fn count(&self, key: &str) -> Option<usize> {
        self.read(key, |value| same_for_all_layers(value)?.as_usize())
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.read(key, |value| same_for_all_layers(value)?.as_f64())
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.read(key, Value::as_bool)
    }

    /// Reads a key that has a flag for each layer.
    pub fn flags(&self, key: &str) -> Option<Vec<bool>> {
        let flag = |value: &Value| value.as_bool().or(value.as_usize().map(|number| number > 0));
        self.read(key, |value| value.as_list()?.iter().map(flag).collect())
    }

    /// transformers' `layer_types`, if the file says of each layer whether it has a sliding window.
    pub fn layer_types(&self) -> Option<Json> {
        let name = |is_sliding| if is_sliding { "sliding_attention" } else { "full_attention" };
        Some(self.flags("attention.sliding_window_pattern")?.into_iter().map(name).collect())
    }

    /// transformers' `no_rope_layers`, which has a one for each layer with a rope.
    pub fn rope_layers(&self) -> Json {
        let has_rope = self.flags("attention.rope_pattern");
        json!(has_rope.map(|flags| Vec::from_iter(flags.into_iter().map(u8::from))))
    }

    /// Copies to `config` those of the keys that the file has. Each pair is a GGUF key and its name in the config.
    pub fn copy(&self, names: &[(&str, &str)], config: &mut Json) {
        for &(from, to) in names {
            if let Some(value) = self.read(from, same_for_all_layers) {
                config[to] = value.to_json();
            }
        }
    }

    /// The keys that could change the result, and that nothing has understood.
    pub fn unread(&self) -> Vec<UnreadKey> {
        let understood = self.understood.borrow();
        let mut unread = Vec::new();
        for (name, value) in &self.file.metadata {
            let Some(key) = name.strip_prefix(&self.prefix) else { continue };
            if !understood.contains(key) && !HARMLESS.contains(&key) && !is_neutral(key, value) {
                unread.push(UnreadKey::new(name, &value.to_json()));
            }
        }
        unread
    }
}

/// Any size may be stored as a list with an entry for each layer. Returns `None` if the entries differ.
fn same_for_all_layers(value: &Value) -> Option<&Value> {
    match value.as_list() {
        Some(by_layer) => by_layer.first().filter(|&first| by_layer.iter().all(|entry| entry == first)),
        None => Some(value),
    }
}
