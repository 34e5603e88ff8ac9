// Keeps conversations in localStorage, each under a key of its own. A write first reads what is there, so that it
// erases neither another tab's messages nor a record that this version cannot read.

import { Conversation } from "./conversation.js";
import { newId, parse, readConversation, readSettings, Unreadable, VERSION } from "./format.js";

const PREFIX = "abreast.conversation.";
const SETTINGS = "abreast.settings";
const SAVE_DELAY_MS = 300;

export const keyOf = (conversation) => PREFIX + conversation.id;

export class Store {
  /** By key. Those that could not be written are here too. */
  conversations = new Map();
  /** By key, the `text` of a record and the `reason` why it cannot be read. */
  unreadable = new Map();
  /** Why storage last failed: "full", "disabled" or null. */
  failure = null;
  #settings = { model: null, system: "", sampling: {} };
  #unsaved = new Set();
  #timer = null;

  /** `onChange` follows every write. `onOutsideChange` gets a conversation that another tab has changed or deleted. */
  constructor({ onChange, onOutsideChange }) {
    this.onChange = onChange;
    this.onOutsideChange = onOutsideChange;
    this.#loadAll();
    addEventListener("storage", ({ key }) => this.#reload(key));
    addEventListener("pageshow", ({ persisted }) => persisted && this.#reload(null));
    addEventListener("pagehide", () => this.#flush());
    document.addEventListener("visibilitychange", () => this.#flush());
    addEventListener("beforeunload", (event) => {
      this.#flush();
      if (this.#unsaved.size) event.preventDefault();
    });
  }

  find(id) {
    return this.conversations.get(PREFIX + id);
  }

  newestFirst() {
    return [...this.conversations.values()].sort((one, other) => other.updated - one.updated);
  }

  /** An empty conversation with the settings that were last chosen. It is listed once it has a draft. */
  create() {
    return new Conversation(this.#settings);
  }

  rememberSettings(fields) {
    Object.assign(this.#settings, fields);
    this.#attempt(() => {
      const stored = this.#read(SETTINGS, readSettings);
      if (this.unreadable.has(SETTINGS)) return;
      localStorage.setItem(SETTINGS, JSON.stringify({ version: VERSION, ...this.#settings, ...stored, ...fields }));
    });
    this.onChange();
  }

  save(...conversations) {
    for (const conversation of conversations) this.#unsaved.add(conversation);
    this.#flush();
  }

  /** For changes that come many times a second. */
  saveSoon(conversation) {
    if (!this.find(conversation.id)) return this.save(conversation);
    this.#unsaved.add(conversation);
    this.#timer ??= setTimeout(() => this.#flush(), SAVE_DELAY_MS);
  }

  /** Adds those that are not here yet, and returns how many. One that differs from its namesake becomes a copy. */
  add(records) {
    const added = [];
    for (const conversation of records.map((record) => new Conversation(record))) {
      if (conversation.isEmpty || this.find(conversation.id)?.contains(conversation)) continue;
      if (this.find(conversation.id)) conversation.id = newId();
      this.conversations.set(keyOf(conversation), conversation);
      added.push(conversation);
    }
    this.save(...added);
    return added.length;
  }

  remove(key) {
    this.#unsaved.delete(this.conversations.get(key));
    this.conversations.delete(key);
    this.unreadable.delete(key);
    if (this.failure === "full") this.failure = null; // the writes that failed are tried again below
    this.#attempt(() => localStorage.removeItem(key));
    this.#flush();
    this.onChange();
  }

  #attempt(action) {
    try {
      action();
    } catch (error) {
      this.failure = error.name === "QuotaExceededError" ? "full" : "disabled";
    }
  }

  #read(key, reader) {
    const text = localStorage.getItem(key);
    this.unreadable.delete(key);
    try {
      return text === null ? null : reader(parse(text));
    } catch (error) {
      if (!(error instanceof Unreadable)) throw error;
      this.unreadable.set(key, { text, reason: error.reason });
      return null;
    }
  }

  #readConversation(key) {
    return this.#read(key, (value) => {
      const conversation = new Conversation(readConversation(value));
      if (keyOf(conversation) !== key) throw new Unreadable("damaged");
      return conversation;
    });
  }

  #flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!this.#unsaved.size) return;
    this.failure = null;
    for (const conversation of [...this.#unsaved]) {
      if (conversation.isEmpty) this.conversations.delete(keyOf(conversation));
      else this.conversations.set(keyOf(conversation), conversation);
      this.#attempt(() => this.#write(conversation));
      if (conversation.isEmpty) this.#unsaved.delete(conversation);
    }
    this.onChange();
  }

  #write(conversation) {
    const stored = this.#readConversation(keyOf(conversation));
    if (this.unreadable.has(keyOf(conversation))) {
      this.conversations.delete(keyOf(conversation));
      conversation.id = newId();
    }
    const merged = stored && conversation.merge(stored);
    if (conversation.isEmpty) {
      localStorage.removeItem(keyOf(conversation));
    } else {
      this.conversations.set(keyOf(conversation), conversation);
      localStorage.setItem(keyOf(conversation), JSON.stringify(conversation));
    }
    this.#unsaved.delete(conversation);
    if (merged) this.onOutsideChange(conversation);
  }

  #loadAll() {
    this.#attempt(() => {
      const keys = [...Object.keys(localStorage), ...this.conversations.keys(), ...this.unreadable.keys()];
      for (const key of new Set(keys)) this.#load(key);
    });
  }

  /** Follows another tab's change of one key, or with null of any. */
  #reload(key) {
    if (key === null) this.#loadAll();
    else this.#attempt(() => this.#load(key));
    this.onChange();
  }

  #load(key) {
    if (key === SETTINGS) Object.assign(this.#settings, this.#read(key, readSettings));
    if (!key.startsWith(PREFIX)) return;
    const [own, stored] = [this.conversations.get(key), this.#readConversation(key)];
    if (!own) {
      if (stored) this.conversations.set(key, stored);
    } else if (stored) {
      if (own.merge(stored)) this.onOutsideChange(own);
      if (stored.merge(own)) this.saveSoon(own); // two tabs wrote at the same moment
    } else if (!this.#unsaved.has(own)) {
      this.conversations.delete(key);
      this.onOutsideChange(own);
    }
  }
}
