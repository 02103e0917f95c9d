// The page's state, and what its controls do.

import { listModels, streamChat } from "./api.js";
import { contentOf, readImage, thumbnail } from "./images.js";
import { element } from "./markdown.js";
import { assistantMessage, userMessage } from "./messages.js";
import * as store from "./store.js";

const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"];
const RETRY_MODELS_MS = 2000;
const NEAR_BOTTOM_PX = 80;

const $ = (id) => document.getElementById(id);
const settings = store.loadSettings();
let chat = store.newChat();
/** Cancels the answer that is arriving, if there is one. */
let running = null;
/** The images for the next message, as data URLs. */
let attached = [];
let visionModels = [];

function notify(error) {
  $("notice").textContent = error?.message ?? "";
  $("notice").hidden = !error;
}

function attempt(action) {
  try {
    action();
  } catch (error) {
    notify(error);
  }
}

function showHistory() {
  const entry = (saved) => {
    const title = saved.messages[0].content.slice(0, 80) || "An image";
    const remove = () => {
      if (!confirm(`Delete “${title}”?`)) return;
      if (saved.id === chat.id) {
        chat.deleted = true;
        open(store.newChat());
      }
      store.deleteChat(saved);
      showHistory();
    };
    return element(
      "li",
      { ariaCurrent: saved.id === chat.id },
      element("button", { className: "title", onclick: () => open(saved.id === chat.id ? chat : saved) }, title),
      element("button", { className: "delete", ariaLabel: `Delete ${title}`, onclick: remove }, "×"),
    );
  };
  $("history").replaceChildren(...store.loadChats().map(entry));
}

function showChat() {
  const show = (message) => (message.role === "user" ? userMessage(message) : assistantMessage(message, retry).node);
  $("messages").replaceChildren(...chat.messages.map(show));
  $("welcome").hidden = chat.messages.length > 0;
  $("scroller").scrollTop = $("scroller").scrollHeight;
  showHistory();
}

function open(other) {
  document.body.classList.remove("menu-open");
  if (other === chat) return;
  running?.abort();
  chat = other;
  notify(null);
  showChat();
}

function request() {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const messages = [...system, ...chat.messages.map((message) => ({ role: message.role, content: contentOf(message) }))];
  const numbers = NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  const enable_thinking = { on: true, off: false }[settings.thinking];
  // Token ids put each token in a chunk of its own, which is how they are counted.
  return { model: $("model").value, messages, enable_thinking, return_token_ids: true, ...Object.fromEntries(numbers) };
}

/** Streams the reply to the chat's last message. Returns whether it started. */
async function answer() {
  const [own, body, message] = [chat, request(), { role: "assistant", content: "", reasoning: "", tokens: 0 }];
  notify(null);
  showChat();
  const view = assistantMessage(message, retry);
  let [frame, started] = [0, 0];
  const draw = (busy) => {
    const { scrollHeight, scrollTop, clientHeight } = $("scroller");
    view.update(busy);
    if (scrollHeight - scrollTop - clientHeight < NEAR_BOTTOM_PX) $("scroller").scrollTop = $("scroller").scrollHeight;
    frame = 0;
  };
  $("messages").append(view.node);
  draw(true);
  setRunning(new AbortController());
  try {
    for await (const { choices: [choice] } of streamChat(body, settings.key, running.signal)) {
      message.content += choice?.delta.content ?? "";
      message.reasoning += choice?.delta.reasoning_content ?? "";
      message.ending = choice?.finish_reason ?? message.ending;
      if (choice?.token_ids?.length) {
        message.tokens += choice.token_ids.length;
        if (started) message.rate = ((message.tokens - 1) * 1000) / Math.max(1, performance.now() - started);
        started ||= performance.now();
      }
      if (!own.messages.includes(message)) own.messages.push(message);
      frame ||= requestAnimationFrame(() => draw(true));
    }
  } catch (error) {
    message.ending = "stopped";
    if (error.name !== "AbortError") notify(error);
  }
  cancelAnimationFrame(frame);
  draw(false);
  setRunning(null);
  const began = own.messages.includes(message);
  if (began && !own.deleted) attempt(() => store.saveChat(own));
  showHistory();
  return began;
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

/** A message that the server refuses goes back to the box, to be changed or sent again. */
async function send(text) {
  if (running || !(text.trim() || attached.length)) return;
  const [own, images] = [chat, attached];
  setPrompt("");
  setAttached([]);
  own.messages.push({ role: "user", content: text, ...(images.length && { images }) });
  if (await answer()) return;
  own.messages.pop();
  setPrompt($("prompt").value || text);
  setAttached([...images, ...attached]);
  showChat();
}

async function retry() {
  if (running) return;
  const [own, earlier] = [chat, chat.messages.pop()];
  if (await answer()) return;
  own.messages.push(earlier);
  showChat();
}

function setPrompt(text) {
  const box = $("prompt");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function setAttached(images) {
  attached = images;
  const removable = (image, index) => {
    const onclick = () => setAttached(attached.toSpliced(index, 1));
    return element("button", { ariaLabel: "Remove this image", onclick }, thumbnail(image));
  };
  $("attached").replaceChildren(...images.map(removable));
  $("attached").hidden = !images.length;
}

async function attach(files) {
  notify($("attach").hidden ? new Error("This model reads only text. Choose a vision model.") : null);
  if ($("attach").hidden) return;
  for (const file of files) await readImage(file).then((image) => setAttached([...attached, image]), notify);
}

const offerImages = () => ($("attach").hidden = !visionModels.includes($("model").value));

async function showModels() {
  try {
    const models = await listModels(settings.key);
    const names = models.map(({ id }) => id);
    visionModels = models.filter(({ kind }) => kind === "vision").map(({ id }) => id);
    const option = (name) => element("option", { value: name, selected: name === settings.model }, name);
    $("model").replaceChildren(...names.map(option));
    offerImages();
    if (names.length) return;
    $("model").append(element("option", { value: "" }, "Waiting for a chat model…"));
    setTimeout(showModels, RETRY_MODELS_MS);
  } catch (error) {
    notify(error);
  }
}

function change(changes) {
  Object.assign(settings, changes);
  document.documentElement.dataset.theme = settings.theme ?? "";
  attempt(() => store.saveSettings(settings));
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send($("prompt").value);
};
$("prompt").oninput = () => setPrompt($("prompt").value);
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
$("stop").onclick = () => running?.abort();
$("new-chat").onclick = () => {
  open(store.newChat());
  $("prompt").focus();
};
$("menu").onclick = $("backdrop").onclick = () => document.body.classList.toggle("menu-open");
$("model").onchange = () => {
  change({ model: $("model").value });
  offerImages();
};
$("theme").onclick = () => {
  const current = settings.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  change({ theme: current === "dark" ? "light" : "dark" });
};
for (const idea of $("ideas").children) idea.onclick = () => send(idea.textContent);

const form = $("settings").querySelector("form");
$("open-settings").onclick = () => {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  $("settings").showModal();
};
form.onsubmit = () => {
  notify(null);
  change(Object.fromEntries(new FormData(form)));
  showModels();
};
addEventListener("storage", showHistory);
addEventListener("focus", showModels);
addEventListener("pagehide", () => running && chat.messages.at(-1).role === "assistant" && store.saveChat(chat));

document.documentElement.dataset.theme = settings.theme ?? "";
showChat();
showModels();
