//! Stands in for the image libraries in a build without them.

use super::{Detail, Filter, lacks_feature};
use crate::picture::Picture;
use crate::{Image, Result};

pub(crate) fn with_picture<T>(_: &Image, _: Detail, _: impl FnOnce(Picture) -> Result<T>) -> Result<T> {
    Err(lacks_feature("vision", "images"))
}

pub(crate) fn resize(_: Picture, _: usize, _: usize, _: Filter) -> Result<Picture> {
    Err(lacks_feature("vision", "images"))
}
