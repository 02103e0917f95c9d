//! A change of basis that a matrix is stored in, and that its inputs must be given too.

use serde::{Deserialize, Serialize};

/// Each row `w` of a matrix is stored as `H(signs ⊙ w)`, where `H` transforms each block by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputTransform {
    pub block: usize,
    /// With none there is no transform, and only `parts` applies.
    pub signs: Vec<f32>,
    /// For each equal part of a stored row, which part of the input it multiplies.
    pub parts: Option<Vec<usize>>,
}

impl InputTransform {
    /// A block must fit in the shared memory of any GPU.
    pub const MAX_BLOCK: usize = 4096;

    pub fn column_permutation(order: Vec<usize>) -> Self {
        Self { block: 1, signs: Vec::new(), parts: Some(order) }
    }

    /// The order of the columns, if that is all it changes.
    pub fn as_column_permutation(&self) -> Option<&[usize]> {
        self.parts.as_deref().filter(|_| self.signs.is_empty())
    }

    /// That of some whole blocks of the columns. It must have no `parts`.
    pub fn slice_columns(&self, columns: std::ops::Range<usize>) -> Self {
        Self { block: self.block, signs: self.signs[columns].to_vec(), parts: None }
    }

    pub fn is_valid_for(&self, width: usize) -> bool {
        let parts_fit = |parts: &Vec<usize>| {
            width.is_multiple_of(parts.len()) && parts.iter().all(|&part| part < parts.len())
        };
        let is_rotation = self.signs.len() == width
            && self.block.is_power_of_two()
            && self.block <= Self::MAX_BLOCK
            && width.is_multiple_of(self.block);
        self.parts.as_ref().is_none_or(parts_fit)
            && (is_rotation || self.as_column_permutation().is_some_and(|all| all.len() == width))
    }
}
