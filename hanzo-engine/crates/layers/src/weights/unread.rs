//! Refuses a checkpoint that has a tensor which the model did not read, unless that tensor cannot change the result.
//!
//! An unread tensor usually means a variant of the architecture that is not implemented, which would otherwise load
//! and give wrong answers. This module lists the exceptions that are known to be harmless.

use std::collections::BTreeSet;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::StoredTensor;

use super::names::is_in_tower;
use super::{LoadMode, Weights, names};

/// Buffers that follow from the config, or that only training uses.
const BUFFERS: [&str; 8] = [
    "inv_freq",
    "original_inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "token_type_ids",
    "masked_bias",
    "num_batches_tracked",
];

/// Scales and zero points for quantizing activations and the KV cache. The engine does not quantize them that way.
const ACTIVATION_SCALE_SUFFIXES: [&str; 17] = [
    "activation_scale",
    "input_global_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    ".output_scale",
    "kv_cache_scaling_factor",
    "_quantizer._amax",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_bias",
    ".v_bias",
    ".k_zero_point",
    ".v_zero_point",
];

/// Modules whose output nothing else uses: the heads of other tasks, and tied copies of the embeddings.
const HEADS: [&str; 10] = [
    "lm_head",
    "proj_out",
    "cls",
    "pooler",
    "classifier",
    "score",
    "v_head",
    "qa_outputs",
    "text_projection",
    "medusa_head",
];

/// Parts of a vision encoder that come after the hidden states which are taken from it, and tables that are computed
/// or tied.
const TOWER_EXTRAS: [&str; 4] = [".post_layernorm.", ".head.", ".wte.", "resampler.pos_embed"];

impl Weights<'_> {
    /// Fails if a tensor that could matter was not read. Call it once the whole model has been built.
    pub fn check_all_read(&self) -> Result<()> {
        self.check_read_among(|_, _| true)
    }

    /// [`check_all_read`](Self::check_all_read) for one component of a pipeline.
    ///
    /// A top-level module of which nothing was read is allowed, such as the encoder of a codec that only decodes.
    pub(super) fn check_used_modules_read(&self) -> Result<()> {
        self.check_read_among(|name, read| {
            let top_level_module = name.split_inclusive('.').next().unwrap_or(name);
            let only_encodes = name.starts_with("quantizer.") && name.contains(".in_proj.");
            let is_tied = name == "encoder.embed_tokens.weight";
            read.has_any_under(top_level_module) && !only_encodes && !is_tied
        })
    }

    /// Checks the unread tensors that `is_checked` accepts. The others are noted as unused, so that an adapter may
    /// target them to no effect.
    fn check_read_among(&self, is_checked: impl Fn(&str, &ReadNames) -> bool) -> Result<()> {
        let read_names = self.read_names.borrow();
        let read = ReadNames(&read_names);
        let mut unknown = Vec::new();
        for (name, tensor) in self.tensors.iter().filter(|(name, _)| !read.0.contains(name.as_str())) {
            let is_on_this_rank = match names::decoder_layer(name) {
                Some(layer) => self.backends.has_layer(layer),
                None => !self.is_follower(),
            };
            if is_on_this_rank && is_checked(name, &read) && !read.is_harmless(name, tensor) {
                unknown.push(&tensor.name);
            } else if let LoadMode::WithAdapters(targets) = self.mode {
                targets.borrow_mut().note_unused(name);
            }
        }
        let others = match unknown.len() {
            0 => return Ok(()),
            1 => String::new(),
            count => format!(" (and {} more)", count - 1),
        };
        Err(Error::Unsupported(format!(
            "this model is a variant that is not supported: it has a tensor `{}`{others} that its architecture \
             does not use, and it could answer wrongly without that",
            unknown[0]
        )))
    }
}

/// The names of the tensors that a model has read.
struct ReadNames<'a>(&'a BTreeSet<String>);

impl ReadNames<'_> {
    fn has_any_under(&self, prefix: &str) -> bool {
        self.0.range(prefix.to_owned()..).next().is_some_and(|name| name.starts_with(prefix))
    }

    /// Whether the model skipped a whole module: the outermost one around `name` that `is_module` accepts.
    fn skipped_module(&self, name: &str, is_module: impl Fn(&str) -> bool) -> bool {
        let mut end = 0;
        for part in name.split_inclusive('.') {
            end += part.len();
            if is_module(part.trim_end_matches('.')) {
                return !self.has_any_under(&name[..end]);
            }
        }
        false
    }

    /// Whether the result is the same without the unread tensor `name`.
    fn is_harmless(&self, name: &str, tensor: &StoredTensor) -> bool {
        let last = name.rsplit('.').next().unwrap_or(name);
        let is_zero_bias =
            || last == "bias" && tensor.to_f32().is_ok_and(|all| all.iter().all(|&value| value == 0.0));
        tensor.element_count() == 0
            || BUFFERS.contains(&last)
            || ACTIVATION_SCALE_SUFFIXES.iter().any(|ending| name.ends_with(ending))
            || self.is_unused_head(name)
            || self.is_unused_in_tower(name)
            || self.is_unused_in_attention(name)
            || is_built_in_adapter(name)
            || is_zero_bias()
    }

    /// The head of another task, or the layers for multi-token prediction (MTP), which only draft tokens.
    fn is_unused_head(&self, name: &str) -> bool {
        let outermost = names::unwrapped_name(name).split('.').next().unwrap_or(name);
        let is_head = HEADS.contains(&outermost) || outermost.starts_with("mtp");
        is_head && self.skipped_module(name, |part| part == outermost)
    }

    /// A model may be loaded without a tower, or may take a tower's hidden states from before its last layers.
    fn is_unused_in_tower(&self, name: &str) -> bool {
        let is_layer = |part: &str| part.parse::<u32>().is_ok() && name.contains(&format!(".layers.{part}."));
        if names::unwrapped_name(name) == "image_newline" {
            return !self.0.iter().any(|name| is_in_tower(name));
        }
        is_in_tower(name)
            && (TOWER_EXTRAS.iter().any(|extra| name.contains(extra))
                || self.skipped_module(name, is_layer)
                || self.skipped_module(name, is_in_tower)
                || self.skipped_module(name, |part| part == "audio_embed"))
    }

    /// A layer may share an earlier layer's KV cache or indexer, and a file may have `kv_b_proj` both whole and split.
    fn is_unused_in_attention(&self, name: &str) -> bool {
        let Some((layer, inner)) = name.split_once(".self_attn.") else { return false };
        let has_read = |module: &str| self.has_any_under(&format!("{layer}.self_attn.{module}."));
        match inner.split('.').next() {
            Some("k_proj" | "v_proj" | "k_norm") => has_read("q_proj") && !has_read("k_proj"),
            Some("indexer") => !has_read("indexer"),
            Some("kv_b_proj") => has_read("k_b_proj"),
            _ => false,
        }
    }
}

/// A checkpoint may have a LoRA for each of its modalities. Those are loaded separately, as adapters.
fn is_built_in_adapter(name: &str) -> bool {
    let last_parts: Vec<_> = name.rsplit('.').take(3).collect();
    matches!(last_parts[..], ["weight", "vision" | "speech", "lora_A" | "lora_B"])
}
