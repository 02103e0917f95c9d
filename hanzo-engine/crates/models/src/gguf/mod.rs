//! Presents a GGUF file as transformers would have saved the model, so that one definition serves both.

pub mod export;
pub(super) mod fused;
mod keys;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::prequantized::apply_nvfp4_tensor_scales;
use hanzo_engine_formats::{StoredTensor, Tensors, gguf};
use hanzo_engine_layers::weights::{interleaved_rope_row, is_used};
use hanzo_engine_text::tokenizer::gguf::GgufVocabulary;
pub(super) use keys::Keys;
use serde_json::{Value, json};

use crate::names::{NameTable, rename};
use crate::settings::UnreadKey;

pub struct Mapping {
    /// The values of `general.architecture`.
    pub names: &'static [&'static str],
    /// Whether the converter reordered query and key rows, so that neighbours rotate together.
    pub interleaves_rope: bool,
    /// Whether it did the opposite in a model with a multimodal rope, for which llama.cpp rotates only halves.
    pub unpairs_multimodal_rope: bool,
    /// The first match counts.
    pub(super) tensors: &'static [&'static NameTable],
    /// Adds the settings that only this architecture has.
    pub(super) settings: fn(&Keys, &mut Value),
    /// Gives the tensors, still under GGUF's names, the forms that the model knows.
    pub(super) rearrange: fn(&Gguf, &mut Tensors),
}

