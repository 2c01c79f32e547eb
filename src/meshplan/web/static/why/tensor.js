/** The chapters on TP, alone and with FSDP. */

import { h } from "../shell/dom.js";
import { chart } from "./chart.js";
import { equation } from "./formulas.js";
import { ladder, meter } from "./meters.js";
import {
  beat,
  chapter,
  either,
  fold,
  input,
  legend,
  moral,
  only,
  p,
  panel,
  t,
  tabs,
  value,
  verdict,
} from "./prose.js";
import { scenarios } from "./scenarios.js";

/** @typedef {import("./data.js").Shards} Shards */

/** @param {Shards} shards */
export function tensorParallel(shards) {
  const curve = chart("tp", "why.tp", "Tensor-parallel degree", ({ words }) => ({
    unit: "time",
    lines: { math: "compute", comms: "activations" },
    marks: { domain: `one ${words.domain}`, limit: "limit" },
    xTitle: "TP degree",
    base: 2,
    ceiling: "math",
  }));
  return chapter(
    "tp",
    "Where TP stops",
    beat(
      [
        p`**Tensor parallelism** leaves the weights where they are and moves the activations. In a group of ${input("tp")} {chip}s, each keeps a
          slice of the width $F$. All of them gather the layer’s input, multiply by their slice, and sum the results.`,
        equation("tp_math"),
        equation("tp_comms"),
      ],
      shards("tp"),
    ),
    beat(
      [
        p`The communication time does not depend on the degree of TP. Double TP and each {chip} has half the arithmetic, but must
          still receive every token. Arithmetic falls and communication stays, so at some degree they cross.`,
        p`Both grow with $B$, so no batch can help. Only a wider layer can; $F$ is now ${input("ffn")}.`,
        only("tpu", equation("tp_max")),
        only("gpu", equation("tp_max_inside")),
        p`For this model on this hardware the limit is ${value("tp_max")}, so the largest power of two that never waits is
          ${value("tp_usable")}. Your degree needs $F$ above ${value("tp_min_ffn")}, and is ${verdict("tp")}`,
        only(
          "tpu",
          p`A **torus** has no switch. Each chip is wired only to its neighbours, so the chips along an axis form a ring, and
          the speed is the same all through the pod: there is no node for TP to stop at. What counts is how many axes the group lies
          along, now ${input("tp_axes")}. Each carries ${value("link")}, so a second axis doubles the limit, but FSDP loses that axis.
          The degree must also fill its axes: a ring that is not closed runs at half that speed.`,
        ),
        only(
          "gpu",
          p`The size of a {domain} can be a second limit. Beyond ${value("domain")} {chip}s, TP’s traffic takes {network}. With every
          network card pooled, the limit there is ${value("tp_max_across")}. And real TP does worse: unlike weights, activations cannot be
          fetched ahead, so the next matmul waits. In published runs, TP across nodes roughly halves the speed.`,
        ),
        moral(
          p`TP’s limit is the layer’s width over the ridge. It is set by the model and the hardware, never by the batch.`,
        ),
        only(
          "gpu",
          fold(
            "Could two {domain}s work?",
            p`With only two, half of the traffic stays inside them, and the network would allow ${value("tp_max_two_domains")}.
            {link} itself allows ${value("tp_max_ring")}, and the smaller limit holds.`,
          ),
        ),
      ],
      panel(
        "Arithmetic and communication as TP grows",
        null,
        curve,
        legend(
          ["compute", "arithmetic"],
          ["activations", "moving activations"],
          ["slow", "too slow to hide"],
        ),
        ladder(),
      ),
      meter("TP: one layer, forward, whole batch", "tp", ["Activations", "activations"]),
    ),
  );
}

function batchSweep() {
  let shown = "ratios";
  const curve = chart("batch", "batch", "Batch in tokens", () => {
    const suffix = shown === "ratios" ? "_ratio" : "";
    const lines = {
      [`mixed${suffix}`]: "stages wide",
      [`fsdp${suffix}`]: "weights",
      [`tp${suffix}`]: "activations",
    };
    return {
      unit: suffix ? "ratio" : "time",
      lines: suffix ? lines : { ...lines, math: "compute" },
      marks: { floor: "FSDP’s minimum" },
      xTitle: "tokens in a step",
      base: 10,
      ceiling: "math",
    };
  });
  const key = legend(
    ["weights", "FSDP alone"],
    ["activations", "TP alone"],
    ["stages", "best mixture"],
    ["slow", "too slow to hide"],
  );
  const arithmetic = legend(["compute", "arithmetic"]).children[0];
  const choose = (/** @type {string} */ choice) => {
    shown = choice;
    if (choice === "times") key.prepend(arithmetic);
    else arithmetic.remove();
    curve.redraw();
  };
  return panel(
    "Arithmetic against communication",
    tabs("Show", { ratios: "Ratios", times: "Times" }, "ratios", choose),
    curve,
    key,
  );
}

