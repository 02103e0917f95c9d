//! Presents a GGUF `mmproj` file, which holds a model's vision tower, with the config and tensor names that transformers
//! would have saved. So no architecture has a second loader.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_layers::weights::interleaved_rope_row;
use hanzo_engine_text::Tokenizer;
use serde_json::{Value, json};

use super::VisionArchitecture;
use crate::gguf::{Keys, rows_of};
use crate::multimodal::MultimodalConfig;
use crate::names::{NameTable, rename};
use crate::{TextArchitecture, settings};

/// The keys under `clip.vision.` that [`Mmproj`] reads.
const READ_KEYS: &str =
    "projector_type projection_dim embedding_length block_count attention.head_count image_size
    patch_size attention.layer_norm_epsilon n_wa_pattern spatial_merge_size window_size preproc_image_size
    projector.scale_factor image_mean image_std image_min_pixels image_max_pixels";
/// The keys under `clip.vision.` that the tensors repeat.
const HARMLESS_KEYS: &str = "feed_forward_length is_deepstack_layers attention.head_dim";

/// A copy of one row of the decoder's embedding. It is dropped, since the tower takes that row from the decoder.
const LINE_BREAK_EMBEDDING: &str = "v.token_embd.img_break";
const FIRST_UP_PROJECTION: &str = "v.blk.0.ffn_up.weight";
const FIRST_DOWN_PROJECTION: &str = "v.blk.0.ffn_down.weight";
/// No real projection has more rows, so a damaged file cannot ask for a huge row order.
const MAX_REORDERED_ROWS: usize = 1 << 20;

/// How one architecture's tower is stored in an `mmproj` file.
pub struct MmprojMapping {
    /// The value of `clip.projector_type`.
    pub projector_type: &'static str,
    /// GGUF's tensor names, each with transformers'. The first match counts.
    pub(super) tensors: &'static [&'static NameTable],
    /// The decoders that the tower can feed, besides its architecture's usual one.
    pub other_decoders: &'static [&'static str],
    /// A tensor that tells the supported files of this projector type from the others.
    pub required_tensor: Option<&'static str>,
    /// Whether the converter reordered the query and key rows for interleaved RoPE.
    pub interleaves_rope: bool,
    /// The keys under `clip.vision.` that only this architecture's image processor reads, each with its name there.
    pub(super) processor_settings: &'static NameTable,
}

impl MmprojMapping {
    pub(super) const fn new(projector_type: &'static str, tensors: &'static [&'static NameTable]) -> Self {
        Self {
            projector_type,
            tensors,
            other_decoders: &[],
            required_tensor: None,
            interleaves_rope: false,
            processor_settings: &[],
        }
    }
}

/// An `mmproj` file that fits its decoder.
pub(crate) struct Mmproj {
    pub architecture: &'static VisionArchitecture,
    mapping: &'static MmprojMapping,
    file: Gguf,
}

impl Mmproj {
    /// Checks that the file holds a tower that can feed a decoder of this architecture and hidden size.
    pub fn new(file: Gguf, decoder: &TextArchitecture, text_hidden_size: &Value) -> Result<Self> {
        let (architecture, mapping) = find_architecture(&file, decoder)?;
        let mmproj = Self { architecture, mapping, file };
        let feeds_decoder =
            architecture.decoder == decoder.name || mapping.other_decoders.contains(&decoder.name);
        if !feeds_decoder || mmproj.setting("projection_dim") != *text_hidden_size {
            return Err(Error::file(
                &mmproj.file.path,
                "it was made for another model; get this model's own mmproj file",
            ));
        }
        if let Some(tensor) = mapping.required_tensor
            && !mmproj.file.tensors.contains_key(tensor)
        {
            return Err(Error::Unsupported(format!(
                "a `{}` projector without `{tensor}` is not supported",
                mapping.projector_type
            )));
        }
        let keys = Keys::new(&mmproj.file, "clip.vision");
        for key in READ_KEYS.split_whitespace().chain(HARMLESS_KEYS.split_whitespace()) {
            keys.accept(key);
        }
        for (key, _) in mapping.processor_settings {
            keys.accept(key);
        }
        settings::refuse(keys.unread())?;
        Ok(mmproj)
    }

    /// The file's settings as transformers' configs. Each is given under every name that an architecture has for it.
    pub fn multimodal_config(&self, max_edge: Option<usize>, tokenizer: Tokenizer) -> MultimodalConfig {
        let config = json!({
            "vision_config": self.vision_config(),
            "text_config": {"rms_norm_eps": self.setting("attention.layer_norm_epsilon")},
            "scale_factor": self.setting("projector.scale_factor"),
            "spatial_merge_size": self.setting("spatial_merge_size"),
            // The converter has added Gemma's offset to the norm's weights.
            "norm_offset": 0,
        });
        let longest_edge = self.setting("preproc_image_size");
        let mut processor = json!({
            "image_mean": self.setting("image_mean"),
            "image_std": self.setting("image_std"),
            "min_pixels": self.setting("image_min_pixels"),
            "max_pixels": self.setting("image_max_pixels"),
            "size": longest_edge.is_u64().then(|| json!({"longest_edge": longest_edge})),
        });
        for &(key, name) in self.mapping.processor_settings {
            processor[name] = self.setting(key);
        }
        MultimodalConfig { config, processor, max_edge, tokenizer }
    }

