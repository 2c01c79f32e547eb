"""Branch and bound: walk down each space's tree, and drop a branch once a bound keeps it out of the ranking.

A layout is chosen in five steps, and each step multiplies the rows that have survived the one before:

1. a mesh: tp, cp, ep, etp and the microbatch, which set the time of a layer;
2. the depth of the pipeline, which with the mesh makes a branch;
3. a sharding: the ZeRO stage, its group, and what is offloaded;
4. a layer variant: recomputation, CUDA graphs and the overlap of expert traffic;
5. a schedule, with vpp and the layers taken off the first and last stages.

A row is a partly chosen layout. After each step it has a lower `bound` on its step time. From the third step
it also has a `least_fullness`: a lower bound on the share of a chip's memory that it needs. Both come from
the cost model itself, by giving each key that is not yet chosen its most favourable value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from meshplan.cost.arrays import Column, any_job, combine, take
from meshplan.cost.memory import least_bytes, least_host_bytes
from meshplan.cost.operations import Passes
from meshplan.cost.price import Price
from meshplan.cost.step import MicrobatchTimes, least_step_time
from meshplan.cost.table import Constants
from meshplan.search.cancelling import stop_if_cancelled
from meshplan.search.columns import Columns, concatenated, keep, size_of
from meshplan.search.finalists import Candidate, Finalists
from meshplan.search.space import Space
from meshplan.search.switches import FALLBACK_SWITCHES, LAYER_SWITCHES
from meshplan.spec.columns import FULL, NO_RECOMPUTE, ZERO_BUBBLE, Array

_AT_ONCE = 40_000  # rows priced together: few enough to stay in the processor's cache
_FIRST_BATCH = 200  # branches; the best of these set a cutoff that rules out most of the rest
_UNKNOWN_HOST_BYTES = 128 * 2**30  # for each chip, where the catalogue does not say
_TIMES = ("layer_s", "head_s", "embedding_s")


def _pieces(rows: Columns, size: int) -> Iterator[Columns]:
    return (keep(rows, slice(start, start + size)) for start in range(0, size_of(rows), size))


def _batches(size: int, first: int, most: int) -> Iterator[slice]:
    """Slices that start small and grow, so that early results can rule out later rows."""
    start, step = 0, min(first, most)
    while start < size:
        stop_if_cancelled()
        yield slice(start, start + step)
        start, step = start + step, min(4 * step, most)


@dataclass(frozen=True)
class Tree:
    """A space of layouts, with the constants that price it."""

    space: Space
    k: Constants

    def _best_case_variant(self, recompute: int) -> Columns:
        """The best case of a layer variant, legal or not: quickest with NO_RECOMPUTE, leanest with FULL."""
        space, variants = self.space, self.space.variants
        chosen = {key: variants[key].max() for key in LAYER_SWITCHES}
        if (
            len(set(zip(variants["recompute"], variants["recompute_modules"], strict=True))) == 1
            and not space.request.recipe.recompute_layers
        ):
            chosen |= {key: variants[key][0] for key in ("recompute", "recompute_modules")}
        else:
            chosen["recompute"] = recompute
        return {key: np.array(value) for key, value in (chosen | {"recompute_layers": 0}).items()}

    @cached_property
    def meshes(self) -> Columns:
        """Each legal pair of a dense and an expert mesh, with a lower bound on a microbatch's time."""
        space, found = self.space, []
        experts = {key: column[:, None] for key, column in space.experts.items()}
        quickest = self._best_case_variant(NO_RECOMPUTE) | {
            key: np.array(space.switches[key][0]) for key in FALLBACK_SWITCHES
        }
        step = max(_AT_ONCE // size_of(experts), 1)
        for batch in _batches(size_of(space.dense), step, step):
            rows = keep(space.dense, batch) | experts
            legal = space.legal(rows, space.choices.go_together(rows["tp"], rows["etp"]))
            times = Price(space.jobs(rows | quickest | {"offload": np.array(0)}), self.k).times
            seconds = (np.broadcast_to(each.total, legal.shape)[legal] for each in vars(times).values())
            expert, dense = np.nonzero(legal)
            found.append(
                {"expert": expert, "dense": dense + batch.start, **dict(zip(_TIMES, seconds, strict=True))}
            )
        return concatenated(found)

    def _bubble_share(self, pp: Array) -> Array:
        """The smallest bubble that any schedule has at each depth, as a share of 1F1B's."""
        options = self.space.schedules
        shares = np.where(options.rows["schedule"] >= ZERO_BUBBLE, 0.0, 1 / options.rows["vpp"])
        least = np.ones(options.groups.max() + 1)
        np.minimum.at(least, options.groups, shares)
        return least[pp]

    def _least_time(self, rows: Columns, priced: Price, *, sharded: bool) -> Array:
        times = MicrobatchTimes(*(Passes(rows[key]) for key in _TIMES))
        state_times = priced.state_times if sharded else None
        return np.asarray(
            least_step_time(priced.jobs, self.k, times, state_times, self._bubble_share(rows["pp"]))
        )

    @cached_property
    def branches(self) -> Columns:
        """Each mesh with each pipeline, in the order of a bound on its step."""
        space, none = self.space, np.zeros(0, dtype=int)
        found = [{"mesh": none, "pp": none, "bound": none}]
        if min(map(size_of, (space.dense, space.experts, space.variants, space.schedules.rows))) == 0:
            return found[0]
        meshes, chips, dense = self.meshes, space.request.cluster.chips, space.dense
        replica = dense["tp"] * dense["cp"]
        group = space.experts["ep"] * space.experts["etp"]
        for pp in np.unique(space.schedules.groups):
            stop_if_cancelled()
            divides = space.choices.divides_evenly(replica, dense["micro_batch"], pp)
            places = np.flatnonzero(divides[meshes["dense"]] & (chips // pp % group == 0)[meshes["expert"]])
            rows = keep(meshes, places) | {"pp": np.array(pp)}
            rows |= {
                "dp": chips // pp // replica[rows["dense"]],
                "micro_batch": dense["micro_batch"][rows["dense"]],
            }
            bound = self._least_time(rows, Price(space.jobs(rows), self.k), sharded=False)
            found.append({"mesh": places, "pp": np.full(len(places), pp), "bound": bound})
        rows = concatenated(found)
        return keep(rows, np.argsort(rows["bound"]))

    def with_mesh_keys(self, branches: Columns) -> Columns:
        """The branches with their meshes' keys (tp, cp and so on) in place of a mesh's index."""
        meshes = keep(self.meshes, branches["mesh"])
        dense = keep(self.space.dense, meshes.pop("dense"))
        experts = keep(self.space.experts, meshes.pop("expert"))
        return dense | experts | meshes | {"pp": branches["pp"], "bound": branches["bound"]}

    def with_shardings(self, rows: Columns) -> Columns:
        """Each legal sharding of some branches, with bounds on its step and its fullness."""
        space = self.space
        owners, options = space.shardings.after(space.sharding_group(rows))
        rows = space.with_fallbacks(keep(rows, owners) | options)
        if not size_of(rows):
            return rows | {"least_fullness": rows["bound"]}
        priced = Price(
            space.jobs(rows | self._best_case_variant(FULL) | {"cuda_graphs": np.array(0)}), self.k
        )
        fullness = self._least_fullness(priced)
        return rows | {"bound": self._least_time(rows, priced, sharded=True), "least_fullness": fullness}

    def with_variants(self, rows: Columns, found: Finalists | None) -> tuple[Columns, Price]:
        """Each row with each layer variant that could still rank, best first.

        The `Price` already holds every figure that does not depend on the schedule.
        """
        space = self.space
        grid, legal = space.joined_to_variants(
            rows, {key: column[:, None] for key, column in space.variants.items()}
        )
        priced = Price(space.jobs(grid), self.k)
        bound = least_step_time(
            priced.jobs, self.k, priced.times, priced.state_times, self._bubble_share(rows["pp"])
        )
        grid |= {
            "bound": bound,
            "least_fullness": self._least_fullness(priced),
        }
        if found:
            legal &= found.could_rank(space, grid, bound, grid["least_fullness"])
        variant, row = np.nonzero(legal)
        order = np.argsort(
            np.broadcast_to(grid["bound" if found else "least_fullness"], legal.shape)[legal], kind="stable"
        )
        variant, row = variant[order], row[order]

        def picked(column: Any) -> Any:
            return np.broadcast_to(column, legal.shape)[variant, row] if np.ndim(column) else column

        known = {
            name: combine(picked, getattr(priced, name)) for name in ("times", "state_times", "footprint")
        }
        flat = {key: np.broadcast_to(picked(column), row.shape) for key, column in grid.items()}
        return flat, Price(space.jobs(flat), self.k).knowing(**known)

    def with_schedules(self, rows: Columns, places: Array) -> tuple[Columns, Array]:
        """Each legal schedule of the rows at these indices, and the index of the row that each is for."""
        owners, options = self.space.schedules.after(rows["pp"][places])
        scheduled = keep(rows, places[owners]) | options
        legal = self.space.legal(scheduled)
        return keep(scheduled, legal), places[owners][legal]

    def price(self, rows: Columns, known: Price, owners: Array, *names: str) -> Price:
        """Price rows that differ from their `owners` in `known` only in schedule, reusing `names`."""
        return Price(self.space.jobs(rows), self.k).knowing(
            **{name: take(getattr(known, name), owners) for name in names}
        )

    def _within_host(self, priced: Price, fullness: Column, host_bytes: Column) -> Array:
        """`fullness`, but infinite where the host's RAM is too small, unless the user pinned `offload`."""
        if self.space.request.recipe.offload is not None or not any_job(host_bytes):
            return np.asarray(fullness)
        room = np.where(np.isfinite(known := priced.jobs.machine.host_bytes), known, _UNKNOWN_HOST_BYTES)
        return np.asarray(np.where(host_bytes > room, np.inf, fullness))

    def fullness(self, priced: Price) -> Array:
        return self._within_host(priced, priced.fullness, priced.host_bytes)

    def _least_fullness(self, priced: Price) -> Array:
        held = priced.jobs, priced.footprint, priced.state
        return self._within_host(priced, priced.fullness_at(least_bytes(*held)), least_host_bytes(*held))

    def _finish(self, rows: Columns, priced: Price, found: Finalists) -> None:
        """The last step: each schedule of each row, priced in full."""
        space = self.space
        most = max(_AT_ONCE // int(self.space.schedules.spans(rows["pp"])[1].max(initial=1)), 1)
        for batch in _batches(size_of(rows), most // 8 + 1, most):
            batch_rows = keep(rows, batch)
            places = batch.start + np.flatnonzero(
                found.could_rank(space, batch_rows, batch_rows["bound"], batch_rows["least_fullness"])
            )
            if not places.size:
                continue
            scheduled, owners = self.with_schedules(rows, places)
            if not owners.size:
                continue
            found.searched += len(owners)
            seconds = self.price(scheduled, priced, owners, "times", "state_times").step.total
            hopeful = np.flatnonzero(found.could_rank(space, scheduled, seconds, scheduled["least_fullness"]))
            hopeful = hopeful[np.argsort(seconds[hopeful], kind="stable")]
            # Memory takes longer to price than time. The fastest go first, as they may rule out the rest.
            for part in _batches(len(hopeful), 2000, _AT_ONCE):
                at = hopeful[part]
                at = at[
                    found.could_rank(space, keep(scheduled, at), seconds[at], scheduled["least_fullness"][at])
                ]
                if at.size:
                    survivors = keep(scheduled, at)
                    found.offer(
                        space,
                        survivors,
                        seconds[at],
                        self.fullness(self.price(survivors, priced, owners[at], "footprint")),
                    )

    def descend(self, branches: Columns, found: Finalists) -> None:
        """Take some branches through the remaining steps, and offer what survives to the ranking."""
        space, rows = self.space, self.with_mesh_keys(branches)
        rows = keep(rows, found.could_rank(space, rows, rows["bound"]))
        if not size_of(rows):
            return
        rows = self.with_shardings(rows)
        rows = keep(rows, np.argsort(rows["bound"], kind="stable"))
        most = max(_AT_ONCE // size_of(space.variants), 1)
        while True:
            # The cutoff falls as finalists come in, so the rows that are left are checked again each time.
            rows = keep(rows, found.could_rank(space, rows, rows["bound"], rows["least_fullness"]))
            if not size_of(rows):
                return
            self._finish(*self.with_variants(keep(rows, slice(most)), found), found)
            rows = keep(rows, slice(most, None))

    def leanest(self) -> Candidate | None:
        """The layout that needs least memory, or one near it. Its score is its need over the capacity."""
        if not size_of(self.branches):
            return None
        rows = self.with_mesh_keys(self.branches)
        for micro_batch in np.unique(rows["micro_batch"]):
            if found := self._leanest_of(keep(rows, rows["micro_batch"] == micro_batch)):
                return found
        return None

    def _leanest_of(self, branches: Columns) -> Candidate | None:
        """Try rows in batches, lowest memory bound first, and give the leanest of the first legal batch."""
        rows = concatenated([self.with_shardings(part) for part in _pieces(branches, _AT_ONCE // 10)])
        for part in _pieces(keep(rows, np.argsort(rows["least_fullness"], kind="stable")), _FIRST_BATCH):
            varied, priced = self.with_variants(part, None)
            for start in range(0, size_of(varied), _FIRST_BATCH):
                places = np.arange(start, min(start + _FIRST_BATCH, size_of(varied)))
                scheduled, owners = self.with_schedules(varied, places)
                if owners.size:
                    fullness = self.fullness(self.price(scheduled, priced, owners, "footprint"))
                    if np.isfinite(fullness.min()):
                        return Candidate.at(int(fullness.argmin()), fullness, self.space, scheduled)
        return None

    @cached_property
    def size(self) -> int:
        """How many layouts it has, before the trainer's rules on sharding, variants and schedules."""
        space, branches = self.space, self.branches
        if not size_of(branches):
            return 0
        # Branches with the same pipeline and dense mesh have the same options.
        width = size_of(space.dense)
        counts = np.bincount(branches["pp"] * width + self.meshes["dense"][branches["mesh"]])
        pp, dense = np.divmod(np.flatnonzero(counts), width)
        group = space.sharding_group(
            {"pp": pp, "tp": space.dense["tp"][dense], "cp": space.dense["cp"][dense]}
        )
        options = space.shardings.spans(group)[1] * space.schedules.spans(pp)[1]
        return int(counts[counts > 0] @ options) * size_of(space.variants)

    def with_space(self, space: Space) -> "Tree":
        """The same branches, for a recipe that changes only how gradients and moments are stored."""
        tree = replace(self, space=space)
        tree.__dict__.update(
            {name: self.__dict__[name] for name in ("meshes", "branches") if name in self.__dict__}
        )
        return tree


def _keep_heap() -> None:
    """Allocate and free a large block. glibc then reuses freed arrays, and does not unmap them."""
    np.empty(30 * 2**20, dtype=np.uint8)


def finalists(trees: list[Tree], top: int, ceiling: float = np.inf) -> Finalists:
    """The `top` best layouts of all the trees. Branches with the lowest bounds are searched first."""
    _keep_heap()
    found, done = Finalists.wanting(top, ceiling), [0] * len(trees)
    bounds = np.sort(np.concatenate([tree.branches["bound"] for tree in trees]))
    for batch in _batches(len(bounds), _FIRST_BATCH, _AT_ONCE // 4):
        if bounds[batch.start] > found.safe.cutoff:
            break
        for at, tree in enumerate(trees):
            end = int(
                np.searchsorted(
                    tree.branches["bound"], min(bounds[batch][-1], found.safe.cutoff), side="right"
                )
            )
            if end > done[at]:
                tree.descend(keep(tree.branches, slice(done[at], end)), found)
                done[at] = end
    return found
