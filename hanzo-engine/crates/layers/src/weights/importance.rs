//! Importance matrices (llama.cpp's imatrix): using one to guide quantization, and measuring one.
//!
//! The importance of a weight's column is the sum of the squares of the inputs that it was multiplied by, over some
//! calibration text. The quantizer spends its precision on the important columns.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::imatrix::ImportanceMatrix;

use super::names::unwrapped_name;

/// No column counts for less than this fraction of the mean, since the calibration text is only a sample.
const MIN_RELATIVE_IMPORTANCE: f32 = 0.01;

/// Layers that one format fuses and another does not. They read the same input, so they have the same importance.
const FUSED_EQUIVALENTS: [(&str, &str); 2] = [("gate_up_proj", "up_proj"), ("qkv_proj", "q_proj")];

/// An importance matrix, keyed by tensor names without their wrapper modules.
#[derive(Clone, Debug, Default)]
pub struct Importance(Arc<ImportanceMatrix>);

impl Importance {
    /// Takes each weight's name, with the sum of squared inputs for each of its columns.
    pub fn new(squares: impl IntoIterator<Item = (String, Vec<f32>)>) -> Self {
        let entries = squares.into_iter().map(|(name, squares)| (unwrapped_name(&name).to_owned(), squares));
        Self(Arc::new(entries.collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The importance of each column of each of the `groups` of the weight `name`, relative to its group's mean.
    ///
    /// `None` if that weight was not measured.
    pub(super) fn column_weights(
        &self,
        name: &str,
        groups: usize,
        columns: usize,
    ) -> Result<Option<Vec<f32>>> {
        let Some(squares) = self.find(unwrapped_name(name)) else { return Ok(None) };
        if squares.len() != groups * columns {
            let reason = format!(
                "it was made for another model: it has {} values for `{name}`, which needs {}",
                squares.len(),
                groups * columns
            );
            return Err(Error::argument("imatrix", reason));
        }
        let mut weights = Vec::with_capacity(squares.len());
        for group in squares.chunks(columns) {
            let mean = (group.iter().map(|&square| f64::from(square)).sum::<f64>() / columns as f64) as f32;
            if mean.is_normal() {
                weights.extend(group.iter().map(|square| square / mean + MIN_RELATIVE_IMPORTANCE));
            } else {
                // No token used this expert, so its columns count equally.
                weights.extend(group.iter().map(|_| 1.0));
            }
        }
        Ok(Some(weights))
    }

    fn find(&self, name: &str) -> Option<&Vec<f32>> {
        let as_unfused = |(fused, unfused): &(&str, &str)| self.0.get(&name.replace(fused, unfused));
        self.0.get(name).or_else(|| FUSED_EQUIVALENTS.iter().find_map(as_unfused))
    }
}

/// Measures an importance matrix, while a model that was loaded with it runs on some text.
#[derive(Clone, Debug, Default)]
pub struct Calibration(Arc<Mutex<BTreeMap<String, InputStatistics>>>);

impl Calibration {
    /// Returns the recorder for weights that read the same input, and that have `total_columns` over all groups.
    pub(super) fn register(
        &self,
        names: impl Iterator<Item = String>,
        total_columns: usize,
    ) -> InputStatistics {
        let statistics = InputStatistics(Arc::new(Mutex::new(vec![0.0; total_columns])));
        lock(&self.0).extend(names.map(|name| (name, statistics.clone())));
        statistics
    }

    /// The importance that has been measured so far.
    pub fn importance(&self) -> Importance {
        let by_name = lock(&self.0);
        Importance::new(by_name.iter().map(|(name, statistics)| (name.clone(), lock(&statistics.0).clone())))
    }
}

/// The running sum of squared inputs, for each column of each group of one matmul.
#[derive(Clone, Debug)]
pub(super) struct InputStatistics(Arc<Mutex<Vec<f32>>>);

impl InputStatistics {
    /// Adds the rows of `x`. For a grouped layer, `group_ids` lists the same number of groups for each row.
    pub fn record(&self, x: &[f32], columns: usize, group_ids: Option<&[u32]>) {
        let mut sums = lock(&self.0);
        let row_count = x.len() / columns;
        for (index, row) in x.chunks_exact(columns).enumerate() {
            let groups = match group_ids {
                Some(group_ids) => {
                    let groups_per_row = group_ids.len() / row_count;
                    &group_ids[index * groups_per_row..][..groups_per_row]
                }
                None => &[0],
            };
            for &group in groups {
                for (sum, value) in sums[group as usize * columns..].iter_mut().zip(row) {
                    *sum += value * value;
                }
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
