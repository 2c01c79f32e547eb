/** Questions on the model and hardware in hand. Python marks the guesses. */

import { h } from "../shell/dom.js";
import { numberInput } from "../shell/number.js";
import { follow } from "./answer.js";
import { equation } from "./formulas.js";
import { beat, chapter, fold, input, p, said, value } from "./prose.js";

/** @param {string} name @param {HTMLElement} question @param {HTMLElement} reasoning @param {string[]} working Formulas, the answer last. */
function exercise(name, question, reasoning, ...working) {
  const guess = numberInput({
    key: `why.guess_${name}`,
    label: "Your answer",
    scale: "log",
    placeholder: "Your answer",
  });
  const mark = h("span", { role: "status" });
  const item = h(
    "li",
    { class: "card", "data-exercise": name },
    question,
    h("div", { class: "guess" }, guess, mark),
    fold(
      "Show the answer",
      reasoning,
      working.map((key) => equation(`exercise_${name}.${key}`)),
    ),
  );
  return follow(item, {}, ({ marks }) => {
    mark.className = marks[name] ? `badge ${marks[name].right ? "good" : "warn"}` : "";
    mark.textContent = marks[name]?.comment ?? "";
  });
}

export function exercises() {
  return chapter(
    "exercises",
    "Check yourself",
    beat([
      p`The questions are about ${said(({ model }) => model)} on ${said(({ hardware }) => hardware)}, with $D$ = ${input("hidden")},
        $F$ = ${input("ffn")} and $L$ = ${input("layers")}. Change the model and they change with it. Within 10% counts as right.`,
    ]),
    h(
      "ol",
      { class: "beat exercises" },
      exercise(
        "memory",
        p`The model has about ${value("params")} parameters, and your trainer keeps 16 bytes for each. A {chip} has
          ${value("hbm_bytes")}. How many {chip}s does it take just to hold that state?`,
        p`FSDP divides the state evenly, so divide by one {chip}’s memory. Activations come on top.`,
        "state_bytes",
        "fewest_chips",
      ),
      exercise(
        "chips",
        p`Your batch is fixed at ${value("batch_tokens")} tokens. A {chip} does ${value("flops")}, its group’s links carry
          ${value("all.dp_link")} however large it grows, and $E$/$k$ is ${value("sparsity")}. How many {chip}s can FSDP keep busy?`,
        p`Each {chip} needs $C$/$W$ tokens, times $E$/$k$, to cover the arrival of the weights. The batch holds only so many such shares.`,
        "dp_min_tokens_per_chip",
        "dp_chips_at_this_link",
      ),
      exercise(
        "width",
        p`A colleague wants 32-way TP. Such a group’s links carry ${value("exercise_width.tp_link")}, a {chip} does
          ${value("flops")}, and $k$ is ${value("active_experts")}. How large must $F$ be for that to be compute-bound?`,
        p`Each {chip} keeps $k$·$F$/32 of the width, and that must exceed $C$/$W$. The batch plays no part.`,
        "tp_min_ffn",
      ),
      exercise(
        "experts",
        p`Give each layer 128 experts, 8 of them active, and train with FSDP on ${value("chips")} {chip}s. The links’ ridge is
          ${value("all.dp_ridge")}. What is the least batch, in tokens, that keeps the {chip}s busy?`,
        p`Sixteen times more weights travel than any token uses, so each {chip} needs sixteen times the ridge.`,
        "dp_min_tokens_per_chip",
        "dp_min_batch",
      ),
      exercise(
        "bubble",
        p`A pipeline has 12 stages and runs 1F1B. How many microbatches bring its idle time down to a tenth of the step?`,
        p`Filling and draining cost 11 microbatches’ time, and the real work must be nine times that.`,
        "microbatches_for_a_tenth",
      ),
      exercise(
        "days",
        p`A token meets ${value("active_params")} parameters. How many days do 2T tokens take on ${value("chips")} {chip}s
          with a peak of ${value("peak_flops")}, at 45% MFU?`,
        p`Each parameter costs six FLOPs a token: two going forward and four coming back.`,
        "run_flops",
        "days",
      ),
    ),
  );
}
