// Renders one turn of a chat: a question, and the answer to it that is shown.

import { copyButton, element, setText } from "./dom.js";
import { thumbnail } from "./images.js";
import { markdownView } from "./markdown.js";
import { player } from "./sound.js";

/** What the footer says of an answer that did not end by itself. */
const ENDINGS = { length: "cut off at the token limit", stopped: "stopped", unfinished: "unfinished" };
const NO_ANSWER = { content: "" };

function userMessage({ content, images, recordings = [] }) {
  const attachments = [...images.map(thumbnail), ...recordings.map(player)];
  const shown = attachments.length ? [element("div", { className: "images" }, attachments)] : [];
  return element("div", { className: "message user", dir: "auto" }, ...shown, content);
}

function statusText(answer, isBusy) {
  if (answer === NO_ANSWER) return isBusy ? "" : "No answer, so later messages are sent without this one";
  const rate = answer.rate && `${answer.rate.toFixed(1)} tokens/s`;
  const count = answer.tokens && `${answer.tokens} tokens`;
  return [count, rate, !isBusy && ENDINGS[answer.ending]].filter(Boolean).join(" · ");
}

/**
 * Returns a turn's element, and a function that brings it up to date. `actions` has `retry` and `edit`, which take the
 * question, `choose`, which takes an answer, and `changing`, which makes a change that may move the end of the chat.
 */
export function turnView(question, actions) {
  let answers = [];
  let shown = null;
  const step = (by) => () => actions.choose(answers[answers.indexOf(shown) + by]);
  const previous = element("button", { ariaLabel: "Previous answer", onclick: step(-1) }, "‹");
  const next = element("button", { ariaLabel: "Next answer", onclick: step(1) }, "›");
  const number = element("div");
  const versions = element("div", { className: "versions" }, previous, number, next);
  const status = element("span");
  const copy = copyButton(() => shown.content);
  const again = element("button", { onclick: () => actions.retry(question) }, "Try again");
  const edit = element("button", { onclick: () => actions.edit(question) }, "Edit");
  const footer = element("footer", {}, versions, status, copy, again);
  const summary = element("summary");
  const thoughts = element("div", { dir: "auto" });
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts);
  const content = element("div", { className: "content", dir: "auto" });
  const showMarkdown = markdownView(content, actions.changing);
  const reply = element("div", { className: "message assistant" }, reasoning, content, footer);

  /** `generation` describes the answer that this tab is streaming for the chat, if there is one. */
  function update(turn, generation, isLast) {
    const answer = turn.answer ?? NO_ANSWER;
    const isBusy = generation?.question === question.id;
    const isWaiting = isBusy && generation.answer !== answer.id;
    if (answer !== shown) {
      showMarkdown(answer.content);
      thoughts.textContent = answer.reasoning ?? "";
    }
    answers = turn.answers;
    shown = answer;
    reply.ariaBusy = isBusy;
    reply.classList.toggle("replacing", isWaiting && Boolean(turn.answer));
    reasoning.hidden = !answer.reasoning;
    setText(summary, isBusy && !answer.content ? "Thinking…" : "Reasoning");
    setText(status, statusText(answer, isBusy));
    versions.hidden = isBusy || answers.length < 2;
    setText(number, versions.hidden ? "" : `${answers.indexOf(answer) + 1} of ${answers.length}`);
    previous.disabled = answer === answers[0];
    next.disabled = answer === answers.at(-1);
    copy.hidden = isBusy || !turn.answer;
    again.hidden = Boolean(generation) || !(isLast || !turn.answer);
    edit.hidden = isBusy;
  }
  return { node: element("div", {}, userMessage(question), element("div", { className: "edit" }, edit), reply), update };
}
