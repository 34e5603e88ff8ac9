import { stored } from "./storage.js";
import { words } from "./words.js";

export const apiKey = stored("sessionStorage", "key");

export class ApiError extends Error {
  /** `offline` means that the server did not answer, or that a proxy answered for it. */
  constructor(message, { status = 0, code = null, offline = false } = {}) {
    super(message);
    Object.assign(this, { status, code, offline });
  }
}

async function call(path, body, signal) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  if (apiKey.get()) {
    // A header holds bytes, and fetch throws on any character beyond Latin-1.
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey.get()))}`;
  }
  const options = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new ApiError(words.unreachable, { offline: true });
  });
  if (response.ok) return response;
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's error page is not JSON
  const offline = !error && status >= 502;
  throw new ApiError(error?.message ?? words.refused(status), { status, code: error?.code, offline });
}

async function json(path, body, signal) {
  return (await call(path, body, signal)).json().catch(() => {
    throw new ApiError(words.unreachable, { offline: true });
  });
}

export const fetchModels = async (signal) => (await json("v1/models", null, signal)).data;

export async function fetchTemplate(model, signal) {
  return (await json(`tokenizer_info?${new URLSearchParams({ model })}`, null, signal)).chat_template;
}

export async function countTokens(model, messages, signal) {
  return (await json("tokenize", { model, messages }, signal)).count;
}

/** Yields the chunks of a reply. It throws unless the server marks the end. */
export async function* streamChat(request, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await call("v1/chat/completions", { ...request, ...streaming }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let ended = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      ended ||= data === "[DONE]";
      if (ended) break;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  if (!ended) throw new ApiError(words.broken, { offline: true });
}
