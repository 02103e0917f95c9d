//! Keeps a model from running without one of its settings. Each key of a config or a GGUF file that could change the
//! result is read, is listed as harmless, or is an error that names it.
//!
//! Each architecture lists its keys in [`KeySet`]s. Publishers and training tools also leave keys of their own in configs,
//! so one that no list has is judged by `could_change_result`. It is let through only if it is bookkeeping, or if the
//! model has no code of its own that could act on it and the key is a switch that is off or a note in words.

use std::collections::BTreeSet;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Checkpoint;
use serde_json::Value;

use crate::config::flatten;
use crate::{TextArchitecture, gguf, vision};

/// The environment variable that names, separated by commas, the keys that the user knows to be harmless.
const IGNORE_VARIABLE: &str = "HANZO_ENGINE_IGNORE_KEYS";

/// The section that stands for `rope_parameters`, for `rope_scaling`, and for the rope of each type of layer inside those.
pub(crate) const ROPE_SECTION: &str = "rope";

/// What an architecture does with the keys of one object of its config. Each list is separated by white space.
pub struct KeySet {
    /// The object, such as `vision_config`. It is empty for the decoder's settings.
    pub section: &'static str,
    /// The keys that the model reads.
    pub read: &'static str,
    /// The keys that cannot change the result, usually because the tensors' names and shapes say the same.
    pub harmless: &'static str,
    /// The keys of which only some values are supported, as `key=JSON|JSON`. A key may be a path with dots.
    pub fixed: &'static str,
    /// The entries of `layer_types` that the model knows, besides `full_attention`.
    pub layer_types: &'static str,
}

impl KeySet {
    pub const NONE: Self = Self { section: "", read: "", harmless: "", fixed: "", layer_types: "" };

    /// Each key in `fixed`, with its supported values.
    fn fixed_keys(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.fixed.split_whitespace().filter_map(|entry| entry.split_once('='))
    }
}

/// The keys of a decoder that is also published as an embedder with bidirectional attention.
pub(crate) const BIDIRECTIONAL: KeySet =
    KeySet { read: "is_causal use_bidirectional_attention", ..KeySet::NONE };

/// The keys that transformers or an exporter may write into any config, and those that the loader reads from any.
pub(crate) const COMMON: KeySet = KeySet {
    read: "architectures model_type text_config id2label num_labels problem_type quantization quantization_config
        sentence_transformers sbert_ce_default_activation_function",
    harmless: "auto_map label2id return_dict return_dict_in_generate output_attentions output_hidden_states output_past
        output_scores torchscript use_bfloat16 chunk_size_feed_forward finetuning_task task_specific_params prefix
        tokenizer_class processor_class tie_encoder_decoder tie_word_embeddings is_decoder ignore_index layerdrop
        keys_to_ignore_at_inference num_logits_to_keep pretraining_tp ep_size tp_plan transformers.js_config
        max_length max_new_tokens min_length max_seq_len max_seq_length max_sequence_length model_max_length seq_length
        do_sample temperature top_k top_p typical_p num_beams num_beam_groups num_return_sequences early_stopping
        diversity_penalty length_penalty repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
        bad_words_ids suppress_tokens begin_suppress_tokens remove_invalid_values exponential_decay_length_penalty
        is_matryoshka matryoshka_dimensions vocab_size use_cache cache_dir init_std init_method skip_vision",
    fixed: "add_cross_attention=false is_encoder_decoder=false pruned_heads={}",
    ..KeySet::NONE
};

/// The keys of `rope_parameters` or `rope_scaling`. Any other there is an error.
const ROPE: KeySet = KeySet {
    read: "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor
        high_freq_factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor long_factor
        short_mscale long_mscale mrope_section mrope_interleaved",
    // transformers ignores these keys too.
    harmless: "attn_factor finetuned interleaved max_position_embeddings",
    fixed: "extrapolation_factor=1 llama_4_scaling_beta=0",
    ..KeySet::NONE
};

/// A key with one of these words in its name concerns training, provenance, storage or speed.
const BOOKKEEPING_WORDS: &str = "aux author checkpointing commit date dropout dtype flash freeze gradient implementation
    initializer license liger loss lr mtp name neftune nextn path pdrop quant seed tf tokenizer train training tune unsloth
    url version";

