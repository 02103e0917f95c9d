//! A step on its way from the leader to the other ranks, which have no scheduler and no image encoder.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_kernels::Leg;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::backend::Backend;
use crate::cluster::Group;
use crate::nn::ImageRows;
use crate::picture::{Picture, Tile};
use crate::step::{Outline, Shares, Span, Step};

#[derive(Serialize, Deserialize)]
struct SentStep {
    tokens: Vec<u32>,
    spans: Vec<SentSpan>,
    legs: Vec<(usize, Option<u32>, u32)>,
    counts: Shares,
    /// Each one's first row, and the shape of what it has for each layer. Their values follow.
    images: Vec<(usize, Vec<[usize; 2]>)>,
}

#[derive(Serialize, Deserialize)]
struct SentSpan {
    positions: Range<usize>,
    pages: Vec<u32>,
    window_pages: Vec<u32>,
    is_long: bool,
    outputs: usize,
    is_read: bool,
    /// Each one's position, rows and columns.
    tiles: Vec<[usize; 3]>,
    together: Vec<Range<usize>>,
}

pub(in crate::runner) fn announce(
    group: &Group,
    step: &Step,
    images: &[ImageRows],
    backend: &dyn Backend,
) -> Result<()> {
    let span = |span: &Span| SentSpan {
        positions: span.positions(),
        pages: span.pages.clone(),
        window_pages: span.window_pages.clone(),
        is_long: span.is_long,
        outputs: span.outputs,
        is_read: span.outline.is_read,
        tiles: span.outline.pictures().map(|(start, tile)| [*start, tile.rows, tile.columns]).collect(),
        together: span.outline.together.clone(),
    };
    let shapes =
        |image: &ImageRows| (image.first_row, image.by_layer.iter().map(|rows| rows.dims()).collect());
    let sent = SentStep {
        tokens: step.tokens.clone(),
        spans: step.spans.iter().map(span).collect(),
        legs: step.legs.iter().map(|leg| (leg.len, leg.from, leg.to)).collect(),
        counts: step.counts,
        images: images.iter().map(shapes).collect(),
    };
    let values = images.iter().flat_map(|image| &image.by_layer).map(|rows| backend.download(rows.clone()));
    group.send(&sent, &values.collect::<Result<Vec<_>>>()?.concat())
}

pub(super) fn receive(group: &Group, backend: &dyn Backend) -> Result<(Step, Vec<ImageRows>)> {
    let (SentStep { tokens, spans, legs, counts, images }, values) = group.relay()?;
    let tile =
        |[start, rows, columns]: [usize; 3]| (start, Arc::new(Tile::new(Picture::default(), rows, columns)));
    let span = |SentSpan { positions, pages, window_pages, is_long, outputs, is_read, tiles, together }| {
        let outline =
            Outline { tiles: tiles.into_iter().map(tile).collect(), together, is_read, ..Outline::default() };
        let (start, len) = (positions.start, positions.len());
        Span { sequence: 0, start, len, pages, window_pages, is_long, outputs, outline: Arc::new(outline) }
    };
    let mut values = values.into_iter();
    let mut upload =
        |[rows, width]: [usize; 2]| backend.upload(values.by_ref().take(rows * width).collect(), width);
    let images = images.into_iter().map(|(first_row, shapes)| ImageRows {
        first_row,
        by_layer: shapes.into_iter().map(&mut upload).collect(),
    });
    let legs = legs.into_iter().map(|(len, from, to)| Leg { len, from, to }).collect();
    Ok((Step { tokens, spans: spans.into_iter().map(span).collect(), legs, counts }, images.collect()))
}
