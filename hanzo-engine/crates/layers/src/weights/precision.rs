//! Which type each matrix is kept in, and how much memory that makes.

use hanzo_engine_core::Device;
use hanzo_engine_cpu::{CacheType, DType};
use hanzo_engine_formats::{StoredTensor, Tensors};

use super::names::{is_in_tower, layer_of, text_layer};
use super::{Importance, Isq, ModelDType, PagedCacheType, Topology};

/// About how much memory a model's weights will take once loaded.
pub struct WeightBytes {
    pub outside_layers: u64,
    pub layers: Vec<u64>,
    /// How much of each layer can be left in its file.
    pub mappable: Vec<u64>,
    /// The matrices that a topology puts on a device by name. The others do not count them.
    pub tensor_overrides: Vec<(Device, u64)>,
}

impl WeightBytes {
    pub fn total(&self) -> u64 {
        self.layers
            .iter()
            .chain(self.tensor_overrides.iter().map(|(_, bytes)| bytes))
            .copied()
            .fold(self.outside_layers, u64::saturating_add)
    }
}

#[derive(Clone, Default)]
pub struct Precision {
    pub dtype: ModelDType,
    pub isq: Option<Isq>,
    pub topology: Topology,
    pub importance: Importance,
    pub(super) layers: usize,
}

impl Precision {
    pub fn new(dtype: ModelDType, isq: Option<Isq>, tensors: &Tensors) -> Self {
        let last_layer = tensors.keys().filter_map(|name| text_layer(name)).max();
        Self { dtype, isq, layers: last_layer.map_or(0, |last| last + 1), ..Self::default() }
    }

    pub fn cache_type(&self, asked: PagedCacheType) -> CacheType {
        match (asked, self.dtype) {
            (PagedCacheType::F8E4M3, _) => CacheType::F8E4M3,
            (PagedCacheType::Q8, _) => CacheType::Q8,
            (_, ModelDType::F32) => CacheType::F32,
            _ => CacheType::F16,
        }
    }

    /// The type that ISQ or a topology asks for a matrix, if any.
    pub(super) fn asked(&self, name: &str) -> Option<DType> {
        match self.topology.isq_by_name(name) {
            Some(isq) => isq.map(|isq| isq.ordinary),
            None => self
                .topology
                .isq_by_layer(text_layer(name))
                .unwrap_or(self.isq)
                .filter(|_| !stays_unquantized(name))
                .map(|isq| self.wanted(isq, name)),
        }
    }

    /// The type to keep a matrix in.
    pub fn matrix_dtype(&self, name: &str, stored: DType, columns: usize) -> DType {
        match (self.asked(name).and_then(|dtype| fitting(dtype, columns)), self.dtype) {
            // More bits cannot bring back what an earlier quantization lost.
            (Some(dtype), _) if dtype.bytes_for(columns) < stored.bytes_for(columns) => dtype,
            (Some(_), _) | (None, ModelDType::Auto) => stored,
            (None, ModelDType::BF16) => DType::BF16,
            (None, ModelDType::F16) => DType::F16,
            (None, ModelDType::F32) => DType::F32,
        }
    }

    pub fn weight_bytes(&self, tensors: &Tensors) -> WeightBytes {
        let layers = vec![0; self.layers.clamp(1, tensors.len().max(1))];
        let mut all =
            WeightBytes { outside_layers: 0, mappable: layers.clone(), layers, tensor_overrides: Vec::new() };
        for (name, tensor) in tensors {
            let (kept, is_matrix) = match (&tensor.dtype, tensor.shape.as_slice()) {
                (&Ok(stored), &[_, columns] | &[_, _, columns]) => {
                    (self.matrix_dtype(name, stored, columns), true)
                }
                _ => (DType::F32, false),
            };
            let bytes = match kept.is_transcoded() {
                true => kept.packed_bytes(tensor.element_count() / tensor.columns().max(1), tensor.columns()),
                false => kept.bytes_for(tensor.element_count()),
            } as u64;
            if let Some(device) = self.topology.device_by_name(name).filter(|_| is_matrix) {
                all.tensor_overrides.push((device, bytes));
                continue;
            }
            let is_mappable =
                can_stay_mapped(name, tensor, kept) || tensor.is_in_panels() && tensor.dtype == Ok(kept);
            if let Some(mappable) =
                text_layer(name).and_then(|layer| all.mappable.get_mut(layer)).filter(|_| is_mappable)
            {
                *mappable = mappable.saturating_add(bytes);
            }
            let total = text_layer(name)
                .and_then(|layer| all.layers.get_mut(layer))
                .unwrap_or(&mut all.outside_layers);
            *total = total.saturating_add(bytes);
        }
        all
    }

    fn wanted(&self, isq: Isq, name: &str) -> DType {
        // A tower is small beside its decoder, and loses much below eight bits.
        if is_in_tower(name) {
            return DType::Q8_0;
        }
        // This is small too, and half of it is rounded again when it is transposed.
        if name.contains(".kv_b_proj.") {
            return DType::Q8_0;
        }
        // Outside the layers are the embeddings and the head, whose error goes straight to the logits.
        let Some(layer) = layer_of(name) else {
            let has_eight_bits = isq.ordinary.coding().is_some_and(|coding| coding.bits == 8);
            return if has_eight_bits { isq.ordinary } else { DType::Q6K };
        };
        let outer = layer < self.layers.div_ceil(8) || layer >= self.layers - self.layers / 8;
        let sensitive =
            name.contains(".v_proj.") || name.contains(".value.") || (name.contains(".down_proj.") && outer);
        if sensitive { isq.sensitive } else { isq.ordinary }
    }
}

/// These run once for a whole text, or are small and steer the rest, so quantizing them would only lose accuracy.
fn stays_unquantized(name: &str) -> bool {
    const HEADS: [&str; 3] = ["classifier", "pooler", "score"];
    const GATES: [&str; 7] =
        ["gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "indexer", "altup"];
    name.split('.').any(|part| HEADS.contains(&part) || GATES.contains(&part) || part.ends_with("_Dense"))
}

/// Only experts are worth it, since a token reads few of them.
pub(super) fn can_stay_mapped(name: &str, tensor: &StoredTensor, kept: DType) -> bool {
    let is_whole_pairs = tensor.shape.last().is_some_and(|columns| columns.is_multiple_of(2));
    name.contains(".experts.")
        && name.ends_with(".weight")
        && tensor.dtype == Ok(kept)
        && tensor.is_plain_row_major()
        && is_whole_pairs
}

/// `dtype`, or if its blocks do not divide the rows, a type with short blocks that is about as accurate.
fn fitting(dtype: DType, columns: usize) -> Option<DType> {
    let short = match dtype {
        DType::Q2K | DType::Q3K => DType::IQ4_NL,
        DType::AFQ2 | DType::AFQ3 | DType::AFQ4 | DType::HQQ4 => DType::Q4_1,
        DType::Q4K => DType::Q5_0,
        DType::Q5K => DType::Q5_1,
        _ => DType::Q8_0,
    };
    [dtype, short].into_iter().find(|dtype| columns.is_multiple_of(dtype.block_len()))
}
