//! MiniCPM-O 2.6: a small copy of an image, and then its slices, are each read by a few learnt tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_layers::weights::{Linear, RowSlice};
use hanzo_engine_layers::{CancelCheck, Norm, Tower, block_order, head_dim, inverse_frequencies, transposed};
use serde_json::json;

use super::canvas::{grids, most_crops};
use super::clip::VitShape;
use super::pixels::{MAX_SIDE, PixelTransform, refuse_sliver};
use super::siglip::Siglip;
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture};
use crate::config::with_defaults;
use crate::names::{NameTable, replace_in_names};

const PLACEHOLDER: &str = "<unk>";
const NUMBER: &str = "<image_id>";
const MARKUP: PlaceholderFormat = PlaceholderFormat {
    marker: "(<image>./</image>)",
    placeholder: PLACEHOLDER,
    inline_suffix: Some("\n"),
    postprocess: tidy,
};
const NAMES: &NameTable =
    &[("llm.", ""), ("in_proj_", "in_proj."), ("resampler.proj", "resampler.projection")];
const HEAD_DIM: usize = 128;
const EPSILON: f32 = 1e-6;

pub(crate) const ARCHITECTURE: VisionArchitecture = VisionArchitecture {
    adapt_tensors: |mut tensors| {
        tensors.retain(|name, _| ["llm.", "vpm.", "resampler."].iter().any(|part| name.starts_with(part)));
        replace_in_names(tensors, NAMES)
    },
    ..VisionArchitecture::new("minicpmo", "qwen2", MARKUP, configure)
};

struct MiniCpm {
    encoder: Siglip,
    widening: Option<Linear>,
    /// Of the queries, of the patches, and of the result.
    norms: [Norm; 3],
    queries: Tensor<2>,
    qkv: [Linear; 3],
    output: Linear,
    projection: Linear,
    head_dim: usize,
    cache_type: CacheType,
}

/// Numbers the images.
fn tidy(prompt: String) -> String {
    let numbered = |(index, piece): (usize, &str)| {
        if index == 0 { piece.to_owned() } else { format!("{NUMBER}{}{piece}", index - 1) }
    };
    prompt.split(NUMBER).enumerate().map(numbered).collect()
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let mut shape = VitShape::new(config, json!({}))?;
    shape.encoder.layers -= usize::from(config["drop_vision_last_layer"] == true);
    let pixels = PixelTransform::new(
        &with_defaults(
            &json!({"image_mean": processor["norm_mean"], "image_std": processor["norm_std"]}),
            json!({}),
        ),
        3,
    )?;
    let size = |stated: &serde_json::Value, usual: u64| {
        stated.as_u64().unwrap_or(usual).clamp(1, MAX_SIDE as u64) as usize
    };
    let (side, tokens) = (size(&processor["scale_resolution"], 448), size(&config["query_num"], 64));
    let (most, max_edge) = (most_crops(&processor["max_slice_nums"], 9)?, *max_edge);
    let number =
        if processor["use_image_id"] == false { String::new() } else { format!("{NUMBER}</image_id>") };
    // The size in whole patches that has this shape, and about the area of the square.
    let resized = move |[width, height]: [usize; 2]| {
        let ratio = width as f64 / height as f64;
        let height = (side as f64 / ratio.sqrt()).floor();
        [(height * ratio).floor(), height].map(|len| multiples(len, shape.patch) * shape.patch)
    };
    Ok(Configured {
        processor: Box::new(move |picture| {
            refuse_sliver(&picture)?;
            let (picture, run) = (pixels.within(picture, max_edge)?, PLACEHOLDER.repeat(tokens));
            let (own, mut text) = ([picture.width, picture.height], format!("{number}<image>{run}</image>"));
            let [width, height] = resized(own);
            let mut parts = vec![pixels.resize(picture.clone(), width, height)?];
            if let Some(grid @ [columns, rows]) = grid(&picture, side, most) {
                let slice = resized([0, 1].map(|axis| multiples(own[axis] as f64, grid[axis])));
                parts.extend(pixels.resize(picture, columns * slice[0], rows * slice[1])?.crops(slice));
                text += &vec![format!("<slice>{run}</slice>").repeat(columns); rows].join("\n");
            }
            Ok(ProcessedInput {
                replacement: text,
                items: parts.into_iter().map(|part| MultimodalItem::new(part, 1, tokens)).collect(),
            })
        }),
        load_tower: Box::new(move |root, width| {
            let model = root.at("resampler");
            let norm = |name| Norm::layer(&model.at(name), width, EPSILON);
            let [queries, keys, values] =
                RowSlice::split("attn.in_proj", 1, [width; 3]).map(|part| model.linear_slices(width, [part]));
            let widening = (shape.encoder.hidden_size != width)
                .then(|| model.linear("kv_proj", shape.encoder.hidden_size, width));
            Ok(Box::new(MiniCpm {
                encoder: Siglip::load(root, shape, &pixels)?,
                widening: widening.transpose()?,
                norms: [norm("ln_q")?, norm("ln_kv")?, norm("ln_post")?],
                queries: model.dense_matrix("query", tokens, width)?,
                qkv: [queries?, keys?, values?],
                output: model.linear("attn.out_proj", width, width)?,
                projection: model.linear_with_bias(
                    &transposed(&model.values("projection", &[width; 2])?, width),
                    width,
                    None,
                )?,
                head_dim: head_dim(width, (width / HEAD_DIM).max(1))?,
                cache_type: model.scratch_cache_type(),
            }))
        }),
    })
}

