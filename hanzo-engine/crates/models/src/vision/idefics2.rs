//! Idefics 2: an image keeps its aspect ratio, and a perceiver resampler reduces SigLIP's patches to a few tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, CrossAttention, FeedForward, GatedMlp, Heads, Norm, Tower};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;

use super::image_processing::{BILINEAR, MAX_SIDE, PixelTransform};
use super::siglip::Siglip;
use super::tiling::Size;
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &PERCEIVER_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Idefics2"],
        keys: &KeySet { read: "size do_image_splitting", ..KeySet::NONE },
    },
    ..VisionArchitecture::new("idefics2", "mistral", PLACEHOLDERS, configure)
};

const IMAGE_TOKEN: &str = "<image>";
/// Comes before and after the placeholders of each item.
const FAKE_IMAGE_TOKEN: &str = "<fake_token_around_image>";
const PLACEHOLDERS: PlaceholderFormat =
    PlaceholderFormat { postprocess: tidy_fake_tokens, ..PlaceholderFormat::new(IMAGE_TOKEN) };

const PERCEIVER_KEYS: KeySet = KeySet {
    section: "perceiver_config",
    read: "hidden_act hidden_size rms_norm_eps resampler_n_latents resampler_depth resampler_n_heads resampler_head_dim
        num_key_value_heads",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct PerceiverConfig {
    hidden_act: String,
    hidden_size: Dimension,
    rms_norm_eps: f32,
    resampler_n_latents: Dimension,
    resampler_depth: Dimension,
    resampler_n_heads: Dimension,
    resampler_head_dim: Dimension,
    num_key_value_heads: Dimension,
}

/// The image processor's `size`.
#[derive(Deserialize)]
struct EdgeLimits {
    shortest_edge: Dimension,
    longest_edge: Dimension,
}

struct TowerConfig {
    vit: VitConfig,
    perceiver: PerceiverConfig,
    num_latents: usize,
    text_activation: Activation,
    text_epsilon: f32,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let vit = VitConfig::new(config, json!({"patch_size": 32}))?;
    let transform = PixelTransform::new(processor, BILINEAR)?;
    let defaults = json!({
        "hidden_act": "silu", "hidden_size": 4096, "rms_norm_eps": 1e-6, "resampler_n_latents": 64,
        "resampler_depth": 3, "resampler_n_heads": 16, "resampler_head_dim": 96, "num_key_value_heads": 4,
    });
    let perceiver: PerceiverConfig = parse(&with_defaults(&config["perceiver_config"], defaults))?;
    let num_latents = perceiver.resampler_n_latents.0.min(MAX_SIDE);

    let limits: EdgeLimits =
        parse(&with_defaults(&processor["size"], json!({"shortest_edge": 378, "longest_edge": 980})))?;
    let longest_edge = limits.longest_edge.0.min(max_edge.unwrap_or(MAX_SIDE)).min(MAX_SIDE);
    let processor = Idefics2Processor {
        transform,
        longest_edge,
        shortest_edge: limits.shortest_edge.0.min(longest_edge).max(vit.patch_size),
        do_image_splitting: processor["do_image_splitting"] == true,
        num_latents,
    };

    let tower = TowerConfig {
        vit,
        perceiver,
        num_latents,
        text_activation: activation(config["text_config"]["hidden_act"].as_str().unwrap_or("silu"))?,
        text_epsilon: config["text_config"]["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Idefics2Tower::load(root, &tower, &transform, text_hidden_size)
    }))
}

struct Idefics2Processor {
    transform: PixelTransform,
    shortest_edge: usize,
    longest_edge: usize,
    /// Whether an image's four quarters come before the whole.
    do_image_splitting: bool,
    num_latents: usize,
}

impl ImageProcessor for Idefics2Processor {
    fn process(&self, image: RgbImage) -> Result<ProcessedInput> {
        let mut items = Vec::new();
        if self.do_image_splitting {
            let halves = |side: usize| [0..(side / 2).max(1), side / 2..side];
            for rows in halves(image.height) {
                for columns in halves(image.width) {
                    items.push(self.item(image.crop(columns, rows.clone()))?);
                }
            }
        }
        items.push(self.item(image)?);
        let one_item = format!("{FAKE_IMAGE_TOKEN}{}", IMAGE_TOKEN.repeat(self.num_latents));
        Ok(ProcessedInput { replacement: one_item.repeat(items.len()) + FAKE_IMAGE_TOKEN, items })
    }
}

