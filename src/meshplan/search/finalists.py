"""The best layouts found so far, and the cutoff that another must beat to join them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshplan.search.columns import Columns
from meshplan.search.space import Space
from meshplan.spec.columns import Array
from meshplan.spec.job import Job
from meshplan.trainers.registry import EXPORT_TARGETS

_HASH_PRIME = 2_097_169  # the hash's multiplier, a prime above any degree. Overflow is harmless.


@dataclass(frozen=True)
class Candidate:
    """A finished layout. Its score is its step time, or its fullness when looking for the leanest."""

    score: float
    space: Space
    row: dict[str, Any]

    @classmethod
    def at(cls, place: int, scores: Array, space: Space, rows: Columns) -> "Candidate":
        return cls(float(scores[place]), space, {key: column[place].item() for key, column in rows.items()})

    def job(self) -> Job:
        return self.space.job(self.row)


def families(space: Space, rows: Columns) -> Array:
    """Each row's family: a hash of its trainer and degrees. A ranking shows only the best of a family.

    LoRA and single chips have few degrees to choose, so there the ways to save memory are hashed too. A row
    that has not yet chosen those gets a hash that no finished layout has.
    """
    request, keys = space.request, ["tp", "cp", "pp", "ep"]
    if request.cluster.chips == 1 or request.recipe.lora:
        keys += ["offload", "recompute", "loss", *["zero"] * (request.cluster.chips > 1)]
    number = np.array([list(EXPORT_TARGETS).index(space.trainer.name)])
    for key in keys:
        number = number * _HASH_PRIME + rows.get(key, -1)
    return number


@dataclass
class Leaders:
    """The fastest layout of each family, for the `top` fastest families."""

    top: int
    ceiling: float = np.inf  # slower layouts are of no interest
    best: dict[int, Candidate] = field(default_factory=dict)

    def ranked(self) -> list[Candidate]:
        return sorted(self.best.values(), key=lambda each: each.score)[: self.top]

    @property
    def cutoff(self) -> float:
        """What a layout of a new family must beat."""
        return self.ranked()[-1].score if len(self.best) >= self.top else self.ceiling

    def cutoffs(self, family: Array) -> Array:
        cutoffs = np.full(family.shape, self.cutoff)
        for number, leader in self.best.items():
            cutoffs[family == number] = leader.score
        return cutoffs

    def offer(self, space: Space, rows: Columns, scores: Array) -> None:
        family = families(space, rows)
        scores = np.where(scores < self.cutoffs(family), scores, np.inf)
        while scores.size and scores[place := int(scores.argmin())] < self.cutoff:
            self.best[int(family[place])] = Candidate.at(place, scores, space, rows)
            self.best = {number: each for number, each in self.best.items() if each.score <= self.cutoff}
            scores[family == family[place]] = np.inf


@dataclass
class Finalists:
    safe: Leaders  # layouts whose verdict is "fits"
    possible: Leaders  # also those whose verdict is "tight"
    searched: int = 0  # layouts that were priced in full

    @classmethod
    def wanting(cls, top: int, ceiling: float = np.inf) -> "Finalists":
        return cls(Leaders(top, ceiling), Leaders(top, ceiling))

    def ranked(self) -> list[Candidate]:
        """A tight fit is offered only when nothing fits with a margin."""
        return self.safe.ranked() or self.possible.ranked()

    def could_rank(self, space: Space, rows: Columns, seconds: Array, fullness: Array | float = 0.0) -> Array:
        """Which rows could still enter the ranking, given lower bounds on their time and their fullness."""
        family = families(space, rows)
        safe = (fullness <= space.safe_fullness(rows)) & (seconds <= self.safe.cutoffs(family))
        return np.asarray(safe | ((fullness <= 1) & (seconds <= self.possible.cutoffs(family))))

    def offer(self, space: Space, rows: Columns, seconds: Array, fullness: Array) -> None:
        scores = seconds * (1 + 1e-9 * fullness)  # a tie goes to the layout that needs less memory
        self.safe.offer(space, rows, np.where(fullness <= space.safe_fullness(rows), scores, np.inf))
        self.possible.offer(space, rows, np.where(fullness <= 1, scores, np.inf))
