// Renders Markdown as DOM nodes. Text only ever becomes text nodes, so HTML in an answer is shown and never run,
// and images are not fetched.

import { copyButton, element } from "./dom.js";

/** Lists, quotes and emphasis that are nested deeper than this are shown as plain text. */
const MAX_DEPTH = 8;
const FENCE = /^( *)(`{3,}|~{3,}) *([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, so that unclosed marks cannot make a search quadratic.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^\]\n]{0,300})\]\((?<url>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,;:!?)\]*])/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,999}?\S)??)\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

/** The nodes for the text inside a block: links, emphasis and code spans. */
function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let consumed = 0;
  for (const { groups, index, 0: whole } of text.matchAll(INLINE)) {
    const href = groups.url ?? groups.bare;
    const style = ["strong", "del", "em"].find((name) => groups[name]);
    nodes.push(text.slice(consumed, index));
    if (href) nodes.push(element("a", { href, target: "_blank", rel: "noopener noreferrer" }, groups.label || href));
    else if (style) nodes.push(element(style, {}, inline(groups[style], depth + 1)));
    else nodes.push(groups.escaped ?? element("code", {}, groups.code));
    consumed = index + whole.length;
  }
  return [...nodes, text.slice(consumed)];
}

const indentOf = (line) => line.search(/\S|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

/** Removes and returns the leading lines for which `belongs` is true. Each parser below takes its lines in this way. */
function takeWhile(lines, belongs) {
  const end = lines.findIndex((line) => !belongs(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function codeBlock(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const code = takeWhile(lines, (line) => !line.trim().startsWith(fence)).map((line) => dedent(line, indent.length));
  lines.shift();
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => code.join("\n")));
  return element("figure", { className: "code" }, caption, element("pre", {}, element("code", {}, code.join("\n"))));
}

function list(lines, depth) {
  const [, indent, first] = lines[0].match(ITEM);
  const numbered = (marker) => /\d/.test(marker);
  const node = numbered(first) ? element("ol", { start: parseInt(first) }) : element("ul");
  while (lines.length) {
    const item = lines[0].match(ITEM);
    if (!item || numbered(item[2]) !== numbered(first)) break;
    const head = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    node.append(element("li", {}, blocks([head, ...rest.map((line) => dedent(line, item[0].length))], depth + 1)));
  }
  return node;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, cells(line).map((cell) => element(tag, {}, inline(cell.trim(), 0))));
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row(head, "th"), body.map((line) => row(line, "td")));
}

/** Takes the next block off `lines`. */
function block(lines, depth) {
  const [line, next = ""] = lines;
  if (FENCE.test(line)) return codeBlock(lines);
  if (RULE.test(line)) {
    lines.shift();
    return element("hr");
  }
  if (ITEM.test(line)) return list(lines, depth);
  if (line.includes("|") && TABLE_RULE.test(next)) return table(lines);
  if (HEADING.test(line)) {
    const [, marks, text] = lines.shift().match(HEADING);
    return element(`h${marks.length}`, {}, inline(text, 0));
  }
  if (QUOTE.test(line)) {
    const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, blocks(quoted, depth + 1));
  }
  const text = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !startsBlock(line) && !line.startsWith("|"))];
  return element("p", {}, inline(text.join("\n").trim(), 0));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

/** The top-level elements for a Markdown text. */
export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
