//! Llama 3.2 Vision: an image is one token of the prompt. The decoder's cross-attention layers read the encoding of its
//! tiles, which a local and then a global transformer compute together.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderLayer, EncoderMask, EncoderNames, Heads, Norm, NormalizedImage,
    PatchEmbedding, Scaled, Tower, block_order,
};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::image_processing::{BILINEAR, PixelTransform, require_square};
use super::keys::VISION_CONFIG;
use super::tiling::{Grid, Size, max_crops, pad_to_best_canvas};
use super::vit::{self, VitConfig, check_layer_indexes};
use super::{Configured, ImageAttention, VisionArchitecture};
use crate::config::parse;
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    image_attention: ImageAttention::CrossAttention,
    keys: &[&vit::KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Mllama"],
        keys: &KeySet { read: "size max_image_tiles", ..KeySet::NONE },
    },
    ..VisionArchitecture::new("mllama", "mllama_text_model", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

const IMAGE_TOKEN: &str = "<|image|>";
/// A tile's tokens are padded to a multiple of this. The padding is attended to, so it cannot be left out.
const TILE_ALIGNMENT: usize = 8;
const OUTER_NORM_EPSILON: f32 = 1e-5;

const VISION_KEYS: KeySet = KeySet {
    read: "attention_heads norm_eps max_num_tiles intermediate_layers_indices",
    harmless: "num_global_layers vision_output_dim supported_aspect_ratios",
    ..VISION_CONFIG
};

struct TowerConfig {
    vit: VitConfig,
    /// Every image is padded to this many tiles.
    max_tiles: usize,
    /// The local transformer's layers whose outputs are concatenated to the final features.
    intermediate_layers: Vec<usize>,
    image_token_id: usize,
}

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    let vision_config = &config["vision_config"];
    let defaults = json!({
        "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "image_size": 448, "patch_size": 14,
        "num_attention_heads": vision_config["attention_heads"].as_u64().unwrap_or(16), "hidden_act": "gelu",
        "layer_norm_eps": vision_config["norm_eps"].as_f64().unwrap_or(1e-5),
    });
    let vit = VitConfig::new(config, defaults)?;
    let max_tiles = max_crops(&vision_config["max_num_tiles"], 4)?;
    let stated_layers: Option<Vec<usize>> = parse(&vision_config["intermediate_layers_indices"])?;
    let intermediate_layers = stated_layers.unwrap_or(vec![3, 7, 15, 23, 30]);
    if intermediate_layers.is_empty() {
        return Err(Error::InvalidModel("its `intermediate_layers_indices` name no layers".into()));
    }
    check_layer_indexes("intermediate_layers_indices", &intermediate_layers, vit.encoder.layers)?;
    let image_token_id = tokenizer.token_to_id(IMAGE_TOKEN).unwrap_or_default() as usize;
    let tower = TowerConfig { vit, max_tiles, intermediate_layers, image_token_id };

    require_square(processor, "size", vit.image_size)?;
    require_values(IMAGE_PROCESSOR, processor, json!({"max_image_tiles": max_tiles}))?;
    let transform = PixelTransform::new(processor, BILINEAR)?;
    let processor = MllamaProcessor { transform, max_edge: *max_edge, tile_size: vit.image_size, max_tiles };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        MllamaTower::load(root, tower, &transform, text_hidden_size)
    }))
}

struct MllamaProcessor {
    transform: PixelTransform,
    max_edge: Option<usize>,
    tile_size: usize,
    max_tiles: usize,
}

/// Which grid of tiles an image has: its place among all grids, counted from 1.
#[derive(Clone, Copy)]
struct AspectRatioId(usize);

impl AspectRatioId {
    fn to_encoder_args(self) -> [usize; 3] {
        [self.0, 0, 0]
    }

    fn of(item: &MultimodalItem) -> Self {
        Self(item.encoder_args[0])
    }
}

impl ImageProcessor for MllamaProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let image = self.transform.limit_edge(image, self.max_edge)?;
        let canvas = pad_to_best_canvas(image, self.tile_size, self.max_tiles, &self.transform)?;
        let grid = Size::of(&canvas).grid(self.tile_size);
        let id = AspectRatioId(1 + Grid::all(self.max_tiles).take_while(|&other| other != grid).count());
        let item = MultimodalItem::with_crops(canvas, RgbImage::default(), id.to_encoder_args(), 1);
        Ok(ProcessedInput::placeholders_only(IMAGE_TOKEN, vec![item]))
    }
}

