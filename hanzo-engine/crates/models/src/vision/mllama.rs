//! Llama 3.2 Vision: an image is one token of the prompt, and up to four crops that cross-attention looks at.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, EncoderMask, EncoderNames, Heads, Norm, NormalizedImage,
    PatchEmbedding, Scaled, Tower, block_order,
};
use serde_json::json;

use super::canvas::{fitted, grids, most_crops, nearest_grid};
use super::clip::VitShape;
use super::pixels::PixelTransform;
use super::{
    Configured, ImageAttention, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture,
};
use crate::config::parse;

const MARKUP: PlaceholderFormat = PlaceholderFormat::new("<|image|>");
/// A crop's tokens are padded to a multiple of this. The padding is seen, so it cannot be left out.
const ALIGNMENT: usize = 8;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    image_attention: ImageAttention::CrossAttention,
    ..VisionArchitecture::new("mllama", "mllama_text_model", MARKUP, configure)
};

struct Mllama {
    shape: VitShape,
    /// Every image is padded to this many.
    crops: usize,
    patches: PatchEmbedding,
    class: Tensor<2>,
    positions: Tensor<2>,
    /// For each grid: what is added to each crop before the first encoder, to each patch, and to each crop after it.
    by_grid: [(Linear, f32); 3],
    /// Before each encoder.
    norms: [Norm; 2],
    encoders: [Encoder; 2],
    taps: Vec<usize>,
    projection: Linear,
    /// The embedding of the image's own token.
    token: Tensor<2>,
}

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    let (vision, max_edge) = (&config["vision_config"], *max_edge);
    let defaults = json!({
        "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "image_size": 448, "patch_size": 14,
        "num_attention_heads": vision["attention_heads"].as_u64().unwrap_or(16), "hidden_act": "gelu",
        "layer_norm_eps": vision["norm_eps"].as_f64().unwrap_or(1e-5),
    });
    let (shape, pixels) = (VitShape::new(config, defaults)?, PixelTransform::new(processor, 2)?);
    let (side, crops) = (shape.image, most_crops(&vision["max_num_tiles"], 4)?);
    let taps = parse::<Option<Vec<usize>>>(&vision["intermediate_layers_indices"])?
        .unwrap_or(vec![3, 7, 15, 23, 30]);
    if taps.is_empty()
        || !taps.is_sorted_by(|a, b| a < b)
        || taps.iter().any(|&layer| layer >= shape.encoder.layers)
    {
        return Err(Error::InvalidModel("its `intermediate_layers_indices` are not layers in order".into()));
    }
    let token = tokenizer.token_to_id(MARKUP.marker).unwrap_or_default() as usize;
    Ok(Configured {
        processor: Box::new(move |picture| {
            let picture = pixels.within(picture, max_edge)?;
            let [rows, columns] = nearest_grid(&picture, side, crops);
            let limits = [picture.width.clamp(side, columns * side), picture.height.clamp(side, rows * side)];
            let [width, height] = fitted(&picture, limits, f64::floor);
            let canvas =
                pixels.resize(picture, width, height)?.padded([columns * side, rows * side], [0; 2], [0; 3]);
            let grid = 1 + grids(crops).take_while(|&grid| grid != [rows, columns]).count();
            Ok(ProcessedInput::placeholders_only(
                &MARKUP,
                vec![MultimodalItem::with_crops(canvas, RgbImage::default(), [grid, 0, 0], 1)],
            ))
        }),
        load_tower: Box::new(move |root, outputs| {
            let (model, width) = (
                root.prefix_containing("gated_positional_embedding.gate", "vision_model"),
                shape.encoder.hidden_size,
            );
            let (positions, len) = (model.at("gated_positional_embedding"), shape.side().pow(2) + 1);
            let gated = |weights: &Weights, name, len| -> Result<_> {
                Ok((
                    weights.linear(name, crops * len, 1 + grids(crops).count())?,
                    weights.scalar("gate")?.tanh(),
                ))
            };
            let by_grid = [
                gated(&model.at("pre_tile_positional_embedding"), "embedding", width)?,
                gated(&positions, "tile_embedding", len * width)?,
                gated(&model.at("post_tile_positional_embedding"), "embedding", width)?,
            ];
            let global = model
                .at("global_transformer.layers")
                .numbered_children()
                .into_iter()
                .map(|weights| gated_layer(&weights, shape));
            let token = root.prefix_containing("embed_tokens.weight", "model").row(
                "embed_tokens.weight",
                token,
                outputs,
            )?;
            let projector = root.prefix_containing("multi_modal_projector.weight", "model");
            Ok(Box::new(Mllama {
                shape,
                crops,
                patches: shape.patches(&model.at("patch_embedding"), &pixels)?,
                class: model.dense_matrix("class_embedding", 1, width)?,
                positions: positions.dense_matrix("embedding", len, width)? * (1.0 - by_grid[1].1),
                by_grid,
                norms: [
                    Norm::layer(&model.at("layernorm_pre"), width, 1e-5)?,
                    Norm::layer(&model.at("layernorm_post"), width, 1e-5)?,
                ],
                encoders: [
                    Encoder::load(&model.at("transformer.layers"), &EncoderNames::LLAMA, shape.encoder)?,
                    Encoder::new(&model, Heads::multi_head(width, shape.encoder.heads)?, global)?,
                ],
                projection: projector.linear("multi_modal_projector", (1 + taps.len()) * width, outputs)?,
                taps,
                token: root.upload(token, outputs),
            }))
        }),
    })
}

