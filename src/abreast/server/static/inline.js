// Markdown within a block, in one pass. Marks are kept as text until their closer arrives, so nothing is read twice.

import { element } from "./dom.js";

const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|\n|<br ?\/?>|<(?:https?|mailto):[^\s<>]+>|https?:\/\//g;
const TARGET = /\(((?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"\n]*")?\)/y;
const BARE_URL = /(?:[\w\-.~:/?#@!$&+,;=%]|\([\w\-.,%]*\)){0,2000}/y;
const WORD = /[\p{L}\p{N}]/u;
const MOST_OPEN = 16; // bounds the search for an opener, and the depth of the tree

export function inline(text) {
  return new Reader(text).read();
}

function link(target, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return element("span", {}, children);
  return element("a", { href: target, target: "_blank", rel: "noopener noreferrer" }, children);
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
  constructor(text) {
    this.text = text;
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
      if (token[0] === "\\") this.out.push(token[1]);
      else if (token[0] === "`") this.code(token);
      else if ("*_~".includes(token[0])) this.emphasis(token);
      else if (token.endsWith("[")) this.open(token);
      else if (token === "]") this.closeLink();
      else if (token === "\n" || token.startsWith("<br")) this.out.push(element("br"));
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

  open(mark) {
    if (this.openers.length === MOST_OPEN) this.openers.shift();
    this.openers.push({ mark, index: this.out.length });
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

  // Unlike in CommonMark, punctuation beside a mark does not matter: Chinese has no space after "**注意：**".
  emphasis(run) {
    const [sign] = run;
    if (sign === "~" ? run.length !== 2 : run.length > 3) return void this.out.push(run);
    const before = this.text[this.at - run.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    const opens = /\S/.test(after) && !(sign === "_" && WORD.test(before));
    const closes = /\S/.test(before) && !(sign === "_" && WORD.test(after));
    while (closes && run) {
      const fits = ({ mark }) => mark[0] === sign && !(opens && mark.length + run.length === 3);
      const opener = this.openers.findLast(fits);
      if (!opener) break;
      const used = Math.min(2, run.length, opener.mark.length);
      const children = this.close(opener, opener.mark.slice(used));
      this.out.push(element(sign === "~" ? "del" : used === 2 ? "strong" : "em", {}, children));
      run = run.slice(used);
    }
    if (run && opens) this.open(run);
    else this.out.push(run);
  }

  // An image becomes a link too. Loading it would tell its host what the model chose to put in the address.
  closeLink() {
    const opener = this.openers.findLast(({ mark }) => mark.endsWith("["));
    const target = opener && this.match(TARGET);
    if (!target) {
      this.openers = this.openers.filter((each) => each !== opener);
      return void this.out.push("]");
    }
    const label = this.close(opener).map((part) => (part.nodeName === "A" ? part.textContent : part));
    this.out.push(link(target[1], label.some(Boolean) ? label : [target[1]]));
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