/// An embedding with a row for each aspect ratio, which holds `rows_per_tile` vectors for every tile.
struct AspectRatioEmbedding {
    embedding: Linear,
    /// The tanh of the stored gate.
    gate: f32,
    output_shape: [usize; 2],
}

impl AspectRatioEmbedding {
    fn load(weights: &Weights, name: &str, config: &TowerConfig, rows_per_tile: usize) -> Result<Self> {
        let rows = config.max_tiles * rows_per_tile;
        let hidden_size = config.vit.hidden_size();
        let num_ids = 1 + Grid::all(config.max_tiles).count();
        Ok(Self {
            embedding: weights.linear(name, rows * hidden_size, num_ids)?,
            gate: weights.scalar("gate")?.tanh(),
            output_shape: [rows, hidden_size],
        })
    }

    fn forward(&self, id: AspectRatioId) -> Tensor<2> {
        (self.embedding.embed(&[id.0 as u32]) * self.gate).reshape(self.output_shape)
    }
}

struct MllamaTower {
    config: TowerConfig,
    patch_embedding: PatchEmbedding,
    class_embedding: Tensor<2>,
    /// Already multiplied by one minus the gate of `tile_position_embedding`.
    position_embedding: Tensor<2>,
    /// A vector for each tile, added before the local transformer.
    pre_tile_embedding: AspectRatioEmbedding,
    /// A vector for each token of each tile.
    tile_position_embedding: AspectRatioEmbedding,
    /// A vector for each tile, added before the global transformer.
    post_tile_embedding: AspectRatioEmbedding,
    pre_norm: Norm,
    post_norm: Norm,
    local_transformer: Encoder,
    global_transformer: Encoder,
    projector: Linear,
    /// The decoder's embedding of [`IMAGE_TOKEN`].
    image_token_embedding: Tensor<2>,
}

impl MllamaTower {
    fn load(
        root: &Weights,
        config: TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let vit = config.vit;
        let hidden_size = vit.hidden_size();
        let tokens_per_tile = vit.patches_per_side().pow(2) + 1;
        let model = root.prefix_containing("gated_positional_embedding.gate", "vision_model");
        let positions = model.at("gated_positional_embedding");
        let tile_position_embedding =
            AspectRatioEmbedding::load(&positions, "tile_embedding", &config, tokens_per_tile)?;
        let position_embedding = positions.dense_matrix("embedding", tokens_per_tile, hidden_size)?;
        let tile_embedding = |name| AspectRatioEmbedding::load(&model.at(name), "embedding", &config, 1);
        let global_layers = model.at("global_transformer.layers").numbered_children();
        let global_layers = global_layers.iter().map(|weights| load_gated_layer(weights, vit));

        let decoder = root.prefix_containing("embed_tokens.weight", "model");
        let image_token_embedding =
            decoder.row("embed_tokens.weight", config.image_token_id, text_hidden_size)?;
        let projector = root.prefix_containing("multi_modal_projector.weight", "model");
        let feature_size = (1 + config.intermediate_layers.len()) * hidden_size;
        Ok(Self {
            patch_embedding: vit.load_patch_embedding(&model.at("patch_embedding"), transform)?,
            class_embedding: model.dense_matrix("class_embedding", 1, hidden_size)?,
            position_embedding: position_embedding * (1.0 - tile_position_embedding.gate),
            pre_tile_embedding: tile_embedding("pre_tile_positional_embedding")?,
            tile_position_embedding,
            post_tile_embedding: tile_embedding("post_tile_positional_embedding")?,
            pre_norm: Norm::layer(&model.at("layernorm_pre"), hidden_size, OUTER_NORM_EPSILON)?,
            post_norm: Norm::layer(&model.at("layernorm_post"), hidden_size, OUTER_NORM_EPSILON)?,
            local_transformer: Encoder::load(
                &model.at("transformer.layers"),
                &EncoderNames::DECODER_STYLE,
                vit.encoder,
            )?,
            global_transformer: Encoder::new(
                &model,
                Heads::multi_head(hidden_size, vit.encoder.heads)?,
                global_layers,
            )?,
            projector: projector.linear("multi_modal_projector", feature_size, text_hidden_size)?,
            image_token_embedding: root.upload(image_token_embedding, text_hidden_size),
            config,
        })
    }

