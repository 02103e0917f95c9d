// A question and its answer on the page.

import { thumbnail } from "./images.js";
import { copyButton, element, markdown, setText } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", stopped: "stopped", unfinished: "unfinished" };
const NO_ANSWER = { content: "" };

function userMessage({ content, images }) {
  const shown = images.length ? [element("div", { className: "images" }, ...images.map(thumbnail))] : [];
  return element("div", { className: "message user", dir: "auto" }, ...shown, content);
}

/** Blocks that have not changed are kept, and with them a selection or a scroll position. */
function showMarkdown(parent, text) {
  const fresh = markdown(text);
  const same = fresh.findIndex((block, index) => !block.isEqualNode(parent.children[index] ?? null));
  const kept = same < 0 ? fresh.length : same;
  [...parent.children].slice(kept).forEach((stale) => stale.remove());
  parent.append(...fresh.slice(kept));
}

function figuresOf(answer, isBusy) {
  if (answer === NO_ANSWER) return isBusy ? "" : "No answer, so later messages are sent without this one";
  const rate = answer.rate && `${answer.rate.toFixed(1)} tokens/s`;
  const count = answer.tokens && `${answer.tokens} tokens`;
  return [count, rate, !isBusy && ENDINGS[answer.ending]].filter(Boolean).join(" · ");
}

/**
 * Returns a turn's element, and a function that brings it up to date. `actions` has `retry` and `edit`, which take the
 * question, and `choose`, which takes an answer.
 */
export function turnView(question, actions) {
  let answers = [];
  let shown = null;
  const step = (by) => () => actions.choose(answers[answers.indexOf(shown) + by]);
  const previous = element("button", { ariaLabel: "Previous answer", onclick: step(-1) }, "‹");
  const next = element("button", { ariaLabel: "Next answer", onclick: step(1) }, "›");
  const number = element("div");
  const versions = element("div", { className: "versions" }, previous, number, next);
  const figures = element("span");
  const copy = copyButton(() => shown.content);
  const again = element("button", { onclick: () => actions.retry(question) }, "Try again");
  const edit = element("button", { onclick: () => actions.edit(question) }, "Edit");
  const footer = element("footer", {}, versions, figures, copy, again, edit);
  const summary = element("summary");
  const thoughts = element("div", { dir: "auto" });
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts);
  const content = element("div", { className: "content", dir: "auto" });
  const reply = element("div", { className: "message assistant" }, reasoning, content, footer);

  /** `arriving` is the chat's answer that is on its way, if there is one. */
  function update(turn, arriving, isLast) {
    const answer = turn.answer ?? NO_ANSWER;
    const isBusy = arriving?.question === question.id;
    const isWaiting = isBusy && arriving.answer !== answer.id;
    if (answer !== shown) {
      showMarkdown(content, answer.content);
      thoughts.textContent = answer.reasoning ?? "";
    }
    answers = turn.answers;
    shown = answer;
    reply.ariaBusy = isBusy;
    reply.classList.toggle("replacing", isWaiting && Boolean(turn.answer));
    reasoning.hidden = !answer.reasoning;
    setText(summary, isBusy && !answer.content ? "Thinking…" : "Reasoning");
    setText(figures, figuresOf(answer, isBusy));
    versions.hidden = isBusy || answers.length < 2;
    setText(number, versions.hidden ? "" : `${answers.indexOf(answer) + 1} of ${answers.length}`);
    previous.disabled = answer === answers[0];
    next.disabled = answer === answers.at(-1);
    copy.hidden = isBusy || !turn.answer;
    again.hidden = Boolean(arriving) || !(isLast || !turn.answer);
    edit.hidden = isBusy || Boolean(turn.answer);
  }
  return { node: element("div", {}, userMessage(question), reply), update };
}
