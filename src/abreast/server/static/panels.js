// The two side panels: the list of conversations and the settings.

import { byId } from "./dom.js";
import { isComposing } from "./keyboard.js";

const PANELS = ["history", "settings"];
const wide = matchMedia("(min-width: 64rem)"); // room for both beside the chat

export function showPanel(name, shown) {
  if (shown && !wide.matches) closePanels();
  byId(name).hidden = !shown;
  byId(`toggle-${name}`).ariaExpanded = shown;
}

/** On a small screen, gives the chat all the room again. */
export function closePanels() {
  if (!wide.matches) for (const name of PANELS) showPanel(name, false);
}

export function setUpPanels() {
  for (const name of PANELS) {
    const toggle = byId(`toggle-${name}`);
    toggle.addEventListener("click", () => showPanel(name, byId(name).hidden));
    for (const node of [byId(name), toggle]) {
      node.addEventListener("keydown", (event) => {
        if (event.key !== "Escape" || isComposing(event)) return;
        showPanel(name, false);
        toggle.focus();
      });
    }
  }
  byId("conversations").addEventListener("click", ({ target }) => target.matches("a") && closePanels());
  wide.addEventListener("change", () => showPanel("history", wide.matches));
  showPanel("history", wide.matches);
}