    /// The class token and patches of each tile in turn. Blank tiles make up the number.
    fn embed_tiles(&self, item: &MultimodalItem, backend: &dyn Backend) -> Tensor<2> {
        let tile_size = self.config.vit.image_size;
        let positions = block_order([self.config.vit.patches_per_side(); 2], 1);
        let id = AspectRatioId::of(item);
        let tile_embeddings = self.pre_tile_embedding.forward(id);
        let mut crops = item.image.crops([tile_size; 2]);
        let mut tiles = Vec::new();
        for index in 0..self.config.max_tiles {
            let image = match crops.next() {
                Some(crop) => self.patch_embedding.normalize(&crop),
                None => NormalizedImage { width: tile_size, values: vec![[0.0; 3]; tile_size * tile_size] },
            };
            let patches = self.patch_embedding.embed(&image, &positions, backend)
                + tile_embeddings.clone().narrow(0, index, 1);
            tiles.push(
                Tensor::cat(vec![self.class_embedding.clone(), patches], 0) + self.position_embedding.clone(),
            );
        }
        Tensor::cat(tiles, 0) + self.tile_position_embedding.forward(id)
    }
}

fn load_gated_layer(weights: &Weights, vit: VitConfig) -> Result<EncoderLayer> {
    let layer = EncoderLayer::load(weights, &EncoderNames::DECODER_STYLE, vit.encoder)?;
    Ok(EncoderLayer {
        attention_scale: Some(weights.scalar("gate_attn")?.tanh()),
        feed_forward: Box::new(Scaled(layer.feed_forward, weights.scalar("gate_ffn")?.tanh())),
        ..layer
    })
}

impl Tower for MllamaTower {
    /// Returns the image token's embedding, the features of the image's tiles, and those of the blank tiles if any.
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let TowerConfig { vit, max_tiles, ref intermediate_layers, .. } = self.config;
        let hidden_size = vit.hidden_size();
        let tokens_per_tile = vit.patches_per_side().pow(2) + 1;
        let tile_tokens = max_tiles * tokens_per_tile;
        let image_tokens = Size::of(&item.image).grid(vit.image_size).cells() * tokens_per_tile;
        let x = self.pre_norm.forward(self.embed_tiles(item, backend), backend);

        // Every tile's alignment padding is put last. The image's tokens attend to everything, while blank tiles and
        // padding attend only to the image's tokens.
        let padding_per_tile = tokens_per_tile.next_multiple_of(TILE_ALIGNMENT) - tokens_per_tile;
        let padding_tokens = max_tiles * padding_per_tile;
        let x = Tensor::cat(vec![x, backend.upload(vec![0.0; padding_tokens * hidden_size], hidden_size)], 0);
        let all_tokens = tile_tokens + padding_tokens;
        let mask =
            EncoderMask::Prefixes(&[[image_tokens, all_tokens], [all_tokens - image_tokens, image_tokens]]);
        let mut hidden_states = self.local_transformer.forward_with_hidden_states(
            x,
            (mask, None),
            intermediate_layers,
            backend,
            check_cancelled,
        )?;
        let x = self.post_norm.forward(hidden_states.remove(intermediate_layers.len()), backend);

        let tile_of_each_token = (0..tile_tokens)
            .map(|token| token / tokens_per_tile)
            .chain((0..padding_tokens).map(|token| token / padding_per_tile));
        let x = x + backend
            .gather(&self.post_tile_embedding.forward(AspectRatioId::of(item)), tile_of_each_token);
        let x = self.global_transformer.forward(x, mask, None, backend, check_cancelled)?;

        let intermediate_features = Tensor::stack::<3>(hidden_states, 2).flatten(1, 2);
        let features = Tensor::cat(vec![x, intermediate_features], 1).narrow(0, 0, tile_tokens);
        let features = self.projector.forward(features);
        let mut outputs =
            vec![self.image_token_embedding.clone(), features.clone().narrow(0, 0, image_tokens)];
        if image_tokens < tile_tokens {
            outputs.push(features.narrow(0, image_tokens, tile_tokens - image_tokens));
        }
        Ok(outputs)
    }
}
