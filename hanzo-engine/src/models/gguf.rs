//! Presents a GGUF file as transformers would have saved the model, so that one definition serves both.

use serde_json::{Value, json};

use crate::format::gguf::Gguf;
use crate::format::{StoredTensor, Tensors};
use crate::text::tokenizer::gguf::Vocabulary;
use crate::{Error, Result};

pub(crate) struct Mapping {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// Whether the converter reordered query and key rows, so that neighbours rotate together.
    pub interleaves_rope: bool,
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

const ROPE_SETTINGS: [(&str, &str); 6] = [
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

const OUTER_TENSORS: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER_TENSORS: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The config that the file's metadata amounts to.
pub(crate) fn config(file: &Gguf) -> Result<Value> {
    let translate = |names: &[(&str, &str)]| {
        Value::Object(
            names
                .iter()
                .filter_map(|&(from, to)| Some((to.to_owned(), file.setting(from)?.to_json())))
                .collect(),
        )
    };
    let (mut config, mut rope) = (translate(&SETTINGS), translate(&ROPE_SETTINGS));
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
    Ok(config)
}

impl Mapping {
    /// The file's tensors under transformers' names. One that has no such name is an error, because the
    /// model would run without it and be wrong.
    pub fn tensors(&self, file: &Gguf) -> Result<Tensors> {
        let heads = |key| file.setting(key).and_then(|count| count.as_usize());
        let query_heads = heads("attention.head_count");
        let mut tensors = Tensors::new();
        for (name, tensor) in file.tensors.iter().filter(|(name, _)| *name != ROPE_DIVISORS) {
            tensor.supported_dtype()?;
            let renamed = rename(name).ok_or_else(|| {
                Error::Unsupported(format!(
                    "this `{}` model is a variant that is not supported: it has a tensor `{name}`",
                    self.name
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

fn rename(name: &str) -> Option<String> {
    let lookup = |names: &[(&str, &'static str)], part: &str| {
        names.iter().find(|(from, _)| *from == part).map(|(_, to)| *to)
    };
    match name.split('.').collect::<Vec<_>>()[..] {
        [part, kind @ ("weight" | "bias")] => Some(format!("{}.{kind}", lookup(&OUTER_TENSORS, part)?)),
        ["blk", layer, part, kind @ ("weight" | "bias")] => {
            Some(format!("model.layers.{layer}.{}.{kind}", lookup(&LAYER_TENSORS, part)?))
        }
        _ => None,
    }
}

/// Within each head, the even rows and then the odd ones. A tensor that cannot be so divided is left
/// for the check of its shape to report.
fn halves_order(tensor: &StoredTensor, heads: usize) -> Option<Vec<usize>> {
    let rows = *tensor.shape.first().filter(|&&rows| rows <= 1 << 20)?;
    let half = rows.checked_div(heads)? / 2;
    let stored = |row: usize| row - row % (2 * half) + row % half * 2 + row / half % 2;
    (half * 2 * heads == rows).then(|| (0..rows).map(stored).collect())
}
