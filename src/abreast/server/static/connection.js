// What the page knows of the server: its models, whether it answers, and whether it wants a key.

import { apiKey, fetchModels, fetchTemplate } from "./api.js";
import { byId, setText } from "./dom.js";
import { words } from "./words.js";

const TIMEOUT_MS = 5000;
const RETRY_MS = 2000;
const RECHECK_MS = 30_000;

export class Connection {
  /** Those that can chat. Null until the server has answered. */
  models = null;
  #listed = null;
  #checked = -Infinity;
  #retry = null;
  #offline = false;
  #afterKey = null;

  constructor(onModels) {
    this.onModels = onModels;
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#tryKey();
    });
    // An idle page sends nothing, since each request is a line in the server's log.
    for (const type of ["focus", "input"]) {
      addEventListener(type, () => performance.now() - this.#checked > RECHECK_MS && this.check());
    }
  }

  /** The model of this name, or else the first. */
  model(name) {
    return this.models?.find(({ id }) => id === name) ?? this.models?.[0];
  }

  async load(signal = AbortSignal.timeout(TIMEOUT_MS)) {
    const generating = (await fetchModels(signal)).filter(({ task }) => task === "generate");
    if (JSON.stringify(generating) === this.#listed) return;
    // A base model has no chat template. An adapter has its parent's. If the server does not say, the model is listed.
    const bases = generating.filter(({ parent }) => !parent);
    const templates = await Promise.all(bases.map(({ id }) => fetchTemplate(id, signal).catch(() => true)));
    const unfit = bases.filter((_, index) => !templates[index]).map(({ id }) => id);
    this.models = generating.filter(({ id, parent }) => !unfit.includes(parent ?? id));
    this.#listed = JSON.stringify(generating);
    this.onModels();
  }

  /** Warns while the server does not answer, and asks again until it does. */
  async check() {
    const isFirst = this.#checked === -Infinity;
    this.#checked = performance.now();
    const error = await this.load().catch((caught) => caught);
    if (error?.offline) return this.report(error);
    if (this.#offline) this.showError("");
    if (error && (isFirst || error.status !== 401)) this.report(error);
  }

  /** Shows why a request failed. If it was for want of a key, `again` is called once a key is accepted. */
  report(error, again = null) {
    if (error.status === 401) {
      this.#afterKey = again;
      return this.#askForKey();
    }
    this.showError(error.message);
    this.#offline = Boolean(error.offline);
    if (error.offline) this.#retry = setTimeout(() => this.check(), RETRY_MS);
    if (error.code === "model_not_found") this.check(); // the server was started again with another model
  }

  showError(message) {
    clearTimeout(this.#retry);
    this.#offline = false;
    setText(byId("error"), message);
  }

  /** Clears the error of a request, but not one that still holds for the whole server. */
  dismissError() {
    if (!this.#offline && this.models?.length !== 0) this.showError("");
  }

  #askForKey() {
    byId("key-error").textContent = apiKey.get() ? words.wrongKey : "";
    apiKey.set(null);
    if (!byId("key-dialog").open) byId("key-dialog").showModal();
    byId("key").select();
  }

  async #tryKey() {
    apiKey.set(byId("key").value.trim());
    try {
      await this.load();
    } catch (error) {
      if (error.status === 401) this.#askForKey();
      else byId("key-error").textContent = error.message;
      return;
    }
    const again = byId("key-dialog").open ? this.#afterKey : null;
    this.#afterKey = null;
    byId("key").value = "";
    byId("key-dialog").close();
    again?.();
  }
}
