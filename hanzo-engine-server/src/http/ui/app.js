// The page's entry point: renders the open chat, and handles the controls.
//
// Data flows one way. A control saves changes to the store, the store calls `render` after each change from this tab or
// another, and `render` brings the page up to date from the store.

import { answerQuestion, generations } from "./answers.js";
import { listModels, transcribe } from "./api.js";
import * as chats from "./chats.js";
import { element, setText } from "./dom.js";
import { exportChat } from "./export.js";
import { readImage, thumbnail } from "./images.js";
import { turnView } from "./messages.js";
import { deleteUnmigrated, migrate } from "./migrate.js";
import { isRecording, isSoundFile, player, readRecording, startRecording } from "./sound.js";
import * as store from "./store.js";

const RETRY_MODELS_MS = 2000;
const NEAR_BOTTOM_PX = 80;
const CHAT_KINDS = ["text", "vision", "audio"];
const PAGE_TITLE = document.title;
const UNSAVED = "The browser's storage is full or blocked, so some of this is only in this tab. Delete a chat to make room.";
const UNREADABLE = new Error("The browser's storage cannot be read, so saved chats are not shown.");

const $ = (id) => document.getElementById(id);
/** The id of the open chat. It is in the address too, so that a reload, a bookmark or the Back button comes to it. */
let chat = null;
/** Resolves when the open chat has been read. */
let chatLoaded;
/** The views of the open chat's turns, by the id of their question. */
const views = new Map();
/** The latest error of each chat. */
const errors = new Map();
/** The server's API key. It is never stored, and lasts only as long as the page. */
let apiKey = "";
/** The server's models, of every kind. */
let models = [];
/** While the microphone is on, the function that ends the recording. */
let finishRecording = null;

function settings() {
  return { ...Object.fromEntries(store.all("settings").map(({ id, value }) => [id, value])), key: apiKey };
}

/** Stores each setting as a record of its own, so that those changed in another tab are kept. */
function saveSettings({ key = apiKey, ...changed }) {
  apiKey = key;
  store.save(Object.entries(changed).map(([id, value]) => store.put("settings", { id, value })));
  render();
}

const chosenModel = () => models.find(({ id }) => id === $("model").value);
const transcriber = () => models.find(({ kind }) => kind === "transcription");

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
      element("button", { className: isDraft ? "title draft" : "title", onclick: () => visit(id) }, title),
      element("button", { className: "delete", ariaLabel: `Delete ${title}`, onclick: () => deleteChat({ id, title }) }, "×"),
    );
  const signature = JSON.stringify([chat, listed.map(({ id, title, isDraft }) => [id, title, isDraft])]);
  renderList($("history"), signature, () => listed.map(entry));
}

/** Makes a change, and keeps the end of the chat in view if it was. */
function changing(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  change();
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_BOTTOM_PX;
  if (wasAtEnd && $("scroller").scrollHeight > scrollHeight) scrollToEnd();
}

/** A question that has an answer is edited in a new chat, so that all that followed it is kept. */
function edit(question) {
  const { answer } = chats.turnsOf(question.chat).find((turn) => turn.question.id === question.id);
  if (answer) visit(chats.branchAt(question));
  else chats.returnToDraft(question);
  $("prompt").focus();
}

