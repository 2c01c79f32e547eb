/** A number that can be dragged, typed or stepped, bound to one key of the state. */

import { labelOf, meaningOf } from "./choices.js";
import { DEFAULTS } from "./defaults.js";
import { assign, h } from "./dom.js";
import { abbreviated, parseQuantity, quantityText } from "./quantity.js";
import { holdQuestions } from "./question.js";
import { current, set, watch } from "./store.js";

/**
 * @typedef {object} NumberOptions
 * @property {string} key
 * @property {string} [label] Its accessible name, if not the key's own label.
 * @property {"doubling" | "log" | "linear"} [scale] Powers of two, twenty round values a decade, or `step` at a time.
 * @property {number} [step]
 * @property {boolean} [whole] Stepping gives whole numbers.
 * @property {number} [min] Bounds dragging and stepping. What is typed goes to Python as it is.
 * @property {number} [max]
 * @property {number} [fallback] Shown while the key is not set.
 * @property {string} [placeholder] Shown while there is no fallback either.
 * @property {number} [start] Where stepping starts from a blank.
 * @property {boolean} [inline] Sits in a sentence, as wide as its text.
 * @property {() => boolean} [asleep] While true, it follows the state only when it is configured.
 */

const DECADE = [1, 1.1, 1.2, 1.4, 1.5, 1.8, 2, 2.2, 2.5, 2.8, 3, 3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 9];
const PIXELS_PER_STEP = { doubling: 24, log: 6, linear: 8 };
/** @type {Record<string, number>} */
const KEY_STEPS = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 };

/** The next value on the scale. @param {number} value @param {number} way 1 or -1 @param {NumberOptions} options */
function neighbour(value, way, { scale = "doubling", step = 1, whole }) {
  const next = (/** @type {number} */ place) =>
    way > 0 ? Math.floor(place + 1e-9) + 1 : Math.ceil(place - 1e-9) - 1;
  if (scale === "linear") return next(value / step) * step;
  if (value <= 0) return way > 0 ? 1 : value;
  if (scale === "doubling") return 2 ** next(Math.log2(value));
  const power = Math.floor(Math.log10(value));
  const rungs = [-1, 0, 1].flatMap((shift) => DECADE.map((rung) => Number(`${rung}e${power + shift}`)));
  const beyond = rungs.filter(
    (rung) => way * (rung / value - 1) > 1e-9 && (!whole || Number.isInteger(rung)),
  );
  return beyond.at(way > 0 ? 0 : -1) ?? value;
}

/** @param {number} value @param {number} steps @param {NumberOptions} options */
function stepped(value, steps, options) {
  for (let taken = 0; taken < Math.abs(steps); taken++) value = neighbour(value, Math.sign(steps), options);
  const least = options.min ?? (options.scale === "linear" ? 0 : 1);
  return Math.min(Math.max(value, least), options.max ?? 1e30);
}

/**
 * Make one once and keep it: it follows the state for as long as the page lives.
 * @param {NumberOptions} options
 * @returns {HTMLSpanElement & { configure(changes: Partial<NumberOptions>): void }}
 */
export function numberInput(options) {
  const { key, label = labelOf(key), inline } = options;
  const input = h("input", {
    type: "text",
    role: "spinbutton",
    "aria-label": label,
    "data-field": key,
    title: `${meaningOf(key) ?? ""} Drag sideways, type, or use the arrow keys.`.trim(),
    autocomplete: "off",
    spellcheck: "false",
  });
  let gesture = {};
  let typed = /** @type {string | undefined} */ (undefined); // the state's value that the text stands for
  let isCommitting = false;
  let beforeTyping = "";

  const shown = () =>
    current()[key] ?? (options.fallback === undefined ? "" : quantityText(options.fallback));
  const value = () => [parseQuantity(shown()), options.start, options.min].find(Number.isFinite) ?? 1;
  const fit = () => inline && (input.style.width = `${Math.max(input.value.length, 1) + 0.9}ch`);

  function refresh() {
    input.classList.toggle("changed", key in current() && !(key in DEFAULTS));
    assign(input, { "aria-valuenow": shown() && value(), placeholder: options.placeholder });
    if (isCommitting || typed === (current()[key] ?? "")) return; // the text under the caret is left alone
    typed = undefined;
    const text = document.activeElement === input ? shown() : abbreviated(shown());
    if (input.value !== text) input.value = text;
    fit();
  }

  /** Each keystroke is the state at once, number or not, so no answer passes for current while it differs. */
  function commit() {
    holdQuestions();
    isCommitting = true;
    set({ [key]: input.value.trim() }, gesture);
    isCommitting = false;
    typed = current()[key] ?? "";
    fit();
  }

  /** Show the state's own text again. */
  function settle() {
    typed = undefined;
    gesture = {};
    refresh();
  }

  /** @param {number} from @param {number} steps */
  function move(from, steps) {
    typed = undefined;
    set({ [key]: quantityText(steps ? stepped(from, steps, options) : from) }, gesture);
    refresh();
  }

  /** A press that moves is a drag; one that does not starts typing. @param {PointerEvent} press */
  function drag(press) {
    if (document.activeElement === input || press.button) return;
    press.preventDefault();
    input.setPointerCapture(press.pointerId);
    const from = value();
    let moved = false;
    gesture = {};
    input.onpointermove = ({ clientX }) => {
      const steps = Math.round((clientX - press.clientX) / PIXELS_PER_STEP[options.scale ?? "doubling"]);
      moved ||= steps !== 0;
      if (moved) move(from, steps);
    };
    input.onpointerup = input.onpointercancel = ({ type }) => {
      input.onpointermove = input.onpointerup = input.onpointercancel = null;
      gesture = {};
      if (moved || type === "pointercancel") return;
      input.focus({ preventScroll: true });
      input.select();
    };
  }

  assign(input, {
    onpointerdown: drag,
    onblur: settle,
    onfocus() {
      beforeTyping = current()[key] ?? "";
      if (input.value === shown()) return;
      refresh();
      input.select();
    },
    oninput: commit,
    onkeydown(/** @type {KeyboardEvent} */ event) {
      const steps = KEY_STEPS[event.key];
      if (event.key === "Escape") set({ [key]: beforeTyping }, gesture);
      if (event.key === "Enter" || event.key === "Escape") settle();
      if (!steps) return;
      event.preventDefault();
      move(value(), steps);
    },
  });
  watch(() => options.asleep?.() || refresh());
  return Object.assign(h("span", { class: inline ? "number-input inline" : "number-input" }, input), {
    configure(/** @type {Partial<NumberOptions>} */ changes) {
      options = { ...options, ...changes };
      refresh();
    },
  });
}