/** @param {Shards} shards */
export function mixture(shards) {
  const curve = chart("split", "why.tp", "Split between FSDP and TP", ({ words }) => ({
    unit: "time",
    lines: { math: "compute", fsdp: "weights", tp: "activations" },
    marks: { optimum: "optimum" },
    xTitle: `TP degree; FSDP has the other ${words.chip}s`,
    base: 2,
    ceiling: "math",
  }));
  return chapter(
    "mixed",
    "Mix FSDP and TP",
    beat(
      [
        p`Each scheme shrinks what the other moves. Arrange the ${input("chips")} {chip}s as ${value("dp")} groups of
          ${input("tp")}, with TP inside each group and FSDP across them. A {chip} now gathers only its slice of the weights, and only its group’s tokens.`,
        only(
          "tpu",
          p`FSDP takes ${input("dp_axes")} of the torus’s axes and TP takes ${input("tp_axes")}, so the two run side by side.`,
        ),
        equation("weights_time"),
        equation("activations_time"),
        p`Which is cheaper to move? A layer’s weights are ${value("layer_weights")}, and a group’s activations ${value("layer_activations")}.
          ${either("activations_lighter", t`The activations`, t`The weights`)} are smaller here. The two are equal at
          ${value("activations_lighter_below")} tokens a group.`,
      ],
      shards("fsdp_tp"),
    ),
    beat(
      [
        p`Keep the same {chip}s and change the split. With more TP, each moves fewer weights and more activations. The slower of the two is
          what counts, so the best split is where they meet.`,
        only("tpu", equation("dp_crossing")),
        only("gpu", equation("dp_opt")),
        only(
          "gpu",
          p`On this fabric the optimum is searched for, because the line for the weights has a flat stretch. TP inside a
          {domain} does not relieve the network, since the {domain} as a whole still needs every weight.`,
        ),
        only("gpu", equation("fsdp_across")),
        p`In whole numbers the best is ${value("dp_best")} × ${value("tp_best")}, which is ${verdict("best.fsdp_tp")}`,
        scenarios("A 4 × 4 × 4 cube"),
      ],
      panel(
        "From all FSDP to all TP",
        h("span", { class: "muted" }, t`${value("dp")} × ${value("tp")}`),
        curve,
        legend(
          ["compute", "arithmetic"],
          ["weights", "moving weights"],
          ["activations", "moving activations"],
          ["slow", "too slow to hide"],
        ),
      ),
      meter(
        "FSDP + TP: one layer, forward",
        "fsdp_tp",
        ["Weights", "weights", "weights_time"],
        ["Activations", "activations", "activations_time"],
      ),
    ),
    beat(
      [
        p`Does mixing allow a smaller batch? FSDP alone needs ${value("all.dp_min_tokens_per_chip")} tokens per {chip}. Your split needs
          ${value("fsdp_tp_min_tokens_per_chip")}, so long as TP is at most ${value("tp_usable")}.`,
        only("tpu", equation("optimum_min_tokens_per_chip")),
        only(
          "tpu",
          p`So the best split needs a batch of ${value("optimum_min_batch")} tokens, and yours could feed ${value("optimum_max_chips")} chips; the
          ratio there is now ${value("optimum_ratio")}. But this assumes that degrees can be fractions. Close to it,
          the whole splits on either side may both fall short.`,
        ),
        only(
          "gpu",
          p`Once the network is the bottleneck, TP inside a {domain} does not lower the minimum batch. What it saves is
          memory: each sequence is spread over several {chip}s. A torus does better, and so does a pipeline, which cuts the weights
          that each {domain} needs.`,
        ),
        scenarios("Llama 3 70B on 4,096 TPU v5p"),
        only("tpu", moral(p`With a large batch, use FSDP. When each chip has too few tokens, add TP.`)),
        only("gpu", moral(p`Add TP for memory. When each {chip} has too few tokens, add pipeline stages.`)),
      ],
      batchSweep(),
    ),
  );
}
