/** The bar that stays in view: the scene that all views share, and what can be done with it. */

import { listOf } from "./choices.js";
import { copyText, numberField, selectField } from "./controls.js";
import { fill, find, h } from "./dom.js";
import { openButton } from "./files.js";
import { changedKeys, link, reset, set, watch } from "./store.js";

export function buildBar() {
  const bar = find("#bar");
  new ResizeObserver(() =>
    document.documentElement.style.setProperty("--bar-height", `${bar.offsetHeight}px`),
  ).observe(bar);
  const resetButton = h(
    "button",
    { type: "button", onclick: reset, title: "Restore all but the model and hardware" },
    "Reset",
  );
  const copy = h("button", { type: "button", onclick: () => copyText(copy, link()) }, "Copy link");
  const profile = h(
    "button",
    { type: "button", class: "badge", title: "Remove the profile", onclick: () => set({ profile: null }) },
    "your profile ×",
  );
  watch((state) => {
    resetButton.disabled = !changedKeys().length;
    profile.hidden = !state.profile;
  });
  fill(find("#actions"), openButton(), resetButton, copy);
  fill(
    find("#scene"),
    selectField("model", listOf("model")),
    selectField("hardware", listOf("hardware")),
    numberField("chips", { max: 2 ** 20 }),
    numberField("seq_len", { min: 128, max: 2 ** 24 }),
    numberField("batch", { max: 2 ** 24 }),
    profile,
  );
}
