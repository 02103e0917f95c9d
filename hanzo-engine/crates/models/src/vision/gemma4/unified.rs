//! The image tower of `gemma4_unified`, which has no encoder: each token is a projection of its own pixels.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Norm, Tower, block_order};
use serde::Deserialize;
use serde_json::json;

use super::patches::{PatchCutter, PositionEmbedding};
use super::processor::Gemma4Processor;
use super::projections::Projector;
use crate::config::parse;
use crate::multimodal::MultimodalConfig;
use crate::multimodal::keys::require_values;
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::vision::Configured;
use crate::vision::keys::VISION_CONFIG;

pub(super) const KEYS: KeySet = KeySet {
    read: "patch_size pooling_kernel_size model_patch_size rms_norm_eps",
    harmless: "mm_embed_dim mm_posemb_size output_proj_dims num_soft_tokens",
    ..VISION_CONFIG
};

/// The converter reorders `patch_dense` for a convolution, so here it gets another name.
pub(super) const GGUF_TENSORS: &NameTable = &[
    ("v.patch_norm.1", "vision_tower.patch_ln1"),
    ("v.patch_embd", "vision_tower.patch_conv"),
    ("v.patch_norm.2", "vision_tower.patch_ln2"),
    ("v.position_embd.weight", "vision_tower.position_embedding_table"),
    ("v.patch_norm.3", "vision_tower.pos_norm"),
    ("mm.input_projection", "vision_tower.embedding_projection"),
];

/// PyTorch's default, which the config has no key for.
const LAYER_NORM_EPSILON: f32 = 1e-5;

#[derive(Deserialize)]
struct VisionConfig {
    /// The alias is its name in an `mmproj` file.
    #[serde(alias = "layer_norm_eps")]
    rms_norm_eps: Option<f32>,
}

pub(super) fn configure(multimodal: &MultimodalConfig) -> Result<Configured> {
    let processor = Gemma4Processor::new(multimodal)?;
    let stated = &multimodal.config["vision_config"];
    require_values("vision_config", stated, json!({"model_patch_size": processor.token_side()}))?;
    let VisionConfig { rms_norm_eps } = parse(stated)?;
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        UnifiedTower::load(root, &processor, rms_norm_eps.unwrap_or(1e-6), text_hidden_size)
    }))
}

struct UnifiedTower {
    cutter: PatchCutter,
    pixel_norm: Norm,
    patch_projection: Linear,
    patch_norm: Norm,
    positions: PositionEmbedding,
    position_norm: Norm,
    projector: Projector,
}

impl UnifiedTower {
    fn load(
        root: &Weights,
        processor: &Gemma4Processor,
        epsilon: f32,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let weights = root.prefix_containing("patch_ln1.weight", "model.vision_tower");
        let cutter = PatchCutter {
            patch_size: processor.token_side(),
            normalization: processor.transform.normalization,
            is_channel_major: weights.has("patch_conv.weight"),
        };
        let projection_name = if cutter.is_channel_major { "patch_conv" } else { "patch_dense" };
        let hidden_size = weights.rows_of("patch_ln2.weight")?;
        let norm = |name, size| Norm::layer(&weights.at(name), size, LAYER_NORM_EPSILON);
        Ok(Self {
            patch_projection: weights.linear(projection_name, cutter.patch_len(), hidden_size)?,
            pixel_norm: norm("patch_ln1", cutter.patch_len())?,
            patch_norm: norm("patch_ln2", hidden_size)?,
            positions: PositionEmbedding::load(&weights, hidden_size, processor.max_tokens)?,
            position_norm: norm("pos_norm", hidden_size)?,
            projector: Projector::load(&weights, hidden_size, text_hidden_size, epsilon)?,
            cutter,
        })
    }
}

impl Tower for UnifiedTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        _check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let positions = block_order([item.rows, item.columns], 1);
        let pixels = self.pixel_norm.forward(self.cutter.cut(&item.image, &positions, backend), backend);
        let patches = self.patch_norm.forward(self.patch_projection.forward(pixels), backend);
        let placed = self.position_norm.forward(patches + self.positions.embed(&positions, backend), backend);
        Ok(vec![self.projector.forward(placed, backend)])
    }
}
