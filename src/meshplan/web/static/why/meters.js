/** Bars: arithmetic against communication, their overlap from layer to layer, memory against capacity, and the verdict at each TP degree. */

import { fill, h } from "../shell/dom.js";
import { set } from "../shell/store.js";
import { follow } from "./answer.js";
import { either, legend, marked, panel, t, tabs, value, verdict } from "./prose.js";

/** @typedef {import("./answer.js").Answer} Answer */

const percent = (/** @type {number} */ share) => `${(100 * share).toFixed(2)}%`;
const number = (/** @type {Answer} */ answer, /** @type {string} */ ref) => answer.values[ref][0] ?? 0;

/** A scale that holds still while it can, so that a drag shows which bar is the one that moves. */
function steadyScale() {
  let full = 0;
  return (/** @type {number} */ longest) =>
    (full = longest > full || longest < full / 4 ? longest * 1.3 : full);
}

/** @param {string} label @param {HTMLElement[]} bars @param {import("../shell/dom.js").Leaf} [shown] */
const lane = (label, bars, shown) =>
  h("div", { class: "lane" }, h("span", {}, marked(label)), h("div", { class: "track" }, bars), shown);

/**
 * Arithmetic against each kind of communication.
 * @param {string} scheme such as `all.dp`
 * @param {[label: string, tone: string, ref?: string][]} transfers
 * @param {string[]} [scaleWith] Other times that the scale must hold, to compare two meters.
 */
export function timeBars(scheme, transfers, scaleWith = []) {
  const [math, exposed] = [`${scheme}_math`, `${scheme}_exposed`];
  const refs = [math, exposed, ...transfers.map(([, , ref]) => ref ?? `${scheme}_comms`)];
  const bars = ["compute", "waiting", ...transfers.map(([, tone]) => tone)].map((tone) =>
    h("i", { class: tone }),
  );
  const scale = steadyScale();
  const element = h(
    "div",
    { class: "lanes" },
    lane("Arithmetic", bars.slice(0, 2), value(math)),
    transfers.map(([label], index) => lane(label, [bars[index + 2]], value(refs[index + 2]))),
  );
  return follow(element, { values: [...refs, ...scaleWith] }, (answer) => {
    const full = scale(Math.max(...[...refs, ...scaleWith].map((ref) => number(answer, ref))));
    for (const [index, bar] of bars.entries()) bar.style.width = percent(number(answer, refs[index]) / full);
  });
}

/** @param {string} scheme */
export function outcome(scheme) {
  return h(
    "p",
    { class: "muted" },
    either(
      `${scheme}_comms`,
      either(
        `${scheme}_compute_bound`,
        t`Arithmetic is ${value(`${scheme}_ratio`)} the communication, which hides behind it.`,
        t`Arithmetic is only ${value(`${scheme}_ratio`)} the communication: each {chip} waits ${value(`${scheme}_exposed`)}.`,
      ),
      t`A group of one has nothing to send.`,
    ),
  );
}

/** @param {string} title @param {string} scheme @param {Parameters<typeof timeBars>[1]} transfers */
export function meter(title, scheme, ...transfers) {
  const figure = panel(title, verdict(scheme), timeBars(scheme, transfers), outcome(scheme));
  figure.dataset.meter = scheme;
  return figure;
}

/** @param {string} scheme @param {string} tone @param {HTMLElement} caption */
function layersInTurn(scheme, tone, caption) {
  const refs = ["math", "comms", "exposed"].map((name) => `${scheme}_${name}`);
  const [computing, moving] = [h("div", { class: "track tall" }), h("div", { class: "track tall" })];
  const scale = steadyScale();
  const element = h(
    "div",
    { class: "stack" },
    h(
      "div",
      { class: "lanes" },
      h("div", { class: "lane" }, h("span", {}, "Arithmetic"), computing, value(refs[0])),
      h("div", { class: "lane" }, h("span", {}, "Links"), moving, value(refs[1])),
    ),
    h("p", { class: "muted" }, verdict(scheme), " ", caption),
  );
  return follow(element, { values: refs }, (answer) => {
    const [math, comms, exposed] = refs.map((ref) => number(answer, ref));
    const full = scale(3 * (math + exposed));
    const bar = (/** @type {string} */ kind, /** @type {number} */ time, label = "") =>
      time > 0 &&
      h("i", { class: kind, style: `width:${percent(time / full)}` }, time / full > 0.05 && label);
    const layers = ["1", "2", "3"];
    fill(
      computing,
      layers.map((layer) => [bar("compute", math, layer), bar("waiting", exposed)]),
    );
    fill(
      moving,
      layers.map((layer) => [bar(tone, comms, layer), bar("slack", math + exposed - comms)]),
    );
  });
}

export function overlapTimeline() {
  const views = {
    weights: layersInTurn("all.fsdp", "weights", t`A larger batch lengthens only the arithmetic.`),
    activations: layersInTurn(
      "tp",
      "activations",
      t`A larger batch lengthens both alike, so it changes nothing.`,
    ),
  };
  const choose = (/** @type {string} */ chosen) => {
    for (const [name, view] of Object.entries(views)) view.hidden = name !== chosen;
  };
  choose("weights");
  const choices = { weights: "Moving weights", activations: "Moving activations" };
  return panel("Three layers in turn", tabs("What moves", choices, "weights", choose), Object.values(views));
}

/** @param {string} title @param {string} scheme @param {[weights: string, optimizer: string, activations: string]} parts */
export function memoryMeter(title, scheme, parts) {
  const [total, capacity] = [`${scheme}_bytes`, "hbm_bytes"];
  const tones = ["weights", "optimizer", "activations"];
  const bars = tones.map((tone) => h("i", { class: tone }));
  const room = h("i", { class: "capacity" });
  const fits = either(
    `${scheme}_fits`,
    h("span", { class: "badge good" }, "fits"),
    h("span", { class: "badge bad" }, "does not fit"),
  );
  const key = legend(["weights", "weights "], ["optimizer", "optimizer "], ["activations", "activations "]);
  for (const [index, entry] of [...key.children].entries()) entry.append(value(parts[index]));
  const lanes = h(
    "div",
    { class: "lanes" },
    lane("Needed", bars, value(total)),
    lane("One {chip} has", [room], value(capacity)),
  );
  return follow(panel(title, fits, lanes, key), { values: [...parts, total, capacity] }, (answer) => {
    const full = Math.max(number(answer, total), number(answer, capacity));
    for (const [index, bar] of bars.entries()) bar.style.width = percent(number(answer, parts[index]) / full);
    room.style.width = percent(number(answer, capacity) / full);
  });
}

/** The verdict at each usual TP degree. A rung sets that degree. */
export function ladder() {
  const element = h("div", { class: "ladder" });
  return follow(element, {}, ({ ladder: rungs, inputs, words }) => {
    for (const [index, { tp, ratio, compute_bound, spans_domains, divides_chips }] of rungs.entries()) {
      const button =
        element.children[index] ??
        element.appendChild(h("button", { type: "button", onclick: () => set({ "why.tp": tp }) }));
      button.className = compute_bound ? "good" : "bad";
      button.ariaPressed = String(tp === inputs.tp);
      button.toggleAttribute("disabled", !divides_chips);
      const where = divides_chips
        ? `${spans_domains ? "past" : "in"} a ${words.domain}`
        : `not on your ${words.chip}s`;
      fill(button, h("span", {}, `TP ${tp}`), h("b", {}, ratio), h("small", {}, where));
    }
  });
}
