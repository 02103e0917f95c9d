// One message on the page.

import { thumbnail } from "./images.js";
import { copyButton, element, markdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };

export function userMessage({ content, images = [] }) {
  const shown = images.length ? [element("div", { className: "images" }, ...images.map(thumbnail))] : [];
  return element("div", { className: "message user", dir: "auto" }, ...shown, content);
}

/** Returns the element, and a function that brings it up to date with `message`. */
export function assistantMessage(message, retry) {
  const [summary, thoughts, figures] = [element("summary"), element("div", { dir: "auto" }), element("span")];
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts);
  const content = element("div", { className: "content", dir: "auto" });
  const again = element("button", { className: "retry", onclick: retry }, "Try again");
  const footer = element("footer", {}, figures, copyButton(() => message.content), again);
  const node = element("div", { className: "message assistant" }, reasoning, content, footer);

  function update(busy) {
    node.ariaBusy = busy;
    reasoning.hidden = !message.reasoning;
    summary.textContent = busy && !message.content ? "Thinking…" : "Reasoning";
    thoughts.textContent = message.reasoning ?? "";
    // Blocks that have not changed are kept, and with them a selection or a scroll position.
    const fresh = markdown(message.content);
    const same = fresh.findIndex((block, index) => !block.isEqualNode(content.children[index] ?? null));
    const kept = same < 0 ? fresh.length : same;
    [...content.children].slice(kept).forEach((stale) => stale.remove());
    content.append(...fresh.slice(kept));
    const rate = message.rate && `${message.rate.toFixed(1)} tokens/s`;
    const count = message.tokens && `${message.tokens} tokens`;
    figures.textContent = [count, rate, ENDINGS[message.ending]].filter(Boolean).join(" · ");
  }
  update(false);
  return { node, update };
}
