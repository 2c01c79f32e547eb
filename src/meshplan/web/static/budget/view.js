/** Budget: what to train, by a published law or by one fitted to the user's own runs. */

import { listOf } from "../shell/choices.js";
import { clusterFields, precisionField, priceField } from "../shell/cluster.js";
import { downloadJson, numberField, segmented, selectField } from "../shell/controls.js";
import { TERMS_KEYS } from "../shell/defaults.js";
import { fill, h } from "../shell/dom.js";
import { cardGrid, factList, listItems } from "../shell/parts.js";
import { Question } from "../shell/question.js";
import { encoded, machines, section, set, valuesOf, watch } from "../shell/store.js";
import { fitting } from "./fit.js";

/** @typedef {import("../shell/parts.js").Content} Content */
/**
 * @typedef {object} Answer As in web/budget.py.
 * @property {string} title
 * @property {string} subtitle
 * @property {import("../shell/parts.js").Fact[]} facts
 * @property {import("../shell/parts.js").Fact[]} cluster_facts
 * @property {string[]} warnings
 * @property {Content[]} cards
 * @property {string[]} notes
 * @property {{ model: object, batch: number, tokens: number } | null} winner
 * @property {object | null} config
 */

/** The key that holds the amount, for each kind of budget. @type {Record<string, string>} */
const AMOUNT_OF = { flops: "flops", days: "days", money: "money", loss: "target_loss" };
const EXPERT_KEYS = ["experts", "top_k"];

/** @param {string} by */
const isOnHardware = (by) => by === "days" || by === "money";

/** `Question` in budget.py. The view remembers every field, but a hidden one is no part of the question. */
function budgetBody() {
  const own = section("budget");
  const { by = "flops", moe } = own;
  const unused = [
    ...Object.values(AMOUNT_OF).filter((key) => key !== AMOUNT_OF[by]),
    ...(moe === "true" ? [] : EXPERT_KEYS),
  ];
  const asked = Object.entries(own).filter(([key]) => !unused.includes(key) && !/^table$|_column$/.test(key));
  const shared = isOnHardware(by)
    ? { ...machines(), ...valuesOf(TERMS_KEYS) }
    : valuesOf(["hardware", "chips", "seq_len"]);
  return { ...shared, ...Object.fromEntries(asked) };
}

function fields() {
  /** @param {string} name @param {Partial<import("../shell/number.js").NumberOptions>} more */
  const number = (name, more) => numberField(`budget.${name}`, { scale: "log", ...more });
  const amounts = {
    flops: number("flops", { fallback: 1e23, min: 1e15, max: 1e30 }),
    days: number("days", { fallback: 30, min: 0.1, max: 3650 }),
    money: number("money", { fallback: 1e6, min: 100, max: 1e12 }),
    loss: number("target_loss", { fallback: 2, scale: "linear", step: 0.01, min: 0.01 }),
  };
  const experts = [
    number("experts", { scale: "doubling", fallback: 64, min: 2, max: 1024 }),
    number("top_k", { scale: "doubling", fallback: 8, max: 32 }),
  ];
  const cluster = h("div", { class: "fields" }, precisionField(), priceField(), clusterFields());
  const hint = h("p", { class: "muted" });
  watch(({ "budget.by": by = "flops", "budget.moe": moe }) => {
    for (const [name, element] of Object.entries(amounts)) element.hidden = name !== by;
    for (const element of experts) element.hidden = moe !== "true";
    cluster.hidden = !isOnHardware(by);
    hint.textContent = cluster.hidden
      ? "By the scaling laws alone."
      : "On the cluster that all views share, at the speed that real layouts reach.";
  });
  /** @type {import("../shell/controls.js").Choice[]} */
  const kinds = [
    ["flops", "FLOPs"],
    ["days", "Days"],
    ["money", "Money"],
    ["loss", "Target loss"],
  ];
  return h(
    "section",
    { class: "card question", "aria-label": "Your budget" },
    h("div", { class: "kinds" }, segmented({ key: "budget.by", choices: kinds, fallback: "flops" }), hint),
    h(
      "div",
      { class: "fields" },
      Object.values(amounts),
      selectField("budget.law", [["", "best suited"], ...listOf("budget.law")]),
      selectField("budget.moe", [
        ["", "dense"],
        ["true", "experts"],
      ]),
      experts,
      number("inference_tokens", { placeholder: "none", start: 1e12, min: 1e6, max: 1e20 }),
      number("unique_tokens", { placeholder: "no limit", start: 1e12, min: 1e6, max: 1e20 }),
      number("max_params", { placeholder: "no limit", start: 3e10, min: 1e6, max: 1e16 }),
    ),
    cluster,
  );
}

/** Go to Plan on the same cluster, with no pin left over from another model. @param {Answer} answer */
function planWinner({ winner }) {
  if (!winner) return;
  const cleared = Object.fromEntries(Object.keys(section("plan")).map((key) => [`plan.${key}`, null]));
  set({
    ...cleared,
    view: "plan",
    model: encoded(winner.model),
    batch: winner.batch,
    "plan.tokens": winner.tokens,
  });
}

/** @param {HTMLElement} root */
export function mount(root) {
  const [title, subtitle] = [h("h1"), h("p", { class: "muted" })];
  const [facts, clusterFacts] = [h("dl", { class: "facts" }), h("dl", { class: "facts cluster" })];
  const [warnings, notes] = [h("ul", { class: "notice warn" }), h("ul", { class: "notes" })];
  const [heading, cards] = [h("div", {}, title, subtitle), cardGrid()];
  /** @type {Question<Answer>} */
  const asked = new Question({
    view: "budget",
    route: "budget",
    body: budgetBody,
    regions: [heading, facts, clusterFacts, warnings, cards, notes],
    show(answer) {
      summary.hidden = false;
      title.textContent = answer.title;
      subtitle.textContent = answer.subtitle;
      config.hidden = clusterFacts.hidden = !answer.config;
      plan.hidden = !answer.winner;
      fill(facts, factList(answer.facts));
      fill(clusterFacts, factList(answer.cluster_facts));
      fill(warnings, listItems(answer.warnings)).hidden = !answer.warnings.length;
      fill(notes, listItems(answer.notes));
      cards.show(answer.cards);
    },
  });
  const config = asked.button("Download config.json", (answer) => downloadJson("config.json", answer.config));
  const plan = Object.assign(asked.button("Plan this model →", planWinner), { className: "primary" });
  const summary = h(
    "section",
    { class: "card summary", "aria-label": "Summary", hidden: true },
    h("header", {}, heading, h("div", { class: "tools" }, config, plan)),
    facts,
    clusterFacts,
    warnings,
  );
  fill(root, fields(), summary, fitting(), cards, notes);
}
