// This tab's copy of the database. A change goes to the copy, to the other tabs, and to the database.
//
// The page shows only the copy, so it still works when the browser's storage is full or blocked. What could not be
// written is written again when there may be room.

import * as database from "./database.js";

/** For each table, `{ record, time }` by id. A removed record stays as null, so that a slow read cannot revive it. */
const tables = Object.fromEntries(["settings", ...database.CHAT_TABLES].map((table) => [table, new Map()]));
const deletedChats = new Set();
/** The latest change of each record, until the database has it. */
const unwritten = new Map();
/** The changes that the database refused to write. */
const failedChanges = new WeakSet();
const otherTabs = new BroadcastChannel("hanzo-engine");
let listener = () => {};

const keyOf = ({ table, id }) => `${table} ${id}`;

/** `put` and `remove` only describe a change. `save` makes it. */
export const put = (table, record) => ({ table, id: record.id, chat: record.chat, record });
export const remove = (table, { id, chat }) => ({ table, id, chat, record: null });

export const get = (table, id) => tables[table].get(id)?.record ?? undefined;
export const all = (table) => [...tables[table].values()].map(({ record }) => record).filter(Boolean);
export const isDeleted = (chat) => deletedChats.has(chat);

/** Whether closing this tab would lose something that the database refused. */
export const hasUnsaved = () => [...unwritten.values()].some((change) => failedChanges.has(change));

/** `callback` is called after any change, from this tab or another. */
export function onChange(callback) {
  listener = callback;
}

/** Reads a table into the copy: all of it, or one chat's records. */
export async function load(table, chat) {
  for (const record of await database.read(table, chat)) {
    if (!tables[table].has(record.id) && !isDeleted(record.chat)) tables[table].set(record.id, { record, time: 0 });
  }
}

/** Makes a change in this tab's copy. Of two changes to one record the later holds, in whichever order they reach this tab. */
function apply(change) {
  const { table, id, chat, record, time } = change;
  if (isDeleted(chat) || time < (tables[table].get(id)?.time ?? 0)) return;
  tables[table].set(id, { record, time });
  unwritten.delete(keyOf(change));
}

async function write(changes, durability) {
  if (!changes.length) return true;
  const isWritten = await database.write(changes, durability).then(() => true, () => false);
  for (const change of changes) {
    if (!isWritten) failedChanges.add(change);
    else if (unwritten.get(keyOf(change)) === change) unwritten.delete(keyOf(change));
  }
  listener();
  return isWritten;
}

/** Makes changes from `put` and `remove`, together. The copy has them at once. Resolves to whether the database does. */
export function save(changes, durability) {
  const timeOf = ({ table, id }) => Math.max(Date.now(), (tables[table].get(id)?.time ?? 0) + 1);
  const timed = changes.filter(({ chat }) => !isDeleted(chat)).map((change) => ({ ...change, time: timeOf(change) }));
  for (const change of timed) {
    apply(change);
    unwritten.set(keyOf(change), change);
  }
  otherTabs.postMessage({ changes: timed });
  return write(timed, durability);
}

/** Writes again what the database refused. */
export const retryUnsaved = () => write([...unwritten.values()].filter((change) => failedChanges.has(change)));

/** Removes a chat from this tab's copy and from the database. That may make room for the unsaved changes. */
async function erase(chat) {
  deletedChats.add(chat);
  for (const entries of Object.values(tables)) {
    for (const [id, { record }] of entries) {
      if (record?.chat === chat) entries.delete(id);
    }
  }
  for (const [key, change] of unwritten) {
    if (change.chat === chat) unwritten.delete(key);
  }
  try {
    await database.erase(chat);
    await retryUnsaved();
  } finally {
    listener();
  }
}

export function deleteChat(chat) {
  otherTabs.postMessage({ deleted: chat });
  return erase(chat);
}

otherTabs.onmessage = ({ data: { changes, deleted } }) => {
  if (deleted) {
    // This tab may have written to the chat before it heard, so it erases too. The tab that was asked reports a failure.
    erase(deleted).catch(() => {});
    return;
  }
  changes.forEach(apply);
  listener();
};