fn gated_layer(weights: &Weights, shape: VitShape) -> Result<EncoderLayer> {
    let layer = EncoderLayer::load(weights, &EncoderNames::LLAMA, shape.encoder)?;
    Ok(EncoderLayer {
        attention_scale: Some(weights.scalar("gate_attn")?.tanh()),
        feed_forward: Box::new(Scaled(layer.feed_forward, weights.scalar("gate_ffn")?.tanh())),
        ..layer
    })
}

impl Tower for Mllama {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (VitShape { image, encoder, .. }, side) = (self.shape, self.shape.side());
        let (width, len, crops) = (encoder.hidden_size, side * side + 1, self.crops);
        let [before, by_patch, after] =
            self.by_grid.each_ref().map(|(table, gate)| table.embed(&[tile.encoder_args[0] as u32]) * *gate);
        let (before, after) = (before.reshape([crops, width]), after.reshape([crops, width]));

        let own = tile.image.crops([image; 2]).map(|crop| self.patches.normalize(&crop));
        let blanks = std::iter::repeat_with(|| NormalizedImage {
            width: image,
            values: vec![[0.0; 3]; image * image],
        });
        let embed = |(index, colours)| {
            let patches = self.patches.embed(&colours, &block_order([side; 2], 1), backend)
                + before.clone().narrow(0, index, 1);
            Tensor::cat(vec![self.class.clone(), patches], 0) + self.positions.clone()
        };
        let x = Tensor::cat(own.chain(blanks).take(crops).enumerate().map(embed).collect(), 0);
        let x = self.norms[0].forward(x + by_patch.reshape([crops * len, width]), backend);

        // All the padding is put last. The image's own tokens see it, and it sees only them.
        let (real, spare) =
            (tile.image.pixels.len() / (3 * image * image) * len, len.next_multiple_of(ALIGNMENT) - len);
        let (x, total) = (
            Tensor::cat(vec![x, backend.upload(vec![0.0; crops * spare * width], width)], 0),
            crops * (len + spare),
        );
        let reach = EncoderMask::Prefixes(&[[real, total], [total - real, real]]);
        let mut tapped = self.encoders[0].forward_with_hidden_states(
            x,
            (reach, None),
            &self.taps,
            backend,
            still_wanted,
        )?;
        let owners = (0..crops * len).map(|at| at / len).chain((0..crops * spare).map(|at| at / spare));
        let x =
            self.norms[1].forward(tapped.remove(self.taps.len()), backend) + backend.gather(&after, owners);
        let x = self.encoders[1].forward(x, reach, None, backend, still_wanted)?;

        let features = Tensor::cat(vec![x, Tensor::stack::<3>(tapped, 2).flatten(1, 2)], 1);
        let features = self.projection.forward(features.narrow(0, 0, crops * len));
        let padding = (real < crops * len).then(|| features.clone().narrow(0, real, crops * len - real));
        Ok([self.token.clone(), features.narrow(0, 0, real)].into_iter().chain(padding).collect())
    }
}
