/** Plan: the ranked layouts, and all about the chosen one. */

import { choices, live } from "../shell/api.js";
import { field, select } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { numberInput } from "../shell/number.js";
import { card, factList, listItems } from "../shell/parts.js";
import { current, decoded, scene, section, set, watch } from "../shell/store.js";
import { editor, held } from "./editor.js";
import { exporter } from "./export.js";
import { interrupt, patient } from "./patient.js";
import { ranking, verdictClass } from "./ranking.js";

/** @typedef {import("../shell/parts.js").Content} Content */
/** @typedef {import("./editor.js").Pins} Pins */
/**
 * @typedef {object} Answer As in web/plan.py.
 * @property {string} title
 * @property {string} subtitle
 * @property {string} verdict
 * @property {import("../shell/parts.js").Fact[]} facts
 * @property {string} why
 * @property {string[]} fixes
 * @property {string} searched
 * @property {import("../shell/parts.js").Table} ranking
 * @property {Pins[]} pins
 * @property {string[]} verdicts
 * @property {number} pick
 * @property {{ model: { moe?: object } }} job
 * @property {Record<string, Content>} charts
 * @property {{ text: string, url: string }[]} nearest
 * @property {string[]} notes
 * @property {Content | null} versus
 */

/** @param {string[]} precisions */
function terms(precisions) {
  /** @param {string} name @param {string} label @param {Partial<import("../shell/number.js").NumberOptions>} more */
  const number = (name, label, more) =>
    field(label, numberInput({ key: `plan.${name}`, label, scale: "log", placeholder: "as built", ...more }));
  const slices = number("slices", "TPU slices", { scale: "doubling", placeholder: "auto" });
  const perNode = number("chips_per_node", "Chips a node", { scale: "doubling", start: 8 });
  watch((state) => {
    const tpu = state.hardware.startsWith("tpu");
    slices.hidden = !tpu && !state["plan.slices"];
    perNode.hidden = tpu && !state["plan.chips_per_node"];
  });
  return h(
    "div",
    { class: "fields terms" },
    field(
      "Precision",
      select({ key: "plan.precision", label: "Precision", choices: precisions, fallback: "bf16" }),
    ),
    number("tokens", "Tokens to train", { fallback: 1e12, min: 1e6, max: 1e18 }),
    number("price", "$ a chip-hour", { placeholder: "assumed", start: 2.5, min: 0.01, max: 1000 }),
    perNode,
    slices,
    number("scale_out_gbit_per_chip", "Network, Gbit/s", { start: 400, max: 1e5 }),
    number("hbm_gib", "Memory, GiB", { start: 80, max: 1e4 }),
  );
}

/** @param {string[]} precisions */
function summary(precisions) {
  const [title, subtitle, verdict] = [h("h1"), h("p", { class: "muted" }), h("span")];
  const [facts, why, fixes] = [h("dl", { class: "facts" }), h("p"), h("ul")];
  const reasons = h("div", { class: "notice", "aria-live": "polite" }, why, fixes);
  const profile = h(
    "button",
    { type: "button", class: "badge", title: "Remove the profile", onclick: () => set({ profile: null }) },
    "your profile ×",
  );
  watch((state) => (profile.hidden = !state.profile));
  const heading = h("div", {}, h("div", { class: "title" }, title, verdict, profile), subtitle);
  return {
    element: h(
      "section",
      { class: "card summary", "aria-label": "Summary" },
      h("header", {}, heading, terms(precisions)),
      facts,
      reasons,
    ),
    show(/** @type {Answer} */ answer) {
      title.textContent = answer.title;
      subtitle.textContent = answer.subtitle;
      Object.assign(verdict, {
        textContent: answer.verdict,
        className: `badge ${verdictClass(answer.verdict)}`,
      });
      fill(facts, factList(answer.facts));
      why.textContent = answer.why;
      reasons.classList.toggle("bad", answer.fixes.length > 0);
      fill(fixes, listItems(answer.fixes));
    },
  };
}

