//! The `prism.hadamard.` keys, which say that matrices are stored in a rotated basis. A model that ignored them
//! would run and be wrong, so all that they say is checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};

use super::{Gguf, Value};
use crate::InputTransform;

const PREFIX: &str = "prism.hadamard.";
const ARCHITECTURES: [&str; 6] = ["llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"];
const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
const MAX_BLOCK: usize = InputTransform::MAX_BLOCK;

type Checked<T> = Result<T, String>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Checked<()> {
    holds.then_some(()).ok_or_else(fault)
}

impl Gguf {
    /// The fold of each tensor that has one.
    pub fn hadamard_transforms(&self) -> Result<BTreeMap<&str, Arc<InputTransform>>> {
        if !self.metadata.keys().any(|key| key.starts_with(PREFIX)) {
            return Ok(BTreeMap::new());
        }
        Keys(self)
            .folds()
            .map_err(|fault| Error::file(&self.path, format!("its Hadamard folding cannot be used: {fault}")))
    }
}

struct Keys<'a>(&'a Gguf);

impl<'a> Keys<'a> {
    fn optional<T>(&self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Checked<Option<T>> {
        let value = self.0.metadata.get(&format!("{PREFIX}{key}"));
        value
            .map(|value| read(value).ok_or_else(|| format!("`{PREFIX}{key}` has the wrong type or value")))
            .transpose()
    }

    fn required<T>(&self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Checked<T> {
        self.optional(key, read)?.ok_or_else(|| format!("`{PREFIX}{key}` is missing"))
    }

    fn choice(&self, key: &str, choices: &[&str]) -> Checked<&'a str> {
        let value = self.required(key, Value::as_str)?;
        require(choices.contains(&value), || format!("`{PREFIX}{key}` must be {}", choices.join(" or ")))
            .map(|()| value)
    }

    fn folds(&self) -> Checked<BTreeMap<&'a str, Arc<InputTransform>>> {
        let (names, block) = (self.names()?, self.required("block_size", Value::as_usize)?);
        require(block.is_power_of_two() && block <= MAX_BLOCK, || {
            format!("its block size of {block} is not a power of two up to {MAX_BLOCK}")
        })?;
        self.choice("transform", &["normalized-sylvester-walsh-hadamard"])?;
        self.choice("axis", &["input-last-dimension"])?;
        let architecture = self.0.architecture().unwrap_or_default();
        require(ARCHITECTURES.contains(&architecture), || {
            format!("`{architecture}` models cannot be folded")
        })?;
        let signs = (self.choice("sign_mode", &["identity", "explicit"])? == "explicit")
            .then(|| self.signs(block))
            .transpose()?;
        let is_grouped = self.optional("gdn_v_grouped", Value::as_bool)? == Some(true);
        let fold = |name: &'a str| {
            let tensor =
                self.0.tensors.get(name).filter(|tensor| tensor.dtype.is_ok() && tensor.element_count() > 0);
            let width = *tensor
                .and_then(|tensor| tensor.shape.last())
                .ok_or_else(|| format!("it has no usable tensor `{name}`"))?;
            require(width.is_multiple_of(block), || {
                format!("blocks of {block} do not divide the rows of `{name}`")
            })?;
            let signs = match &signs {
                Some(all) => all
                    .get(&width)
                    .ok_or_else(|| format!("it has no signs for the width of `{name}`"))?
                    .clone(),
                None => vec![1.0; width],
            };
            let parts = (is_grouped && name.ends_with(".ssm_out.weight"))
                .then(|| self.grouped_heads(width))
                .transpose()?;
            Ok((name, Arc::new(InputTransform { block, signs, parts })))
        };
        names.into_iter().map(fold).collect()
    }

    fn names(&self) -> Checked<BTreeSet<&'a str>> {
        let (version, is_tied) = (
            self.required("version", Value::as_usize)?,
            self.optional("tied_output", Value::as_bool)? == Some(true),
        );
        require((1..=2).contains(&version), || format!("version {version} is not supported"))?;
        require((version == 2) == is_tied, || {
            "the version must be 2 if the output is tied, and otherwise 1".into()
        })?;
        let texts = |value: &'a Value| list(value, Value::as_str);
        let (matrices, tables) = (
            self.required("weight_names", texts)?,
            self.optional("inverse_weight_names", texts)?.unwrap_or_default(),
        );
        let names = BTreeSet::from_iter(matrices.iter().chain(&tables).copied());
        require(!matrices.is_empty(), || "it lists no matrix".into())?;
        matrices
            .iter()
            .try_for_each(|name| require(may_be_folded(name), || format!("`{name}` cannot be folded")))?;
        require(tables.iter().all(|&name| name == EMBEDDING), || {
            format!("only `{EMBEDDING}` can be an inverse weight")
        })?;
        require(names.len() == matrices.len() + tables.len(), || "it lists a tensor twice".into())?;
        let has_head = self.0.tensors.contains_key(HEAD);
        require(!is_tied || !has_head && !tables.is_empty(), || {
            format!("a tied output needs a folded embedding and no `{HEAD}`")
        })?;
        require(is_tied || has_head || tables.is_empty(), || {
            format!("its embedding is folded and not tied, so it needs `{HEAD}`")
        })?;
        Ok(names)
    }

    /// By their width.
    fn signs(&self, block: usize) -> Checked<BTreeMap<usize, Vec<f32>>> {
        let widths = self.required("sign_widths", |value| list(value, Value::as_usize))?;
        let sign = |value: &Value| {
            matches!(value, Value::Int(1 | -1)).then(|| value.as_f64()).flatten().map(|sign| sign as f32)
        };
        let (values, mut signs) = (self.required("sign_values", |value| list(value, sign))?, BTreeMap::new());
        let (mut rest, mismatch) =
            (&values[..], || "its sign widths do not add up to its sign values".to_owned());
        for width in widths {
            require(width > 0 && width.is_multiple_of(block), || {
                format!("the sign width {width} is not a positive multiple of {block}")
            })?;
            let own = rest.split_off(..width).ok_or_else(mismatch)?;
            require(signs.insert(width, own.to_vec()).is_none(), || {
                format!("it has two sets of signs for width {width}")
            })?;
        }
        require(rest.is_empty() && !signs.is_empty(), mismatch).map(|()| signs)
    }

    /// The file spreads out the value heads of each key head, except in a folded output layer, which has them side by side.
    fn grouped_heads(&self, width: usize) -> Checked<Vec<usize>> {
        let [keys, values] = ["ssm.group_count", "ssm.time_step_rank"]
            .map(|key| self.0.arch_value(key).and_then(Value::as_usize).unwrap_or(0));
        require(width.is_multiple_of(values) && values.is_multiple_of(keys), || {
            format!("{keys} key and {values} value heads cannot be grouped in a width of {width}")
        })?;
        Ok((0..values).map(|slot| slot % (values / keys) * keys + slot / (values / keys)).collect())
    }
}

fn list<'a, T>(value: &'a Value, read: impl Fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
    value.as_list()?.iter().map(read).collect()
}

fn may_be_folded(name: &str) -> bool {
    const MIXERS: [&str; 7] =
        ["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out"];
    let ["blk", layer, kind, "weight"] = name.split('.').collect::<Vec<_>>()[..] else { return name == HEAD };
    let plain = kind.strip_suffix("_exps").or(kind.strip_suffix("_shexp")).unwrap_or(kind);
    layer.parse::<u32>().is_ok()
        && (MIXERS.contains(&kind)
            || ["ffn_gate", "ffn_up", "ffn_down"].contains(&plain)
            || kind == "ffn_gate_up_exps")
}
