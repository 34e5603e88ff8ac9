// One request for a reply, from the question to the last chunk.

import { ApiError, streamChat } from "./api.js";
import { fitContext } from "./context.js";
import { newReply } from "./conversation.js";
import { words } from "./words.js";

const SHORTEST_SPAN_MS = 50;
const SILENCE_MS = 8000;

export class Generation {
  #controller = new AbortController();
  #asked = performance.now();
  #first = null;
  #silence = null;

  /** `history` ends with the question. `onSilence` is told when a long silence of the server starts and ends. */
  constructor(history, { onChunk, onSilence }) {
    Object.assign(this, { history, onChunk, onSilence, question: history.at(-1), reply: newReply(history.at(-1)) });
  }

  get hasText() {
    return Boolean(this.reply.content || this.reply.reasoning);
  }

  /** Writes into `reply`, and returns how it ended. */
  async run(connection, { model: name, system, sampling }) {
    const { signal } = this.#controller;
    this.#heard();
    if (!connection.models?.length) await connection.load(signal);
    const model = connection.model(name);
    if (!model) throw new ApiError(words.noChatModel);
    const { messages, dropped } = await fitContext(model, system.trim(), this.history, sampling.max_tokens, signal);
    signal.throwIfAborted();
    Object.assign(this.reply, { model: model.id, dropped });
    let end = null;
    try {
      for await (const { choices, usage } of streamChat({ model: model.id, messages, ...sampling }, signal)) {
        signal.throwIfAborted();
        this.#heard();
        end = choices[0]?.finish_reason ?? end;
        this.reply.content += choices[0]?.delta?.content ?? "";
        this.reply.reasoning += choices[0]?.delta?.reasoning_content ?? "";
        // The opening chunk, which only names the role, does not count as the first token.
        if (usage?.completion_tokens && (this.hasText || end)) this.#count(usage.completion_tokens);
        this.onChunk();
      }
    } catch (error) {
      // The server's own advice is for programs.
      if (error.code === "context_length_exceeded") error.message = words.tooLong(model.max_model_len);
      throw error;
    }
    return end === "length" ? "length" : "stop";
  }

  close() {
    this.#controller.abort();
    clearTimeout(this.#silence);
    this.onSilence(false);
  }

  #heard() {
    clearTimeout(this.#silence);
    this.#silence = setTimeout(() => this.onSilence(true), SILENCE_MS);
    this.onSilence(false);
  }

  #count(tokens) {
    const time = performance.now();
    this.#first ??= { time, tokens };
    // Chunks that arrive together say nothing of the speed, so a very quick reply is timed from the request.
    const since = time - this.#first.time < SHORTEST_SPAN_MS ? { time: this.#asked, tokens: 0 } : this.#first;
    this.reply.tokens = tokens;
    this.reply.tokens_per_second = Math.round((10_000 * (tokens - since.tokens)) / Math.max(1, time - since.time)) / 10;
    this.reply.first_token_seconds = Math.round(this.#first.time - this.#asked) / 1000;
  }
}