/// A key with one of these words in its name concerns what a transformer computes, even if its value is text.
const COMPUTATION_WORDS: &str = "act activation alibi attention attn bias bidirectional block cap causal clamp clip conv
    emb embed embedding embeddings eps epsilon expert experts factor ffn fn func function gate head heads kv layer
    layernorm layers logit logits loop loops mamba mask method mlp mode moe mrope multiplier mup nope norm norms
    normalization offset pattern pooling position positional qk qkv residual rmsnorm rope rotary router routing scalar
    scale scaling sink sinks sliding softcap softcapping softmax sparse sparsity ssm strategy style swiglu theta type
    types window";

/// A setting that could change the result, and that the model would run without.
pub struct UnreadKey {
    key: String,
    /// The start of its value, for the error message.
    value: String,
}

impl UnreadKey {
    pub(crate) fn new(key: &str, value: &Value) -> Self {
        const SHOWN_CHARACTERS: usize = 60;
        let mut value = value.to_string();
        if let Some((end, _)) = value.char_indices().nth(SHOWN_CHARACTERS) {
            value.replace_range(end.., "…");
        }
        Self { key: key.into(), value }
    }
}

/// Fails if the checkpoint has a setting that its model would run without. `config` is the checkpoint's, flattened.
pub fn check(checkpoint: &Checkpoint, config: &Value, architecture: &TextArchitecture) -> Result<()> {
    let file = match checkpoint {
        Checkpoint::Folder(folder) => return check_config(&folder.config, architecture),
        Checkpoint::Gguf(file) => file,
    };
    let mut unread = gguf::unread_keys(file)?;
    // Every file's `attention.causal` is copied to its config, but not every architecture acts on it.
    let is_causal_by_default = !architecture.capabilities.is_encoder;
    let overrides_default =
        config["is_causal"].as_bool().is_some_and(|is_causal| is_causal != is_causal_by_default);
    if overrides_default && !architecture.keys.iter().any(|set| has(set.read, "is_causal")) {
        let key = format!("{}.attention.causal", file.architecture()?);
        unread.push(UnreadKey::new(&key, &config["is_causal"]));
    }
    refuse(unread)
}

/// Fails if a `config.json`, as its file has it, has a setting that its model would run without.
pub fn check_config(file_config: &Value, architecture: &TextArchitecture) -> Result<()> {
    let config = flatten(file_config);
    let tower_sets = vision::keys::key_sets(&config);
    let sets = Vec::from_iter(architecture.keys.iter().chain(tower_sets).copied());
    let sets_of = |section: &str, common: &'static KeySet| -> Vec<&KeySet> {
        sets.iter().copied().filter(|set| set.section == section).chain([common]).collect()
    };

    // A text model whose `model_type` is not its architecture's was recognized only by its class.
    let has_unknown_type =
        tower_sets.is_empty() && config["model_type"].as_str().is_some_and(|name| name != architecture.name);
    let has_own_code = has_unknown_type || has_remote_model_class(file_config);

    let mut unread = Vec::new();
    let mut sections = BTreeSet::from_iter(sets.iter().map(|set| set.section));
    sections.remove(ROPE_SECTION);
    for &section in &sections {
        let could_matter = |key: &str, value: &Value| {
            let is_checked_as_section = section.is_empty() && sections.contains(key);
            !is_checked_as_section && could_change_result(key, value, has_own_code)
        };
        unread.extend(unread_in(&config, section, &sets_of(section, &COMMON), could_matter));
    }

    let rope_sets = sets_of(ROPE_SECTION, &ROPE);
    for rope in ["rope_parameters", "rope_scaling"] {
        // An architecture with a rope for each type of layer lists those types as keys of the outer object.
        for suffix in ["", ".full_attention", ".sliding_attention", ".main", ".compress"] {
            unread.extend(unread_in(&config, &format!("{rope}{suffix}"), &rope_sets, |_, _| true));
        }
    }
    refuse(unread)
}

/// Whether `auto_map` points transformers to model code in the repository.
fn has_remote_model_class(config: &Value) -> bool {
    config["auto_map"]
        .as_object()
        .is_some_and(|classes| classes.keys().any(|class| class.starts_with("AutoModel")))
}

