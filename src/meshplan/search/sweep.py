"""Price every layout of a space, and keep the few that could be shown."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from meshplan.cost.memory import TIGHT
from meshplan.cost.price import Price, microbatch_of, price
from meshplan.cost.table import Jobs
from meshplan.cost.tree import take
from meshplan.evidence.likeness import work_traits
from meshplan.evidence.tuning import Tuning
from meshplan.search.choices import keep
from meshplan.search.space import Grid, Space
from meshplan.spec.columns import Array, Layouts
from meshplan.spec.job import Job


def _keep_heap() -> None:
    """Once glibc has freed a block this large, it reuses freed arrays instead of paging them in afresh."""
    np.empty(30 * 2**20, dtype=np.uint8)


def priced_grids(space: Space, tuning: Tuning) -> Iterator[tuple[Grid, Jobs, Price]]:
    if not space.grids:
        return
    _keep_heap()
    request, one = space.request, np.array(1)
    k = tuning.constants_for([work_traits(request.model, request.cluster, request.workload, space.stack)])
    used = np.zeros(len(space.meshes["tp"]), dtype=bool)
    for grid in space.grids:
        used[grid.rows["mesh"]] = True
    unused = ("dp", "pp", "zero", "shard", "vpp", "schedule", "first_stage_less", "last_stage_less")
    meshes = Layouts(
        **keep(space.meshes, used), recompute=space.recomputes[:, None], **dict.fromkeys(unused, one)
    )
    table = Jobs.over(meshes, request.model, request.cluster, request.workload, space.stack, tuning.figures)
    microbatch, places = microbatch_of(table, k), np.cumsum(used) - 1
    for grid in space.grids:
        jobs = replace(table, layout=grid.layouts())
        yield grid, jobs, price(jobs, k, take(microbatch, places[grid.rows["mesh"]]))


@dataclass(frozen=True)
class Candidate:
    score: float
    space: Space
    grid: Grid
    place: int

    def job(self) -> Job:
        return self.space.job(self.grid.values(self.place))


@dataclass
class Finalists:
    """`roomy` and `tight` hold the fastest layout for each trainer and set of degrees."""

    roomy: dict[tuple[object, ...], Candidate] = field(default_factory=dict)
    tight: dict[tuple[object, ...], Candidate] = field(default_factory=dict)
    leanest: Candidate | None = None  # scored by fullness


def _score_to_beat(best: dict[tuple[object, ...], Candidate], top: int) -> float:
    return sorted(each.score for each in best.values())[top - 1] if len(best) >= top else np.inf


def _keep_fastest(
    best: dict[tuple[object, ...], Candidate],
    space: Space,
    grid: Grid,
    layouts: Layouts,
    scores: Array,
    top: int,
) -> None:
    rows = scores.shape[-1]
    scores = scores.reshape(-1, rows)
    by_row = scores.min(axis=0)
    bar = _score_to_beat(best, top)
    for _ in range(top):
        row = int(by_row.argmin())
        if not by_row[row] < bar:
            return
        tp, cp, ep = (int(column[row]) for column in (layouts.tp, layouts.cp, layouts.ep))
        key = space.trainer.name, tp, cp, int(layouts.pp), ep
        if key not in best or by_row[row] < best[key].score:
            best[key] = Candidate(float(by_row[row]), space, grid, int(scores[:, row].argmin()) * rows + row)
        by_row[(layouts.tp == tp) & (layouts.cp == cp) & (layouts.ep == ep)] = np.inf


def finalists(spaces: list[Space], tuning: Tuning, top: int, *, skip_slow: bool = False) -> Finalists:
    """`skip_slow` spares the memory of layouts too slow to place, so `leanest` holds only if none fits."""
    found = Finalists()
    for space in spaces:
        for grid, jobs, priced in priced_grids(space, tuning):
            if skip_slow and np.all(priced.step.total > _score_to_beat(found.roomy, top)):
                continue
            fullness = np.where(grid.legal, priced.fullness, np.inf)
            place = int(fullness.argmin())
            least = float(fullness.flat[place])
            if found.leanest is None or least < found.leanest.score:
                found.leanest = Candidate(least, space, grid, place)
            if least <= 1:
                scores = priced.step.total * (1 + 1e-9 * fullness)  # of two as fast, the leaner
                _keep_fastest(
                    found.roomy, space, grid, jobs.layout, np.where(fullness <= TIGHT, scores, np.inf), top
                )
                _keep_fastest(
                    found.tight, space, grid, jobs.layout, np.where(fullness <= 1, scores, np.inf), top
                )
    return found
