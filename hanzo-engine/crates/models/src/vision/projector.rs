//! Presents an `mmproj` file, which holds a GGUF model's tower, as transformers would have saved it.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_layers::weights::interleaved_rope_row;
use hanzo_engine_text::Tokenizer;
use serde_json::{Value, json};

use super::{MultimodalConfig, VisionArchitecture};
use crate::gguf::{Keys, rows_of};
use crate::names::{NameTable, rename};
use crate::settings;

pub struct MmprojMapping {
    /// The value of `clip.projector_type`.
    pub name: &'static str,
    /// The first match counts.
    pub(super) tensors: &'static [&'static NameTable],
    /// The decoders that it can feed, besides its architecture's usual one.
    pub other_decoders: &'static [&'static str],
    /// A tensor that the projectors of this name which are not supported lack.
    pub required_tensor: Option<&'static str>,
    /// Whether the converter reordered query and key rows, so that neighbours rotate together.
    pub interleaves_rope: bool,
}

impl MmprojMapping {
    pub(super) const fn new(name: &'static str, tensors: &'static [&'static NameTable]) -> Self {
        Self { name, tensors, other_decoders: &[], required_tensor: None, interleaves_rope: false }
    }
}

/// The keys under `clip.vision.` that [`Mmproj`] reads, and then those that the tensors repeat.
const KEYS: &str = "projector_type projection_dim embedding_length block_count attention.head_count image_size patch_size
    attention.layer_norm_epsilon n_wa_pattern spatial_merge_size window_size preproc_image_size projector.scale_factor
    image_mean image_std image_min_pixels image_max_pixels
    feed_forward_length is_deepstack_layers attention.head_dim";

/// A copy of one row of the decoder's embedding, from which the tower takes it.
const LINE_BREAK_EMBEDDING: &str = "v.token_embd.img_break";

pub struct Mmproj {
    pub architecture: &'static VisionArchitecture,
    mapping: &'static MmprojMapping,
    file: Gguf,
}

impl Mmproj {
    /// Checks that the file is a tower that can feed a decoder of this architecture and width.
    pub fn new(file: Gguf, decoder: &crate::TextArchitecture, width: &Value) -> Result<Self> {
        let keys = ["clip.projector_type", "clip.vision.projector_type"];
        let Some(name) = keys.iter().find_map(|key| file.metadata.get(*key)?.as_str()) else {
            return Err(Error::file(
                &file.path,
                "it has no `clip.projector_type`, so it is not an mmproj file",
            ));
        };
        let Some((architecture, mapping)) = VisionArchitecture::all()
            .filter_map(|each| Some((each, each.mmproj.as_ref().filter(|own| own.name == name)?)))
            .min_by_key(|(each, _)| each.decoder != decoder.name)
        else {
            return Err(Error::file(&file.path, format!("its projector `{name}` is not supported")));
        };
        let projector = Self { architecture, mapping, file };
        let feeds_decoder =
            architecture.decoder == decoder.name || mapping.other_decoders.contains(&decoder.name);
        if !feeds_decoder || projector.setting("projection_dim") != *width {
            return Err(Error::file(
                &projector.file.path,
                "it was made for another model; get this model's own mmproj file",
            ));
        }
        if let Some(tensor) =
            mapping.required_tensor.filter(|&name| !projector.file.tensors.contains_key(name))
        {
            return Err(Error::Unsupported(format!(
                "a `{}` projector without `{tensor}` is not supported",
                mapping.name
            )));
        }
        let keys = Keys::new(&projector.file, "clip.vision");
        KEYS.split_whitespace().for_each(|key| keys.accept(key));
        settings::refuse(keys.unread())?;
        Ok(projector)
    }

    fn setting(&self, key: &str) -> Value {
        self.file.metadata.get(&format!("clip.vision.{key}")).map_or(Value::Null, |value| value.to_json())
    }

    /// Early converters exchanged the names of each feed-forward block's two layers.
    fn has_swapped_names(&self) -> bool {
        let (up, down) =
            (rows_of(&self.file, "v.blk.0.ffn_up.weight"), rows_of(&self.file, "v.blk.0.ffn_down.weight"));
        up != down && self.setting("embedding_length") == json!(up)
    }

