// The field for the next message, with its Send and Stop buttons.

import { byId, fitHeight } from "./dom.js";
import { sendOnEnter, touchScreen } from "./keyboard.js";

const DOUBLE_PRESS_MS = 500;

export class Composer {
  #input = byId("input");
  #sent = -Infinity;
  #stopped = -Infinity;

  constructor({ onInput, onSend, onStop }) {
    this.#input.addEventListener("input", () => {
      this.#stopped = -Infinity;
      fitHeight(this.#input);
      onInput();
    });
    sendOnEnter(this.#input, onSend);
    // Send and Stop take each other's place, so the second half of a double click or tap lands on the other one.
    byId("send").addEventListener("click", ({ detail, timeStamp }) => {
      if (detail > 1 || timeStamp - this.#stopped < DOUBLE_PRESS_MS) return;
      this.#sent = timeStamp;
      onSend();
    });
    byId("stop").addEventListener("click", ({ detail, timeStamp }) => {
      if (detail > 1 || (touchScreen.matches && timeStamp - this.#sent < DOUBLE_PRESS_MS)) return;
      this.#stopped = timeStamp;
      onStop();
    });
  }

  get text() {
    return this.#input.value;
  }

  set text(text) {
    if (this.#input.value !== text) this.#input.value = text;
    fitHeight(this.#input);
  }

  /** Not on a touch screen, where it would bring up the keyboard. */
  focus() {
    if (!touchScreen.matches) this.#input.focus();
  }

  showRunning(running) {
    const focused = document.activeElement;
    byId("send").hidden = running;
    byId("stop").hidden = !running;
    // From Stop the focus does not go to the field, where a second Enter would send the draft.
    if (focused === byId("stop")) byId("send").focus();
    else if (running && focused?.matches("#send, .regenerate, .editor *")) this.focus();
  }
}
