// When *, _ and ~ are emphasis. Models write maths, code and paths without backticks, so these rules are stricter than
// CommonMark's: a mark in doubt stays visible. They are looser beside CJK text, which has no spaces between its words.

const CJK = /[\p{scx=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}\uff00-\uffef“”‘’]/u;
const LETTER = /\p{L}/u;
const WORD = /[\p{L}\p{N}]/u;
const CLAUSE_END = /[:.!?：。！？，、”」》）]/;
const NEARBY = 24; // characters on each side of a mark that are looked at

const isSpacedWord = (character) => WORD.test(character) && !CJK.test(character);

/** A run of one mark, such as "**", with the text on each side. The start and the end of the text count as spaces. */
export function runAt(text, start, end) {
  const left = ` ${text.slice(Math.max(0, start - NEARBY), start)}`;
  const right = `${text.slice(end, end + NEARBY)} `;
  return { sign: text[start], length: end - start, start, end, left, right, before: left.at(-1), after: right[0] };
}

function isMark({ sign, length, before, after }) {
  const isWrapped = /^(""|''|“”|‘’|--|\/\/)$/.test(before + after); // "*", -*-, src/**/
  return !isWrapped && before !== "\\" && (sign === "~" ? length === 2 : length <= 3);
}

export function canOpen(run) {
  const { sign, length, before, after, right } = run;
  if (!isMark(run) || /[\s,;:)\]}=，。、；：）]/.test(after)) return false; // f(a, *, b), x *= 2
  if (/^[./]/.test(after) && (length === 1 || !/^[./]+\w/.test(right))) return false; // *.py, **/*.js
  if (sign === "_" && (after === "{" || /^[a-z\d]+_[\w#]/i.test(right))) return false; // _{i}, _a_b, __init__
  if (/^(args|kwargs)\b(?!\*)/.test(right)) return false;
  if (length > 1 && sign !== "_") {
    if (CJK.test(after)) return true;
    if (/[.,;!?/]/.test(before)) return LETTER.test(after);
  }
  return !isSpacedWord(before) && !/[)\]}.,;/^=%$&@<+]/.test(before); // 2*3, (a+b)**2, self._x
}

export function canClose(run) {
  const { sign, length, before, after, left, right } = run;
  if (!isMark(run) || /[\s([{^]/.test(before)) return false;
  if (sign === "_") return !isSpacedWord(after) && !/[{(]/.test(after) && !/\w_[a-z\d]+$/i.test(left); // n_iter_
  if (length > 1) return !/^-?\d/.test(right) || CLAUSE_END.test(before); // x**2
  return !(isSpacedWord(after) || after === "(" || before === "/" || /^\.\w/.test(right)); // x*y, /*, *.py
}

/** Whether the text `inside` two runs that can open and close is emphasised. */
export function encloses(opener, inside, closer) {
  if (Math.min(opener.length, closer.length) === 1) {
    if (/[={}]/.test(inside)) return false; // *p = q*
    if (/ (void|char|int|float|double|\w+_t)$/.test(inside.slice(-NEARBY))) return false; // int *p, char* s
    if (/["']/.test(opener.before) && closer.after === opener.before && !/\s/.test(inside)) return false; // "*glob*"
    if (inside.includes("\n") && !/^ $|\n$/.test(opener.left)) return false;
    const joinsWords = WORD.test(opener.before) && WORD.test(closer.after);
    if (!joinsWords) return true;
    if (opener.sign === "_") return false; // 用户_订单_表
    const inFormula = /[=＝×÷+]|等于/.test(opener.left + closer.right);
    return inside.length > 1 && LETTER.test(inside) && !inFormula; // 长*宽*高
  }
  if (opener.sign === "_") return !/^\w+$/.test(inside); // __a_very_long_name_of_a_dunder__
  if (inside.startsWith("/") && inside.endsWith("/")) return false; // **/build/**
  if (!isSpacedWord(closer.after) && closer.after !== "(") return true;
  // The text goes on with no space, as in "**Note:**text", "**重点**abc" and "**H**ypertext", but not in "x**n".
  return CLAUSE_END.test(closer.before) || CJK.test(closer.before) || /^\p{L}+$/u.test(inside);
}
