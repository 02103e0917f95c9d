//! An LRU cache of responses, for the requests that name one by `previous_response_id` or an item of one by its id.
//!
//! Entries are kept as JSON text, which is far smaller than parsed values.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::common::ApiError;
use crate::common::parse::JsonSize;

const MAX_RESPONSES: usize = 4096;
const DEFAULT_BYTES: usize = 64 << 20;

/// Up to 4,096 responses, in memory. The least recently used are evicted first. Clones share them.
#[derive(Clone)]
pub struct ResponseStore {
    /// The most recently used is at the back.
    entries: Arc<Mutex<VecDeque<Arc<Entry>>>>,
    max_bytes: usize,
}

struct Entry {
    id: String,
    response: String,
    /// The JSON of all the items so far, so that it does not depend on earlier responses being kept.
    conversation: StoredJson,
    /// Each output item by itself, so that resolving a reference parses only that item.
    output: Vec<StoredJson>,
}

struct StoredJson {
    text: String,
    /// The bytes that the text takes once it is parsed into a request.
    memory_needed: usize,
}

impl ResponseStore {
    /// An empty store that holds this many bytes of JSON. The default holds 64 MiB.
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: Arc::default(), max_bytes }
    }

    /// A response's JSON.
    pub fn get(&self, id: &str) -> Result<String, ApiError> {
        self.find(id).map(|entry| entry.response.clone())
    }

    /// Forgets a response. The responses that continued it still have its items.
    pub fn delete(&self, id: &str) -> Result<(), ApiError> {
        self.find(id)?;
        self.entries().retain(|entry| entry.id != id);
        Ok(())
    }

    /// Stores a response and evicts others to make room. One that is larger than the whole store is not kept.
    pub(super) fn insert(&self, id: String, response: String, mut input: Vec<Value>, output: &[Value]) {
        input.extend_from_slice(output);
        let conversation = StoredJson::new(&input.into());
        let entry =
            Entry { id, response, conversation, output: output.iter().map(StoredJson::new).collect() };
        if entry.bytes() > self.max_bytes {
            return;
        }
        let mut entries = self.entries();
        entries.push_back(entry.into());
        let mut bytes: usize = entries.iter().map(|entry| entry.bytes()).sum();
        while bytes > self.max_bytes || entries.len() > MAX_RESPONSES {
            let Some(evicted) = entries.pop_front() else { break };
            bytes -= evicted.bytes();
        }
    }

    /// The input and output items of a response, and of all those before it.
    pub(super) fn conversation(&self, id: &str) -> Result<Vec<Value>, ApiError> {
        let missing =
            |error| ApiError::invalid("previous_response_id", error).with_code("previous_response_not_found");
        let entry = self.find(id).map_err(missing)?;
        serde_json::from_str(&entry.conversation.text)
            .map_err(|error| hanzo_engine_core::Error::Internal(error.to_string()).into())
    }

    /// The memory that [`conversation`](Self::conversation) would take, or zero if it would fail.
    pub(super) fn conversation_memory(&self, id: &str) -> usize {
        self.find(id).map_or(0, |entry| entry.conversation.memory_needed)
    }

    pub(super) fn item(&self, id: &str) -> Option<Value> {
        let (entry, index) = self.find_item(id)?;
        serde_json::from_str(&entry.output[index].text).ok()
    }

    /// The memory that [`item`](Self::item) would take, if that item is stored.
    pub(super) fn item_memory(&self, id: &str) -> Option<usize> {
        self.find_item(id).map(|(entry, index)| entry.output[index].memory_needed)
    }

    /// The entry that has an output item, and the item's index. An item's id is `PREFIX_RESPONSE_INDEX`.
    fn find_item(&self, id: &str) -> Option<(Arc<Entry>, usize)> {
        let (_prefix, rest) = id.split_once('_')?;
        let (response, index) = rest.split_once('_')?;
        let entry = self.find(&format!("resp_{response}")).ok()?;
        let index = index.parse().ok().filter(|&index| index < entry.output.len())?;
        Some((entry, index))
    }

    /// Looks up a response, and marks it as the most recently used.
    fn find(&self, id: &str) -> Result<Arc<Entry>, ApiError> {
        let mut entries = self.entries();
        let position = entries.iter().rposition(|entry| entry.id == id);
        let Some(entry) = position.and_then(|position| entries.remove(position)) else {
            let message =
                format!("no response `{id:.80}` is stored; a restart and newer responses drop them");
            return Err(ApiError::new(404u16, message));
        };
        entries.push_back(Arc::clone(&entry));
        Ok(entry)
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Arc<Entry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn bytes(&self) -> usize {
        let output: usize = self.output.iter().map(|item| item.text.len()).sum();
        self.response.len() + self.conversation.text.len() + output
    }
}

impl StoredJson {
    fn new(value: &Value) -> Self {
        let mut text = value.to_string();
        text.shrink_to_fit();
        Self { memory_needed: JsonSize::measure(text.as_bytes()).memory_needed(), text }
    }
}

impl Default for ResponseStore {
    fn default() -> Self {
        Self::new(DEFAULT_BYTES)
    }
}

impl std::fmt::Debug for ResponseStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseStore").field("max_bytes", &self.max_bytes).finish_non_exhaustive()
    }
}
