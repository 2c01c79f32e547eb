/** The top of the Plan view: the terms of the run, and the chosen layout in figures. */

import { clusterFields, precisionField, priceField } from "../shell/cluster.js";
import { numberField } from "../shell/controls.js";
import { fill, h } from "../shell/dom.js";
import { factList, verdictBadge } from "../shell/parts.js";
import { asState, current, set } from "../shell/store.js";
import { trainingFields } from "./recipe.js";

/** @param {import("./view.js").PlanQuestion} asked */
export function summary(asked) {
  /** @param {import("./view.js").Answer} answer */
  const offerItems = (answer) =>
    answer.offers.map(({ text, figures, state }) => {
      const take = () => state && asked.answer === answer && set(asState(state));
      const button = h("button", { type: "button", onclick: take, "aria-label": `Try it: ${text}` }, "Try");
      return h("li", {}, state && button, h("span", {}, text, " ", h("span", { class: "muted" }, figures)));
    });

  const tokens = numberField("plan.tokens", { scale: "log", min: 1e6, max: 1e18 });
  const terms = h(
    "div",
    { class: "fields terms" },
    trainingFields(),
    precisionField(),
    tokens,
    priceField(),
    clusterFields(),
  );
  const [heading, facts] = [h("div"), h("dl", { class: "facts" })];
  const reasons = h("div", { class: "notice", "aria-live": "polite" });
  const header = h("header", {}, heading, terms);
  return {
    element: h("section", { class: "card summary", "aria-label": "Summary" }, header, facts, reasons),
    results: [heading, facts, reasons],
    show(/** @type {import("./view.js").Answer} */ answer) {
      fill(
        heading,
        h("div", { class: "title" }, h("h1", {}, answer.title), verdictBadge(answer.verdict)),
        h("p", { class: "muted" }, answer.subtitle),
      );
      if (!current()["plan.tokens"]) tokens.configure({ fallback: answer.tokens });
      fill(facts, factList(answer.facts));
      fill(reasons, h("p", {}, answer.why), h("ul", { class: "offers" }, offerItems(answer)));
      reasons.classList.toggle("bad", answer.is_blocked);
    },
  };
}
