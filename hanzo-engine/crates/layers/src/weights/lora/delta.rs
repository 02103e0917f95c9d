//! Matches a LoRA's matrix pairs to a model's weights.
//!
//! The two may differ in which layers they fuse. A LoRA may have separate `q_proj`, `k_proj` and `v_proj` pairs for a
//! model that has one `qkv_proj`, or one `gate_up_proj` pair for experts whose gate and up projections are separate.

use std::collections::{BTreeMap, BTreeSet};

use hanzo_engine_core::Result;
use hanzo_engine_formats::adapter::{LoraPair, LoraWeights};

use super::{adapter_error, wrong_shape};
use crate::weights::names::canonical_name;

/// Where a projection's rows are within a fused layer.
#[derive(Clone, Copy)]
enum Position {
    First,
    /// Just before the last projection, which has the same number of rows.
    BeforeLast,
    Last,
}

impl Position {
    /// The first row of a projection of `rows` within a layer of `fused_rows`. `None` if it does not fit.
    fn first_row(self, rows: usize, fused_rows: usize) -> Option<usize> {
        let other_rows = fused_rows.checked_sub(rows).filter(|&other_rows| other_rows > 0)?;
        match self {
            Self::First => Some(0),
            Self::BeforeLast => other_rows.checked_sub(rows),
            Self::Last => Some(other_rows),
        }
    }
}

/// The suffix of a fused layer's name, the suffix of one of its projections, and that projection's position.
const FUSIONS: [(&str, &str, Position); 5] = [
    (".gate_up_proj.weight", ".gate_proj.weight", Position::First),
    (".gate_up_proj.weight", ".up_proj.weight", Position::Last),
    (".qkv_proj.weight", ".q_proj.weight", Position::First),
    (".qkv_proj.weight", ".k_proj.weight", Position::BeforeLast),
    (".qkv_proj.weight", ".v_proj.weight", Position::Last),
];

/// How the rows of a LoRA pair relate to those of a model's weight.
#[derive(Clone, Copy)]
enum Overlap {
    Exact,
    /// The pair is for one projection of a fused weight.
    PairInWeight(Position),
    /// The weight is one projection of a fused pair.
    WeightInPair(Position),
}

/// The names of the pairs that could change the weight `name`.
fn candidate_pairs(name: &str) -> Vec<(String, Overlap)> {
    let mut candidates = Vec::new();
    for name in [Some(name.to_owned()), as_shared_expert(name)].into_iter().flatten() {
        for (fused, projection, position) in FUSIONS {
            if let Some(module) = name.strip_suffix(fused) {
                candidates.push((format!("{module}{projection}"), Overlap::PairInWeight(position)));
            }
            // transformers fuses experts as it loads them. Any other fused pair is for another architecture.
            if let Some(module) = name.strip_suffix(projection).filter(|module| module.contains("experts")) {
                candidates.push((format!("{module}{fused}"), Overlap::WeightInPair(position)));
            }
        }
        candidates.push((name, Overlap::Exact));
    }
    candidates
}

/// transformers may call the feed-forward block of a model without routed experts a shared expert. GGUF does not.
fn as_shared_expert(name: &str) -> Option<String> {
    let (layer, projection) = name.split_once(".mlp.")?;
    let is_dense = ["gate_proj.weight", "up_proj.weight", "down_proj.weight"].contains(&projection);
    is_dense.then(|| format!("{layer}.mlp.shared_experts.{projection}"))
}

/// Hands out a LoRA's pairs to the weights that they change, and remembers which are left over.
pub(super) struct PairMatcher<'a> {
    /// Keyed by canonical name.
    pairs: BTreeMap<String, &'a LoraPair>,
    matched: BTreeSet<String>,
}

impl<'a> PairMatcher<'a> {
    pub fn new(lora: &'a LoraWeights) -> Self {
        let pairs = lora.pairs.iter().map(|(name, pair)| (canonical_name(name), pair)).collect();
        Self { pairs, matched: BTreeSet::new() }
    }

