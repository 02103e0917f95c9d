//! Qwen 2-VL, 2.5-VL, 3-VL, 3 Omni and 3.5: an image keeps its shape, and is one tile of as many tokens as that takes.

mod vit;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, FeedForward, GatedMlp, Heads, Mlp, Norm, PatchEmbedding, Tower,
    head_dim,
};
use serde::Deserialize;
use serde_json::{Value, json};
use vit::{Vit, Windows};

use super::pixels::{PixelTransform, refuse_sliver};
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture, projector};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::names::{NameTable, replace_in_names};

const PLACEHOLDER: &str = "<|image_pad|>";
const EPSILON: f32 = 1e-6;
/// The largest patch or block that is believed, so that a damaged config cannot ask for a huge image.
const MAX_CELL: usize = 256;

pub(crate) const QWEN2_VL: VisionArchitecture = VisionArchitecture {
    mmproj: Some(projector::MmprojMapping::new("qwen2vl_merger", &[GGUF_TENSORS])),
    ..VisionArchitecture::new("qwen2_vl", "qwen2", PlaceholderFormat::new(PLACEHOLDER), |settings| {
        configure(settings, Generation::Two)
    })
};

pub(crate) const QWEN2_5_VL: VisionArchitecture = VisionArchitecture {
    name: "qwen2_5_vl",
    mmproj: Some(projector::MmprojMapping::new("qwen2.5vl_merger", &[GGUF_TENSORS_2_5, GGUF_TENSORS])),
    configure: |settings| configure(settings, Generation::TwoAndAHalf),
    ..QWEN2_VL
};

pub(crate) const QWEN3_VL: VisionArchitecture = VisionArchitecture {
    name: "qwen3_vl",
    decoder: "qwen3",
    mmproj: Some(projector::MmprojMapping::new("qwen3vl_merger", &[GGUF_TENSORS_3, GGUF_TENSORS])),
    configure: |settings| configure(settings, Generation::Three),
    ..QWEN2_VL
};

pub(crate) const QWEN3_VL_MOE: VisionArchitecture =
    VisionArchitecture { name: "qwen3_vl_moe", decoder: "qwen3_vl_moe_text", ..QWEN3_VL };

/// Only its thinker is run, which writes text.
pub(crate) const QWEN3_OMNI: VisionArchitecture = VisionArchitecture {
    name: "qwen3_omni_moe",
    mmproj: None,
    adapt_tensors: |mut tensors| {
        tensors.retain(|name, _| !name.starts_with("talker.") && !name.starts_with("code2wav."));
        replace_in_names(tensors, OMNI_NAMES)
    },
    ..QWEN3_VL_MOE
};

const OMNI_NAMES: &NameTable = &[
    ("thinker.", ""),
    (".merger_list.", ".deepstack_merger_list."),
    (".ln_q.", ".norm."),
    (".mlp.0.", ".linear_fc1."),
    (".mlp.2.", ".linear_fc2."),
];

pub(crate) const QWEN3_5: VisionArchitecture = VisionArchitecture {
    name: "qwen3_5",
    decoder: "qwen3_5_text",
    is_optional: true,
    configure: |settings| {
        let mut settings = settings.clone();
        let vision = &mut settings.config["vision_config"];
        *vision = with_defaults(vision, json!({"deepstack_visual_indexes": []}));
        configure(&settings, Generation::Three)
    },
    ..QWEN3_VL
};

pub(crate) const QWEN3_5_MOE: VisionArchitecture =
    VisionArchitecture { name: "qwen3_5_moe", decoder: "qwen3_5_moe_text", ..QWEN3_5 };

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "visual.patch_embed.proj"),
    ("v.blk.#.ln1", "visual.blocks.#.norm1"),
    ("v.blk.#.attn_qkv", "visual.blocks.#.attn.qkv"),
    ("v.blk.#.attn_q", "visual.blocks.#.attn.q"),
    ("v.blk.#.attn_k", "visual.blocks.#.attn.k"),
    ("v.blk.#.attn_v", "visual.blocks.#.attn.v"),
    ("v.blk.#.attn_out", "visual.blocks.#.attn.proj"),
    ("v.blk.#.ln2", "visual.blocks.#.norm2"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.fc1"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.fc2"),
    ("v.post_ln", "visual.merger.ln_q"),
    ("mm.#", "visual.merger.mlp.#"),
];

const GGUF_TENSORS_2_5: &NameTable = &[
    ("v.blk.#.ffn_gate", "visual.blocks.#.mlp.gate_proj"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.up_proj"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.down_proj"),
];

const GGUF_TENSORS_3: &NameTable = &[
    ("v.position_embd", "visual.pos_embed"),
    ("v.blk.#.ffn_up", "visual.blocks.#.mlp.linear_fc1"),
    ("v.blk.#.ffn_down", "visual.blocks.#.mlp.linear_fc2"),
    ("v.post_ln", "visual.merger.norm"),
    ("mm.0", "visual.merger.linear_fc1"),
    ("mm.2", "visual.merger.linear_fc2"),
    // These are numbered by the layer that they tap, and not from zero.
    ("v.deepstack.#.norm", "visual.taps.#.norm"),
    ("v.deepstack.#.fc1", "visual.taps.#.linear_fc1"),
    ("v.deepstack.#.fc2", "visual.taps.#.linear_fc2"),
];