function renderTurns() {
  const turns = chats.turnsOf(chat);
  const actions = { retry: ask, edit, choose: chats.chooseAnswer, changing };
  for (const turn of turns) {
    const { id } = turn.question;
    if (!views.has(id)) views.set(id, turnView(turn.question, actions));
    views.get(id).update(turn, generations.get(chat), turn === turns.at(-1));
  }
  const ids = turns.map(({ question }) => question.id);
  renderList($("messages"), ids.join(), () => ids.map((id) => views.get(id).node));
  $("welcome").hidden = turns.length > 0 || Boolean(store.get("chats", chat));
  $("export").hidden = !turns.length;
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
  const removable = (attachment) => {
    const onclick = () => chats.detach(attachment);
    if (!isRecording(attachment.url)) return element("button", { ariaLabel: "Remove this image", onclick }, thumbnail(attachment.url));
    const remove = element("button", { ariaLabel: "Remove this recording", onclick }, "×");
    return element("div", { className: "recording" }, player(attachment.url), remove);
  };
  renderList($("attached"), attachments.map(({ id }) => id).join(), () => attachments.map(removable));
  $("attached").hidden = !attachments.length;
  $("attach").hidden = chosenModel()?.kind !== "vision";
  $("attach-sound").hidden = !(chosenModel()?.hears || transcriber());
  $("record").hidden = $("attach-sound").hidden && !finishRecording;
  $("record").ariaPressed = Boolean(finishRecording);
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
  changing(renderTurns);
  document.title = store.get("chats", chat)?.title ?? PAGE_TITLE;
  renderComposer();
  setText($("notice"), [errors.get(chat)?.message, store.hasUnsaved() && UNSAVED].filter(Boolean).join(" "));
  $("notice").hidden = !$("notice").textContent;
}

function showMenu(isShown) {
  document.body.classList.toggle("menu-open", isShown);
  $("menu").ariaExpanded = isShown;
}

/** Opens a chat as a new entry of the browser's history. */
function visit(id) {
  if (id !== chat) history.pushState(null, "", `#${id}`);
  open(id);
}

function open(id) {
  showMenu(false);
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

/** A recording goes with the message if the model hears. Otherwise what is said in it is added to the draft. */
async function attachFile(chatId, file) {
  if (!isSoundFile(file)) {
    if (chosenModel()?.kind !== "vision") throw new Error("This model does not read images. Choose a vision model.");
    return chats.attach(chatId, await readImage(file));
  }
  if (chosenModel()?.hears) return chats.attach(chatId, await readRecording(file));
  if (!transcriber()) throw new Error("This model does not hear, and the server has none that transcribes.");
  const said = await transcribe(file, transcriber().id, apiKey);
  if (!said) throw new Error("Nothing was said in the recording.");
  return chats.setDraftText(chatId, [chats.draftOf(chatId).text, said].filter(Boolean).join(" "));
}

async function attach(files, chatId = chat) {
  await started;
  chatId ??= chat;
  setError(null, chatId);
  for (const file of files) await attachFile(chatId, file).catch((error) => setError(error, chatId));
}

async function toggleRecording() {
  const finish = finishRecording;
  finishRecording = null;
  if (finish) return finish();
  const chatId = chat;
  $("record").disabled = true;
  try {
    const stop = await startRecording();
    finishRecording = async () => attach([await stop()], chatId);
  } catch (error) {
    setError(error);
  }
  $("record").disabled = false;
  $("record").focus();
  render();
}

async function refreshModels() {
  await started;
  try {
    models = await listModels(apiKey);
    const names = models.filter(({ kind }) => CHAT_KINDS.includes(kind)).map(({ id }) => id);
    // A tab keeps its model when another tab chooses a different one.
    const chosen = $("model").value || settings().model;
    const option = (name) => element("option", { value: name, selected: name === chosen }, name);
    $("model").replaceChildren(...names.map(option));
    render();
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
$("attach-sound").onclick = () => $("sound-files").click();
$("files").onchange = $("sound-files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
$("record").onclick = toggleRecording;
$("export").onclick = () => exportChat(chat, settings().system);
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
  visit(chats.newId());
  $("prompt").focus();
};
$("menu").onclick = () => {
  showMenu(true);
  $("new-chat").focus();
};
$("backdrop").onclick = () => showMenu(false);
document.onkeydown = ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || $("settings").open) return;
  if (!document.body.classList.contains("menu-open")) return generations.get(chat)?.controller.abort();
  showMenu(false);
  $("menu").focus();
};
$("model").onchange = () => saveSettings({ model: $("model").value });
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
