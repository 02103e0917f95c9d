// Shows the open chat, and says what the page's controls do.

import { answerQuestion, arriving } from "./answers.js";
import { listModels } from "./api.js";
import * as chats from "./chats.js";
import { readImage, thumbnail } from "./images.js";
import { element, setText } from "./markdown.js";
import { turnView } from "./messages.js";
import { deleteUnmigrated, migrate } from "./migrate.js";
import * as store from "./store.js";

const RETRY_MODELS_MS = 2000;
const NEAR_BOTTOM_PX = 80;
const UNSAVED = "The browser's storage is full or blocked, so some of this is only in this tab. Delete a chat to make room.";
const UNREADABLE = new Error("The browser's storage cannot be read, so saved chats are not shown.");

const $ = (id) => document.getElementById(id);
/** The id of the open chat. It is in the address too, so that a reload comes back to it. */
let chat = null;
/** Resolves when the open chat has been read. */
let opening;
/** The views of the open chat's turns, by the id of their question. */
const views = new Map();
/** The latest error of each chat. */
const errors = new Map();
/** It is never stored, and lasts only as long as the page. */
let apiKey = "";
let visionModels = [];

function settings() {
  return { ...Object.fromEntries(store.all("settings").map(({ id, value }) => [id, value])), key: apiKey };
}

/** Each setting is stored by itself, so that those changed in another tab are kept. */
function change({ key = apiKey, ...changed }) {
  apiKey = key;
  store.save(Object.entries(changed).map(([id, value]) => store.put("settings", { id, value })));
  show();
}

function notify(error, about = chat) {
  errors.set(about, error);
  show();
}

/** Rebuilds a list only when its `signature` changes, so that an arriving answer does not disturb a click in it. */
function showList(parent, signature, build) {
  if (parent.signature === signature) return;
  parent.signature = signature;
  parent.replaceChildren(...build());
}

async function deleteChat({ id, title }) {
  if (!confirm(`Delete “${title}”?`)) return;
  try {
    deleteUnmigrated(id);
    await store.deleteChat(id);
  } catch {
    notify(new Error(`The browser's storage did not delete “${title}”.`));
  }
}

function showHistory() {
  const listed = chats.list().filter(({ id, isDraft }) => !(isDraft && id === chat));
  const entry = ({ id, title, isDraft }) =>
    element(
      "li",
      { ariaCurrent: id === chat },
      element("button", { className: isDraft ? "title draft" : "title", onclick: () => open(id) }, title),
      element("button", { className: "delete", ariaLabel: `Delete ${title}`, onclick: () => deleteChat({ id, title }) }, "×"),
    );
  const signature = JSON.stringify([chat, listed.map(({ id, title, isDraft }) => [id, title, isDraft])]);
  showList($("history"), signature, () => listed.map(entry));
}

function showTurns() {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  const turns = chats.turnsOf(chat);
  const actions = { retry: ask, edit: chats.takeBack, choose: chats.chooseAnswer };
  for (const turn of turns) {
    const { id } = turn.question;
    if (!views.has(id)) views.set(id, turnView(turn.question, actions));
    views.get(id).update(turn, arriving.get(chat), turn === turns.at(-1));
  }
  const ids = turns.map(({ question }) => question.id);
  showList($("messages"), ids.join(), () => ids.map((id) => views.get(id).node));
  $("welcome").hidden = turns.length > 0 || Boolean(store.get("chats", chat));
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_BOTTOM_PX;
  if (wasAtEnd && $("scroller").scrollHeight > scrollHeight) scrollToEnd();
}

const scrollToEnd = () => ($("scroller").scrollTop = $("scroller").scrollHeight);

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight}px`;
}

function showComposer() {
  const { text, attachments } = chats.draftOf(chat);
  if ($("prompt").value !== text) {
    $("prompt").value = text;
    fitPrompt();
  }
  const removable = (attachment) =>
    element("button", { ariaLabel: "Remove this image", onclick: () => chats.detach(attachment) }, thumbnail(attachment.url));
  showList($("attached"), attachments.map(({ id }) => id).join(), () => attachments.map(removable));
  $("attached").hidden = !attachments.length;
  $("send").hidden = arriving.has(chat);
  $("stop").hidden = !arriving.has(chat);
}

/** Brings the page up to date with the store. */
function show() {
  document.documentElement.dataset.theme = settings().theme ?? "";
  if (chat === null) return;
  for (const [id, { controller }] of arriving) {
    if (store.isDeleted(id)) controller.abort();
  }
  if (store.isDeleted(chat)) return open(chats.newId());
  showHistory();
  showTurns();
  showComposer();
  setText($("notice"), [errors.get(chat)?.message, store.hasUnsaved() && UNSAVED].filter(Boolean).join(" "));
  $("notice").hidden = !$("notice").textContent;
}

function open(id) {
  document.body.classList.remove("menu-open");
  if (id === chat) return;
  chat = id;
  views.clear();
  history.replaceState(null, "", `#${id}`);
  show();
  opening = chats.load(id).catch(() => errors.set(id, UNREADABLE));
  opening.then(() => {
    show();
    scrollToEnd();
  });
}

