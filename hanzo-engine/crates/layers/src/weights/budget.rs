//! Proposes the most accurate topology whose weights fit in some memory.

use std::fmt::Write;

use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;

use super::{IsqBits, ModelDType, Precision};

const LADDER: [IsqBits; 6] =
    [IsqBits::Two, IsqBits::Three, IsqBits::Four, IsqBits::Five, IsqBits::Six, IsqBits::Eight];

/// It takes the most bits that fit everywhere, and gives the next step to the first and the last layers while there is room.
pub fn propose_topology(tensors: &Tensors, budget: u64) -> Result<String> {
    let sizes =
        LADDER.map(|bits| Precision::new(ModelDType::Auto, Some(bits.into()), tensors).weight_bytes(tensors));
    let Some(level) = sizes.iter().rposition(|size| size.total() <= budget) else {
        let least = ByteSize(sizes[0].total());
        return Err(Error::OutOfMemory(format!(
            "the weights need {least} even at two bits, and the budget is {}",
            ByteSize(budget)
        )));
    };
    let (mut total, mut usual, mut rules) =
        (sizes[level].total(), 0..sizes[level].layers.len(), String::new());
    if let Some(better) = sizes.get(level + 1) {
        let count = usual.end;
        while !usual.is_empty() {
            let takes_first = usual.start <= count - usual.end;
            let layer = if takes_first { usual.start } else { usual.end - 1 };
            let more = better.layers[layer].saturating_sub(sizes[level].layers[layer]);
            if total + more > budget {
                break;
            }
            (total, usual) =
                (total + more, if takes_first { layer + 1..usual.end } else { usual.start..layer });
        }
        for range in [0..usual.start, usual.end..count].into_iter().filter(|range| !range.is_empty()) {
            let _ = write!(
                rules,
                "\n[[layers]]\nrange = \"{}-{}\"\nisq = \"{}\"\n",
                range.start,
                range.end,
                LADDER[level + 1]
            );
        }
    }
    Ok(format!(
        "# The weights take {}. The cache needs more.\nversion = 1\nisq = \"{}\"\n{rules}",
        ByteSize(total),
        LADDER[level]
    ))
}
