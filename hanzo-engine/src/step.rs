//! One scheduled step, as plain integers.

use std::ops::Range;
use std::sync::Arc;

use crate::picture::Tile;

/// Names a sequence for as long as it is scheduled.
pub(crate) type SequenceId = u64;

#[derive(Debug, Default)]
pub(crate) struct Step {
    /// The spans' tokens, one span after another.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// Every page number in the spans is below this.
    pub page_count: usize,
}

/// The consecutive tokens that one sequence computes in a step.
#[derive(Debug)]
pub(crate) struct Span {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// The sequence's cache pages, in order.
    pub pages: Vec<u32>,
    /// How many of its last tokens need their logits.
    pub outputs: usize,
    pub outline: Arc<Outline>,
}

/// What a prompt's token ids leave unsaid.
#[derive(Debug, Default)]
pub(crate) struct Outline {
    /// The tiles of its images, each with the position of the first token that it replaces, in order.
    pub tiles: Vec<(usize, Arc<Tile>)>,
    /// Runs of tokens that all see each other, in order. A step never ends inside one.
    pub together: Vec<Range<usize>>,
    /// Where the second of a pair of texts starts, for the models that mark it.
    pub second_text: Option<usize>,
}

impl Outline {
    /// The tiles that have a token in `positions`.
    pub fn tiles_in(&self, positions: Range<usize>) -> impl Iterator<Item = &(usize, Arc<Tile>)> {
        let passed = self.tiles.partition_point(|(start, tile)| start + tile.tokens() <= positions.start);
        self.tiles[passed..].iter().take_while(move |(start, _)| *start < positions.end)
    }

    /// The first place from `position` on at which a step may end.
    pub fn next_break(&self, position: usize) -> usize {
        self.together
            .iter()
            .find(|run| run.start < position && position < run.end)
            .map_or(position, |run| run.end)
    }

    /// A token's time, row and column, where a tile takes only as many positions as its longer side has tokens.
    fn place(&self, position: usize) -> [usize; 3] {
        let mut saved = 0;
        for (start, tile) in self.tiles.iter().take_while(|(start, _)| *start <= position) {
            let (origin, index) = (start - saved, position - start);
            if index < tile.tokens() {
                return [origin, origin + index / tile.columns, origin + index % tile.columns];
            }
            saved += tile.tokens() - tile.rows.max(tile.columns);
        }
        [position - saved; 3]
    }
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The positions whose output is needed.
    pub fn output_positions(&self) -> Range<usize> {
        self.start + self.len - self.outputs..self.start + self.len
    }
}

impl Step {
    /// The position of each token in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// The same in three dimensions, for the models that rotate an image's tokens by their row and column.
    pub fn places(&self) -> impl Iterator<Item = [usize; 3]> {
        self.spans.iter().flat_map(|span| span.positions().map(|position| span.outline.place(position)))
    }

    /// The spans as attention takes them: cut so that each part is either causal or seen whole.
    pub fn attention_spans(&self) -> Vec<hanzo_engine_kernels::Span<'_>> {
        let mut parts = Vec::with_capacity(self.spans.len());
        for span in &self.spans {
            let Range { mut start, end } = span.positions();
            let mut cut_at = |cut: usize, ahead| {
                let len = cut.clamp(start, end) - start;
                parts.extend((len > 0).then_some(hanzo_engine_kernels::Span {
                    start,
                    len,
                    ahead,
                    pages: &span.pages,
                }));
                start += len;
            };
            for run in &span.outline.together {
                cut_at(run.start, 0);
                cut_at(run.end, usize::MAX);
            }
            cut_at(end, 0);
        }
        parts
    }

    /// The indices of the tokens whose logits are needed.
    pub fn output_rows(&self) -> Vec<usize> {
        let mut end = 0;
        let rows = self.spans.iter().flat_map(|span| {
            end += span.len;
            end - span.outputs..end
        });
        rows.collect()
    }
}
