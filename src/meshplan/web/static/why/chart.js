/** The server's curves on logarithmic axes, with a marker that sets an input. */

import { assign, fill, h, svg } from "../shell/dom.js";
import { set } from "../shell/store.js";
import { follow, redrawn } from "./answer.js";

/** @typedef {import("./answer.js").Answer} Answer */
/** @typedef {import("./answer.js").Curves} Curves */
/**
 * @typedef {object} Look
 * @property {"time" | "ratio" | "share"} unit
 * @property {Record<string, string>} lines Each line's classes, in the order of drawing.
 * @property {Record<string, string>} marks Labels of the upright rules.
 * @property {string} xTitle
 * @property {2 | 10} base Of the ticks along x.
 * @property {string} [ceiling] The line above which communication is too slow.
 */

const HEIGHT = 290;
const MARGIN = { left: 52, right: 14, top: 30, bottom: 42 };
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const tidy = (/** @type {number} */ number) => Number(number.toPrecision(3));
const short = (/** @type {number} */ number) =>
  number < 1e4 ? tidy(number).toLocaleString("en") : compact.format(number).replace("K", "k");

const TICK_TEXT = {
  ratio: (/** @type {number} */ ratio) => `${short(ratio)}×`,
  share: (/** @type {number} */ share) => `${tidy(share * 100)}%`,
  time: (/** @type {number} */ time) =>
    time >= 1 ? `${short(time)} s` : time >= 1e-3 ? `${tidy(time * 1e3)} ms` : `${tidy(time * 1e6)} µs`,
};

/** @param {number} low @param {number} high @param {number} from @param {number} to */
const logScale = (low, high, from, to) => (/** @type {number} */ value) =>
  from + ((to - from) * Math.log(value / low)) / Math.log(high / low);

/** @param {number} low @param {number} high @param {number} base @param {number} most */
function ticks(low, high, base, most) {
  const first = Math.ceil(Math.log(low) / Math.log(base) - 1e-6);
  const count = Math.floor(Math.log(high) / Math.log(base) + 1e-6) - first + 1;
  const every = Math.ceil(count / most);
  return Array.from({ length: count }, (_, index) => first + index)
    .filter((power) => power % every === 0)
    .map((power) => base ** power);
}

/** @param {Curves} curves @param {Look} look @returns {[number, number]} */
function range(curves, { unit, lines }) {
  const values = Object.keys(lines).flatMap((name) => curves.lines[name].filter((each) => each !== null));
  if (unit === "ratio") values.push(1);
  return [10 ** Math.floor(Math.log10(Math.min(...values) / 1.2)), Math.max(...values) * 1.6];
}