#[derive(Clone, Copy, PartialEq)]
enum Generation {
    Two,
    /// Adds windows, and has a decoder's RMS norms and gated feed-forward.
    TwoAndAHalf,
    /// Adds learnt positions, and feeds some of its inner layers to the decoder's first ones.
    Three,
}

#[derive(Deserialize)]
struct Config {
    depth: Dimension,
    /// The width in Qwen 2-VL, whose `hidden_size` is the decoder's.
    embed_dim: Option<Dimension>,
    hidden_size: Dimension,
    intermediate_size: Option<Dimension>,
    mlp_ratio: f32,
    num_heads: Dimension,
    hidden_act: String,
    patch_size: Dimension,
    temporal_patch_size: Dimension,
    spatial_merge_size: Dimension,
    window_size: Dimension,
    fullatt_block_indexes: Vec<usize>,
    num_position_embeddings: Dimension,
    deepstack_visual_indexes: Vec<usize>,
}

struct Qwen {
    vit: Vit,
    taps: Vec<usize>,
    /// One for each tap, and then the last layer's.
    mergers: Vec<Merger>,
}

/// From the patches of each block to one token.
struct Merger {
    norm: Norm,
    /// That of a patch, or of a whole block.
    norm_width: usize,
    mlp: Mlp,
}

fn configure(settings: &MultimodalConfig, generation: Generation) -> Result<Configured> {
    let mut defaults = json!({
        "depth": 32, "hidden_size": 1280, "mlp_ratio": 4, "num_heads": 16, "hidden_act": "quick_gelu", "patch_size": 14,
        "temporal_patch_size": 2, "spatial_merge_size": 2, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31],
        "num_position_embeddings": 2304, "deepstack_visual_indexes": [],
    });
    let mut usual_areas = [4, 16_384];
    match generation {
        Generation::Two => defaults["embed_dim"] = json!(1280),
        Generation::TwoAndAHalf => {
            defaults = with_defaults(&json!({"hidden_act": "silu", "intermediate_size": 3420}), defaults)
        }
        Generation::Three => {
            let own = json!({
                "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh",
                "patch_size": 16, "deepstack_visual_indexes": [8, 16, 24],
            });
            (defaults, usual_areas[0]) = (with_defaults(&own, defaults), 64);
        }
    }
    let config: Config = parse(&with_defaults(&settings.config["vision_config"], defaults))?;
    let (processor, colours) = (
        &settings.processor,
        if generation == Generation::Three { PixelTransform::new } else { PixelTransform::like_clip },
    );
    let (pixels, cell) = (colours(processor, 3)?, config.patch_size.0 * config.spatial_merge_size.0);
    if cell > MAX_CELL || !head_dim(config.width(), config.num_heads.0)?.is_multiple_of(4) {
        return Err(Error::InvalidModel("its image encoder has an impossible patch or head size".into()));
    }
    activation(&config.hidden_act)?;
    let area = |name: &str, edge: &str, tokens: usize| {
        let stated = [&processor[name], &processor["size"][edge], &processor["size"][name]]
            .into_iter()
            .find_map(Value::as_u64);
        stated.map_or(tokens * cell * cell, |pixels| pixels.clamp(1, 1 << 26) as usize)
    };
    let areas = [
        area("min_pixels", "shortest_edge", usual_areas[0]),
        area("max_pixels", "longest_edge", usual_areas[1]),
    ];
    let max_edge = settings.max_edge;
    Ok(Configured {
        processor: Box::new(move |picture| {
            let [columns, rows] = grid(&picture, cell, areas, max_edge)?;
            let tile =
                MultimodalItem::new(pixels.resize(picture, columns * cell, rows * cell)?, rows, columns);
            Ok(ProcessedInput { replacement: PLACEHOLDER.repeat(tile.num_tokens()), items: vec![tile] })
        }),
        load_tower: Box::new(move |root, width| {
            Ok(Box::new(config.load(
                &root.prefix_containing("patch_embed.proj.weight", "visual"),
                generation,
                &pixels,
                width,
            )?))
        }),
    })
}

/// The cells across and down that are nearest to the picture's shape, within the least and the most pixels.
fn grid(
    picture: &RgbImage,
    cell: usize,
    [least, most]: [usize; 2],
    max_edge: Option<usize>,
) -> Result<[usize; 2]> {
    let longer = picture.width.max(picture.height);
    refuse_sliver(picture)?;
    let shrink = max_edge.map_or(1.0, |edge| (edge as f64 / longer as f64).min(1.0));
    let (sides, cell) = ([picture.width, picture.height].map(|len| len as f64 * shrink), cell as f64);
    let (nearest, area) = (sides.map(|len| (len / cell).round_ties_even()), sides[0] * sides[1]);
    let cells = match nearest[0] * nearest[1] * cell * cell {
        pixels if pixels > most as f64 => sides.map(|len| (len / (area / most as f64).sqrt() / cell).floor()),
        pixels if pixels < least as f64 => {
            sides.map(|len| (len * (least as f64 / area).sqrt() / cell).ceil())
        }
        _ => nearest,
    };
    Ok(cells.map(|count| (count as usize).max(1)))
}

