// Markdown's blocks. Each reader takes the lines and a position, and gives [node, the position after it] or nothing.

import { element, patch } from "./dom.js";
import { inline } from "./inline.js";
import { words } from "./words.js";

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]{1,4}|$)/;
const DEEPEST = 12; // each level of quotes and lists reads its lines once more

/** Shows a text that grows, and parses again only its end. */
export class MarkdownView {
  #settledLength = 0;
  #lastSettled = null;

  constructor() {
    this.node = element("div", { className: "markdown", dir: "auto" });
  }

  show(text) {
    const lines = text.slice(this.#settledLength).split("\n");
    const found = blocks(lines.map((line) => line.replace(/\r$/, "")), 0);
    const unsettled = () => (this.#lastSettled ? this.#lastSettled.nextSibling : this.node.firstChild);
    patch(this.node, unsettled(), found.map(({ node }) => node));
    // The last block may yet join the one before it, as "2" does when it becomes "2. item".
    if (found.length <= 2) return;
    for (let count = found.length - 2; count > 0; count--) this.#lastSettled = unsettled();
    for (const line of lines.slice(0, found.at(-2).start)) this.#settledLength += line.length + 1;
  }
}

function blocks(lines, depth) {
  const readers = [fence, heading, rule, ...(depth < DEEPEST ? [quote, list] : []), table, paragraph];
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block;
    readers.some((read) => (block = read(lines, start, depth)));
    found.push({ node: block[0], start });
    start = block[1];
  }
  return found;
}

const nested = (tag, lines, depth) => element(tag, {}, blocks(lines, depth + 1).map(({ node }) => node));
const isBlank = (line) => !line.trim();
const isRule = (line) => /^(---+|\*\*\*+|___+)$/.test(line.replace(/\s/g, ""));
const indentOf = (line) => line.match(/^[ \t]*/)[0].replaceAll("\t", "    ").length;

function dedent(line, columns) {
  let at = 0;
  for (; columns > 0 && (line[at] === " " || line[at] === "\t"); at++) columns -= line[at] === " " ? 1 : 4;
  return line.slice(at);
}

function endsParagraph(lines, at) {
  const line = lines[at];
  const marked = [FENCE, HEADING, QUOTE, ITEM].some((mark) => mark.test(line));
  return marked || isBlank(line) || isRule(line) || startsTable(lines, at);
}

function runEnd(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function fence(lines, start) {
  const [opening, mark] = lines[start].match(FENCE) ?? [];
  if (!mark) return;
  const indent = indentOf(opening);
  const onlyMarks = (line) => indentOf(line) < indent + 4 && !line.trim().replaceAll(mark[0], "");
  const end = runEnd(lines, start + 1, (line) => !(onlyMarks(line) && line.includes(mark)));
  const code = lines.slice(start + 1, end);
  if (end === lines.length && code.length && onlyMarks(code.at(-1))) code.pop(); // a closing fence, half written
  const [language] = lines[start].slice(opening.length).trim().split(/\s/, 1);
  const button = element("button", { className: "quiet copy" }, [words.copy]);
  const bar = element("div", { className: "row" }, [element("span", {}, [language]), button]);
  const text = code.map((line) => dedent(line, indent)).join("\n");
  const body = element("pre", { tabIndex: 0 }, [element("code", {}, [text])]);
  return [element("div", { className: "code", dir: "ltr" }, [bar, body]), end + 1];
}

function heading(lines, start) {
  const [opening, marks] = lines[start].match(HEADING) ?? [];
  if (!marks) return;
  const text = lines[start].slice(opening.length).trim().replace(/ #+$/, "");
  return [element(`h${marks.length}`, {}, inline(text)), start + 1];
}

function rule(lines, start) {
  if (isRule(lines[start])) return [element("hr"), start + 1];
}

function quote(lines, start, depth) {
  const end = runEnd(lines, start, (line) => QUOTE.test(line));
  if (end === start) return;
  return [nested("blockquote", lines.slice(start, end).map((line) => line.replace(QUOTE, "")), depth), end];
}

function list(lines, start, depth) {
  const first = lines[start].match(ITEM);
  if (!first) return;
  const node = first[1] ? element("ol", { start: Number(first[1]) }) : element("ul");
  let at = start;
  while (at < lines.length) {
    const [marker, number] = lines[at].match(ITEM) ?? [];
    if (!marker || !number !== !first[1] || isRule(lines[at])) break;
    // Models often indent by two under "1. ", which is less than CommonMark asks for.
    const inside = indentOf(marker) + 2;
    const continues = (index) => !isBlank(lines[index - 1]) && !endsParagraph(lines, index);
    const end = runEnd(lines, at + 1, (line, index) => isBlank(line) || indentOf(line) >= inside || continues(index));
    const rest = lines.slice(at + 1, end);
    const child = rest.find((line) => !isBlank(line) && indentOf(line) >= inside) ?? "";
    const width = Math.min(marker.replaceAll("\t", "    ").length, indentOf(child));
    node.append(nested("li", [lines[at].slice(marker.length), ...rest.map((line) => dedent(line, width))], depth));
    at = end;
  }
  return [node, at];
}

function cells(line) {
  const parts = line.trim().split(/(?<!\\)\|/);
  return parts.slice(parts[0] ? 0 : 1, parts.at(-1) ? undefined : -1).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const dividers = cells(lines[at + 1]);
  const fits = dividers.length > 0 && dividers.length === cells(lines[at]).length;
  return fits && dividers.every((divider) => /^:?-+:?$/.test(divider));
}

function table(lines, start) {
  if (!startsTable(lines, start)) return;
  const sides = cells(lines[start + 1]).map((it) => (!it.endsWith(":") ? "" : it.startsWith(":") ? "center" : "right"));
  const cell = (tag, text, column) => element(tag, { className: sides[column] ?? "" }, inline(text));
  const row = (tag, line) => element("tr", {}, cells(line).map((text, column) => cell(tag, text, column)));
  const end = runEnd(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", {}, [row("th", lines[start])]);
  const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
  return [element("div", { className: "table", tabIndex: 0 }, [element("table", {}, [head, body])]), end];
}

function paragraph(lines, start) {
  const end = runEnd(lines, start + 1, (_, at) => !endsParagraph(lines, at));
  return [element("p", {}, inline(lines.slice(start, end).map((line) => line.trim()).join("\n"))), end];
}