/** @param {Curves} curves @param {Look} look @param {number} width */
function drawing(curves, look, width) {
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const [first, last] = [curves.x[0], curves.x[curves.x.length - 1]];
  const [low, high] = range(curves, look);
  const x = logScale(first, last, left, right);
  const y = logScale(low, high, bottom, top);
  const path = (/** @type {(number | null)[]} */ line) =>
    line
      .map((value, index) =>
        value ? `${line[index - 1] ? "L" : "M"}${x(curves.x[index]).toFixed(1)} ${y(value).toFixed(1)}` : "",
      )
      .join("");
  const ceiling = look.unit === "ratio" ? curves.x.map(() => 1) : look.ceiling && curves.lines[look.ceiling];
  const slowSide = look.unit === "ratio" ? bottom : top;
  const marks = Object.entries(look.marks)
    .filter(([name]) => curves.marks[name] >= first && curves.marks[name] <= last)
    .sort(([one], [other]) => curves.marks[one] - curves.marks[other]);
  const at = x(curves.at);
  const picture = svg(
    "svg",
    { width, height: HEIGHT, "aria-hidden": "true" },
    ceiling && svg("path", { class: "slow", d: `${path(ceiling)}V${slowSide}H${left}Z` }),
    ticks(low, high, 10, 6).map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { class: "end", x: left - 8, y: y(tick) + 4 }, TICK_TEXT[look.unit](tick)),
    ]),
    ticks(first, last, look.base, (right - left) / 44).map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 }),
      svg("text", { x: x(tick), y: bottom + 17 }, look.base === 2 && tick < 1e4 ? tick : short(tick)),
    ]),
    svg("line", { class: "axis", x1: left, x2: right, y1: bottom, y2: bottom }),
    svg("text", { x: (left + right) / 2, y: HEIGHT - 5 }, look.xTitle),
    Object.entries(look.lines).map(([name, tone]) =>
      svg("path", { class: `line ${tone}`, d: path(curves.lines[name]) }),
    ),
    svg("line", { class: "marker", x1: at, x2: at, y1: top - 8, y2: bottom }),
    marks.map(([name, label], index) => {
      const rule = x(curves.marks[name]);
      const leftward = marks.length > 1 && index === 0 ? rule > left + 90 : rule > right - 110;
      const place = { x: rule + (leftward ? -6 : 6), y: bottom - 8 - 15 * index };
      return [
        svg("line", { class: "rule", x1: rule, x2: rule, y1: top, y2: bottom }),
        svg("text", { class: leftward ? "note end" : "note start", ...place }, label),
      ];
    }),
    Object.entries(look.lines).map(([name, tone]) => {
      const here = curves.here[name];
      return here !== null && svg("circle", { class: `dot ${tone}`, cx: at, cy: y(here), r: 5 });
    }),
    svg(
      "g",
      { class: "handle", transform: `translate(${Math.min(at, width - 36)} 2)` },
      svg("rect", { x: -35, width: 70, height: 21, rx: 10.5 }),
      svg(
        "text",
        { y: 14.5 },
        `‹ ${curves.at < 1e4 ? Math.round(curves.at).toLocaleString("en") : short(curves.at)} ›`,
      ),
    ),
  );
  return { picture, x };
}

/**
 * @param {string} name The curves to ask for.
 * @param {string} key The key of the state that the marker sets.
 * @param {string} label @param {(answer: Answer) => Look} look
 */
export function chart(name, key, label, look) {
  const element = h("div", {
    class: "chart",
    role: "slider",
    tabindex: 0,
    "aria-label": label,
    "data-chart": name,
  });
  element.style.height = `${HEIGHT}px`;
  /** @type {Answer | undefined} */
  let answer;
  /** @type {{ place: number, x: number, input: number }[]} */
  let stops = [];

  const redraw = redrawn(element, (width) => {
    if (!answer) return;
    const curves = answer.charts[name];
    const { picture, x } = drawing(curves, look(answer), width);
    stops = curves.stops.map(([at, input]) => ({ place: x(at), x: at, input }));
    assign(fill(element, picture), {
      "aria-valuenow": curves.at,
      "aria-valuemin": curves.x[0],
      "aria-valuemax": curves.x.at(-1),
    });
  });

  element.onpointerdown = (press) => {
    if (press.button || !stops.length) return;
    const [gesture, held, { left }] = [{}, stops, element.getBoundingClientRect()];
    const move = (/** @type {PointerEvent} */ { clientX }) => {
      const distance = (/** @type {{ place: number }} */ { place }) => Math.abs(left + place - clientX);
      set(
        { [key]: held.reduce((best, each) => (distance(each) < distance(best) ? each : best)).input },
        gesture,
      );
    };
    element.setPointerCapture(press.pointerId);
    element.onpointermove = element.onpointerup = move;
    element.onlostpointercapture = () => (element.onpointermove = element.onpointerup = null);
    if (press.pointerType !== "touch") move(press); // a finger may only mean to scroll
  };
  element.onkeydown = (event) => {
    const at = answer?.charts[name].at ?? 0;
    const above = stops.find(({ x }) => x > at * 1.001);
    const below = stops.findLast(({ x }) => x < at / 1.001);
    /** @type {Record<string, { input: number } | undefined>} */
    const moves = {
      ArrowRight: above,
      ArrowUp: above,
      ArrowLeft: below,
      ArrowDown: below,
      Home: stops[0],
      End: stops.at(-1),
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    const stop = moves[event.key];
    if (stop) set({ [key]: stop.input });
  };

  follow(element, { charts: [name] }, (newest) => {
    answer = newest;
    redraw();
  });
  return Object.assign(element, { redraw });
}
