//! Reads the `prism.hadamard.` keys, which say that some matrices are stored Hadamard-rotated.
//!
//! The inputs of such a matrix must be rotated too. A model that got this wrong would run and answer nonsense, so
//! everything that the keys say is checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};

use super::{Gguf, Value};
use crate::InputTransform;

const PREFIX: &str = "prism.hadamard.";
/// The architectures for which the format defines these keys.
const ARCHITECTURES: [&str; 6] = ["llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"];
const EMBEDDING: &str = "token_embd.weight";
const LM_HEAD: &str = "output.weight";
const MAX_BLOCK: usize = InputTransform::MAX_BLOCK;

/// The error is a reason, to which the caller adds the file's name.
type Checked<T> = Result<T, String>;

/// The signs that multiply a row before it is rotated, by the width of the row.
type SignsByWidth = BTreeMap<usize, Vec<f32>>;

impl Gguf {
    /// The transform of each rotated tensor, by its name.
    pub fn hadamard_transforms(&self) -> Result<BTreeMap<&str, Arc<InputTransform>>> {
        if !self.metadata.keys().any(|key| key.starts_with(PREFIX)) {
            return Ok(BTreeMap::new());
        }
        HadamardKeys { gguf: self }.transforms().map_err(|reason| {
            Error::file(&self.path, format!("its Hadamard rotation cannot be used: {reason}"))
        })
    }
}

struct HadamardKeys<'a> {
    gguf: &'a Gguf,
}

impl<'a> HadamardKeys<'a> {
    fn transforms(&self) -> Checked<BTreeMap<&'a str, Arc<InputTransform>>> {
        let names = self.rotated_tensors()?;
        let block = self.required("block_size", Value::as_usize)?;
        if !block.is_power_of_two() || block > MAX_BLOCK {
            return Err(format!("its block size of {block} is not a power of two up to {MAX_BLOCK}"));
        }
        self.one_of("transform", &["normalized-sylvester-walsh-hadamard"])?;
        self.one_of("axis", &["input-last-dimension"])?;
        let architecture = self.gguf.architecture().unwrap_or_default();
        if !ARCHITECTURES.contains(&architecture) {
            return Err(format!("`{architecture}` models cannot be rotated"));
        }
        let explicit_signs = match self.one_of("sign_mode", &["identity", "explicit"])? {
            "explicit" => Some(self.explicit_signs(block)?),
            _ => None,
        };
        let has_grouped_heads = self.flag("gdn_v_grouped")?;

