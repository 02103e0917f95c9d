// The page's IndexedDB database, which is version 2 of its storage.
//
// Every record has an `id`, and is small enough in scope that two tabs do not write the same one by accident.
//
//   settings     { id: its name, value }
//   chats        { id, chat, title, updated }
//   drafts       { id, chat, text, updated }     `id` is the chat's, as in `chats`
//   attachments  { id, chat, position, url }     the images and recordings of a draft
//   questions    { id, chat, position, content, images, recordings }    `recordings` may be missing
//   answers      { id, chat, position, question, chosen, content, reasoning, tokens, rate, ending }

const NAME = "hanzo-engine";
const VERSION = 2;
export const CHAT_TABLES = ["chats", "drafts", "attachments", "questions", "answers"];

let connection = null;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function completionOf(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("settings", { keyPath: "id" });
    for (const table of CHAT_TABLES) {
      request.result.createObjectStore(table, { keyPath: "id" }).createIndex("chat", "chat");
    }
  };
  const database = await resultOf(request);
  // A later version of the page cannot upgrade the database while this one holds it open.
  database.onversionchange = database.onclose = () => {
    database.close();
    connection = null;
  };
  return database;
}

function connect() {
  connection ??= open().catch((error) => {
    connection = null;
    throw error;
  });
  return connection;
}

/** The records of a table: all of them, or those of one chat. */
export async function read(table, chat) {
  const records = (await connect()).transaction(table).objectStore(table);
  return resultOf(chat === undefined ? records.getAll() : records.index("chat").getAll(chat));
}

/** Makes all of the changes or none. A change is `{ table, id, record }`, and a null record removes. */
export async function write(changes, durability = "default") {
  const tables = changes.map(({ table }) => table);
  const transaction = (await connect()).transaction(tables, "readwrite", { durability });
  try {
    for (const { table, id, record } of changes) {
      if (record) transaction.objectStore(table).put(record);
      else transaction.objectStore(table).delete(id);
    }
  } catch (error) {
    transaction.abort();
    throw error;
  }
  // Without this the browser waits to hear from the page again, which may be closing.
  transaction.commit();
  await completionOf(transaction);
}

/** Removes every record of a chat. */
export async function erase(chat) {
  const transaction = (await connect()).transaction(CHAT_TABLES, "readwrite");
  for (const table of CHAT_TABLES) {
    const records = transaction.objectStore(table);
    records.index("chat").getAllKeys(chat).onsuccess = ({ target }) => {
      for (const id of target.result) records.delete(id);
    };
  }
  await completionOf(transaction);
}
