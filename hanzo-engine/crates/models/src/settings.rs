//! Keeps a model from running without one of its settings. Each key of a config or a GGUF file that could change the
//! result is read, is listed as harmless, or is an error that names it.
//!
//! Publishers also leave notes of their own in configs. A key that no list has is taken for such a note only if nothing
//! could act on it: the model has no code of its own, and the key's name has no word for a part of a transformer.

use std::collections::BTreeSet;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Checkpoint;
use serde_json::Value;

use crate::config::flatten;
use crate::{TextArchitecture, gguf, vision};

/// Names keys, separated by commas, that the user knows to be harmless.
const IGNORE_VARIABLE: &str = "HANZO_ENGINE_IGNORE_KEYS";

/// Stands for `rope_parameters`, for `rope_scaling`, and for the rope of each kind of layer inside those.
pub(super) const ROPE_SECTION: &str = "rope";

/// What a family does with the keys of one object of its config. Each list is separated by white space.
pub struct KeySet {
    /// The object, such as `vision_config`. Empty for the decoder's settings.
    pub section: &'static str,
    /// The keys that the model reads.
    pub read: &'static str,
    /// Those that cannot change the result, usually because the tensors' names and shapes say the same.
    pub harmless: &'static str,
    /// Those that only some values of are supported, as `key=JSON|JSON`. A key may be a path with dots.
    pub fixed: &'static str,
    /// The entries of `layer_types` that the model knows.
    pub layer_types: &'static str,
}

impl KeySet {
    pub const NONE: Self = Self { section: "", read: "", harmless: "", fixed: "", layer_types: "" };
}

/// For a decoder that embedders are made of by letting its tokens see each other.
pub(super) const BIDIRECTIONAL: KeySet =
    KeySet { read: "is_causal use_bidirectional_attention", ..KeySet::NONE };

/// What transformers may write into any config, and what the runner reads from any.
const COMMON: KeySet = KeySet {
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
        is_matryoshka matryoshka_dimensions vocab_size",
    fixed: "add_cross_attention=false is_encoder_decoder=false pruned_heads={}",
    ..KeySet::NONE
};

/// The keys of `rope_parameters` or `rope_scaling`. Any other there is an error.
const ROPE: KeySet = KeySet {
    read: "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor
        high_freq_factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor long_factor
        short_mscale long_mscale mrope_section mrope_interleaved",
    // transformers ignores these too.
    harmless: "attn_factor finetuned interleaved max_position_embeddings",
    fixed: "extrapolation_factor=1 llama_4_scaling_beta=0",
    ..KeySet::NONE
};

/// A key with one of these words in its name concerns training, provenance, storage or speed.
const BOOKKEEPING_WORDS: &str = "aux author cache checkpointing commit date dropout dtype flash freeze gradient
    implementation init initializer license liger loss lr mtp name neftune nextn path pdrop quant seed tf tokenizer train
    training tune unsloth url version";

/// A key with one of these words in its name concerns what a transformer computes.
const COMPUTATION_WORDS: &str = "act activation alibi attention attn bias bidirectional cap causal clamp clip conv emb
    embed embedding embeddings eps epsilon expert experts factor ffn gate head heads kv layer layernorm layers logit
    logits loop loops mamba mask mlp moe mrope multiplier mup nope norm norms normalization offset pooling position
    positional qk qkv residual rmsnorm rope rotary router routing scalar scale scaling sink sinks sliding softcap
    softcapping softmax sparse sparsity ssm swiglu theta window";

/// A setting that could change the result, and that the model would run without.
pub struct UnreadKey {
    key: String,
    value: String,
}

