// Strings only ever become text nodes here, so nothing that the model or the user writes is parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  let text = "";
  for (const child of children) {
    if (typeof child === "string") {
      text += child;
    } else {
      node.append(...(text ? [text, child] : [child]));
      text = "";
    }
  }
  if (text) node.append(text);
  return node;
}

/**
 * Makes the children of `parent`, from `old` on, look like `wanted`. Nodes are kept where they can be, so that a
 * selection, the focus and a click in progress survive a reply that is still growing.
 */
export function patch(parent, old, wanted) {
  for (const node of wanted) {
    const next = old?.nextSibling;
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) rewrite(old, node);
    else if (old.nodeName !== "BUTTON") patch(old, old.firstChild, [...node.childNodes]);
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

/** Makes `nodes` the children of `parent`. Those that are in place are not touched, so they keep the focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** An unchanged text is left alone, or a screen reader would say an alert again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...properties }, [text]);
}

function rewrite(old, node) {
  const grew = old instanceof Text && node instanceof Text && node.data.startsWith(old.data);
  if (grew) old.appendData(node.data.slice(old.length));
  else old.replaceWith(node);
}

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only localhost has navigator.clipboard.
    const focused = document.activeElement;
    const field = element("textarea", { className: "unseen", value: text, readOnly: true });
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused?.focus({ preventScroll: true });
    return copied;
  }
}

/** Makes a textarea as high as its text. */
export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}