/// How many times `step` goes into `len`, to the nearest and at least once.
fn multiples(len: f64, step: usize) -> usize {
    ((len / step as f64).round_ties_even() as usize).max(1)
}

/// The slices across and down: about as many as the picture's area has squares, in the shape nearest to its own.
fn grid(picture: &RgbImage, side: usize, most: usize) -> Option<[usize; 2]> {
    let squares = (picture.width * picture.height).div_ceil(side * side).min(most);
    let is_near = |[columns, rows]: &[usize; 2]| {
        squares > 1 && columns * rows > 1 && (columns * rows).abs_diff(squares) <= 1
    };
    let rank = |&[columns, rows]: &[usize; 2]| {
        let distance =
            (picture.width as f64 / picture.height as f64).ln() - (columns as f64 / rows as f64).ln();
        (distance.abs().to_bits(), columns * rows)
    };
    grids(most).filter(is_near).min_by_key(rank)
}

impl Tower for MiniCpm {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let ([of_queries, of_patches, of_result], [queries, keys, values]) = (&self.norms, &self.qkv);
        let x = self.encoder.forward_any(&tile.image, backend, still_wanted)?;
        let x = of_patches.forward(self.widening.iter().fold(x, |x, layer| layer.forward(x)), backend);

        let (grid, [_, width]) = (
            [tile.image.height, tile.image.width].map(|len| len / self.encoder.patches.patch_size),
            x.dims(),
        );
        let (frequencies, mut waves) = (inverse_frequencies(1e4, width / 4), Vec::new());
        for at in block_order(grid, 1).into_iter().flat_map(|[row, column]| [column, row]) {
            for function in [f32::sin, f32::cos] {
                waves.extend(frequencies.iter().map(|frequency| function(at as f32 * frequency)));
            }
        }
        let seen = [keys.forward(x.clone() + backend.upload(waves, width)), values.forward(x)];
        let queries = queries.forward(of_queries.forward(self.queries.clone(), backend));
        let heads = CrossAttentionKv::new(backend, self.cache_type, self.head_dim, seen)?
            .attend(queries, AttentionParams::for_head_dim(self.head_dim));
        Ok(vec![self.projection.forward(of_result.forward(self.output.forward(heads), backend))])
    }
}