impl UnreadKey {
    pub(super) fn new(key: &str, value: &Value) -> Self {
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
    // Every file's `attention.causal` is copied to its config, but not every family acts on it.
    let is_usual = config["is_causal"]
        .as_bool()
        .is_none_or(|is_causal| is_causal != architecture.capabilities.is_encoder);
    if !is_usual && !architecture.keys.iter().any(|set| has(set.read, "is_causal")) {
        unread.push(UnreadKey::new(
            &format!("{}.attention.causal", file.architecture()?),
            &config["is_causal"],
        ));
    }
    refuse(unread)
}

/// The same for a config as its file has it.
pub fn check_config(config: &Value, architecture: &TextArchitecture) -> Result<()> {
    refuse(unread_keys(config, architecture))
}

/// Fails if there is any key here that the user has not declared harmless.
pub(super) fn refuse(mut unread: Vec<UnreadKey>) -> Result<()> {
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

fn unread_keys(stated: &Value, architecture: &TextArchitecture) -> Vec<UnreadKey> {
    let config = flatten(stated);
    let towers = vision::keys::key_sets(&config);
    let sets = Vec::from_iter(architecture.keys.iter().chain(towers).copied());
    let is_foreign =
        towers.is_empty() && config["model_type"].as_str().is_some_and(|name| name != architecture.name);
    let names_classes =
        |classes: &serde_json::Map<_, _>| classes.keys().any(|class: &String| class.starts_with("AutoModel"));
    let has_own_code = is_foreign || stated["auto_map"].as_object().is_some_and(names_classes);

    let sections =
        BTreeSet::from_iter(sets.iter().map(|set| set.section).filter(|&section| section != ROPE_SECTION));
    let mut unread = Vec::new();
    for &section in &sections {
        let own_sets =
            Vec::from_iter(sets.iter().copied().filter(|set| set.section == section).chain([&COMMON]));
        let could_matter = |key: &str, value: &Value| {
            let is_section = section.is_empty() && sections.contains(key);
            !is_section && could_change_result(key, value, has_own_code)
        };
        unread.extend(unread_in(&config, section, &own_sets, could_matter));
    }
    for name in ["rope_parameters", "rope_scaling"] {
        let rope_sets =
            Vec::from_iter(sets.iter().copied().filter(|set| set.section == ROPE_SECTION).chain([&ROPE]));
        // A family that has a rope for each kind of layer lists those kinds as keys.
        let mut paths = vec![name.to_owned()];
        paths.extend(["full_attention", "sliding_attention"].map(|kind| format!("{name}.{kind}")));
        for path in paths {
            unread.extend(unread_in(&config, &path, &rope_sets, |_, _| true));
        }
    }
    unread
}

/// Those of the object at `path`. `could_matter` decides for a key that no set has.
fn unread_in(
    config: &Value,
    path: &str,
    sets: &[&KeySet],
    could_matter: impl Fn(&str, &Value) -> bool,
) -> Vec<UnreadKey> {
    let object = at_path(config, path);
    let unread = |key: &str, value| UnreadKey::new(format!("{path}.{key}").trim_start_matches('.'), value);
    let is_listed = |key: &str| sets.iter().any(|set| has(set.read, key) || has(set.harmless, key));
    let fixed = Vec::from_iter(
        sets.iter().flat_map(|set| set.fixed.split_whitespace()).filter_map(|entry| entry.split_once('=')),
    );

    let mut found = Vec::new();
    for key in BTreeSet::from_iter(fixed.iter().map(|&(key, _)| key).filter(|key| !is_listed(key))) {
        let value = at_path(object, key);
        let mut supported =
            fixed.iter().filter(|(each, _)| *each == key).flat_map(|(_, values)| values.split('|'));
        if !value.is_null() && !supported.any(|json| is_same(value, json)) {
            found.push(unread(key, value));
        }
    }
    for (key, value) in object.as_object().into_iter().flatten() {
        if key == "layer_types" {
            let is_known =
                |kind: &str| kind == "full_attention" || sets.iter().any(|set| has(set.layer_types, kind));
            let mut kinds = value.as_array().into_iter().flatten();
            found.extend(
                kinds.find(|kind| !kind.as_str().is_some_and(is_known)).map(|kind| unread(key, kind)),
            );
        } else if !value.is_null()
            && !is_listed(key)
            && !fixed.iter().any(|(path, _)| path.split('.').next() == Some(key))
            && could_matter(key, value)
        {
            found.push(unread(key, value));
        }
    }
    found
}

/// Judges a key that no list has.
fn could_change_result(key: &str, value: &Value, has_own_code: bool) -> bool {
    let name = key.to_lowercase();
    let has_word_of = |words: &str| name.split(['_', '.', '-']).any(|word| has(words, word));
    // The tokenizer's files give the tokens. transformers keeps its own state under names with a leading underscore.
    let is_token =
        ["_token", "_token_id", "_token_ids", "_token_index"].iter().any(|end| name.ends_with(end));
    let is_empty =
        value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(|all| all.is_empty());
    if name.starts_with('_') || is_token || is_empty || has_word_of(BOOKKEEPING_WORDS) {
        return false;
    }
    // In transformers' own classes, a feature that the class lacks is off already.
    let is_off = value == false || value.as_f64() == Some(0.0);
    has_own_code || !is_off && has_word_of(COMPUTATION_WORDS)
}

fn has(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|each| each == name)
}

fn at_path<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.split('.').filter(|key| !key.is_empty()).fold(object, |inner, key| &inner[key])
}

/// Whether `json` spells this value. Numbers are equal whether or not they have a point.
fn is_same(value: &Value, json: &str) -> bool {
    match value.as_f64() {
        Some(number) => json.parse() == Ok(number),
        None => serde_json::from_str::<Value>(json).is_ok_and(|parsed| parsed == *value),
    }
}
