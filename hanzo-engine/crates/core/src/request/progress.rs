//! What requests for whole jobs share.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::{Error, Result};

/// Is told how many steps are done, and how many there can be.
#[derive(Clone, Default)]
pub struct ProgressCallback(pub Option<Arc<dyn Fn(usize, usize) + Send + Sync>>);

impl ProgressCallback {
    pub fn report(&self, done: usize, total: usize) {
        self.0.iter().for_each(|report| report(done, total));
    }
}

impl std::fmt::Debug for ProgressCallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Progress")
    }
}

pub fn check_range<T>(name: &'static str, value: Option<T>, range: RangeInclusive<T>) -> Result<()>
where
    T: PartialOrd + std::fmt::Display,
{
    match value.filter(|value| !range.contains(value)) {
        Some(_) => {
            Err(Error::argument(name, format!("it must be between {} and {}", range.start(), range.end())))
        }
        None => Ok(()),
    }
}
