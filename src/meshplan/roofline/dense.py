"""Data, fully sharded and tensor parallelism, each on its own."""

from meshplan.roofline.expression import Expression, Symbol, ceil, larger, power_of_two_within, when
from meshplan.roofline.symbols import (
    ALPHA,
    ALPHA_DOM,
    DP,
    DP_AXES,
    SPARSITY,
    TORUS,
    TP,
    TP_AXES,
    W_ACROSS,
    W_DP,
    W_TP,
    B,
    C,
    D,
    E,
    F,
    G,
    K,
    W,
    at_least_one,
    unless_alone,
)
from meshplan.roofline.times import scheme_times

LAYER_FLOPS = Symbol("layer_flops", "Φ", "FLOPs of one layer's forward pass", "FLOPs", 4 * B * D * K * F)
LAYER_WEIGHTS = Symbol("layer_weights", "V_w", "one layer's two weight matrices", "bytes", 4 * D * E * F)
LAYER_ACTIVATIONS = Symbol(
    "layer_activations", "V_x", "one replica's input to a layer, and its output", "bytes", 4 * B * D / DP
)
PER_REPLICA = Symbol("tokens_per_replica", "b_DP", "tokens per data-parallel replica", "tokens", B / DP)
LIGHTER_UP_TO = Symbol(
    "activations_lighter_below",
    "b_even",
    "tokens per replica below which activations weigh less than weights",
    "tokens",
    E * F,
)

ACTIVATIONS_LIGHTER = Symbol(
    "activations_lighter",
    "lighter",
    "whether activations weigh less than weights",
    "flag",
    LAYER_WEIGHTS > LAYER_ACTIVATIONS,
)

DATA = scheme_times(
    "dp",
    "DP",
    "one layer's backward pass",
    math=8 * B * D * K * F / (DP * C),
    comms=unless_alone(DP, 8 * D * E * F / W_DP),
)
SHARDED = scheme_times(
    "fsdp",
    "FSDP",
    "one layer's forward pass",
    math=4 * B * D * K * F / (DP * C),
    comms=unless_alone(DP, 4 * D * E * F / W_DP),
)
TENSOR = scheme_times(
    "tp",
    "TP",
    "one layer's forward pass",
    math=4 * B * D * K * F / (TP * C),
    comms=unless_alone(TP, 4 * B * D / W_TP),
)


def _largest_group(inside: Expression, across: Expression) -> Expression:
    """A limit found on the fast link holds only if the group that it allows fits in one domain."""
    return when(inside <= G, inside, larger(G, across))


DP_RIDGE = Symbol("dp_ridge", "α_DP", "FLOPs per byte on the data-parallel group's links", "", C / W_DP)
DP_FLOOR = Symbol(
    "dp_min_tokens_per_chip",
    "b_min",
    "least tokens per {chip} at which DP or FSDP is compute-bound",
    "tokens",
    E / K * (C / W_DP),
)
DP_MIN_BATCH = Symbol("dp_min_batch", "B_min", "least batch for DP or FSDP", "tokens", DP * DP_FLOOR)
DP_MAX_CHIPS = Symbol(
    "dp_max_chips",
    "N_max",
    "most {chip}s that DP or FSDP keeps busy",
    "",
    at_least_one(
        when(
            TORUS,
            B * DP_AXES * K / (ALPHA * E),
            _largest_group(B * K / (ALPHA * E), B * K * W_ACROSS / (C * E)),
        )
    ),
)
CHIPS_AT_THIS_LINK = Symbol(
    "dp_chips_at_this_link",
    "N_W",
    "{chip}s that FSDP keeps busy if its links stay as they are",
    "",
    at_least_one(B / DP_FLOOR),
)
DP_MAX_DOMAINS = Symbol("dp_max_domains", "X_max", "{domain}s that those {chip}s fill", "", DP_MAX_CHIPS / G)
BUSY_SHARE = Symbol(
    "dp_busy_share",
    "u",
    "share of the time that a {chip} computes under DP or FSDP",
    "share",
    SHARDED.math / larger(SHARDED.math, SHARDED.comms),
)

DP_DOMAINS = Symbol("dp_domains", "X", "{domain}s that the data-parallel group spans", "", ceil(DP / G))
DP_FLOOR_ACROSS = Symbol(
    "dp_ring_floor_across",
    "b_across",
    "least tokens per {chip} that {network} needs, on a short ring",
    "tokens",
    SPARSITY * ALPHA_DOM * ((DP_DOMAINS - 1) / DP_DOMAINS),
)
DP_FLOOR_INSIDE = Symbol(
    "dp_ring_floor_inside",
    "b_inside",
    "least tokens per {chip} that {link} needs, on a short ring",
    "tokens",
    SPARSITY * ALPHA * when(DP <= G, (DP - 1) / DP, (G - 1) / G),
)
DP_RING_FLOOR = Symbol(
    "dp_ring_floor",
    "b_ring",
    "least tokens per {chip} on a few {domain}s",
    "tokens",
    larger(DP_FLOOR_ACROSS, DP_FLOOR_INSIDE),
)

TP_MAX_INSIDE = Symbol("tp_max_inside", "TP_inside", "largest TP that {link} could feed", "", K * F * W / C)
TP_MAX_ACROSS = Symbol(
    "tp_max_across", "TP_across", "largest TP that can be fed across {domain}s", "", K * F * W_ACROSS / C
)
TP_MAX = Symbol(
    "tp_max",
    "TP_max",
    "largest TP that is compute-bound, whatever the batch",
    "",
    when(TORUS, K * F * TP_AXES / ALPHA, _largest_group(TP_MAX_INSIDE, TP_MAX_ACROSS)),
)
TP_USABLE = Symbol(
    "tp_usable",
    "TP_usable",
    "largest power of two that is compute-bound",
    "",
    power_of_two_within(at_least_one(TP_MAX)),
)
TP_MIN_WIDTH = Symbol(
    "tp_min_ffn", "F_min", "least F at which this TP is compute-bound", "", TP * C / (K * W_TP)
)
TP_MAX_TWO_DOMAINS = Symbol(
    "tp_max_two_domains",
    "TP_two",
    "largest TP that {network} allows over exactly two {domain}s",
    "",
    G + K * F / ALPHA_DOM,
)
TP_MAX_RING = Symbol(
    "tp_max_ring",
    "TP_ring",
    "largest TP that {link} allows, on a short ring",
    "",
    TP_MAX_INSIDE * (G / (G - 1)),
)