    fn vision_config(&self) -> Value {
        let hidden_size = self.setting("embedding_length");
        let num_layers = self.setting("block_count");
        let num_heads = self.setting("attention.head_count");
        let up_projection =
            if self.has_swapped_mlp_names() { FIRST_DOWN_PROJECTION } else { FIRST_UP_PROJECTION };

        // A damaged count cannot make these lists longer than the file has tensors.
        let layers = 0..num_layers.as_u64().unwrap_or(0).min(self.file.tensors.len() as u64);
        let full_attention_period = self.setting("n_wa_pattern").as_u64().unwrap_or(1);
        let full_attention_layers =
            layers.clone().filter(|layer| (layer + 1).is_multiple_of(full_attention_period));
        let deepstack_layers = layers
            .filter(|layer| self.file.tensors.contains_key(&format!("v.deepstack.{layer}.norm.weight")));
        json!({
            "hidden_size": hidden_size, "embed_dim": hidden_size,
            "num_hidden_layers": num_layers, "depth": num_layers,
            "num_attention_heads": num_heads, "num_heads": num_heads,
            "hidden_act": self.activation(),
            "intermediate_size": rows_of(&self.file, up_projection),
            "image_size": self.setting("image_size"),
            "patch_size": self.setting("patch_size"),
            "layer_norm_eps": self.setting("attention.layer_norm_epsilon"),
            "spatial_merge_size": self.setting("spatial_merge_size"),
            "window_size": self.setting("window_size"),
            "fullatt_block_indexes": Vec::from_iter(full_attention_layers),
            "deepstack_visual_indexes": Vec::from_iter(deepstack_layers),
            "num_position_embeddings": rows_of(&self.file, "v.position_embd.weight"),
        })
    }

    /// `None` leaves the activation to the architecture's default.
    fn activation(&self) -> Option<&'static str> {
        let is_on = |key: &str| self.file.metadata.get(key).and_then(|flag| flag.as_bool()) == Some(true);
        if is_on("clip.use_gelu") {
            return Some("gelu_pytorch_tanh");
        }
        is_on("clip.use_silu").then_some("silu")
    }

    /// The tower's tensors under transformers' names. A tensor that has no such name is an error, as in a decoder.
    pub fn tensors(&self) -> Result<Tensors> {
        let has_swapped_names = self.has_swapped_mlp_names();
        let mut tensors = Tensors::new();
        for (stored_name, tensor) in &self.file.tensors {
            if stored_name == LINE_BREAK_EMBEDDING {
                continue;
            }
            let gguf_name = if has_swapped_names { swap_mlp_names(stored_name) } else { stored_name.clone() };
            let Some(name) = rename(&gguf_name, self.mapping.tensors) else {
                let reason =
                    format!("it is a variant that is not supported: it has a tensor `{stored_name}`");
                return Err(Error::file(&self.file.path, reason));
            };
            let mut tensor = tensor.clone();
            tensor.row_order = self.row_order(stored_name, &tensor.shape);
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }

    /// For a reordered query or key projection: where each row, as transformers has it, is in the file.
    fn row_order(&self, name: &str, shape: &[usize]) -> Option<Vec<usize>> {
        let is_reordered =
            self.mapping.interleaves_rope && (name.contains(".attn_q.") || name.contains(".attn_k."));
        let rows = *shape.first()?;
        if !is_reordered || rows > MAX_REORDERED_ROWS {
            return None;
        }
        let num_heads = self.setting("attention.head_count").as_u64()? as usize;
        let head_dim =
            rows.checked_div(num_heads).filter(|dim| dim * num_heads == rows && dim.is_multiple_of(2))?;
        Some((0..rows).map(|row| interleaved_rope_row(row, head_dim, head_dim)).collect())
    }

    /// Early converters exchanged the names of each MLP's up and down projections.
    fn has_swapped_mlp_names(&self) -> bool {
        let up_rows = rows_of(&self.file, FIRST_UP_PROJECTION);
        let down_rows = rows_of(&self.file, FIRST_DOWN_PROJECTION);
        up_rows != down_rows && self.setting("embedding_length") == json!(up_rows)
    }

    fn setting(&self, key: &str) -> Value {
        self.file.metadata.get(&format!("clip.vision.{key}")).map_or(Value::Null, |value| value.to_json())
    }
}

/// The architecture with the file's projector type. Where several have it, the one that is made for `decoder` is taken.
fn find_architecture(
    file: &Gguf,
    decoder: &TextArchitecture,
) -> Result<(&'static VisionArchitecture, &'static MmprojMapping)> {
    let keys = ["clip.projector_type", "clip.vision.projector_type"];
    let Some(projector_type) = keys.iter().find_map(|key| file.metadata.get(*key)?.as_str()) else {
        return Err(Error::file(&file.path, "it has no `clip.projector_type`, so it is not an mmproj file"));
    };
    VisionArchitecture::all()
        .filter_map(|architecture| Some((architecture, architecture.mmproj.as_ref()?)))
        .filter(|(_, mapping)| mapping.projector_type == projector_type)
        .min_by_key(|(architecture, _)| architecture.decoder != decoder.name)
        .ok_or_else(|| Error::file(&file.path, format!("its projector `{projector_type}` is not supported")))
}

fn swap_mlp_names(name: &str) -> String {
    if name.contains("ffn_up") {
        name.replace("ffn_up", "ffn_down")
    } else {
        name.replace("ffn_down", "ffn_up")
    }
}
