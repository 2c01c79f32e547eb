"""Expert parallelism on a switched fabric. Shared experts add arithmetic but no traffic."""

from meshplan.roofline.expression import Symbol, larger, smaller, when
from meshplan.roofline.symbols import ALPHA_DOM, CHOSEN, EP, W_DOM, B, C, D, F, G, K, W
from meshplan.roofline.times import scheme_times

_IN_REACH = smaller(CHOSEN / EP, 1)
T_LOCAL = Symbol(
    "ep_inside",
    "T_inside",
    "both AllToAlls, over {link}",
    "s",
    4 * B * D / W * when(EP <= G, (EP - 1) / EP, (G - 1) / G) * _IN_REACH,
)
T_OUT = Symbol(
    "ep_across",
    "T_across",
    "both AllToAlls, over {network}",
    "s",
    when(EP <= G, 0, 4 * B * D / W_DOM * ((EP - G) / EP) * smaller(G * CHOSEN / EP, 1)),
)
EXPERT = scheme_times(
    "ep",
    "EP",
    "one layer's forward pass",
    math=4 * B * D * K * F / (EP * C),
    comms=when(EP <= G, T_LOCAL, larger(T_LOCAL, T_OUT)),
)

NARROW_MIN_WIDTH = Symbol(
    "ep_narrow_min_ffn",
    "F_narrow",
    "least F while a token reaches every {domain} of the group",
    "",
    ALPHA_DOM * larger(EP - G, 0) / K,
)
WIDE_MIN_WIDTH = Symbol(
    "ep_wide_min_ffn",
    "F_wide",
    "least F for EP over any number of {domain}s",
    "",
    G * ALPHA_DOM * (CHOSEN / K),
)
EP_MIN_WIDTH = Symbol(
    "ep_min_ffn", "F_min", "least F at which this EP is compute-bound", "", F * EXPERT.comms / EXPERT.math
)
