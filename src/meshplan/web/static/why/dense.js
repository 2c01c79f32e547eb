/** The chapters on DP, FSDP, TP and their mixture. */

import { h } from "../shell/dom.js";
import { chart } from "./chart.js";
import { equation } from "./formulas.js";
import { ladder, memoryMeter, meter } from "./meters.js";
import {
  beat,
  chapter,
  either,
  facts,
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

/** @typedef {(scheme: "dp" | "fsdp" | "tp" | "fsdp_tp") => HTMLElement} Shards */

/** @param {string} title */
export function rooflineFigure(title) {
  const curve = chart("roofline", "batch", "Tokens per chip", ({ words, inputs }) => {
    const sparse = inputs.experts > inputs.active_experts;
    return {
      unit: "share",
      lines: { ...(sparse && { twin: "capacity dashed" }), model: "compute" },
      marks: { ...(sparse && { twin_floor: "dense floor" }), floor: sparse ? "MoE floor" : "ridge" },
      xTitle: `tokens per ${words.chip}`,
      base: 10,
    };
  });
  const key = only(
    "moe",
    legend(["compute", "this model"], ["capacity", "a dense model with the same FLOPs"]),
  );
  return panel(title, h("span", { class: "muted" }, t`${value("all.dp_busy_share")} busy`), curve, key);
}

/** @param {Shards} shards */
export function dataParallel(shards) {
  return chapter(
    "dp",
    "Split the batch: DP",
    beat(
      [
        p`In **data parallelism** each of the ${input("chips")} {chip}s has the whole model and a slice of the batch. The forward
          pass needs no talk. In the backward pass an AllReduce sums each weight’s gradient, while the next layer is being worked on.`,
        only("tpu", p`The AllReduce runs over ${input("alone_axes")} of the torus’s axes.`),
        equation("all.dp_math"),
        equation("all.dp_comms"),
        only(
          "gpu",
          p`$W_DP$ is the group’s bandwidth: {link}’s inside a {domain}, and beyond it the slower of that and the way out.`,
        ),
      ],
      shards("dp"),
    ),
    beat(
      [
        p`Divide one clock by the other, and $D$ and $F$ cancel. All that matters is how many tokens each {chip} has.`,
        equation("all.dp_min_tokens_per_chip"),
        p`With ${input("batch")} sequences of ${input("seq_len")} tokens, each has ${value("all.tokens_per_chip")}: ${verdict("all.dp")}`,
        moral(p`Below that floor, adding {chip}s adds only waiting.`),
        scenarios("A full pod on one axis", "A full pod on three axes"),
        only(
          "gpu",
          fold(
            "On only a few {domain}s",
            p`A short ring moves less, which lowers the network’s floor to ${value("all.dp_ring_floor_across")}. But {link} has a floor
            of its own, ${value("all.dp_ring_floor_inside")}, and the larger one holds: ${value("all.dp_ring_floor")}.`,
          ),
        ),
      ],
      meter("DP: one layer, backward", "all.dp", ["Gradients", "weights"]),
      rooflineFigure("The roofline: time spent computing"),
    ),
  );
}

/** @param {Shards} shards */
export function fullySharded(shards) {
  return chapter(
    "fsdp",
    "Shard the weights too: FSDP",
    beat(
      [
        p`DP’s real trouble is memory. At ${input("bytes_per_param")} bytes a parameter for the weight and Adam’s state, one {chip}
          holds at most ${value("dp_max_params")} parameters. This model has about ${value("params")}.`,
        p`Yet all those copies are the same. ZeRO-1 shards the optimizer’s state, and ZeRO-2 the gradients too. ZeRO-3, or
          **fully sharded data parallelism**, also shards the weights, and gathers each layer just before it is used.`,
        equation("all.fsdp_bytes"),
        h(
          "p",
          {},
          either(
            "all.fsdp_fits",
            t`Each {chip} keeps only its share of the state, and that fits.`,
            t`That is still too much. FSDP does not shard activations, which follow a {chip}’s tokens: add {chip}s, recompute
            them, or take the batch in several microbatches.`,
          ),
        ),
        fold(
          "How many bytes is a parameter?",
          p`10 for a bf16 weight and two fp32 moments; 12 with a bf16 gradient; 16 with an fp32 master weight; 18 if the gradient is
            fp32 too. Activations here are the two matmuls’ only, with nothing recomputed.`,
        ),
      ],
      memoryMeter("Memory under DP", "all.dp", [
        "all.weight_bytes",
        "all.optimizer_bytes",
        "all.activation_shard",
      ]),
      memoryMeter("Memory under FSDP", "all.fsdp", [
        "all.weight_shard",
        "all.optimizer_shard",
        "all.activation_shard",
      ]),
    ),
    beat(
      [
        p`DP’s AllReduce was already a ReduceScatter and an AllGather; FSDP just pulls them apart. It adds one more gather, in the
          forward pass, where the links were idle. So it moves half as much again, and has the very same floor.`,
        p`Turn the floor round, and it says how many {chip}s a batch of ${input("batch")} sequences can feed.`,
        equation("all.dp_max_chips"),
        moral(
          p`FSDP’s memory saving costs no time. But a batch can grow only so far before it stops helping the model learn, and that caps the cluster.`,
        ),
      ],
      shards("fsdp"),
      meter("FSDP: one layer, forward", "all.fsdp", ["Weights", "weights"]),
    ),
    beat(
      [
        p`That cap sets the shortest run. Take ${input("active_params")} active parameters and ${input("tokens")} tokens, at an MFU
          (the share of the peak that does useful work) of ${input("mfu")}.`,
        equation("run_flops"),
        scenarios("A batch of 40M tokens", "70B at 16M tokens a step"),
      ],
      panel(
        "Days to train",
        null,
        facts(
          ["On your {chip}s", value("days"), t`${value("chips")}, at ${value("step_at_mfu")} a step`],
          [
            "On the most that FSDP can use",
            value("all.fsdp_fewest_days"),
            t`${value("all.dp_max_chips")} {chip}s, or ${value("all.dp_max_domains")} {domain}s`,
          ],
        ),
      ),
    ),
  );
}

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
    "Why TP stops at 8",
    beat(
      [
        p`**Tensor parallelism** leaves the weights where they are and moves the activations. Each of ${input("tp")} {chip}s keeps a
          slice of the width $F$. All of them gather the layer’s input, multiply by their slice, and sum the results.`,
        equation("tp_math"),
        equation("tp_comms"),
      ],
      shards("tp"),
    ),
    beat(
      [
        p`Look at what is missing from the second clock: the degree. Double TP and each {chip} has half the arithmetic, but must
          still receive every token. One clock falls and the other stays, so they cross.`,
        p`Both grow with $B$, so no batch can help. Only a wider layer can; $F$ is now ${input("ffn")}.`,
        only("tpu", equation("tp_max")),
        only("gpu", equation("tp_max_inside")),
        p`Large dense models have $F$ near 30,000, and recent accelerators a ridge near 2,500. That puts the limit at about 12, and
          the last power of two below it is 8. Your degree needs $F$ above ${value("tp_min_ffn")}.`,
        only(
          "gpu",
          p`The {domain} is a second wall. Beyond ${value("domain")} {chip}s, TP’s traffic takes {network}. Even with every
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
            p`With only two, half of the traffic stays at home, and the network would allow ${value("tp_max_two_domains")}. But
            {link} itself gives out at ${value("tp_max_ring")}, and the smaller limit holds.`,
          ),
        ),
      ],
      panel(
        "The two clocks as TP grows",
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
      marks: { floor: "FSDP’s floor" },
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
        p`Which is lighter to move? A layer’s weights are ${value("layer_weights")}, and a group’s activations ${value("layer_activations")}.
          ${either("activations_lighter", t`Activations win`, t`Weights win`)} here; the two are level at
          ${value("activations_lighter_below")} tokens a group.`,
      ],
      shards("fsdp_tp"),
    ),
    beat(
      [
        p`Keep the {chip}s and slide the split. More TP lightens the weights and loads the activations. The slower of the two is
          what counts, so the best split is where they meet.`,
        equation("dp_opt"),
        only(
          "gpu",
          p`On this fabric the optimum is searched for, because the weights’ line has a flat stretch. TP inside a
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
          ${value("fsdp_tp_min_tokens_per_chip")}, so long as TP stays under ${value("tp_max")}.`,
        only("tpu", equation("optimum_min_tokens_per_chip")),
        only(
          "tpu",
          p`That floor would feed ${value("optimum_max_chips")} chips, but it assumes that degrees can be fractions. Close to it,
          the whole splits on either side may both fall short.`,
        ),
        only(
          "gpu",
          p`Once the network is what binds, TP inside a {domain} leaves the floor where it was. What it buys is
          room: each sequence is spread over several {chip}s. A torus does better, and so does a pipeline, which cuts the weights
          that each {domain} needs.`,
        ),
        scenarios("Llama 3 70B on 4,096 TPU v5p"),
        only("tpu", moral(p`With a large batch, use FSDP. When the batch runs thin, add TP.`)),
        only("gpu", moral(p`Add TP for memory. When the batch runs thin, add pipeline stages.`)),
      ],
      batchSweep(),
    ),
  );
}
