//! Decides which type each matrix is kept in, and estimates the memory that the weights will then take.
//!
//! In-situ quantization (ISQ) quantizes weights as they load. A topology's rule for a tensor's name comes first, then
//! its rule for the layer, and then the model-wide ISQ setting. Unless a rule names it, a tensor that is sensitive to
//! error gets more bits, much as in llama.cpp's `Q4_K_M`. A matrix that is not quantized has the [`ModelDType`].

use hanzo_engine_core::Device;
use hanzo_engine_cpu::{CacheType, DType};
use hanzo_engine_formats::{StoredTensor, Tensors, is_in_disk_table};

use super::names::{decoder_layer, decoder_layer_count, is_in_tower, layer_index};
use super::offload::{can_stay_in_file, is_expert};
use super::{Importance, Isq, ModelDType, PagedCacheType, Topology};

/// An estimate of the memory that a model's weights will take once they are loaded.
pub struct WeightBytes {
    /// The embeddings, the head and the towers.
    pub outside_layers: u64,
    /// Each decoder layer.
    pub layers: Vec<u64>,
    /// The part of each decoder layer that is the first to stay in its memory-mapped file: experts, and stored panels.
    pub mappable: Vec<u64>,
    /// The other quantized matrices of each decoder layer that can stay there. Every token reads all of them, so floats
    /// that do not fit are better quantized.
    pub mappable_dense: Vec<u64>,
    /// Each matrix that a topology puts on a device by name. The other fields leave these out.
    pub tensor_overrides: Vec<(Device, u64)>,
}

impl WeightBytes {
    pub fn total(&self) -> u64 {
        let overrides = self.tensor_overrides.iter().map(|&(_, bytes)| bytes);
        self.layers.iter().copied().chain(overrides).fold(self.outside_layers, u64::saturating_add)
    }
}

/// The user's choices of weight types for one model.
#[derive(Clone, Default)]
pub struct Precision {
    pub dtype: ModelDType,
    pub isq: Option<Isq>,
    pub topology: Topology,
    pub importance: Importance,
    /// The number of decoder layers.
    layer_count: usize,
}

impl Precision {
    pub fn new(dtype: ModelDType, isq: Option<Isq>, tensors: &Tensors) -> Self {
        Self { dtype, isq, layer_count: decoder_layer_count(tensors), ..Self::default() }
    }

    /// The type of the KV cache.
    pub fn cache_type(&self, requested: PagedCacheType) -> CacheType {
        match requested {
            PagedCacheType::F8E4M3 => CacheType::F8E4M3,
            PagedCacheType::Q8 => CacheType::Q8,
            PagedCacheType::Q4 => CacheType::Q4,
            PagedCacheType::Auto if self.dtype == ModelDType::F32 => CacheType::F32,
            PagedCacheType::Auto => CacheType::F16,
        }
    }

    /// The type to keep the matrix `name` in, given the type that it is `stored` in and the length of its rows.
    pub fn matrix_dtype(&self, name: &str, stored: DType, columns: usize) -> DType {
        if let Some(quantized) = self.requested_dtype(name).and_then(|dtype| fit_to_rows(dtype, columns)) {
            // More bits cannot bring back what an earlier quantization lost.
            return if quantized.bytes_for(columns) < stored.bytes_for(columns) { quantized } else { stored };
        }
        match self.dtype {
            ModelDType::Auto => stored,
            ModelDType::BF16 => DType::BF16,
            ModelDType::F16 => DType::F16,
            ModelDType::F32 => DType::F32,
        }
    }

    /// The quantized type that the topology or ISQ asks for the matrix `name`, if either does.
    pub(super) fn requested_dtype(&self, name: &str) -> Option<DType> {
        if let Some(quantization) = self.topology.quantization_by_name(name) {
            return quantization.isq().map(|isq| isq.ordinary);
        }
        if stays_unquantized(name) || name.contains(".block_inject_weight.") {
            return None;
        }
        let isq = match self.topology.quantization_by_layer(decoder_layer(name)) {
            Some(quantization) => quantization.isq(),
            None => self.isq,
        };
        isq.map(|isq| self.mixed_dtype(isq, name))
    }

