// What Enter does in a message.

/** An on-screen keyboard has no Shift+Enter, so there Enter starts a new line and the button sends. */
export const touchScreen = matchMedia("(pointer: coarse)");

// Safari ends the composition before the keydown that confirmed it, which then has only its keyCode to tell it by.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function sendOnEnter(field, send) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    send();
  });
}
