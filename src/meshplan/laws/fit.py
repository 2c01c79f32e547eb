"""Fitting a scaling law to a user's runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from meshplan.errors import InputError, shown
from meshplan.laws import checks
from meshplan.laws.allocation import allocate, interval
from meshplan.laws.iso_flop import iso_flop
from meshplan.laws.result import Fit, Holdout, Prediction
from meshplan.laws.solver import Array, Problem, best_fit, bootstrap
from meshplan.laws.surface import Surface, training_flops
from meshplan.readers.loss_columns import counted_in
from meshplan.readers.losses import LossTable, Run
from meshplan.spec.law import MAX_RESAMPLES, Extent, Law, Repetition

DEFAULT_RESAMPLES = 1000
LEAST_RESAMPLES = 40  # with fewer, a 95% interval is just the extremes
_LEAST_REPEATING = 3
_BUDGETS = (1, 10, 100, 1000)  # times the largest run


def _columns(runs: Sequence[Run]) -> Array:
    """Sizes, tokens, losses and unique tokens."""
    rows = [(run.params, run.tokens, run.loss, run.unique_tokens or run.tokens) for run in runs]
    return np.array(rows).reshape(-1, 4).T


def _repeats(run: Run) -> bool:
    return run.tokens > 1.05 * (run.unique_tokens or np.inf)


def _problem(runs: Sequence[Run]) -> Problem:
    """The repeated-data form where enough runs repeat to fit its two further constants."""
    repeated = sum(map(_repeats, runs)) >= _LEAST_REPEATING and len(runs) >= checks.LEAST_RUNS + 2
    return Problem.of(*_columns(runs)[: 4 if repeated else 3])


def _predict(constants: Array, runs: Sequence[Run]) -> tuple[Prediction, ...]:
    params, tokens, _, unique = _columns(runs)
    predicted = replace(Surface(*constants), unique_tokens=unique).loss(params, tokens).tolist()
    return tuple(
        Prediction(run.line, run.params, run.tokens, run.loss, value, value / run.loss - 1)
        for run, value in zip(runs, predicted, strict=True)
    )


def _mean_error(predictions: Sequence[Prediction]) -> float:
    return float(np.mean([abs(each.error) for each in predictions]))


def _flops(run: Run) -> float:
    return float(training_flops(run.params, run.tokens))


def _holdout(runs: Sequence[Run]) -> Holdout | None:
    """Predict the large runs from those with a tenth of their FLOPs, or if too few, a third or a bit less."""
    runs = sorted(runs, key=_flops)
    for gap in (10, 3, 1.1):
        small = [run for run in runs if _flops(run) <= _flops(runs[-1]) / gap]
        if checks.can_fit(*_columns(small)[:2]):
            problem = _problem(small)
            predictions = _predict(problem.constants(best_fit(problem)[0])[0], runs[len(small) :])
            return Holdout(len(small), _flops(small[-1]), _mean_error(predictions), predictions)
    return None


def _law(table: LossTable, constants: Array, resamples: Array) -> Law:
    params, tokens, _, _ = _columns(table.runs)
    spans = {"params": params, "tokens": tokens, "tokens_per_param": tokens / params}
    floor, a, b, alpha, beta, *decays = constants.tolist()
    return Law(
        title=f"Fitted to {len(table.runs):,} runs in {PurePath(table.name).name}",
        E=floor,
        A=a,
        B=b,
        alpha=alpha,
        beta=beta,
        counts=counted_in(table.columns.get("params", "")),
        repetition=Repetition(token_decay=decays[0], param_decay=decays[1]) if decays else None,
        fitted_on=Extent.parse({key: (span.min(), span.max()) for key, span in spans.items()}),
        resamples=tuple(tuple(float(f"{value:.7g}") for value in row) for row in resamples.tolist()),
    )


def fit_law(
    table: LossTable, resamples: int = DEFAULT_RESAMPLES, progress: Callable[[int], None] | None = None
) -> Fit:
    """Fit, bootstrap and check a law. `progress` is told how many resamples are done."""
    if resamples and not LEAST_RESAMPLES <= resamples <= MAX_RESAMPLES:
        raise InputError(
            f"resamples is {shown(resamples)}. Use {LEAST_RESAMPLES} to {MAX_RESAMPLES:,}, or 0 for none."
        )
    # In a fixed order, so that the order of the file's rows cannot change the resamples.
    runs = sorted(table.runs, key=lambda run: (run.params, run.tokens, run.loss, run.unique_tokens or 0))
    params, tokens, loss, _ = _columns(runs)
    checks.check_fittable(table, params, tokens)

    plain, problem = Problem.of(params, tokens, loss), _problem(runs)
    plain_best, objective = best_fit(plain)
    best, law_objective = (plain_best, objective) if problem.unique is None else best_fit(problem)
    constants = problem.constants(best)[0]
    law = _law(table, constants, problem.constants(bootstrap(problem, best, resamples, progress)))
    surface, predictions = Surface.of(law), _predict(constants, table.runs)

    intervals = {}
    if resamples:
        others = surface.resampled(law)
        intervals = {name: interval(getattr(others, name)) for name in (*law.constants, "size_exponent")}
    largest = float(f"{max(map(_flops, runs)):.1g}")
    allocations = tuple(allocate(surface, law, times * largest) for times in _BUDGETS)
    holdout, error = _holdout(runs), _mean_error(predictions)
    fresh = _columns([run for run in runs if not _repeats(run)])
    iso = iso_flop(fresh[0], fresh[1], fresh[2], surface)

    undetermined = checks.why_undetermined(law, params, tokens, allocations[1])
    warnings = [undetermined] if undetermined else []
    warnings += checks.doubts(law, allocations[0], error, holdout, iso)
    if problem.unique is None and any(map(_repeats, runs)):
        warnings.append(
            f"Repeated tokens are counted as fresh: the repeated-data form needs {_LEAST_REPEATING} runs "
            f"that repeat, and {checks.LEAST_RUNS + 2} in all."
        )
    floor, a, b, alpha, beta = plain.constants(plain_best)[0].tolist()
    return Fit(
        E=floor,
        A=a,
        B=b,
        alpha=alpha,
        beta=beta,
        objective=objective,
        law=law.model_copy(update={"unconfirmed": tuple(warnings)}),
        law_objective=law_objective,
        mean_error=error,
        size_exponent=surface.size_exponent,
        intervals=intervals,
        determined=undetermined is None,
        allocations=allocations,
        holdout=holdout,
        iso_flop=iso,
        runs=predictions,
        columns=table.columns,
        skipped=table.skipped,
        notes=(*table.notes, *checks.caveats(params, bool(resamples), holdout, iso)),
        warnings=tuple(warnings),
    )
