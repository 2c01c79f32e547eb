/** Slow parts are asked for only once they are in sight and the input has come to rest. */

import { busy, live } from "../shell/api.js";

const REST_MS = 250;

/** @type {(() => void)[]} */
const interruptions = [];

/** Drop all slow work, which a new question has made useless. */
export function interrupt() {
  for (const each of interruptions) each();
}

/**
 * @template T
 * @param {HTMLElement} element Dimmed while what it shows is out of date.
 * @param {string} path @param {(answer: T) => void} show @param {(message: string) => void} refused
 * @returns {(body: unknown) => void}
 */
export function patient(element, path, show, refused) {
  /** @type {unknown} */
  let wanted;
  let asked = "";
  let answered = "";
  let inSight = false;
  let timer = 0;
  const dim = () => element.classList.toggle("stale", JSON.stringify(wanted) !== answered);
  const done = () => {
    answered = asked;
    dim();
  };
  const ask = live(
    "plan",
    path,
    (/** @type {T} */ answer) => (show(answer), done()),
    ({ message }) => (refused(message), done()),
  );

  function hold() {
    if (timer) busy(-1);
    clearTimeout(timer);
    timer = 0;
  }

  function schedule() {
    hold();
    if (!inSight || !wanted || JSON.stringify(wanted) === asked) return;
    busy(1);
    timer = window.setTimeout(() => {
      asked = JSON.stringify(wanted);
      ask(wanted);
      hold();
    }, REST_MS);
  }

  const sight = new IntersectionObserver((entries) => {
    inSight = entries.at(-1)?.isIntersecting ?? false;
    schedule();
  });
  sight.observe(element);
  interruptions.push(() => {
    hold();
    ask.cancel();
    wanted = undefined;
    asked = answered;
  });
  return (body) => {
    wanted = body;
    dim();
    schedule();
  };
}
