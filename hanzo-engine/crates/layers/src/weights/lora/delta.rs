//! Finds what a LoRA adds to each of a model's matrices. The two may differ in which layers they fuse.

use std::collections::{BTreeMap, BTreeSet};

use hanzo_engine_core::Result;
use hanzo_engine_formats::adapter::{LoraPair, LoraWeights};

use super::{unfit, wrong_shape};
use crate::weights::names::canonical;

/// Where a layer's rows are among those of the layer that it is fused into.
#[derive(Clone, Copy)]
enum Place {
    First,
    /// Before the last layer, which is of the same size.
    BeforeLast,
    Last,
}

/// The endings of a fused layer's name and of one of its layers' names.
const FUSIONS: [(&str, &str, Place); 5] = [
    (".gate_up_proj.weight", ".gate_proj.weight", Place::First),
    (".gate_up_proj.weight", ".up_proj.weight", Place::Last),
    (".qkv_proj.weight", ".q_proj.weight", Place::First),
    (".qkv_proj.weight", ".k_proj.weight", Place::BeforeLast),
    (".qkv_proj.weight", ".v_proj.weight", Place::Last),
];

impl Place {
    /// `None` if the layer does not fit.
    fn first_row(self, rows: usize, fused_rows: usize) -> Option<usize> {
        let spare = fused_rows.checked_sub(rows).filter(|&spare| spare > 0)?;
        match self {
            Self::First => Some(0),
            Self::BeforeLast => spare.checked_sub(rows),
            Self::Last => Some(spare),
        }
    }
}

/// A LoRA's pairs by their canonical names, and which of them have been placed.
pub(super) struct Deltas<'a> {
    pairs: BTreeMap<String, &'a LoraPair>,
    placed: BTreeSet<String>,
}

/// The change to one matrix, which has not been read. It may be empty.
#[derive(Clone)]
pub(super) struct Delta {
    name: String,
    shape: [usize; 2],
    pieces: Vec<Piece>,
}

/// Row `source + n` of a pair's product is added to row `target + n` of the matrix, for each `n` below `rows`.
#[derive(Clone)]
struct Piece {
    pair: LoraPair,
    source: usize,
    target: usize,
    rows: usize,
}

/// A change as `up × down`, with the scale in `up`.
pub(super) struct LowRank {
    pub down: Vec<f32>,
    pub up: Vec<f32>,
}

impl<'a> Deltas<'a> {
    pub fn new(lora: &'a LoraWeights) -> Self {
        let pairs = lora.pairs.iter().map(|(name, pair)| (canonical(name), pair)).collect();
        Self { pairs, placed: BTreeSet::new() }
    }

    /// The change to the model's matrix `name`, which has this shape.
    pub fn of_matrix(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<Delta> {
        let name = canonical(name);
        let mut pieces = Vec::new();
        let mut add = |own: String, place: &dyn Fn(usize) -> Option<[usize; 2]>| -> Result<()> {
            let Some(&pair) = self.pairs.get(&own) else { return Ok(()) };
            let found = [pair.up.shape[0], pair.down.shape[1]];
            let placed = place(found[0]).filter(|_| found[1] == columns);
            let [source, target] = placed.ok_or_else(|| wrong_shape(&own, &found, &[rows, columns]))?;
            pieces.push(Piece { pair: pair.clone(), source, target, rows: rows.min(found[0]) });
            self.placed.insert(own);
            Ok(())
        };
        for name in [Some(name.clone()), as_shared_expert(&name)].into_iter().flatten() {
            for (fused, single, place) in FUSIONS {
                if let Some(block) = name.strip_suffix(fused) {
                    add(format!("{block}{single}"), &|own_rows| Some([0, place.first_row(own_rows, rows)?]))?;
                }
                // transformers fuses experts as it loads them. Any other fused layer is of another architecture.
                if let Some(block) = name.strip_suffix(single).filter(|block| block.contains("experts")) {
                    add(format!("{block}{fused}"), &|own_rows| Some([place.first_row(rows, own_rows)?, 0]))?;
                }
            }
            add(name, &|own_rows| (own_rows == rows).then_some([0, 0]))?;
        }
        Ok(Delta { name, shape: [rows, columns], pieces })
    }

    /// The change to each expert of the stack `name`, such as `layers.0.mlp.experts.up_proj.weight`.
    pub fn of_experts(&mut self, name: &str, count: usize, shape: [usize; 2]) -> Result<Vec<Delta>> {
        let of_expert =
            |expert| self.of_matrix(&name.replace(".experts.", &format!(".experts.{expert}.")), shape);
        (0..count).map(of_expert).collect()
    }

    /// The canonical names of the pairs that no matrix has taken.
    pub fn unplaced(&self) -> impl Iterator<Item = &str> {
        self.pairs.keys().filter(|name| !self.placed.contains(*name)).map(String::as_str)
    }
}

/// A model with no routed experts may call its feed-forward block a shared expert, which GGUF does not.
fn as_shared_expert(name: &str) -> Option<String> {
    let (layer, inner) = name.split_once(".mlp.")?;
    let is_dense = ["gate_proj.weight", "up_proj.weight", "down_proj.weight"].contains(&inner);
    is_dense.then(|| format!("{layer}.mlp.shared_experts.{inner}"))
}

impl Delta {
    pub fn rank(&self) -> usize {
        self.pieces.iter().map(|piece| piece.pair.down.shape[0]).sum()
    }

    /// Its matrices, padded with zeros to `rank`, which must be at least its own.
    pub fn read(&self, rank: usize) -> Result<LowRank> {
        let [rows, columns] = self.shape;
        let mut down = Vec::<f32>::with_capacity(rank * columns);
        let mut up = vec![0.0_f32; rows * rank];
        for Piece { pair, source, target, rows } in &self.pieces {
            let (first_rank, own_rank) = (down.len() / columns, pair.down.shape[0]);
            down.extend(pair.down.to_f32()?);
            let own = pair.up.to_f32()?;
            for (row, factors) in own.chunks_exact(own_rank).skip(*source).take(*rows).enumerate() {
                let scaled = &mut up[(target + row) * rank + first_rank..];
                scaled.iter_mut().zip(factors).for_each(|(scaled, factor)| *scaled = pair.scale * factor);
            }
        }
        down.resize(rank * columns, 0.0);
        if !down.iter().chain(&up).all(|value| value.is_finite()) {
            return Err(unfit(format!("its weights for `{}` are not all numbers", self.name)));
        }
        Ok(LowRank { down, up })
    }
}
