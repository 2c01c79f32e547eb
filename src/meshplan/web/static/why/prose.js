/** Sentences with live numbers, inputs and words in them. */

import { h } from "../shell/dom.js";
import { numberInput } from "../shell/number.js";
import { follow, inSight } from "./answer.js";

/** @typedef {import("../shell/dom.js").Leaf} Leaf */
/** @typedef {import("../shell/dom.js").Child} Child */
/** @typedef {import("./answer.js").Answer} Answer */

/** @type {Record<string, string>} */
const KEY_OF_GLYPH = {
  B: "batch_tokens",
  D: "hidden",
  F: "ffn",
  L: "layers",
  E: "experts",
  k: "active_experts",
  s: "shared_experts",
  C: "flops",
  W: "link",
  W_out: "network",
  W_DP: "dp_link",
  G: "domain",
  N: "chips",
  m: "microbatches",
  α: "alpha",
};

const LOG = /** @type {const} */ ({ scale: "log", whole: true });
const RATE = /** @type {const} */ ({ scale: "log", min: 0.01, max: 1e6 });
const COUNT = /** @type {const} */ ({ scale: "linear", min: 1 });
const SHARE = /** @type {const} */ ({ scale: "linear", step: 0.01, min: 0.01, max: 1 });

/** @type {Record<string, Omit<import("../shell/number.js").NumberOptions, "key">>} */
const INPUTS = {
  chips: { max: 2 ** 20 },
  batch: { ...LOG, max: 2 ** 24 },
  seq_len: { min: 128, max: 2 ** 24 },
  hidden: { scale: "linear", step: 512, min: 512, max: 2 ** 20 },
  ffn: { ...LOG, min: 64, max: 2 ** 24 },
  layers: { ...COUNT, max: 4096 },
  experts: { max: 2 ** 16 },
  active_experts: { ...COUNT },
  shared_experts: { ...COUNT, min: 0 },
  active_params: { ...LOG, min: 1e6, max: 1e15 },
  peak_tflops: { ...RATE },
  link_gbyte_s: { ...RATE },
  network_gbyte_s: { ...RATE },
  hbm_gb: { ...RATE },
  domain: { max: 2 ** 20 },
  flops_factor: { ...SHARE },
  link_factor: { ...SHARE },
  network_factor: { ...SHARE },
  tp: {},
  pp: { ...COUNT },
  ep: {},
  microbatches: { ...LOG, max: 1024 },
  dp_axes: { ...COUNT },
  tp_axes: { ...COUNT },
  alone_axes: { ...COUNT },
  members: { ...COUNT, min: 2, max: 64 },
  array_gb: { ...RATE },
  tokens: { ...LOG, min: 1e6, max: 1e18 },
  mfu: { ...SHARE },
  bytes_per_param: { scale: "linear", step: 2, min: 2, max: 64 },
};
const IN_THE_BAR = ["chips", "batch", "seq_len"];

/** Text that follows the answer. @param {(answer: Answer) => string} read @param {string[]} [values] */
export function said(read, values = []) {
  const element = h("span");
  return follow(element, { values }, (answer) => setText(element, read(answer)));
}

/** Text that has not changed is left alone, which spares the layout. @param {Element} element @param {string} text */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** T_math as T with a subscript. @param {string} name @param {string} [key] */
export function glyph(name, key = KEY_OF_GLYPH[name]) {
  const [base, ...subscript] = name.split("_");
  return h("var", { "data-key": key }, base, subscript.length > 0 && h("sub", {}, subscript.join("_")));
}

/** In `text`, {chip} is a word that follows the hardware, $B$ a symbol and **this** a new term. @param {string} text */
export function marked(text) {
  return text.split(/(\{\w+\}|\$[^$\s]+\$|\*\*.+?\*\*)/).map((piece) => {
    if (piece.startsWith("{")) return said(({ words }) => words[piece.slice(1, -1)]);
    if (piece.startsWith("$")) return glyph(piece.slice(1, -1));
    return piece.startsWith("**") ? h("strong", {}, piece.slice(2, -2)) : piece;
  });
}

const COUNTED =
  /^(\s+(?:equal |active |routed )?(?:\{\w+\}|stage|layer|sequence|microbatch|group|slice|token|expert))(e?s)\b/;

/** The text after a number, whose noun loses its plural ending at 1. @param {Element} number @param {string} text */
function agreeing(number, text) {
  const [whole, noun, ending] = COUNTED.exec(text) ?? [];
  if (!whole) return marked(text);
  const plural = h("span", {}, ending);
  follow(
    plural,
    {},
    () => (plural.hidden = (number.querySelector("input")?.value ?? number.textContent) === "1"),
  );
  return [...marked(noun), plural, ...marked(text.slice(whole.length))];
}

