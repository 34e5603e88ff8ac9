import { apiKey, fetchModel, streamChat } from "./api.js";
import { invalidField, samplingFields, setUpControls, showDefaults } from "./controls.js";
import { byId } from "./dom.js";
import { Question, Reply } from "./messages.js";
import { setUpTheme } from "./theme.js";
import { translatePage, words } from "./words.js";

const input = byId("input");
const scroller = byId("scroller");

let model = null;
let messages = [];
let running = null; // the AbortController of the reply that is being written
let following = true;

function setMessages(next) {
  for (const message of messages) if (!next.includes(message)) message.node.remove();
  for (const message of next) if (!message.node.isConnected) byId("messages").append(message.node);
  messages = next;
}

function setRunning(controller) {
  const buttonGoes = document.activeElement?.matches("#send, #stop, .regenerate");
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (buttonGoes) (running ? byId("stop") : byId("send")).focus();
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle-settings").setAttribute("aria-expanded", shown);
}

function showError(error) {
  if (error.status === 404) model = null; // the server may have been started again with another model
  if (error.status !== 401) return void (byId("error").textContent = error.message);
  byId("key-error").textContent = apiKey.get() ? words.wrongKey : "";
  apiKey.set(null);
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
  byId("key").select();
}

async function connect() {
  model = await fetchModel();
  byId("model").textContent = model.id;
  byId("model").title = words.context(model.max_model_len);
  showDefaults(model.generation_defaults ?? {});
}

function canAsk() {
  const field = invalidField();
  if (field) {
    showSettings(true);
    field.reportValidity();
  }
  return !field && !running;
}

function request(history) {
  const system = byId("system").value.trim();
  const turns = history.map(({ role, content }) => ({ role, content }));
  if (system) turns.unshift({ role: "system", content: system });
  return { model: model.id, messages: turns, ...samplingFields() };
}

/** Writes a reply to `history`. If the request fails before a word of it, the chat is put back and `undo` is called. */
async function ask(history, undo) {
  const [before, reply, controller] = [messages, new Reply(regenerate), new AbortController()];
  setRunning(controller);
  setMessages([...history, reply]);
  following = true;
  byId("error").textContent = "";
  byId("status").textContent = words.replying;
  let error = null;
  try {
    if (!model) await connect();
    for await (const chunk of streamChat(request(history), controller.signal)) reply.add(chunk);
  } catch (caught) {
    if (!controller.signal.aborted) error = caught;
  }
  if (running !== controller) return; // a new chat has begun
  setRunning(null);
  reply.end({ stopped: controller.signal.aborted, error });
  if (error && reply.isEmpty) {
    setMessages(before);
    undo?.();
    showError(error);
  }
  byId("status").textContent = reply.node.isConnected ? reply.spoken : "";
}

function send() {
  const text = input.value;
  if (!text.trim() || !canAsk()) return;
  setInput("");
  ask([...messages, new Question(text)], () => setInput(input.value ? `${text}\n${input.value}` : text));
}

function regenerate() {
  if (canAsk()) ask(messages.slice(0, -1));
}

function newChat() {
  running?.abort();
  setRunning(null);
  setMessages([]);
  byId("error").textContent = byId("status").textContent = "";
  input.focus();
}

// Safari ends the composition before the keydown that confirmed it, which then has only its keyCode to tell it by.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

input.addEventListener("input", fitInput);
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send();
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", (event) => {
  if (event.detail < 2) running?.abort(); // the second half of a double click on Send lands here
});
byId("new-chat").addEventListener("click", newChat);
byId("toggle-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
byId("settings").addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event)) return;
  showSettings(false);
  byId("toggle-settings").focus();
});
byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  apiKey.set(byId("key").value.trim());
  try {
    await connect();
    byId("key").value = "";
    byId("key-dialog").close();
  } catch (error) {
    if (error.status === 401) showError(error);
    else byId("key-error").textContent = error.message;
  }
});

// The view follows a growing reply until the reader scrolls up, and again once they are back at the end.
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
scroller.addEventListener("click", ({ target }) => {
  if (target.matches("summary")) following = false;
});
const follower = new ResizeObserver(() => {
  if (following) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(byId("messages"));
follower.observe(scroller);

translatePage();
setUpTheme(byId("theme"));
setUpControls();
connect().catch(showError);
