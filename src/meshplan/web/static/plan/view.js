/** Plan: the ranked layouts, and all about the chosen one. */

import { FILE_KEYS, TERMS_KEYS } from "../shell/defaults.js";
import { fill, h } from "../shell/dom.js";
import { card, listItems } from "../shell/parts.js";
import { Question } from "../shell/question.js";
import { current, scene, section, set, valuesOf } from "../shell/store.js";
import { editor, held } from "./editor.js";
import { exporter } from "./export.js";
import { diagnosis, launchCheck } from "./launch.js";
import { ranking } from "./ranking.js";
import { summary } from "./summary.js";

/** @typedef {Question<Answer>} PlanQuestion */
/** @typedef {import("../shell/parts.js").Content} Content */
/** @typedef {import("./editor.js").Pins} Pins */
/**
 * @typedef {object} Answer As in web/plan.py.
 * @property {string} title
 * @property {string} subtitle
 * @property {string} verdict
 * @property {string} brief
 * @property {Pins} recipe
 * @property {number} tokens
 * @property {import("../shell/parts.js").Fact[]} facts
 * @property {string} why
 * @property {boolean} is_blocked
 * @property {{ text: string, figures: string, state: Record<string, unknown> | null }[]} offers
 * @property {string} searched
 * @property {import("../shell/parts.js").Table} ranking
 * @property {Record<string, string>} key
 * @property {Pins[]} pins
 * @property {string[]} verdicts
 * @property {number} pick
 * @property {{ model: { moe?: object } }} job
 * @property {Record<string, Content>} charts
 * @property {{ text: string, url: string }[]} nearest
 * @property {string[]} notes
 * @property {Content | null} versus
 */

const NOT_ASKED = Object.fromEntries(
  ["plan.export", ...FILE_KEYS].map((key) => [key.replace("plan.", ""), undefined]),
);
const NOT_SEARCHED = {
  tokens: undefined,
  price: undefined,
  pick: undefined,
  undecided: undefined,
  chosen: undefined,
  versus: undefined,
};

/** `Question` in plan_question.py. */
const planBody = () => ({ ...scene(), ...valuesOf(TERMS_KEYS), ...section("plan"), ...NOT_ASKED });

/** `Search` in plan_question.py. */
const searchBody = () => ({ ...planBody(), ...NOT_SEARCHED });

/**
 * A card whose figure has a question of its own.
 * @param {string} title @param {string} route @param {() => object | undefined} body
 * @param {(customdata: any, answer: any) => void} [onpick]
 */
function slowChart(title, route, body, onpick) {
  const element = card(title, onpick && ((point) => asked.answer && onpick(point, asked.answer)));
  /** @type {Question<{ chart: Content }>} */
  const asked = new Question({
    view: "plan",
    route,
    body,
    show: ({ chart }) => element.show(chart),
    refused: (caption) => element.show({ caption }),
    regions: [element],
    whenInSight: element,
  });
  return element;
}

function evidence() {
  const element = card("Nearest published runs");
  const [runs, notes] = [h("ul", { class: "runs" }), h("ul", { class: "notes" })];
  element.body.append(runs, h("h3", {}, "Assumptions and notes"), notes);
  return {
    element,
    show(/** @type {Answer} */ answer) {
      const isNear = answer.nearest.length > 0;
      element.show({
        caption: isNear ? "Measured on clusters like this one." : "No published run is near this one.",
      });
      fill(
        runs,
        answer.nearest.map(({ text, url }) =>
          h("li", {}, h("a", { href: url, target: "_blank", rel: "noreferrer" }, text)),
        ),
      );
      fill(notes, listItems(answer.notes));
    },
  };
}

function comparison() {
  const element = Object.assign(card("Side by side"), { hidden: true });
  element.tools.append(h("button", { type: "button", onclick: () => set({ "plan.versus": null }) }, "Close"));
  let isFirst = true;
  return {
    element,
    show(/** @type {Answer} */ { versus }) {
      const opened = !isFirst && versus && element.hidden;
      isFirst = false;
      element.hidden = !versus;
      element.show(versus ?? {});
      if (opened) element.scrollIntoView({ block: "nearest" });
    },
  };
}

/** @param {Record<string, HTMLElement>} areas */
function placed(areas) {
  for (const [name, element] of Object.entries(areas)) element.classList.add(`at-${name}`);
  return Object.values(areas);
}

/** @param {HTMLElement} root */
export function mount(root) {
  const charts = {
    breakdown: card("Where a step goes"),
    memory: card("Memory by stage"),
    ranks: card("Ranks on nodes"),
  };
  /** @type {HTMLElement[]} */
  const regions = Object.values(charts);
  /** @type {PlanQuestion} */
  const asked = new Question({
    view: "plan",
    route: "plan",
    body: planBody,
    regions,
    show(answer) {
      root.classList.remove("unanswered");
      for (const part of [top, ranked, edits, versus, nearest]) part.show(answer);
      for (const [name, element] of Object.entries(charts)) element.show(answer.charts[name]);
    },
  });
  const [top, ranked, edits, versus, nearest] = [
    summary(asked),
    ranking(asked),
    editor(asked),
    comparison(),
    evidence(),
  ];
  regions.push(...top.results, ranked.element, ranked.key, ...edits.results, versus.element, nearest.element);

  const chosenJob = () => asked.answer && { job: asked.answer.job, ...valuesOf(["profile"]) };
  const pinnedTrainer = () =>
    Object.fromEntries(current()["plan.trainer"] ? [["trainer", current()["plan.trainer"]]] : []);
  const areas = {
    ranking: ranked.element,
    breakdown: charts.breakdown,
    key: ranked.key,
    editor: edits.element,
    versus: versus.element,
    memory: charts.memory,
    timeline: slowChart("Pipeline timeline", "plan/timeline", chosenJob),
    ranks: charts.ranks,
    cloud: slowChart(
      "Speed against memory",
      "plan/cloud",
      () => asked.answer && { job: asked.answer.job, search: searchBody() },
      (index, { pins }) => index in pins && edits.pin(held(pins[index])),
    ),
    scaling: slowChart(
      "Scaling with chips",
      "plan/scaling",
      () => asked.answer && searchBody(),
      (chips) => chips && edits.pin(pinnedTrainer(), { chips, "plan.chosen": null }),
    ),
    nearest: nearest.element,
    launch: exporter(chosenJob),
  };
  root.classList.add("unanswered");
  fill(root, top.element, diagnosis(chosenJob), launchCheck(), h("div", { class: "grid" }, placed(areas)));
}