    /// Each setting has all the names that any of the architectures gives it.
    pub fn multimodal_config(&self, max_edge: Option<usize>, tokenizer: Tokenizer) -> MultimodalConfig {
        let (width, layers, heads) = (
            self.setting("embedding_length"),
            self.setting("block_count"),
            self.setting("attention.head_count"),
        );
        let up = if self.has_swapped_names() { "v.blk.0.ffn_down.weight" } else { "v.blk.0.ffn_up.weight" };
        let all_layers = || 0..layers.as_u64().unwrap_or(0).min(self.file.tensors.len() as u64);
        let period = self.setting("n_wa_pattern").as_u64().unwrap_or(1);
        let is_tapped =
            |layer: &u64| self.file.tensors.contains_key(&format!("v.deepstack.{layer}.norm.weight"));
        let is_on = |key: &str| self.file.metadata.get(key).and_then(|flag| flag.as_bool()) == Some(true);
        let activations = [("clip.use_gelu", "gelu_pytorch_tanh"), ("clip.use_silu", "silu")];
        let activation = activations.into_iter().find(|(key, _)| is_on(key)).map(|(_, name)| name);
        let vision = json!({
            "hidden_act": activation,
            "hidden_size": width, "embed_dim": width, "num_hidden_layers": layers, "depth": layers,
            "num_attention_heads": heads, "num_heads": heads, "intermediate_size": rows_of(&self.file, up),
            "image_size": self.setting("image_size"), "patch_size": self.setting("patch_size"),
            "layer_norm_eps": self.setting("attention.layer_norm_epsilon"),
            "spatial_merge_size": self.setting("spatial_merge_size"), "window_size": self.setting("window_size"),
            "fullatt_block_indexes": all_layers().filter(|layer| (layer + 1).is_multiple_of(period)).collect::<Vec<_>>(),
            "deepstack_visual_indexes": all_layers().filter(is_tapped).collect::<Vec<_>>(),
            "num_position_embeddings": rows_of(&self.file, "v.position_embd.weight"),
        });
        let edge = self.setting("preproc_image_size");
        MultimodalConfig {
            config: json!({
                "vision_config": vision, "scale_factor": self.setting("projector.scale_factor"), "norm_offset": 0,
                "spatial_merge_size": self.setting("spatial_merge_size"), "text_config": {"rms_norm_eps": self.setting("attention.layer_norm_epsilon")},
            }),
            processor: json!({
                "image_mean": self.setting("image_mean"), "image_std": self.setting("image_std"),
                "min_pixels": self.setting("image_min_pixels"), "max_pixels": self.setting("image_max_pixels"),
                "size": edge.is_u64().then(|| json!({"longest_edge": edge})),
            }),
            max_edge,
            tokenizer,
        }
    }

    /// The tower's tensors under transformers' names. One that has no such name is an error, as in a decoder.
    pub fn tensors(&self) -> Result<Tensors> {
        let swapped = self.has_swapped_names();
        let renamed = self.file.tensors.iter().filter(|(name, _)| *name != LINE_BREAK_EMBEDDING).map(
            |(name, tensor)| {
                let meant = match swapped {
                    true if name.contains("ffn_up") => name.replace("ffn_up", "ffn_down"),
                    true => name.replace("ffn_down", "ffn_up"),
                    false => name.clone(),
                };
                let unknown = || {
                    Error::file(
                        &self.file.path,
                        format!("it is a variant that is not supported: it has a tensor `{name}`"),
                    )
                };
                let mut tensor = tensor.clone();
                tensor.row_order = self.row_order(name, &tensor.shape);
                Ok((rename(&meant, self.mapping.tensors).ok_or_else(unknown)?, tensor))
            },
        );
        renamed.collect()
    }

    /// For each row as transformers has it, where it is in the tensor `name`.
    fn row_order(&self, name: &str, shape: &[usize]) -> Option<Vec<usize>> {
        let rotates =
            self.mapping.interleaves_rope && (name.contains(".attn_q.") || name.contains(".attn_k."));
        let rows = *shape.first().filter(|&&rows| rotates && rows <= 1 << 20)?;
        let heads = self.setting("attention.head_count").as_u64()? as usize;
        let head_dim = rows.checked_div(heads).filter(|dim| dim * heads == rows && dim.is_multiple_of(2))?;
        Some((0..rows).map(|row| interleaved_rope_row(row, head_dim, head_dim)).collect())
    }
}
