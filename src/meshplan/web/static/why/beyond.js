/** The chapters on experts, pipelines, the slow network, and what the roofline leaves out. */

import { h } from "../shell/dom.js";
import { link, set } from "../shell/store.js";
import { rooflineFigure } from "./data.js";
import { equation } from "./formulas.js";
import { ganttFigure } from "./gantt.js";
import { gapFigure } from "./gap.js";
import { timeBars, meter, outcome } from "./meters.js";
import { podDiagram } from "./pods.js";
import { beat, chapter, either, fold, input, moral, only, p, panel, t, value, verdict } from "./prose.js";
import { scenarios } from "./scenarios.js";

function denseAgainstSparse() {
  const bars = (/** @type {string} */ title, /** @type {string} */ scheme, heaviest = "all") =>
    h(
      "div",
      { class: "stack close" },
      h("p", { class: "spread" }, h("b", {}, title), verdict(scheme)),
      timeBars(scheme, [["Weights", "weights"]], [`${heaviest}.fsdp_comms`]),
    );
  return panel(
    "The same arithmetic, under FSDP",
    null,
    only("moe", bars("A dense layer", "twin.fsdp")),
    only("moe", bars("This layer of experts", "all.fsdp")),
    only("dense", bars("This dense layer", "all.fsdp", "sparse")),
    only("dense", bars("The same, as one of 16 experts", "sparse.fsdp", "sparse")),
  );
}

export function experts() {
  return chapter(
    "experts",
    "Why MoE needs large batches",
    beat(
      [
        p`A **mixture of experts** stores $E$ = ${input("experts")} feed-forward layers where a dense model has one, and sends each
          token through $k$ = ${input("active_experts")}. Arithmetic follows $k$. But some token will want every expert, so FSDP must
          move all $E$.`,
        only(
          "dense",
          p`This model is dense, and needs a batch of ${value("all.dp_min_batch")} tokens. With 16 experts and no more
          arithmetic it would need ${value("sparse.dp_min_batch")}. Drag $E$ to give it some, or load a model that has them.`,
        ),
        scenarios("Qwen3-30B-A3B on 512 H100", "DeepSeek-V3 on 2,048 H800"),
        equation("all.dp_min_tokens_per_chip"),
        only(
          "moe",
          p`A weight must be used on enough tokens to hide the time that it took to send, and each expert sees only
          $k$/$E$ of them. So the minimum batch is ${value("sparsity")} higher. On ${input("chips")} {chip}s a dense model would need a batch of
          ${value("twin.dp_min_batch")} tokens; this one needs ${value("all.dp_min_batch")}, and has ${value("batch_tokens")}.`,
        ),
        only(
          "moe",
          p`More experts do not help TP. Its limit follows the active width $k$·$F$, here ${value("active_width")}, and is ${value("tp_max")}.`,
        ),
        moral(p`Sparsity saves FLOPs, not bytes. The batch must grow by $E$/$k$ to make up for it.`),
      ],
      denseAgainstSparse(),
      only("moe", rooflineFigure("Experts push the roofline to the right")),
    ),
    only(
      "moe",
      only(
        "tpu",
        beat([
          p`The remedy is **EP**, or expert parallelism: leave the experts where they are, and move the tokens. On a torus its AllToAll
            passes through the chips in between, so its time depends on the slice’s shape and has no simple roofline. The Plan view
            estimates it. Choose a GPU to see the formulas for a switched network.`,
        ]),
      ),
    ),
    only(
      "moe",
      only(
        "gpu",
        beat(
          [
            p`The remedy is to leave the experts where they are, and move the tokens. In **expert parallelism** ${input("ep")} {chip}s
              share out the ${value("routed_experts")} routed experts. One AllToAll takes each token to its ${value("chosen_experts")},
              and another brings it back. Shared experts add no traffic.`,
            equation("ep_inside"),
            equation("ep_across"),
            p`As with TP, the batch cancels and width decides: $F$ must exceed ${value("ep_min_ffn")}, and is ${input("ffn")}. ${verdict("ep")}`,
            p`Across {domain}s there are two ways to hide the network’s time. Span only a few, so that one copy of a token serves
              several experts${either("ep_across", t``, t` (at this degree the group stays inside one {domain})`)}. Or make experts wider than
              ${value("ep_wide_min_ffn")}, which suffices however far they are spread.`,
          ],
          meter(
            "EP: one layer, forward, whole batch",
            "ep",
            ["{link}", "routed", "ep_inside"],
            ["Network", "routed", "ep_across"],
          ),
        ),
      ),
    ),
  );
}

