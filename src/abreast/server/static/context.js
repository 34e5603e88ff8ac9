// Fits a conversation into the model's context, by the same rule as `abreast chat`.

import { countTokens } from "./api.js";

/** The messages to send, and how many of the oldest turns were left out to make room for the reply. */
export async function fitContext(model, system, history, maxTokens, signal) {
  const context = model.max_model_len;
  const room = Math.min(Math.floor(context / 4), maxTokens ?? context);
  const starts = history.flatMap(({ role }, index) => (role === "user" ? [index] : []));

  function without(turns) {
    const kept = history.slice(starts[turns]).map(({ role, content }) => ({ role, content }));
    return system ? [{ role: "system", content: system }, ...kept] : kept;
  }

  async function fits(messages) {
    // A token is at least a byte, so a short conversation needs no count.
    if (new Blob([JSON.stringify(messages)]).size <= context / 2) return true;
    try {
      return (await countTokens(model.id, messages, signal)) + room <= context;
    } catch (error) {
      if (error.status === 400 || error.status === 413) return false; // too long even to be counted
      throw error;
    }
  }

  // Bisects for the fewest turns to leave out. The last turn is always sent, and the server refuses it if it must.
  let [low, high] = [0, starts.length - 1];
  for (let middle = 0; low < high; middle = (low + high) >> 1) {
    if (await fits(without(middle))) high = middle;
    else low = middle + 1;
  }
  return { messages: without(low), dropped: low };
}