/// GGUF's names, then transformers'.
const SETTINGS: &NameTable = &[
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("rope.dimension_count", "rotary_dim"),
    ("attention.causal", "is_causal"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
];

const ROPE_SETTINGS: &NameTable = &[
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

pub(super) const DECODER_TENSORS: &NameTable = &[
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
    ("blk.#.attn_qkv", "model.layers.#.self_attn.qkv_proj"),
    ("blk.#.attn_sinks.weight", "model.layers.#.self_attn.sinks"),
    ("blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("blk.#.ffn_gate_inp", "model.layers.#.mlp.gate"),
    ("blk.#.exp_probs_b.bias", "model.layers.#.mlp.gate.e_score_correction_bias"),
    ("blk.#.ffn_gate_exps", "model.layers.#.mlp.experts.gate_proj"),
    ("blk.#.ffn_up_exps", "model.layers.#.mlp.experts.up_proj"),
    ("blk.#.ffn_gate_up_exps", "model.layers.#.mlp.experts.gate_up_proj"),
    ("blk.#.ffn_down_exps", "model.layers.#.mlp.experts.down_proj"),
    ("blk.#.ffn_gate_shexp", "model.layers.#.mlp.shared_experts.gate_proj"),
    ("blk.#.ffn_up_shexp", "model.layers.#.mlp.shared_experts.up_proj"),
    ("blk.#.ffn_down_shexp", "model.layers.#.mlp.shared_experts.down_proj"),
    ("blk.#.ffn_gate_inp_shexp", "model.layers.#.mlp.shared_expert_gate"),
];

/// For the files in which one layer has both halves of a gated block.
pub(super) const FUSED_GATE: &NameTable = &[("blk.#.ffn_up", "model.layers.#.mlp.gate_up_proj")];

/// Tensors that are settings of the rope.
const ROPE_VECTORS: &NameTable = &[
    ("rope_freqs.weight", "frequency_divisors"),
    ("rope_factors_short.weight", "short_factor"),
    ("rope_factors_long.weight", "long_factor"),
];

/// The config that the file's metadata amounts to.
pub fn to_config(file: &Gguf) -> Result<Value> {
    translate(&Keys::new(file, file.architecture()?))
}

/// The keys that could change the result, and that [`config`] leaves out.
pub(super) fn unread_keys(file: &Gguf) -> Result<Vec<UnreadKey>> {
    let keys = Keys::new(file, file.architecture()?);
    translate(&keys)?;
    Ok(keys.unread())
}

fn translate(keys: &Keys) -> Result<Value> {
    let file = keys.file;
    let mut config = json!({"norm_topk_prob": true});
    keys.copy(SETTINGS, &mut config);
    for key in ["intermediate_size", "moe_intermediate_size", "routed_scaling_factor"] {
        if config[key].as_f64() == Some(0.0) {
            config[key] = Value::Null;
        }
    }
    config["scoring_func"] = json!(keys.read("expert_gating_func", |kind| match kind.as_usize()? {
        1 => Some("softmax"),
        2 => Some("sigmoid"),
        _ => None,
    }));
    config["num_key_value_heads"] = json!(keys.read("attention.head_count_kv", key_heads));
    config["num_hidden_layers"] = json!(layers(keys));
    let embedded = file.tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first().copied());
    config["vocab_size"] = json!(embedded.unwrap_or(GgufVocabulary(file).len()));
    config["model_type"] = json!(file.architecture()?);
    config["rope_parameters"] = rope(keys)?;
    if let Ok(architecture) = crate::TextArchitecture::for_gguf(file.architecture()?) {
        (architecture.gguf.settings)(keys, &mut config);
    }
    Ok(config)
}

/// transformers' `rope_parameters`.
fn rope(keys: &Keys) -> Result<Value> {
    let mut rope = json!({"mrope_interleaved": keys.file.architecture()?.starts_with("qwen3")});
    keys.copy(ROPE_SETTINGS, &mut rope);
    rope["mrope_section"] = json!(rope_sections(keys));
    if rope["rope_type"].is_null() && rope["factor"].as_f64().is_some_and(|factor| factor != 0.0) {
        rope["rope_type"] = json!("linear");
    }
    for &(name, key) in ROPE_VECTORS {
        let Some(divisors) = keys.file.tensors.get(name) else { continue };
        // A longer list could only be damage, which the check against the head size then reports.
        let (dtype, mut values) =
            (divisors.supported_dtype()?, vec![0.0; divisors.element_count().min(1 << 16)]);
        dtype.decode(&divisors.bytes()?[..dtype.bytes_for(values.len())], &mut values);
        rope[key] = json!(values);
    }
    if rope["long_factor"].is_array() {
        keys.copy(&[("rope.scaling.attn_factor", "attention_factor")], &mut rope);
    }
    // Mistral's files have the weight itself, under `llama` too. DeepSeek's have a tenth of it, and say so themselves.
    if let Some(weight) = keys.number("rope.scaling.yarn_log_multiplier") {
        rope["mscale"] = json!(1);
        rope["mscale_all_dim"] = json!(weight);
    }
    // The converter writes two settings under this key: `attention_factor`, which is at least one, and vLLM's
    // `attn_factor`, which is published only below one, and which transformers and llama.cpp both ignore.
    if let Some(factor) = keys.number("rope.scaling.yarn_attn_factor").filter(|&factor| factor >= 1.0) {
        rope["attention_factor"] = json!(factor);
    }
    Ok(rope)
}

/// Sections that are all empty mean that there are none.
fn rope_sections(keys: &Keys) -> Option<Vec<usize>> {
    let sections: Vec<_> = keys
        .read("rope.dimension_sections", |all| all.as_list()?.iter().map(gguf::Value::as_usize).collect())?;
    sections.iter().any(|&len| len > 0).then_some(sections)
}

/// Less those at the end that predict later tokens.
fn layers(keys: &Keys) -> Option<usize> {
    let predictors = keys.count("nextn_predict_layers").unwrap_or(0);
    Some(keys.count("block_count")?.saturating_sub(predictors))
}

/// A hybrid has a count for each layer, which is zero where there is no attention. The others must be equal.
fn key_heads(count: &gguf::Value) -> Option<usize> {
    let Some(counts) = count.as_list() else { return count.as_usize() };
    let mut attending = counts.iter().map(gguf::Value::as_usize).filter(|&heads| heads != Some(0));
    let first = attending.next()?;
    first.filter(|_| attending.all(|heads| heads == first))
}

/// The number of rows of a matrix, which is stored as a vector if that is one.
pub fn rows_of(file: &Gguf, tensor: &str) -> Option<usize> {
    file.tensors.get(tensor).map(|tensor| tensor.shape.iter().rev().skip(1).product())
}

impl Mapping {
    pub(super) const fn decoder(names: &'static [&'static str]) -> Self {
        Self {
            names,
            interleaves_rope: false,
            unpairs_multimodal_rope: false,
            tensors: &[DECODER_TENSORS],
            settings: |_, _| {},
            rearrange: |_, _| {},
        }
    }

    /// The file's tensors under GGUF's names, with those that the converter fused taken apart.
    pub fn unfused(&self, file: &Gguf, mut tensors: Tensors) -> Tensors {
        (self.rearrange)(file, &mut tensors);
        tensors
    }

    /// The file's tensors under transformers' names. One that has no such name is an error, because the
    /// model would run without it and be wrong.
    pub fn tensors(&self, file: &Gguf) -> Result<Tensors> {
        let mut stored = apply_nvfp4_tensor_scales(file.tensors.clone())?;
        for (name, fold) in file.hadamard_transforms()? {
            if let Some(tensor) = stored.get_mut(name) {
                tensor.input_transform = Some(fold);
            }
        }
        let layers = layers(&Keys::new(file, file.architecture()?)).unwrap_or(usize::MAX);
        let is_weight = |name: &str| {
            ROPE_VECTORS.iter().all(|(setting, _)| *setting != name) && is_used(name, layers, true)
        };
        let mut tensors = Tensors::new();
        for (name, mut tensor) in self.unfused(file, stored).into_iter().filter(|(name, _)| is_weight(name)) {
            tensor.supported_dtype()?;
            let renamed = self.transformers_name(&name).ok_or_else(|| {
                Error::Unsupported(format!(
                    "this `{}` model is a variant that is not supported: it has a tensor `{name}`",
                    file.architecture().unwrap_or_default()
                ))
            })?;
            tensor.row_order = self.row_order(&name, &tensor, heads_of(file));
            tensors.insert(renamed, tensor);
        }
        Ok(tensors)
    }

    /// From a GGUF name to transformers'.
    pub fn transformers_name(&self, name: &str) -> Option<String> {
        rename(name, self.tensors)
    }

    /// The other way.
    pub fn gguf_name(&self, name: &str) -> Option<String> {
        let reversed = Vec::from_iter(self.tensors.iter().copied().flatten().map(|&(from, to)| (to, from)));
        rename(name, &[&reversed])
    }

    /// For each row as transformers has it, where it is in the GGUF tensor `name`.
    pub fn row_order(
        &self,
        name: &str,
        tensor: &StoredTensor,
        RopeLayout { queries, keys, turned, is_multimodal }: RopeLayout,
    ) -> Option<Vec<usize>> {
        let stored_row = match self {
            Self { interleaves_rope: true, .. } => interleaved_rope_row,
            Self { unpairs_multimodal_rope: true, .. } if is_multimodal => pairs_order,
            _ => return None,
        };
        let heads = match name.split('.').nth(2)? {
            "attn_q" => [queries, 0],
            "attn_k" => [keys, 0],
            "attn_qkv" => [queries.saturating_add(keys), keys],
            _ => return None,
        };
        rotation_order(tensor, heads, turned, stored_row)
    }
}

/// What decides the order of a GGUF's query and key rows.
#[derive(Clone, Copy)]
pub struct RopeLayout {
    queries: usize,
    keys: usize,
    turned: Option<usize>,
    /// Whether its rope has sections for time, rows and columns.
    is_multimodal: bool,
}

impl RopeLayout {
    pub fn from_config(config: &Value) -> Self {
        let count = |key: &str| config[key].as_u64().map(|count| count as usize);
        let queries = count("num_attention_heads").unwrap_or(0);
        Self {
            queries,
            keys: count("num_key_value_heads").unwrap_or(queries),
            turned: count("rotary_dim"),
            is_multimodal: config["rope_parameters"]["mrope_section"].is_array(),
        }
    }
}

fn heads_of(file: &Gguf) -> RopeLayout {
    let settings = Keys::new(file, file.architecture().unwrap_or_default());
    let count = |key| settings.count(key);
    let queries = count("attention.head_count").unwrap_or(0);
    let keys = file.arch_value("attention.head_count_kv").and_then(key_heads).unwrap_or(queries);
    RopeLayout {
        queries,
        keys,
        turned: count("rope.dimension_count"),
        is_multimodal: rope_sections(&settings).is_some(),
    }
}

/// The inverse of [`halves_order`].
fn pairs_order(row: usize, head_dim: usize, turned: usize) -> usize {
    match row % head_dim {
        in_head if in_head < turned => row - in_head + in_head / 2 + in_head % 2 * (turned / 2),
        _ => row,
    }
}

/// Undoes the converter's order in the `rotated` heads, which others may follow. A tensor that cannot be so divided is
/// left for the check of its shape to report.
fn rotation_order(
    tensor: &StoredTensor,
    [rotated, others]: [usize; 2],
    turned: Option<usize>,
    stored_row: fn(usize, usize, usize) -> usize,
) -> Option<Vec<usize>> {
    let (rows, heads) =
        (*tensor.shape.first().filter(|&&rows| rows <= 1 << 20)?, rotated.checked_add(others)?);
    let head_dim = rows.checked_div(heads).filter(|dim| dim * heads == rows)?;
    let turned =
        Some(turned.unwrap_or(head_dim)).filter(|&turned| turned <= head_dim && turned.is_multiple_of(2))?;
    Some(
        (0..rows)
            .map(|row| if row < rotated * head_dim { stored_row(row, head_dim, turned) } else { row })
            .collect(),
    )
}
