//! A step on its way from the leader to the other ranks, which have no scheduler and no image encoder.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_backend::Backend;
use hanzo_engine_backend::distributed::ProcessGroup;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::{Batch, CacheSizes, PromptMetadata, ScheduledSequence};
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_layers::MultimodalRows;
use hanzo_engine_types::StateSegment;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct SentStep {
    tokens: Vec<u32>,
    spans: Vec<SentSpan>,
    legs: Vec<(usize, Option<u32>, u32)>,
    counts: CacheSizes,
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

pub fn broadcast_batch(
    group: &ProcessGroup,
    step: &Batch,
    images: &[MultimodalRows],
    backend: &dyn Backend,
) -> Result<()> {
    let span = |span: &ScheduledSequence| SentSpan {
        positions: span.positions(),
        pages: span.block_table.clone(),
        window_pages: span.window_block_table.clone(),
        is_long: span.uses_long_rope,
        outputs: span.num_outputs,
        is_read: span.metadata.is_pooled,
        tiles: span.metadata.images().map(|(start, tile)| [*start, tile.rows, tile.columns]).collect(),
        together: span.metadata.bidirectional_spans.clone(),
    };
    let shapes =
        |image: &MultimodalRows| (image.first_row, image.by_layer.iter().map(|rows| rows.dims()).collect());
    let sent = SentStep {
        tokens: step.tokens.clone(),
        spans: step.sequences.iter().map(span).collect(),
        legs: step.state_segments.iter().map(|leg| (leg.len, leg.from, leg.to)).collect(),
        counts: step.cache_sizes,
        images: images.iter().map(shapes).collect(),
    };
    let values = images.iter().flat_map(|image| &image.by_layer).map(|rows| backend.download(rows.clone()));
    group.send(&sent, &values.collect::<Result<Vec<_>>>()?.concat())
}

pub(super) fn receive_batch(
    group: &ProcessGroup,
    backend: &dyn Backend,
) -> Result<(Batch, Vec<MultimodalRows>)> {
    let (SentStep { tokens, spans, legs, counts, images }, values) = group.receive_and_forward()?;
    let tile = |[start, rows, columns]: [usize; 3]| {
        (start, Arc::new(MultimodalItem::new(RgbImage::default(), rows, columns)))
    };
    let span = |SentSpan { positions, pages, window_pages, is_long, outputs, is_read, tiles, together }| {
        let outline = PromptMetadata {
            multimodal_items: tiles.into_iter().map(tile).collect(),
            bidirectional_spans: together,
            is_pooled: is_read,
            ..PromptMetadata::default()
        };
        let (start, len) = (positions.start, positions.len());
        ScheduledSequence {
            id: 0,
            start,
            len,
            block_table: pages,
            window_block_table: window_pages,
            uses_long_rope: is_long,
            num_outputs: outputs,
            metadata: Arc::new(outline),
        }
    };
    let mut values = values.into_iter();
    let mut upload =
        |[rows, width]: [usize; 2]| backend.upload(values.by_ref().take(rows * width).collect(), width);
    let images = images.into_iter().map(|(first_row, shapes)| MultimodalRows {
        first_row,
        by_layer: shapes.into_iter().map(&mut upload).collect(),
    });
    let legs = legs.into_iter().map(|(len, from, to)| StateSegment { len, from, to }).collect();
    Ok((
        Batch {
            tokens,
            sequences: spans.into_iter().map(span).collect(),
            state_segments: legs,
            cache_sizes: counts,
        },
        images.collect(),
    ))
}
