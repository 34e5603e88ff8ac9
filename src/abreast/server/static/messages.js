import { copy, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { words } from "./words.js";

const FRAME_MS = 33;
const SHORTEST_SPAN_MS = 50;

export class Question {
  role = "user";

  constructor(content) {
    this.content = content;
    this.node = element("article", { className: "user", ariaLabel: words.you, dir: "auto" }, [content]);
  }
}

export class Reply {
  role = "assistant";
  content = "";
  reasoning = "";
  #finishReason = null;
  #asked = performance.now();
  #first = null;
  #latest = null;
  #timer = null;
  #pause = 0;
  #answer = new MarkdownView();
  #thoughts = new MarkdownView();
  #thinking = element("details", { hidden: true }, [element("summary", {}, [words.thinking]), this.#thoughts.node]);
  #note = element("p", { className: "note" });
  #stats = element("span", { className: "stats" });

  constructor(onRegenerate) {
    const copier = element("button", { className: "quiet" }, [words.copy]);
    const again = element("button", { className: "quiet regenerate", onclick: onRegenerate }, [words.regenerate]);
    const parts = [this.#thinking, this.#answer.node, this.#note, element("footer", {}, [copier, again, this.#stats])];
    this.node = element("article", { className: "assistant", ariaLabel: words.model }, parts);
    this.node.setAttribute("aria-busy", true);
    this.node.addEventListener("click", ({ target }) => {
      if (target === copier) copyFrom(target, this.content);
      if (target.matches(".copy")) copyFrom(target, target.closest(".code").querySelector("code").textContent);
    });
  }

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  /** What a screen reader says when the reply has ended. */
  get spoken() {
    return `${this.#answer.node.innerText} ${this.#note.textContent}`.trim();
  }

  add({ choices: [choice], usage }) {
    this.content += choice?.delta?.content ?? "";
    this.reasoning += choice?.delta?.reasoning_content ?? "";
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    // The opening chunk, which only names the role, does not count as the first token.
    if (usage?.completion_tokens && (!this.isEmpty || this.#finishReason)) {
      this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    this.#timer ??= setTimeout(() => this.#draw(), this.#pause);
  }

  end({ stopped, error }) {
    this.#draw();
    const cutOff = this.#finishReason === "length" ? words.length : "";
    this.#note.textContent = error?.message ?? (stopped ? words.stopped : cutOff);
    this.#note.classList.toggle("error", Boolean(error));
    this.node.removeAttribute("aria-busy");
  }

  #draw() {
    const start = performance.now();
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#thinking.hidden = !this.reasoning;
    this.#thoughts.show(this.reasoning);
    this.#answer.show(this.content);
    if (this.#first) this.#stats.textContent = this.#figures().join(" · ");
    // A huge block is drawn less often, so that drawing never takes more than a tenth of the time.
    this.#pause = Math.max(FRAME_MS, 10 * (performance.now() - start));
  }

  #figures() {
    const [first, latest] = [this.#first, this.#latest];
    // Chunks that arrive together say nothing of the speed, so a very quick reply is timed from the request.
    const since = latest.time - first.time < SHORTEST_SPAN_MS ? { time: this.#asked, tokens: 0 } : first;
    const rate = (1000 * (latest.tokens - since.tokens)) / Math.max(1, latest.time - since.time);
    const wait = (first.time - this.#asked) / 1000;
    return [words.tokens(latest.tokens), words.speed(rate.toFixed(1)), words.wait(wait.toFixed(2))];
  }
}

async function copyFrom(button, text) {
  button.textContent = (await copy(text)) ? words.copied : words.notCopied;
  setTimeout(() => (button.textContent = words.copy), 1500);
}
