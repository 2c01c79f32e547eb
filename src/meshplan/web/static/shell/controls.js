/** Choices bound to a key of the state. Make each once and keep it. */

import { labelOf, meaningOf } from "./choices.js";
import { DEFAULTS } from "./defaults.js";
import { fill, h } from "./dom.js";
import { numberInput } from "./number.js";
import { holdQuestions } from "./question.js";
import { current, set, watch } from "./store.js";

/** @typedef {string | [value: string, text: string]} Choice */
/** @typedef {{ key: string, choices: Choice[], fallback?: string }} ChoiceOptions */

/** @param {Choice} choice @returns {[string, string]} */
const pair = (choice) => (typeof choice === "string" ? [choice, choice] : choice);

/** A control under the label of its key. @param {string} key @param {Element} control */
export function field(key, control) {
  const caption = h("span", { class: "caption" }, labelOf(key));
  return h("label", { class: "field", title: meaningOf(key) }, caption, control);
}

/** @param {string} key @param {Omit<import("./number.js").NumberOptions, "key">} options */
export function numberField(key, options = {}) {
  const control = numberInput({ key, ...options });
  return Object.assign(field(key, control), { configure: control.configure });
}

/** @param {string} key @param {string} placeholder */
export function textField(key, placeholder) {
  const input = h("input", { type: "text", "data-field": key, placeholder, spellcheck: "false" });
  input.oninput = () => {
    holdQuestions();
    set({ [key]: input.value }, input);
  };
  watch((state) => input.value === (state[key] ?? "") || (input.value = state[key] ?? ""));
  return field(key, h("span", { class: "number-input text" }, input));
}

/** @param {string} key @param {Choice[]} choices @param {string} [fallback] */
export function selectField(key, choices, fallback) {
  return field(key, select({ key, choices, fallback }));
}

/** The name of a value that is not among the choices, such as a pasted model. @param {string} value @param {string[]} taken */
function strayName(value, taken) {
  try {
    const { name = "own" } = JSON.parse(value);
    const namesakes = taken.filter((text) => text.startsWith(`${name} (yours`)).length;
    return `${name} (yours${namesakes ? `, ${namesakes + 1}` : ""})`;
  } catch {
    return value.slice(0, 60);
  }
}

/** @param {ChoiceOptions} options */
export function select({ key, choices, fallback = "" }) {
  const onchange = () => set({ [key]: element.value === fallback ? null : element.value });
  const element = h("select", { "aria-label": labelOf(key), "data-field": key, onchange });
  const offered = new Map(choices.map(pair));
  watch((state) => {
    const value = state[key] ?? fallback;
    if (!offered.has(value)) offered.set(value, strayName(value, [...offered.values()]));
    if (element.length !== offered.size)
      fill(
        element,
        [...offered].map(([each, text]) => h("option", { value: each }, text)),
      );
    element.value = value;
    element.classList.toggle("changed", key in state && !(key in DEFAULTS));
  });
  return h("span", { class: "select" }, element);
}

/** A few choices side by side. @param {ChoiceOptions} options */
export function segmented({ key, choices, fallback = "" }) {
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
  return h(
    "span",
    { class: "segmented", role: "group", "aria-label": labelOf(key), "data-field": key },
    buttons,
  );
}

/** Copy text, and say so on the button that was pressed. @param {HTMLButtonElement} button @param {string} text */
export async function copyText(button, text) {
  const label = (button.dataset.label ??= button.textContent ?? "");
  button.ariaLive = "polite";
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Not allowed"; // by the browser's settings, or on a host without HTTPS
  }
  setTimeout(() => (button.textContent = label), 1500);
}

/** @param {string} name @param {Blob} content */
export function download(name, content) {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** @param {string} name @param {unknown} data */
export const downloadJson = (name, data) => download(name, new Blob([`${JSON.stringify(data, null, 2)}\n`]));
