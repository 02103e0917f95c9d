//! Phi 3 Vision: an image is enlarged to fill its crops, which are followed by a small copy of the whole.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::{CancelCheck, FeedForward, Mlp, Tower};
use serde_json::json;

use super::canvas::{Crops, most_crops};
use super::clip::{Clip, VitShape};
use super::pixels::{PixelTransform, refuse_max_edge};
use super::{Configured, MultimodalConfig, PlaceholderFormat, ProcessedInput, VisionArchitecture};

const MARKUP: PlaceholderFormat =
    PlaceholderFormat { inline_suffix: Some("\n"), ..PlaceholderFormat::new("<|image|>") };
const BLOCK: usize = 2;

pub(crate) const ARCHITECTURE: VisionArchitecture =
    VisionArchitecture::new("phi3_v", "phi3", MARKUP, configure);

struct Phi3 {
    encoder: Clip,
    shape: VitShape,
    /// What ends each line, and what comes before the small copy.
    separators: [Tensor<2>; 2],
    projection: Mlp,
}

fn configure(
    MultimodalConfig { config, processor, max_edge, tokenizer }: &MultimodalConfig,
) -> Result<Configured> {
    refuse_max_edge(*max_edge)?;
    // Its code has these, and its config does not.
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "image_size": 336, "patch_size": 14,
    });
    let shape = VitShape::of_clip(config, defaults)?.up_to(&config["img_processor"]["layer_idx"], -2)?;
    let (pixels, most) = (PixelTransform::like_clip(processor, 2)?, most_crops(&processor["num_crops"], 16)?);
    // Its processor tokenizes the text after an image as a text of its own.
    let (side, across, start) = (
        shape.image,
        shape.side_over(BLOCK)?,
        tokenizer.decode(&tokenizer.special_token_template().start, false)?,
    );
    Ok(Configured {
        processor: Box::new(move |picture| {
            let is_upright = picture.width < picture.height;
            let ratio = picture.width.max(picture.height) as f64 / picture.width.min(picture.height) as f64;
            let fits = |&crops: &usize| crops as f64 * (crops as f64 / ratio).ceil() <= most as f64;
            let longer = (1..).take_while(fits).last().unwrap_or(1) * side;
            let shorter = ((longer as f64 / ratio) as usize).max(1);
            let [width, height] = if is_upright { [shorter, longer] } else { [longer, shorter] };
            let size = [width, height].map(|len| len.next_multiple_of(side));
            let [columns, rows] = size.map(|len| len / side * across);
            // Its processor turns an upright picture over, and so scales its height first.
            let (own_width, first_height) = (picture.width, if is_upright { height } else { picture.height });
            let picture = pixels.resize(picture, own_width, first_height)?;
            let canvas = pixels.resize(picture, width, height)?.centred(size, [255; 3]);
            let tokens = rows * (columns + 1) + 1 + across * (across + 1);
            let cut = ProcessedInput::placeholders_only(
                &MARKUP,
                vec![MultimodalItem::with_crops(canvas, RgbImage::default(), [0; 3], tokens)],
            );
            Ok(ProcessedInput { replacement: cut.replacement + &start, ..cut })
        }),
        load_tower: Box::new(move |root, width| {
            let (model, merged) = (
                root.prefix_containing("sub_GN", "model.vision_embed_tokens"),
                shape.encoder.hidden_size * BLOCK * BLOCK,
            );
            Ok(Box::new(Phi3 {
                encoder: Clip::load(root, shape, &pixels)?,
                shape,
                separators: [
                    model.dense_matrix("sub_GN", 1, merged)?,
                    model.dense_matrix("glb_GN", 1, merged)?,
                ],
                projection: Mlp::load(
                    &model.at("img_projection"),
                    ["0", "2"],
                    [merged, width, width],
                    Activation::Gelu,
                )?,
            }))
        }),
    })
}

/// The order of Phi's tokens, in a table of the two separators, the small copy's tokens and then the crops'.
pub(super) fn in_order(
    [rows, columns]: [usize; 2],
    across: usize,
    side: usize,
) -> impl Iterator<Item = usize> {
    let crops = Crops { first: 2 + side * side, across, side }.lines(0..rows, 0..columns, 0);
    crops.chain([1]).chain(Crops { first: 2, across: 1, side }.lines(0..side, 0..side, 0))
}

impl Tower for Phi3 {
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (Self { encoder, shape, .. }, canvas) = (self, &tile.image);
        let crops = canvas.crops([shape.image; 2]).map(|crop| encoder.patches.normalize(&crop));
        let crops = [encoder.patches.normalize(canvas).resize_bicubic(shape.image)].into_iter().chain(crops);
        let encoded = crops.map(|crop| encoder.forward(&crop, BLOCK, backend, still_wanted));
        let table = self.separators.iter().cloned().map(Ok).chain(encoded).collect::<Result<_>>()?;
        let (grid, side) = ([canvas.height, canvas.width].map(|len| len / shape.image), shape.side() / BLOCK);
        let rows = in_order(grid.map(|len| len * side), grid[1], side);
        Ok(vec![self.projection.forward(backend.gather(&Tensor::cat(table, 0), rows), backend)?])
    }
}
