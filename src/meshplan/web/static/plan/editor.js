/** Editing a layout by hand. A value that is set is pinned, and the search chooses the rest. */

import { labelOf, meaningOf } from "../shell/choices.js";
import { fill, h } from "../shell/dom.js";
import { card, keyList, verdictBadge } from "../shell/parts.js";
import { current, set, watch } from "../shell/store.js";
import { hintedList, hintedNumber, SWITCH } from "./fields.js";
import { recipeEditor } from "./recipe.js";

/** @typedef {Record<string, string | number | boolean>} Pins */

/**
 * Pins that hold a layout while the cluster changes size: dp is left to follow from the chips.
 * @param {Pins} pins
 */
export function held({ dp, shard, ...others }) {
  return shard === dp ? others : { ...others, shard };
}

/** @param {import("./view.js").PlanQuestion} asked */
export function editor(asked) {
  let hasExperts = false;

  /** Replace all pins. @param {Pins} pins @param {Record<string, string | number | null>} others Keys of the state to set too. */
  function pin(pins, others = {}) {
    const applies = (/** @type {string} */ name) =>
      name in pins && (hasExperts || !["ep", "etp"].includes(name));
    const changes = pinNames.map((name) => [`plan.${name}`, applies(name) ? String(pins[name]) : null]);
    // Numerics, such as the gradients' type, are the user's to keep: they are set here, but never cleared.
    const numerics = Object.keys(pins).filter(
      (name) => name.startsWith("recipe.") && !pinNames.includes(name),
    );
    changes.push(...numerics.map((name) => [`plan.${name}`, String(pins[name])]));
    set({ ...Object.fromEntries(changes), "plan.exact": null, ...others });
  }

  const lighter = /** @type {const} */ ({ scale: "linear", min: -8 });
  const experts = [hintedNumber("ep"), hintedNumber("etp")];
  const numbers = [
    ...["dp", "tp", "pp", "cp"].map((name) => hintedNumber(name)),
    ...experts,
    hintedNumber("micro_batch"),
    hintedNumber("zero", { scale: "linear", max: 3 }),
    hintedNumber("shard"),
    hintedNumber("vpp", { scale: "linear", min: 1, max: 64 }),
    hintedNumber("first_stage_less", lighter),
    hintedNumber("last_stage_less", lighter),
  ];
  const lists = [
    ...["trainer", "schedule", "recompute"].map((name) => hintedList(name)),
    ...["sp", "tp_overlap"].map((name) => hintedList(name, SWITCH)),
  ];
  const recipe = recipeEditor();
  const pinNames = [...[...numbers, ...lists].map(({ name }) => name), ...recipe.searched];
  const keys = [...numbers, ...lists, ...recipe.fields].map(({ name }) => `plan.${name}`);
  const meanings = Object.fromEntries(keys.map((key) => [labelOf(key), meaningOf(key)]));
  const outcome = h("p", { class: "outcome", "aria-live": "polite" });
  const element = card("Edit the layout");
  element.show({
    caption:
      "Grey values are the search’s choice. Set one to pin it, and the search chooses the rest. Clear it to unpin it.",
  });
  element.body.append(
    h("div", { class: "fields" }, numbers, lists),
    recipe.element,
    h("details", {}, h("summary", {}, h("b", {}, "What these fields mean")), keyList(meanings)),
  );
  const unpin = h("button", { type: "button", onclick: () => pin({}) }, "Unpin all");
  const pinAll = asked.button("Pin all", ({ pins, pick }) =>
    pin(held(pins[pick - 1]), { "plan.exact": current()["plan.exact"] ?? null }),
  );
  element.tools.append(outcome, pinAll, unpin);
  const showExperts = () => {
    for (const each of experts) each.hidden = !hasExperts && !current()["plan.ep"] && !current()["plan.etp"];
  };
  watch((state) => {
    unpin.disabled = ![...pinNames, "exact"].some((name) => `plan.${name}` in state);
    showExperts();
  });
  return {
    element,
    results: [outcome, recipe.digest],
    pin,
    show(/** @type {import("./view.js").Answer} */ answer) {
      const { pins, pick, job, verdict, brief } = answer;
      hasExperts = Boolean(job.model.moe);
      for (const each of [...numbers, ...lists]) each.hint(pins[pick - 1][each.name]);
      recipe.show(answer);
      showExperts();
      fill(outcome, verdictBadge(verdict), ` ${brief}`);
    },
  };
}
