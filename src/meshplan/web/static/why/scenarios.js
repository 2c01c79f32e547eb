/** Buttons that load a whole setting, as one step of history. */

import { CLUSTER_KEYS, DEFAULTS } from "../shell/defaults.js";
import { h } from "../shell/dom.js";
import { current, set } from "../shell/store.js";

const V5P = { model: "llama-3-70b", hardware: "tpu-v5p", seq_len: 4000 };
const POD = { ...V5P, chips: 8960, batch: 2000 };

/** Keys that are not the bar's are this view's. A setting without a model changes only what it names. */
const SCENARIOS = {
  "Llama 3.1 405B on 16,384 H100": {
    model: "llama-3.1-405b",
    hardware: "h100",
    chips: 16384,
    seq_len: 8192,
    batch: 2048,
    tp: 8,
    pp: 16,
    microbatches: 16,
  },
  "DeepSeek-V3 on 2,048 H800": {
    model: "deepseek-v3",
    hardware: "h800",
    chips: 2048,
    seq_len: 4096,
    batch: 15360,
    tp: 1,
    pp: 16,
    ep: 64,
    microbatches: 120,
  },
  "Llama 3 70B on 4,096 TPU v5p": { ...V5P, chips: 4096, batch: 500 },
  "Qwen3-30B-A3B on 512 H100": {
    model: "qwen3-30b-a3b",
    hardware: "h100",
    chips: 512,
    seq_len: 4096,
    batch: 1024,
    tp: 1,
  },
  "A full pod on one axis": { ...POD, alone_axes: 1 },
  "A full pod on three axes": POD,
  "A batch of 40M tokens": { ...POD, batch: 10000 },
  "70B at 16M tokens a step": { ...V5P, chips: 18824, batch: 4000, mfu: 0.5, active_params: "70B" },
  "A 4 × 4 × 4 cube": { ...V5P, chips: 64, batch: 12, tp: 4, ffn: 32768 },
  "One pod": { ...V5P, chips: 8192, batch: 250, ffn: 30720 },
  "Two pods": { ...V5P, chips: 17920, batch: 500, ffn: 30720 },
  "One microbatch": { pp: 4, microbatches: 1 },
  "Eight microbatches": { pp: 4, microbatches: 8 },
  "16 stages, 64 microbatches": { pp: 16, microbatches: 64 },
};

/** The changes that restore these keys of the view. @param {string[]} names */
export const restored = (names) => Object.fromEntries(names.map((name) => [`why.${name}`, null]));

/** @param {Record<string, string | number>} scenario */
function load(scenario) {
  const edits = Object.keys(current()).filter((key) => key.startsWith("why.") && key !== "why.mode");
  const cleared = scenario.model ? [...edits, ...CLUSTER_KEYS, "profile"].map((key) => [key, null]) : [];
  const given = Object.entries(scenario).map(([key, value]) => [key in DEFAULTS ? key : `why.${key}`, value]);
  set(Object.fromEntries([...cleared, ...given]));
}

/** @param {(keyof typeof SCENARIOS)[]} names */
export function scenarios(...names) {
  return h(
    "div",
    { class: "scenarios", role: "group", "aria-label": "Scenarios" },
    h("span", { class: "eyebrow" }, "Try"),
    names.map((name) => h("button", { type: "button", onclick: () => load(SCENARIOS[name]) }, name)),
  );
}
