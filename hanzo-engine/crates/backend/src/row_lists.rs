//! Lists of the rows of a latent cache, which say what each token reads or writes, and how sparse attention cuts them down.

use std::borrow::Cow;
use std::sync::Arc;

use hanzo_engine_types::LatentReads;

use crate::top_k_indices;

/// A list of cache rows for each token, or for each group of tokens. Any backend takes lists from any other.
#[derive(Clone)]
pub enum RowLists {
    OnHost(Arc<LatentReads>),
    /// Lists that a GPU has, and may have computed.
    #[cfg(feature = "gpu")]
    OnGpu(crate::gpu::GpuRowLists),
}

impl From<LatentReads> for RowLists {
    fn from(lists: LatentReads) -> Self {
        Self::OnHost(Arc::new(lists))
    }
}

impl RowLists {
    /// The lists on the host. This waits for a GPU that has them, and panics if that GPU has failed.
    pub fn to_host(&self) -> Cow<'_, LatentReads> {
        match self {
            Self::OnHost(lists) => Cow::Borrowed(lists),
            #[cfg(feature = "gpu")]
            Self::OnGpu(lists) => Cow::Owned(lists.download()),
        }
    }

    /// No list has more rows than this. On a GPU it is rounded up, so that it holds for every replay of a graph.
    pub fn max_len(&self) -> usize {
        match self {
            Self::OnHost(lists) => lists.tokens.iter().map(|range| range.len()).max().unwrap_or(0),
            #[cfg(feature = "gpu")]
            Self::OnGpu(lists) => lists.max_len(),
        }
    }
}

/// What sparse attention keeps of a list: its `top_k` best whole groups of `group_size` consecutive rows, in their order,
/// and then the rows after its last whole group. The earlier group wins a tie.
#[derive(Clone, Copy)]
pub struct Sparsity {
    pub top_k: usize,
    pub group_size: usize,
}

impl Sparsity {
    /// Whether every list would be kept whole, so that nothing need be scored.
    pub fn keeps_all(self, lists: &RowLists) -> bool {
        self.keeps_whole(lists.max_len())
    }

    fn keeps_whole(self, len: usize) -> bool {
        len / self.group_size <= self.top_k
    }

    /// Cuts the lists down on the host.
    ///
    /// `score` is given the last row of each whole group, except in the lists that are kept whole, for which it is given
    /// an empty list. It returns the scores of the first list's rows, then those of the second's, and so on.
    pub(crate) fn select(
        self,
        lists: &LatentReads,
        score: impl FnOnce(&LatentReads) -> Vec<f32>,
    ) -> RowLists {
        let mut keys = LatentReads::default();
        for range in &lists.tokens {
            let start = keys.rows.len();
            if !self.keeps_whole(range.len()) {
                let last_rows = lists.rows[range.clone()].iter().skip(self.group_size - 1);
                keys.rows.extend(last_rows.step_by(self.group_size));
            }
            keys.tokens.push(start..keys.rows.len());
        }
        let scores = score(&keys);

        let mut kept = LatentReads::default();
        for (range, scored) in lists.tokens.iter().zip(keys.tokens) {
            let start = kept.rows.len();
            let (groups, rest) = lists.rows[range.clone()].split_at(scored.len() * self.group_size);
            for group in top_k_indices(&scores[scored], self.top_k) {
                kept.rows.extend(&groups[group * self.group_size..][..self.group_size]);
            }
            kept.rows.extend(rest);
            kept.tokens.push(start..kept.rows.len());
        }
        kept.into()
    }
}
