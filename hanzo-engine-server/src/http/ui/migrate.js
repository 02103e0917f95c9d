// Moves version 1 of the page's storage, which was JSON in localStorage, into the database.

import { titleOf } from "./chats.js";
import * as store from "./store.js";

const CHAT = "hanzo-engine.chat.";
const SETTINGS = "hanzo-engine.settings";

/** The records for a chat. Their ids come from the chat's, so two tabs that both move it make the same records. */
function chatChanges({ id: chat, updated, messages }) {
  const changes = [store.put("chats", { id: chat, chat, title: titleOf(messages[0]), updated })];
  let question;
  for (const [position, { role, ...message }] of messages.entries()) {
    const record = { ...message, id: `${chat}-${position}`, chat, position };
    if (role === "user") {
      question = record.id;
      changes.push(store.put("questions", { images: [], ...record }));
    } else {
      changes.push(store.put("answers", { ...record, question, chosen: position }));
    }
  }
  return changes;
}

/** The changes that store one entry of localStorage, or null if it is damaged or is not version 1 of this page's. */
function changesOf(key, text) {
  try {
    const { version, ...saved } = JSON.parse(text);
    if (version !== 1) return null;
    if (key === SETTINGS) return Object.entries(saved).map(([id, value]) => store.put("settings", { id, value }));
    return key.startsWith(CHAT) ? chatChanges(saved) : null;
  } catch {
    return null;
  }
}

/** Moves every entry. One is removed from localStorage only once the database has it on disk. */
export async function migrate() {
  for (const [key, text] of Object.entries(localStorage)) {
    const changes = changesOf(key, text);
    const isMoved = changes && (await store.save(changes, "strict"));
    // A tab with the old page may have written the entry again meanwhile.
    if (isMoved && localStorage.getItem(key) === text) localStorage.removeItem(key);
  }
}

/** Deletes a chat that could not be moved, or it would come back at the next start. */
export function deleteUnmigrated(chat) {
  try {
    localStorage.removeItem(CHAT + chat);
  } catch {
    // localStorage is blocked, so the chat did not come from there.
  }
}
