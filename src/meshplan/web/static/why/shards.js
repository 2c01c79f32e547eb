/** Which piece of each array a chip holds under a scheme, and the steps that the scheme takes. */

import { fill, h } from "../shell/dom.js";
import { follow } from "./answer.js";
import { fold, marked, panel, setText, t, tabs, value } from "./prose.js";

/**
 * @typedef {{ size: string, split: "dp" | "tp" | null, text: string }} Axis
 * @typedef {{ text: string, over: "dp" | "tp" | null, bytes: string | null, blocking: boolean, avoidable: boolean }} Step
 * @typedef {{ arrays: Record<string, Axis[]>, forward: Step[], backward: Step[] }} Listing
 */

const TITLES = { dp: "DP", fsdp: "FSDP", tp: "TP", fsdp_tp: "FSDP + TP" };
/** How the four chips of the picture are arranged. */
const MESHES = {
  dp: { dp: 4, tp: 1 },
  fsdp: { dp: 4, tp: 1 },
  tp: { dp: 1, tp: 4 },
  fsdp_tp: { dp: 2, tp: 2 },
};
const CHIPS = [0, 1, 2, 3];

/** @typedef {keyof typeof TITLES} Scheme */

/** An array's outline, cut as the scheme cuts it, with one chip's piece filled. @param {string} name @param {Axis[]} axes @param {Scheme} scheme @param {number} chip */
function grid(name, axes, scheme, chip) {
  const mesh = MESHES[scheme];
  const place = { dp: Math.floor(chip / mesh.tp), tp: chip % mesh.tp };
  const [rows, columns] = axes.map(({ split }) => (split ? mesh[split] : 1));
  const [row, column] = axes.map(({ split }) => (split ? place[split] : 0));
  const cells = Array.from({ length: rows * columns }, (_, cell) =>
    h("i", { class: cell === row * columns + column && "held" }),
  );
  return h(
    "span",
    { class: `shard-grid ${name === "X" ? "activations" : "weights"}`, style: `--columns:${columns}` },
    cells,
  );
}

/** @param {Step} step */
function pill({ text, over, blocking, avoidable }) {
  const tone = over === "tp" ? "activations" : "weights";
  return h("span", { class: `pill ${tone} ${blocking ? "blocking" : ""}` }, avoidable ? `(${text})` : text);
}

/** @param {string} title @param {Step[]} steps @param {Element} bytes */
function steps(title, steps, bytes) {
  const line = (/** @type {Step} */ step) =>
    h("li", {}, step.over ? [pill(step), " ", h("small", {}, step.bytes)] : h("code", {}, step.text));
  return h(
    "div",
    {},
    h("h4", {}, title),
    h("ol", {}, steps.map(line)),
    h("p", { class: "muted" }, t`Moves ${bytes}.`),
  );
}

/** @param {Scheme} scheme @param {Listing} listing */
function schemeView(scheme, { arrays, forward, backward }) {
  const named = Object.entries(arrays);
  const whole = named.map(() => h("span"));
  const shapes = named.map(() => h("small"));
  const scope = scheme === "dp" || scheme === "fsdp" ? "all." : "";
  const chips = CHIPS.map((chip) =>
    h(
      "button",
      { type: "button", onpointerenter: () => point(chip), onfocus: () => point(chip) },
      h(
        "span",
        {},
        named.map(([name, axes]) => grid(name, axes, scheme, chip)),
      ),
      h("small", {}, marked(`{chip} ${chip}`)),
    ),
  );

  /** @param {number} chip */
  function point(chip) {
    for (const [index, [name, axes]] of named.entries()) fill(whole[index], grid(name, axes, scheme, chip));
    for (const [index, button] of chips.entries()) button.ariaPressed = String(index === chip);
  }

  const collectives = (/** @type {string} */ title, /** @type {Step[]} */ all) => {
    const pills = all.filter(({ over }) => over).map(pill);
    return h(
      "div",
      { class: "collectives" },
      h("span", {}, title),
      h("span", {}, pills.length ? pills : "nothing moves"),
    );
  };
  const dimension = (/** @type {Axis} */ { size, text }) =>
    h("var", { "data-key": size }, text.replaceAll(" ", ""));
  const element = h(
    "div",
    { class: "stack", "data-scheme": scheme },
    h(
      "div",
      { class: "arrays" },
      named.map(([name, [rows, columns]], index) =>
        h(
          "div",
          {},
          whole[index],
          h("span", {}, h("b", {}, name), " [", dimension(rows), ", ", dimension(columns), "]"),
          shapes[index],
        ),
      ),
    ),
    h("div", { class: "chips" }, chips),
    h("div", {}, collectives("Forward", forward), collectives("Backward", backward)),
    fold(
      "The steps of one layer",
      h(
        "div",
        { class: "listing" },
        steps("Forward", forward, value(`${scope}${scheme}_forward_bytes`)),
        steps("Backward", backward, value(`${scope}${scheme}_backward_bytes`)),
      ),
      h(
        "p",
        { class: "muted" },
        "A solid step blocks the next matmul; a pale one can start early or finish late. A gather in brackets is spared by keeping the forward pass’s copy.",
      ),
    ),
  );
  point(0);
  return follow(element, {}, (answer) => {
    for (const [index, [name]] of named.entries()) setText(shapes[index], answer.shapes[scheme][name]);
  });
}

/** @param {Record<Scheme, Listing>} listings @param {Scheme} first @param {() => void} added Called when a view is first opened. */
export function shardFigure(listings, first, added) {
  const holder = h("div");
  /** @type {Partial<Record<Scheme, HTMLElement>>} */
  const views = {};

  /** @param {Scheme} scheme */
  function open(scheme) {
    views[scheme] ??= holder.appendChild(schemeView(scheme, listings[scheme]));
    for (const [name, view] of Object.entries(views)) view.hidden = name !== scheme;
  }

  open(first);
  const choose = (/** @type {Scheme} */ scheme) => {
    open(scheme);
    added();
  };
  return panel("What a {chip} holds", tabs("Scheme", TITLES, first, choose), holder);
}
