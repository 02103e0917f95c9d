//! Numbered entries of the cache, which sequences share and which outlive them if they have a key.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLimits {
    pub capacity: usize,
    /// Idle entries are reused, before the cache grows, once this many later sequences have ended. With zero, none is kept.
    pub cached_sequences: usize,
    /// The same, once more than this many are idle.
    pub cached_entries: usize,
}

struct Entry<Key> {
    users: usize,
    key: Option<Key>,
    /// Its place in `Pool::idle`, when it has a key and no user.
    idle_since: Moment,
}

/// How many sequences had ended, the current one included, and how many entries had been released.
type Moment = (u64, u64);

pub(super) struct Pool<Key> {
    limits: PoolLimits,
    entries: Vec<Entry<Key>>,
    blank: Vec<u32>,
    idle: BTreeMap<Moment, u32>,
    index: HashMap<Key, u32>,
    now: Moment,
}

impl<Key: Clone + Eq + Hash> Pool<Key> {
    pub fn new(limits: PoolLimits) -> Self {
        let (entries, blank, idle, index) = Default::default();
        Self { limits, entries, blank, idle, index, now: (1, 0) }
    }

    /// How many entries have ever been handed out.
    pub fn created(&self) -> usize {
        self.entries.len()
    }

    pub fn held(&self) -> usize {
        self.entries.len() - self.blank.len() - self.idle.len()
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
        if entry.users == 0 {
            self.idle.remove(&entry.idle_since);
        }
        entry.users += 1;
        number
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let number = match self.blank.pop() {
            Some(number) => number,
            None if self.entries.len() < self.limits.capacity && !self.has_stale_entry() => {
                self.entries.push(Entry { users: 0, key: None, idle_since: self.now });
                self.entries.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        self.entries[number as usize].users = 1;
        self.unpublish(number);
        Some(number)
    }

    fn has_stale_entry(&self) -> bool {
        self.idle.keys().next().is_some_and(|&(ended, _)| {
            self.now.0 - ended > self.limits.cached_sequences as u64
                || self.idle.len() > self.limits.cached_entries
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

    /// Of the entries that a sequence releases, the first is the first to be reused.
    pub fn release(&mut self, number: u32) {
        let entry = &mut self.entries[number as usize];
        entry.users -= 1;
        self.now.1 += 1;
        match (entry.users, &entry.key) {
            (0, None) => self.blank.push(number),
            (0, Some(_)) => {
                entry.idle_since = self.now;
                self.idle.insert(self.now, number);
            }
            _ => {}
        }
    }

    /// Makes all that is idle one sequence older.
    pub fn age(&mut self) {
        self.now.0 += 1;
    }

    /// Checks the books against the entries that sequences hold.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = u32> + Clone) {
        assert!(self.entries.len() <= self.limits.capacity);
        for (number, entry) in (0..).zip(&self.entries) {
            assert_eq!(entry.users, held.clone().filter(|&held| held == number).count());
            let unused = self.blank.iter().chain(self.idle.values()).filter(|&&unused| unused == number);
            assert_eq!(unused.count(), usize::from(entry.users == 0));
            assert!(entry.key.as_ref().is_none_or(|key| self.index[key] == number));
        }
        assert_eq!(self.index.len(), self.entries.iter().filter(|entry| entry.key.is_some()).count());
    }
}
