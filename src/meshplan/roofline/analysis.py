"""Every scheme's times, verdict and thresholds at one setting. Field names are the JSON keys."""

from dataclasses import dataclass

from meshplan.formatting import Result, count
from meshplan.roofline import dense, experts, memory, mixed, pipeline, pods, training
from meshplan.roofline.explanation import Explanation, explain, finite, with_their_terms
from meshplan.roofline.expression import Scope, Symbol
from meshplan.roofline.inputs import shape_of
from meshplan.roofline.setting import Setting, scope_of
from meshplan.roofline.symbols import EP, HBM, PP, TORUS, E, N
from meshplan.roofline.times import SchemeTimes
from meshplan.roofline.vocabulary import words_for
from meshplan.spec.hardware import Hardware
from meshplan.spec.model import Model

_WEIGHT_LIMITS = {"min_tokens_per_chip": dense.DP_FLOOR, "max_chips": dense.DP_MAX_CHIPS}
THRESHOLDS: dict[SchemeTimes, dict[str, Symbol]] = {
    dense.DATA: _WEIGHT_LIMITS,
    dense.SHARDED: _WEIGHT_LIMITS,
    dense.TENSOR: {"max_tp": dense.TP_MAX},
    mixed.MIXED: {
        "min_tokens_per_chip": mixed.SPLIT_FLOOR,
        "max_chips": mixed.SPLIT_MAX_CHIPS,
        "max_tp": dense.TP_MAX,
    },
    experts.EXPERT: {"min_ffn": experts.EP_MIN_WIDTH},
    pipeline.PIPELINE: {"min_stage_layers": pipeline.MIN_STAGE_LAYERS},
    pods.PODS: {"min_tokens_per_slice": pods.SLICE_FLOOR},
}
_HELD = {
    "dp": (memory.DP_BYTES, memory.DP_FITS),
    "fsdp": (memory.FSDP_BYTES, memory.FSDP_FITS),
    "fsdp_tp": (memory.MIXED_BYTES, memory.MIXED_FITS),
}
_TOTALS = {
    "dp_opt": mixed.DP_OPT,
    "best_dp": mixed.DP_BEST,
    "best_tp": mixed.TP_BEST,
    "bubble": pipeline.BUBBLE,
    "dp_sent_bytes": training.DP_SENT,
    "dp_sent_s": training.DP_SENT_TIME,
    "tp_sent_bytes": training.TP_SENT,
    "tp_sent_s": training.TP_SENT_TIME,
    "days": training.DAYS,
}


@dataclass(frozen=True)
class Scheme:
    title: str
    timed: str  # the work that the two times cover
    math_s: float
    comms_s: float
    exposed_s: float
    ratio: float | None  # None when nothing is communicated
    compute_bound: bool
    thresholds: dict[str, float]


@dataclass(frozen=True)
class Held:
    """Weights, training state and activations on one chip."""

    bytes: float
    fits: bool


@dataclass(frozen=True)
class Roofline(Result):
    inputs: dict[str, float]
    chips: int  # dp × tp; EP and PP are each taken on their own
    schemes: dict[str, Scheme]
    dp_opt: float
    best_dp: float
    best_tp: float
    bubble: float
    memory: dict[str, Held]
    dp_sent_bytes: float  # by one chip in a step, under DP × TP × PP
    dp_sent_s: float
    tp_sent_bytes: float
    tp_sent_s: float
    days: float
    notes: tuple[str, ...]
    formulas: tuple[Explanation, ...]  # empty unless they are asked for

    def __repr__(self) -> str:
        verdicts = ", ".join(
            f"{scheme.title} {'compute' if scheme.compute_bound else 'communication'}-bound"
            for scheme in self.schemes.values()
        )
        return f"<Roofline on {self.chips:,} chips: {verdicts}>"


def roofline(model: Model, hardware: Hardware, setting: Setting, *, explained: bool = False) -> Roofline:
    """`ep` and `pp` are among the schemes when their degree is above 1, and `pods` on a torus."""
    scope, words = scope_of(model, hardware, setting), words_for(hardware)
    absent = {experts.EXPERT: scope[EP] == 1, pipeline.PIPELINE: scope[PP] == 1, pods.PODS: not scope[TORUS]}
    present = [times for times in THRESHOLDS if not absent.get(times)]
    results = [each for times in present for each in (times.ratio, *THRESHOLDS[times].values())]
    results += [*(each for pair in _HELD.values() for each in pair), *_TOTALS.values()]
    used = with_their_terms(results, scope)
    return Roofline(
        inputs={symbol.key: scope[symbol] for symbol in used if symbol.key in scope.given},
        chips=round(scope[N]),
        schemes={
            times.key: Scheme(
                title=words.fill(times.title),
                timed=times.timed,
                math_s=scope[times.math],
                comms_s=scope[times.comms],
                exposed_s=scope[times.exposed],
                ratio=finite(scope[times.ratio]),
                compute_bound=bool(scope[times.compute_bound]),
                thresholds={name: scope[symbol] for name, symbol in THRESHOLDS[times].items()},
            )
            for times in present
        },
        memory={key: Held(scope[held], bool(scope[fits])) for key, (held, fits) in _HELD.items()},
        notes=(
            *model_notes(model, scope),
            *_ep_hint(scope),
            *_memory_hint(scope),
            words.fill(training.rule_of_thumb(scope)),
        ),
        formulas=tuple(explain(symbol, scope, words) for symbol in used if explained),
        **{name: scope[symbol] for name, symbol in _TOTALS.items()},
    )


def model_notes(model: Model, scope: Scope) -> tuple[str, ...]:
    shape, rough = shape_of(model), scope[memory.PARAMS]
    if abs(rough / shape.params - 1) <= 0.1:
        return shape.notes
    counted = f"Memory counts {count(rough)} parameters by a rough rule; the model has {count(shape.params)}."
    return (*shape.notes, counted)


def _memory_hint(scope: Scope) -> tuple[str, ...]:
    """Where it is the activations that do not fit, a real layout may well."""
    if scope[memory.FSDP_FITS] or scope[memory.STATE] / scope[N] > scope[HBM]:
        return ()
    return (
        "Memory here holds the whole batch's activations at once. Microbatches and recomputation need "
        "far less, and `meshplan plan` counts them.",
    )


def _ep_hint(scope: Scope) -> tuple[str, ...]:
    unused = scope[E] > 1 and scope[EP] == 1 and not scope[TORUS]
    return ("Set ep above 1 for the roofline of expert parallelism.",) if unused else ()