/// Fails if there is any key here that the user has not declared harmless.
pub(crate) fn refuse(mut unread: Vec<UnreadKey>) -> Result<()> {
    const SHOWN_KEYS: usize = 8;
    let ignored = std::env::var(IGNORE_VARIABLE).unwrap_or_default();
    unread.retain(|setting| !ignored.split(',').any(|key| key.trim() == setting.key));
    if unread.is_empty() {
        return Ok(());
    }
    unread.truncate(SHOWN_KEYS);
    let settings = Vec::from_iter(unread.iter().map(|UnreadKey { key, value }| format!("`{key}` = {value}")));
    let keys = Vec::from_iter(unread.iter().map(|setting| setting.key.as_str()));
    Err(Error::Unsupported(format!(
        "this model is a variant that is not supported: it sets {}, and could answer wrongly without that. \
         If you know that it makes no difference, set {IGNORE_VARIABLE}={}",
        settings.join(", "),
        keys.join(",")
    )))
}

/// The unread keys of the object at `path`. `could_matter` decides for a key that none of `sets` has.
pub(crate) fn unread_in(
    config: &Value,
    path: &str,
    sets: &[&KeySet],
    could_matter: impl Fn(&str, &Value) -> bool,
) -> Vec<UnreadKey> {
    let object = at_path(config, path);
    let unread_key =
        |key: &str, value| UnreadKey::new(format!("{path}.{key}").trim_start_matches('.'), value);
    let is_listed = |key: &str| sets.iter().any(|set| has(set.read, key) || has(set.harmless, key));
    let fixed = Vec::from_iter(sets.iter().flat_map(|set| set.fixed_keys()));
    let mut unread = Vec::new();

    // A key that one set fixes may be read by another, or have more supported values there.
    for key in BTreeSet::from_iter(fixed.iter().map(|&(key, _)| key)) {
        let value = at_path(object, key);
        let is_supported =
            fixed.iter().any(|&(fixed_key, values)| fixed_key == key && is_one_of(value, values));
        if !value.is_null() && !is_listed(key) && !is_supported {
            unread.push(unread_key(key, value));
        }
    }

    for (key, value) in object.as_object().into_iter().flatten() {
        let is_fixed = fixed.iter().any(|(fixed_path, _)| fixed_path.split('.').next() == Some(key));
        if key == "layer_types" {
            if let Some(layer_type) = unknown_layer_type(value, sets) {
                unread.push(unread_key(key, layer_type));
            }
        } else if !value.is_null() && !is_listed(key) && !is_fixed && could_matter(key, value) {
            unread.push(unread_key(key, value));
        }
    }
    unread
}

fn unknown_layer_type<'a>(layer_types: &'a Value, sets: &[&KeySet]) -> Option<&'a Value> {
    let is_known = |name: &str| name == "full_attention" || sets.iter().any(|set| has(set.layer_types, name));
    layer_types.as_array()?.iter().find(|layer_type| !layer_type.as_str().is_some_and(is_known))
}

/// Judges a key that no list has.
pub(crate) fn could_change_result(key: &str, value: &Value, has_own_code: bool) -> bool {
    let name = key.to_lowercase();
    let has_word_of = |words: &str| name.split(['_', '.', '-']).any(|word| has(words, word));

    // transformers keeps its own state under names with a leading underscore, and the tokenizer's files give the tokens.
    let is_private = name.starts_with('_');
    let is_token =
        ["_token", "_token_id", "_token_ids", "_token_index"].iter().any(|end| name.ends_with(end));
    if is_private || is_token || has_word_of(BOOKKEEPING_WORDS) {
        return false;
    }
    match value {
        Value::Array(items) if items.is_empty() => false,
        Value::Object(entries) if entries.is_empty() => false,
        // The model's own code could act on any value.
        _ if has_own_code => true,
        // In transformers' own classes, a feature that the class lacks is off already.
        Value::Null | Value::Bool(false) => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        // Text is a publisher's note, unless its name says that it selects a computation.
        Value::String(_) => has_word_of(COMPUTATION_WORDS),
        Value::Array(items) if items.iter().all(Value::is_string) => has_word_of(COMPUTATION_WORDS),
        Value::Bool(true) | Value::Array(_) | Value::Object(_) => true,
    }
}

/// Whether a list that is separated by white space has this word.
pub(crate) fn has(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// The value at a path of keys that are separated by dots, or null if there is none.
pub(crate) fn at_path<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.split('.').filter(|key| !key.is_empty()).fold(object, |inner, key| &inner[key])
}

/// Whether `choices`, written as `JSON|JSON`, has this value. Numbers are equal whether or not they have a point.
fn is_one_of(value: &Value, choices: &str) -> bool {
    choices.split('|').any(|json| match value.as_f64() {
        Some(number) => json.parse() == Ok(number),
        None => serde_json::from_str::<Value>(json).is_ok_and(|parsed| parsed == *value),
    })
}
