"""Pipelining: cheap hops between stages, paid for with idle time."""

from meshplan.roofline.dense import LAYER_WEIGHTS
from meshplan.roofline.expression import Symbol, ceil, smaller, when
from meshplan.roofline.symbols import MICROBATCHES as M
from meshplan.roofline.symbols import PP, TORUS, W_ACROSS, W_OUT, B, C, D, F, K, L, W, unless_alone
from meshplan.roofline.times import scheme_times

STAGE_LAYERS = Symbol("stage_layers", "L_stage", "layers on the fullest stage", "", ceil(L / PP))
W_STAGE = Symbol("stage_link", "W_s", "bandwidth between stages", "bytes/s", when(TORUS, W, W_ACROSS))
PIPELINE = scheme_times(
    "pp",
    "PP",
    "one microbatch's forward pass through a stage",
    math=4 * (B / M) * D * K * F * STAGE_LAYERS / C,
    comms=unless_alone(PP, 2 * D * (B / M) / W_STAGE),
)
MIN_STAGE_LAYERS = Symbol(
    "pp_min_stage_layers", "L_min", "layers per stage that hide a hop", "", C / (2 * K * F * W_STAGE)
)
LONE_HOP = Symbol(
    "lone_hop", "T_lone", "a hop between {domain}s when one {chip} sends it all", "s", 2 * D * (B / M) / W_OUT
)
ALL_HOPS = Symbol(
    "all_hops", "T_hops", "the hops on a pass's critical path", "s", PIPELINE.comms * (M + PP - 2)
)
HOPS_PER_LAYER = Symbol(
    "hops_per_layer",
    "T_hops/L",
    "roughly that per layer, for m near 2·PP",
    "s",
    1.5 * (2 * B * D / (W_STAGE * L)),
)
STAGE_GRADIENTS = Symbol(
    "stage_gradient_bytes",
    "V_grad",
    "gradients that one stage has to reduce",
    "bytes",
    LAYER_WEIGHTS * L / PP,
)

BUBBLE = Symbol("bubble", "β", "idle share under GPipe and 1F1B", "share", (PP - 1) / (M + PP - 1))
ENOUGH_MICROBATCHES = Symbol(
    "microbatches_for_a_tenth", "m_10%", "microbatches at which a tenth of the step is idle", "", 9 * (PP - 1)
)
SLOTS = Symbol("slots", "S", "length of a GPipe or 1F1B step, in forward passes", "", 3 * (M + PP - 1))
# With too few microbatches to fill the pipe, the last one's round trip sets the length instead.
DEFERRED_SLOTS = Symbol(
    "deferred_slots",
    "S_dW",
    "that length when weight gradients wait for idle slots",
    "",
    when(PP <= M, 3 * M + PP - 1, 2 * (M + PP) - 1),
)
DEFERRED_BUBBLE = Symbol(
    "deferred_bubble",
    "β_dW",
    "idle share with deferred weight gradients",
    "share",
    1 - 3 * M / DEFERRED_SLOTS,
)
GPIPE_HELD = Symbol("gpipe_in_flight", "h_GPipe", "microbatches that GPipe holds at once", "", M)
HELD = Symbol("in_flight", "h_1F1B", "microbatches that 1F1B holds at once", "", smaller(PP, M))
