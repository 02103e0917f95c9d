//! Mistral 3, with Pixtral's encoder: an image keeps its shape, and a token of text ends each line of it.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderConfig, EncoderLayer, EncoderMask, FeedForward, GatedMlp, Heads, Mlp, Norm,
    PatchEmbedding, Tower, axial_rope_table, block_order, inverse_frequencies,
};
use serde_json::json;

use super::clip::VitShape;
use super::pixels::{MAX_SIDE, PixelTransform};
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture, projector};
use crate::config::activation;
use crate::names::NameTable;

const PLACEHOLDER: &str = "[IMG]";
const NEWLINE: &str = "[IMG_BREAK]";
const EPSILON: f32 = 1e-5;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    mmproj: Some(projector::MmprojMapping {
        // Converters write Mistral as Llama.
        other_decoders: &["llama", "ministral3"],
        // Pixtral 12B merges no patches.
        required_tensor: Some("mm.patch_merger.weight"),
        interleaves_rope: true,
        ..projector::MmprojMapping::new("pixtral", &[GGUF_TENSORS])
    }),
    ..VisionArchitecture::new("mistral3", "mistral", PlaceholderFormat::new(PLACEHOLDER), configure)
};

const GGUF_TENSORS: &NameTable = &[
    ("v.patch_embd", "vision_tower.patch_conv"),
    ("v.pre_ln", "vision_tower.ln_pre"),
    ("v.blk.#.ln1", "vision_tower.transformer.layers.#.attention_norm"),
    ("v.blk.#.attn_q", "vision_tower.transformer.layers.#.attention.q_proj"),
    ("v.blk.#.attn_k", "vision_tower.transformer.layers.#.attention.k_proj"),
    ("v.blk.#.attn_v", "vision_tower.transformer.layers.#.attention.v_proj"),
    ("v.blk.#.attn_out", "vision_tower.transformer.layers.#.attention.o_proj"),
    ("v.blk.#.ln2", "vision_tower.transformer.layers.#.ffn_norm"),
    ("v.blk.#.ffn_gate", "vision_tower.transformer.layers.#.feed_forward.gate_proj"),
    ("v.blk.#.ffn_up", "vision_tower.transformer.layers.#.feed_forward.up_proj"),
    ("v.blk.#.ffn_down", "vision_tower.transformer.layers.#.feed_forward.down_proj"),
    ("mm.input_norm", "multi_modal_projector.norm"),
    ("mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer"),
    ("mm.#", "multi_modal_projector.linear_#"),
];

