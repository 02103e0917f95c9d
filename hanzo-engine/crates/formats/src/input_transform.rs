//! A change of basis that a matrix is stored in, and that must therefore be applied to its inputs too.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A permutation of a matrix's columns, a blockwise Hadamard rotation of them, or both.
///
/// With a rotation, each row `w` is stored as `H(signs ⊙ w)`, where `H` transforms each block by itself.
/// UQFF files store this type under these field names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputTransform {
    /// The size of a Hadamard block.
    pub block: usize,
    /// A sign for each column. If this is empty there is no rotation, and only `parts` applies.
    pub signs: Vec<f32>,
    /// The permutation: a stored row is cut into equal parts, and part `i` multiplies part `parts[i]` of the input.
    pub parts: Option<Vec<usize>>,
}

impl InputTransform {
    /// The largest Hadamard block, which must fit in the shared memory of any GPU.
    pub const MAX_BLOCK: usize = 4096;

    /// Stored column `i` multiplies input `order[i]`.
    pub fn column_permutation(order: Vec<usize>) -> Self {
        Self { block: 1, signs: Vec::new(), parts: Some(order) }
    }

    /// The order of the columns, if there is no rotation.
    pub fn as_column_permutation(&self) -> Option<&[usize]> {
        self.parts.as_deref().filter(|_| self.signs.is_empty())
    }

    /// The rotation of some columns alone. They must be whole blocks, and `self` must have no permutation.
    pub fn slice_columns(&self, columns: Range<usize>) -> Self {
        Self { block: self.block, signs: self.signs[columns].to_vec(), parts: None }
    }

    /// Whether it can be applied to rows of `width` columns.
    pub(crate) fn is_valid_for(&self, width: usize) -> bool {
        if let Some(parts) = &self.parts
            && (!width.is_multiple_of(parts.len()) || parts.iter().any(|&part| part >= parts.len()))
        {
            return false;
        }
        let is_rotation = self.signs.len() == width
            && self.block.is_power_of_two()
            && self.block <= Self::MAX_BLOCK
            && width.is_multiple_of(self.block);
        is_rotation || self.as_column_permutation().is_some_and(|order| order.len() == width)
    }
}
