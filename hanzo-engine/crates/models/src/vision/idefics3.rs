//! Idefics 3 and SmolVLM: an image is split into square crops, which are followed by a thumbnail of the whole. Each is
//! an item of its own, whose SigLIP patches are merged by a pixel shuffle.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Tower};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;

use super::image_processing::{LANCZOS, MAX_SIDE, PixelTransform};
use super::keys::VISION_CONFIG;
use super::mmproj::MmprojMapping;
use super::siglip::{self, Siglip};
use super::tiling::Size;
use super::vit::{self, VitConfig};
use super::{Configured, VisionArchitecture};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{IMAGE_PROCESSOR, ProcessorKeys, require_values};
use crate::multimodal::{ImageProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const IDEFICS3: VisionArchitecture = VisionArchitecture {
    keys: &[&vit::KEYS, &KEYS, &VISION_KEYS],
    processor_keys: ProcessorKeys {
        class_prefixes: &["Idefics3", "SmolVLM"],
        keys: &KeySet { read: "size max_image_size do_resize do_image_splitting", ..KeySet::NONE },
    },
    mmproj: Some(MmprojMapping::new("idefics3", &[&GGUF_TENSORS, &siglip::GGUF_TENSORS])),
    ..VisionArchitecture::new("idefics3", "llama", PlaceholderFormat::new(IMAGE_TOKEN), configure)
};

pub(crate) const SMOLVLM: VisionArchitecture = VisionArchitecture { name: "smolvlm", ..IDEFICS3 };

const IMAGE_TOKEN: &str = "<image>";
/// Comes before each item's label, and after the last item.
const FAKE_IMAGE_TOKEN: &str = "<fake_token_around_image>";

/// The harmless keys here are settings of the code that trained SmolVLM, which transformers ignores.
const KEYS: KeySet = KeySet {
    read: "scale_factor",
    harmless: "perceiver_config pixel_shuffle_factor use_resampler",
    ..KeySet::NONE
};
const VISION_KEYS: KeySet = KeySet { harmless: "max_image_size size use_base_siglip", ..VISION_CONFIG };

const GGUF_TENSORS: [(&str, &str); 1] = [("mm.model.fc", "connector.modality_projection.proj")];

#[derive(Deserialize)]
struct Config {
    /// The side of the square of patches that becomes one token.
    scale_factor: Option<Dimension>,
}

#[derive(Deserialize)]
struct ProcessorConfig {
    do_resize: bool,
    do_image_splitting: bool,
    size: LongestEdge,
}

#[derive(Deserialize)]
struct LongestEdge {
    longest_edge: Dimension,
}

fn configure(MultimodalConfig { config, processor, max_edge, .. }: &MultimodalConfig) -> Result<Configured> {
    let vit =
        VitConfig::new(config, json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}))?;
    let merge_size = parse::<Config>(config)?.scale_factor.map_or(2, |factor| factor.0);
    require_values(IMAGE_PROCESSOR, processor, json!({"max_image_size.longest_edge": vit.image_size}))?;

    let transform = PixelTransform::new(processor, LANCZOS)?;
    let defaults =
        json!({"do_resize": true, "do_image_splitting": true, "size": {"longest_edge": 4 * vit.image_size}});
    let processor = Idefics3Processor {
        transform,
        config: parse(&with_defaults(processor, defaults))?,
        max_edge: max_edge.unwrap_or(MAX_SIDE).min(MAX_SIDE),
        crop_size: vit.image_size,
        tokens_per_side: vit.merged_side(merge_size)?,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Idefics3Tower::load(root, vit, &transform, merge_size, text_hidden_size)
    }))
}

struct Idefics3Processor {
    transform: PixelTransform,
    config: ProcessorConfig,
    max_edge: usize,
    crop_size: usize,
    tokens_per_side: usize,
}

impl ImageProcessor for Idefics3Processor {
    fn process(&self, mut image: RgbImage) -> Result<ProcessedInput> {
        let original_edge = Size::of(&image).longer_side();
        let wanted_edge = if self.config.do_resize { self.config.size.longest_edge.0 } else { original_edge };
        let edge = wanted_edge.min(self.max_edge);
        if self.config.do_resize || edge < original_edge {
            let size = size_with_longest_edge(Size::of(&image), edge, |shorter| shorter.next_multiple_of(2));
            image = self.transform.resize(image, size)?;
        }

        let crop_size = self.crop_size;
        let item = |crop| MultimodalItem::new(crop, self.tokens_per_side, self.tokens_per_side);
        let placeholders = IMAGE_TOKEN.repeat(self.tokens_per_side.pow(2));
        let mut replacement = String::new();
        let mut items = Vec::new();
        if self.config.do_image_splitting && edge > crop_size {
            let whole_crops = |side: usize| side.next_multiple_of(crop_size).max(crop_size);
            let size = size_with_longest_edge(Size::of(&image), whole_crops(edge), whole_crops);
            image = self.transform.resize(image, size)?;
            items.extend(image.crops([crop_size; 2]).map(item));
            let grid = size.grid(crop_size);
            for row in 1..=grid.rows {
                for column in 1..=grid.columns {
                    replacement += &format!("{FAKE_IMAGE_TOKEN}<row_{row}_col_{column}>{placeholders}");
                }
                replacement += "\n";
            }
            replacement += "\n";
        }

        items.push(item(self.transform.resize(image, Size::square(crop_size))?));
        replacement += &format!("{FAKE_IMAGE_TOKEN}<global-img>{placeholders}{FAKE_IMAGE_TOKEN}");
        Ok(ProcessedInput { replacement, items })
    }
}

/// Scales the longer side to `edge`. The shorter one is truncated, as in transformers, and then given to `round_up`.
fn size_with_longest_edge(size: Size, edge: usize, round_up: impl Fn(usize) -> usize) -> Size {
    let ratio = size.aspect_ratio();
    if size.width >= size.height {
        Size { width: edge, height: round_up((edge as f64 / ratio) as usize) }
    } else {
        Size { width: round_up((edge as f64 * ratio) as usize), height: edge }
    }
}

struct Idefics3Tower {
    encoder: Siglip,
    projector: Linear,
}

impl Idefics3Tower {
    fn load(
        root: &Weights,
        vit: VitConfig,
        transform: &PixelTransform,
        merge_size: usize,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let connector = root.prefix_containing("modality_projection.proj.weight", "model.connector");
        let merged_size = vit.hidden_size() * merge_size * merge_size;
        Ok(Self {
            encoder: Siglip::load(root, vit, transform)?,
            projector: connector.linear("modality_projection.proj", merged_size, text_hidden_size)?,
        })
    }
}

impl Tower for Idefics3Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let merged = self.encoder.forward_square(item, backend, check_cancelled)?.flatten(1, 2);
        Ok(vec![self.projector.forward(merged)])
    }
}
