/** The page's one state: strings by key, kept in the URL's fragment. Text that is no valid value is kept too. */

import { CLUSTER_KEYS, DEFAULTS, outdatedBy } from "./defaults.js";
import { fragmentOf, readFragment } from "./links.js";

/** @typedef {Readonly<Record<string, string>>} State */

const KEPT_BY_RESET = ["view", "model", "hardware", "profile", "why.mode"];
const URL_DELAY_MS = 300; // a new URL costs a browser a whole frame, so it waits for a gesture to rest

/** @type {Set<(state: State) => void>} */
const listeners = new Set();
/** @type {State} */
let state = DEFAULTS;
/** @type {unknown} */
let lastGesture;
let urlTimer = 0;
/** What is too long or too private for a link, by the text that stands for it. @type {Map<string, any>} */
const attachments = new Map();

/** The key that the user last changed, if it was only one. */
export let lastEdited = "";

/** What was wrong with the link, if anything. */
export let linkProblem = "";

function readLink() {
  const opened = readFragment(location.hash.slice(1));
  linkProblem = opened.problem;
  state = { ...DEFAULTS, ...opened.state };
}

/** The link to the present state, with any changes. @param {State} changes */
export function link(changes = {}) {
  return `${location.href.split("#")[0]}#${fragmentOf({ ...state, ...changes })}`;
}

function writeLink() {
  clearTimeout(urlTimer);
  urlTimer = 0;
  history.replaceState(null, "", link());
}

export function current() {
  return state;
}

/**
 * Change keys; null or "" restores a key's default. Changes that pass the same `gesture` object one
 * after another, such as the frames of a drag, make one step of history.
 * @param {Record<string, string | number | null>} changes @param {unknown} [gesture]
 */
export function set(changes, gesture) {
  /** @type {State} */
  const defaults = DEFAULTS;
  const changed = Object.keys(changes).filter(
    (key) => (String(changes[key] ?? "") || defaults[key]) !== state[key],
  );
  if (!changed.length) return;
  const outdated = Object.fromEntries(changed.flatMap(outdatedBy).map((key) => [key, null]));
  const entries = Object.entries({ ...state, ...outdated, ...changes }).filter(
    ([, value]) => value !== null && value !== "",
  );
  const continues = gesture && gesture === lastGesture;
  if (urlTimer && !continues) writeLink();
  state = { ...DEFAULTS, ...Object.fromEntries(entries.map(([key, value]) => [key, String(value)])) };
  clearTimeout(urlTimer);
  if (continues) urlTimer = window.setTimeout(writeLink, URL_DELAY_MS);
  else history.pushState(null, "", link());
  lastGesture = gesture;
  lastEdited = changed.length === 1 && changed[0] !== "view" ? changed[0] : "";
  linkProblem = "";
  announce();
}

/** The keys that `reset` would restore. */
export function changedKeys() {
  /** @type {State} */
  const defaults = DEFAULTS;
  return Object.keys(state).filter((key) => !KEPT_BY_RESET.includes(key) && state[key] !== defaults[key]);
}

export function reset() {
  set(Object.fromEntries(changedKeys().map((key) => [key, null])));
}

/** Call `listener` now, and after every change. @param {(state: State) => void} listener */
export function watch(listener) {
  listeners.add(listener);
  listener(state);
}

function announce() {
  for (const listener of [...listeners]) listener(state);
}

/** Keep a value for as long as the browser's tab lives, outside the link. @param {string} name @param {unknown} value */
export function attach(name, value) {
  attachments.set(name, value);
  try {
    sessionStorage.setItem(`meshplan ${name}`, JSON.stringify(value));
  } catch {
    // Storage is full or switched off, so the value lasts until a reload.
  }
  announce();
}

/** @param {string} name */
export function attached(name) {
  try {
    if (!attachments.has(name))
      attachments.set(name, JSON.parse(sessionStorage.getItem(`meshplan ${name}`) ?? "null"));
  } catch {
    return undefined;
  }
  return attachments.get(name) ?? undefined;
}

/** A value as the state holds it. A law's bootstrap resamples are too long for a link. @param {unknown} value */
export function encoded(value) {
  if (value === null) return null;
  if (typeof value !== "object") return String(value);
  if (!("resamples" in value)) return JSON.stringify(value);
  const text = JSON.stringify({ ...value, resamples: undefined });
  attach(text, value);
  return text;
}

/** Values from Python, as changes of the state. @param {Record<string, unknown>} values */
export const asState = (values) =>
  Object.fromEntries(Object.entries(values).map(([key, value]) => [key, encoded(value)]));

/** A value that may be a whole object, such as a pasted model. @param {string | undefined} text */
function decoded(text) {
  try {
    return text?.startsWith("{") ? (attached(text) ?? JSON.parse(text)) : text;
  } catch {
    return text; // Python says what is wrong with it
  }
}

/** These keys of the state, as a question holds them. @param {string[]} keys */
export function valuesOf(keys) {
  return Object.fromEntries(keys.map((key) => [key, decoded(state[key])]));
}

/** `Machines` in scene.py. */
export const machines = () => valuesOf(["hardware", "chips", "seq_len", "profile", ...CLUSTER_KEYS]);

/** `Scene` in scene.py. */
export const scene = () => ({ ...machines(), ...valuesOf(["model", "batch"]) });

/** A view's own keys: "why.dp" is `dp` in `section("why")`. @param {string} name @returns {Record<string, any>} */
export function section(name) {
  const own = Object.entries(state).filter(([key]) => key.startsWith(`${name}.`));
  return Object.fromEntries(own.map(([key, value]) => [key.slice(name.length + 1), decoded(value)]));
}

readLink();
if (!linkProblem) writeLink();
for (const ending of ["pointerup", "focusout", "beforeunload"])
  window.addEventListener(ending, () => urlTimer && writeLink());
window.addEventListener("popstate", () => {
  clearTimeout(urlTimer);
  urlTimer = 0;
  lastGesture = undefined;
  lastEdited = "";
  readLink();
  announce();
});