impl Idefics2Processor {
    fn item(&self, image: RgbImage) -> Result<MultimodalItem> {
        let mut size = Size::of(&image);
        let longest = self.longest_edge;
        if size.longer_side() > longest {
            let ratio = size.aspect_ratio();
            size = if ratio >= 1.0 {
                Size { width: longest, height: (longest as f64 / ratio) as usize }
            } else {
                Size { width: (longest as f64 * ratio) as usize, height: longest }
            };
        }
        let resized = self.transform.resize(image, size.map(|side| side.max(self.shortest_edge)))?;
        Ok(MultimodalItem::new(resized, 1, self.num_latents))
    }
}

/// Lets neighbouring images share one fake token, and puts a space between a fake token and a word that follows it.
fn tidy_fake_tokens(prompt: String) -> String {
    let prompt = prompt.replace(&FAKE_IMAGE_TOKEN.repeat(2), FAKE_IMAGE_TOKEN);
    let mut pieces = prompt.split(FAKE_IMAGE_TOKEN);
    let mut tidied = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        tidied += FAKE_IMAGE_TOKEN;
        if piece.starts_with(|first: char| !first.is_whitespace() && first != '<') {
            tidied.push(' ');
        }
        tidied += piece;
    }
    tidied
}

struct Idefics2Tower {
    encoder: Siglip,
    modality_projection: GatedMlp,
    /// The resampler's learnt queries, each of which becomes a token.
    latents: Tensor<2>,
    layers: Vec<PerceiverLayer>,
    norm: Norm,
}

struct PerceiverLayer {
    latents_norm: Norm,
    context_norm: Norm,
    post_attention_norm: Norm,
    attention: CrossAttention,
    mlp: GatedMlp,
}

impl Idefics2Tower {
    fn load(
        root: &Weights,
        config: &TowerConfig,
        transform: &PixelTransform,
        hidden_size: usize,
    ) -> Result<Self> {
        let connector = root.prefix_containing("perceiver_resampler.latents", "model.connector");
        let projection = connector.at("modality_projection");
        let resampler = connector.at("perceiver_resampler");
        let perceiver = &config.perceiver;
        // A config that leaves the resampler's hidden size to the decoder's leaves its epsilon to the decoder's too.
        let epsilon =
            if perceiver.hidden_size.0 == hidden_size { perceiver.rms_norm_eps } else { config.text_epsilon };
        let layers = (0..perceiver.resampler_depth.0).map(|index| {
            PerceiverLayer::load(&resampler.at("layers").at(index), perceiver, hidden_size, epsilon)
        });
        let projection_sizes = [config.vit.hidden_size(), projection.rows_of("up_proj.weight")?, hidden_size];
        Ok(Self {
            encoder: Siglip::load(root, config.vit, transform)?,
            modality_projection: GatedMlp::load_with_widths(
                &projection,
                projection_sizes,
                config.text_activation,
            )?,
            latents: resampler.dense_matrix("latents", config.num_latents, hidden_size)?,
            layers: layers.collect::<Result<_>>()?,
            norm: Norm::rms(&resampler.at("norm"), hidden_size, epsilon)?,
        })
    }
}

impl Tower for Idefics2Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let patches = self.encoder.forward_any_shape(&item.image, backend, check_cancelled)?;
        let context = self.modality_projection.forward(patches, backend)?;
        let mut latents = self.latents.clone();
        for layer in &self.layers {
            latents = layer.forward(latents, context.clone(), backend)?;
        }
        Ok(vec![self.norm.forward(latents, backend)])
    }
}

impl PerceiverLayer {
    fn load(weights: &Weights, config: &PerceiverConfig, hidden_size: usize, epsilon: f32) -> Result<Self> {
        let heads = Heads::new(
            config.resampler_n_heads.0,
            config.num_key_value_heads.0,
            config.resampler_head_dim.0,
        )?;
        let norm = |name| Norm::rms(&weights.at(name), hidden_size, epsilon);
        Ok(Self {
            latents_norm: norm("input_latents_norm")?,
            context_norm: norm("input_context_norm")?,
            post_attention_norm: norm("post_attention_layernorm")?,
            attention: CrossAttention::load(&weights.at("self_attn"), [hidden_size; 2], heads)?,
            mlp: GatedMlp::load(
                &weights.at("mlp"),
                hidden_size,
                4 * hidden_size,
                activation(&config.hidden_act)?,
            )?,
        })
    }

    /// The latents attend to the image's patches and to each other.
    fn forward(&self, x: Tensor<2>, context: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let queries = self.latents_norm.forward(x.clone(), backend);
        let attended = Tensor::cat(vec![self.context_norm.forward(context, backend), queries.clone()], 0);
        let kv = self.attention.compute_kv(attended, backend)?;
        let x = x + self.attention.forward(queries, &[kv], backend);
        Ok(self.mlp.forward(self.post_attention_norm.forward(x.clone(), backend), backend)? + x)
    }
}
