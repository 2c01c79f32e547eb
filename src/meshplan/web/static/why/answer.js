/** The server's answer (`Answer` in why.py), and the parts of the page that follow it. */

import { busy, live } from "../shell/api.js";
import { report } from "../shell/problems.js";
import { scene, section } from "../shell/store.js";

/**
 * @typedef {{ text: string, mathml: string }} Forms
 * @typedef {object} Explanation
 * @property {string} key
 * @property {string} meaning
 * @property {string} shown
 * @property {Forms} symbol
 * @property {Forms | null} symbolic
 * @property {Forms | null} substituted
 * @property {string[]} conditions
 * @property {{ key: string, symbol: string, meaning: string, shown: string }[]} terms
 *
 * @typedef {object} Curves
 * @property {number[]} x
 * @property {Record<string, (number | null)[]>} lines
 * @property {number} at
 * @property {Record<string, number | null>} here
 * @property {[x: number, input: number][]} stops
 * @property {Record<string, number>} marks
 *
 * @typedef {object} Answer
 * @property {string} model
 * @property {string} hardware
 * @property {boolean} torus
 * @property {Record<string, string>} words
 * @property {string[]} notes
 * @property {string} rule_of_thumb
 * @property {Record<string, number>} inputs
 * @property {Record<string, number>} most
 * @property {Record<string, string>} clamped
 * @property {Record<string, [value: number | null, text: string]>} values
 * @property {Record<string, Explanation>} formulas
 * @property {Record<string, Curves>} charts
 * @property {{ tp: number, ratio: string, compute_bound: boolean, spans_domains: boolean }[]} ladder
 * @property {Record<string, Record<string, string>>} shapes
 * @property {Record<string, { right: boolean, comment: string }>} marks
 *
 * @typedef {{ values?: string[], formulas?: string[], charts?: string[] }} Needs
 * @typedef {{ element: Element, needs: Needs, render: (answer: Answer) => void }} Follower
 */

const KINDS = /** @type {const} */ (["values", "formulas", "charts"]);
/** While inputs change, only what is in sight is asked for and drawn. The rest follows after this pause. */
const CATCH_UP_MS = 200;

/** @type {Set<Follower>} */
const followers = new Set();
/** @type {Set<Element>} */
const outOfSight = new Set();
/** @type {Answer | undefined} */
let newest;
let catchUp = 0;

/**
 * Call `render` with each answer that holds what it needs.
 * @template {Element} T
 * @param {T} element @param {Needs} needs @param {(answer: Answer) => void} render
 */
export function follow(element, needs, render) {
  followers.add({ element, needs, render });
  return element;
}

/** @param {Element} element */
export function unfollow(element) {
  for (const each of followers) if (each.element === element) followers.delete(each);
}

/** @param {{ element: Element }} follower */
export function inSight({ element }) {
  const beat = element.closest(".beat");
  return !beat || !outOfSight.has(beat);
}

/** @param {Follower} follower @param {Answer} answer */
const served = ({ needs }, answer) =>
  KINDS.every((kind) => (needs[kind] ?? []).every((key) => key in answer[kind]));

/** @param {Answer} answer */
function show(answer) {
  newest = answer;
  const ready = [...followers].filter((each) => served(each, answer));
  const whole = ready.length === followers.size;
  for (const each of ready) if (whole || inSight(each)) each.render(answer);
  if (!whole) catchUpSoon();
  const [key, message] = Object.entries(answer.clamped)[0] ?? [];
  if (message) report("why", message, `why.${key}`);
}

const ask = live("why", "/page/why", show);

/** @param {Follower[]} those */
function askFor(those) {
  const needs = KINDS.map((kind) => [kind, [...new Set(those.flatMap((each) => each.needs[kind] ?? []))]]);
  if (ask({ ...scene(), ...section("why"), ...Object.fromEntries(needs) })) cancelCatchUp();
}

function cancelCatchUp() {
  if (catchUp) busy(-1);
  clearTimeout(catchUp);
  catchUp = 0;
}

function catchUpSoon() {
  busy(1);
  cancelCatchUp();
  catchUp = window.setTimeout(() => {
    askFor([...followers]);
    cancelCatchUp();
  }, CATCH_UP_MS);
}

/** Ask again, since the state has changed or a new follower has come. */
export function refresh() {
  askFor([...followers].filter((each) => !newest || inSight(each)));
}

/** @param {Element} root */
export function trackSight(root) {
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) outOfSight[isIntersecting ? "delete" : "add"](target);
  });
  for (const beat of root.querySelectorAll(".beat")) observer.observe(beat);
}

/**
 * For work that has its own route: it is done with the newest answer, but only once the element is near.
 * @template {Element} T @param {T} element @param {(answer: Answer) => void} work
 */
export function whenNear(element, work) {
  let near = false;
  new IntersectionObserver(
    (entries) => {
      near = entries.at(-1)?.isIntersecting ?? false;
      if (near && newest) work(newest);
    },
    { rootMargin: "600px" },
  ).observe(element);
  return follow(element, {}, (answer) => near && work(answer));
}

/**
 * A drawing at its real size in pixels, so that its type is as large on a phone as on a desk.
 * @template {HTMLElement} T @param {T} element @param {(width: number) => void} draw
 */
export function redrawn(element, draw) {
  let width = 0;
  new ResizeObserver(([entry]) => {
    const now = Math.floor(entry.contentRect.width);
    if (now && now !== width) requestAnimationFrame(() => draw(width));
    width = now || width;
  }).observe(element);
  return () => width && draw(width);
}
