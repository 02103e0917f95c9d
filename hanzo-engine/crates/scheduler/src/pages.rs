//! The pool of cache pages, which finds a page by the tokens that it was computed from.

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::pool::{Pool, PoolLimits};

/// Names one exact run of whole pages from the start of a sequence. Ids are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct PrefixId(u64);

impl PrefixId {
    /// A long sequence is rotated differently from its first token on, so it shares nothing with a short one.
    pub fn empty(is_long: bool) -> Self {
        Self(is_long.into())
    }
}

/// What a page was computed from. The tokens themselves are in the key, so text has no hash to collide.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Contents {
    pub tokens: [u32; KV_BLOCK_SIZE],
    /// The tiles that replace any of those tokens, and where each starts.
    pub tiles: Vec<(usize, Digest)>,
    pub adapters: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
struct Page {
    /// The prefix that ends with it, once it has been published.
    prefix: PrefixId,
    /// Whether the draft model has computed it too.
    drafted: bool,
}

pub(super) struct Pages {
    pub pool: Pool<(PrefixId, Contents)>,
    pages: Vec<Page>,
    last_prefix: u64,
}

impl Pages {
    pub fn new(limits: PoolLimits) -> Self {
        Self { pool: Pool::new(limits), pages: Vec::new(), last_prefix: 1 }
    }

    /// The pages that are already computed for the start of `wanted`, and the prefix before and after each.
    pub fn find(&self, empty: PrefixId, wanted: impl Iterator<Item = Contents>) -> (Vec<u32>, Vec<PrefixId>) {
        let (mut pages, mut prefixes) = (Vec::new(), vec![empty]);
        for contents in wanted {
            let Some(page) = self.pool.find(&(prefixes[pages.len()], contents)) else { break };
            pages.push(page);
            prefixes.push(self.pages[page as usize].prefix);
        }
        (pages, prefixes)
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.pool.allocate()?;
        self.pages.resize(self.pool.created(), Page::default());
        self.pages[page as usize] = Page::default();
        Some(page)
    }

    /// Records that `page` now holds `contents`, which follow `prefix`. Returns the longer prefix.
    pub fn publish(&mut self, page: u32, prefix: PrefixId, contents: Contents) -> PrefixId {
        let key = (prefix, contents);
        // If another sequence computed the same page meanwhile, this one stays private.
        if let Some(twin) = self.pool.find(&key) {
            return self.pages[twin as usize].prefix;
        }
        self.pool.publish(page, key);
        self.last_prefix += 1;
        self.pages[page as usize].prefix = PrefixId(self.last_prefix);
        PrefixId(self.last_prefix)
    }

    pub fn mark_drafted(&mut self, pages: &[u32]) {
        pages.iter().for_each(|&page| self.pages[page as usize].drafted = true);
    }

    /// How many of the first of `pages` the draft model has computed.
    pub fn count_drafted(&self, pages: &[u32]) -> usize {
        pages.iter().take_while(|&&page| self.pages[page as usize].drafted).count()
    }
}
