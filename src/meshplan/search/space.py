"""The legal layouts of a request, as grids whose axes are schedules, recomputation and all the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.search.choices import FEW, Choices, Columns, TooLargeError, keep
from meshplan.search.request import PlanRequest
from meshplan.spec.columns import RECOMPUTES, SCHEDULES, Array, Layouts, Recipes
from meshplan.spec.job import Job, Layout, Stack
from meshplan.spec.stages import SPLITS_BACKWARD
from meshplan.trainers.base import Candidates, Rule, Trainer
from meshplan.trainers.presets import Situation, resolved_recipe
from meshplan.trainers.registry import EXPORT_TARGETS, TRAINERS, trainer_named, trainer_of_framework

MAX_LAYOUTS = 12_000_000  # a larger search is made with coarser choices
_MAX_MESHES = 250_000  # all are priced at once
# What it costs to look at a mesh for one pipeline, at a row, and at a layout that may be illegal, in layouts.
_MESH_COST, _ROW_COST, _CELL_COST = 0.2, 1.0, 0.05
_LEAST_EFFORT = 1_000_000
_GRID_SIZE = 60_000  # layouts priced at once: few enough to stay in the processor's cache
_MESHES_AT_ONCE = 8192
_SCHEDULE_KEYS = ("schedule", "vpp", "first_stage_less", "last_stage_less")


@dataclass(frozen=True)
class Grid:
    """Rows are kept small, as places in the meshes, and spelt out only to be priced."""

    meshes: Columns
    rows: Columns  # mesh, dp, zero and shard
    pp: int
    recomputes: Array
    schedules: Array
    legal: Array

    def layouts(self) -> Layouts:
        rows = {key: column.astype(int) for key, column in self.rows.items()}
        return _layouts(keep(self.meshes, rows["mesh"]) | rows, self.pp, self.recomputes, self.schedules)

    def values(self, place: int) -> dict[str, Any]:
        """The keys of one layout, by its place in the flattened grid."""
        schedule, recompute, row = np.unravel_index(place, self.legal.shape)
        own = {key: column[row].item() for key, column in self.rows.items()}
        mesh = own.pop("mesh")
        values = own | {key: column[mesh].item() for key, column in self.meshes.items()} | {"pp": self.pp}
        values |= zip(_SCHEDULE_KEYS, self.schedules[schedule].tolist(), strict=True)
        return values | {
            "recompute": RECOMPUTES[self.recomputes[recompute]],
            "schedule": SCHEDULES[values["schedule"]],
        }


@dataclass(frozen=True)
class Space:
    """One trainer's layouts."""

    request: PlanRequest
    trainer: Trainer
    stack: Stack
    meshes: Columns
    recomputes: Array
    grids: list[Grid]
    unmet: str | None  # the rule that leaves it no layout

    @property
    def size(self) -> int:
        return sum(int(np.count_nonzero(grid.legal)) for grid in self.grids)

    def job(self, values: dict[str, Any]) -> Job:
        layout = {key: value for key, value in values.items() if key != "tp_overlap"}
        return Job.parse(
            {
                "model": self.request.model,
                "cluster": self.request.cluster,
                "workload": self.request.workload,
                "layout": Layout(**layout),
                "recipe": self.request.recipe,
                "stack": self.stack.model_copy(update={"tp_overlap": values["tp_overlap"]}),
            }
        )


@dataclass
class _Allowance:
    """The layouts that a search may still price, and the effort that it may spend to find them."""

    layouts: float
    effort: float

    def spend(self, *, layouts: int = 0, effort: float = 0) -> None:
        self.layouts -= layouts
        self.effort -= effort
        if min(self.layouts, self.effort) < 0:
            raise TooLargeError


def _rows(choices: Choices, meshes: Columns, pp: int) -> Iterator[Columns]:
    """The meshes that suit this pipeline, with their dp and each sharding, a few thousand at a time."""
    stage, batch = choices.request.cluster.chips // pp, choices.request.workload.global_batch
    dp, spare = np.divmod(stage, meshes["tp"] * meshes["cp"])
    wanted = (spare == 0) & (stage % (meshes["ep"] * meshes["etp"]) == 0)
    wanted &= batch % (np.maximum(dp, 1) * meshes["micro_batch"]) == 0
    if choices.pinned("dp"):
        wanted &= dp == choices.request.layout.dp
    places = np.flatnonzero(wanted)
    for start in range(0, len(places), _MESHES_AT_ONCE):
        some = places[start : start + _MESHES_AT_ONCE]
        rows = choices.shardings(keep(meshes, some) | {"dp": dp[some], "mesh": some}, pp)
        if len(rows["mesh"]):
            yield rows


def _layouts(rows: Columns, pp: int, recomputes: Array, schedules: Array) -> Layouts:
    columns = {key: column for key, column in rows.items() if key != "mesh"}
    columns |= {key: schedules[:, index, None, None] for index, key in enumerate(_SCHEDULE_KEYS)}
    return Layouts(pp=np.array(pp), recompute=recomputes[:, None], **columns)


def _stack(request: PlanRequest, trainer: Trainer) -> Stack:
    usual = dict(trainer.stack)
    if request.layout.schedule in SPLITS_BACKWARD and not trainer.for_tpus:
        usual["compile"] = False  # torch cannot split the backward pass of a compiled block
    pinned = {key: getattr(request.stack, key) for key in request.stack.model_fields_set}
    return Stack.parse(usual | pinned | {"framework": trainer.framework})


