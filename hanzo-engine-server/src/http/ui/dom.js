// Helpers that build and update DOM nodes.

const COPIED_LABEL_MS = 1500;

/** A new element with these properties. A child is a node, a string, which becomes text, or an array of either. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** Sets a node's text only if it differs, since a screen reader announces every change. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** A button that copies what `getText` returns to the clipboard. */
export function copyButton(getText) {
  const onclick = async ({ target }) => {
    try {
      await navigator.clipboard.writeText(getText());
      target.textContent = "Copied";
    } catch {
      // There is no clipboard on a page that is not from localhost or HTTPS.
      target.textContent = "Cannot copy";
    }
    setTimeout(() => (target.textContent = "Copy"), COPIED_LABEL_MS);
  };
  return element("button", { onclick }, "Copy");
}
