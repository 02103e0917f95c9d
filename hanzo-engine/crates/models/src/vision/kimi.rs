//! Kimi K2.5 and its successors: DeepSeek V3 with MoonViT, an encoder that takes an image at its own size.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderConfig, EncoderLayer, EncoderMask, FeedForward, Heads, Mlp, Norm,
    PatchEmbedding, PatchPosition, Tower, axial_rope_table, bicubic_taps, block_order, inverse_frequencies,
};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::{Value, json};

use super::image_processing::{BICUBIC, BLACK, PixelTransform};
use super::keys::VISION_CONFIG;
use super::mmproj::MmprojMapping;
use super::native_resolution::{PositionTable, heads_for_axial_rope};
use super::tiling::{Grid, Size};
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    keys: &[&KEYS, &VISION_KEYS],
    processor_keys: PROCESSOR_KEYS,
    mmproj: Some(MmprojMapping {
        // GGUF has one name for DeepSeek V2 and V3.
        other_decoders: &["deepseek_v2"],
        ..MmprojMapping::new("kimik25", &[GGUF_TENSORS])
    }),
    adapt_tensors: |tensors| replace_in_names(tensors, NAMES),
    ..VisionArchitecture::new("kimi_k25", "deepseek_v3", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

const IMAGE_TOKEN: &str = "<|media_pad|>";
const ENCODER_EPSILON: f32 = 1e-5;
const MAX_MERGE_SIZE: usize = 16;

const KEYS: KeySet = KeySet {
    read: "projection_layer_norm_eps",
    // The first repeats the encoder's width, and the others are for video.
    harmless: "projection_hidden_size use_unified_vision_chunk video_placeholder",
    ..KeySet::NONE
};

const VISION_KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads pos_emb_height vt_hidden_size
        vt_intermediate_size vt_num_hidden_layers vt_num_attention_heads init_pos_emb_height patch_size hidden_act
        merge_kernel_size projector_ln_eps rope_parameters",
    // The tensors show the sizes, and the rest is for video.
    harmless: "pos_emb_width init_pos_emb_width mm_hidden_size text_hidden_size pos_emb_time init_pos_emb_time
        video_attn_type",
    fixed: r#"merge_type="sd2_tpool" mm_projector_type="patchmerger" pos_emb_type="divided_fixed"
        projector_hidden_act="gelu""#,
    ..VISION_CONFIG
};

const PROCESSOR_KEYS: ProcessorKeys = ProcessorKeys {
    class_prefixes: &["Kimi"],
    keys: &KeySet {
        read: "size max_patches patch_size merge_size in_patch_limit patch_limit_on_one_side merge_kernel_size max_pixels",
        // The first two are for video. The converter makes up the third, and llama.cpp does not use it.
        harmless: "in_patch_limit_each_frame in_patch_limit_video min_pixels",
        fixed: "fixed_output_tokens=null",
        ..KeySet::NONE
    },
};

const NAMES: &NameTable = &[
    ("mm_projector.", "multi_modal_projector."),
    // transformers saves these under other names than Moonshot's.
    ("language_model.model.blocks.", "language_model.model.layers."),
    ("encoder.patch_embed.", "patch_embed."),
];

/// The converter sorts each head's rotated pairs by their axis, so its tensor gets a name of its own.
const QKV_BY_AXIS: &str = "wqkv_by_axis";

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "vision_tower.patch_embed.proj"),
    ("v.position_embd", "vision_tower.patch_embed.pos_emb"),
    ("v.blk.#.ln1", "vision_tower.encoder.blocks.#.norm0"),
    ("v.blk.#.attn_qkv", "vision_tower.encoder.blocks.#.wqkv_by_axis"),
    ("v.blk.#.attn_out", "vision_tower.encoder.blocks.#.wo"),
    ("v.blk.#.ln2", "vision_tower.encoder.blocks.#.norm1"),
    ("v.blk.#.ffn_up", "vision_tower.encoder.blocks.#.mlp.fc0"),
    ("v.blk.#.ffn_down", "vision_tower.encoder.blocks.#.mlp.fc1"),
    ("v.post_ln", "vision_tower.encoder.final_layernorm"),
    ("mm.input_norm", "multi_modal_projector.pre_norm"),
    ("mm.1", "multi_modal_projector.proj.0"),
    ("mm.2", "multi_modal_projector.proj.2"),
];

#[derive(Clone, Copy)]
struct TowerConfig {
    /// Its `image_size` is the side that the table of position embeddings covers, and its epsilon is the projector's.
    vit: VitConfig,
    rope_theta: f32,
    /// The side of the square of patches that becomes one token.
    merge_size: usize,
}