def _legal(rules: Iterator[Rule], shape: tuple[int, int, int]) -> Array | str:
    """Where all the rules hold, or the first that holds nowhere that the others do."""
    # Most rules name no schedule, and those are joined before the whole grid is spelt out.
    rows, schedules, wide = np.ones(shape[2], dtype=bool), np.ones(shape[0], dtype=bool), []
    for holds, need in rules:
        if np.ndim(holds) <= 1:
            rows &= holds
        else:
            wide.append(holds)
            schedules &= holds.any(axis=(-1, -2))
        if not (rows.any() and schedules.any()):
            return need
    legal = np.broadcast_to(rows, shape).copy()
    for holds in wide:
        legal &= holds
    return legal


def _space(choices: Choices, allowance: _Allowance) -> Space:
    request, trainer = choices.request, choices.trainer
    chip, meshes, recomputes = chip_of(request.cluster), choices.meshes(), choices.recomputes()
    stack, unmet = _stack(request, trainer), None
    grids: list[Grid] = []
    situation = Situation(request.model, request.workload, chip, stack, Layout(pp=2))
    recipes = Recipes.of([resolved_recipe(situation, request.recipe)])
    if len(meshes["tp"]) > _MAX_MESHES:
        raise TooLargeError
    allowance.spend(effort=_MESH_COST * len(meshes["tp"]) * len(choices.pipelines()))
    for pp in choices.pipelines():
        schedules = np.array(choices.schedules(pp))
        for rows in _rows(choices, meshes, pp) if len(schedules) else ():
            shape = len(schedules), len(recomputes), len(rows["mesh"])
            allowance.spend(effort=_ROW_COST * shape[2] + _CELL_COST * prod(shape))
            layouts = _layouts(rows, pp, recomputes, schedules)
            rules = trainer.rules(
                Candidates(
                    request.model,
                    request.workload,
                    chip,
                    request.cluster.chips,
                    request.cluster.slices,
                    stack,
                    layouts,
                    recipes,
                )
            )
            legal = _legal(rules, shape)
            if isinstance(legal, str):
                unmet = unmet or legal
                continue
            allowance.spend(layouts=int(np.count_nonzero(legal)))
            kept = {key: rows[key].astype(np.int32) for key in ("mesh", "dp", "zero", "shard")}
            grids += _split(Grid(meshes, kept, pp, recomputes, schedules, legal))
    return Space(request, trainer, stack, meshes, recomputes, grids, None if grids else unmet)


def _split(whole: Grid) -> Iterator[Grid]:
    """Schedules that are legal for the same rows share grids, so that hardly any illegal layout is priced."""
    kinds: dict[bytes, list[int]] = {}
    used = np.asarray(whole.legal.any(axis=1))
    for index in np.flatnonzero(used.any(axis=1)).tolist():
        kinds.setdefault(used[index].tobytes() if whole.legal.size > _GRID_SIZE else b"", []).append(index)
    for members in kinds.values():
        places, legal = np.flatnonzero(used[members].any(axis=0)), whole.legal[members]
        step = max(_GRID_SIZE // (len(members) * max(len(whole.recomputes), 4)), 1)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            yield replace(
                whole, rows=keep(whole.rows, some), schedules=whole.schedules[members], legal=legal[..., some]
            )


def trainers_for(request: PlanRequest) -> tuple[list[Trainer], list[str]]:
    """The trainers to search, and why others that would usually be are not."""
    chip, names = chip_of(request.cluster), request.trainers
    if "framework" in request.stack.model_fields_set:
        framework = trainer_of_framework(request.stack.framework)
        if names and names != (framework,):
            raise InputError(
                f"stack.framework is {framework}, but the trainer is {names[0]}. Give one of them."
            )
        names = (framework,)
    asked = list(
        {trainer.name: trainer for trainer in (trainer_named(n, EXPORT_TARGETS) for n in names)}.values()
    )
    able, reasons = [], []
    for trainer in asked or [each for each in TRAINERS.values() if each.default_on(chip)]:
        if reason := trainer.unsupported(request.model, chip, request.workload):
            reasons.append(reason)
        else:
            able.append(trainer)
    if reasons and (asked or not able):
        raise InputError(f"{reasons[0]} Choose another trainer, chip or precision.")
    return able, reasons


def spaces_of(request: PlanRequest, limit: int | None = None) -> tuple[list[Space], list[str]]:
    """Each trainer's layouts, and notes on what was left out."""
    trainers, notes = trainers_for(request)
    most = min(limit or MAX_LAYOUTS, MAX_LAYOUTS)
    usual = "microbatches that are powers of two, sp with tp, etp of 1 or tp, and no hybrid sharding"
    for coarse, sparse, kept in (
        (False, False, None),
        (True, False, usual),
        (True, True, f"at most {FEW} values of each degree, {usual}"),
    ):
        allowance = _Allowance(most, max(most, _LEAST_EFFORT))
        try:
            spaces = [_space(Choices(request, trainer, coarse, sparse), allowance) for trainer in trainers]
        except TooLargeError:
            continue
        if kept:
            notes.append(
                f"There are too many layouts to price, so the search kept to {kept}. "
                "Pin a degree to search the rest in full."
            )
        return spaces, notes
    raise InputError(
        f"This search has over {most:,} layouts. Pin a degree such as tp, or choose one trainer."
    )
