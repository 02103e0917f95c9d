//! Mistral 3, with Pixtral's encoder: an image keeps its aspect ratio, and a text token ends each row of its tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderConfig, EncoderLayer, EncoderMask, FeedForward, GatedMlp, Heads, Mlp, Norm,
    PatchEmbedding, Tower, axial_rope_table, block_order, inverse_frequencies,
};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::image_processing::{BICUBIC, MAX_SIDE, PixelTransform};
use super::keys::VISION_CONFIG;
use super::mmproj::MmprojMapping;
use super::tiling::Size;
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::config::activation;
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::names::NameTable;
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Pixtral"],
        // transformers overrides the image processor's `patch_size` with the model's.
        keys: &KeySet { read: "size", harmless: "patch_size", ..KeySet::NONE },
    },
    mmproj: Some(MmprojMapping {
        // Converters write Mistral as Llama.
        other_decoders: &["llama", "ministral3", "mistral4"],
        // Pixtral 12B has the same projector type, but merges no patches.
        required_tensor: Some("mm.patch_merger.weight"),
        interleaves_rope: true,
        ..MmprojMapping::new("pixtral", &[GGUF_TENSORS])
    }),
    ..VisionArchitecture::new("mistral3", "mistral", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

const IMAGE_TOKEN: &str = "[IMG]";
const BREAK_TOKEN: &str = "[IMG_BREAK]";
const END_TOKEN: &str = "[IMG_END]";
const ENCODER_EPSILON: f32 = 1e-5;

const KEYS: KeySet = KeySet {
    read: "projector_hidden_act spatial_merge_size vision_feature_layer",
    harmless: "multimodal_projector_bias",
    ..KeySet::NONE
};
const VISION_KEYS: KeySet =
    KeySet { read: "rope_theta rope_parameters", harmless: "head_dim", ..VISION_CONFIG };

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

#[derive(Clone, Copy)]
struct TowerConfig {
    vit: VitConfig,
    rope_theta: f32,
    /// The side of the square of patches that becomes one token.
    merge_size: usize,
    projector_activation: Activation,
    text_epsilon: f32,
    break_token_id: usize,
}

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 1024, "hidden_act": "gelu",
    });
    let vit = VitConfig::new(config, defaults)?.with_feature_layer(&config["vision_feature_layer"], -1)?;
    let Some(break_token_id) = tokenizer.token_to_id(BREAK_TOKEN) else {
        return Err(Error::InvalidModel(format!("its tokenizer lacks `{BREAK_TOKEN}`")));
    };
    let tower = TowerConfig {
        vit,
        rope_theta: vit::rope_theta(&config["vision_config"]),
        merge_size: config["spatial_merge_size"].as_u64().unwrap_or(2).clamp(1, 16) as usize,
        projector_activation: activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?,
        text_epsilon: config["text_config"]["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32,
        break_token_id: break_token_id as usize,
    };

    let transform = PixelTransform::with_clip_defaults(processor, BICUBIC)?;
    let longest_edge =
        processor["size"]["longest_edge"].as_u64().map_or(vit.image_size, |edge| edge as usize);
    let processor = PixtralProcessor {
        transform,
        longest_edge: longest_edge.min(max_edge.unwrap_or(MAX_SIDE)).clamp(1, MAX_SIDE),
        token_size: tower.merge_size * vit.patch_size,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Mistral3Tower::load(root, tower, &transform, text_hidden_size)
    }))
}

struct PixtralProcessor {
    transform: PixelTransform,
    longest_edge: usize,
    /// The side of the square of pixels that becomes one token.
    token_size: usize,
}

impl ImageProcessor for PixtralProcessor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let original = Size::of(&image);
        let shrink = (original.longer_side() as f64 / self.longest_edge as f64).max(1.0);
        let size =
            original.map(|side| ((side as f64 / shrink) as usize).max(1).next_multiple_of(self.token_size));
        let grid = size.grid(self.token_size);
        // The break tokens between the rows are part of the item, so the tower supplies their embedding.
        let num_tokens = grid.rows * (grid.columns + 1) - 1;
        let resized = self.transform.resize(image, size)?;
        Ok(ProcessedInput {
            replacement: vec![IMAGE_TOKEN.repeat(grid.columns); grid.rows].join(BREAK_TOKEN) + END_TOKEN,
            items: vec![MultimodalItem::with_crops(resized, RgbImage::default(), [0; 3], num_tokens)],
        })
    }
}

