//! The responses that later requests can name.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::openai::ApiError;
use crate::openai::parse::Shape;

const MAX_RESPONSES: usize = 4096;
const DEFAULT_BYTES: usize = 128 << 20;

/// Up to 4,096 responses, in memory. Those used longest ago make way for new ones. Clones share them.
#[derive(Clone)]
pub struct ResponseStore {
    /// The one used last is at the back.
    entries: Arc<Mutex<VecDeque<Arc<Stored>>>>,
    max_bytes: usize,
}

struct Stored {
    id: String,
    response: String,
    /// The JSON of all the items so far, so that it does not depend on earlier responses being kept.
    conversation: Json,
    /// The output items, each apart, so that a reference to one parses no more than that one.
    output: Vec<Json>,
}

struct Json {
    text: String,
    /// What it takes once it is parsed into a request.
    memory_needed: usize,
}

impl ResponseStore {
    /// An empty store that holds this many bytes of JSON. The default holds 128 MiB.
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: Arc::default(), max_bytes }
    }

    /// A response's JSON.
    pub fn get(&self, id: &str) -> Result<String, ApiError> {
        self.find(id).map(|stored| stored.response.clone())
    }

    /// Forgets a response. Those that went on from it still have its items.
    pub fn delete(&self, id: &str) -> Result<(), ApiError> {
        self.find(id).map(|_| self.entries().retain(|stored| stored.id != id))
    }

    pub(super) fn insert(&self, id: String, response: String, mut input: Vec<Value>, output: &[Value]) {
        input.extend_from_slice(output);
        let conversation = Json::new(&input.into());
        let stored = Stored { id, response, conversation, output: output.iter().map(Json::new).collect() };
        if stored.bytes() > self.max_bytes {
            return;
        }
        let mut entries = self.entries();
        entries.push_back(stored.into());
        let mut bytes: usize = entries.iter().map(|stored| stored.bytes()).sum();
        while bytes > self.max_bytes || entries.len() > MAX_RESPONSES {
            bytes -= entries.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }

    pub(super) fn conversation(&self, id: &str) -> Result<Vec<Value>, ApiError> {
        let missing =
            |error| ApiError::invalid("previous_response_id", error).with_code("previous_response_not_found");
        let stored = self.find(id).map_err(missing)?;
        serde_json::from_str(&stored.conversation.text)
            .map_err(|error| hanzo_engine_core::Error::Internal(error.to_string()).into())
    }

    /// The memory that [`conversation`](Self::conversation) would take, or zero if it would fail.
    pub(super) fn conversation_memory(&self, id: &str) -> usize {
        self.find(id).map_or(0, |stored| stored.conversation.memory_needed)
    }

    pub(super) fn item(&self, id: &str) -> Option<Value> {
        let (stored, index) = self.find_item(id)?;
        serde_json::from_str(&stored.output[index].text).ok()
    }

    /// The memory that [`item`](Self::item) would take, if that item is stored.
    pub(super) fn item_memory(&self, id: &str) -> Option<usize> {
        self.find_item(id).map(|(stored, index)| stored.output[index].memory_needed)
    }

    /// An output item's id is `TYPE_RESPONSE_INDEX`.
    fn find_item(&self, id: &str) -> Option<(Arc<Stored>, usize)> {
        let (response, index) = id.split_once('_')?.1.split_once('_')?;
        let stored = self.find(&format!("resp_{response}")).ok()?;
        let index = index.parse().ok().filter(|&index| index < stored.output.len())?;
        Some((stored, index))
    }

    fn find(&self, id: &str) -> Result<Arc<Stored>, ApiError> {
        let mut entries = self.entries();
        let found =
            entries.iter().rposition(|stored| stored.id == id).and_then(|index| entries.remove(index));
        entries.extend(found.clone());
        found.ok_or_else(|| {
            ApiError::new(
                404u16,
                format!("no response `{id:.80}` is stored; a restart and newer responses drop them"),
            )
        })
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Arc<Stored>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stored {
    fn bytes(&self) -> usize {
        let output: usize = self.output.iter().map(|item| item.text.len()).sum();
        self.response.len() + self.conversation.text.len() + output
    }
}

impl Json {
    fn new(value: &Value) -> Self {
        let mut text = value.to_string();
        text.shrink_to_fit();
        Self { memory_needed: Shape::of(text.as_bytes()).memory(), text }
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