/** @param {ReturnType<typeof card>} element @param {string} path @param {(answer: any) => void} [also] */
function slowChart(element, path, also) {
  const show = (/** @type {{ chart: Content }} */ answer) => (element.show(answer.chart), also?.(answer));
  return patient(element, path, show, (caption) => element.show({ caption }));
}

/** @param {Record<string, HTMLElement>} areas */
function placed(areas) {
  for (const [name, element] of Object.entries(areas)) element.classList.add(`at-${name}`);
  return Object.values(areas);
}

/** @param {HTMLElement} root */
export async function mount(root) {
  const offered = await choices();
  const [top, ranked, edits, launch] = [
    summary(offered.precisions),
    ranking(),
    editor(offered),
    exporter(offered.exports),
  ];
  /** @type {Pins[]} */
  let cloudPins = [];
  const [breakdown, memory, timeline, ranks, versus, nearest] = [
    "Where a step goes",
    "Memory by stage",
    "Pipeline timeline",
    "Ranks on nodes",
    "Side by side",
    "Nearest published runs",
  ].map((title) => card(title));
  const cloud = card(
    "Speed against memory",
    (index) => index in cloudPins && edits.pin(held(cloudPins[index])),
  );
  const scaling = card("Scaling with chips", (chips) => chips && edits.pin({}, { chips }));
  const [runs, notes] = [h("ul", { class: "runs" }), h("ul", { class: "notes" })];
  nearest.body.append(runs, h("h3", {}, "Assumptions and notes"), notes);
  versus.tools.append(h("button", { type: "button", onclick: () => set({ "plan.versus": null }) }, "Close"));
  versus.hidden = true;
  const askTimeline = slowChart(timeline, "/page/plan/timeline");
  const askCloud = slowChart(cloud, "/page/plan/cloud", ({ pins }) => (cloudPins = pins));
  const askScaling = slowChart(scaling, "/page/plan/scaling");
  const areas = {
    ranking: ranked.element,
    breakdown,
    editor: edits.element,
    versus,
    memory,
    timeline,
    ranks,
    cloud,
    scaling,
    nearest,
    launch: launch.element,
  };
  const grid = h("div", { class: "grid waiting" }, placed(areas));
  fill(root, top.element, grid);

  /** @type {Answer | undefined} */
  let shown;
  const ask = live(
    "plan",
    "/page/plan",
    (/** @type {Answer} */ answer, /** @type {Record<string, unknown>} */ question) => {
      const opened = shown && answer.versus && versus.hidden;
      shown = answer;
      grid.classList.remove("waiting");
      top.show(answer);
      ranked.show(answer);
      edits.show(answer.pins[answer.pick - 1], Boolean(answer.job.model.moe));
      for (const [name, element] of Object.entries({ breakdown, memory, ranks }))
        element.show(answer.charts[name]);
      versus.hidden = !answer.versus;
      versus.show(answer.versus ?? {});
      if (opened) versus.scrollIntoView({ block: "nearest" });
      nearest.show({
        caption: answer.nearest.length
          ? "Measured on clusters like this one."
          : "No published run is near this one.",
      });
      fill(
        runs,
        answer.nearest.map(({ text, url }) =>
          h("li", {}, h("a", { href: url, target: "_blank", rel: "noreferrer" }, text)),
        ),
      );
      fill(notes, listItems(answer.notes));
      const layouts = { ...question, tokens: undefined, price: undefined, versus: undefined };
      askTimeline({ job: answer.job, profile: question.profile });
      askCloud(layouts);
      askScaling({ ...layouts, pick: undefined });
      launch.want(answer.job, current()["plan.export"]);
    },
  );

  return () => {
    const { export: to, versus: other, ...own } = section("plan");
    if (ask({ ...scene(), ...own, versus: decoded(other) })) interrupt();
    else if (shown) launch.want(shown.job, to);
  };
}