    /// Chooses a matrix's type within the mix that `isq` stands for.
    fn mixed_dtype(&self, isq: Isq, name: &str) -> DType {
        // A tower is small beside its decoder, and loses much below eight bits.
        if is_in_tower(name) {
            return DType::Q8_0;
        }
        // Latent attention's `kv_b_proj` is small, and half of it is rounded a second time when it is transposed.
        if name.contains(".kv_b_proj.") {
            return DType::Q8_0;
        }
        // Outside the layers are the embeddings and the head, whose error goes straight to the logits.
        let Some(layer) = layer_index(name) else {
            let has_eight_bits = isq.ordinary.coding().is_some_and(|coding| coding.bits == 8);
            return if has_eight_bits { isq.ordinary } else { DType::Q6K };
        };
        let is_in_first_or_last_eighth =
            layer < self.layer_count.div_ceil(8) || layer >= self.layer_count - self.layer_count / 8;
        let is_value_projection = name.contains(".v_proj.") || name.contains(".value.");
        let is_sensitive =
            is_value_projection || (name.contains(".down_proj.") && is_in_first_or_last_eighth);
        if is_sensitive { isq.sensitive } else { isq.ordinary }
    }

    /// Estimates the memory that `tensors` will take, from their names and shapes alone. A table on disk takes none.
    pub fn weight_bytes(&self, tensors: &Tensors) -> WeightBytes {
        // A damaged file can name any layer number, but cannot have more layers than tensors.
        let layer_count = self.layer_count.clamp(1, tensors.len().max(1));
        let mut sizes = WeightBytes {
            outside_layers: 0,
            layers: vec![0; layer_count],
            mappable: vec![0; layer_count],
            mappable_dense: vec![0; layer_count],
            tensor_overrides: Vec::new(),
        };
        for (name, tensor) in tensors.iter().filter(|(name, _)| !is_in_disk_table(name)) {
            let matrix_dtype = match (&tensor.dtype, tensor.shape.as_slice()) {
                (&Ok(stored), &[_, columns] | &[_, _, columns]) => {
                    Some(self.matrix_dtype(name, stored, columns))
                }
                _ => None,
            };
            let dtype = matrix_dtype.unwrap_or(DType::F32);
            let bytes = loaded_bytes(tensor, dtype);
            if matrix_dtype.is_some()
                && let Some(device) = self.topology.device_by_name(name)
            {
                sizes.tensor_overrides.push((device, bytes));
            } else if let Some(layer) = decoder_layer(name).filter(|&layer| layer < layer_count) {
                sizes.layers[layer] = sizes.layers[layer].saturating_add(bytes);
                let is_in_kernel_layout = tensor.is_in_panels() && tensor.dtype == Ok(dtype);
                let can_stay = matrix_dtype.is_some() && can_stay_in_file(name, tensor, dtype);
                if is_in_kernel_layout || can_stay && is_expert(name) {
                    sizes.mappable[layer] = sizes.mappable[layer].saturating_add(bytes);
                } else if can_stay && dtype.is_quantized() {
                    sizes.mappable_dense[layer] = sizes.mappable_dense[layer].saturating_add(bytes);
                }
            } else {
                sizes.outside_layers = sizes.outside_layers.saturating_add(bytes);
            }
        }
        sizes
    }
}

/// The memory that `tensor` takes when it is kept in `dtype`.
fn loaded_bytes(tensor: &StoredTensor, dtype: DType) -> u64 {
    if dtype.is_transcoded() {
        let rows = tensor.element_count() / tensor.columns().max(1);
        dtype.packed_bytes(rows, tensor.columns()) as u64
    } else {
        dtype.bytes_for(tensor.element_count()) as u64
    }
}

/// Task heads run once for a whole text, and gates are small but steer the rest, so quantizing either only loses accuracy.
fn stays_unquantized(name: &str) -> bool {
    const HEADS: [&str; 4] = ["classifier", "pre_classifier", "pooler", "score"];
    const GATES: [&str; 7] =
        ["gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "indexer", "altup"];
    name.starts_with("head.dense.")
        || name
            .split('.')
            .any(|part| HEADS.contains(&part) || GATES.contains(&part) || part.ends_with("_Dense"))
}

/// Returns `dtype` if its blocks divide a row of `columns`, or else a type with shorter blocks that is about as
/// accurate. `None` if those do not divide the row either.
fn fit_to_rows(dtype: DType, columns: usize) -> Option<DType> {
    let fallback = match dtype {
        DType::Q2K | DType::Q3K => DType::IQ4_NL,
        DType::AFQ2 | DType::AFQ3 | DType::AFQ4 | DType::HQQ4 => DType::Q4_1,
        DType::Q4K => DType::Q5_0,
        DType::Q5K => DType::Q5_1,
        _ => DType::Q8_0,
    };
    [dtype, fallback].into_iter().find(|dtype| columns.is_multiple_of(dtype.block_len()))
}
