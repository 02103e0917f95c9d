//! FP8 key and value projections that were quantized as one fused matrix for each tensor-parallel rank, and saved apart.
//!
//! A rank's value rows follow its key rows, so a block of scales can cover the last keys and the first values. Its scale
//! is stored with the keys. vLLM and SGLang fuse the two again, and so never notice.

use hanzo_engine_cpu::DType;
use serde_json::Value;

use super::eight_bit::stated_block_shape;
use crate::{StoredTensor, Tensors};

const PROJECTIONS: [&str; 2] = ["k_proj", "v_proj"];

/// How one layer's keys and values were divided among ranks. Each pair is of the keys and of the values.
#[derive(Clone, Copy)]
struct Shards {
    count: usize,
    block_height: usize,
    /// The weight rows of one rank.
    rows: [usize; 2],
    /// The rows of scales that are stored for one rank.
    scale_rows: [usize; 2],
}

impl Shards {
    /// Returns `None` unless the keys have more scales than a whole matrix would, and as many as some sharding gives.
    fn find(rows: [usize; 2], scale_rows: [usize; 2], block_height: usize) -> Option<Self> {
        const MAX_RANKS: usize = 64;
        if block_height == 0 || scale_rows[0] <= rows[0].div_ceil(block_height) {
            return None;
        }
        (2..=MAX_RANKS).find_map(|count| {
            let [keys, values] = rows.map(|all| all / count);
            let key_blocks = keys.div_ceil(block_height);
            let value_blocks = (keys + values).div_ceil(block_height) - key_blocks;
            let shards =
                Self { count, block_height, rows: [keys, values], scale_rows: [key_blocks, value_blocks] };
            let of_all_ranks = |pair: [usize; 2]| pair.map(|own| own * count);
            (of_all_ranks(shards.rows) == rows && of_all_ranks(shards.scale_rows) == scale_rows)
                .then_some(shards)
        })
    }

    /// For a row of one projection's weights: the projection that stores its scales, and their row there.
    fn locate_scales(self, projection: usize, row: usize) -> (usize, usize) {
        let rank = row / self.rows[projection];
        let rows_before = if projection == 0 { 0 } else { self.rows[0] };
        let block = (rows_before + row % self.rows[projection]) / self.block_height;
        match block.checked_sub(self.scale_rows[0]) {
            None => (0, rank * self.scale_rows[0] + block),
            Some(value_block) => (1, rank * self.scale_rows[1] + value_block),
        }
    }
}

/// Gives each such projection a row of scales for each row of its weights, so that it can be read alone.
pub(super) fn separate_scales(tensors: &mut Tensors, settings: &Value) {
    let Some([block_height, _]) = stated_block_shape(settings) else { return };
    let prefixes = tensors.keys().filter_map(|name| name.strip_suffix("k_proj.weight_scale_inv"));
    for prefix in Vec::from_iter(prefixes.map(String::from)) {
        let Some(scales) = scales_by_row(tensors, &prefix, block_height) else { continue };
        let names = PROJECTIONS.map(|projection| format!("{prefix}{projection}.weight_scale_inv"));
        tensors.extend(names.into_iter().zip(scales));
    }
}

/// The new scales of the keys and of the values under `prefix`, if the two were quantized together.
fn scales_by_row(tensors: &Tensors, prefix: &str, block_height: usize) -> Option<[StoredTensor; 2]> {
    let matrices = |leaf: &str| {
        let [keys, values] = PROJECTIONS.map(|projection| {
            let tensor = tensors.get(&format!("{prefix}{projection}.{leaf}"))?;
            (tensor.shape.len() == 2 && tensor.element_count() > 0).then(|| tensor.clone())
        });
        Some([keys?, values?])
    };
    let weights = matrices("weight")?;
    let scales = matrices("weight_scale_inv")?;
    let heights = |pair: &[StoredTensor; 2]| pair.each_ref().map(|tensor| tensor.shape[0]);
    let shards = Shards::find(heights(&weights), heights(&scales), block_height)?;
    let columns = scales[0].columns();
    if scales[1].columns() != columns {
        return None;
    }

    Some([0, 1].map(|projection| {
        let stored = scales.clone();
        let shape = vec![shards.count * shards.rows[projection], columns];
        scales[projection].derived(DType::F32, shape, move |bytes| {
            let numbers = [stored[0].read_numbers()?, stored[1].read_numbers()?];
            for (row, row_bytes) in bytes.chunks_exact_mut(DType::F32.bytes_for(columns)).enumerate() {
                let (source, scale_row) = shards.locate_scales(projection, row);
                let row_scales = &numbers[source][scale_row * columns..];
                for (word, scale) in row_bytes.as_chunks_mut().0.iter_mut().zip(row_scales) {
                    *word = scale.to_le_bytes();
                }
            }
            Ok(())
        })
    }))
}