    /// The change to the model's weight `name`, which has this shape.
    pub fn delta(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<Delta> {
        let name = canonical_name(name);
        let mut pieces = Vec::new();
        for (pair_name, overlap) in candidate_pairs(&name) {
            let Some(&pair) = self.pairs.get(&pair_name) else { continue };
            let pair_rows = pair.up.shape[0];
            let pair_columns = pair.down.shape[1];
            let first_rows = match overlap {
                _ if pair_columns != columns => None,
                Overlap::Exact => (pair_rows == rows).then_some((0, 0)),
                Overlap::PairInWeight(position) => position.first_row(pair_rows, rows).map(|row| (0, row)),
                Overlap::WeightInPair(position) => position.first_row(rows, pair_rows).map(|row| (row, 0)),
            };
            let Some((first_pair_row, first_weight_row)) = first_rows else {
                return Err(wrong_shape(&pair_name, &[pair_rows, pair_columns], &[rows, columns]));
            };
            pieces.push(Piece {
                pair: pair.clone(),
                first_pair_row,
                first_weight_row,
                rows: rows.min(pair_rows),
            });
            self.matched.insert(pair_name);
        }
        Ok(Delta { name, shape: [rows, columns], pieces })
    }

    /// The change to each expert of the stacked weight `name`, such as `layers.0.mlp.experts.up_proj.weight`.
    pub fn expert_deltas(
        &mut self,
        name: &str,
        expert_count: usize,
        shape: [usize; 2],
    ) -> Result<Vec<Delta>> {
        (0..expert_count)
            .map(|expert| self.delta(&name.replace(".experts.", &format!(".experts.{expert}.")), shape))
            .collect()
    }

    /// The canonical names of the pairs that no weight has taken.
    pub fn unmatched(&self) -> impl Iterator<Item = &str> {
        self.pairs.keys().filter(|name| !self.matched.contains(*name)).map(String::as_str)
    }
}

/// A LoRA's change to one weight, before its tensors are read. It has rank 0 if the LoRA leaves the weight alone.
#[derive(Clone)]
pub(super) struct Delta {
    name: String,
    shape: [usize; 2],
    pieces: Vec<Piece>,
}

/// Adds `rows` rows of a pair's product, from `first_pair_row` on, to the weight's rows from `first_weight_row` on.
#[derive(Clone)]
struct Piece {
    pair: LoraPair,
    first_pair_row: usize,
    first_weight_row: usize,
    rows: usize,
}

/// A change as the product `up × down`, with the LoRA's scale multiplied into `up`.
pub(super) struct LowRank {
    /// `[rank, columns]`, row-major.
    pub down: Vec<f32>,
    /// `[rows, rank]`, row-major.
    pub up: Vec<f32>,
}

impl Delta {
    pub fn rank(&self) -> usize {
        self.pieces.iter().map(|piece| piece.pair.down.shape[0]).sum()
    }

    /// Reads the pieces as a single pair, padded with zeros to `rank`, which must be at least [`rank`](Self::rank).
    ///
    /// The pieces' `down` matrices are stacked, and each piece's `up` fills the matching columns of its own rows.
    pub fn read(&self, rank: usize) -> Result<LowRank> {
        let [rows, columns] = self.shape;
        let mut down = Vec::<f32>::with_capacity(rank * columns);
        let mut up = vec![0.0_f32; rows * rank];
        let mut first_column = 0;
        for piece in &self.pieces {
            let piece_rank = piece.pair.down.shape[0];
            down.extend(piece.pair.down.to_f32()?);
            let piece_up = piece.pair.up.to_f32()?;
            let source_rows = piece_up.chunks_exact(piece_rank).skip(piece.first_pair_row).take(piece.rows);
            for (row, source) in (piece.first_weight_row..).zip(source_rows) {
                for (scaled, value) in up[row * rank + first_column..].iter_mut().zip(source) {
                    *scaled = piece.pair.scale * value;
                }
            }
            first_column += piece_rank;
        }
        down.resize(rank * columns, 0.0);
        if !down.iter().chain(&up).all(|value| value.is_finite()) {
            return Err(adapter_error(format!("its weights for `{}` are not all numbers", self.name)));
        }
        Ok(LowRank { down, up })
    }
}
