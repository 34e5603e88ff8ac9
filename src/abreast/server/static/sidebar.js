// The list of saved conversations, with export, import and delete.

import { arrange, button, byId, element, setText } from "./dom.js";
import { download, fromFile, toJson, toMarkdown } from "./files.js";
import { keyOf } from "./store.js";
import { words } from "./words.js";

/** A title, and a button that shows the actions under it. */
function row(title, actions) {
  const menu = element("div", { className: "actions", hidden: true }, actions);
  const toggle = () => {
    menu.hidden = !menu.hidden;
    more.ariaExpanded = !menu.hidden;
  };
  const properties = { className: "icon", title: words.more, ariaLabel: words.more, ariaExpanded: false };
  const more = button(byId("more-icon").content.cloneNode(true), toggle, properties);
  return element("li", {}, [title, more, menu]);
}

function confirmed(title) {
  const dialog = byId("delete-dialog");
  byId("delete-name").textContent = title;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "delete");
  });
}

export class Sidebar {
  #rows = new WeakMap();

  constructor(store, onDelete) {
    this.store = store;
    this.onDelete = onDelete;
    byId("export-all").onclick = () => download("abreast-conversations", "json", toJson(store.newestFirst()));
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = ({ target }) => this.#import(target);
    for (const choice of byId("delete-dialog").querySelectorAll("button")) {
      choice.onclick = () => byId("delete-dialog").close(choice.value);
    }
  }

  show(current) {
    const conversations = this.store.newestFirst();
    const rows = conversations.map((conversation) => {
      const node = this.#rowOf(conversation, () => this.#conversationRow(conversation));
      const link = node.firstChild;
      setText(link, conversation.title || words.newChat);
      link.href = `#${conversation.id}`;
      link.title = new Date(conversation.updated).toLocaleString();
      link.ariaCurrent = conversation === current ? "page" : null;
      return node;
    });
    for (const [key, record] of this.store.unreadable) {
      rows.push(this.#rowOf(record, () => this.#unreadableRow(key, record)));
    }
    arrange(byId("conversations"), rows);
    byId("export-all").hidden = !conversations.length;
  }

  #rowOf(item, make) {
    if (!this.#rows.has(item)) this.#rows.set(item, make());
    return this.#rows.get(item);
  }

  #conversationRow(conversation) {
    return row(element("a", { dir: "auto" }), [
      button(words.exportMarkdown, () => download(conversation.title, "md", toMarkdown(conversation))),
      button(words.exportJson, () => download(conversation.title, "json", toJson([conversation]))),
      this.#deleteButton(() => [keyOf(conversation), conversation.title]),
    ]);
  }

  #unreadableRow(key, { text, reason }) {
    const title = reason === "newer" ? words.recordNewer : words.recordDamaged;
    const actions = [button(words.exportRaw, () => download(key, "txt", text)), this.#deleteButton(() => [key, title])];
    return row(element("span", { className: "hint" }, [title]), actions);
  }

  #deleteButton(describe) {
    const remove = async () => {
      const [key, title] = describe();
      if (!(await confirmed(title))) return;
      this.onDelete(key);
      byId("toggle-history").focus();
    };
    return button(words.delete, remove, { className: "quiet danger" });
  }

  async #import(picker) {
    const [file] = picker.files;
    if (!file) return;
    const result = byId("import-result");
    try {
      const records = await fromFile(file);
      const added = this.store.add(records);
      const warning = words.notSaved[this.store.failure];
      result.className = warning ? "warning" : "hint";
      result.textContent = [words.imported(added, records.length - added), warning].join(" ").trim();
    } catch (error) {
      Object.assign(result, { className: "error", textContent: error.message });
    }
    picker.value = ""; // or choosing the same file again would do nothing
  }
}
