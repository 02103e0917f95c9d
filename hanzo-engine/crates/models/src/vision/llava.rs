//! LLaVA, which sees the middle of an image, and LLaVA Next, which sees a small copy and then all of it in crops.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use serde_json::json;

use super::canvas::{Crops, fitted, scale_to_fit};
use super::clip::{Clip, VitShape};
use super::pixels::{MAX_SIDE, PixelTransform, refuse_max_edge, refuse_sliver};
use super::{
    Configured, ImageProcessor, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture,
};
use crate::config::{activation, parse};

const MARKUP: PlaceholderFormat = PlaceholderFormat::new("<image>");

pub(crate) const LLAVA: VisionArchitecture =
    VisionArchitecture::new("llava", "llama", MARKUP, |settings| configure(settings, false));
pub(crate) const LLAVA_NEXT: VisionArchitecture =
    VisionArchitecture::new("llava_next", "llama", MARKUP, |settings| configure(settings, true));

struct Llava {
    encoder: Clip,
    shape: VitShape,
    projection: Mlp,
    /// Ends each line of LLaVA Next's tokens.
    newline: Option<Tensor<2>>,
}

fn configure(settings: &MultimodalConfig, is_next: bool) -> Result<Configured> {
    let config = &settings.config;
    let is_usual = |value: &serde_json::Value, usual: &str| value.is_null() || value == usual;
    if !is_usual(&config["vision_config"]["model_type"], "clip_vision_model")
        || !is_usual(&config["vision_feature_select_strategy"], "default")
    {
        return Err(Error::Unsupported(
            "LLaVA is supported only with CLIP's patches as its image features".into(),
        ));
    }
    let shape = VitShape::of_clip(config, json!({}))?.up_to(&config["vision_feature_layer"], -2)?;
    let (pixels, between) = (
        PixelTransform::like_clip(&settings.processor, 3)?,
        activation(config["projector_hidden_act"].as_str().unwrap_or("gelu"))?,
    );
    Ok(Configured {
        processor: if is_next { into_crops } else { to_middle }(settings, shape, pixels)?,
        load_tower: Box::new(move |root, width| {
            let (projector, widths) = (
                root.prefix_containing("linear_1.weight", "multi_modal_projector"),
                [shape.encoder.hidden_size, width, width],
            );
            let newline = is_next.then(|| {
                root.prefix_containing("image_newline", "model").dense_matrix("image_newline", 1, width)
            });
            Ok(Box::new(Llava {
                encoder: Clip::load(root, shape, &pixels)?,
                shape,
                projection: Mlp::load(&projector, ["linear_1", "linear_2"], widths, between)?,
                newline: newline.transpose()?,
            }))
        }),
    })
}

fn to_middle(settings: &MultimodalConfig, shape: VitShape, pixels: PixelTransform) -> Result<ImageProcessor> {
    refuse_max_edge(settings.max_edge)?;
    let (side, pads) = (shape.image, settings.processor["do_pad"] == true);
    let shortest = settings.processor["size"]["shortest_edge"]
        .as_u64()
        .map_or(side, |edge| (edge as usize).clamp(side, 2 * side));
    Ok(Box::new(move |mut picture| {
        refuse_sliver(&picture)?;
        if pads {
            picture = pixels.within(picture, Some(MAX_SIDE))?;
            picture = picture.centred([picture.width.max(picture.height); 2], pixels.mean);
        }
        let [width, height] =
            [picture.width, picture.height].map(|len| len * shortest / picture.width.min(picture.height));
        let [columns, rows] = [width, height].map(|len| (len - side) / 2..(len - side) / 2 + side);
        let middle = pixels.resize(picture, width, height)?.crop(columns, rows);
        Ok(ProcessedInput::placeholders_only(
            &MARKUP,
            vec![MultimodalItem::new(middle, shape.side(), shape.side())],
        ))
    }))
}

fn into_crops(
    settings: &MultimodalConfig,
    shape: VitShape,
    pixels: PixelTransform,
) -> Result<ImageProcessor> {
    let (side, max_edge) = (shape.image, settings.max_edge);
    let canvases: Vec<[usize; 2]> = match &settings.config["image_grid_pinpoints"] {
        serde_json::Value::Null => {
            [[1, 2], [2, 1], [2, 2], [3, 1], [1, 3]].map(|grid| grid.map(|len| len * side)).into()
        }
        stated => parse(stated)?,
    };
    if canvases.is_empty()
        || canvases
            .as_flattened()
            .iter()
            .any(|len| !(1..=MAX_SIDE).contains(len) || !len.is_multiple_of(side))
    {
        return Err(Error::InvalidModel(format!(
            "its `image_grid_pinpoints` must be multiples of {side}, up to {MAX_SIDE}"
        )));
    }
    Ok(Box::new(move |picture| {
        let picture = pixels.within(picture, max_edge)?;
        // The canvas that keeps the most of the picture's pixels, and then the smallest.
        let rank = |&&[height, width]: &&[usize; 2]| {
            let kept = [picture.width, picture.height]
                .map(|len| (len as f64 * scale_to_fit(&picture, [width, height])) as usize);
            ((picture.width * picture.height).saturating_sub(kept[0] * kept[1]), width * height)
        };
        let [height, width] = *canvases.iter().min_by_key(rank).unwrap_or(&canvases[0]);
        let [columns, rows] = [width, height].map(|len| len / side * shape.side());
        // The lines and columns of tokens that are only padding are left out.
        let shown = fitted(&picture, [columns, rows], |len| (len + 1e-7).floor());
        let (left, top) = ((columns - shown[0]) / 2, (rows - shown[1]) / 2);
        let tokens = shape.side().pow(2) + (rows - 2 * top) * (columns - 2 * left + 1);
        let [own_width, own_height] = fitted(&picture, [width, height], f64::ceil);
        let canvas = pixels.resize(picture.clone(), own_width, own_height)?.centred([width, height], [0; 3]);
        Ok(ProcessedInput::placeholders_only(
            &MARKUP,
            vec![MultimodalItem::with_crops(
                canvas,
                pixels.resize(picture, side, side)?,
                [left, top, 0],
                tokens,
            )],
        ))
    }))
}

impl Tower for Llava {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let encode = |crop: &RgbImage| {
            self.projection.forward(
                self.encoder.forward(&self.encoder.patches.normalize(crop), 1, backend, still_wanted)?,
                backend,
            )
        };
        let Some(newline) = &self.newline else { return Ok(vec![encode(&tile.image)?]) };
        let crops = tile.image.crops([self.shape.image; 2]).map(|crop| encode(&crop));
        let table =
            [Ok(newline.clone()), encode(&tile.thumbnail)].into_iter().chain(crops).collect::<Result<_>>()?;

        let (side, [left, top, _]) = (self.shape.side(), tile.encoder_args);
        let [across, down] = [tile.image.width, tile.image.height].map(|len| len / self.shape.image);
        let lines = Crops { first: 1 + side * side, across, side }.lines(
            top..down * side - top,
            left..across * side - left,
            0,
        );
        Ok(vec![backend.gather(&Tensor::cat(table, 0), (1..=side * side).chain(lines))])
    }
}
