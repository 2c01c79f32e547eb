/** Why: a guided walk through the ways of splitting a model, in which every number is live. */

import { segmented } from "../shell/controls.js";
import { CLUSTER_KEYS, HARDWARE_EDITS, MODEL_EDITS } from "../shell/defaults.js";
import { fill, h } from "../shell/dom.js";
import { callUntilAnswered } from "../shell/python.js";
import { set, watch } from "../shell/store.js";
import { follow, refresh, startAsking, trackSight } from "./answer.js";
import { collectives, layer, opening, computeAndCommunication } from "./basics.js";
import { acrossDomains, experts, pipelines, reality } from "./beyond.js";
import { dataParallel, fullySharded } from "./data.js";
import { exercises } from "./exercises.js";
import { offerFormulas } from "./formulas.js";
import { beat, chapter, marked, p } from "./prose.js";
import { restored } from "./scenarios.js";
import { shardFigure } from "./shards.js";
import { referenceTables } from "./tables.js";
import { mixture, tensorParallel } from "./tensor.js";

const BOOK = "https://jax-ml.github.io/scaling-book/training/";

function reference() {
  const book = h("a", { href: BOOK, target: "_blank", rel: "noreferrer" }, "How to Scale Your Model");
  return chapter(
    "reference",
    "Models and hardware",
    beat([
      p`Click a row to load it, or a heading to sort. The formulas on this page follow ${book}, by Austin and others.`,
    ]),
    referenceTables(),
  );
}

/** Say that there are edits, which may be far down the page. @param {string} text @param {Record<string, null>} undone */
function editNotice(text, undone) {
  const button = h(
    "button",
    { type: "button", class: "edited", onclick: () => set(undone) },
    `${text} · restore`,
  );
  watch((state) => (button.hidden = !Object.keys(undone).some((key) => key in state)));
  return button;
}

/** The contents, which mark the chapter being read. @param {HTMLElement[]} chapters */
function contents(chapters) {
  const entries = chapters.map((section) => {
    const onclick = () => {
      section.scrollIntoView();
      section.querySelector("h2")?.focus({ preventScroll: true });
    };
    return h("button", { type: "button", onclick }, marked(section.dataset.title ?? ""));
  });
  const list = h(
    "ol",
    {},
    entries.map((entry) => h("li", {}, entry)),
  );
  let reading = -1;
  const track = () => {
    if (!list.checkVisibility()) return;
    const now = chapters.findLastIndex((section) => section.getBoundingClientRect().top < innerHeight / 2.5);
    if (now === reading) return;
    reading = now;
    for (const [index, entry] of entries.entries()) entry.ariaCurrent = index === now ? "location" : null;
    list.scrollLeft = (entries[now]?.offsetLeft ?? 0) - 40;
  };
  window.addEventListener("scroll", track, { passive: true });
  return h("nav", { "aria-label": "Contents" }, list);
}

/** @param {HTMLElement} root */
export async function mount(root) {
  const listings = await callUntilAnswered("why/schemes");
  startAsking(root);
  /** @type {import("./data.js").Shards} */
  const shards = (scheme) => shardFigure(listings, scheme, refresh);
  follow(root, {}, ({ torus, inputs }) => {
    root.classList.add("ready");
    root.classList.toggle("tpu", torus);
    root.classList.toggle("moe", inputs.experts > 1);
  });
  const chapters = [
    layer(),
    computeAndCommunication(),
    collectives(),
    dataParallel(shards),
    fullySharded(shards),
    tensorParallel(shards),
    mixture(shards),
    experts(),
    pipelines(),
    acrossDomains(),
    reality(),
    exercises(),
    reference(),
  ];
  const choices = /** @type {[string, string][]} */ ([
    ["spec", "Data sheet"],
    ["sustained", "Sustained"],
  ]);
  const settings = h(
    "div",
    { class: "settings" },
    h("span", { class: "eyebrow" }, "Speeds"),
    segmented({ key: "why.mode", choices, fallback: "spec" }),
    editNotice("Model edited", restored(MODEL_EDITS)),
    editNotice("Hardware edited", restored(HARDWARE_EDITS)),
    editNotice("Cluster edited", Object.fromEntries(CLUSTER_KEYS.map((key) => [key, null]))),
  );
  fill(root, h("aside", {}, contents(chapters), settings), h("article", {}, opening(), chapters));
  offerFormulas(root);
  trackSight(root);
}
