//! The pool of cache pages, and the index that finds a page by the tokens that it was computed from.

use std::collections::{BTreeMap, HashMap};

use hanzo_engine_kernels::PAGE_TOKENS;

use crate::picture::Digest;

/// Names one exact run of whole pages from the start of a sequence. Ids are never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct PrefixId(u64);

/// What a page was computed from. The tokens themselves are in the key, so text has no hash to collide.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Contents {
    pub tokens: [u32; PAGE_TOKENS],
    /// The tiles that replace any of those tokens, and where each starts.
    pub tiles: Vec<(usize, Digest)>,
}

type Key = (PrefixId, Contents);

/// How many pages there may be, and how many are kept for their prefix when nothing uses them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageLimits {
    pub capacity: usize,
    /// Prefixes are shared in whole blocks of this many.
    pub pages_per_block: usize,
    /// Idle pages are reused, before the cache grows, once this many later sequences have ended. Zero
    /// turns prefix caching off.
    pub cached_sequences: usize,
    /// The same, once more than this many pages are idle.
    pub cached_pages: usize,
}

#[derive(Default)]
struct Page {
    users: usize,
    key: Option<Key>,
    /// Whether the draft model has computed it too.
    drafted: bool,
    /// Its place in `PagePool::idle`, when it has a key and no user.
    idle_since: (u64, usize),
}

pub(super) struct PagePool {
    limits: PageLimits,
    pages: Vec<Page>,
    blank: Vec<u32>,
    /// Oldest first, and within one sequence its last page first.
    idle: BTreeMap<(u64, usize), u32>,
    index: HashMap<Key, (u32, PrefixId)>,
    releases: u64,
    last_prefix: u64,
}

impl PagePool {
    pub fn new(limits: PageLimits) -> Self {
        let (idle, index) = Default::default();
        Self { limits, pages: Vec::new(), blank: Vec::new(), idle, index, releases: 0, last_prefix: 0 }
    }

    /// How many pages have ever been handed out.
    pub fn created(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.limits.capacity - self.pages.len() + self.blank.len() + self.idle.len()
    }

    /// Takes `count` pages for a new sequence, starting with those already computed for its contents.
    /// Returns the pages, how many were computed, and the prefix that those hold.
    pub fn admit(
        &mut self,
        wanted: impl Iterator<Item = Contents>,
        count: usize,
    ) -> Option<(Vec<u32>, usize, PrefixId)> {
        let (mut pages, mut prefixes) = (Vec::new(), vec![PrefixId::default()]);
        for contents in wanted {
            let Some(&(page, longer)) = self.index.get(&(prefixes[pages.len()], contents)) else { break };
            pages.push(page);
            prefixes.push(longer);
        }
        pages.truncate(pages.len() - pages.len() % self.limits.pages_per_block);
        let shared = pages.iter().filter(|&&page| self.pages[page as usize].users > 0).count();
        if count - shared > self.available() {
            return None;
        }
        for &page in &pages {
            let page = &mut self.pages[page as usize];
            if page.users == 0 {
                self.idle.remove(&page.idle_since);
            }
            page.users += 1;
        }
        let computed = pages.len();
        pages.extend((computed..count).map_while(|_| self.allocate()));
        Some((pages, computed, prefixes[computed]))
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let page = match self.blank.pop() {
            Some(page) => page,
            None if self.pages.len() < self.limits.capacity && !self.has_stale_page() => {
                self.pages.push(Page::default());
                self.pages.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        let old = std::mem::replace(&mut self.pages[page as usize], Page { users: 1, ..Page::default() });
        if let Some(key) = old.key {
            self.index.remove(&key);
        }
        Some(page)
    }

    fn has_stale_page(&self) -> bool {
        self.idle.keys().next().is_some_and(|&(release, _)| {
            self.releases - release >= self.limits.cached_sequences as u64
                || self.idle.len() > self.limits.cached_pages
        })
    }

    /// Records that `page` now holds `contents`, which follow `prefix`. Returns the longer prefix.
    pub fn publish(&mut self, page: u32, prefix: PrefixId, contents: Contents) -> PrefixId {
        if self.limits.cached_sequences == 0 {
            return prefix;
        }
        // If another sequence computed the same page meanwhile, this one stays private.
        let entry = self.index.entry((prefix, contents)).or_insert_with_key(|key| {
            self.last_prefix += 1;
            self.pages[page as usize].key = Some(key.clone());
            (page, PrefixId(self.last_prefix))
        });
        entry.1
    }

    pub fn mark_drafted(&mut self, pages: &[u32]) {
        pages.iter().for_each(|&page| self.pages[page as usize].drafted = true);
    }

    /// How many of the first of `pages` the draft model has computed.
    pub fn count_drafted(&self, pages: &[u32]) -> usize {
        pages.iter().take_while(|&&page| self.pages[page as usize].drafted).count()
    }

    /// Gives back all the pages of a sequence.
    pub fn release(&mut self, pages: Vec<u32>) {
        self.releases += 1;
        for (order, number) in pages.into_iter().rev().enumerate() {
            let page = &mut self.pages[number as usize];
            page.users -= 1;
            match (page.users, &page.key) {
                (0, None) => self.blank.push(number),
                (0, Some(_)) => {
                    page.idle_since = (self.releases, order);
                    self.idle.insert(page.idle_since, number);
                }
                _ => {}
            }
        }
    }

    /// Checks the books against the pages that sequences hold.
    #[cfg(test)]
    pub fn audit(&self, held: &[u32]) {
        assert!(self.pages.len() <= self.limits.capacity);
        for (number, page) in (0..).zip(&self.pages) {
            assert_eq!(page.users, held.iter().filter(|&&held| held == number).count());
            let unused = self.blank.iter().chain(self.idle.values()).filter(|&&unused| unused == number);
            assert_eq!(unused.count(), usize::from(page.users == 0));
            assert!(page.key.as_ref().is_none_or(|key| self.index[key].0 == number));
        }
        assert_eq!(self.index.len(), self.pages.iter().filter(|page| page.key.is_some()).count());
    }
}