/** Stores `changes`, and then has the question answered. */
async function ask(question, changes) {
  const answered = answerQuestion(question, { ...settings(), model: $("model").value }, changes);
  notify(null, question.chat);
  scrollToEnd();
  await answered.catch((error) => errors.set(question.chat, error));
  show();
}

/** Sends the draft, or an `idea` in its place. */
async function send(idea) {
  await started;
  const own = chat;
  await opening;
  const { text, attachments } = chats.draftOf(own);
  if (arriving.has(own) || !(idea || text.trim() || attachments.length)) return;
  const question = idea ? chats.newQuestion(own, idea) : chats.newQuestion(own, text, attachments.map(({ url }) => url));
  // A browser may otherwise clear the site's storage when the disk is short of room.
  navigator.storage?.persist?.().catch(() => {});
  await ask(question, [...chats.questionChanges(question), ...(idea ? [] : chats.clearedDraft(own))]);

  // A question that got no answer goes back to the box, to be changed or sent again, unless the box is in use.
  const turn = chats.turnsOf(own).find((each) => each.question.id === question.id);
  const draft = chats.draftOf(own);
  if (turn && !turn.answer && !draft.text && !draft.attachments.length) {
    chats.takeBack(question);
    show();
  }
}

async function attach(files) {
  await started;
  const own = chat;
  notify($("attach").hidden ? new Error("This model reads only text. Choose a vision model.") : null);
  if ($("attach").hidden) return;
  for (const file of files) {
    try {
      await chats.attach(own, await readImage(file));
    } catch (error) {
      notify(error, own);
    }
  }
}

const offerImages = () => ($("attach").hidden = !visionModels.includes($("model").value));

async function showModels() {
  await started;
  try {
    const models = await listModels(apiKey);
    const names = models.map(({ id }) => id);
    visionModels = models.filter(({ kind }) => kind === "vision").map(({ id }) => id);
    // A tab keeps its model when another tab chooses a different one.
    const chosen = $("model").value || settings().model;
    const option = (name) => element("option", { value: name, selected: name === chosen }, name);
    $("model").replaceChildren(...names.map(option));
    offerImages();
    if (names.length) return;
    $("model").append(element("option", { value: "" }, "Waiting for a chat model…"));
    setTimeout(showModels, RETRY_MODELS_MS);
  } catch (error) {
    notify(error);
  }
}

function openAddressedChat() {
  const id = location.hash.slice(1);
  open(chats.list().some((listed) => listed.id === id) ? id : chats.newId());
}

async function start() {
  const outcomes = await Promise.allSettled([migrate(), store.load("settings"), chats.loadList()]);
  openAddressedChat();
  if (outcomes.some(({ status }) => status === "rejected")) notify(UNREADABLE);
  await opening;
  // Until now, typing would have replaced a stored draft.
  $("prompt").readOnly = false;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").oninput = () => {
  chats.setDraftText(chat, $("prompt").value);
  fitPrompt();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("prompt").onpaste = (event) => {
  // Office programs put a picture of the text beside the text itself.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  if (!event.clipboardData.getData("text/plain")) event.preventDefault();
  attach([...event.clipboardData.files]);
};
document.ondragover = (event) => event.dataTransfer.types.includes("Files") ? event.preventDefault() : undefined;
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
$("stop").onclick = () => arriving.get(chat)?.controller.abort();
$("new-chat").onclick = async () => {
  await started;
  open(chats.newId());
  $("prompt").focus();
};
$("menu").onclick = $("backdrop").onclick = () => document.body.classList.toggle("menu-open");
$("model").onchange = () => {
  change({ model: $("model").value });
  offerImages();
};
$("theme").onclick = () => {
  const current = settings().theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  change({ theme: current === "dark" ? "light" : "dark" });
};
for (const idea of $("ideas").children) idea.onclick = () => send(idea.textContent);

const form = $("settings").querySelector("form");
let fieldsAtOpening = {};
$("open-settings").onclick = async () => {
  await started;
  const current = settings();
  for (const field of form.querySelectorAll("[name]")) field.value = current[field.name] ?? "";
  fieldsAtOpening = Object.fromEntries(new FormData(form));
  $("settings").showModal();
};
form.onsubmit = () => {
  notify(null);
  change(Object.fromEntries([...new FormData(form)].filter(([name, value]) => value !== fieldsAtOpening[name])));
  showModels();
};
addEventListener("hashchange", () => started.then(openAddressedChat));
addEventListener("focus", () => {
  store.retryUnsaved();
  showModels();
});
addEventListener("beforeunload", (event) => {
  if (store.hasUnsaved()) event.preventDefault();
});

store.onChange(show);
const started = start();
showModels();