/** A run of text, as a template tag. @param {TemplateStringsArray} texts @param {Leaf[]} parts */
export function t(texts, ...parts) {
  // A line may break on either side of a button, so each is tied to the punctuation that follows it.
  const pieces = texts.map((text, index) => {
    const part = parts[index - 1];
    const atomic = part instanceof Element && part.matches(".value, .number-input");
    const stop = (atomic && /^[.,;:)]+/.exec(text)?.[0]) || "";
    const words = text.slice(stop.length).replaceAll(" = ", "\u00a0=\u00a0");
    const rest = atomic && !stop ? agreeing(part, words) : marked(words);
    return [stop ? h("span", { class: "tied" }, part, stop) : part, ...rest];
  });
  return h("span", {}, ...pieces);
}

/** A paragraph, likewise. @param {TemplateStringsArray} texts @param {Leaf[]} parts */
export function p(texts, ...parts) {
  return h("p", {}, [...t(texts, ...parts).childNodes]);
}

/** A result, with its formula a hover or a press away. @param {string} ref such as `all.dp_math` */
export function value(ref) {
  const button = h("button", {
    type: "button",
    class: "value",
    "data-ref": ref,
    "data-key": ref.split(".").at(-1),
  });
  return follow(button, { values: [ref] }, ({ values }) => setText(button, values[ref][1]));
}

/** A number to drag, type or step. @param {string} name */
export function input(name) {
  const shared = IN_THE_BAR.includes(name);
  const control = numberInput({ ...INPUTS[name], key: shared ? name : `why.${name}`, inline: true });
  if (shared) {
    // These stand in most passages, and laying them all out anew would slow a drag.
    const asleep = () => !inSight({ element: control });
    control.configure({ asleep });
    return follow(control, {}, () => control.configure({}));
  }
  control.dataset.key = name;
  return follow(control, {}, ({ inputs, most }) => {
    const exact = Number.isInteger(inputs[name]) && inputs[name] < 1e6;
    const fallback = exact ? inputs[name] : Number(inputs[name].toPrecision(4));
    control.configure({ fallback, max: most[name] ?? INPUTS[name].max });
  });
}

/** One of two passages. @param {string} ref a formula, for which 0 is no @param {HTMLElement} yes @param {HTMLElement} no */
export function either(ref, yes, no) {
  return follow(h("span", { class: "either" }, yes, no), { values: [ref] }, ({ values }) => {
    no.hidden = Boolean(values[ref][0]);
    yes.hidden = !no.hidden;
  });
}

/** @param {string} scheme such as `all.dp` */
export function verdict(scheme) {
  return either(
    `${scheme}_compute_bound`,
    h("span", { class: "badge good" }, "compute-bound"),
    h("span", { class: "badge bad" }, "communication-bound"),
  );
}

/** @template {HTMLElement} T @param {"gpu" | "tpu" | "moe" | "dense"} kind @param {T} element */
export function only(kind, element) {
  element.classList.add(`only-${kind}`);
  return element;
}

/** A passage and, beside it where there is room, its figures. @param {Child[]} text @param {Child[]} figures */
export function beat(text, ...figures) {
  return h(
    "div",
    { class: "beat" },
    h("div", { class: "text" }, ...text),
    figures.length > 0 && h("div", { class: "figures" }, ...figures),
  );
}

/** @param {string} name @param {string} title @param {Child[]} beats */
export function chapter(name, title, ...beats) {
  const heading = h("h2", { id: `why-${name}`, tabindex: -1 }, marked(title));
  return h("section", { "aria-labelledby": heading.id, "data-title": title }, heading, ...beats);
}

/** @param {string} title @param {Leaf} control shown opposite the title @param {Child[]} children */
export function panel(title, control, ...children) {
  return h(
    "figure",
    { class: "card" },
    h("figcaption", {}, h("h3", {}, marked(title)), control),
    ...children,
  );
}

/** The sentence to remember. @param {HTMLElement} paragraph */
export function moral(paragraph) {
  paragraph.classList.add("moral");
  return paragraph;
}

/** @param {string} summary @param {Child[]} children */
export function fold(summary, ...children) {
  return h("details", {}, h("summary", {}, marked(summary)), ...children);
}

/** Labelled results. @param {[label: string, shown: Leaf, note?: Leaf][]} rows */
export function facts(...rows) {
  return h(
    "dl",
    { class: "facts" },
    rows.map(([label, shown, note]) =>
      h("div", {}, h("dt", {}, marked(label)), h("dd", {}, shown, note && h("small", {}, note))),
    ),
  );
}

/**
 * Choices that change how a figure is drawn, and are no part of the shared state.
 * @template {string} T
 * @param {string} label @param {Record<T, string>} choices @param {NoInfer<T>} first @param {(choice: T) => void} choose
 */
export function tabs(label, choices, first, choose) {
  const buttons = Object.entries(choices).map(([choice, text]) => {
    const button = h("button", { type: "button", "aria-pressed": String(choice === first) }, String(text));
    button.onclick = () => {
      for (const each of buttons) each.ariaPressed = String(each === button);
      choose(/** @type {T} */ (choice));
    };
    return button;
  });
  return h("span", { class: "segmented", role: "group", "aria-label": label }, buttons);
}

/** @param {[tone: string, label: string][]} entries */
export function legend(...entries) {
  return h(
    "p",
    { class: "legend" },
    entries.map(([tone, label]) => h("span", { class: tone }, h("i"), marked(label))),
  );
}
