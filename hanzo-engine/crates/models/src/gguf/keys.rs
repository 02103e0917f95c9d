//! Reads the keys of a GGUF file's architecture, and remembers which were understood, so that none is dropped unseen.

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
    // The runner reads these, to learn how a text becomes one vector.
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
pub struct Keys<'a> {
    pub file: &'a Gguf,
    prefix: String,
    understood: RefCell<BTreeSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(file: &'a Gguf, prefix: &str) -> Self {
        Self { file, prefix: format!("{prefix}."), understood: RefCell::default() }
    }

    /// The key's value as `convert` makes it. If that gives `None`, the key counts as unread.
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

    /// A switch for each layer.
    pub fn flags(&self, key: &str) -> Option<Vec<bool>> {
        let flag = |value: &Value| value.as_bool().or(value.as_usize().map(|number| number > 0));
        self.read(key, |value| value.as_list()?.iter().map(flag).collect())
    }

    /// transformers' `layer_types`, if the file says of each layer whether it has a sliding window.
    pub fn layer_types(&self) -> Option<Json> {
        let name = |slides| if slides { "sliding_attention" } else { "full_attention" };
        Some(self.flags("attention.sliding_window_pattern")?.into_iter().map(name).collect())
    }

    /// transformers' `no_rope_layers`, which has a one for each layer with a rope.
    pub fn rope_layers(&self) -> Json {
        json!(
            self.flags("attention.rope_pattern").map(|flags| Vec::from_iter(flags.into_iter().map(u8::from)))
        )
    }

    /// Copies the settings that the file has, each from its first name to its second.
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
        let is_unread = |name: &str, value| {
            name.strip_prefix(&self.prefix).is_some_and(|key| {
                !understood.contains(key) && !HARMLESS.contains(&key) && !is_neutral(key, value)
            })
        };
        let unread = self.file.metadata.iter().filter(|(name, value)| is_unread(name, value));
        unread.map(|(name, value)| UnreadKey::new(name, &value.to_json())).collect()
    }
}

/// Any size may be stored as a list with an entry for each layer.
fn same_for_all_layers(value: &Value) -> Option<&Value> {
    match value.as_list() {
        Some(all) => all.first().filter(|first| all.iter().all(|each| each == *first)),
        None => Some(value),
    }
}