impl Config {
    fn width(&self) -> usize {
        self.embed_dim.unwrap_or(self.hidden_size).0
    }

    fn load(
        &self,
        model: &Weights,
        generation: Generation,
        pixels: &PixelTransform,
        outputs: usize,
    ) -> Result<Qwen> {
        let (width, block, activation) =
            (self.width(), self.spatial_merge_size.0, activation(&self.hidden_act)?);
        let (inner, merged) = (
            self.intermediate_size.map_or((width as f32 * self.mlp_ratio) as usize, |size| size.0),
            width * block * block,
        );
        let norm = |weights: Weights, len| match generation {
            Generation::TwoAndAHalf => Norm::rms(&weights, len, EPSILON),
            _ => Norm::layer(&weights, len, EPSILON),
        };
        let layer = |index| {
            let weights = model.at("blocks").at(index);
            let (attention, mlp, widths) = (weights.at("attn"), weights.at("mlp"), [width, inner, width]);
            Ok(EncoderLayer {
                attention_norm: norm(weights.at("norm1"), width)?,
                qkv: match attention.has("q.weight") {
                    true => attention.linears(width, ["q", "k", "v"].map(|name| (name, width)))?,
                    false => attention.linear_slices(width, RowSlice::split("qkv", 1, [width; 3]))?,
                },
                attention_scale: None,
                output: attention.linear("proj", width, width)?,
                feed_forward_norm: norm(weights.at("norm2"), width)?,
                feed_forward: match generation {
                    Generation::Two => Box::new(Mlp::load(&mlp, ["fc1", "fc2"], widths, activation)?),
                    Generation::TwoAndAHalf => Box::new(GatedMlp::load(&mlp, width, inner, activation)?),
                    Generation::Three => {
                        Box::new(Mlp::load(&mlp, ["linear_fc1", "linear_fc2"], widths, activation)?)
                    }
                },
            })
        };
        let merger = |weights: Weights, norm_width| {
            let (norm_name, names) = match generation {
                Generation::Three => ("norm", ["linear_fc1", "linear_fc2"]),
                _ => ("ln_q", ["mlp.0", "mlp.2"]),
            };
            let mlp = Mlp::load(&weights, names, [merged, merged, outputs], Activation::Gelu)?;
            Ok(Merger { norm: norm(weights.at(norm_name), norm_width)?, norm_width, mlp })
        };
        let tap = |(index, layer): (usize, &usize)| match model.at("taps").at(layer) {
            weights if weights.has("norm.weight") => merger(weights, merged),
            _ => merger(model.at("deepstack_merger_list").at(index), merged),
        };
        let taps = self.deepstack_visual_indexes.clone();
        if !taps.is_sorted_by(|a, b| a < b) || taps.iter().any(|&layer| layer >= self.depth.0) {
            return Err(Error::InvalidModel("its `deepstack_visual_indexes` are not layers in order".into()));
        }
        let side = self.num_position_embeddings.0.isqrt();
        let table = (generation == Generation::Three)
            .then(|| model.values("pos_embed.weight", &[side * side, width]));
        let vit = Vit {
            patches: PatchEmbedding::load(
                &model.at("patch_embed.proj"),
                width,
                self.patch_size.0,
                self.temporal_patch_size.0,
                pixels.levels,
            )?,
            block,
            positions: table.transpose()?.map(|table| (table, side)),
            windows: (generation == Generation::TwoAndAHalf).then(|| Windows {
                side: (self.window_size.0 / block / self.patch_size.0).max(1),
                full_layers: self.fullatt_block_indexes.clone(),
            }),
            encoder: Encoder::new(
                model,
                Heads::multi_head(width, self.num_heads.0)?,
                (0..self.depth.0).map(layer),
            )?,
        };
        let mergers = taps
            .iter()
            .enumerate()
            .map(tap)
            .chain([merger(model.at("merger"), width)])
            .collect::<Result<_>>()?;
        Ok(Qwen { vit, taps, mergers })
    }
}

impl Tower for Qwen {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let merge = |(x, merger): (Tensor<2>, &Merger)| {
            let len = x.dims().iter().product::<usize>();
            let x = merger.norm.forward(x.reshape([len / merger.norm_width, merger.norm_width]), backend);
            merger.mlp.forward(x.reshape([tile.num_tokens(), len / tile.num_tokens()]), backend)
        };
        let outputs = self.vit.forward(tile, &self.taps, backend, still_wanted)?;
        let mut merged = outputs.into_iter().zip(&self.mergers).map(merge).collect::<Result<Vec<_>>>()?;
        merged.rotate_right(1);
        Ok(merged)
    }
}
