/** The chapters on DP and FSDP. */

import { h } from "../shell/dom.js";
import { chart } from "./chart.js";
import { equation } from "./formulas.js";
import { memoryMeter, meter } from "./meters.js";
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
      marks: { ...(sparse && { twin_floor: "dense minimum" }), floor: sparse ? "MoE minimum" : "ridge" },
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
        p`In **data parallelism** on ${input("chips")} {chip}s, each has the whole model and a slice of the batch. The forward
          pass needs no communication. In the backward pass an AllReduce sums each weight’s gradient, while the next layer is being worked on.`,
        only("tpu", p`The AllReduce runs over ${input("alone_axes")} of the torus’s axes.`),
        equation("all.dp_math"),
        equation("all.dp_comms"),
        only(
          "gpu",
          p`$W_DP$ is the group’s bandwidth: {link}’s inside a {domain}. Across {domain}s it is the slower of that and the network.`,
        ),
      ],
      shards("dp"),
    ),
    beat(
      [
        p`Divide one time by the other, and $D$ and $F$ cancel. All that matters is how many tokens each {chip} has.`,
        equation("all.dp_min_tokens_per_chip"),
        p`With ${input("batch")} sequences of ${input("seq_len")} tokens, each has ${value("all.tokens_per_chip")}: ${verdict("all.dp")}`,
        moral(p`With fewer tokens per {chip} than this minimum, adding {chip}s adds only waiting.`),
        scenarios("A full pod on one axis", "A full pod on three axes"),
        only(
          "gpu",
          fold(
            "On only a few {domain}s",
            p`A short ring moves less, so the network needs only ${value("all.dp_ring_floor_across")} tokens per {chip}.
            {link} needs ${value("all.dp_ring_floor_inside")}, and the larger of the two holds: ${value("all.dp_ring_floor")}.`,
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
        p`DP’s other limit is memory. At ${input("bytes_per_param")} bytes a parameter for the weight and Adam’s state, one {chip}
          holds at most ${value("dp_max_params")} parameters. This model has about ${value("params")}, and with its activations it
          ${either("all.dp_fits", t`fits`, t`does not fit`)}.`,
        p`Yet all those copies are the same. ZeRO-1 shards the optimizer’s state, and ZeRO-2 the gradients too. ZeRO-3, or
          **fully sharded data parallelism**, also shards the weights, and gathers each layer just before it is used.`,
        equation("all.fsdp_bytes"),
        h(
          "p",
          {},
          either(
            "all.fsdp_fits",
            t`Each {chip} keeps only its share of the state, and that fits.`,
            t`That is too much. FSDP does not shard activations, which follow a {chip}’s tokens: add {chip}s, recompute
            them, or take the batch in several microbatches.`,
          ),
        ),
        fold(
          "How the bytes are counted",
          p`A parameter takes 10 bytes for a bf16 weight and two fp32 moments; 12 with a bf16 gradient; 16 with an fp32 master weight; 18 if the gradient is
            fp32 too. Activations here are the two matmuls’ only, with nothing recomputed.`,
          p`A step holds ${value("total_bytes")} in all, and your {chip}s have ${value("cluster_hbm")}.`,
          only(
            "dense",
            p`The parameter count is a rough one. With gated layers and an untied head, feed-forward
            ${value("gated_params")}, attention ${value("attention_params")} and vocabulary ${value("vocab_params")} make ${value("counted_params")}.
            The times on this page count only the two matmuls’ ${value("mlp_params")}.`,
          ),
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
          forward pass, where the links were idle. So it moves 50% more data, yet needs the same minimum of tokens per {chip}.`,
        p`Divide the batch by that minimum to find how many {chip}s ${input("batch")} sequences can keep busy.`,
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
            "At FSDP’s limit",
            value("all.fsdp_fewest_days"),
            t`${value("all.dp_max_chips")} {chip}s, at ${value("domain")} to a {domain}`,
          ],
        ),
      ),
    ),
  );
}