impl TowerConfig {
    fn new(config: &Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Layout {
            patch_size: Dimension,
            pos_emb_height: Dimension,
            merge_kernel_size: [Dimension; 2],
        }

        let vision = &config["vision_config"];
        let moonshot_names = json!({
            "hidden_size": vision["vt_hidden_size"], "intermediate_size": vision["vt_intermediate_size"],
            "num_hidden_layers": vision["vt_num_hidden_layers"], "num_attention_heads": vision["vt_num_attention_heads"],
            "pos_emb_height": vision["init_pos_emb_height"], "layer_norm_eps": vision["projector_ln_eps"],
        });
        let gguf_merge_size = config["scale_factor"].as_u64().unwrap_or(2);
        let defaults = json!({
            "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
            "patch_size": 14, "pos_emb_height": 64, "merge_kernel_size": [gguf_merge_size, gguf_merge_size],
            "layer_norm_eps": config["projection_layer_norm_eps"].as_f64().unwrap_or(1e-5),
        });
        let mut defaults = with_defaults(&moonshot_names, defaults);
        let layout: Layout = parse(&with_defaults(vision, defaults.clone()))?;
        defaults["image_size"] = json!(layout.pos_emb_height.0 * layout.patch_size.0);
        let vit = VitConfig::new(config, defaults)?;

        let [merge_size, merge_width] = layout.merge_kernel_size.map(usize::from);
        if merge_size != merge_width || merge_size > MAX_MERGE_SIZE {
            return Err(Error::Unsupported(format!(
                "its `merge_kernel_size` must be a square of at most {MAX_MERGE_SIZE} patches a side"
            )));
        }
        heads_for_axial_rope(vit.hidden_size(), vit.encoder.heads)?;
        Ok(Self { vit, rope_theta: vit::rope_theta(vision), merge_size })
    }
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let tower = TowerConfig::new(config)?;
    let processor = KimiProcessor::new(processor, tower, *max_edge)?;
    let transform = processor.transform;
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        MoonVit::load(root, tower, &transform, text_hidden_size)
    }))
}

/// Shrinks an image that is over the limits, and pads it with black to a whole number of tokens.
struct KimiProcessor {
    transform: PixelTransform,
    patch_size: usize,
    /// The side of the square of pixels that becomes one token.
    token_size: usize,
    max_patches: usize,
    /// In pixels.
    max_side: usize,
}

impl KimiProcessor {
    fn new(config: &Value, tower: TowerConfig, max_edge: Option<usize>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Limits {
            in_patch_limit: Dimension,
            patch_limit_on_one_side: Dimension,
        }

        // Moonshot's files keep the settings one level down.
        let config = with_defaults(&config["media_proc_cfg"], with_defaults(config, json!({})));
        PROCESSOR_KEYS.check_image_processor(&config)?;
        let TowerConfig { vit: VitConfig { patch_size, .. }, merge_size, .. } = tower;
        let sizes =
            json!({"patch_size": patch_size, "merge_size": merge_size, "merge_kernel_size": merge_size});
        require_values(IMAGE_PROCESSOR, &config, sizes)?;

        let gguf_max_patches =
            config["max_pixels"].as_u64().map(|pixels| pixels as usize / patch_size.pow(2));
        let transformers_names = json!({"in_patch_limit": config["max_patches"], "patch_limit_on_one_side": config["size"]["max_height"]});
        let defaults =
            json!({"in_patch_limit": gguf_max_patches.unwrap_or(16_384), "patch_limit_on_one_side": 512});
        let limits: Limits = parse(&with_defaults(&config, with_defaults(&transformers_names, defaults)))?;
        Ok(Self {
            transform: PixelTransform::new(&config, BICUBIC)?,
            patch_size,
            token_size: patch_size * merge_size,
            max_patches: limits.in_patch_limit.0,
            max_side: (limits.patch_limit_on_one_side.0 * patch_size).min(max_edge.unwrap_or(usize::MAX)),
        })
    }
}

impl ImageProcessor for KimiProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let original = Size::of(&image);
        let patches = original.map(|side| (side / self.patch_size).max(1)).area();
        let scale_for_area = (self.max_patches as f64 / patches as f64).sqrt();
        let scale = original.scale_to_fit(Size::square(self.max_side)).min(scale_for_area).min(1.0);
        let size = original.map(|side| ((side as f64 * scale) as usize).max(1));

        let canvas = size.map(|side| side.next_multiple_of(self.token_size));
        let padded = self.transform.resize(image, size)?.padded(canvas.into(), [0, 0], BLACK);
        let Grid { rows, columns } = canvas.grid(self.token_size);
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![MultimodalItem::new(padded, rows, columns)]))
    }
}

