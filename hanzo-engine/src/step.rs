//! One scheduled step, as plain integers.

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
}

impl Step {
    /// The position of each token in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.start..span.start + span.len)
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
