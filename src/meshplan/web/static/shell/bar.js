/** The bar that stays in view: the scene that all views share, and what can be done with it. */

import { choices } from "./api.js";
import { copyButton, field, select } from "./controls.js";
import { fill, find, h } from "./dom.js";
import { openButton } from "./files.js";
import { numberInput } from "./number.js";
import { changedKeys, link, reset, watch } from "./store.js";

export async function buildBar() {
  const bar = find("#bar");
  new ResizeObserver(() =>
    document.documentElement.style.setProperty("--bar-height", `${bar.offsetHeight}px`),
  ).observe(bar);
  const resetButton = h(
    "button",
    { type: "button", onclick: reset, title: "Restore all but the model and hardware" },
    "Reset",
  );
  watch(() => (resetButton.disabled = !changedKeys().length));
  fill(find("#actions"), openButton(), resetButton, copyButton("Copy link", link));
  const { models, hardware } = await choices();
  fill(
    find("#scene"),
    field("Model", select({ key: "model", label: "Model", choices: models })),
    field("Hardware", select({ key: "hardware", label: "Hardware", choices: hardware })),
    field("Chips", numberInput({ key: "chips", label: "Chips", max: 2 ** 20 })),
    field("Sequence", numberInput({ key: "seq_len", label: "Sequence length", min: 128, max: 2 ** 24 })),
    field("Batch", numberInput({ key: "batch", label: "Batch in sequences", max: 2 ** 24 })),
  );
}