struct MoonVit {
    config: TowerConfig,
    patch_embedding: PatchEmbedding,
    position_table: PositionTable,
    /// Whether a head's rotated pairs are sorted by their axis. Otherwise the column and the row take turns.
    has_pairs_by_axis: bool,
    encoder: Encoder,
    final_norm: Norm,
    projector_norm: Norm,
    projector: Mlp,
}

impl MoonVit {
    fn load(
        root: &Weights,
        config: TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let vit = config.vit;
        let hidden_size = vit.hidden_size();
        let model = root.prefix_containing("patch_embed.pos_emb.weight", "vision_tower");
        let projector = root.prefix_containing("pre_norm.weight", "multi_modal_projector");

        let blocks = model.at("encoder.blocks");
        let has_pairs_by_axis = blocks.has(&format!("0.{QKV_BY_AXIS}.weight"));
        let qkv_name = if has_pairs_by_axis { QKV_BY_AXIS } else { "wqkv" };
        let layers =
            (0..vit.encoder.layers).map(|index| load_layer(&blocks.at(index), qkv_name, vit.encoder));

        let side = vit.patches_per_side();
        let merged_size = hidden_size * config.merge_size.pow(2);
        let projector_sizes = [merged_size, merged_size, text_hidden_size];
        Ok(Self {
            config,
            patch_embedding: vit.load_patch_embedding(&model.at("patch_embed.proj"), transform)?,
            position_table: PositionTable::load_grid(&model.at("patch_embed.pos_emb"), side, hidden_size)?,
            has_pairs_by_axis,
            encoder: Encoder::new(&model, Heads::multi_head(hidden_size, vit.encoder.heads)?, layers)?,
            final_norm: Norm::layer(&model.at("encoder.final_layernorm"), hidden_size, ENCODER_EPSILON)?,
            projector_norm: vit.load_layer_norm(&projector.at("pre_norm"))?,
            projector: Mlp::load(&projector, ["proj.0", "proj.2"], projector_sizes, Activation::Gelu)?,
        })
    }

    fn rope_table(&self, positions: &[PatchPosition], backend: &dyn Backend) -> Tensor<2> {
        let head_dim = self.encoder.heads.head_dim;
        let frequencies = inverse_frequencies(self.config.rope_theta, head_dim / 4);
        let columns_first = positions.iter().map(|&[row, column]| [column, row]);
        let by_axis = axial_rope_table(columns_first, [&frequencies; 2], backend);
        if self.has_pairs_by_axis {
            return by_axis;
        }
        // The cosines of each position, and then its sines, are those of two axes, which are now interleaved.
        by_axis
            .reshape([2 * positions.len(), 2, head_dim / 4])
            .swap_dims(1, 2)
            .reshape([positions.len(), head_dim])
    }
}

fn load_layer(weights: &Weights, qkv_name: &str, config: EncoderConfig) -> Result<EncoderLayer> {
    let EncoderConfig { hidden_size, intermediate_size, heads, activation, .. } = config;
    let head_dim = hidden_size / heads;
    let [q, k, v] = RowSlice::split(qkv_name, 1, [hidden_size; 3]);
    let [q, k] = [q, k].map(|slice| slice.with_interleaved_rope(head_dim, head_dim));
    let mlp_sizes = [hidden_size, intermediate_size, hidden_size];
    Ok(EncoderLayer {
        attention_norm: Norm::layer(&weights.at("norm0"), hidden_size, ENCODER_EPSILON)?,
        qkv: weights.linear_slices(hidden_size, [q, k, v])?,
        output: weights.linear("wo", hidden_size, hidden_size)?,
        attention_scale: None,
        feed_forward_norm: Norm::layer(&weights.at("norm1"), hidden_size, ENCODER_EPSILON)?,
        feed_forward: Box::new(Mlp::load(weights, ["mlp.fc0", "mlp.fc1"], mlp_sizes, activation)?),
    })
}

impl Tower for MoonVit {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let TowerConfig { vit, merge_size, .. } = self.config;
        let patches = Size::of(&item.image).grid(vit.patch_size);
        let positions = block_order([item.rows, item.columns], merge_size);
        let image = self.patch_embedding.normalize(&item.image);
        let side = self.position_table.side;
        let taps = positions.iter().map(|&[row, column]| {
            [bicubic_taps(row, side, patches.rows), bicubic_taps(column, side, patches.columns)]
        });
        let x = self.patch_embedding.embed(&image, &positions, backend)
            + self.position_table.interpolate(taps, backend);

        let rope_table = self.rope_table(&positions, backend);
        let x = self.encoder.forward(x, EncoderMask::Full, Some(&rope_table), backend, check_cancelled)?;
        let x = self.projector_norm.forward(self.final_norm.forward(x, backend), backend);
        let merged = x.reshape([item.num_tokens(), merge_size.pow(2) * vit.hidden_size()]);
        Ok(vec![self.projector.forward(merged, backend)?])
    }
}
