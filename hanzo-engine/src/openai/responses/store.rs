//! The responses that later requests can name.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::openai::ApiError;

const MAX_RESPONSES: usize = 4096;
const DEFAULT_BYTES: usize = 256 << 20;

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
    conversation: String,
}

impl ResponseStore {
    /// An empty store that holds this many bytes of JSON. The default holds 256 MiB.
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

    pub(super) fn insert(&self, id: String, response: String, conversation: Vec<Value>) {
        let stored = Stored { id, response, conversation: Value::from(conversation).to_string() };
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
        serde_json::from_str(&stored.conversation)
            .map_err(|error| crate::Error::Internal(error.to_string()).into())
    }

    /// An output item, whose id is `TYPE_RESPONSE_INDEX`.
    pub(super) fn item(&self, id: &str) -> Option<Value> {
        let (response, index) = id.split_once('_')?.1.split_once('_')?;
        let mut response: Value =
            serde_json::from_str(&self.find(&format!("resp_{response}")).ok()?.response).ok()?;
        response["output"].get_mut(index.parse::<usize>().ok()?).map(Value::take)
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
        self.response.len() + self.conversation.len()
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