struct Mistral3 {
    patches: PatchEmbedding,
    /// Before and after the encoder.
    norms: [Norm; 2],
    encoder: Encoder,
    theta: f32,
    block: usize,
    merger: Linear,
    projection: Mlp,
    newline: Tensor<2>,
}

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 1024, "hidden_act": "gelu",
    });
    let shape = VitShape::new(config, defaults)?.up_to(&config["vision_feature_layer"], -1)?;
    let (pixels, vision) = (PixelTransform::like_clip(processor, 3)?, &config["vision_config"]);
    let theta =
        vision["rope_parameters"]["rope_theta"].as_f64().or(vision["rope_theta"].as_f64()).unwrap_or(1e4)
            as f32;
    let block = config["spatial_merge_size"].as_u64().unwrap_or(2).clamp(1, 16) as usize;
    let longest = processor["size"]["longest_edge"].as_u64().map_or(shape.image, |edge| edge as usize);
    let (cell, longest) = (block * shape.patch, longest.min(max_edge.unwrap_or(MAX_SIDE)).clamp(1, MAX_SIDE));
    let newline = tokenizer
        .token_to_id(NEWLINE)
        .ok_or_else(|| Error::InvalidModel(format!("its tokenizer lacks `{NEWLINE}`")))?;
    let between = activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?;
    let text_epsilon = config["text_config"]["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32;
    Ok(Configured {
        processor: Box::new(move |picture| {
            let shrink = (picture.width.max(picture.height) as f64 / longest as f64).max(1.0);
            let [columns, rows] = [picture.width, picture.height]
                .map(|len| ((len as f64 / shrink) as usize).div_ceil(cell).max(1));
            let picture = pixels.resize(picture, columns * cell, rows * cell)?;
            let tile =
                MultimodalItem::with_crops(picture, RgbImage::default(), [0; 3], rows * (columns + 1) - 1);
            Ok(ProcessedInput {
                replacement: vec![PLACEHOLDER.repeat(columns); rows].join(NEWLINE) + "[IMG_END]",
                items: vec![tile],
            })
        }),
        load_tower: Box::new(move |root, outputs| {
            let (model, width) =
                (root.prefix_containing("patch_conv.weight", "vision_tower"), shape.encoder.hidden_size);
            let projector = root.prefix_containing("linear_1.weight", "multi_modal_projector");
            let layers = (0..shape.encoder.layers)
                .map(|index| layer(&model.at("transformer.layers").at(index), shape.encoder));
            let newline = root.prefix_containing("embed_tokens.weight", "model").row(
                "embed_tokens.weight",
                newline as usize,
                outputs,
            )?;
            Ok(Box::new(Mistral3 {
                patches: shape.patches(&model.at("patch_conv"), &pixels)?,
                norms: [
                    Norm::rms(&model.at("ln_pre"), width, EPSILON)?,
                    Norm::rms(&projector.at("norm"), width, text_epsilon)?,
                ],
                encoder: Encoder::new(&model, Heads::multi_head(width, shape.encoder.heads)?, layers)?,
                theta,
                block,
                merger: projector.linear("patch_merger.merging_layer", width * block * block, width)?,
                projection: Mlp::load(
                    &projector,
                    ["linear_1", "linear_2"],
                    [width, outputs, outputs],
                    between,
                )?,
                newline: root.upload(newline, outputs),
            }))
        }),
    })
}

fn layer(
    weights: &Weights,
    EncoderConfig { hidden_size: width, intermediate_size: inner, activation, .. }: EncoderConfig,
) -> Result<EncoderLayer> {
    let attention = weights.at("attention");
    Ok(EncoderLayer {
        attention_norm: Norm::rms(&weights.at("attention_norm"), width, EPSILON)?,
        qkv: attention.linears(width, ["q_proj", "k_proj", "v_proj"].map(|name| (name, width)))?,
        output: attention.linear("o_proj", width, width)?,
        attention_scale: None,
        feed_forward_norm: Norm::rms(&weights.at("ffn_norm"), width, EPSILON)?,
        feed_forward: Box::new(GatedMlp::load(&weights.at("feed_forward"), width, inner, activation)?),
    })
}

impl Tower for Mistral3 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let [rows, columns] =
            [tile.image.height, tile.image.width].map(|len| len / self.patches.patch_size / self.block);
        let (places, [before, after]) = (block_order([rows, columns], self.block), &self.norms);
        let x = before
            .forward(self.patches.embed(&self.patches.normalize(&tile.image), &places, backend), backend);
        // Rows and columns take the frequencies in turn.
        let all = inverse_frequencies(self.theta, self.encoder.heads.head_dim / 2);
        let [down, across] = [0, 1].map(|first| Vec::from_iter(all.iter().copied().skip(first).step_by(2)));
        let angles = axial_rope_table(places, [&down, &across], backend);
        let x = after.forward(
            self.encoder.forward(x, EncoderMask::Full, Some(&angles), backend, still_wanted)?,
            backend,
        );

        let (tokens, [_, width]) = (rows * columns, x.dims());
        let by_channel = x.reshape([tokens, self.block * self.block, width]).swap_dims(1, 2).flatten(1, 2);
        let table =
            vec![self.projection.forward(self.merger.forward(by_channel), backend)?, self.newline.clone()];
        let lines = (0..rows).flat_map(|row| (row * columns..(row + 1) * columns).chain([tokens]));
        Ok(vec![backend.gather(&Tensor::cat(table, 0), lines.take(tile.num_tokens()))])
    }
}
