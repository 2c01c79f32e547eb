"""FSDP and TP together, and the best way to divide a fixed number of chips between them."""

import numpy as np

from meshplan.roofline.dense import LAYER_WEIGHTS
from meshplan.roofline.expression import ArgMin, Scope, Symbol, larger, smaller, sqrt, when
from meshplan.roofline.symbols import (
    ALPHA,
    DP,
    DP_AXES,
    TORUS,
    TP,
    TP_AXES,
    W_OUT,
    W_TP,
    B,
    C,
    D,
    E,
    F,
    G,
    K,
    L,
    N,
    W,
    at_least_one,
    unless_alone,
)
from meshplan.roofline.times import scheme_times
from meshplan.spec.columns import Array

T_DOMAIN = Symbol(
    "fsdp_inside", "T_inside", "gathering weights over {link}", "s", LAYER_WEIGHTS / (W * smaller(TP, G))
)
T_OUT = Symbol(
    "fsdp_across",
    "T_across",
    "gathering weights over {network}",
    "s",
    LAYER_WEIGHTS / (W_OUT * larger(G, TP)),
)
_GATHER = when(TORUS, 4 * D * E * F / (TP * W * DP_AXES), when(N <= G, T_DOMAIN, larger(T_DOMAIN, T_OUT)))
T_FSDP = Symbol("weights_time", "T_FSDP", "moving one layer's weights", "s", unless_alone(DP, _GATHER))
T_TP = Symbol(
    "activations_time",
    "T_TP",
    "moving one layer's activations",
    "s",
    unless_alone(TP, 4 * B * D / (DP * W_TP)),
)
MIXED = scheme_times(
    "fsdp_tp",
    "FSDP + TP",
    "one layer's forward pass",
    math=4 * B * D * K * F / (N * C),
    comms=larger(T_FSDP, T_TP),
)


def at_fixed_chips(scope: Scope, tp: Array | float) -> Scope:
    """The same chips, divided another way."""
    return scope.but(tp=tp, dp=scope[N] / tp, chips=scope[N])


def whole_splits(scope: Scope) -> Array:
    """The powers of two that divide the chips."""
    chips = round(scope[N])
    return 2.0 ** np.arange((chips & -chips).bit_length())


def _real_splits(scope: Scope) -> Scope:
    """The cost has steps and flat stretches, so scan it all, and then closely around the best."""
    chips = scope[N]
    coarse = np.unique(np.append(np.geomspace(1, chips, 200), [min(scope[G], chips), chips]))
    best = int(np.argmin(MIXED.comms.value(at_fixed_chips(scope, coarse))))
    near = np.linspace(coarse[max(best - 1, 0)], coarse[min(best + 1, len(coarse) - 1)], 400)
    return at_fixed_chips(scope, np.unique(np.append(near, coarse[best])))


DP_CROSSING = Symbol(
    "dp_crossing",
    "DP_cross",
    "the FSDP degree at which weights and activations take equally long",
    "",
    sqrt(B * N * DP_AXES / (E * F * TP_AXES)),
)
DP_OPT = Symbol(
    "dp_opt",
    "DP_opt",
    "the FSDP degree with least communication, allowing fractions",
    "",
    when(TORUS, smaller(larger(DP_CROSSING, 1), N), ArgMin(MIXED.comms, DP, _real_splits)),
)
TP_OPT = Symbol("tp_opt", "TP_opt", "the TP degree that goes with it", "", N / DP_OPT)
TP_BEST = Symbol(
    "tp_best",
    "TP_best",
    "the power of two with least communication",
    "",
    ArgMin(MIXED.comms, TP, lambda scope: at_fixed_chips(scope, whole_splits(scope))),
)
DP_BEST = Symbol("dp_best", "DP_best", "the FSDP degree that goes with it", "", N / TP_BEST)

BEST_RATIO = Symbol(
    "optimum_ratio",
    "r_opt",
    "arithmetic over communication where the two costs cross",
    "ratio",
    K / ALPHA * sqrt(B * F * DP_AXES * TP_AXES / (N * E)),
)
BEST_FLOOR = Symbol(
    "optimum_min_tokens_per_chip",
    "b_opt",
    "least tokens per {chip} at the best real-valued split",
    "tokens",
    ALPHA**2 * E / (DP_AXES * TP_AXES * K**2 * F),
)
BEST_MIN_BATCH = Symbol("optimum_min_batch", "B_opt", "least batch at that split", "tokens", N * BEST_FLOOR)
BEST_MAX_CHIPS = Symbol(
    "optimum_max_chips",
    "N_opt",
    "most {chip}s that such a split keeps busy",
    "",
    at_least_one(B / BEST_FLOOR),
)

_INSIDE = W * smaller(TP, G)
SPLIT_FLOOR = Symbol(
    "fsdp_tp_min_tokens_per_chip",
    "b_min",
    "least tokens per {chip} at which this split hides its weights",
    "tokens",
    E
    / K
    * when(TORUS, ALPHA / (TP * DP_AXES), C / when(N <= G, _INSIDE, smaller(_INSIDE, W_OUT * larger(G, TP)))),
)
SPLIT_MAX_CHIPS = Symbol(
    "fsdp_tp_max_chips",
    "N_max",
    "most {chip}s that hide their weights at this TP",
    "",
    at_least_one(B / SPLIT_FLOOR),
)

STEP_MATH = Symbol(
    "step_math", "T_step,math", "arithmetic of a step: backward is twice forward", "s", 3 * L * MIXED.math
)
FORWARD = Symbol("forward_time", "T_fwd", "a layer's forward pass", "s", larger(MIXED.math, MIXED.comms))
BACKWARD = Symbol(
    "backward_time",
    "T_bwd",
    "a layer's backward pass, which moves weights twice and activations once",
    "s",
    larger(2 * MIXED.math, 2 * T_FSDP, T_TP),
)
STEP = Symbol(
    "step_time",
    "T_step",
    "an ideal step: each pass takes the longer of its two times",
    "s",
    L * (FORWARD + BACKWARD),
)
