// The format of saved conversations and of exported files, as docs/chat-page.md describes it. Any change to it needs a
// new VERSION, and the readers here must go on reading every earlier one.

export const VERSION = 1;
export const FILE_FORMAT = "abreast-conversations";

/** `reason` is "newer" or "damaged". */
export class Unreadable extends Error {
  constructor(reason) {
    super(reason);
    this.reason = reason;
  }
}

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^[a-z\d]{1,32}$/.test(value);
const isObject = (value) => value?.constructor === Object;
const isTime = (value) => Number.isInteger(value) && !Number.isNaN(new Date(value).getTime());
const orNull = (check) => (value) => value === null || check(value);
const oneOf = (...values) => (value) => values.includes(value);
const objectOf = (check) => (value) => isObject(value) && Object.values(value).every(check);

const SETTINGS = { model: orNull(isText), system: isText, sampling: objectOf(Number.isFinite) };
const CONVERSATION = {
  id: isId,
  updated: isTime,
  ...SETTINGS,
  draft: isText,
  edits: objectOf(isText),
  shown: orNull(isId),
  messages: Array.isArray,
};
const QUESTION = { id: isId, parent: orNull(isId), role: oneOf("user"), content: isText };
const REPLY = {
  ...QUESTION,
  parent: isId,
  role: oneOf("assistant"),
  reasoning: isText,
  model: orNull(isText),
  end: oneOf(null, "stop", "length", "stopped", "error"),
  error: orNull(isText),
  dropped: Number.isInteger,
  tokens: Number.isInteger,
  tokens_per_second: Number.isFinite,
  first_token_seconds: Number.isFinite,
};

export function newId() {
  // crypto.randomUUID does not exist over plain HTTP.
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

function fields(value, checks) {
  const entries = Object.entries(checks);
  if (!isObject(value) || !entries.every(([name, check]) => check(value[name]))) throw new Unreadable("damaged");
  return Object.fromEntries(entries.map(([name]) => [name, value[name]]));
}

function versioned(value, checks) {
  if (value?.version !== VERSION) throw new Unreadable(value?.version > VERSION ? "newer" : "damaged");
  return fields(value, checks);
}

export function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Unreadable("damaged");
  }
}

export const readSettings = (value) => versioned(value, SETTINGS);

export function readConversation(value) {
  const conversation = versioned(value, CONVERSATION);
  const messages = conversation.messages.map((message) => fields(message, message?.role === "user" ? QUESTION : REPLY));
  const earlier = new Set([null]);
  for (const { id, parent } of messages) {
    if (earlier.has(id) || !earlier.has(parent)) throw new Unreadable("damaged");
    earlier.add(id);
  }
  return { ...conversation, messages };
}

export function readFile(value) {
  const file = versioned(value, { format: oneOf(FILE_FORMAT), conversations: Array.isArray });
  return file.conversations.map(readConversation);
}
