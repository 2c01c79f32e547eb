"""Several pods: FSDP and TP inside each, and plain data parallelism between them."""

from meshplan.roofline.expression import Symbol, ceil
from meshplan.roofline.symbols import W_OUT, B, C, D, E, F, G, K, N, unless_alone
from meshplan.roofline.times import scheme_times

SLICES = Symbol("slices", "S", "equal slices, one to a {domain}", "", ceil(N / G))
SLICE_CHIPS = Symbol("slice_chips", "N_slice", "{chip}s in a slice", "", N / SLICES)
SLICE_TOKENS = Symbol("slice_tokens", "b_slice", "tokens per slice in one step", "tokens", B / SLICES)
PODS = scheme_times(
    "pods",
    "DP across {domain}s",
    "one layer's backward pass",
    math=8 * B * D * K * F / (N * C),
    comms=unless_alone(SLICES, 8 * D * E * F * SLICES / (N * W_OUT)),
)
SLICE_FLOOR = Symbol(
    "pods_min_tokens_per_slice",
    "b_min",
    "least tokens per slice at which {network} keeps up",
    "tokens",
    E / K * (C / W_OUT),
)
DOMAIN_FLOOR = Symbol(
    "pods_min_tokens_per_chip",
    "b_chip",
    "that minimum, shared among a full {domain}'s {chip}s",
    "tokens",
    SLICE_FLOOR / G,
)
