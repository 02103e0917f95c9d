//! Idefics 2: an image keeps its shape, and a few learnt tokens read its patches.

use burn::tensor::Tensor;
use hanzo_engine_kernels::Activation;
use serde::Deserialize;
use serde_json::json;

use super::clip::Shape;
use super::pixels::{MAX_SIDE, Pixels};
use super::siglip::Siglip;
use super::{Architecture, Configured, Cut, Markup, Settings};
use crate::Result;
use crate::backend::Backend;
use crate::models::config::{Size, activation, parse, with_defaults};
use crate::nn::{CrossAttention, FeedForward, GatedMlp, Heads, Norm, StillWanted, Tower};
use crate::picture::{Picture, Tile};
use crate::weights::Weights;

const PLACEHOLDER: &str = "<image>";
const FENCE: &str = "<fake_token_around_image>";

pub(super) const ARCHITECTURE: Architecture =
    Architecture::new("idefics2", "mistral", Markup { tidy, ..Markup::of(PLACEHOLDER) }, configure);

#[derive(Deserialize)]
struct Config {
    hidden_act: String,
    hidden_size: Size,
    rms_norm_eps: f32,
    resampler_n_latents: Size,
    resampler_depth: Size,
    resampler_n_heads: Size,
    resampler_head_dim: Size,
    num_key_value_heads: Size,
}

#[derive(Deserialize)]
struct Edges {
    shortest_edge: Size,
    longest_edge: Size,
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

fn configure(Settings { config, processor, max_edge, .. }: &Settings) -> Result<Configured> {
    let (shape, pixels) = (Shape::new(config, json!({"patch_size": 32}))?, Pixels::new(processor, 2)?);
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
    let tile = move |part: Picture| {
        let ratio = part.width as f64 / part.height as f64;
        let [width, height] = match part.width.max(part.height) > longest {
            true if ratio >= 1.0 => [longest, (longest as f64 / ratio) as usize],
            true => [(longest as f64 * ratio) as usize, longest],
            false => [part.width, part.height],
        };
        Ok(Tile::new(pixels.resize(part, width.max(shortest), height.max(shortest))?, 1, tokens))
    };
    Ok(Configured {
        cut: Box::new(move |picture| {
            let [columns, rows] =
                [picture.width, picture.height].map(|len| [0..(len / 2).max(1), len / 2..len]);
            let quarters = (0..4)
                .filter(|_| splits)
                .map(|at| tile(picture.crop(columns[at % 2].clone(), rows[at / 2].clone())));
            let mut tiles = quarters.collect::<Result<Vec<_>>>()?;
            tiles.push(tile(picture)?);
            Ok(Cut {
                text: format!("{FENCE}{}", PLACEHOLDER.repeat(tokens)).repeat(tiles.len()) + FENCE,
                tiles,
            })
        }),
        assemble: Box::new(move |root, width| {
            let connector = root.holding("perceiver_resampler.latents", "model.connector");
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
            let widths = [shape.encoder.width, projection.rows_of("up_proj.weight")?, width];
            Ok(Box::new(Idefics2 {
                encoder: Siglip::load(root, shape, &pixels)?,
                projection: GatedMlp::between(&projection, widths, between)?,
                latents: resampler.table("latents", tokens, width)?,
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
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let patches = self
            .projection
            .forward(self.encoder.forward_any(&tile.picture, backend, still_wanted)?, backend)?;
        let mut x = self.latents.clone();
        for Layer { norms: [of_latents, of_patches, before_feeding], attention, feed_forward } in &self.layers
        {
            let latents = of_latents.forward(x.clone(), backend);
            let seen = Tensor::cat(vec![of_patches.forward(patches.clone(), backend), latents.clone()], 0);
            x = x + attention.forward(latents, &[attention.remember(seen, backend)?], backend);
            x = feed_forward.forward(before_feeding.forward(x.clone(), backend), backend)? + x;
        }
        Ok(vec![self.norm.forward(x, backend)])
    }
}
