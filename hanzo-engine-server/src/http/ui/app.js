// The page's entry point: renders the open chat, and handles the controls.
//
// Data flows one way. A control saves changes to the store, the store calls `render` after each change from this tab or
// another, and `render` brings the page up to date from the store.

import { answerQuestion, generations } from "./answers.js";
import { listModels } from "./api.js";
import * as chats from "./chats.js";
import { element, setText } from "./dom.js";
import { readImage, thumbnail } from "./images.js";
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
let chatLoaded;
/** The views of the open chat's turns, by the id of their question. */
const views = new Map();
/** The latest error of each chat. */
const errors = new Map();
/** The server's API key. It is never stored, and lasts only as long as the page. */
let apiKey = "";
let visionModels = [];

function settings() {
  return { ...Object.fromEntries(store.all("settings").map(({ id, value }) => [id, value])), key: apiKey };
}

/** Stores each setting as a record of its own, so that those changed in another tab are kept. */
function saveSettings({ key = apiKey, ...changed }) {
  apiKey = key;
  store.save(Object.entries(changed).map(([id, value]) => store.put("settings", { id, value })));
  render();
}

function setError(error, chatId = chat) {
  errors.set(chatId, error);
  render();
}

/** Rebuilds a list only when its `signature` changes, so that a streaming answer does not disturb a click in it. */
function renderList(parent, signature, build) {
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
    setError(new Error(`The browser's storage did not delete “${title}”.`));
  }
}

function renderHistory() {
  const listed = chats.list().filter(({ id, isDraft }) => !(isDraft && id === chat));
  const entry = ({ id, title, isDraft }) =>
    element(
      "li",
      { ariaCurrent: id === chat },
      element("button", { className: isDraft ? "title draft" : "title", onclick: () => open(id) }, title),
      element("button", { className: "delete", ariaLabel: `Delete ${title}`, onclick: () => deleteChat({ id, title }) }, "×"),
    );
  const signature = JSON.stringify([chat, listed.map(({ id, title, isDraft }) => [id, title, isDraft])]);
  renderList($("history"), signature, () => listed.map(entry));
}

function renderTurns() {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  const turns = chats.turnsOf(chat);
  const actions = { retry: ask, edit: chats.returnToDraft, choose: chats.chooseAnswer };
  for (const turn of turns) {
    const { id } = turn.question;
    if (!views.has(id)) views.set(id, turnView(turn.question, actions));
    views.get(id).update(turn, generations.get(chat), turn === turns.at(-1));
  }
  const ids = turns.map(({ question }) => question.id);
  renderList($("messages"), ids.join(), () => ids.map((id) => views.get(id).node));
  $("welcome").hidden = turns.length > 0 || Boolean(store.get("chats", chat));
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_BOTTOM_PX;
  if (wasAtEnd && $("scroller").scrollHeight > scrollHeight) scrollToEnd();
}

const scrollToEnd = () => ($("scroller").scrollTop = $("scroller").scrollHeight);

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight}px`;
}

function renderComposer() {
  const { text, attachments } = chats.draftOf(chat);
  if ($("prompt").value !== text) {
    $("prompt").value = text;
    fitPrompt();
  }
  const removable = (attachment) =>
    element("button", { ariaLabel: "Remove this image", onclick: () => chats.detach(attachment) }, thumbnail(attachment.url));
  renderList($("attached"), attachments.map(({ id }) => id).join(), () => attachments.map(removable));
  $("attached").hidden = !attachments.length;
  $("send").hidden = generations.has(chat);
  $("stop").hidden = !generations.has(chat);
}

/** Brings the page up to date with the store. */
function render() {
  document.documentElement.dataset.theme = settings().theme ?? "";
  if (chat === null) return;
  for (const [id, { controller }] of generations) {
    if (store.isDeleted(id)) controller.abort();
  }
  if (store.isDeleted(chat)) return open(chats.newId());
  renderHistory();
  renderTurns();
  renderComposer();
  setText($("notice"), [errors.get(chat)?.message, store.hasUnsaved() && UNSAVED].filter(Boolean).join(" "));
  $("notice").hidden = !$("notice").textContent;
}

function open(id) {
  document.body.classList.remove("menu-open");
  if (id === chat) return;
  chat = id;
  views.clear();
  history.replaceState(null, "", `#${id}`);
  render();
  chatLoaded = chats.load(id).catch(() => errors.set(id, UNREADABLE));
  chatLoaded.then(() => {
    render();
    scrollToEnd();
  });
}

