// Conversations as files: export as JSON or Markdown, and import of the JSON.

import { element } from "./dom.js";
import { FILE_FORMAT, parse, readFile, Unreadable, VERSION } from "./format.js";
import { openFence } from "./markdown.js";
import { words } from "./words.js";

const LARGEST_MIB = 32;

export function download(name, extension, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const stem = [...name.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-")].slice(0, 50).join("").replace(/^-|-$/g, "");
  element("a", { href, download: `${stem || "conversation"}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function toJson(conversations) {
  return `${JSON.stringify({ format: FILE_FORMAT, version: VERSION, conversations }, null, 2)}\n`;
}

/** The page shows the user's text as it was typed, and so does a Markdown viewer within a fence. */
function fenced(text) {
  const mark = "`".repeat((text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2) + 1);
  return `${mark}text\n${text}\n${mark}`;
}

const escaped = (text) => text.replace(/\s+/g, " ").replace(/[\\`*_[\]<>&#~$]/g, "\\$&");

/** The versions that are on view. */
export function toMarkdown(conversation) {
  const parts = [`# ${escaped(conversation.title)}`];
  if (conversation.system) parts.push(`## ${words.system}`, fenced(conversation.system));
  for (const { role, content, reasoning, model } of conversation.path()) {
    parts.push(`## ${role === "user" ? words.you : escaped(model ?? words.model)}`);
    if (reasoning) parts.push(`${words.thinking}:`, fenced(reasoning));
    // A reply that was stopped within code would otherwise turn the rest of the file into code.
    parts.push(role === "user" ? fenced(content) : [content, openFence(content)].filter(Boolean).join("\n"));
  }
  if (conversation.draft) parts.push(`## ${words.draft}`, fenced(conversation.draft));
  return `${parts.join("\n\n")}\n`;
}

/** The conversations in a file. It throws an error that can be shown, unless all of them can be read. */
export async function fromFile(file) {
  if (file.size > LARGEST_MIB * 2 ** 20) throw new Error(words.fileTooLarge(file.name, LARGEST_MIB));
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    return readFile(parse(new TextDecoder(encoding, { fatal: true }).decode(bytes)));
  } catch (error) {
    if (!(error instanceof Unreadable)) throw new Error(words.fileEncoding(file.name));
    throw new Error(error.reason === "newer" ? words.fileNewer(file.name) : words.fileDamaged(file.name));
  }
}
