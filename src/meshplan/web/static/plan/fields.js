/** Fields of the Plan view that show, while they are blank, the value that the answer has. */

import { labelOf, listOf, meaningOf } from "../shell/choices.js";
import { numberField, selectField } from "../shell/controls.js";
import { h } from "../shell/dom.js";
import { current, set, watch } from "../shell/store.js";

/** @typedef {string | number | boolean | undefined} Hint */
/** @typedef {HTMLElement & { name: string, hint(value: Hint): void }} Hinted The field of the key `plan.NAME`. */

/** @type {import("../shell/controls.js").Choice[]} */
export const SWITCH = [
  ["true", "on"],
  ["false", "off"],
];

/** @param {Hint} value */
export const hintText = (value) => (typeof value === "boolean" ? (value ? "on" : "off") : String(value));

/** @param {string} name @param {Partial<import("../shell/number.js").NumberOptions>} more @returns {Hinted} */
export function hintedNumber(name, more = {}) {
  const control = numberField(`plan.${name}`, { max: 2 ** 20, ...more });
  const hint = (/** @type {Hint} */ value) =>
    value === undefined
      ? control.configure({ placeholder: more.placeholder })
      : control.configure({ placeholder: String(value), start: Number(value) });
  return Object.assign(control, { name, hint });
}

/** @param {string} name @param {import("../shell/controls.js").Choice[]} choices @returns {Hinted} */
export function hintedList(name, choices = listOf(`plan.${name}`)) {
  const control = selectField(`plan.${name}`, [["", "auto"], ...choices]);
  const hint = (/** @type {Hint} */ value) => {
    const blank = /** @type {HTMLOptionElement} */ (control.querySelector("option"));
    blank.text = value === undefined || `plan.${name}` in current() ? "auto" : `${hintText(value)} (auto)`;
  };
  return Object.assign(control, { name, hint });
}

/** Any number of the choices. The state holds them with commas between. @param {string} name @param {string[]} choices @returns {Hinted} */
export function hintedSeveral(name, choices) {
  const key = `plan.${name}`;
  let hinted = "";
  const chosen = () => (current()[key] ?? hinted).split(",");
  const toggle = (/** @type {string} */ choice) => {
    const next = choices.filter((each) => chosen().includes(each) !== (each === choice));
    set({ [key]: next.join() || (name === "recipe.offload" ? "none" : null) });
  };
  const buttons = choices.map((choice) =>
    h("button", { type: "button", onclick: () => toggle(choice) }, choice),
  );
  const auto = h("button", { type: "button", onclick: () => set({ [key]: null }) }, "↺ auto");
  const group = h(
    "span",
    { class: "segmented", role: "group", "aria-label": labelOf(key), "data-field": key },
    buttons,
    auto,
  );
  const follow = () => {
    for (const [at, button] of buttons.entries()) button.ariaPressed = String(chosen().includes(choices[at]));
    auto.hidden = !group.classList.toggle("changed", key in current());
  };
  watch(follow);
  const hint = (/** @type {Hint} */ value) => {
    hinted = String(value ?? "");
    follow();
  };
  const caption = h("span", { class: "caption" }, labelOf(key));
  return Object.assign(h("div", { class: "field", title: meaningOf(key) }, caption, group), { name, hint });
}
