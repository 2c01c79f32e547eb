/** What the page opens with, and which keys belong together. It needs no browser: the site's build reads it. */

/** These are written into every link, so that it does not depend on the defaults of the day. */
export const DEFAULTS = Object.freeze({
  view: "plan",
  model: "llama-3-70b",
  hardware: "h100",
  chips: "512",
  seq_len: "8192",
  batch: "512",
});

/** How the cluster differs from the catalogue's. Every view uses these. */
export const CLUSTER_KEYS = ["chips_per_node", "slices", "scale_out_gbit_per_chip", "hbm_gib"];
/** Shared too, by the views that price real training. */
export const TERMS_KEYS = ["precision", "price"];

/** Keys of the Why view. */
export const MODEL_EDITS = [
  "hidden",
  "ffn",
  "layers",
  "experts",
  "active_experts",
  "shared_experts",
  "active_params",
];
export const HARDWARE_EDITS = [
  "peak_tflops",
  "link_gbyte_s",
  "network_gbyte_s",
  "hbm_gb",
  "domain",
  "flops_factor",
  "link_factor",
  "network_factor",
  "dp_axes",
  "tp_axes",
  "alone_axes",
];

/** What a column of a table of losses can hold. */
export const COLUMN_ROLES = ["params", "tokens", "flops", "loss", "unique_tokens"];

const CHOSEN_ROW = ["plan.chosen", "plan.pick"];
const ABOUT_THE_LAUNCH = ["plan.beside", "plan.variables", "plan.vocab"];
/** Keys of the Plan view that are about opened files, and not about the job. */
export const FILE_KEYS = ["plan.launch", "plan.log", ...ABOUT_THE_LAUNCH];
/** Keys of the Plan view that outlive a change of job. */
export const NOT_OF_THE_JOB = ["plan.tokens", "plan.versus", ...FILE_KEYS];
const NOT_PINS = [...NOT_OF_THE_JOB, "plan.export", ...CHOSEN_ROW];

/** The keys that lose their meaning when this one changes. @param {string} key */
export function outdatedBy(key) {
  const inWhy = (/** @type {string[]} */ names) => names.map((name) => `why.${name}`);
  if (key === "model") return [...CHOSEN_ROW, ...inWhy(MODEL_EDITS)];
  if (key === "budget.table") return COLUMN_ROLES.map((role) => `budget.${role}_column`);
  if (key === "plan.exact") return ["plan.undecided", ...CHOSEN_ROW];
  if (key === "plan.launch") return ABOUT_THE_LAUNCH;
  if (key === "hardware") return [...CHOSEN_ROW, ...inWhy(HARDWARE_EDITS)];
  return key.startsWith("plan.") && !NOT_PINS.includes(key) ? CHOSEN_ROW : [];
}
