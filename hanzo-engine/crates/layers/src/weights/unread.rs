//! Refuses a checkpoint that has a tensor which its model did not read, unless that cannot change the result.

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

/// The endings of settings for quantizing activations and the KV cache, which are not quantized so here.
const ACTIVATION_SETTINGS: [&str; 17] = [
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

/// Parts of an encoder of images that come after the states which are taken from it, and tables that are computed or tied.
const TOWER_EXTRAS: [&str; 4] = [".post_layernorm.", ".head.", ".wte.", "resampler.pos_embed"];

impl Weights<'_> {
    /// Is called once the whole model has been assembled.
    pub fn check_all_read(&self) -> Result<()> {
        self.check_read_among(|_, _| true)
    }

    /// The same for one part of a pipeline. Its file may have whole modules for the other direction, as a codec has.
    pub(super) fn check_used_modules_read(&self) -> Result<()> {
        self.check_read_among(|name, read| {
            let module = name.split_inclusive('.').next().unwrap_or(name);
            let only_encodes = name.starts_with("quantizer.") && name.contains(".in_proj.");
            let is_tied = name == "encoder.embed_tokens.weight";
            read.has_any_under(module) && !only_encodes && !is_tied
        })
    }

    fn check_read_among(&self, is_checked: impl Fn(&str, &Read) -> bool) -> Result<()> {
        let read = self.read.borrow();
        let read = Read(&read);
        let mut unknown = Vec::new();
        for (name, tensor) in self.tensors.iter().filter(|(name, _)| !read.0.contains(name.as_str())) {
            let is_on_this_rank = match names::text_layer(name) {
                Some(layer) => self.backends.has_layer(layer),
                None => !self.is_follower(),
            };
            if is_on_this_rank && is_checked(name, &read) && !read.can_do_without(name, tensor) {
                unknown.push(&tensor.name);
            } else if let LoadMode::WithAdapters(sites) = self.mode {
                sites.borrow_mut().note_unused(name);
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
struct Read<'a>(&'a BTreeSet<String>);

impl Read<'_> {
    fn has_any_under(&self, prefix: &str) -> bool {
        self.0.range(prefix.to_owned()..).next().is_some_and(|name| name.starts_with(prefix))
    }

    /// Whether nothing was read of the outermost module around `name` that `is_module` accepts.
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

    fn can_do_without(&self, name: &str, tensor: &StoredTensor) -> bool {
        let last = name.rsplit('.').next().unwrap_or(name);
        let is_zero_bias =
            || last == "bias" && tensor.to_f32().is_ok_and(|all| all.iter().all(|&value| value == 0.0));
        tensor.element_count() == 0
            || BUFFERS.contains(&last)
            || ACTIVATION_SETTINGS.iter().any(|ending| name.ends_with(ending))
            || self.is_unused_head(name)
            || self.is_unused_in_tower(name)
            || self.is_unused_in_attention(name)
            || is_own_adapter(name)
            || is_zero_bias()
    }

    /// Multi-token prediction (MTP) only drafts tokens.
    fn is_unused_head(&self, name: &str) -> bool {
        let outermost = names::bare(name).split('.').next().unwrap_or(name);
        let is_head = HEADS.contains(&outermost) || outermost.starts_with("mtp");
        is_head && self.skipped_module(name, |part| part == outermost)
    }

    /// A model may be loaded without a tower, or take a tower's states from before its last layers.
    fn is_unused_in_tower(&self, name: &str) -> bool {
        let is_layer = |part: &str| part.parse::<u32>().is_ok() && name.contains(&format!(".layers.{part}."));
        if names::bare(name) == "image_newline" {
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

/// The LoRAs that a checkpoint has for its own modalities are loaded as adapters.
fn is_own_adapter(name: &str) -> bool {
    let parts = Vec::from_iter(name.rsplit('.').take(3));
    matches!(parts[..], ["weight", "vision" | "speech", "lora_A" | "lora_B"])
}