/** Stores `changes`, and then has the question answered. */
async function ask(question, changes) {
  const answered = answerQuestion(question, { ...settings(), model: $("model").value }, changes);
  setError(null, question.chat);
  scrollToEnd();
  await answered.catch((error) => errors.set(question.chat, error));
  render();
}

/** Sends the draft, or one of the welcome page's suggestions in its place. */
async function send(suggestion) {
  await started;
  const chatId = chat;
  await chatLoaded;
  const { text, attachments } = chats.draftOf(chatId);
  if (generations.has(chatId) || !(suggestion || text.trim() || attachments.length)) return;
  const question = suggestion ? chats.newQuestion(chatId, suggestion) : chats.newQuestion(chatId, text, attachments.map(({ url }) => url));
  // A browser may otherwise clear the site's storage when the disk is short of room.
  navigator.storage?.persist?.().catch(() => {});
  await ask(question, [...chats.questionChanges(question), ...(suggestion ? [] : chats.clearedDraft(chatId))]);

  // A question that got no answer goes back to the box, to be changed or sent again, unless the box is in use.
  const turn = chats.turnsOf(chatId).find((turn) => turn.question.id === question.id);
  const draft = chats.draftOf(chatId);
  if (turn && !turn.answer && !draft.text && !draft.attachments.length) {
    chats.returnToDraft(question);
    render();
  }
}

async function attach(files) {
  await started;
  const chatId = chat;
  setError($("attach").hidden ? new Error("This model reads only text. Choose a vision model.") : null);
  if ($("attach").hidden) return;
  for (const file of files) {
    try {
      await chats.attach(chatId, await readImage(file));
    } catch (error) {
      setError(error, chatId);
    }
  }
}

const updateAttachButton = () => ($("attach").hidden = !visionModels.includes($("model").value));

async function refreshModels() {
  await started;
  try {
    const models = await listModels(apiKey);
    const names = models.map(({ id }) => id);
    visionModels = models.filter(({ kind }) => kind === "vision").map(({ id }) => id);
    // A tab keeps its model when another tab chooses a different one.
    const chosen = $("model").value || settings().model;
    const option = (name) => element("option", { value: name, selected: name === chosen }, name);
    $("model").replaceChildren(...names.map(option));
    updateAttachButton();
    if (names.length) return;
    $("model").append(element("option", { value: "" }, "Waiting for a chat model…"));
    setTimeout(refreshModels, RETRY_MODELS_MS);
  } catch (error) {
    setError(error);
  }
}

function openAddressedChat() {
  const id = location.hash.slice(1);
  open(chats.list().some((listed) => listed.id === id) ? id : chats.newId());
}

async function start() {
  const outcomes = await Promise.allSettled([migrate(), store.load("settings"), chats.loadList()]);
  openAddressedChat();
  if (outcomes.some(({ status }) => status === "rejected")) setError(UNREADABLE);
  await chatLoaded;
  // The box is read-only until the stored draft is in it, or typing would replace that draft.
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
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
$("stop").onclick = () => generations.get(chat)?.controller.abort();
$("new-chat").onclick = async () => {
  await started;
  open(chats.newId());
  $("prompt").focus();
};
$("menu").onclick = $("backdrop").onclick = () => document.body.classList.toggle("menu-open");
$("model").onchange = () => {
  saveSettings({ model: $("model").value });
  updateAttachButton();
};
$("theme").onclick = () => {
  const current = settings().theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  saveSettings({ theme: current === "dark" ? "light" : "dark" });
};
for (const suggestion of $("ideas").children) suggestion.onclick = () => send(suggestion.textContent);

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
  setError(null);
  saveSettings(Object.fromEntries([...new FormData(form)].filter(([name, value]) => value !== fieldsAtOpening[name])));
  refreshModels();
};
addEventListener("hashchange", () => started.then(openAddressedChat));
addEventListener("focus", () => {
  store.retryUnsaved();
  refreshModels();
});
addEventListener("beforeunload", (event) => {
  if (store.hasUnsaved()) event.preventDefault();
});

store.onChange(render);
const started = start();
refreshModels();