export function pipelines() {
  return chapter(
    "pipeline",
    "Split the layers: pipelines",
    beat(
      [
        p`**Pipeline parallelism** cuts the model into ${input("pp")} stages of ${value("stage_layers")} layers. Only one activation crosses each
          boundary: ${value("pp_comms")} against ${value("pp_math")} of work, so it is ${verdict("pp")}`,
        p`The price is idleness. A stage has nothing to do until the one before has finished. Cutting the batch into
          $m$ = ${input("microbatches")} microbatches shrinks this **bubble**.`,
        equation("bubble"),
        p`The GPipe schedule runs all forward passes first. 1F1B (one forward, one backward) idles as long, but starts
          backward passes early. It holds the activations of ${value("in_flight")} microbatches
          at once, and GPipe those of ${value("gpipe_in_flight")}. Nothing waits for a weight’s gradient, so it can be put off to fill
          the gaps, which leaves ${value("deferred_bubble")} idle.`,
        scenarios("One microbatch", "Eight microbatches", "16 stages, 64 microbatches"),
        moral(
          p`${either(
            "pp_compute_bound",
            t`Pipelines barely use the links, so they go where the links are slowest.`,
            t`These stages are too thin to hide even one hop. Use fewer, with more layers in each.`,
          )}`,
        ),
        fold(
          "Pipelines with the other schemes",
          p`A stage has only ${value("stage_gradient_bytes")} of gradients to reduce, which eases DP, but it cannot start before its last
            microbatch. FSDP fits badly, since it would gather the weights again for every microbatch.`,
          p`TP and PP each divide the state as FSDP does. With both, a {chip} holds ${value("unsharded_state_bytes")} of it, or
            ${value("pipelined_state_bytes")} if it is sharded too.`,
          p`The hops on a pass’s critical path come to ${value("all_hops")}, or roughly ${value("hops_per_layer")} a layer.`,
          only(
            "gpu",
            p`That assumes a {domain}’s network cards work together. One {chip} alone would take ${value("lone_hop")} a hop.`,
          ),
        ),
      ],
      ganttFigure(),
    ),
  );
}

export function acrossDomains() {
  const figure = panel(
    "One layer, backward, across {domain}s",
    verdict("pods"),
    podDiagram(),
    timeBars("pods", [["Gradients", "weights"]]),
    outcome("pods"),
  );
  return chapter(
    "pods",
    "Across {domain}s",
    beat(
      [
        p`A {domain} ends at $G$ = ${input("domain")} {chip}s, and beyond it each {chip} has only $W_out$ = ${input("network_gbyte_s")} GB/s.
          So keep FSDP and TP inside, and join {domain}s with plain DP, whose AllReduce can finish late.`,
        p`Your ${input("chips")} {chip}s make ${value("slices")} equal slices. A larger slice has more network cards as well as more
          arithmetic, so its size cancels. What must be large enough is the batch of a whole slice.`,
        equation("pods_min_tokens_per_slice"),
        p`With ${input("batch")} sequences, a slice has ${value("slice_tokens")}. `,
        only("tpu", p`Inside a pod, your FSDP × TP split is ${verdict("fsdp_tp")}`),
        scenarios("One pod", "Two pods"),
        moral(
          p`The larger the {domain}, the more {chip}s share that minimum. Here a full one needs ${value("pods_min_tokens_per_chip")} tokens
            per {chip}, and you have ${value("tokens_per_chip")}.`,
        ),
      ],
      figure,
    ),
  );
}

export function reality() {
  const toPlan = h("a", { href: link({ view: "plan" }) }, "Plan");
  toPlan.onpointerenter = toPlan.onfocus = () => (toPlan.href = link({ view: "plan" }));
  toPlan.onclick = (click) => {
    click.preventDefault();
    set({ view: "plan" });
  };
  return chapter(
    "gap",
    "From ideal to real",
    beat(
      [
        p`A roofline says which limit you will meet, not how long a step takes. For ${value("dp")} groups of ${input("tp")} {chip}s,
          with ${input("batch")} sequences, it promises this much:`,
        equation("step_time"),
        p`The full estimate models the same layout as a real trainer runs it, and is fitted to published runs. It adds the matmuls
          that we dropped, and attention, which grows with the ${input("seq_len")} tokens of a sequence. Its kernels miss the peak, and
          its links overlap only in part.`,
        only(
          "moe",
          p`This layout moves every expert, which is why real MoE runs add EP and pipelines to it.`,
        ),
        p`The estimate needs a whole model, so the figure leaves out any edits of the shape. ${toPlan} runs it on every legal layout.`,
        moral(p`Use the roofline to rule layouts out, and the estimate to book the cluster.`),
        fold(
          "Bytes that a {chip} sends in a real step",
          p`With ${input("pp")} pipeline stages on top of this split, and attention’s collectives counted:`,
          equation("dp_sent_bytes"),
          equation("tp_sent_bytes"),
          p`On their own links those take ${value("dp_sent_time")} and ${value("tp_sent_time")}.`,
        ),
      ],
      gapFigure(),
    ),
  );
}
