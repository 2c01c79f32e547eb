/** Links are a stored format. A key is never given a new meaning without a new version. */

import { CLUSTER_KEYS, TERMS_KEYS } from "./defaults.js";

const VERSION = "2";
const LAST_KEY = "end"; // its absence shows that a link was cut short
const CUT_SHORT = "This link was cut short, so some of its settings are missing. Ask for the whole link.";

/** @typedef {{ state: Record<string, string>, problem: string }} Opened */

/** @param {Record<string, string>} state */
export const fragmentOf = (state) =>
  `${new URLSearchParams([["v", VERSION], ...Object.entries(state)])}&${LAST_KEY}`;

/** In version 1 the cluster belonged to Plan, and Budget had a price of its own. @param {Record<string, string>} old @returns {Opened} */
function fromVersion1({ "budget.price": budgetPrice, ...old }) {
  const shared = [...CLUSTER_KEYS, ...TERMS_KEYS].map((name) => `plan.${name}`);
  const state = Object.fromEntries(
    Object.entries(old).map(([key, value]) => [shared.includes(key) ? key.replace("plan.", "") : key, value]),
  );
  const prices = [state.price, budgetPrice].filter(Boolean);
  const [price, other = price] = state.view === "budget" ? prices.reverse() : prices;
  const problem =
    other === price ? "" : `All views now share one price: this link’s ${price}, not its ${other}.`;
  return { state: price ? { ...state, price } : state, problem };
}

/** @param {string} value */
function isBrokenObject(value) {
  try {
    return value.startsWith("{") && !JSON.parse(value);
  } catch {
    return true;
  }
}

/** A link that is typed by hand needs no version and no end. @param {string} fragment @returns {Opened} */
export function readFragment(fragment) {
  const pairs = [...new URLSearchParams(fragment)];
  const version = new Map(pairs).get("v") ?? "";
  if (!["", "1", VERSION].includes(version)) {
    const problem = `This link is of version ${version.slice(0, 20)}, so the defaults are shown. Upgrade meshplan to open it.`;
    return { state: {}, problem };
  }
  const ends = pairs.some(([key]) => key === LAST_KEY);
  const isCut = !ends && (version === VERSION || isBrokenObject(pairs.at(-1)?.[1] ?? ""));
  const whole = isCut ? pairs.slice(0, -1) : pairs;
  const state = Object.fromEntries(whole.filter(([key, value]) => value && key !== "v"));
  const opened = version === VERSION ? { state, problem: "" } : fromVersion1(state);
  return isCut ? { ...opened, problem: CUT_SHORT } : opened;
}
