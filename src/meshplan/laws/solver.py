"""Minimising the summed Huber loss of log errors, for many starts or resamples at once.

A general optimiser spends its time in Python, one problem after another. Here every problem takes its
damped Gauss-Newton step in the same array operation, which is what makes a bootstrap quick.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meshplan.laws.surface import worth

Array = NDArray[np.float64]

HUBER_DELTA = 1e-3
# Unknowns are the logs of E, A, B, alpha, beta and the two decays, with the runs centred on their means.
_LOWER = np.log([1e-9, 1e-9, 1e-9, 0.005, 0.005, 0.01, 0.01])
_UPPER = np.log([1e5, 1e5, 1e5, 2.5, 2.5, 1e4, 1e4])
_MAX_STEPS = 300
_BLOCK = 20_000  # problems × runs in one array operation; more falls out of the cache


def huber(errors: Array) -> Array:
    size = np.abs(errors)
    inner = np.minimum(size, HUBER_DELTA)
    return inner * (size - inner / 2)


@dataclass(frozen=True)
class Problem:
    """Runs on log scales. With `unique` the repeated-data form is fitted."""

    params: Array
    tokens: Array
    loss: Array
    unique: Array | None
    centre: tuple[float, float]

    @classmethod
    def of(cls, params: Array, tokens: Array, loss: Array, unique: Array | None = None) -> Self:
        n, d = np.log(params), np.log(tokens)
        fresh = None if unique is None else np.log(np.minimum(unique, tokens)) - d.mean()
        return cls(n - n.mean(), d - d.mean(), np.log(loss), fresh, (n.mean(), d.mean()))

    def starts(self) -> Array:
        loss, rows = np.exp(self.loss), []
        for share, alpha, beta in product((0.3, 0.6, 0.9), (0.15, 0.35, 0.7), (0.15, 0.35, 0.7)):
            floor = share * loss.min()
            rest = (loss.mean() - floor) / 2
            rows.append([floor, rest, rest, alpha, beta, *(() if self.unique is None else (15, 5))])
        return np.log(rows)

    def constants(self, unknowns: Array) -> Array:
        """Rows of E, A, B, alpha, beta and any decays."""
        values = np.exp(unknowns)
        values[:, 1:3] *= np.exp(values[:, 3:5] * self.centre)
        return values

    def errors(self, unknowns: Array) -> tuple[Array, Array]:
        """Log errors [problem, run] and their derivatives [problem, unknown, run]."""
        floor, a, b, alpha, beta, *decays = np.exp(unknowns).T[:, :, None]
        n, d = self.params, self.tokens
        if self.unique is not None:
            suited = (np.log(alpha * a / (beta * b)) + beta * self.unique) / alpha
            d, _, d_by_decay = _discounted(d, self.unique, decays[0])
            n, n_by_suited, n_by_decay = _discounted(n, np.maximum(suited, n - 50), decays[1])
        size, data = a * np.exp(-alpha * n), b * np.exp(-beta * d)
        total = floor + size + data
        size, data = size / total, data / total
        slopes = [floor / total, size, data, -alpha * n * size, -beta * d * data]
        if self.unique is not None:
            pull = -size * n_by_suited  # the suited size moves with A, B and both exponents
            for index, by in enumerate((1, -1, 1 - alpha * suited, beta * self.unique - 1), start=1):
                slopes[index] = slopes[index] + pull * by
            slopes += [-beta * data * d_by_decay, -alpha * size * n_by_decay]
        return np.log(total) - self.loss, np.stack(slopes, axis=1)


def _discounted(amount: Array, fresh: Array, decay: Array) -> tuple[Array, Array, Array]:
    """The log of an effective amount, and its derivatives by `fresh` and by the log of `decay`."""
    fresh = np.minimum(fresh, amount)
    excess = np.expm1(amount - fresh)
    value = worth(excess, decay)
    left = 1 - (value - 1) / decay
    return fresh + np.log(value), 1 - (excess + 1) * left / value, (value - 1 - excess * left) / value


def _descend(problem: Problem, unknowns: Array, counts: Array) -> tuple[Array, Array]:
    """The minimum from each row of `unknowns`, and its objective. `counts` weights the runs in each."""
    width = unknowns.shape[1]
    lower, upper, identity = _LOWER[:width], _UPPER[:width], np.eye(width)
    unknowns = np.clip(unknowns, lower, upper)
    errors, slopes = problem.errors(unknowns)
    objective = (counts * huber(errors)).sum(axis=1)
    caution, live = np.ones(len(unknowns)), np.arange(len(unknowns))
    for _ in range(_MAX_STEPS):
        # Beyond delta the loss has no curvature. Caution lends it some: at 1 this is reweighted least
        # squares, which is safe but slow, and near 0 it is Newton's method, which is quick but overshoots.
        here, damping = unknowns[live], caution[live, None]
        reweighted = HUBER_DELTA / np.maximum(np.abs(errors), HUBER_DELTA)
        gradient = (slopes @ (counts[live] * reweighted * errors)[:, :, None])[:, :, 0]
        weights = counts[live] * np.where(reweighted < 1, reweighted * np.minimum(damping, 1), 1)
        curvature = (slopes * weights[:, None, :]) @ slopes.transpose(0, 2, 1)
        ridge = np.trace(curvature, axis1=1, axis2=2)[:, None] * (1e-13 + 1e-6 * damping**2)
        pinned = ((here <= lower) & (gradient > 0)) | ((here >= upper) & (gradient < 0))
        curvature += identity * (ridge + 1e12 * pinned)[:, None, :]
        step = np.linalg.solve(curvature, gradient[:, :, None])[:, :, 0]
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True), 1)
        trial = np.clip(here - step, lower, upper)
        new_errors, new_slopes = problem.errors(trial)
        gain = objective[live] - (counts[live] * huber(new_errors)).sum(axis=1)
        better = gain > 0
        unknowns[live[better]] = trial[better]
        objective[live[better]] -= gain[better]
        new_errors[~better], new_slopes[~better] = errors[~better], slopes[~better]
        caution[live] = np.maximum(caution[live] * np.where(better, 0.4, 5), 1e-4)
        going = (np.abs(gain) > 1e-9 * objective[live] + 1e-20) & (caution[live] < 1e6)
        live, errors, slopes = live[going], new_errors[going], new_slopes[going]
        if not live.size:
            break
    return unknowns, np.maximum(objective, 0)


def _block_size(problem: Problem) -> int:
    return max(_BLOCK // len(problem.loss), 1)


def best_fit(problem: Problem) -> tuple[Array, float]:
    """The unknowns, as one row, and the objective at the best minimum that any start reaches."""
    starts, size = problem.starts(), _block_size(problem)
    blocks = [starts[first : first + size] for first in range(0, len(starts), size)]
    ends = [_descend(problem, block, np.ones((len(block), len(problem.loss)))) for block in blocks]
    unknowns, objectives = (np.concatenate(each) for each in zip(*ends, strict=True))
    return unknowns[[objectives.argmin()]], float(objectives.min())


def bootstrap(problem: Problem, best: Array, resamples: int, progress: Callable[[int], None] | None) -> Array:
    """Refit to runs drawn with replacement. Seeded, so the same table always gives the same intervals."""
    random, runs, size = np.random.default_rng(0), len(problem.loss), _block_size(problem)
    found = [best[:0]]
    for first in range(0, resamples, size):
        block = min(size, resamples - first)
        counts = random.multinomial(runs, np.full(runs, 1 / runs), size=block).astype(float)
        found.append(_descend(problem, best.repeat(block, axis=0), counts)[0])
        if progress:
            progress(first + block)
    return np.concatenate(found)
