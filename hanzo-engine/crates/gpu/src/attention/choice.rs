//! Chooses the kernel of paged attention: the fastest for its cache that has passed its self-check.

use std::fmt;

use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::kv_cache::HeadLayout;
use super::{AttentionMetadata, PagedAttentionArgs, PagedKvCache, cooperative, portable, tensor_core};
use crate::cooperative::CooperativeMatrices;
use crate::floats::F16;
use crate::self_check::{FastKernel, exact_noise, relative_error};
use crate::{Error, Gpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum AttentionKernel {
    Portable,
    Cooperative(CooperativeMatrices),
    Ptx,
}

impl AttentionKernel {
    /// The query rows that one worker takes.
    pub fn band_rows(self) -> usize {
        match self {
            Self::Portable => portable::ROWS,
            Self::Cooperative(_) => cooperative::ROWS,
            Self::Ptx => tensor_core::ROWS,
        }
    }

    /// A context is not split into ranges of fewer blocks than this.
    pub fn min_blocks_per_split(self) -> usize {
        if self == Self::Ptx { 2 } else { 4 }
    }
}

/// A kernel, as compiled for one kind of head.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct AttentionVariant {
    kernel: AttentionKernel,
    head: HeadLayout,
}

impl fmt::Display for AttentionVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention of {}-bit heads of {} on ", 32 / self.head.per_word, self.head.dim)?;
        match self.kernel {
            AttentionKernel::Portable => f.write_str("F32"),
            AttentionKernel::Cooperative(instruction) => instruction.fmt(f),
            AttentionKernel::Ptx => f.write_str("mma"),
        }
    }
}

impl Gpu {
    pub(super) fn choose_attention(&self, head: HeadLayout) -> AttentionKernel {
        let ptx = self.features.ptx.filter(|_| tensor_core::supports(head.small, head.dim));
        let fits = head.small == Some(F16) && cooperative::shared_bytes(head) <= self.max_shared_bytes();
        let cooperative = self.features.cooperative.filter(|_| fits);
        let fast = [ptx.map(|_| AttentionKernel::Ptx), cooperative.map(AttentionKernel::Cooperative)];
        let passes = |&kernel: &AttentionKernel| {
            let variant = FastKernel::Attention(AttentionVariant { kernel, head });
            self.passes_self_check(variant, || self.attention_error(kernel, head))
        };
        fast.into_iter().flatten().find(passes).unwrap_or(AttentionKernel::Portable)
    }

    /// Runs `kernel` beside the portable one on a prompt and on a decoding step, with the context whole and
    /// split.
    fn attention_error(&self, kernel: AttentionKernel, head: HeadLayout) -> Result<f32, Error> {
        const KV_HEADS: usize = 2;
        const GROUP: usize = 3;
        const CONTEXT: usize = 150;

        let block_table = Vec::from_iter((0..CONTEXT.div_ceil(KV_BLOCK_SIZE) as u32).rev());
        let metadata_of = |start: usize| {
            let span = AttentionSpan { start, len: CONTEXT - start, lookahead: 0, block_table: &block_table };
            self.upload_attention_metadata(AttentionMetadata::new(&[span]))
        };
        let mut cache = PagedKvCache::new(head, KV_HEADS);
        self.grow_kv_cache(&mut cache, block_table.len())?;
        let [keys, values] = [1, 2].map(|seed| self.upload(exact_noise(seed, CONTEXT * KV_HEADS * head.dim)));
        self.write_kv_cache(&cache, &metadata_of(0), [&keys, &values]);

        let run = |kernel| {
            let mut outputs = Vec::new();
            for (tokens, window, max_splits) in [(21, Some(100), 1), (1, None, 4)] {
                let args = PagedAttentionArgs {
                    queries: &self.upload(exact_noise(3, tokens * KV_HEADS * GROUP * head.dim)),
                    metadata: &metadata_of(CONTEXT - tokens),
                    scale: 0.5 / (head.dim as f32).sqrt(),
                    window,
                    soft_cap: None,
                    sinks: None,
                };
                outputs
                    .extend(self.download::<f32>(self.launch_attention(kernel, &cache, args, max_splits))?);
            }
            Ok::<_, Error>(outputs)
        };
        let expected = run(AttentionKernel::Portable)?;
        Ok(relative_error(&run(kernel)?, &expected, head.dim))
    }
}
