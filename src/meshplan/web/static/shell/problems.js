/** Marking what is wrong where it was typed. Results are left as they were. */

import { assign, find, h } from "./dom.js";

/** @type {Map<unknown, { message: string, field?: string }>} */
const problems = new Map();
/** @type {HTMLElement[]} */
let notes = [];

/**
 * `source` is whoever found the problem, and later clears it. `field` is a key of the state.
 * @param {unknown} source @param {string} message @param {string} [field]
 */
export function report(source, message, field) {
  problems.set(source, { message, field });
  showProblems();
}

/** @param {unknown} source */
export function clear(source) {
  if (problems.delete(source)) showProblems();
}

/** A problem whose source is the name of a view shows only with that view. @param {unknown} source */
function applies(source) {
  return typeof source !== "string" || source === document.body.dataset.view;
}

export function showProblems() {
  for (const note of notes) note.remove();
  notes = [];
  for (const control of document.querySelectorAll("[aria-invalid]")) {
    assign(control, { "aria-invalid": null, "aria-errormessage": null });
  }
  const unplaced = [];
  for (const [source, { message, field }] of problems) {
    if (!applies(source)) continue;
    const controls = [...document.querySelectorAll(`[data-field="${CSS.escape(field ?? "")}"]`)];
    const visible = controls.filter((control) => control.checkVisibility());
    const chosen = visible.find((control) => control === document.activeElement) ?? visible[0];
    if (!chosen) unplaced.push(message);
    else if (!chosen.hasAttribute("aria-invalid")) attach(chosen, message);
    for (const control of controls) control.setAttribute("aria-invalid", "true");
  }
  assign(find("#problem"), { hidden: !unplaced.length }).textContent = unplaced.join(" ");
}

/** @param {Element} control @param {string} message */
function attach(control, message) {
  const note = h("span", { class: "field-problem", role: "alert", id: `problem-${notes.length}` }, message);
  control.setAttribute("aria-errormessage", note.id);
  control.after(note);
  const overflow = note.getBoundingClientRect().right - document.documentElement.clientWidth + 8;
  if (overflow > 0) note.style.translate = `${-overflow}px`;
  notes.push(note);
}
