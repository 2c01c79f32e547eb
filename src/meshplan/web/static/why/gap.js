/** A waterfall from the roofline's step to the full estimate of the same layout. */

import { fill, h } from "../shell/dom.js";
import { Question } from "../shell/question.js";
import { scene, section } from "../shell/store.js";
import { currentAnswer } from "./answer.js";
import { facts, panel } from "./prose.js";

/**
 * @typedef {object} Gap
 * @property {string[]} notes
 * @property {boolean} fits
 * @property {string} ideal
 * @property {string} estimate
 * @property {string} interval
 * @property {string} factor
 * @property {string} mfu
 * @property {[key: string, seconds: number, text: string][]} rows
 */

/** @type {Record<string, [label: string, tone: string]>} */
const ROWS = {
  ideal_math: ["Two matmuls a layer", "compute"],
  ideal_wait: ["Waiting for links", "waiting"],
  other_matmuls: ["Gate, attention and head matmuls", "compute"],
  matmul_speed: ["Matmuls at their real speed", "compute"],
  attention: ["Attention itself", "optimizer"],
  memory_bound: ["Norms, activations and loss", "optimizer"],
  recompute: ["Recomputation, to fit", "stages"],
  launch: ["Kernel launches", "capacity"],
  optimizer: ["The optimizer", "capacity"],
  offload: ["Copies to and from the host", "capacity"],
  stragglers: ["Waiting for slow chips", "capacity"],
  traffic: ["Traffic as it really overlaps", "activations"],
};

/** @param {Gap} gap */
function waterfall({ rows, ideal, estimate }) {
  let reached = 0;
  const spans = rows.map(([, seconds]) => [reached, (reached += seconds)]);
  const full = Math.max(...spans.flat());
  const lane = (
    /** @type {string} */ label,
    /** @type {string} */ tone,
    /** @type {number[]} */ ends,
    /** @type {string} */ text,
  ) => {
    const [from, to] = [Math.min(...ends), Math.max(...ends)].map((end) => (100 * end) / full);
    const bar = h("i", { class: tone, style: `margin-left:${from}%;width:${to - from}%` });
    return h(
      "div",
      { class: tone === "total" ? "lane sum" : "lane" },
      h("span", {}, label),
      h("div", { class: "track" }, bar),
      h("span", {}, text),
    );
  };
  const lanes = rows.map(([key, seconds, text], index) => {
    const [label, tone] = ROWS[key] ?? [key, "capacity"];
    return lane(label, tone, spans[index], index ? `${seconds < 0 ? "−" : "+"} ${text}` : text);
  });
  const idealRows = rows.filter(([key]) => key.startsWith("ideal_")).length;
  lanes.splice(idealRows, 0, lane("Roofline", "total", [0, spans[idealRows - 1][1]], ideal));
  return h(
    "div",
    { class: "lanes waterfall" },
    lanes,
    lane("Full estimate", "total", [0, reached], estimate),
  );
}

export function gapFigure() {
  const body = h("div", { class: "stack gap" });

  /** @param {Gap} gap */
  function show(gap) {
    fill(
      body,
      facts(
        ["Roofline", gap.ideal],
        ["Full estimate", gap.estimate, `80% interval ${gap.interval}`],
        ["Gap", gap.factor, `${gap.mfu} MFU`],
      ),
      waterfall(gap),
      h(
        "p",
        { class: "muted" },
        !gap.fits && [h("span", { class: "badge bad" }, "does not fit in memory"), " "],
        gap.notes.join(" "),
      ),
    );
  }

  const figure = panel("One step, from ideal to real", null, body);
  const edits = () => Object.entries(section("why")).filter(([key]) => !key.startsWith("guess_"));
  new Question({
    view: "why",
    route: "why/gap",
    body: () => currentAnswer() && { ...scene(), ...Object.fromEntries(edits()) },
    show,
    refused: (message) =>
      fill(
        body,
        h("p", { class: "refusal", role: "status" }, `A real trainer cannot run this layout: ${message}`),
      ),
    regions: [body],
    whenInSight: figure,
  });
  return figure;
}
