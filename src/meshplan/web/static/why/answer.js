/** Python's answer (`Answer` in why.py), and the parts of the page that follow it. */

import { DEFAULTS } from "../shell/defaults.js";
import { busy } from "../shell/dom.js";
import { clear, report, showProblems } from "../shell/problems.js";
import { call } from "../shell/python.js";
import { Question, reviseAll } from "../shell/question.js";
import { markStale } from "../shell/stale.js";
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
 * @property {{ tp: number, ratio: string, compute_bound: boolean, spans_domains: boolean, divides_chips: boolean }[]} ladder
 * @property {Record<string, Record<string, string>>} shapes
 * @property {Record<string, { right: boolean, comment: string }>} marks
 *
 * @typedef {{ values?: string[], formulas?: string[], charts?: string[] }} Needs
 * @typedef {{ element: Element, needs: Needs, render: (answer: Answer) => void, isDrawn?: boolean }} Follower
 */

const KINDS = /** @type {const} */ (["values", "formulas", "charts"]);
/** While inputs change, only what is in sight is asked for and drawn. The rest follows after this pause. */
const CATCH_UP_MS = 200;
const PATIENCE_MS = 1000; // these answers are quick, and each one keeps a drag moving

/** @type {Set<Follower>} */
const followers = new Set();
/** @type {Set<Element>} */
const outOfSight = new Set();
/** Passages that still show an older answer. @type {Set<HTMLElement>} */
const behind = new Set();
/** @type {Question<Answer> | undefined} */
let asked;
let hasAnswered = false;
/** The question that the whole page is to be brought up to. */
let wholeFor = "";
let catchUp = 0;

/** The answer to the present state, if it has come. */
export const currentAnswer = () => asked?.answer;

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

const whyBody = () => ({ ...scene(), ...section("why") });

/** @param {Follower[]} those */
function needsOf(those) {
  return Object.fromEntries(
    KINDS.map((kind) => [kind, [...new Set(those.flatMap((each) => each.needs[kind] ?? []))]]),
  );
}

function presentNeeds() {
  if (!hasAnswered) wholeFor = JSON.stringify(whyBody());
  const whole = wholeFor === JSON.stringify(whyBody());
  return needsOf([...followers].filter((each) => whole || inSight(each)));
}

/** @param {Follower} follower @param {Answer} answer */
function draw(follower, answer) {
  follower.isDrawn = true;
  follower.render(answer);
}

/** @param {Answer} answer */
function render(answer) {
  hasAnswered = true;
  const whole = [...followers].every((each) => served(each, answer));
  const before = [...behind];
  behind.clear();
  for (const each of followers) {
    const beat = each.element.closest(".beat");
    if (whole || (served(each, answer) && inSight(each))) draw(each, answer);
    else if (beat instanceof HTMLElement) behind.add(beat);
  }
  for (const beat of [...before, ...behind]) markIfBehind(beat);
  return whole;
}

/** @param {HTMLElement} beat */
function markIfBehind(beat) {
  markStale(beat, behind.has(beat) && !outOfSight.has(beat) ? "Updating…" : "");
}

/** @param {Answer} answer */
function show(answer) {
  if (!render(answer)) catchUpSoon();
  const [key, message] = Object.entries(answer.clamped)[0] ?? [];
  if (message) report(followers, { view: "why", message, field: `why.${key}` });
  else clear(followers);
}

function catchUpSoon() {
  if (catchUp) clearTimeout(catchUp);
  else busy(1);
  catchUp = window.setTimeout(() => {
    catchUp = 0;
    wholeFor = JSON.stringify(whyBody());
    reviseAll();
    busy(-1);
  }, CATCH_UP_MS);
}

/** New followers have come. Once they are on the page, draw those that the answer serves, and ask for the rest. */
export function refresh() {
  queueMicrotask(() => {
    const answer = currentAnswer();
    for (const each of followers) if (answer && !each.isDrawn && served(each, answer)) draw(each, answer);
    reviseAll();
  });
}

/** The fields stand in the text, so a link with a bad value gets the default text, dimmed, to mend it in. */
async function showDefaults() {
  const body = { ...DEFAULTS, view: undefined, ...needsOf([...followers]) };
  const answer = await call("why", body).catch(() => undefined);
  if (answer && !hasAnswered) render(answer);
  showProblems();
}

/** @param {HTMLElement} root */
export function startAsking(root) {
  asked = new Question({
    view: "why",
    route: "why",
    body: whyBody,
    extras: presentNeeds,
    show,
    onRefusal: () => (clear(followers), hasAnswered || showDefaults()),
    regions: [root],
    patience: PATIENCE_MS,
  });
}

/** @param {Element} root */
export function trackSight(root) {
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      outOfSight[isIntersecting ? "delete" : "add"](target);
      if (target instanceof HTMLElement) markIfBehind(target);
    }
  });
  for (const beat of root.querySelectorAll(".beat")) observer.observe(beat);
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
