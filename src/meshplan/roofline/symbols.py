"""The notation: what is given, and the few quantities that every scheme uses.

A layer is two matmuls, H[B,F] = X[B,D] W1[D,F] and Y[B,D] = H W2[F,D], on 2-byte elements.
The model follows chapters 5 and 12 of "How to Scale Your Model" (Austin et al., 2025).
"""

from meshplan.roofline.expression import Expression, Symbol, smaller, when

D = Symbol("hidden", "D", "width of the residual stream")
F = Symbol("ffn", "F", "width of the feed-forward layer, or of one expert")
L = Symbol("layers", "L", "layers")
E = Symbol("experts", "E", "experts in a layer, shared ones included")
K = Symbol("active_experts", "k", "experts that each token uses, shared ones included")
SHARED = Symbol("shared_experts", "s", "experts that every token uses")
ROUTED = Symbol("routed_experts", "E_r", "experts that the router chooses among", "", E - SHARED)
CHOSEN = Symbol("chosen_experts", "k_r", "experts that the router picks for a token", "", K - SHARED)
SPARSITY = Symbol("sparsity", "λ", "weights stored for each weight that a token uses", "ratio", E / K)
ACTIVE_WIDTH = Symbol("active_width", "F_active", "feed-forward width that one token meets", "", K * F)

B = Symbol("batch_tokens", "B", "tokens in one step, over all {chip}s", "tokens")
DP = Symbol("dp", "DP", "ways in which the batch is split")
TP = Symbol("tp", "TP", "ways in which each matmul is split")
PP = Symbol("pp", "PP", "pipeline stages")
EP = Symbol("ep", "EP", "{chip}s that share out a layer's experts")
MICROBATCHES = Symbol("microbatches", "m", "microbatches in a step")
DP_AXES = Symbol("dp_axes", "M_DP", "torus axes that carry data-parallel traffic")
TP_AXES = Symbol("tp_axes", "M_TP", "torus axes that carry tensor-parallel traffic")
N = Symbol("chips", "N", "{chip}s in all", "", DP * TP)
PER_CHIP = Symbol("tokens_per_chip", "b", "tokens per {chip} in one step", "tokens", B / N)

TORUS = Symbol("torus", "torus", "whether the {chip}s form a torus", "flag")
SUSTAINED = Symbol("sustained", "sustained", "whether speeds are derated to what is sustained", "flag")
C_SPEC = Symbol("peak_flops", "C_spec", "dense 16-bit peak of one {chip}", "FLOP/s")
W_SPEC = Symbol("link_bandwidth", "W_spec", "{link} bandwidth on paper, {link_basis}", "bytes/s")
W_OUT_SPEC = Symbol("network_bandwidth", "W_out,spec", "one {chip}'s share of {network}, on paper", "bytes/s")
C_FACTOR = Symbol("flops_factor", "f_C", "share of the peak that is sustained", "share")
W_FACTOR = Symbol("link_factor", "f_W", "share of {link} bandwidth that is sustained", "share")
W_OUT_FACTOR = Symbol("network_factor", "f_out", "share of {network} that is sustained", "share")
G = Symbol("domain", "G", "{chip}s in one {domain}")
HBM = Symbol("hbm_bytes", "HBM", "memory of one {chip}", "bytes")
W_HBM = Symbol("hbm_bandwidth", "W_HBM", "memory bandwidth of one {chip}", "bytes/s")


def _derated(spec: Symbol, factor: Symbol) -> Expression:
    return when(SUSTAINED, factor * spec, spec)


C = Symbol("flops", "C", "speed of one {chip}", "FLOP/s", _derated(C_SPEC, C_FACTOR))
W = Symbol("link", "W", "{link} bandwidth, {link_basis}", "bytes/s", _derated(W_SPEC, W_FACTOR))
W_OUT = Symbol(
    "network", "W_out", "one {chip}'s share of {network}", "bytes/s", _derated(W_OUT_SPEC, W_OUT_FACTOR)
)
W_DOM = Symbol("domain_egress", "W_dom", "bandwidth out of a whole {domain}", "bytes/s", G * W_OUT)
W_ACROSS = Symbol(
    "link_across", "W_across", "bandwidth of a group that spans {domain}s", "bytes/s", smaller(W, W_DOM)
)
ALPHA = Symbol("alpha", "α", "FLOPs that a {chip} does while {link} moves one byte", "", C / W)
ALPHA_DOM = Symbol("alpha_across", "α_dom", "FLOPs per byte that leaves a {domain}", "", C / W_DOM)
ALPHA_HBM = Symbol("alpha_hbm", "α_HBM", "FLOPs per byte read from a {chip}'s own memory", "", C / W_HBM)


def group_bandwidth(members: Symbol, axes: Symbol) -> Expression:
    return when(TORUS, W * axes, when(members <= G, W, W_ACROSS))


W_DP = Symbol(
    "dp_link", "W_DP", "bandwidth of the data-parallel group", "bytes/s", group_bandwidth(DP, DP_AXES)
)
W_TP = Symbol(
    "tp_link", "W_TP", "bandwidth of the tensor-parallel group", "bytes/s", group_bandwidth(TP, TP_AXES)
)


def unless_alone(members: Symbol, cost: Expression) -> Expression:
    """A group of one has nobody to talk to."""
    return when(members > 1, cost, 0)


def at_least_one(chips: Expression) -> Expression:
    """One chip alone never waits, so no limit on a group's size is lower."""
    return when(chips > 1, chips, 1)
