"""Questions whose answers follow the model and hardware in hand, and the marking of a reader's guess."""

from dataclasses import dataclass

from meshplan.errors import InputError
from meshplan.formatting import significant
from meshplan.roofline import dense, memory, pipeline, training
from meshplan.roofline.expression import Scope
from meshplan.roofline.walk import Walk
from meshplan.spec.quantity import parse_quantity

TOLERANCE = 0.1  # the sums are meant for the back of an envelope

ANSWERS = {
    "memory": memory.FEWEST_CHIPS,
    "chips": dense.CHIPS_AT_THIS_LINK,
    "width": dense.TP_MIN_WIDTH,
    "experts": dense.DP_MIN_BATCH,
    "bubble": pipeline.ENOUGH_MICROBATCHES,
    "days": training.DAYS,
}


@dataclass(frozen=True)
class Mark:
    right: bool
    comment: str


def exercise_scopes(walk: Walk) -> dict[str, Scope]:
    """The setting in which each question is asked."""
    alone, split = walk.scopes["all"], walk.scopes["split"]
    return {
        "memory": alone.but(bytes_per_param=16.0),
        "chips": alone,
        "width": split.but(tp=32.0),
        "experts": alone.but(experts=128.0, active_experts=8.0, shared_experts=0.0),
        "bubble": split.but(pp=12.0),
        "days": split.but(tokens=2e12, mfu=0.45),
    }


def mark(typed: str | float, answer: float) -> Mark:
    try:
        guess = parse_quantity(typed)
    except InputError as error:
        return Mark(False, str(error))
    if guess < 1e-30:
        return Mark(False, "Too low: the answer is above 0")
    if abs(guess / answer - 1) <= TOLERANCE:
        return Mark(True, "Right")
    factor = significant(max(guess / answer, answer / guess), 2)
    return Mark(False, f"{factor}× too {'high' if guess > answer else 'low'}")
