// Saves a chat as the JSON that `hanzo-engine run` reads with `/load`.

import * as chats from "./chats.js";
import { element } from "./dom.js";

const SAVED_CHAT_VERSION = 1;
/** How long the browser is given to start the download. */
const KEEP_FILE_MS = 60_000;

/** Downloads each question with the answer that is shown for it, after the system prompt if there is one. */
export function exportChat(chat, system) {
  const turns = chats.turnsOf(chat);
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question, answer } of turns) {
    messages.push({ role: "user", content: chats.contentOf(question) });
    if (answer) messages.push({ role: "assistant", content: answer.content, reasoning_content: answer.reasoning || undefined });
  }
  const json = JSON.stringify({ version: SAVED_CHAT_VERSION, messages }, null, 2);
  const href = URL.createObjectURL(new Blob([json, "\n"], { type: "application/json" }));
  element("a", { href, download: `${chats.titleOf(turns[0].question)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_FILE_MS);
}
