// Shows Markdown. The server turns it into HTML in which typed HTML is text and images are links, so nothing in an
// answer is run or fetched.

import { renderMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";

/** The top-level nodes of the server's HTML, with what only the page can add. */
function nodesOf(html) {
  // A style attribute would break the page's content policy, even in a template.
  const innerHTML = html.replaceAll(/(<t[hd]) style="text-align: (\w+)"/g, '$1 class="$2"');
  const { content } = element("template", { innerHTML });
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    if (!link.textContent) link.textContent = link.href;
  }
  for (const block of content.querySelectorAll("pre")) {
    const language = block.firstChild.className.replace("language-", "");
    const copy = copyButton(() => block.textContent.replace(/\n$/, ""));
    const figure = element("figure", { className: "code" }, element("figcaption", {}, element("span", {}, language), copy));
    block.replaceWith(figure);
    figure.append(block);
  }
  return [...content.children];
}

/** Leading blocks that have not changed are kept, and with them a selection or a scroll position. */
function replaceBlocks(parent, fresh) {
  const firstChanged = fresh.findIndex((block, index) => !block.isEqualNode(parent.children[index] ?? null));
  const kept = firstChanged < 0 ? fresh.length : firstChanged;
  for (const stale of [...parent.children].slice(kept)) stale.remove();
  parent.append(...fresh.slice(kept));
}

/**
 * Returns a function that shows a text in `parent`. It asks the server for one text at a time, and then for the latest.
 * Without the server, the text is shown as it is. `changing` is called with each change, and must make it.
 */
export function markdownView(parent, changing) {
  let wanted = "";
  let shown = "";
  let isRendering = false;
  return async (text) => {
    wanted = text;
    if (isRendering) return;
    isRendering = true;
    while (shown !== wanted) {
      const source = wanted;
      const nodes = await renderMarkdown(source).then(nodesOf, () => [element("p", { className: "plain" }, source)]);
      changing(() => replaceBlocks(parent, nodes));
      shown = source;
    }
    isRendering = false;
  };
}
