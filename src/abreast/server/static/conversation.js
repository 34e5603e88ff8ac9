// A conversation is a tree of messages. Edit and Regenerate add a version beside a message, and nothing is removed.

import { newId, VERSION } from "./format.js";

const TITLE_LENGTH = 80;
const TYPED = ["updated", "model", "system", "sampling", "draft", "edits"];

export const newQuestion = (parent, content) => ({ id: newId(), parent, role: "user", content });

export function newReply(question) {
  const text = { content: "", reasoning: "", model: null, end: null, error: null, dropped: 0 };
  const figures = { tokens: 0, tokens_per_second: 0, first_token_seconds: 0 };
  return { id: newId(), parent: question.id, role: "assistant", ...text, ...figures };
}

/** Only the tab that began a message writes to it, so of two copies the one that has got further is the later. */
const progress = ({ content, reasoning = "", end }) => content.length + reasoning.length + (end ? 1 : 0);

export class Conversation {
  constructor(fields) {
    Object.assign(this, { id: newId(), updated: 0, draft: "", edits: {}, shown: null, messages: [] }, fields);
  }

  toJSON() {
    return { version: VERSION, ...this };
  }

  get isEmpty() {
    return !this.messages.length && !this.draft;
  }

  get title() {
    const text = (this.path()[0]?.content ?? this.draft).trimStart().slice(0, 4 * TITLE_LENGTH);
    return [...text.replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("").trim();
  }

  /** Sets what the user has typed or chosen. `updated` always rises, even if the clock is set back. */
  change(fields) {
    Object.assign(this, fields, { updated: Math.max(Date.now(), this.updated + 1) });
  }

  /** The messages from the first to the one with this id. */
  pathTo(id) {
    const byId = new Map(this.messages.map((message) => [message.id, message]));
    const path = [];
    for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** The messages on view: those up to `shown`, and from there the newest version of each. */
  path() {
    const newest = new Map(this.messages.map((message) => [message.parent, message]));
    const path = this.pathTo(this.shown);
    for (let next; (next = newest.get(path.at(-1)?.id ?? null)); ) path.push(next);
    return path;
  }

  versionsOf(message) {
    return this.messages.filter(({ parent }) => parent === message.parent);
  }

  /** Takes in what another copy of this conversation has and this one lacks. Returns whether there was any. */
  merge(other) {
    const own = new Map(this.messages.map((message) => [message.id, message]));
    const ahead = other.messages.filter((each) => !own.has(each.id) || progress(each) > progress(own.get(each.id)));
    for (const message of ahead) {
      if (own.has(message.id)) Object.assign(own.get(message.id), message);
      else this.messages.push({ ...message });
    }
    const isLater = other.updated > this.updated;
    if (isLater) for (const name of TYPED) this[name] = other[name];
    return isLater || ahead.length > 0;
  }

  /** Whether all the text of another conversation is in this one. */
  contains(other) {
    const own = new Map(this.messages.map((message) => [message.id, message]));
    const hasTyped = this.updated > other.updated || (this.draft === other.draft && this.system === other.system);
    return hasTyped && other.messages.every(({ id, content }) => own.get(id)?.content.startsWith(content));
  }
}
