/** The slices of a job, and the network that joins them. */

import { fill, h } from "../shell/dom.js";
import { follow } from "./answer.js";

const MOST_DRAWN = 4;
const NEEDED = ["slices", "slice_chips", "slice_tokens", "pods_compute_bound"];

export function podDiagram() {
  const element = h("div", { class: "pods" });
  return follow(element, { values: NEEDED }, ({ values, words }) => {
    const slices = values.slices[0] ?? 1;
    const drawn = slices > MOST_DRAWN ? MOST_DRAWN - 1 : slices;
    const pod = () =>
      h(
        "div",
        { class: "pod" },
        h("i"),
        h("b", {}, `${values.slice_chips[1]} ${words.chip}${values.slice_chips[0] === 1 ? "" : "s"}`),
        h("small", {}, `${values.slice_tokens[1]} tokens`),
      );
    const more = h(
      "div",
      { class: "pod more" },
      `${(slices - drawn).toLocaleString("en")} more ${words.domain}s`,
    );
    const state = values.pods_compute_bound[0] ? "keeps up" : "falls behind";
    element.dataset.state = slices === 1 ? "unused" : state;
    fill(
      element,
      h("div", { class: "network" }, `${words.network} ${slices === 1 ? "is not needed" : state}`),
      h("div", {}, Array.from({ length: drawn }, pod), slices > drawn && more),
    );
  });
}
