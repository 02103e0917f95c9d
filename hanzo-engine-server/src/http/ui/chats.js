// Chats, as questions with their answers and a draft. A chat is named by its id, and has no records until it is typed in.

import { isRecording } from "./sound.js";
import * as store from "./store.js";

const TITLE_LENGTH = 80;

export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;

export function titleOf({ content, recordings }) {
  return content.trim().slice(0, TITLE_LENGTH) || (recordings?.length ? "A recording" : "An image");
}

/** A question's content as the API takes it. */
export function contentOf({ content, images, recordings = [] }) {
  if (!images.length && !recordings.length) return content;
  return [
    ...images.map((url) => ({ type: "image_url", image_url: { url } })),
    ...recordings.map((url) => ({ type: "audio_url", audio_url: { url } })),
    { type: "text", text: content },
  ];
}

const attachmentsOf = ({ images, recordings = [] }) => [...images, ...recordings];

/** A timestamp that is later than the `field` of each of these records, even if the clock was set back. */
export const after = (records, field) => Math.max(Date.now(), ...records.map((record) => record[field] + 1));

function recordsOf(table, chat) {
  const records = store.all(table).filter((record) => record.chat === chat);
  return records.sort((a, b) => a.position - b.position || a.id.localeCompare(b.id));
}

/** Reads the tables that `list` needs from the database. */
export const loadList = () => Promise.all(["chats", "drafts"].map((table) => store.load(table)));

/** Reads a chat's messages and attachments. */
export const load = (chat) => Promise.all(["attachments", "questions", "answers"].map((table) => store.load(table, chat)));

/** The chats, newest first, with those that are only a draft so far. */
export function list() {
  const unsent = store.all("drafts").filter(({ id }) => !store.get("chats", id));
  const drafts = unsent.map(({ id, text, updated }) => ({ id, title: text.trim().slice(0, TITLE_LENGTH) || "An attachment", updated, isDraft: true }));
  return [...store.all("chats"), ...drafts].sort((a, b) => b.updated - a.updated);
}

/** Each question in order, with all its `answers`, and the `answer` among them that was made or chosen last. */
export function turnsOf(chat) {
  const allAnswers = recordsOf("answers", chat);
  return recordsOf("questions", chat).map((question) => {
    const answers = allAnswers.filter((answer) => answer.question === question.id);
    return { question, answers, answer: answers.toSorted((a, b) => a.chosen - b.chosen).at(-1) };
  });
}

export function chooseAnswer(answer) {
  return store.save([store.put("answers", { ...answer, chosen: after(recordsOf("answers", answer.chat), "chosen") })]);
}

export function draftOf(chat) {
  return { text: store.get("drafts", chat)?.text ?? "", attachments: recordsOf("attachments", chat) };
}

function draftChange(chat, text, attachmentCount) {
  const draft = { id: chat, chat, text, updated: Date.now() };
  return text || attachmentCount ? store.put("drafts", draft) : store.remove("drafts", draft);
}

export const setDraftText = (chat, text) => store.save([draftChange(chat, text, draftOf(chat).attachments.length)]);

/** The changes that give a draft this text, and the attachments at these `data:` URIs after those that it has. */
function extendedDraft(chat, text, urls) {
  const { attachments } = draftOf(chat);
  const first = after(attachments, "position");
  const added = urls.map((url, index) => store.put("attachments", { id: newId(), chat, position: first + index, url }));
  return [...added, draftChange(chat, text, attachments.length + urls.length)];
}

export const attach = (chat, url) => store.save(extendedDraft(chat, draftOf(chat).text, [url]));

export function detach(attachment) {
  const { text, attachments } = draftOf(attachment.chat);
  return store.save([store.remove("attachments", attachment), draftChange(attachment.chat, text, attachments.length - 1)]);
}

/** The changes that store a question, and bring its chat to the top of the list. */
export function questionChanges(question) {
  const { chat } = question;
  const title = titleOf(recordsOf("questions", chat)[0] ?? question);
  return [store.put("questions", question), store.put("chats", { id: chat, chat, title, updated: Date.now() })];
}

export function newQuestion(chat, content, urls = []) {
  const position = after(recordsOf("questions", chat), "position");
  const images = urls.filter((url) => !isRecording(url));
  return { id: newId(), chat, position, content, images, recordings: urls.filter(isRecording) };
}

/** The changes that empty a chat's draft. */
export function clearedDraft(chat) {
  return [...draftOf(chat).attachments.map((attachment) => store.remove("attachments", attachment)), draftChange(chat, "", 0)];
}

/** Moves a question that has no answer back into the draft, before what is typed there. */
export function returnToDraft(question) {
  const { chat } = question;
  const text = [question.content, draftOf(chat).text].filter(Boolean).join("\n\n");
  const changes = [store.remove("questions", question), ...extendedDraft(chat, text, attachmentsOf(question))];
  if (recordsOf("questions", chat).length === 1) changes.push(store.remove("chats", { id: chat, chat }));
  return store.save(changes);
}

/** Makes a new chat of the turns before `question`, with that question as its draft. Returns the new chat's id. */
export function branchAt(question) {
  const chat = newId();
  const turns = turnsOf(question.chat);
  const earlier = turns.slice(0, turns.findIndex((turn) => turn.question.id === question.id));
  const changes = extendedDraft(chat, question.content, attachmentsOf(question));
  for (const turn of earlier) {
    const copy = { ...turn.question, id: newId(), chat };
    changes.push(store.put("questions", copy));
    if (turn.answer) changes.push(store.put("answers", { ...turn.answer, id: newId(), chat, question: copy.id }));
  }
  if (earlier.length) changes.push(store.put("chats", { id: chat, chat, title: titleOf(earlier[0].question), updated: Date.now() }));
  store.save(changes);
  return chat;
}
