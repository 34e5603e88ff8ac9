// Markdown within a block, in one pass. Marks are kept as text until their closer arrives, so nothing is read twice.

import { element } from "./dom.js";
import { canClose, canOpen, encloses, runAt } from "./emphasis.js";

/** LaTeX, which is shown as it was written. Prices, as in "$5 or $6", do not match. */
export const MATH = /\\\(.{1,300}?\\\)|\\\[.{1,300}?\\\]|(?<![\w$])\$\$?[^\s$`](?:[^$`\n]{0,300}[^\s$`])?\$\$?(?!\w)/;
// Paths and regular expressions are full of backslashes, so only those of a pair, as in "\*text\*", are left out.
const ESCAPED = /(?<!\S)(?<marks>(?:\\[*_`]){1,3})[\p{L}\p{N}][\p{L}\p{N} ]{0,200}(?<! )\k<marks>/;
const LINK = /<(?:https?|mailto):[^\s<>]+>|https?:\/\//;
const MARK = /\\`|<br ?\/?>|`+|\*+|_+|~+|!?\[|[\](){}\n]/;
const TOKEN = new RegExp([ESCAPED, MATH, LINK, MARK].map(({ source }) => source).join("|"), "gu");
const TARGET = /\(((?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "([^"\n]*)")?\)/iy;
const BARE_URL = /(?:[\w\-.~:/?#@!$&+,;=%]|\([\w\-.,%]*\)){0,2000}/y;
const MOST_OPEN = 16; // bounds the search for an opener, and the depth of the tree

export function inline(text, inTable = false) {
  return new Reader(text, inTable).read();
}

function link(target, children, title) {
  const properties = { href: target, target: "_blank", rel: "noopener noreferrer" };
  return element("a", title ? { ...properties, title } : properties, children);
}

/** By length, where the runs of backticks are, with the first one last. */
function backtickRuns(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return runs;
}

class Reader {
  constructor(text, inTable) {
    this.text = text;
    this.inTable = inTable;
    this.at = 0;
    this.out = [];
    this.openers = [];
    this.backticks = backtickRuns(text);
  }

  read() {
    for (let found; (found = this.match(TOKEN)); ) {
      const [token] = found;
      this.out.push(this.text.slice(this.at, found.index));
      this.at = found.index + token.length;
      if (found.groups.marks) this.out.push(token.replaceAll("\\", ""));
      else if ("\\$".includes(token[0])) this.out.push(token);
      else if (token[0] === "`") this.code(token);
      else if ("*_~".includes(token[0])) this.emphasis(runAt(this.text, found.index, this.at));
      else if ("({".includes(token) || token.endsWith("[")) this.open(token);
      else if (")}".includes(token)) this.closeBracket(token);
      else if (token === "]") this.closeLink();
      else if (token === "\n") this.out.push(element("br"));
      else if (token.startsWith("<br")) this.out.push(this.breaksCell(found.index) ? element("br") : token);
      else if (token[0] === "<") this.out.push(link(token.slice(1, -1), [token.slice(1, -1)]));
      else this.bareLink(token);
    }
    this.out.push(this.text.slice(this.at));
    return this.out;
  }

  match(pattern) {
    pattern.lastIndex = this.at;
    return pattern.exec(this.text);
  }

  open(mark, run) {
    if (this.openers.length === MOST_OPEN) this.openers.shift();
    this.openers.push({ mark, run, index: this.out.length });
    this.out.push(mark);
  }

  /** Takes what was written since the opener, and leaves `rest` of its mark. */
  close(opener, rest = "") {
    this.openers.length = this.openers.indexOf(opener) + (rest ? 1 : 0);
    this.out[opener.index] = opener.mark = rest;
    return this.out.splice(opener.index + 1);
  }

  code(run) {
    const later = this.backticks.get(run.length) ?? [];
    while (later.at(-1) < this.at) later.pop();
    if (!later.length) return void this.out.push(run);
    const code = this.text.slice(this.at, later.at(-1));
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.out.push(element("code", {}, [padded ? code.slice(1, -1) : code]));
    this.at = later.at(-1) + run.length;
  }

  /** A table's cell has no other way to start a new line. Anywhere else "<br>" is text. */
  breaksCell(start) {
    const [before, after] = [this.text[start - 1], this.text[this.at]];
    return this.inTable && before && after && !(before === " " && after === " ");
  }

  emphasis(run) {
    let mark = run.sign.repeat(run.length);
    while (mark && canClose(run)) {
      const fits = (each) => each.mark[0] === run.sign && each.mark.length + mark.length !== 3;
      const opener = this.openers.findLast((each) => fits(each) || (run.length === 1 && each.mark === "("));
      if (!opener?.run) break; // "*args (char*)"
      if (!encloses(opener.run, this.text.slice(opener.run.end, run.start), run)) {
        this.openers.splice(this.openers.indexOf(opener), 1);
        // The two belong together, as in "__init__", so the second opens nothing either.
        return void this.out.push(mark);
      }
      const used = Math.min(2, mark.length, opener.mark.length);
      const children = this.close(opener, opener.mark.slice(used));
      this.out.push(element(run.sign === "~" ? "del" : used === 2 ? "strong" : "em", {}, children));
      mark = mark.slice(used);
    }
    if (mark && canOpen(run)) this.open(mark, run);
    else this.out.push(mark);
  }

  /** What opened within brackets cannot close after them: "[*items] and A*". */
  closeBracket(bracket) {
    const opening = { ")": "(", "]": "[", "}": "{" }[bracket];
    const index = this.openers.findLastIndex(({ mark }) => mark.endsWith(opening));
    if (index >= 0) this.openers.length = index;
    this.out.push(bracket);
  }

  // An image becomes a link too. Loading it would tell its host what the model chose to put in the address.
  closeLink() {
    const opener = this.openers.findLast(({ mark }) => mark.endsWith("["));
    const target = opener && this.match(TARGET);
    if (!target) return this.closeBracket("]");
    const isExclamation = opener.mark === "![" && /[\p{L}\p{N}]$/u.test(this.out[opener.index - 1]);
    const label = this.close(opener).map((part) => (part.nodeName === "A" ? part.textContent : part));
    this.out.push(isExclamation ? "!" : "", link(target[1], label.some(Boolean) ? label : [target[1]], target[2]));
    this.at += target[0].length;
  }

  bareLink(scheme) {
    const [rest] = this.match(BARE_URL);
    let end = rest.length;
    while (end && ".,:;!?_~".includes(rest[end - 1])) end--;
    const url = scheme + rest.slice(0, end);
    this.out.push(end ? link(url, [url]) : url);
    this.at += end;
  }
}
