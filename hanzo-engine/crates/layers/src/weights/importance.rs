//! How much each column of each matrix matters, which guides quantization, and measuring that.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::imatrix::ImportanceMatrix;

use super::names::bare;

/// No column counts for less than this share of the mean, since the text that was measured is only a sample.
const FLOOR: f32 = 0.01;

#[derive(Clone, Debug, Default)]
pub struct Importance(Arc<ImportanceMatrix>);

impl Importance {
    pub fn new(squares: impl IntoIterator<Item = (String, Vec<f32>)>) -> Self {
        Self(Arc::new(squares.into_iter().map(|(name, squares)| (bare(&name).to_owned(), squares)).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A weight for each column of each of a stack's `count` matrices, if any were measured.
    pub(super) fn of(&self, name: &str, count: usize, columns: usize) -> Result<Option<Vec<f32>>> {
        // Layers that one format fuses and another does not have the same input.
        let twins = [("", ""), ("gate_up_proj", "up_proj"), ("qkv_proj", "q_proj")];
        let Some(squares) = twins.iter().find_map(|(own, other)| self.0.get(&bare(name).replace(own, other)))
        else {
            return Ok(None);
        };
        if squares.len() != count * columns {
            let reason = format!(
                "it was made for another model: it has {} values for `{name}`, which needs {}",
                squares.len(),
                count * columns
            );
            return Err(Error::argument("imatrix", reason));
        }
        let relative = squares.chunks(columns).flat_map(|own| {
            let mean = (own.iter().map(|&square| f64::from(square)).sum::<f64>() / columns as f64) as f32;
            own.iter().map(move |square| if mean.is_normal() { square / mean + FLOOR } else { 1.0 })
        });
        Ok(Some(relative.collect()))
    }
}

/// The sums of the squares of some matrices' inputs.
#[derive(Clone, Debug)]
pub(super) struct Sums(Arc<Mutex<Vec<f32>>>);

impl Sums {
    /// Each row of `x` has an equal share of the `choices` among a stack's matrices.
    pub fn add(&self, x: &[f32], columns: usize, choices: Option<&[u32]>) {
        let (mut sums, rows) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), x.len() / columns);
        let products = choices.map_or(rows, <[u32]>::len);
        for product in 0..products {
            let matrix = choices.map_or(0, |choices| choices[product] as usize);
            let row = &x[product / (products / rows) * columns..][..columns];
            sums[matrix * columns..].iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
        }
    }
}

/// Collects what a model's matrices are given while it reads a text.
#[derive(Clone, Debug, Default)]
pub struct Calibration(Arc<Mutex<BTreeMap<String, Sums>>>);

impl Calibration {
    pub(super) fn watch(&self, names: impl Iterator<Item = String>, len: usize) -> Sums {
        let sums = Sums(Arc::new(Mutex::new(vec![0.0; len])));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(names.map(|name| (name, sums.clone())));
        sums
    }

    pub fn importance(&self) -> Importance {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Importance::new(all.iter().map(|(name, sums)| {
            (name.clone(), sums.0.lock().unwrap_or_else(PoisonError::into_inner).clone())
        }))
    }
}
