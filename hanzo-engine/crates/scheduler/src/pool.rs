//! Numbered entries of the cache, which sequences share and which outlive them if they have a key.
//!
//! An entry that has a key and no user is idle. Idle entries are evicted in order of expiry: the time of their last use,
//! plus their worth. Time is counted in pages computed, so that a long prompt outlasts many short ones, but not for ever.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLimits {
    pub capacity: usize,
    /// An idle entry is evicted, before the cache grows, once this many later sequences have ended. With zero, none is kept.
    pub cached_sequences: usize,
    /// Idle entries are evicted, before the cache grows, while there are more than this many.
    pub cached_entries: usize,
}

struct Entry<Key> {
    users: usize,
    key: Option<Key>,
    /// For how many pages of other work it is kept beyond an entry of no worth.
    worth: u64,
    /// Only meaningful while it is idle.
    released: Moment,
}

#[derive(Clone, Copy, Default)]
struct Moment {
    sequences_ended: u64,
    pages_computed: u64,
    /// Orders the entries that are otherwise equal.
    entries_released: u64,
}

impl<Key> Entry<Key> {
    fn expiry(&self) -> (u64, u64) {
        (self.released.pages_computed + self.worth, self.released.entries_released)
    }
}

pub(super) struct Pool<Key> {
    limits: PoolLimits,
    entries: Vec<Entry<Key>>,
    blank: Vec<u32>,
    /// Both hold all the idle entries.
    idle_by_age: BTreeMap<u64, u32>,
    idle_by_expiry: BTreeMap<(u64, u64), u32>,
    index: HashMap<Key, u32>,
    now: Moment,
}

impl<Key: Clone + Eq + Hash> Pool<Key> {
    pub fn new(limits: PoolLimits) -> Self {
        Self {
            limits,
            entries: Vec::new(),
            blank: Vec::new(),
            idle_by_age: BTreeMap::new(),
            idle_by_expiry: BTreeMap::new(),
            index: HashMap::new(),
            now: Moment::default(),
        }
    }

    /// How many entries have been handed out.
    pub fn created(&self) -> usize {
        self.entries.len()
    }

    pub fn held(&self) -> usize {
        self.entries.len() - self.blank.len() - self.idle_by_age.len()
    }

    /// Forgets the entries whose numbers are `capacity` or more. None of those may have a user.
    pub fn set_capacity(&mut self, capacity: usize) {
        for number in capacity..self.entries.len() {
            assert_eq!(self.entries[number].users, 0, "an entry in use cannot be forgotten");
            self.hold(number as u32);
            self.unpublish(number as u32);
        }
        self.entries.truncate(capacity);
        self.blank.retain(|&number| (number as usize) < capacity);
        self.limits.capacity = capacity;
    }

    /// Whether `count` entries can be had, starting with these, which were found.
    pub fn has_room(&self, found: &[u32], count: usize) -> bool {
        let shared = found.iter().filter(|&&number| self.entries[number as usize].users > 0).count();
        count.saturating_sub(shared) <= self.limits.capacity - self.held()
    }

    pub fn find(&self, key: &Key) -> Option<u32> {
        self.index.get(key).copied()
    }

    /// Whether its one user may overwrite it.
    pub fn is_private(&self, number: u32) -> bool {
        matches!(self.entries[number as usize], Entry { users: 1, key: None, .. })
    }

    pub fn hold(&mut self, number: u32) -> u32 {
        let entry = &mut self.entries[number as usize];
        if entry.users == 0 && entry.key.is_some() {
            self.idle_by_age.remove(&entry.released.entries_released);
            self.idle_by_expiry.remove(&entry.expiry());
        }
        entry.users += 1;
        number
    }

    /// Raises the worth of an entry that has a user. It never falls while the entry keeps its contents, so a page is worth
    /// at least as much as the pages that follow it, which are of no use without it.
    pub fn raise_worth(&mut self, number: u32, worth: u64) {
        let entry = &mut self.entries[number as usize];
        debug_assert!(entry.users > 0, "an idle entry is indexed by its worth");
        entry.worth = entry.worth.max(worth);
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let may_grow =
            self.entries.len() < self.limits.capacity && self.idle_by_age.len() <= self.limits.cached_entries;
        let number = match self.blank.pop().or_else(|| self.too_old()) {
            Some(number) => number,
            None if may_grow => {
                self.entries.push(Entry { users: 0, key: None, worth: 0, released: self.now });
                self.entries.len() as u32 - 1
            }
            None => *self.idle_by_expiry.values().next()?,
        };
        self.hold(number);
        self.unpublish(number);
        self.entries[number as usize].worth = 0;
        Some(number)
    }

    /// The oldest idle entry, if more sequences have ended since its release than the prefix cache keeps.
    fn too_old(&self) -> Option<u32> {
        self.idle_by_age.values().next().copied().filter(|&number| {
            let released = self.entries[number as usize].released;
            self.now.sequences_ended - released.sequences_ended > self.limits.cached_sequences as u64
        })
    }

    /// Lets others find the entry. If another has this key already, it stays private and this returns false.
    pub fn publish(&mut self, number: u32, key: Key) -> bool {
        let is_new = self.limits.cached_sequences > 0 && !self.index.contains_key(&key);
        if is_new {
            self.entries[number as usize].key = Some(key.clone());
            self.index.insert(key, number);
        }
        is_new
    }

    /// Frees the entry that has this key, unless it is in use.
    pub fn discard(&mut self, key: &Key) {
        if let Some(number) = self.find(key).filter(|&number| self.entries[number as usize].users == 0) {
            self.hold(number);
            self.unpublish(number);
            self.release(number);
        }
    }

    fn unpublish(&mut self, number: u32) {
        if let Some(key) = self.entries[number as usize].key.take() {
            self.index.remove(&key);
        }
    }

    /// Of the entries that a sequence releases with one worth, the first is the first to be evicted.
    pub fn release(&mut self, number: u32) {
        let entry = &mut self.entries[number as usize];
        entry.users -= 1;
        self.now.entries_released += 1;
        match (entry.users, &entry.key) {
            (0, None) => self.blank.push(number),
            (0, Some(_)) => {
                entry.released = self.now;
                self.idle_by_age.insert(self.now.entries_released, number);
                self.idle_by_expiry.insert(entry.expiry(), number);
            }
            _ => {}
        }
    }

    /// Makes all that is idle older, by one sequence that computed this many pages.
    pub fn age(&mut self, pages: usize) {
        self.now.sequences_ended += 1;
        self.now.pages_computed += pages as u64;
    }

    /// Checks the books against the entries that sequences hold.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = u32> + Clone) {
        assert!(self.entries.len() <= self.limits.capacity);
        for (number, entry) in (0..).zip(&self.entries) {
            assert_eq!(entry.users, held.clone().filter(|&held| held == number).count());
            let unused = self.blank.iter().chain(self.idle_by_age.values());
            assert_eq!(unused.filter(|&&unused| unused == number).count(), usize::from(entry.users == 0));
            if entry.users == 0 && entry.key.is_some() {
                assert_eq!(self.idle_by_expiry[&entry.expiry()], number);
            }
            assert!(entry.key.as_ref().is_none_or(|key| self.index[key] == number));
        }
        assert_eq!(self.idle_by_expiry.len(), self.idle_by_age.len());
        assert_eq!(self.index.len(), self.entries.iter().filter(|entry| entry.key.is_some()).count());
    }
}
