import { byId, element } from "./dom.js";
import { words } from "./words.js";

// `usual` holds where the model has no default. A slider covers the useful values, and its field takes any valid one.
const CONTROLS = [
  { name: "temperature", usual: 1, field: { min: 0, step: "any" }, slider: { min: 0, max: 2, step: 0.05 } },
  { name: "top_p", usual: 1, field: { min: 0, max: 1, step: "any" }, slider: { min: 0, max: 1, step: 0.01 } },
  { name: "repetition_penalty", usual: 1, field: { min: 0.01, step: "any" }, slider: { min: 1, max: 2, step: 0.01 } },
  { name: "top_k", usual: words.off, field: { min: -1 } },
  { name: "max_tokens", usual: words.unlimited, field: { min: 1 } },
  { name: "seed", usual: words.random, field: { min: -1, max: Number.MAX_SAFE_INTEGER } },
];

class Control {
  constructor({ name, usual, field, slider }) {
    this.name = name;
    this.usual = usual;
    this.field = element("input", { type: "number", id: name, autocomplete: "off", ...field });
    const label = element("label", { htmlFor: name }, [words[name]]);
    this.node = element("div", { className: "control" }, [label, this.field]);
    if (slider) {
      this.slider = element("input", { type: "range", autocomplete: "off", ariaLabel: words[name], ...slider });
      this.slider.addEventListener("input", () => this.set(this.slider.value));
      this.node.append(this.slider);
    }
    this.field.addEventListener("input", () => this.show());
  }

  set(value) {
    this.field.value = value;
    this.show();
  }

  show() {
    this.node.classList.toggle("touched", this.field.value !== "");
    if (this.slider) this.slider.value = this.field.value || this.field.placeholder;
  }
}

const controls = CONTROLS.map((control) => new Control(control));

export function setUpControls(onChange) {
  byId("controls").append(...controls.map((control) => control.node));
  byId("controls").addEventListener("input", () => onChange(samplingFields()));
  byId("reset").addEventListener("click", () => {
    showSampling({});
    onChange({});
  });
  showDefaults({});
}

export function showSampling(fields) {
  for (const control of controls) control.set(fields[control.name] ?? "");
}

export function showDefaults(defaults) {
  for (const control of controls) {
    control.field.placeholder = defaults[control.name] ?? control.usual;
    control.show();
  }
}

export const invalidField = () => controls.find(({ field }) => !field.validity.valid)?.field;

/** Only what the user has set, so that the server applies the model's defaults to the rest. */
export function samplingFields() {
  const touched = controls.filter(({ field }) => field.value !== "");
  return Object.fromEntries(touched.map(({ name, field }) => [name, field.valueAsNumber]));
}
