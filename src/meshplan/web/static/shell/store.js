/**
 * The page's one state: strings by key, kept in the URL's fragment.
 * Links are a stored format. A key is never given a new meaning without a new version.
 */

/** @typedef {Readonly<Record<string, string>>} State */

const VERSION = "1";

/** These are written into every link, so that it does not depend on the defaults of the day. */
export const DEFAULTS = Object.freeze({
  view: "plan",
  model: "llama-3-70b",
  hardware: "h100",
  chips: "512",
  seq_len: "8192",
  batch: "512",
});
const KEPT_BY_RESET = ["view", "model", "hardware", "profile", "why.mode"];
const URL_DELAY_MS = 300; // a new URL costs a browser a whole frame, so it waits for a gesture to rest

/** @type {Set<(state: State) => void>} */
const listeners = new Set();
/** @type {State} */
let state = DEFAULTS;
/** @type {unknown} */
let lastGesture;
let urlTimer = 0;
/** Values too long for a link, by the text that stands for them. @type {Map<string, object>} */
const whole = new Map();

/** The key that the user last changed, if it was only one. */
export let lastEdited = "";

/** Why the link could not be opened, if it could not. */
export let linkProblem = "";

function readLink() {
  const { v = VERSION, ...given } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  linkProblem =
    v === VERSION
      ? ""
      : `This link is of version ${v.slice(0, 20)}, so the defaults are shown. Upgrade meshplan to open it.`;
  state = { ...DEFAULTS, ...(linkProblem ? {} : given) };
}

/** The link to the present state, with any changes. @param {State} changes */
export function link(changes = {}) {
  return `${location.origin}/#${new URLSearchParams({ v: VERSION, ...state, ...changes })}`;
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
  const entries = Object.entries({ ...state, ...changes }).filter(
    ([, value]) => value !== null && value !== "",
  );
  /** @type {State} */
  const next = { ...DEFAULTS, ...Object.fromEntries(entries.map(([key, value]) => [key, String(value)])) };
  if (Object.keys(changes).every((key) => next[key] === state[key])) return;
  if (gesture && gesture === lastGesture) {
    state = next;
    clearTimeout(urlTimer);
    urlTimer = window.setTimeout(writeLink, URL_DELAY_MS);
  } else {
    if (urlTimer) writeLink();
    state = next;
    history.pushState(null, "", link());
  }
  lastGesture = gesture;
  lastEdited = Object.keys(changes).length === 1 ? Object.keys(changes).join() : "";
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
  return () => listeners.delete(listener);
}

function announce() {
  for (const listener of [...listeners]) listener(state);
}

/**
 * A value as the state holds it. A law's bootstrap resamples stay out of links, and last as long as the page.
 * @param {string | object} value
 */
export function encoded(value) {
  if (typeof value === "string") return value;
  const text = JSON.stringify({ ...value, resamples: undefined });
  whole.set(text, value);
  return text;
}

/** A value that may be a whole object, such as a pasted model. @param {string | undefined} text */
export function decoded(text) {
  try {
    return text?.startsWith("{") ? (whole.get(text) ?? JSON.parse(text)) : text;
  } catch {
    return text; // the server says what is wrong with it
  }
}

/** What every request starts from: `Scene` in scene.py. */
export function scene() {
  const { model, hardware, chips, seq_len, batch, profile } = state;
  return {
    model: decoded(model),
    hardware: decoded(hardware),
    chips,
    seq_len,
    batch,
    profile: decoded(profile),
  };
}

/** A view's own keys: "why.dp" is `dp` in `section("why")`. @param {string} name */
export function section(name) {
  const own = Object.entries(state).filter(([key]) => key.startsWith(`${name}.`));
  return Object.fromEntries(own.map(([key, value]) => [key.slice(name.length + 1), value]));
}

readLink();
if (!linkProblem) writeLink();
window.addEventListener("pointerup", () => urlTimer && writeLink());
window.addEventListener("popstate", () => {
  clearTimeout(urlTimer);
  urlTimer = 0;
  lastGesture = undefined;
  lastEdited = "";
  readLink();
  announce();
});
