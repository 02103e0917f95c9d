//! The check that a request's number is within its limits.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Error, Result};

/// Fails with an error that names the field, if `value` is given and is outside `range`.
pub fn check_range<T>(name: &'static str, value: Option<T>, range: RangeInclusive<T>) -> Result<()>
where
    T: PartialOrd + Display,
{
    if value.is_some_and(|value| !range.contains(&value)) {
        return Err(Error::argument(
            name,
            format!("it must be between {} and {}", range.start(), range.end()),
        ));
    }
    Ok(())
}
