/** The recipe: what is trained, and the trainer's switches. It is folded away until it is wanted. */

import { labelOf, recipeFields } from "../shell/choices.js";
import { field, numberField } from "../shell/controls.js";
import { h } from "../shell/dom.js";
import { current, set, watch } from "../shell/store.js";
import { hintedList, hintedNumber, hintedSeveral, hintText, SWITCH } from "./fields.js";

const LORA = "plan.recipe.lora";
const [RANK, BASE] = [`${LORA}.rank`, `${LORA}.base`];
const FINE_TUNER = "transformers";
const USUAL_RANK = 16;
const DIGEST = ["optimizer", "optimizer_state", "loss", "offload", "dispatcher"].map(
  (key) => `recipe.${key}`,
);

const loraKeys = () => Object.keys(current()).filter((key) => key.startsWith(`${LORA}.`));

/** Pre-training or a kind of fine-tuning, and the adapters' rank. */
export function trainingFields() {
  const kinds = { scratch: "pre-train", full: "full fine-tune", lora: "LoRA", qlora: "QLoRA" };
  const list = h(
    "select",
    { "aria-label": labelOf(LORA), "data-field": LORA },
    Object.entries(kinds).map(([value, text]) => h("option", { value }, text)),
  );
  list.onchange = () => {
    const adapts = list.value.endsWith("lora");
    const adapters = adapts
      ? { [RANK]: current()[RANK] ?? USUAL_RANK, [BASE]: list.value === "qlora" ? "4bit" : null }
      : Object.fromEntries(loraKeys().map((key) => [key, null]));
    const leavesFineTuner = list.value === "scratch" && current()["plan.trainer"] === FINE_TUNER;
    const trainer = list.value === "full" ? FINE_TUNER : leavesFineTuner ? null : current()["plan.trainer"];
    set({ ...adapters, "plan.trainer": trainer ?? null });
  };
  const rank = numberField(RANK, { max: 4096, start: USUAL_RANK, placeholder: "none" });
  watch((state) => {
    if (loraKeys().length) list.value = state[BASE] === "4bit" ? "qlora" : "lora";
    else list.value = state["plan.trainer"] === FINE_TUNER ? "full" : "scratch";
    list.classList.toggle("changed", list.value !== "scratch");
    rank.hidden = !loraKeys().length && !rank.contains(document.activeElement);
  });
  return [field(LORA, h("span", { class: "select" }, list)), rank];
}

/** @param {import("../shell/choices.js").RecipeField} described */
function controlFor({ name, kind, choices }) {
  const make = {
    switch: () => hintedList(name, SWITCH),
    one: () => hintedList(name, choices),
    several: () => hintedSeveral(name, choices),
    count: () => hintedNumber(name, { scale: "linear", min: 1, placeholder: "all" }),
    number: () => hintedNumber(name, { scale: "log", min: 0.1, start: 1, placeholder: "none" }),
  };
  return make[kind]();
}

export function recipeEditor() {
  const described = recipeFields();
  const controls = described.map(controlFor);
  const others = [
    hintedList("attention"),
    hintedList("compile", SWITCH),
    hintedList("dp_overlap", SWITCH),
    hintedNumber("document_len", { placeholder: "unmasked", start: 1024, max: 2 ** 24 }),
    hintedNumber("year", { scale: "linear", min: 2017 }),
  ];
  const fields = [...controls, ...others];
  const ofKind = (/** @type {boolean} */ several) =>
    controls.filter((_, at) => (described[at].kind === "several") === several);
  const digest = h("span", { class: "muted" });
  const element = h(
    "details",
    { class: "recipe" },
    h("summary", {}, h("b", {}, "Recipe"), " ", digest),
    h("div", { class: "fields" }, ofKind(false), others),
    h("div", { class: "fields several" }, ofKind(true)),
  );
  let hasExperts = false;

  function showWhatApplies() {
    for (const [at, { name, needs }] of described.entries()) {
      const applies = needs === "lora" ? loraKeys().length > 0 : needs !== "experts" || hasExperts;
      controls[at].hidden = !applies && !(`plan.${name}` in current());
    }
  }

  watch(showWhatApplies);
  return {
    element,
    digest,
    fields,
    searched: described.filter((each) => each.searched).map(({ name }) => name),
    show(/** @type {import("./view.js").Answer} */ { recipe, job }) {
      hasExperts = Boolean(job.model.moe);
      showWhatApplies();
      for (const each of fields) each.hint(recipe[each.name]);
      const typed = fields.map(({ name }) => name).filter((name) => `plan.${name}` in current());
      const named = [...new Set([...typed, ...DIGEST])].filter((name) => name in recipe);
      digest.textContent = named
        .map((name) => `${labelOf(`plan.${name}`)}: ${hintText(recipe[name])}`)
        .join(" · ");
    },
  };
}
