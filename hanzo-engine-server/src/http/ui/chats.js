// Chats, as questions with their answers and a draft. A chat is named by its id, and has no records until it is typed in.

import * as store from "./store.js";

const TITLE_LENGTH = 80;

export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;
export const titleOf = (text) => text.trim().slice(0, TITLE_LENGTH) || "An image";

/** A timestamp that is later than the `field` of each of these records, even if the clock was set back. */
export const after = (records, field) => Math.max(Date.now(), ...records.map((record) => record[field] + 1));

function recordsOf(table, chat) {
  const records = store.all(table).filter((record) => record.chat === chat);
  return records.sort((a, b) => a.position - b.position || a.id.localeCompare(b.id));
}

/** Reads the tables that `list` needs from the database. */
export const loadList = () => Promise.all(["chats", "drafts"].map((table) => store.load(table)));

/** Reads a chat's messages and images. */
export const load = (chat) => Promise.all(["attachments", "questions", "answers"].map((table) => store.load(table, chat)));

/** The chats, newest first, with those that are only a draft so far. */
export function list() {
  const unsent = store.all("drafts").filter(({ id }) => !store.get("chats", id));
  const drafts = unsent.map(({ id, text, updated }) => ({ id, title: titleOf(text), updated, isDraft: true }));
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

function draftChange(chat, text, imageCount) {
  const draft = { id: chat, chat, text, updated: Date.now() };
  return text || imageCount ? store.put("drafts", draft) : store.remove("drafts", draft);
}

export const setDraftText = (chat, text) => store.save([draftChange(chat, text, draftOf(chat).attachments.length)]);

/** The changes that give a draft this text, and these images after those that it has. */
function extendedDraft(chat, text, images) {
  const { attachments } = draftOf(chat);
  const first = after(attachments, "position");
  const added = images.map((url, index) => store.put("attachments", { id: newId(), chat, position: first + index, url }));
  return [...added, draftChange(chat, text, attachments.length + images.length)];
}

export const attach = (chat, image) => store.save(extendedDraft(chat, draftOf(chat).text, [image]));

export function detach(attachment) {
  const { text, attachments } = draftOf(attachment.chat);
  return store.save([store.remove("attachments", attachment), draftChange(attachment.chat, text, attachments.length - 1)]);
}

/** The changes that store a question, and bring its chat to the top of the list. */
export function questionChanges(question) {
  const { chat } = question;
  const title = titleOf((recordsOf("questions", chat)[0] ?? question).content);
  return [store.put("questions", question), store.put("chats", { id: chat, chat, title, updated: Date.now() })];
}

export function newQuestion(chat, content, images = []) {
  return { id: newId(), chat, position: after(recordsOf("questions", chat), "position"), content, images };
}

/** The changes that empty a chat's draft. */
export function clearedDraft(chat) {
  return [...draftOf(chat).attachments.map((attachment) => store.remove("attachments", attachment)), draftChange(chat, "", 0)];
}

/** Moves a question that has no answer back into the draft, before what is typed there. */
export function returnToDraft(question) {
  const { chat } = question;
  const text = [question.content, draftOf(chat).text].filter(Boolean).join("\n\n");
  const changes = [store.remove("questions", question), ...extendedDraft(chat, text, question.images)];
  if (recordsOf("questions", chat).length === 1) changes.push(store.remove("chats", { id: chat, chat }));
  return store.save(changes);
}
