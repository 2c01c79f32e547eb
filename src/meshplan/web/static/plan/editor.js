/** Editing a layout by hand. A value that is set is pinned, and the search chooses the rest. */

import { field, select } from "../shell/controls.js";
import { h } from "../shell/dom.js";
import { numberInput } from "../shell/number.js";
import { card } from "../shell/parts.js";
import { current, set, watch } from "../shell/store.js";

/** @typedef {Record<string, string | number | boolean>} Pins */

/** @type {import("../shell/controls.js").Choice[]} */
const SWITCH = [
  ["true", "on"],
  ["false", "off"],
];

/**
 * Pins that hold a layout while the cluster changes size: dp is left to follow from the chips.
 * @param {Pins} pins
 */
export function held({ dp, shard, ...others }) {
  return shard === dp ? others : { ...others, shard };
}

/** @param {Record<string, string[]>} offered */
export function editor(offered) {
  /** @type {Map<string, (value: Pins[string]) => void>} */
  const hints = new Map();
  /** @type {Pins} */
  let chosen = {};
  let hasExperts = false;

  /** @param {string} name @param {string} label @param {Partial<import("../shell/number.js").NumberOptions>} more */
  function number(name, label, more = {}) {
    const control = numberInput({ key: `plan.${name}`, label, max: 2 ** 20, ...more });
    hints.set(name, (value) => control.configure({ placeholder: String(value), start: Number(value) }));
    return field(label, control);
  }

  /** @param {string} name @param {string} label @param {import("../shell/controls.js").Choice[]} choices */
  function list(name, label, choices) {
    const control = select({ key: `plan.${name}`, label, choices: [["", "any"], ...choices] });
    const blank = /** @type {HTMLOptionElement} */ (control.querySelector("option"));
    hints.set(name, (value) => {
      const found = typeof value === "boolean" ? (value ? "on" : "off") : value;
      blank.text = `plan.${name}` in current() ? "any" : `${found} (auto)`;
    });
    return field(label, control);
  }

  /** Replace all pins. @param {Pins} pins @param {Record<string, number>} others Keys of the state to set too. */
  function pin(pins, others = {}) {
    const applies = (/** @type {string} */ name) =>
      name in pins && (hasExperts || !["ep", "etp"].includes(name));
    const changes = [...hints.keys()].map((name) => [
      `plan.${name}`,
      applies(name) ? String(pins[name]) : null,
    ]);
    set({ ...Object.fromEntries(changes), "plan.pick": null, ...others });
  }

  const lighter = /** @type {const} */ ({ scale: "linear", min: -8 });
  const experts = [number("ep", "Expert (EP)"), number("etp", "Expert TP")];
  const element = card("Edit the layout");
  element.show({
    caption: "Drag or type a value to pin it, and the search chooses the rest. Blank it to let go.",
  });
  element.body.append(
    h(
      "div",
      { class: "fields" },
      number("dp", "Data (DP)"),
      number("tp", "Tensor (TP)"),
      number("pp", "Pipeline (PP)"),
      number("cp", "Context (CP)"),
      experts,
      number("micro_batch", "Microbatch"),
      number("zero", "ZeRO stage", { scale: "linear", max: 3 }),
      number("shard", "Sharded over"),
      number("vpp", "Chunks a stage", { scale: "linear", min: 1, max: 64 }),
      number("first_stage_less", "First stage less", lighter),
      number("last_stage_less", "Last stage less", lighter),
    ),
    h(
      "div",
      { class: "fields wide" },
      list("trainer", "Trainer", offered.trainers),
      list("schedule", "Schedule", offered.schedules),
      list("recompute", "Recompute", offered.recomputes),
      list("sp", "Sequence parallel", SWITCH),
      list("tp_overlap", "TP overlap", SWITCH),
    ),
  );
  const unpin = h("button", { type: "button", onclick: () => pin({}) }, "Unpin all");
  element.tools.append(h("button", { type: "button", onclick: () => pin(held(chosen)) }, "Pin all"), unpin);
  watch((state) => (unpin.disabled = ![...hints.keys()].some((name) => `plan.${name}` in state)));
  return {
    element,
    pin,
    /** @param {Pins} pins The chosen layout. @param {boolean} sparse Whether the model has experts. */
    show(pins, sparse) {
      chosen = pins;
      hasExperts = sparse;
      for (const [name, hint] of hints) hint(pins[name]);
      for (const each of experts) each.hidden = !sparse && !current()["plan.ep"] && !current()["plan.etp"];
    },
  };
}
