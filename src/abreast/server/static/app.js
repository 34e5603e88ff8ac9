// Joins the page's parts: which conversation is open, and what Send, Edit, Regenerate and Stop do to it.

import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { invalidField, samplingFields, setUpControls, showDefaults, showSampling } from "./controls.js";
import { newQuestion } from "./conversation.js";
import { byId, element, setText } from "./dom.js";
import { Generation } from "./generation.js";
import { closePanels, setUpPanels, showPanel } from "./panels.js";
import { Sidebar } from "./sidebar.js";
import { keyOf, Store } from "./store.js";
import { setUpTheme } from "./theme.js";
import { Transcript } from "./transcript.js";
import { translatePage, words } from "./words.js";

const store = new Store({ onChange: showSaved, onOutsideChange });
const sidebar = new Sidebar(store, remove);
const connection = new Connection(showModels);
const composer = new Composer({ onInput: saveDraft, onSend: send, onStop: () => finish("stopped") });
const transcript = new Transcript({ choose, edit, sendEdit, regenerate });

let chat = store.create();
let running = null; // the Generation of the reply that is being written
// Until that reply has a first word, it is not in the conversation, and its question is still saved as a draft or as an
// edit. A failure or a reload then leaves all as it was. `pending` has the `draft` or the `edited` message meanwhile.
let pending = null;

const savedDraft = () => [pending?.draft, composer.text].filter(Boolean).join("\n");
const editsWithout = (message) => Object.fromEntries(Object.entries(chat.edits).filter(([id]) => id !== message?.id));

function showMessages() {
  const messages = pending ? [...running.history, running.reply] : chat.path();
  transcript.show(chat, messages, { running: running?.reply, model: connection.model(chat.model)?.id });
}

function showModel() {
  const model = connection.model(chat.model);
  byId("model").value = model?.id;
  byId("model").title = model ? `${model.id}\n${words.context(model.max_model_len)}` : "";
  showDefaults(model?.generation_defaults ?? {});
  showMessages();
}

function showModels() {
  // A phone has room only for the start of a name, so its owner or folder is left out where that confuses no two.
  const ids = connection.models.map(({ id }) => id);
  const short = ids.map((id) => id.split(/[/\\]/).findLast(Boolean) ?? id);
  const names = new Set(short).size === ids.length ? short : ids;
  byId("model").replaceChildren(...ids.map((value, index) => element("option", { value }, [names[index]])));
  byId("model").hidden = !connection.models.length;
  if (!connection.models.length) connection.showError(words.noChatModel);
  showModel();
}

function showChat() {
  if (chat.draft !== savedDraft()) composer.text = chat.draft;
  if (byId("system").value !== chat.system) byId("system").value = chat.system;
  showSampling(chat.sampling);
  showModel();
}

/** The address names the open conversation, so that a reload and Back return to it. */
function showSaved() {
  const hash = store.find(chat.id) ? `#${chat.id}` : "";
  if (hash !== location.hash) history.replaceState(null, "", location.pathname + location.search + hash);
  document.title = hash && chat.title ? `${chat.title} · Abreast` : "Abreast";
  setText(byId("not-saved"), words.notSaved[store.failure] ?? "");
  sidebar.show(chat);
}

function open(conversation) {
  finish("stopped");
  chat = conversation;
  transcript.following = true;
  byId("status").textContent = "";
  connection.dismissError();
  showChat();
  showSaved();
}

function openAddress() {
  const id = location.hash.slice(1);
  const found = store.find(id);
  if (found !== chat) open(found ?? store.create());
  if (id && !found) connection.showError(words.notFound);
}

function newChat() {
  finish("stopped");
  if (!chat.isEmpty) history.pushState(null, "", location.pathname + location.search);
  open(chat.isEmpty ? chat : store.create());
  closePanels();
  composer.focus();
}

function remove(key) {
  if (key === keyOf(chat)) open(store.create());
  store.remove(key);
}