struct Mistral3Tower {
    config: TowerConfig,
    patch_embedding: PatchEmbedding,
    pre_norm: Norm,
    encoder: Encoder,
    projector_norm: Norm,
    patch_merger: Linear,
    projector: Mlp,
    /// The decoder's embedding of [`BREAK_TOKEN`].
    break_embedding: Tensor<2>,
}

impl Mistral3Tower {
    fn load(
        root: &Weights,
        config: TowerConfig,
        transform: &PixelTransform,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let vit = config.vit;
        let hidden_size = vit.hidden_size();
        let model = root.prefix_containing("patch_conv.weight", "vision_tower");
        let projector = root.prefix_containing("linear_1.weight", "multi_modal_projector");
        let decoder = root.prefix_containing("embed_tokens.weight", "model");
        let break_embedding = decoder.row("embed_tokens.weight", config.break_token_id, text_hidden_size)?;
        let layers = (0..vit.encoder.layers)
            .map(|index| load_layer(&model.at("transformer.layers").at(index), vit.encoder));
        let merged_size = hidden_size * config.merge_size.pow(2);
        let projector_sizes = [hidden_size, text_hidden_size, text_hidden_size];
        Ok(Self {
            config,
            patch_embedding: vit.load_patch_embedding(&model.at("patch_conv"), transform)?,
            pre_norm: Norm::rms(&model.at("ln_pre"), hidden_size, ENCODER_EPSILON)?,
            encoder: Encoder::new(&model, Heads::multi_head(hidden_size, vit.encoder.heads)?, layers)?,
            projector_norm: Norm::rms(&projector.at("norm"), hidden_size, config.text_epsilon)?,
            patch_merger: projector.linear("patch_merger.merging_layer", merged_size, hidden_size)?,
            projector: Mlp::load(
                &projector,
                ["linear_1", "linear_2"],
                projector_sizes,
                config.projector_activation,
            )?,
            break_embedding: root.upload(break_embedding, text_hidden_size),
        })
    }
}

fn load_layer(weights: &Weights, config: EncoderConfig) -> Result<EncoderLayer> {
    let EncoderConfig { hidden_size, intermediate_size, activation, .. } = config;
    let attention = weights.at("attention");
    Ok(EncoderLayer {
        attention_norm: Norm::rms(&weights.at("attention_norm"), hidden_size, ENCODER_EPSILON)?,
        qkv: attention
            .linears(hidden_size, ["q_proj", "k_proj", "v_proj"].map(|name| (name, hidden_size)))?,
        output: attention.linear("o_proj", hidden_size, hidden_size)?,
        attention_scale: None,
        feed_forward_norm: Norm::rms(&weights.at("ffn_norm"), hidden_size, ENCODER_EPSILON)?,
        feed_forward: Box::new(GatedMlp::load(
            &weights.at("feed_forward"),
            hidden_size,
            intermediate_size,
            activation,
        )?),
    })
}

impl Tower for Mistral3Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let TowerConfig { vit, merge_size, rope_theta, .. } = self.config;
        let grid = Size::of(&item.image).grid(vit.patch_size * merge_size);
        let positions = block_order(grid.into(), merge_size);
        let image = self.patch_embedding.normalize(&item.image);
        let x = self.pre_norm.forward(self.patch_embedding.embed(&image, &positions, backend), backend);

        // Rows take the even frequencies, and columns the odd ones.
        let frequencies = inverse_frequencies(rope_theta, self.encoder.heads.head_dim / 2);
        let row_frequencies = Vec::from_iter(frequencies.iter().copied().step_by(2));
        let column_frequencies = Vec::from_iter(frequencies.iter().copied().skip(1).step_by(2));
        let rope_table = axial_rope_table(positions, [&row_frequencies, &column_frequencies], backend);
        let x = self.encoder.forward(x, EncoderMask::Full, Some(&rope_table), backend, check_cancelled)?;
        let x = self.projector_norm.forward(x, backend);

        // The merger takes a token's patches channel by channel.
        let merged = x
            .reshape([grid.cells(), merge_size * merge_size, vit.hidden_size()])
            .swap_dims(1, 2)
            .flatten(1, 2);
        let tokens = self.projector.forward(self.patch_merger.forward(merged), backend)?;

        let embeddings = Tensor::cat(vec![tokens, self.break_embedding.clone()], 0);
        let break_index = grid.cells();
        let row_indexes = |row: usize| (row * grid.columns..(row + 1) * grid.columns).chain([break_index]);
        let indexes = (0..grid.rows).flat_map(row_indexes).take(item.num_tokens());
        Ok(vec![backend.gather(&embeddings, indexes)])
    }
}