        let mut transforms = BTreeMap::new();
        for name in names {
            let width = self.row_width(name).ok_or_else(|| format!("it has no usable tensor `{name}`"))?;
            if !width.is_multiple_of(block) {
                return Err(format!("blocks of {block} do not divide the rows of `{name}`"));
            }
            let signs = match &explicit_signs {
                None => vec![1.0; width],
                Some(by_width) => by_width
                    .get(&width)
                    .cloned()
                    .ok_or_else(|| format!("it has no signs for the width of `{name}`"))?,
            };
            let mut parts = None;
            if has_grouped_heads && name.ends_with(".ssm_out.weight") {
                parts = Some(self.grouped_head_order(width)?);
            }
            transforms.insert(name, Arc::new(InputTransform { block, signs, parts }));
        }
        Ok(transforms)
    }

    /// The names of the rotated matrices, and of the embedding if that is rotated.
    fn rotated_tensors(&self) -> Checked<BTreeSet<&'a str>> {
        let version = self.required("version", Value::as_usize)?;
        let is_tied = self.flag("tied_output")?;
        if !(1..=2).contains(&version) {
            return Err(format!("version {version} is not supported"));
        }
        if (version == 2) != is_tied {
            return Err("the version must be 2 if the output is tied, and otherwise 1".into());
        }

        let strings = |value: &'a Value| list_of(value, Value::as_str);
        let matrices = self.required("weight_names", strings)?;
        let embeddings = self.optional("inverse_weight_names", strings)?.unwrap_or_default();
        if matrices.is_empty() {
            return Err("it lists no matrix".into());
        }
        if let Some(name) = matrices.iter().find(|name| !may_be_rotated(name)) {
            return Err(format!("`{name}` cannot be rotated"));
        }
        if embeddings.iter().any(|&name| name != EMBEDDING) {
            return Err(format!("only `{EMBEDDING}` can be an inverse weight"));
        }
        let names: BTreeSet<_> = matrices.iter().chain(&embeddings).copied().collect();
        if names.len() != matrices.len() + embeddings.len() {
            return Err("it lists a tensor twice".into());
        }

        let has_lm_head = self.gguf.tensors.contains_key(LM_HEAD);
        let is_embedding_rotated = !embeddings.is_empty();
        if is_tied && (has_lm_head || !is_embedding_rotated) {
            return Err(format!("a tied output needs a rotated embedding and no `{LM_HEAD}`"));
        }
        if !is_tied && is_embedding_rotated && !has_lm_head {
            return Err(format!("its embedding is rotated and not tied, so it needs `{LM_HEAD}`"));
        }
        Ok(names)
    }

    /// `None` if the tensor is missing, empty or of an unsupported type.
    fn row_width(&self, name: &str) -> Option<usize> {
        let tensor = self.gguf.tensors.get(name)?;
        if tensor.dtype.is_err() || tensor.element_count() == 0 {
            return None;
        }
        tensor.shape.last().copied()
    }

    /// Cuts `sign_values` into runs of the lengths in `sign_widths`.
    fn explicit_signs(&self, block: usize) -> Checked<SignsByWidth> {
        const MISMATCH: &str = "its sign widths do not add up to its sign values";
        let widths = self.required("sign_widths", |value| list_of(value, Value::as_usize))?;
        let values = self.required("sign_values", |value| list_of(value, as_sign))?;
        let mut rest = &values[..];
        let mut by_width = SignsByWidth::new();
        for width in widths {
            if width == 0 || !width.is_multiple_of(block) {
                return Err(format!("the sign width {width} is not a positive multiple of {block}"));
            }
            let signs = rest.split_off(..width).ok_or(MISMATCH)?;
            if by_width.insert(width, signs.to_vec()).is_some() {
                return Err(format!("it has two sets of signs for width {width}"));
            }
        }
        if !rest.is_empty() || by_width.is_empty() {
            return Err(MISMATCH.into());
        }
        Ok(by_width)
    }

    /// The order of the value heads in a rotated Gated DeltaNet output layer.
    ///
    /// That layer has the value heads of each key head side by side, while the rest of the file interleaves them.
    fn grouped_head_order(&self, width: usize) -> Checked<Vec<usize>> {
        let count = |key| self.gguf.arch_value(key).and_then(Value::as_usize).unwrap_or(0);
        let key_heads = count("ssm.group_count");
        let value_heads = count("ssm.time_step_rank");
        if !width.is_multiple_of(value_heads) || !value_heads.is_multiple_of(key_heads) {
            return Err(format!(
                "{key_heads} key and {value_heads} value heads cannot be grouped in a width of {width}"
            ));
        }
        let group_size = value_heads / key_heads;
        Ok((0..value_heads).map(|head| head % group_size * key_heads + head / group_size).collect())
    }

    fn optional<T>(&self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Checked<Option<T>> {
        let Some(value) = self.gguf.metadata.get(&format!("{PREFIX}{key}")) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| format!("`{PREFIX}{key}` has the wrong type or value"))
    }

    fn required<T>(&self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Checked<T> {
        self.optional(key, read)?.ok_or_else(|| format!("`{PREFIX}{key}` is missing"))
    }

    fn flag(&self, key: &str) -> Checked<bool> {
        Ok(self.optional(key, Value::as_bool)?.unwrap_or(false))
    }

    fn one_of(&self, key: &str, choices: &[&str]) -> Checked<&'a str> {
        let value = self.required(key, Value::as_str)?;
        if !choices.contains(&value) {
            return Err(format!("`{PREFIX}{key}` must be {}", choices.join(" or ")));
        }
        Ok(value)
    }
}

fn list_of<'a, T>(value: &'a Value, read_item: impl Fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_list()?.iter().map(read_item).collect()
}

fn as_sign(value: &Value) -> Option<f32> {
    match value {
        Value::Int(1) => Some(1.0),
        Value::Int(-1) => Some(-1.0),
        _ => None,
    }
}

/// Whether the tensor is the LM head, or a projection of a layer's attention or MLP.
fn may_be_rotated(name: &str) -> bool {
    const ATTENTION: [&str; 7] =
        ["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out"];
    const MLP: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];
    let parts: Vec<_> = name.split('.').collect();
    let ["blk", layer, kind, "weight"] = parts[..] else { return name == LM_HEAD };
    let dense_kind = kind.strip_suffix("_exps").or(kind.strip_suffix("_shexp")).unwrap_or(kind);
    layer.parse::<u32>().is_ok()
        && (ATTENTION.contains(&kind) || MLP.contains(&dense_kind) || kind == "ffn_gate_up_exps")
}
