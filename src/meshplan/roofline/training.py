"""A whole step and a whole run: the bytes that each chip sends, and the days that it takes."""

from meshplan.cost.calendar import DAY_S
from meshplan.roofline.dense import DP_MAX_CHIPS
from meshplan.roofline.expression import Expression, Scope, Symbol, smaller, when
from meshplan.roofline.memory import ACTIVE_PARAMS, PARAMS
from meshplan.roofline.symbols import C_SPEC, DP, DP_AXES, PP, TORUS, TP, W_DOM, W_TP, B, D, E, G, L, N, W

DP_SENT = Symbol(
    "dp_sent_bytes",
    "V_DP",
    "bytes that a {chip} sends in a step to reduce gradients",
    "bytes",
    2 * ((DP - 1) / DP) * (2 * PARAMS / (TP * PP)),
)
TP_SENT = Symbol(
    "tp_sent_bytes",
    "V_TP",
    "bytes that a {chip} sends in a step for four AllReduces a layer",
    "bytes",
    16 * (L / PP) * ((TP - 1) / TP) * (B / DP) * D,
)
# The TP ranks of a domain each reduce their own gradients, and so divide its way out among them.
_DP_LINK = when(TORUS, W * DP_AXES, when(N <= G, W, smaller(W, W_DOM / smaller(TP, G))))
DP_SENT_TIME = Symbol("dp_sent_time", "T_DP", "the gradients' time on their link", "s", DP_SENT / _DP_LINK)
TP_SENT_TIME = Symbol("tp_sent_time", "T_TP", "the activations' time on their link", "s", TP_SENT / W_TP)

TOKENS = Symbol("tokens", "T", "tokens in the whole run", "tokens")
MFU = Symbol("mfu", "MFU", "share of the peak that goes into the model's own FLOPs", "share")
RUN_FLOPS = Symbol("run_flops", "Φ_run", "FLOPs of the whole run", "FLOPs", 6 * ACTIVE_PARAMS * TOKENS)


def _days_on(chips: Symbol) -> Expression:
    """The MFU already holds every loss, so the peak is never derated here."""
    return RUN_FLOPS / (chips * C_SPEC * MFU * DAY_S)


DAYS = Symbol("days", "t", "time to train", "days", _days_on(N))
FEWEST_DAYS = Symbol(
    "fsdp_fewest_days",
    "t_FSDP",
    "time to train on the most {chip}s that FSDP keeps busy",
    "days",
    _days_on(DP_MAX_CHIPS),
)
STEP_AT_MFU = Symbol(
    "step_at_mfu", "T_MFU", "one step at this MFU", "s", 6 * ACTIVE_PARAMS * B / (N * C_SPEC * MFU)
)

_USUAL = ((1e9, "DP"), (30e9, "FSDP"), (100e9, "FSDP with TP inside a {domain}"))


def rule_of_thumb(scope: Scope) -> str:
    """What models of this size are usually trained with."""
    usual = next((schemes for limit, schemes in _USUAL if scope[PARAMS] < limit), "DP, TP and PP together")
    experts = "; with experts, prefer EP to TP and keep both to few {domain}s" if scope[E] > 1 else ""
    return f"Models of this size usually take {usual}{experts}."
