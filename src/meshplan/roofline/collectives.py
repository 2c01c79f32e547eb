"""Collectives on one array. Unlike the schemes' formulas, these keep the ring's factor (n - 1)/n."""

from meshplan.roofline.expression import Symbol, ceil, larger, smaller, when
from meshplan.roofline.symbols import CHOSEN, TORUS, W_DOM, G, W

V = Symbol("array_bytes", "V", "size of the whole array", "bytes")
MEMBERS = Symbol("members", "n", "{chip}s in the collective")
DOMAINS = Symbol("member_domains", "X", "{domain}s that the collective spans", "", ceil(MEMBERS / G))

_ONE_RING = V * (MEMBERS - 1) / (MEMBERS * W)
_TWO_LEVELS = V * larger((G - 1) / (G * W), (DOMAINS - 1) / (DOMAINS * W_DOM))
ALL_GATHER = Symbol(
    "all_gather",
    "T_AG",
    "an AllGather, or a ReduceScatter",
    "s",
    when(TORUS, _ONE_RING, when(MEMBERS <= G, _ONE_RING, _TWO_LEVELS)),
)
ALL_REDUCE = Symbol(
    "all_reduce", "T_AR", "an AllReduce: a ReduceScatter, then an AllGather", "s", 2 * ALL_GATHER
)
RING_HOP = Symbol("ring_hop", "T_hop", "one step round the ring", "s", ALL_GATHER / (MEMBERS - 1))
ALL_REDUCE_IN_NETWORK = Symbol(
    "all_reduce_in_network",
    "T_SHARP",
    "an AllReduce summed in the switches: twice as fast on paper, about 30% faster in practice",
    "s",
    ALL_REDUCE / 1.3,
)
ALL_TO_ALL = Symbol(
    "all_to_all",
    "T_A2A",
    "an AllToAll",
    "s",
    when(
        TORUS,
        V / (4 * W),
        when(MEMBERS <= G, V * (MEMBERS - 1) / (MEMBERS**2 * W), V * (DOMAINS - 1) / (DOMAINS**2 * W_DOM)),
    ),
)
TARGETS = Symbol(
    "targets_share", "p", "share of members that a token goes to", "share", smaller(CHOSEN / MEMBERS, 1)
)
RANDOM_TARGETS = Symbol(
    "random_targets_share",
    "p_random",
    "that share when the picks are independent, and so may coincide",
    "share",
    1 - (1 - 1 / MEMBERS) ** CHOSEN,
)
RAGGED_ALL_TO_ALL = Symbol(
    "ragged_all_to_all", "T_ragged", "an AllToAll to the chosen experts only", "s", ALL_TO_ALL * TARGETS
)
