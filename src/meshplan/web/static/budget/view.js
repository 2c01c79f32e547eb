/** Budget: what to train, by a published law or by one fitted to the user's own runs. */

import { choices, live, Refusal } from "../shell/api.js";
import { download, field, segmented, select } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { fileButton, upload } from "../shell/files.js";
import { numberInput } from "../shell/number.js";
import { card, cardGrid, factList, listItems } from "../shell/parts.js";
import { current, decoded, encoded, scene, section, set, watch } from "../shell/store.js";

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
 * @property {{ model: object, batch: number, tokens: number }} winner
 * @property {object | null} config
 */

/** @param {string} name @param {unknown} data */
const saveJson = (name, data) => download(name, new Blob([`${JSON.stringify(data, null, 2)}\n`]));

/** @param {string[]} laws */
function question(laws) {
  /** @param {string} name @param {string} label @param {Partial<import("../shell/number.js").NumberOptions>} more */
  const number = (name, label, more) =>
    field(label, numberInput({ key: `budget.${name}`, label, scale: "log", ...more }));
  const amounts = {
    flops: number("flops", "Training FLOPs", { fallback: 1e23, min: 1e15, max: 1e30 }),
    days: number("days", "Days", { fallback: 30, min: 0.1, max: 3650 }),
    money: number("money", "Dollars", { fallback: 1e6, min: 100, max: 1e12 }),
    loss: number("target_loss", "Target loss", { fallback: 2, scale: "linear", step: 0.01, min: 0.01 }),
  };
  const price = number("price", "$ a chip-hour", {
    placeholder: "assumed",
    start: 2.5,
    min: 0.01,
    max: 1000,
  });
  const experts = [
    number("experts", "Experts", { scale: "doubling", fallback: 64, min: 2, max: 1024 }),
    number("top_k", "Active experts", { scale: "doubling", fallback: 8, max: 32 }),
  ];
  const hint = h("p", { class: "muted" });
  watch(({ "budget.by": by = "flops", "budget.moe": moe }) => {
    for (const [name, element] of Object.entries(amounts)) element.hidden = name !== by;
    for (const element of experts) element.hidden = moe !== "true";
    price.hidden = by !== "days" && by !== "money";
    hint.textContent = price.hidden
      ? "By the scaling laws alone."
      : "On the hardware, chips and sequence length above, at the speed that real layouts reach.";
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
    h(
      "div",
      { class: "kinds" },
      segmented({ key: "budget.by", label: "Kind of budget", choices: kinds, fallback: "flops" }),
      hint,
    ),
    h(
      "div",
      { class: "fields" },
      Object.values(amounts),
      price,
      field("Law", select({ key: "budget.law", label: "Law", choices: [["", "best suited"], ...laws] })),
      field(
        "Model",
        select({
          key: "budget.moe",
          label: "Kind of model",
          choices: [
            ["", "dense"],
            ["true", "experts"],
          ],
        }),
      ),
      experts,
      number("inference_tokens", "Tokens to serve", {
        placeholder: "none",
        start: 1e12,
        min: 1e6,
        max: 1e20,
      }),
      number("unique_tokens", "Unique tokens", { placeholder: "no limit", start: 1e12, min: 1e6, max: 1e20 }),
      number("max_params", "Largest model", { placeholder: "no limit", start: 3e10, min: 1e6, max: 1e16 }),
    ),
  );
}

/** Fit a loss table, and budget by its law. @param {HTMLElement} root Takes dropped tables. */
function fitting(root) {
  const invitation = "Drop a table of sizes, tokens and losses on this page: CSV, TSV, JSON Lines or xlsx.";
  const element = card("Fit your own runs");
  const problem = h("p", { class: "notice bad", role: "alert", hidden: true });
  const cards = cardGrid();
  const save = h(
    "button",
    { type: "button", onclick: () => saveJson("law.json", decoded(fitted)) },
    "Download the law",
  );
  let fitted = "";
  let summary = "";
  /** @type {File | undefined} */
  let newest;

  function follow() {
    save.hidden = cards.hidden = current()["budget.law"] !== fitted;
    element.show({ caption: cards.hidden ? invitation : summary });
  }

  /** @param {File} file */
  async function fit(file) {
    newest = file;
    problem.hidden = true;
    element.show({ caption: `Fitting ${file.name}…` });
    try {
      const answer = await upload("/page/budget/fit", file);
      if (file !== newest) return;
      fitted = encoded(answer.law);
      summary = `The budget follows the law fitted to the ${answer.runs} runs of ${file.name}.`;
      cards.show(answer.cards);
      set({ "budget.law": fitted });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (file === newest) Object.assign(problem, { hidden: false, textContent: error.message });
    }
    follow();
    element.scrollIntoView({ block: "nearest" });
  }

  root.addEventListener("drop", (drop) => {
    const file = drop.dataTransfer?.files[0];
    if (!file || /\.(json|ya?ml|toml)$/i.test(file.name)) return; // those are for the shell
    drop.preventDefault();
    fit(file);
  });
  watch(follow);
  element.classList.add("fit");
  element.tools.append(save, fileButton("Choose a table…", fit));
  element.body.append(problem);
  return [element, cards];
}

/** Go to Plan, with no pin left over from another model. @param {Answer["winner"]} winner */
function planWinner({ model, batch, tokens }) {
  const cleared = Object.fromEntries(Object.keys(section("plan")).map((key) => [`plan.${key}`, null]));
  const price = current()["budget.price"] ?? null;
  set({ ...cleared, view: "plan", model: encoded(model), batch, "plan.tokens": tokens, "plan.price": price });
}

/** @param {HTMLElement} root */
export async function mount(root) {
  /** @type {Answer} */
  let shown;
  const [title, subtitle] = [h("h1"), h("p", { class: "muted" })];
  const [facts, clusterFacts] = [h("dl", { class: "facts" }), h("dl", { class: "facts cluster" })];
  const [warnings, notes] = [h("ul", { class: "notice warn" }), h("ul", { class: "notes" })];
  const config = h(
    "button",
    { type: "button", onclick: () => saveJson("config.json", shown.config) },
    "Download config.json",
  );
  const plan = h(
    "button",
    { type: "button", class: "primary", onclick: () => planWinner(shown.winner) },
    "Plan this model →",
  );
  const heading = h("header", {}, h("div", {}, title, subtitle), h("div", { class: "tools" }, config, plan));
  const summary = h(
    "section",
    { class: "card summary", "aria-label": "Summary", hidden: true },
    heading,
    facts,
    clusterFacts,
    warnings,
  );
  const cards = cardGrid();
  fill(root, question((await choices()).laws), summary, fitting(root), cards, notes);

  const ask = live("budget", "/page/budget", (/** @type {Answer} */ answer) => {
    shown = answer;
    summary.hidden = false;
    title.textContent = answer.title;
    subtitle.textContent = answer.subtitle;
    config.hidden = clusterFacts.hidden = !answer.config;
    fill(facts, factList(answer.facts));
    fill(clusterFacts, factList(answer.cluster_facts));
    fill(warnings, listItems(answer.warnings)).hidden = !answer.warnings.length;
    fill(notes, listItems(answer.notes));
    cards.show(answer.cards);
  });
  return () => {
    const own = section("budget");
    ask({ ...scene(), ...own, law: decoded(own.law) });
  };
}
