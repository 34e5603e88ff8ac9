import { stored } from "./storage.js";
import { words } from "./words.js";

export const apiKey = stored("sessionStorage", "key");

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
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
    throw new ApiError(words.unreachable);
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null); // a proxy's error page is not JSON
  throw new ApiError(answer?.error?.message ?? words.refused(response.status), response.status);
}

export async function fetchModel() {
  const { data } = await (await call("v1/models")).json();
  return data.find((model) => model.task === "generate") ?? data[0];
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
  if (!ended) throw new ApiError(words.broken);
}
