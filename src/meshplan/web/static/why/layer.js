/** One layer's five arrays, each side in proportion to the logarithm of its length. */

import { fill, h, svg } from "../shell/dom.js";
import { follow, redrawn } from "./answer.js";

/** @type {Record<string, string>} */
const KEYS = { B: "batch_tokens", D: "hidden", F: "ffn" };
const ARRAYS = [
  { name: "X", rows: "B", columns: "D", tone: "activations", then: "·" },
  { name: "W₁", rows: "D", columns: "F", tone: "weights", then: "→" },
  { name: "H", rows: "B", columns: "F", tone: "activations", then: "·" },
  { name: "W₂", rows: "F", columns: "D", tone: "weights", then: "→" },
  { name: "Y", rows: "B", columns: "D", tone: "activations", then: "" },
];
const MOST_STACKED = 4;

export function layerDiagram() {
  const element = h("div", {
    class: "drawing",
    role: "img",
    "aria-label": "X times W1 gives H, and H times W2 gives Y",
  });
  /** @type {import("./answer.js").Answer["values"] | undefined} */
  let values;

  const redraw = redrawn(element, (width) => {
    if (!values) return;
    const known = values;
    const side = (/** @type {string} */ name) => Math.max(Math.log2((known[KEYS[name]][0] ?? 1) / 32), 1.5);
    const [label, gap] = width < 420 ? [15, 16] : [18, 28];
    const across = ARRAYS.reduce((sum, { columns }) => sum + side(columns), 0);
    const height = width < 420 ? 140 : 210;
    const tallest = Math.max(...Object.keys(KEYS).map(side));
    const scale = Math.min((width - 5 * label - 4 * gap - 2) / across, (height - 40) / tallest);
    const copies = Math.min(Math.ceil(known.experts[0] ?? 1), MOST_STACKED);
    let x = (width - across * scale - 5 * label - 4 * gap) / 2;

    const arrays = ARRAYS.map(({ name, rows, columns, tone, then }) => {
      const [w, tall] = [side(columns) * scale, side(rows) * scale];
      const [left, top] = [x + label, (height - 16 - tall) / 2];
      x = left + w + gap;
      const layers = Array.from(
        { length: tone === "weights" ? copies : 1 },
        (_, depth) => (depth * gap) / 9,
      ).reverse();
      return svg(
        "g",
        { class: tone },
        layers.map((shift) =>
          svg("rect", { class: "array", x: left + shift, y: top - shift, width: w, height: tall, rx: 3 }),
        ),
        svg("text", { class: "name", x: left + w / 2, y: top + tall / 2 + 5 }, name),
        svg(
          "g",
          { class: "side", "data-key": KEYS[rows] },
          svg("path", { d: `M${left} ${top}v${tall}` }),
          svg("text", { x: left - 9, y: top + tall / 2 + 4 }, rows),
        ),
        svg(
          "g",
          { class: "side", "data-key": KEYS[columns] },
          svg("path", { d: `M${left} ${top + tall}h${w}` }),
          svg("text", { x: left + w / 2, y: top + tall + 16 }, columns),
        ),
        svg("text", { class: "name", x: left + w + gap / 2 + 3, y: height / 2 - 3 }, then),
      );
    });
    fill(element, svg("svg", { width, height }, arrays));
  });

  return follow(element, { values: [...Object.values(KEYS), "experts"] }, (answer) => {
    values = answer.values;
    redraw();
  });
}
