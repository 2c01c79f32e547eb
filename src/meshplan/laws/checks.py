"""Whether a table of runs can support a law, and an allocation from it."""

import numpy as np

from meshplan.errors import InputError
from meshplan.formatting import count
from meshplan.laws.result import Allocation, Holdout, IsoFlop
from meshplan.laws.solver import Array
from meshplan.readers.losses import LossTable
from meshplan.spec.law import Law

LEAST_RUNS = 6  # one more than the plain form has constants
_LEAST_LEVELS = 3  # a power law with a floor has three constants
WIDE = 3  # if the best size's interval spans more than this factor, it counts as undetermined
_POOR = 0.03  # a mean error that gets a warning
_CHECKPOINTS = 8  # rows for each size, from which they are probably not separate runs


def _levels(values: Array) -> int:
    """Distinct values, with those within 2% of each other taken as one."""
    levels, last = 0, 0.0
    for value in np.unique(values):
        if value > 1.02 * last:
            levels, last = levels + 1, value
    return levels


def can_fit(params: Array, tokens: Array) -> bool:
    return len(params) >= LEAST_RUNS and min(_levels(params), _levels(tokens)) >= _LEAST_LEVELS


def check_fittable(table: LossTable, params: Array, tokens: Array) -> None:
    if can_fit(params, tokens):
        return
    listed = "; ".join(f"line {row.line}: {row.reason}" for row in table.skipped[:5])
    more = f"; and {len(table.skipped) - 5:,} more" if len(table.skipped) > 5 else ""
    unusable = f" Unusable rows: {listed}{more}." if listed else ""
    if len(params) < LEAST_RUNS:
        raise InputError(
            f"{table.name} has too few usable runs: {len(params)}, where a law's five constants need at "
            f"least {LEAST_RUNS}. Add runs at other sizes and token counts.{unusable}"
        )
    levels, what = min((_levels(params), "model size"), (_levels(tokens), "token count"))
    raise InputError(
        f"{table.name} cannot determine a law or an allocation: its runs have only {levels} "
        f"{what}{'s' if levels > 1 else ''}. Add runs so that there are at least {_LEAST_LEVELS}.{unusable}"
    )


def why_undetermined(law: Law, params: Array, tokens: Array, far: Allocation) -> str | None:
    """`far` is the allocation at a budget well past the runs."""
    n, d = np.log(params), np.log(tokens)
    # How far each run's tokens are from the straight line that relates tokens to size.
    off_line = d - np.polyval(np.polyfit(n - n.mean(), d, 1), n - n.mean())
    by_size, by_tokens = np.ptp(law.A / params**law.alpha), np.ptp(law.B / tokens**law.beta)
    if off_line.std() < 0.1:
        cause = (
            "size and tokens move together in every run, so their effects cannot be told apart. "
            "Train some sizes on several times more, and fewer, tokens"
        )
    elif min(by_size, by_tokens) <= 1e-3 * max(by_size, by_tokens, law.E) or not (
        0.01 < min(law.alpha, law.beta) <= max(law.alpha, law.beta) < 2
    ):
        cause = (
            "loss does not fall as a power of both size and tokens. Check the columns, and leave out "
            "runs that diverged"
        )
    elif far.params_range and far.params_range[1] > WIDE * far.params_range[0]:
        cause = (
            f"at {count(far.flops)} FLOPs the best size may be anywhere from {count(far.params_range[0])} to "
            f"{count(far.params_range[1])}. Add runs over a wider range of sizes and tokens a parameter"
        )
    else:
        return None
    return f"These runs cannot determine the allocation: {cause}."


def doubts(
    law: Law, near: Allocation, error: float, holdout: Holdout | None, iso: IsoFlop | None
) -> list[str]:
    """Signs that the law's form, or its intervals, should not be trusted. `near` is at the largest run."""
    found = []
    if error > _POOR:
        found.append(
            f"The law misses its own runs by {error:.1%} on average. Barely trained checkpoints, repeated "
            "data without a unique-tokens column, or mixed recipes do this."
        )
    if holdout and holdout.mean_error > _POOR:
        found.append(
            f"Fitted to the small runs, the law misses the largest by {holdout.mean_error:.1%} on average, "
            "so expect more beyond them."
        )
    if law.fitted_on:
        least, most = law.fitted_on.tokens_per_param
        if not least <= near.tokens_per_param <= most:
            found.append(
                f"The fitted best is {count(near.tokens_per_param)} tokens a parameter, but the runs span "
                f"{count(least)} to {count(most)}: the best lies outside them."
            )
    exponent = law.beta / (law.alpha + law.beta)
    if iso and abs(iso.size_exponent - exponent) > 0.1:
        found.append(
            f"The law grows size as FLOPs^{exponent:.2f}, but the iso-FLOP curves give "
            f"FLOPs^{iso.size_exponent:.2f}. Trust neither far past the runs."
        )
    return found


def caveats(params: Array, resampled: bool, holdout: Holdout | None, iso: IsoFlop | None) -> list[str]:
    """What was not checked, and why."""
    found = []
    if not resampled:
        found.append("No intervals, so the allocation's uncertainty is unchecked: resamples is 0.")
    elif len(params) >= _CHECKPOINTS * _levels(params):
        found.append("Rows count as independent runs. If they are checkpoints, the intervals are too narrow.")
    if holdout is None:
        found.append("No check on the largest runs: too few would be left to fit without them.")
    if iso is None:
        found.append(
            "No iso-FLOP analysis: it needs two budgets, each with runs on both sides of its best size."
        )
    return found
