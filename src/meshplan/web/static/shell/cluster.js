/** The fields of the one cluster and price that all views share. */

import { listOf } from "./choices.js";
import { numberField, selectField } from "./controls.js";
import { watch } from "./store.js";

export function clusterFields() {
  const fromCatalogue = /** @type {const} */ ({ scale: "log", placeholder: "default" });
  const slices = numberField("slices", { placeholder: "auto" });
  const perNode = numberField("chips_per_node", { ...fromCatalogue, scale: "doubling", start: 8 });
  watch((state) => {
    const tpu = state.hardware.startsWith("tpu");
    slices.hidden = !tpu && !state.slices;
    perNode.hidden = tpu && !state.chips_per_node;
  });
  return [
    perNode,
    slices,
    numberField("scale_out_gbit_per_chip", { ...fromCatalogue, start: 400, max: 1e5 }),
    numberField("hbm_gib", { ...fromCatalogue, start: 80, max: 1e4 }),
  ];
}

export const precisionField = () => selectField("precision", [["", "default"], ...listOf("precision")]);

export const priceField = () =>
  numberField("price", { scale: "log", placeholder: "assumed", start: 2.5, min: 0.01, max: 1000 });
