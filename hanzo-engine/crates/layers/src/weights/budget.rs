//! Proposes the most accurate topology whose weights fit in a memory budget.

use std::ops::Range;

use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;

use super::{IsqBits, ModelDType, Precision, WeightBytes};

const LEVELS: [IsqBits; 6] =
    [IsqBits::Two, IsqBits::Three, IsqBits::Four, IsqBits::Five, IsqBits::Six, IsqBits::Eight];

/// Returns a topology as TOML.
///
/// It uses the most bits at which the whole model fits. Any memory that is left raises the first and the last layers,
/// which are the most sensitive, by one level.
pub fn propose_topology(tensors: &Tensors, budget: u64) -> Result<String> {
    let sizes =
        LEVELS.map(|bits| Precision::new(ModelDType::Auto, Some(bits.into()), tensors).weight_bytes(tensors));
    let Some(level) = sizes.iter().rposition(|size| size.total() <= budget) else {
        return Err(Error::OutOfMemory(format!(
            "the weights need {} even at two bits, and the budget is {}",
            ByteSize(sizes[0].total()),
            ByteSize(budget)
        )));
    };
    let mut total = sizes[level].total();
    let mut rules = String::new();
    if let Some(higher) = sizes.get(level + 1) {
        let (raised, extra_bytes) = raise_outer_layers(&sizes[level], higher, budget - total);
        total += extra_bytes;
        let bits = LEVELS[level + 1];
        for Range { start, end } in raised.into_iter().filter(|range| !range.is_empty()) {
            rules += &format!("\n[[layers]]\nrange = \"{start}-{end}\"\nisq = \"{bits}\"\n");
        }
    }
    Ok(format!(
        "# The weights take {}. The cache needs more.\nversion = 1\nisq = \"{}\"\n{rules}",
        ByteSize(total),
        LEVELS[level]
    ))
}

/// Raises layers from `base` to `higher`, from the two ends in turn, until the next would not fit in `spare_bytes`.
///
/// Returns the leading and the trailing layers that were raised, and the bytes that this adds.
fn raise_outer_layers(
    base: &WeightBytes,
    higher: &WeightBytes,
    spare_bytes: u64,
) -> ([Range<usize>; 2], u64) {
    let layer_count = base.layers.len();
    let mut leading = 0..0;
    let mut trailing = layer_count..layer_count;
    let mut extra_bytes = 0;
    while leading.end < trailing.start {
        let is_leading_turn = leading.len() <= trailing.len();
        let layer = if is_leading_turn { leading.end } else { trailing.start - 1 };
        let cost = higher.layers[layer].saturating_sub(base.layers[layer]);
        if extra_bytes + cost > spare_bytes {
            break;
        }
        extra_bytes += cost;
        if is_leading_turn {
            leading.end += 1;
        } else {
            trailing.start -= 1;
        }
    }
    ([leading, trailing], extra_bytes)
}
