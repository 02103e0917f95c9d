//! `context_management`: edits that are made to a chat before the model sees it.

use hanzo_engine_core::Message;
use serde::Deserialize;
use serde_json::Value;

use crate::common::{ApiError, deserialize_at};

const FIELD: &str = "context_management";

#[derive(Deserialize)]
#[serde(expecting = "an object with `edits`")]
struct ContextManagement {
    edits: Option<Vec<Edit>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an edit with a `type`")]
struct Edit {
    r#type: String,
    #[serde(default)]
    keep: Value,
}

/// Clears old thinking, which Claude Code asks for, and refuses the other edits.
pub(super) fn apply_edits(settings: &Value, messages: &mut [Message]) -> Result<(), ApiError> {
    let settings: Option<ContextManagement> = deserialize_at(FIELD, settings.clone())?;
    let edits = settings.and_then(|settings| settings.edits).unwrap_or_default();
    for (index, Edit { r#type, keep }) in edits.iter().enumerate() {
        let path = format!("{FIELD}.edits[{index}]");
        if !r#type.starts_with("clear_thinking") {
            let reason = "only thinking can be cleared; shorten `messages`, or use `truncate_sequence`";
            return Err(ApiError::unsupported(&format!("{path}.type"), reason));
        }
        if keep == "all" || keep["type"] == "all" {
            continue;
        }
        let turns = if keep.is_null() {
            1
        } else {
            deserialize_at(&format!("{path}.keep.value"), keep["value"].clone())?
        };
        keep_recent_thinking(messages, turns);
    }
    Ok(())
}

/// Clears the thinking of all but the last `turns` turns that have any.
///
/// A turn is all that the assistant says between two messages of the user, tool calls included.
fn keep_recent_thinking(messages: &mut [Message], turns: usize) {
    let turns_with_thinking = messages
        .rsplit_mut(|message| message.role == "user")
        .filter(|turn| turn.iter().any(|message| message.reasoning.is_some()));
    for message in turns_with_thinking.skip(turns).flatten() {
        message.reasoning = None;
    }
}
