// Markdown's blocks. Each reader takes the lines and a position, and gives [node, the position after it] or nothing.

import { element, patch } from "./dom.js";
import { inline, MATH } from "./inline.js";
import { words } from "./words.js";

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const QUOTE = /^ {0,3}>(?: |$|(?=\p{L}|>(?!>)))/u; // not ">= 5" or Python's ">>>"
const ITEM = /^[ \t]*(?:([-*+])|(0|[1-9]\d{0,2})([.)]))[ \t]{1,4}(?=[ \t]*\S)(?!\* )/; // not a crontab
const FORMULA = /^\s*(?:\$\$|\\\[|\\begin\{[\w*]+\})\s*$/;
const FORMULA_END = /(?:\$\$|\\\]|\\end\{[\w*]+\})\s*$/;
const CELL_PART = new RegExp(`${/(?<!`)(`{1,3})(?!`).{1,300}?(?<!`)\1(?!`)|\\\||\|/.source}|${MATH.source}`, "g");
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
    // With dir="auto", the browser would search the text for its direction again for each block that is added.
    if (found.length > 2) this.node.removeAttribute("dir");
    patch(this.node, unsettled(), found.map(({ node }) => node));
    if (found.length > 2) this.node.dir = "auto";
    // The last block may yet join the one before it, as "2" does when it becomes "2. item".
    if (found.length <= 2) return;
    for (let count = found.length - 2; count > 0; count--) this.#lastSettled = unsettled();
    for (const line of lines.slice(0, found.at(-2).start)) this.#settledLength += line.length + 1;
  }
}

function blocks(lines, depth) {
  const containers = depth < DEEPEST ? [quote, list] : [];
  const readers = [fence, formula, indentedCode, heading, rule, ...containers, table, paragraph];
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
  if (isBlank(line) || FENCE.test(line) || FORMULA.test(line) || startsTable(lines, at)) return true;
  return indentOf(line) < 4 && (isRule(line) || [HEADING, QUOTE, ITEM].some((mark) => mark.test(line)));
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
  return [codeBlock(lines[start].slice(opening.length).trim(), code, indent), end + 1];
}

/** The mark that would close the code block in which a text ends, or "". */
export function openFence(text) {
  let open = "";
  for (const line of text.split("\n")) {
    const [opening, mark] = line.match(FENCE) ?? [];
    if (!open) open = opening ?? "";
    else if (mark?.includes(open.trim()) && line.trim() === mark) open = "";
  }
  return open;
}

function codeBlock(language, lines, indent) {
  const button = element("button", { className: "quiet copy" }, [words.copy]);
  const bar = element("div", { className: "row" }, [element("span", {}, [language]), button]);
  const text = lines.map((line) => dedent(line, indent)).join("\n");
  const body = element("pre", { tabIndex: 0 }, [element("code", {}, [text])]);
  return element("div", { className: "code", dir: "ltr" }, [bar, body]);
}

/** Where a run of lines that are indented by `columns`, with blank lines among them, ends. */
function indentedEnd(lines, start, columns) {
  let end = runEnd(lines, start, (line) => isBlank(line) || (indentOf(line) >= columns && !FENCE.test(line)));
  while (end > start && isBlank(lines[end - 1])) end--;
  return end;
}

function indentedCode(lines, start) {
  if (indentOf(lines[start]) < 4 || startsTable(lines, start)) return;
  const end = indentedEnd(lines, start, 4);
  return [codeBlock("", lines.slice(start, end), 4), end];
}

/** LaTeX on lines of its own is shown as it was written, so a line that starts with a minus is no list. */
function formula(lines, start) {
  if (!FORMULA.test(lines[start])) return;
  const last = runEnd(lines, start + 1, (line) => !isBlank(line) && !FORMULA_END.test(line));
  const end = last < lines.length && !isBlank(lines[last]) ? last + 1 : last;
  return [element("p", {}, [lines.slice(start, end).join("\n")]), end];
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
  const node = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  let at = start;
  let next = node.start;
  const bullets = [];
  while (at < lines.length) {
    const [marker, bullet, number, delimiter] = lines[at].match(ITEM) ?? [];
    if (!marker || !number !== !first[2] || isRule(lines[at])) break;
    // Models often indent by two under "1. ", which is less than CommonMark asks for.
    const inside = indentOf(marker) + 2;
    const continues = (index) => !isBlank(lines[index - 1]) && !endsParagraph(lines, index);
    const end = runEnd(lines, at + 1, (line, index) => isBlank(line) || indentOf(line) >= inside || continues(index));
    const rest = lines.slice(at + 1, end);
    const child = rest.find((line) => !isBlank(line) && indentOf(line) >= inside) ?? "";
    const width = Math.min(marker.replaceAll("\t", "    ").length, indentOf(child));
    const item = nested("li", [lines[at].slice(marker.length), ...rest.map((line) => dedent(line, width))], depth);
    // Each item shows the number that was written.
    if (number && Number(number) !== next) item.value = Number(number);
    if (delimiter === ")") item.className = "parenthesis";
    bullets.push([item, bullet]);
    node.append(item);
    next = Number(number) + 1;
    at = end;
  }
  // A list with a plus may be a sum or a diff, so its signs are shown.
  if (bullets.some(([, bullet]) => bullet === "+")) {
    for (const [item, bullet] of bullets) item.className = { "+": "plus", "-": "minus" }[bullet] ?? "";
  }
  return [node, at];
}

/** A pipe in code or in a formula does not end a cell. */
function cells(line) {
  const unescape = (part) => (part.startsWith("`") || part === "\\|" ? part.replaceAll("\\|", "|") : part);
  const parts = line.trim().replace(CELL_PART, (part) => (part === "|" ? "\n" : unescape(part))).split("\n");
  return parts.slice(parts[0] ? 0 : 1, parts.at(-1) ? undefined : -1).map((cell) => cell.trim());
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  if (/[^-|:\s]/.test(lines[at + 1])) return false;
  const dividers = cells(lines[at + 1]);
  const fits = dividers.length > 0 && dividers.length === cells(lines[at]).length;
  return fits && dividers.every((divider) => /^:?-+:?$/.test(divider));
}

function table(lines, start) {
  if (!startsTable(lines, start)) return;
  const sides = cells(lines[start + 1]).map((it) => (!it.endsWith(":") ? "" : it.startsWith(":") ? "center" : "right"));
  const cell = (tag, text, column) => element(tag, { className: sides[column] ?? "" }, inline(text, true));
  const row = (tag, line) => element("tr", {}, cells(line).map((text, column) => cell(tag, text, column)));
  const end = runEnd(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", {}, [row("th", lines[start])]);
  const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
  return [element("div", { className: "table", tabIndex: 0 }, [element("table", {}, [head, body])]), end];
}

/** Its lines keep their indentation, since they may be code without a fence. Such code goes on past blank lines. */
function paragraph(lines, start) {
  let end = start + 1;
  while (end < lines.length && !endsParagraph(lines, end)) {
    const isCode = indentOf(lines[end]) >= indentOf(lines[start]) + 4 && /[:{]\s*$/.test(lines[end - 1]);
    end = Math.max(end + 1, isCode ? indentedEnd(lines, end, 4) : 0);
  }
  const own = lines.slice(start, end);
  const indent = own.reduce((least, line) => (isBlank(line) ? least : Math.min(least, indentOf(line))), Infinity);
  return [element("p", {}, inline(own.map((line) => dedent(line, indent).trimEnd()).join("\n"))), end];
}
