//! Llama 4: an image is laid over square crops, which are followed by a small copy of the whole.

use burn::tensor::Tensor;
use half::bf16;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, FeedForward, Mlp, Norm, PatchEmbedding, Tower,
    axial_rope_table, block_order, inverse_frequencies,
};
use serde_json::json;

use super::canvas::{fitted, most_crops, nearest_grid};
use super::clip::VitShape;
use super::pixels::PixelTransform;
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture};

const MARKER: &str = "<|image|>";
const PLACEHOLDER: &str = "<|patch|>";
const NAMES: EncoderNames = EncoderNames { interleaved_rope: true, ..EncoderNames::LLAMA };

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    is_optional: true,
    ..VisionArchitecture::new(
        "llama4",
        "llama4_text",
        PlaceholderFormat { marker: MARKER, ..PlaceholderFormat::new(PLACEHOLDER) },
        configure,
    )
};

struct Llama4 {
    patches: PatchEmbedding,
    class: Tensor<2>,
    positions: Tensor<2>,
    /// Before and after the encoder.
    norms: [Norm; 2],
    encoder: Encoder,
    theta: f32,
    /// In patches.
    side: usize,
    projection: Mlp,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let defaults = json!({
        "num_hidden_layers": 34, "num_attention_heads": 16, "intermediate_size": 5632, "image_size": 448,
        "patch_size": 14, "layer_norm_eps": 1e-5, "hidden_act": "gelu",
    });
    let (shape, vision, max_edge) = (VitShape::new(config, defaults)?, &config["vision_config"], *max_edge);
    if processor["resize_to_max_canvas"] == true {
        return Err(Error::Unsupported("Llama 4 is not supported with `resize_to_max_canvas`".into()));
    }
    let pixels = PixelTransform::rounding(processor, 2, |value| bf16::from_f32(value).into())?;
    let theta =
        vision["rope_parameters"]["rope_theta"].as_f64().or(vision["rope_theta"].as_f64()).unwrap_or(1e4)
            as f32;
    let block = (vision["pixel_shuffle_ratio"].as_f64().unwrap_or(0.5).recip() as usize).max(1);
    let (side, across, most) =
        (shape.image, shape.side_over(block)?, most_crops(&processor["max_patches"], 16)?);
    Ok(Configured {
        processor: Box::new(move |picture| {
            let (picture, crop) = (pixels.within(picture, max_edge)?, PLACEHOLDER.repeat(across * across));
            let [rows, columns] = nearest_grid(&picture, side, most);
            let limits = [picture.width.clamp(side, columns * side), picture.height.clamp(side, rows * side)];
            let [width, height] = fitted(&picture, limits, f64::floor);
            let canvas = pixels.resize(picture.clone(), width, height)?.padded(
                [columns * side, rows * side],
                [0; 2],
                [0; 3],
            );
            let (mut crops, mut lines) = (Vec::from_iter(canvas.crops([side; 2])), String::new());
            if crops.len() > 1 {
                crops.push(pixels.resize(picture, side, side)?);
                lines = (vec![&*crop; columns].join("<|tile_x_separator|>") + "<|tile_y_separator|>")
                    .repeat(rows);
            }
            let tiles = crops.into_iter().map(|crop| MultimodalItem::new(crop, across, across)).collect();
            Ok(ProcessedInput {
                replacement: format!("<|image_start|>{lines}{MARKER}{crop}<|image_end|>"),
                items: tiles,
            })
        }),
        load_tower: Box::new(move |root, outputs| {
            let (model, width) = (
                root.prefix_containing("positional_embedding_vlm", "vision_model"),
                shape.encoder.hidden_size,
            );
            let (adapter, projector) = (
                model.at("vision_adapter.mlp"),
                root.prefix_containing("linear_1.weight", "multi_modal_projector"),
            );
            let inner = adapter.rows_of("fc2.weight")?;
            let projection = Mlp::default()
                .then(adapter.linear("fc1", width * block * block, inner)?, Some(Activation::Gelu))
                .then(adapter.linear("fc2", inner, inner)?, Some(Activation::Gelu))
                .then(projector.linear("linear_1", inner, outputs)?, None);
            Ok(Box::new(Llama4 {
                patches: shape.patches(&model.at("patch_embedding.linear"), &pixels)?,
                class: model.dense_matrix("class_embedding", 1, width)?,
                positions: model.dense_matrix("positional_embedding_vlm", shape.side().pow(2) + 1, width)?,
                norms: [
                    shape.layer_norm(&model.at("layernorm_pre"))?,
                    shape.layer_norm(&model.at("layernorm_post"))?,
                ],
                encoder: Encoder::load(&model.at("model.layers"), &NAMES, shape.encoder)?,
                theta,
                side: shape.side(),
                projection,
            }))
        }),
    })
}

impl Tower for Llama4 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (side, places, [before, after]) = (self.side, block_order([self.side; 2], 1), &self.norms);
        let x = self.patches.embed(&self.patches.normalize(&tile.image), &places, backend);
        let x = before.forward(Tensor::cat(vec![x, self.class.clone()], 0) + self.positions.clone(), backend);
        // The class token comes last, and is not turned.
        let turns = places.into_iter().map(|[row, column]| [column + 1, row + 1]).chain([[0, 0]]);
        let angles = axial_rope_table(
            turns,
            [&inverse_frequencies(self.theta, self.encoder.heads.head_dim / 4); 2],
            backend,
        );
        let x = after.forward(
            self.encoder.forward(x, EncoderMask::Full, Some(&angles), backend, still_wanted)?,
            backend,
        );
        let (block, [_, width]) = (side / tile.rows, x.dims());
        let rows = block_order([tile.rows; 2], block).into_iter().map(|[row, column]| row * side + column);
        Ok(vec![self.projection.forward(
            backend.gather(&x, rows).reshape([tile.num_tokens(), block * block * width]),
            backend,
        )?])
    }
}
