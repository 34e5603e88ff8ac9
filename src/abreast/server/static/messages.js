// How a question and a reply look. A view is made once for a message, and `show` brings it up to date.

import { button, copy, element, fitHeight, setText } from "./dom.js";
import { sendOnEnter } from "./keyboard.js";
import { MarkdownView } from "./markdown.js";
import { words } from "./words.js";

const FRAME_MS = 33;

/** "‹ 2 / 3 ›", for a message that has been edited or regenerated. */
class Versions {
  #count = element("span");

  constructor(onChoose) {
    const step = (sign, label, by) => {
      const choose = () => this.versions[this.index + by] && onChoose(this.versions[this.index + by], by);
      return button(sign, choose, { ariaLabel: label, title: label });
    };
    this.back = step("‹", words.previousVersion, -1);
    this.forward = step("›", words.nextVersion, 1);
    this.node = element("span", { className: "versions" }, [this.back, this.#count, this.forward]);
  }

  show(versions, message) {
    this.versions = versions;
    this.index = versions.indexOf(message);
    this.node.hidden = versions.length < 2 || this.index < 0;
    // A button that is truly disabled would lose the focus.
    this.back.ariaDisabled = this.index === 0;
    this.forward.ariaDisabled = this.index === versions.length - 1;
    setText(this.#count, `${this.index + 1} / ${versions.length}`);
  }
}

export class QuestionView {
  constructor(message, actions) {
    this.message = message;
    this.versions = new Versions(actions.choose);
    this.field = element("textarea", { ariaLabel: words.editLabel, dir: "auto", rows: 1 });
    const open = () => {
      actions.edit(message, message.content);
      this.field.focus();
    };
    const cancel = () => {
      actions.edit(message, undefined);
      edit.focus();
    };
    const send = () => actions.sendEdit(message);
    this.field.addEventListener("input", () => actions.edit(message, this.field.value));
    this.field.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && this.field.value === message.content) cancel();
    });
    sendOnEnter(this.field, send);
    const hint = element("span", { className: "hint" }, [words.editHint]);
    const choices = [hint, button(words.cancel, cancel), button(words.sendEdit, send, { className: "quiet primary" })];
    this.editor = element("div", { className: "editor" }, [this.field, element("div", { className: "row" }, choices)]);
    const edit = button(words.edit, open, { className: "quiet edit" });
    const text = element("div", { className: "user", dir: "auto" }, [message.content]);
    const footer = element("footer", {}, [this.versions.node, edit]);
    this.node = element("article", { className: "question", ariaLabel: words.you }, [text, footer, this.editor]);
  }

  show(conversation) {
    const edit = Object.hasOwn(conversation.edits, this.message.id) ? conversation.edits[this.message.id] : null;
    for (const part of this.node.children) part.hidden = (part === this.editor) === (edit === null);
    if (edit === null) return;
    if (this.field.value !== edit) this.field.value = edit;
    fitHeight(this.field);
  }
}

export class ReplyView {
  #running = false;
  #timer = null;
  #pause = 0;
  #drawn = "";
  #answer = new MarkdownView();
  #thoughts = new MarkdownView();
  #thinking = element("details", { hidden: true }, [element("summary", {}, [words.thinking]), this.#thoughts.node]);
  #dropped = element("p", { className: "dropped" });
  #note = element("p", { className: "note" });
  #author = element("span", { className: "author" });
  #stats = element("span", { className: "stats" });

  constructor(message, actions) {
    this.message = message;
    this.versions = new Versions(actions.choose);
    const copier = button(words.copy, () => copyFrom(copier, message.content));
    const again = button(words.regenerate, () => actions.regenerate(message), { className: "quiet regenerate" });
    const footer = element("footer", {}, [this.versions.node, copier, again, this.#author, this.#stats]);
    const parts = [this.#dropped, this.#thinking, this.#answer.node, this.#note, footer];
    this.node = element("article", { className: "assistant", ariaLabel: words.model }, parts);
    this.node.addEventListener("click", ({ target }) => {
      if (target.matches(".copy")) copyFrom(target, target.closest(".code").querySelector("code").textContent);
    });
  }

  /** What a screen reader says when the reply has ended. */
  get spoken() {
    return `${this.#answer.node.innerText} ${this.#note.textContent}`.trim();
  }

  /** The model is named only where it is not the one in the picker. */
  show(_, { running, model }) {
    this.#running = running === this.message;
    this.node.ariaBusy = this.#running ? true : null;
    setText(this.#author, model && this.message.model !== model ? (this.message.model ?? "") : "");
    this.#draw();
  }

  drawSoon() {
    this.#timer ??= setTimeout(() => this.#draw(), this.#pause);
  }

  #draw() {
    const start = performance.now();
    const { content, reasoning, end, error, dropped, tokens } = this.message;
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#thinking.hidden = !reasoning;
    if (this.#drawn !== `${reasoning.length} ${content.length}`) {
      this.#drawn = `${reasoning.length} ${content.length}`;
      this.#thoughts.show(reasoning);
      this.#answer.show(content);
    }
    const notes = { stop: "", length: words.length, stopped: words.stopped, error: error ?? "" };
    setText(this.#note, end ? notes[end] : this.#running ? "" : words.unfinished);
    this.#note.classList.toggle("error", end === "error");
    setText(this.#dropped, dropped ? words.dropped(dropped) : "");
    setText(this.#stats, tokens ? this.#figures().join(" · ") : "");
    // A huge block is drawn less often, so that drawing never takes more than a tenth of the time.
    this.#pause = Math.max(FRAME_MS, 10 * (performance.now() - start));
  }

  #figures() {
    const { tokens, tokens_per_second: rate, first_token_seconds: wait } = this.message;
    return [words.tokens(tokens), words.speed(rate.toFixed(1)), words.wait(wait.toFixed(2))];
  }
}

async function copyFrom(pressed, text) {
  pressed.textContent = (await copy(text)) ? words.copied : words.notCopied;
  setTimeout(() => (pressed.textContent = words.copy), 1500);
}