function onOutsideChange(conversation) {
  if (conversation !== chat) return;
  if (store.find(chat.id)) showChat();
  else if (!running) open(store.create());
}

function saveDraft() {
  chat.change({ draft: savedDraft() });
  store.saveSoon(chat);
}

function saveSettings(fields) {
  chat.change(fields);
  store.saveSoon(chat);
  store.rememberSettings(fields);
}

function choose(version, step) {
  if (running) return;
  chat.shown = version.id;
  store.save(chat);
  showMessages();
  const { back, forward } = transcript.viewOf(version).versions;
  (step < 0 ? back : forward).focus();
}

/** Without a text, it closes the editor. */
function edit(message, text) {
  chat.change({ edits: text === undefined ? editsWithout(message) : { ...chat.edits, [message.id]: text } });
  store.saveSoon(chat);
  transcript.viewOf(message).show(chat);
}

function canAsk() {
  const field = invalidField();
  if (field) {
    showPanel("settings", true);
    field.reportValidity();
  }
  return !field && !running;
}

function send() {
  const draft = composer.text;
  if (!draft.trim() || !canAsk()) return;
  composer.text = "";
  const path = chat.path();
  ask([...path, newQuestion(path.at(-1)?.id ?? null, draft)], { draft }, send);
}

function sendEdit(edited) {
  const text = chat.edits[edited.id];
  if (!text?.trim() || !canAsk()) return;
  ask([...chat.pathTo(edited.parent), newQuestion(edited.parent, text)], { edited }, () => sendEdit(edited));
}

function regenerate(reply) {
  if (canAsk()) ask(chat.pathTo(reply.parent), {}, () => regenerate(reply));
}

/** Writes a reply to the last of `messages`. `again` repeats the user's action, if the server wants a key first. */
async function ask(messages, source, again) {
  const onSilence = (silent) => setText(byId("silence"), silent ? words.silent : "");
  const generation = new Generation(messages, { onChunk, onSilence });
  [running, pending] = [generation, source];
  connection.showError("");
  byId("status").textContent = words.replying;
  composer.showRunning(true);
  transcript.following = true;
  showMessages();
  const settings = { model: chat.model, system: chat.system, sampling: samplingFields() };
  const [end, error] = await generation.run(connection, settings).then((how) => [how], (caught) => ["error", caught]);
  if (running === generation) finish(end, error, again);
}

function onChunk() {
  if (pending && running.hasText) {
    commit();
    store.save(chat);
    showMessages();
  } else if (!pending) {
    store.saveSoon(chat);
    transcript.viewOf(running.reply).drawSoon();
  }
}

function commit() {
  const { question, reply } = running;
  chat.messages.push(...(chat.messages.includes(question) ? [reply] : [question, reply]));
  chat.change({ shown: reply.id, draft: composer.text, edits: editsWithout(pending.edited) });
  pending = null;
}

function finish(end, error, again) {
  if (!running) return;
  const { question, reply } = running;
  running.close();
  // A new question stays even if it was stopped at once. A Regenerate that wrote nothing leaves the old reply on view.
  if (pending && !error && (end !== "stopped" || !chat.messages.includes(question))) commit();
  Object.assign(reply, { end, error: error?.message ?? null });
  const isKept = !pending;
  if (!isKept) composer.text = savedDraft();
  running = pending = null;
  store.save(chat);
  composer.showRunning(false);
  showMessages();
  byId("status").textContent = isKept ? transcript.viewOf(reply).spoken : "";
  if (error && !isKept) connection.report(error, again);
  else if (error?.offline) connection.check();
}

translatePage();
setUpTheme(byId("theme"));
setUpPanels();
setUpControls((sampling) => saveSettings({ sampling }));
byId("system").addEventListener("input", ({ target }) => saveSettings({ system: target.value }));
byId("model").addEventListener("change", ({ target }) => {
  saveSettings({ model: target.value });
  showModel();
});
byId("new-chat").addEventListener("click", newChat);
addEventListener("popstate", openAddress);
openAddress();
composer.focus();
connection.check();
