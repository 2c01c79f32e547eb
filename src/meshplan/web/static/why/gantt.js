/** Three pipeline schedules on one time axis, as the simulator runs them. */

import { fill, h, svg } from "../shell/dom.js";
import { Question } from "../shell/question.js";
import { currentAnswer, redrawn } from "./answer.js";
import { player } from "./player.js";
import { legend, panel } from "./prose.js";

/**
 * @typedef {[stage: number, kind: "F" | "B" | "W", microbatch: number, start: number, end: number]} Event
 * @typedef {{ slots: number, stages: number, bubble: string, in_flight: number, events: Event[] }} Gantt
 */

/** @type {Record<string, string>} */
const TITLES = { gpipe: "GPipe", "1f1b": "1F1B", "zero-bubble": "Deferred weight gradients" };
const TONES = { F: "compute", B: "stages", W: "optimizer" };
const SECONDS = 7;

/** @param {Gantt} gantt @param {number} slot Pixels. */
function drawing({ slots, stages, events }, slot) {
  const row = Math.max(Math.min(20, 112 / stages), 3);
  const [seam, rowSeam] = [slot > 5 ? 1 : 0, row > 5 ? 1.5 : 0];
  const boxes = (/** @type {string} */ wanted) =>
    events
      .filter(([, kind]) => kind === wanted)
      .map(
        ([stage, , , start, end]) =>
          `M${start * slot} ${stage * row}H${end * slot - seam}v${row - rowSeam}H${start * slot}Z`,
      )
      .join("");
  const numbered = slot >= 13 && row >= 13;
  return svg(
    "svg",
    { width: slots * slot, height: stages * row },
    svg("rect", { class: "idle", width: slots * slot - seam, height: stages * row - rowSeam }),
    svg(
      "g",
      { class: "work" },
      Object.entries(TONES).map(([kind, tone]) => svg("path", { class: tone, d: boxes(kind) })),
      numbered &&
        events.map(([stage, , microbatch, start, end]) =>
          svg("text", { x: ((start + end) * slot - seam) / 2, y: (stage + 0.5) * row + 3 }, microbatch + 1),
        ),
    ),
  );
}

export function ganttFigure() {
  const charts = h("div", { class: "gantts stack" });
  const problem = h("p", { class: "muted", hidden: true });
  /** @type {Record<string, Gantt>} */
  let schedules = {};
  const reveal = () => charts.style.setProperty("--played", `${controls.progress * charts.clientWidth}px`);
  const controls = player("Time in the step", 1, () => SECONDS, reveal);

  const redraw = redrawn(charts, (width) => {
    const longest = Math.max(...Object.values(schedules).map(({ slots }) => slots));
    const rows = Object.entries(schedules).map(([name, gantt]) =>
      h(
        "div",
        { "data-schedule": name },
        h(
          "p",
          {},
          h("b", {}, TITLES[name]),
          h("span", { class: "muted" }, `${gantt.bubble} idle · holds ${gantt.in_flight} at once`),
        ),
        h(
          "div",
          { class: "drawing", role: "img", "aria-label": `${TITLES[name]}: ${gantt.slots} slots` },
          drawing(gantt, width / longest),
        ),
      ),
    );
    fill(charts, rows);
    reveal();
  });

  const show = (/** @type {Record<string, Gantt>} */ answer, message = "") => {
    schedules = answer;
    problem.hidden = !(problem.textContent = message);
    redraw();
  };
  const figure = panel(
    "One step: a row to a stage, time to the right",
    null,
    charts,
    problem,
    controls.element,
    legend(
      ["compute", "forward"],
      ["stages", "backward"],
      ["optimizer", "weight gradient, deferred"],
      ["idle", "idle"],
    ),
  );
  new Question({
    view: "why",
    route: "why/pipeline",
    body() {
      const inputs = currentAnswer()?.inputs;
      return inputs && { pp: inputs.pp, microbatches: inputs.microbatches };
    },
    show,
    refused: (message) => show({}, message),
    regions: [charts, problem],
    whenInSight: figure,
  });
  return figure;
}
