/** Saying what is wrong: where it was typed, and in a line at the foot of the window that is always in sight. */

import { labelOf } from "./choices.js";
import { DEFAULTS } from "./defaults.js";
import { assign, find, h } from "./dom.js";
import { current, set } from "./store.js";

/**
 * @typedef {object} Problem
 * @property {string} message
 * @property {string} [view] It shows only with this view.
 * @property {string} [field] A key of the state.
 * @property {boolean} [dimmed] An older answer is on screen.
 * @property {boolean} [passing] A wait, not a fault.
 * @property {number} [progress] From 0 to 1.
 * @property {boolean} [closable]
 */

/** @type {Map<unknown, Problem>} */
const problems = new Map();

/** `source` is whoever found the problem, and later clears it. @param {unknown} source @param {Problem} problem */
export function report(source, problem) {
  if (JSON.stringify(problems.get(source)) === JSON.stringify(problem)) return;
  problems.set(source, problem);
  showProblems();
}

/** @param {unknown} source */
export function clear(source) {
  if (problems.delete(source)) showProblems();
}

/** @param {string} field @returns {HTMLElement[]} */
function controlsOf(field) {
  const selector = `:is(#bar, .view:not([hidden])) [data-field="${CSS.escape(field)}"]`;
  return [.../** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll(selector))];
}

/** @param {HTMLElement} control @param {string} message */
function markField(control, message) {
  const id = `problem-${control.dataset.field}`;
  const note = h("span", { class: "field-problem", id, "aria-hidden": "true" }, message);
  control.setAttribute("aria-errormessage", id);
  control.after(note);
  const overflow = note.getBoundingClientRect().right - document.documentElement.clientWidth + 8;
  if (overflow > 0) note.style.translate = `${-overflow}px`;
}

/** Mark a field wherever it stands, and give the ways to mend it. @param {string} field @param {string} message */
function remedies(field, message) {
  const controls = controlsOf(field);
  for (const each of controls) each.closest("details")?.setAttribute("open", "");
  const visible = controls.filter((each) => each.checkVisibility());
  const control = visible.find((each) => each === document.activeElement) ?? visible[0];
  if (control && !control.hasAttribute("aria-invalid")) markField(control, message);
  for (const each of controls) each.setAttribute("aria-invalid", "true");
  const reveal = () => {
    if (!control.closest("#bar")) control.scrollIntoView({ block: "center" });
    control.focus({ preventScroll: true });
  };
  const isSet = current()[field] !== Reflect.get(DEFAULTS, field);
  return [
    control && h("button", { type: "button", onclick: reveal }, "Show"),
    isSet &&
      h("button", { type: "button", onclick: () => set({ [field]: null }) }, `Restore “${labelOf(field)}”`),
  ];
}

/** @param {unknown} source @param {Problem} problem */
function line(source, { message, field, dimmed, passing, progress, closable }) {
  return h(
    "p",
    { class: passing ? "passing" : "fault", role: passing ? "status" : "alert" },
    h("span", {}, message, dimmed && h("small", {}, " What is dimmed answers an earlier question.")),
    progress !== undefined && h("progress", { value: progress, "aria-label": message }),
    field ? remedies(field, message) : null,
    closable && h("button", { type: "button", onclick: () => clear(source) }, "Close"),
  );
}

/** A wait fades in, so its line is kept while others come and go. @type {WeakMap<Problem, HTMLElement>} */
const passingLines = new WeakMap();

export function showProblems() {
  for (const note of document.querySelectorAll(".field-problem")) note.remove();
  for (const control of document.querySelectorAll("[aria-invalid]"))
    assign(control, { "aria-invalid": null, "aria-errormessage": null });
  const applying = [...problems].filter(([, { view }]) => !view || view === document.body.dataset.view);
  const distinct = new Map(applying.reverse().map((entry) => [entry[1].message, entry]));
  const lines = [...distinct.values()].map(([source, problem]) => {
    const element = passingLines.get(problem) ?? line(source, problem);
    if (problem.passing) passingLines.set(problem, element);
    return element;
  });
  const status = find("#status");
  for (const old of [...status.children]) if (!lines.some((each) => each === old)) old.remove();
  status.append(...lines.filter((each) => !each.isConnected));
}
