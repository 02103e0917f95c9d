//! Presents a GGUF file as transformers would have saved the model, so that one definition serves both.

use serde_json::{Value, json};

use crate::format::gguf::Gguf;
use crate::format::{StoredTensor, Tensors};
use crate::text::tokenizer::gguf::Vocabulary;
use crate::{Error, Result};

/// GGUF's names for layers, each with transformers' own. `#` stands for a number.
pub(super) type Names = [(&'static str, &'static str)];

pub(crate) struct Mapping {
    /// The values of `general.architecture`.
    pub names: &'static [&'static str],
    /// Whether the converter reordered query and key rows, so that neighbours rotate together.
    pub interleaves_rope: bool,
    /// The first match counts.
    pub(super) tensors: &'static [&'static Names],
    /// Adds the settings that only this architecture has.
    pub settings: fn(&Gguf, &mut Value),
}

/// GGUF's names, then transformers'.
const SETTINGS: [(&str, &str); 9] = [
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
];

const ROPE_SETTINGS: [(&str, &str); 7] = [
    ("rope.dimension_sections", "mrope_section"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

pub(super) const DECODER_TENSORS: [(&str, &str); 17] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("cls.output", "score"),
    ("dense_2", "2_Dense.linear"),
    ("dense_3", "3_Dense.linear"),
    ("blk.#.attn_norm", "model.layers.#.input_layernorm"),
    ("blk.#.attn_q", "model.layers.#.self_attn.q_proj"),
    ("blk.#.attn_k", "model.layers.#.self_attn.k_proj"),
    ("blk.#.attn_v", "model.layers.#.self_attn.v_proj"),
    ("blk.#.attn_output", "model.layers.#.self_attn.o_proj"),
    ("blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"),
    ("blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"),
    ("blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"),
    ("blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"),
    ("blk.#.ffn_up", "model.layers.#.mlp.up_proj"),
    ("blk.#.ffn_down", "model.layers.#.mlp.down_proj"),
];

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The config that the file's metadata amounts to.
pub(crate) fn config(file: &Gguf) -> Result<Value> {
    let (mut config, mut rope) = (json!({}), json!({}));
    copy_settings(file, &SETTINGS, &mut config);
    copy_settings(file, &ROPE_SETTINGS, &mut rope);
    rope["mrope_interleaved"] = json!(file.architecture()? == "qwen3vl");
    if rope["rope_type"].is_null() && rope["factor"].as_f64().is_some_and(|factor| factor != 0.0) {
        rope["rope_type"] = json!("linear");
    }
    // A longer list could only be damage, which the check against the head size then reports.
    if let Some(divisors) = file.tensors.get(ROPE_DIVISORS) {
        let (dtype, mut values) = (divisors.supported_dtype()?, vec![0.0; divisors.elements().min(1 << 16)]);
        dtype.decode(&divisors.map()?[..dtype.bytes_for(values.len())], &mut values);
        rope["frequency_divisors"] = json!(values);
    }
    let embedded = file.tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first().copied());
    config["vocab_size"] = json!(embedded.unwrap_or(Vocabulary(file).len()));
    config["model_type"] = json!(file.architecture()?);
    config["rope_parameters"] = rope;
    config["rotary_dim"] = json!(file.setting("rope.dimension_count").map(|count| count.to_json()));
    if let Ok(architecture) = super::Architecture::for_gguf(file.architecture()?) {
        (architecture.gguf.settings)(file, &mut config);
    }
    Ok(config)
}

/// Copies the settings that the file has, each from its first name to its second.
pub(super) fn copy_settings(file: &Gguf, names: &[(&str, &str)], config: &mut Value) {
    for (to, value) in names.iter().filter_map(|&(from, to)| Some((to, file.setting(from)?))) {
        config[to] = value.to_json();
    }
}

/// The number of rows of a matrix, which is stored as a vector if that is one.
pub(crate) fn rows_of(file: &Gguf, tensor: &str) -> Option<usize> {
    file.tensors.get(tensor).map(|tensor| tensor.shape.iter().rev().skip(1).product())
}

impl Mapping {
    pub(super) const fn decoder(names: &'static [&'static str]) -> Self {
        Self { names, interleaves_rope: false, tensors: &[&DECODER_TENSORS], settings: |_, _| {} }
    }

    /// The file's tensors under transformers' names. One that has no such name is an error, because the
    /// model would run without it and be wrong.
    pub fn tensors(&self, file: &Gguf) -> Result<Tensors> {
        let heads = |key| file.setting(key).and_then(|count| count.as_usize());
        let query_heads = heads("attention.head_count");
        let mut tensors = Tensors::new();
        for (name, tensor) in file.tensors.iter().filter(|(name, _)| *name != ROPE_DIVISORS) {
            tensor.supported_dtype()?;
            let renamed = rename(name, self.tensors).ok_or_else(|| {
                Error::Unsupported(format!(
                    "this `{}` model is a variant that is not supported: it has a tensor `{name}`",
                    file.architecture().unwrap_or_default()
                ))
            })?;
            let rotated_heads = match name.split('.').nth(2).filter(|_| self.interleaves_rope) {
                Some("attn_q") => query_heads,
                Some("attn_k") => heads("attention.head_count_kv").or(query_heads),
                _ => None,
            };
            let mut tensor = tensor.clone();
            tensor.row_order = rotated_heads.and_then(|heads| halves_order(&tensor, heads));
            tensors.insert(renamed, tensor);
        }
        Ok(tensors)
    }
}

/// A tensor's name in the first table that has its layer.
pub(super) fn rename(name: &str, tables: &[&Names]) -> Option<String> {
    let (layer, kind) = name.split_at(name.rfind(".weight").or(name.rfind(".bias"))?);
    let renamed = |(from, to): &(&str, &str)| match from.split_once('#') {
        Some((before, after)) => {
            let number: u32 = layer.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?;
            Some(to.replace('#', &number.to_string()))
        }
        None => (*from == layer).then(|| to.to_string()),
    };
    Some(tables.iter().copied().flatten().find_map(renamed)? + kind)
}

/// Within each head, the even rows and then the odd ones. A tensor that cannot be so divided is left
/// for the check of its shape to report.
fn halves_order(tensor: &StoredTensor, heads: usize) -> Option<Vec<usize>> {
    let rows = *tensor.shape.first().filter(|&&rows| rows <= 1 << 20)?;
    let half = rows.checked_div(heads)? / 2;
    let stored = |row: usize| row - row % (2 * half) + row % half * 2 + row / half % 2;
    (half * 2 * heads == rows).then(|| (0..rows).map(stored).collect())
}
