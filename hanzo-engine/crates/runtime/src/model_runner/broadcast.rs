//! Sends a batch from the leader to the other ranks, which have no scheduler and no multimodal encoders.
//!
//! A message is a header and a list of floats. The header has the batch's integers, and the floats are the embeddings that
//! the leader's encoders made. The `rename`s fix the header's keys on the wire.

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
struct BatchHeader {
    tokens: Vec<u32>,
    sequences: Vec<SequenceHeader>,
    /// The `len`, `from` and `to` of each.
    state_segments: Vec<(usize, Option<u32>, u32)>,
    cache_sizes: CacheSizes,
    /// For each `MultimodalRows`, its first row and the shapes of its tensors.
    multimodal_shapes: Vec<(usize, Vec<[usize; 2]>)>,
}

/// As much of a `ScheduledSequence` as the layers read.
#[derive(Serialize, Deserialize)]
struct SequenceHeader {
    positions: Range<usize>,
    preceding_tokens: Vec<u32>,
    block_table: Vec<u32>,
    window_block_table: Vec<u32>,
    uses_long_rope: bool,
    num_outputs: usize,
    is_pooled: bool,
    /// The position, rows and columns of each image, from which M-RoPE's positions follow.
    image_grids: Vec<[usize; 3]>,
    bidirectional_spans: Vec<Range<usize>>,
}

impl SequenceHeader {
    fn new(sequence: &ScheduledSequence) -> Self {
        let metadata = &sequence.metadata;
        Self {
            positions: sequence.positions(),
            preceding_tokens: sequence.preceding_tokens.clone(),
            block_table: sequence.block_table.clone(),
            window_block_table: sequence.window_block_table.clone(),
            uses_long_rope: sequence.uses_long_rope,
            num_outputs: sequence.num_outputs,
            is_pooled: metadata.is_pooled,
            image_grids: metadata
                .images()
                .map(|(start, image)| [*start, image.rows, image.columns])
                .collect(),
            bidirectional_spans: metadata.bidirectional_spans.clone(),
        }
    }

    fn into_sequence(self) -> ScheduledSequence {
        let mut metadata = PromptMetadata {
            bidirectional_spans: self.bidirectional_spans,
            is_pooled: self.is_pooled,
            ..PromptMetadata::default()
        };
        for [start, rows, columns] in self.image_grids {
            let without_pixels = MultimodalItem::new(RgbImage::default(), rows, columns);
            metadata.multimodal_items.push((start, Arc::new(without_pixels)));
        }
        ScheduledSequence {
            id: 0,
            start: self.positions.start,
            len: self.positions.len(),
            preceding_tokens: self.preceding_tokens,
            block_table: self.block_table,
            window_block_table: self.window_block_table,
            uses_long_rope: self.uses_long_rope,
            num_outputs: self.num_outputs,
            metadata: Arc::new(metadata),
        }
    }
}

pub(super) fn broadcast_batch(
    group: &ProcessGroup,
    batch: &Batch,
    multimodal_rows: &[MultimodalRows],
    backend: &dyn Backend,
) -> Result<()> {
    let mut multimodal_shapes = Vec::new();
    let mut values = Vec::new();
    for rows in multimodal_rows {
        multimodal_shapes.push((rows.first_row, rows.by_layer.iter().map(|tensor| tensor.dims()).collect()));
        for tensor in &rows.by_layer {
            values.extend(backend.download(tensor.clone())?);
        }
    }
    let header = BatchHeader {
        tokens: batch.tokens.clone(),
        sequences: batch.sequences.iter().map(SequenceHeader::new).collect(),
        state_segments: batch
            .state_segments
            .iter()
            .map(|segment| (segment.len, segment.from, segment.to))
            .collect(),
        cache_sizes: batch.cache_sizes,
        multimodal_shapes,
    };
    group.send(&header, &values)
}

pub(super) fn receive_batch(
    group: &ProcessGroup,
    backend: &dyn Backend,
) -> Result<(Batch, Vec<MultimodalRows>)> {
    let (header, values) = group.receive_and_forward::<BatchHeader>()?;
    let batch = Batch {
        tokens: header.tokens,
        sequences: header.sequences.into_iter().map(SequenceHeader::into_sequence).collect(),
        state_segments: header
            .state_segments
            .into_iter()
            .map(|(len, from, to)| StateSegment { len, from, to })
            .collect(),
        cache_sizes: header.cache_sizes,
    };

    let mut values = values.into_iter();
    let mut multimodal_rows = Vec::new();
    for (first_row, shapes) in header.multimodal_shapes {
        let mut by_layer = Vec::new();
        for [num_rows, width] in shapes {
            by_layer.push(backend.upload(values.by_ref().take(num_rows * width).collect(), width));
        }
        multimodal_rows.push(MultimodalRows { first_row, by_layer });
    }
    Ok((batch, multimodal_rows))
}
