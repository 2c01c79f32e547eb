/** The opening: the answers in brief, one layer, arithmetic against communication, and collectives. */

import { h } from "../shell/dom.js";
import { follow } from "./answer.js";
import { equation } from "./formulas.js";
import { layerDiagram } from "./layer.js";
import { overlapTimeline } from "./meters.js";
import { beat, chapter, facts, fold, input, marked, moral, only, p, panel, said, t, value } from "./prose.js";
import { ringFigure } from "./ring.js";
import { scenarios } from "./scenarios.js";

export function opening() {
  const subject = h(
    "span",
    { class: "muted" },
    t`${said(({ model }) => model)} on ${said(({ hardware }) => hardware)}`,
  );
  return h(
    "header",
    {},
    h("h1", {}, "Why training is split the way it is"),
    beat(
      [
        p`More {chip}s share the arithmetic, but they also have to exchange data. Each way of splitting a model works until that
          communication takes longer than the arithmetic. This page finds that point for each.`,
        p`Drag a blue number, or click it and type: try ${input("chips")} {chip}s and a batch of ${input("batch")} sequences.
          Underlined results, such as ${value("tokens_per_chip")} tokens per {chip}, show their formula when you point at them.`,
        scenarios(
          "Llama 3.1 405B on 16,384 H100",
          "DeepSeek-V3 on 2,048 H800",
          "Llama 3 70B on 4,096 TPU v5p",
        ),
      ],
      panel(
        "In brief",
        subject,
        facts(
          [
            "FSDP needs",
            value("all.dp_min_tokens_per_chip"),
            t`tokens per {chip}; you have ${value("tokens_per_chip")}`,
          ],
          ["Most {chip}s for FSDP", value("all.dp_max_chips"), "at this batch"],
          ["TP can go up to", value("tp_usable"), t`at any batch; the exact limit is ${value("tp_max")}`],
          ["The split with least traffic", t`${value("dp_best")} × ${value("tp_best")}`, "FSDP × TP"],
        ),
        h(
          "p",
          { class: "muted" },
          said((answer) => answer.rule_of_thumb),
          " FSDP (fully sharded data parallelism) splits the batch and the stored weights. TP (tensor parallelism) splits each matmul.",
        ),
      ),
    ),
  );
}

/** @param {[label: string, name: string, unit?: string][]} rows */
const dials = (...rows) =>
  h(
    "div",
    { class: "dials" },
    rows.map(([label, name, unit]) =>
      h(
        "div",
        {},
        h("span", { class: "caption" }, marked(label)),
        h("span", {}, input(name), unit && ` ${unit}`),
      ),
    ),
  );

export function layer() {
  const notes = h("p", { class: "muted" });
  follow(notes, {}, (answer) => (notes.hidden = !(notes.textContent = answer.notes.join(" "))));
  return chapter(
    "layer",
    "One layer",
    beat(
      [
        p`Most of a transformer’s work is in its feed-forward layers, so take a layer to be just two matmuls. A step’s
          $B$ = ${value("batch_tokens")} tokens, each $D$ numbers wide, are widened to $F$ and narrowed again.`,
        only(
          "moe",
          p`This model is a mixture of experts. It stores $E$ = ${value("experts")} such pairs in each layer, and a token
          passes through $k$ = ${value("active_experts")} of them.`,
        ),
        only(
          "dense",
          p`$E$ counts a layer’s experts, and $k$ those that a token uses. In a dense model both are 1.`,
        ),
        equation("layer_flops"),
        p`The backward pass costs twice that. Every number takes two bytes. Attention, the gate matrix and latency are left out,
          which is fair up to about 32k of context; a later chapter puts them back.`,
      ],
      panel(
        "A layer’s arrays, to log scale",
        null,
        layerDiagram(),
        dials(
          ["Width $D$", "hidden"],
          ["Feed-forward $F$", "ffn"],
          ["Layers $L$", "layers"],
          ["Experts $E$", "experts"],
          ["Active $k$", "active_experts"],
          ["Shared $s$", "shared_experts"],
        ),
        notes,
      ),
    ),
  );
}

export function computeAndCommunication() {
  return chapter(
    "clocks",
    "Arithmetic and communication",
    beat(
      [
        p`A {chip} computes and communicates at once, so a layer takes as long as the slower of the two. When arithmetic is the
          slower, the layer is **compute-bound** and the links cost nothing. Otherwise the {chip} waits.`,
        p`One number describes the hardware. It is the **ridge**: how many FLOPs a {chip} must do for each byte that it sends,
          if it is never to wait.`,
        equation("alpha"),
        only(
          "gpu",
          p`Past $G$ = ${value("domain")} {chip}s, traffic leaves the {domain}. Together, its {chip}s’ network cards carry
          ${value("domain_egress")}.`,
        ),
        only(
          "tpu",
          p`That is for one axis of the torus. A group that spreads over more axes has that much more bandwidth.`,
        ),
        p`There are only two things to move. **Weights** cost the same whatever the batch; **activations** grow with it. Drag the
          batch, now ${input("batch")} sequences, and switch the figure between the two.`,
        moral(p`Every limit below is the point at which communication takes as long as arithmetic.`),
      ],
      overlapTimeline(),
      panel(
        "The hardware",
        h(
          "span",
          { class: "muted" },
          said(({ hardware }) => hardware),
        ),
        dials(
          ["Peak $C$", "peak_tflops", "TFLOP/s"],
          ["{link} $W$", "link_gbyte_s", "GB/s"],
          ["Network $W_out$", "network_gbyte_s", "GB/s"],
          ["Per {domain} $G$", "domain"],
          ["Memory", "hbm_gb", "GB"],
        ),
        h(
          "p",
          { class: "muted" },
          t`With speeds set to Sustained, $C$ is multiplied by ${input("flops_factor")}, $W$ by ${input("link_factor")}
          and $W_out$ by ${input("network_factor")}. Where eight-bit numbers double $C$, they also halve the bytes, so no limit moves. The ridge of a
          {chip}’s own memory is only ${value("alpha_hbm")}.`,
        ),
      ),
    ),
  );
}

export function collectives() {
  return chapter(
    "collectives",
    "How {chip}s exchange data",
    beat(
      [
        p`Three **collectives** carry nearly all the traffic. An **AllGather** gives every {chip} the whole of an array that was cut
          into shards. A **ReduceScatter** sums everyone’s copy and leaves each with one shard. An **AllReduce** leaves each with
          the whole sum: it is a ReduceScatter followed by an AllGather.`,
        p`Put ${input("members")} {chip}s in a ring, with an array of ${input("array_gb")} GB. At each hop, all of them pass one chunk on.`,
        equation("all_gather"),
        moral(
          p`More {chip}s mean more hops but smaller chunks. The time hardly changes: it is about the array’s size over the bandwidth.`,
        ),
        fold(
          "AllToAll, and summing in the switch",
          p`An **AllToAll** deals each {chip}’s shard out among the others, and is much cheaper.`,
          equation("all_to_all"),
          only(
            "moe",
            p`A token goes only to its experts: to ${value("targets_share")} of the {chip}s at most, or to
            ${value("random_targets_share")} if its experts fall on them at random. That cuts the time to ${value("ragged_all_to_all")}.`,
          ),
          only(
            "gpu",
            p`Switches that do the summing themselves bring the AllReduce to about ${value("all_reduce_in_network")}. Between {domain}s, an AllToAll
            may get under half of its bandwidth on paper.`,
          ),
        ),
      ],
      ringFigure(),
    ),
  );
}
