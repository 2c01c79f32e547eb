"""How far a job's real need of memory may lie from the estimate, and so how likely it is to fit.

The logarithm of need over estimate follows Student's t with two degrees of freedom, with one scale above the
estimate and another below it. Its tails are heavy because real trainers hold things that we do not know of.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from meshplan.catalog.constants import constants_file
from meshplan.spec.columns import Array
from meshplan.spec.job import CURRENT_YEAR, Job, Stack
from meshplan.spec.recipe import Recipe

SAFE = 0.95  # the least chance of fitting at which a job is said to fit
_VERIFIED = ("megatron", "torchtitan", "maxtext", "transformers")  # checked against their own code
_MEASURED = 0.6  # the factor on both scales, once the user has measured a peak on the same trainer
_LEAST_DOUBT = 1.25  # the least that a doubt widens by, as few published runs could show its size
_STEPS = np.exp(np.linspace(-0.6, 0.6, 13))  # factors by which the fit tries to move each figure


def _t_quantile(share: float) -> float:
    return float((2 * share - 1) / np.sqrt(2 * share * (1 - share)))


@dataclass(frozen=True)
class Doubts:
    """For each job, the reasons why its memory is less sure."""

    unverified: Any
    uneven: Any  # learned routing over several ranks
    measured: Any = False

    @classmethod
    def of(cls, jobs: Sequence[Job], sized: Sequence[Job] = ()) -> Self:
        """`sized` are the user's own runs that measured their memory."""
        return cls(
            np.array([is_unverified(job.stack, job.recipe) for job in jobs]),
            np.array(
                [
                    job.layout.ep > 1 and job.recipe.routing != "balanced" and not job.recipe.capacity_factor
                    for job in jobs
                ]
            ),
            np.isin([job.stack.framework for job in jobs], [run.stack.framework for run in sized]),
        )


def is_unverified(stack: Stack, stated: Recipe) -> bool:
    """Whether our count of memory is unchecked: another trainer, or an old release with no stated recipe."""
    is_known = stack.year >= CURRENT_YEAR or bool(stated.master_weights or stated.optimizer_state)
    return stack.framework not in _VERIFIED or not is_known


@dataclass(frozen=True)
class Odds:
    """The two scales for a verified trainer, and the factors by which each doubt widens the upper one."""

    above: float = 0.05
    below: float = 0.05
    unverified: float = 1.5
    uneven: float = 1.5

    def scales(self, doubts: Doubts) -> tuple[Array, Array]:
        narrowed = np.where(doubts.measured, _MEASURED, 1.0)
        widened = np.where(doubts.unverified, self.unverified, 1.0) * np.where(
            doubts.uneven, self.uneven, 1.0
        )
        return self.below * np.sqrt(widened) * narrowed, self.above * widened * narrowed

    def _scaled(self, doubts: Doubts, logarithm: Array) -> tuple[Array, Array]:
        below, above = self.scales(doubts)
        scale = np.where(logarithm > 0, above, below)
        return logarithm / scale, scale

    def fit_probability(self, doubts: Doubts, fullness: Array) -> Array:
        margin = self._scaled(doubts, -np.log(fullness))[0]
        return np.asarray(0.5 + margin / (2 * np.sqrt(2 + margin * margin)))

    def safe_fullness(self, doubts: Doubts) -> Array:
        """The largest share of the capacity that a job can need while its verdict is still "fits"."""
        return np.asarray(np.exp(-_t_quantile(SAFE) * self.scales(doubts)[1]))

    def interval(self, doubts: Doubts) -> tuple[Array, Array]:
        """The 80% interval of the need, as factors of the estimate."""
        below, above = self.scales(doubts)
        return np.exp(-_t_quantile(0.9) * below), np.exp(_t_quantile(0.9) * above)

    @classmethod
    def learnt(cls, doubts: Doubts, errors: Array, fullness: Array, ran_out: Array, weights: Array) -> Self:
        """The maximum-likelihood fit to left-out predictions. `errors` are log(predicted / measured).

        A run without a measured peak still shows whether it needed more or less than the capacity.
        """

        def negative_log_likelihood(odds: Self) -> float:
            scaled, scale = odds._scaled(doubts, -np.nan_to_num(errors))
            chance = odds.fit_probability(doubts, fullness)
            likelihood = np.where(
                np.isfinite(errors),
                (2 + scaled * scaled) ** -1.5 / scale,
                np.where(ran_out, 1 - chance, chance),
            )
            return float(-weights @ np.log(likelihood))

        odds = cls()
        for steps in (_STEPS, _STEPS, _STEPS**0.2):
            for name, value in asdict(odds).items():
                least = _LEAST_DOUBT if name in ("unverified", "uneven") else 0.0
                odds = min(
                    (replace(odds, **{name: max(value * step, least)}) for step in steps.tolist()),
                    key=negative_log_likelihood,
                )
        return odds


@cache
def shipped_odds() -> Odds:
    return Odds(**constants_file()["memory_odds"])
