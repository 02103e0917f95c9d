//! Idefics 2: an image keeps its shape, and a few learnt tokens read its patches.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CancelCheck, CrossAttention, FeedForward, GatedMlp, Heads, Norm, Tower};
use serde::Deserialize;
use serde_json::json;

use super::clip::VitShape;
use super::pixels::{MAX_SIDE, PixelTransform};
use super::siglip::Siglip;
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture};
use crate::config::{Dimension, activation, parse, with_defaults};

const PLACEHOLDER: &str = "<image>";
const FENCE: &str = "<fake_token_around_image>";

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture::new(
    "idefics2",
    "mistral",
    PlaceholderFormat { postprocess: tidy, ..PlaceholderFormat::new(PLACEHOLDER) },
    configure,
);

#[derive(Deserialize)]
struct Config {
    hidden_act: String,
    hidden_size: Dimension,
    rms_norm_eps: f32,
    resampler_n_latents: Dimension,
    resampler_depth: Dimension,
    resampler_n_heads: Dimension,
    resampler_head_dim: Dimension,
    num_key_value_heads: Dimension,
}

#[derive(Deserialize)]
struct Edges {
    shortest_edge: Dimension,
    longest_edge: Dimension,
}

struct Idefics2 {
    encoder: Siglip,
    projection: GatedMlp,
    latents: Tensor<2>,
    layers: Vec<Layer>,
    norm: Norm,
}

struct Layer {
    /// Of the latents, of the patches, and before the feed-forward block.
    norms: [Norm; 3],
    attention: CrossAttention,
    feed_forward: GatedMlp,
}

/// Neighbouring images share a fence, and a word after one is given a space.
fn tidy(prompt: String) -> String {
    let prompt = prompt.replace(&FENCE.repeat(2), FENCE);
    let spaced = |(index, piece): (usize, &str)| match index > 0
        && piece.starts_with(|first: char| !first.is_whitespace() && first != '<')
    {
        true => format!(" {piece}"),
        false => piece.to_owned(),
    };
    prompt.split(FENCE).enumerate().map(spaced).collect::<Vec<_>>().join(FENCE)
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let (shape, pixels) =
        (VitShape::new(config, json!({"patch_size": 32}))?, PixelTransform::new(processor, 2)?);
    let defaults = json!({
        "hidden_act": "silu", "hidden_size": 4096, "rms_norm_eps": 1e-6, "resampler_n_latents": 64,
        "resampler_depth": 3, "resampler_n_heads": 16, "resampler_head_dim": 96, "num_key_value_heads": 4,
    });
    let own: Config = parse(&with_defaults(&config["perceiver_config"], defaults))?;
    let edges: Edges =
        parse(&with_defaults(&processor["size"], json!({"shortest_edge": 378, "longest_edge": 980})))?;
    let longest = edges.longest_edge.0.min(max_edge.unwrap_or(MAX_SIDE)).min(MAX_SIDE);
    let shortest = edges.shortest_edge.0.min(longest).max(shape.patch);
    let (splits, tokens) = (processor["do_image_splitting"] == true, own.resampler_n_latents.0.min(MAX_SIDE));
    let between = activation(config["text_config"]["hidden_act"].as_str().unwrap_or("silu"))?;
    let text_epsilon = config["text_config"]["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32;
    let tile = move |part: RgbImage| {
        let ratio = part.width as f64 / part.height as f64;
        let [width, height] = match part.width.max(part.height) > longest {
            true if ratio >= 1.0 => [longest, (longest as f64 / ratio) as usize],
            true => [(longest as f64 * ratio) as usize, longest],
            false => [part.width, part.height],
        };
        Ok(MultimodalItem::new(pixels.resize(part, width.max(shortest), height.max(shortest))?, 1, tokens))
    };
    Ok(Configured {
        processor: Box::new(move |picture| {
            let [columns, rows] =
                [picture.width, picture.height].map(|len| [0..(len / 2).max(1), len / 2..len]);
            let quarters = (0..4)
                .filter(|_| splits)
                .map(|at| tile(picture.crop(columns[at % 2].clone(), rows[at / 2].clone())));
            let mut tiles = quarters.collect::<Result<Vec<_>>>()?;
            tiles.push(tile(picture)?);
            Ok(ProcessedInput {
                replacement: format!("{FENCE}{}", PLACEHOLDER.repeat(tokens)).repeat(tiles.len()) + FENCE,
                items: tiles,
            })
        }),
        load_tower: Box::new(move |root, width| {
            let connector = root.prefix_containing("perceiver_resampler.latents", "model.connector");
            let (projection, resampler) =
                (connector.at("modality_projection"), connector.at("perceiver_resampler"));
            // A config that leaves the resampler's width to its decoder leaves this too.
            let epsilon = if own.hidden_size.0 == width { own.rms_norm_eps } else { text_epsilon };
            let heads =
                Heads::new(own.resampler_n_heads.0, own.num_key_value_heads.0, own.resampler_head_dim.0)?;
            let layer = |index| {
                Layer::load(
                    &resampler.at("layers").at(index),
                    width,
                    heads,
                    activation(&own.hidden_act)?,
                    epsilon,
                )
            };
            let widths = [shape.encoder.hidden_size, projection.rows_of("up_proj.weight")?, width];
            Ok(Box::new(Idefics2 {
                encoder: Siglip::load(root, shape, &pixels)?,
                projection: GatedMlp::load_with_widths(&projection, widths, between)?,
                latents: resampler.dense_matrix("latents", tokens, width)?,
                layers: (0..own.resampler_depth.0).map(layer).collect::<Result<_>>()?,
                norm: Norm::rms(&resampler.at("norm"), width, epsilon)?,
            }))
        }),
    })
}

impl Layer {
    fn load(
        weights: &Weights,
        width: usize,
        heads: Heads,
        activation: Activation,
        epsilon: f32,
    ) -> Result<Self> {
        let norm = |name| Norm::rms(&weights.at(name), width, epsilon);
        Ok(Self {
            norms: [
                norm("input_latents_norm")?,
                norm("input_context_norm")?,
                norm("post_attention_layernorm")?,
            ],
            attention: CrossAttention::load(&weights.at("self_attn"), [width; 2], heads)?,
            feed_forward: GatedMlp::load(&weights.at("mlp"), width, 4 * width, activation)?,
        })
    }
}

impl Tower for Idefics2 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let patches = self
            .projection
            .forward(self.encoder.forward_any(&tile.image, backend, still_wanted)?, backend)?;
        let mut x = self.latents.clone();
        for Layer { norms: [of_latents, of_patches, before_feeding], attention, feed_forward } in &self.layers
        {
            let latents = of_latents.forward(x.clone(), backend);
            let seen = Tensor::cat(vec![of_patches.forward(patches.clone(), backend), latents.clone()], 0);
            x = x + attention.forward(latents, &[attention.compute_kv(seen, backend)?], backend);
            x = feed_forward.forward(before_feeding.forward(x.clone(), backend), backend)? + x;
        }
        Ok(vec![self.norm.forward(x, backend)])
    }
}
