// Chats and settings in the browser's storage. Each chat has its own key, so that tabs do not overwrite each other.

const VERSION = 1;
const CHAT = "hanzo-engine.chat.";
const SETTINGS = "hanzo-engine.settings";

function read(key) {
  try {
    const saved = JSON.parse(localStorage.getItem(key));
    return saved?.version === VERSION ? saved : null;
  } catch {
    return null;
  }
}

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify({ ...value, version: VERSION }));
  } catch {
    throw new Error("The browser's storage is full or blocked, so this is not saved. Delete some chats.");
  }
}

export function newChat() {
  return { id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, messages: [] };
}

/** Newest first. */
export function loadChats() {
  try {
    const chats = Object.keys(localStorage).filter((key) => key.startsWith(CHAT)).map(read);
    return chats.filter((chat) => chat?.messages?.length).sort((a, b) => b.updated - a.updated);
  } catch {
    return [];
  }
}

export const saveChat = (chat) => write(CHAT + chat.id, { ...chat, updated: Date.now() });
export const deleteChat = (chat) => localStorage.removeItem(CHAT + chat.id);
export const loadSettings = () => read(SETTINGS) ?? {};

/** The API key is left out, and lasts only as long as the page. */
export const saveSettings = ({ key, ...settings }) => write(SETTINGS, settings);
