/** A ring of chips that sums an array, one chunk a hop. */

import { fill, h, svg } from "../shell/dom.js";
import { follow, redrawn } from "./answer.js";
import { player } from "./player.js";
import { panel, t, tabs, value } from "./prose.js";

const MOST_DRAWN = 8;
const HEIGHT = 270;
const SECONDS_PER_HOP = 1.1;
const TITLES = { reduce: "AllReduce", scatter: "ReduceScatter", gather: "AllGather" };

/** At hop `hop`, the chunk that a chip passes on. @param {number} chip @param {number} hop @param {number} n */
const sent = (chip, hop, n) => (chip - hop - 1 + 3 * n) % n;

/** How many chips' values are summed in each chip's copy of each chunk. @param {number} n @param {number} hops */
function sums(n, hops) {
  const held = Array.from({ length: n }, () => Array(n).fill(1));
  for (let hop = 0; hop < hops; hop++) {
    const passed = held.map((chunks, chip) => chunks[sent(chip, hop, n)]);
    const summing = hop < n - 1;
    for (const [chip, amount] of passed.entries()) {
      const [chunk, next] = [sent(chip, hop, n), held[(chip + 1) % n]];
      next[chunk] = summing ? next[chunk] + amount : amount;
      if (summing) held[chip][chunk] = 0;
    }
  }
  return held;
}

/** @param {number} n @param {number} time In hops since the AllReduce began. @param {number} width @param {string} chipWord @param {string[]} caption */
function drawing(n, time, width, chipWord, caption) {
  const hop = Math.floor(time + 1e-9);
  const held = sums(n, hop);
  const cell = Math.min(20, (width < 420 ? 62 : 88) / n);
  const [rx, ry] = [Math.min(width / 2 - (n * cell) / 2 - 10, 190), HEIGHT / 2 - 30];
  const at = (/** @type {number} */ chip) => {
    const angle = (2 * Math.PI * chip) / n;
    return [width / 2 + rx * Math.sin(angle), HEIGHT / 2 - ry * Math.cos(angle)];
  };
  const chunk = (/** @type {number} */ x, /** @type {number} */ y, /** @type {number} */ sum) => [
    svg("rect", { class: "slot", x, y, width: cell - 2, height: 24, rx: 2 }),
    svg("rect", {
      class: sum === n ? "sum weights" : "sum compute",
      x,
      y: y + 24 * (1 - sum / n),
      width: cell - 2,
      height: (24 * sum) / n,
      rx: 2,
    }),
  ];
  const packets = held.map((chunks, chip) => {
    const [x, y] = at(chip + time - hop);
    return time - hop > 1e-6 && svg("g", {}, chunk(x - cell / 2, y - 12, chunks[sent(chip, hop, n)]));
  });
  const chips = held.map((chunks, chip) => {
    const [x, y] = at(chip);
    const left = x - (n * cell) / 2;
    return svg(
      "g",
      {},
      svg("rect", { class: "chip", x: left - 6, y: y - 26, width: n * cell + 10, height: 50, rx: 7 }),
      svg("text", { x, y: y - 12 }, `${chipWord} ${chip}`),
      chunks.map((sum, index) => chunk(left + index * cell, y - 6, sum)),
    );
  });
  return svg(
    "svg",
    { width, height: HEIGHT },
    svg("ellipse", { class: "orbit", cx: width / 2, cy: HEIGHT / 2, rx, ry }),
    svg("text", { class: "name", x: width / 2, y: HEIGHT / 2 - 2 }, caption[0]),
    svg("text", { x: width / 2, y: HEIGHT / 2 + 16 }, caption[1]),
    packets,
    chips,
  );
}

export function ringFigure() {
  const picture = h("div", {
    class: "drawing",
    role: "img",
    "aria-label": "Chips in a ring, passing chunks on",
  });
  /** @type {keyof typeof TITLES} */
  let shown = "reduce";
  let [members, chipWord] = [4, "chip"];
  const drawn = () => Math.min(members, MOST_DRAWN);
  const hops = () => (drawn() - 1) * (shown === "reduce" ? 2 : 1);
  const controls = player(
    "Progress of the collective",
    0,
    () => hops() * SECONDS_PER_HOP,
    () => redraw(),
  );

  const redraw = redrawn(picture, (width) => {
    const n = drawn();
    const done = controls.progress * hops();
    const time = done + (shown === "gather" ? n - 1 : 0);
    const phase = shown === "scatter" || time < n - 1 ? TITLES.scatter : TITLES.gather;
    const progress = `hop ${Math.ceil(done - 1e-9)} of ${hops()}${members > n ? `, on ${n} of ${members}` : ""}`;
    fill(picture, drawing(n, time, width, chipWord, [controls.progress < 1 ? phase : "Done", progress]));
  });

  const choose = (/** @type {keyof typeof TITLES} */ choice) => {
    shown = choice;
    redraw();
  };
  const figure = panel(
    "A ring at work",
    tabs("Collective", TITLES, shown, choose),
    picture,
    controls.element,
    h(
      "p",
      { class: "muted" },
      t`Each bar is one chunk: it fills as values are added, and turns green when the sum is whole. A hop takes ${value("ring_hop")}.
        ReduceScatter ${value("all_gather")} + AllGather ${value("all_gather")} = AllReduce ${value("all_reduce")}.`,
    ),
  );
  return follow(figure, {}, ({ inputs, words }) => {
    [members, chipWord] = [inputs.members, words.chip];
    redraw();
  });
}
