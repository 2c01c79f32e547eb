/** Choices bound to a key of the state. Make each once and keep it. */

import { fill, h } from "./dom.js";
import { current, set, watch } from "./store.js";

/** @typedef {string | [value: string, text: string]} Choice */
/** @typedef {{ key: string, label: string, choices: Choice[], fallback?: string }} ChoiceOptions */

/** @param {Choice} choice @returns {[string, string]} */
const pair = (choice) => (typeof choice === "string" ? [choice, choice] : choice);

/** A control under its caption. @param {string} caption @param {Element} control */
export function field(caption, control) {
  return h("label", { class: "field" }, h("span", { class: "caption" }, caption), control);
}

/** The name of a value that is not among the choices, such as a pasted model. @param {string} value */
function strayName(value) {
  try {
    const { name } = JSON.parse(value);
    return name ? `${name} (yours)` : "your own";
  } catch {
    return value.slice(0, 60);
  }
}

/** @param {ChoiceOptions} options */
export function select({ key, label, choices, fallback = "" }) {
  const onchange = () => set({ [key]: element.value === fallback ? null : element.value });
  const element = h("select", { "aria-label": label, "data-field": key, onchange });
  const offered = new Map(choices.map(pair));
  watch((state) => {
    const value = state[key] ?? fallback;
    if (!offered.has(value)) offered.set(value, strayName(value));
    if (element.length !== offered.size)
      fill(
        element,
        [...offered].map(([each, text]) => h("option", { value: each }, text)),
      );
    element.value = value;
    element.classList.toggle("changed", key.includes(".") && key in state);
  });
  return h("span", { class: "select" }, element);
}

/** A few choices side by side. @param {ChoiceOptions} options */
export function segmented({ key, label, choices, fallback = "" }) {
  const buttons = choices
    .map(pair)
    .map(([value, text]) =>
      h(
        "button",
        { type: "button", value, onclick: () => set({ [key]: value === fallback ? null : value }) },
        text,
      ),
    );
  watch(() => {
    for (const button of buttons) button.ariaPressed = String(button.value === (current()[key] ?? fallback));
  });
  return h("span", { class: "segmented", role: "group", "aria-label": label, "data-field": key }, buttons);
}

/** A button that copies text, and says that it has. @param {string} label @param {() => string} text */
export function copyButton(label, text) {
  const button = h("button", { type: "button", "aria-live": "polite" }, label);
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(
      () => "Copied",
      () => "Not allowed",
    );
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}

/** @param {string} name @param {Blob} content */
export function download(name, content) {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
