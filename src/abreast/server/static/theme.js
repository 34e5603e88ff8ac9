import { stored } from "./storage.js";

export function setUpTheme(button) {
  const choice = stored("localStorage", "theme");
  const query = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (query.matches ? "dark" : "light");
  const current = () => choice.get() ?? system();

  function show() {
    document.documentElement.dataset.theme = current();
    button.setAttribute("aria-pressed", current() === "dark");
  }

  button.addEventListener("click", () => {
    const next = current() === "dark" ? "light" : "dark";
    choice.set(next === system() ? null : next); // toggling back follows the system again
    show();
  });
  query.addEventListener("change", show);
  show();
}
