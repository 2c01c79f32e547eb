"""Legal layouts drawn at random, for charts and tests."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshplan.cost.price import Price
from meshplan.formatting import GIB
from meshplan.search.columns import Columns, Options, concatenated, keep, size_of
from meshplan.search.request import PlanRequest
from meshplan.search.sweep import Tree
from meshplan.search.trees import trees_of
from meshplan.spec.profile import Profile

_TRIES = 8  # rounds of draws; the trainer's rules refuse most of each


def _one_each(rows: Columns, options: Options, groups: Any, rng: np.random.Generator) -> Columns:
    """Each row with one of its options, drawn at random. Rows that have none are dropped."""
    starts, counts = options.spans(groups)
    able = counts > 0
    return keep(rows, able) | keep(options.rows, starts[able] + rng.integers(counts[able]))


def _drawn(tree: Tree, count: int, rng: np.random.Generator) -> Columns:
    space = tree.space
    rows = tree.with_mesh_keys(keep(tree.branches, rng.integers(size_of(tree.branches), size=count)))
    rows = space.with_fallbacks(_one_each(rows, space.shardings, space.sharding_group(rows), rng))
    rows = _one_each(rows, space.schedules, rows["pp"], rng)
    rows, legal = space.joined_to_variants(
        rows, keep(space.variants, rng.integers(size_of(space.variants), size=size_of(rows)))
    )
    return keep({key: np.broadcast_to(column, legal.shape) for key, column in rows.items()}, legal)


def sample(trees: list[Tree], count: int, seed: int) -> list[tuple[Tree, Columns]]:
    """Up to `count` different layouts, shared evenly among the trees that have any."""
    rng, found = np.random.default_rng(seed), list[tuple[Tree, Columns]]()
    trees = [tree for tree in trees if size_of(tree.branches)]
    for at, tree in enumerate(trees):
        wanted = -(-(count - sum(size_of(rows) for _, rows in found)) // (len(trees) - at))
        parts: list[Columns] = []
        while len(parts) < _TRIES and sum(map(size_of, parts)) < 2 * wanted:
            parts.append(_drawn(tree, max(8 * wanted, 2000), rng))
        if parts and size_of(rows := concatenated(parts)):
            first = np.unique(np.column_stack(list(rows.values())), axis=0, return_index=True)[1]
            found.append((tree, keep(rows, np.sort(first)[:wanted])))
    return found


def each_row(rows: Columns) -> list[dict[str, Any]]:
    return [
        dict(zip(rows, values, strict=True))
        for values in zip(*(column.tolist() for column in rows.values()), strict=True)
    ]


@dataclass(frozen=True)
class CloudPoint:
    step_time_s: float
    allocated_gib: float
    fits: bool
    framework: str
    layout: dict[str, Any]  # the keys of `Layout`, and tp_overlap
    recipe: dict[str, Any]  # resolved


def cloud(
    request: PlanRequest, profile: Profile | None = None, points: int = 1500, *, limit: int | None = None
) -> list[CloudPoint]:
    """Speed against memory for a sample of the legal layouts."""
    found = []
    for tree, rows in sample(trees_of(request, profile, limit)[0], points, seed=0):
        space = tree.space
        priced = Price(tree.space.jobs(rows), tree.k)
        figures = (
            priced.step.total.tolist(),
            (priced.allocated / GIB).tolist(),
            (priced.fullness <= 1).tolist(),
        )
        found += [
            CloudPoint(seconds, gib, fits, space.stack.framework, *space.keys(row))
            for row, seconds, gib, fits in zip(each_row(rows), *figures, strict=True)
        ]
    return found
